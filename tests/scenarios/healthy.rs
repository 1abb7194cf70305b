//! Healthy traffic raises nothing, and the agent did see it.

use hookwatch_lab::{
    Agent, Cluster, Dialer, Family, Fault, Hook, Net, cluster::ProxyMode, healthy, hook::Tls, net::filter, sleep_ms,
    until,
};
use nix::sys::signal::Signal;
use serde_json::json;

/// One agent with names and one without, which has less to go on.
struct Witnesses([Agent; 2]);

impl Witnesses {
    fn start(cluster: &Cluster) -> Self {
        Self([Agent::start(&cluster.net, &[]), Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()])])
    }

    fn deploy(&self, cluster: &Cluster, family: Family, tls: Tls) -> Hook {
        let hook = Hook::deploy_with(cluster, family, tls, &json!({"timeoutSeconds": 10}));
        self.0[1].await_names(&hook.target());
        hook
    }

    #[track_caller]
    fn saw_and_said_nothing(&self, hooks: &[&Hook]) {
        self.0[0].assert_silent();
        self.0[1].assert_no_false_alarm();
        for hook in hooks {
            for (agent, target) in self.0.iter().zip([hook.cluster_ip.to_string(), hook.target()]) {
                assert!(
                    agent.metric("connects_total", &[&format!("\"{target}\""), "\"ok\""]) > 0,
                    "{target} was not seen"
                );
            }
        }
    }
}

#[test]
fn calls_of_every_shape_on_every_stack() {
    let cluster = Cluster::shared();
    let agents = Witnesses::start(&cluster);
    let hooks: Vec<_> = Tls::all()
        .into_iter()
        .zip(Family::BOTH.into_iter().cycle())
        .map(|(tls, family)| agents.deploy(&cluster, family, tls))
        .collect();
    type Traffic = fn(&Hook);
    let shapes: [(&str, Traffic); 5] = [
        ("one call, then an idle pooled connection", |hook| drop(hook.call())),
        ("an answer in 300 ms", healthy::answer_in_300_ms),
        ("a 1 MB review", healthy::large_review),
        ("the webhook closes an idle connection", healthy::webhook_closes_when_idle),
        ("unused dials, and the apiserver closes idle connections", |hook| healthy::burst(hook, 30)),
    ];
    for (name, traffic) in shapes {
        println!("{name}");
        hooks.iter().for_each(traffic);
        agents.saw_and_said_nothing(&hooks.iter().collect::<Vec<_>>());
    }
}

#[test]
fn a_rolling_restart_with_draining() {
    let cluster = Cluster::shared();
    let agents = Witnesses::start(&cluster);
    let mut hook = agents.deploy(&cluster, Family::V4, Tls::default());
    healthy::burst(&hook, 5);
    (0..3).for_each(|_| healthy::rolling_restart(&cluster, &mut hook));
    agents.saw_and_said_nothing(&[&hook]);
}

#[test]
fn an_aggregated_apis_quiet_watch_and_idle_keep_alives() {
    let cluster = Cluster::shared();
    let agents = Witnesses::start(&cluster);
    let idle = agents.deploy(&cluster, Family::V6, Tls::default());
    idle.call();
    filter(&cluster.net.router, "forward", &format!("tcp dport {} counter", idle.backend.port()));
    let aggregated = healthy::Aggregated::start(&cluster);
    let mut watch = aggregated.watch(&cluster);
    for _ in 0..8 {
        aggregated.chatter(&cluster);
        drop(aggregated.watch(&cluster));
    }
    assert!(watch.log().contains("DELETED") && watch.child.try_wait().unwrap().is_none(), "{}", watch.log());
    let adopter = Agent::start(&cluster.net, &[]);

    let packets = || cluster.net.router.sh("nft list table inet fault");
    let before = packets();
    until("a keep-alive", || packets() != before);
    agents.saw_and_said_nothing(&[&idle, &aggregated.service]);
    assert_eq!(adopter.alarms(), Vec::<String>::new());
    assert!(adopter.metric("open_flows", &[&aggregated.service.cluster_ip.to_string()]) > 0);
}

#[test]
fn a_routed_cluster_ip_with_no_nat() {
    let mut cluster = Cluster::start();
    let agents = Witnesses::start(&cluster);
    let mut hook = agents.deploy(&cluster, Family::V4, Tls::default());
    Fault::NoKubeProxy.stage(&mut cluster, &mut hook);
    cluster.net.router.sh(&format!("nft 'add table ip lb; add chain ip lb in {{ type nat hook prerouting priority -100; }}; add rule ip lb in tcp dport 443 dnat to {}'", hook.backend));
    healthy::burst(&hook, 5);
    agents.saw_and_said_nothing(&[&hook]);
}

#[test]
fn a_single_stack_host_with_kubelets_bystanders_and_a_shutdown() {
    let net = Net::create();
    net.host.sh("ip -6 route del default; ip -6 addr del 2001:db8:1::1/64 dev eth0");
    let mut cluster = Cluster::start_with(net, ProxyMode::Nftables, |apiserver| {
        _ = apiserver.args(["--service-cluster-ip-range=10.96.0.0/16", "--shutdown-watch-termination-grace-period=1s"])
    });
    let agents = Witnesses::start(&cluster);
    let hook = agents.deploy(&cluster, Family::V4, Tls::default());
    healthy::burst(&hook, 5);

    // The apiserver fails to reach a kubelet, and another process fails to reach Services.
    cluster.api.create("/api/v1/nodes", &json!({"metadata": {"name": "worker"}, "status": {"addresses": [{"type": "InternalIP", "address": "10.244.1.11"}]}}));
    assert!(cluster.api.get("/api/v1/nodes/worker/proxy/healthz").body.contains("connection refused"));
    let mut bystander = Dialer::bystander(&cluster.net, &cluster.net.host);
    bystander.dial(Family::V4.cluster_ip(999));
    assert_eq!(bystander.ask(&format!("dial {}", Family::V6.cluster_ip(1))), libc::ENETUNREACH as u64);
    agents.saw_and_said_nothing(&[&hook]);
    assert_eq!(
        agents.0[0].place.status()["targets"].as_array().unwrap().len(),
        1,
        "neither etcd nor the kubelet is a target"
    );

    hook.call();
    sleep_ms(1000);
    cluster.plane.apiserver.signal(Signal::SIGTERM);
    cluster.plane.apiserver.wait();
    agents.0[0].first(|event| event.is("process_lost"));
    agents.saw_and_said_nothing(&[&hook]);
}
