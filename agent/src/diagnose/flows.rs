//! The life of each flow: when it stalls, and how that ends.

use std::{collections::HashMap, time::Duration};

use super::{
    case::Symptom,
    exchange::{Pending, Protocol, SMALLEST_ANSWER},
    judge::{Judge, Stall, Subject},
    ledger::Label,
    wait::{Progress, Thresholds, Wait, moved},
};
use crate::model::{Closer, Entry, Flow, FlowKey, Moment, Phase, Pid, Tcp};

/// A flow leaves the kernel's table a moment before its end is reported, and in a storm that
/// report may wait its turn.
const MISSES_UNTIL_GONE: u8 = 3;
/// A SYN is resent after a second or two, and the probes then see what becomes of it.
const NEXT_SYN: Duration = Duration::from_millis(2200);
/// How far from a whole timeout the apiserver's close may come. The timeout starts before the
/// dial, and the close can be late on a busy host.
const GIVE_UP_SLACK: Duration = Duration::from_millis(150);

#[derive(Debug)]
struct Followed {
    /// The number that events give it.
    number: u64,
    label: Label,
    latest: Flow,
    first_seen: Moment,
    /// How often it had resent its SYN by then.
    first_resends: u8,
    misses: u8,
    /// Its conntrack entry when it was first seen open.
    entry: Option<Option<Entry>>,
    progress: Progress,
    stall: Option<Stall>,
}

#[derive(Debug, Default)]
pub struct Flows {
    followed: HashMap<FlowKey, Box<Followed>>,
    numbered: u64,
    /// The earliest threshold among the samples of the pass in progress.
    due: Option<Moment>,
    /// Something has moved, or is waited for, since the last pass.
    restless: bool,
    /// Nothing had by the end of the last.
    rested: bool,
}

impl Flows {
    pub fn observe(&mut self, flow: Flow, thresholds: Thresholds, judge: &mut Judge) {
        // A report from the ring buffer can be overtaken by a sample.
        if matches!(flow.phase, Phase::Open(_))
            && self.followed.get(&flow.key).is_some_and(|known| known.latest.at > flow.at)
        {
            return;
        }
        let known = self.followed.remove(&flow.key);
        let Some(mut followed) = known.or_else(|| self.begin(&flow, judge).map(Box::new)) else { return };
        let traffic =
            |flow: &Flow| if let Phase::Open(tcp) = flow.phase { Some((tcp.written(), tcp.received)) } else { None };
        self.restless |= traffic(&flow).is_none() || traffic(&flow) != traffic(&followed.latest);
        (followed.latest, followed.misses) = (flow, 0);
        let thresholds = judge.thresholds_for(&followed.latest, thresholds);
        let wait = match followed.latest.phase {
            Phase::Dialling => Some(followed.connecting(Symptom::NeverSent, thresholds)),
            Phase::SynSent { icmp, .. } => {
                Some(followed.connecting(icmp.map_or(Symptom::SynSilent, Symptom::SynError), thresholds))
            }
            Phase::Open(tcp) => followed.open(&tcp, thresholds, judge),
            Phase::NeverSent => return followed.fail(Symptom::NeverSent, judge),
            Phase::NoPort => return followed.fail(Symptom::NoPort, judge),
            Phase::NotConnected { error, heard } => return followed.not_connected(error, heard, thresholds, judge),
            Phase::Closed { tcp, by } => return followed.closed(&tcp, by, thresholds, judge),
        };
        self.restless |= wait.is_some();
        match wait.filter(|_| followed.stall.is_none()) {
            Some(wait) if wait.due() <= followed.latest.at => followed.stalled(wait, judge),
            Some(wait) => self.due = Some(self.due.map_or(wait.due(), |due| due.min(wait.due()))),
            None => {}
        }
        self.followed.insert(followed.latest.key, followed);
    }

    fn begin(&mut self, flow: &Flow, judge: &mut Judge) -> Option<Followed> {
        let label = judge.label(flow.pid, flow.asked)?;
        self.numbered += 1;
        Some(Followed {
            number: self.numbered,
            label,
            latest: flow.clone(),
            first_seen: flow.at,
            first_resends: resends(flow),
            misses: 0,
            entry: None,
            progress: Progress::default(),
            stall: None,
        })
    }

    /// Ends a pass over the flow table, and returns when the next verdict may fall due.
    pub fn swept(&mut self, judge: &mut Judge) -> Option<Moment> {
        self.end_where(judge, "its end was not reported", |followed| {
            followed.misses += 1;
            followed.misses > MISSES_UNTIL_GONE
        });
        self.rested = !std::mem::take(&mut self.restless);
        self.due.take()
    }

    /// Whether the last pass found everything at rest. It says so once.
    pub fn take_rest(&mut self) -> bool {
        std::mem::take(&mut self.rested) && !self.restless
    }

    pub fn process_ended(&mut self, pid: Pid, judge: &mut Judge) {
        self.end_where(judge, "its process ended", |followed| followed.latest.pid == pid);
    }

    fn end_where(&mut self, judge: &mut Judge, how: &str, mut gone: impl FnMut(&mut Followed) -> bool) {
        for (_, mut followed) in self.followed.extract_if(|_, followed| gone(followed)) {
            followed.latest.at = judge.now;
            followed.give_up(how, judge);
        }
    }

    /// The label of each open connection.
    pub fn open(&self) -> impl Iterator<Item = &Label> {
        let open = self
            .followed
            .values()
            .filter(|followed| followed.misses <= 1 && matches!(followed.latest.phase, Phase::Open(_)));
        open.map(|followed| &followed.label)
    }
}

impl Followed {
    fn subject(&self) -> Subject<'_> {
        let witnessed = self.latest.started.is_some() || resends(&self.latest) > self.first_resends;
        Subject {
            number: self.number,
            label: &self.label,
            flow: &self.latest,
            earlier: self.entry.flatten(),
            witnessed,
        }
    }

    fn connecting(&self, symptom: Symptom, thresholds: Thresholds) -> Wait {
        // An adopted attempt is at least a second older for each SYN that it has resent.
        let since = self.latest.started.unwrap_or(self.first_seen - Duration::from_secs(self.first_resends.into()));
        Wait { symptom, since, limit: thresholds.connect }
    }

    fn stalled(&mut self, wait: Wait, judge: &mut Judge) {
        let may_learn_more = self.latest.started.is_none()
            && wait.symptom.while_connecting()
            && self.latest.at.since(self.first_seen) < NEXT_SYN;
        self.stall = judge.stalled(self.subject(), wait, may_learn_more);
    }

    /// Takes in a sample of an open or closing connection.
    fn advance(&mut self, tcp: &Tcp, judge: &mut Judge) {
        let protocol = judge.target(&self.latest).map_or(Protocol::Unknown, |target| target.protocol());
        if self.progress.update(tcp, self.latest.at, protocol) {
            judge.answered(self.subject(), self.latest.at - tcp.receive_age);
        }
        if let Some(stall) = self.stall.take_if(|stall| moved(stall.symptom, stall.tcp.as_ref(), tcp)) {
            judge.recovered(self.subject(), stall);
        }
    }

    fn open(&mut self, tcp: &Tcp, thresholds: Thresholds, judge: &mut Judge) -> Option<Wait> {
        if self.entry.is_none() {
            self.entry = Some(judge.opened(&self.latest, tcp));
        }
        self.advance(tcp, judge);
        self.progress.wait(tcp, self.latest.at, thresholds)
    }

    fn not_connected(self, error: Option<i32>, heard: bool, thresholds: Thresholds, judge: &mut Judge) {
        let wait = self.connecting(Symptom::SynSilent, thresholds);
        match error {
            Some(libc::ECONNREFUSED) if heard => self.fail(Symptom::SynReset, judge),
            Some(errno) if errno != libc::ETIMEDOUT => self.fail(Symptom::SynError(errno), judge),
            _ if self.stall.is_some() => self.give_up("the dial was given up", judge),
            _ if self.latest.dropped.is_some() || wait.due() <= self.latest.at => self.fail(Symptom::SynSilent, judge),
            // A dial that is cancelled early has not failed.
            _ => {}
        }
    }

    fn closed(mut self, tcp: &Tcp, by: Closer, thresholds: Thresholds, judge: &mut Judge) {
        let (now, parting) = (self.latest.at, self.progress.exchange.parting(tcp));
        self.advance(tcp, judge);
        let pending = self.progress.exchange.pending;
        match (by, pending) {
            (Closer::PeerFin | Closer::PeerReset, Pending::Hello(since) | Pending::Answer(since))
                if !parting.ours_perhaps =>
            {
                self.fail_since(Symptom::PeerClosed { reset: by == Closer::PeerReset }, since, judge);
            }
            // The peer's alert came before its FIN, and the apiserver closed on reading it.
            (Closer::Process, Pending::Answer(since)) if parting.theirs => {
                self.fail_since(Symptom::PeerClosed { reset: false }, since, judge)
            }
            _ if self.stall.is_some() => self.give_up(how_it_ended(by), judge),
            // A timeout that came between two samples, or before the agent knew of the call.
            (Closer::Process, Pending::Hello(since))
                if now.since(since) >= thresholds.response && tcp.queued() == 0 =>
            {
                self.fail_since(Symptom::HelloUnanswered, since, judge)
            }
            (Closer::Process, Pending::Answer(since))
                if now.since(since) >= thresholds.response && tcp.queued() < SMALLEST_ANSWER =>
            {
                self.fail_since(Symptom::GivenUp, since, judge);
            }
            (Closer::Process, Pending::Perhaps(since))
                if parting.ours && self.is_a_timeout(now.since(since), judge) =>
            {
                self.fail_since(Symptom::GivenUp, since, judge)
            }
            _ => {}
        }
    }

    /// The apiserver closes a healthy connection at once, or after 90 idle seconds. It closes
    /// one with a call on it at the webhook's timeout: a whole number of seconds, up to 30.
    fn is_a_timeout(&self, waited: Duration, judge: &Judge) -> bool {
        let known: Vec<_> = judge.target(&self.latest).iter().flat_map(|target| target.timeouts()).collect();
        let near = |timeout: Duration| waited.abs_diff(timeout) <= GIVE_UP_SLACK;
        if known.is_empty() { (1..=30).map(Duration::from_secs).any(near) } else { known.into_iter().any(near) }
    }

    fn fail(self, symptom: Symptom, judge: &mut Judge) {
        let since = self.latest.started.unwrap_or(self.first_seen);
        self.fail_since(symptom, since, judge);
    }

    fn fail_since(mut self, symptom: Symptom, since: Moment, judge: &mut Judge) {
        let stall = self.stall.take();
        judge.failed(self.subject(), symptom, since, stall);
    }

    /// Ends a stall, if there is one, with the verdict that it already has.
    fn give_up(mut self, how: &str, judge: &mut Judge) {
        if let Some(stall) = self.stall.take() {
            judge.given_up(self.subject(), stall, how);
        }
    }
}

fn resends(flow: &Flow) -> u8 {
    if let Phase::SynSent { retransmits, .. } = flow.phase { retransmits } else { 0 }
}

fn how_it_ended(by: Closer) -> &'static str {
    match by {
        Closer::Process => "the call was given up",
        Closer::Exit => "its process ended",
        Closer::PeerFin | Closer::PeerReset => "the peer closed the connection",
        Closer::Timeout => "the kernel timed the connection out",
    }
}
