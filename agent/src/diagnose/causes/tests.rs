//! The rules on made-up cases: those that the lab cannot stage, and those where the
//! evidence must not be over-read.

use std::time::Duration;

use super::judge;
use crate::{
    diagnose::{
        lookup::{Failure, Observer, Origin, Path},
        watch::tests::{BACKEND, CLUSTER_IP, SOURCE, working_route},
    },
    model::*,
};

struct Case {
    failure: Failure,
    path: Path,
}

/// A watched SYN to a ClusterIP that was translated and left.
fn silent_syn() -> Case {
    let mut path = Origin::default().path_to(CLUSTER_IP);
    path.source = Some(SOURCE);
    path.routing = Some(ServiceRouting::Unknown);
    path.facts.route = working_route(false);
    path.facts.tracking = Tracking::Entry(Entry { backend: BACKEND, source: SOURCE, syn_answered: false });
    Case { failure: Failure::new(Symptom::SynSilent, Observer::Bpf), path }
}

fn untracked(case: &mut Case, entries: u32) {
    (case.path.facts.tracking, case.path.facts.usage) = (Tracking::Absent, Some(Usage { entries, max: 262_144 }));
}

fn dropped(case: &mut Case, reason: Option<&str>) {
    case.path.dropped = Some(Dropped {
        at: Moment::default(),
        direction: Direction::Outbound,
        reason: reason.map(Into::into),
        remote: Some(CLUSTER_IP),
        mark: 0,
        layer: Layer::Inner,
    });
}

fn unacknowledged(case: &mut Case, tcp: Tcp) {
    (case.failure.symptom, case.failure.tcp) =
        (Symptom::Unacknowledged, Some(Tcp { mss: 8948, path_mtu: 9000, window: 65_000, ..tcp }));
}

#[test]
fn the_evidence_decides() {
    type Row = (&'static str, fn(&mut Case), Cause);
    let table: &[Row] = &[
        ("as it is", |_| {}, Cause::SynUnanswered),
        (
            "conntrack is full",
            |case| _ = (untracked(case, 262_144), dropped(case, Some("NETFILTER_DROP"))),
            Cause::ConntrackFull,
        ),
        (
            "conntrack is full, on a kernel with no reasons",
            |case| _ = (untracked(case, 262_100), dropped(case, None)),
            Cause::ConntrackFull,
        ),
        (
            "conntrack is only busy",
            |case| _ = (untracked(case, 200_000), dropped(case, Some("NETFILTER_DROP"))),
            Cause::DroppedLocally,
        ),
        (
            "conntrack is full, and tc dropped it",
            |case| _ = (untracked(case, 262_144), dropped(case, Some("TC_EGRESS"))),
            Cause::DroppedLocally,
        ),
        ("nothing is tracked", |case| untracked(case, 0), Cause::NoServiceRule),
        (
            "the range is announced",
            |case| _ = (untracked(case, 0), case.path.routing = Some(ServiceRouting::Routed)),
            Cause::SynUnanswered,
        ),
        ("conntrack cannot be read", |case| case.path.facts.tracking = Tracking::Unknown, Cause::Unknown),
        (
            "adopted, with no entry",
            |case| _ = (untracked(case, 50), case.failure.observer = Observer::Nobody),
            Cause::Unknown,
        ),
        (
            "IPVS with no conntrack",
            |case| _ = (untracked(case, 50), case.path.facts.route = working_route(true)),
            Cause::Unknown,
        ),
        (
            "the answer reached conntrack",
            |case| {
                case.failure.observer = Observer::Nobody;
                case.path.facts.tracking =
                    Tracking::Entry(Entry { backend: BACKEND, source: SOURCE, syn_answered: true })
            },
            Cause::DroppedLocally,
        ),
        ("refused with a route", |case| case.failure.symptom = Symptom::NeverSent, Cause::DeniedLocally),
        (
            "the route has come back since",
            |case| (case.failure.symptom, case.failure.overtaken) = (Symptom::NeverSent, true),
            Cause::Unknown,
        ),
        (
            "routes cannot be read",
            |case| (case.failure.symptom, case.path.facts.route) = (Symptom::NeverSent, Route::Unknown),
            Cause::Unknown,
        ),
        (
            "a whole hello vanishes from a jumbo link",
            |case| unacknowledged(case, Tcp { in_flight: 1524, ..Tcp::default() }),
            Cause::MtuBlackhole,
        ),
        (
            "the same size has passed before",
            |case| unacknowledged(case, Tcp { in_flight: 1524, acked: 3000, ..Tcp::default() }),
            Cause::PeerSilent,
        ),
        (
            "the peer was last heard long before",
            |case| unacknowledged(case, Tcp { in_flight: 1524, ack_age: Duration::from_secs(9), ..Tcp::default() }),
            Cause::PeerSilent,
        ),
        (
            "a small packet is missing",
            |case| {
                (case.failure.symptom, case.failure.tcp) =
                    (Symptom::Gap, Some(Tcp { missing: 80, mss: 1448, ..Tcp::default() }))
            },
            Cause::Unknown,
        ),
    ];
    for (name, change, expected) in table {
        let mut case = silent_syn();
        change(&mut case);
        assert_eq!(judge(&case.failure, &case.path).cause, *expected, "{name}");
    }
}
