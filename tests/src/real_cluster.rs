//! A master and a worker with real kubelets, joined by VXLAN. The apiserver is a static pod, webhooks
//! are Deployments, and hookwatch comes from its chart and its image.

use std::{
    ops::Deref,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};

use crate::{
    Daemon, Net,
    agent::Events,
    api::{Api, Reply, TOKEN},
    artefact,
    callers::Callers,
    cluster::{self, PlaneSetup, ProxyMode},
    counts, eventually,
    hook::{self, Ask, DEPLOYMENTS, SERVICES, VALIDATING},
    netns::output,
    node::{LAB_IMAGE, Node, NodeSetup},
    overlay::{MASTER, Overlay, WORKER},
    pki::Authority,
    program,
    responder::Responder,
    until,
};

pub const WEBHOOK: &str = "guard";

const CONTROLLERS: &str =
    "daemonset,deployment,replicaset,endpointslice,serviceaccount,root-ca-cert-publisher,nodelifecycle";

pub struct RealCluster {
    pub api: Api,
    pub proxy: Option<Daemon>,
    pub authority: Authority,
    pub kubeconfig: PathBuf,
    _controllers: [Daemon; 2],
    pub master: Node,
    _worker: Node,
    pub plane: PlaneSetup,
    /// Last, so that its folder outlasts the programs.
    pub net: Net,
}

/// `hookwatch tail` in the agent's pod.
pub struct PodEvents {
    events: Events,
    _kubectl: Daemon,
}

impl Deref for PodEvents {
    type Target = Events;

    fn deref(&self) -> &Events {
        &self.events
    }
}

impl RealCluster {
    pub fn start() -> Self {
        Self::with_images(&[])
    }

    /// The master gets these besides the lab's and this tree's.
    pub fn with_images(more: &[PathBuf]) -> Self {
        Self::start_with(more, |_, _| {})
    }

    /// `prepare` runs before the apiserver starts, and may add to its flags.
    pub fn start_with(more: &[PathBuf], prepare: impl FnOnce(&Net, &mut PlaneSetup)) -> Self {
        let (net, authority) = (Net::create(), Authority::create("lab"));
        Overlay::Vxlan.lay(&net);
        let mut plane = PlaneSetup::create(&net.host, &net, &authority, &[]);
        prepare(&net, &mut plane);
        let kubeconfig =
            net.write("kubeconfig", cluster::kubeconfig(&format!("https://{MASTER}:6443"), &authority, TOKEN));
        let own = [artefact("HOOKWATCH_FIXTURES", "lab.oci.tar"), artefact("HOOKWATCH_DIST", ".oci.tar")];
        let images = [&own, more].concat();
        let setup = NodeSetup { name: "cp", address: MASTER, number: 0, kubeconfig: &kubeconfig, images: &images };
        let mut master = Node::start(&net, &net.host, &setup);
        write_static_pod(&master, &plane, 1);
        let worker = Node::start(
            &net,
            &net.pod,
            &NodeSetup { name: "worker", address: WORKER, number: 1, images: &images[..1], ..setup },
        );
        master.daemon.await_ready("the apiserver's pod", |_| plane.is_served());
        let api = plane.api.clone();
        net.counts.read_from(&api);

        let mut scheduler = net.host.command(program("kube-scheduler"));
        scheduler.arg("--kubeconfig").arg(&kubeconfig).args(["--secure-port=0", "--leader-elect=false"]);
        let controllers = [
            cluster::controllers(&net, &kubeconfig, &authority, CONTROLLERS),
            Daemon::start(&mut scheduler, net.folder()),
        ];
        until("both nodes", || ["cp", "worker"].iter().all(|node| api.get(&format!("/api/v1/nodes/{node}")).is_ok()));
        let role = "node-role.kubernetes.io/control-plane";
        api.patch(
            "/api/v1/nodes/cp",
            &json!({"metadata": {"labels": {role: ""}}, "spec": {"taints": [{"key": role, "effect": "NoSchedule"}]}}),
        );
        let proxy = Some(ProxyMode::Nftables.start(&net, &kubeconfig));
        let cluster =
            Self { api, proxy, authority, kubeconfig, _controllers: controllers, master, _worker: worker, plane, net };
        cluster.deploy_webhook();
        cluster
    }

    /// Two replicas on the worker, which drain before they stop.
    fn deploy_webhook(&self) {
        let names = [format!("{WEBHOOK}.default.svc"), "v6.default.svc".into()];
        let certificate = std::fs::read_to_string(self.authority.issue(self.net.folder(), &names, |_| {})).unwrap();
        self.api.create(
            "/api/v1/namespaces/default/secrets",
            &json!({"metadata": {"name": WEBHOOK}, "stringData": {"tls.pem": certificate}}),
        );
        let container = json!({
            "name": "webhook", "image": LAB_IMAGE, "imagePullPolicy": "IfNotPresent",
            "command": ["/go-webhook", "", "8443", "/tls/tls.pem", "/no-behaviour"],
            "ports": [{"name": "https", "containerPort": 8443}],
            "readinessProbe": {"tcpSocket": {"port": "https"}, "periodSeconds": 1},
            "volumeMounts": [{"name": "tls", "mountPath": "/tls"}],
        });
        let labels = json!({"app": WEBHOOK});
        let pod = json!({"containers": [container], "volumes": [{"name": "tls", "secret": {"secretName": WEBHOOK}}]});
        let spec = json!({"replicas": 2, "selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
        self.api.create(DEPLOYMENTS, &json!({"metadata": {"name": WEBHOOK}, "spec": spec}));
        self.expose(WEBHOOK, "IPv4", &json!({}));
    }

    /// A Service for the webhook's pods, and a configuration of the same name that calls it.
    pub fn expose(&self, name: &str, family: &str, overrides: &Value) {
        let spec = json!({"selector": {"app": WEBHOOK}, "ipFamilies": [family], "ports": [{"port": 443, "targetPort": "https"}]});
        self.api.create(SERVICES, &json!({"metadata": {"name": name}, "spec": spec}));
        self.api.create(
            VALIDATING,
            &json!({"metadata": {"name": name}, "webhooks": [hook::entry(name, &self.authority, overrides)]}),
        );
    }

    pub fn kubectl(&self, arguments: &[&str]) -> Command {
        let mut command = cluster::kubectl(&self.net, &self.kubeconfig);
        command.args(arguments);
        command
    }

    pub fn responder(&self) -> Responder<'_> {
        Responder { net: &self.net, kubeconfig: &self.kubeconfig, api: &self.api }
    }

    pub fn await_rollout(&self, namespace: &str, workload: &str) {
        output(&mut self.kubectl(&["-n", namespace, "rollout", "status", "--timeout=120s", workload]));
    }

    /// Waits until both replicas are ready, no other is left, and calls go through.
    pub fn await_webhook(&self) {
        self.await_rollout("default", &format!("deployment/{WEBHOOK}"));
        until("the old pods to go", || self.webhook_pods().len() == 2);
        until("kube-proxy to follow", || {
            let rules = ProxyMode::Nftables.rules(&self.net);
            self.webhook_pods()
                .iter()
                .all(|pod| rules.contains(&format!("{}:8443", pod["status"]["podIP"].as_str().unwrap())))
        });
    }

    pub fn webhook_pods(&self) -> Vec<Value> {
        self.api.get("/api/v1/namespaces/default/pods").ok().json()["items"].as_array().unwrap().clone()
    }

    pub fn replace_webhook_pods(&self) {
        output(&mut self.kubectl(&["rollout", "restart", &format!("deployment/{WEBHOOK}")]));
        self.await_webhook();
    }

    pub fn call(&self, name: &str) -> Reply {
        hook::caller(&self.api, name)(Ask::default())
    }

    pub fn callers(&self, count: usize) -> Callers {
        Callers::start_with(hook::caller(&self.api, WEBHOOK), count, Ask::default())
    }

    /// The kubelet replaces the static pod, since its manifest has changed.
    pub fn replace_apiserver(&self) {
        let started = || {
            Some(
                self.api
                    .try_request("GET", "/metrics", &Value::Null)
                    .ok()?
                    .body
                    .lines()
                    .find(|line| line.starts_with("process_start_time"))?
                    .to_owned(),
            )
        };
        let before = started();
        self.net.counts.carry_over();
        write_static_pod(&self.master, &self.plane, fastrand::u32(2..));
        until("the new apiserver", || started().is_some_and(|now| Some(now) != before) && self.plane.is_served());
    }

    /// Its BPF programs are on the apiserver's pod, and it has logged no warning.
    pub fn assert_agent_sees_calls(&self) {
        let status = self.status();
        assert!(
            status["calls_watched"] == true
                && status["probes"][0].as_str().unwrap().contains("/kubepods/besteffort/pod"),
            "{status}"
        );
        let log = output(&mut self.kubectl(&["-n", "kube-system", "logs", "daemonset/hookwatch"]));
        assert!(!log.contains("WARN"), "{log}");
    }

    pub fn install(&self, chart: &Path, flags: &[&str]) {
        cluster::install_chart(&self.net, &self.kubeconfig, chart, flags);
        self.await_rollout("kube-system", "daemonset/hookwatch");
        until("the agent's names", || self.status()["names"] == "current");
    }

    pub fn hookwatch(&self, arguments: &[&str]) -> Command {
        self.kubectl(
            &[&["-n", "kube-system", "exec", "-i", "daemonset/hookwatch", "--", "hookwatch"], arguments].concat(),
        )
    }

    pub fn status(&self) -> Value {
        eventually("the agent's status", || {
            serde_json::from_slice(&self.hookwatch(&["status"]).output().unwrap().stdout).ok()
        })
    }

    /// All that the journal holds, and then what happens.
    pub fn tail(&self) -> PodEvents {
        let mut kubectl = Daemon::piped(&mut self.hookwatch(&["tail"]), self.net.folder());
        let events = Events::collect(kubectl.child.stdout.take().unwrap());
        events.first(|event| event.is("started"));
        PodEvents { events, _kubectl: kubectl }
    }

    /// For an agent that was there before the first failed call.
    pub fn await_equal_counts(&self) {
        until("the agent's counts to equal the apiserver's", || {
            let metrics = output(&mut self.kubectl(&["get", "--raw", &format!("{}/proxy/metrics", self.agent_pod())]));
            let failures = |counts: counts::FailureCounts| {
                Vec::from_iter(
                    counts.into_iter().filter(|(key, count)| *count > 0 && self.net.counts.is_registered(&key.0)),
                )
            };
            Some(failures(counts::of_agent(&metrics))) == self.net.counts.read().map(failures)
        });
    }

    fn agent_pod(&self) -> String {
        let pods = "/api/v1/namespaces/kube-system/pods";
        let listed = self.api.get(&format!("{pods}?labelSelector=app.kubernetes.io/name=hookwatch")).ok().json();
        format!("{pods}/{}:9447", listed["items"][0]["metadata"]["name"].as_str().unwrap())
    }
}

/// The program and its files come from the host, as kubeadm's certificates do.
fn write_static_pod(master: &Node, plane: &PlaneSetup, revision: u32) {
    let libraries = ["/lib", "/lib64"].map(PathBuf::from).into_iter().filter(|path| path.exists());
    let in_place = libraries.chain([plane.folder.clone()]).map(|path| (path.clone(), path));
    let places =
        Vec::from_iter(in_place.chain([("/kube-apiserver".into(), program("kube-apiserver").canonicalize().unwrap())]));
    let mounts =
        places.iter().enumerate().map(|(n, (inside, _))| json!({"name": format!("v{n}"), "mountPath": inside}));
    let volumes =
        places.iter().enumerate().map(|(n, (_, path))| json!({"name": format!("v{n}"), "hostPath": {"path": path}}));
    let container = json!({
        "name": "kube-apiserver", "image": LAB_IMAGE, "imagePullPolicy": "Never", "workingDir": plane.folder,
        "command": ["/kube-apiserver", "--kubelet-preferred-address-types=InternalIP"], "args": plane.flags,
        "volumeMounts": Value::from_iter(mounts),
        "env": [{"name": "REVISION", "value": revision.to_string()}, {"name": "GOGC", "value": "400"}],
    });
    let spec = json!({"hostNetwork": true, "terminationGracePeriodSeconds": 1, "containers": [container], "volumes": Value::from_iter(volumes)});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "kube-apiserver", "namespace": "kube-system"}, "spec": spec});
    let draft = master.manifests.join(".draft");
    std::fs::write(&draft, pod.to_string()).unwrap();
    std::fs::rename(draft, master.manifests.join("kube-apiserver.json")).unwrap();
}
