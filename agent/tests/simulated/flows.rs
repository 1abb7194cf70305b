//! When a connection counts as stalled, and what its close then shows.

use hookwatch::{diagnose::Input, model::*};
use serde_json::json;

use crate::{
    agent::{Agent, SECOND, request_sent},
    cluster::{self, CLUSTER_IP, PODS, healthy, webhook},
};

#[test]
fn failures_to_countless_addresses_are_all_counted_in_bounded_state() {
    let mut agent = Agent::start(cluster::apiserver());
    for number in 0..20_000u16 {
        let [high, low] = number.to_be_bytes();
        agent.connect(([10, 96, high, low], 443).into(), Phase::NeverSent);
    }
    agent.give(Input::Stopping);
    let folded: u64 = agent.events("suppressed").iter().map(|event| event["count"].as_u64().unwrap()).sum();
    assert_eq!(agent.events("flow_failed").len() as u64 + folded, 20_000);
    assert!(agent.recorded.records.len() < 900);
    let targets = agent.status()["targets"].as_array().unwrap().clone();
    assert_eq!((targets.len(), targets.iter().map(|row| row["failures"].as_u64().unwrap()).sum()), (257, 20_000u64));
}

#[test]
fn a_write_is_taken_for_a_call_unless_the_uprobes_show_none() {
    type Row = (&'static str, fn(&mut Agent), usize);
    let table: [Row; 3] = [
        ("none is outstanding", |_| {}, 0),
        ("one is outstanding", |agent| drop(agent.start_call(&webhook(json!({})))), 1),
        ("the uprobes came off", |agent| agent.report(CallStep::Watching(Vec::new())), 1),
    ];
    for (name, prepare, stalls) in table {
        let mut agent = Agent::watching(healthy());
        agent.call(&webhook(json!({})), CallResult::Answered);
        prepare(&mut agent);
        agent.connect(CLUSTER_IP, Phase::Open(request_sent()));
        agent.wait(2 * SECOND);
        assert_eq!(agent.events("flow_stalled").len(), stalls, "{name}");
    }
}

#[test]
fn only_a_late_sample_of_an_unacknowledged_close_makes_the_peer_silent() {
    for (later, cause) in [(Phase::CloseAcknowledged, "slow_response"), (Phase::ClosePending, "peer_silent")] {
        let mut agent = Agent::watching(healthy());
        agent.report(CallStep::Watching(Vec::new()));
        let flow = agent.connect(CLUSTER_IP, Phase::Open(request_sent()));
        agent.wait(2 * SECOND);
        let tcp =
            Tcp { in_flight: 24, segments_out: 6, ack_age: 2 * SECOND, receive_age: 2 * SECOND, ..request_sent() };
        agent.advance(flow, Phase::Closed { tcp, by: Closer::Process });
        agent.skip(SECOND / 20);
        agent.advance(flow, Phase::ClosePending);
        // The agent does not run between its first sample of the close and the end of that pass.
        agent.skip(SECOND / 3);
        agent.give(Input::Sampled);
        agent.advance(flow, later);
        assert_eq!(agent.only("flow_failed")["cause"], cause);
    }
}

#[test]
fn another_backend_is_said_to_answer_only_if_a_call_was_answered() {
    for is_answered in [true, false] {
        let mut apiserver = cluster::apiserver();
        apiserver.profile.dials_pods = true;
        let (mut agent, webhook) = (Agent::start(apiserver), webhook(json!({})));
        agent.see(healthy());
        agent.start_call(&webhook);
        agent.connect(PODS[1], Phase::Open(request_sent()));
        agent.wait(SECOND / 4);
        // By its counters, this may be an answer, or a slow handshake that ends with session tickets.
        let call = agent.start_call(&webhook);
        agent
            .connect(PODS[0], Phase::Open(Tcp { received: 2600, segments_in: 4, spoke_last: false, ..request_sent() }));
        if is_answered {
            agent.end_call(call, CallResult::Answered);
        }
        agent.wait(2 * SECOND);
        let stall = &agent.events("flow_stalled")[0];
        assert_eq!(stall.to_string().contains("others_answer"), is_answered, "{stall}");
    }
}

#[test]
fn an_address_whose_name_becomes_known_joins_the_row_of_that_name() {
    let mut agent = Agent::start(cluster::apiserver());
    agent.connect(CLUSTER_IP, Phase::NeverSent);
    agent.connect(CLUSTER_IP, Phase::Open(request_sent()));
    agent.see(healthy());
    let rows = agent.status()["targets"].take();
    assert_eq!((rows.as_array().unwrap().len(), &rows[0]["target"]), (1, &json!(cluster::TARGET)));
    assert_eq!([&rows[0]["failures"], &rows[0]["open_flows"]], [1, 1]);
}

#[test]
fn an_aggregated_api_is_degraded_once_it_answers_again_and_then_ok() {
    let mut cluster = healthy();
    cluster.webhooks = vec![webhook(json!({"kind": "aggregated", "failure_policy": null, "timeout_seconds": null}))];
    let mut agent = Agent::watching(cluster);
    let dead = agent.connect(CLUSTER_IP, Phase::Open(Tcp { in_flight: 900, ..request_sent() }));
    agent.wait(5 * SECOND);
    agent.advance(dead, Phase::Closed { tcp: Tcp { in_flight: 900, ..request_sent() }, by: Closer::Process });
    agent.wait(SECOND);
    let state = |agent: &Agent| agent.status()["targets"][0]["state"].take();
    assert_eq!(state(&agent), "failing");
    let fresh = agent.connect(CLUSTER_IP, Phase::Open(request_sent()));
    for request in 1..=66 {
        agent.wait(3 * SECOND);
        agent.advance(fresh, Phase::Open(Tcp { received: 2100 + 500 * request, ..request_sent() }));
        assert!(state(&agent) != "failing", "after {request} requests");
    }
    assert_eq!(state(&agent), "ok");
}

#[test]
fn an_aggregated_api_gets_five_seconds_also_where_the_agent_has_no_names() {
    let mut agent = Agent::start(cluster::apiserver());
    let server = json!({"url": {"host": CLUSTER_IP.ip(), "port": CLUSTER_IP.port()}});
    let api = webhook(json!({"kind": "aggregated", "failure_policy": null, "timeout_seconds": null, "client": server}));
    agent.wait(SECOND);
    let call = agent.start_call(&api);
    let flow = agent.connect(CLUSTER_IP, Phase::Open(request_sent()));
    agent.send(&call, CLUSTER_IP, Some(flow));
    agent.wait(4 * SECOND);
    assert_eq!(agent.events("flow_stalled").len(), 0);
    agent.wait(2 * SECOND);
    assert_eq!(agent.only("flow_stalled")["cause"], "slow_response");
}

#[test]
fn among_many_flows_a_stall_is_sampled_seldom_and_is_neither_lost_nor_kept() {
    const FLOWS: usize = 300;
    let mut agent = Agent::watching(healthy());
    agent.report(CallStep::Watching(Vec::new()));
    let flows = [(); FLOWS].map(|()| agent.connect(CLUSTER_IP, Phase::Open(request_sent())));
    let stalled = |agent: &Agent| agent.status()["targets"][0]["causes"]["slow_response"]["stalled"].clone();
    agent.wait(2 * SECOND);
    agent.flows_sampled = 0;
    agent.wait(10 * SECOND);
    assert!((4 * FLOWS..=6 * FLOWS).contains(&agent.flows_sampled), "{}", agent.flows_sampled);
    assert_eq!((stalled(&agent), agent.events("flow_failed").len()), (json!(FLOWS), 0));

    // It has left the kernel's table, and the report of its end was lost.
    agent.open_flows.remove(&flows[0]);
    agent.wait(4 * SECOND);
    assert_eq!(stalled(&agent), FLOWS - 1);
}
