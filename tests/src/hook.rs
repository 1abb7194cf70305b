//! A TLS webhook in the pod namespace, with its Service and its configuration.

use std::{net::SocketAddr, path::PathBuf, thread::JoinHandle};

use serde_json::{Value, json};

use crate::{
    Cluster, Daemon, Family,
    api::{Api, Reply},
    pki::Authority,
    program, sleep_ms, source, until,
};

pub const VALIDATING: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
pub const MUTATING: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
pub const SERVICES: &str = "/api/v1/namespaces/default/services";
pub const PODS: &str = "/api/v1/namespaces/default/pods";
pub const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/default/deployments";
pub const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
pub const API_SERVICES: &str = "/apis/apiregistration.k8s.io/v1/apiservices";
pub const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stack {
    Rustls,
    OpenSsl,
    Go,
}

/// What a webhook on Go does with every call. Those from `PlainHttp` on take a restart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Behaviour {
    Answer,
    Deny,
    Panic,
    /// In one call of 50.
    PanicRarely,
    Error500,
    /// As an aggregated API, it answers 503.
    Unavailable,
    Garbage,
    HtmlAsJson,
    #[strum(serialize = "patch_not_base64")]
    PatchNotBase64,
    PatchThatDoesNotApply,
    PatchThatIsNoList,
    PatchWithoutItsType,
    WrongUid,
    WrongVersion,
    NoResponse,
    RefuseToConvert,
    /// An error whose message looks like one of Go's HTTP client.
    PoseAsTheTransport,
    Hang,
    /// It does not answer a test's GET either.
    HangOnAnyRequest,
    /// It aborts once the apiserver has given up.
    HangThenAbort,
    HangAfterHeaders,
    PlainHttp,
    CloseAfterTwoIdleSeconds,
    RequireClientCertificate,
    /// It does without one.
    RequestClientCertificate,
    HangUpInHandshake,
    OnlyOldTls,
    LoseTheCertificate,
}

#[derive(Clone, Copy, Debug)]
pub struct Tls {
    pub stack: Stack,
    pub version: &'static str,
    pub tickets: bool,
}

impl Default for Tls {
    fn default() -> Self {
        Self { stack: Stack::Rustls, version: "1.3", tickets: true }
    }
}

impl Tls {
    pub const GO: Self = Self { stack: Stack::Go, version: "1.3", tickets: true };

    pub fn all() -> Vec<Self> {
        let stacks = [Stack::Rustls, Stack::OpenSsl].into_iter();
        stacks
            .flat_map(|stack| {
                ["1.2", "1.3"].map(|version| [true, false].map(|tickets| Self { stack, version, tickets }))
            })
            .flatten()
            .collect()
    }
}

/// What a request asks the webhook to do.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ask {
    pub sleep_ms: u64,
    /// Close the connection this long after answering.
    pub close_ms: u64,
    pub request_bytes: usize,
    pub answer_bytes: usize,
}

impl Ask {
    pub fn sleep(sleep_ms: u64) -> Self {
        Self { sleep_ms, ..Self::default() }
    }
}

pub struct Hook {
    pub name: String,
    pub family: Family,
    pub cluster_ip: SocketAddr,
    pub backend: SocketAddr,
    pub server: Option<Daemon>,
    pub certificate: PathBuf,
    pub tls: Tls,
    behaviour: PathBuf,
    api: Api,
}

impl Hook {
    /// A validating webhook with a timeout of 3 s, called for ConfigMaps that carry its name.
    pub fn deploy(cluster: &Cluster, family: Family) -> Self {
        Self::deploy_with(cluster, family, Tls::default(), &json!({}))
    }

    pub fn deploy_with(cluster: &Cluster, family: Family, tls: Tls, overrides: &Value) -> Self {
        let hook = Self::service(cluster, family, tls);
        hook.register(cluster, overrides);
        hook
    }

    /// A running server behind a Service, which nothing calls yet.
    pub fn service(cluster: &Cluster, family: Family, tls: Tls) -> Self {
        let number = cluster.next_number();
        let (name, cluster_ip, backend) =
            (format!("guard-{number}"), family.cluster_ip(number), SocketAddr::new(family.pod(10), 8442 + number));
        let certificate = cluster.authority.issue(
            cluster.net.folder(),
            &[format!("{name}.default.svc"), backend.ip().to_string()],
            |_| {},
        );
        let mut hook = Self {
            name,
            family,
            cluster_ip,
            backend,
            server: None,
            certificate,
            tls,
            behaviour: cluster.net.fresh("behaviour"),
            api: cluster.api.clone(),
        };
        hook.server = Some(hook.serve(cluster, backend));
        let spec = json!({"clusterIP": cluster_ip.ip(), "ipFamilies": [family.pick("IPv4", "IPv6")], "ports": [{"name": "https", "port": 443, "targetPort": backend.port()}]});
        cluster.api.create(SERVICES, &json!({"metadata": {"name": hook.name}, "spec": spec}));
        let metadata = json!({"name": hook.name, "labels": {"kubernetes.io/service-name": hook.name}});
        cluster.api.create(SLICES, &json!({"metadata": metadata, "addressType": family.pick("IPv4", "IPv6"), "ports": [{"name": "https", "port": backend.port()}], "endpoints": []}));
        hook.set_endpoints(cluster, &[10]);
        hook
    }

    /// A webhook on Go, with a timeout of 2 s.
    pub fn go(cluster: &Cluster) -> Self {
        Self::deploy_with(cluster, Family::V4, Tls::GO, &json!({"timeoutSeconds": 2}))
    }

    pub fn behave(&self, behaviour: Behaviour) {
        let draft = self.behaviour.with_extension("new");
        std::fs::write(&draft, behaviour.to_string()).unwrap();
        std::fs::rename(draft, &self.behaviour).unwrap();
    }

    pub fn restart(&mut self, cluster: &Cluster) {
        self.server = None;
        self.server = Some(self.serve(cluster, self.backend));
    }

    /// Takes effect with the next restart.
    pub fn reissue(&mut self, cluster: &Cluster, change: impl FnOnce(&mut rcgen::CertificateParams)) {
        let names = [format!("{}.default.svc", self.name), self.backend.ip().to_string()];
        self.certificate = cluster.authority.issue(cluster.net.folder(), &names, change);
    }

    /// On the control plane for a loopback address, and otherwise in the pod namespace.
    pub fn serve(&self, cluster: &Cluster, address: SocketAddr) -> Daemon {
        let netns = if address.ip().is_loopback() { &cluster.net.host } else { &cluster.net.pod };
        let (name, first) = match self.tls.stack {
            Stack::Rustls => ("lab", Some("webhook".into())),
            Stack::OpenSsl => ("python3", Some(source("tests/fixtures/openssl_webhook.py"))),
            Stack::Go => ("go-webhook", None),
        };
        let mut command = netns.command(program(name));
        command.args(first).args([address.ip().to_string(), address.port().to_string()]).arg(&self.certificate);
        match self.tls.stack {
            Stack::Go => command.arg(&self.behaviour),
            _ => command.args([self.tls.version, &self.tls.tickets.to_string()]),
        };
        let mut server = Daemon::start(&mut command, cluster.net.folder());
        server.await_ready("the webhook", |server| server.log().contains("listening"));
        server
    }

    /// Another pod of the webhook, with a behaviour of its own.
    pub fn replica(&mut self, cluster: &Cluster, pod: u8, behaviour: Behaviour) -> Daemon {
        let shared = std::mem::replace(&mut self.behaviour, cluster.net.fresh("behaviour"));
        self.behave(behaviour);
        let server = self.serve(cluster, SocketAddr::new(self.family.pod(pod), self.backend.port()));
        self.behaviour = shared;
        server
    }

    /// Lists these pods, and waits for kube-proxy if it runs.
    pub fn set_endpoints(&self, cluster: &Cluster, pods: &[u8]) {
        let endpoint = |&pod: &u8| json!({"addresses": [self.family.pod(pod)], "nodeName": format!("worker-{pod}"), "targetRef": {"kind": "Pod", "name": format!("{}-{pod}", self.name)}});
        cluster.api.patch(
            &format!("{SLICES}/{}", self.name),
            &json!({"endpoints": pods.iter().map(endpoint).collect::<Vec<_>>()}),
        );
        if cluster.proxy.is_some() {
            until("kube-proxy to follow", || {
                let rules = cluster.rules();
                [10, 11].iter().all(|pod| {
                    rules.contains(&SocketAddr::new(self.family.pod(*pod), self.backend.port()).to_string())
                        == pods.contains(pod)
                })
            });
        }
    }

    /// Makes the Pod object of an endpoint, with this status, and has the Service select it.
    pub fn add_pod(&self, number: u8, status: &Value) {
        self.add_pod_with(number, status, |_| {});
    }

    pub fn add_pod_with(&self, number: u8, status: &Value, change: impl FnOnce(&mut Value)) {
        let (name, labels) = (format!("{}-{number}", self.name), json!({"app": self.name}));
        self.api.request(
            "POST",
            "/api/v1/namespaces/default/serviceaccounts",
            &json!({"metadata": {"name": "default"}}),
        );
        let spec = json!({"containers": [{"name": "webhook", "image": "webhook"}]});
        let mut pod = json!({"metadata": {"name": name, "labels": labels}, "spec": spec});
        change(&mut pod);
        self.api.create(PODS, &pod);
        self.api.patch(&format!("{PODS}/{name}/status"), &json!({"status": status}));
        self.select(&labels);
    }

    pub fn select(&self, labels: &Value) {
        self.api.patch(&format!("{SERVICES}/{}", self.name), &json!({"spec": {"selector": labels}}));
    }

    pub fn add_ready_pod(&self, number: u8) {
        self.add_pod(number, &self.ready_status(number));
    }

    /// That of a pod which has been ready for long.
    pub fn ready_status(&self, number: u8) -> Value {
        let conditions = json!([{"type": "Ready", "status": "True"}]);
        json!({"phase": "Running", "podIP": self.family.pod(number), "startTime": "2024-01-01T00:00:00Z", "conditions": conditions})
    }

    /// Gives the Service a Deployment and no endpoint. With no kubelet, its pods are created and never run.
    pub fn add_deployment(&self, cluster: &Cluster) {
        let labels = json!({"app": self.name});
        let pod =
            json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "webhook", "image": "webhook"}]}});
        let spec = json!({"replicas": 2, "selector": {"matchLabels": labels}, "template": pod});
        self.api.create(DEPLOYMENTS, &json!({"metadata": {"name": self.name}, "spec": spec}));
        self.select(&labels);
        self.set_endpoints(cluster, &[]);
    }

    pub fn pod_count(&self) -> usize {
        let listed = self.api.get(&format!("{PODS}?labelSelector=app={}", self.name)).ok().json();
        listed["items"].as_array().unwrap().len()
    }

    pub fn client_config(&self, cluster: &Cluster) -> Value {
        self.entry(cluster, &json!({}))["clientConfig"].take()
    }

    /// The webhook's entry in a configuration.
    pub fn entry(&self, cluster: &Cluster, overrides: &Value) -> Value {
        entry(&self.name, &cluster.authority, overrides)
    }

    pub fn register(&self, cluster: &Cluster, overrides: &Value) {
        self.register_as(VALIDATING, cluster, overrides);
    }

    pub fn register_as(&self, kind: &str, cluster: &Cluster, overrides: &Value) {
        cluster
            .api
            .create(kind, &json!({"metadata": {"name": self.name}, "webhooks": [self.entry(cluster, overrides)]}));
        // Nothing shows that the apiserver has taken it up, short of a call, and scenarios need
        // the first call for themselves.
        sleep_ms(250);
    }

    /// Makes this the conversion webhook of a new CRD, and returns that CRD's name.
    pub fn convert(&self, cluster: &Cluster) -> String {
        let group = format!("{}.example.com", self.name);
        let version = |name, storage| json!({"name": name, "served": true, "storage": storage, "schema": {"openAPIV3Schema": {"type": "object"}}});
        let conversion = json!({"strategy": "Webhook", "webhook": {"conversionReviewVersions": ["v1"], "clientConfig": self.client_config(cluster)}});
        let spec = json!({"group": group, "scope": "Cluster", "names": {"plural": "widgets", "kind": "Widget"}, "versions": [version("v1", true), version("v2", false)], "conversion": conversion});
        cluster.api.create(CRDS, &json!({"metadata": {"name": format!("widgets.{group}")}, "spec": spec}));
        until("the CRD", || cluster.api.get(&format!("/apis/{group}/v1/widgets")).is_ok());
        format!("widgets.{group}")
    }

    /// Stores an object of the CRD that [`Self::convert`] made, and returns a path whose reading converts it.
    pub fn store_widget(&self) -> String {
        let group = self.webhook();
        let widget = json!({"apiVersion": format!("{group}/v1"), "kind": "Widget", "metadata": {"name": "one"}});
        self.api.create(&format!("/apis/{group}/v1/widgets"), &widget);
        format!("/apis/{group}/v2/widgets/one")
    }

    /// Makes this the aggregated API for version 1 of a group.
    pub fn aggregate(&self, cluster: &Cluster, group: &str) {
        let mut spec = json!({"group": group, "version": "v1", "groupPriorityMinimum": 100, "versionPriority": 100});
        spec.as_object_mut().unwrap().extend(self.client_config(cluster).as_object().unwrap().clone());
        cluster.api.create(API_SERVICES, &json!({"metadata": {"name": format!("v1.{group}")}, "spec": spec}));
    }

    pub fn remove(self) {
        [VALIDATING, SLICES, SERVICES].iter().for_each(|kind| self.api.delete(&format!("{kind}/{}", self.name)));
    }

    pub fn webhook(&self) -> String {
        format!("{}.example.com", self.name)
    }

    /// Its label in the metrics, where the agent knows the cluster.
    pub fn target(&self) -> String {
        format!("default/{}", self.name)
    }

    /// Something that makes the apiserver call the webhook, and can be taken to another thread.
    pub fn caller(&self) -> impl Fn(Ask) -> Reply + Send + Sync + use<> {
        caller(&self.api, &self.name)
    }

    /// A call that must go through.
    #[track_caller]
    pub fn call(&self) -> Reply {
        self.caller()(Ask::default()).ok()
    }

    pub fn start_call(&self, ask: Ask) -> JoinHandle<Reply> {
        let caller = self.caller();
        std::thread::spawn(move || caller(ask))
    }
}

/// Makes requests for the webhook whose selector has this name.
pub fn caller(api: &Api, name: &str) -> impl Fn(Ask) -> Reply + Send + Sync + use<> {
    let (api, name) = (api.clone(), name.to_owned());
    move |ask| {
        let data = json!({"sleep": ask.sleep_ms.to_string(), "close": ask.close_ms.to_string(), "answer": ask.answer_bytes.to_string(), "padding": "x".repeat(ask.request_bytes)});
        let object = json!({"metadata": {"name": "probe", "labels": {"hook": name}}, "data": data});
        let reply = api.try_request("POST", "/api/v1/namespaces/default/configmaps?dryRun=All", &object);
        // A scenario may end, and stop the apiserver, while its call still hangs.
        reply.unwrap_or_else(|error| Reply {
            code: 0,
            body: error.to_string(),
            sent: std::time::SystemTime::now(),
            took: Default::default(),
        })
    }
}

/// The members that have a webhook called for every new pod.
pub fn for_new_pods() -> Value {
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]});
    json!({"rules": [rule], "objectSelector": {}})
}

/// A webhook's entry in a configuration. It is called for ConfigMaps that carry its name.
pub fn entry(name: &str, authority: &Authority, overrides: &Value) -> Value {
    let mut entry = json!({
        "name": format!("{name}.example.com"), "admissionReviewVersions": ["v1"], "sideEffects": "None", "timeoutSeconds": 3,
        "clientConfig": {"service": {"namespace": "default", "name": name}, "caBundle": authority.bundle()},
        "objectSelector": {"matchLabels": {"hook": name}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["configmaps"]}],
    });
    entry.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
    entry
}
