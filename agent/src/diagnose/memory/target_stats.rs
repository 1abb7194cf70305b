//! The counts for each target, from which `status` and the metrics are made.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use crate::model::{Cause, CauseCounts, Finding, Handshakes, Moment, State, Symptom, TargetStatus};

/// The limit for targets that the cluster names, and again for those that are only an address.
/// So a process that dials at random cannot push a webhook out.
pub const MOST_TARGETS: usize = 256;
const MOST_BACKENDS: usize = 64;
/// The label under which the rest are counted.
pub const OVERFLOW: &str = "other";
const RECENT: Duration = Duration::from_secs(60);

/// A target's label in the metrics.
pub type Label = Arc<str>;

#[derive(Debug, Default)]
pub struct TargetStats {
    targets: HashMap<Label, TargetCounts>,
    /// Labels by address, to spare formatting one for each failure.
    addresses: HashMap<SocketAddr, Label>,
    named: usize,
}

#[derive(Debug, Default)]
pub struct TargetCounts {
    pub handshakes: Handshakes,
    pub connects_failed: u64,
    pub causes: BTreeMap<Cause, CauseCounts>,
    /// The latest finding. Folded failures get none of their own.
    pub verdict: Option<Finding>,
    failure: Option<LatestFailure>,
    failed_at: BTreeMap<Cause, Moment>,
    last_good: Option<Moment>,
    backends: HashMap<SocketAddr, BackendHealth>,
}

#[derive(Clone, Copy, Debug)]
struct LatestFailure {
    at: Moment,
    during: FailedWhile,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailedWhile {
    Connecting,
    Open,
}

impl From<Symptom> for FailedWhile {
    fn from(symptom: Symptom) -> Self {
        if symptom.while_connecting() { Self::Connecting } else { Self::Open }
    }
}

#[derive(Clone, Copy, Debug)]
enum BackendHealth {
    AnsweredAt(Moment),
    FailingSince(Moment),
}

impl TargetStats {
    pub fn label(&mut self, name: Option<&Label>, address: SocketAddr) -> Label {
        match name {
            Some(name) if self.targets.contains_key(name) => name.clone(),
            Some(name) if self.named < MOST_TARGETS => {
                self.named += 1;
                self.targets.insert(name.clone(), TargetCounts::default());
                name.clone()
            }
            None if self.addresses.len() < MOST_TARGETS || self.addresses.contains_key(&address) => {
                self.addresses.entry(address).or_insert_with(|| address.to_string().into()).clone()
            }
            _ => OVERFLOW.into(),
        }
    }

    pub fn of(&mut self, label: &Label) -> &mut TargetCounts {
        self.targets.entry(label.clone()).or_default()
    }

    pub fn statuses(&self, now: Moment) -> BTreeMap<Label, TargetStatus> {
        self.targets.iter().map(|(label, counts)| (label.clone(), counts.status(label, now))).collect()
    }
}

impl TargetCounts {
    pub fn counts(&mut self, cause: Cause) -> &mut CauseCounts {
        self.causes.entry(cause).or_default()
    }

    pub fn failed(&mut self, cause: Cause, during: FailedWhile, at: Moment) {
        self.counts(cause).failures += 1;
        self.connects_failed += u64::from(during == FailedWhile::Connecting);
        self.failed_at.insert(cause, at);
        self.failure = Some(LatestFailure { at, during });
    }

    /// A handshake says nothing about a webhook that accepts and then hangs or crashes.
    pub fn connected(&mut self, handshakes: &Handshakes, at: Moment) {
        self.handshakes.add(handshakes);
        if self.failure.is_none_or(|failure| failure.during == FailedWhile::Connecting || at.since(failure.at) > RECENT)
        {
            self.last_good = Some(at);
        }
    }

    pub fn answered(&mut self, at: Moment) {
        self.last_good = Some(at);
    }

    pub fn backend_answered(&mut self, backend: SocketAddr, at: Moment) {
        self.make_room();
        self.backends.insert(backend, BackendHealth::AnsweredAt(at));
    }

    /// Notes a backend's failure, and returns the others that have answered since it began.
    pub fn backend_failed(&mut self, backend: SocketAddr, since: Moment) -> Vec<SocketAddr> {
        let since = match self.backends.get(&backend) {
            Some(BackendHealth::FailingSince(earlier)) => *earlier,
            _ => since,
        };
        self.make_room();
        self.backends.insert(backend, BackendHealth::FailingSince(since));
        let answering =
            self.backends.iter().filter(|(_, health)| matches!(health, BackendHealth::AnsweredAt(at) if *at > since));
        let mut others: Vec<_> = answering.map(|(address, _)| *address).collect();
        others.sort();
        others
    }

    fn make_room(&mut self) {
        if self.backends.len() >= MOST_BACKENDS {
            self.backends.clear();
        }
    }

    fn status(&self, label: &Label, now: Moment) -> TargetStatus {
        let stalled =
            self.causes.iter().filter(|(_, counts)| counts.stalled > 0).max_by_key(|(_, counts)| counts.stalled);
        let state = match self.failure {
            _ if stalled.is_some() => State::Stalled,
            Some(failure) if self.last_good < Some(failure.at) => State::Failing,
            Some(failure) if now.since(failure.at) < RECENT => State::Degraded,
            _ if self.last_good.is_some() => State::Ok,
            _ => State::Idle,
        };
        let verdict = self.verdict.clone().filter(|_| state < State::Ok);
        let aged = |(cause, counts): (&Cause, &CauseCounts)| {
            (
                *cause,
                CauseCounts {
                    last_failure_age_seconds: self.failed_at.get(cause).map(|at| now.since(*at).as_secs()),
                    ..*counts
                },
            )
        };
        let connects_ok = self.handshakes.count();
        TargetStatus {
            target: label.to_string(),
            state,
            cause: stalled.map(|(cause, _)| *cause).or(verdict.as_ref().map(|finding| finding.cause)),
            connects_ok,
            connects_failed: self.connects_failed,
            failures: self.causes.values().map(|counts| counts.failures).sum(),
            handshake_ms: (connects_ok > 0).then(|| (self.handshakes.total_ns / connects_ok / 1000) as f64 / 1000.0),
            handshakes: self.handshakes,
            causes: self.causes.iter().map(aged).collect(),
            verdict,
            ..TargetStatus::default()
        }
    }
}
