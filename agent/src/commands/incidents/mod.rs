//! `incidents`: reads the records of one master or several, and lists the outages in them.

mod sources;

use std::{path::PathBuf, time::SystemTime};

use anyhow::Result;

use super::{flags, period::Period, print, remote_agents::RemoteAgents, webhook_filter::WebhookFilter};
use crate::{
    diagnose,
    report::{
        incidents,
        terminal::{self, Format, Palette},
    },
};

/// List the outages, or write a postmortem
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sudo hookwatch incidents --since 2h
  hookwatch incidents --cluster --webhook guard -o markdown > postmortem.md")]
pub struct IncidentsArgs {
    #[command(flatten)]
    period: Period,
    /// Show only webhooks with this in their name
    ///
    /// The name of a webhook's configuration or Service matches too.
    #[arg(long, env = "HOOKWATCH_WEBHOOK", value_name = "NAME", value_delimiter = ',')]
    webhook: Vec<String>,
    /// Add the events of another master
    ///
    /// Give its state folder, a file with the JSON output of its `tail`, or - for standard input.
    #[arg(long, env = "HOOKWATCH_FROM", value_name = "PATH")]
    from: Vec<PathBuf>,
    /// Read all masters, or the cluster's monitor
    #[arg(long, env = "HOOKWATCH_CLUSTER", value_parser = clap::builder::FalseyValueParser::new())]
    cluster: bool,
    /// With --cluster, also read this agent
    #[arg(long, env = "HOOKWATCH_AGENT", value_name = "URL", value_delimiter = ',')]
    agent: Vec<String>,
    #[command(flatten)]
    access: flags::ClusterAccess,
    #[command(flatten)]
    socket: flags::SocketPath,
    #[command(flatten)]
    state: flags::StateDir,
}

pub fn run(args: &IncidentsArgs, format: Format) -> Result<()> {
    args.period.check()?;
    let mut nodes = Vec::new();
    for path in &args.from {
        nodes.extend(sources::read(path)?);
    }
    let mut readers_flags = None;
    if args.cluster {
        let agents = RemoteAgents::find(&args.agent, Some(&args.access))?;
        readers_flags = Some(agents.cluster_flags.clone());
        nodes.extend(sources::of_the_cluster(agents)?);
    } else {
        match sources::of_this_host(&args.socket.socket, &args.state.state_dir) {
            Ok(own) => nodes.extend(own),
            Err(error) if args.from.is_empty() => return Err(error),
            Err(error) if args.state.state_dir.exists() => terminal::warn(&format!("this host is left out: {error}")),
            // This host is no master.
            Err(_) => {}
        }
    }

    let Period { since, until } = args.period;
    let known_since = diagnose::incidents::known_since(&nodes);
    let mut filter = WebhookFilter::new(&args.webhook, &args.socket, &args.state);
    let reports = diagnose::incidents::reports(nodes, since, SystemTime::now().into()).filter(|report| {
        filter.admits_incident(&report.incident) && until.is_none_or(|until| report.incident.start <= until)
    });
    let reports = reports.map(|mut report| {
        if let Some(flags) = &readers_flags {
            report.verdicts.iter_mut().for_each(|verdict| verdict.what = verdict.what.for_a_reader_with(flags));
        }
        report
    });
    for piece in incidents::render(reports, (since, known_since), format, Palette::for_stdout()) {
        print(&piece)?;
    }
    filter.warn_of_unknown();
    Ok(())
}
