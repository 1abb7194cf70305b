//! What a master has recorded besides its failures.

use std::{collections::BTreeMap, ops::RangeInclusive, time::Duration};

use crate::model::{
    Buffer, Cause, Event, EventKind, Incident, LONGEST_PAUSE, Record, TimelineEntry, WallTime, WebhookName,
};

/// What happened on the host this long before an incident may have brought it about.
pub const JUST_BEFORE: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct HostRecords {
    /// What happened to the agent, the apiserver, the paths and the configuration. Oldest first.
    records: Vec<Record>,
    last_start: Option<WallTime>,
    has_journal_lost_events: bool,
    /// The times of the events after which some are missing.
    pub gaps: Vec<WallTime>,
    /// For each target, the starts and ends of its announced incidents.
    pub announced: BTreeMap<String, BTreeMap<WallTime, Option<WallTime>>>,
    /// The agent's own latest figures, and whether the running agent gave them.
    pub open_incidents: Vec<Incident>,
    pub is_live: bool,
}

impl HostRecords {
    pub fn take(&mut self, record: Record) {
        use EventKind::*;
        self.has_journal_lost_events |= matches!(record.event, Event::Lost { buffer: Buffer::Journal, .. });
        if record.event.kind() == Started {
            self.last_start = Some(record.time);
        }
        if matches!(record.event.kind(), Started | ProcessLost | Lost | PathBroken | PathRestored | Risk | BypassEnded)
        {
            self.records.push(record);
        }
    }

    pub fn during(&self, span: RangeInclusive<WallTime>) -> impl Iterator<Item = &Record> {
        let first = self.records.partition_point(|record| record.time < *span.start());
        self.records[first..].iter().take_while(move |record| record.time <= *span.end())
    }

    /// The start and the end of each bypass of an incident's webhooks that was in force during it, up to `last`.
    pub fn bypasses(&self, incident: &Incident, last: WallTime) -> Vec<TimelineEntry> {
        let (mut entries, mut in_force) = (Vec::new(), BTreeMap::new());
        for Record { time, event, .. } in &self.records {
            let Some((Cause::Bypassed, names)) = event.topic() else { continue };
            let is_its_own = |webhook: &&WebhookName| {
                names.service == incident.service
                    && (names.service.is_some() || incident.webhooks.iter().any(|own| own.is(webhook)))
            };
            let Some(name) = names.webhooks.first().filter(is_its_own).map(|webhook| &webhook.name) else { continue };
            let entry = |summary| TimelineEntry { time: *time, cause: Some(Cause::Bypassed), summary };
            match event {
                Event::BypassEnded(recovery) => {
                    let began = in_force.remove(name).filter(|_| *time >= incident.start);
                    entries.extend(began.into_iter().flat_map(|began| [began, entry(recovery.summary.clone())]));
                }
                _ if *time <= last => {
                    in_force.entry(name).or_insert_with(|| entry(format!("{name} was bypassed")));
                }
                _ => {}
            }
        }
        let unended = |began: TimelineEntry| TimelineEntry {
            summary: format!("{}, and no end of that is recorded", began.summary),
            ..began
        };
        entries.extend(in_force.into_values().map(unended));
        entries
    }

    pub fn is_saved(&self, incident: &Incident) -> bool {
        self.open_incidents.iter().any(|saved| (saved.start, &saved.target) == (incident.start, &incident.target))
    }

    /// Whether an agent has started since that knows nothing of it, and so will never close it.
    pub fn has_forgotten(&self, incident: &Incident) -> bool {
        let latest = self.announced.get(&incident.target).and_then(|all| all.keys().next_back());
        let has_moved_on = self.is_live || !self.open_incidents.is_empty() || latest > Some(&incident.start);
        self.last_start > Some(incident.start) && !self.is_saved(incident) && has_moved_on
    }

    /// Whether an incident that ended then may have gone on, in events that the journal has lost.
    pub fn has_a_gap_after(&self, end: WallTime) -> bool {
        let next = self.gaps.get(self.gaps.partition_point(|gap| *gap < end));
        self.has_journal_lost_events && next.is_some_and(|gap| *gap < end + LONGEST_PAUSE)
    }

    /// The end of the target's incident before this one.
    pub fn previous_end(&self, incident: &Incident) -> Option<WallTime> {
        *self.announced.get(&incident.target)?.range(..incident.start).next_back()?.1
    }
}
