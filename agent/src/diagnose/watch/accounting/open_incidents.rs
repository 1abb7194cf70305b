//! The incidents that last, and those that a failure would continue.
//!
//! Their figures are saved apart from the journal, so that folding can back off without making them late.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::{Label, lasting_reason::Reasons, target_counts::TargetCounts};
use crate::{
    diagnose::{targets::Scope, watch::known::Known},
    model::{
        CONTINUED_WITHIN, CacheFreshness, Cost, Diagnosis, EndedBy, Event, FailureKind, Incident, IncidentNews,
        LONGEST_PAUSE, Moment, Netns, QUIET_TO_END, TimelineEntry, WallTime, listed,
    },
};

const MOST_INCIDENTS: usize = 1024;
const MOST_CHANGES: usize = 12;
/// An incident whose target nobody calls any more is closed after this long.
const LONGEST_SILENCE: Duration = Duration::from_secs(3600);
/// After so many false ends, each wait for the end is twice as long as the last.
const PROMPT_ENDS: u32 = 3;
/// The figures are saved at most this often. A SIGKILL loses what has been folded since.
const SAVE_EVERY: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct IncidentKey {
    netns: Option<Netns>,
    target: Arc<str>,
}

impl IncidentKey {
    fn new(scope: &Scope, netns: Netns, target: Arc<str>) -> Self {
        Self { netns: (netns != scope.first_netns()).then_some(netns), target }
    }
}

#[derive(Debug)]
struct TrackedIncident {
    incident: Incident,
    /// When it last failed.
    latest: Moment,
    /// The first answer since its last failure.
    answered: Option<Moment>,
    /// It was no answer that ended it, but the end of its cause.
    is_repaired: bool,
    false_ends: u32,
    /// Its latest test has failed. Until one passes, no answer ends it.
    is_down: bool,
    /// It comes from an earlier run, and nothing has failed in this one.
    is_inherited: bool,
    reasons: Reasons,
}

#[derive(Debug, Default)]
pub struct OpenIncidents {
    all: BTreeMap<IncidentKey, TrackedIncident>,
    /// A moment, and what the wall clock showed then.
    clock: (Moment, WallTime),
    next_save: Moment,
    has_changed: bool,
    /// When calls, or the saved figures, were last lost. An incident that begins soon after may lack its start.
    missed: Option<Moment>,
}

impl OpenIncidents {
    pub fn set_clock(&mut self, now: Moment, time: WallTime) {
        self.clock = (now, time);
    }

    pub fn wall(&self, at: Moment) -> WallTime {
        let (moment, time) = self.clock;
        time + at.since(moment) - moment.since(at)
    }

    /// Takes over from an earlier run. Calls that failed in between were not counted.
    pub fn resume(&mut self, saved: Vec<Incident>, now: Moment) -> Vec<Event> {
        let mut events = Vec::new();
        for mut incident in saved.into_iter().take(MOST_INCIDENTS) {
            let age = self.wall(now).since(incident.end.unwrap_or(incident.last_failure));
            if !incident.goes_on_at(self.wall(now)) {
                continue;
            }
            incident.exact &= incident.end.is_some();
            if age >= LONGEST_SILENCE {
                let end = incident.last_failure;
                events.push(close(&mut incident, end, EndedBy::Silence));
                continue;
            }
            let key = IncidentKey { netns: incident.netns, target: incident.target.as_str().into() };
            self.all.insert(key, TrackedIncident { is_inherited: true, ..TrackedIncident::new(incident, now - age) });
        }
        self.has_changed = !events.is_empty();
        events
    }

    /// Returns `incident_opened`, unless the target's incident is open already.
    pub fn add(
        &mut self,
        label: &Label,
        diagnosis: &Diagnosis,
        (kind, count): (FailureKind, u64),
        began: Moment,
        known: &Known,
    ) -> Option<Event> {
        let (Known { scope, now, .. }, names) = (known, &diagnosis.subject.names);
        let (key, start, time) =
            (IncidentKey::new(scope, label.netns, label.name.clone()), self.wall(began), self.wall(*now));
        let is_new = !self.all.contains_key(&key);
        if is_new && self.all.len() >= MOST_INCIDENTS {
            // The oldest of those that are over makes room.
            let ended = self.all.iter().filter(|(_, tracked)| tracked.incident.end.is_some());
            let oldest = ended.min_by_key(|(_, tracked)| tracked.latest)?.0.clone();
            self.all.remove(&oldest);
        }
        let is_whole = self.missed.is_none_or(|at| now.since(at) > LONGEST_PAUSE);
        let tracked = self.all.entry(key).or_insert_with_key(|key| {
            let incident = Incident { netns: key.netns, exact: is_whole, ..Incident::begin(&key.target, names, start) };
            TrackedIncident::new(incident, *now)
        });
        let (incident, is_a_call) = (&mut tracked.incident, matches!(kind, FailureKind::Call(_)));
        let (continued, known_webhooks) = (incident.end.is_some(), incident.webhooks.len());
        incident.add(diagnosis.cause, names, Cost::of(kind, count), time);
        incident.exact &= (is_a_call || kind == FailureKind::Down) && !tracked.is_inherited;
        incident.found_down |= kind == FailureKind::Down;
        tracked.is_down |= kind == FailureKind::Down;
        if incident.webhooks.len() > known_webhooks {
            note_configurations(incident, scope);
        }
        tracked.latest = *now;
        (tracked.answered, tracked.is_repaired) = (None, false);
        tracked.is_inherited = false;
        tracked.false_ends += u32::from(continued);
        self.has_changed = true;
        if !is_new && !continued {
            return None;
        }
        self.next_save = *now;
        let what = if is_a_call || kind == FailureKind::Down { "Calls" } else { "Connections" };
        let fail = if continued { "fail again" } else { "fail" };
        let summary = format!("{what} to {} {fail}: {}", incident.target, listed(&incident.causes));
        Some(Event::IncidentOpened(IncidentNews { incident: incident.clone(), continued, summary }))
    }

    pub fn answered(&mut self, netns: Netns, target: impl FnOnce() -> Arc<str>, at: Moment, scope: &Scope) {
        if !self.all.is_empty()
            && let Some(tracked) = self.all.get_mut(&IncidentKey::new(scope, netns, target()))
        {
            let earlier = tracked.answered.filter(|_| !std::mem::take(&mut tracked.is_repaired));
            tracked.answered = earlier.or(Some(at)).filter(|_| !tracked.is_down);
        }
    }

    pub fn repaired(&mut self, label: &Label, Known { scope, now, .. }: &Known) {
        if let Some(tracked) = self.of(label, scope).filter(|tracked| tracked.answered.is_none() && !tracked.is_down) {
            (tracked.answered, tracked.is_repaired) = (Some(*now), true);
        }
    }

    fn of(&mut self, label: &Label, scope: &Scope) -> Option<&mut TrackedIncident> {
        self.all.get_mut(&IncidentKey::new(scope, label.netns, label.name.clone()))
    }

    pub fn open_count(&self) -> usize {
        self.all.values().filter(|tracked| tracked.incident.end.is_none()).count()
    }

    /// `changes` are the recent ones to its target.
    pub fn note_reason(&mut self, label: &Label, verdict: &Diagnosis, changes: Vec<TimelineEntry>, known: &Known) {
        let Some(tracked) = self.of(label, &known.scope).filter(|tracked| tracked.incident.end.is_none()) else {
            return;
        };
        let TrackedIncident { incident, reasons, answered, .. } = tracked;
        let before = (incident.root_cause.clone(), incident.later_changes.len());
        if answered.is_none() {
            reasons.note(verdict.cause, verdict.root_cause.as_deref(), known.now);
        } else {
            reasons.pause();
        }
        incident.root_cause = reasons.longest().cloned().map(Box::new);
        for change in changes.into_iter().filter(|change| change.time > incident.start) {
            let is_known = incident.later_changes.iter().any(|known| known.summary == change.summary);
            incident.later_changes.extend((!is_known && incident.later_changes.len() < MOST_CHANGES).then_some(change));
        }
        self.has_changed |= before != (incident.root_cause.clone(), incident.later_changes.len());
    }

    pub fn is_open(&self, label: &Label, scope: &Scope) -> bool {
        let tracked = self.all.get(&IncidentKey::new(scope, label.netns, label.name.clone()));
        tracked.is_some_and(|tracked| tracked.incident.end.is_none())
    }

    /// For a call that failed open, and whose request then ran out of time. That request counts once for each target.
    pub fn request_timed_out_later(&mut self, label: &Label, is_counted: bool, scope: &Scope) {
        let Some(TrackedIncident { incident, .. }) = self.of(label, scope) else { return };
        if let Some(fewer) = incident.cost.admitted_unchecked.checked_sub(1) {
            incident.cost.admitted_unchecked = fewer;
            incident.cost.rejected += u64::from(!is_counted);
            incident.timed_out_later += 1;
            self.has_changed = true;
        }
    }

    /// For a target whose failures may have begun before anything was counted.
    pub fn doubt_start(&mut self, label: &Label, scope: &Scope) {
        if let Some(tracked) =
            self.of(label, scope).filter(|tracked| tracked.incident.end.is_none() && tracked.incident.exact)
        {
            tracked.incident.exact = false;
            self.has_changed = true;
        }
    }

    /// Only an incident that a test has opened is ended by one.
    pub fn found_up(&mut self, label: &Label, Known { scope, now, .. }: &Known) {
        if let Some(tracked) = self.of(label, scope).filter(|tracked| tracked.incident.found_down) {
            tracked.is_down = false;
            tracked.answered.get_or_insert(*now);
        }
    }

    pub fn calls_were_missed(&mut self, now: Moment) {
        self.missed = Some(now);
        self.has_changed |= !self.all.is_empty();
        self.all.values_mut().for_each(|tracked| tracked.incident.exact &= tracked.incident.end.is_some());
    }

    /// Returns an `incident_closed` for each that is over.
    pub fn close_ended(&mut self, flows: &TargetCounts, Known { scope, now, .. }: &Known) -> Vec<Event> {
        let now = *now;
        let mut all = std::mem::take(&mut self.all);
        all.retain(|_, tracked| tracked.incident.goes_on_at(self.wall(now)));
        let mut events = Vec::new();
        for tracked in all.values_mut().filter(|tracked| tracked.incident.end.is_none()) {
            let Some(how) = tracked.ending(flows, scope, now) else { continue };
            // An inherited one may have ended at any time since the earlier run.
            let answered = tracked.answered.filter(|_| !tracked.is_inherited);
            let end = answered.map_or(tracked.incident.last_failure, |at| self.wall(at));

            tracked.reasons.pause();
            events.push(close(&mut tracked.incident, end, how));
            (self.has_changed, self.next_save) = (true, now);
        }
        self.all = all;
        events
    }

    pub fn open_or_recent(&self) -> Vec<Incident> {
        self.all.values().map(|tracked| tracked.incident.clone()).collect()
    }

    /// The figures, if they have changed and it is time to save them.
    pub fn take_due_to_save(&mut self, now: Moment) -> Option<Vec<Incident>> {
        (now >= self.next_save).then(|| self.take_unsaved(now))?
    }

    pub fn take_unsaved(&mut self, now: Moment) -> Option<Vec<Incident>> {
        std::mem::take(&mut self.has_changed).then(|| {
            self.next_save = now + SAVE_EVERY;
            self.open_or_recent()
        })
    }
}

impl TrackedIncident {
    fn new(incident: Incident, latest: Moment) -> Self {
        let earlier = incident.causes.last().copied().zip(incident.root_cause.clone());
        Self {
            reasons: earlier.map_or_else(Reasons::default, |(cause, root_cause)| {
                Reasons::inherited(cause, root_cause, incident.length())
            }),
            incident,
            latest,
            answered: None,
            is_repaired: false,
            false_ends: 0,
            is_down: false,
            is_inherited: false,
        }
    }

    fn ending(&mut self, flows: &TargetCounts, scope: &Scope, now: Moment) -> Option<EndedBy> {
        let Incident { target, netns, cost, webhooks, .. } = &self.incident;
        if self.answered.is_none() && !self.is_down && (cost.failed_flows > 0 || !cost.has_calls()) {
            let label = Label { name: target.as_str().into(), netns: netns.unwrap_or(scope.first_netns()) };
            let unstalled = flows.get(&label).filter(|counts| counts.stalled_by().is_none());
            self.answered = unstalled.and_then(|counts| counts.health.last_success).filter(|at| *at > self.latest);
        }
        // A failure within the minute would continue it anyway, so a longer wait only spares events.
        let wait =
            (QUIET_TO_END * (1 << (self.false_ends + 1).saturating_sub(PROMPT_ENDS).min(4))).min(CONTINUED_WITHIN);
        let is_removed = || {
            scope.names == CacheFreshness::Current
                && netns.is_none()
                && !webhooks.is_empty()
                && scope.all_targets().all(|listed| *listed.name != **target)
        };
        match (self.answered, now.since(self.latest)) {
            (Some(at), _) => {
                (now.since(at) >= wait).then_some(if self.is_repaired { EndedBy::Repair } else { EndedBy::Answers })
            }
            (None, silence) if silence >= QUIET_TO_END && is_removed() => Some(EndedBy::Removal),
            (None, silence) => (silence >= LONGEST_SILENCE && !self.is_down).then_some(EndedBy::Silence),
        }
    }
}

fn close(incident: &mut Incident, end: WallTime, how: EndedBy) -> Event {
    (incident.end, incident.ended_by) = (Some(end), Some(how));
    Event::IncidentClosed(IncidentNews {
        incident: incident.clone(),
        continued: false,
        summary: incident.end_in_words(),
    })
}

fn note_configurations(incident: &mut Incident, scope: &Scope) {
    let failed = scope.cluster.webhooks.iter().filter(|listed| incident.webhooks.iter().any(|own| own.is(&listed.id)));
    let own =
        failed.filter(|listed| incident.netns.is_none() && scope.cluster.server_of(listed).name() == incident.target);
    incident.configurations.extend(
        own.filter(|listed| listed.id.kind.is_admission()).filter_map(|listed| listed.id.configuration.clone()),
    );
}
