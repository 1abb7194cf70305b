//! Which old events are worth keeping: each incident's last figures, and the first event of each kind and cause
//! that led up to them.
//!
//! Each day has its own share of the room, and within a day the targets take turns. So a fault that
//! flaps pushes out only its own later incidents.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::Line;

const BYTES_PER_DAY: usize = 192 << 10;
/// An incident's verdicts take about this many times the room of its figures.
const COST_OF_DETAIL: usize = 8;

/// These stay text, so that the events of any release are kept alike.
#[derive(Deserialize)]
struct Outline {
    time: String,
    event: String,
    cause: Option<String>,
    root_cause: Option<RuleOutline>,
    target: Option<String>,
    service: Option<String>,
    /// Only the events of incidents have it.
    start: Option<String>,
}

#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
struct RuleOutline {
    rule: String,
}

impl Outline {
    fn day(&self) -> Option<&str> {
        self.time.split('T').next()
    }

    fn target(&self) -> Option<&str> {
        self.service.as_deref().or(self.target.as_deref())
    }
}

/// The lines that are kept, for each day that has any.
pub fn by_day(lines: Vec<Line>) -> Vec<Vec<Line>> {
    let outlined = lines.into_iter().filter_map(|line| Some((serde_json::from_str::<Outline>(&line.json).ok()?, line)));
    let events = Vec::from_iter(outlined.filter(|(outline, _)| outline.event != "suppressed"));
    events.chunk_by(|(one, _), (next, _)| one.day() == next.day()).map(thin).filter(|day| !day.is_empty()).collect()
}

fn thin(day: &[(Outline, Line)]) -> Vec<Line> {
    // For each target, its incidents from the last to the first, each with its events in that order too.
    let mut targets = BTreeMap::<_, Vec<(Option<&String>, Vec<_>)>>::new();
    for event @ (outline, _) in day.iter().rev() {
        let incidents = targets.entry(outline.target()).or_default();
        let start = outline.start.as_ref();
        match incidents.last_mut() {
            Some((own, events)) if outline.target().is_some() && (start.is_none() || start == *own) => {
                events.push(event)
            }
            _ => incidents.push((start, vec![event])),
        }
    }

    let mut ranked = Vec::new();
    for (turn, (start, events)) in targets.values().flat_map(|incidents| incidents.iter().rev().enumerate()) {
        ranked.extend(start.map(|_| (turn, &events[0].1)));
        let mut seen = BTreeSet::new();
        let details = events
            .iter()
            .rev()
            .filter(|(it, _)| it.start.is_none() && seen.insert((&it.event, &it.cause, &it.root_cause)));
        ranked.extend(details.map(|(_, line)| ((turn + 1) * COST_OF_DETAIL, line)));
    }
    ranked.sort_by_key(|(rank, line)| (*rank, line.seq));
    let mut bytes = 0;
    let fitting = ranked.into_iter().map(|(_, line)| line.clone()).take_while(|line| {
        bytes += line.json.len();
        bytes <= BYTES_PER_DAY
    });
    let mut kept = Vec::from_iter(fitting);
    kept.sort_by_key(|line| line.seq);
    kept
}
