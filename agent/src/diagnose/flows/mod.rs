//! The flows that are followed, and when they are sampled.

mod exchange;
mod handshakes;
mod outcomes;
mod tracked;
mod wait;

use std::collections::BTreeMap;

pub use self::{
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
    memory::Label,
};
use crate::model::{Flow, FlowKey, Moment, Phase, Pid};

/// A flow leaves the kernel's table a moment before its end is reported, and in a storm that
/// report may wait its turn.
const MISSES_UNTIL_GONE: u8 = 3;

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
        let Some(mut tracked) = self.tracked.remove(&flow.key).or_else(|| self.begin(&flow, context)) else { return };
        if tracked.has_moved(&flow) {
            self.activity = Activity::Busy;
        }
        let next = tracked.observe(flow, self.thresholds, &mut self.recent_causes, context);
        self.keep(tracked, next);
    }

    /// Takes the facts that a flow was waiting for, and then the reports that came meanwhile.
    pub fn looked_up(&mut self, key: FlowKey, case: &Case, context: &mut Context) {
        let Some(mut tracked) = self.tracked.remove(&key) else { return };
        let (next, backlog) = tracked.looked_up(case, &mut self.recent_causes, context);
        if next != Next::Forget {
            self.keep(tracked, next);
            backlog.into_iter().for_each(|flow| self.observe(flow, context));
        }
    }

    fn begin(&mut self, flow: &Flow, context: &mut Context) -> Option<Box<TrackedFlow>> {
        let label = context.memory.label(flow.pid, flow.asked)?;
        self.numbered += 1;
        Some(Box::new(TrackedFlow::new(self.numbered, label, context.memory.scope.process(flow.pid)?.name(), flow)))
    }

    fn keep(&mut self, tracked: Box<TrackedFlow>, next: Next) {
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
            tracked.misses > MISSES_UNTIL_GONE
        });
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

    /// The label of each open connection.
    pub fn open(&self) -> impl Iterator<Item = &Label> {
        let open = self.tracked.values().filter(|flow| flow.misses <= 1 && matches!(flow.latest.phase, Phase::Open(_)));
        open.map(|flow| &flow.label)
    }
}
