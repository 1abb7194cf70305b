//! The text form of `status`.

use strum::VariantArray;

use super::{
    terminal::{Palette, Tone},
    text,
};
use crate::{
    diagnose::causes,
    model::{CallCounts, Finding, Hop, Names, State, Status, TargetStatus},
};

pub fn render(status: &Status, palette: Palette) -> String {
    let processes: Vec<_> =
        status.processes.iter().map(|process| format!("{} ({})", process.process, process.pid)).collect();
    let watching = if processes.is_empty() {
        "waiting for an apiserver".to_owned()
    } else {
        format!("watching {}", processes.join(", "))
    };
    let names = match status.names {
        Names::None => "no cluster names",
        Names::Stale => "names are stale",
        Names::Current => "names are current",
    };
    let mut out = palette.paint(Tone::Strong, format!("{}: {watching}; {names}", status.node)) + "\n";
    let ranges = status
        .ranges
        .iter()
        .map(|range| ("range", format!("{} {}", range.range, if range.up { "up" } else { "BROKEN" })));
    let lost = (status.lost > 0).then(|| ("lost", format!("{} records", status.lost)));
    let probes = status.probes.iter().map(|place| ("probes", place.clone()));
    for (label, line) in
        ranges.chain(probes).chain(status.limits.iter().map(|limit| ("limit", limit.clone()))).chain(lost)
    {
        out += &text::labelled(label, &line, palette);
    }
    out += "\n";
    let rows: Vec<_> = status.targets.iter().map(row).collect();
    out += &if rows.is_empty() {
        "No webhook has been called yet.\n".to_owned()
    } else {
        palette.table(&["TARGET", "STATE", "CAUSE", "OPEN", "CALLS", "FAILURES", "HANDSHAKE", "WEBHOOKS"], &rows)
    };

    let targets = status
        .targets
        .iter()
        .filter(|target| target.state <= State::Degraded)
        .filter_map(|target| target.verdict.as_ref());
    let broken: Vec<_> = targets.chain(status.ranges.iter().filter_map(|range| range.verdict.as_ref())).collect();
    for verdict in &broken {
        out += &format!(
            "\n{}\n    {}\n{}",
            text::headline(verdict.cause, &verdict.subject, palette).join("  "),
            path(verdict, palette),
            text::body(verdict, palette)
        );
    }
    for risk in status.risks.iter().filter(|risk| broken.iter().all(|shown| shown.key() != risk.key())) {
        out += &format!(
            "\n{}  {}\n{}",
            palette.paint(Tone::Warning, "risk"),
            text::headline(risk.cause, &risk.subject, palette).join("  "),
            text::body(risk, palette)
        );
    }
    out
}

fn row(target: &TargetStatus) -> Vec<(Tone, String)> {
    let tone = match target.state {
        State::Broken | State::Stalled | State::Failing => Tone::Bad,
        State::Degraded => Tone::Warning,
        State::Ok => Tone::Good,
        State::Idle => Tone::Faint,
    };
    let webhooks = match &target.webhooks[..] {
        [] => None,
        [only] => Some(only.name.clone()),
        [first, rest @ ..] => Some(format!("{} and {} more", first.name, rest.len())),
    };
    let calls =
        (!target.calls.is_empty()).then(|| target.calls.iter().flat_map(|calls| calls.outcomes.values()).sum::<u64>());
    let failures = calls.map_or(target.failures, |_| target.calls.iter().map(CallCounts::failed).sum());
    let plain = |text: Option<String>| (Tone::Plain, text.unwrap_or_else(|| "-".into()));
    vec![
        plain(Some(
            target.netns.map_or(target.target.clone(), |netns| format!("{} (netns {})", target.target, netns.0)),
        )),
        (tone, target.state.to_string()),
        plain(target.cause.map(|cause| cause.to_string())),
        plain(Some(target.open_flows.to_string())),
        plain(calls.map(|calls| calls.to_string())),
        plain(Some(failures.to_string())),
        plain(target.handshake_ms.map(|ms| format!("{ms:.2} ms"))),
        plain(webhooks),
    ]
}

/// `apiserver ── address ── route ── translation ──✗ [network] ·· backend ·· TLS ·· answer`
fn path(verdict: &Finding, palette: Palette) -> String {
    let failing = causes::page(verdict.cause).hop;
    let hops = Hop::VARIANTS.iter().map(|&hop| {
        let (link, name, tone) = match failing.map(|failing| hop.cmp(&failing)) {
            Some(std::cmp::Ordering::Less) => (" ── ", hop.to_string(), Tone::Good),
            Some(std::cmp::Ordering::Equal) => (" ── ", format!("✗ [{hop}]"), Tone::Bad),
            _ => (" ·· ", hop.to_string(), Tone::Faint),
        };
        palette.paint(tone, format!("{}{name}", if hop == Hop::Apiserver { "" } else { link }))
    });
    hops.collect()
}
