//! Names from the cluster, and the risks that lie in its configuration.

use std::net::SocketAddr;

use hookwatch_lab::{
    Agent, Cluster, Family, Hook, Net,
    agent::{Place, check},
    cluster::ProxyMode,
    hook::{Ask, VALIDATING},
    name_server::name_server,
    net::filter,
    program, sleep_ms, until,
};
use serde_json::json;

#[test]
fn shared_services_urls_missing_services_and_one_bad_backend() {
    let cluster = Cluster::shared();
    let agent = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]);

    let shared = Hook::deploy(&cluster, Family::V4);
    let mutating =
        shared.entry(&cluster, &json!({"name": "inject.example.com", "failurePolicy": "Ignore", "timeoutSeconds": 1}));
    cluster.api.create(
        &VALIDATING.replace("validating", "mutating"),
        &json!({"metadata": {"name": "inject"}, "webhooks": [mutating]}),
    );
    agent.await_metric("webhook_info", &[&shared.target()], 2);
    let _call = shared.start_call(Ask::sleep(5000));
    let verdict = agent.verdict(shared.cluster_ip).expect("slow_response");
    assert!(verdict.is("flow_stalled"), "half of the shortest timeout is the threshold: {verdict}");
    assert_eq!(verdict["webhooks"][0]["name"], "inject.example.com", "it is called first");
    assert_eq!(verdict["impact"], "When calls fail, matching requests are admitted unchecked");

    let by_url = Hook::service(&cluster, Family::V6, Default::default());
    by_url.register(&cluster, &json!({"clientConfig": {"url": format!("https://{}/TOP-SECRET", by_url.backend), "caBundle": cluster.authority.bundle()}}));
    agent.await_names(&by_url.backend.to_string());
    by_url.call();
    filter(&cluster.net.router, "forward", &format!("tcp dport {} drop", by_url.backend.port()));
    let _call = by_url.start_call(Ask::default());
    assert_eq!(agent.verdict(by_url.backend).expect("peer_silent")["webhooks"][0]["name"], by_url.webhook());

    let orphan = Hook::service(&cluster, Family::V4, Default::default());
    orphan.register(&cluster, &json!({"clientConfig": {"service": {"namespace": "gone", "name": "gone"}}}));
    assert_eq!(agent.first(|event| event.is_another_risk()).expect("service_missing")["service"], "gone/gone");
    assert_eq!(agent.place.status()["targets"][0]["target"], "gone/gone", "worst first");

    let pair = Hook::deploy(&cluster, Family::V4);
    pair.set_endpoints(&cluster, &[10, 11]);
    filter(&cluster.net.router, "forward", "ip daddr 10.244.1.11 drop");
    until("a verdict that blames one backend", || {
        drop((0..4).map(|_| pair.start_call(Ask { close_ms: 1, ..Ask::default() })).collect::<Vec<_>>());
        sleep_ms(500);
        !agent.matching(|event| event.text("summary").contains("Other backends answer")).is_empty()
    });
    let verdict = agent.first(|event| event.text("summary").contains("Other backends answer")).expect("syn_unanswered");
    assert_eq!(
        (verdict.text("backend_node"), &verdict.evidence("others_answer")["backends"]),
        ("worker-11", &json!([SocketAddr::new(Family::V4.pod(10), pair.backend.port())]))
    );

    let stored = std::fs::read_to_string(agent.place.state.join("cluster.json")).unwrap();
    assert!(!format!("{stored}{:?}{}", agent.all(), agent.daemon.log()).contains("TOP-SECRET"));
}

#[test]
fn a_proxy_catches_calls_by_gos_rules() {
    for (no_proxy, caught) in [("10.96.0.0/16,.svc.cluster.local", true), (".svc", false)] {
        let cluster = Cluster::start_with(Net::create(), ProxyMode::Nftables, |apiserver| {
            _ = apiserver.env("HTTPS_PROXY", "http://user:TOP-SECRET@127.0.0.1:3128").env("NO_PROXY", no_proxy)
        });
        let hook = Hook::deploy(&cluster, Family::V4);
        assert_eq!(hook.caller()(Ask::default()).body.contains("proxyconnect"), caught, "the real apiserver decides");

        let agent = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]);
        agent.await_names(&hook.target());
        assert_eq!(agent.find_metric("risk", &["proxy_intercepts", &hook.webhook()]), caught.then_some(1));
        let (status, findings) = check(&mut Place::new(&cluster.net).command(&["check", &cluster.kubeconfig_flag()]));
        assert_eq!(
            (status, findings.iter().filter(|finding| finding["cause"] == "proxy_intercepts").count()),
            (i32::from(caught), usize::from(caught))
        );
        assert!(!format!("{:?}{findings:?}{}", agent.all(), agent.daemon.log()).contains("TOP-SECRET"));
    }
}

#[test]
fn added_service_ranges_are_watched_and_only_real_locks_count() {
    let cluster = Cluster::shared();
    let agent = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]);
    cluster.net.host.sh("ip route add unreachable 10.97.0.0/16");
    cluster.api.create(
        "/apis/networking.k8s.io/v1/servicecidrs",
        &json!({"metadata": {"name": "more"}, "spec": {"cidrs": ["10.97.0.0/16"]}}),
    );
    assert_eq!(agent.first(|event| event.is("path_broken")).expect("no_route")["range"], "10.97.0.0/16");

    let rules =
        json!([{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["configmaps"]}]);
    Hook::deploy_with(
        &cluster,
        Family::V4,
        Default::default(),
        &json!({"rules": rules, "objectSelector": {}, "timeoutSeconds": 5}),
    )
    .server
    .take();
    let lease_risks = || {
        check(&mut Place::new(&cluster.net).command(&["check", &cluster.kubeconfig_flag()]))
            .1
            .into_iter()
            .filter(|finding| finding["cause"] == "timeout_exceeds_lease")
            .collect::<Vec<_>>()
    };
    assert!(lease_risks().is_empty());
    let annotations = json!({"control-plane.alpha.kubernetes.io/leader": "{}"});
    cluster.api.create(
        "/api/v1/namespaces/default/configmaps",
        &json!({"metadata": {"name": "old-operator", "annotations": annotations}}),
    );
    assert_eq!(lease_risks()[0].evidence("lock")["name"], "default/old-operator");
}

#[test]
fn a_name_server_that_times_out_leaves_the_last_addresses_watched() {
    let cluster = Cluster::shared();
    let (net, place) = (&cluster.net, Place::new(&cluster.net));
    name_server(net, "198.51.100.1", 0, simple_dns::RCODE::NoError);
    let client = json!({"url": "https://guard.lab.test:8443/"});
    Hook::deploy_with(&cluster, Family::V4, Default::default(), &json!({"clientConfig": client}));
    let resolv = net.write("resolv.conf", "nameserver 198.51.100.1\noptions timeout:1 attempts:1\n");
    let mount = format!("mount --bind {} /etc/resolv.conf", resolv.display());
    let mut command = net.host.command_after(&mount, program("hookwatch"));
    let agent = place.start_command(place.apply(command.args(["run", &cluster.kubeconfig_flag()])));
    agent.await_metric("path_up", &["guard.lab.test:8443"], 1);

    filter(&net.router, "input", "udp dport 53 counter drop");
    until("the next look-up", || !net.router.sh("nft list ruleset").contains("packets 0 "));
    // Its timeout, and then the time for which a risk must stand.
    sleep_ms(5000);
    agent.assert_silent();
    assert_eq!(agent.metric("path_up", &["guard.lab.test:8443"]), 1);
}
