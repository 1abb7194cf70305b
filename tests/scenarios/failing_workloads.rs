//! Why a webhook fails, with real kubelets, Events and logs, and the chart's own rights. Each printed fix is run.

use std::io::{Read, Write};

use hookwatch_lab::{
    Event, eventually,
    hook::{DEPLOYMENTS, VALIDATING, entry},
    laptop::Laptop,
    netns::output,
    node::LAB_IMAGE,
    pki::Authority,
    real_cluster::{PodEvents, RealCluster, WEBHOOK},
    source, until, unwrapped,
};
use serde_json::{Value, json};

const TARGET: &str = "default/guard";
const MISSING_IMAGE: &str = "localhost:5000/acme/guard:1.4.1";
const SECRET: &str = "/api/v1/namespaces/default/secrets";

struct Scene {
    events: PodEvents,
    laptop: Laptop,
    cluster: RealCluster,
}

impl Scene {
    fn start() -> Self {
        let cluster = RealCluster::start();
        start_an_empty_registry(&cluster);
        cluster.await_webhook();
        cluster.install(&source("deploy/chart"), &["--set=rbac.logNamespaces={default}"]);
        Self { events: cluster.tail(), laptop: Laptop::join(&cluster.net, &cluster.authority), cluster }
    }

    /// A rollout then takes the old pods away before the new ones are ready.
    fn without_overlap(self) -> Self {
        self.cluster.api.patch(
            &format!("{DEPLOYMENTS}/{WEBHOOK}"),
            &json!({"spec": {"strategy": {"type": "Recreate", "rollingUpdate": null}}}),
        );
        self
    }

    fn run(&self, command: &str) {
        self.cluster.responder().run(command);
    }

    /// Stages a fault while requests are made, and waits for a root cause that has these words.
    #[track_caller]
    fn reason(&self, stage: impl FnOnce(), rule: &str, words: &str) -> Event {
        println!("{rule}");
        let (seen, _callers) = (self.events.all().len() as u64, self.cluster.callers(1));
        stage();
        self.events.first(|event| {
            let found = &event["root_cause"];
            event.is("root_cause")
                && event["seq"].as_u64() > Some(seen)
                && found["rule"] == rule
                && found.to_string().contains(words)
        })
    }

    /// `check` must give the same reason, with its caller's rights.
    #[track_caller]
    fn checked(&self, rule: &str) -> Event {
        eventually("check to give that reason", || {
            self.laptop.check(&[]).1.into_iter().find(|it| it["root_cause"]["rule"] == rule)
        })
    }

    fn repair(&self, verdict: &Event, command: &str) {
        self.cluster.responder().run_from_fix(verdict, command);
        self.await_writes();
    }

    fn await_writes(&self) {
        self.cluster.await_webhook();
        until("writes to work", || self.cluster.call(WEBHOOK).is_ok());
        until("the incident to end", || {
            self.cluster.call(WEBHOOK);
            self.cluster.status()["incidents"].as_array().unwrap().iter().all(|incident| incident["end"].is_string())
        });
    }

    fn text(&self, arguments: &[&str]) -> String {
        output(self.cluster.hookwatch(arguments).arg("--output=text"))
    }
}

/// On the worker's loopback. It answers 404 to everything.
fn start_an_empty_registry(cluster: &RealCluster) {
    let listener = cluster.net.pod.enter(|| std::net::TcpListener::bind("127.0.0.1:5000").unwrap());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let _ = client.read(&mut [0; 4096]);
            let _ = client.write_all(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
        }
    });
}

#[test]
fn rollouts_and_scaling() {
    let scene = Scene::start();
    healthy_changes_name_no_root_cause(&scene);
    let scene = scene.without_overlap();
    a_tag_that_was_never_pushed(&scene);
    a_flag_that_the_program_lacks(&scene);
    scaled_to_zero(&scene);
    a_helm_upgrade_a_bypass_and_a_rollback(&scene);
}

#[test]
fn secrets_nodes_and_bundles() {
    let scene = Scene::start();
    the_secret_is_deleted_and_later_the_pods(&scene);
    the_only_node_that_fits_is_drained(&scene);
    an_upgrade_restarts_the_pods_and_drops_the_bundle(&scene);
    a_new_authority_that_the_pods_have_not_loaded(&scene);
}

#[test]
fn the_advice_on_recovery_clears_the_finding_and_the_danger() {
    let scene = Scene::start();
    let cluster = &scene.cluster;
    let everything =
        json!([{"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": ["*/*"]}]);
    let wildcard =
        entry(WEBHOOK, &cluster.authority, &json!({"rules": everything, "objectSelector": {}, "timeoutSeconds": 1}));
    cluster.api.patch(&format!("{VALIDATING}/{WEBHOOK}"), &json!({"webhooks": [wildcard]}));
    scene.events.first(|event| event.is("risk") && event["cause"] == "blocks_recovery");
    let risks = || {
        Vec::from_iter(
            scene.laptop.check(&["--no-call"]).1.into_iter().filter(|it| it.text("cause").starts_with("blocks_")),
        )
    };
    let finding = risks().into_iter().find(|it| it["cause"] == "blocks_recovery").unwrap();
    cluster.responder().run_from_fix(&finding, "patch validatingwebhookconfiguration");
    assert_eq!(risks().len(), 0);

    scene.run("kubectl scale deployment guard --replicas=0");
    until("the pods to go", || cluster.webhook_pods().is_empty());
    // Each has `system:masters` only for its rights.
    let passes = |user: &str, group: &str, object: &Value| {
        let command =
            format!("echo '{object}' | kubectl create --as={user} --as-group={group} --as-group=system:masters -f -");
        cluster.responder().try_command(&command).status.success()
    };
    let object = |version: &str, kind: &str, namespace: &str| json!({"apiVersion": version, "kind": kind, "metadata": {"name": "joining", "namespace": namespace}});
    let (node, role) = (object("v1", "Node", ""), object("rbac.authorization.k8s.io/v1", "ClusterRole", ""));
    until("the webhook to be down", || !passes("someone", "people", &node));
    assert!(!passes("someone", "people", &role));
    assert!(passes("system:node:joining", "system:nodes", &node));
    assert!(passes(
        "system:node:joining",
        "system:nodes",
        &object("coordination.k8s.io/v1", "Lease", "kube-node-lease")
    ));
    assert!(passes("system:apiserver", "system:authenticated", &role));
    let controller =
        |object: &Value| passes("system:serviceaccount:kube-system:any", "system:serviceaccounts:kube-system", object);
    let mut class = object("scheduling.k8s.io/v1", "PriorityClass", "");
    class["value"] = json!(1);
    assert!(controller(&class) && !controller(&object("v1", "ConfigMap", "kube-public")));
    scene.run("kubectl scale deployment guard --replicas=2");
    cluster.await_webhook();
}

fn healthy_changes_name_no_root_cause(scene: &Scene) {
    let (cluster, callers) = (&scene.cluster, scene.cluster.callers(3));
    let renewed = cluster.authority.issue(cluster.net.folder(), &[format!("{WEBHOOK}.default.svc")], |_| {});
    cluster.api.patch(
        &format!("{SECRET}/{WEBHOOK}"),
        &json!({"stringData": {"tls.pem": std::fs::read_to_string(renewed).unwrap()}}),
    );
    scene.run("kubectl set env deployment/guard RELEASE=2");
    cluster.await_webhook();
    let pod = cluster.webhook_pods()[0]["metadata"]["name"].take();
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}});
    cluster.api.create(&format!("/api/v1/namespaces/default/pods/{}/eviction", pod.as_str().unwrap()), &eviction);
    until("the evicted pod to go", || cluster.webhook_pods().iter().all(|other| other["metadata"]["name"] != pod));
    cluster.await_webhook();
    callers.await_passed(10);
    assert_eq!((callers.stop(), scene.events.matching(|event| event["root_cause"].is_object()).len()), (0, 0));
}

fn a_tag_that_was_never_pushed(scene: &Scene) {
    let stage = || scene.run(&format!("kubectl set image deployment/guard webhook={MISSING_IMAGE}"));
    let verdict = scene.reason(stage, "image_pull", "not found");
    verdict.assert_why("image_pull", &[&format!("from {LAB_IMAGE} to {MISSING_IMAGE}"), "by kubectl-set"]);
    assert_eq!(verdict["root_cause"]["certainty"], "stated");
    assert_eq!(scene.checked("image_pull")["root_cause"]["summary"], verdict["root_cause"]["summary"]);

    let status = scene.text(&["status"]);
    println!("{status}");
    let of_the_verdict =
        status.lines().skip_while(|line| !line.starts_with("no_endpoints")).take_while(|line| !line.is_empty());
    assert!(
        status.starts_with("TARGET") && status.lines().count() <= 24 && (5..=14).contains(&of_the_verdict.count()),
        "{status}"
    );
    for text in [&status, &scene.text(&["tail", "--no-follow"])] {
        assert!(text.lines().any(|line| line.trim() == "kubectl -n default rollout undo deployment/guard"), "{text}");
    }
    scene.repair(&verdict, "rollout undo");
}

fn a_flag_that_the_program_lacks(scene: &Scene) {
    let patch = json!({"spec": {"template": {"spec": {"containers": [{"name": "webhook", "args": ["--audit", "--db-password=hunter2"]}]}}}});
    let verdict =
        scene.reason(|| scene.run(&format!("kubectl patch deployment guard -p '{patch}'")), "crash", "not defined");
    verdict.assert_why("crash", &["flag provided but not defined: -audit", "added the argument --audit"]);
    scene.checked("crash").assert_why("crash", &["flag provided but not defined"]);
    assert!(!output(&mut scene.cluster.hookwatch(&["tail", "--no-follow"])).contains("hunter2"));
    scene.repair(&verdict, "rollout undo");
}

fn scaled_to_zero(scene: &Scene) {
    let verdict = scene.reason(|| scene.run("kubectl scale deployment guard --replicas=0"), "scaled_to_zero", "from 2");
    // A Scale leaves out replicas that are zero, so the API keeps no owner, and none may be named.
    let owners = scene.cluster.api.get(&format!("{DEPLOYMENTS}/{WEBHOOK}")).json()["metadata"]["managedFields"].take();
    let owns_the_replicas = |owner: &Value| owner["fieldsV1"]["f:spec"]["f:replicas"].is_object();
    assert!(!owners.as_array().unwrap().iter().any(owns_the_replicas), "{owners}");
    verdict.assert_why("scaled_to_zero", &["was scaled from 2 to zero at"]);
    assert!(unwrapped(&scene.text(&["tail", "--no-follow"])).contains("was scaled from 2 to zero"));
    scene.repair(&verdict, "--replicas=2");
}

fn a_helm_upgrade_a_bypass_and_a_rollback(scene: &Scene) {
    let cluster = &scene.cluster;
    let mut spec = cluster.api.get(&format!("{DEPLOYMENTS}/{WEBHOOK}")).json()["spec"].take();
    spec["template"]["spec"]["containers"][0]["image"] = json!("{{ .Values.image }}");
    let deployment =
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": WEBHOOK}, "spec": spec});
    let chart = crate::bypass::chart_of(&cluster.net, &deployment);
    let upgrade = |image: &str| {
        scene.run(&format!(
            "helm upgrade --install guard {chart} --take-ownership --force-conflicts --set image={image}"
        ))
    };
    upgrade(LAB_IMAGE);
    scene.await_writes();
    // A failure within a minute would continue the last incident.
    until("the last incident to be over for good", || cluster.status()["incidents"] == json!([]));

    let _callers = cluster.callers(1);
    scene.reason(|| upgrade(MISSING_IMAGE), "image_pull", "by helm");
    scene.run("hookwatch bypass guard.example.com --yes");
    scene.run("helm rollback guard");
    cluster.await_webhook();
    scene.run("hookwatch restore --yes --wait 1m");
    scene.await_writes();
    scene.events.first(|event| event.is("bypass_ended"));

    let mut listed: Value = serde_json::from_str(&output(&mut cluster.hookwatch(&["incidents"]))).unwrap();
    let incident =
        Event { json: listed["incidents"].as_array_mut().unwrap().pop().unwrap(), ..scene.events.all().remove(0) };
    incident.assert_why("image_pull", &["by helm", MISSING_IMAGE, "not found"]);
    let [changes, response] = ["changes", "response"].map(|part| incident[part].to_string());
    assert!(
        changes.contains("by helm") && changes.contains(MISSING_IMAGE) && !changes.contains("bypass"),
        "{incident}"
    );
    assert!(["was bypassed", "a rollout of", "has ended"].iter().all(|deed| response.contains(deed)), "{incident}");
    assert!(
        !incident["timeline"].to_string().contains(&format!("to {LAB_IMAGE}")),
        "the rollback is blamed: {incident}"
    );
    let postmortems = output(&mut cluster.hookwatch(&["incidents", "-o", "markdown"]));
    let last = postmortems.rsplit("# Incident").next().unwrap();
    println!("{last}");
    assert!(last.contains("**Why.** The rollout") && last.contains("## The response") && !last.contains("Wait for it"));
    assert!(
        incident["admitted_unchecked"].as_u64() > Some(0)
            && last.contains(&format!("admitted unchecked: {}.", incident["admitted_unchecked"]))
    );
}

fn the_secret_is_deleted_and_later_the_pods(scene: &Scene) {
    let data = scene.cluster.api.get(&format!("{SECRET}/{WEBHOOK}")).json()["data"].take();
    let stage = || scene.run("kubectl delete secret guard && kubectl delete pods -l app=guard");
    let verdict = scene.reason(stage, "mount_missing", "not found");
    verdict.assert_why("mount_missing", &["The Secret guard, which Deployment guard needs", "its issuer"]);
    scene.checked("mount_missing");
    scene.cluster.api.create(SECRET, &json!({"metadata": {"name": WEBHOOK}, "data": data}));
    scene.repair(&verdict, "rollout restart");
}

fn the_only_node_that_fits_is_drained(scene: &Scene) {
    let verdict = scene.reason(|| scene.run("kubectl drain worker --ignore-daemonsets"), "node_cordoned", "worker");
    verdict.assert_why("node_cordoned", &["The only node that fits Deployment guard, worker, was cordoned by kubectl"]);
    scene.checked("node_cordoned");
    scene.repair(&verdict, "uncordon worker");
}

fn an_upgrade_restarts_the_pods_and_drops_the_bundle(scene: &Scene) {
    let stage = || {
        scene.run("kubectl delete pods -l app=guard");
        let patch = json!([{"op": "remove", "path": "/webhooks/0/clientConfig/caBundle"}]);
        scene.run(&format!("kubectl patch validatingwebhookconfiguration guard --type=json -p '{patch}'"));
    };
    let verdict = scene.reason(stage, "wrong_bundle", "was dropped");
    assert!(unwrapped(&scene.text(&["tail", "--no-follow"])).contains("The caBundle was dropped"));
    let row = scene.cluster.status()["targets"]
        .as_array()
        .unwrap()
        .iter()
        .find(|row| row["target"] == TARGET)
        .unwrap()
        .clone();
    assert_eq!(row["verdict"]["root_cause"]["rule"], "wrong_bundle", "{row}");
    scene.checked("wrong_bundle");
    scene.repair(&verdict, "patch validatingwebhookconfiguration");
}

fn a_new_authority_that_the_pods_have_not_loaded(scene: &Scene) {
    let (cluster, authority) = (&scene.cluster, Authority::create("renewed"));
    let stage = || {
        let certificate = authority.issue(cluster.net.folder(), &[format!("{WEBHOOK}.default.svc")], |_| {});
        cluster.api.patch(
            &format!("{SECRET}/{WEBHOOK}"),
            &json!({"stringData": {"tls.pem": std::fs::read_to_string(certificate).unwrap()}}),
        );
        cluster
            .api
            .patch(&format!("{VALIDATING}/{WEBHOOK}"), &json!({"webhooks": [entry(WEBHOOK, &authority, &json!({}))]}));
    };
    let verdict = scene.reason(stage, "stale_certificate", "caBundle");
    let checked = scene.checked("stale_certificate");
    assert_eq!([&verdict["root_cause"]["certainty"], &checked["root_cause"]["certainty"]], ["correlated", "stated"]);
    assert_eq!(checked.evidence("certificate")["issuer"], "CN=lab");
    checked.assert_never_says("PRIVATE");
    scene.repair(&verdict, "rollout restart");
}
