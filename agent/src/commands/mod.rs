//! The command line. Each command only wires `observe`, `diagnose` and `report` together.

mod allocator;
mod bypass;
mod check;
mod credentials;
mod daemon;
mod explain;
mod flags;
mod generate;
mod incidents;
mod logging;
mod monitor;
mod period;
mod remote_agents;
#[cfg(target_os = "linux")]
mod run;
mod status;
mod tail;
mod this_host;
#[cfg(target_os = "linux")]
mod trace;
mod webhook_filter;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::report::terminal::{self, Format};

/// Says why kube-apiserver cannot reach a webhook, and what to do about it
#[derive(Parser)]
#[command(
    version,
    max_term_width = terminal::WIDTH,
    help_template = "{about}\n\n{usage-heading} {usage}\n\n{subcommands}\n\n{options}{after-help}",
after_help = "Example: hookwatch check --context production",
    after_long_help = "\
Examples:
  hookwatch check                     any cluster, with only a kubeconfig
  hookwatch monitor                   keep checking, and serve metrics
  sudo hookwatch run                  watch this host's apiserver
  sudo hookwatch status --watch       which webhooks work, and which do not
  sudo hookwatch tail --since 10m     what has happened, then what happens
  sudo hookwatch incidents            each outage, and what it cost
  sudo hookwatch trace default/guard  one connection, hop by hop
  hookwatch bypass guard.example.com  get writes back while a webhook fails
  hookwatch restore                   end each bypass
  hookwatch explain no_service_rule   what a cause means

The exit status is 1 if check or trace has found a fault, or if bypass or restore has not succeeded. It is 2 if hookwatch
could not do what was asked."
)]
pub struct Cli {
    /// Print text, json or markdown
    ///
    /// The default is text on a terminal, and JSON otherwise.
    #[arg(long, short, global = true, env = "HOOKWATCH_OUTPUT", value_name = "FORMAT")]
    output: Option<Format>,
    /// How much is logged to standard error. At `debug`, the facts and the rule behind each verdict too
    #[arg(
        long,
        global = true,
        hide_short_help = true,
        env = "HOOKWATCH_LOG_LEVEL",
        value_name = "LEVEL",
        default_value = "info"
    )]
    log_level: flags::LogLevel,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[cfg(target_os = "linux")]
    Run(run::RunArgs),
    Monitor(monitor::MonitorArgs),
    Tail(tail::TailArgs),
    Status(status::StatusArgs),
    Incidents(incidents::IncidentsArgs),
    Check(check::CheckArgs),
    #[cfg(target_os = "linux")]
    Trace(trace::TraceArgs),
    Bypass(bypass::BypassArgs),
    Restore(bypass::RestoreArgs),
    Explain(explain::ExplainArgs),
    Credentials(credentials::CredentialsArgs),
    /// Print the completion script for a shell
    #[command(after_help = "Example: source <(hookwatch completions bash)")]
    Completions {
        shell: clap_complete::Shell,
    },
    /// Print the manual page
    #[command(after_help = "Example: hookwatch man | man -l -")]
    Man,
    /// Print docs/causes.md
    #[command(hide = true)]
    Runbook,
}

pub fn main() -> ExitCode {
    let is_plugin =
        std::env::args_os().next().is_some_and(|name| name.to_string_lossy().ends_with("kubectl-hookwatch"));
    let parser = if is_plugin { Cli::command().bin_name("kubectl hookwatch") } else { Cli::command() };
    let parser = if std::env::args_os().any(|argument| argument == "-h") { for_one_screen(parser) } else { parser };
    let Cli { output, log_level, command } =
        Cli::from_arg_matches(&parser.get_matches()).unwrap_or_else(|error| error.exit());
    let format = Format::or_default(output);
    let outcome = match command {
        Command::Check(args) => check::run(&args, format, log_level),
        #[cfg(target_os = "linux")]
        Command::Trace(args) => trace::run(&args, format, log_level),
        #[cfg(target_os = "linux")]
        Command::Run(args) => run::run(args, format, log_level).map(|()| ExitCode::SUCCESS),
        Command::Monitor(args) => monitor::run(&args, format, log_level).map(|()| ExitCode::SUCCESS),
        Command::Tail(args) => tail::run(&args, format).map(|()| ExitCode::SUCCESS),
        Command::Status(args) => status::run(&args, format).map(|()| ExitCode::SUCCESS),
        Command::Incidents(args) => incidents::run(&args, format).map(|()| ExitCode::SUCCESS),
        Command::Bypass(args) => bypass::bypass(&args, output, log_level),
        Command::Restore(args) => bypass::restore(&args, format, log_level),
        Command::Explain(args) => print(&explain::render(&args, output)),
        Command::Credentials(args) => credentials::run(&args, format).map(|()| ExitCode::SUCCESS),
        Command::Completions { shell } => print(&generate::completions(shell)),
        Command::Man => generate::manual().and_then(|page| print(&page)),
        Command::Runbook => print(&crate::report::runbook::markdown()),
    };
    outcome.unwrap_or_else(|error| {
        if is_closed_pipe(&error) {
            return ExitCode::SUCCESS;
        }
        terminal::warn(&format!("{error:#}"));
        ExitCode::from(2)
    })
}

/// `-h` leaves the variables, the defaults and the lists of values to `--help`.
fn for_one_screen(command: clap::Command) -> clap::Command {
    let shorten = |argument: clap::Arg| {
        let takes_values = argument.get_action().takes_values();
        argument.hide_env(true).hide_possible_values(takes_values).hide_default_value(takes_values)
    };
    command.disable_help_subcommand(true).mut_args(shorten).mut_subcommands(for_one_screen)
}

/// Standard output's reader has gone, as `head` does. That is no failure.
#[derive(Debug)]
struct ClosedPipe;

impl std::fmt::Display for ClosedPipe {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("standard output is closed")
    }
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.is::<ClosedPipe>()
}

fn print(text: &str) -> anyhow::Result<ExitCode> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Ok(()) => Ok(ExitCode::SUCCESS),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(anyhow::Error::msg(ClosedPipe)),
        Err(error) => Err(anyhow::Error::from(error).context("cannot write to standard output")),
    }
}

/// For a command whose exit status must be right even if no one reads what it prints.
fn print_result(text: &str) -> anyhow::Result<()> {
    print(text).map(drop).or_else(|error| if is_closed_pipe(&error) { Ok(()) } else { Err(error) })
}

/// `run` holds two descriptors or more for each process, and `check` one for each dial.
fn raise_descriptor_limit() {
    use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
    let _ = getrlimit(RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(RLIMIT_NOFILE, hard, hard))
        .or_else(|_| setrlimit(RLIMIT_NOFILE, 10_240, 10_240));
}

/// `most_threads` is for work that blocks, such as name look-ups.
fn runtime(most_threads: usize) -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(most_threads)
        .thread_stack_size(256 << 10)
        .build()
}
