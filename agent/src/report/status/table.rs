//! One agent's status as text.

use std::collections::BTreeMap;

use super::{FIGURES, figures, heading, plain, state, webhooks};
use crate::{
    model::{BackendStatus, Finding, Overview, Status, TargetOverview, TargetStatus, listed},
    report::{
        terminal::{Cell, Palette, Tone, wrap},
        text,
    },
};

pub fn text(status: &Status, palette: Palette) -> String {
    let mut out = wrap("", "  ", &palette.paint(Tone::Strong, heading(status)));
    let broken = Vec::from_iter(status.verdicts());
    out.extend(
        broken
            .iter()
            .map(|verdict| text::verdict(None, verdict, palette) + &text::painted_path(verdict.cause, palette)),
    );
    out.extend(broken.first().map(|_| "\n"));
    let ranges = status
        .ranges
        .iter()
        .map(|range| ("range", format!("{} {}", range.range, if range.up { "up" } else { "BROKEN" })));
    let lost = (status.lost > 0).then(|| ("lost", format!("{} records", status.lost)));
    let probes = status.probes.iter().map(|place| ("probes", place.clone()));
    let limits = status.limits.iter().map(|limit| ("limit", limit.clone()));
    let lasting = status.incidents.iter().filter(|incident| incident.end.is_none());
    let incidents = lasting.map(|incident| {
        ("incident", format!("{} since {}: {}", incident.target, incident.start.short(), incident.cost_in_words()))
    });
    out.extend(
        ranges
            .chain(probes)
            .chain(limits)
            .chain(lost)
            .chain(incidents)
            .chain(status.targets.iter().filter_map(super::ended).map(|line| ("ended", line)))
            .map(|(label, line)| text::labelled(label, &line, palette)),
    );

    let overview = Overview::from(status);
    let with_pods = |(overview, target): (_, &TargetStatus)| [row(overview)].into_iter().chain(pod_rows(target));
    let rows = Vec::from_iter(overview.targets.iter().zip(&status.targets).flat_map(with_pods));
    out += &if rows.is_empty() {
        "\nNo webhook has been called yet.\n".to_owned()
    } else {
        let titles = [&["TARGET", "STATE", "CAUSE"][..], &FIGURES, &[""]].concat();
        format!(
            "\n{}{}\n",
            palette.table(&titles, &rows),
            palette.paint(Tone::Faint, "The figures are those of the last minute.")
        )
    };

    out.extend(status.targets.iter().filter_map(denials).map(|line| text::labelled("denied", &line, palette)));
    out.extend(status.targets.iter().flat_map(namesakes).map(|line| text::labelled("shared", &line, palette)));
    out + &risks(status, &broken, palette)
}

/// While calls fail, the risks get one line each, so that they do not bury the verdicts.
fn risks(status: &Status, verdicts: &[&Finding], palette: Palette) -> String {
    let is_shown = |risk: &Finding| verdicts.iter().any(|shown| shown.key() == risk.key());
    let rating = || palette.paint(Tone::Warning, "risk");
    let text = |risk: &Finding| match verdicts {
        [] => text::verdict(Some(rating()), risk, palette),
        _ => text::brief_verdict(rating(), risk, palette),
    };
    status.risks.iter().filter(|risk| !is_shown(risk)).map(text).collect()
}

fn row(target: &TargetOverview) -> Vec<Cell> {
    let names = [(Tone::Plain, target.title()), state(target.state), plain(target.cause)];
    names.into_iter().chain(figures(&target.recent)).chain([(Tone::Faint, webhooks(&target.webhooks))]).collect()
}

/// A target with one pod needs no second row.
fn pod_rows(target: &TargetStatus) -> Vec<Vec<Cell>> {
    let row = |backend: &BackendStatus| {
        let names = [(Tone::Faint, format!("  {}", backend.name)), state(backend.state), plain(Some(""))];
        names
            .into_iter()
            .chain(figures(&backend.recent))
            .chain([(Tone::Faint, backend.node.clone().unwrap_or_default())])
            .collect()
    };
    target.backends.iter().filter(|_| target.backends.len() > 1).map(row).collect()
}

fn denials(target: &TargetStatus) -> Option<String> {
    Some(format!("{}: {}", target.target, super::denials(&target.recent)?))
}

/// A call does not show its configuration, so these share their counts.
fn namesakes(target: &TargetStatus) -> Vec<String> {
    let mut holders = BTreeMap::<_, Vec<_>>::new();
    for webhook in &target.webhooks {
        holders.entry((&webhook.name, webhook.kind)).or_default().extend(&webhook.configuration);
    }
    let line = |((name, _), configurations): (_, Vec<_>)| {
        format!(
            "{}: the configurations {} each have a {name}, and are counted together",
            target.target,
            listed(&configurations)
        )
    };
    holders.into_iter().filter(|(_, configurations)| configurations.len() > 1).map(line).collect()
}
