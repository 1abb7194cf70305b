use std::{
    io::{self, BufRead},
    os::fd::AsFd,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::{ClosedPipe, flags, print, status::unreachable};
use crate::{
    model::{Buffer, Cause, Event, Record},
    report::{
        control::{self, ControlRequest, Notice},
        journal::{Journal, Line},
        publisher,
        terminal::{self, Format, Palette},
        text,
    },
};

/// Recent events, then live ones
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  sudo hookwatch tail --since 10m --webhook istio\n  sudo hookwatch tail --no-follow --cause syn_unanswered | jq .backend"
)]
pub struct TailArgs {
    /// Start this far back
    #[arg(long, env = "HOOKWATCH_SINCE", value_name = "DURATION", default_value = "1h", value_parser = flags::duration)]
    since: Duration,
    /// Only events with this cause
    #[arg(long, env = "HOOKWATCH_CAUSE", value_delimiter = ',', hide_possible_values = true)]
    cause: Vec<Cause>,
    /// Only events of webhooks or targets with this in their name
    #[arg(long, env = "HOOKWATCH_WEBHOOK", value_name = "NAME", value_delimiter = ',')]
    webhook: Vec<String>,
    /// Stop after the recent events
    #[arg(long, env = "HOOKWATCH_NO_FOLLOW", value_parser = clap::builder::FalseyValueParser::new())]
    no_follow: bool,
    #[command(flatten)]
    socket: flags::SocketPath,
    #[command(flatten)]
    state: flags::StateDir,
}

struct Reader<'a> {
    args: &'a TailArgs,
    format: Format,
    palette: Palette,
    /// Applies to history only, so that a jump of the clock hides no live event.
    not_before: Option<SystemTime>,
    /// The last event that was read, and the run of the agent that it came from.
    seq: u64,
    run: Option<u64>,
}

pub fn run(args: &TailArgs, format: Format) -> Result<()> {
    let not_before = SystemTime::now().checked_sub(args.since);
    let mut reader = Reader { args, format, palette: Palette::for_stdout(), not_before, seq: 0, run: None };
    let (socket, journal) = (&args.socket.socket, Journal::in_folder(&args.state.state_dir));
    let (mut first, mut told) = (true, false);
    loop {
        match reader.follow_agent()? {
            Ok(()) => return Ok(()),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(unreachable(socket, &error)),
            Err(error) => {
                let read = reader.read_journal(&journal)?;
                if args.no_follow
                    || (first && read.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied))
                {
                    return read.with_context(|| {
                        format!(
                            "{}. Its journal, {}, cannot be read either",
                            unreachable(socket, &error),
                            journal.folder.display()
                        )
                    });
                }
                if !std::mem::replace(&mut told, true) {
                    eprintln!("hookwatch: no agent answers on {}; waiting for it", socket.display());
                }
            }
        }
        (first, reader.not_before) = (false, None);
        wait(None, Some(Duration::from_millis(250)))?;
    }
}

/// Waits for input or for a time. Ends the command if standard output's reader leaves meanwhile.
fn wait(input: Option<std::os::fd::BorrowedFd>, time: Option<Duration>) -> Result<()> {
    let stdout = io::stdout();
    let mut fds = vec![PollFd::new(stdout.as_fd(), PollFlags::empty())];
    fds.extend(input.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
    let _ = poll(&mut fds, time.and_then(|time| time.try_into().ok()).unwrap_or(PollTimeout::NONE));
    if fds[0].any() == Some(true) { Err(anyhow::Error::msg(ClosedPipe)) } else { Ok(()) }
}

impl Reader<'_> {
    /// The outer error ends the command; the inner one says that the agent is not there.
    fn follow_agent(&mut self) -> Result<io::Result<()>> {
        let mut stream =
            match control::ask(&self.args.socket.socket, &ControlRequest::Tail { after: self.seq, run: self.run }) {
                Ok(stream) => stream,
                Err(error) => return Ok(Err(error)),
            };
        let mut live = false;
        loop {
            if live && stream.buffer().is_empty() {
                wait(Some(stream.get_ref().as_fd()), None)?;
            }
            let mut text = String::new();
            match stream.read_line(&mut text) {
                Err(error) => return Ok(Err(error)),
                Ok(_) if text.pop() != Some('\n') => return Ok(Err(io::ErrorKind::UnexpectedEof.into())),
                Ok(_) => {}
            }
            match (Line::parse(&text), serde_json::from_str(&text)) {
                (Some(line), _) => self.show(&line)?,
                (_, Ok(Notice::Hello { run, after })) => (self.run, self.seq) = (Some(run), after),
                (_, Ok(Notice::CaughtUp)) if self.args.no_follow => return Ok(Ok(())),
                (_, Ok(Notice::CaughtUp)) => (self.not_before, live) = (None, true),
                (None, Err(_)) => {}
            }
        }
    }

    fn read_journal(&mut self, journal: &Journal) -> Result<io::Result<()>> {
        loop {
            match journal.after(self.seq) {
                Ok(lines) if !lines.is_empty() => lines.iter().try_for_each(|line| self.show(line))?,
                other => return Ok(other.map(drop)),
            }
        }
    }

    fn show(&mut self, line: &Line) -> Result<()> {
        let missed = if self.seq == 0 { 0 } else { line.seq.saturating_sub(self.seq + 1) };
        self.seq = line.seq;
        let Ok(record) = serde_json::from_str::<Record>(&line.json) else { return Ok(()) };
        if self.not_before.zip(humantime::parse_rfc3339(&record.time).ok()).is_some_and(|(limit, time)| time < limit) {
            return Ok(());
        }
        if missed > 0 {
            let notice = publisher::record(None, &record.node, Event::lost(Buffer::Reader, missed));
            self.print(&notice, &terminal::json(&notice))?;
        }
        if self.wants(&record.event) { self.print(&record, &line.json) } else { Ok(()) }
    }

    /// A loss passes every filter: what was lost may have matched.
    fn wants(&self, event: &Event) -> bool {
        let (TailArgs { cause, webhook, .. }, topic) = (self.args, event.topic());
        let mut names =
            topic.iter().flat_map(|(_, names)| names.webhooks.iter().map(|webhook| &webhook.name).chain(&names.target));
        let named = webhook.is_empty() || names.any(|name| webhook.iter().any(|wanted| name.contains(wanted)));
        matches!(event, Event::Lost { .. })
            || (named && (cause.is_empty() || topic.is_some_and(|(own, _)| cause.contains(&own))))
    }

    /// JSON is passed on as it came, with any fields that a later agent has added.
    fn print(&self, record: &Record, json: &str) -> Result<()> {
        print(&if self.format == Format::Json {
            terminal::harmless(json) + "\n"
        } else {
            text::event(record, self.palette)
        })
        .map(drop)
    }
}
