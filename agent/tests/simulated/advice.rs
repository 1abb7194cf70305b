//! The fix and the way out, from the facts about a webhook and its pods.

use hookwatch::model::*;
use serde_json::{Value, json};

use crate::{
    agent::{Agent, SECOND, rejected},
    cluster::{self, PODS, assert_says, healthy, webhook},
};

fn rules(resource: &str) -> Value {
    json!([{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": [resource]}])
}

/// A webhook for new objects of one kind, as the API has listed it.
fn called_for(resource: &str) -> Webhook {
    webhook(json!({"position": 1, "scope": {"rules": rules(resource)}}))
}

fn with_pods(mut cluster: Cluster, pods: Vec<Pod>) -> Cluster {
    let (name, service) = cluster.services.iter_mut().next().unwrap();
    service.as_mut().unwrap().selector = one_label("app", "guard");
    cluster.pods.insert(name.clone(), pods);
    cluster
}

fn pod(number: usize) -> Pod {
    Pod {
        name: format!("guard-{number}"),
        labels: one_label("app", "guard"),
        owner: Some("deployment/guard".into()),
        ..Pod::default()
    }
}

fn call(agent: &mut Agent, webhook: &Webhook, pod: usize, result: CallResult) {
    agent.wait(SECOND / 10);
    let call = agent.start_call(webhook);
    agent.send(&call, PODS[pod], None);
    agent.end_call(call, result);
}

/// The verdict on one call to the first pod.
fn verdict(cluster: Cluster, error: ErrorKind) -> Value {
    let (called, mut agent) = (cluster.webhooks[0].clone(), Agent::watching(cluster));
    call(&mut agent, &called, 0, rejected(error));
    agent.wait(SECOND);
    agent.only("call_failed")
}

fn refused() -> ErrorKind {
    ErrorKind::Dial { address: Some(PODS[0]), errno: Some(libc::ECONNREFUSED) }
}

#[test]
fn what_is_blocked_is_said_in_words() {
    let by_name = |operator| json!({"matchExpressions": [{"key": NAMESPACE_NAME_LABEL, "operator": operator, "values": ["a", "b"]}]});
    let everything = json!([{"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["*"], "resources": ["*"]}]);
    let table = [
        (json!({"rules": rules("pods")}), "CREATE of pods, in all namespaces"),
        (json!({"rules": rules("pods"), "namespaces": by_name("NotIn")}), "CREATE of pods, in all namespaces but a, b"),
        (
            json!({"rules": everything, "namespaces": by_name("In")}),
            "every write of all resources, in the namespaces a, b",
        ),
        (
            json!({"rules": rules("pods"), "conditional": true}),
            "CREATE of pods, in all namespaces, where its matchConditions hold",
        ),
    ];
    for (scope, words) in table {
        let cluster = Cluster { webhooks: vec![webhook(json!({"scope": scope}))], ..healthy() };
        assert_eq!(verdict(cluster, ErrorKind::NotTls)["blocked"], words);
    }
}

#[test]
fn the_remedy_depends_on_the_fault() {
    let table = [
        (ErrorKind::NotTls, &["failurePolicy"][..]),
        (ErrorKind::Timeout, &["failurePolicy", "timeoutSeconds"]),
        (ErrorKind::UnusableAnswer(AnswerFault::PatchDoesNotApply), &["objectSelector"]),
    ];
    for (error, changed) in table {
        let workaround = &verdict(Cluster { webhooks: vec![called_for("secrets")], ..healthy() }, error)["workaround"];
        for member in ["failurePolicy", "timeoutSeconds", "objectSelector", "namespaceSelector"] {
            let has_it = |command: &str| workaround[command].as_str().unwrap().contains(&format!(r#""{member}":"#));
            assert_eq!([has_it("command"), has_it("undo")], [changed.contains(&member); 2], "{workaround}");
        }
    }
}

#[test]
fn outside_text_is_quoted_in_a_command() {
    let mut hostile = called_for("secrets");
    hostile.id.configuration = Some("it's; $(reboot)".into());
    let failed = verdict(Cluster { webhooks: vec![hostile], ..healthy() }, ErrorKind::NotTls);
    assert_says(&failed["workaround"], "command", r"validatingwebhookconfiguration 'it'\''s; $(reboot)' --type=json");
}

#[test]
fn with_no_kubeconfig_the_verdict_says_where_a_workaround_is_to_be_had() {
    let mut agent = Agent::start(cluster::apiserver());
    agent.call(&webhook(json!({})), rejected(ErrorKind::NotTls));
    assert!(agent.only("call_failed")["workaround"].is_null());
    assert_says(&agent.only("call_failed"), "workaround_note", "hookwatch bypass");
}

#[test]
fn only_a_webhook_that_fails_closed_on_its_own_pods_is_in_a_deadlock() {
    let mut fails_open = called_for("pods");
    fails_open.id.failure_policy = Some(FailurePolicy::Ignore);
    let starting = Pod { state: PodState::NotReady, ..pod(0) };
    let table = [
        (called_for("pods"), vec![], true),
        (called_for("pods"), vec![starting], false),
        (called_for("secrets"), vec![], false),
        (fails_open, vec![], false),
    ];
    for (webhook, pods, is_deadlocked) in table {
        let cluster = with_pods(Cluster { webhooks: vec![webhook], ..cluster::with_pods(0) }, pods);
        let failed = verdict(cluster, ErrorKind::NoEndpoints);
        assert_eq!(failed["summary"].to_string().contains("own pods"), is_deadlocked, "{failed}");
        assert!(!is_deadlocked || failed["workaround"]["command"].to_string().contains("Ignore"), "{failed}");
    }
}

#[test]
fn the_pod_that_failed_changes_the_fix() {
    let now = Agent::start(cluster::apiserver()).time();
    let sidecar = |exempt_ports| {
        Some(Sidecar { container: "linkerd-proxy".into(), annotation: "skip-ports".into(), exempt_ports })
    };
    let hangs_up = || ErrorKind::Tls(TlsFault::HungUp);
    let table = [
        (Pod { is_terminating: true, ..pod(0) }, ErrorKind::Closed, "drain"),
        (Pod { started: Some(now), ..pod(0) }, refused(), "Wait a few seconds"),
        (Pod { started: Some(now - 100 * SECOND), ..pod(0) }, refused(), "Check that the webhook is running"),
        (
            Pod { restarts: 3, last_exit: Some("OOMKilled".into()), ..pod(0) },
            ErrorKind::Closed,
            "Raise its memory limit",
        ),
        (Pod { ports: [9443].into(), ..pod(0) }, refused(), "targetPort 9443"),
        (Pod { sidecar: sidecar(vec![80]), ..pod(0) }, hangs_up(), "`skip-ports: \"80,8443\"`"),
        (Pod { sidecar: sidecar(vec![8443]), ..pod(0) }, hangs_up(), "See whether it"),
    ];
    for (failing, error, words) in table {
        assert_says(&verdict(with_pods(healthy(), vec![failing, pod(1)]), error), "fix", words);
    }
}

#[test]
fn a_rollout_whose_new_pod_fails_is_to_be_undone_and_is_cited() {
    let of_revision = |number, hash: &str| {
        let mut pod = pod(number);
        pod.labels = pod.labels.to_map().into_iter().chain([("pod-template-hash".into(), hash.into())]).collect();
        pod
    };
    let mut agent = Agent::watching(with_pods(healthy(), vec![of_revision(1, "old")]));
    agent.see(with_pods(healthy(), vec![of_revision(0, "new"), of_revision(1, "old")]));
    for _ in 0..2 {
        call(&mut agent, &webhook(json!({})), 0, rejected(ErrorKind::BadResponse(Some(500))));
        call(&mut agent, &webhook(json!({})), 1, CallResult::Answered);
    }
    let failed = &agent.events("call_failed")[1];
    assert_says(failed, "fix", "rollout undo deployment/guard");
    assert!(failed["evidence"].to_string().contains("a rollout of deployment/guard began"), "{failed}");
}
