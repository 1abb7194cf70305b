//! Each cause on the real kernel, with a small process in the apiserver's place.

use std::net::{IpAddr, SocketAddr};

use hookwatch_lab::{
    Agent, Dialer, Event, Family, Net,
    neighbour::{Balancer, Manner},
    net::{filter, serve, unfilter},
    until,
};
use nix::sys::signal::Signal;

struct Scene {
    agent: Agent,
    dialer: Dialer,
    numbered: u16,
    /// The release of Linux whose features the agent is to use.
    kernel: (u32, u32),
    net: Net,
}

/// A Service in one family.
#[derive(Clone, Copy)]
struct Service {
    family: Family,
    address: SocketAddr,
    backend: SocketAddr,
}

impl Scene {
    fn new(flags: &[&str]) -> Self {
        let net = Net::create();
        let dialer = Dialer::apiserver(&net);
        let kernel = if flags.contains(&"--oldest-kernel") { (5, 10) } else { hookwatch_lab::kernel_release() };
        Self { agent: Agent::start(&net, flags), dialer, numbered: 0, kernel, net }
    }

    /// Plays a scenario in both families, on a new Service and a mended network.
    fn play(&mut self, name: &str, scenario: impl Fn(&mut Self, Service)) {
        for family in Family::BOTH {
            println!("{name}, {family:?}");
            self.numbered += 1;
            let (address, backend) = self.net.service(family, self.numbered);
            scenario(self, Service { family, address, backend });
            self.dialer.ask("close");
            unfilter(&self.net.host);
            unfilter(&self.net.router);
            self.net.restore_host();
        }
    }

    fn host(&self, script: &str) {
        self.net.host.sh(script);
    }

    #[track_caller]
    fn dial(&mut self, service: Service, cause: &str) -> Event {
        self.dialer.dial(service.address);
        self.agent.verdict(service.address).expect(cause)
    }

    /// Opens a connection that works, and lets the agent see it.
    /// Nothing is left to send, so the first packet to meet a fault is the test's own.
    fn open(&mut self, service: Service) {
        self.dialer.open(service.address);
        self.dialer.ask("acknowledge");
        self.agent.await_metric("open_flows", &[&service.address.to_string()], 1);
    }

    #[track_caller]
    fn write(&mut self, service: Service, cause: &str) -> Event {
        self.dialer.ask("write 1000");
        self.agent.verdict(service.address).expect(cause)
    }

    /// The kernel's reason, where it gives reasons.
    #[track_caller]
    fn assert_drop(&self, verdict: &Event, direction: &str, reason: &str) {
        let gives_reasons = self.kernel >= (5, 17);
        assert_eq!(self.agent.all()[0]["limits"].to_string().contains("no reasons"), !gives_reasons);
        let drop = verdict.evidence("drop");
        assert_eq!(
            (drop["direction"].as_str(), drop["reason"].as_str()),
            (Some(direction), gives_reasons.then_some(reason)),
            "{verdict}"
        );
    }
}

#[test]
fn before_a_packet_leaves() {
    let mut scene = Scene::new(&[]);
    scene.play("no address", |scene, service| {
        scene.host(&format!(
            "{0} route del default; {0} addr del {1} dev eth0",
            service.family.ip(),
            service.family.host_with_prefix()
        ));
        scene.dial(service, "no_source_address");
    });
    scene.play("no route", |scene, service| {
        scene.host(&format!("{} route del default", service.family.ip()));
        let verdict = scene.dial(service, "no_route");
        assert_eq!(verdict.evidence("change")["what"], "the default route was removed");
    });
    scene.play("a rule that prohibits", |scene, service| {
        let rule = |verb| format!("{} rule {verb} to {} prohibit", service.family.ip(), service.family.service_range());
        scene.host(&rule("add"));
        assert_eq!(scene.dial(service, "no_route").evidence("no_route")["reason"], "prohibit");
        scene.host(&rule("del"));
    });
    scene.play("the pod range blackholed", |scene, service| {
        let route = |verb| format!("{} route {verb} blackhole {}", service.family.ip(), service.family.pod_range());
        scene.host(&route("add"));
        assert_eq!(scene.dial(service, "no_route")["backend"], service.backend.to_string());
        scene.host(&route("del"));
    });
    scene.play("link set down", |scene, service| {
        scene.host("ip link set eth0 down");
        assert_eq!(scene.dial(service, "link_down").evidence("link")["up"], false);
    });
    scene.play("no carrier", |scene, service| {
        scene.net.router.sh("ip link set host down");
        assert_eq!(scene.dial(service, "link_down").evidence("link")["carrier"], false);
    });
    scene.play("no free port", |scene, service| {
        scene.net.host.sysctl("ipv4/ip_local_port_range", "40000 40003");
        scene.dialer.ask(&format!("hold {} 4", service.address));
        scene.dial(service, "ports_exhausted");
        scene.net.host.sysctl("ipv4/ip_local_port_range", "32768 60999");
    });
}

#[test]
fn a_tentative_address_and_disabled_ipv6() {
    let mut scene = Scene::new(&[]);
    let service = |number| Service {
        family: Family::V6,
        address: Family::V6.cluster_ip(number),
        backend: Family::V6.cluster_ip(number),
    };
    scene.net.host.sysctl("ipv6/conf/eth0/accept_dad", "1");
    scene.net.host.sysctl("ipv6/conf/eth0/dad_transmits", "100");
    scene.host("ip -6 addr del 2001:db8:1::1/64 dev eth0; ip -6 addr add 2001:db8:1::1/64 dev eth0");
    assert!(scene.dial(service(1), "no_source_address").text("summary").contains("tentative"));
    scene.host("ip -6 addr flush dev eth0; ip -6 addr add fe80::1/64 dev eth0");
    assert!(scene.dial(service(3), "no_source_address").text("summary").contains("only a link-local"));
    scene.net.host.sysctl("ipv6/conf/all/disable_ipv6", "1");
    scene.dial(service(2), "no_source_address");
}

fn drops(scene: &mut Scene) {
    scene.play("dropped on the way out", |scene, service| {
        filter(&scene.net.host, "output", &format!("tcp dport {} drop", service.backend.port()));
        let verdict = scene.dial(service, "dropped_locally");
        scene.assert_drop(&verdict, "outbound", "NETFILTER_DROP");
        assert_eq!(verdict["backend"], service.backend.to_string());
    });
    scene.play("the reply dropped", |scene, service| {
        filter(&scene.net.host, "input", &format!("tcp sport {} drop", service.backend.port()));
        let verdict = scene.dial(service, "dropped_locally");
        scene.assert_drop(&verdict, "inbound", "NETFILTER_DROP");
    });
    for how in ["reject", "reject with tcp reset"] {
        scene.play(how, |scene, service| {
            filter(&scene.net.host, "output", &format!("tcp dport {} {how}", service.backend.port()));
            scene.dial(service, "dropped_locally");
        });
    }
    scene.play("dropped by the router", |scene, service| {
        filter(&scene.net.router, "forward", "drop");
        let verdict = scene.dial(service, "syn_unanswered");
        assert_eq!(verdict.evidence("nat")["to"], service.backend.to_string());
        unfilter(&scene.net.router);
        assert!(scene.agent.end_of(&verdict).is("flow_recovered"));
    });
}

#[test]
fn on_this_host() {
    let mut scene = Scene::new(&[]);
    drops(&mut scene);
    scene.play("no rule", |scene, service| {
        drop(scene.dial(Service { address: service.family.cluster_ip(999), ..service }, "no_service_rule"))
    });
    scene.play("a dead gateway", |scene, service| {
        scene.host(&format!(
            "{} route replace default via {}",
            service.family.ip(),
            service.family.pick("192.0.2.77", "2001:db8:1::77")
        ));
        scene.dial(service, "neighbour_unreachable");
    });

    let (address, _) = scene.net.service(Family::V4, 100);
    scene.net.host.sysctl("ipv4/conf/all/rp_filter", "1");
    scene
        .net
        .router
        .sh(&format!("ip link add back type veth peer name eth1 netns {}; ip link set back up", scene.net.host.path()));
    scene.host("ip link set eth1 address 02:00:00:00:00:01 up; ip addr add 198.51.100.1/24 dev eth1");
    scene.net.router.sysctl("ipv4/conf/all/rp_filter", "0");
    scene.net.router.sysctl("ipv4/conf/host/rp_filter", "0");
    scene.net.router.sh("ip route add 192.0.2.1/32 dev back; ip neigh add 192.0.2.1 lladdr 02:00:00:00:00:01 dev back");
    let verdict = scene.dial(Service { family: Family::V4, address, backend: address }, "dropped_locally");
    scene.assert_drop(&verdict, "inbound", "IP_RPFILTER");
}

#[test]
fn without_what_linux_5_10_lacks() {
    let mut scene = Scene::new(&["--oldest-kernel"]);
    assert!(scene.agent.place.status()["limits"].to_string().contains("no reasons for dropped packets"));
    drops(&mut scene);
}

#[test]
fn beyond_this_host() {
    let mut scene = Scene::new(&[]);
    for how in ["reject", "reject with icmpx admin-prohibited", "reject with icmpx no-route"] {
        scene.play(how, |scene, service| {
            filter(&scene.net.router, "forward", &format!("tcp dport {} {how}", service.backend.port()));
            scene.dial(service, "icmp_unreachable");
        });
    }
    scene.play("nothing listens", |scene, service| {
        scene.net.translate(service.family, service.address, SocketAddr::new(service.backend.ip(), 1));
        assert!(scene.dial(service, "refused").is("flow_failed"));
    });

    let mapped = Family::V4.cluster_ip(999);
    let IpAddr::V4(ip) = mapped.ip() else { unreachable!() };
    scene.dialer.dial(SocketAddr::new(ip.to_ipv6_mapped().into(), 443));
    scene.agent.verdict(mapped).expect("no_service_rule");
}

#[test]
fn a_local_cause_wins_on_an_open_connection() {
    let mut scene = Scene::new(&[]);
    let commands = [
        ("{ip} route del default", "no_route"),
        ("{ip} addr del {address} dev eth0", "no_source_address"),
        ("ip link set eth0 down", "link_down"),
    ];
    for (command, cause) in commands {
        scene.play(cause, |scene, service| {
            scene.open(service);
            scene.host(
                &command.replace("{ip}", service.family.ip()).replace("{address}", service.family.host_with_prefix()),
            );
            scene.write(service, cause);
        });
    }
    for (hook, direction, port) in [("output", "outbound", "dport"), ("input", "inbound", "sport")] {
        scene.play(direction, |scene, service| {
            scene.open(service);
            filter(&scene.net.host, hook, &format!("tcp {port} {} drop", service.backend.port()));
            let verdict = scene.write(service, "dropped_locally");
            scene.assert_drop(&verdict, direction, "NETFILTER_DROP");
        });
    }
    scene.play("conntrack flushed, and another backend chosen", |scene, service| {
        scene.open(service);
        scene.net.translate(
            service.family,
            service.address,
            SocketAddr::new(service.family.pod(11), service.backend.port()),
        );
        scene.host("conntrack -F");
        scene.write(service, "conntrack_lost");
    });
    scene.play("conntrack flushed, and the rule gone", |scene, service| {
        scene.open(service);
        scene.host(&format!("nft 'insert rule {} services out accept'; conntrack -F", service.family.nft()));
        scene.write(service, "no_service_rule");
    });
}

#[test]
fn open_connections_stall_and_recover() {
    let mut scene = Scene::new(&[]);
    scene.play("the network goes silent", |scene, service| {
        scene.open(service);
        filter(&scene.net.router, "forward", "drop");
        let verdict = scene.write(service, "peer_silent");
        Agent::start(&scene.net, &[]).verdict(service.address).expect("peer_silent");
        unfilter(&scene.net.router);
        assert!(scene.agent.end_of(&verdict).is("flow_recovered"));
    });
    scene.play("no answer", |scene, service| {
        scene.open(service);
        let verdict = scene.write(service, "slow_response");
        scene.dialer.ask("call 1");
        assert!(scene.agent.end_of(&verdict).is("flow_recovered"));
    });
    scene.play("large packets vanish", |scene, service| {
        scene.open(service);
        filter(&scene.net.router, "forward", "meta length gt 1300 drop");
        scene.dialer.ask("write 1600");
        let verdict = scene.agent.verdict(service.address).expect("mtu_blackhole");
        let sizes = verdict.evidence("mtu");
        assert_eq!(
            [&sizes["passes"], &sizes["vanishes"], &sizes["route_mtu"]],
            [service.family.pick(204, 244), 1500, 1500]
        );
    });
    scene.agent.await_metric("stalled_flows", &[], 0);
}

#[test]
fn beside_a_socket_load_balancer() {
    let mut scene = Scene::new(&[]);
    let (service, refused, backend) =
        (Family::V4.cluster_ip(1), Family::V4.cluster_ip(2), SocketAddr::new(Family::V4.pod(10), 8443));
    // Below the agent's hooks, so that it runs before them.
    let container = scene.net.cgroup.container(scene.dialer.daemon.pid());
    let balancer = Balancer::attach(&container, Manner::Link, service, backend, refused).unwrap();
    serve(&scene.net.pod, backend);
    assert_eq!(scene.dialer.ask(&format!("dial {refused}")), libc::EPERM as u64);
    scene.agent.verdict(refused).expect("denied_locally");

    // An older kernel shows only the backend, which must then be in a watched range.
    let shows_both = scene.kernel >= (5, 15);
    assert_eq!(scene.agent.all()[0]["limits"].to_string().contains("socket load balancer"), !shows_both);
    let mut agent = Agent::start(&scene.net, &["--cidr=10.96.0.0/16,10.244.0.0/16"]);
    filter(&scene.net.router, "forward", "drop");
    scene.dialer.dial(service);
    let verdict = agent.verdict(if shows_both { service } else { backend }).expect("syn_unanswered");
    assert_eq!(verdict["backend"].as_str(), shows_both.then_some("10.244.1.10:8443"));

    // The other program works as before, with the agents there and after one has gone.
    unfilter(&scene.net.router);
    agent.daemon.signal(Signal::SIGKILL);
    agent.daemon.wait();
    scene.dialer.open(service);
    drop((scene, balancer));
}

#[test]
fn it_waits_for_apiservers_and_keeps_their_namespaces_apart() {
    let (one, two) = (Net::create(), Net::create());
    let (address, _) = one.service(Family::V4, 1);
    let agent = Agent::start(&one, &[]);
    assert_eq!(agent.all()[0]["processes"], serde_json::json!([]));
    two.host.sh("ip route del default");
    filter(&one.router, "forward", "drop");

    let mut bystander = Dialer::bystander(&one, &one.host);
    bystander.dial(address);
    for (net, cause) in [(&one, "syn_unanswered"), (&two, "no_route")] {
        // Each is in a container as kind's nodes are. One in a pod with a network of its own would be a tenant's.
        let mut command = net.host.command(Dialer::executable(one.folder(), "kube-apiserver"));
        one.cgroup.contain_in(&format!("{}/docker", one.cgroup.name), command.args(Dialer::ARGUMENTS));
        let mut dialer = Dialer::start(&mut command, one.folder());
        let pid = dialer.daemon.pid();
        agent.first(|event| event.is("process_found") && event["pid"] == pid);
        dialer.dial("192.0.2.254:2379");
        dialer.dial(address);
        agent.first(|event| event["pid"] == pid && event["flow"].is_u64()).expect(cause);
        drop(dialer);
        agent.first(|event| event.is("process_lost") && event["pid"] == pid);
    }
    assert!(
        agent
            .matching(
                |event| event["flow"].is_u64() && (!event.is_to(address) || event["pid"] == bystander.daemon.pid())
            )
            .is_empty()
    );
    until("no process", || agent.metric("watched_processes", &[]) == 0);
    assert_eq!(agent.metric("stalled_flows", &[]), 0);
}
