//! The counts for each target's flows, from which `status` and the metrics are made.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use super::{LastMinute, backends::Backends};
use crate::model::{
    Cause, CauseCounts, Cost, FailureKind, Finding, Handshakes, Moment, Netns, Recent, State, Symptom, TargetStatus,
    Times,
};

/// The limit for targets that the cluster names, and again for those that are only an address.
/// So a process that dials at random cannot push a webhook out.
pub const MOST_TARGETS: usize = 256;
/// The label under which the rest are counted.
pub const OVERFLOW: &str = "other";
/// A failure shows in `status` for this long, which outlasts any alert that it can keep firing.
pub const SHOWN_FOR: Duration = Duration::from_secs(180);

/// A target's row. Clusters in other network namespaces may use the same addresses.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Label {
    /// The `target` label of the metrics.
    pub name: Arc<str>,
    pub netns: Netns,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Naming {
    ByCluster,
    #[default]
    ByAddress,
}

#[derive(Debug, Default)]
pub struct TargetStats {
    targets: BTreeMap<Label, TargetCounts>,
    /// Labels by address, to spare formatting one for each failure.
    addresses: HashMap<SocketAddr, Arc<str>>,
    named: usize,
}

#[derive(Debug, Default)]
pub struct TargetCounts {
    naming: Naming,
    pub handshakes: Handshakes,
    pub connects_failed: u64,
    pub connects_abandoned: u64,
    pub causes: BTreeMap<Cause, CauseCounts>,
    /// The latest finding. Folded failures get none of their own.
    pub verdict: Option<Arc<Finding>>,
    pub backends: Backends,
    failure: Option<LatestFailure>,
    failed_at: BTreeMap<Cause, Moment>,
    last_good: Option<Moment>,
    last_minute: LastMinute,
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

impl TargetStats {
    pub fn label(&mut self, netns: Netns, name: Option<&Arc<str>>, address: SocketAddr) -> Label {
        let name = match name.map(|name| Label { name: name.clone(), netns }) {
            Some(label) if self.targets.contains_key(&label) => return label,
            Some(label) if self.named < MOST_TARGETS => {
                self.named += 1;
                self.of(&label).naming = Naming::ByCluster;
                return label;
            }
            None if self.addresses.len() < MOST_TARGETS || self.addresses.contains_key(&address) => {
                self.addresses.entry(address).or_insert_with(|| address.to_string().into()).clone()
            }
            _ => OVERFLOW.into(),
        };
        let label = Label { name, netns };
        self.of(&label);
        label
    }

    pub fn of(&mut self, label: &Label) -> &mut TargetCounts {
        self.targets.entry(label.clone()).or_default()
    }

    /// When one of its flows last worked, unless another is stalled.
    pub fn last_good(&self, label: &Label) -> Option<Moment> {
        self.targets.get(label).filter(|counts| counts.causes.values().all(|counts| counts.stalled == 0))?.last_good
    }

    /// Whether a new target would get a row of its own.
    pub fn has_room(&self) -> bool {
        self.named < MOST_TARGETS && self.addresses.len() < MOST_TARGETS
    }

    /// Makes room for live targets.
    pub fn forget(&mut self, is_gone: impl Fn(&Label, Naming) -> bool) {
        self.targets.retain(|label, counts| !is_gone(label, counts.naming));
        self.named = self.targets.values().filter(|counts| counts.naming == Naming::ByCluster).count();
        let in_use: std::collections::BTreeSet<_> = self.targets.keys().map(|label| &label.name).collect();
        self.addresses.retain(|_, name| in_use.contains(name));
    }

    pub fn statuses(&self, now: Moment) -> BTreeMap<Label, TargetStatus> {
        self.targets.iter().map(|(label, counts)| (label.clone(), counts.status(now))).collect()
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
        self.last_minute.add(&Recent { failed: Cost::of(FailureKind::Flow, 1), ..Recent::default() }, at);
        self.failure = Some(LatestFailure { at, during });
    }

    /// A handshake says nothing about a webhook that accepts and then hangs or crashes.
    pub fn connected(&mut self, handshakes: &Handshakes, at: Moment) {
        self.handshakes.add(handshakes);
        // The kernel keeps no longest time, so that is the slowest second's mean.
        let (count, total_us) = (handshakes.count(), handshakes.total_ns / 1000);
        let handshakes = Times { count, total_us, longest_us: total_us / count.max(1) };
        self.last_minute.add(&Recent { handshakes, ..Recent::default() }, at);
        if self
            .failure
            .is_none_or(|failure| failure.during == FailedWhile::Connecting || at.since(failure.at) > SHOWN_FOR)
        {
            self.last_good = Some(at);
        }
    }

    pub fn answered(&mut self, at: Moment) {
        self.last_good = Some(at);
    }

    fn status(&self, now: Moment) -> TargetStatus {
        let stalled =
            self.causes.iter().filter(|(_, counts)| counts.stalled > 0).max_by_key(|(_, counts)| counts.stalled);
        let state = match self.failure {
            _ if stalled.is_some() => State::Stalled,
            Some(failure) if self.last_good < Some(failure.at) => State::Failing,
            Some(failure) if now.since(failure.at) < SHOWN_FOR => State::Degraded,
            _ if self.last_good.is_some() => State::Ok,
            _ => State::Idle,
        };
        let verdict = self.verdict.as_deref().cloned().filter(|_| state < State::Ok);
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
            state,
            cause: stalled.map(|(cause, _)| *cause).or(verdict.as_ref().map(|finding| finding.cause)),
            connects_ok,
            connects_failed: self.connects_failed,
            connects_abandoned: self.connects_abandoned,
            failures: self.causes.values().map(|counts| counts.failures).sum(),
            handshake_ms: (connects_ok > 0).then(|| (self.handshakes.total_ns / connects_ok / 1000) as f64 / 1000.0),
            handshakes: self.handshakes,
            causes: self.causes.iter().map(aged).collect(),
            recent: self.last_minute.total(now),
            verdict,
            ..TargetStatus::default()
        }
    }
}
