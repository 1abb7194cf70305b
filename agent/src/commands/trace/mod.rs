//! `trace`: follows one connection of this process's own.

mod target;

use std::{
    process::ExitCode,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};

use self::target::NamedTarget;
use super::{
    flags::{self, LogLevel},
    logging, print_result,
    this_host::{self, Search, ThisHost},
};
use crate::{
    diagnose,
    model::{CacheFreshness, Cluster, Process, Trace, TraceRequest, TraceTarget},
    observe::{cluster, dns},
    report::{
        terminal::{self, Format, Palette, warn},
        trace,
    },
};

const WAIT_FOR_API: Duration = Duration::from_secs(5);

/// Follow one test connection, hop by hop
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sudo hookwatch trace guard.example.com
  sudo hookwatch trace istio-system/istiod:443 --context production
  sudo hookwatch trace 10.244.1.10:8443")]
pub struct TraceArgs {
    /// A webhook, NAMESPACE/SERVICE[:PORT] or ADDRESS[:PORT]
    #[arg(value_parser = NamedTarget::parse)]
    target: NamedTarget,
    #[command(flatten)]
    dialling: flags::DialFlags,
}

pub fn run(args: &TraceArgs, format: Format, log_level: LogLevel) -> Result<ExitCode> {
    logging::start(log_level);
    let apiserver = this_host::find_apiserver(&args.dialling.selection, Search::ByName)?;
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
            Err(error) => {
                warn(&format!("the API is unavailable, so Services and pods are named from the agent's cache: {error}"))
            }
        }
    }
    Ok(args.dialling.state.cached_cluster().map(|cluster| (cluster, CacheFreshness::Stale)).unwrap_or_default())
}

async fn follow(args: &TraceArgs, apiserver: Option<Process>) -> Result<Trace> {
    let (mut cluster, names) = read_cluster(args).await?;
    let target = args.target.find_in(&cluster, names)?;
    if let TraceTarget::Named(server, _) = &target {
        ensure!(
            server.service().is_none() || apiserver.as_ref().is_none_or(|it| !it.profile.egress.is_tunnel()),
            "the apiserver reaches Services through a tunnel, and not from this host. To trace this host's own way, give an address"
        );
        if server.service().is_none() && names != CacheFreshness::Current {
            cluster.hosts.extend(dns::resolve(&server.host()).await.map(|addresses| (server.host(), addresses)));
        }
    }
    let mut host = ThisHost::open()?;
    if let Err(error) = host.system.see_own_drops().await {
        warn(&format!("this host's own drops are not seen: {error:#}"));
    }
    let (netns, node, timeout) = (host.system.netns, args.dialling.node.or_host_name(), args.dialling.timeout);
    let cluster_flags = args.dialling.credentials().map(|it| it.cluster_flags()).unwrap_or_default();
    let time = SystemTime::now().into();
    Ok(diagnose::trace::run(
        TraceRequest { netns, node, time, apiserver, cluster, cluster_flags, names, target, timeout },
        &host,
    )
    .await)
}
