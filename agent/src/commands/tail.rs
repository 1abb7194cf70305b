//! `tail`: the recent events, and then the live ones.

use std::{
    io,
    os::fd::AsFd,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Result, bail};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::{ClosedPipe, flags, period::Period, print, webhook_filter::WebhookFilter};
use crate::{
    model::{Buffer, Cause, Event, Record, WallTime},
    report::{
        control_client::{self, Feed, FeedItem},
        digest::Digest,
        publisher,
        terminal::{self, Format, Palette},
        text,
    },
    state::journal::{Journal, Line},
};

const HISTORY: Duration = Duration::from_secs(3600);
/// A configuration may be created while the events are followed.
const REFRESH_NAMES: Duration = Duration::from_secs(5);

/// Print the last hour's events, and follow new ones
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sudo hookwatch tail --since 10m --webhook istio
  sudo hookwatch tail --since 09:00 --until 09:30 --verbose
  sudo hookwatch tail --no-follow --cause syn_unanswered | jq .backend")]
pub struct TailArgs {
    #[command(flatten)]
    period: Period,
    /// Show only events with this cause
    #[arg(long, env = "HOOKWATCH_CAUSE", value_delimiter = ',', hide_possible_values = true)]
    cause: Vec<Cause>,
    /// Show only webhooks with this in their name
    ///
    /// The name of a webhook's configuration or Service matches too.
    #[arg(long, env = "HOOKWATCH_WEBHOOK", value_name = "NAME", value_delimiter = ',')]
    webhook: Vec<String>,
    /// Do not wait for new events
    #[arg(long, env = "HOOKWATCH_NO_FOLLOW", value_parser = clap::builder::FalseyValueParser::new())]
    no_follow: bool,
    /// Print every event, as JSON output does
    #[arg(long, short, env = "HOOKWATCH_VERBOSE", value_parser = clap::builder::FalseyValueParser::new())]
    verbose: bool,
    #[command(flatten)]
    socket: flags::SocketPath,
    #[command(flatten)]
    state: flags::StateDir,
}

enum Style {
    Json,
    Whole(Palette),
    Quiet(Digest),
}

struct Printer<'a> {
    args: &'a TailArgs,
    style: Style,
    filter: WebhookFilter<'a>,
    refreshed: Instant,
    /// Applies to history only, so that a jump of the clock hides no live event.
    not_before: Option<WallTime>,
}

pub fn run(args: &TailArgs, format: Format) -> Result<()> {
    args.period.check()?;
    let (Period { since, until }, socket, now) =
        (&args.period, &args.socket.socket, || WallTime::from(SystemTime::now()));
    let style = match format {
        Format::Json => Style::Json,
        _ if args.verbose => Style::Whole(Palette::for_stdout()),
        _ => Style::Quiet(Digest::new(Palette::for_stdout())),
    };
    let not_before = Some(since.unwrap_or(until.unwrap_or(now()).min(now()) - HISTORY));
    let mut printer = Printer {
        args,
        style,
        filter: WebhookFilter::new(&args.webhook, &args.socket, &args.state),
        refreshed: Instant::now(),
        not_before,
    };
    let (mut feed, mut has_told) = (Feed::new(socket, &args.state.state_dir), false);
    loop {
        let is_over = args.no_follow || until.is_some_and(|until| until <= now());
        let is_first = printer.not_before.is_some();
        match feed.read() {
            FeedItem::Event { line, missed } => {
                printer.show(&line, missed)?;
                continue;
            }
            FeedItem::CaughtUp | FeedItem::Quiet => {}
            FeedItem::NoAgent { socket: error, .. } if is_first && control_client::is_turned_away(&error) => {
                return Err(control_client::unreachable(socket, &error));
            }
            FeedItem::NoAgent { socket: error, journal: Some(why) }
                if is_first && (is_over || why.kind() == io::ErrorKind::PermissionDenied) =>
            {
                let folder = Journal::in_folder(&args.state.state_dir).folder;
                bail!(
                    "{}. Its journal, {}, cannot be read either: {why}",
                    control_client::unreachable(socket, &error),
                    folder.display()
                );
            }
            FeedItem::NoAgent { .. } if is_over || std::mem::replace(&mut has_told, true) => {}
            FeedItem::NoAgent { .. } => {
                terminal::warn(&format!("no agent answers on {}; waiting for it", socket.display()))
            }
        }
        if printer.not_before.take().is_some() {
            printer.filter.warn_of_unknown();
        }
        if is_over {
            return Ok(());
        }
        end_if_unread()?;
    }
}

/// Standard output's reader may leave while there is nothing to print.
fn end_if_unread() -> Result<()> {
    let stdout = io::stdout();
    let has_left =
        poll(&mut [PollFd::new(stdout.as_fd(), PollFlags::empty())], PollTimeout::ZERO).is_ok_and(|ready| ready > 0);
    if has_left { Err(anyhow::Error::msg(ClosedPipe)) } else { Ok(()) }
}

impl Printer<'_> {
    fn show(&mut self, line: &Line, missed: u64) -> Result<()> {
        let Ok(record) = serde_json::from_str::<Record>(&line.json) else { return Ok(()) };
        if self.not_before.is_none() && self.refreshed.elapsed() > REFRESH_NAMES {
            self.filter.refresh(&self.args.socket, &self.args.state);
            self.refreshed = Instant::now();
        }
        let is_wanted = self.wants(&record.event);
        if Some(record.time) < self.not_before || self.args.period.until.is_some_and(|until| record.time > until) {
            return Ok(());
        }
        if missed > 0 {
            let notice = publisher::record(None, &record.node, Event::lost(Buffer::Reader, missed));
            self.print(&notice, &terminal::json(&notice))?;
        }
        if is_wanted { self.print(&record, &line.json) } else { Ok(()) }
    }

    /// A loss passes every filter: what was lost may have matched.
    fn wants(&mut self, event: &Event) -> bool {
        let causes = &self.args.cause;
        let has_cause = causes.is_empty() || event.topic().is_some_and(|(own, _)| causes.contains(&own));
        (self.filter.admits_event(event) && has_cause) || matches!(event, Event::Lost { .. })
    }

    /// JSON is passed on as it came, with any fields that a later agent has added.
    fn print(&mut self, record: &Record, json: &str) -> Result<()> {
        let text = match &mut self.style {
            Style::Json => terminal::escape_controls(json) + "\n",
            Style::Whole(palette) => text::event(record, text::Detail::All, *palette),
            Style::Quiet(digest) => digest.text(record),
        };
        print(&text).map(drop)
    }
}
