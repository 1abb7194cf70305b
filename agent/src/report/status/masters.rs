//! Several agents side by side.

use std::collections::BTreeMap;

use serde::Serialize;

use super::state;
use crate::{
    model::{Cause, Finding, Master, Overview, Recent, SCHEMA, State, TargetOverview, WebhookName, listed},
    report::{
        terminal::{self, Cell, Palette, Tone, wrap},
        text,
    },
};

/// One target on every master.
pub struct MergedTarget<'a> {
    pub title: String,
    /// In the masters' order. `None` where it is not known there.
    pub on_each: Vec<Option<&'a TargetOverview>>,
    recent: Recent,
}

impl MergedTarget<'_> {
    pub fn worst(&self) -> State {
        self.on_each.iter().flatten().map(|own| own.state).min().unwrap_or_default()
    }

    pub fn causes(&self) -> Vec<Cause> {
        let mut causes = Vec::from_iter(self.on_each.iter().flatten().filter_map(|own| own.cause));
        causes.sort();
        causes.dedup();
        causes
    }

    pub fn webhooks(&self) -> &[WebhookName] {
        self.on_each.iter().flatten().map(|own| &own.webhooks[..]).max_by_key(|all| all.len()).unwrap_or_default()
    }

    pub fn recent(&self) -> Recent {
        self.recent
    }

    pub(super) fn states(&self, masters: &[Master]) -> impl Iterator<Item = Cell> {
        self.on_each.iter().zip(masters).map(|(own, master)| match own {
            Some(own) => state(own.state),
            None if master.overview.is_err() => (Tone::Warning, "?".into()),
            None => (Tone::Faint, "-".into()),
        })
    }
}

/// Worst first.
pub fn merge(masters: &[Master]) -> Vec<MergedTarget<'_>> {
    let mut all = BTreeMap::<String, Vec<_>>::new();
    for (index, master) in masters.iter().enumerate() {
        for target in master.overview.iter().flat_map(|overview| &overview.targets) {
            all.entry(target.title()).or_insert_with(|| vec![None; masters.len()])[index] = Some(target);
        }
    }
    let mut rows = Vec::from_iter(all.into_iter().map(|(title, on_each)| MergedTarget {
        title,
        recent: total(&on_each, masters),
        on_each,
    }));
    rows.sort_by_key(MergedTarget::worst);
    rows
}

/// A monitor counts the same calls as the masters' agents do.
fn total(on_each: &[Option<&TargetOverview>], masters: &[Master]) -> Recent {
    let has_agents = masters.iter().any(|master| master.overview.is_ok() && !master.is_a_monitor());
    let counting = on_each.iter().zip(masters).filter(|(_, master)| master.is_a_monitor() != has_agents);
    let mut total = Recent::default();
    counting.filter_map(|(own, _)| *own).for_each(|own| total.add(&own.recent));
    total
}

/// One verdict for each target and cause, with the names of all who have it.
fn verdicts(masters: &[Master], detail: text::Detail, palette: Palette) -> String {
    let mut all = Vec::<(&Finding, Vec<&str>)>::new();
    for master in masters {
        for verdict in master.status.iter().flat_map(|status| status.verdicts()) {
            let topic =
                |finding: &Finding| (finding.cause, finding.subject.names.target.clone(), finding.subject.ends.range);
            match all.iter_mut().find(|(first, _)| topic(first) == topic(verdict)) {
                Some((first, names)) => {
                    names.push(&master.name);
                    // One of them may have been allowed to read more.
                    let facts = |finding: &Finding| finding.root_cause.as_ref().map(|found| found.facts.len());
                    if facts(verdict) > facts(first) {
                        *first = verdict;
                    }
                }
                None => all.push((verdict, vec![&master.name])),
            }
        }
    }
    let paragraph = |(verdict, names): &(&Finding, Vec<&str>)| {
        text::verdict(None, verdict, detail, palette) + &text::labelled("seen by", &listed(names), palette)
    };
    all.iter().map(paragraph).collect()
}

/// Host names differ at their ends, and are often too long for a column.
pub(super) fn column_titles(masters: &[Master]) -> Vec<String> {
    let are_short = masters.iter().all(|master| terminal::width(&master.name) <= "degraded".len());
    let title =
        |(index, master): (usize, &Master)| if are_short { master.name.clone() } else { format!("#{}", index + 1) };
    masters.iter().enumerate().map(title).collect()
}

/// "cp-2 does not answer: …", under its column's title.
pub(super) fn describe(master: &Master, title: &str) -> Cell {
    let name = if master.name == title || master.url.contains(&master.name) {
        master.url.clone()
    } else {
        format!("{} at {}", master.name, master.url)
    };
    match &master.overview {
        Err(why) => (Tone::Bad, format!("{name} does not answer: {why}")),
        Ok(overview) if overview.monitor => (Tone::Plain, format!("{name} tests through the API")),
        Ok(overview) if overview.watched_processes == 0 => (Tone::Warning, format!("{name} sees no apiserver")),
        Ok(overview) if !overview.calls_watched => (Tone::Plain, format!("{name} sees flows, and no calls")),
        Ok(_) => (Tone::Plain, name),
    }
}

pub fn text(masters: &[Master], detail: text::Detail, palette: Palette) -> String {
    let agents = || masters.iter().filter(|master| !master.is_a_monitor());
    let heading = match agents().count() {
        0 => "A monitor answers".into(),
        all => format!("{} of {all} masters answer", agents().filter(|master| master.overview.is_ok()).count()),
    };
    let (mut out, titles) = (wrap("", "", &palette.paint(Tone::Strong, heading)), column_titles(masters));
    out.extend(
        masters.iter().zip(&titles).map(|(master, title)| {
            text::labelled(&terminal::escape_controls(title), &describe(master, title).1, palette)
        }),
    );
    for master in masters {
        let ended = master.status.iter().flat_map(|status| &status.targets).filter_map(super::ended);
        out.extend(ended.map(|line| text::labelled("ended", &format!("On {}, {line}", master.name), palette)));
    }

    let row = |target: &MergedTarget| {
        let causes = if target.causes().is_empty() { String::new() } else { listed(&target.causes()) };
        let mut cells = vec![(Tone::Plain, target.title.clone())];
        cells.extend(
            target
                .states(masters)
                .chain([(Tone::Plain, target.recent().failures().to_string()), (Tone::Plain, causes)]),
        );
        cells
    };
    let heading =
        Vec::from_iter(["TARGET"].into_iter().chain(titles.iter().map(String::as_str)).chain(["FAILED", "CAUSE"]));
    let withheld = masters
        .iter()
        .filter(|master| master.overview.is_ok())
        .find_map(|master| Some((&master.name, master.status.as_ref().err()?)));
    let note = "Failures are those of the last minute.".to_owned() + &withheld.map_or(String::new(), |(name, why)| {
    format!(" The verdicts of {name} are not shown, and its states are not proven, since {why}. For the fix, run `hookwatch status` on a master that fails.")
});
    let table = palette.table(&heading, &Vec::from_iter(merge(masters).iter().map(row)));
    format!("{table}{}{}\n{out}", wrap("", "", &palette.paint(Tone::Faint, note)), verdicts(masters, detail, palette))
}

pub fn json(masters: &[Master]) -> String {
    #[derive(Serialize)]
    struct AgentJson<'a> {
        url: &'a str,
        answers: bool,
        #[serde(flatten)]
        overview: Option<&'a Overview>,
        #[serde(skip_serializing_if = "Option::is_none")]
        node: Option<&'a str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<&'a String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        verdicts: Option<Vec<&'a Finding>>,
        /// Why an agent that answers has no `verdicts`.
        #[serde(skip_serializing_if = "Option::is_none")]
        verdicts_error: Option<&'a String>,
    }
    let agents = Vec::from_iter(masters.iter().map(|Master { name, url, overview, status }| AgentJson {
        url,
        answers: overview.is_ok(),
        overview: overview.as_ref().ok(),
        node: overview.is_err().then_some(name),
        error: overview.as_ref().err(),
        verdicts: status.as_ref().ok().map(|status| status.verdicts().collect()),
        verdicts_error: status.as_ref().err().filter(|_| overview.is_ok()),
    }));
    terminal::json(&serde_json::json!({"schema": SCHEMA, "agents": agents})) + "\n"
}
