//! The life of one flow: when it has stalled or failed. `outcomes` says what follows from that.

use std::time::Duration;

use super::{
    carried::{CarriedCall, GivingUp},
    exchange::Pending,
    handshakes::{Freshness, learn_routing},
    outcomes::{Ending, RecentCauses, Stall},
    wait::{Progress, Thresholds, Wait, moved},
};
use crate::{
    diagnose::{
        causes::{self, Case},
        context::Context,
        look_ups::Purpose,
        memory::{Label, Loss},
    },
    model::{Cause, Closer, Entry, Flow, Moment, Phase, ProcessName, Protocol, Symptom, Tcp},
};

/// A SYN is resent after a second or two, and the BPF programs then see what becomes of it.
const NEXT_SYN: Duration = Duration::from_millis(2200);

/// What becomes of a flow after a report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    Idle,
    /// It is stalled, or a look-up is under way.
    Waiting,
    /// It will be stalled by then, unless it moves.
    SampleAt(Moment),
    Forget,
}

/// Why a flow's case is being looked up.
#[derive(Clone, Copy, Debug)]
enum Question {
    Translation,
    Stall { since: Moment },
    Failure { since: Moment },
}

/// The conntrack entry of a connection when it was first seen open.
#[derive(Clone, Copy, Debug)]
pub enum FirstEntry {
    NotLookedUp,
    Missing,
    Found(Entry),
}

#[derive(Debug)]
pub struct TrackedFlow {
    /// The number that events give it.
    pub number: u64,
    pub label: Label,
    pub process: ProcessName,
    pub latest: Flow,
    /// Complete samples in a row that it was not in.
    pub misses: u8,
    pub entry: FirstEntry,
    pub stall: Option<Stall>,
    pub call: Option<CarriedCall>,
    pub giving_up: Option<GivingUp>,
    /// Its counters when they were last added to its backend's.
    pub counted: Option<Loss>,
    first_seen: Moment,
    /// How often it had resent its SYN when it was first seen.
    first_resends: u8,
    pub progress: Progress,
    question: Option<Question>,
    /// The reports that came during a look-up: the latest sample, and the flow's end.
    backlog: Vec<Flow>,
}

impl TrackedFlow {
    pub fn new(number: u64, label: Label, process: ProcessName, flow: &Flow) -> Self {
        Self {
            number,
            label,
            process,
            latest: flow.clone(),
            misses: 0,
            entry: FirstEntry::NotLookedUp,
            stall: None,
            call: None,
            giving_up: None,
            counted: None,
            first_seen: flow.at,
            first_resends: resends(flow),
            progress: Progress::default(),
            question: None,
            backlog: Vec::new(),
        }
    }

    pub fn is_looking_up(&self) -> bool {
        self.question.is_some()
    }

    /// Whether the BPF programs were watching when it last sent its SYN.
    pub fn syn_was_watched(&self) -> bool {
        self.latest.started.is_some() || resends(&self.latest) > self.first_resends
    }

    pub fn has_moved(&self, flow: &Flow) -> bool {
        let traffic = |flow: &Flow| flow.tcp().map(|tcp| (tcp.written(), tcp.received));
        !matches!(flow.phase, Phase::Open(_)) || traffic(flow) != traffic(&self.latest)
    }

    pub fn observe(
        &mut self,
        flow: Flow,
        thresholds: Thresholds,
        recent: &mut RecentCauses,
        context: &mut Context,
    ) -> Next {
        self.misses = 0;
        // A report from the ring buffer can be overtaken by a sample.
        if matches!(flow.phase, Phase::Open(_)) && self.latest.at > flow.at {
            return Next::Waiting;
        }
        if self.is_looking_up() {
            self.backlog.pop_if(|earlier| !earlier.phase.is_final());
            self.backlog.extend(self.backlog.is_empty().then_some(flow));
            return Next::Waiting;
        }
        if self.giving_up.is_some() || matches!(flow.phase, Phase::ClosePending | Phase::CloseAcknowledged) {
            self.observe_while_giving_up(flow, context);
            return Next::Waiting;
        }
        self.latest = flow;
        let target = context.memory.target(self.latest.pid, self.latest.asked);
        let halves = target.into_iter().flat_map(|target| target.timeouts()).map(|timeout| timeout / 2);
        let response = halves.chain(self.call.map(|call| call.threshold)).fold(thresholds.response, Duration::min);
        let thresholds = Thresholds { response, ..thresholds };
        let failure = match self.latest.phase {
            Phase::Dialling => return self.wait(self.connecting(Symptom::NeverSent, thresholds), context),
            Phase::SynSent { icmp, .. } => {
                return self
                    .wait(self.connecting(icmp.map_or(Symptom::SynSilent, Symptom::SynError), thresholds), context);
            }
            Phase::Open(tcp) => return self.open(&tcp, thresholds, context),
            Phase::NeverSent => Some((Symptom::NeverSent, self.started())),
            Phase::NoPort => Some((Symptom::NoPort, self.started())),
            Phase::Refused => Some((Symptom::SynReset, self.started())),
            Phase::ErrorRead => Some((Symptom::ErrorRead, self.started())),
            Phase::ClosePending | Phase::CloseAcknowledged => None,
            Phase::NotConnected { error } => self.not_connected(error, thresholds, context).zip(Some(self.started())),
            Phase::Closed { tcp, by } => self.closed(&tcp, by, thresholds, context),
        };
        match failure {
            Some((symptom, since)) if !self.fail_like_recent(symptom, since, recent, context) => {
                let case = self.case(symptom, since, context);
                self.ask(Question::Failure { since }, case, context)
            }
            _ if self.giving_up.is_some() => Next::Waiting,
            _ => Next::Forget,
        }
    }

    fn ask(&mut self, question: Question, case: Case, context: &mut Context) -> Next {
        self.question = Some(question);
        context.look_up(Purpose::Flow(self.latest.key), vec![case]);
        Next::Waiting
    }

    /// Also returns the reports that are still to be observed.
    pub fn looked_up(&mut self, case: &Case, recent: &mut RecentCauses, context: &mut Context) -> (Next, Vec<Flow>) {
        match self.question.take() {
            Some(Question::Translation) => {
                let freshness = if self.latest.started.is_some() { Freshness::New } else { Freshness::MayHaveExpired };
                learn_routing(self.latest.pid, case, freshness, context);
                self.entry = case.entry().map_or(FirstEntry::Missing, FirstEntry::Found);
                self.backlog.insert(0, self.latest.clone());
            }
            Some(Question::Stall { since }) => {
                let verdict = causes::judge(case);
                // An adopted attempt's next SYN may show more.
                let may_learn_more = self.latest.started.is_none()
                    && case.symptom.while_connecting()
                    && self.latest.at.since(self.first_seen) < NEXT_SYN;
                if verdict.cause != Cause::Unknown || !may_learn_more {
                    self.stalled(case, verdict, since, context);
                }
            }
            Some(Question::Failure { since }) => {
                self.failed(case, since, recent, context);
                return (Next::Forget, Vec::new());
            }
            None => {}
        }
        (if self.stall.is_some() { Next::Waiting } else { Next::Idle }, std::mem::take(&mut self.backlog))
    }

    pub fn started(&self) -> Moment {
        self.latest.started.unwrap_or(self.first_seen)
    }

    fn connecting(&self, symptom: Symptom, thresholds: Thresholds) -> Wait {
        // An adopted attempt is at least a second older for each SYN that it has resent.
        let since = self.latest.started.unwrap_or(self.first_seen - Duration::from_secs(self.first_resends.into()));
        Wait { symptom, since, limit: thresholds.connect }
    }

    pub(super) fn wait(&mut self, wait: Wait, context: &mut Context) -> Next {
        match wait.due() {
            _ if self.stall.is_some() => Next::Waiting,
            due if due > self.latest.at => Next::SampleAt(due),
            _ => {
                let case = self.case(wait.symptom, wait.since, context);
                self.ask(Question::Stall { since: wait.since }, case, context)
            }
        }
    }

    /// Takes in a sample of an open or closing connection.
    fn advance(&mut self, tcp: &Tcp, context: &mut Context) {
        let target = context.memory.target(self.latest.pid, self.latest.asked);
        if self.progress.update(tcp, self.latest.at, target.map_or(Protocol::Either, |target| target.protocol())) {
            self.answered(self.latest.at - tcp.receive_age, context);
        }
        self.tell_backend(context);
        if self
            .stall
            .as_ref()
            .is_some_and(|stall| !self.ends_with_its_call(stall) && moved(stall.symptom, stall.transferred, tcp))
        {
            self.recovered(context);
        }
    }

    fn open(&mut self, tcp: &Tcp, thresholds: Thresholds, context: &mut Context) -> Next {
        if matches!(self.entry, FirstEntry::NotLookedUp) {
            self.entry = FirstEntry::Missing;
            // If it was adopted with data stuck, its entry says nothing about what works.
            if tcp.queued() == 0 || self.latest.started.is_some() {
                let case = Case::new(self.latest.netns, Symptom::Connected, self.latest.asked);
                return self.ask(
                    Question::Translation,
                    Case { source: self.latest.local, peer: self.latest.peer, ..case },
                    context,
                );
            }
        }
        self.advance(tcp, context);
        let is_disproved = |wait: &Wait| {
            wait.symptom == Symptom::Unanswered
                && context.memory.shows_no_call(self.latest.pid, self.latest.asked, wait.since)
        };
        let wait = self.progress.wait(tcp, self.latest.at, thresholds).filter(|wait| !is_disproved(wait));
        wait.inspect(|wait| self.warn_backend(wait, context));
        wait.or_else(|| self.known_wait()).map_or(Next::Idle, |wait| self.wait(wait, context))
    }

    /// The symptom, if the attempt has failed in a way that its stall did not already say.
    fn not_connected(&mut self, error: Option<i32>, thresholds: Thresholds, context: &mut Context) -> Option<Symptom> {
        match error {
            Some(errno) if errno != libc::ETIMEDOUT => Some(Symptom::SynError(errno)),
            _ if self.stall.is_some() => {
                self.give_up(Ending::DialGivenUp, context);
                None
            }
            // A dial that is cancelled early has not failed, and is only counted.
            _ => {
                let is_overdue = self.connecting(Symptom::SynSilent, thresholds).due() <= self.latest.at;
                let has_failed = is_overdue || self.latest.dropped.is_some();
                context.memory.stats.of(&self.label).connects_abandoned += u64::from(!has_failed);
                has_failed.then_some(Symptom::SynSilent)
            }
        }
    }

    /// The symptom and its start, if the connection's end is a failure that no stall has said.
    fn closed(
        &mut self,
        tcp: &Tcp,
        by: Closer,
        thresholds: Thresholds,
        context: &mut Context,
    ) -> Option<(Symptom, Moment)> {
        let (now, alerts) = (self.latest.at, self.progress.exchange.close_alerts(tcp));
        self.advance(tcp, context);
        let is_overdue = |since| now.since(since) >= thresholds.response;
        match (by, self.progress.exchange.pending) {
            (Closer::PeerFin, Pending::Hello(since) | Pending::Answer(since)) if !alerts.ours_perhaps => {
                Some((Symptom::PeerClosed, since))
            }
            (Closer::PeerReset, Pending::Hello(since) | Pending::Answer(since)) if !alerts.ours_perhaps => {
                Some((Symptom::PeerReset, since))
            }
            // The peer's alert came before its FIN, and the apiserver closed on reading it.
            (Closer::Process, Pending::Answer(since)) if alerts.theirs => Some((Symptom::PeerClosed, since)),
            (Closer::Process, _) if self.stall.as_ref().is_some_and(|stall| stall.symptom == Symptom::Unanswered) => {
                self.begin_giving_up(now);
                None
            }
            _ if self.stall.is_some() => {
                self.give_up(Ending::Closed(by), context);
                None
            }
            // A timeout that came between two samples, or before the agent knew of the connection.
            (Closer::Process, Pending::Hello(since)) if is_overdue(since) && tcp.queued() == 0 => {
                Some((Symptom::HelloUnanswered, since))
            }
            _ => None,
        }
    }
}

fn resends(flow: &Flow) -> u8 {
    if let Phase::SynSent { retransmits, .. } = flow.phase { retransmits } else { 0 }
}
