//! `trace`: has the engine follow one connection of this process's own.

mod own_flow;
mod target;

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, Result, ensure};

use self::{own_flow::OwnFlow, target::NamedTarget};
use super::{
    flags,
    local_apiserver::{self, Search},
    print_result,
};
use crate::{
    diagnose::{Engine, Input, Output, Setup},
    model::{Answer, CacheFreshness, Cluster, Egress, Process, Query, Trace, TraceRequest, TraceTarget},
    observe::{cluster, dial::dial, dns, network::Networks, now, syn_probe},
    report::{
        terminal::{self, Format, Palette, warn},
        trace,
    },
};

const WAIT_FOR_ANSWERS: Duration = Duration::from_millis(500);
const WAIT_FOR_API: Duration = Duration::from_secs(5);

/// Follow one fresh connection to a webhook, a Service or an address, hop by hop
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sudo hookwatch trace guard.example.com
  sudo hookwatch trace istio-system/istiod:443 --context production
  sudo hookwatch trace 10.244.1.10:8443")]
pub struct TraceArgs {
    /// A webhook's name, a Service as NAMESPACE/NAME[:PORT], or ADDRESS[:PORT]
    #[arg(value_parser = NamedTarget::parse)]
    target: NamedTarget,
    #[command(flatten)]
    dialling: flags::Dialling,
    #[command(flatten)]
    node: flags::NodeName,
}

pub fn run(args: &TraceArgs, format: Format) -> Result<ExitCode> {
    let apiserver = local_apiserver::find_and_enter(&args.dialling.selection, Search::ByName)?;
    let runtime = super::runtime(4)?;
    let traced = runtime.block_on(follow(args, apiserver));
    runtime.shutdown_background();
    let traced = traced?;
    print_result(&if format == Format::Json {
        terminal::json(&traced) + "\n"
    } else {
        trace::text(&traced, Palette::for_stdout())
    })?;
    Ok(ExitCode::from(u8::from(!traced.findings.is_empty())))
}

/// From the API, or else from the agent's last view.
async fn read_cluster(args: &TraceArgs) -> Result<(Cluster, CacheFreshness)> {
    if let Some(credentials) = args.dialling.credentials() {
        let reading = cluster::snapshot(credentials.client().await?, args.target.service().cloned());
        match tokio::time::timeout(WAIT_FOR_API, reading).await.context("it does not answer").flatten() {
            Ok((cluster, _)) => return Ok((cluster, CacheFreshness::Current)),
            Err(error) => warn(&format!("the API is unavailable, so names come from the agent's last view: {error}")),
        }
    }
    Ok(args.dialling.state.cached_cluster().map(|cluster| (cluster, CacheFreshness::Stale)).unwrap_or_default())
}

async fn follow(args: &TraceArgs, apiserver: Option<Process>) -> Result<Trace> {
    let (mut cluster, names) = read_cluster(args).await?;
    let target = args.target.find_in(&cluster, names)?;
    if let TraceTarget::Named(server, _) = &target {
        ensure!(
            server.service().is_none() || apiserver.as_ref().is_none_or(|it| it.profile.egress != Egress::Tunnel),
            "the apiserver reaches Services through a tunnel, and not from this host. To trace this host's own way, give an address"
        );
        if server.service().is_none() && names != CacheFreshness::Current {
            cluster.hosts.extend(dns::resolve(&server.host()).await.map(|addresses| (server.host(), addresses)));
        }
    }
    let mut networks = Networks::new()?;
    let watching = OwnFlow::watch(&mut networks).await;
    let mut own_flow =
        watching.inspect_err(|error| warn(&format!("this host's own drops are not seen: {error:#}"))).ok();
    let mut engine = Engine::new(Setup { node: args.node.or_host_name(), ..Setup::default() });
    let request =
        TraceRequest { netns: networks.home, apiserver, cluster, names, target, timeout: args.dialling.timeout };
    engine.handle(Input::Trace(request.into()), now());
    // While a failed socket is held, its conntrack and neighbour entries can be looked up.
    let mut sockets = Vec::new();
    loop {
        let query = match engine.poll().expect("every query is answered") {
            Output::Traced(traced) => return Ok(traced),
            Output::Query(query) => query,
            _ => continue,
        };
        let answer = match &query {
            Query::Kernel(netns, query) => networks.answer(*netns, *query).await,
            Query::OuterDrop(netns, node) => {
                own_flow.as_ref().map_or(Answer::Unavailable, |own| own.bpf.outer_drop(*netns, *node))
            }
            Query::Dial(request) => {
                own_flow.iter_mut().for_each(|own| own.expect(request.address));
                let (mut dialled, socket) = dial(request);
                sockets.extend(socket);
                dialled.flow = own_flow.as_mut().and_then(OwnFlow::latest).map(Box::new);
                Answer::Dialled(dialled)
            }
            Query::Relay(_) => Answer::Unavailable,
            Query::Probe(_, request) => {
                let mut answer = Answer::Unavailable;
                syn_probe::probe(request, WAIT_FOR_ANSWERS, |report| answer = Answer::Probed(report.into()));
                answer
            }
        };
        engine.handle(Input::Answer(query, answer), now());
    }
}
