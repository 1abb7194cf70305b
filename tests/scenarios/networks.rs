//! The networks that people run: tunnels, CNIs, routing rules and NetworkPolicies.

use std::net::SocketAddr;

use hookwatch_lab::{
    Agent, Cluster, Dialer, Event, Family, Hook, Net,
    hook::{Ask, SERVICES},
    net::filter,
    overlay::Overlay,
    sleep_ms, until,
};
use serde_json::{Value, json};

#[test]
fn vxlan_is_seen_through() {
    Overlay::Vxlan.is_seen_through();
}

#[test]
fn calicos_blackhole_covers_a_deleted_local_pod() {
    let net = Net::create();
    let (mut dialer, agent) = (Dialer::apiserver(&net), Agent::start(&net, &[]));
    for (family, block, pod) in
        [(Family::V4, "10.244.0.0/26", "10.244.0.5:8443"), (Family::V6, "fd00:244::/122", "[fd00:244::5]:8443")]
    {
        net.host.sh(&format!("{} route add blackhole {block} proto bird", family.ip()));
        net.translate(family, family.cluster_ip(1), pod.parse().unwrap());
        dialer.dial(family.cluster_ip(1));
        let verdict = agent.verdict(family.cluster_ip(1)).expect("stale_backend");
        assert!(verdict["backend"] == pod && !verdict.text("fix").to_lowercase().contains("remove"), "{verdict}");
    }
    assert!(agent.matching(|event| event.is("path_broken")).is_empty());
}

/// A second link to the router, which routing table 7 uses for everything.
fn add_side_link(net: &Net) {
    for (netns, device) in [(&net.host, "all"), (&net.host, "eth0"), (&net.router, "all"), (&net.router, "default")] {
        netns.sysctl(&format!("ipv4/conf/{device}/rp_filter"), "0");
    }
    net.router.sh(&format!("ip link add side type veth peer name eth1 netns {}; ip addr add 203.0.113.254/24 dev side; ip link set side up", net.host.path()));
    net.host
        .sh("ip addr add 203.0.113.1/24 dev eth1; ip link set eth1 up; ip route add default via 203.0.113.254 table 7");
}

#[track_caller]
fn assert_left_by_the_side_link(verdict: Event) {
    assert_eq!(verdict.expect("syn_unanswered").evidence("route")["dev"], "eth1");
}

#[test]
fn routing_that_depends_on_a_mark_the_source_or_the_user() {
    let marking = "nft 'add table ip marks; add chain ip marks out { type route hook output priority -150; }; add rule ip marks out meta mark set 7'";
    let no_pods = "ip route add unreachable 10.244.0.0/16";
    for (name, setup, prepare) in [
        ("the socket's mark", "ip route del default; ip rule add fwmark 7 table 7".into(), "mark 7"),
        ("the firewall's mark", format!("{no_pods}; ip rule add fwmark 7 table 7; {marking}"), "ping"),
        ("the source", format!("{no_pods}; ip rule add from 192.0.2.1 to 10.244.0.0/16 table 7"), "ping"),
        ("the user", "ip route del default; ip rule add uidrange 1234-1234 table 7; ip route add 10.244.0.0/16 via 203.0.113.254".into(), "ping"),
    ] {
        println!("{name}");
        let net = Net::create();
        add_side_link(&net);
        let (service, _) = net.service(Family::V4, 1);
        net.host.sh(&setup);
        filter(&net.router, "forward", "drop");
        let mut command = net.host.command("setpriv");
        command.args((name == "the user").then_some("--reuid=1234")).arg("--pdeathsig=keep");
        command.arg(Dialer::executable(net.folder(), "kube-apiserver")).args(Dialer::ARGUMENTS);
        let mut dialer = Dialer::start(net.cgroup.contain(&mut command), net.folder());
        let agent = Agent::start(&net, &["--process=kube-apiserver"]);
        dialer.ask(prepare);
        dialer.dial(service);
        assert_left_by_the_side_link(agent.verdict(service));
        if name != "the socket's mark" {
            assert!(agent.matching(|event| event.is("path_broken")).is_empty(), "{:?}", agent.alarms());
        }
    }
}

#[test]
fn endpoints_that_only_a_marked_packet_can_reach_are_not_broken() {
    let cluster = Cluster::shared();
    add_side_link(&cluster.net);
    cluster.net.host.sh(
        "ip route add unreachable 10.244.0.0/16; ip rule add fwmark 7/0xff table 7
        nft 'add table ip marks; add chain ip marks out { type route hook output priority -150; }; add rule ip marks out ip daddr 10.96.0.0/16 meta mark set 7'",
    );
    let (agent, hook) = (Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]), Hook::deploy(&cluster, Family::V4));
    agent.await_names(&hook.target());
    hook.call();
    agent.assert_silent();
}

#[test]
fn ovn_translates_beyond_the_hosts_conntrack() {
    let net = Net::create();
    net.host.sh("ip link set eth0 down; ip link set eth0 name br-ex up; ip route add default via 192.0.2.254
        ip link add ovn-k8s-mp0 type bridge; ip route add 10.96.0.0/16 via 192.0.2.254 dev br-ex");
    let (mut dialer, agent) = (Dialer::apiserver(&net), Agent::start(&net, &["--cidr=10.96.0.0/16"]));
    dialer.dial(Family::V4.cluster_ip(1));
    let verdict = agent.verdict(Family::V4.cluster_ip(1)).expect("syn_unanswered");
    assert!(verdict.text("fix").contains("ovnkube-node") && !verdict.to_string().contains("kube-proxy"), "{verdict}");
}

#[test]
fn docker0_covers_the_pods_subnet() {
    let cluster = Cluster::shared();
    let agent = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag(), "--node=cp"]);
    cluster
        .net
        .host
        .sh("ip link add docker0 type bridge; ip addr add 10.244.1.1/24 dev docker0; ip link set docker0 up");
    let hook = Hook::deploy(&cluster, Family::V4);
    agent.await_names(&hook.target());
    assert!(!hook.caller()(Ask::default()).is_ok());
    let verdict = agent.failed_call(&hook.webhook());
    assert_eq!(verdict.evidence("overlap")["dev"], "docker0");
    assert!(verdict.text("summary").contains("overlaps") && verdict.text("summary").contains("worker-10"), "{verdict}");
}

#[test]
fn the_one_of_two_endpoints_that_refuses_is_named() {
    let cluster = Cluster::shared();
    let agents = crate::calls::with_and_without_names(&cluster);
    for family in Family::BOTH {
        let hook = Hook::deploy(&cluster, family);
        hook.set_endpoints(&cluster, &[10, 11]);
        until("a call to the other", || {
            sleep_ms(50);
            !hook.caller()(Ask { close_ms: 1, ..Ask::default() }).is_ok()
        });
        let refusing = SocketAddr::new(family.pod(11), hook.backend.port()).to_string();
        for agent in &agents {
            assert_eq!(
                agent.failed_call(&hook.webhook()).expect("refused")["backend"],
                refusing,
                "{}",
                agent.verdict(hook.cluster_ip)
            );
        }
        assert_eq!(agents[0].verdict(hook.cluster_ip)["pod"], format!("{}-11", hook.name));
    }
}

#[test]
fn one_blackholed_address_does_not_break_its_range() {
    let net = Net::create();
    let (mut dialer, agent) = (Dialer::apiserver(&net), Agent::start(&net, &[]));
    // The address that stands for the range.
    net.host.sh("ip route add blackhole 10.96.0.3/32");
    let address = "10.96.0.3:443".parse().unwrap();
    dialer.dial(address);
    let verdict = agent.verdict(address).expect("no_route");
    assert_eq!(verdict.evidence("change")["what"], "the blackhole route for 10.96.0.3/32 was added");
    sleep_ms(200);
    assert!(agent.matching(|event| event.is("path_broken")).is_empty());
    assert_eq!(agent.metric("path_up", &["10.96.0.0/16"]), 1);
}

#[test]
fn a_network_policy_that_admits_neither_the_source_nor_the_port_is_a_suspect() {
    const POLICIES: &str = "/apis/networking.k8s.io/v1/namespaces/default/networkpolicies";
    let cluster = Cluster::shared();
    let agent = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag(), "--node=cp"]);
    filter(&cluster.net.router, "forward", "drop");
    let block = |cidr: &str, except: &[&str]| json!([{"from": [{"ipBlock": {"cidr": cidr, "except": except}}]}]);
    let table: [(&str, Value, bool); 7] = [
        ("own", json!([]), true),
        ("own", json!([{"from": [{"podSelector": {}}]}]), true),
        ("own", json!([{"ports": [{"port": 443}]}]), true),
        ("own", block("0.0.0.0/0", &["192.0.2.0/24"]), true),
        ("own", block("192.0.2.0/24", &[]), false),
        ("own", json!([{"ports": [{"port": 8000, "endPort": 9000}]}]), false),
        ("another", json!([]), false),
    ];
    for (selected, ingress, is_suspect) in table {
        let hook = Hook::deploy(&cluster, Family::V4);
        cluster.api.patch(
            &format!("{SERVICES}/{}", hook.name),
            &json!({"spec": {"selector": {"app": format!("own-{}", hook.name)}}}),
        );
        let pods = json!({"matchLabels": {"app": format!("{selected}-{}", hook.name)}});
        cluster.api.create(
            POLICIES,
            &json!({"metadata": {"name": hook.name}, "spec": {"podSelector": pods, "ingress": ingress}}),
        );
        agent.await_cached(&pods["matchLabels"].to_string());
        agent.await_names(&hook.target());
        let _call = hook.start_call(Ask::default());
        let verdict = agent.verdict(hook.cluster_ip).expect("syn_unanswered");
        assert_eq!(verdict.to_string().contains("network_policy"), is_suspect, "{ingress}: {verdict}");
        assert!(!is_suspect || verdict.evidence("network_policy")["name"] == hook.target(), "{verdict}");
    }
}
