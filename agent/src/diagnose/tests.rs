//! The engine under any order of observations.

use std::{
    collections::HashSet,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::model::*;

pub const CLUSTER_IP: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 96, 7, 20)), 443);
pub const BACKEND: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 244, 1, 10)), 8443);
pub const SOURCE: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), 54584);

pub fn working_route(local: bool) -> Route {
    let link = Link { index: 2, name: "eth0".into(), up: true, carrier: true, loopback: false };
    Route::Found(NextHop { link, via: None, source: Some(SOURCE.ip()), local })
}

/// Gives whatever answers its number picks.
struct Fickle(u8);

impl Network for Fickle {
    fn route(&mut self, _: Netns, to: SocketAddr) -> Route {
        [working_route(to.ip() == SOURCE.ip()), Route::Refused(Refusal::Missing), Route::Unknown]
            [usize::from(self.0 % 3)]
        .clone()
    }
    fn interfaces(&mut self, _: Netns) -> Option<Arc<Interfaces>> {
        (self.0 & 4 == 0).then(Arc::default)
    }
    fn neighbour_silent(&mut self, _: Netns, _: u32, _: IpAddr) -> bool {
        self.0 & 8 != 0
    }
    fn tracking(&mut self, _: Netns, source: SocketAddr, _: SocketAddr) -> Tracking {
        [
            Tracking::Entry(Entry { backend: BACKEND, source, replied: self.0 & 16 != 0 }),
            Tracking::Absent,
            Tracking::Unknown,
        ][usize::from(self.0 / 32 % 3)]
    }
    fn conntrack_usage(&mut self, _: Netns) -> Option<Usage> {
        Some(Usage { entries: self.0.into(), max: 200 })
    }
}

fn process(pid: u32) -> Observation {
    let profile = Profile { service_ranges: vec!["10.96.0.0/16".parse().unwrap()], ..Profile::default() };
    Observation::ProcessFound(Process { pid: Pid(pid), name: "kube-apiserver".into(), netns: Netns(pid % 2), profile })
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

fn observation() -> impl Strategy<Value = Observation> {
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
    let phase = prop_oneof![
        3 => (errno(), 0..3u8).prop_map(|(icmp, retransmits)| Phase::SynSent { icmp, retransmits }),
        6 => tcp().prop_map(Phase::Open),
        1 => proptest::sample::select(vec![Phase::Dialling, Phase::NeverSent, Phase::NoPort]),
        1 => (errno(), any::<bool>()).prop_map(|(error, heard)| Phase::NotConnected { error, heard }),
        1 => (tcp(), closer).prop_map(|(tcp, by)| Phase::Closed { tcp, by }),
    ];
    prop_oneof![
        30 => (0..12u64, phase).prop_map(|(key, phase)| Observation::Flow(flow(key, (key % 4) as u16, phase))),
        3 => Just(Observation::Swept),
        2 => (0..3u32).prop_map(process),
        1 => (0..3u32).prop_map(|pid| Observation::ProcessLost(Pid(pid))),
        1 => (0..2u32).prop_map(|netns| Observation::Changed(Netns(netns), Change::Other)),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn each_stall_ends_once_and_nothing_is_left(steps in proptest::collection::vec((observation(), 0..700u64, any::<u8>()), 0..200)) {
        let (mut engine, mut now, mut stalled) = (Engine::new(Thresholds::default(), Vec::new(), Netns(0)), Moment::default(), HashSet::new());
        let ending = (0..3).map(|pid| (Observation::ProcessLost(Pid(pid)), 20_000, 0));
        let mut failed = HashSet::new();
        for (mut observation, pause, mood) in (0..3).map(|pid| (process(pid), 0, 0)).chain(steps).chain(ending) {
            now = now + Duration::from_millis(pause);
            if let Observation::Flow(flow) = &mut observation {
                flow.at = now;
            }
            engine.observe(observation, now, &mut Fickle(mood));
            for Event { kind, details } in engine.poll(now, &mut Fickle(mood)) {
                let Some(number) = details.flow else { continue };
                prop_assert!(details.cause.is_some() && !failed.contains(&number));
                match kind {
                    EventKind::FlowStalled => prop_assert!(stalled.insert(number)),
                    EventKind::FlowRecovered => prop_assert!(stalled.remove(&number)),
                    _ => _ = (stalled.remove(&number), failed.insert(number)),
                }
            }
        }
        prop_assert!(stalled.is_empty() && engine.deadline().is_none() && engine.memory.histories.len() <= 1);
        prop_assert!(engine.status(now).targets.iter().all(|target| target.open_flows == 0 && target.causes.values().all(|counts| counts.stalled == 0)));
    }
}

#[test]
fn failures_to_countless_addresses_are_all_counted_in_bounded_state() {
    let (mut engine, now) = (Engine::new(Thresholds::default(), Vec::new(), Netns(0)), Moment::default());
    engine.observe(process(0), now, &mut Fickle(1));
    for address in 0..20_000 {
        engine.observe(Observation::Flow(flow(u64::from(address) * 3, address, Phase::NeverSent)), now, &mut Fickle(1));
    }
    let events = [engine.poll(now, &mut Fickle(1)), engine.folded(now)].concat();
    let shown = events.iter().filter(|event| event.details.range.is_none() && event.details.cause.is_some());
    assert_eq!((shown.map(|event| event.details.count.unwrap_or(1)).sum::<u64>(), events.len() < 600), (20_000, true));
    let targets = engine.status(now).targets;
    assert_eq!((targets.len(), targets.iter().map(|target| target.failures).sum::<u64>()), (257, 20_000));
}
