//! `check`: reads what there is to read, and has the engine make one round of checks on it.

mod cluster;

use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Result, ensure};
use tokio::task::JoinSet;

use super::{
    flags,
    local_apiserver::{self, Search},
    print_result,
};
use crate::{
    diagnose::{Engine, Input, Output, Setup},
    model::{Answer, ApiContact, CheckRequest, Checklist, Cluster, Plan, Process, Query, Severity},
    observe::{dial::dial, files, network::Networks, now},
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
    // Files describe a cluster to be, which an apiserver that runs here is no part of.
    let search = if args.from.is_empty() { Search::ByName } else { Search::OnlyChosen };
    let apiserver = local_apiserver::find_and_enter(&args.selection, search)?;
    let runtime = super::runtime(MOST_DIALS_AT_ONCE)?;
    let checked = runtime.block_on(check(args, plan, apiserver));
    runtime.shutdown_background();
    let list = checked?;

    let text = if format == Format::Json {
        terminal::json(&list) + "\n"
    } else {
        checklist::text(&list, Palette::for_stdout())
    };
    print_result(&text)?;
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
            Some(Output::Query(query @ (Query::OuterDrop(..) | Query::Probe(..)))) => (query, Answer::Unavailable),
            Some(Output::Event(_) | Output::Watch(_) | Output::Sample(_) | Output::Traced(_)) => continue,
            None => {
                let ((outcome, socket), request) = dials.join_next().await.expect("the engine waits for a dial")?;
                failed_sockets.extend(socket);
                (Query::Dial(request), Answer::Dialled(outcome))
            }
        };
        engine.handle(Input::Answer(query, answer), now());
    }
}
