//! Cases that are waiting for answers to their queries.

use std::collections::{BTreeMap, VecDeque};

use strum::VariantArray;

use super::causes::{Case, LookUpStep};
use crate::model::{Answer, CallId, FlowKey, Pid, Query};

/// Who is waiting for a batch of cases.
#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    Flow(FlowKey),
    Call(CallId),
    /// To learn from a process's recent handshake how its target is reached.
    Handshake(Pid),
    Paths,
    Check,
    Trace,
}

#[derive(Debug)]
struct Batch {
    purpose: Purpose,
    cases: Vec<Case>,
    incomplete: usize,
}

/// One case's place in its batch, and how far it has come.
#[derive(Clone, Copy, Debug)]
struct Waiter {
    batch: u64,
    case: usize,
    step: usize,
}

#[derive(Debug, Default)]
pub struct LookUps {
    batches: BTreeMap<u64, Batch>,
    started: u64,
    /// Cases that want the same thing at the same time share one query.
    waiting: BTreeMap<Query, Vec<Waiter>>,
    unasked: VecDeque<Query>,
    complete: VecDeque<Batch>,
}

impl LookUps {
    pub fn start(&mut self, purpose: Purpose, cases: Vec<Case>) {
        let count = cases.len();
        let batch = Batch { purpose, cases, incomplete: count };
        if count == 0 {
            return self.complete.push_back(batch);
        }
        self.started += 1;
        self.batches.insert(self.started, batch);
        (0..count).for_each(|case| self.advance(Waiter { batch: self.started, case, step: 0 }));
    }

    pub fn answer(&mut self, query: &Query, answer: &Answer) {
        for waiter in self.waiting.remove(query).unwrap_or_default() {
            if let Some(batch) = self.batches.get_mut(&waiter.batch) {
                batch.cases[waiter.case].learn(LookUpStep::VARIANTS[waiter.step], answer.clone());
            }
            self.advance(Waiter { step: waiter.step + 1, ..waiter });
        }
    }

    /// Asks the case's next query from `waiter.step` on, or counts the case as complete.
    fn advance(&mut self, waiter: Waiter) {
        let Some(batch) = self.batches.get_mut(&waiter.batch) else { return };
        let mut steps = LookUpStep::VARIANTS.iter().enumerate().skip(waiter.step);
        if let Some((step, query)) = steps.find_map(|(at, step)| Some((at, batch.cases[waiter.case].query(*step)?))) {
            let waiters = self.waiting.entry(query.clone()).or_default();
            if waiters.is_empty() {
                self.unasked.push_back(query);
            }
            return waiters.push(Waiter { step, ..waiter });
        }
        batch.incomplete -= 1;
        if batch.incomplete == 0 {
            self.complete.extend(self.batches.remove(&waiter.batch));
        }
    }

    pub fn waits_for_a_flow(&self) -> bool {
        self.batches.values().any(|batch| matches!(batch.purpose, Purpose::Flow(_)))
    }

    pub fn next_query(&mut self) -> Option<Query> {
        self.unasked.pop_front()
    }

    pub fn next_complete(&mut self) -> Option<(Purpose, Vec<Case>)> {
        self.complete.pop_front().map(|batch| (batch.purpose, batch.cases))
    }
}
