//! k3s, RKE2, MicroK8s and k0s, each on a stand-in that does what its source does.

use std::net::SocketAddr;

use hookwatch_lab::{
    Agent, Cluster, Daemon, Dialer, Family, Hook, Net,
    callers::Callers,
    cluster::{ProxyMode, controllers, install_chart},
    hook::{API_SERVICES, Ask, Tls},
    net::{filter, unfilter},
    pki::Authority,
    program, source,
    tunnel::egress_flag,
    until,
};
use serde_json::json;

use crate::calls::{accounts_for, with_and_without_names};

fn start_named(net: &Net, name: &str, arguments: &[&str]) -> Dialer {
    let mut command = net.host.command(Dialer::executable(net.folder(), name));
    Dialer::start(net.cgroup.contain(command.arg("dialer").args(arguments)), net.folder())
}

#[test]
fn k3s_dials_pods_itself_and_its_kubelets_probes_are_no_calls() {
    let net = Net::create();
    let agent = Agent::start(&net, &[]);
    filter(&net.router, "prerouting", "meta l4proto tcp drop");
    let mut k3s = start_named(&net, "k3s-server", &[]);
    agent.await_metric("watched_processes", &[], 1);
    let pod = |last, port| SocketAddr::from(([10, 42, 1, last], port));
    k3s.ask(&format!("probe {}", pod(9, 8080)));
    // A kubelet, a registry and etcd.
    ["192.0.2.7:10250", "203.0.113.9:443", "192.0.2.7:2380"].iter().for_each(|address| k3s.dial(address));
    for address in [pod(5, 8443), pod(6, 10250)] {
        k3s.dial(address);
        agent.verdict(address).expect("syn_unanswered");
    }
    assert_eq!(agent.alarms().len(), 2, "{:#?}", agent.alarms());
}

#[test]
fn k3s_is_found_when_it_has_run_itself_again_as_exe() {
    use std::os::unix::process::CommandExt;
    let net = Net::create();
    let agent = Agent::start(&net, &[]);
    let mut command = net.host.command(Dialer::executable(net.folder(), "exe"));
    let _k3s = Dialer::start(net.cgroup.contain(command.arg0("k3s server").arg("dialer")), net.folder());
    assert_eq!(agent.first(|event| event.is("process_found"))["ranges"], json!(["10.43.0.0/16"]));
}

#[test]
fn a_real_apiserver_named_k3s_server_has_its_calls_explained_with_no_kubeconfig() {
    let mut net = Net::create();
    net.apiserver_name = "k3s-server";
    let cluster =
        Cluster::start_with(net, ProxyMode::Nftables, |apiserver| _ = apiserver.arg("--enable-aggregator-routing"));
    let (agent, hook) = (Agent::start(&cluster.net, &[]), Hook::go(&cluster));
    filter(&cluster.net.router, "forward", "drop");
    assert!(!hook.caller()(Ask::default()).is_ok());
    assert_eq!(accounts_for(&agent, &hook, 1, "syn_unanswered")["dst"], hook.backend.to_string());
}

#[test]
fn microk8s_has_its_ranges_in_a_file_and_a_kubelet_in_its_process() {
    let net = Net::create();
    let file = net.write("kube-apiserver", "--service-cluster-ip-range=10.152.183.0/24\n--secure-port=16443\n");
    let mut kubelite = start_named(&net, "kubelite", &[&format!("--apiserver-args-file={}", file.display())]);
    let agent = Agent::start(&net, &["--cidr=10.152.183.0/24,10.1.0.0/16"]);
    filter(&net.router, "prerouting", "meta l4proto tcp drop");
    kubelite.ask("probe 10.1.0.9:8080");
    let plain = Agent::start(&net, &[]);
    kubelite.dial("10.152.183.9:443");
    for agent in [agent, plain] {
        agent.verdict("10.152.183.9:443".parse().unwrap()).expect("no_service_rule");
        assert_eq!(agent.alarms().len(), 1, "{:#?}", agent.alarms());
    }
}

#[test]
fn rke2s_proxy_dials_the_pod() {
    let (net, authority) = (Net::create(), Authority::create("rke2"));
    let certificate = authority.issue(net.folder(), &["127.0.0.1".into()], |_| {});
    let tls = json!({"caBundle": net.write("rke2-ca.pem", authority.pem()), "clientCert": certificate, "clientKey": certificate});
    let flag = egress_flag(
        net.folder(),
        &json!({"proxyProtocol": "HTTPConnect", "transport": {"tcp": {"url": "https://127.0.0.1:9345", "tlsConfig": tls}}}),
    );
    let cluster = Cluster::start_with(net, ProxyMode::Nftables, |apiserver| {
        _ = apiserver.args([&flag, "--enable-aggregator-routing"])
    });
    let net = &cluster.net;
    std::os::unix::fs::symlink(program("go-connect"), net.folder().join("rke2")).unwrap();
    let start_proxy = || {
        let mut command = net.host.command(net.folder().join("rke2"));
        net.cgroup.contain_in(
            &format!("{}/rke2-server.service", net.cgroup.name),
            command.arg("127.0.0.1:9345").arg(&certificate),
        );
        let mut proxy = Daemon::start(&mut command, net.folder());
        proxy.await_ready("the proxy", |proxy| proxy.log().contains("listening"));
        proxy
    };
    let proxy = start_proxy();
    let agents = with_and_without_names(&cluster);
    let healthy = Hook::go(&cluster);
    let callers = Callers::start(&healthy, 10, Ask::default());
    callers.await_passed(50);
    assert_eq!(callers.stop(), 0);
    agents.iter().for_each(Agent::assert_silent);

    let expect = |hook: &Hook, cause: &str| {
        agents[0].await_names(&hook.target());
        assert!(!hook.caller()(Ask::default()).is_ok());
        agents.each_ref().map(|agent| accounts_for(agent, hook, 1, cause))
    };
    let filtered = Hook::go(&cluster);
    filter(&net.router, "forward", &format!("tcp dport {} drop", filtered.backend.port()));
    for event in expect(&filtered, "syn_unanswered") {
        assert!(event.is_to(filtered.backend) && event["pid"] == cluster.plane.apiserver.pid(), "{event}");
    }
    unfilter(&net.router);

    drop(proxy);
    expect(&Hook::go(&cluster), "tunnel_failed");
    let (_proxy, mut closed) = (start_proxy(), Hook::go(&cluster));
    until("the new proxy to be watched", || {
        let hook = Hook::go(&cluster);
        hook.call();
        agents.iter().all(|agent| {
            agent
                .find_metric("connects_total", &[&hook.target()])
                .max(agent.find_metric("connects_total", &[&hook.backend.to_string()]))
                > Some(0)
        })
    });
    closed.server = None;
    expect(&closed, "refused");
    assert!(agents.iter().all(|agent| agent.matching(|event| event.is_another_risk()).is_empty()));
}

#[test]
fn a_proxy_catches_aggregated_apis_by_their_address() {
    for (no_proxy, is_caught) in [(".svc", true), ("10.96.0.0/16", false)] {
        let cluster = Cluster::start_with(Net::create(), ProxyMode::Nftables, |apiserver| {
            _ = apiserver.env("HTTPS_PROXY", "http://127.0.0.1:3128").env("NO_PROXY", no_proxy)
        });
        let service = Hook::service(&cluster, Family::V4, Tls::GO);
        service.aggregate(&cluster, "a.example.com");
        until("the real apiserver to agree", || {
            let state = cluster.api.get(&format!("{API_SERVICES}/v1.a.example.com")).body;
            state.contains(if is_caught { "proxyconnect" } else { "all checks passed" })
        });
        let agent = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]);
        agent.await_names(&service.target());
        assert_eq!(agent.find_metric("risk", &["proxy_intercepts", "v1.a.example.com"]), is_caught.then_some(1));
    }
}

#[test]
fn the_chart_schedules_on_the_masters_of_each() {
    let cluster = Cluster::shared();
    let _controllers = controllers(&cluster.net, &cluster.kubeconfig, &cluster.authority, "daemonset");
    let (plane, taint) = (
        "node-role.kubernetes.io/control-plane",
        |key: &str, effect: &str| json!({"key": key, "value": "true", "effect": effect}),
    );
    let nodes = [
        ("k0s", plane, vec![taint("node-role.kubernetes.io/master", "NoExecute"), taint(plane, "NoSchedule")]),
        ("k3s", plane, vec![taint("CriticalAddonsOnly", "NoExecute")]),
        ("microk8s", "node.kubernetes.io/microk8s-controlplane", vec![]),
        ("rke2", plane, vec![taint("node-role.kubernetes.io/etcd", "NoExecute"), taint(plane, "NoSchedule")]),
        ("worker", "node.kubernetes.io/microk8s-worker", vec![]),
    ];
    for (name, label, taints) in nodes {
        cluster.api.create(
            "/api/v1/nodes",
            &json!({"metadata": {"name": name, "labels": {label: "true"}}, "spec": {"taints": taints}}),
        );
    }
    install_chart(&cluster.net, &cluster.kubeconfig, &source("deploy/chart"), &[]);
    let wanted = || {
        cluster.api.get("/apis/apps/v1/namespaces/kube-system/daemonsets/hookwatch").json()["status"]["currentNumberScheduled"]
            == 4
    };
    until("four pods", wanted);
    let pods = cluster.api.get("/api/v1/namespaces/kube-system/pods").body;
    assert!(
        ["k0s", "k3s", "microk8s", "rke2"].iter().all(|name| pods.contains(&format!("[\"{name}\"]")))
            && !pods.contains("[\"worker\"]")
    );

    install_chart(&cluster.net, &cluster.kubeconfig, &source("deploy/chart"), &["--set=tunnelAgents.enabled=true"]);
    let on_workers = || {
        cluster
            .api
            .get("/api/v1/namespaces/kube-system/pods?labelSelector=app.kubernetes.io/name=hookwatch-tunnel")
            .body
    };
    until("a pod on the worker", || on_workers().contains("[\"worker\"]"));
    assert!(on_workers().contains("--process=proxy-agent") && !on_workers().contains("[\"k0s\"]"));
}
