//! From a flow's symptom to its event: the case, the finding, and the counts.

use std::{collections::HashMap, fmt, net::SocketAddr, time::Duration};

use super::tracked::{FirstEntry, TrackedFlow};
use crate::{
    diagnose::{
        causes::{self, Case, Observer, Verdict},
        context::Context,
        memory::EventKey,
    },
    model::{
        Cause, Closer, Direction, Entry, Event, EventKind, Evidence, Finding, FlowRef, Moment, Pid, Recovery, Symptom,
        Tcp,
    },
};

/// Identical failures reuse a cause for this long, with no look-up, if their events are folded.
const REUSE_CAUSE_FOR: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub struct Stall {
    pub symptom: Symptom,
    pub tcp: Option<Tcp>,
    since: Moment,
    cause: Cause,
    /// The finding, if its event was shown. The end of the stall is then shown too.
    shown: Option<Box<Finding>>,
}

/// How a stall ended without the flow moving again.
#[derive(Clone, Copy, Debug)]
pub enum Ending {
    DialGivenUp,
    Closed(Closer),
    ProcessEnded,
    NotReported,
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::DialGivenUp => "the dial was given up",
            Self::Closed(Closer::Process) => "the call was given up",
            Self::Closed(Closer::Exit) | Self::ProcessEnded => "its process ended",
            Self::Closed(Closer::PeerFin | Closer::PeerReset) => "the peer closed the connection",
            Self::Closed(Closer::Timeout) => "the kernel timed the connection out",
            Self::NotReported => "its end was not reported",
        })
    }
}

/// Failures with the same signature count as identical.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Signature {
    pid: Pid,
    asked: SocketAddr,
    symptom: Symptom,
    was_dropped: bool,
}

#[derive(Debug, Default)]
pub struct RecentCauses {
    until: Moment,
    causes: HashMap<Signature, Cause>,
}

impl TrackedFlow {
    /// All that is known about a symptom before the look-ups.
    pub(super) fn case(&self, symptom: Symptom, since: Moment, context: &Context) -> Case {
        let (flow, tcp, memory) = (&self.latest, self.latest.tcp(), &context.memory);
        let history = memory.histories.get(&flow.netns);
        let range = memory.scope.process(flow.pid).and_then(|process| memory.scope.service_range(process, flow.asked));
        // A packet that was dropped before the peer was last heard from has been resent since.
        let was_resent =
            |at: Moment| tcp.is_some_and(|tcp| tcp.queued() == 0 || at + Duration::from_millis(20) < since);
        let has_changed = history.is_some_and(|history| history.changed_since(since, flow.peer.ip()));
        Case {
            source: flow.local,
            peer: flow.peer,
            dropped: flow.dropped.clone().filter(|drop| drop.direction == Direction::Inbound || !was_resent(drop.at)),
            observer: if self.syn_was_watched() { Observer::Probes } else { Observer::Nobody },
            tcp,
            routing: range
                .map(|range| history.and_then(|it| it.service_routing.get(&range)).copied().unwrap_or_default()),
            target: memory.target(flow.pid, flow.asked).cloned(),
            earlier: self.first_entry(),
            earlier_device: history.and_then(|history| history.device(flow.asked)),
            overtaken: has_changed || context.now.since(flow.at) > Duration::from_secs(5),
            ..Case::new(flow.netns, symptom, flow.asked)
        }
    }

    fn first_entry(&self) -> Option<Entry> {
        if let FirstEntry::Found(entry) = self.entry { Some(entry) } else { None }
    }

    fn finding(&self, case: &Case, mut verdict: Verdict, since: Moment, context: &mut Context) -> Finding {
        if let Some(history) = context.memory.histories.get(&case.netns) {
            verdict = verdict.with_change(case, history, context.now);
        }
        if case.backend().is_some() || (case.target.is_some() && case.routing.is_none()) {
            let backends = context.memory.stats.of(&self.label).backend_failed(case.far_end(), since);
            verdict = verdict.with((!backends.is_empty()).then_some(Evidence::OthersAnswer { backends }));
        }
        let mut subject = case.subject();
        subject.process = Some(self.process.clone());
        subject.names.target.get_or_insert_with(|| case.asked.to_string());
        let finding = Finding { flow: Some(self.reference(since)), ..verdict.about(subject) };
        context.memory.stats.of(&self.label).verdict = Some(finding.clone());
        finding
    }

    fn reference(&self, since: Moment) -> FlowRef {
        FlowRef { flow: self.number, elapsed_ms: self.latest.at.since(since).as_millis() as u64 }
    }

    fn event_key(&self, kind: EventKind, cause: Cause) -> EventKey {
        EventKey { pid: self.latest.pid, kind, cause, dst: Some(self.latest.asked) }
    }

    fn signature(&self, symptom: Symptom) -> Signature {
        Signature {
            pid: self.latest.pid,
            asked: self.latest.asked,
            symptom,
            was_dropped: self.latest.dropped.is_some(),
        }
    }

    pub(super) fn answered(&self, at: Moment, context: &mut Context) {
        let counts = context.memory.stats.of(&self.label);
        counts.answered(at);
        counts.backend_answered(self.first_entry().map_or(self.latest.peer, |entry| entry.backend), at);
    }

    pub(super) fn stalled(&mut self, case: &Case, verdict: Verdict, since: Moment, context: &mut Context) {
        let finding = self.finding(case, verdict, since, context);
        let cause = finding.cause;
        let counts = context.memory.stats.of(&self.label).counts(cause);
        (counts.stalls, counts.stalled) = (counts.stalls + 1, counts.stalled + 1);
        let is_shown = context.memory.limiter.admit(self.event_key(EventKind::FlowStalled, cause), context.now);
        let shown = is_shown.then(|| Box::new(finding));
        shown.iter().for_each(|finding| context.emit(Event::FlowStalled(Finding::clone(finding))));
        self.stall = Some(Stall { symptom: case.symptom, tcp: case.tcp, since, cause, shown });
    }

    fn take_stall(&mut self, context: &mut Context) -> Option<Stall> {
        let stall = self.stall.take()?;
        context.memory.stats.of(&self.label).counts(stall.cause).stalled -= 1;
        Some(stall)
    }

    pub(super) fn recovered(&mut self, context: &mut Context) {
        let Some(Stall { since, cause, shown, .. }) = self.take_stall(context) else { return };
        context.memory.stats.of(&self.label).answered(self.latest.at);
        let Some(finding) = shown else {
            return context.memory.limiter.fold(self.event_key(EventKind::FlowRecovered, cause), context.now);
        };
        let mut subject = finding.subject;
        subject.names.impact = None;
        let (to, length) = (subject.ends.backend.unwrap_or(self.latest.asked), self.latest.at.since(since));
        let summary = format!("The flow to {to} moved again after {:.1} s", length.as_secs_f64());
        context.emit(Event::FlowRecovered(Recovery { cause, flow: Some(self.reference(since)), subject, summary }));
    }

    /// Ends a stall, if there is one, with the cause that it already has.
    pub(super) fn give_up(&mut self, how: Ending, context: &mut Context) {
        let Some(Stall { symptom, since, cause, shown, .. }) = self.take_stall(context) else { return };
        context.memory.stats.of(&self.label).failed(cause, symptom.into(), self.latest.at);
        let Some(finding) = shown else {
            return context.memory.limiter.fold(self.event_key(EventKind::FlowFailed, cause), context.now);
        };
        let summary = format!("After {:.1} s, {how}. {}", self.latest.at.since(since).as_secs_f64(), finding.summary);
        context.emit(Event::FlowFailed(Finding { flow: Some(self.reference(since)), summary, ..*finding }));
    }

    /// Counts a failure in a storm with no look-up, if it can.
    pub(super) fn fail_like_recent(&mut self, symptom: Symptom, recent: &RecentCauses, context: &mut Context) -> bool {
        let must_be_shown = self.stall.as_ref().is_some_and(|stall| stall.shown.is_some());
        if let Some(&cause) = recent.causes.get(&self.signature(symptom)).filter(|_| context.now < recent.until)
            && !must_be_shown
            && context.memory.limiter.fold_if_limited(self.event_key(EventKind::FlowFailed, cause), context.now)
        {
            self.take_stall(context);
            context.memory.stats.of(&self.label).failed(cause, symptom.into(), self.latest.at);
            return true;
        }
        false
    }

    /// The flow has ended in an error of its own, which also ends its stall.
    pub(super) fn failed(&mut self, case: &Case, since: Moment, recent: &mut RecentCauses, context: &mut Context) {
        let must_be_shown = self.take_stall(context).is_some_and(|stall| stall.shown.is_some());
        let finding = self.finding(case, causes::judge(case), since, context);
        if context.now >= recent.until {
            *recent = RecentCauses { until: context.now + REUSE_CAUSE_FOR, causes: HashMap::new() };
        }
        recent.causes.insert(self.signature(case.symptom), finding.cause);
        context.memory.stats.of(&self.label).failed(finding.cause, case.symptom.into(), self.latest.at);
        if must_be_shown
            || context.memory.limiter.admit(self.event_key(EventKind::FlowFailed, finding.cause), context.now)
        {
            context.emit(Event::FlowFailed(finding));
        }
    }
}
