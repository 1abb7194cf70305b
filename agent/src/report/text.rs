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
        listed, *,
    },
};

/// Where the text after a label begins.
const INDENT: usize = 11;

/// A longer quotation loses its middle, so that a verdict fits a screen.
const LONGEST_FACT: usize = 2 * (terminal::WIDTH - INDENT) - 10;
const MOST_FACTS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// What a responder needs first.
    Brief,
    All,
}

impl Detail {
    pub fn from_flag(is_verbose: bool) -> Self {
        if is_verbose { Self::All } else { Self::Brief }
    }
}

pub fn tone(event: &Event) -> Tone {
    match event {
        Event::CallFailed(_)
        | Event::FlowFailed(_)
        | Event::PathBroken(_)
        | Event::TargetDown(_)
        | Event::RootCause(_)
        | Event::IncidentOpened(_) => Tone::Bad,
        Event::FlowStalled(_) | Event::Risk(_) | Event::Lost { .. } => Tone::Warning,
        Event::FlowRecovered(_)
        | Event::PathRestored(_)
        | Event::TargetUp(_)
        | Event::BypassEnded(_)
        | Event::IncidentClosed(_) => Tone::Good,
        _ => Tone::Strong,
    }
}

pub fn event(record: &Record, detail: Detail, palette: Palette) -> String {
    let mut out = first_line(record, palette);
    match &record.event {
        Event::CallFailed(call) if detail == Detail::All => {
            out += &(body(&call.finding, detail, palette) + &labelled("error", &call.error, palette))
        }
        Event::Started { limits, .. } => out.extend(limits.iter().map(|limit| labelled("limit", limit, palette))),
        other => out.extend(other.finding().map(|finding| body(finding, detail, palette))),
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
pub fn verdict(rating: Option<String>, finding: &Finding, detail: Detail, palette: Palette) -> String {
    verdict_in(None, rating, finding, detail, palette)
}

/// The same, with how long its incident has lasted and what that has cost.
pub fn verdict_in(
    incident: Option<&Incident>,
    rating: Option<String>,
    finding: &Finding,
    detail: Detail,
    palette: Palette,
) -> String {
    let parts = Vec::from_iter(rating.into_iter().chain(headline(finding.cause, &finding.subject, palette)));
    let since = incident.map(|incident| {
        palette.paint(Tone::Plain, format!("since {}, {}", incident.start.time_of_day(), incident.cost_in_words()))
    });
    format!("\n{}{}", line(&parts, since), body(finding, detail, palette))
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

/// Why it fails, what is blocked, the fix and the way out.
pub fn body(finding: &Finding, detail: Detail, palette: Palette) -> String {
    let is_explained = finding.root_cause.as_ref().is_some_and(|found| found.certainty != Certainty::Possible);
    let summary = (detail == Detail::All || !is_explained)
        .then(|| wrap("  ", "  ", &palette.paint(Tone::Plain, &finding.summary)));
    let mut all = paragraphs(finding, detail);
    let rest = match detail {
        Detail::All => details(finding),
        Detail::Brief => brief_details(finding),
    };
    all.extend(rest.into_iter().map(|(label, text)| (label, Paragraph::Prose(text))));
    summary.unwrap_or_default() + &lines(&all, palette)
}

pub fn lines(paragraphs: &[(&str, Paragraph)], palette: Palette) -> String {
    let line = |(label, text): &(&str, Paragraph)| match text {
        Paragraph::Prose(text) => labelled(label, text, palette),
        Paragraph::Command(command) => {
            format!("  {} {}\n", palette.paint(Tone::Faint, format!("{label:<8}")), palette.paint(Tone::Plain, command))
        }
    };
    paragraphs.iter().map(line).collect()
}

pub enum Paragraph {
    Prose(String),
    /// It has a line of its own and is never wrapped, so that it works when it is copied from the screen.
    Command(String),
}

/// Each under its label. A paragraph that goes on from the one before has an empty one.
pub fn paragraphs(finding: &Finding, detail: Detail) -> Vec<(&'static str, Paragraph)> {
    let mut all = Vec::from_iter(finding.root_cause.iter().flat_map(|found| reason(found, detail)));
    let WayOut { blocked, workaround, workaround_note } = finding.way_out().clone();
    all.extend(blocked.map(|blocked| ("blocked", Paragraph::Prose(blocked))));
    all.extend(fix(finding));
    let (flags, note) = (finding.cluster_flags(), workaround_note.map(Paragraph::Prose));
    match workaround {
        None => all.extend(note.map(|note| ("way out", note))),
        Some(workaround) => {
            let Workaround { bypass, commands, undo, unenforced } = *workaround;
            all.extend(bypass.iter().map(|bypass| ("way out", Paragraph::Command(commands::command(bypass, flags)))));
            if detail == Detail::All || bypass.is_none() {
                all.push(("its cost", Paragraph::Prose(unenforced)));
                all.extend(note.map(|note| ("note", note)));
                let lines = [("kubectl", commands::sequence(&commands, flags)), ("undo", commands::each(&undo, flags))];
                all.extend(
                    lines
                        .into_iter()
                        .filter(|(_, line)| !line.is_empty())
                        .map(|(label, line)| (label, Paragraph::Command(line))),
                );
            }
        }
    }
    all.extend((!finding.unread.is_empty()).then(|| ("not read", Paragraph::Prose(listed(&finding.unread)))));
    all
}

pub fn reason(found: &RootCause, detail: Detail) -> Vec<(&'static str, Paragraph)> {
    let doubt = match (found.certainty, detail) {
        (certainty, Detail::All) => format!(" ({}, {certainty})", found.rule),
        (Certainty::Stated, _) => String::new(),
        (Certainty::Correlated, _) => " (likely)".into(),
        (Certainty::Possible, _) => " (possibly)".into(),
    };
    let facts = match detail {
        Detail::All => Vec::from_iter(found.facts.iter().map(|fact| cited(fact, usize::MAX))),
        // The summary has told of the changes.
        Detail::Brief => {
            let quotations = found.facts.iter().filter(|fact| fact.kind == FactKind::Quotation).take(MOST_FACTS);
            let telling = Some(Vec::from_iter(quotations)).filter(|quotations| !quotations.is_empty());
            let untold = || Vec::from_iter(found.facts.iter().filter(|fact| fact.kind == FactKind::State).take(1));
            let is_quoted_alone = matches!(found.rule, RootRule::LogLine | RootRule::Event);
            let change = found.facts.iter().filter(|fact| is_quoted_alone && fact.kind == FactKind::Change);
            telling.unwrap_or_else(untold).into_iter().chain(change).map(|fact| cited(fact, LONGEST_FACT)).collect()
        }
    };
    let facts = facts
        .into_iter()
        .enumerate()
        .map(|(index, fact)| (if index == 0 { "evidence" } else { "" }, Paragraph::Prose(fact)));
    [("why", Paragraph::Prose(format!("{}{doubt}", found.summary)))].into_iter().chain(facts).collect()
}

/// `room` is for the fact with its source. A log's line gets more, since nothing else says what it does.
pub fn cited(Fact { kind, source, text, .. }: &Fact, room: usize) -> String {
    let room = if source.starts_with("Log ") { room.saturating_mul(2) } else { room };
    let text = shortened(text, room.saturating_sub(source.len()).max(terminal::WIDTH));
    if *kind == FactKind::Quotation { format!("{source}: \"{text}\"") } else { format!("{source}: {text}") }
}

/// A command of one or two words is only mentioned, and stays in its sentence.
pub fn fix(finding: &Finding) -> Vec<(&'static str, Paragraph)> {
    let (mut all, mut sentence) = (Vec::new(), String::new());
    let end_sentence = |sentence: &mut String| {
        let words = std::mem::take(sentence).trim_start_matches(['.', ',', ':', ' ']).trim_end().to_owned();
        (!words.is_empty()).then_some(Paragraph::Prose(words))
    };
    for step in &finding.fix.0 {
        match step {
            FixStep::Run(command) if command.words.len() > 2 => {
                all.extend(end_sentence(&mut sentence));
                all.push(Paragraph::Command(commands::command(command, finding.cluster_flags())));
            }
            other => sentence += &commands::fix(&Fix(vec![other.clone()]), finding.cluster_flags()),
        }
    }
    all.extend(end_sentence(&mut sentence));
    all.into_iter().enumerate().map(|(index, paragraph)| (if index == 0 { "fix" } else { "" }, paragraph)).collect()
}

/// Only what the other lines have not said.
fn brief_details(finding: &Finding) -> Vec<(&'static str, String)> {
    let (names, way_out) = (&finding.subject.names, finding.way_out());
    let first =
        names.webhooks.first().filter(|first| way_out.workaround.is_none() && !finding.summary.contains(&first.name));
    let more = if names.webhooks.len() > 1 { format!(" and {} more", names.webhooks.len() - 1) } else { String::new() };
    let impact = names.impact.clone().filter(|_| way_out.blocked.is_none() && causes::breaks_calls(finding.cause));
    let certificate = finding.evidence.iter().filter(|it| matches!(it, Evidence::Certificate(_))).find_map(fact);
    let stale = names.stale.then(|| "from the last view of the cluster".into());
    let all = [
        ("served", certificate),
        ("webhook", first.map(|first| webhook(first) + &more)),
        ("impact", impact),
        ("names", stale),
    ];
    all.into_iter().filter_map(|(label, text)| Some((label, text?))).collect()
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
        Evidence::Certificate(CertificateDetails { names, issuer, not_before, not_after, .. }) => {
            format!(
                "a certificate for {} by {issuer}, valid from {} to {}",
                listed(names),
                not_before.short(),
                not_after.short()
            )
        }
        Evidence::TunnelToItself { dev, address } => {
            format!("the tunnel leads to {address}, which this host has on {dev}")
        }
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
