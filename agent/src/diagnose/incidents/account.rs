//! What one master's records say of one incident.

use std::{net::IpAddr, time::Duration};

use super::surroundings::{HostRecords, JUST_BEFORE};
use crate::model::{
    Cause, EndedBy, Event, Evidence, Fact, FactKind, FailureKind, Finding, Incident, LONGEST_PAUSE, Outage,
    QUIET_TO_END, RISK_GRACE, Record, RootCause, TargetKey, TimelineEntry, WallTime,
};

const MOST_ENTRIES: usize = 40;
/// The cluster gives the time of a change in whole seconds, and the agent sees it a little later.
const SAME_MOMENT: Duration = Duration::from_secs(3);

/// An incident whose records are still being read.
pub struct Account {
    pub outage: Outage,
    story: Story,
    /// Where it had seemed to be over, and where it went on.
    false_ends: Vec<TimelineEntry>,
    /// When its latest end was announced, unless it has gone on since.
    closed: Option<WallTime>,
    recovered: Option<WallTime>,
}

pub struct RecordedIncident {
    pub incident: Incident,
    /// All the names that its events go by.
    pub keys: Vec<TargetKey<'static>>,
    pub story: Story,
}

#[derive(Default)]
pub struct Story {
    pub changes: Vec<TimelineEntry>,
    pub timeline: Vec<TimelineEntry>,
    pub response: Vec<TimelineEntry>,
    pub verdicts: Vec<Finding>,
    /// The latest announcement of each root cause.
    reasons: Vec<Finding>,
    /// A cause may be listed more than once.
    pub failures: Vec<(Cause, u64)>,
    /// A change up to this time has come before the incident.
    first_failure: Option<WallTime>,
}

/// Whether an event's failures count. Where the agent announces incidents, only those of calls and of tests do.
pub fn is_counted(event: &Event, agent_announces: bool) -> bool {
    match event.failure_kind() {
        Some((FailureKind::Call(_) | FailureKind::Down, _)) => true,
        Some((FailureKind::Flow, _)) => !agent_announces,
        // A webhook that is slow and then answers has not failed.
        Some((FailureKind::Stall, _)) => {
            !agent_announces && event.topic().is_some_and(|(cause, _)| cause != Cause::SlowResponse)
        }
        None => false,
    }
}

impl Account {
    pub fn new(outage: Outage) -> Self {
        let closed = outage.announced.as_ref().and_then(|incident| Some(incident.end? + QUIET_TO_END));
        Self { outage, story: Story::default(), false_ends: Vec::new(), closed, recovered: None }
    }

    pub fn figures(&self) -> &Incident {
        self.outage.announced.as_ref().unwrap_or(&self.outage.counted)
    }

    /// With no `record`, the figures are the saved ones, which may be older than the last event.
    pub fn announce(&mut self, incident: &Incident, record: Option<&Record>) {
        let known = self.figures();
        let exact = known.exact && incident.exact;
        // A monitor learns of failed calls after the test that found the fault, and their time is not known.
        let progress = |it: &Incident| (it.last_failure, it.cost.rejected.saturating_add(it.cost.admitted_unchecked));
        if record.is_some() || progress(incident) > progress(known) {
            if let Some(time) = known.end.filter(|end| Some(*end) != incident.end) {
                self.note_false_end(time, "Calls were answered for a while");
            }
            if let Some(Record { time, event: Event::IncidentOpened(news), .. }) = record
                && news.continued
            {
                self.note_false_end(*time, &news.summary);
            }
            self.closed = incident.end.map(|end| record.map_or(end + QUIET_TO_END, |record| record.time));
            self.outage.announce(incident);
        }
        self.outage.announced.iter_mut().for_each(|announced| announced.exact = exact);
    }

    fn note_false_end(&mut self, time: WallTime, summary: &str) {
        if self.false_ends.len() < MOST_ENTRIES {
            self.false_ends.push(TimelineEntry { time, cause: None, summary: summary.into() });
        }
    }

    pub fn lasts_at(&self, time: WallTime) -> bool {
        match self.outage.announced {
            Some(_) => self.closed.is_none_or(|closed| time <= closed),
            None => self.outage.goes_on_at(time),
        }
    }

    pub fn may_hold(&self, record: &Record) -> bool {
        // The counts of folded calls come up to ten minutes apart.
        let is_a_late_count = matches!(record.event, Event::Suppressed { outcome: Some(_), .. });
        self.lasts_at(record.time) || (is_a_late_count && self.outage.announced.is_none())
    }

    pub fn take(&mut self, record: &Record) {
        let (Record { time, event, .. }, start) = (record, self.figures().start);
        let story = &mut self.story;
        if is_counted(event, self.outage.announced.is_some()) {
            self.outage.count(record);
            story.first_failure.get_or_insert(*time);
            story
                .failures
                .extend(event.topic().zip(event.failure_kind()).map(|((cause, _), (_, count))| (cause, count)));
            self.recovered = None;
        }
        if let Event::RootCause(finding) = event {
            story.take_reason(finding, *time);
        }
        if let Event::FlowRecovered(_) = event {
            self.recovered = Some(*time);
        }
        if let Some(finding) = event.finding().filter(|_| event.failure_kind().is_some())
            && story.verdicts.iter().all(|known| known.cause != finding.cause)
        {
            story.note(*time, Some(finding.cause), &finding.summary);
            story.note_changes_behind(finding, *time, start);
            // Most incidents have one, and there may be thousands of incidents.
            story.verdicts.reserve_exact(1);
            story.verdicts.push(finding.clone());
        }
    }

    pub fn finish(self, around: &HostRecords, now: WallTime) -> RecordedIncident {
        let Self { outage, mut story, false_ends, recovered, .. } = self;
        let mut incident = outage.incident();
        if outage.announced.is_some() {
            doubt_what_was_not_recorded(&mut incident, around);
        } else {
            let (end, wait, how) = match recovered {
                Some(at) => (at, QUIET_TO_END, EndedBy::Answers),
                None => (incident.last_failure, LONGEST_PAUSE, EndedBy::Silence),
            };
            (incident.end, incident.ended_by) = (now.since(end) >= wait).then_some((end, how)).unzip();
        }
        // A stall's first guess is left out once the failures have shown better.
        if story.verdicts.iter().any(|verdict| incident.causes.contains(&verdict.cause)) {
            story.verdicts.retain(|verdict| incident.causes.contains(&verdict.cause));
        }
        false_ends.iter().for_each(|entry| story.note(entry.time, None, &entry.summary));
        let last = incident.end.map_or(now.max(incident.last_failure), |end| end + QUIET_TO_END);
        for record in around.during(incident.start - JUST_BEFORE..=last) {
            story.take_from_the_host(record, &incident, &outage);
        }
        // What came before the last incident's end belongs to that one.
        if let Some(end) = around.previous_end(&incident).filter(|end| incident.start.since(*end) <= JUST_BEFORE) {
            story.changes.retain(|change| change.time > end);
        }
        story.lead_with_the_reason(&incident);
        story.response.extend(around.bypasses(&incident, last));
        story.timeline.extend(incident.end.map(|time| TimelineEntry {
            time,
            cause: None,
            summary: incident.end_in_words(),
        }));
        RecordedIncident { incident, keys: outage.keys, story }
    }
}

/// An account is whole only if it is the running agent's own, or if its end was recorded.
fn doubt_what_was_not_recorded(incident: &mut Incident, around: &HostRecords) {
    let is_saved = around.is_saved(incident);
    incident.exact &= match incident.end {
        Some(end) => is_saved || !around.has_a_gap_after(end),
        None => is_saved && around.is_live,
    };
    if incident.end.is_none() && around.has_forgotten(incident) {
        (incident.end, incident.ended_by) = (Some(incident.last_failure), Some(EndedBy::Silence));
    }
}

impl Story {
    fn note(&mut self, time: WallTime, cause: Option<Cause>, summary: &str) {
        // One mended route is an event for each address behind it.
        let is_repeated =
            self.timeline.last().is_some_and(|last| last.summary == summary && time.since(last.time) < QUIET_TO_END);
        if self.timeline.len() < MOST_ENTRIES && !is_repeated {
            self.timeline.push(TimelineEntry { time, cause, summary: summary.into() });
        }
    }

    fn take_reason(&mut self, finding: &Finding, time: WallTime) {
        let Some(found) = finding.root_cause.as_deref() else { return };
        let has_the_same = |known: &Finding| known.root_cause.as_ref().is_some_and(|own| own.is_the_same_as(found));
        if !self.reasons.iter().any(has_the_same) {
            self.note(time, Some(finding.cause), &found.summary);
        }
        self.reasons.retain(|known| !has_the_same(known));
        self.reasons.extend((self.reasons.len() < MOST_ENTRIES).then(|| finding.clone()));
    }

    /// Has the verdicts and the changes tell of the reason that lasted, and sets apart what was done about it.
    fn lead_with_the_reason(&mut self, incident: &Incident) {
        let lasting = incident.root_cause.as_deref();
        let likeness = |finding: &Finding| {
            let (own, lasting) =
                finding.root_cause.as_deref().zip(lasting).filter(|(own, lasting)| own.rule == lasting.rule)?;
            Some(own.is_the_same_as(lasting))
        };
        let announced = std::mem::take(&mut self.reasons)
            .into_iter()
            .filter(|finding| likeness(finding).is_some())
            .max_by_key(likeness);
        if let Some(finding) = announced {
            self.verdicts.retain(|first| first.cause != finding.cause);
            self.verdicts.push(finding);
        }
        let blamed =
            lasting.into_iter().flat_map(|lasting| &lasting.facts).filter(|fact| fact.kind == FactKind::Change);
        let entry = |fact: &Fact| {
            Some(TimelineEntry { time: fact.time?, cause: None, summary: format!("{}: {}", fact.source, fact.text) })
        };
        let blamed = Vec::from_iter(blamed.filter_map(entry));
        if !blamed.is_empty() {
            self.changes = blamed;
        }
        let cause_ends =
            lasting.and_then(RootCause::changed_at).unwrap_or(incident.start).max(incident.start) + SAME_MOMENT;
        self.response = incident.later_changes.iter().filter(|change| change.time > cause_ends).cloned().collect();
        self.timeline.retain(|entry| self.response.iter().all(|deed| deed.summary != entry.summary));
    }

    /// One that came after the first failure is only part of the timeline.
    fn note_change(&mut self, time: WallTime, summary: &str, start: WallTime) {
        if time > self.first_failure.unwrap_or(start) {
            if self.timeline.iter().all(|known| known.summary != summary) {
                self.note(time, None, summary);
            }
        } else if self.changes.len() < MOST_ENTRIES && self.changes.iter().all(|known| known.summary != summary) {
            self.changes.push(TimelineEntry { time, cause: None, summary: summary.into() });
        }
    }

    fn note_changes_behind(&mut self, finding: &Finding, time: WallTime, start: WallTime) {
        for evidence in &finding.evidence {
            if let Evidence::Change { what, ago_ms } | Evidence::ClusterChange { what, ago_ms } = evidence {
                self.note_change(time - Duration::from_millis(*ago_ms), what, start);
            }
        }
    }

    /// What happened to the agent, the apiserver or the way to the target, around the incident.
    fn take_from_the_host(&mut self, Record { time, event, .. }: &Record, incident: &Incident, outage: &Outage) {
        let is_before = *time < incident.start;
        let is_ours = |range: Option<ipnet::IpNet>| {
            let mut addresses = self
                .verdicts
                .iter()
                .flat_map(|verdict| [verdict.subject.ends.dst, verdict.subject.ends.backend])
                .flatten();
            let covers = |address: IpAddr| range.is_some_and(|range| range.contains(&address));
            outage.has_any_name(&event.keys()) || addresses.any(|address| covers(address.ip()))
        };
        let cause = event.topic().map(|(cause, _)| cause);
        match event {
            Event::Started { .. } if !is_before => {
                self.note(*time, None, "The agent started again. Failures while it was down are not counted")
            }
            Event::ProcessLost { summary, .. } if is_before => self.note_change(*time, summary, incident.start),
            Event::ProcessLost { .. } | Event::Lost { .. } if !is_before => self.note(*time, None, event.summary()),
            // What came before that no longer held when the incident began.
            Event::PathRestored(recovery) if is_before && is_ours(recovery.subject.ends.range) => {
                self.changes.retain(|change| change.time > *time)
            }
            _ if cause.is_none_or(|cause| !incident.causes.contains(&cause)) => {}
            Event::PathBroken(finding) if *time <= incident.last_failure && is_ours(finding.subject.ends.range) => {
                self.note_changes_behind(finding, *time, incident.start)
            }
            Event::PathRestored(recovery) if !is_before && is_ours(recovery.subject.ends.range) => {
                self.note(*time, None, "The path works again")
            }
            Event::Risk(_) if is_ours(None) => self.note_change(*time - RISK_GRACE, event.summary(), incident.start),
            _ => {}
        }
    }
}
