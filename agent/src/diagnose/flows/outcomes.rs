//! From a flow's symptom to its event: the case, the finding, and the counts.

use std::{collections::HashMap, fmt, net::SocketAddr, sync::Arc, time::Duration};

use super::{
    tracked::{FirstEntry, TrackedFlow},
    wait::Transferred,
};
use crate::{
    diagnose::{
        causes::{self, Case, Observer, Verdict},
        context::Context,
        incidents::Failure,
        memory::{Contact, EventKey, FlowTrouble, Label, Loss},
    },
    model::{
        Cause, Closer, Direction, Entry, Event, EventKind, Evidence, FailureKind, Finding, Moment, Pid, Recovery,
        Symptom, TargetNames, Timing,
    },
};

/// An acknowledgement shows that the network works for this long.
const HEARD_COUNTS_FOR: Duration = Duration::from_millis(300);
/// The service proxy has caught up with a new endpoint by then, unless it is broken.
const PROXY_DELAY: Duration = Duration::from_secs(10);
/// Identical failures reuse a cause for this long, with no look-up, if their events are folded.
const REUSE_CAUSE_FOR: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub struct Stall {
    pub symptom: Symptom,
    /// `None` while connecting.
    pub transferred: Option<Transferred>,
    since: Moment,
    /// What its event said, and what it is counted under.
    cause: Cause,
    /// The latest finding, which may have another cause.
    finding: Arc<Finding>,
    /// Its event was shown, so its end is shown too.
    is_shown: bool,
}

/// How a stall ended without the flow moving again.
#[derive(Clone, Copy, Debug)]
pub enum Ending {
    DialGivenUp,
    /// This is no failure.
    Cancelled,
    Closed(Closer),
    ProcessEnded,
    NotReported,
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Cancelled => "the caller hung up, which is no failure of the webhook",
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
    sent_to: Option<SocketAddr>,
    was_dropped: bool,
}

#[derive(Debug, Default)]
pub struct RecentCauses {
    until: Moment,
    causes: HashMap<Signature, Arc<Finding>>,
}

impl TrackedFlow {
    /// All that is known about a symptom before the look-ups.
    pub(super) fn case(&self, symptom: Symptom, since: Moment, context: &mut Context) -> Case {
        let (now, backend) = (context.now, self.backend(context));
        // The acknowledgement of the request itself says nothing about the time since.
        let contact = backend.contact((now - HEARD_COUNTS_FOR).max(since + HEARD_COUNTS_FOR), now);
        let loss = backend.loss(now);
        let (flow, tcp, memory) = (&self.latest, self.latest.tcp(), &context.memory);
        let (history, target) = (memory.histories.get(&flow.netns), memory.target(flow.pid, flow.asked));
        let range = memory.scope.process(flow.pid).and_then(|process| memory.scope.service_range(process, flow.asked));
        // A packet that was dropped before the peer was last heard from has been resent since.
        let was_resent =
            |at: Moment| tcp.is_some_and(|tcp| tcp.queued() == 0 || at + Duration::from_millis(20) < since);
        let has_changed = history.is_some_and(|history| history.changed_since(since, flow.peer.ip()));
        Case {
            source: flow.local,
            peer: flow.peer,
            sent_to: flow.sent_to,
            mark: flow.mark,
            uid: memory.scope.process(flow.pid).map(|process| process.uid),
            node: memory.scope.node.clone(),
            since,
            probing: context.probing,
            dropped: flow.dropped.clone().filter(|drop| drop.direction == Direction::Inbound || !was_resent(drop.at)),
            observer: if self.syn_was_watched() { Observer::Bpf } else { Observer::Nobody },
            tcp,
            routing: range
                .map(|range| history.and_then(|it| it.service_routing.get(&range)).copied().unwrap_or_default()),
            just_became_ready: target
                .and_then(|target| target.ready_since)
                .is_some_and(|at| now.since(at) < PROXY_DELAY),
            target: target.cloned(),
            contact,
            loss,
            earlier: self.first_entry(),
            earlier_device: history.and_then(|history| history.device(flow.asked)),
            overtaken: has_changed || context.now.since(flow.at) > Duration::from_secs(5),
            ..Case::new(flow.netns, symptom, flow.asked)
        }
    }

    pub(super) fn first_entry(&self) -> Option<Entry> {
        if let FirstEntry::Found(entry) = self.entry { Some(entry) } else { None }
    }

    fn finding(&self, case: &Case, mut verdict: Verdict, since: Moment, context: &mut Context) -> Arc<Finding> {
        if let Some(history) = context.memory.histories.get(&case.netns) {
            verdict = verdict.with_change(case, history, context.now);
        }
        if case.backend().is_some() || (case.target.is_some() && case.routing.is_none()) {
            let backends =
                context.memory.stats.of(&self.label).backends.failed(case.far_end(), case.symptom.into(), since);
            verdict = verdict.with((!backends.is_empty()).then_some(Evidence::OthersAnswer { backends }));
        }
        let mut subject = case.subject();
        subject.process = Some(self.process.clone());
        subject.names.target.get_or_insert_with(|| case.asked.to_string());
        let finding = Arc::new(Finding { timing: Some(self.timing(since)), ..verdict.about(subject) });
        context.memory.stats.of(&self.label).verdict = Some(finding.clone());
        finding
    }

    fn timing(&self, since: Moment) -> Timing {
        Timing { flow: Some(self.number), elapsed_ms: self.latest.at.since(since).as_millis() as u64 }
    }

    fn event_key(&self, kind: EventKind, cause: Cause) -> EventKey {
        EventKey { pid: self.latest.pid, kind, cause, dst: Some(self.latest.asked), call: None }
    }

    fn signature(&self, symptom: Symptom) -> Signature {
        Signature {
            pid: self.latest.pid,
            asked: self.latest.asked,
            symptom,
            sent_to: self.latest.sent_to,
            was_dropped: self.latest.dropped.is_some(),
        }
    }

    fn trouble(&self, symptom: Symptom, since: Moment, until: Option<Moment>, finding: Arc<Finding>) -> FlowTrouble {
        let in_handshake = self.latest.tcp().is_some_and(|tcp| tcp.received == 0);
        FlowTrouble {
            pid: self.latest.pid,
            asked: self.latest.asked,
            flow: self.number,
            source: self.latest.local,
            symptom,
            in_handshake,
            since,
            until,
            finding,
        }
    }

    pub fn lasting_trouble(&self) -> Option<FlowTrouble> {
        self.stall.as_ref().map(|stall| self.trouble(stall.symptom, stall.since, None, stall.finding.clone()))
    }

    pub(super) fn answered(&self, at: Moment, context: &mut Context) {
        context.memory.stats.of(&self.label).answered(at);
        self.backend(context).answered(at);
    }

    pub(super) fn stalled(&mut self, case: &Case, verdict: Verdict, since: Moment, context: &mut Context) {
        let previous = context.memory.stats.of(&self.label).verdict.clone();
        let mut finding = self.finding(case, verdict, since, context);
        let cause = finding.cause;
        let counts = context.memory.stats.of(&self.label).counts(cause);
        (counts.stalls, counts.stalled) = (counts.stalls + 1, counts.stalled + 1);
        let is_shown = context.memory.limiter.admit(self.event_key(EventKind::FlowStalled, cause), context.now);
        if is_shown {
            context.emit(Event::FlowStalled(Finding::clone(&finding)));
        } else if let Some(previous) = previous.filter(|previous| previous.says_the_same_as(&finding)) {
            // Thousands of flows may stall at once.
            finding = previous;
            context.memory.stats.of(&self.label).verdict = Some(finding.clone());
        }
        if cause != Cause::SlowResponse {
            self.count_for_incident(&finding, FailureKind::Stall, since, context);
        }
        self.stall = Some(Stall {
            symptom: case.symptom,
            transferred: case.tcp.as_ref().map(Transferred::of),
            since,
            cause,
            finding,
            is_shown,
        });
    }

    /// Gives a stall the finding that its end calls for. That takes no look-up.
    pub(super) fn judge_again(&mut self, symptom: Symptom, contact: Contact, context: &mut Context) {
        let Some(since) = self.stall.as_ref().map(|stall| stall.since) else { return };
        let case = Case { contact, ..self.case(symptom, since, context) };
        let finding = self.finding(&case, causes::judge(&case), since, context);
        self.stall.iter_mut().for_each(|stall| (stall.symptom, stall.finding) = (symptom, finding.clone()));
    }

    fn take_stall(&mut self, context: &mut Context) -> Option<Stall> {
        let stall = self.stall.take()?;
        context.memory.stats.of(&self.label).counts(stall.cause).stalled -= 1;
        Some(stall)
    }

    fn remember(&self, symptom: Symptom, since: Moment, finding: &Arc<Finding>, context: &mut Context) {
        context.memory.troubles.add(self.trouble(symptom, since, Some(self.latest.at), finding.clone()));
    }

    /// Where calls are seen, only they make an incident.
    fn count_for_incident(&self, finding: &Finding, kind: FailureKind, began: Moment, context: &mut Context) {
        if !context.memory.sees_calls_to(self.latest.pid, self.latest.asked) {
            let TargetNames { service, webhooks, .. } = &finding.subject.names;
            let Label { name, netns } = &self.label;
            context.count_for_incident(&Failure {
                netns: *netns,
                target: name,
                service: service.as_ref(),
                webhooks,
                cause: finding.cause,
                kind,
                began,
            });
        }
    }

    fn count_failure(&self, symptom: Symptom, since: Moment, finding: &Arc<Finding>, context: &mut Context) {
        context.memory.stats.of(&self.label).failed(finding.cause, symptom.into(), self.latest.at);
        self.remember(symptom, since, finding, context);
        self.count_for_incident(finding, FailureKind::Flow, since, context);
    }

    pub(super) fn recovered(&mut self, context: &mut Context) {
        let Some(Stall { symptom, since, cause, finding, is_shown, .. }) = self.take_stall(context) else { return };
        context.memory.stats.of(&self.label).answered(self.latest.at);
        self.remember(symptom, since, &finding, context);
        // Its retransmissions belong to the outage, and say nothing about random loss.
        self.counted = self.latest.tcp().as_ref().map(Loss::so_far);
        if !is_shown {
            return context.memory.limiter.fold(self.event_key(EventKind::FlowRecovered, cause), context.now);
        }
        let mut subject = finding.subject.clone();
        subject.names.impact = None;
        let (to, length) = (subject.ends.backend.unwrap_or(self.latest.asked), self.latest.at.since(since));
        let summary = format!("The flow to {to} moved again after {:.1} s", length.as_secs_f64());
        context.emit(Event::FlowRecovered(Recovery { cause, timing: Some(self.timing(since)), subject, summary }));
    }

    /// Ends a stall, if there is one, with the finding that it already has.
    pub(super) fn give_up(&mut self, how: Ending, context: &mut Context) {
        let Some(Stall { symptom, since, finding, is_shown, .. }) = self.take_stall(context) else { return };
        let how = if self.was_cancelled() { Ending::Cancelled } else { how };
        let is_cancelled = matches!(how, Ending::Cancelled);
        if is_shown {
            let summary =
                format!("After {:.1} s, {how}. {}", self.latest.at.since(since).as_secs_f64(), finding.summary);
            let mut finding = Finding { timing: Some(self.timing(since)), summary, ..Finding::clone(&finding) };
            finding.subject.names.impact.take_if(|_| is_cancelled);
            context.emit(Event::FlowFailed(finding));
        } else {
            context.memory.limiter.fold(self.event_key(EventKind::FlowFailed, finding.cause), context.now);
        }
        if !is_cancelled {
            self.count_failure(symptom, since, &finding, context);
        }
    }

    /// Counts a failure in a storm with no look-up, if it can.
    pub(super) fn fail_like_recent(
        &mut self,
        symptom: Symptom,
        since: Moment,
        recent: &RecentCauses,
        context: &mut Context,
    ) -> bool {
        if let Some(finding) = recent.causes.get(&self.signature(symptom)).filter(|_| context.now < recent.until)
            && self.stall.as_ref().is_none_or(|stall| !stall.is_shown)
            && context.memory.limiter.fold_if_limited(self.event_key(EventKind::FlowFailed, finding.cause), context.now)
        {
            self.take_stall(context);
            self.count_failure(symptom, since, finding, context);
            return true;
        }
        false
    }

    /// The flow has ended in an error of its own, which also ends its stall.
    pub(super) fn failed(&mut self, case: &Case, since: Moment, recent: &mut RecentCauses, context: &mut Context) {
        let must_be_shown = self.take_stall(context).is_some_and(|stall| stall.is_shown);
        let finding = self.finding(case, causes::judge(case), since, context);
        if context.now >= recent.until {
            *recent = RecentCauses { until: context.now + REUSE_CAUSE_FOR, causes: HashMap::new() };
        }
        recent.causes.insert(self.signature(case.symptom), finding.clone());

        if must_be_shown
            || context.memory.limiter.admit(self.event_key(EventKind::FlowFailed, finding.cause), context.now)
        {
            context.emit(Event::FlowFailed(Finding::clone(&finding)));
        }
        self.count_failure(case.symptom, since, &finding, context);
    }
}
