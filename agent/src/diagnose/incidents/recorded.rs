//! One master's incidents, from its records.
//!
//! The agent's own `incident_opened` and `incident_closed` say what they are. Where those are missing,
//! as in release 0.1.0 or in an excerpt of `tail`, failures with no long pause between them make one.

use std::time::Duration;

use super::{
    account::{Account, RecordedIncident, is_counted},
    by_name::ByName,
    surroundings::{HostRecords, JUST_BEFORE},
};
use crate::model::{
    Event, EventKind, FailureKind, Incident, NodeRecords, Outage, Record, SavedEvent, TargetKey, WallTime,
};

/// It counted no calls, and announced no incidents.
const FIRST_RELEASE: &str = "0.1.0";
/// An incident that ended this long before the period that is asked for is not part of one within it.
const LONG_AGO: Duration = Duration::from_hours(24);

/// Those that ended long before `since` are left out.
pub fn incidents(node: NodeRecords, since: Option<WallTime>, now: WallTime) -> Vec<RecordedIncident> {
    let NodeRecords { records, open_incidents, is_live, .. } = node;
    let mut around = HostRecords::default();
    (around.gaps, around.is_live) = (gaps(&records), is_live);
    let mut announces = announces_from_the_start(&records);

    let mut accounts = Accounts::default();
    let (announcements, others): (Vec<_>, Vec<_>) = records.into_iter().partition(SavedEvent::is_about_an_incident);
    for record in announcements.into_iter().filter_map(|saved| saved.record()) {
        if let Some(incident) = record.event.incident() {
            accounts.announce(incident, Some(&record));
            around.announced.entry(incident.target.clone()).or_default().insert(incident.start, incident.end);
        }
    }
    open_incidents.iter().for_each(|incident| accounts.announce(incident, None));
    around.open_incidents = open_incidents;
    let first_needed = since.map(|since| accounts.first_start_reaching(since - LONG_AGO) - JUST_BEFORE);
    let is_needed = |saved: &SavedEvent| Some(saved.time) >= first_needed;

    // A call's flow stalls before the call fails, and only the failure ties its address to the incident.
    for saved in others.iter().filter(|saved| saved.kind == EventKind::CallFailed && is_needed(saved)) {
        let names = saved.names();
        accounts.learn_names(names.keys(), saved.time);
    }
    for saved in others {
        let is_skipped = announces && saved.kind != EventKind::Started && !is_needed(&saved);
        let Some(record) = (!is_skipped).then(|| saved.record()).flatten() else { continue };
        if let Event::Started { version, .. } = &record.event {
            announces = version != FIRST_RELEASE;
        }
        accounts.take(&record, announces);
        around.take(record);
    }
    accounts.all.into_iter().map(|account| account.finish(&around, now)).collect()
}

fn gaps(records: &[SavedEvent]) -> Vec<WallTime> {
    let has_gap =
        |pair: &&[SavedEvent]| pair[0].seq.zip(pair[1].seq).is_some_and(|(one, next)| next > one.saturating_add(1));
    records.windows(2).filter(has_gap).map(|pair| pair[0].time).collect()
}

/// For the records before the first `started`, whose release is not known.
fn announces_from_the_start(records: &[SavedEvent]) -> bool {
    let is_a_call = |record: Record| matches!(record.event.failure_kind(), Some((FailureKind::Call(_), _)));
    records.iter().take_while(|saved| saved.kind != EventKind::Started).any(|saved| match saved.kind {
        EventKind::CallFailed | EventKind::Suppressed => saved.record().is_some_and(is_a_call),
        _ => saved.is_about_an_incident(),
    })
}

#[derive(Default)]
struct Accounts {
    all: Vec<Account>,
    by_name: ByName,
}

impl Accounts {
    /// With no `record`, the figures are those that the agent has saved.
    fn announce(&mut self, incident: &Incident, record: Option<&Record>) {
        let is_it = |place: usize| {
            let own = self.all[place].figures();
            (&own.target, own.netns, own.start) == (&incident.target, incident.netns, incident.start)
        };
        let known = self.by_name.latest(&incident.keys(), incident.start, is_it);
        let place = known.unwrap_or_else(|| self.add(Outage::announced(incident)));
        self.all[place].announce(incident, record);
        self.index(place);
    }

    fn add(&mut self, outage: Outage) -> usize {
        self.all.push(Account::new(outage));
        self.index(self.all.len() - 1);
        self.all.len() - 1
    }

    fn index(&mut self, place: usize) {
        let account = &self.all[place];
        self.by_name.add(&account.outage.keys, account.figures().start, place);
    }

    /// The earliest start of an incident that was not over by that time, or else that time.
    fn first_start_reaching(&self, time: WallTime) -> WallTime {
        let reaching = self.all.iter().map(Account::figures).filter(|own| own.end.is_none_or(|end| end >= time));
        reaching.map(|own| own.start).fold(time, WallTime::min)
    }

    fn learn_names(&mut self, keys: Vec<TargetKey>, time: WallTime) {
        if let Some(place) = self.by_name.latest(&keys, time, |place| self.all[place].lasts_at(time)) {
            self.all[place].outage.learn_names(keys);
            self.index(place);
        }
    }

    /// Gives a record to the latest incident of its target that was under way at its time.
    fn take(&mut self, record: &Record, agent_announces: bool) {
        let owner = self.by_name.latest(&record.event.keys(), record.time, |place| self.all[place].may_hold(record));
        let begins_one = || Outage::beginning_with(record).filter(|_| is_counted(&record.event, agent_announces));
        if let Some(place) = owner.or_else(|| Some(self.add(begins_one()?))) {
            self.all[place].take(record);
        }
    }
}
