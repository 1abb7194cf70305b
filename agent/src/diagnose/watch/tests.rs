//! The engine under any order of inputs, with answers that come late.

use std::{
    collections::{HashSet, VecDeque},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use proptest::{prelude::*, strategy::Union, test_runner::RngSeed};
use strum::VariantArray;

use super::{Engine, Input, Output, Probing, Setup, messages::InputDiscriminants as InputKind};
use crate::model::*;

pub const CLUSTER_IP: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 96, 7, 20)), 443);
pub const BACKEND: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 244, 1, 10)), 8443);
pub const SOURCE: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), 54584);

pub fn working_route(local: bool) -> Route {
    let link = Link { index: 2, name: "eth0".into(), up: true, carrier: true, loopback: false, tunnel: None };
    Route::Found(NextHop { link, via: None, source: Some(SOURCE.ip()), local })
}

const TUNNEL: Tunnel = Tunnel {
    protocol: TunnelProtocol::Vxlan,
    port: Some(8472),
    remote: Some(IpAddr::V4(Ipv4Addr::new(198, 51, 100, 2))),
};

fn tunnel_route() -> Route {
    let mut hop = working_route(false).hop().unwrap().clone();
    hop.link.tunnel = Some(TUNNEL);
    Route::Found(hop)
}

/// Whichever answer to a query `choice` picks.
fn answer(query: &Query, choice: u8) -> Answer {
    match *query {
        _ if choice.is_multiple_of(7) => Answer::Unavailable,
        Query::Kernel(_, KernelQuery::Route { .. }) if choice & 65 == 64 => Answer::Route(tunnel_route()),
        Query::Kernel(_, KernelQuery::Route { to, .. }) if choice & 1 == 0 => {
            Answer::Route(working_route(to.ip() == SOURCE.ip()))
        }
        Query::Kernel(_, KernelQuery::Route { .. }) => Answer::Route(Route::Refused(Refusal::Missing)),
        Query::Kernel(_, KernelQuery::Interfaces) => Answer::Interfaces(Arc::default()),
        Query::Kernel(_, KernelQuery::Neighbour { .. }) => Answer::NeighbourSilent(choice & 8 != 0),
        Query::Kernel(_, KernelQuery::Tracking { from: source, .. }) if choice & 32 == 0 => {
            Answer::Tracking(Tracking::Entry(Entry { backend: BACKEND, source, syn_answered: choice & 16 != 0 }))
        }
        Query::Kernel(_, KernelQuery::Tracking { .. }) => Answer::Tracking(Tracking::Absent),
        Query::Kernel(_, KernelQuery::ConntrackUsage) => {
            Answer::ConntrackUsage(Usage { entries: choice.into(), max: 200 })
        }
        Query::Kernel(_, KernelQuery::MarkedRoutes { .. }) => {
            Answer::MarkedRoutes(vec![(1, tunnel_route().hop().unwrap().clone()); usize::from(choice & 2)])
        }
        Query::Kernel(_, KernelQuery::Blackhole { address }) => {
            Answer::Blackhole(Blackhole { prefix: address.into(), by_calico: true })
        }
        Query::Kernel(_, KernelQuery::FarNode { .. }) => Answer::FarNode(TUNNEL),
        Query::OuterDrop(..) => {
            let at = Moment(Duration::from_secs(choice.into()));
            Answer::OuterDrop(Dropped {
                at,
                direction: Direction::Inbound,
                reason: None,
                remote: None,
                mark: 0,
                layer: Layer::Outer,
            })
        }
        Query::Probe(..) => {
            Answer::Probed(ProbeReport { reach: Some(Reach::Node), mark: Some(1), ..ProbeReport::default() }.into())
        }
    }
}

fn process(pid: u32) -> Input {
    let profile = Profile { service_ranges: vec!["10.96.0.0/16".parse().unwrap()], ..Profile::default() };
    Input::ProcessFound(Process {
        pid: Pid(pid),
        name: "kube-apiserver".into(),
        uid: 0,
        netns: Netns(pid % 2),
        profile,
    })
}

fn flow(key: u64, address: u16, phase: Phase) -> Flow {
    let ([high, low], pid) = (address.to_be_bytes(), (key % 3) as u32);
    let asked = SocketAddr::from(([10, 96, high, low], 443));
    let started = key.is_multiple_of(2).then_some(Moment::default());
    Flow {
        key: FlowKey(key),
        at: Moment::default(),
        started,
        pid: Pid(pid),
        netns: Netns(pid % 2),
        asked,
        peer: asked,
        local: Some(SOURCE),
        sent_to: None,
        mark: 0,
        dropped: None,
        phase,
    }
}

fn tcp() -> impl Strategy<Value = Tcp> {
    let number = prop_oneof![3 => Just(0), 3 => 0..5000u32, 1 => any::<u32>()];
    (proptest::collection::vec(number, 16), any::<bool>()).prop_map(|(n, spoke_last)| {
        let time = |at: usize| Duration::from_millis(n[at].into());
        Tcp {
            acked: n[0].into(),
            received: n[1].into(),
            in_flight: n[2],
            unsent: n[3],
            segments_out: n[4],
            segments_in: n[5],
            send_age: time(6),
            receive_age: time(7),
            ack_age: time(8),
            busy_age: time(9),
            window: n[10],
            mss: n[11] % 65_536,
            sacked: n[12],
            missing: n[13],
            beyond: n[14],
            path_mtu: n[15],
            spoke_last,
            ..Tcp::default()
        }
    })
}

fn phase() -> impl Strategy<Value = Phase> {
    let errno = || {
        proptest::option::of(proptest::sample::select(vec![libc::ECONNREFUSED, libc::EHOSTUNREACH, libc::ETIMEDOUT]))
    };
    let closer = proptest::sample::select(vec![
        Closer::Process,
        Closer::Exit,
        Closer::PeerFin,
        Closer::PeerReset,
        Closer::Timeout,
    ]);
    prop_oneof![
        3 => (errno(), 0..3u8).prop_map(|(icmp, retransmits)| Phase::SynSent { icmp, retransmits }),
        6 => tcp().prop_map(Phase::Open),
        1 => proptest::sample::select(vec![Phase::Dialling, Phase::NeverSent, Phase::NoPort, Phase::Refused, Phase::ErrorRead, Phase::ClosePending, Phase::CloseAcknowledged]),
        1 => errno().prop_map(|error| Phase::NotConnected { error }),
        1 => (tcp(), closer).prop_map(|(tcp, by)| Phase::Closed { tcp, by }),
    ]
}

/// No webhook, or one on the flows' first address whose Service has an endpoint or none.
fn cluster() -> impl Strategy<Value = Cluster> {
    (0..3usize).prop_map(|shape| {
        let webhook = serde_json::json!({"name": "w", "kind": "validating", "timeout_seconds": 2, "trust": "system", "client": {"service": {"name": "a/b", "port": 443}}});
        let endpoint = serde_json::json!({"address": BACKEND, "port_name": "", "ready": true, "pod": "p"});
        let service = serde_json::json!({"cluster_ips": ["10.96.0.0"], "ports": {"443": ""}, "endpoints": vec![endpoint; shape / 2]});
        serde_json::from_value(serde_json::json!({"webhooks": vec![webhook; shape.min(1)], "services": {"a/b": service}})).unwrap()
    })
}

fn call_way() -> impl Strategy<Value = CallWay> {
    let sent = [Protocol::Http1, Protocol::Http2].map(|protocol| CallStage::Sent { protocol, is_new: true });
    let stages = [&sent[..], &[CallStage::Dialling, CallStage::AskingTunnel, CallStage::Handshaking]].concat();
    (proptest::sample::select(stages), 0..12u64, any::<bool>()).prop_map(|(stage, key, is_tunnelled)| {
        let Flow { key, asked, peer, .. } = flow(key, (key % 4) as u16, Phase::Dialling);
        let socket = CallSocket::Open { asked, flow: Some(key), local: SOURCE, peer };
        CallWay { stage, since: Moment::default(), socket: Some(socket), tunnelled_to: is_tunnelled.then_some(BACKEND) }
    })
}

fn call_step() -> impl Strategy<Value = CallStep> {
    let webhook = || WebhookName {
        name: "w".into(),
        kind: WebhookKind::Validating,
        configuration: None,
        failure_policy: None,
        timeout_seconds: Some(2),
    };
    let servers = [
        WebhookAddress::Service { name: ServiceName::new("a", "b"), port: 443 },
        WebhookAddress::Url { host: "127.0.0.1".into(), port: 443 },
    ];
    let address = |last| SocketAddr::from(([10, 96, 0, last], 443));
    let kinds = [
        ErrorKind::Timeout,
        ErrorKind::Closed,
        ErrorKind::NotTls,
        ErrorKind::Dial { address: Some(address(1)), errno: Some(libc::ENETUNREACH) },
    ];
    let failures = kinds.map(|kind| CallResult::Rejected(CallError { kind, text: String::new() }));
    let results = proptest::sample::select([&failures[..], &[CallResult::Answered, CallResult::Cancelled]].concat());
    let server = proptest::option::of(proptest::sample::select(servers.to_vec()));
    prop_oneof![
        1 => (0..2usize).prop_map(|count| CallStep::Watching(vec![WebhookKind::Validating; count])),
        3 => server.prop_map(move |server| CallStep::Started { id: CallId(0), webhook: webhook(), server }),
        3 => (results, 0..3000u64).prop_map(move |(result, ms)| CallStep::Ended { id: CallId(0), webhook: webhook(), took: Duration::from_millis(ms), result }),
        3 => call_way().prop_map(|way| CallStep::Progressed { id: CallId(0), way }),
    ]
}

/// The match is exhaustive, so a new kind of input cannot be left out.
fn inputs_of(kind: InputKind) -> (u32, BoxedStrategy<Input>) {
    let pid = || (0..3u32).prop_map(Pid);
    match kind {
        InputKind::ProcessSeen => (1, pid().prop_map(Input::ProcessSeen).boxed()),
        InputKind::ProcessFound => (3, (0..3u32).prop_map(process).boxed()),
        InputKind::ProxyFound => {
            (1, (pid(), pid()).prop_map(|(proxy, apiserver)| Input::ProxyFound { proxy, apiserver }).boxed())
        }
        InputKind::OwnWebhooks => (1, pid().prop_map(|pid| Input::OwnWebhooks(pid, Vec::new())).boxed()),
        InputKind::ProcessLost => (1, pid().prop_map(Input::ProcessLost).boxed()),
        InputKind::Flow => {
            (30, (0..12u64, phase()).prop_map(|(key, phase)| Input::Flow(flow(key, (key % 4) as u16, phase))).boxed())
        }
        InputKind::Sampled => (3, Just(Input::Sampled).boxed()),
        InputKind::Connected => {
            let handshakes = Handshakes { buckets: [1; _], total_ns: 1 };
            let connected =
                move |pid| Connected { pid, asked: CLUSTER_IP, handshakes, local: SOURCE, peer: CLUSTER_IP };
            (2, pid().prop_map(connected).prop_map(Input::Connected).boxed())
        }
        InputKind::Call => (
            12,
            (pid(), call_step())
                .prop_map(|(pid, step)| Input::Call(CallReport { pid, at: Moment::default(), step }))
                .boxed(),
        ),
        InputKind::CallsLost => (1, Just(Input::CallsLost).boxed()),
        InputKind::Changed => {
            let route = Change::Route { prefix: "0.0.0.0/0".parse().unwrap(), added: false, refusal: None };
            let changes =
                proptest::sample::select(vec![Change::Other, route, Change::Address { ip: SOURCE.ip(), added: false }]);
            (1, (0..2u32, changes).prop_map(|(netns, change)| Input::Changed(Netns(netns), change)).boxed())
        }
        InputKind::Cluster => {
            let names = proptest::sample::select(vec![CacheFreshness::Stale, CacheFreshness::Current]);
            (2, (cluster(), names).prop_map(|(cluster, names)| Input::Cluster(cluster.into(), names)).boxed())
        }
        // One that nobody asked for. `Driver` gives the others.
        InputKind::Answer => {
            (1, Just(Input::Answer(Query::Kernel(Netns(9), KernelQuery::Interfaces), Answer::Unavailable)).boxed())
        }
        InputKind::Clock => (
            1,
            any::<u32>()
                .prop_map(|seconds| Input::Clock(WallTime::from_epoch(Duration::from_secs(seconds.into()))))
                .boxed(),
        ),
        InputKind::Resume => {
            (1, Just(Input::Resume(vec![Incident { target: "earlier".into(), ..Incident::default() }])).boxed())
        }
        InputKind::Dossier => (1, Just(Input::Dossier("a/b".into(), Box::default())).boxed()),
        InputKind::Deadline => (6, Just(Input::Deadline).boxed()),
        InputKind::Stopping => (1, Just(Input::Stopping).boxed()),
    }
}

struct Driver {
    engine: Engine,
    now: Moment,
    unanswered: VecDeque<Query>,
    events: Vec<Event>,
    next_call: u64,
    ended_calls: u64,
    failed_calls: u64,
}

impl Driver {
    fn new() -> Self {
        let engine = Engine::new(Setup { probing: Probing::OnFailure, ..Setup::default() });
        Self {
            engine,
            now: Moment::default(),
            unanswered: VecDeque::new(),
            events: Vec::new(),

            next_call: 0,
            ended_calls: 0,
            failed_calls: 0,
        }
    }

    /// Gives an input, then answers at most so many queries.
    fn step(&mut self, mut input: Input, mut answers: usize, choice: u8) {
        match &mut input {
            Input::Flow(flow) => flow.at = self.now,
            Input::Call(report) => {
                report.at = self.now;
                // Calls end in the order that they start, and some end that were not seen to start.
                match &mut report.step {
                    CallStep::Started { id, .. } => {
                        (*id, self.next_call) = (CallId(self.next_call), self.next_call + 1)
                    }
                    CallStep::Ended { id, result, .. } => {
                        (*id, self.ended_calls) = (CallId(self.ended_calls), self.ended_calls + 1);
                        self.next_call = self.next_call.max(self.ended_calls);
                        let is_watched = self.engine.known.scope.process(report.pid).is_some();
                        self.failed_calls += u64::from(is_watched && result.outcome() == Outcome::Rejected);
                    }
                    CallStep::Progressed { id, .. } | CallStep::Certificate { id, .. } | CallStep::IsATest(id) => {
                        *id = CallId(self.ended_calls)
                    }
                    CallStep::Watching(_) | CallStep::Lost(_) | CallStep::Tallied { .. } => {}
                }
            }

            _ => {}
        }
        self.engine.handle(input, self.now);
        loop {
            match self.engine.poll() {
                Some(Output::Event(event)) => self.events.push(*event),
                Some(Output::Query(query)) => self.unanswered.push_back(query),

                Some(_) => {}
                None => {
                    let Some(query) = self.unanswered.pop_front_if(|_| answers > 0) else { return };
                    answers -= 1;
                    self.engine.handle(Input::Answer(query.clone(), answer(&query, choice)), self.now);
                }
            }
        }
    }
}

/// Shown or folded.
fn count(events: &[Event], kind: EventKind) -> u64 {
    let count = |event: &Event| match event {
        Event::Suppressed { count, folded, .. } if *folded == kind => *count,
        _ => (event.kind() == kind).into(),
    };
    events.iter().map(count).sum()
}

/// Each stall ends once, and nothing follows a flow's failure. Returns the stalls that are left.
fn unended_stalls(events: &[Event]) -> HashSet<u64> {
    let (mut stalled, mut failed) = (HashSet::new(), HashSet::new());
    for event in events {
        let timing = match event {
            Event::FlowStalled(finding) | Event::FlowFailed(finding) => finding.timing,
            Event::FlowRecovered(Recovery { timing, .. }) => *timing,
            _ => continue,
        };
        let number = timing.unwrap().flow.unwrap();
        assert!(!failed.contains(&number), "{event:?}");
        match event {
            Event::FlowStalled(_) => assert!(stalled.insert(number), "{event:?}"),
            Event::FlowRecovered(_) => assert!(stalled.remove(&number), "{event:?}"),
            _ => _ = (stalled.remove(&number), failed.insert(number)),
        }
    }
    stalled
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn each_stall_ends_once_each_failed_call_is_reported_and_nothing_is_left(steps in proptest::collection::vec(
        (Union::new_weighted(InputKind::VARIANTS.iter().copied().map(inputs_of).collect()), 0..700u64, 0..12usize, any::<u8>()),
        0..200,
    )) {
        let mut driver = Driver::new();
        let ending = (0..3).map(|pid| Input::ProcessLost(Pid(pid))).chain(vec![Input::Sampled; 5]).chain(vec![Input::Deadline; 4]);
        let steps = (0..3).map(|pid| (process(pid), 0, 0, 0)).chain(steps).chain(ending.map(|input| (input, 20_000, usize::MAX, 2)));
        for (input, pause, answers, choice) in steps {
            driver.now = driver.now + Duration::from_millis(pause);
            driver.step(input, answers, choice);
        }
        let Driver { engine, now, events, failed_calls, .. } = driver;
        prop_assert_eq!(count(&events, EventKind::CallFailed), failed_calls);
        prop_assert!(unended_stalls(&events).is_empty() && !engine.flows.is_looking_up(None) && engine.held.is_empty());
        prop_assert!(engine.paths.deadline().is_none() && engine.accounting.deadline().is_none());
        prop_assert!(!engine.known.histories.changed_since(Netns(1), Moment::default(), SOURCE.ip()));
        prop_assert!(engine.status(now).targets.iter().all(|target| target.open_flows == 0 && target.causes.values().all(|counts| counts.stalled == 0)));
    }
}
