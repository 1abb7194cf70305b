//! Events and verdicts as text, for someone woken at night: what broke, the evidence, the fix.

use super::terminal::{Palette, Tone};
use crate::model::{Details, EventKind, Evidence, FailurePolicy, Record, WebhookName};

pub fn event(record: &Record, palette: Palette) -> String {
    let (kind, details) = (record.event.kind, &record.event.details);
    let tone = match kind {
        EventKind::FlowFailed | EventKind::PathBroken => Tone::Bad,
        EventKind::FlowStalled | EventKind::Risk | EventKind::Lost => Tone::Warning,
        EventKind::FlowRecovered | EventKind::PathRestored => Tone::Good,
        _ => Tone::Strong,
    };
    // Milliseconds are enough for people.
    let time = record.time.get(..23).map_or(record.time.clone(), |time| format!("{time}Z"));
    let mut head = vec![palette.paint(Tone::Faint, time), palette.paint(tone, kind)];
    head.extend(headline(details, palette));
    head.extend(details.elapsed_ms.map(|elapsed| palette.paint(Tone::Faint, format!("after {elapsed} ms"))));
    if details.fix.is_some() {
        return format!("{}\n{}", head.join("  "), body(details, palette));
    }
    let limits = details.limits.iter().flatten().map(|limit| labelled("limit", limit, palette));
    format!("{}  {}\n{}", head.join("  "), palette.paint(Tone::Plain, &details.summary), limits.collect::<String>())
}

/// The cause, and what it is about.
pub fn headline(details: &Details, palette: Palette) -> Vec<String> {
    let service = details.service.as_ref().map(ToString::to_string);
    let subject = details
        .target
        .clone()
        .or(service)
        .or(details.range.map(|range| range.to_string()))
        .or(details.dst.map(|dst| dst.to_string()));
    details
        .cause
        .map(|cause| palette.paint(Tone::Strong, cause))
        .into_iter()
        .chain(subject.map(|subject| palette.paint(Tone::Plain, subject)))
        .collect()
}

pub fn labelled(label: &str, text: &str, palette: Palette) -> String {
    format!("    {} {}\n", palette.paint(Tone::Faint, format!("{label:<8}")), palette.paint(Tone::Plain, text))
}

pub fn body(details: &Details, palette: Palette) -> String {
    let stale = if details.stale { "  [names from the last view of the cluster]" } else { "" };
    let webhooks = details.webhooks.iter().map(|name| ("webhook", webhook(name) + stale));
    let pod = details
        .pod
        .as_ref()
        .map(|pod| details.backend_node.as_ref().map_or(pod.clone(), |node| format!("{pod} on {node}")));
    let evidence: Vec<_> = details.evidence.iter().filter_map(fact).collect();
    let others = [
        ("pod", pod),
        ("impact", details.impact.clone()),
        ("evidence", (!evidence.is_empty()).then(|| evidence.join("; "))),
        ("fix", details.fix.clone()),
    ];
    let lines = webhooks.chain(others.into_iter().filter_map(|(label, text)| Some((label, text?))));
    format!(
        "    {}\n{}",
        palette.paint(Tone::Plain, &details.summary),
        lines.map(|(label, text)| labelled(label, &text, palette)).collect::<String>()
    )
}

/// "validation.istio.io (validating, fails open, 30 s)".
fn webhook(webhook: &WebhookName) -> String {
    let policy = webhook
        .failure_policy
        .map_or("", |policy| if policy == FailurePolicy::Ignore { ", fails open" } else { ", fails closed" });
    let timeout = webhook.timeout_seconds.map_or(String::new(), |seconds| format!(", {seconds} s"));
    format!("{} ({}{policy}{timeout})", webhook.name, webhook.kind)
}

pub fn list<T: ToString>(items: &[T]) -> String {
    if items.is_empty() { "none".into() } else { items.iter().map(T::to_string).collect::<Vec<_>>().join(", ") }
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
        Evidence::Addresses { held } => format!("addresses held: {}", list(held)),
        Evidence::Drop { direction, reason } => {
            format!("{direction} drop ({})", reason.as_deref().unwrap_or("no reason given"))
        }
        Evidence::Error { errno, text } => format!("error {errno} ({text})"),
        Evidence::Tcp { unacknowledged, unsent, retransmits, window } => {
            format!("{unacknowledged} bytes unacknowledged, {unsent} unsent, {retransmits} timeouts, window {window}")
        }
        Evidence::Endpoints { ready } => format!("ready endpoints: {}", list(ready)),
        Evidence::OthersAnswer { backends } => format!("answering: {}", list(backends)),
        _ => return None,
    })
}
