//! The life of one flow: when it has stalled, recovered or failed.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use super::{
    super::open_calls::OpenCall,
    backend_health::{Backend, LossMeter},
    faults::{FlowFault, GivenUp},
    giving_up::GivingUp,
    request_heuristic::Pending,
    wait::{Progress, Transferred, Wait, moved},
};
use crate::{
    diagnose::{
        lookup::Contact,
        watch::{known::Known, label::Label, messages::Thresholds},
    },
    model::{CallId, Closer, Diagnosis, Entry, Flow, Moment, Outcome, Phase, Process, Protocol, Symptom, Tcp},
};

/// A SYN is resent after a second or two, and the BPF programs then see what becomes of it.
const NEXT_SYN: Duration = Duration::from_millis(2200);

/// Among many flows, one that is stalled is sampled this often. Its end, and that of its call, are reported unasked.
const SAMPLE_A_STALL_EVERY: Duration = Duration::from_secs(2);

/// What is to be done with a flow after a report.
#[derive(Clone, Copy, Debug)]
pub enum Next {
    Idle,
    /// It is stalled, or a look-up is under way.
    Waiting,
    /// It will be stalled by then, unless it moves.
    SampleAt(Moment),
    LookUpTranslation,
    /// It has had this symptom since then, for too long.
    Stalled(Symptom, Moment),
    /// It has ended in an error of its own.
    Failed(Symptom, Moment),
    /// It has ended, and so has its stall if it has one.
    Over(GivenUp),
    Abandoned,
}

/// What a sample shows to have happened since the last.
#[derive(Debug, Default)]
pub struct Movement {
    pub answered: Option<Moment>,
    pub recovered: Option<FlowFault>,
}

#[derive(Debug)]
struct Stall {
    symptom: Symptom,
    since: Moment,
    source: Option<SocketAddr>,
    /// `None` while connecting.
    transferred: Option<Transferred>,
    diagnosis: Arc<Diagnosis>,
}

#[derive(Clone, Copy, Debug)]
struct CarriedCall {
    id: CallId,
    protocol: Protocol,
    /// The call knows its webhook's timeout, which the flow does only from the API.
    threshold: Duration,
    /// The wait, where the flow's own counters do not show one.
    hidden_wait: Option<Wait>,
    outcome: Option<Outcome>,
}

/// The conntrack entry of a connection when it was first seen open.
#[derive(Clone, Copy, Debug)]
enum FirstEntry {
    NotLookedUp,
    Missing,
    Found(Entry),
}

#[derive(Debug)]
pub struct TrackedFlow {
    /// The number that events give it.
    pub number: u64,
    pub label: Label,
    pub process: Arc<Process>,
    pub latest: Flow,
    /// Complete samples in a row that it was not in.
    pub misses: u8,
    /// Whether the next pass over the kernel's table may leave it out.
    is_resting: bool,
    /// Set during a look-up. It holds the reports that come meanwhile: the latest sample, or the flow's end.
    pub backlog: Option<Vec<Flow>>,
    first_seen: Moment,
    /// How often it had resent its SYN when it was first seen.
    first_resends: u8,
    entry: FirstEntry,
    progress: Progress,
    losses: LossMeter,
    stall: Option<Stall>,
    call: Option<CarriedCall>,
    giving_up: Option<GivingUp>,
}

impl TrackedFlow {
    pub fn new(number: u64, label: Label, process: Arc<Process>, flow: &Flow) -> Self {
        Self {
            number,
            label,
            process,
            latest: flow.clone(),
            misses: 0,
            is_resting: false,
            backlog: None,
            first_seen: flow.at,
            first_resends: resends(flow),
            entry: FirstEntry::NotLookedUp,
            progress: Progress::default(),
            losses: LossMeter::default(),
            stall: None,
            call: None,
            giving_up: None,
        }
    }

    pub fn first_entry(&self) -> Option<Entry> {
        if let FirstEntry::Found(entry) = self.entry { Some(entry) } else { None }
    }

    pub fn set_first_entry(&mut self, entry: Option<Entry>) {
        self.entry = entry.map_or(FirstEntry::Missing, FirstEntry::Found);
    }

    pub fn backend(&self) -> SocketAddr {
        self.first_entry().map_or(self.latest.peer, |entry| entry.backend)
    }

    fn started(&self) -> Moment {
        self.latest.started.unwrap_or(self.first_seen)
    }

    /// When it last dialled or wrote.
    fn last_active(&self) -> Moment {
        self.latest.tcp().map_or(self.started(), |tcp| self.latest.at - tcp.send_age)
    }

    /// Whether the BPF programs were watching when it last sent its SYN.
    pub fn syn_was_watched(&self) -> bool {
        self.latest.started.is_some() || resends(&self.latest) > self.first_resends
    }

    /// Whether it is an adopted attempt whose next SYN is still to come.
    pub fn next_syn_may_show_more(&self) -> bool {
        self.latest.started.is_none() && self.latest.tcp().is_none() && self.latest.at.since(self.first_seen) < NEXT_SYN
    }

    pub fn has_moved(&self, flow: &Flow) -> bool {
        let traffic = |flow: &Flow| flow.tcp().map(|tcp| (tcp.written(), tcp.received));
        !matches!(flow.phase, Phase::Open(_)) || traffic(flow) != traffic(&self.latest)
    }

    /// Whether its own counters show that it waits for something.
    pub fn is_visibly_waiting(&self) -> bool {
        self.stall.is_some()
            || self.progress.requests.pending != Pending::Nothing
            || self.latest.tcp().is_none_or(|tcp| tcp.queued() > 0 || tcp.missing > 0)
    }

    /// Whether it is open to a call, and has none.
    pub fn is_free(&self) -> bool {
        self.call.is_none() && self.giving_up.is_none() && !self.latest.phase.is_final()
    }

    pub fn wants_a_sample(&self) -> bool {
        !self.is_resting || self.stall.is_none() || self.giving_up.is_some()
    }

    pub fn end_pass(&mut self, is_among_many: bool, now: Moment) {
        self.misses = self.misses.saturating_add((!self.is_resting).into());
        let is_fresh = self.misses <= 1 && now.since(self.latest.at) < SAMPLE_A_STALL_EVERY;
        self.is_resting = is_among_many && is_fresh && self.stall.is_some() && self.giving_up.is_none();
    }

    pub fn giving_up(&self) -> Option<&GivingUp> {
        self.giving_up.as_ref()
    }

    pub fn was_cancelled(&self) -> bool {
        self.call.is_some_and(|call| call.outcome == Some(Outcome::Cancelled))
    }

    pub fn observe(&mut self, flow: Flow, backend: &mut Backend, known: &Known) -> (Movement, Next) {
        (self.misses, self.is_resting) = (0, false);
        if !self.take(flow, backend, known.now) {
            return (Movement::default(), Next::Waiting);
        }
        let timeouts = known.target(self.latest.pid, self.latest.asked).into_iter().flat_map(|it| it.timeouts());
        let limits = timeouts.map(|timeout| timeout / 2).chain(self.call.map(|call| call.threshold));
        let thresholds =
            Thresholds { response: limits.fold(known.thresholds.response, Duration::min), ..known.thresholds };
        let failed = |symptom| Next::Failed(symptom, self.started());
        let next = match self.latest.phase {
            Phase::Open(tcp) => return self.open(&tcp, thresholds, backend, known),
            Phase::Closed { tcp, by } => return self.closed(&tcp, by, thresholds, backend, known),
            Phase::Dialling => self.wait(self.connecting(Symptom::NeverSent, thresholds)),
            Phase::SynSent { icmp, .. } => {
                self.wait(self.connecting(icmp.map_or(Symptom::SynSilent, Symptom::SynError), thresholds))
            }
            Phase::NeverSent => failed(Symptom::NeverSent),
            Phase::NoPort => failed(Symptom::NoPort),
            Phase::Refused => failed(Symptom::SynReset),
            Phase::ErrorRead => failed(Symptom::ErrorRead),
            Phase::NotConnected { error: Some(errno) } if errno != libc::ETIMEDOUT => failed(Symptom::SynError(errno)),
            Phase::NotConnected { .. } if self.stall.is_some() => Next::Over(GivenUp::Dial),
            Phase::NotConnected { .. } => {
                let is_overdue = self.connecting(Symptom::SynSilent, thresholds).due() <= self.latest.at;
                if is_overdue || self.latest.dropped.is_some() { failed(Symptom::SynSilent) } else { Next::Abandoned }
            }
            Phase::ClosePending | Phase::CloseAcknowledged => Next::Waiting,
        };
        (Movement::default(), next)
    }

    /// Makes a report the latest. Says whether it is to be judged now.
    fn take(&mut self, flow: Flow, backend: &mut Backend, now: Moment) -> bool {
        // A report from the ring buffer can be overtaken by a sample.
        if matches!(flow.phase, Phase::Open(_)) && self.latest.at > flow.at {
            return false;
        }
        if let Some(backlog) = &mut self.backlog {
            backlog.pop_if(|earlier| !earlier.phase.is_final());
            backlog.extend(backlog.is_empty().then_some(flow));
            return false;
        }
        if let Some(giving_up) = &mut self.giving_up {
            giving_up.observe(&flow);
        }
        match flow.phase {
            Phase::ClosePending => {}
            Phase::CloseAcknowledged => backend.heard(flow.at),
            _ if self.giving_up.is_some() => {
                self.latest = flow;
                self.tell_backend(backend, now);
            }
            _ => {
                self.latest = flow;
                return true;
            }
        }
        false
    }

    fn connecting(&self, symptom: Symptom, thresholds: Thresholds) -> Wait {
        // An adopted attempt is at least a second older for each SYN that it has resent.
        let since = self.latest.started.unwrap_or(self.first_seen - Duration::from_secs(self.first_resends.into()));
        Wait { symptom, since, limit: thresholds.connect }
    }

    fn wait(&self, wait: Wait) -> Next {
        match wait.due() {
            _ if self.stall.is_some() => Next::Waiting,
            due if due > self.latest.at => Next::SampleAt(due),
            _ => Next::Stalled(wait.symptom, wait.since),
        }
    }

    fn tell_backend(&mut self, backend: &mut Backend, now: Moment) {
        let Some(tcp) = self.latest.tcp() else { return };
        backend.heard(self.latest.at - tcp.ack_age.min(tcp.receive_age));
        if let Some(more) = self.losses.read(&self.latest, self.stall.is_some()) {
            backend.count_segments(more, now);
        }
    }

    /// Takes in a sample of an open or closing connection.
    fn advance(&mut self, tcp: &Tcp, backend: &mut Backend, known: &Known) -> Movement {
        let protocol = known.target(self.latest.pid, self.latest.asked).map_or(Protocol::Either, |it| it.protocol());
        let answered = self.progress.update(tcp, self.latest.at, protocol).then(|| self.latest.at - tcp.receive_age);
        if let Some(at) = answered {
            backend.answered(at);
        }
        self.tell_backend(backend, known.now);
        let has_moved = self.stall.as_ref().is_some_and(|stall| moved(stall.symptom, stall.transferred, tcp));
        let recovered = if has_moved && !self.stall_ends_with_its_call() { self.end_stall() } else { None };
        Movement { answered, recovered }
    }

    fn open(&mut self, tcp: &Tcp, thresholds: Thresholds, backend: &mut Backend, known: &Known) -> (Movement, Next) {
        if matches!(self.entry, FirstEntry::NotLookedUp) {
            self.entry = FirstEntry::Missing;
            // If it was adopted with data stuck, its entry says nothing about what works.
            if tcp.queued() == 0 || self.latest.started.is_some() {
                return (Movement::default(), Next::LookUpTranslation);
            }
        }
        let movement = self.advance(tcp, backend, known);
        let Flow { pid, asked, at, .. } = self.latest;
        let is_disproved =
            |wait: &Wait| wait.symptom == Symptom::Unanswered && known.shows_no_call(pid, asked, wait.since);
        let wait = self.progress.wait(tcp, at, thresholds).filter(|wait| !is_disproved(wait));
        if let Some(wait) = &wait {
            backend.awaited(wait, tcp, at);
        }
        (movement, wait.or(self.hidden_wait()).map_or(Next::Idle, |wait| self.wait(wait)))
    }

    fn closed(
        &mut self,
        tcp: &Tcp,
        by: Closer,
        thresholds: Thresholds,
        backend: &mut Backend,
        known: &Known,
    ) -> (Movement, Next) {
        let (now, alerts) = (self.latest.at, self.progress.requests.close_alerts(tcp));
        let movement = self.advance(tcp, backend, known);
        // Go sends its alert before it closes, so the webhook's reaction to that may come first.
        let has_run_out = || known.is_giving_up_on(&self.process, self.latest.asked, now);
        let is_given_up = self.stall.as_ref().is_some_and(|stall| stall.symptom == Symptom::Unanswered)
            && (self.call.is_some_and(|call| call.outcome.is_some()) || has_run_out());
        let next = match (by, self.progress.requests.pending) {
            _ if is_given_up => {
                self.begin_giving_up(now);
                Next::Waiting
            }
            // The same, where the agent had no CPU to see the stall.
            (Closer::PeerFin | Closer::PeerReset, Pending::Answer(since)) if has_run_out() => {
                Next::Failed(Symptom::Unanswered, since)
            }
            (Closer::PeerFin, Pending::Hello(since) | Pending::Answer(since)) if !alerts.ours_perhaps => {
                Next::Failed(Symptom::PeerClosed, since)
            }
            (Closer::PeerReset, Pending::Hello(since) | Pending::Answer(since)) if !alerts.ours_perhaps => {
                Next::Failed(Symptom::PeerReset, since)
            }
            // The peer's alert came before its FIN, and the apiserver closed on reading it.
            (Closer::Process, Pending::Answer(since)) if alerts.theirs && !alerts.ours_perhaps => {
                Next::Failed(Symptom::PeerClosed, since)
            }
            (Closer::Process, _) if self.stall.as_ref().is_some_and(|stall| stall.symptom == Symptom::Unanswered) => {
                self.begin_giving_up(now);
                Next::Waiting
            }
            // A timeout that came between two samples, or before the agent knew of the connection.
            (Closer::Process, Pending::Hello(since))
                if self.stall.is_none() && now.since(since) >= thresholds.response && tcp.queued() == 0 =>
            {
                Next::Failed(Symptom::HelloUnanswered, since)
            }
            _ => Next::Over(GivenUp::Closed(by)),
        };
        (movement, next)
    }

    /// A fault of this flow as it is now.
    pub fn fault(&self, symptom: Symptom, since: Moment, diagnosis: Arc<Diagnosis>) -> FlowFault {
        let Flow { pid, key, asked, local: source, at: seen, .. } = self.latest;
        let in_handshake = self.latest.tcp().is_some_and(|tcp| tcp.received == 0);
        FlowFault {
            pid,
            key: Some(key),
            asked,
            flow: self.number,
            source,
            symptom,
            in_handshake,
            since,
            seen,
            until: None,
            diagnosis,
        }
    }

    /// Also gives a stall that lasts another symptom and diagnosis.
    pub fn set_stall(&mut self, symptom: Symptom, since: Moment, diagnosis: Arc<Diagnosis>) {
        let transferred = self.latest.tcp().as_ref().map(Transferred::of);
        self.stall = Some(Stall { symptom, since, source: self.latest.local, transferred, diagnosis });
    }

    pub fn stall(&self) -> Option<FlowFault> {
        let Stall { symptom, since, source, diagnosis, .. } = self.stall.as_ref()?;
        Some(FlowFault { source: *source, ..self.fault(*symptom, *since, diagnosis.clone()) })
    }

    pub fn end_stall(&mut self) -> Option<FlowFault> {
        let fault = self.stall();
        self.stall = None;
        fault
    }

    pub fn carry(&mut self, id: CallId, call: &OpenCall) -> Next {
        let (protocol, threshold) = (call.route.way.map_or(Protocol::Http1, |way| way.protocol()), call.threshold);
        let is_shared = protocol != Protocol::Http1;
        let since = if is_shared { call.started } else { self.last_active() };
        let wait = Wait { symptom: Symptom::Unanswered, since, limit: threshold };
        let hidden_wait = (is_shared || !self.is_visibly_waiting()).then_some(wait);
        self.call = Some(CarriedCall { id, protocol, threshold, hidden_wait, outcome: None });
        match hidden_wait {
            Some(wait) if self.backlog.is_none() && !self.is_visibly_waiting() => self.wait(wait),
            None if self.stall.is_none() => Next::SampleAt(wait.due()),
            _ => Next::Waiting,
        }
    }

    pub fn release(&mut self, id: CallId) {
        self.call.take_if(|call| call.id == id);
    }

    pub fn carries(&self, id: CallId) -> bool {
        self.call.is_some_and(|call| call.id == id)
    }

    fn hidden_wait(&self) -> Option<Wait> {
        self.call?.hidden_wait
    }

    /// What arrives on such a flow may be tickets, headers or another call's answer.
    fn stall_ends_with_its_call(&self) -> bool {
        self.stall.as_ref().is_some_and(|stall| stall.symptom == Symptom::Unanswered) && self.hidden_wait().is_some()
    }

    /// Returns the stall that the call's answer has ended.
    pub fn call_ended(&mut self, outcome: Outcome, at: Moment) -> Option<FlowFault> {
        let is_its_stall = self.stall_ends_with_its_call();
        let call = self.call.as_mut()?;
        call.outcome = Some(outcome);
        match outcome {
            _ if self.giving_up.is_some() => {}
            Outcome::Answered if is_its_stall => {
                self.call = None;
                self.latest.at = self.latest.at.max(at);
                return self.end_stall();
            }
            _ if is_its_stall => self.begin_giving_up(at),
            // The close is still to come, and what it means depends on this.
            Outcome::Cancelled => call.hidden_wait = None,
            _ => self.call = None,
        }
        None
    }

    fn begin_giving_up(&mut self, at: Moment) {
        let protocol = self.call.map_or(Protocol::Http1, |call| call.protocol);
        self.giving_up.get_or_insert(GivingUp::new(&self.latest, protocol, at));
    }

    /// What the wait for the close's acknowledgement has shown, once no more is to be learned.
    pub fn finish_giving_up(&mut self, backend: &mut Backend, now: Moment) -> Option<Contact> {
        let has_outcome = self.call.is_none_or(|call| call.outcome.is_some());
        let giving_up = self.giving_up.take_if(|giving_up| {
            giving_up.has_waited_enough(self.misses > 1, now)
                || (has_outcome && giving_up.contact(backend, now) != Contact::Unknown)
        })?;
        self.latest.at = self.latest.at.max(giving_up.at);
        Some(giving_up.conclude(&self.latest, backend, now))
    }

    /// On HTTP/2 the connection outlives a call that was given up, but no event may follow a flow's failure.
    pub fn go_on_as(&mut self, number: u64) {
        self.number = number;
        self.call = None;
    }
}

fn resends(flow: &Flow) -> u8 {
    if let Phase::SynSent { retransmits, .. } = flow.phase { retransmits } else { 0 }
}
