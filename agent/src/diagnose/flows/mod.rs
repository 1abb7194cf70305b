//! The flows that are followed, and when they are sampled.

mod carried;
mod exchange;
mod handshakes;
mod outcomes;
mod siblings;
mod tracked;
mod wait;

use std::{collections::BTreeMap, time::Duration};

pub use self::{
    carried::{CallAddresses, OverdueCall},
    handshakes::{COUNTING_INTERVAL, handshake_looked_up, handshakes_counted},
    wait::Thresholds,
};
use self::{
    outcomes::{Ending, RecentCauses},
    tracked::{Next, TrackedFlow},
};
use super::{
    causes::Case,
    context::{Context, Output, Sampling},
    memory::{FlowTrouble, Label},
};
use crate::model::{CallId, Flow, FlowKey, Moment, Outcome, Phase, Pid};

/// A flow leaves the kernel's table a moment before its end is reported, and in a storm that
/// report may wait its turn.
const MISSES_UNTIL_GONE: u8 = 3;
/// How often a flow is sampled while it waits for its close to be acknowledged.
const CLOSE_SAMPLING: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Activity {
    /// Something has moved, or is waited for, since the last complete sample.
    Busy,
    /// Nothing has, so far.
    Quiet,
    /// The last complete sample found every flow idle, so the next may be left out.
    Idle,
}

#[derive(Debug)]
pub struct Flows {
    thresholds: Thresholds,
    tracked: BTreeMap<FlowKey, Box<TrackedFlow>>,
    numbered: u64,
    recent_causes: RecentCauses,
    /// A stall is only ever declared on a sample.
    next_sample: Moment,
    activity: Activity,
}

impl Flows {
    pub fn new(thresholds: Thresholds) -> Self {
        Self {
            thresholds,
            tracked: BTreeMap::new(),
            numbered: 0,
            recent_causes: RecentCauses::default(),
            next_sample: Moment::default(),
            activity: Activity::Quiet,
        }
    }

    pub fn deadline(&self) -> Moment {
        self.next_sample
    }

    pub fn on_deadline(&mut self, context: &mut Context) {
        if self.next_sample > context.now {
            return;
        }
        let interval = self.thresholds.sampling_interval();
        let may_skip = self.activity == Activity::Idle && self.thresholds.response >= 2 * interval;
        if may_skip {
            self.activity = Activity::Quiet;
        }
        self.next_sample = context.now + interval;
        context.outputs.push_back(Output::Sample(if may_skip { Sampling::IfDialled } else { Sampling::Always }));
    }

    pub fn network_changed(&mut self) {
        self.recent_causes = RecentCauses::default();
    }

    pub fn observe(&mut self, flow: Flow, context: &mut Context) {
        if matches!(flow.phase, Phase::ClosePending | Phase::CloseAcknowledged) && !self.tracked.contains_key(&flow.key)
        {
            return;
        }
        let Some(mut tracked) = self.tracked.remove(&flow.key).or_else(|| self.begin(&flow, context)) else { return };
        if tracked.has_moved(&flow) {
            self.activity = Activity::Busy;
        }
        let next = tracked.observe(flow, self.thresholds, &mut self.recent_causes, context);
        self.keep(tracked, next, context);
    }

    /// Takes the facts that a flow was waiting for, and then the reports that came meanwhile.
    pub fn looked_up(&mut self, key: FlowKey, case: &Case, context: &mut Context) {
        let Some(mut tracked) = self.tracked.remove(&key) else { return };
        let (next, backlog) = tracked.looked_up(case, &mut self.recent_causes, context);
        if next != Next::Forget {
            self.keep(tracked, next, context);
            backlog.into_iter().for_each(|flow| self.observe(flow, context));
        }
    }

    fn begin(&mut self, flow: &Flow, context: &mut Context) -> Option<Box<TrackedFlow>> {
        let label = context.memory.label(flow.pid, flow.asked)?;
        self.numbered += 1;
        Some(Box::new(TrackedFlow::new(self.numbered, label, context.memory.scope.process(flow.pid)?.name(), flow)))
    }

    fn keep(&mut self, mut tracked: Box<TrackedFlow>, mut next: Next, context: &mut Context) {
        if tracked.can_conclude(context) {
            tracked.conclude(context);
            // On HTTP/2 the connection goes on, but nothing may follow a flow's failure.
            self.numbered += 1;
            (tracked.number, next) =
                (self.numbered, if tracked.latest.phase.is_final() { Next::Forget } else { Next::Idle });
        } else if let Some(giving_up) = tracked.giving_up {
            next = Next::SampleAt(giving_up.until.min(context.now + CLOSE_SAMPLING));
        }
        match next {
            Next::Forget => return,
            Next::Idle => {}
            Next::Waiting => self.activity = Activity::Busy,
            Next::SampleAt(due) => (self.activity, self.next_sample) = (Activity::Busy, self.next_sample.min(due)),
        }
        self.tracked.insert(tracked.latest.key, tracked);
    }

    /// Ends a pass over the kernel's table.
    pub fn sampled(&mut self, context: &mut Context) {
        self.end_where(Ending::NotReported, context, |tracked| {
            tracked.misses = tracked.misses.saturating_add(1);
            tracked.misses > MISSES_UNTIL_GONE && tracked.giving_up.is_none()
        });
        let giving_up: Vec<_> = self.tracked.extract_if(.., |_, tracked| tracked.giving_up.is_some()).collect();
        giving_up.into_iter().for_each(|(_, tracked)| self.keep(tracked, Next::Waiting, context));
        self.activity = if self.activity == Activity::Busy { Activity::Quiet } else { Activity::Idle };
    }

    pub fn process_ended(&mut self, pid: Pid, context: &mut Context) {
        self.end_where(Ending::ProcessEnded, context, |tracked| tracked.latest.pid == pid);
    }

    /// A flow that is waiting for a look-up stays, and is missed by later samples.
    fn end_where(&mut self, how: Ending, context: &mut Context, mut gone: impl FnMut(&mut TrackedFlow) -> bool) {
        for (_, mut tracked) in self.tracked.extract_if(.., |_, tracked| gone(tracked) && !tracked.is_looking_up()) {
            tracked.latest.at = context.now;
            tracked.give_up(how, context);
        }
    }

    pub fn thresholds(&self) -> Thresholds {
        self.thresholds
    }

    /// For a call that will be overdue by then.
    pub fn sample_by(&mut self, due: Moment) {
        (self.activity, self.next_sample) = (Activity::Busy, self.next_sample.min(due));
    }

    /// Puts a call on the flow that most likely carries it, and returns that flow's key. Flows to one
    /// address are alike, so a mix-up among them does no harm. Between addresses it would.
    pub fn assign(
        &mut self,
        pid: Pid,
        call: &OverdueCall,
        addresses: &CallAddresses,
        context: &mut Context,
    ) -> Option<FlowKey> {
        let candidates = || {
            let free = self.tracked.values().filter(|flow| flow.latest.pid == pid && flow.may_carry(call));
            free.filter(|flow| addresses.admits(flow.latest.asked, flow.last_active()))
        };
        let best = candidates().min_by_key(|flow| (!flow.is_visibly_waiting(), flow.last_active()))?;
        let alike = candidates().filter(|flow| flow.is_visibly_waiting() == best.is_visibly_waiting());
        if addresses.is_in_doubt(alike.map(|flow| flow.latest.asked)) {
            return None;
        }
        let key = best.latest.key;
        let mut tracked = self.tracked.remove(&key)?;
        let next = tracked.carry(call, context);
        self.keep(tracked, next, context);
        Some(key)
    }

    /// Returns the number of the flow that carried it.
    pub fn call_ended(
        &mut self,
        key: FlowKey,
        id: CallId,
        outcome: Outcome,
        at: Moment,
        context: &mut Context,
    ) -> Option<u64> {
        self.tracked.get(&key)?.call.filter(|call| call.id == id)?;
        let mut tracked = self.tracked.remove(&key)?;
        let number = tracked.number;
        tracked.call_ended(outcome, at, context);
        self.keep(tracked, Next::Waiting, context);
        Some(number)
    }

    /// The stalls that last.
    pub fn troubles(&self, pid: Pid) -> impl Iterator<Item = FlowTrouble> {
        self.tracked.values().filter(move |flow| flow.latest.pid == pid).filter_map(|flow| flow.lasting_trouble())
    }

    /// Whether the flow with this number is waiting for its close to be acknowledged.
    pub fn is_giving_up(&self, number: u64) -> bool {
        self.tracked.values().any(|flow| flow.number == number && flow.giving_up.is_some())
    }

    pub fn labels(&self) -> impl Iterator<Item = &Label> {
        self.tracked.values().map(|flow| &flow.label)
    }

    /// The label of each open connection.
    pub fn open(&self) -> impl Iterator<Item = &Label> {
        let open = self.tracked.values().filter(|flow| flow.misses <= 1 && matches!(flow.latest.phase, Phase::Open(_)));
        open.map(|flow| &flow.label)
    }
}
