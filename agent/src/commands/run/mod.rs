//! Starting the agent. Whatever can fail for a reason that the user can mend fails here, first.

mod agent;
mod privileges;
mod services;

use std::{
    fs::File,
    io::Write,
    net::{SocketAddr, TcpListener},
    os::unix::fs::DirBuilderExt,
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use hookwatch_common::{MAX_FLOWS, RING_BYTES};
use nix::sys::{
    signal::{SigSet, Signal},
    signalfd::SignalFd,
};

use self::{agent::Agent, services::Services};
use super::flags;
use crate::{
    diagnose::{Engine, Observation, Thresholds},
    model::Names,
    observe::{
        cluster::cache::Cache,
        network::Networks,
        probes::{self, Probes},
    },
    report::{
        control,
        feed::Feed,
        journal::Journal,
        outlet::Outlet,
        terminal::{Format, harmless},
    },
};

/// Watch the apiserver's connections. Passive: it sends nothing to a webhook
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  sudo hookwatch run\n  sudo hookwatch run --kubeconfig /etc/kubernetes/admin.conf    with the webhooks' names"
)]
pub struct Args {
    #[command(flatten)]
    selection: flags::Selection,
    /// Serve /metrics, /healthz and /readyz here
    #[arg(long, env = "HOOKWATCH_LISTEN", value_name = "ADDR:PORT", default_value = "127.0.0.1:9447", value_parser = listen_address)]
    listen: SocketAddr,
    #[command(flatten)]
    socket: flags::Socket,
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
    /// This host's name in events [default: the host name]
    #[arg(long, env = "HOOKWATCH_NODE", value_name = "NAME")]
    node: Option<String>,
    /// The most connections that are followed at once
    #[arg(long, env = "HOOKWATCH_MAX_FLOWS", value_name = "N", default_value_t = MAX_FLOWS, value_parser = clap::value_parser!(u32).range(64..=1 << 20))]
    max_flows: u32,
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

pub fn run(args: Args, format: Format) -> Result<()> {
    probes::check_host()?;
    super::raise_descriptor_limit();
    keep_memory_small();
    // Blocked before any thread starts, so that they reach the loop and no one else.
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    signals.thread_block()?;
    let (_claim, control_listener) = control::claim(&args.socket.socket, args.socket_group.as_deref())?;
    let http_listener = TcpListener::bind(args.listen).map_err(|error| {
        anyhow!("cannot listen on {}: {error}; free that port, or choose another with --listen", args.listen)
    })?;
    let (runtime, credentials) = (super::runtime()?, args.selection.credentials(false));
    if let Some(credentials) = &credentials {
        runtime.block_on(credentials.client())?;
    }
    let (mut processes, networks) = (args.selection.processes()?, Networks::new()?);
    let chosen =
        args.selection.pids().map(|pid| processes.hold(pid, true, networks.home).context("cannot watch --pid"));
    let chosen = chosen.collect::<Result<Vec<_>>>()?;
    let mut probes = Probes::attach(&probes::Options {
        names: &processes.names,
        flows: args.max_flows,
        ring_bytes: RING_BYTES,
        oldest_kernel: args.oldest_kernel,
    })?;

    let folder = &args.state.state_dir;
    let lock = lock_state(folder)
        .inspect_err(|error| probes.limits.push(format!("No journal and no cluster cache: {error:#}")))
        .ok();
    let (journal, cache) = lock.as_ref().map(|_| (Journal::in_folder(folder), Cache::in_folder(folder))).unzip();
    privileges::drop_unneeded(&[folder, args.socket.socket.parent().unwrap_or(folder)], probes.needs_perf_events)
        .context("cannot drop privileges")?;
    start_logging()?;
    tracing::info!("serving /metrics on {}", http_listener.local_addr()?);

    let node = args
        .node
        .clone()
        .unwrap_or_else(|| nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned());
    let feed = Feed::new(node, format, journal.as_ref())?;
    let remembered = credentials.as_ref().map(|_| cache.as_ref().and_then(Cache::load).unwrap_or_default());
    let cluster = credentials.zip(remembered.clone()).map(|(credentials, cluster)| (credentials, cluster, cache));
    let inbox = Services { http_listener, control_listener, journal, cluster }.start(runtime, &feed)?;
    let engine = Engine::new(
        Thresholds { connect: args.connect_stall, response: args.response_stall },
        args.selection.cidr.clone(),
        networks.home,
    );
    let mut agent = Agent::new(engine, probes, networks, processes, feed, inbox, args.max_flows);
    if let Some(cluster) = remembered {
        agent.observe(Observation::Cluster(cluster.into(), Names::Stale));
    }
    agent.start(chosen, &args.selection.cidr)?;
    agent.run(&SignalFd::new(&signals)?)
}

/// Two agents must not write one journal.
fn lock_state(folder: &Path) -> Result<File> {
    let lock = std::fs::DirBuilder::new().recursive(true).mode(0o750).create(folder).and_then(|()| File::open(folder));
    let lock = lock.with_context(|| format!("cannot use {}", folder.display()))?;
    lock.try_lock().map_err(|_| anyhow!("another agent uses {}", folder.display()))?;
    Ok(lock)
}

/// Logs go through a queue too: standard error is often the same blocked pipe as the events.
fn start_logging() -> Result<()> {
    struct Queue(Arc<Outlet<String>>);
    impl Write for Queue {
        fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
            self.0.send(harmless(String::from_utf8_lossy(line).trim_end()) + "\n");
            Ok(line.len())
        }
        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};
    let outlet = Arc::new(Outlet::spawn("log", |line: String| std::io::stderr().write_all(line.as_bytes()))?);
    let format = tracing_subscriber::fmt().with_target(false).with_writer(move || Queue(outlet.clone())).finish();
    // Libraries' messages can quote what the API sent.
    format.with(Targets::new().with_target("hookwatch", tracing::Level::INFO)).init();
    // A thread that dies takes the agent with it, so that the supervisor starts a whole one.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    Ok(())
}

/// glibc would give each thread an arena, and keep large blocks that it could return.
fn keep_memory_small() {
    #[cfg(target_env = "gnu")]
    // SAFETY: these only set the allocator's parameters, before any other thread exists.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 * 1024);
    }
}

/// Returns freed memory to the kernel: parsing BTF at the start takes tens of megabytes.
fn release_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: this is thread-safe, and touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0);
    }
}
