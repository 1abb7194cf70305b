//! Events and verdicts as text, for someone woken at night: what broke, the evidence, the fix.

use super::terminal::{Palette, Tone};
use crate::model::{
    Cause, Event, Evidence, FailedCall, FailurePolicy, Finding, Record, Subject, Timing, WebhookName, listed,
};

pub fn event(record: &Record, palette: Palette) -> String {
    let tone = match record.event {
        Event::CallFailed(_) | Event::FlowFailed(_) | Event::PathBroken(_) => Tone::Bad,
        Event::FlowStalled(_) | Event::Risk(_) | Event::Lost { .. } => Tone::Warning,
        Event::FlowRecovered(_) | Event::PathRestored(_) => Tone::Good,
        _ => Tone::Strong,
    };
    // Milliseconds are enough for people.
    let time = record.time.get(..23).map_or(record.time.clone(), |time| format!("{time}Z"));
    let start = [palette.paint(Tone::Faint, time), palette.paint(tone, record.event.kind())];
    let line = |parts: Vec<String>| format!("{}\n", [&start[..], &parts].concat().join("  "));
    let about = |cause, subject: &Subject, flow: Option<Timing>| {
        let elapsed = flow.map(|flow| palette.paint(Tone::Faint, format!("after {} ms", flow.elapsed_ms)));
        headline(cause, subject, palette).into_iter().chain(elapsed).collect::<Vec<_>>()
    };
    let plain = |summary: &str| vec![palette.paint(Tone::Plain, summary)];
    match &record.event {
        Event::FlowStalled(finding)
        | Event::FlowFailed(finding)
        | Event::PathBroken(finding)
        | Event::Risk(finding) => {
            line(about(finding.cause, &finding.subject, finding.timing)) + &body(finding, palette)
        }
        Event::CallFailed(FailedCall { finding, error, .. }) => {
            line(about(finding.cause, &finding.subject, finding.timing))
                + &body(finding, palette)
                + &labelled("error", error, palette)
        }
        Event::FlowRecovered(recovery) | Event::PathRestored(recovery) => {
            line([about(recovery.cause, &recovery.subject, recovery.timing), plain(&recovery.summary)].concat())
        }
        Event::Suppressed { cause, names, summary, .. } | Event::Other { cause: Some(cause), names, summary } => {
            let subject = Subject { names: names.clone(), ..Subject::default() };
            line([about(*cause, &subject, None), plain(summary)].concat())
        }
        Event::Started { summary, limits, .. } => {
            line(plain(summary)) + &limits.iter().map(|limit| labelled("limit", limit, palette)).collect::<String>()
        }
        Event::ProcessFound { summary, .. }
        | Event::ProcessLost { summary, .. }
        | Event::Lost { summary, .. }
        | Event::Other { summary, .. } => line(plain(summary)),
    }
}

/// The cause, and what it is about.
pub fn headline(cause: Cause, Subject { ends, names, .. }: &Subject, palette: Palette) -> Vec<String> {
    let place = (names.target.clone())
        .or(names.service.as_ref().map(ToString::to_string))
        .or(ends.range.map(|range| range.to_string()))
        .or(ends.dst.map(|dst| dst.to_string()));
    [palette.paint(Tone::Strong, cause)]
        .into_iter()
        .chain(place.map(|place| palette.paint(Tone::Plain, place)))
        .collect()
}

pub fn labelled(label: &str, text: &str, palette: Palette) -> String {
    format!("    {} {}\n", palette.paint(Tone::Faint, format!("{label:<8}")), palette.paint(Tone::Plain, text))
}

pub fn body(finding: &Finding, palette: Palette) -> String {
    let names = &finding.subject.names;
    let stale = if names.stale { "  [names from the last view of the cluster]" } else { "" };
    let webhooks = names.webhooks.iter().map(|name| ("webhook", webhook(name) + stale));
    let pod = names
        .pod
        .as_ref()
        .map(|pod| names.backend_node.as_ref().map_or(pod.clone(), |node| format!("{pod} on {node}")));
    let evidence: Vec<_> = finding.evidence.iter().filter_map(fact).collect();
    let others = [
        ("pod", pod),
        ("impact", names.impact.clone()),
        ("evidence", (!evidence.is_empty()).then(|| evidence.join("; "))),
        ("fix", Some(finding.fix.clone())),
    ];
    let lines = webhooks.chain(others.into_iter().filter_map(|(label, text)| Some((label, text?))));
    format!(
        "    {}\n{}",
        palette.paint(Tone::Plain, &finding.summary),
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
