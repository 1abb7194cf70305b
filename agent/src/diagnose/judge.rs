//! From a flow's symptom to its event: gathers the case, takes the verdict, names and counts it.

use std::{collections::HashMap, net::SocketAddr, sync::Arc, time::Duration};

use super::{
    Memory,
    case::{Case, Habit, Symptom},
    causes,
    directory::Target,
    fold::Likeness,
    ledger::Label,
    wait::{Thresholds, Wait},
};
use crate::model::{
    Cause, Connected, Details, Direction, Entry, EventKind, Evidence, Flow, Moment, Names, Network, Phase, Pid, Tcp,
    Tracking,
};

/// In a storm, the cause of a failure is taken from a like one this recent, with no look-up.
/// Only events that are folded anyway get it.
const PRECEDENT: Duration = Duration::from_millis(100);

/// The flow that a verdict is about.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub number: u64,
    pub label: &'a Label,
    pub flow: &'a Flow,
    pub earlier: Option<Entry>,
    /// The probes were watching when it last sent its SYN.
    pub witnessed: bool,
}

#[derive(Debug)]
pub struct Stall {
    pub symptom: Symptom,
    pub tcp: Option<Tcp>,
    since: Moment,
    cause: Cause,
    /// The verdict, if its event was shown. The end of the stall is then shown too.
    shown: Option<Box<Details>>,
}

#[derive(Debug, Default)]
pub struct Precedents {
    until: Moment,
    causes: HashMap<(Pid, SocketAddr, Symptom, bool), Cause>,
}

pub struct Judge<'a> {
    pub memory: &'a mut Memory,
    pub network: &'a mut dyn Network,
    pub now: Moment,
}

impl Judge<'_> {
    pub fn target(&self, flow: &Flow) -> Option<&Arc<Target>> {
        self.memory.scope.target(self.memory.scope.process(flow.pid)?, flow.asked)
    }

    /// `None` for a destination that is not watched.
    pub fn label(&mut self, pid: Pid, address: SocketAddr) -> Option<Label> {
        let Memory { scope, ledger, .. } = self.memory;
        let process = scope.process(pid).filter(|process| scope.covers(process, address))?;
        Some(ledger.label(scope.target(process, address).map(|target| &target.name), address))
    }

    pub fn thresholds_for(&self, flow: &Flow, thresholds: Thresholds) -> Thresholds {
        let halves = self.target(flow).into_iter().flat_map(|target| target.timeouts()).map(|timeout| timeout / 2);
        Thresholds { response: halves.fold(thresholds.response, Duration::min), ..thresholds }
    }

    pub fn connected(&mut self, connected: &Connected) {
        let Some(label) = self.label(connected.pid, connected.asked) else { return };
        let entry = self.learn(connected.pid, connected.asked, connected.latest, false);
        let backend = entry.map_or(connected.latest.1, |entry| entry.backend);
        let account = self.memory.ledger.account(&label);
        account.connected(&connected.handshakes, self.now);
        // The count is read up to a second after the handshake.
        account.backend_answered(backend, self.now - super::COUNTING_INTERVAL);
    }

    /// Returns the conntrack entry of a connection that is seen open for the first time.
    pub fn opened(&mut self, flow: &Flow, tcp: &Tcp) -> Option<Entry> {
        if tcp.queued() > 0 && flow.started.is_none() {
            // Adopted in trouble, so its entry says nothing about what works.
            return None;
        }
        self.learn(flow.pid, flow.asked, (flow.local?, flow.peer), flow.started.is_some())
    }

    /// Learns from a connection that worked how its service range is reached. Only if it is
    /// `new` and still open does a missing entry mean that this host tracks nothing.
    fn learn(
        &mut self,
        pid: Pid,
        asked: SocketAddr,
        (local, peer): (SocketAddr, SocketAddr),
        new: bool,
    ) -> Option<Entry> {
        let Memory { scope, histories, .. } = self.memory;
        let process = scope.process(pid)?;
        let tracking = self.network.tracking(process.netns, local, peer);
        if let Some(range) = scope.service_range(process, asked) {
            let habits = &mut histories.entry(process.netns).or_default().habits;
            let habit = match tracking {
                _ if peer != asked => Some(Habit::Balanced),
                Tracking::Entry(entry) => Some(if entry.backend == asked { Habit::Routed } else { Habit::Translated }),
                // The entry may just have been flushed, so it takes two to unlearn a translation.
                Tracking::Absent if new => {
                    Some(if habits.get(&range) == Some(&Habit::Translated) { Habit::Unknown } else { Habit::Routed })
                }
                Tracking::Absent | Tracking::Unknown => None,
            };
            habits.extend(habit.map(|habit| (range, habit)));
        }
        if let Tracking::Entry(entry) = tracking { Some(entry) } else { None }
    }

    pub fn answered(&mut self, subject: Subject, at: Moment) {
        let account = self.memory.ledger.account(subject.label);
        account.answered(at);
        account.backend_answered(subject.earlier.map_or(subject.flow.peer, |entry| entry.backend), at);
    }

    /// Gives no verdict, for now, if it would be `unknown` and `may_learn_more`.
    pub fn stalled(&mut self, subject: Subject, wait: Wait, may_learn_more: bool) -> Option<Stall> {
        let verdict = self.verdict(subject, wait.symptom, wait.since);
        let cause = verdict.cause();
        if cause == Cause::Unknown && may_learn_more {
            return None;
        }
        let account = self.memory.ledger.account(subject.label);
        account.counts(cause).stalls += 1;
        account.counts(cause).stalled += 1;
        account.verdict = Some(verdict.clone());
        let shown = self.memory.folder.admit(likeness(subject, EventKind::FlowStalled, cause), self.now).then(|| {
            self.memory.events.push(verdict.clone().into_event(EventKind::FlowStalled));
            Box::new(verdict)
        });
        Some(Stall { symptom: wait.symptom, tcp: tcp_of(subject.flow), since: wait.since, cause, shown })
    }

    pub fn recovered(&mut self, subject: Subject, stall: Stall) {
        self.memory.ledger.account(subject.label).answered(subject.flow.at);
        self.end(subject, stall, EventKind::FlowRecovered, |verdict, length| {
            let to = verdict.backend.unwrap_or(subject.flow.asked);
            Details {
                summary: format!("The flow to {to} moved again after {length}"),
                impact: None,
                evidence: Vec::new(),
                fix: None,
                ..verdict
            }
        });
    }

    pub fn given_up(&mut self, subject: Subject, stall: Stall, how: &str) {
        self.memory.ledger.account(subject.label).failed(
            stall.cause,
            stall.symptom.while_connecting(),
            subject.flow.at,
        );
        self.end(subject, stall, EventKind::FlowFailed, |verdict, length| Details {
            summary: format!("After {length}, {how}. {}", verdict.summary),
            ..verdict
        });
    }

    fn end(
        &mut self,
        subject: Subject,
        stall: Stall,
        kind: EventKind,
        reword: impl FnOnce(Details, String) -> Details,
    ) {
        self.memory.ledger.account(subject.label).counts(stall.cause).stalled -= 1;
        let Some(verdict) = stall.shown else {
            return self.memory.folder.fold(likeness(subject, kind, stall.cause), self.now);
        };
        let length = subject.flow.at.since(stall.since);
        let details = Details {
            elapsed_ms: Some(length.as_millis() as u64),
            ..reword(*verdict, format!("{:.1} s", length.as_secs_f64()))
        };
        self.memory.events.push(details.into_event(kind));
    }

    /// A flow has ended in an error of its own, which also ends its stall.
    pub fn failed(&mut self, subject: Subject, symptom: Symptom, since: Moment, stall: Option<Stall>) {
        let (flow, now) = (subject.flow, self.now);
        if let Some(stall) = &stall {
            self.memory.ledger.account(subject.label).counts(stall.cause).stalled -= 1;
        }
        let awaited = stall.is_some_and(|stall| stall.shown.is_some());
        if now >= self.memory.precedents.until {
            self.memory.precedents = Precedents { until: now + PRECEDENT, ..Precedents::default() };
        }
        let signature = (flow.pid, flow.asked, symptom, flow.dropped.is_some());
        if let Some(&cause) = self.memory.precedents.causes.get(&signature)
            && !awaited
            && self.memory.folder.absorb(likeness(subject, EventKind::FlowFailed, cause), now)
        {
            return self.memory.ledger.account(subject.label).failed(cause, symptom.while_connecting(), flow.at);
        }
        let verdict = self.verdict(subject, symptom, since);
        self.memory.precedents.causes.insert(signature, verdict.cause());
        let account = self.memory.ledger.account(subject.label);
        account.failed(verdict.cause(), symptom.while_connecting(), flow.at);
        account.verdict = Some(verdict.clone());
        if awaited || self.memory.folder.admit(likeness(subject, EventKind::FlowFailed, verdict.cause()), now) {
            self.memory.events.push(verdict.into_event(EventKind::FlowFailed));
        }
    }

    fn verdict(&mut self, subject: Subject, symptom: Symptom, since: Moment) -> Details {
        let (flow, target) = (subject.flow, self.target(subject.flow).cloned());
        let Memory { scope, histories, paths, ledger, .. } = self.memory;
        let (process, history) = (scope.process(flow.pid), histories.entry(flow.netns).or_default());
        let range = process.and_then(|process| scope.service_range(process, flow.asked));
        let tcp = tcp_of(flow);
        // A packet that was dropped before the peer was last heard from has been made good.
        let made_good = |at: Moment| tcp.is_some_and(|tcp| tcp.queued() == 0 || at + Duration::from_millis(20) < since);
        let mut case = Case {
            source: flow.local,
            peer: flow.peer,
            dropped: flow
                .dropped
                .clone()
                .filter(|dropped| dropped.direction == Direction::Inbound || !made_good(dropped.at)),
            drops_visible: subject.witnessed,
            tcp,
            habit: range.map(|range| history.habits.get(&range).copied().unwrap_or_default()),
            target: target.clone(),
            names_stale: scope.names != Names::Current,
            earlier: subject.earlier,
            earlier_device: paths.device(flow.netns, flow.asked),
            overtaken: history.changed_since(since, flow.peer.ip()) || self.now.since(flow.at) > Duration::from_secs(5),
            ..Case::new(symptom, flow.asked)
        };
        case.look_up(flow.netns, self.network);
        let mut verdict = causes::judge(&case).unwrap_or_default();
        history.cite(&mut verdict, self.now);
        verdict.flow = Some(subject.number);
        verdict.elapsed_ms = Some(flow.at.since(since).as_millis() as u64);
        (verdict.pid, verdict.process) = (Some(flow.pid), process.map(|process| process.name.clone()));
        if let Some(target) = &target {
            target.name_in(&mut verdict);
            verdict.stale = scope.names == Names::Stale;
        }
        verdict.target.get_or_insert_with(|| flow.asked.to_string());
        if case.backend().is_some() || (target.is_some() && range.is_none()) {
            let others = ledger.account(subject.label).backend_failed(case.far_end(), since);
            say_that_others_answer(&mut verdict, others);
        }
        verdict
    }
}

fn say_that_others_answer(verdict: &mut Details, backends: Vec<SocketAddr>) {
    let Some(first) = backends.first() else { return };
    let place = verdict.backend_node.as_ref().map_or(String::new(), |node| format!(" or its node {node}"));
    verdict.summary.push_str(&format!(". Other backends answer, {first} for one, so look at this pod{place}"));
    verdict.evidence.push(Evidence::OthersAnswer { backends });
}

fn likeness(subject: Subject, kind: EventKind, cause: Cause) -> Likeness {
    Likeness { pid: subject.flow.pid, kind, cause, dst: Some(subject.flow.asked) }
}

fn tcp_of(flow: &Flow) -> Option<Tcp> {
    match flow.phase {
        Phase::Open(tcp) | Phase::Closed { tcp, .. } => Some(tcp),
        _ => None,
    }
}
