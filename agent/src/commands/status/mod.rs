//! `status`: this host's agent, or those of all masters, once or live.

mod watch;

use std::{io::IsTerminal, time::Duration};

use anyhow::{Result, bail};

use super::{flags, print, remote_agents::RemoteAgents};
use crate::{
    model::Master,
    report::{
        control_client, status,
        terminal::{self, Format, Palette},
        text::Detail,
    },
};

const REFRESH: Duration = Duration::from_secs(1);

/// Show which webhooks work now, and how to fix the others
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sudo hookwatch status --watch
  sudo hookwatch status | jq '.targets[] | select(.state != \"ok\")'
  hookwatch status --cluster
  hookwatch status --agent cp-1 --agent cp-2:9447 --agent http://10.0.0.3:9447")]
pub struct StatusArgs {
    /// Keep it up to date, on the full screen
    #[arg(long, short, env = "HOOKWATCH_WATCH", value_parser = clap::builder::FalseyValueParser::new())]
    watch: bool,
    /// Show all of each verdict, and every target
    #[arg(long, short, env = "HOOKWATCH_VERBOSE", value_parser = clap::builder::FalseyValueParser::new())]
    verbose: bool,
    /// Show all masters and monitors of the cluster
    #[arg(long, env = "HOOKWATCH_CLUSTER", value_parser = clap::builder::FalseyValueParser::new())]
    cluster: bool,
    /// Ask the agent at this address, without the API
    #[arg(long, env = "HOOKWATCH_AGENT", value_name = "URL", value_delimiter = ',')]
    agent: Vec<String>,
    #[command(flatten)]
    access: flags::ClusterAccess,
    #[command(flatten)]
    socket: flags::SocketPath,
    #[command(flatten)]
    state: flags::StateDir,
}

pub fn run(args: &StatusArgs, format: Format) -> Result<()> {
    let mut remote = (args.cluster || !args.agent.is_empty())
        .then(|| RemoteAgents::find(&args.agent, args.cluster.then_some(&args.access)))
        .transpose()?;
    let is_a_screen = std::io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
    if args.watch && format != Format::Json && is_a_screen {
        return watch::run(args, remote);
    }
    let mut page = || match &mut remote {
        Some(remote) => page_of_masters(&remote.ask(), Detail::from_flag(args.verbose), format),
        None => page_of_this_host(args, format),
    };
    print(&page()?)?;
    if !args.watch {
        return Ok(());
    }
    loop {
        std::thread::sleep(REFRESH);
        // An agent may be restarting.
        print(&page().unwrap_or_else(|error| {
            if format == Format::Json {
                String::new()
            } else {
                terminal::wrap("", "  ", &terminal::escape_controls(&format!("{error:#}")))
            }
        }))?;
    }
}

fn page_of_this_host(args: &StatusArgs, format: Format) -> Result<String> {
    let (status, json) = control_client::status(&args.socket.socket)?;
    Ok(if format == Format::Json {
        terminal::escape_controls(&json) + "\n"
    } else {
        status::table::text(&status, Detail::from_flag(args.verbose), Palette::for_stdout())
    })
}

fn page_of_masters(masters: &[Master], detail: Detail, format: Format) -> Result<String> {
    let page = if format == Format::Json {
        status::masters::json(masters)
    } else {
        status::masters::text(masters, detail, Palette::for_stdout())
    };
    if masters.iter().all(|master| master.overview.is_err()) {
        print(&page)?;
        bail!(
            "no agent answers. Under systemd one listens only on its own host, unless HOOKWATCH_LISTEN is set. For pods outside kube-system, give --namespace"
        );
    }
    Ok(page)
}
