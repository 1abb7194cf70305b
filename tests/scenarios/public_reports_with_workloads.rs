//! Outages from public issue trackers, each staged with the workload, Events and logs that its cluster would have held.
//! What `status` then says must have the fix that its reporter needed.

use hookwatch_lab::{
    Agent, Cluster, Daemon, Family, Hook,
    hook::{self, Ask, Behaviour, CRDS, PODS, SERVICES, SLICES, Tls, VALIDATING},
    net::{filter, unfilter},
    pki::Authority,
    sleep_ms, until,
    workload::{NODE, Stage, Workload, seconds_ago},
};
use serde_json::{Value, json};

const CERTIFICATES: &str = "/apis/cert-manager.io/v1/namespaces/default/certificates";

/// Stages an outage of this hook, which has a Service and is not registered yet. It returns the target that fails.
type Staging = fn(&mut Scene) -> String;

/// Each report, with words that its reason, its evidence and its fix must have between them.
const FIRST_TEN: [(&str, Staging, &[&str]); 10] = [
    ("prometheus-community/helm-charts#5314", ready_before_it_listens, &["readiness probe"]),
    ("cloudfoundry-incubator/quarks-operator#436", a_url_to_a_pod_that_it_blocks, &["its own pods"]),
    ("opendatahub-io/kserve#747", injected_from_a_deleted_certificate, &["caBundle", "serving-cert"]),
    ("kyma-project/kyma#17505", a_new_certificate_that_is_not_loaded, &["rollout restart"]),
    ("openkruise/kruise-game#208", each_replica_makes_its_own_certificate, &["same certificate"]),
    ("rhobs/observability-operator#234", the_webhook_names_the_pods_port, &["8443", "patch"]),
    ("prometheus-community/helm-charts#3931", left_by_an_earlier_install, &[" delete validatingwebhookconfiguration"]),
    ("knative-extensions/eventing-kafka-broker#166", no_service_account, &["create serviceaccount"]),
    ("hivemq/helm-charts#53", the_chart_names_its_service_in_two_ways, &["patch validatingwebhookconfiguration"]),
    ("cert-manager/trust-manager#215", the_service_is_in_another_namespace, &["patch validatingwebhookconfiguration"]),
];
const SECOND_TEN: [(&str, Staging, &[&str]); 10] = [
    ("netbirdio/kubernetes-operator#257", an_image_for_another_processor, &["exec format error", "arm64"]),
    ("canonical/microk8s#1071", its_service_account_may_not_review_access, &["subjectaccessreviews", "role"]),
    ("devfile/devworkspace-operator#222", it_may_not_bind_its_port, &["bind: permission denied"]),
    ("stackrox/admission-controller-webhook-demo#17", an_answer_of_an_old_version, &["apiVersion"]),
    (
        "apache/apisix-ingress-controller#2812",
        a_policy_admits_the_services_port,
        &["allow-webhook-traffic", "pod's port"],
    ),
    ("cruise-automation/k-rail#76", the_services_port_is_changed, &["10250", "patch"]),
    ("newrelic/k8s-metadata-injection#179", a_firewall_and_a_webhook_that_fails_open, &["firewalls", "pod's port"]),
    ("openkruise/kruise#202", the_service_has_a_prefix, &["patch validatingwebhookconfiguration"]),
    ("kubeshop/helm-charts#1064", the_job_that_makes_its_secret_fails, &["webhook-cert-create", "exec format error"]),
    ("k8ssandra/k8ssandra-operator#1172", it_is_called_for_every_pod_after_an_upgrade, &["its own pods", "Selector"]),
];

const THIRD_TEN: [(&str, Staging, &[&str]); 10] = [
    ("percona/percona-xtradb-cluster-operator#2548", its_own_certificate_has_expired, &["delete", "Secret"]),
    ("rook/rook#10719", it_holds_an_expired_certificate_that_was_renewed, &["rollout restart"]),
    ("tektoncd/operator#3228", its_service_selects_a_pod_that_does_not_listen, &["patch service"]),
    ("kubernetes-sigs/lws#536", its_service_selects_another_webhook, &["patch service"]),
    ("anchore/anchore-charts#72", its_service_has_an_old_selector, &["patch service"]),
    ("kubernetes-sigs/cluster-api#2103", its_service_names_a_port_that_the_pod_lacks, &["targetPort"]),
    ("hwameistor/hwameistor#354", it_has_failed_to_publish_its_authority, &["restart"]),
    ("kubernetes-retired/hierarchical-namespaces#242", it_has_too_little_cpu, &["CPU"]),
    ("flyteorg/flyte#6867", each_node_has_a_taint, &["toleration", "dedicated"]),
    ("tigera/operator#4512", it_is_pinned_to_a_master, &["toleration", "control-plane"]),
];

struct Scene<'a> {
    stage: &'a Stage<'a>,
    cluster: &'a Cluster,
    agent: &'a Agent,
    hook: Hook,
    servers: Vec<Daemon>,
}

#[test]
fn the_first_ten() {
    judge(&FIRST_TEN);
}

#[test]
fn the_second_ten() {
    judge(&SECOND_TEN);
}

#[test]
fn the_third_ten() {
    judge(&THIRD_TEN);
}

fn judge(reports: &[(&str, Staging, &[&str])]) {
    let cluster = Cluster::shared();
    let agent = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag(), "--read-logs"]);
    let stage = Stage::start(&cluster);
    for (report, staging, needed) in reports {
        let hook = Hook::service(&cluster, Family::V4, Tls::GO);
        let mut scene = Scene { stage: &stage, cluster: &cluster, agent: &agent, hook, servers: Vec::new() };
        let target = staging(&mut scene);
        println!("{report}");
        until("the fix that its reporter needed", || {
            let said = scene.call_and_read_status(&target);
            println!("  {said}");
            needed.iter().all(|words| said.contains(words))
        });
        let name = &scene.hook.name;
        cluster.responder().run(&format!(
            "kubectl delete validatingwebhookconfiguration,service,endpointslice,deployment {name} --ignore-not-found"
        ));
        cluster.responder().run("kubectl delete networkpolicies --all");
        unfilter(&cluster.net.router);
    }
}

impl<'a> Scene<'a> {
    /// More calls at once than the apiserver keeps connections, so that they reach each pod.
    fn call_and_read_status(&self, target: &str) -> String {
        let calls = Vec::from_iter((0..36).map(|_| self.hook.start_call(Ask::sleep(250))));
        calls.into_iter().for_each(|call| drop(call.join()));
        sleep_ms(250);
        let status = self.agent.place.status();
        let row = status["targets"].as_array().unwrap().iter().find(|row| row["target"] == target);
        let verdict = row.map_or(&Value::Null, |row| &row["verdict"]);
        format!("{} {} {}", verdict["summary"], verdict["root_cause"], verdict["fix"])
    }

    fn register(&self, overrides: &Value) -> String {
        let mut settings = json!({"timeoutSeconds": 2});
        settings.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
        self.hook.register(self.cluster, &settings);
        self.hook.target()
    }

    /// `service` has the members of the webhook's reference to its Service that are wrong.
    fn register_with(&self, service: &Value) -> String {
        let mut client = self.hook.client_config(self.cluster);
        client["service"].as_object_mut().unwrap().extend(service.as_object().unwrap().clone());
        self.register(&json!({"clientConfig": client}));
        ["namespace", "name"].map(|part| client["service"][part].as_str().unwrap()).join("/")
    }

    fn serving(&self) -> Workload<'a> {
        let probe = json!({"httpGet": {"path": "/readyz", "port": 8081}});
        let workload = self.stage.deploy(&self.hook, |pod| pod["containers"][0]["readinessProbe"] = probe);
        workload.serve(&self.hook);
        workload
    }

    fn crashing(&self, code: i32, log: &[&str]) -> String {
        let workload = self.stage.deploy(&self.hook, |_| {});
        workload.log(log);
        workload.crash("Error", code);
        workload.warn("BackOff", "Back-off restarting failed container webhook");
        self.hook.set_endpoints(self.cluster, &[]);
        self.register(&json!({}))
    }

    fn serve_an_expired_certificate(&mut self) {
        self.hook.reissue(self.cluster, |params| params.not_after = rcgen::date_time_ymd(2024, 1, 1));
        self.hook.restart(self.cluster);
    }

    /// Its own pod and another workload's both have the one label that the Service selects.
    fn selecting_a_stranger(&self) -> String {
        let (name, labels) = (&self.hook.name, |app| json!({"shared": self.hook.name, "app": app}));
        self.hook.select(&json!({"shared": name}));
        let port = json!([{"containerPort": self.hook.backend.port()}]);
        let own = self.stage.deploy_named(name, &labels("webhook"), |pod| pod["containers"][0]["ports"] = port);
        let other =
            self.stage.deploy_named(&format!("operator{}", self.hook.backend.port()), &labels("operator"), |_| {});
        [&own, &other].iter().for_each(|workload| workload.run(true));
        self.hook.set_endpoints(self.cluster, &[10, 11]);
        self.cluster
            .api
            .patch(&format!("{SLICES}/{name}"), &json!({"endpoints": [own.endpoint(10), other.endpoint(11)]}));
        self.register(&json!({}))
    }

    /// Each node has this taint, and a label of the same name.
    fn unschedulable(&self, taint: &str, node_selector: Value) -> String {
        self.cluster.responder().run(&format!("kubectl label nodes --all {taint}="));
        let taints = json!({"spec": {"taints": [{"key": taint, "effect": "NoSchedule"}]}});
        self.cluster.responder().run(&format!("kubectl patch $(kubectl get nodes -o name) -p '{taints}'"));
        let workload =
            self.stage.deploy(&self.hook, |pod| (pod["nodeName"], pod["nodeSelector"]) = (Value::Null, node_selector));
        let message = "0/1 nodes are available: 1 node(s) had untolerated taint(s).";
        let condition =
            json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message});
        self.cluster
            .api
            .patch(&format!("{PODS}/{}/status", workload.pod_name()), &json!({"status": {"conditions": [condition]}}));
        workload.warn("FailedScheduling", message);
        self.hook.set_endpoints(self.cluster, &[]);
        self.register(&json!({}))
    }

    fn filter_the_pods_port(&self) {
        filter(&self.cluster.net.router, "forward", &format!("tcp dport {} drop", self.hook.backend.port()));
    }

    fn certificate_of(&self, authority: &Authority) -> std::path::PathBuf {
        authority.issue(self.cluster.net.folder(), &[format!("{}.default.svc", self.hook.name)], |_| {})
    }
}

/// As cert-manager does.
fn define_certificates(cluster: &Cluster) {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": schema});
    let names = json!({"plural": "certificates", "kind": "Certificate"});
    let spec = json!({"group": "cert-manager.io", "scope": "Namespaced", "names": names, "versions": [version]});
    cluster.api.create(CRDS, &json!({"metadata": {"name": "certificates.cert-manager.io"}, "spec": spec}));
    until("the CRD", || cluster.api.get(CERTIFICATES).is_ok());
}

fn ready_before_it_listens(scene: &mut Scene) -> String {
    let workload = scene.stage.deploy(&scene.hook, |_| {});
    workload.serve(&scene.hook);
    workload.set_status("Running", &json!({"ready": true, "state": {"running": {"startedAt": seconds_ago(0)}}}));
    scene.hook.server = None;
    scene.register(&json!({}))
}

fn a_url_to_a_pod_that_it_blocks(scene: &mut Scene) -> String {
    let mut settings = hook::for_new_pods();
    let bundle = scene.hook.client_config(scene.cluster)["caBundle"].take();
    settings["clientConfig"] =
        json!({"url": format!("https://{}/mutate-pods", scene.hook.backend), "caBundle": bundle});
    scene.hook.server = None;
    scene.cluster.api.delete(&format!("{SLICES}/{}", scene.hook.name));
    scene.register(&settings);
    scene.stage.deploy(&scene.hook, |_| {});
    scene.cluster.api.delete(&format!("{SERVICES}/{}", scene.hook.name));
    scene.hook.backend.to_string()
}

fn injected_from_a_deleted_certificate(scene: &mut Scene) -> String {
    define_certificates(scene.cluster);
    scene.serving();
    let mut entry = scene.hook.entry(scene.cluster, &json!({}));
    entry["clientConfig"]["caBundle"] = Value::Null;
    let metadata =
        json!({"name": scene.hook.name, "annotations": {"cert-manager.io/inject-ca-from": "default/serving-cert"}});
    scene.cluster.api.create(VALIDATING, &json!({"metadata": metadata, "webhooks": [entry]}));
    scene.hook.target()
}

fn a_new_certificate_that_is_not_loaded(scene: &mut Scene) -> String {
    scene.serving();
    let target = scene.register(&json!({}));
    scene.agent.await_names(&target);
    scene.hook.call();
    let entry = hook::entry(&scene.hook.name, &Authority::create("regenerated"), &json!({}));
    scene.cluster.api.patch(&format!("{VALIDATING}/{}", scene.hook.name), &json!({"webhooks": [entry]}));
    target
}

fn each_replica_makes_its_own_certificate(scene: &mut Scene) -> String {
    [10, 11].into_iter().for_each(|number| scene.hook.add_ready_pod(number));
    scene.hook.certificate = scene.certificate_of(&Authority::create("webhook-cert-ca"));
    scene.servers.push(scene.hook.replica(scene.cluster, 11, Behaviour::Answer));
    scene.hook.set_endpoints(scene.cluster, &[10, 11]);
    scene.register(&json!({}))
}

fn the_webhook_names_the_pods_port(scene: &mut Scene) -> String {
    scene.serving();
    scene.register_with(&json!({"port": 8443}))
}

fn left_by_an_earlier_install(scene: &mut Scene) -> String {
    scene.serving();
    let current = scene.hook.entry(
        scene.cluster,
        &json!({"name": "current.example.com", "objectSelector": {"matchLabels": {"install": "current"}}}),
    );
    scene.cluster.api.create(VALIDATING, &json!({"metadata": {"name": "current"}, "webhooks": [current]}));
    scene.register_with(&json!({"name": format!("old-{}", scene.hook.name)}))
}

fn no_service_account(scene: &mut Scene) -> String {
    scene.stage.deploy(&scene.hook, |pod| pod["serviceAccountName"] = json!("kafka-webhook"));
    scene.hook.set_endpoints(scene.cluster, &[]);
    scene.register(&json!({}))
}

fn the_chart_names_its_service_in_two_ways(scene: &mut Scene) -> String {
    scene.serving();
    scene.register_with(&json!({"name": format!("{}-0-1649064099-operator", scene.hook.name)}))
}

fn the_service_is_in_another_namespace(scene: &mut Scene) -> String {
    scene.serving();
    scene.cluster.api.create("/api/v1/namespaces", &json!({"metadata": {"name": "helm-charts"}}));
    scene.register_with(&json!({"namespace": "helm-charts"}))
}

fn an_image_for_another_processor(scene: &mut Scene) -> String {
    let labels = json!({"kubernetes.io/arch": "arm64"});
    scene.cluster.api.patch(&format!("/api/v1/nodes/{NODE}"), &json!({"metadata": {"labels": labels}}));
    scene.crashing(255, &["exec /usr/local/bin/operator: exec format error"])
}

fn its_service_account_may_not_review_access(scene: &mut Scene) -> String {
    let refusal = r#"E1231 08:01:27.483248 1 errors.go:77] subjectaccessreviews.authorization.k8s.io is forbidden: User "system:serviceaccount:default:default" cannot create resource "subjectaccessreviews" in API group "authorization.k8s.io" at the cluster scope"#;
    scene.serving().log(&[refusal]);
    scene.hook.behave(Behaviour::Error500);
    scene.register(&json!({}))
}

fn it_may_not_bind_its_port(scene: &mut Scene) -> String {
    let log = [
        "2026-12-31T15:36:42.325Z INFO webhook.server ERROR: Could not evaluate if admission webhook configurations are available",
        r#"2026-12-31T15:36:48.940Z ERROR cmd Manager exited non-zero {"error": "listen tcp :443: bind: permission denied"}"#,
        "main.main",
        "\t/operator/webhook/main.go:94",
    ];
    scene.crashing(1, &log)
}

fn an_answer_of_an_old_version(scene: &mut Scene) -> String {
    scene.serving();
    scene.hook.behave(Behaviour::WrongVersion);
    scene.register(&json!({}))
}

fn a_policy_admits_the_services_port(scene: &mut Scene) -> String {
    scene.serving();
    let spec =
        json!({"podSelector": {"matchLabels": {"app": scene.hook.name}}, "ingress": [{"ports": [{"port": 443}]}]});
    let policy = json!({"metadata": {"name": "allow-webhook-traffic"}, "spec": spec});
    scene.cluster.api.create("/apis/networking.k8s.io/v1/namespaces/default/networkpolicies", &policy);
    scene.filter_the_pods_port();
    scene.register(&json!({"failurePolicy": "Ignore"}))
}

fn the_services_port_is_changed(scene: &mut Scene) -> String {
    scene.serving();
    let target = scene.register(&json!({}));
    scene.agent.await_names(&target);
    let ports = json!([{"name": "https", "port": 10250, "targetPort": scene.hook.backend.port()}]);
    scene.cluster.api.patch(&format!("{SERVICES}/{}", scene.hook.name), &json!({"spec": {"ports": ports}}));
    target
}

fn a_firewall_and_a_webhook_that_fails_open(scene: &mut Scene) -> String {
    scene.serving();
    scene.filter_the_pods_port();
    scene.register(&json!({"failurePolicy": "Ignore"}))
}

fn the_service_has_a_prefix(scene: &mut Scene) -> String {
    scene.serving();
    scene.register_with(&json!({"name": scene.hook.name.trim_start_matches("gu")}))
}

fn the_job_that_makes_its_secret_fails(scene: &mut Scene) -> String {
    let (api, job) = (&scene.cluster.api, "webhook-cert-create");
    let container =
        json!({"name": "create", "image": "acme/certgen:1.0.11", "args": ["create", "--secret-name=webhook-cert"]});
    let spec = json!({"nodeName": NODE, "restartPolicy": "OnFailure", "containers": [container]});
    api.create(
        "/apis/batch/v1/namespaces/default/jobs",
        &json!({"metadata": {"name": job}, "spec": {"template": {"spec": spec}}}),
    );
    let uid = api.get(&format!("/apis/batch/v1/namespaces/default/jobs/{job}")).json()["metadata"]["uid"].take();
    let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": job, "uid": uid, "controller": true});
    let metadata = json!({"name": format!("{job}-x7k2p"), "labels": {"job-name": job}, "ownerReferences": [owner]});
    api.create(PODS, &json!({"metadata": metadata, "spec": spec}));
    let message = "failed to create containerd task: unable to start container process: exec format error";
    let exit = json!({"terminated": {"reason": "StartError", "exitCode": 128, "message": message, "finishedAt": seconds_ago(3)}});
    let status = json!({"name": "create", "image": "certgen", "imageID": "", "ready": false, "restartCount": 3, "state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": exit});
    api.patch(
        &format!("{PODS}/{job}-x7k2p/status"),
        &json!({"status": {"phase": "Running", "containerStatuses": [status]}}),
    );

    let volume = json!({"name": "cert", "secret": {"secretName": "webhook-cert"}});
    let workload = scene.stage.deploy(&scene.hook, |pod| pod["volumes"] = json!([volume]));
    workload.set_status("Pending", &json!({"state": {"waiting": {"reason": "ContainerCreating"}}}));
    workload.warn("FailedMount", r#"MountVolume.SetUp failed for volume "cert" : secret "webhook-cert" not found"#);
    scene.hook.set_endpoints(scene.cluster, &[]);
    scene.register(&json!({}))
}

fn it_is_called_for_every_pod_after_an_upgrade(scene: &mut Scene) -> String {
    let workload = scene.serving();
    let target = scene.register(&hook::for_new_pods());
    scene.hook.set_endpoints(scene.cluster, &[]);
    scene.cluster.api.delete(&format!("{PODS}/{}", workload.pod_name()));
    target
}

fn its_own_certificate_has_expired(scene: &mut Scene) -> String {
    scene.serving();
    scene.serve_an_expired_certificate();
    scene.register(&json!({}))
}

fn it_holds_an_expired_certificate_that_was_renewed(scene: &mut Scene) -> String {
    define_certificates(scene.cluster);
    let spec = json!({"secretName": "admission", "dnsNames": [format!("{}.default.svc", scene.hook.name)]});
    let conditions = json!([{"type": "Ready", "status": "True"}]);
    let status = json!({"notBefore": seconds_ago(300), "notAfter": "2099-01-01T00:00:00Z", "conditions": conditions});
    let certificate = json!({"apiVersion": "cert-manager.io/v1", "kind": "Certificate", "metadata": {"name": "admission"}, "spec": spec, "status": status});
    scene.cluster.api.create(CERTIFICATES, &certificate);
    its_own_certificate_has_expired(scene)
}

fn its_service_selects_a_pod_that_does_not_listen(scene: &mut Scene) -> String {
    scene.selecting_a_stranger()
}

fn its_service_selects_another_webhook(scene: &mut Scene) -> String {
    scene.hook.certificate =
        Authority::create("other").issue(scene.cluster.net.folder(), &["other.default.svc".into()], |_| {});
    scene.servers.push(scene.hook.replica(scene.cluster, 11, Behaviour::Answer));
    scene.selecting_a_stranger()
}

fn its_service_has_an_old_selector(scene: &mut Scene) -> String {
    let name = &scene.hook.name;
    scene.hook.select(&json!({"app": name, "release": "aac"}));
    let labels = json!({"app.kubernetes.io/name": name, "app.kubernetes.io/instance": "aac"});
    scene.stage.deploy_named(name, &labels, |_| {}).run(true);
    scene.hook.set_endpoints(scene.cluster, &[]);
    scene.register(&json!({}))
}

fn its_service_names_a_port_that_the_pod_lacks(scene: &mut Scene) -> String {
    let (name, port) =
        (&scene.hook.name, json!([{"name": "webhook-server", "containerPort": scene.hook.backend.port()}]));
    scene.stage.deploy(&scene.hook, |pod| pod["containers"][0]["ports"] = port).serve(&scene.hook);
    let ports = json!([{"name": "https", "port": 443, "targetPort": "webhook-service"}]);
    scene.cluster.api.patch(&format!("{SERVICES}/{name}"), &json!({"spec": {"ports": ports}}));
    // The EndpointSlice controller then lists the pod with no port.
    scene.cluster.api.patch(&format!("{SLICES}/{name}"), &json!({"ports": null}));
    until("kube-proxy to follow", || !scene.cluster.rules().contains(&scene.hook.backend.to_string()));
    scene.register(&json!({}))
}

fn it_has_failed_to_publish_its_authority(scene: &mut Scene) -> String {
    scene.serving().log(&[
        r#"level=error msg="failed to create admission config" error="dial tcp 100.64.0.1:443: i/o timeout""#,
        r#"level=info msg="admission server at :18443""#,
        "http: TLS handshake error from 192.0.2.1:38494: remote error: tls: bad certificate",
    ]);
    scene.hook.certificate = scene.certificate_of(&Authority::create("made-at-start"));
    scene.hook.restart(scene.cluster);
    scene.register(&json!({}))
}

fn it_has_too_little_cpu(scene: &mut Scene) -> String {
    let resources = json!({"limits": {"cpu": "100m", "memory": "300Mi"}});
    scene.stage.deploy(&scene.hook, |pod| pod["containers"][0]["resources"] = resources).serve(&scene.hook);
    scene.hook.behave(Behaviour::Hang);
    scene.register(&json!({}))
}

fn each_node_has_a_taint(scene: &mut Scene) -> String {
    scene.unschedulable("dedicated", Value::Null)
}

fn it_is_pinned_to_a_master(scene: &mut Scene) -> String {
    let role = "node-role.kubernetes.io/control-plane";
    scene.unschedulable(role, json!({role: ""}))
}
