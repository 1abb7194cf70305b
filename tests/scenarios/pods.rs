//! Each call is counted for the pod that it reached, and denials for their webhook.

use hookwatch_lab::{
    Agent, Cluster, Family, Hook,
    agent::sum_of_series,
    callers::Callers,
    hook::{Ask, Behaviour, Tls},
    third_party::opa,
    until, unwrapped,
};
use serde_json::json;

use crate::calls::{accounts_for, with_and_without_names};

#[test]
fn one_replica_answers_500_and_each_pods_count_is_its_own() {
    let cluster = Cluster::shared();
    let mut hook = Hook::deploy_with(&cluster, Family::V4, Tls::GO, &json!({"timeoutSeconds": 10}));
    let bad = hook.replica(&cluster, 11, Behaviour::Error500);
    hook.set_endpoints(&cluster, &[10, 11]);
    let agents = with_and_without_names(&cluster);
    agents[0].await_names(&hook.target());
    // Slow calls need many connections, which then spread over both pods.
    let callers = Callers::start(&hook, 20, Ask::sleep(200));
    callers.await_passed(100);
    callers.await_failed(30);
    agents[0].first(|event| event.is("call_failed") && event.text("fix").contains("Only this pod fails"));
    let failed = callers.stop();

    let posted = |log: String| log.matches("posted").count() as u64;
    let (answered, rejected) = (posted(hook.server.as_ref().unwrap().log()), posted(bad.log()));
    assert_eq!(rejected, failed);
    let address = |pod| format!("{}:{}", Family::V4.pod(pod), hook.backend.port());
    for (agent, [good, bad]) in
        agents.iter().zip([["guard-1-10", "guard-1-11"].map(String::from), [10, 11].map(address)])
    {
        accounts_for(agent, &hook, failed, "bad_response");
        agent.await_metric("backend_calls_total", &[&good], answered);
        agent.await_metric("backend_calls_total", &[&bad, "rejected"], rejected);
        assert!(agent.metric("backend_call_seconds_total", &[&good]) >= answered / 5);
        assert!(agent.matching(|event| event.is("call_failed")).iter().all(|event| event["backend"] == address(11)));
        let status = unwrapped(&agent.place.text(&["status"]));
        assert!(status.contains(&format!("{bad} failing")) && status.contains(&format!("{good} ok")), "{status}");
    }
}

#[test]
fn a_connection_older_than_the_agent_is_tied_to_its_call_with_no_kubeconfig() {
    let cluster = Cluster::shared();
    let hooks = [(); 2].map(|()| Hook::deploy_with(&cluster, Family::V4, Tls::GO, &json!({"timeoutSeconds": 4})));
    hooks.iter().for_each(|hook| drop(hook.call()));
    let agent = Agent::start(&cluster.net, &[]);
    hooks.iter().for_each(|hook| hook.behave(Behaviour::HangAfterHeaders));
    let _calls = hooks.each_ref().map(|hook| hook.start_call(Ask::default()));
    for hook in &hooks {
        let failed = accounts_for(&agent, hook, 1, "slow_response");
        assert!(failed.is_to(hook.cluster_ip) && failed["backend"] == hook.backend.to_string(), "{failed}");
    }
}

#[test]
fn opas_denials_are_counted_by_their_code() {
    let cluster = Cluster::shared();
    let mut hook = Hook::deploy_with(&cluster, Family::V4, Tls::GO, &json!({"timeoutSeconds": 10}));
    hook.server = None;
    // The request's `answer` is the code that it is denied with.
    let policy = r#"
        code := to_number(input.request.object.data.answer)
        main := {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview",
            "response": {"uid": input.request.uid, "allowed": code == 0, "status": {"code": code}}}"#;
    let _opa = opa(&cluster.net, hook.backend, &hook.certificate, policy);
    let agent = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]);
    for code in [0, 403, 403, 500, 500, 503] {
        assert_eq!(hook.caller()(Ask { answer_bytes: code, ..Ask::default() }).is_ok(), code == 0);
    }
    agent.await_metric("calls_total", &[&hook.webhook(), "answered"], 6);
    for (ours, theirs, count) in [("4xx", "rejection_code=\"4", 2), ("5xx", "rejection_code=\"5", 3)] {
        assert_eq!(agent.metric("denials_total", &[&hook.webhook(), ours]), count);
        let name = "apiserver_admission_webhook_rejection_count";
        until("the apiserver's count", || {
            sum_of_series(&cluster.api.get("/metrics").body, name, &[theirs]) == Some(count)
        });
    }
    let status = unwrapped(&agent.place.text(&["status"]));
    assert!(status.contains("5 of 6 requests denied, 3 with a 5xx code"), "{status}");
    agent.assert_no_false_alarm();
}
