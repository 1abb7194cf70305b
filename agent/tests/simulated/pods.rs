//! Each call is counted for its pod, and a pod is blamed only if its siblings work.

use std::net::SocketAddr;

use hookwatch::model::*;
use serde_json::{Value, json};

use crate::{
    agent::{Agent, SECOND, rejected, request_sent},
    cluster::{CLUSTER_IP, PODS, assert_says, healthy, webhook},
};

fn call(agent: &mut Agent, to: SocketAddr, result: CallResult) {
    agent.wait(SECOND / 10);
    let call = agent.start_call(&webhook(json!({})));
    agent.send(&call, to, None);
    agent.end_call(call, result);
}

fn error_page() -> CallResult {
    rejected(ErrorKind::BadResponse(Some(500)))
}

fn blames_the_pod(event: &Value) -> bool {
    event["evidence"].to_string().contains("others_answer")
}

#[test]
fn one_pod_fails_and_its_sibling_works() {
    let mut agent = Agent::watching(healthy());
    for _ in 0..2 {
        // Conntrack says that the ClusterIP leads to the first pod.
        call(&mut agent, CLUSTER_IP, error_page());
        call(&mut agent, PODS[1], CallResult::Answered);
    }
    let [first, second] = &agent.events("call_failed")[..] else { panic!() };
    assert_eq!([&first["pod"], &first["backend"]], ["guard-0", "10.244.1.10:8443"]);
    assert!(!blames_the_pod(first) && blames_the_pod(second));
    assert_says(second, "fix", "kubectl -n default logs guard-0");
    let pods = &agent.status()["targets"][0]["backends"];
    assert_eq!([&pods[0]["state"], &pods[1]["state"], &pods[1]["name"]], ["failing", "ok", "guard-1"]);
    assert_eq!(pods[0]["outcomes"], json!({"rejected": 2}));
}

#[test]
fn no_pod_is_blamed_when_each_fails_at_times() {
    let mut agent = Agent::watching(healthy());
    for (pod, result) in [(1, error_page()), (0, error_page()), (1, CallResult::Answered), (0, error_page())] {
        call(&mut agent, PODS[pod], result);
    }
    assert!(!agent.events("call_failed").iter().any(blames_the_pod));
}

#[test]
fn a_call_takes_the_verdict_on_its_own_connection() {
    let mut agent = Agent::watching(healthy());
    let call = agent.start_call(&webhook(json!({})));
    agent.connect(PODS[0], Phase::SynSent { icmp: None, retransmits: 0 });
    agent.wait(SECOND / 2);
    let own = agent.connect(PODS[1], Phase::Open(request_sent()));
    agent.send(&call, PODS[1], Some(own));
    agent.wait(10 * SECOND);
    agent.end_call(call, rejected(ErrorKind::Timeout));
    agent.wait(SECOND);
    let failed = agent.only("call_failed");
    assert_eq!([&failed["cause"], &failed["pod"]], ["slow_response", "guard-1"]);
}

#[test]
fn a_denial_is_an_answer_and_is_counted_by_its_code() {
    let mut agent = Agent::watching(healthy());
    for code in [DenialCode::ClientError, DenialCode::ServerError, DenialCode::ServerError] {
        call(&mut agent, PODS[0], CallResult::Denied(code));
    }
    let row = &agent.status()["targets"][0];
    assert_eq!(
        [&row["calls"][0]["denials"], &row["calls"][0]["outcomes"]],
        [&json!({"4xx": 1, "5xx": 2}), &json!({"answered": 3})]
    );
    assert_eq!((&row["state"], &row["recent"]["denied_5xx"]), (&json!("ok"), &json!(2)));
}
