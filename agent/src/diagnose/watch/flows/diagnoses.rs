//! From a flow's symptom to its diagnosis.

use std::{collections::HashMap, net::SocketAddr, sync::Arc, time::Duration};

use super::{
    backend_health::{Backend, Backends},
    tracked::TrackedFlow,
};
use crate::{
    diagnose::{
        causes::Verdict,
        lookup::{Failure, Observer, Path},
        watch::known::Known,
    },
    model::{CLOCK_SLACK, Cause, Diagnosis, Direction, Evidence, Flow, Moment, Pid, Symptom},
};

/// An acknowledgement shows that the network works for this long.
const HEARD_COUNTS_FOR: Duration = Duration::from_millis(300);
/// The service proxy has caught up with a change of endpoints by then, unless it is broken.
const PROXY_DELAY: Duration = Duration::from_secs(10);
/// The routes of today say little about a report that is older.
const OLD_REPORT: Duration = Duration::from_secs(5);
/// Identical failures reuse a diagnosis for this long, with no look-up, if their events are folded.
const REUSE_FOR: Duration = Duration::from_millis(100);

/// All that is known of a flow's way before the look-ups.
pub fn path(tracked: &TrackedFlow, known: &Known) -> Path {
    let flow = &tracked.latest;
    let mut path = known.path(&tracked.process, flow.asked);
    path.origin.netns = flow.netns;
    Path { source: flow.local, peer: flow.peer, sent_to: flow.sent_to, mark: flow.mark, ..path }
}

/// All that is known of a symptom before the look-ups.
pub fn describe(
    tracked: &TrackedFlow,
    symptom: Symptom,
    since: Moment,
    backend: &Backend,
    known: &Known,
) -> (Failure, Path) {
    let (flow, tcp, now) = (&tracked.latest, tracked.latest.tcp(), known.now);
    // A packet that was dropped before the peer was last heard from has been resent since.
    let was_resent = |at: Moment| tcp.is_some_and(|tcp| tcp.queued() == 0 || at + CLOCK_SLACK < since);
    let dropped = flow.dropped.clone().filter(|drop| drop.direction == Direction::Inbound || !was_resent(drop.at));
    let lost_tunnel = known.histories.lost_tunnel(flow.netns);
    let path = Path { dropped, lost_tunnel, earlier: tracked.first_entry(), ..path(tracked, known) };
    let ready_since = path.target.as_ref().and_then(|target| target.ready_since);
    let departures = path.target.iter().flat_map(|target| &target.left_at);
    let failure = Failure {
        just_left: departures.filter(|(_, at)| since.since(**at) < PROXY_DELAY).map(|(address, _)| *address).collect(),
        symptom,
        observer: if tracked.syn_was_watched() { Observer::Bpf } else { Observer::Nobody },
        since,
        tcp,
        overtaken: known.histories.changed_since(flow.netns, since, flow.peer.ip()) || now.since(flow.at) > OLD_REPORT,
        just_became_ready: ready_since.is_some_and(|at| now.since(at) < PROXY_DELAY),
        // The acknowledgement of the request itself says nothing about the time since.
        contact: backend.contact((now - HEARD_COUNTS_FOR).max(since + HEARD_COUNTS_FOR), now),
        loss: backend.loss(now),
    };
    (failure, path)
}

/// Adds the change that came before a verdict, and what the target's other backends do.
pub fn diagnosis(
    tracked: &TrackedFlow,
    verdict: Verdict,
    failure: &Failure,
    path: &Path,
    backends: &mut Backends,
    known: &Known,
) -> Diagnosis {
    let mut verdict = known.histories.explain(verdict, path, known.now);
    if path.backend().is_some() || (path.target.is_some() && path.routing.is_none()) {
        let shows_no_answer = |since| known.shows_no_answer(tracked.latest.pid, path.asked, since);
        let backends = backends.failed(path.far_end(), failure, shows_no_answer);
        verdict = verdict.with((!backends.is_empty()).then_some(Evidence::OthersAnswer { backends }));
    }
    let mut subject = path.subject();
    // A server's webhooks share its connection, but each has a handler of its own.
    if let Some(target) = path.target.as_ref().filter(|_| verdict.cause == Cause::SlowResponse) {
        let slow = known.calls.slow_webhooks(tracked.latest.pid, &target.server, failure.since..known.now);
        subject.names = target.names_of_some(Some(path.far_end()), &slow);
    }
    subject.process = Some(tracked.process.name());
    subject.names.target.get_or_insert_with(|| path.asked.to_string());
    known.fit_to_pod(verdict.about(subject))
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

impl Signature {
    fn of(flow: &Flow, symptom: Symptom) -> Self {
        Self { pid: flow.pid, asked: flow.asked, symptom, sent_to: flow.sent_to, was_dropped: flow.dropped.is_some() }
    }
}

#[derive(Debug, Default)]
pub struct RecentDiagnoses {
    until: Moment,
    diagnoses: HashMap<Signature, Arc<Diagnosis>>,
}

impl RecentDiagnoses {
    pub fn add(&mut self, flow: &Flow, symptom: Symptom, diagnosis: Arc<Diagnosis>, now: Moment) {
        if now >= self.until {
            *self = Self { until: now + REUSE_FOR, diagnoses: HashMap::new() };
        }
        self.diagnoses.insert(Signature::of(flow, symptom), diagnosis);
    }

    pub fn get(&self, flow: &Flow, symptom: Symptom, now: Moment) -> Option<&Arc<Diagnosis>> {
        self.diagnoses.get(&Signature::of(flow, symptom)).filter(|_| now < self.until)
    }
}
