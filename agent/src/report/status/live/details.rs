//! What the live view says of the selected target.

use std::time::Duration;

use ratatui::text::Line;

use super::{LiveView, draw::span};
use crate::{
    model::{BackendStatus, LatestCall, Outcome, Recent, Record, State, TargetStatus, format_duration, target_keys},
    report::{
        status::{
            latency,
            masters::{self, MergedTarget},
            state,
        },
        terminal,
        terminal::{Cell, Tone, escape_controls, wrap_to},
        text,
    },
};

const LABEL_WIDTH: usize = 9;
const MOST_EVENTS: usize = 50;

pub struct Section {
    pub lines: Vec<Line<'static>>,
    /// How many of them it gets first, where not all fit.
    least: usize,
}

pub fn wrapped(width: usize, label: &str, (tone, text): &Cell) -> Vec<Line<'static>> {
    let indent = if label.is_empty() { 0 } else { LABEL_WIDTH };
    let text = wrap_to(width.saturating_sub(indent), "", "", &escape_controls(text));
    labelled(label, text.lines().map(|line| vec![(*tone, line.to_owned())]))
}

fn labelled(label: &str, lines: impl Iterator<Item = Vec<Cell>>) -> Vec<Line<'static>> {
    under(label, lines, if label.is_empty() { 0 } else { LABEL_WIDTH })
}

fn under(label: &str, lines: impl Iterator<Item = Vec<Cell>>, indent: usize) -> Vec<Line<'static>> {
    let line = |(index, cells): (usize, Vec<Cell>)| {
        [(Tone::Faint, format!("{:indent$}", if index == 0 { label } else { "" }))]
            .iter()
            .chain(&cells)
            .map(span)
            .collect()
    };
    lines.enumerate().map(line).collect()
}

/// Each section gets its least, and then one more line in turn.
pub fn fit(sections: Vec<Section>, height: usize) -> Vec<Line<'static>> {
    let mut shares = Vec::from_iter(sections.iter().map(|section| section.least.min(section.lines.len())));
    for index in (0..height).flat_map(|_| 0..sections.len()) {
        shares[index] +=
            usize::from(shares.iter().sum::<usize>() < height && shares[index] < sections[index].lines.len());
    }
    sections.into_iter().zip(shares).flat_map(|(section, share)| section.lines.into_iter().take(share)).collect()
}

pub fn sections(view: &LiveView, target: &MergedTarget, width: usize) -> Vec<Section> {
    let mut sections = Vec::new();
    let mut add = |least, lines| sections.push(Section { lines, least });
    let prose = |label, tone, text: String| wrapped(width, label, &(tone, text));
    let own = view
        .statuses()
        .flat_map(|status| &status.targets)
        .filter(|own| target.on_each.iter().flatten().any(|it| (&it.target, it.netns) == (&own.target, own.netns)))
        .min_by_key(|own| own.state);
    let verdict = own.and_then(|own| own.verdict.as_ref());
    if let Some(verdict) = verdict {
        add(2, prose("", Tone::Plain, verdict.summary.clone()));
        let is_whole = view.mode == super::Mode::Details;
        let mut paragraphs = Vec::<(&str, Vec<Line>)>::new();
        for (label, step) in text::paragraphs(verdict, text::Detail::Brief) {
            let lines = match step {
                text::Paragraph::Prose(text) => {
                    let text = wrap_to(width.saturating_sub(LABEL_WIDTH), "", "", &escape_controls(&text));
                    Vec::from_iter(text.lines().map(String::from))
                }
                text::Paragraph::Command(command) => {
                    terminal::wrap_command(width.saturating_sub(LABEL_WIDTH), &command)
                }
            };
            let lines = under(label, lines.into_iter().map(|line| vec![(Tone::Plain, line)]), LABEL_WIDTH);
            match paragraphs.last_mut().filter(|_| label.is_empty()) {
                Some((_, earlier)) => earlier.extend(lines),
                None => paragraphs.push((label, lines)),
            }
        }
        for (label, lines) in paragraphs {
            match label {
                // A command that was cut short must not be copied.
                "way out" => add(lines.len(), lines),
                "why" | "fix" => add(2, lines),
                "blocked" | "evidence" => add(1, lines),
                _ if is_whole => add(0, lines),
                _ => {}
            }
        }
    }
    if let Some(ended) = own.and_then(crate::report::status::ended) {
        add(2, prose("ended", Tone::Good, ended));
    }
    let cause = target.causes().first().copied();
    if target.worst() == State::Ok || cause.is_some_and(text::is_on_the_path) {
        add(1, vec![text::path(cause).iter().map(span).collect()]);
    }
    let keys = own.map(keys).unwrap_or_default();
    let is_ours = |others: Vec<_>| others.iter().any(|key| keys.contains(key));
    for incident in view
        .statuses()
        .filter(|_| view.is_local())
        .flat_map(|status| &status.incidents)
        .filter(|incident| is_ours(incident.keys()))
    {
        add(1, prose("incident", if incident.end.is_none() { Tone::Bad } else { Tone::Good }, incident.end_in_words()));
    }
    if view.is_local() {
        add(1, prose("minute", Tone::Plain, last_minute(&target.recent())));
    } else {
        for (own, title) in target.on_each.iter().zip(masters::column_titles(&view.masters)) {
            let Some(own) = own else { continue };
            let ((tone, state), cause) =
                (state(own.state), own.cause.map_or(String::new(), |cause| format!(" ({cause})")));
            add(2, wrapped(width, &title, &(tone, format!("{state}{cause}: {}", last_minute(&own.recent)))));
        }
    }
    add(1, labelled("pods", own.iter().flat_map(|own| &own.backends).map(pod)));
    add(1, labelled("calls", own.iter().flat_map(|own| &own.latest_calls).map(call)));
    add(
        1,
        labelled(
            "events",
            view.events.iter().rev().filter(|record| is_ours(record.event.keys())).take(MOST_EVENTS).map(event),
        ),
    );
    add(1, labelled("webhook", target.webhooks().iter().map(|webhook| vec![(Tone::Plain, text::webhook(webhook))])));
    for (label, detail) in verdict
        .map(text::details)
        .into_iter()
        .flatten()
        .filter(|(label, _)| ["pod", "evidence", "before"].contains(label))
    {
        add(0, prose(label, Tone::Plain, detail));
    }
    sections
}

/// With no kubeconfig a row goes by its address, and only its verdict has the Service.
fn keys(row: &TargetStatus) -> Vec<crate::model::TargetKey<'_>> {
    let service = row.verdict.as_ref().and_then(|verdict| verdict.subject.names.service.as_ref());
    target_keys(Some(&row.target), service, &row.webhooks)
}

fn last_minute(recent: &Recent) -> String {
    let mut parts = vec![format!("{} call{}", recent.calls, if recent.calls == 1 { "" } else { "s" })];
    parts.extend(Some(recent.failed.in_words()).filter(|words| !words.is_empty()));
    parts.extend(super::super::denials(recent));
    if let Some((mean, longest)) = recent.answers.mean().zip(recent.answers.longest()) {
        let share = |seconds: u32| {
            format!(", {:.0}% of its {seconds} s timeout", longest.as_secs_f64() * 100.0 / f64::from(seconds.max(1)))
        };
        parts.push(format!(
            "answers in {}, the slowest in {}{}",
            latency(mean),
            latency(longest),
            recent.timeout_seconds.map(share).unwrap_or_default()
        ));
    }
    parts.extend(recent.handshakes.mean().map(|mean| format!("handshakes in {}", latency(mean))));
    parts.join("; ")
}

fn pod(backend: &BackendStatus) -> Vec<Cell> {
    vec![state(backend.state), (Tone::Plain, format!(" {}: {}", backend.name, last_minute(&backend.recent)))]
}

fn call(call: &LatestCall) -> Vec<Cell> {
    let tone = match call.outcome {
        Outcome::Answered => Tone::Good,
        Outcome::Cancelled => Tone::Faint,
        Outcome::Rejected | Outcome::AdmittedUnchecked => Tone::Bad,
    };
    let cause = call.cause.map_or(String::new(), |cause| format!("  {cause}"));
    vec![
        (Tone::Faint, format!("{:<10}", format!("{} ago", format_duration(Duration::from_millis(call.ago_ms))) + " ")),
        (tone, call.outcome.to_string()),
        (Tone::Plain, format!(" in {}{cause}  {}", latency(Duration::from_micros(call.took_us)), call.webhook)),
    ]
}

fn event(Record { time, event, .. }: &Record) -> Vec<Cell> {
    let about = event.topic().map_or(String::new(), |(cause, _)| cause.to_string());
    vec![
        (Tone::Faint, format!("{}Z ", time.time_of_day())),
        (text::tone(event), event.kind().to_string()),
        (Tone::Plain, format!("  {about}")),
    ]
}
