//! Traffic that must raise nothing. The scenarios run each kind once, and the soak mixes them.

use std::net::SocketAddr;

use serde_json::{Value, json};

use crate::{
    Cluster, Daemon, Family, Hook,
    cluster::ControlPlane,
    hook::{Ask, CRDS, Tls},
    sleep_ms, until,
};

/// Calls at once, which makes the apiserver dial connections that it then does not use, and
/// close those that its pool has no room for.
pub fn burst(hook: &Hook, calls: usize) {
    let calls: Vec<_> = (0..calls).map(|_| hook.start_call(Ask::sleep(fastrand::u64(..20)))).collect();
    calls.into_iter().for_each(|call| drop(call.join().unwrap().ok()));
}

pub fn back_to_back(hook: &Hook, calls: usize) {
    (0..calls).for_each(|_| drop(hook.call()));
}

pub fn answer_in_300_ms(hook: &Hook) {
    hook.caller()(Ask::sleep(300)).ok();
}

pub fn large_review(hook: &Hook) {
    hook.caller()(Ask { request_bytes: 1_000_000, answer_bytes: 100_000, ..Ask::default() }).ok();
}

pub fn webhook_closes_when_idle(hook: &Hook) {
    hook.caller()(Ask { close_ms: 100, ..Ask::default() }).ok();
    sleep_ms(400);
}

/// A new pod comes, the old one leaves the Service, finishes its calls, and stops.
pub fn rolling_restart(cluster: &Cluster, hook: &mut Hook) {
    let (old, new) = if hook.backend.ip() == hook.family.pod(10) { (10, 11) } else { (11, 10) };
    let address = SocketAddr::new(hook.family.pod(new), hook.backend.port());
    let server = hook.serve(cluster, address);
    hook.set_endpoints(cluster, &[old, new]);
    let in_hand = hook.start_call(Ask::sleep(300));
    hook.set_endpoints(cluster, &[new]);
    in_hand.join().unwrap().ok();
    (hook.server, hook.backend) = (Some(server), address);
    sleep_ms(100);
    hook.call();
}

/// A second kube-apiserver in the pod namespace, as an aggregated API on Go's HTTP/2.
pub struct Aggregated {
    pub service: Hook,
    plane: ControlPlane,
}

const THINGS: &str = "/apis/aggregated.example.com/v1/things";

impl Aggregated {
    pub fn start(cluster: &Cluster) -> Self {
        let mut service = Hook::service(cluster, Family::V4, Tls::default());
        service.server = None;
        let (net, host, port) = (&cluster.net, format!("{}.default.svc", service.name), service.backend.port());
        let plane = ControlPlane::start(&net.pod, net, &cluster.authority, &[&host], |_| {});
        net.pod.sh(&format!("nft 'add table ip api; add chain ip api in {{ type nat hook prerouting priority -100; }}; add rule ip api in tcp dport {port} redirect to 6443'"));
        let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}});
        let spec = json!({"group": "aggregated.example.com", "scope": "Cluster", "names": {"plural": "things", "kind": "Thing"}, "versions": [version]});
        plane.api.create(CRDS, &json!({"metadata": {"name": "things.aggregated.example.com"}, "spec": spec}));
        until("the CRD", || plane.api.get(THINGS).is_ok());
        service.aggregate(cluster, "aggregated.example.com");
        // A request that came sooner would really fail.
        let api_service = format!("{}/v1.aggregated.example.com", crate::hook::API_SERVICES);
        until("the APIService", || cluster.api.get(&api_service).json()["status"]["conditions"][0]["status"] == "True");
        sleep_ms(1000);
        until("the aggregated API", || cluster.api.get(THINGS).is_ok());
        Self { service, plane }
    }

    /// A watch through the aggregator, which lasts as long as the handle.
    pub fn watch(&self, cluster: &Cluster) -> Daemon {
        Daemon::start(cluster.kubectl().args(["get", "--raw", &format!("{THINGS}?watch=1")]), cluster.net.folder())
    }

    /// Events and answers large enough for the client to end on a window update.
    pub fn chatter(&self, cluster: &Cluster) {
        let name = format!("thing-{}", fastrand::u32(..));
        let thing = |name: &str| json!({"apiVersion": "aggregated.example.com/v1", "kind": "Thing", "metadata": {"name": name}, "padding": "x".repeat(fastrand::usize(..20_000))});
        self.plane.api.create(THINGS, &thing(&name));
        sleep_ms(300);
        cluster.api.request("POST", &format!("{THINGS}?dryRun=All"), &thing("other")).ok();
        sleep_ms(fastrand::u64(..2) * 1200);
        cluster.api.request("DELETE", &format!("{THINGS}/{name}"), &Value::Null).ok();
    }
}
