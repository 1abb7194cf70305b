//! Why a Service has no endpoint, and what an upgrade would break, as `check` and `run` both say it.

use hookwatch_lab::{
    Agent, Cluster, Family, Hook,
    agent::{Place, check, check_with_replicas},
    hook::{SERVICES, Tls, VALIDATING},
    laptop::Laptop,
    netns::output,
    pki::Authority,
    sleep_ms,
};
use serde_json::json;

#[test]
fn the_reason_for_no_endpoint_is_given() {
    let cluster = Cluster::shared();
    let (laptop, agent) =
        (Laptop::join(&cluster.net, &cluster.authority), Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]));
    let running = |state, last| {
        let container = json!({"name": "webhook", "image": "webhook", "imageID": "", "ready": false, "restartCount": 3, "state": state, "lastState": last});
        Some(json!({"phase": "Running", "containerStatuses": [container]}))
    };
    let (backing_off, ended) = (
        || json!({"waiting": {"reason": "CrashLoopBackOff"}}),
        |reason| json!({"terminated": {"exitCode": 1, "reason": reason}}),
    );
    let unschedulable = json!({"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]});
    let table = [
        (None, "its selector app=absent matches no pod"),
        (Some(unschedulable), "is Pending (Unschedulable)"),
        (running(backing_off(), ended("Error")), "is crash-looping"),
        (running(backing_off(), ended("OOMKilled")), "out of memory"),
        (running(json!({"running": {}}), ended("OOMKilled")), "fails its readiness probe"),
    ];
    let hooks = table.map(|(status, words)| {
        let hook = Hook::service(&cluster, Family::V4, Tls::GO);
        hook.set_endpoints(&cluster, &[]);
        status.map_or_else(|| hook.select(&json!({"app": "absent"})), |status| hook.add_pod(10, &status));
        hook.register(&cluster, &json!({}));
        (hook, words)
    });
    let (status, findings) = laptop.check(&[]);
    assert_eq!((status, findings.len()), (1, hooks.len()));
    for (hook, words) in hooks {
        let checked = findings.iter().find(|finding| finding["service"] == hook.target()).unwrap().clone();
        let risk = agent.first(|event| event.is("risk") && event["service"] == hook.target());
        assert!(!hook.caller()(Default::default()).is_ok());
        for finding in [checked, risk, agent.failed_call(&hook.webhook())] {
            assert!(finding["cause"] == "no_endpoints" && finding.text("summary").contains(words), "{finding}");
        }
    }
}

#[test]
fn a_configuration_that_was_left_behind_comes_with_the_command_that_removes_it() {
    let cluster = Cluster::shared();
    let (laptop, hook) = (Laptop::join(&cluster.net, &cluster.authority), Hook::go(&cluster));
    cluster.api.delete(&format!("{SERVICES}/{}", hook.name));
    let finding = laptop.check(&[]).1.remove(0).expect("service_missing");
    let command = finding.text("fix").split('`').find(|part| part.contains(" delete ")).unwrap();
    output(cluster.kubectl().args(command.strip_prefix("kubectl ").unwrap().split(' ')));
    assert_eq!(cluster.api.get(&format!("{VALIDATING}/{}", hook.name)).code, 404, "{finding}");
    let (status, text) = laptop.check_text(&["--strict"]);
    assert_eq!(status, 0, "{text}");
}

#[test]
fn a_headless_service_is_certain_to_be_unusable_once_calls_fail() {
    let cluster = Cluster::shared();
    let (laptop, hook) = (
        Laptop::join(&cluster.net, &cluster.authority),
        Hook::deploy_with(&cluster, Family::V4, Tls::GO, &json!({"failurePolicy": "Ignore"})),
    );
    cluster.api.delete(&format!("{SERVICES}/{}", hook.name));
    cluster.api.create(SERVICES, &json!({"metadata": {"name": hook.name}, "spec": {"clusterIP": "None", "ports": [{"name": "https", "port": 443}]}}));
    let severity = |(_, mut findings): (i32, Vec<hookwatch_lab::Event>)| {
        findings.remove(0).expect("service_unusable").text("severity").to_owned()
    };
    assert_eq!(
        severity(check(&mut Place::new(&cluster.net).command(&["check", "--no-call", &cluster.kubeconfig_flag()]))),
        "error"
    );
    assert_eq!(severity(laptop.check(&["--no-call"])), "warning", "the apiserver's flags are not known there");
    sleep_ms(300);
    assert_eq!(severity(laptop.check(&[])), "error", "its own call shows it");
    hook.call();
    assert_eq!(severity(laptop.check(&["--no-call"])), "error");
}

#[test]
fn an_expiring_certificate_and_one_replica_that_blocks_its_own_pods_are_three_risks() {
    let cluster = Cluster::shared();
    let (agent, mut hook) =
        (Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]), Hook::service(&cluster, Family::V4, Tls::GO));
    hook.reissue(&cluster, hookwatch_lab::pki::expire_in_ten_minutes);
    hook.restart(&cluster);
    hook.add_ready_pod(10);
    let rules = json!([{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}]);
    hook.register(&cluster, &json!({"rules": rules, "objectSelector": {}}));
    let place = Place::new(&cluster.net);
    // From the master, the second way falls back on a direct dial, since these pods have no kubelet.
    for via in ["--via=host", "--via=apiserver"] {
        let run = |flags: &[&str]| {
            check_with_replicas(place.command(&["check", via, &cluster.kubeconfig_flag()]).args(flags))
        };
        let (status, findings) = run(&["--strict"]);
        let mut causes = Vec::from_iter(findings.iter().map(|finding| finding.text("cause")));
        causes.sort();
        assert_eq!(
            (status, causes, run(&[]).0),
            (1, vec!["blocks_own_pods", "certificate_expiring", "single_replica"], 0),
            "{via}"
        );
    }
    for cause in ["blocks_own_pods", "single_replica"] {
        agent.first(|event| event.is("risk") && event["cause"] == cause);
    }
}

#[test]
fn a_leaf_that_is_marked_as_an_authority_is_judged_by_its_issuer() {
    let cluster = Cluster::shared();
    // The stranger has the name of the lab's own authority.
    for (issuer, is_valid) in [(&Authority::create("lab"), false), (&cluster.authority, true)] {
        let mut hook = Hook::go(&cluster);
        let names = [format!("{}.default.svc", hook.name)];
        hook.certificate = issuer.issue(cluster.net.folder(), &names, |params| {
            params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained)
        });
        hook.restart(&cluster);
        let (status, findings) = check(&mut Place::new(&cluster.net).command(&["check", &cluster.kubeconfig_flag()]));
        assert_eq!((status == 0, hook.caller()(Default::default()).is_ok()), (is_valid, is_valid), "{findings:?}");
        assert!(findings.iter().all(|finding| finding["cause"] == "certificate_invalid"));
        hook.remove();
    }
}
