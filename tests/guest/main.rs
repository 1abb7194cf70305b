//! Scenarios that change the whole host, or need what the development kernel lacks. Only
//! `cargo xtask test --vm` runs them. The guests have cgroup v2 alone.

use std::{net::SocketAddr, process::Command};

use hookwatch_lab::{
    Agent, Dialer, Family, Net,
    agent::Place,
    cgroup, cilium,
    net::{filter, serve, unfilter},
    netns::output,
    overlay::Overlay,
};

fn in_a_guest() {
    assert!(
        std::path::Path::new("/busybox").exists(),
        "this changes the whole host: run it with `cargo xtask test --vm`"
    );
}

fn net() -> Net {
    in_a_guest();
    Net::create()
}

fn lab() -> (Net, Dialer, Agent) {
    let net = net();
    let (dialer, agent) = (Dialer::apiserver(&net), Agent::start(&net, &[]));
    (net, dialer, agent)
}

#[test]
fn whole_host_cilium_detaches_all_that_it_finds_on_the_root_cgroup() {
    cilium::detaches_all_that_it_finds(&net(), &cgroup::root());
}

#[test]
fn whole_host_cilium_attaches_to_the_root_cgroup_without_flags() {
    cilium::attaches_without_flags(&net(), &cgroup::root());
}

/// Debian's kernels have fentry or kprobes, so no system call need pay.
#[test]
fn whole_host_probes_stay_off_the_system_call_tracepoint() {
    let net = net();
    let agent = Agent::start(&net, &[]);
    for _ in 0..2 {
        let probes = agent.place.status()["probes"].to_string();
        assert!(probes.contains("fentry") || probes.contains("kprobe"), "{probes}");
        let dialer = Dialer::apiserver(&net);
        agent.await_probes(&[&format!("cgroup {}", net.cgroup.pod())]);
        drop(dialer);
        agent.await_metric("watched_processes", &[], 0);
    }
}

/// Lockdown cannot be lifted, so this is the last test of its boot.
#[test]
fn last_of_all_lockdown_is_named() {
    let net = net();
    let lock = "mount -t securityfs none /sys/kernel/security; echo confidentiality > /sys/kernel/security/lockdown";
    // The second cannot read the mode, and has only the verifier's refusal to go by.
    for mounts in [lock, "true"] {
        let mut command = net.host.command_after(mounts, hookwatch_lab::program("hookwatch"));
        let output = Place::new(&net).apply(command.arg("run")).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && said.contains("lockdown is in confidentiality mode"), "{said}");
    }
}

#[test]
fn whole_host_full_conntrack_table() {
    let (net, mut dialer, agent) = lab();
    let mut bystander = Dialer::bystander(&net, &net.host);
    let services = Family::BOTH.map(|family| net.service(family, 1).0);
    // The kernel would evict entries that have had no traffic, to make room.
    net.host.sh("conntrack -F");
    assert_eq!(bystander.ask(&format!("hold {} 20", services[0])), 20);
    let max = "/proc/sys/net/netfilter/nf_conntrack_max";
    let before = std::fs::read(max).unwrap();
    std::fs::write(max, "20").unwrap();
    for service in services {
        dialer.dial(service);
        assert_eq!(agent.verdict(service).expect("conntrack_full").evidence("conntrack")["max"], 20);
    }
    std::fs::write(max, before).unwrap();
}

#[test]
fn whole_host_ipvs() {
    let (net, mut dialer, agent) = lab();
    // As kube-proxy sets it up.
    net.host.sh("modprobe ip_vs; ip link add kube-ipvs0 type dummy");
    net.host.sysctl("ipv4/vs/conntrack", "1");
    net.host.sh("nft 'add table inet proxy; add chain inet proxy out { type nat hook postrouting priority 100; }; add rule inet proxy out oifname eth0 masquerade'");
    for family in Family::BOTH {
        let service = |number: u16, port: u16| {
            let (address, backend) = (family.cluster_ip(number), SocketAddr::new(family.pod(10), port));
            net.host.sh(&format!(
                "ip addr add {} dev kube-ipvs0; ipvsadm -A -t {address} -s rr; ipvsadm -a -t {address} -r {backend} -m",
                address.ip()
            ));
            (address, backend)
        };
        let [(healthy, backend), (closed, _), (filtered, filtered_backend)] =
            [service(1, 8001), service(2, 8002), service(3, 8003)];
        serve(&net.pod, backend);
        dialer.open(healthy);
        agent.await_metric("open_flows", &[&healthy.to_string()], 1);
        dialer.dial(closed);
        agent.verdict(closed).expect("refused");
        filter(&net.router, "forward", "drop");
        dialer.dial(filtered);
        assert_eq!(agent.verdict(filtered).expect("syn_unanswered")["backend"], filtered_backend.to_string());
        dialer.ask("write 1000");
        agent.verdict(healthy).expect("peer_silent");
        unfilter(&net.router);
    }
}

#[test]
fn whole_host_geneve_is_seen_through() {
    in_a_guest();
    Overlay::Geneve.is_seen_through();
}

#[test]
fn whole_host_ipip_is_seen_through() {
    in_a_guest();
    Overlay::Ipip.is_seen_through();
}

#[test]
fn whole_host_wireguard_is_seen_through() {
    in_a_guest();
    Overlay::WireGuard.is_seen_through();
}

#[test]
fn whole_host_clock_jumps() {
    let (net, mut dialer, agent) = lab();
    let (healthy, _) = net.service(Family::V4, 1);
    dialer.open(healthy);
    for (number, date) in [(2, "2040-01-01"), (3, "2001-01-01")] {
        output(Command::new("date").args(["-s", date]));
        dialer.dial(Family::V4.cluster_ip(number));
        let verdict = agent.verdict(Family::V4.cluster_ip(number)).expect("no_service_rule");
        assert!(
            verdict.text("time").starts_with(date)
                && (250..86_400_000).contains(&verdict["elapsed_ms"].as_u64().unwrap()),
            "{verdict}"
        );
    }
    assert!(agent.matching(|event| event.is_to(healthy)).is_empty());
}

#[test]
fn under_systemd_with_ipv6_disabled() {
    let (net, mut dialer, agent) = lab();
    let broken = agent.first(|event| event.is("path_broken")).expect("no_source_address");
    assert!(broken["range"] == "fd00:96::/112" && broken.text("summary").contains("IPv6 is disabled"), "{broken}");
    dialer.dial(Family::V4.cluster_ip(1));
    agent.verdict(Family::V4.cluster_ip(1)).expect("no_service_rule");
    drop((agent, dialer, net));
}

#[test]
fn under_systemd_the_hardened_unit_works() {
    let (folder, run) = (lab().0, |script: &str| output(Command::new("sh").args(["-ec", script])));
    // This returns only once the agent has said that it is ready.
    run("systemctl start hookwatch || { journalctl -u hookwatch; exit 1; }");
    let mut dialer = Dialer::start(
        folder.cgroup.contain(
            Command::new(Dialer::executable(folder.folder(), "kube-apiserver"))
                .args(["dialer", "--service-cluster-ip-range=10.96.0.0/16"]),
        ),
        folder.folder(),
    );
    dialer.dial(Family::V4.cluster_ip(1));
    hookwatch_lab::until("the verdict", || {
        run("hookwatch tail --no-follow").contains(r#""event":"flow_failed","cause":"no_source_address""#)
    });
    let status: serde_json::Value = serde_json::from_str(&run("hookwatch status")).unwrap();
    assert_eq!(
        status["probes"][0],
        format!("cgroup {}", folder.cgroup.pod()),
        "the unit must leave the agent its hooks"
    );
    drop(dialer);
    let mut apiserver = hookwatch_lab::stand_in::StandIn::start_in(&folder, Command::new);
    hookwatch_lab::until("a failed call", || {
        apiserver.ask("validate Fail unit.example.com https://127.0.0.1:1/");
        run("hookwatch tail --no-follow").contains(r#""event":"call_failed","cause":"refused""#)
    });
    assert!(
        run("systemctl stop hookwatch; hookwatch tail --no-follow").contains("flow_failed"),
        "the journal must be written"
    );
}
