//! Starting the agent. Whatever can fail for a reason that the user can mend fails here, first.

mod agent;

mod privileges;
#[cfg(feature = "record")]
mod recorder;
mod timers;

use std::time::Duration;

use anyhow::{Context, Result};
use hookwatch_common::MAX_FLOWS;
use nix::sys::{
    signal::{SigSet, Signal},
    signalfd::{SfdFlags, SignalFd},
};

use self::agent::{Agent, Sources};
use super::{
    allocator,
    daemon::{self, Daemon, Running},
    flags::{self, LogLevel},
};
use crate::{
    diagnose::{Probing, Setup, Thresholds},
    observe::{
        bpf::{self, Bpf, BpfOptions},
        cluster::{Caller, Credentials, host_account},
        network::Networks,
        processes::{ChosenBy, Processes},
    },
    report::terminal::Format,
};

/// Watch the apiserver on this host, with eBPF
#[derive(clap::Args)]
#[command(after_help = "Example: sudo hookwatch credentials && sudo hookwatch run")]
pub struct RunArgs {
    #[command(flatten)]
    selection: flags::Selection,
    #[command(flatten)]
    serving: daemon::Serving,
    /// Report an unanswered SYN after this long
    #[arg(long, env = "HOOKWATCH_CONNECT_STALL", value_name = "DURATION", default_value = "250ms", value_parser = flags::threshold)]
    connect_stall: Duration,
    /// Report an unanswered call after this long
    ///
    /// If half of the webhook's timeout is shorter, that is used.
    #[arg(long, env = "HOOKWATCH_RESPONSE_STALL", value_name = "DURATION", default_value = "1s", value_parser = flags::threshold)]
    response_stall: Duration,
    #[command(flatten)]
    node: flags::NodeName,
    /// The most connections that are followed at once
    #[arg(long, hide_short_help = true, env = "HOOKWATCH_MAX_FLOWS", value_name = "N", default_value_t = MAX_FLOWS, value_parser = clap::value_parser!(u32).range(64..=1 << 20))]
    max_flows: u32,
    /// Attach no uprobes to the apiserver
    ///
    /// Calls are then not counted, and only connections are reported.
    #[arg(long, env = "HOOKWATCH_NO_CALL_PROBES", value_parser = clap::builder::FalseyValueParser::new())]
    no_call_probes: bool,
    /// Send test SYNs after a failure
    ///
    /// They name the rule that drops the call, or the last hop that answers. Without this flag, the agent sends
    /// nothing to a webhook.
    #[arg(long, env = "HOOKWATCH_PROBE", value_parser = clap::builder::FalseyValueParser::new())]
    probe: bool,
    /// Give up CAP_SYS_ADMIN after the start, unless this kernel's uprobes need it
    #[arg(long, hide_short_help = true, env = "HOOKWATCH_DROP_SYS_ADMIN", value_parser = clap::builder::FalseyValueParser::new())]
    drop_sys_admin: bool,
    /// Do without the kernel features that Linux 5.10 lacks
    #[arg(long, env = "HOOKWATCH_OLDEST_KERNEL", hide = true)]
    oldest_kernel: bool,
}

pub fn run(args: RunArgs, format: Format, log_level: LogLevel) -> Result<()> {
    bpf::check_host()?;
    super::raise_descriptor_limit();
    allocator::keep_small();
    // Blocked before any thread starts, so that they reach the loop and no one else.
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    signals.thread_block()?;
    let (_socket_lock, control_listener) = args.serving.bind_socket()?;
    let mut daemon = Daemon::bind(&args.serving, Some(control_listener))?;
    let runtime = super::runtime(8)?;
    let _inside = runtime.enter();
    let credentials = args.selection.api.credentials(Caller::Agent).map(Credentials::with_context_fixed);
    if let Some(credentials) = &credentials {
        runtime.block_on(credentials.client())?;
    }
    let (mut processes, networks) = (Processes::new(args.selection.selector()?), Networks::new()?);
    let chosen = args.selection.pids().map(|pid| processes.hold(pid, ChosenBy::Pid, networks.home));
    let chosen = chosen.collect::<Result<Vec<_>>>().context("cannot watch --pid")?;
    let (bpf, calls) = Bpf::attach(&BpfOptions {
        names: &processes.selector.names,
        home: networks.home,
        flows: args.max_flows,
        oldest_kernel: args.oldest_kernel,
        calls: !args.no_call_probes,
        log: log_level == LogLevel::Debug,
    })?;

    let (folder, socket) = (&args.serving.state.state_dir, &args.serving.socket.socket);
    daemon.lock_state();
    let keeps_sys_admin = !args.drop_sys_admin || (bpf.needs_perf_events && !args.no_call_probes);
    privileges::drop_unneeded(&[folder, socket.parent().unwrap_or(folder)], &bpf, keeps_sys_admin)
        .context("cannot drop privileges")?;

    let (node, lacks_names) = (args.node.or_host_name(), credentials.is_none());
    let cluster_flags = credentials.as_ref().map(Credentials::cluster_flags).unwrap_or_default();
    let Running { mut publisher, requests, earlier_incidents, lock: _lock } =
        daemon.start(node.clone(), credentials, format, log_level)?;
    publisher.lacking.extend(lacks_names.then(how_to_get_credentials).flatten());
    let signals = crate::observe::readable(SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK)?.into())?;
    let thresholds = Thresholds { connect: args.connect_stall, response: args.response_stall };
    let probing = if args.probe { Probing::OnFailure } else { Probing::Never };
    let setup = Setup { thresholds, ranges: args.selection.cidr, home: networks.home, node, probing, cluster_flags };
    let sources = Sources { signals, bpf, calls, networks, processes, requests, prober: Default::default() };
    runtime.block_on(Agent::new(setup, sources, publisher).run(chosen, earlier_incidents))
}

/// The agent never takes up an administrator's credentials.
fn how_to_get_credentials() -> Option<String> {
    host_account::administrators_kubeconfig()?;
    let hint = "Services and pods are not named, since the agent has no credentials. Run `sudo hookwatch credentials`, and restart it";
    tracing::info!("{hint}");
    Some(hint.into())
}
