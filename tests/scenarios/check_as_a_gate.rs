//! `check` has the apiserver call each webhook, and asks whether each could come back and whether its node can be drained.

use hookwatch_lab::{
    Cluster, Event, Family, Fault, Hook,
    agent::{Place, check},
    callers::Callers,
    hook::{Ask, Behaviour, DEPLOYMENTS, MUTATING, SLICES, Tls},
    laptop::Laptop,
    until,
    workload::{NODE, Stage, Workload},
};
use serde_json::{Value, json};

use crate::workarounds::watched_cluster;

const BUDGETS: &str = "/apis/policy/v1/namespaces/default/poddisruptionbudgets";

fn deploy(cluster: &Cluster, overrides: &Value) -> Hook {
    let hook = Hook::service(cluster, Family::V4, Tls::GO);
    hook.add_ready_pod(10);
    hook.register(cluster, overrides);
    hook
}

fn report(laptop: &Laptop, flags: &[&str]) -> Value {
    let output = laptop.command(&["hookwatch", "check"]).args(flags).output().unwrap();
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

/// "error refused", for each finding about a hook.
fn findings(report: &Value, hook: &Hook) -> Vec<String> {
    let own = report["findings"].as_array().unwrap().iter().filter(|it| it["service"] == hook.target());
    own.map(|it| format!("{} {}", it["severity"], it["cause"]).replace('"', "")).collect()
}

/// The result and the detail of one row.
#[track_caller]
fn row(report: &Value, subject: &str, step: &str) -> String {
    let found =
        report["checks"].as_array().unwrap().iter().find(|row| row["subject"] == subject && row["check"] == step);
    let row = found.unwrap_or_else(|| panic!("no {step} of {subject} in {report}"));
    format!("{}: {}", row["result"].as_str().unwrap(), row["detail"].as_str().unwrap())
}

#[track_caller]
fn only(laptop: &Laptop, flags: &[&str], cause: &str) -> Event {
    let all = laptop.check(flags).1;
    let [finding] = &Vec::from_iter(all.iter().filter(|it| it["cause"] == cause))[..] else {
        panic!("not one {cause}: {all:#?}")
    };
    (*finding).clone()
}

#[test]
fn a_handler_that_fails_is_found_while_nobody_writes_and_that_opens_no_incident() {
    let (cluster, agent) = watched_cluster();
    let monitor = Place::new(&cluster.net).start_monitor(&[&cluster.kubeconfig_flag(), "--interval=3s"]);
    let laptop = Laptop::join(&cluster.net, &cluster.authority);
    cluster.api.create(
        "/api/v1/namespaces/default/configmaps",
        &json!({"metadata": {"name": "old", "labels": {"kept": "yes"}}}),
    );
    let on = |operation: &str| {
        let rule =
            json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": ["configmaps"]});
        json!({"rules": [rule], "timeoutSeconds": 1})
    };
    let mut on_deletes = on("DELETE");
    on_deletes["objectSelector"] = json!({"matchLabels": {"kept": "yes"}});
    on_deletes["failurePolicy"] = json!("Ignore");
    let staged = [
        (json!({"timeoutSeconds": 1}), Behaviour::Hang, "error slow_response"),
        (json!({"timeoutSeconds": 1, "failurePolicy": "Ignore"}), Behaviour::Hang, "error slow_response"),
        (json!({}), Behaviour::Error500, "error bad_response"),
        (on("UPDATE"), Behaviour::Garbage, "error bad_response"),
        (on_deletes, Behaviour::Error500, "error bad_response"),
    ]
    .map(|(settings, behaviour, expected)| {
        let hook = deploy(&cluster, &settings);
        hook.behave(behaviour);
        [&agent, &monitor].iter().for_each(|daemon| daemon.await_names(&hook.target()));
        (hook, expected)
    });
    let stored = || cluster.api.get("/api/v1/configmaps").json()["items"].take();
    let before = stored();

    // Often enough for a failure in several of the monitor's readings.
    for _ in 0..3 {
        let found = report(&laptop, &["--ignore=single_replica"]);
        staged.iter().for_each(|(hook, expected)| assert_eq!(findings(&found, hook), [*expected], "{found}"));
    }
    assert_eq!(laptop.check(&["--no-call"]).0, 0);
    assert_eq!(stored(), before);
    agent.assert_counts_equal();
    agent.failed_call(&staged[2].0.webhook()).assert_says("impact", "a dry run by hookwatch");
    for daemon in [&agent, &monitor] {
        assert_eq!(
            daemon.matching(|event| event.is("incident_opened") || event.is("target_down")).len(),
            0,
            "{:?}",
            daemon.alarms()
        );
        assert!(!daemon.place.metrics().contains("hookwatch_failing_share{"));
    }

    println!("someone else's dry run is a request like any other");
    let object = json!({"metadata": {"name": "theirs", "labels": {"hook": staged[2].0.name}}});
    assert!(!cluster.api.request("POST", "/api/v1/namespaces/default/configmaps?dryRun=All", &object).is_ok());
    agent.first(|event| event.is("incident_opened") && event["target"] == staged[2].0.target());
}

#[test]
fn a_hang_is_told_from_a_dead_cluster_ip() {
    let mut cluster = Cluster::start();
    let laptop = Laptop::join(&cluster.net, &cluster.authority);
    let hanging = deploy(&cluster, &json!({"timeoutSeconds": 1}));
    hanging.behave(Behaviour::Hang);
    let callers = Callers::start(&hanging, 1, Ask::default());
    callers.await_failed(1);
    let on_the_master =
        check(&mut Place::new(&cluster.net).command(&["check", "--no-call", &cluster.kubeconfig_flag()])).1;
    assert_eq!(Vec::from_iter(on_the_master.iter().map(|it| it.text("cause"))), ["slow_response"]);
    callers.stop();
    hanging.remove();

    let mut hook = deploy(&cluster, &json!({"timeoutSeconds": 2}));
    Fault::NoKubeProxy.stage(&mut cluster, &mut hook);
    only(&laptop, &[], "no_service_rule").assert_says("summary", &format!("The ClusterIP {}", hook.cluster_ip));
}

#[test]
fn it_says_which_webhooks_were_called_and_why_the_others_were_not() {
    let cluster = Cluster::shared();
    let laptop = Laptop::join(&cluster.net, &cluster.authority);
    let [denying, open] = [json!({}), json!({"failurePolicy": "Ignore"})].map(|settings| deploy(&cluster, &settings));
    denying.behave(Behaviour::Deny);
    let first = Hook::service(&cluster, Family::V4, Tls::GO);
    first.add_ready_pod(10);
    first.behave(Behaviour::Deny);
    first.register_as(MUTATING, &cluster, &json!({}));
    let hidden = deploy(&cluster, &json!({"objectSelector": {"matchLabels": {"hook": first.name}}}));
    let converter = Hook::service(&cluster, Family::V4, Tls::GO);
    converter.add_ready_pod(10);
    let (crd, _) = (converter.convert(&cluster), converter.store_widget());

    let found = report(&laptop, &["--ignore=single_replica"]);
    assert_eq!(found["findings"], json!([]));
    for name in [denying.webhook(), open.webhook(), first.webhook(), crd] {
        assert!(row(&found, &name, "call").starts_with("passed"), "{name}: {found}");
    }
    assert_eq!(
        row(&found, &hidden.webhook(), "call"),
        format!("skipped: {} denies the request first", first.webhook())
    );
    assert!(row(&found, &hidden.target(), "handshake").starts_with("passed"));

    converter.behave(Behaviour::Error500);
    assert_eq!(findings(&report(&laptop, &["--ignore=single_replica"]), &converter), ["error bad_response"]);
}

#[test]
fn wait_says_what_it_waits_for_and_returns_once_that_works() {
    let cluster = Cluster::shared();
    let (laptop, hook) = (Laptop::join(&cluster.net, &cluster.authority), deploy(&cluster, &json!({})));
    hook.set_endpoints(&cluster, &[]);
    let (status, text) = laptop.check_text(&["--wait=1s"]);
    assert!(status == 1 && text.contains("error no_endpoints"), "{text}");

    let mut waiting = laptop.command(&["hookwatch", "check", "--wait=1h"]);
    let mut waiting = hookwatch_lab::Daemon::start(&mut waiting, cluster.net.folder());
    waiting.await_ready("its first round", |it| it.log().contains("waiting: no_endpoints"));
    hook.set_endpoints(&cluster, &[10]);
    assert!(waiting.wait().success());
}

/// A webhook whose one pod serves, and whose template leaves the node to the scheduler.
fn serving<'a>(stage: &'a Stage, change: impl FnOnce(&mut Value)) -> (Hook, Workload<'a>) {
    let hook = Hook::go(stage.cluster);
    let workload = stage.deploy(&hook, |pod| {
        pod["nodeName"] = Value::Null;
        change(pod);
    });
    let binding = json!({"metadata": {"name": workload.pod_name()}, "target": {"name": NODE}});
    stage.cluster.api.create("/api/v1/namespaces/default/bindings", &binding);
    workload.serve(&hook);
    let status = json!({"status": {"podIP": Family::V4.pod(10)}});
    stage.cluster.api.patch(&format!("/api/v1/namespaces/default/pods/{}/status", workload.pod_name()), &status);
    (hook, workload)
}

#[test]
fn a_pod_that_runs_and_could_not_be_replaced() {
    let (cluster, agent) = watched_cluster();
    let (stage, laptop, responder) =
        (Stage::start(&cluster), Laptop::join(&cluster.net, &cluster.authority), cluster.responder());
    responder.run("kubectl create secret generic guard-tls --from-literal=key=hunter2");
    let (hook, workload) =
        serving(&stage, |pod| pod["volumes"] = json!([{"name": "tls", "secret": {"secretName": "guard-tls"}}]));
    let assert_clean = || {
        let found = report(&laptop, &["--ignore=single_replica"]);
        assert!(
            found["findings"] == json!([]) && row(&found, &hook.target(), "restart").starts_with("passed"),
            "{found}"
        );
    };
    assert_clean();

    // A quota counts only once its controller has filled in its status.
    let quota = "kubectl create quota few --hard=pods=1 && kubectl patch quota few --subresource=status --type=merge -p \
        '{\"status\": {\"hard\": {\"pods\": \"1\"}, \"used\": {\"pods\": \"1\"}}}'";
    let security = "kubectl label namespace default pod-security.kubernetes.io/enforce";
    let table = [
        (
            "kubectl delete secret guard-tls",
            "mount_missing",
            "The Secret guard-tls",
            "kubectl create secret generic guard-tls",
        ),
        (quota, "pods_refused", "exceeded quota: few", "kubectl delete quota few"),
        (&format!("{security}=restricted"), "pods_refused", "violates PodSecurity", &format!("{security}-")),
        ("kubectl cordon cp worker-10", "node_cordoned", "was cordoned", "kubectl uncordon cp worker-10"),
    ];
    for (stage_it, rule, words, mend) in table {
        responder.run(stage_it);
        let finding = only(&laptop, &[], "cannot_restart");
        finding.assert_why(rule, &[words]);
        assert_eq!(finding["severity"], "warning");
        responder.run(mend);
    }
    assert_clean();

    println!("a rolling update that is stuck");
    let old_pod = workload.pod_name();
    cluster
        .api
        .patch(&format!("{DEPLOYMENTS}/{}", hook.name), &json!({"spec": {"strategy": {"type": "RollingUpdate"}}}));
    responder.run(&format!("kubectl set image deployment/{} webhook=acme/webhook:1.4.1", hook.name));
    until("the new pod", || hook.pod_count() == 2);
    let waiting = json!({"name": "webhook", "image": "webhook", "imageID": "", "ready": false, "restartCount": 0, "state": {"waiting": {"reason": "ImagePullBackOff"}}});
    let status = json!({"status": {"phase": "Pending", "containerStatuses": [waiting]}});
    responder.run(&format!(
        "kubectl patch $(kubectl get pods -o name | grep -v {old_pod}) --subresource=status --type=merge -p '{status}'"
    ));
    let finding = only(&laptop, &[], "cannot_restart");
    finding.assert_why("image_pull", &["to acme/webhook:1.4.1"]);
    agent
        .first(|event| event.is("risk") && event["cause"] == "cannot_restart")
        .assert_says("summary", "acme/webhook:1.4.1");
    responder.run_from_fix(&finding, "rollout undo");
    until("the new pod to go", || hook.pod_count() == 1);
    assert_clean();
}

#[test]
fn replicas_budgets_and_drains() {
    let cluster = Cluster::shared();
    let (stage, laptop, responder) =
        (Stage::start(&cluster), Laptop::join(&cluster.net, &cluster.authority), cluster.responder());
    let (mut hook, workload) = serving(&stage, |_| {});
    let _second = hook.replica(&cluster, 11, Behaviour::Answer);
    let first = workload.endpoint(10);
    responder.run(&format!("kubectl scale deployment {} --replicas=2", hook.name));
    let place_the_second_on = |node: &str| {
        let second = json!({"addresses": [Family::V4.pod(11)], "nodeName": node});
        cluster.api.patch(&format!("{SLICES}/{}", hook.name), &json!({"endpoints": [first, second]}));
    };
    let drain = format!("--drain={NODE}");

    place_the_second_on(NODE);
    only(&laptop, &[], "single_replica").assert_says("summary", &format!("are on the node {NODE}"));
    assert_eq!([laptop.check(&[]).0, laptop.check(&["--drain=cp"]).0, laptop.check(&[&drain]).0], [0, 0, 1]);
    only(&laptop, &[&drain], "drain_causes_outage").assert_says("summary", "until a replacement is ready");
    only(&laptop, &[&drain, "--drain=cp"], "drain_causes_outage").assert_says("summary", "No other node is open");
    let (status, text) = laptop.check_text(&["--drain=wroker"]);
    assert!(status == 2 && text.contains("no node of that name"), "{text}");

    let spec = json!({"minAvailable": "100%", "selector": {"matchLabels": {"app": hook.name}}});
    cluster.api.create(BUDGETS, &json!({"metadata": {"name": "guard"}, "spec": spec}));
    responder.run_from_fix(&only(&laptop, &[], "blocks_drain"), "patch poddisruptionbudget");
    let found = report(&laptop, &[&drain]);
    assert!(found["findings"] == json!([]) && row(&found, &hook.target(), "drain").contains("keeps a pod"), "{found}");
    only(&laptop, &[&drain, "--drain=cp"], "blocks_drain").assert_says("summary", "would not end");

    cluster.api.delete(&format!("{BUDGETS}/guard"));
    place_the_second_on("cp");
    assert_eq!(laptop.check(&["--strict", &drain]).0, 0);
}
