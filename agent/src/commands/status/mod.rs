//! `status`: this host's agent, or those of all masters, once or live.

mod watch;

use std::{io::IsTerminal, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use tokio::runtime::Runtime;

use super::{flags, print};
use crate::{
    model::Master,
    observe::{
        agents::{self, AgentAddress},
        cluster::masters,
    },
    report::{
        control_client, status,
        terminal::{self, Format, Palette},
    },
};

const REFRESH: Duration = Duration::from_secs(1);

/// One row for each target, worst first
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sudo hookwatch status --watch
  sudo hookwatch status | jq '.targets[] | select(.state != \"ok\")'
  hookwatch status --cluster
  hookwatch status --agent cp-1 --agent cp-2:9447 --agent http://10.0.0.3:9447")]
pub struct StatusArgs {
    /// Keep it live. On a terminal, that is a full-screen view
    #[arg(long, short, env = "HOOKWATCH_WATCH", value_parser = clap::builder::FalseyValueParser::new())]
    watch: bool,
    /// Show all masters side by side, as the API lists them
    #[arg(long, env = "HOOKWATCH_CLUSTER", value_parser = clap::builder::FalseyValueParser::new())]
    cluster: bool,
    /// Show the agent that listens here, which needs no API
    #[arg(long, env = "HOOKWATCH_AGENT", value_name = "URL", value_delimiter = ',')]
    agent: Vec<String>,
    #[command(flatten)]
    api: flags::ApiAccess,
    #[command(flatten)]
    context: flags::KubeContext,
    #[command(flatten)]
    socket: flags::SocketPath,
    #[command(flatten)]
    state: flags::StateDir,
}

/// The agents of several masters.
struct RemoteAgents {
    runtime: Runtime,
    addresses: Vec<AgentAddress>,
}

pub fn run(args: &StatusArgs, format: Format) -> Result<()> {
    let mut remote = (args.cluster || !args.agent.is_empty()).then(|| RemoteAgents::find(args)).transpose()?;
    let is_a_screen = std::io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
    if args.watch && format != Format::Json && is_a_screen {
        return watch::run(args, remote);
    }
    let mut page = || match &mut remote {
        Some(remote) => page_of_masters(&remote.ask(), format),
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
        status::table::text(&status, Palette::for_stdout())
    })
}

fn page_of_masters(masters: &[Master], format: Format) -> Result<String> {
    let page = if format == Format::Json {
        status::masters::json(masters)
    } else {
        status::masters::text(masters, Palette::for_stdout())
    };
    if masters.iter().all(|master| master.overview.is_err()) {
        print(&page)?;
        bail!("no agent answers. Under systemd one listens only on its own host, unless HOOKWATCH_LISTEN is set");
    }
    Ok(page)
}

impl RemoteAgents {
    fn find(args: &StatusArgs) -> Result<Self> {
        let (runtime, named) = (super::runtime(16)?, args.agent.iter().map(|url| AgentAddress::parse(url)));
        let mut addresses = named.collect::<Result<Vec<_>>>()?;
        let listed = async {
            let credentials = args.api.credentials(args.context.caller()).context("there is no kubeconfig")?;
            masters::agents(credentials.client().await?).await
        };
        match args.cluster.then(|| runtime.block_on(listed)) {
            Some(Ok(found)) => addresses.extend(found),
            Some(Err(why)) if addresses.is_empty() => {
                return Err(anyhow!("cannot find the masters: {why:#}. Name their agents with --agent"));
            }
            Some(Err(why)) => terminal::warn(&format!("cannot find more masters: {why:#}")),
            None => {}
        }
        let mut seen = std::collections::BTreeSet::new();
        addresses.retain(|address| seen.insert(address.url()));
        Ok(Self { runtime, addresses })
    }

    fn ask(&mut self) -> Vec<Master> {
        self.runtime.block_on(futures_util::future::join_all(self.addresses.iter_mut().map(agents::ask)))
    }
}
