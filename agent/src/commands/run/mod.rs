//! Starting the agent. Whatever can fail for a reason that the user can mend fails here, first.

mod agent;

mod privileges;
#[cfg(feature = "record")]
mod recorder;
mod services;
mod timers;

use std::{
    fs::File,
    net::{SocketAddr, TcpListener},
    os::unix::fs::DirBuilderExt,
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use hookwatch_common::MAX_FLOWS;
use nix::sys::{
    signal::{SigSet, Signal},
    signalfd::{SfdFlags, SignalFd},
};

use self::{
    agent::{Agent, Sources},
    services::{ClusterSource, Services},
};
use super::{
    allocator,
    flags::{self, LogLevel},
    logging,
};
use crate::{
    diagnose::{Probing, Setup, Thresholds},
    observe::{
        bpf::{self, Bpf, BpfOptions},
        cluster::Caller,
        network::Networks,
        processes::{ChosenBy, Processes},
    },
    report::{control, publisher::Publisher, terminal::Format},
    state::{self, journal::Journal},
};

/// Watch the apiserver's connections. Without --probe, it sends nothing to a webhook
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  sudo hookwatch run\n  sudo hookwatch run --kubeconfig /etc/kubernetes/admin.conf")]
pub struct RunArgs {
    #[command(flatten)]
    selection: flags::Selection,
    /// Serve /metrics, /status, /healthz and /readyz here
    #[arg(long, env = "HOOKWATCH_LISTEN", value_name = "ADDR:PORT", default_value = "127.0.0.1:9447", value_parser = listen_address)]
    listen: SocketAddr,
    #[command(flatten)]
    socket: flags::SocketPath,
    /// Let this group use the control socket, besides root
    #[arg(long, env = "HOOKWATCH_SOCKET_GROUP", value_name = "GROUP")]
    socket_group: Option<String>,
    #[command(flatten)]
    state: flags::StateDir,
    /// Report a SYN that has had no answer for this long
    #[arg(long, env = "HOOKWATCH_CONNECT_STALL", value_name = "DURATION", default_value = "250ms", value_parser = flags::threshold)]
    connect_stall: Duration,
    /// Report a call that has had no answer for this long, or for half its webhook's timeout
    #[arg(long, env = "HOOKWATCH_RESPONSE_STALL", value_name = "DURATION", default_value = "1s", value_parser = flags::threshold)]
    response_stall: Duration,
    #[command(flatten)]
    node: flags::NodeName,
    /// The most connections that are followed at once
    #[arg(long, env = "HOOKWATCH_MAX_FLOWS", value_name = "N", default_value_t = MAX_FLOWS, value_parser = clap::value_parser!(u32).range(64..=1 << 20))]
    max_flows: u32,
    /// Attach nothing to the apiserver's executable. Calls are then not counted, and only flows are reported
    #[arg(long, env = "HOOKWATCH_NO_CALL_PROBES", value_parser = clap::builder::FalseyValueParser::new())]
    no_call_probes: bool,
    /// After a failure, send a few SYNs of its own, to name the rule that drops the call or the last hop that answers
    #[arg(long, env = "HOOKWATCH_PROBE", value_parser = clap::builder::FalseyValueParser::new())]
    probe: bool,
    /// Do without the kernel features that Linux 5.10 lacks
    #[arg(long, env = "HOOKWATCH_OLDEST_KERNEL", hide = true)]
    oldest_kernel: bool,
}

/// Also takes the forms that are usual for exporters.
fn listen_address(text: &str) -> Result<SocketAddr, &'static str> {
    let full = match text.rsplit_once(':') {
        Some(("", port)) => format!("0.0.0.0:{port}"),
        Some(("localhost", port)) => format!("127.0.0.1:{port}"),
        // A DaemonSet cannot know whether its host's address needs brackets.
        Some((ip, port)) => ip
            .trim_matches(['[', ']'])
            .parse()
            .ok()
            .zip(port.parse().ok())
            .map_or(String::new(), |(ip, port)| SocketAddr::new(ip, port).to_string()),
        None => String::new(),
    };
    full.parse().map_err(|_| "not an address and a port; write it like 127.0.0.1:9447 or [::]:9447")
}

pub fn run(args: RunArgs, format: Format, log_level: LogLevel) -> Result<()> {
    bpf::check_host()?;
    super::raise_descriptor_limit();
    allocator::keep_small();
    // Blocked before any thread starts, so that they reach the loop and no one else.
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    signals.thread_block()?;
    abort_on_panic();
    let (_socket_lock, control_listener) = control::bind(&args.socket.socket, args.socket_group.as_deref())?;
    let http_listener = TcpListener::bind(args.listen).map_err(|error| {
        anyhow!("cannot listen on {}: {error}; free that port, or choose another with --listen", args.listen)
    })?;
    let runtime = super::runtime(8)?;
    let _inside = runtime.enter();
    let credentials = args.selection.api.credentials(Caller::Agent);
    if let Some(credentials) = &credentials {
        runtime.block_on(credentials.client())?;
    }
    let (mut processes, networks) = (Processes::new(args.selection.selector()?), Networks::new()?);
    let chosen = args.selection.pids().map(|pid| processes.hold(pid, ChosenBy::Pid, networks.home));
    let chosen = chosen.collect::<Result<Vec<_>>>().context("cannot watch --pid")?;
    let (bpf, calls) = Bpf::attach(&BpfOptions {
        names: &processes.selector.names,
        flows: args.max_flows,
        oldest_kernel: args.oldest_kernel,
        calls: !args.no_call_probes,
        log: log_level == LogLevel::Debug,
    })?;

    let folder = &args.state.state_dir;
    let lock = lock_state(folder);
    let (journal, cache) =
        lock.as_ref().ok().map(|_| (Journal::in_folder(folder), state::cluster_cache(folder))).unzip();
    privileges::drop_unneeded(&[folder, args.socket.socket.parent().unwrap_or(folder)], &bpf)
        .context("cannot drop privileges")?;
    logging::start_in_background(log_level)?;
    tracing::info!("serving /metrics on {}", http_listener.local_addr()?);

    let node = args.node.or_host_name();
    let open_incidents = lock.is_ok().then(|| state::open_incidents(folder));
    let earlier_incidents =
        open_incidents.as_ref().map_or(Ok(None), state::StateFile::load).map(Option::unwrap_or_default);
    let mut publisher = Publisher::new(node.clone(), format, journal.as_ref(), open_incidents)?;
    publisher.lacking.extend(lock.as_ref().err().map(|error| format!("No journal and no cluster cache: {error:#}")));
    publisher.lacking.extend(credentials.is_none().then(unused_kubeconfig).flatten());
    let cluster = credentials.map(|credentials| ClusterSource { credentials, cache });
    let requests = Services { http_listener, control_listener, journal, cluster }.start(&publisher)?;
    let signals = crate::observe::readable(SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK)?.into())?;
    let thresholds = Thresholds { connect: args.connect_stall, response: args.response_stall };
    let probing = if args.probe { Probing::OnFailure } else { Probing::Never };
    let setup = Setup { thresholds, ranges: args.selection.cidr, home: networks.home, node, probing };
    let sources = Sources { signals, bpf, calls, networks, processes, requests, prober: Default::default() };
    runtime.block_on(Agent::new(setup, sources, publisher).run(chosen, earlier_incidents))
}

/// The agent never takes up a cluster's administrator credentials unasked.
fn unused_kubeconfig() -> Option<String> {
    let usual = [
        "/etc/kubernetes/admin.conf",
        "/etc/rancher/k3s/k3s.yaml",
        "/etc/rancher/rke2/rke2.yaml",
        "/var/lib/k0s/pki/admin.conf",
        "/var/snap/microk8s/current/credentials/client.config",
    ];
    let path = usual.into_iter().find(|path| Path::new(path).is_file())?;
    let hint = format!(
        "The cluster's names are not known, though {path} is on this host. To use it, give --kubeconfig {path}, or set HOOKWATCH_KUBECONFIG={path} in /etc/default/hookwatch"
    );
    tracing::info!("{hint}");
    Some(hint)
}

/// A thread that dies takes the agent with it, so that the supervisor starts a whole one.
fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}

/// Two agents must not write one journal.
fn lock_state(folder: &Path) -> Result<File> {
    let lock = std::fs::DirBuilder::new().recursive(true).mode(0o750).create(folder).and_then(|()| File::open(folder));
    let lock = lock.with_context(|| format!("cannot use {}", folder.display()))?;
    lock.try_lock().map_err(|_| anyhow!("another agent uses {}", folder.display()))?;
    Ok(lock)
}
