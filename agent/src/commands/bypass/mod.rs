//! `bypass` and `restore`, the only commands that change a webhook. A person runs them, with that person's credentials.

mod apply;
mod restore;
mod session;

use std::{process::ExitCode, time::Duration};

use anyhow::Result;

use self::session::Session;
use super::{flags, flags::LogLevel};
use crate::report::terminal::Format;

/// Let the requests through that a failing webhook blocks
///
/// It makes the least drastic change that works, and records the old values on the webhook's configuration. The exit
/// status is 0 if the requests now go through, and 1 if they do not.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hookwatch bypass policy.guard.example.com
  hookwatch bypass guard-system/guard --context production --yes
  hookwatch bypass policy.guard.example.com --print")]
pub struct BypassArgs {
    /// A webhook, or the Service or host that serves it
    name: String,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    /// Change nothing, and print the kubectl commands
    #[arg(long, conflicts_with = "yes")]
    print: bool,
    #[command(flatten)]
    dialling: flags::DialFlags,
}

/// End a bypass, once its webhook works again
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hookwatch restore
  hookwatch restore policy.guard.example.com --wait 10m --yes")]
pub struct RestoreArgs {
    /// A webhook, or the Service or host that serves it [default: all]
    name: Option<String>,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    /// End it even if the webhook still fails
    #[arg(long, conflicts_with = "wait")]
    force: bool,
    /// Wait this long for the webhook to work
    #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
    wait: Option<Duration>,
    #[command(flatten)]
    dialling: flags::DialFlags,
}

/// `chosen` is the format that was asked for. The script of `--print` is text even in a pipe.
pub fn bypass(args: &BypassArgs, chosen: Option<Format>, log_level: LogLevel) -> Result<ExitCode> {
    let format = if args.print { chosen.unwrap_or(Format::Text) } else { Format::or_default(chosen) };
    Session::run(&args.dialling, args.yes || args.print, format, log_level, async |session| {
        apply::run(args, session).await
    })
}

pub fn restore(args: &RestoreArgs, format: Format, log_level: LogLevel) -> Result<ExitCode> {
    Session::run(&args.dialling, args.yes, format, log_level, async |session| {
        restore::run(args, session).await.map(Some)
    })
}
