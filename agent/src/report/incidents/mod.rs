//! `incidents` as a list for a terminal, and as Markdown for a postmortem.

mod markdown;

use super::{
    terminal::{self, Format, Palette, Tone},
    text,
    text::Paragraph,
};
use crate::model::{IncidentReport, OnNode, SCHEMA, WallTime, listed};

/// Whether one master was hit, or all.
fn extent(report: &IncidentReport) -> String {
    let names = |nodes: &std::collections::BTreeSet<String>| listed(&Vec::from_iter(nodes));
    let (hit, spared) = (names(&report.nodes), names(&report.spared_nodes));
    let known = match (report.nodes.len(), report.spared_nodes.len()) {
        (1, 0) if report.unknown_nodes.is_empty() => format!("{hit}, the only one that was read"),
        (count, 0) if report.unknown_nodes.is_empty() => format!("all {count} were hit: {hit}"),
        (_, 0) => hit,
        (1, _) => format!("only one was hit: {hit}. No failure was recorded on {spared}"),
        (count, others) => {
            format!("{count} of {} were hit: {hit}. No failure was recorded on {spared}", count + others)
        }
    };
    if report.unknown_nodes.is_empty() {
        known
    } else {
        format!("{known}. The records of {} begin later", names(&report.unknown_nodes))
    }
}

/// The output in pieces, so that thousands of incidents are never held as text at once. The records of all that were
/// read go back to `known_since`, and `asked_since` is the start of the period.
pub fn render(
    reports: impl Iterator<Item = IncidentReport>,
    (asked_since, known_since): (Option<WallTime>, Option<WallTime>),
    format: Format,
    palette: Palette,
) -> impl Iterator<Item = String> {
    let mut reports = reports.peekable();
    let begin_later = known_since.filter(|known| asked_since.is_none_or(|asked| asked < *known)).map(WallTime::short);
    let (opening, between, closing) = match (format, begin_later) {
        (Format::Json, _) => (
            "{\"incidents\":[",
            ",",
            format!("],\"known_since\":{},\"schema\":{SCHEMA}}}\n", terminal::json(&known_since)),
        ),
        (_, Some(time)) if reports.peek().is_none() => {
            ("", "", format!("No incidents since {time}, when the records begin.\n"))
        }
        (_, None) if reports.peek().is_none() => {
            (if known_since.is_some() { "No incidents.\n" } else { "There are no records yet.\n" }, "", String::new())
        }
        (_, Some(time)) if asked_since.is_some() => ("", "\n", format!("\nThe records are whole only since {time}.\n")),
        _ => ("", "\n", String::new()),
    };
    let entries = reports.enumerate().map(move |(index, report)| {
        let text = match format {
            Format::Json => terminal::json(&report),
            Format::Text => entry(&report, palette),
            Format::Markdown => markdown::report(&report),
        };
        if index == 0 { text } else { format!("{between}{text}") }
    });
    [opening.to_owned()].into_iter().chain(entries).chain([closing])
}

fn entry(report: &IncidentReport, palette: Palette) -> String {
    let incident = &report.incident;
    let (tone, end) =
        incident.end.map_or((Tone::Bad, "still open".into()), |end| (Tone::Faint, format!("to {}", end.short())));
    let parts = [
        palette.paint(Tone::Faint, incident.start.short()),
        palette.paint(tone, end),
        palette.paint(Tone::Strong, &incident.target),
    ];
    let mut lines = vec![("cost", incident.end_in_words()), ("masters", extent(report))];
    lines.extend(incident.webhooks.iter().map(|webhook| ("webhook", text::webhook(webhook))));
    lines.push(("causes", listed(&incident.causes)));
    let mut lines = Vec::from_iter(lines.into_iter().map(|(label, line)| (label, Paragraph::Prose(line))));
    match &incident.root_cause {
        Some(found) => lines.extend(text::reason(found, text::Detail::Brief)),
        None => lines.extend(
            report
                .changes
                .first()
                .map(|change| ("change", Paragraph::Prose(format!("On {}, {}", change.node, change.what.summary)))),
        ),
    }
    if let Some(OnNode { what: verdict, .. }) = report.main_verdict() {
        lines.extend(verdict.way_out().blocked.clone().map(|blocked| ("blocked", Paragraph::Prose(blocked))));
        lines.extend(text::fix(verdict));
    }
    lines.extend(
        report
            .response
            .iter()
            .map(|deed| ("response", Paragraph::Prose(format!("{} {}", deed.time.time_of_day(), deed.summary)))),
    );
    text::line(&parts, None) + &text::lines(&lines, palette)
}
