//! One master's incidents, from its records.
//!
//! The agent's own `incident_opened` and `incident_closed` say what they are. Where those are missing,
//! as in release 0.1.0 or in an excerpt of `tail`, failures with no long pause between them make one.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use crate::model::{
    Buffer, Cause, EndedBy, Event, EventKind, Evidence, FailureKind, Finding, Incident, LONGEST_PAUSE, NodeRecords,
    Outage, QUIET_TO_END, RISK_GRACE, Record, TimelineEntry, WallTime,
};

/// It counted no calls, and announced no incidents.
const FIRST_RELEASE: &str = "0.1.0";

/// What happened on the host this long before an incident may have brought it about.
const JUST_BEFORE: Duration = Duration::from_secs(120);
const MOST_ENTRIES: usize = 40;

#[derive(Debug)]
pub struct RecordedIncident {
    pub outage: Outage,
    /// The sum of all this, once the records have been read.
    pub incident: Incident,
    pub changes: Vec<TimelineEntry>,
    pub timeline: Vec<TimelineEntry>,
    pub verdicts: Vec<Finding>,
    pub failures: BTreeMap<Cause, u64>,
    first_failure: Option<WallTime>,
    /// When its latest end was announced, unless it has gone on since.
    closed: Option<WallTime>,
    recovered: Option<WallTime>,
}

pub fn incidents(node: &NodeRecords, now: WallTime) -> Vec<RecordedIncident> {
    let mut all = announced(node);
    // A call's flow stalls before the call fails, and only the failure ties its address to the incident.
    for record in node.records.iter().filter(|record| record.event.kind() == EventKind::CallFailed) {
        if let Some(own) = owner(&mut all, record) {
            own.outage.learn_names(record.event.keys());
        }
    }
    let mut first_run =
        node.records.iter().map(|record| &record.event).take_while(|event| event.kind() != EventKind::Started);
    let mut announces = first_run
        .any(|event| event.incident().is_some() || matches!(event.failure_kind(), Some((FailureKind::Call(_), _))));
    for record in &node.records {
        if let Event::Started { version, .. } = &record.event {
            announces = version != FIRST_RELEASE;
        }
        if is_counted(&record.event, announces) && owner(&mut all, record).is_none() {
            all.extend(Outage::beginning_with(record).map(|outage| RecordedIncident::new(outage, None)));
        }
        if let Some(own) = owner(&mut all, record) {
            own.take(record);
        }
    }
    all.iter_mut().for_each(|own| own.finish(node, now));
    all
}

fn announced(node: &NodeRecords) -> Vec<RecordedIncident> {
    let news = node.records.iter().filter_map(|record| Some((record.event.incident()?, Some(record.time))));
    let mut all = Vec::<RecordedIncident>::new();
    for (incident, time) in news.chain(node.open_incidents.iter().map(|incident| (incident, None))) {
        let is_it = |own: &RecordedIncident| {
            (&own.incident.target, own.incident.netns, own.incident.start)
                == (&incident.target, incident.netns, incident.start)
        };
        let index = all.iter().rposition(is_it).unwrap_or_else(|| {
            all.push(RecordedIncident::new(Outage::announced(incident), incident.end.map(|end| end + QUIET_TO_END)));
            all.len() - 1
        });
        let own = &mut all[index];
        let exact = own.incident.exact && incident.exact;
        // The saved figures may be older than the last event.
        if time.is_some() || incident.last_failure > own.incident.last_failure {
            own.closed = incident.end.map(|end| time.unwrap_or(end + QUIET_TO_END));
            own.incident = incident.clone();
        }
        own.incident.exact = exact;
        own.outage.announce(&own.incident);
    }
    all
}

fn has_later_incident(node: &NodeRecords, earlier: &Incident) -> bool {
    let mut announced = node.records.iter().filter_map(|record| record.event.incident());
    announced.any(|later| later.target == earlier.target && later.start > earlier.start)
}

/// The latest incident of a record's target that was under way at its time.
fn owner<'a>(all: &'a mut [RecordedIncident], record: &Record) -> Option<&'a mut RecordedIncident> {
    let keys = record.event.keys();
    let fitting = all.iter_mut().filter(|own| own.lasts_at(record) && own.outage.has_any_name(&keys));
    fitting.max_by_key(|own| own.incident.start)
}

/// Whether an event's failures count. Where the agent announces incidents, only those of calls and of tests do.
fn is_counted(event: &Event, agent_announces: bool) -> bool {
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

impl RecordedIncident {
    fn new(outage: Outage, closed: Option<WallTime>) -> Self {
        let (changes, timeline, verdicts, failures) = Default::default();
        Self {
            incident: outage.incident(),
            outage,
            changes,
            timeline,
            verdicts,
            failures,
            first_failure: None,
            closed,
            recovered: None,
        }
    }

    fn lasts_at(&self, record: &Record) -> bool {
        let goes_on = match self.outage.announced {
            Some(_) => self.closed.is_none_or(|closed| record.time <= closed),
            // The counts of folded calls come up to ten minutes apart.
            None => {
                matches!(record.event, Event::Suppressed { outcome: Some(_), .. })
                    || self.outage.goes_on_at(record.time)
            }
        };
        self.incident.start <= record.time && goes_on
    }

    fn note(&mut self, time: WallTime, cause: Option<Cause>, summary: &str) {
        // One mended route is an event for each address behind it.
        let is_repeated =
            self.timeline.last().is_some_and(|last| last.summary == summary && time.since(last.time) < QUIET_TO_END);
        if self.timeline.len() < MOST_ENTRIES && !is_repeated {
            self.timeline.push(TimelineEntry { time, cause, summary: summary.into() });
        }
    }

    /// One that came after the first failure is only part of the timeline.
    fn note_change(&mut self, time: WallTime, summary: &str) {
        if time > self.first_failure.unwrap_or(self.incident.start) {
            if self.timeline.iter().all(|known| known.summary != summary) {
                self.note(time, None, summary);
            }
        } else if self.changes.len() < MOST_ENTRIES && self.changes.iter().all(|known| known.summary != summary) {
            self.changes.push(TimelineEntry { time, cause: None, summary: summary.into() });
        }
    }

    fn note_changes_behind(&mut self, finding: &Finding, time: WallTime) {
        for evidence in &finding.evidence {
            if let Evidence::Change { what, ago_ms } | Evidence::ClusterChange { what, ago_ms } = evidence {
                self.note_change(time - Duration::from_millis(*ago_ms), what);
            }
        }
    }

    fn take(&mut self, record: &Record) {
        let Record { time, event, .. } = record;
        if is_counted(event, self.outage.announced.is_some()) {
            self.outage.count(record);
            self.first_failure.get_or_insert(*time);
            if let Some(((_, count), (cause, _))) = event.failure_kind().zip(event.topic()) {
                *self.failures.entry(cause).or_default() += count;
            }
            self.recovered = None;
        }
        match event {
            Event::FlowRecovered(_) => self.recovered = Some(*time),
            Event::IncidentOpened(news) if news.continued => self.note(*time, None, &news.summary),
            Event::IncidentClosed(news) if news.incident.end != self.incident.end => {
                self.note(news.incident.end.unwrap_or(*time), None, "Calls were answered for a while")
            }
            _ => {}
        }
        if let Some(finding) = event.finding().filter(|_| event.failure_kind().is_some())
            && self.verdicts.iter().all(|known| known.cause != finding.cause)
        {
            self.note(*time, Some(finding.cause), &finding.summary);
            self.note_changes_behind(finding, *time);
            self.verdicts.push(finding.clone());
        }
    }

    fn finish(&mut self, node: &NodeRecords, now: WallTime) {
        let records = &node.records;
        self.incident = self.outage.incident();
        self.doubt_what_was_not_recorded(node);
        if self.outage.announced.is_none() {
            let (end, wait, how) = match self.recovered {
                Some(at) => (at, QUIET_TO_END, EndedBy::Answers),
                None => (self.incident.last_failure, LONGEST_PAUSE, EndedBy::Silence),
            };
            (self.incident.end, self.incident.ended_by) = (now.since(end) >= wait).then_some((end, how)).unzip();
        }
        // A stall's first guess is left out once the failures have shown better.
        let (causes, had_verdicts) =
            (&self.incident.causes, self.verdicts.iter().any(|verdict| self.incident.causes.contains(&verdict.cause)));
        self.verdicts.retain(|verdict| !had_verdicts || causes.contains(&verdict.cause));
        let (start, end) = (self.incident.start, self.incident.end);
        let around = records.iter().filter(|record| {
            start - JUST_BEFORE <= record.time && end.is_none_or(|end| record.time <= end + QUIET_TO_END)
        });
        around.for_each(|record| self.take_from_the_host(record));
        if let Some(time) = end {
            self.timeline.push(TimelineEntry { time, cause: None, summary: self.incident.end_in_words() });
        }
    }

    /// An account is whole only if it is the running agent's own, or if its end was recorded.
    fn doubt_what_was_not_recorded(&mut self, node: &NodeRecords) {
        let own = &mut self.incident;
        let is_saved = node.open_incidents.iter().any(|saved| (&saved.target, saved.start) == (&own.target, own.start));
        if self.outage.announced.is_none() || (is_saved && node.is_live) {
            return;
        }
        let Some(end) = own.end else {
            own.exact = false;
            // An agent that started later knows nothing of it, and so will never close it.
            let is_restart = |record: &&Record| record.time > own.start && record.event.kind() == EventKind::Started;
            let restart = node.records.iter().find(is_restart).filter(|_| {
                !is_saved && (node.is_live || !node.open_incidents.is_empty() || has_later_incident(node, own))
            });
            if restart.is_some() {
                (own.end, own.ended_by) = (Some(own.last_failure), Some(EndedBy::Silence));
            }
            return;
        };
        // It may have gone on in events that the journal lost.
        let has_lost =
            || node.records.iter().any(|record| matches!(record.event, Event::Lost { buffer: Buffer::Journal, .. }));
        let is_gap_after_it = |pair: &[Record]| {
            pair[0].seq.zip(pair[1].seq).is_some_and(|(one, next)| next > one + 1)
                && (end..end + LONGEST_PAUSE).contains(&pair[0].time)
        };
        own.exact &= is_saved || !has_lost() || !node.records.windows(2).any(is_gap_after_it);
    }

    /// What happened to the agent, the apiserver or the way to the target, around the incident.
    fn take_from_the_host(&mut self, Record { time, event, .. }: &Record) {
        let is_before = *time < self.incident.start;
        let is_ours = |range: Option<ipnet::IpNet>| {
            let mut addresses = self
                .verdicts
                .iter()
                .flat_map(|verdict| [verdict.subject.ends.dst, verdict.subject.ends.backend])
                .flatten();
            let covers = |address: IpAddr| range.is_some_and(|range| range.contains(&address));
            self.outage.has_any_name(&event.keys()) || addresses.any(|address| covers(address.ip()))
        };
        let cause = event.topic().map(|(cause, _)| cause);
        match event {
            Event::Started { .. } if !is_before => {
                self.note(*time, None, "The agent started again. Failures while it was down are not counted")
            }
            Event::ProcessLost { summary, .. } if is_before => self.note_change(*time, summary),
            Event::ProcessLost { .. } | Event::Lost { .. } if !is_before => self.note(*time, None, event.summary()),
            // What came before that no longer held when the incident began.
            Event::PathRestored(recovery) if is_before && is_ours(recovery.subject.ends.range) => {
                self.changes.retain(|change| change.time > *time)
            }
            Event::IncidentClosed(news) if is_before && news.incident.target == self.incident.target => {
                self.changes.retain(|change| Some(change.time) > news.incident.end)
            }
            _ if cause.is_none_or(|cause| !self.incident.causes.contains(&cause)) => {}
            Event::PathBroken(finding)
                if *time <= self.incident.last_failure && is_ours(finding.subject.ends.range) =>
            {
                self.note_changes_behind(finding, *time)
            }
            Event::PathRestored(recovery) if !is_before && is_ours(recovery.subject.ends.range) => {
                self.note(*time, None, "The path works again")
            }
            Event::Risk(_) if is_ours(None) => self.note_change(*time - RISK_GRACE, event.summary()),
            _ => {}
        }
    }
}
