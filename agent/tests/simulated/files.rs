//! `check --from`: files are judged by the rules of a live cluster.

use std::path::PathBuf;

use hookwatch::model::*;
use serde_json::{Value, json};

use crate::{
    check::{check, request},
    cluster::assert_says,
    host::Host,
};

fn fixture(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/files").join(name)
}

fn report_on(paths: &[PathBuf]) -> Value {
    let (plan, time) = (Plan::read(paths).unwrap(), crate::dossier::ago(0));
    let request = CheckRequest {
        plan,
        time,
        cluster: Cluster::default(),
        api: ApiContact::NotWanted,
        apiserver: None,
        ..request(Via::Host)
    };
    check(request, &Host::default())
}

pub fn report_on_text(text: &str) -> Value {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    report_on(&[file.path().into()])
}

/// "warning single_replica", for each finding.
pub fn findings(report: &Value) -> Vec<String> {
    let rated = |finding: &Value| format!("{} {}", finding["severity"], finding["cause"]).replace('"', "");
    report["findings"].as_array().unwrap().iter().map(rated).collect()
}

fn has_a_row(report: &Value, result: &str, words: &str) -> bool {
    report["checks"].as_array().unwrap().iter().any(|row| row["result"] == result && row.to_string().contains(words))
}

#[test]
fn each_file_gives_its_findings_with_its_name_and_line() {
    let table: [(&str, &[&str], &str, u64); 7] = [
        ("wildcard.yaml", &["warning blocks_recovery"], "leases in kube-node-lease", 6),
        ("blocks-nodes-and-rbac.yaml", &["warning blocks_recovery"], "no new apiserver becomes ready", 6),
        ("dump-of-an-outage.yaml", &["error no_endpoints"], "MissingEndpoints", 6),
        ("one-replica-and-pdb.yaml", &["warning blocks_drain", "warning single_replica"], "keeps 1 of the 1 pods", 6),
        ("expired-ca.yaml", &["error certificate_invalid"], "2021-01-01", 6),
        ("placeholder-ca.yaml", &["error certificate_invalid"], "not base64", 6),
        ("partly-nested", &["warning blocks_own_pods"], "its own pods in guard", 5),
    ];
    for (name, expected, words, line) in table {
        let report = report_on(&[fixture(name)]);
        assert_eq!(findings(&report), expected, "{report}");
        let first = &report["findings"][0];
        assert!(first.to_string().contains(words) && first["line"] == line, "{first}");
        assert_says(first, "file", name);
    }
}

#[test]
fn all_paths_are_one_input_and_what_passes_is_counted() {
    let (apart, together) =
        (report_on(&["split/webhooks.yaml", "split/services.yaml"].map(fixture)), report_on(&[fixture("split")]));
    assert_eq!(apart, together);
    assert!(findings(&apart).is_empty() && has_a_row(&apart, "passed", "guard.example.com"), "{apart}");
    assert_eq!(report_on(&["split", "split/webhooks.yaml"].map(fixture)), together);
}

#[test]
fn a_workload_that_gives_no_replicas_has_one_unless_it_is_autoscaled() {
    let text = std::fs::read_to_string(fixture("one-replica-and-pdb.yaml")).unwrap().replace("replicas: 1", "");
    assert_eq!(findings(&report_on_text(&text)), ["warning blocks_drain", "warning single_replica"]);
    let autoscaler = "---\nkind: HorizontalPodAutoscaler\nspec: {scaleTargetRef: {name: guard}}\n";
    assert_eq!(findings(&report_on_text(&(text + autoscaler))), [""; 0]);
}

#[test]
fn what_cannot_be_checked_is_said() {
    let refusal = |name: &str| Plan::read(&[fixture(name)]).unwrap_err().to_string();
    assert!(refusal("removed-api-version.yaml").contains("line 2: v1beta1 was removed in 1.22"));
    assert!(refusal("webhook-kubeconfig.yaml").contains("Pass the apiserver's pod"));
    assert!(has_a_row(
        &report_on(&["split", "webhook-kubeconfig.yaml"].map(fixture)),
        "skipped",
        "webhook-kubeconfig.yaml:2"
    ));
    assert!(has_a_row(&report_on(&[fixture("kubeadm-absent-authz-file.yaml")]), "skipped", "--authorization-config"));
    assert!(report_on(&[fixture("k0sctl-lower-case.yaml")])["checks"].to_string().contains("10.200.0.0/16"));

    let webhook = std::fs::read_to_string(fixture("placeholder-ca.yaml")).unwrap();
    let report = report_on_text(
        &(webhook.replace("${PUT_THE_CA_HERE}", "Cg==") + "---\nkind: Deployment\nspec: {replicas: many}\n"),
    );
    assert!(findings(&report).is_empty() && has_a_row(&report, "skipped", "no certificate yet"), "{report}");
    assert!(has_a_row(&report, "skipped", "this Deployment cannot be read"), "{report}");
}

#[test]
fn kinds_patches_are_read_with_the_files_that_its_nodes_mount() {
    let patch = "kind: ClusterConfiguration\napiServer: {extraArgs: {authorization-webhook-config-file: /files/webhook-kubeconfig.yaml}}";
    let mount = json!({"hostPath": fixture(""), "containerPath": "/files"});
    let node = json!({"role": "control-plane", "kubeadmConfigPatches": [patch], "extraMounts": [mount]});
    let report = report_on_text(
        &json!({"apiVersion": "kind.x-k8s.io/v1alpha4", "kind": "Cluster", "nodes": [node]}).to_string(),
    );
    assert!(report["checks"].to_string().contains("authz.example.com:8443"), "{report}");
}

#[test]
fn a_dump_gives_the_reason_too_and_its_addresses_are_never_dialled() {
    let dump = std::fs::read_to_string(fixture("dump-of-an-outage.yaml")).unwrap();
    let container = json!({"name": "guard", "image": "acme/guard:2"});
    let status = json!({"phase": "Pending", "containerStatuses": [{"name": "guard", "state": {"waiting": {"reason": "ErrImagePull"}}}]});
    let metadata = json!({"name": "guard-0", "namespace": "guard", "labels": {"app": "guard"}});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container]}, "status": status});
    let report = report_on_text(&format!("{dump}---\n{pod}"));
    assert_says(&report["findings"][0]["root_cause"], "summary", "acme/guard:2");

    let report = report_on_text(
        &dump.replace("ready: false", "ready: true").replace("MissingEndpoints", "FailedDiscoveryCheck"),
    );
    assert_eq!(findings(&report), ["error api_unavailable", "warning single_replica"]);
    assert!(
        has_a_row(&report, "skipped", "another cluster") && !has_a_row(&report, "passed", "10.244.1.9"),
        "{report}"
    );
}
