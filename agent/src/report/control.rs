//! The control socket, for `tail` and `status`: one line of JSON in, lines of JSON out.

use std::{
    fs::{File, Permissions},
    io,
    os::unix::{
        fs::{FileTypeExt, PermissionsExt},
        net::UnixListener,
    },
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    sync::Semaphore,
};

use super::{AskStatus, publisher::RecentLines, terminal};
use crate::state::journal::{Journal, Line};

const MOST_CLIENTS: usize = 32;
const LINES_PER_WRITE: usize = 64;
/// Begins the one line that a client gets if it is not served.
pub const REFUSAL: &str = "refused: ";

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub enum ControlRequest {
    Status,
    /// The events after one, which came from the given run of the agent.
    Tail {
        after: u64,
        run: Option<u64>,
    },
}

/// Lines among a tail's events.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "notice", rename_all = "snake_case")]
pub enum Notice {
    /// The events that follow come after `after`, which is lower than was asked for if the
    /// agent has restarted without its journal and is using numbers again.
    Hello { run: u64, after: u64 },
    /// What follows is live.
    CaughtUp,
}

/// The socket, and the lock that makes it this agent's.
pub struct SocketLock {
    path: PathBuf,
    _lock: File,
}

impl Drop for SocketLock {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

pub fn bind(path: &Path, group: Option<&str>) -> Result<(SocketLock, UnixListener)> {
    let shown = path.display();
    let cannot = || format!("cannot create the control socket {shown}; choose another with --socket");
    let gid = group.map(|group| {
        let named = || Some(nix::unistd::Group::from_name(group).ok()??.gid.as_raw());
        group.parse().ok().or_else(named).with_context(|| format!("there is no group {group}; check --socket-group"))
    });
    let gid = gid.transpose()?;
    std::fs::create_dir_all(path.parent().unwrap_or(path)).with_context(cannot)?;
    // Whoever can open the lock can hold it, and so keep the agent from starting.
    let mask = nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o177));
    let bound = (|| {
        let lock = File::create(path.with_added_extension("lock")).with_context(cannot)?;
        lock.try_lock().map_err(|_| anyhow!("another hookwatch is running on {shown}; stop it, or give this one its own --socket, --listen and --state-dir"))?;
        if let Ok(left) = std::fs::symlink_metadata(path) {
            ensure!(
                left.file_type().is_socket(),
                "{shown} exists and is not a socket; choose another path with --socket"
            );
            std::fs::remove_file(path).with_context(cannot)?;
        }
        Ok((lock, UnixListener::bind(path).with_context(cannot)?))
    })();
    nix::sys::stat::umask(mask);
    let (lock, listener) = bound?;
    let socket_lock = SocketLock { path: path.to_owned(), _lock: lock };
    if gid.is_some() {
        std::os::unix::fs::chown(path, None, gid)
            .context("cannot give the control socket to --socket-group; that needs CAP_CHOWN")?;
        std::fs::set_permissions(path, Permissions::from_mode(0o660))?;
    }
    listener.set_nonblocking(true)?;
    Ok((socket_lock, listener))
}

#[derive(Clone)]
pub struct ControlServer {
    pub status: AskStatus,
    pub recent: RecentLines,
    pub journal: Option<Journal>,
    /// Tells this run of the agent from others.
    pub run: u64,
    pub first_seq: u64,
}

impl ControlServer {
    pub async fn serve(self, listener: UnixListener) -> io::Result<()> {
        let (listener, places) =
            (tokio::net::UnixListener::from_std(listener)?, Arc::new(Semaphore::new(MOST_CLIENTS)));
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            if let Ok(place) = places.clone().try_acquire_owned() {
                let server = self.clone();
                tokio::spawn(async move { drop((server.answer(stream).await, place)) });
            } else {
                // This is not JSON, so that no client can take it for an empty status.
                let refusal = format!(
                    "{REFUSAL}the agent already serves its limit of {MOST_CLIENTS} clients; end a `tail` or a `status --watch`\n"
                );
                let _ = stream.into_std().and_then(|mut stream| io::Write::write_all(&mut stream, refusal.as_bytes()));
            }
        }
    }

    async fn answer(self, mut stream: UnixStream) -> io::Result<()> {
        let mut request = String::new();
        tokio::time::timeout(Duration::from_secs(5), BufReader::new((&mut stream).take(1024)).read_line(&mut request))
            .await??;
        match serde_json::from_str(&request)? {
            ControlRequest::Status => {
                send(&mut stream, &terminal::json(&(self.status)().await.ok_or(io::ErrorKind::TimedOut)?)).await
            }
            ControlRequest::Tail { after, run } if run == Some(self.run) => self.tail(stream, after).await,
            ControlRequest::Tail { after, .. } => {
                let after = after.min(self.first_seq - 1);
                self.tail(stream, after).await
            }
        }
    }

    /// The next events after one: from memory, or else the rest of one file of the journal.
    pub async fn events_after(&self, after: u64) -> Vec<Line> {
        let recent = Vec::from_iter(self.recent.borrow().iter().filter(|line| line.seq > after).cloned());
        let first_recent = recent.first().map(|line| line.seq).filter(|first| *first > after + 1);
        let Some((first_recent, journal)) = first_recent.zip(self.journal.clone()) else { return recent };
        let read = tokio::task::spawn_blocking(move || journal.after(after)).await;
        let older = Vec::from_iter(read.into_iter().flatten().flatten().take_while(|line| line.seq < first_recent));
        if older.is_empty() { recent } else { older }
    }

    /// Each reader has only a place in the sequence, so a slow one costs nothing. It falls back
    /// on the journal, and sees a jump in the numbers if that has moved on too.
    async fn tail(mut self, mut stream: UnixStream, mut after: u64) -> io::Result<()> {
        send(&mut stream, &terminal::json(&Notice::Hello { run: self.run, after })).await?;
        let mut history_ends = Some(self.recent.borrow().back().map_or(0, |line| line.seq));
        loop {
            if history_ends.take_if(|end| after >= *end).is_some() {
                send(&mut stream, &terminal::json(&Notice::CaughtUp)).await?;
            }
            self.recent.mark_unchanged();
            let lines = self.events_after(after).await;
            for batch in lines.chunks(LINES_PER_WRITE) {
                send(&mut stream, &Vec::from_iter(batch.iter().map(|line| &*line.json)).join("\n")).await?;
                after = batch[batch.len() - 1].seq;
            }
            if lines.is_empty() {
                let mut ignored = [0];
                tokio::select! {
                    changed = self.recent.changed() => changed.map_err(io::Error::other)?,
                    _ = stream.read(&mut ignored) => return Ok(()),
                }
            }
        }
    }
}

async fn send(stream: &mut UnixStream, line: &str) -> io::Result<()> {
    stream.write_all(format!("{line}\n").as_bytes()).await
}
