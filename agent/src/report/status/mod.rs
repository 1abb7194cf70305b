//! `status` for people: one agent's table, all masters side by side, and the live view of either.

pub mod live;
pub mod masters;
pub mod table;

use std::time::Duration;

use super::terminal::{Cell, Tone};
use crate::model::{CacheFreshness, EndedFault, Recent, State, Status, TargetStatus, WebhookName, format_duration};

fn state(state: State) -> Cell {
    let tone = match state {
        State::Broken | State::Stalled | State::Failing => Tone::Bad,
        State::Degraded => Tone::Warning,
        State::Ok => Tone::Good,
        State::Idle => Tone::Faint,
    };
    (tone, state.to_string())
}

fn plain(text: Option<impl ToString>) -> Cell {
    (Tone::Plain, text.map_or("-".into(), |text| text.to_string()))
}

/// "0.4 ms", "12 ms" or "2.5 s".
fn latency(time: Duration) -> String {
    match time.as_micros() {
        micros @ ..10_000 => format!("{:.1} ms", micros as f64 / 1e3),
        ..1_000_000 => format!("{} ms", time.as_millis()),
        _ => format!("{:.1} s", time.as_secs_f64()),
    }
}

const FIGURES: [&str; 3] = ["CALLS", "FAILED", "SLOWEST/LIMIT"];

/// The cells under [`FIGURES`].
fn figures(recent: &Recent) -> [Cell; 3] {
    let timeout = recent.timeout_seconds.map(|seconds| Duration::from_secs(seconds.into()));
    let is_near = recent.answers.longest().zip(timeout).is_some_and(|(longest, timeout)| longest >= timeout / 2);
    let limit = timeout.map_or(String::new(), |timeout| format!("/{} s", timeout.as_secs()));
    [
        plain(Some(recent.calls)),
        (if recent.failures() > 0 { Tone::Bad } else { Tone::Plain }, recent.failures().to_string()),
        (
            if is_near { Tone::Warning } else { Tone::Plain },
            recent.answers.longest().map_or("-".into(), latency) + &limit,
        ),
    ]
}

/// "12 of 40 requests denied, 3 with a 5xx code".
fn denials(recent: &Recent) -> Option<String> {
    let faults = if recent.denied_5xx > 0 { format!(", {} with a 5xx code", recent.denied_5xx) } else { String::new() };
    (recent.denied > 0).then(|| format!("{} of {} requests denied{faults}", recent.denied, recent.calls))
}

/// "default/guard: its last failure (refused) was 40 s ago".
fn ended(target: &TargetStatus) -> Option<String> {
    let EndedFault { cause, ago_ms } = target.ended?;
    let ago = format_duration(Duration::from_millis(ago_ms));
    let since = if target.state == State::Idle { ", and no call has been made since" } else { "" };
    Some(format!("{}: its last failure ({cause}) was {ago} ago{since}", target.target))
}

fn webhooks(all: &[WebhookName]) -> String {
    match all {
        [] => String::new(),
        [only] => only.name.clone(),
        [first, rest @ ..] => format!("{} and {} more", first.name, rest.len()),
    }
}

fn heading(status: &Status) -> String {
    let processes =
        Vec::from_iter(status.processes.iter().map(|process| format!("{} ({})", process.process, process.pid)));
    let watching = if let Some(monitor) = &status.monitor {
        format!("monitoring through the API; apiservers read: {}", monitor.apiservers)
    } else if processes.is_empty() {
        "waiting for an apiserver".to_owned()
    } else {
        format!("watching {}", processes.join(", "))
    };
    let names = match status.names {
        CacheFreshness::None => "no cluster names",
        CacheFreshness::Stale => "names are stale",
        CacheFreshness::Current => "names are current",
    };
    format!("{}: {watching}; {names}", status.node)
}
