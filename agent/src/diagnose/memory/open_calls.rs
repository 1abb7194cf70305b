//! What the call probe rules out: where it shows no call, a flow's counters are not asked to guess one.

use std::collections::BTreeMap;

use super::CLOCK_SLACK;
use crate::model::{Moment, Pid};

#[derive(Debug)]
struct SeenCalls {
    /// Calls that started earlier are not known.
    since: Moment,
    /// The start of the oldest that has not ended.
    oldest: Option<Moment>,
}

#[derive(Debug, Default)]
pub struct OpenCalls(BTreeMap<Pid, SeenCalls>);

impl OpenCalls {
    pub fn set_oldest(&mut self, pid: Pid, oldest: Option<Moment>, now: Moment) {
        self.0.entry(pid).or_insert(SeenCalls { since: now, oldest }).oldest = oldest;
    }

    /// Whether it is certain that what a process wrote at some time is not a call that still waits.
    pub fn rule_out(&self, pid: Pid, written: Moment) -> bool {
        self.0
            .get(&pid)
            .is_some_and(|seen| written > seen.since && seen.oldest.is_none_or(|oldest| oldest > written + CLOCK_SLACK))
    }

    pub fn forget(&mut self, pid: Pid) {
        self.0.remove(&pid);
    }
}
