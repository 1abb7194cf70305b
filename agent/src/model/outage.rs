//! One outage as a stream of events tells it, for the text stream and for `incidents`.

use std::time::Duration;

use super::{Cost, FailureKind, Incident, LONGEST_PAUSE, Record, ServiceName, TargetKey, WallTime};

const MOST_NAMES: usize = 256;

#[derive(Debug)]
pub struct Outage {
    /// What its events add up to. Failures with no long pause between them make one.
    pub counted: Incident,
    /// The agent's own latest figures, which are ahead of its events while those are folded.
    pub announced: Option<Incident>,
    /// All the names that its events go by.
    pub keys: Vec<TargetKey<'static>>,
}

impl Outage {
    pub fn announced(incident: &Incident) -> Self {
        let counted = Incident { start: incident.start, last_failure: incident.last_failure, ..Incident::default() };
        let mut outage = Self { counted, announced: None, keys: Vec::new() };
        outage.announce(incident);
        outage
    }

    /// One that begins with an event, which is not counted yet. `None` if the event is about no target.
    pub fn beginning_with(Record { time, event, .. }: &Record) -> Option<Self> {
        let (_, names) = event.topic()?;
        let target = names.service.as_ref().map(ServiceName::as_str).or(names.target.as_deref())?;
        let waited = event.finding().and_then(|finding| finding.timing).map_or(0, |timing| timing.elapsed_ms);
        let counted =
            Incident { last_failure: *time, ..Incident::begin(target, names, *time - Duration::from_millis(waited)) };
        let mut outage = Self { counted, announced: None, keys: Vec::new() };
        outage.learn_names(event.keys());
        Some(outage)
    }

    pub fn announce(&mut self, incident: &Incident) {
        self.learn_names(incident.keys());
        self.announced = Some(incident.clone());
    }

    pub fn learn_names(&mut self, keys: Vec<TargetKey>) {
        for key in keys {
            if self.keys.len() < MOST_NAMES && !self.has_any_name([&key]) {
                self.keys.reserve_exact(1);
                self.keys.push(key.into_owned());
            }
        }
    }

    pub fn has_any_name<'a>(&self, keys: impl IntoIterator<Item = &'a TargetKey<'a>>) -> bool {
        let own: &[TargetKey] = &self.keys;
        keys.into_iter().any(|key| own.contains(key))
    }

    pub fn shares_a_name_with(&self, other: &Self) -> bool {
        self.has_any_name(&other.keys)
    }

    /// Adds what has failed or stalled in an event, whether shown or folded.
    pub fn count(&mut self, Record { time, event, .. }: &Record) {
        if let Some(((kind, count), (cause, names))) = event.failure_kind().zip(event.topic()) {
            self.counted.add(cause, names, Cost::of(kind, count), *time);
            self.counted.found_down |= kind == FailureKind::Down;
        }
    }

    pub fn goes_on_at(&self, time: WallTime) -> bool {
        self.announced.as_ref().is_some_and(|incident| incident.goes_on_at(time))
            || time.since(self.counted.last_failure) < LONGEST_PAUSE
    }

    /// The agent's account, with whatever the events add to it.
    pub fn incident(&self) -> Incident {
        let Some(mut incident) = self.announced.clone() else { return self.counted.clone() };
        let admitted_unchecked = self.counted.cost.admitted_unchecked.saturating_sub(incident.timed_out_later);
        incident.cost.raise_to(Cost { admitted_unchecked, ..self.counted.cost });
        incident.note_webhooks(&self.counted.webhooks);
        self.counted.causes.iter().for_each(|cause| incident.note_cause(*cause));
        incident
    }
}
