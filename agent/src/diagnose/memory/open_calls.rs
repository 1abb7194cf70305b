//! What the uprobes rule out: where it shows no call, a flow's counters are not asked to guess one.

use std::collections::BTreeMap;

use super::CLOCK_SLACK;
use crate::model::{Moment, Pid, WebhookKind};

#[derive(Debug)]
struct SeenCalls {
    kinds: Vec<WebhookKind>,

    /// Calls that started earlier are not known.
    since: Moment,
    /// The start of the oldest that has not ended.
    oldest: Option<Moment>,
}

#[derive(Debug, Default)]
pub struct OpenCalls(BTreeMap<Pid, SeenCalls>);

impl OpenCalls {
    pub fn watching(&mut self, pid: Pid, kinds: Vec<WebhookKind>, since: Moment) {
        self.0.insert(pid, SeenCalls { kinds, since, oldest: None });
    }

    pub fn sees(&self, pid: Pid, kind: WebhookKind) -> bool {
        self.0.get(&pid).is_some_and(|seen| seen.kinds.contains(&kind))
    }

    pub fn set_oldest(&mut self, pid: Pid, oldest: Option<Moment>) {
        self.0.entry(pid).and_modify(|seen| seen.oldest = oldest);
    }

    /// After a loss of records.
    pub fn start_again(&mut self, now: Moment) {
        self.0.values_mut().for_each(|seen| (seen.since, seen.oldest) = (now, None));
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
