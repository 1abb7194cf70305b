//! The five incidents that hookwatch starts from.

use hookwatch_lab::{
    Agent, Cluster, Daemon, Family, Fault, Hook, Net,
    agent::{Place, check},
    hook::VALIDATING,
    net::{filter, unfilter},
    program, source, until,
};
use serde_json::json;

#[test]
fn an_ipv6_webhook_and_ipv4_masters() {
    let cluster = Cluster::shared();
    let hook = Hook::deploy_with(
        &cluster,
        Family::V6,
        Default::default(),
        &json!({"failurePolicy": "Ignore", "timeoutSeconds": 30}),
    );
    cluster.net.host.sh("ip -6 route del default; ip -6 addr del 2001:db8:1::1/64 dev eth0");

    let agent = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]);
    agent.first(|event| event.is("path_broken") && event["range"] == "fd00:96::/112").expect("no_source_address");
    agent.first(|event| event.is("path_broken") && event["service"] == hook.target()).expect("no_source_address");
    assert_eq!((agent.metric("path_up", &["fd00:96::/112"]), agent.metric("path_up", &["10.96.0.0/16"])), (0, 1));

    // It fails open, so the user sees nothing wrong.
    hook.call();
    let verdict = agent.verdict(hook.cluster_ip).expect("no_source_address");
    assert!(verdict.text("impact").contains("admitted unchecked"), "{verdict}");

    cluster.net.restore_host();
    agent.first(|event| event.is("path_restored") && event["range"] == "fd00:96::/112");
}

#[test]
fn masters_that_are_not_nodes() {
    let mut cluster = Cluster::start();
    let (agent, mut hook) = (Agent::start(&cluster.net, &[]), Hook::deploy(&cluster, Family::V4));
    Fault::NoKubeProxy.stage(&mut cluster, &mut hook);
    let _call = hook.start_call(Default::default());
    let verdict = agent.verdict(hook.cluster_ip).expect("no_service_rule");
    for way_out in ["kube-proxy", "tainted nodes", "BGP", "route to endpoints"] {
        assert!(verdict.text("fix").contains(way_out), "{verdict}");
    }

    // Once the range is announced and answers, its silence is the network's.
    let (dst, backend) = (hook.cluster_ip.ip(), hook.backend);
    cluster.net.router.sh(&format!("nft 'add table ip lb; add chain ip lb in {{ type nat hook prerouting priority -100; }}; add rule ip lb in ip daddr {dst} tcp dport 443 dnat to {backend}'"));
    assert!(agent.end_of(&verdict).is("flow_recovered"));
    hook.call();
    let other = Hook::deploy(&cluster, Family::V4);
    let _call = other.start_call(Default::default());
    agent.verdict(other.cluster_ip).expect("syn_unanswered");
}

#[test]
fn a_firewall_on_the_pods_port() {
    let cluster = Cluster::shared();
    let (agent, hook) = (
        Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]),
        Hook::service(&cluster, Family::V4, Default::default()),
    );
    let crd = hook.convert(&cluster);
    agent.await_names(&hook.target());
    filter(&cluster.net.router, "forward", "iifname host tcp dport != 443 drop");

    let (api, group) = (cluster.api.clone(), crd.replace("widgets.", ""));
    let widget = json!({"apiVersion": format!("{group}/v2"), "kind": "Widget", "metadata": {"name": "one"}});
    let call = std::thread::spawn(move || api.request("POST", &format!("/apis/{group}/v2/widgets"), &widget));
    let verdict = agent.verdict(hook.cluster_ip).expect("syn_unanswered");
    assert_eq!(verdict["webhooks"], json!([{"name": crd, "kind": "conversion", "configuration": crd}]));
    assert_eq!((verdict.text("backend"), verdict.text("pod")), ("10.244.1.10:8443", "guard-1-10"));
    assert!(verdict.text("fix").contains("port 8443 (the pod's port, not 443)"), "{verdict}");

    unfilter(&cluster.net.router);
    call.join().unwrap().ok();
    assert!(agent.end_of(&verdict).is("flow_recovered"));
}

#[test]
fn a_webhook_that_outlasts_the_lease() {
    let cluster = Cluster::shared();
    let mut agent = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]);
    agent.has_requests_that_time_out = true;
    let mut command = cluster.net.host.command(program("kube-controller-manager"));
    command.args([&cluster.kubeconfig_flag(), "--controllers=ttl", "--secure-port=0"]);
    let mut manager = Daemon::start(&mut command, cluster.net.folder());
    let lease = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/kube-controller-manager";
    manager.await_ready("a leader", |_| cluster.api.get(lease).is_ok());

    let rules = json!([{"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["configmaps", "leases"]}]);
    let settings =
        |timeout| json!({"rules": rules, "objectSelector": {}, "failurePolicy": "Ignore", "timeoutSeconds": timeout});
    let hook = Hook::deploy_with(&cluster, Family::V4, Default::default(), &settings(3));
    agent.await_names(&hook.target());
    until("a renewal to call the webhook", || agent.find_metric("calls_total", &["answered"]) > Some(0));

    // With 3 s the call hangs, and the leader goes on renewing.
    filter(&cluster.net.router, "forward", "drop");
    // The apiserver may renew its own lease meanwhile, for which it needs a new connection.
    let is_on_the_open_one = |it: &hookwatch_lab::Event| it.is_to(hook.cluster_ip) && it["cause"] != "syn_unanswered";
    agent.first(is_on_the_open_one).expect("peer_silent");
    let renewed = || cluster.api.get(lease).json()["spec"]["renewTime"].clone();
    for before in std::iter::repeat_with(renewed).take(2) {
        manager.await_ready("a renewal", |_| renewed() != before);
    }
    assert!(agent.matching(|event| event.is_another_risk()).is_empty());

    // With more it cannot, and the agent says so beforehand.
    cluster
        .api
        .patch(&format!("{VALIDATING}/{}", hook.name), &json!({"webhooks": [hook.entry(&cluster, &settings(10))]}));
    let risk = agent.first(|event| event.is_another_risk()).expect("timeout_exceeds_lease");
    assert_eq!(
        (&risk["webhooks"][0]["name"], &risk.evidence("lock")["name"]),
        (&json!(hook.webhook()), &json!("kube-system/kube-controller-manager"))
    );
    assert!(!manager.wait().success());
    assert!(manager.log().contains("leaderelection lost"), "{}", manager.log());
}

#[test]
fn ipv6_first_in_the_list() {
    let net = Net::create();
    let check = || {
        check(
            Place::new(&net)
                .command(&["check", "--no-dial", "--from"])
                .arg(source("tests/fixtures/install-config.yaml")),
        )
    };
    assert_eq!((check().0, check().1.len()), (0, 0));

    for (family, other) in [(Family::V6, Family::V4), (Family::V4, Family::V6)] {
        net.host.sh(&format!(
            "{0} route del default; {0} addr del {1} dev eth0",
            family.ip(),
            family.host_with_prefix()
        ));
        let (status, findings) = check();
        let ranges: Vec<_> = findings
            .iter()
            .map(|finding| finding.clone().expect("no_source_address").text("range").to_owned())
            .collect();
        assert_eq!(
            ranges,
            family.pick(
                ["192.0.2.0/24", "10.96.0.0/16", "10.244.0.0/16"],
                ["2001:db8:1::/64", "fd00:96::/112", "fd00:244::/48"]
            ),
            "and none of {other:?}"
        );
        assert_eq!(status, 1);
        net.restore_host();
    }
}
