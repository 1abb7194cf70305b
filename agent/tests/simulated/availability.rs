//! Aggregated APIs by the apiserver's own test of them.

use hookwatch::{diagnose::Input, model::*};
use serde_json::json;

use crate::{
    agent::{Agent, SECOND, rejected},
    cluster::{CLUSTER_IP, assert_says, healthy, webhook},
};

fn with_api(error: Option<ErrorKind>) -> Cluster {
    let unavailable = |kind| Availability::Unavailable {
        reason: "FailedDiscoveryCheck".into(),
        error: CallError { kind, text: "why".into() },
    };
    let mut api = webhook(
        json!({"name": "v1.example.com", "kind": "aggregated", "failure_policy": null, "timeout_seconds": null}),
    );
    api.availability = Some(error.map_or(Availability::Available, unavailable));
    Cluster { webhooks: vec![api], ..healthy() }
}

#[test]
fn an_api_is_down_from_its_condition_until_that_changes() {
    let mut agent = Agent::watching(with_api(None));
    assert_eq!(agent.status()["targets"][0]["up"], true);
    agent.see(with_api(Some(ErrorKind::BadResponse(Some(503)))));
    agent.wait(7200 * SECOND);
    let down = agent.only("target_down");
    assert_eq!([&down["cause"], &agent.status()["targets"][0]["state"]], ["api_unavailable", "broken"]);
    assert_says(&down, "summary", "(FailedDiscoveryCheck: why)");
    assert_says(&down, "impact", "Terminating");
    assert!(agent.events("incident_closed").is_empty());

    // An API that does not answer says nothing new.
    agent.give(Input::Cluster(with_api(None).into(), CacheFreshness::Stale));
    assert!(agent.events("target_up").is_empty());
    agent.see(with_api(None));
    agent.wait(10 * SECOND);
    assert_eq!(
        [&agent.only("target_up")["cause"], &agent.only("incident_closed")["ended_by"]],
        ["api_unavailable", "answers"]
    );
}

#[test]
fn a_moment_of_it_raises_nothing() {
    let mut agent = Agent::watching(with_api(Some(ErrorKind::NoEndpoints)));
    agent.wait(SECOND);
    agent.see(with_api(None));
    agent.wait(10 * SECOND);
    assert!(agent.events("target_down").is_empty() && agent.events("target_up").is_empty());
}

#[test]
fn the_flow_of_the_apiservers_test_says_more_than_its_timeout() {
    let cluster = with_api(Some(ErrorKind::Timeout));
    let mut agent = Agent::watching(cluster.clone());
    agent.connect(CLUSTER_IP, Phase::SynSent { icmp: None, retransmits: 0 });
    agent.wait(5 * SECOND);
    agent.call(&cluster.webhooks[0], rejected(ErrorKind::ApiUnavailable));
    assert_eq!([&agent.only("target_down")["cause"], &agent.only("call_failed")["cause"]], ["syn_unanswered"; 2]);
}
