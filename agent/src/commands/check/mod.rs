//! `check`: reads what there is to read, and has the engine make one round of checks on it.

mod cluster;

use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Result, ensure};
use tokio::task::JoinSet;

use super::{flags, is_closed_pipe, print};
use crate::{
    diagnose::{Engine, Input, Output, Setup},
    model::{Answer, ApiContact, CheckRequest, Checklist, Cluster, Plan, Process, Query, Severity},
    observe::{
        cluster::TokenPrograms,
        dial::dial,
        files,
        network::{self, Networks},
        now,
        processes::{ChosenBy, Depth, Identity, Reading},
    },
    report::{
        checklist,
        terminal::{self, Format, Palette},
    },
};

/// So that a hundred timeouts take as long as one.
const MOST_DIALS_AT_ONCE: usize = 1024;

/// Can this host reach every range and webhook? One shot, with no eBPF
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sudo hookwatch check --kubeconfig /etc/kubernetes/admin.conf
  hookwatch check --from install-config.yaml
  helm template ./chart | hookwatch check --from - --strict")]
pub struct CheckArgs {
    /// Check a file: an install-config, a kubeadm, k3s or RKE2 configuration, the apiserver's
    /// pod, or webhook manifests; - for standard input
    #[arg(long, env = "HOOKWATCH_FROM", value_name = "FILE")]
    from: Vec<PathBuf>,
    /// Send no packet, not even to the API or a name server. Webhooks then come from the
    /// agent's cache
    #[arg(long, env = "HOOKWATCH_NO_DIAL", value_parser = clap::builder::FalseyValueParser::new())]
    no_dial: bool,
    /// Exit with 1 for warnings too
    #[arg(long, env = "HOOKWATCH_STRICT", value_parser = clap::builder::FalseyValueParser::new())]
    strict: bool,
    /// Wait this long for each TCP and each TLS handshake
    #[arg(long, env = "HOOKWATCH_TIMEOUT", value_name = "DURATION", default_value = "1500ms", value_parser = flags::threshold)]
    timeout: Duration,
    #[command(flatten)]
    selection: flags::Selection,
    #[command(flatten)]
    state: flags::StateDir,
}

pub fn run(args: &CheckArgs, format: Format) -> Result<ExitCode> {
    super::raise_descriptor_limit();
    let mut plan = Plan::default();
    for path in &args.from {
        files::read(path, |documents| plan.add(&documents))?;
    }
    let apiserver = find_apiserver(args)?;
    let runtime = super::runtime(MOST_DIALS_AT_ONCE)?;
    let checked = runtime.block_on(check(args, plan, apiserver));
    runtime.shutdown_background();
    let list = checked?;

    let text = if format == Format::Json {
        terminal::json(&list) + "\n"
    } else {
        checklist::text(&list, Palette::for_stdout())
    };
    // The status must be right even if no one reads the table.
    print(&text).map(drop).or_else(|error| if is_closed_pipe(&error) { Ok(()) } else { Err(error) })?;
    let failed = list.count(Severity::Error) > 0 || (args.strict && !list.findings.is_empty());
    Ok(ExitCode::from(u8::from(failed)))
}

async fn check(args: &CheckArgs, plan: Plan, apiserver: Option<Process>) -> Result<Checklist> {
    let cluster::ClusterReading { cluster, api, names } = cluster::read(args, &plan).await?;
    let has_subject = apiserver.is_some() || !args.selection.cidr.is_empty() || !args.from.is_empty();
    ensure!(
        has_subject || cluster != Cluster::default() || matches!(api, ApiContact::Unavailable { .. }),
        "nothing to check: no apiserver runs on this host. Give --kubeconfig, --cidr or --from"
    );
    let mut networks = Networks::new()?;
    let (chosen_ranges, dial_timeout) = (args.selection.cidr.clone(), (!args.no_dial).then_some(args.timeout));
    let request =
        CheckRequest { netns: networks.home, apiserver, plan, chosen_ranges, cluster, api, names, dial_timeout };

    let (mut engine, mut dials, mut failed_sockets) = (Engine::new(Setup::default()), JoinSet::new(), Vec::new());
    engine.handle(Input::Check(request.into()), now());
    loop {
        let (query, answer) = match engine.poll() {
            Some(Output::Checked(list)) => return Ok(list),
            Some(Output::Query(Query::Kernel(netns, query))) => {
                (Query::Kernel(netns, query), networks.answer(netns, query).await)
            }
            Some(Output::Query(Query::Dial(request))) => {
                dials.spawn_blocking(move || (dial(&request), request));
                continue;
            }
            Some(Output::Event(_) | Output::Watch(_) | Output::Sample(_)) => continue,
            None => {
                let ((outcome, socket), request) = dials.join_next().await.expect("the engine waits for a dial")?;
                failed_sockets.extend(socket);
                (Query::Dial(request), Answer::Dialled(outcome))
            }
        };
        engine.handle(Input::Answer(query, answer), now());
    }
}

/// Finds the apiserver, and moves to its network namespace while this is the only thread.
fn find_apiserver(args: &CheckArgs) -> Result<Option<Process>> {
    let (selector, home) = (args.selection.selector()?, network::netns_of("self")?);
    let read = |identity: Identity| {
        if let Reading::Apiserver(process) = identity.read(Depth::Files) { Some(process) } else { None }
    };
    let chosen =
        args.selection.pids().map(|pid| selector.identify(pid, ChosenBy::Pid, home)).collect::<Result<Vec<_>>>()?;
    let process = chosen.into_iter().find_map(read).or_else(|| {
        let candidates = selector.candidates().into_iter().filter(|_| args.from.is_empty());
        let mut found: Vec<_> =
            candidates.filter_map(|pid| read(selector.identify(pid, ChosenBy::Name, home).ok()?)).collect();
        // One in another namespace may serve another cluster, so it counts only if nothing else is given.
        let is_the_only_lead = found.len() == 1
            && args.selection.cidr.is_empty()
            && args.selection.credentials(TokenPrograms::Allowed).is_none();
        found.retain(|process| process.netns == home || is_the_only_lead);
        found.into_iter().next()
    });
    if let Some(process) = process.as_ref().filter(|process| process.netns != home) {
        network::enter(process.pid)?;
    }
    Ok(process)
}
