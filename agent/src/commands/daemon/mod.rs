//! What `run` and `monitor` share: their ports, their state folder and their outputs.

mod services;

use std::{
    fs::File,
    io,
    net::{SocketAddr, TcpListener},
    os::unix::{fs::DirBuilderExt, net::UnixListener},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};

pub use self::services::ServiceRequests;
use self::services::{ClusterSource, Services};
use super::{
    flags::{self, LogLevel},
    logging,
};
use crate::{
    model::Incident,
    observe::cluster::{Credentials, dossier::Access},
    report::{
        control::{self, SocketLock},
        publisher::Publisher,
        terminal::Format,
    },
    state::{self, journal::Journal},
};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(clap::Args)]
pub struct Serving {
    /// Serve the metrics here
    ///
    /// The same port has /status, /healthz and /readyz.
    #[arg(long, env = "HOOKWATCH_LISTEN", value_name = "ADDR:PORT", default_value = "127.0.0.1:9447", value_parser = listen_address)]
    listen: SocketAddr,
    #[command(flatten)]
    pub socket: flags::SocketPath,
    /// Let this group use the control socket, besides root
    #[arg(long, hide_short_help = true, env = "HOOKWATCH_SOCKET_GROUP", value_name = "GROUP")]
    socket_group: Option<String>,
    #[command(flatten)]
    pub state: flags::StateDir,
    /// Show verdicts and events over HTTP to those who have the key in this file
    #[arg(long, hide_short_help = true, env = "HOOKWATCH_READER_KEY", value_name = "FILE")]
    reader_key: Option<PathBuf>,
    /// Quote the logs of failing webhooks
    ///
    /// The telling lines go into the journal, with whatever looks like a secret masked.
    #[arg(long, hide_short_help = true, env = "HOOKWATCH_READ_LOGS", value_parser = clap::builder::FalseyValueParser::new())]
    read_logs: bool,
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

impl Serving {
    pub fn bind_socket(&self) -> Result<(SocketLock, UnixListener)> {
        control::bind(&self.socket.socket, self.socket_group.as_deref())
    }
}

/// Its steps are apart, since `run` must drop its privileges between them.
pub struct Daemon<'a> {
    args: &'a Serving,
    http_listener: TcpListener,
    control_listener: Option<UnixListener>,
    /// `None` until it has been tried.
    state_lock: Option<Result<File>>,
}

pub struct Running {
    pub publisher: Publisher,
    pub requests: ServiceRequests,
    pub earlier_incidents: io::Result<Vec<Incident>>,
    /// That of the state folder.
    pub lock: Option<File>,
}

impl<'a> Daemon<'a> {
    /// With no `control_listener`, `status` and `tail` work only from elsewhere.
    pub fn bind(args: &'a Serving, control_listener: Option<UnixListener>) -> Result<Self> {
        abort_on_panic();
        let http_listener = TcpListener::bind(args.listen).map_err(|error| {
            anyhow!("cannot listen on {}: {error}; free that port, or choose another with --listen", args.listen)
        })?;
        Ok(Self { args, http_listener, control_listener, state_lock: None })
    }

    pub fn lock_state(&mut self) {
        self.state_lock.get_or_insert_with(|| lock_state(&self.args.state.state_dir));
    }

    pub fn start(
        mut self,
        node: String,
        credentials: Option<Credentials>,
        format: Format,
        log_level: LogLevel,
    ) -> Result<Running> {
        self.lock_state();
        let Self { args, http_listener, control_listener, state_lock } = self;
        logging::start_in_background(log_level)?;
        tracing::info!("serving /metrics on {}", http_listener.local_addr()?);

        let lacking = state_lock
            .iter()
            .filter_map(|lock| lock.as_ref().err())
            .map(|error| format!("No journal and no cluster cache: {error:#}"))
            .collect();
        let lock = state_lock.and_then(Result::ok);
        let folder = lock.is_some().then_some(args.state.state_dir.as_path());
        let (journal, open_incidents) = (folder.map(Journal::in_folder), folder.map(state::open_incidents));
        let earlier_incidents =
            open_incidents.as_ref().map_or(Ok(None), state::StateFile::load).map(Option::unwrap_or_default);
        let mut publisher = Publisher::new(node, format, journal.as_ref(), open_incidents)?;
        publisher.lacking = lacking;

        let cluster = credentials.map(|credentials| ClusterSource {
            credentials,
            access: if args.read_logs { Access::AlsoLogs } else { Access::ObjectsOnly },
            cache: folder.map(state::cluster_cache),
        });
        let reader_key = args.reader_key.clone();
        let requests = Services { http_listener, control_listener, journal, cluster, reader_key }.start(&publisher)?;
        Ok(Running { publisher, requests, earlier_incidents, lock })
    }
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
