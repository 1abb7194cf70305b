//! The counts for each target's flows.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::SocketAddr,
    sync::Arc,
};

use super::{
    attempts::Attempts,
    health::{Health, SHOWN_FOR},
};
use crate::{
    diagnose::watch::{
        flows::FlowFault,
        label::{Label, OVERFLOW},
    },
    model::{Cause, CauseCounts, FailureKind, Handshakes, Moment, Netns, Outcome, Recent, TargetStatus, Times},
};

/// The limits are apart, so that a process that dials at random cannot push a webhook out.
const MOST_NAMED: usize = 256;
const MOST_ADDRESSES: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Naming {
    ByCluster,
    #[default]
    ByAddress,
}

#[derive(Debug, Default)]
pub struct TargetCounts {
    targets: BTreeMap<Label, FlowCounts>,
    /// Labels by address, to spare formatting one for each failure.
    addresses: HashMap<SocketAddr, Arc<str>>,
    named: usize,
    /// For each row by address whose name has become known, the row that it has joined.
    joined: BTreeMap<Label, Label>,
}

#[derive(Debug, Default)]
pub struct FlowCounts {
    naming: Naming,
    pub health: Health,
    pub dials: Attempts,
    handshakes: Handshakes,
    connects_failed: u64,
    pub connects_abandoned: u64,
    /// The failures among these are taken from `health`.
    stalls: BTreeMap<Cause, CauseCounts>,
    /// Whether the latest failure was that of an open connection.
    failed_while_open: bool,
}

impl TargetCounts {
    pub fn label(&mut self, netns: Netns, name: Option<&Arc<str>>, address: SocketAddr) -> Label {
        let name = match name.map(|name| Label { name: name.clone(), netns }) {
            Some(label) if self.targets.contains_key(&label) => return label,
            Some(label) if self.named < MOST_NAMED => {
                self.named += 1;
                self.of(&label).naming = Naming::ByCluster;
                return label;
            }
            None if self.addresses.len() < MOST_ADDRESSES || self.addresses.contains_key(&address) => {
                self.addresses.entry(address).or_insert_with(|| address.to_string().into()).clone()
            }
            _ => OVERFLOW.into(),
        };
        let label = Label { name, netns };
        self.of(&label);
        label
    }

    pub fn of(&mut self, label: &Label) -> &mut FlowCounts {
        self.targets.entry(self.row_of(label).clone()).or_default()
    }

    /// A flow keeps the label that it began with.
    pub fn row_of<'a>(&'a self, label: &'a Label) -> &'a Label {
        self.joined.get(label).unwrap_or(label)
    }

    /// Moves the counts of each address whose name has become known to the row of that name.
    pub fn join_named(&mut self, name_of: impl Fn(Netns, SocketAddr) -> Option<Arc<str>>) {
        let unnamed = self.targets.iter().filter(|(_, counts)| counts.naming == Naming::ByAddress);
        let named = |label: &Label| {
            let address = label.name.parse().ok()?;
            Some((label.clone(), address, name_of(label.netns, address).filter(|name| *name != label.name)?))
        };
        for (old, address, name) in Vec::from_iter(unnamed.filter_map(|(label, _)| named(label))) {
            let (new, counts) = (self.label(old.netns, Some(&name), address), self.targets.remove(&old));
            self.of(&new).absorb(counts.unwrap_or_default());
            self.joined.insert(old, new);
        }
    }

    pub fn get(&self, label: &Label) -> Option<&FlowCounts> {
        self.targets.get(self.row_of(label))
    }

    pub fn all(&self) -> impl Iterator<Item = (&Label, &FlowCounts)> {
        self.targets.iter()
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = (&Label, &mut FlowCounts)> {
        self.targets.iter_mut()
    }

    /// Whether a new target would get a row of its own.
    pub fn has_room(&self) -> bool {
        self.named < MOST_NAMED && self.addresses.len() < MOST_ADDRESSES
    }

    /// Makes room for live targets.
    pub fn forget(&mut self, is_gone: impl Fn(&Label, Naming) -> bool) {
        self.targets.retain(|label, counts| !is_gone(label, counts.naming));
        self.joined.retain(|_, row| self.targets.contains_key(row));
        self.named = self.targets.values().filter(|counts| counts.naming == Naming::ByCluster).count();
        let in_use: BTreeSet<_> = self.targets.keys().map(|label| &label.name).collect();
        self.addresses.retain(|_, name| in_use.contains(name));
    }
}

impl FlowCounts {
    fn absorb(&mut self, other: Self) {
        self.health.absorb(other.health);
        self.handshakes.add(&other.handshakes);
        self.connects_failed += other.connects_failed;
        self.connects_abandoned += other.connects_abandoned;
        self.failed_while_open |= other.failed_while_open;
        for (cause, more) in other.stalls {
            let counts = self.stalls.entry(cause).or_default();
            counts.stalls += more.stalls;
            counts.stalled += more.stalled;
        }
    }

    pub fn stall_began(&mut self, fault: &FlowFault) {
        let counts = self.stalls.entry(fault.diagnosis.cause).or_default();
        counts.stalls += 1;
        counts.stalled += 1;
        self.health.note_verdict(fault.diagnosis.clone(), fault.since);
    }

    pub fn stall_ended(&mut self, cause: Cause) {
        self.stalls.entry(cause).and_modify(|counts| counts.stalled -= 1);
    }

    /// The cause that most of the flows have that are stalled now.
    pub fn stalled_by(&self) -> Option<Cause> {
        let stalled = self.stalls.iter().filter(|(_, counts)| counts.stalled > 0);
        stalled.max_by_key(|(_, counts)| counts.stalled).map(|(cause, _)| *cause)
    }

    pub fn failed(&mut self, fault: &FlowFault) {
        self.failed_while_open = !fault.symptom.while_connecting();
        if fault.symptom.while_connecting() {
            self.connects_failed += 1;
            self.dials.add(Outcome::Rejected, 1, fault.seen);
        }
        self.health.failed((FailureKind::Flow, 1), fault.diagnosis.clone(), fault.since..fault.seen);
    }

    pub fn connected(&mut self, handshakes: &Handshakes, at: Moment) {
        self.handshakes.add(handshakes);
        self.dials.add(Outcome::Answered, handshakes.count(), at);
        // The kernel keeps no longest time, so that is the slowest second's mean.
        let (count, total_us) = (handshakes.count(), handshakes.total_ns / 1000);
        let handshakes = Times { count, total_us, longest_us: total_us / count.max(1) };
        self.health.last_minute.add(&Recent { handshakes, ..Recent::default() }, at);
        // A handshake says nothing about a webhook that accepts and then hangs or crashes.
        let has_just_failed = self.health.last_failure.is_some_and(|failure| at.since(failure) <= SHOWN_FOR);
        if !(self.failed_while_open && has_just_failed) {
            self.health.succeeded(at);
        }
    }

    /// Its figures, with no state yet.
    pub fn row(&self, now: Moment) -> TargetStatus {
        let mut causes = self.stalls.clone();
        self.health.failures.iter().for_each(|(cause, (count, _))| causes.entry(*cause).or_default().failures = *count);
        let connects_ok = self.handshakes.count();
        TargetStatus {
            connects_ok,
            connects_failed: self.connects_failed,
            connects_abandoned: self.connects_abandoned,
            failures: causes.values().map(|counts| counts.failures).sum(),
            handshake_ms: (connects_ok > 0).then(|| (self.handshakes.total_ns / connects_ok / 1000) as f64 / 1000.0),
            handshakes: self.handshakes,
            causes,
            recent: self.health.last_minute.total(now),
            ..TargetStatus::default()
        }
    }
}
