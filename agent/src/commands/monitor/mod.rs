//! `monitor`: `check` on a timer and on changes, with the outputs of `run`.

mod backup;
mod rounds;

use std::{
    os::unix::net::UnixStream,
    path::Path,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result};
use futures_util::{FutureExt, future::OptionFuture};
use signal_hook::consts::{SIGINT, SIGTERM};

use self::{backup::Backup, rounds::Tester};
use super::{
    allocator,
    daemon::{self, Daemon, Running, VERSION},
    flags::{self, LogLevel},
};
use crate::{
    diagnose::{Input, Monitor, Output},
    model::{ApiState, Event, Moment, ServiceName, format_duration},
    observe::cluster::Credentials,
    report::{publisher::Publisher, terminal::Format},
};

/// For name look-ups and handshakes.
const MOST_THREADS: usize = 64;

/// Watch a cluster through its API, with no root
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hookwatch monitor --context production
  hookwatch monitor --socket ./hookwatch.sock --state-dir ./state")]
pub struct MonitorArgs {
    /// Test every webhook this often
    #[arg(long, env = "HOOKWATCH_INTERVAL", value_name = "DURATION", default_value = "30s", value_parser = interval)]
    interval: Duration,
    /// Wait this long for each TLS handshake
    #[arg(long, hide_short_help = true, env = "HOOKWATCH_TIMEOUT", value_name = "DURATION", default_value = "1500ms", value_parser = flags::threshold)]
    timeout: Duration,
    /// Keep the incidents in this ConfigMap too, and start from it when the state folder is empty
    ///
    /// It must exist, and the monitor must be allowed to get and update it.
    #[arg(long, hide_short_help = true, env = "HOOKWATCH_STATE_CONFIGMAP", value_name = "NAMESPACE/NAME", value_parser = namespaced_name)]
    state_configmap: Option<ServiceName>,
    #[command(flatten)]
    api: flags::ApiAccess,
    #[command(flatten)]
    context: flags::KubeContext,
    #[command(flatten)]
    serving: daemon::Serving,
    #[command(flatten)]
    node: flags::NodeName,
}

fn interval(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_secs(1)..=Duration::from_hours(1);
    Some(flags::duration(text)?).filter(|time| allowed.contains(time)).ok_or("must be from 1s to 1h".into())
}

fn namespaced_name(text: &str) -> Result<ServiceName, &'static str> {
    let parts = text.split_once('/').filter(|(namespace, name)| !namespace.is_empty() && !name.is_empty());
    parts.map(|(namespace, name)| ServiceName::new(namespace, name)).ok_or("write it like monitoring/hookwatch-monitor")
}

pub fn run(args: &MonitorArgs, format: Format, log_level: LogLevel) -> Result<()> {
    allocator::keep_small();
    let credentials = args.api.credentials(args.context.caller()).map(Credentials::with_context_fixed);
    let credentials = credentials.context("there is no kubeconfig and no service account; give --kubeconfig")?;
    let runtime = super::runtime(MOST_THREADS)?;
    let _inside = runtime.enter();
    let tester = runtime.block_on(Tester::new(credentials.clone(), args.interval))?;

    // Only root can make the usual socket, and a monitor is of use without one.
    let (socket, no_socket) = match args.serving.bind_socket() {
        Ok(socket) => (Some(socket), None),
        Err(error) if args.serving.socket.socket != Path::new(flags::DEFAULT_SOCKET) => return Err(error),
        Err(error) => (None, Some(format!("`status` and `tail` cannot ask this monitor on its own host: {error:#}"))),
    };
    let (_socket_lock, control_listener) = socket.unzip();
    let node = args.node.or_host_name();
    let daemon = Daemon::bind(&args.serving, control_listener)?;
    let folder = &args.serving.state.state_dir;
    let backup = args.state_configmap.clone().map(|name| Backup::new(name, credentials.clone(), folder.clone()));
    runtime.block_on(OptionFuture::from(backup.as_ref().map(Backup::restore)));
    let cluster_flags = credentials.cluster_flags();
    let mut running = daemon.start(node.clone(), Some(credentials), format, log_level)?;
    running.publisher.lacking.extend(no_socket);

    let summary = format!(
        "hookwatch {VERSION} is testing every webhook through the API, every {}",
        format_duration(args.interval)
    );
    let limits = running.publisher.limits().collect();
    running.publisher.publish(Event::Started {
        summary,
        version: VERSION.into(),
        processes: Vec::new(),
        ranges: Vec::new(),
        limits,
    });
    let stopped = runtime.block_on(serve(
        Monitor::new(node, cluster_flags, args.interval, args.timeout),
        &tester,
        backup.as_ref(),
        running,
    ));
    runtime.shutdown_background();
    stopped
}

/// Returns on SIGTERM or SIGINT.
async fn serve(mut monitor: Monitor, tester: &Tester, backup: Option<&Backup>, running: Running) -> Result<()> {
    let Running { mut publisher, mut requests, earlier_incidents, lock: _lock } = running;
    let (signals, began) = (stop_signals()?, Instant::now());
    // The engine reckons back from a moment, so its clock does not start at nothing.
    let now = || Moment(Duration::from_hours(24) + began.elapsed());
    monitor.handle(Input::Clock(SystemTime::now().into()), now());
    monitor.handle(earlier_incidents.map_or(Input::CallsLost, Input::Resume), now());

    let (mut round, mut saving) = (None, backup.map(|backup| backup.keep_saved().boxed_local()));
    while !publisher.reader_left() {
        monitor.handle(Input::Clock(SystemTime::now().into()), now());
        if monitor.deadline() <= now() {
            monitor.handle(Input::Deadline, now());
        }
        round = round.or_else(|| Some(tester.run(monitor.start_round(now())?).boxed_local()));
        let has_changed = publish(&mut monitor, &mut publisher, &requests);
        if let Some(backup) = backup.filter(|_| has_changed) {
            backup.note_change(monitor.fails_updates_of_configmaps_in(backup.name.parts().0));
        }

        tokio::select! {
            biased;
            _ = signals.readable() => break,
            Ok(()) = requests.cluster.changed() => {
                let view = requests.cluster.borrow_and_update().clone();
                if matches!(view.api, ApiState::Unavailable(_)) {
                    tester.read_credentials_again();
                }
                monitor.see(view, now());
            }
            Some(asker) = requests.status.recv() => {
                let mut status = publisher.complete(monitor.status(now()));
                status.limits.extend(backup.and_then(Backup::limit));
                let _ = asker.send(status);
            }
            Some((target, dossier)) = requests.dossiers.recv() => {
                monitor.handle(Input::Dossier(target, dossier.into()), now());
            }
            Some(never) = OptionFuture::from(saving.as_mut()) => never,
            Some((results, readings)) = OptionFuture::from(round.as_mut()) => {
                round = None;
                monitor.end_round(&results, readings, now());
                allocator::release();
            }
            () = tokio::time::sleep(monitor.deadline().since(now())) => {}
        }
    }
    monitor.handle(Input::Stopping, now());
    publish(&mut monitor, &mut publisher, &requests);
    publisher.finish();
    OptionFuture::from(backup.map(Backup::save)).await;
    Ok(())
}

/// It becomes readable with the first of them.
fn stop_signals() -> std::io::Result<tokio::net::UnixStream> {
    let (reader, writer) = UnixStream::pair()?;
    for signal in [SIGINT, SIGTERM] {
        signal_hook::low_level::pipe::register(signal, writer.try_clone()?)?;
    }
    reader.set_nonblocking(true)?;
    tokio::net::UnixStream::from_std(reader)
}

/// Says whether the state folder has changed.
fn publish(monitor: &mut Monitor, publisher: &mut Publisher, requests: &daemon::ServiceRequests) -> bool {
    let mut has_changed = false;
    while let Some(output) = monitor.poll() {
        match output {
            Output::Event(event) => publisher.publish(*event),
            Output::SaveIncidents(incidents) => publisher.save(incidents),
            Output::ReadDossier(request) => {
                let _ = requests.dossier_requests.send(*request);
                continue;
            }
            // A monitor has no kernel to ask, and no flows.
            Output::Query(_) | Output::Watch(_) | Output::Sample(_) => continue,
        }
        has_changed = true;
    }
    publisher.announce_losses();
    has_changed
}
