//! `incidents`: reads the records of one master or several, and lists the outages in them.

mod sources;

use std::{path::PathBuf, time::SystemTime};

use anyhow::Result;
use serde_json::json;

use super::{flags, period::Period, print, remote_agents::RemoteAgents, webhook_filter::WebhookFilter};
use crate::{
    diagnose,
    model::{IncidentReport, SCHEMA},
    report::{
        incidents,
        terminal::{self, Format, Palette},
    },
};

/// One entry for each outage, with the requests that it cost
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sudo hookwatch incidents --since 2h
  hookwatch incidents --cluster --webhook guard -o markdown > postmortem.md")]
pub struct IncidentsArgs {
    #[command(flatten)]
    period: Period,
    /// Only those of webhooks, configurations or targets with this in their name
    #[arg(long, env = "HOOKWATCH_WEBHOOK", value_name = "NAME", value_delimiter = ',')]
    webhook: Vec<String>,
    /// Add another master: its state folder, or the JSON output of its `tail`; - for standard input
    #[arg(long, env = "HOOKWATCH_FROM", value_name = "PATH")]
    from: Vec<PathBuf>,
    /// Read all masters' agents, as the API lists them, or else the cluster's monitor
    #[arg(long, env = "HOOKWATCH_CLUSTER", value_parser = clap::builder::FalseyValueParser::new())]
    cluster: bool,
    /// With --cluster, also read the agent that listens here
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

pub fn run(args: &IncidentsArgs, format: Format) -> Result<()> {
    args.period.check()?;
    let mut nodes = Vec::new();
    for path in &args.from {
        nodes.extend(sources::read(path)?);
    }
    if args.cluster {
        nodes.extend(sources::of_the_cluster(RemoteAgents::find(&args.agent, Some((&args.api, &args.context)))?)?);
    } else {
        match sources::of_this_host(&args.socket.socket, &args.state.state_dir) {
            Ok(own) => nodes.extend(own),
            Err(error) if args.from.is_empty() => return Err(error),
            Err(error) if args.state.state_dir.exists() => terminal::warn(&format!("this host is left out: {error}")),
            // This host is no master.
            Err(_) => {}
        }
    }

    let (mut reports, Period { since, until }) =
        (diagnose::incidents::reports(nodes, SystemTime::now().into()), &args.period);
    let mut filter = WebhookFilter::new(&args.webhook, &args.socket, &args.state);
    reports.retain(|IncidentReport { incident, .. }| {
        filter.admits_incident(incident)
            && incident.end.is_none_or(|end| Some(end) >= *since)
            && until.is_none_or(|until| incident.start <= until)
    });
    filter.warn_of_unknown();
    print(&match format {
        Format::Json => terminal::json(&json!({"schema": SCHEMA, "incidents": reports})) + "\n",
        Format::Text => incidents::text(&reports, Palette::for_stdout()),
        Format::Markdown => incidents::markdown::render(&reports),
    })
    .map(drop)
}
