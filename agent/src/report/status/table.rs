//! One agent's status as text.

use std::collections::{BTreeMap, BTreeSet};

use super::{FIGURES, figures, heading, plain, state, webhooks};
use crate::{
    model::{BackendStatus, Cause, Finding, Incident, Overview, State, Status, TargetOverview, TargetStatus, listed},
    report::{
        terminal::{Cell, Palette, Tone, wrap},
        text,
        text::Detail,
    },
};

/// While calls fail, the table has at most so many rows for the targets that work.
const MOST_WORKING: usize = 3;

/// The table comes first, then the verdicts, and last what the agent itself sees.
pub fn text(status: &Status, detail: Detail, palette: Palette) -> String {
    let broken = Vec::from_iter(status.verdicts());
    let is_brief = detail == Detail::Brief && !broken.is_empty();
    let incident_of = |finding: &Finding| {
        let mut lasting = status.incidents.iter().filter(|incident| incident.end.is_none());
        lasting.find(|incident| incident.keys().iter().any(|key| finding.subject.names.keys().contains(key)))
    };
    let verdict = |finding: &&Finding| {
        let diagram =
            if finding.root_cause.is_none() { text::painted_path(finding.cause, palette) } else { String::new() };
        text::verdict_in(incident_of(finding), None, finding, detail, palette) + &diagram
    };
    let mut out = table(status, is_brief, palette) + &String::from_iter(broken.iter().map(verdict));
    out += &risks(status, &broken, detail, palette);

    let ranges = status.ranges.iter().filter(|_| !is_brief);
    let mut lines = Vec::from_iter(
        ranges.map(|range| ("range", format!("{} {}", range.range, if range.up { "up" } else { "BROKEN" }))),
    );
    lines.extend(status.probes.iter().filter(|_| !is_brief).map(|place| ("probes", place.clone())));
    lines.extend(status.limits.iter().map(|limit| ("limit", limit.clone())));
    lines.extend((status.lost > 0).then(|| ("lost", format!("{} records", status.lost))));
    let is_untold = |incident: &&Incident| {
        incident.end.is_none() && !broken.iter().any(|finding| incident_of(finding) == Some(incident))
    };
    lines.extend(status.incidents.iter().filter(is_untold).map(|incident| {
        ("incident", format!("{} since {}: {}", incident.target, incident.start.short(), incident.cost_in_words()))
    }));
    lines.extend(status.targets.iter().filter_map(super::ended).map(|line| ("ended", line)));
    lines.extend(status.targets.iter().filter_map(denials).map(|line| ("denied", line)));
    lines.extend(status.targets.iter().flat_map(namesakes).map(|line| ("shared", line)));
    out += &format!("\n{}", wrap("", "  ", &palette.paint(Tone::Strong, heading(status))));
    out + &String::from_iter(lines.iter().map(|(label, line)| text::labelled(label, line, palette)))
}

fn table(status: &Status, is_brief: bool, palette: Palette) -> String {
    if status.targets.is_empty() {
        return "No webhook has been called yet.\n".into();
    }
    let working = status.targets.iter().filter(|target| target.state >= State::Ok).count();
    let left_out = if is_brief && working > MOST_WORKING { working } else { 0 };
    let with_pods = |(overview, target): (_, &TargetStatus)| {
        let has_pods_that_differ = target.backends.iter().any(|pod| pod.state != target.backends[0].state);
        [row(overview)]
            .into_iter()
            .chain(pod_rows(target).into_iter().filter(move |_| !is_brief || has_pods_that_differ))
    };
    let overview = Overview::from(status);
    let shown = overview.targets.iter().zip(&status.targets).take(status.targets.len() - left_out);
    let mut rows = Vec::from_iter(shown.flat_map(with_pods));
    // The verdicts name the webhooks.
    rows.iter_mut().filter(|_| is_brief).filter_map(|cells| cells.last_mut()).for_each(|(_, names)| names.clear());
    let titles = [&["TARGET", "STATE", "CAUSE"][..], &FIGURES, &[""]].concat();
    let note = match left_out {
        0 => "The figures are those of the last minute.".into(),
        count => format!("The figures are those of the last minute. {count} more targets show no fault."),
    };
    palette.table(&titles, &rows) + &wrap("", "", &palette.paint(Tone::Faint, note))
}

/// While calls fail, the risks share one line, so that they do not bury the verdicts. A bypass is always shown whole.
fn risks(status: &Status, verdicts: &[&Finding], detail: Detail, palette: Palette) -> String {
    let is_shown = |risk: &Finding| verdicts.iter().any(|shown| shown.key() == risk.key());
    let is_whole = |risk: &&Finding| verdicts.is_empty() || detail == Detail::All || risk.cause == Cause::Bypassed;
    let (whole, others): (Vec<_>, Vec<_>) = status.risks.iter().filter(|risk| !is_shown(risk)).partition(is_whole);
    let whole =
        whole.iter().map(|risk| text::verdict(Some(palette.paint(Tone::Warning, "risk")), risk, detail, palette));
    let causes = Vec::from_iter(BTreeSet::from_iter(others.iter().map(|risk| risk.cause)));
    let others =
        (!causes.is_empty()).then(|| text::labelled("risks", &format!("{}: see --verbose", listed(&causes)), palette));
    whole.chain(others).collect()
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
