//! `trace`: which step fails for each cause.

use std::time::Duration;

use hookwatch::{diagnose, model::*};
use serde_json::{Value, json};

use crate::{
    cluster::{self, CLUSTER_IP, healthy},
    host::{Host, failed_dial},
};

fn trace(cluster: Cluster, host: &Host) -> Value {
    let request = TraceRequest {
        netns: Netns(0),
        cluster_flags: ClusterFlags::default(),
        node: "cp-1".into(),
        time: WallTime::default(),
        apiserver: Some(cluster::apiserver()),
        target: TraceTarget::Named(cluster.webhooks[0].server.clone(), Trust::System),
        cluster,
        names: CacheFreshness::Current,
        timeout: Duration::from_secs(1),
    };
    json!(futures_executor::block_on(diagnose::trace::run(request, host)))
}

/// The step that fails, and the cause.
fn fault(trace: &Value) -> Value {
    let failed = trace["steps"].as_array().unwrap().iter().find(|step| step["result"] == "failed");
    json!([failed.map(|step| &step["step"]), trace["findings"][0]["cause"]])
}

#[test]
fn a_connection_that_works_shows_its_translation() {
    let trace = trace(healthy(), &Host::default());
    assert_eq!(fault(&trace), json!([null, null]));
    assert_eq!(trace["steps"][2]["details"], json!(["10.96.7.20:443 to 10.244.1.10:8443, pod guard-0 on worker"]));
}

#[test]
fn each_cause_fails_its_own_step() {
    let dialling = |outcome| Host { dials: [(CLUSTER_IP, outcome)].into(), ..Host::default() };
    let unrouted = vec!["10.96.0.0/16".parse().unwrap()];
    let table = [
        (dialling(failed_dial(Symptom::NoPort)), ["address", "ports_exhausted"]),
        (Host { unrouted, ..dialling(failed_dial(Symptom::NeverSent)) }, ["route", "no_route"]),
        (dialling(failed_dial(Symptom::NeverSent)), ["route", "denied_locally"]),
        (
            Host { has_no_service_rule: true, ..dialling(failed_dial(Symptom::SynSilent)) },
            ["translation", "no_service_rule"],
        ),
        (dialling(failed_dial(Symptom::SynSilent)), ["hops", "syn_unanswered"]),
        (dialling(failed_dial(Symptom::SynReset)), ["hops", "refused"]),
        (dialling(failed_dial(Symptom::HelloUnanswered)), ["tls", "tls_stalled"]),
        (dialling(DialOutcome::NotTls), ["tls", "not_tls"]),
    ];
    for (host, expected) in table {
        assert_eq!(fault(&trace(healthy(), &host)), json!(expected));
    }
}

#[test]
fn a_missing_service_has_no_address() {
    let trace = trace(cluster::with_service(|service| *service = None), &Host::default());
    assert_eq!(fault(&trace), json!(["address", "service_missing"]));
}
