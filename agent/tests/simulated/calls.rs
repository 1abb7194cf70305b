//! Which cause a failed call gets, and what its target's state is afterwards.

use hookwatch::model::*;
use serde_json::json;

use crate::{
    agent::{Agent, SECOND, rejected, request_sent},
    cluster::{self, CLUSTER_IP, PODS, TARGET, WEBHOOK, assert_says, healthy, webhook},
};

#[test]
fn an_error_that_says_enough_needs_no_flow() {
    let refused = ErrorKind::Dial { address: Some(PODS[1]), errno: Some(libc::ECONNREFUSED) };
    let table = [
        (ErrorKind::NotTls, "not_tls", "not in TLS"),
        (ErrorKind::Tls(TlsFault::HungUp), "tls_failed", "handshake"),
        (ErrorKind::Certificate(CertificateFault::WrongName), "certificate_invalid", "guard.default.svc"),
        (ErrorKind::BadResponse(Some(404)), "bad_response", "404"),
        (ErrorKind::Dns, "dns_failed", "does not resolve"),
        (ErrorKind::ServiceMissing, "service_missing", TARGET),
        (ErrorKind::NoEndpoints, "no_endpoints", TARGET),
        (ErrorKind::ServiceUnusable, "service_unusable", TARGET),
        (ErrorKind::Proxy, "proxy_intercepts", "HTTPS_PROXY"),
        (ErrorKind::Closed, "reset", "closed the connection"),
        (refused, "refused", "10.244.1.11:8443"),
        (ErrorKind::Other, "unknown", "the apiserver's reason"),
    ];
    for (kind, cause, words) in table {
        let mut agent = Agent::watching(healthy());
        agent.call(&webhook(json!({})), rejected(kind));
        let failed = agent.only("call_failed");
        assert_eq!([&failed["cause"], &failed["target"], &failed["webhooks"][0]["name"]], [cause, TARGET, WEBHOOK]);
        assert_says(&failed, "summary", words);
    }
}

#[test]
fn a_timeout_takes_the_cause_of_the_dial_that_held_it_up() {
    let mut agent = Agent::watching(healthy());
    let call = agent.start_call(&webhook(json!({})));
    agent.connect(CLUSTER_IP, Phase::SynSent { icmp: None, retransmits: 0 });
    agent.wait(10 * SECOND);
    agent.end_call(call, rejected(ErrorKind::Timeout));
    let (stall, failed) = (agent.only("flow_stalled"), agent.only("call_failed"));
    assert_eq!([&stall["cause"], &failed["cause"], &failed["pod"]], ["syn_unanswered", "syn_unanswered", "guard-0"]);
    assert_eq!((&failed["flow"], &failed["elapsed_ms"]), (&stall["flow"], &json!(10_000)));
}

#[test]
fn the_acknowledgement_of_the_close_tells_a_slow_webhook_from_a_dead_network() {
    for (is_acknowledged, cause) in [(true, "slow_response"), (false, "peer_silent")] {
        let mut agent = Agent::watching(healthy());
        agent.wait(SECOND);
        let call = agent.start_call(&webhook(json!({})));
        let flow = agent.connect(CLUSTER_IP, Phase::Open(request_sent()));
        agent.wait(10 * SECOND);
        agent.end_call(call, rejected(ErrorKind::Timeout));
        let long_ago = 10 * SECOND;
        let tcp = Tcp { in_flight: 24, segments_out: 6, ack_age: long_ago, receive_age: long_ago, ..request_sent() };
        agent.advance(flow, Phase::Closed { tcp, by: Closer::Process });
        if is_acknowledged {
            agent.advance(flow, Phase::CloseAcknowledged);
        }
        agent.wait(SECOND);
        assert_eq!(agent.only("flow_stalled")["cause"], "slow_response");
        assert_eq!([&agent.only("flow_failed")["cause"], &agent.only("call_failed")["cause"]], [cause, cause]);
    }
}

#[test]
fn a_close_at_the_timeout_is_no_crash_even_if_the_agent_has_missed_the_stall() {
    for (waited, error, cause) in [(10, ErrorKind::Timeout, "slow_response"), (4, ErrorKind::Closed, "reset")] {
        for by in [Closer::PeerFin, Closer::PeerReset] {
            let mut agent = Agent::watching(healthy());
            agent.wait(SECOND);
            let call = agent.start_call(&webhook(json!({})));
            let flow = agent.connect(CLUSTER_IP, Phase::Open(request_sent()));
            agent.skip(waited * SECOND);
            let tcp = Tcp { send_age: waited * SECOND, receive_age: waited * SECOND, ..request_sent() };
            agent.advance(flow, Phase::Closed { tcp, by });
            agent.end_call(call, rejected(error.clone()));
            agent.wait(SECOND);
            assert_eq!([&agent.only("flow_failed")["cause"], &agent.only("call_failed")["cause"]], [cause, cause]);
        }
    }
}

#[test]
fn the_way_out_of_a_slow_webhook_leaves_the_others_of_its_server_alone() {
    let mut cluster = healthy();
    cluster.webhooks.push(webhook(json!({"name": "quick.example.com", "configuration": "quick"})));
    let rule = json!({"apiGroups": [""], "operations": ["CREATE"], "resources": ["pods"]});
    cluster.webhooks.iter_mut().for_each(|it| it.position = Some(0));
    cluster.webhooks.iter_mut().for_each(|it| it.scope.rules = vec![serde_json::from_value(rule.clone()).unwrap()]);
    let mut agent = Agent::watching(cluster);
    agent.wait(SECOND);
    let call = agent.start_call(&webhook(json!({})));
    let flow = agent.connect(CLUSTER_IP, Phase::Open(request_sent()));
    agent.wait(10 * SECOND);
    agent.end_call(call, rejected(ErrorKind::Timeout));
    let tcp = Tcp { in_flight: 24, segments_out: 6, ack_age: 10 * SECOND, receive_age: 10 * SECOND, ..request_sent() };
    agent.advance(flow, Phase::Closed { tcp, by: Closer::Process });
    agent.advance(flow, Phase::CloseAcknowledged);
    agent.wait(SECOND);
    for verdict in ["flow_stalled", "flow_failed", "call_failed"].map(|kind| agent.only(kind)) {
        let command = verdict["workaround"]["command"].to_string();
        assert!(command.contains(WEBHOOK) && !verdict.to_string().contains("quick"), "{verdict}");
    }
}

#[test]
fn a_fault_of_the_network_says_what_each_webhook_of_the_server_does() {
    let mut cluster = healthy();
    cluster.webhooks.push(webhook(json!({"name": "inject.example.com", "failure_policy": "Ignore"})));
    let mut agent = Agent::watching(cluster);
    agent.connect(CLUSTER_IP, Phase::Refused);
    agent.wait(SECOND);
    assert_eq!(
        agent.only("flow_failed")["impact"],
        "When calls fail, matching requests are admitted unchecked (inject.example.com); matching requests are rejected (guard.example.com)"
    );
}

#[test]
fn a_timeout_with_no_flow_is_explained_by_the_cluster_or_not_at_all() {
    for (cluster, cause) in [(healthy(), "unknown"), (cluster::with_pods(0), "no_endpoints")] {
        let mut agent = Agent::watching(cluster);
        agent.call(&webhook(json!({})), rejected(ErrorKind::Timeout));
        agent.wait(SECOND);
        assert_eq!(agent.only("call_failed")["cause"], cause);
    }
}

#[test]
fn a_caller_who_hangs_up_is_no_failure() {
    let mut agent = Agent::watching(healthy());
    agent.call(&webhook(json!({})), CallResult::Cancelled);
    let row = &agent.status()["targets"][0];
    assert_eq!((&row["state"], &row["calls"][0]["outcomes"]), (&json!("idle"), &json!({"cancelled": 1})));
    assert!(agent.events("call_failed").is_empty() && agent.events("incident_opened").is_empty());
}

#[test]
fn a_target_is_failing_then_degraded_then_ok() {
    let mut agent = Agent::watching(healthy());
    let mut state_after = |pause, result| {
        agent.wait(pause);
        agent.call(&webhook(json!({})), result);
        agent.status()["targets"][0]["state"].clone()
    };
    assert_eq!(state_after(SECOND, CallResult::Answered), "ok");
    assert_eq!(state_after(SECOND, rejected(ErrorKind::NotTls)), "failing");
    assert_eq!(state_after(SECOND, CallResult::Answered), "degraded");
    assert_eq!(state_after(SECOND, rejected(ErrorKind::NotTls)), "degraded");
    assert_eq!(state_after(10 * SECOND, rejected(ErrorKind::NotTls)), "failing");
    assert_eq!(state_after(200 * SECOND, CallResult::Answered), "ok");
    assert_eq!(state_after(SECOND, rejected(ErrorKind::NotTls)), "failing");
}

#[test]
fn the_histogram_places_a_slow_call_within_a_fifth() {
    for took in [520, 1010, 3000, 3004, 10_001, 20_500, 30_002] {
        let mut durations = CallDurations::default();
        durations.add(std::time::Duration::from_millis(took));
        let at = durations.buckets_for(&CallDurations::FINE_MS).iter().position(|count| *count == 1).unwrap();
        assert!(CallDurations::FINE_MS[at] * 5 <= took * 6 && CallDurations::FINE_MS[at - 1] * 6 >= took * 5, "{took}");
    }
}

#[test]
fn webhooks_beyond_the_first_512_count_under_other_and_idle_ones_keep_their_counts() {
    let mut agent = Agent::start(cluster::apiserver());
    for number in 0..600 {
        agent.call(&webhook(json!({"name": format!("w{number}.example.com")})), CallResult::Answered);
        agent.skip(SECOND);
    }
    let status: Status = serde_json::from_value(agent.status()).unwrap();
    let counts = Vec::from_iter(status.targets.into_iter().flat_map(|row| row.calls));
    let of = |name| counts.iter().find(|own| own.webhook == name).map(|own| own.outcomes[&Outcome::Answered]);
    assert_eq!((of("w0.example.com"), of("other")), (Some(1), Some(88)));
}
