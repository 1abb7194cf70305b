//! Storms of events, which are folded into counts.

use hookwatch::{diagnose::Input, model::*};
use serde_json::json;

use crate::{
    agent::{Agent, SECOND, rejected},
    cluster::{CLUSTER_IP, TARGET, healthy, webhook},
};

/// How many events of a kind were shown, and how many folded.
fn shown_and_folded(agent: &mut Agent, kind: &str) -> (usize, u64) {
    agent.give(Input::Stopping);
    let counts = agent.events("suppressed").into_iter().filter(|event| event["folded"] == kind);
    (agent.events(kind).len(), counts.map(|event| event["count"].as_u64().unwrap()).sum())
}

#[test]
fn ten_are_shown_and_the_rest_are_counted() {
    let mut agent = Agent::watching(healthy());
    for _ in 0..500 {
        agent.connect(CLUSTER_IP, Phase::Refused);
        agent.call(&webhook(json!({})), rejected(ErrorKind::NotTls));
        agent.wait(SECOND / 100);
    }
    assert_eq!(shown_and_folded(&mut agent, "call_failed"), (10, 490));
    assert_eq!(shown_and_folded(&mut agent, "flow_failed"), (10, 490));
    assert!(agent.events("suppressed").iter().all(|event| event["target"] == TARGET));
    let status = agent.status();
    let row = &status["targets"][0];
    assert_eq!(
        [&row["failures"], &row["calls"][0]["outcomes"]["rejected"], &status["incidents"][0]["rejected"]],
        [500; 3]
    );
}

#[test]
fn a_new_cause_or_webhook_is_shown_in_a_storm() {
    let mut agent = Agent::watching(healthy());
    (0..50).for_each(|_| agent.call(&webhook(json!({})), rejected(ErrorKind::NotTls)));
    agent.call(&webhook(json!({})), rejected(ErrorKind::Tls(TlsFault::HungUp)));
    agent.call(&webhook(json!({"name": "other.example.com"})), rejected(ErrorKind::NotTls));
    assert_eq!(shown_and_folded(&mut agent, "call_failed"), (12, 40));
}

#[test]
fn a_young_storm_is_over_after_ten_quiet_seconds() {
    let mut agent = Agent::watching(healthy());
    for _ in 0..2 {
        (0..15).for_each(|_| agent.call(&webhook(json!({})), rejected(ErrorKind::NotTls)));
        agent.wait(10 * SECOND);
    }
    assert_eq!(shown_and_folded(&mut agent, "call_failed"), (20, 10));
}

#[test]
fn the_end_of_a_stall_is_shown_only_if_its_start_was() {
    let mut agent = Agent::watching(healthy());
    let silent = Phase::SynSent { icmp: None, retransmits: 0 };
    let flows = Vec::from_iter((0..30).map(|_| agent.connect(CLUSTER_IP, silent)));
    agent.wait(SECOND);
    assert_eq!(agent.status()["targets"][0]["causes"]["syn_unanswered"]["stalled"], 30);
    flows.into_iter().rev().for_each(|flow| agent.advance(flow, Phase::NotConnected { error: None }));
    assert_eq!(shown_and_folded(&mut agent, "flow_stalled"), (10, 20));
    assert_eq!(shown_and_folded(&mut agent, "flow_failed"), (10, 20));
    let numbers = |kind| Vec::from_iter(agent.events(kind).iter().map(|event| event["flow"].as_u64().unwrap()));
    assert_eq!(numbers("flow_stalled"), Vec::from_iter(numbers("flow_failed").into_iter().rev()));
}

/// Each is on a port of its own, fails once, and is then deleted.
fn fail_many_webhooks(agent: &mut Agent) {
    for port in 20_000..21_100 {
        let client = json!({"url": {"host": "10.96.0.9", "port": port}});
        let short_lived = webhook(json!({"name": format!("w{port}.example.com"), "client": client}));
        agent.connect(([10, 96, 0, 9], port).into(), Phase::Refused);
        agent.call(&short_lived, rejected(ErrorKind::NotTls));
    }
}

fn assert_first_failure_is_reported(agent: &mut Agent) {
    agent.connect(CLUSTER_IP, Phase::Refused);
    agent.call(&webhook(json!({})), rejected(ErrorKind::NotTls));
    assert_eq!(agent.events("flow_failed").last().unwrap()["dst"], CLUSTER_IP.to_string());
    assert_eq!(agent.events("call_failed").last().unwrap()["service"], TARGET);
}

#[test]
fn deleted_webhooks_leave_room_for_the_first_failure_of_a_live_one() {
    let mut agent = Agent::watching(healthy());
    fail_many_webhooks(&mut agent);
    agent.wait(7 * SECOND);
    assert_first_failure_is_reported(&mut agent);
    assert_eq!(agent.events("incident_opened").last().unwrap()["target"], TARGET);
}

#[test]
fn with_no_kubeconfig_there_is_room_again_after_ten_seconds() {
    let mut agent = Agent::start(crate::cluster::apiserver());
    fail_many_webhooks(&mut agent);
    agent.wait(11 * SECOND);
    assert_first_failure_is_reported(&mut agent);
}
