//! A cluster with one healthy webhook, for each test to break in its own way.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use hookwatch::model::*;
use serde_json::{Value, json};

const fn address(ip: [u8; 4], port: u16) -> SocketAddr {
    SocketAddr::new(IpAddr::V4(Ipv4Addr::from_octets(ip)), port)
}

pub const SOURCE: SocketAddr = address([192, 0, 2, 1], 54584);
pub const CLUSTER_IP: SocketAddr = address([10, 96, 7, 20], 443);
pub const PODS: [SocketAddr; 2] = [address([10, 244, 1, 10], 8443), address([10, 244, 1, 11], 8443)];
pub const WEBHOOK: &str = "guard.example.com";
pub const TARGET: &str = "default/guard";
pub const APISERVER: Pid = Pid(812);

pub fn apiserver() -> Process {
    let profile = Profile { service_ranges: vec!["10.96.0.0/16".parse().unwrap()], ..Profile::default() };
    Process { pid: APISERVER, name: "kube-apiserver".into(), uid: 0, netns: Netns(0), profile }
}

/// A validating webhook that fails closed, with some members replaced.
pub fn webhook(changes: Value) -> Webhook {
    let mut webhook = json!({
        "name": WEBHOOK, "kind": "validating", "failure_policy": "Fail", "timeout_seconds": 10,
        "configuration": "guard", "client": {"service": {"name": TARGET, "port": 443}}, "trust": "system",
    });
    webhook.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    serde_json::from_value(webhook).unwrap()
}

/// The webhook's Service has two ready pods.
pub fn healthy() -> Cluster {
    let endpoint = |(number, address): (usize, SocketAddr)| Endpoint {
        address,
        port_name: String::new(),
        ready: true,
        terminating: false,
        pod: Some(format!("guard-{number}")),
        node: Some("worker".into()),
    };
    let service = Service {
        cluster_ips: vec![CLUSTER_IP.ip()],
        ports: [(443, String::new())].into(),
        endpoints: Some(PODS.into_iter().enumerate().map(endpoint).collect()),
        ..Service::default()
    };
    let services = [(ServiceName::new("default", "guard"), Some(service))].into();
    Cluster { webhooks: vec![webhook(json!({}))], services, ..Cluster::default() }
}

pub fn with_service(change: impl FnOnce(&mut Option<Service>)) -> Cluster {
    let mut cluster = healthy();
    change(cluster.services.values_mut().next().unwrap());
    cluster
}

pub fn with_pods(count: usize) -> Cluster {
    with_service(|service| service.as_mut().unwrap().endpoints.as_mut().unwrap().truncate(count))
}

/// Whether a member of a finding or an event has some words in it.
#[track_caller]
pub fn assert_says(json: &Value, member: &str, words: &str) {
    assert!(json[member].as_str().is_some_and(|text| text.contains(words)), "no {words:?} in the {member} of {json}");
}
