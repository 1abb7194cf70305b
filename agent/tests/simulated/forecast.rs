//! What would keep a cluster from coming back, and the near cases that would not.

use std::time::Duration;

use hookwatch::model::*;
use serde_json::{Value, json};

use crate::{
    agent::{Agent, rejected},
    check::{check, request},
    cluster::{self, assert_says},
    dossier::{Parts, ago, selecting},
    files::{findings, report_on_text},
    host::Host,
};

/// A configuration whose webhook is served in the namespace of that name.
fn configuration(name: &str, resources: &[&str], changes: &Value) -> String {
    let rule =
        json!({"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": resources});
    let mut webhook = json!({"name": format!("{name}.example.com"), "clientConfig": {"service": {"namespace": name, "name": name}}, "rules": [rule]});
    webhook.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    format!(
        "---\n{}\n",
        json!({"kind": "ValidatingWebhookConfiguration", "metadata": {"name": name}, "webhooks": [webhook]})
    )
}

fn leaving_out(namespaces: &[&str]) -> Value {
    json!({"namespaceSelector": {"matchExpressions": [{"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": namespaces}]}})
}

fn recovery_risks(text: &str) -> Vec<Value> {
    let all = report_on_text(text)["findings"].as_array().unwrap().clone();
    all.into_iter().filter(|finding| finding["cause"] == "blocks_recovery").collect()
}

#[test]
fn only_a_request_that_is_sure_to_be_blocked_is_named() {
    let opting_in = json!({"namespaceSelector": {"matchLabels": {"policy": "on"}}});
    let table: [(&[&str], Value, Option<&str>); 11] = [
        (&["pods/binding"], json!({}), Some("pods/binding in kube-system")),
        (&["services"], json!({}), Some("services in kube-system")),
        (&["services"], leaving_out(&["kube-system"]), None),
        (&["services"], opting_in.clone(), None),
        (&["nodes"], opting_in, Some("no node can join")),
        (&["nodes"], json!({"objectSelector": {"matchLabels": {"checked": "yes"}}}), None),
        (&["nodes"], json!({"matchConditions": [{"name": "a", "expression": "true"}]}), None),
        (&["nodes", "nodes/status"], json!({"failurePolicy": "Ignore", "timeoutSeconds": 3}), None),
        (&["nodes/status"], json!({"failurePolicy": "Ignore", "timeoutSeconds": 30}), Some("hangs")),
        (&["ingresses", "widgets", "namespaces"], json!({}), None),
        (&["*/*"], json!({}), Some("and more")),
    ];
    for (resources, changes, words) in table {
        let risks = recovery_risks(&configuration("guard", resources, &changes));
        assert_eq!(risks.len(), usize::from(words.is_some()), "{resources:?} {changes}");
        words.into_iter().for_each(|words| assert_says(&risks[0], "summary", words));
    }
}

#[test]
fn webhooks_that_block_each_others_pods_or_the_cnis() {
    let engine = |name: &str, left_out: &[&str]| {
        configuration(name, &["pods"], &leaving_out(&[&["kube-system", name], left_out].concat()))
    };
    let both = recovery_risks(&(engine("one", &[]) + &engine("two", &[])));
    assert_says(&both[0], "summary", "the pods of two.example.com in two");
    assert_says(&both[1], "fix", "Leave out one with");
    assert_eq!(recovery_risks(&(engine("one", &["two"]) + &engine("two", &[]))).len(), 0);
    assert_eq!(
        recovery_risks(&(engine("one", &["three"]) + &engine("two", &["one"]) + &engine("three", &["two"]))).len(),
        3
    );

    let workload = |kind: &str, name: &str, namespace: &str| {
        let spec = json!({"replicas": 2, "template": {"metadata": {"labels": {"app": name}}}});
        format!("---\n{}\n", json!({"kind": kind, "metadata": {"name": name, "namespace": namespace}, "spec": spec}))
    };
    let service = json!({"kind": "Service", "metadata": {"name": "one", "namespace": "one"}, "spec": {"selector": {"app": "one"}, "ports": [{"port": 443}]}});
    let others = format!("---\n{service}\n")
        + &workload("Deployment", "one", "one")
        + &workload("DaemonSet", "calico-node", "calico-system");
    assert_says(
        &recovery_risks(&(engine("one", &[]) + &others))[0],
        "summary",
        "DaemonSet calico-node in calico-system",
    );
    assert_eq!(findings(&report_on_text(&(engine("one", &["calico-system"]) + &others))), [""; 0]);
}

#[test]
fn a_budget_keeps_what_kubernetes_would() {
    let table = [
        (json!({"minAvailable": 1}), 2, 1),
        (json!({"minAvailable": "51%"}), 2, 2),
        (json!({"maxUnavailable": "10%"}), 2, 1),
        (json!({"maxUnavailable": 0}), 3, 3),
        (json!({"maxUnavailable": 1}), 1, 0),
        (json!({}), 2, 0),
    ];
    for (spec, replicas, kept) in table {
        assert_eq!(serde_json::from_value::<BudgetSpec>(spec.clone()).unwrap().pods_kept_of(replicas), kept, "{spec}");
    }
}

#[test]
fn a_refusal_counts_only_if_it_holds_for_the_pods_controller_too() {
    let table = [
        ("pods \"a\" is forbidden: exceeded quota: few", true),
        ("pods is forbidden: User \"sre\" cannot create resource \"pods\"", false),
        ("admission webhook \"policy.example.com\" denied the request: no bare pods", false),
    ];
    for (refusal, counts) in table {
        let host = Host { dossier: Parts::default().dossier(), refusal: Some(refusal), ..Host::default() };
        let report = check(
            CheckRequest { cluster: selecting(2), makes_calls: true, time: ago(0), ..request(Via::Apiserver) },
            &host,
        );
        assert_eq!(findings(&report).contains(&"warning cannot_restart".into()), counts, "{report}");
    }
}

#[test]
fn a_call_that_runs_out_is_judged_by_what_its_pods_do_with_the_same_review() {
    let error = CallError { kind: ErrorKind::Deadline, text: "context deadline exceeded".into() };
    let table = [
        (PodReview::Unanswered, "error slow_response"),
        (PodReview::Answered, "error no_service_rule"),
        (PodReview::Untold, "error unknown"),
    ];
    for (review, expected) in table {
        let reply = Some(TestReply::CallFailed(cluster::WEBHOOK.into(), error.clone()));
        let mut cluster = cluster::healthy();
        cluster.webhooks[0].uid = Some("1".into());
        let report = check(
            CheckRequest { cluster, makes_calls: true, ..request(Via::Apiserver) },
            &Host { reply, review: Some(review), ..Host::default() },
        );
        assert_eq!(findings(&report), [expected]);
    }
}

#[test]
fn our_own_calls_neither_open_an_incident_nor_close_one() {
    let (mut agent, webhook) = (Agent::watching(cluster::healthy()), cluster::healthy().webhooks.remove(0));
    let test_for_a_minute = |agent: &mut Agent, result: CallResult| {
        for _ in 0..20 {
            let call = agent.start_call(&webhook);
            agent.report(CallStep::IsATest(call.id));
            agent.end_call(call, result.clone());
            agent.wait(Duration::from_secs(3));
        }
    };
    test_for_a_minute(&mut agent, rejected(ErrorKind::NotTls));
    assert_eq!((agent.events("incident_opened").len(), agent.events("call_failed").is_empty()), (0, false));
    agent.call(&webhook, rejected(ErrorKind::NotTls));
    test_for_a_minute(&mut agent, CallResult::Answered);
    assert_eq!([agent.events("incident_opened").len(), agent.events("incident_closed").len()], [1, 0]);
}
