//! Each incident as the evidence for a postmortem or for the network team.

use super::extent;
use crate::{
    model::{
        Cause, Fact, FailurePolicy, Finding, Incident, IncidentReport, OnNode, RootCause, TimelineEntry, WayOut,
        format_duration, listed,
    },
    report::{
        commands,
        commands::shell_word,
        terminal::{self, Palette, escape_controls},
        text,
    },
};

pub fn report(report: &IncidentReport) -> String {
    let incident = &report.incident;
    let mut verdicts = Vec::from_iter(&report.verdicts);
    verdicts.sort_by_key(|verdict| report.main_verdict().is_none_or(|main| main.what.cause != verdict.what.cause));
    let mut sections = vec![
        format!("# Incident: {}, {}\n", prose(&incident.target), incident.start.short()),
        incident.root_cause.as_deref().map(reason).unwrap_or_default()
            + &verdicts.first().map(|first| lead(&first.what)).unwrap_or_default()
            + &overview(report),
        format!("## On each master\n\n{}", by_node(&report.by_node)),
        format!("## Timeline\n\n{}", timeline(&report.timeline)),
        format!("## The change that came before\n\n{}", changes(&report.changes)),
    ];
    sections.extend(response(report));
    sections.extend(verdicts.into_iter().map(verdict));
    sections.extend(audit(incident));
    sections.join("\n")
}

/// Outside text stays text: it makes no link, tag, heading or table cell. Commands in backticks stay code.
fn prose(text: &str) -> String {
    let (text, mut out) = (escape_controls(text), String::new());
    let has_code = text.matches('`').count().is_multiple_of(2) && !text.contains("``");
    let mut in_code = false;
    let letters = Vec::from_iter(text.chars());
    for (index, &letter) in letters.iter().enumerate() {
        let is_in_a_word = || {
            index > 0
                && letters[index - 1].is_alphanumeric()
                && letters.get(index + 1).is_some_and(|next| next.is_alphanumeric())
        };
        let is_markup = match letter {
            '`' if has_code => {
                in_code = !in_code;
                false
            }
            '|' => true,
            '_' => !in_code && !is_in_a_word(),
            _ => !in_code && "\\`*[]<>#&~!".contains(letter),
        };
        out.extend(is_markup.then_some('\\').into_iter().chain([letter]));
    }
    out
}

fn table(heading: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let row =
        |cells: Vec<String>| format!("| {} |\n", Vec::from_iter(cells.iter().map(|cell| prose(cell))).join(" | "));
    format!("| {} |\n|{}\n{}", heading.join(" | "), "---|".repeat(heading.len()), String::from_iter(rows.map(row)))
}

fn causes(incident: &Incident) -> String {
    listed(&Vec::from_iter(incident.causes.iter().map(|cause| format!("`{cause}`"))))
}

fn end(incident: &Incident) -> String {
    incident.end.map_or("still open".into(), |end| end.short())
}

/// With all its evidence, which the cluster keeps for only an hour.
fn reason(found: &RootCause) -> String {
    let fact = |fact: &Fact| {
        let time = fact.time.map_or(String::new(), |time| format!("{}: ", time.short()));
        format!("- {time}{}\n", prose(&text::cited(fact, usize::MAX)))
    };
    let facts =
        if found.facts.is_empty() { String::new() } else { String::from_iter(found.facts.iter().map(fact)) + "\n" };
    format!("**Why.** {} (`{}`, {}).\n\n{facts}", prose(&found.summary), found.rule, found.certainty)
}

/// Where the calls stopped, what was blocked, the fix and the way out.
fn lead(finding: &Finding) -> String {
    let (WayOut { blocked, workaround, workaround_note }, flags) = (finding.way_out(), finding.cluster_flags());
    let mut out = format!("**Cause.** `{}`: {}.\n\n", finding.cause, prose(&finding.summary));
    out.extend(blocked.iter().map(|blocked| format!("**Blocked.** {}.\n\n", prose(blocked))));
    out += &format!("**Fix.** {}.\n\n", prose(&commands::fix(&finding.fix, flags)));
    match workaround.as_ref().and_then(|workaround| Some((workaround.bypass.as_ref()?, &workaround.unenforced))) {
        Some((bypass, unenforced)) => {
            let command = escape_controls(&commands::command(bypass, flags));
            out + &format!("**Way out.** {}.\n\n```sh\n{command}\n```\n\n", prose(unenforced))
        }
        None => {
            out + &String::from_iter(workaround_note.iter().map(|note| format!("**Way out.** {}.\n\n", prose(note))))
        }
    }
}

fn response(IncidentReport { response, incident, .. }: &IncidentReport) -> Option<String> {
    let rows = response.iter().map(|deed| vec![deed.time.short(), deed.summary.clone()]);
    let unchecked = if response.iter().any(|deed| deed.cause == Some(Cause::Bypassed)) {
        let bound = if incident.exact { "" } else { "at least " };
        format!(
            "\nRequests that were admitted unchecked: {bound}{}. Those for which a bypass stopped the calls are not counted.\n",
            incident.cost.admitted_unchecked
        )
    } else {
        String::new()
    };
    (!response.is_empty()).then(|| format!("## The response\n\n{}{unchecked}", table(&["Time", "What was done"], rows)))
}

fn overview(report: &IncidentReport) -> String {
    let incident = &report.incident;
    let count = |count: u64| match incident {
        Incident { exact: true, .. } => count.to_string(),
        Incident { cost, .. } if cost.has_calls() => format!("at least {count}"),
        _ => "not known: no call was seen".into(),
    };
    let mut rows = vec![
        ("Webhooks", listed(&Vec::from_iter(incident.webhooks.iter().map(text::webhook)))),
        ("Start", incident.start.short()),
        ("End", end(incident)),
        ("Length", format_duration(incident.length())),
        ("Masters", extent(report)),
        ("Causes", causes(incident)),
        ("Requests rejected", count(incident.cost.rejected)),
        ("Requests admitted unchecked", count(incident.cost.admitted_unchecked)),
    ];
    rows.extend(
        (incident.cost.failed_flows > 0).then(|| ("Connections that failed", incident.cost.failed_flows.to_string())),
    );
    rows.extend(
        (!incident.configurations.is_empty())
            .then(|| ("Configurations", listed(&Vec::from_iter(&incident.configurations)))),
    );
    format!(
        "{}.\n\n{}",
        incident.end_in_words(),
        table(&["", ""], rows.into_iter().map(|(name, value)| vec![name.into(), value]))
    )
}

fn by_node(shares: &[OnNode<Incident>]) -> String {
    let row = |OnNode { node, what: own }: &OnNode<Incident>| {
        let count = |count: u64| if own.cost.has_calls() { count.to_string() } else { "not known".into() };
        vec![
            node.clone(),
            own.start.short(),
            end(own),
            causes(own),
            count(own.cost.rejected),
            count(own.cost.admitted_unchecked),
        ]
    };
    table(&["Master", "Start", "End", "Causes", "Rejected", "Admitted unchecked"], shares.iter().map(row))
}

fn timeline(entries: &[OnNode<TimelineEntry>]) -> String {
    let row = |OnNode { node, what }: &OnNode<TimelineEntry>| {
        let cause = what.cause.map_or(String::new(), |cause| format!("`{cause}`: "));
        vec![what.time.short(), node.clone(), cause + &what.summary]
    };
    table(&["Time", "Master", "What happened"], entries.iter().map(row))
}

fn changes(entries: &[OnNode<TimelineEntry>]) -> String {
    if entries.is_empty() {
        return "None was seen in the masters' addresses, routes and links, nor in the webhook's configuration, Service, pods and latency. Changes to firewalls and to other hosts are not recorded.\n".into();
    }
    timeline(entries)
}

fn verdict(OnNode { node, what: finding }: &OnNode<Finding>) -> String {
    let (ends, diagram) = (finding.subject.ends, text::painted_path(finding.cause, Palette::PLAIN));
    let addresses = Vec::from_iter([ends.src, ends.dst, ends.backend].iter().flatten().map(ToString::to_string));
    let mut facts = Vec::from_iter((!addresses.is_empty()).then(|| ("connection", addresses.join(" → "))));
    facts.extend(text::details(finding).into_iter().filter(|(label, _)| ["pod", "evidence"].contains(label)));
    let facts = String::from_iter(facts.iter().map(|(label, fact)| format!("- {label}: {}\n", prose(fact))));
    format!(
        "## The path and the fix: `{}`\n\nOn {}: {}.\n\n{}{facts}\n**Fix.** {}.\n",
        finding.cause,
        prose(node),
        prose(&finding.summary),
        if diagram.is_empty() { diagram } else { format!("```text\n{diagram}```\n\n") },
        prose(&commands::fix(&finding.fix, finding.cluster_flags()))
    )
}

/// The apiserver annotates each request whose webhook failed open with that webhook's name.
fn audit(incident: &Incident) -> Option<String> {
    let may_fail_open = |policy| policy == Some(FailurePolicy::Ignore) || incident.cost.admitted_unchecked > 0;
    let names = Vec::from_iter(
        incident
            .webhooks
            .iter()
            .filter(|webhook| webhook.kind.is_admission() && may_fail_open(webhook.failure_policy))
            .map(|webhook| &webhook.name),
    );
    if names.is_empty() {
        return None;
    }
    let until = incident.end.map_or(String::new(), |end| format!(" and .requestReceivedTimestamp <= \"{end}\""));
    let filter = format!(
        "\n  select(.stage == \"ResponseComplete\" and .stageTimestamp >= \"{}\"{until})\
         \n  | select(any(.annotations // {{}} | to_entries[]; (.key | startswith(\"failed-open.\")) and (.value | IN({}[]))))\
         \n  | {{time: .requestReceivedTimestamp, user: .user.username, verb, objectRef, code: .responseStatus.code}}",
        incident.start,
        terminal::json(&names)
    );
    Some(format!(
        "## The requests that were admitted unchecked\n\n\
         The audit log marks them with a `failed-open.` annotation, if the audit policy logs them at the level Metadata or above. \
         Run this on each master, with the apiserver's `--audit-log-path`:\n\n```sh\njq -c {} /var/log/kubernetes/audit.log\n```\n",
        shell_word(&filter)
    ))
}

#[cfg(test)]
mod tests {
    #[test]
    fn outside_text_makes_no_markup() {
        for (text, expected) in [
            ("no_route to [fd00::1]:443", r"no_route to \[fd00::1\]:443"),
            ("<img src=x> | ![a](b)\n# _c_", r"\<img src=x\> \| \!\[a\](b)\\u000a\# \_c\_"),
            ("run `nft list [x] | less`", r"run `nft list [x] \| less`"),
            ("a lone ` and <b>", r"a lone \` and \<b\>"),
        ] {
            assert_eq!(super::prose(text), expected);
        }
    }
}
