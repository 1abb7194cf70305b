//! Risks in the cluster's objects and in the apiserver's settings, and when they are announced.

use hookwatch::model::*;
use serde_json::json;

use crate::{
    agent::{Agent, SECOND},
    cluster::{self, assert_says, healthy, webhook, with_pods, with_service},
};

fn causes(agent: &Agent) -> Vec<String> {
    agent.events("risk").iter().map(|risk| risk["cause"].as_str().unwrap().into()).collect()
}

#[test]
fn each_fault_of_a_service_is_one_risk() {
    let change = |change: fn(&mut Service)| with_service(|service| change(service.as_mut().unwrap()));
    let table = [
        (healthy(), None, "idle"),
        (with_service(|service| *service = None), Some("service_missing"), "broken"),
        (change(|service| service.ports.clear()), Some("service_missing"), "broken"),
        (change(|service| service.headless = true), Some("service_unusable"), "broken"),
        (with_pods(0), Some("no_endpoints"), "broken"),
        (with_pods(1), Some("single_replica"), "idle"),
    ];
    for (cluster, cause, state) in table {
        let mut agent = Agent::watching(cluster);
        agent.wait(100 * SECOND);
        assert_eq!(causes(&agent), Vec::from_iter(cause));
        assert_eq!(agent.status()["targets"][0]["state"], state, "{cause:?}");
    }
}

#[test]
fn a_service_that_is_empty_for_a_moment_raises_nothing() {
    let mut agent = Agent::watching(with_pods(0));
    agent.wait(2 * SECOND);
    agent.see(healthy());
    agent.wait(100 * SECOND);
    assert_eq!(causes(&agent), [""; 0]);
}

#[test]
fn a_pod_that_is_being_replaced_has_a_minute() {
    let mut agent = Agent::watching(with_service(|service| {
        service.as_mut().unwrap().endpoints.as_mut().unwrap()[0].ready = false;
    }));
    agent.wait(59 * SECOND);
    assert_eq!(causes(&agent), [""; 0]);
    agent.wait(2 * SECOND);
    assert_eq!(causes(&agent), ["single_replica"]);
}

#[test]
fn a_risk_is_announced_once_and_again_only_after_it_has_gone() {
    let rules = json!([{"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["*"], "resources": ["leases"]}]);
    let risky = Cluster {
        webhooks: vec![webhook(json!({"scope": {"rules": rules}}))],
        locks: vec![Lock::controller_manager(LockResource::Leases)],
        ..healthy()
    };
    let mut agent = Agent::watching(risky.clone());
    agent.see(risky.clone());
    let both = ["timeout_exceeds_lease", "blocks_recovery"];
    assert_eq!(causes(&agent), both);
    agent.see(healthy());
    assert_eq!(agent.status()["risks"], json!([]));
    agent.see(risky);
    assert_eq!(causes(&agent), both.repeat(2));
}

#[test]
fn a_proxy_catches_a_service_by_its_name_until_kubernetes_1_37() {
    for (no_proxy, minor_version, is_caught) in
        [(".svc", 34, false), ("10.96.0.0/16", 34, true), (".svc", 37, true), ("10.96.0.0/16", 37, false)]
    {
        let mut apiserver = cluster::apiserver();
        apiserver.profile.proxy = Some(Proxy {
            address: "proxy:3128".into(),
            no_proxy: no_proxy.into(),
            has_credentials: false,
            has_other_scheme: false,
        });
        let mut agent = Agent::start(apiserver);
        agent.see(Cluster { minor_version: Some(minor_version), ..healthy() });
        assert_eq!(causes(&agent).len(), usize::from(is_caught), "{no_proxy} on 1.{minor_version}");
        agent.events("risk").iter().for_each(|risk| assert_says(risk, "fix", "NO_PROXY"));
    }
}
