//! Each rule's root cause and fix, what explains nothing, and when the engine tells of a reason.

use hookwatch::model::*;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::{
    agent::{Agent, SECOND, rejected},
    cluster::{PODS, assert_says, webhook},
    dossier::{Parts, ago, selecting, written},
};

fn fail(agent: &mut Agent, error: &ErrorKind, seconds: u32) {
    for _ in 0..seconds {
        let call = agent.start_call(&webhook(json!({})));
        agent.send(&call, PODS[0], None);
        agent.end_call(call, rejected(error.clone()));
        agent.wait(SECOND);
    }
}

/// The verdict in `status`, three seconds into an outage.
fn verdict(error: &ErrorKind, parts: &Parts) -> Value {
    let mut agent = Agent::watching(selecting(usize::from(*error != ErrorKind::NoEndpoints)));
    agent.host.dossier = parts.dossier();
    fail(&mut agent, error, 3);
    agent.status()["targets"][0]["verdict"].take()
}

fn new_image(spec: &mut Value) {
    spec["containers"][0]["image"] = json!("acme/guard:1.4.1");
}

fn new_flag(spec: &mut Value) {
    spec["containers"][0]["args"] = json!(["--audit", "--token", "hunter2"]);
}

fn certificate(status: Value) -> impl FnOnce(&mut Value) {
    let spec = json!({"secretName": "guard-tls", "dnsNames": ["old.default.svc"], "issuerRef": {"kind": "ClusterIssuer", "name": "ca"}});
    move |parts| parts["certificates"] = json!([{"metadata": {"name": "serving"}, "spec": spec, "status": status}])
}

fn stopped(part: &str) -> Value {
    json!([{"metadata": {"name": part, "namespace": "cert-manager", "labels": {"app.kubernetes.io/name": part}}, "spec": {"replicas": 0}}])
}

/// The error of the calls, the dossier, the rule with its certainty, words of the reason, and words of the fix.
fn explained() -> Vec<(ErrorKind, Parts, &'static str, &'static str, &'static str)> {
    use CertificateFault::*;
    let (empty, parts, tls) = (|| ErrorKind::NoEndpoints, Parts::default, ErrorKind::Certificate);
    let error_page = || ErrorKind::BadResponse(Some(500));
    let not_ready =
        || json!({"conditions": [{"type": "Ready", "status": "False", "message": "the issuer is not ready"}]});
    let no_secret =
        || parts().waiting("ContainerCreating").warning("FailedMount", r#"secret "guard-tls" not found"#, 2);
    let forbidden = r#"E1231 pods is forbidden: User "system:serviceaccount:default:guard" cannot list resource "pods" in API group "" at the cluster scope"#;
    let usage = [(3, "flag provided but not defined: -audit"), (3, "Usage of guard:"), (3, "  -fail-on-error")];
    vec![
        (empty(), parts().rolled_out(5, false, new_image).waiting("ImagePullBackOff"), "image_pull stated", "by helm at 08:16:35 changed its image from acme/guard:1.4.0 to acme/guard:1.4.1", "rollout undo deployment/guard`"),
        (empty(), parts().rolled_out(60, false, new_image).rolled_out(5, false, |_| {}).waiting("ErrImagePull"), "image_pull stated", "changed its image", "--to-revision=1"),
        (empty(), parts().rolled_out(9000, true, new_image).waiting("ErrImagePull"), "image_pull stated", "The image acme/guard:1.4.1 of", "rollout restart"),
        (empty(), parts().rolled_out(5, false, new_flag).exiting("Error").log(&usage), "crash stated", "not defined: -audit", "rollout undo"),
        (empty(), parts().rolled_out(9000, true, new_flag).exiting("Error").log(&[(3, "starting"), (3, "no license file")]), "crash stated", "no license file", "logs --previous"),
        (empty(), parts().exiting("Error").log(&[(3, forbidden), (3, "stopping")]), "permission_missing stated", "default/guard may not list pods", "can-i --list"),
        (empty(), parts().exiting("OOMKilled"), "out_of_memory stated", "128Mi", "--limits=memory=256Mi"),
        (empty(), parts().exiting("Error").warning("Killing", "failed liveness probe", 3).warning("Unhealthy", "Liveness probe failed: 500", 4), "probe_fails stated", "Liveness probe failed", "logs"),
        (empty(), no_secret(), "mount_missing stated", "The Secret guard-tls", "Create the Secret"),
        (empty(), no_secret().with(certificate(not_ready())), "mount_missing stated", "the issuer is not ready", "describe clusterissuer ca"),
        (empty(), no_secret().with(certificate(json!({}))).with(|parts| parts["issuers"] = stopped("cert-manager")), "mount_missing stated", "is scaled to zero", "-n cert-manager scale"),
        (empty(), parts().waiting("ContainerCreating").warning("FailedCreatePodSandBox", "no IP addresses available", 2), "pod_cannot_start stated", "no IP addresses", "spec.nodeName=worker"),
        (empty(), parts().waiting("ContainerCreating").warning("NeverHeardOf", "the disk is on fire", 2), "pod_cannot_start stated", "the disk is on fire", "describe pod"),
        (empty(), parts().unscheduled().with(|parts| parts["nodes"][0]["spec"] = json!({"unschedulable": true})), "node_cordoned stated", "worker", "uncordon worker"),
        (empty(), parts().unscheduled().with(|parts| parts["nodes"][0]["spec"] = json!({"taints": [{"key": "gpu", "effect": "NoSchedule"}]})), "unschedulable stated", "gpu:NoSchedule", "taint node worker gpu:NoSchedule-"),
        (empty(), parts().scaled_to_zero("Scaled down replica set guard-r1 from 3 to 0"), "scaled_to_zero stated", "scaled from 3 to zero", "--replicas=3"),
        (empty(), parts().scaled_to_zero("Scaled down replica set guard-r1 to 0 from 3"), "scaled_to_zero stated", "scaled from 3 to zero", "--replicas=3"),
        (empty(), parts().scaled_to_zero("(combined from similar events): Scaled down replica set guard-r1 from 3 to 0"), "scaled_to_zero stated", "scaled from 3 to zero", "--replicas=3"),
        (empty(), parts().scaled_to_zero("Scaled up replica set guard-r1 from 2 to 3"), "scaled_to_zero stated", "was scaled to zero", "--replicas=1"),
        (empty(), parts().unscheduled(), "unschedulable stated", "0/1 nodes", "Make room"),
        (empty(), parts().refused("exceeded quota: few, requested: pods=1, used: pods=4, limited: pods=4"), "pods_refused stated", "ResourceQuota few", r#"{"hard":{"pods":"7"}}"#),
        (empty(), parts().refused(r#"serviceaccount "guard" not found"#), "pods_refused stated", "ServiceAccount guard", "create serviceaccount guard"),
        (empty(), parts().refused(r#"failed calling webhook "other.example.com": Post "https://a/hunter2": EOF"#), "pods_refused stated", "fails too", "hookwatch bypass other.example.com"),
        (empty(), parts().refused(r#"failed calling webhook "guard.example.com": no endpoints"#), "deadlock stated", "its own pods", "rollout restart"),
        (empty(), parts().with(|parts| (parts["pods"], parts["workloads"]) = (json!([]), json!([]))), "workload_missing stated", "app=guard", "Install"),
        (ErrorKind::Closed, parts().log(&[(0, "http: panic serving 1.2.3.4: nil map")]), "panic stated", "nil map", "logs guard-0"),
        (error_page(), parts().log(&[(0, "E1231 the database is read-only")]), "log_line correlated", "read-only", "logs guard-0"),
        (error_page(), parts().rolled_out(30, true, new_image), "bad_rollout correlated", "1.4.1", "rollout undo"),
        (error_page(), parts().warning("NeverHeardOf", "the license has run out", 2), "event possible", "the license has run out", "Read the webhook's log"),
        (tls(WrongName), parts().with(certificate(json!({}))), "certificate_not_issued stated", "guard.default.svc", "patch certificate serving"),
        (tls(Expired), parts().with(certificate(not_ready())), "certificate_not_issued stated", "not renewed", "describe clusterissuer"),
        (tls(Expired), parts().with(certificate(json!({"notBefore": ago(3600), "notAfter": "2099-01-01T00:00:00Z", "conditions": [{"type": "Ready", "status": "True"}]}))), "stale_certificate stated", "was renewed", "rollout restart"),
        (tls(NoBundle), parts().with(|parts| {
            parts["configurations"] = json!([{"metadata": {"annotations": {"cert-manager.io/inject-ca-from": "default/serving"}}}]);
            parts["issuers"] = stopped("cainjector");
        }), "wrong_bundle stated", "cainjector is scaled to zero", "scale deployment/cainjector --replicas=1"),
    ]
}

#[test]
fn each_rule_gives_its_reason_and_its_fix() {
    for (error, parts, rule, words, fix) in explained() {
        let verdict = verdict(&error, &parts);
        let found = &verdict["root_cause"];
        assert_eq!(format!("{} {}", found["rule"], found["certainty"]).replace('"', ""), rule, "{words}: {verdict}");
        assert!(found.to_string().contains(words) && !verdict.to_string().contains("hunter2"), "{words}: {verdict}");
        assert_says(&verdict, "fix", fix);
    }
}

#[test]
fn a_verdict_with_its_reason_takes_at_most_14_lines() {
    use hookwatch::report::{terminal::Palette, text};
    for (error, parts, ..) in explained() {
        let finding = serde_json::from_value(verdict(&error, &parts)).unwrap();
        let shown = text::verdict(None, &finding, text::Detail::Brief, Palette::PLAIN);
        assert!(shown.trim().lines().count() <= 14, "{shown}");
    }
}

#[test]
fn old_facts_and_coincidences_explain_nothing() {
    let (parts, error_page) = (Parts::default, ErrorKind::BadResponse(Some(500)));
    let killed_long_ago = |parts: &mut Value| {
        parts["pods"][0]["status"]["containerStatuses"][0]["lastState"] =
            json!({"terminated": {"reason": "OOMKilled", "finishedAt": ago(86_401)}})
    };
    let table = [
        (error_page.clone(), parts().rolled_out(800, true, new_image)),
        (error_page.clone(), parts().warning("NeverHeardOf", "it was long ago", 3000)),
        (error_page.clone(), parts().warning("FailedMount", "it has started since", 20)),
        (error_page.clone(), parts().log(&[(900, "E1231 sync 17 failed"), (0, "E1231 sync 18 failed")])),
        (error_page, parts().log(&[(0, "http: TLS handshake error from 1.2.3.4: EOF")])),
        (ErrorKind::Closed, parts().with(killed_long_ago)),
        // A pod that is on its way.
        (ErrorKind::NoEndpoints, parts().rolled_out(2, false, new_image).waiting("ContainerCreating")),
        (
            ErrorKind::NoEndpoints,
            parts()
                .rolled_out(2, false, new_image)
                .waiting("ContainerCreating")
                .warning("FailedMount", "failed to sync secret cache", 1)
                .with(|parts| parts["pods"][0]["metadata"]["creationTimestamp"] = json!(ago(2))),
        ),
        (ErrorKind::Dns, parts().rolled_out(5, false, new_image).exiting("Error")),
    ];
    for (error, parts) in table {
        let verdict = verdict(&error, &parts);
        assert!(verdict["cause"].is_string() && verdict["root_cause"].is_null(), "{verdict}");
    }
}

#[test]
fn the_first_verdict_does_not_wait_and_the_incident_keeps_the_reason_that_lasted() {
    let mut agent = Agent::watching(selecting(2));
    agent.wait(100 * SECOND);
    assert_eq!(agent.dossiers_read, 0);
    let scaled = |parts: &mut Value| {
        parts["workloads"][0]["spec"]["replicas"] = json!(0);
        parts["workloads"][0]["metadata"]["managedFields"] = written("kubectl", "replicas", 0);
    };
    let reasons = [
        (Parts::default().exiting("Error"), 4),
        (Parts::default().waiting("ErrImagePull"), 300),
        (Parts::default().with(scaled), 90),
    ];
    agent.see(selecting(0));
    for (parts, seconds) in reasons {
        agent.host.dossier = parts.dossier();
        fail(&mut agent, &ErrorKind::NoEndpoints, seconds);
    }
    assert!(agent.events("call_failed")[0]["root_cause"].is_null());
    let told = Vec::from_iter(agent.events("root_cause").iter().map(|event| event["root_cause"]["rule"].clone()));
    assert_eq!(told, ["crash", "image_pull", "scaled_to_zero"]);
    assert!(agent.dossiers_read < 15, "{}", agent.dossiers_read);

    agent.see(selecting(2));
    agent.call(&webhook(json!({})), CallResult::Answered);
    agent.wait(10 * SECOND);
    assert_eq!(agent.only("incident_closed")["root_cause"]["rule"], "image_pull");
}

#[test]
fn what_was_read_stands_while_the_api_gives_nothing() {
    let mut agent = Agent::watching(selecting(0));
    agent.host.dossier = Parts::default().exiting("OOMKilled").dossier();
    fail(&mut agent, &ErrorKind::NoEndpoints, 3);
    agent.host.dossier = Dossier { pods: Part::Late, workloads: Part::Late, ..Dossier::default() };
    fail(&mut agent, &ErrorKind::NoEndpoints, 100);
    assert_eq!(agent.status()["targets"][0]["verdict"]["root_cause"]["rule"], "out_of_memory");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 60, rng_seed: proptest::test_runner::RngSeed::Fixed(30), ..ProptestConfig::default() })]

    #[test]
    fn any_order_of_the_same_evidence_gives_the_same_root_cause(row in 0..explained().len(), seed: u64) {
        let (error, mut parts, ..) = explained().swap_remove(row);
        parts = parts.warning("One", "at one time", 1).warning("Another", "at the same time", 1);
        if let Some(mut twin) = parts.0["pods"].get(0).cloned() {
            twin["metadata"]["name"] = json!("guard-1");
            parts.push("pods", twin);
        }
        let in_order = verdict(&error, &parts);
        let mut random = fastrand::Rng::with_seed(seed);
        parts.0.as_object_mut().unwrap().values_mut().for_each(|items| random.shuffle(items.as_array_mut().unwrap()));
        let shuffled = verdict(&error, &parts);
        prop_assert_eq!((&shuffled["root_cause"], &shuffled["fix"]), (&in_order["root_cause"], &in_order["fix"]));
    }
}
