//! Events and verdicts as text, for someone woken at night: what broke, the evidence, the fix.

use std::time::Duration;

use strum::VariantArray;

use super::{
    commands, terminal,
    terminal::{Palette, Tone, wrap},
};
use crate::{
    diagnose::causes,
    model::{
        Cause, Event, Evidence, FailurePolicy, Finding, Hop, Record, Subject, WayOut, WebhookName, format_duration,
        listed,
    },
};

/// Where the text after a label begins.
const INDENT: usize = 11;

pub fn tone(event: &Event) -> Tone {
    match event {
        Event::CallFailed(_)
        | Event::FlowFailed(_)
        | Event::PathBroken(_)
        | Event::TargetDown(_)
        | Event::IncidentOpened(_) => Tone::Bad,
        Event::FlowStalled(_) | Event::Risk(_) | Event::Lost { .. } => Tone::Warning,
        Event::FlowRecovered(_) | Event::PathRestored(_) | Event::TargetUp(_) | Event::IncidentClosed(_) => Tone::Good,
        _ => Tone::Strong,
    }
}

/// All that an event has to say.
pub fn event(record: &Record, palette: Palette) -> String {
    let mut out = first_line(record, palette);
    match &record.event {
        Event::CallFailed(call) => out += &(body(&call.finding, palette) + &labelled("error", &call.error, palette)),
        Event::Started { limits, .. } => out.extend(limits.iter().map(|limit| labelled("limit", limit, palette))),
        other => out.extend(other.finding().map(|finding| body(finding, palette))),
    }
    out
}

/// The time, the kind and the subject, and the summary unless that is a verdict's.
pub fn first_line(Record { time, event, .. }: &Record, palette: Palette) -> String {
    let mut parts = vec![palette.paint(Tone::Faint, time.short()), palette.paint(tone(event), event.kind())];
    match (event, event.finding()) {
        (_, Some(finding)) => {
            parts.extend(headline(finding.cause, &finding.subject, palette));
            parts.extend(finding.timing.map(|timing| palette.paint(Tone::Faint, format!("{} ms", timing.elapsed_ms))));
        }
        (Event::FlowRecovered(recovery) | Event::PathRestored(recovery) | Event::TargetUp(recovery), _) => {
            parts.extend(place(&recovery.subject).map(|place| palette.paint(Tone::Plain, place)))
        }
        (Event::IncidentClosed(news), _) => parts.push(palette.paint(Tone::Plain, &news.incident.target)),
        _ => parts.extend(event.topic().map(|(cause, _)| palette.paint(Tone::Strong, cause))),
    }
    line(&parts, event.finding().is_none().then(|| palette.paint(Tone::Plain, event.summary())))
}

/// A sentence that does not fit beside the parts goes below them.
pub fn line(parts: &[String], sentence: Option<String>) -> String {
    let head = parts.join("  ");
    let beside = wrap("", "  ", &[head.clone()].into_iter().chain(sentence.clone()).collect::<Vec<_>>().join("  "));
    match sentence {
        Some(sentence) if beside.lines().count() > 1 => wrap("", "  ", &head) + &wrap("  ", "  ", &sentence),
        _ => beside,
    }
}

fn place(Subject { ends, names, .. }: &Subject) -> Option<String> {
    (names.target.clone())
        .or(names.service.as_ref().map(ToString::to_string))
        .or(ends.range.map(|range| range.to_string()))
        .or(ends.dst.map(|dst| dst.to_string()))
}

/// The cause, and what it is about.
pub fn headline(cause: Cause, subject: &Subject, palette: Palette) -> Vec<String> {
    [palette.paint(Tone::Strong, cause)]
        .into_iter()
        .chain(place(subject).map(|place| palette.paint(Tone::Plain, place)))
        .collect()
}

/// A finding as a paragraph of its own, after a painted word such as "error".
pub fn verdict(rating: Option<String>, finding: &Finding, palette: Palette) -> String {
    let parts = Vec::from_iter(rating.into_iter().chain(headline(finding.cause, &finding.subject, palette)));
    format!("\n{}{}", line(&parts, None), body(finding, palette))
}

/// A finding as one line: its rating, its cause and what it is about.
pub fn brief_verdict(rating: String, finding: &Finding, palette: Palette) -> String {
    let mut parts = vec![rating];
    parts.extend(headline(finding.cause, &finding.subject, palette));
    let webhook = finding.subject.names.webhooks.first().filter(|_| finding.subject.names.target.is_none());
    parts.extend(webhook.map(|webhook| palette.paint(Tone::Plain, &webhook.name)));
    line(&parts, None)
}

pub fn labelled(label: &str, text: &str, palette: Palette) -> String {
    wrap(
        &format!("  {} ", palette.paint(Tone::Faint, format!("{label:<8}"))),
        &" ".repeat(INDENT),
        &palette.paint(Tone::Plain, text),
    )
}

/// The cause, then what is blocked, the fix and the way out, and the evidence last.
pub fn body(finding: &Finding, palette: Palette) -> String {
    let lines = |parts: Vec<(&str, String)>| {
        String::from_iter(parts.iter().map(|(label, text)| labelled(label, text, palette)))
    };
    let summary = wrap("  ", "  ", &palette.paint(Tone::Plain, &finding.summary));
    summary + &remedy(finding, palette) + &lines(details(finding))
}

/// What is blocked, the fix and the way out.
pub fn remedy(finding: &Finding, palette: Palette) -> String {
    let line = |(label, text): &(&str, Paragraph)| match text {
        Paragraph::Prose(text) => labelled(label, text, palette),
        Paragraph::Command(command) => {
            let lines = terminal::wrap_command(terminal::WIDTH - INDENT, command).join(&format!("\n{:INDENT$}", ""));
            format!("  {} {lines}\n", palette.paint(Tone::Faint, format!("{label:<8}")))
        }
    };
    paragraphs(finding).iter().map(line).collect()
}

pub enum Paragraph {
    Prose(String),
    /// It must still work when it is copied from the screen.
    Command(String),
}

pub fn fix(finding: &Finding) -> String {
    commands::fix(&finding.fix, finding.cluster_flags())
}

/// What is blocked, the fix and the way out, each with its label.
pub fn paragraphs(finding: &Finding) -> Vec<(&'static str, Paragraph)> {
    let WayOut { blocked, workaround, workaround_note } = finding.way_out().clone();
    let command = |all: &[_]| Paragraph::Command(commands::sequence(all, finding.cluster_flags()));
    let mut all = Vec::from_iter(blocked.map(|blocked| ("blocked", Paragraph::Prose(blocked))));
    all.push(("fix", Paragraph::Prose(fix(finding))));
    if let Some(workaround) = workaround {
        all.extend([("way out", command(&workaround.commands)), ("its cost", Paragraph::Prose(workaround.unenforced))]);
        all.extend(workaround_note.map(|note| ("note", Paragraph::Prose(note))));
        all.push(("undo", command(&workaround.undo)));
    } else {
        all.extend(workaround_note.map(|note| ("way out", Paragraph::Prose(note))));
    }
    all
}

/// What a finding is about and what it rests on, each under its label.
pub fn details(finding: &Finding) -> Vec<(&'static str, String)> {
    let names = &finding.subject.names;
    let stale = if names.stale { " [names from the last view of the cluster]" } else { "" };
    let holder = |name: &WebhookName| {
        let has_a_namesake = names.webhooks.iter().filter(|other| other.name == name.name).count() > 1;
        name.configuration.as_ref().filter(|_| has_a_namesake).map_or(String::new(), |it| format!(" in {it}"))
    };
    let webhooks = names.webhooks.iter().map(|name| ("webhook", webhook(name) + &holder(name) + stale));
    let pod = names
        .pod
        .as_ref()
        .map(|pod| names.backend_node.as_ref().map_or(pod.clone(), |node| format!("{pod} on {node}")));
    let matters = |evidence: &&Evidence| !matches!(evidence, Evidence::Tcp { .. }) || is_on_the_path(finding.cause);
    let evidence: Vec<_> = finding.evidence.iter().filter(matters).filter_map(fact).collect();
    let changes = finding.evidence.iter().filter_map(|evidence| match evidence {
        Evidence::ClusterChange { what, ago_ms } => {
            Some(("before", format!("{what}, {} ago", format_duration(Duration::from_millis(*ago_ms)))))
        }
        _ => None,
    });
    let others = [
        ("pod", pod),
        ("impact", names.impact.clone().filter(|_| finding.way_out().blocked.is_none() || finding.timing.is_some())),
        ("evidence", (!evidence.is_empty()).then(|| evidence.join("; "))),
    ];
    webhooks.chain(others.into_iter().filter_map(|(label, text)| Some((label, text?)))).chain(changes).collect()
}

/// Whether a cause lies on the packets' way. Only then do the diagram and TCP's figures help.
pub fn is_on_the_path(cause: Cause) -> bool {
    cause != Cause::NoEndpoints
        && causes::definition(cause).hop.is_some_and(|hop| (Hop::Address..=Hop::Network).contains(&hop))
}

/// `apiserver ─ address ─ route ─ translation ─ ✗ [network] · backend · TLS · answer`. With no cause, all of it works.
pub fn path(cause: Option<Cause>) -> Vec<(Tone, String)> {
    let failing = cause.map(|cause| causes::definition(cause).hop);
    // Both are netfilter's work, and 80 columns have room for only one of them.
    let left_out = if failing == Some(Some(Hop::Firewall)) { Hop::Translation } else { Hop::Firewall };
    let part = |&hop: &Hop| {
        let order = failing.map_or(Some(std::cmp::Ordering::Less), |failing| Some(hop.cmp(&failing?)));
        let (link, name, tone) = match order {
            Some(std::cmp::Ordering::Less) => (" ─ ", hop.to_string(), Tone::Good),
            Some(std::cmp::Ordering::Equal) => (" ─ ", format!("✗ [{hop}]"), Tone::Bad),
            _ => (" · ", hop.to_string(), Tone::Faint),
        };
        (tone, format!("{}{name}", if hop == Hop::Apiserver { "" } else { link }))
    };
    Hop::VARIANTS.iter().filter(|hop| **hop != left_out).map(part).collect()
}

/// Empty for a cause that is not on the packets' way.
pub fn painted_path(cause: Cause, palette: Palette) -> String {
    if !is_on_the_path(cause) {
        return String::new();
    }
    path(Some(cause)).iter().map(|(tone, text)| palette.paint(*tone, text)).collect::<String>() + "\n"
}

/// "validation.istio.io (validating, fails open, 30 s)".
pub fn webhook(webhook: &WebhookName) -> String {
    let policy = webhook
        .failure_policy
        .map_or("", |policy| if policy == FailurePolicy::Ignore { ", fails open" } else { ", fails closed" });
    let timeout = webhook.timeout_seconds.map_or(String::new(), |seconds| format!(", {seconds} s"));
    format!("{} ({}{policy}{timeout})", webhook.name, webhook.kind)
}

/// `None` for what the summary has already said in full.
fn fact(evidence: &Evidence) -> Option<String> {
    Some(match evidence {
        Evidence::Nat { from, to } => format!("NAT {from} -> {to}"),
        Evidence::SocketLb { from, to } => format!("socket load balancer {from} -> {to}"),
        Evidence::Untranslated { dst } => format!("no NAT for {dst}"),
        Evidence::Route { dev, via: Some(via) } => format!("route {dev} via {via}"),
        Evidence::Route { dev, via: None } => format!("route {dev}"),
        Evidence::NoRoute { to, reason } => format!("route to {to}: {reason}"),
        Evidence::Addresses { held } => format!("addresses held: {}", listed(held)),
        Evidence::Drop { direction, reason } => {
            format!("{direction} drop ({})", reason.as_deref().unwrap_or("no reason given"))
        }
        Evidence::Error { errno, text } => format!("error {errno} ({text})"),
        Evidence::Tcp { unacknowledged, unsent, retransmits, window } => {
            format!("{unacknowledged} bytes unacknowledged, {unsent} unsent, {retransmits} timeouts, window {window}")
        }
        Evidence::Tunnel { dev, tunnel } => format!("tunnel {dev} ({tunnel})"),
        Evidence::Mark { mark } => format!("firewall mark {mark:#x}"),
        Evidence::NetworkPolicy { name } => format!("NetworkPolicy {name}"),
        Evidence::Counters(counts) => {
            format!("the apiserver counts {} failed calls of {}", counts.failed(), counts.calls.max(counts.failed()))
        }
        Evidence::Heard { ago_ms } => format!("last acknowledgement {ago_ms} ms ago"),
        Evidence::Endpoints { ready } => format!("ready endpoints: {}", listed(ready)),
        Evidence::OthersAnswer { backends } => format!("answering: {}", listed(backends)),
        _ => return None,
    })
}
