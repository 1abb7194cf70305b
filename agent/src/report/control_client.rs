//! The other end of the control socket, for `status`, `tail` and `incidents`.

use std::{
    io::{self, BufRead, BufReader, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use nix::poll::{PollFd, PollFlags, poll};

use super::{
    control::{ControlRequest, Notice, REFUSAL},
    terminal,
};
use crate::{
    model::Status,
    state::journal::{Journal, Line},
};

/// How long [`Feed::read`] waits for a live event, or for an agent to come.
const PAUSE_MS: u8 = 250;

struct Connection(BufReader<UnixStream>);

impl Connection {
    fn ask(path: &Path, request: &ControlRequest) -> io::Result<Self> {
        let mut stream = UnixStream::connect(path)?;
        stream.set_read_timeout(Some(Duration::from_secs(5)))?;
        // An agent that refuses has hung up already, and its reason is still to be read.
        let _ = stream.write_all(format!("{}\n", terminal::json(request)).as_bytes());
        Ok(Self(BufReader::new(stream)))
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        match (line.pop(), line.strip_prefix(REFUSAL)) {
            (Some('\n'), None) => Ok(line),
            (_, Some(why)) => Err(io::Error::new(io::ErrorKind::ResourceBusy, why)),
            _ => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }

    fn has_more_soon(&self) -> bool {
        !self.0.buffer().is_empty()
            || poll(&mut [PollFd::new(self.0.get_ref().as_fd(), PollFlags::POLLIN)], PAUSE_MS)
                .is_ok_and(|ready| ready > 0)
    }
}

/// Also as it came, with any fields that a later agent has added.
pub fn status(socket: &Path) -> Result<(Status, String)> {
    let line = Connection::ask(socket, &ControlRequest::Status)
        .and_then(|mut agent| agent.line())
        .map_err(|error| unreachable(socket, &error))?;
    Ok((serde_json::from_str(&line).context("the agent's answer cannot be read")?, line))
}

pub fn unreachable(socket: &Path, error: &io::Error) -> anyhow::Error {
    let socket = socket.display();
    match error.kind() {
        io::ErrorKind::PermissionDenied => {
            anyhow!("no permission for {socket}: use sudo, or join the agent's --socket-group")
        }
        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
            anyhow!("no agent is running on {socket}: start one with `sudo hookwatch run`, or give its --socket")
        }
        io::ErrorKind::WouldBlock | io::ErrorKind::UnexpectedEof => {
            anyhow!("the agent on {socket} does not answer; it may be overloaded or stopping")
        }
        _ => anyhow!("cannot talk to the agent on {socket}: {error}"),
    }
}

/// All events so far and then the live ones, each once: from the agent, and from its journal while it is down.
pub struct Feed {
    socket: PathBuf,
    journal: Journal,
    source: FeedSource,
    /// The last event that was given, and the run of the agent that it came from.
    seq: u64,
    run: Option<u64>,
}

enum FeedSource {
    Untried,
    /// The agent was not there just now.
    Retry,
    History(Connection),
    Live(Connection),
    /// With the reason that the agent could not be asked.
    Journal(std::vec::IntoIter<Line>, io::Error),
}

pub enum FeedItem {
    Event {
        line: Line,
        /// How many before it were gone.
        missed: u64,
    },
    /// The agent has given all its history.
    CaughtUp,
    /// Nothing has happened for a moment.
    Quiet,
    /// All that the journal holds has been given, if it could be read.
    NoAgent { socket: io::Error, journal: Option<io::Error> },
}

impl Feed {
    pub fn new(socket: &Path, state: &Path) -> Self {
        Self {
            socket: socket.into(),
            journal: Journal::in_folder(state),
            source: FeedSource::Untried,
            seq: 0,
            run: None,
        }
    }

    pub fn read(&mut self) -> FeedItem {
        loop {
            let item;
            (self.source, item) = match std::mem::replace(&mut self.source, FeedSource::Untried) {
                FeedSource::Retry => {
                    std::thread::sleep(Duration::from_millis(PAUSE_MS.into()));
                    (FeedSource::Untried, None)
                }
                FeedSource::Untried => {
                    match Connection::ask(&self.socket, &ControlRequest::Tail { after: self.seq, run: self.run }) {
                        Ok(agent) => (FeedSource::History(agent), None),
                        Err(error) => without_agent(error),
                    }
                }
                FeedSource::Live(agent) if !agent.has_more_soon() => (FeedSource::Live(agent), Some(FeedItem::Quiet)),
                FeedSource::Live(agent) => self.read_from(agent, FeedSource::Live),
                FeedSource::History(agent) => self.read_from(agent, FeedSource::History),
                FeedSource::Journal(mut lines, socket) => match lines.next() {
                    Some(line) => (FeedSource::Journal(lines, socket), Some(self.event(line))),
                    None => match self.journal.after(self.seq) {
                        Ok(more) if !more.is_empty() => (FeedSource::Journal(more.into_iter(), socket), None),
                        read => (FeedSource::Retry, Some(FeedItem::NoAgent { socket, journal: read.err() })),
                    },
                },
            };
            if let Some(item) = item {
                return item;
            }
        }
    }

    fn read_from(
        &mut self,
        mut agent: Connection,
        as_before: fn(Connection) -> FeedSource,
    ) -> (FeedSource, Option<FeedItem>) {
        let text = match agent.line() {
            Ok(text) => text,
            Err(error) => return without_agent(error),
        };
        if let Some(line) = Line::parse(&text) {
            return (as_before(agent), Some(self.event(line)));
        }
        match serde_json::from_str(&text) {
            Ok(Notice::CaughtUp) => return (FeedSource::Live(agent), Some(FeedItem::CaughtUp)),
            Ok(Notice::Hello { run, after }) => (self.run, self.seq) = (Some(run), after),
            Err(_) => {}
        }
        (as_before(agent), None)
    }

    fn event(&mut self, line: Line) -> FeedItem {
        let before = std::mem::replace(&mut self.seq, line.seq);
        FeedItem::Event { missed: if before == 0 { 0 } else { line.seq.saturating_sub(before + 1) }, line }
    }
}

/// The journal stands in for an agent that is gone, and not for one that turns this client away.
fn without_agent(socket: io::Error) -> (FeedSource, Option<FeedItem>) {
    if is_turned_away(&socket) {
        (FeedSource::Retry, Some(FeedItem::NoAgent { socket, journal: None }))
    } else {
        (FeedSource::Journal(Vec::new().into_iter(), socket), None)
    }
}

pub fn is_turned_away(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::ResourceBusy)
}
