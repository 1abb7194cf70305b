//! Where the probes go, and that they harm no neighbour. These also run in the guests.

use std::net::SocketAddr;

use hookwatch_lab::{
    Agent, Dialer, Family, Net,
    bpf::Statistics,
    cilium,
    neighbour::{Balancer, Manner},
    net::{filter, serve},
    until,
};
use nix::sys::signal::Signal;

fn on_the_pod(net: &Net) -> String {
    format!("cgroup {}", net.cgroup.pod())
}

#[test]
fn a_neighbour_detaches_all_that_it_finds() {
    let net = Net::create();
    cilium::detaches_all_that_it_finds(&net, &net.cgroup.directory(&net.cgroup.name));
}

#[test]
fn a_neighbour_attaches_without_flags() {
    let net = Net::create();
    cilium::attaches_without_flags(&net, &net.cgroup.directory(&net.cgroup.name));
}

#[test]
fn a_balancer_above_the_hooks_leaves_the_cluster_ip_in_sight_on_any_kernel() {
    let net = Net::create();
    let (service, backend) = (Family::V4.cluster_ip(1), SocketAddr::new(Family::V4.pod(10), 8443));
    let above = net.cgroup.directory(&net.cgroup.name);
    let _balancer = Balancer::attach(&above, Manner::Link, service, backend, Family::V4.cluster_ip(2)).unwrap();
    let (mut dialer, agent) = (Dialer::apiserver(&net), Agent::start(&net, &["--oldest-kernel"]));
    agent.await_probes(&[&on_the_pod(&net)]);
    filter(&net.router, "forward", "drop");
    dialer.dial(service);
    assert_eq!(agent.verdict(service).expect("syn_unanswered")["backend"], backend.to_string());
}

#[test]
fn no_program_runs_for_a_connection_outside_the_pod() {
    let net = Net::create();
    let (mut apiserver, mut bystander) = (Dialer::apiserver(&net), Dialer::bystander(&net, &net.host));
    let (agent, statistics) = (Agent::start(&net, &[]), Statistics::enable());
    // Other labs drop packets and start programs meanwhile.
    let runs = || {
        let mut runs = statistics.by_name(&agent.daemon);
        runs.retain(|name, _| !["dropped", "executed", "renamed", "moved"].iter().any(|kind| name.starts_with(kind)));
        runs
    };
    let before = runs();
    bystander.ask("churn 127.0.0.1:5555 200");
    bystander.dial(Family::V4.cluster_ip(1));
    assert_eq!(runs(), before);

    // Nor does any of these look like a security module's refusal.
    net.host.sh("ip -6 route del default");
    apiserver.ask("churn 127.0.0.1:5555 200");
    apiserver.ask("hold 127.0.0.1:1 2");
    apiserver.ask("fail [2001:db8:2::1]:2379 2");
    apiserver.ask(&format!("fail {} 2", Family::V6.cluster_ip(1)));
    agent.verdict(Family::V6.cluster_ip(1)).expect("no_route");
    assert_ne!(runs(), before);
    assert_eq!(agent.place.status()["probes"], serde_json::json!([on_the_pod(&net)]));
}

/// The agent is stopped meanwhile, so it cannot have been quick instead.
#[test]
fn a_restarted_apiservers_first_connect_is_seen_though_it_fails_before_its_syn() {
    let net = Net::create();
    let (old, agent) = (Dialer::apiserver(&net), Agent::start(&net, &[]));
    net.host.sh("ip route del default");
    agent.daemon.signal(Signal::SIGSTOP);
    drop(old);
    let mut new = Dialer::apiserver(&net);
    new.dial(Family::V4.cluster_ip(1));
    agent.daemon.signal(Signal::SIGCONT);
    assert_eq!(agent.verdict(Family::V4.cluster_ip(1)).expect("no_route")["pid"], new.daemon.pid());

    // A changed manifest makes a new pod.
    let pid = new.daemon.pid();
    drop(new);
    agent.first(|event| event.is("process_lost") && event["pid"] == pid);
    agent.daemon.signal(Signal::SIGSTOP);
    let (pod, mut command) = (
        net.cgroup.pod().replace("0123", "4567"),
        net.host.command(Dialer::executable(net.folder(), "kube-apiserver")),
    );
    let mut newer = Dialer::start(net.cgroup.contain_in(&pod, command.args(Dialer::ARGUMENTS)), net.folder());
    newer.dial(Family::V4.cluster_ip(2));
    agent.daemon.signal(Signal::SIGCONT);
    agent.verdict(Family::V4.cluster_ip(2)).expect("no_route");
    agent.await_probes(&[&on_the_pod(&net), &format!("cgroup {pod}")]);
}

#[test]
fn hooks_follow_a_process_that_is_moved_and_its_old_sockets_still_end() {
    let net = Net::create();
    let (service, _) = net.service(Family::V4, 1);
    let (mut dialer, unit) = (Dialer::apiserver(&net), format!("{}/k3s.service", net.cgroup.name));
    dialer.open(service);
    let _keeps_the_parent_shared = Dialer::start(&mut Dialer::command(&net, &net.host, "pause"), net.folder());
    net.cgroup.move_to(&format!("{}/first", net.cgroup.name), dialer.daemon.pid());
    let agent = Agent::start(&net, &[]);
    agent.await_metric("open_flows", &[], 1);

    net.cgroup.move_to(&unit, dialer.daemon.pid());
    agent.await_probes(&[&format!("cgroup {}/first", net.cgroup.name), &format!("cgroup {unit}")]);
    dialer.ask("close");
    agent.await_metric("open_flows", &[], 0);
    net.host.sh("ip -6 route del default");
    dialer.dial(Family::V6.cluster_ip(1));
    agent.verdict(Family::V6.cluster_ip(1)).expect("no_route");
}

#[test]
fn an_apiserver_in_the_root_cgroup_is_watched_with_no_hook() {
    let net = Net::create();
    let mut dialer = Dialer::apiserver(&net);
    net.cgroup.move_to("/", dialer.daemon.pid());
    let agent = Agent::start(&net, &[&dialer.pid_flag()]);
    agent.await_probes(&["host-wide"]);

    let (healthy, backend) = net.service(Family::V4, 1);
    dialer.open(healthy);
    agent.await_metric("connects_total", &["\"ok\""], 1);
    let closed = Family::V4.cluster_ip(2);
    net.translate(Family::V4, closed, SocketAddr::new(backend.ip(), 1));
    dialer.dial(closed);
    agent.verdict(closed).expect("refused");
    net.host.sh("ip -6 route del default");
    dialer.dial(Family::V6.cluster_ip(1));
    agent.verdict(Family::V6.cluster_ip(1)).expect("no_route");
    dialer.ask("close");
    agent.await_metric("open_flows", &[], 0);
}

#[test]
fn a_security_modules_refusals_are_seen_from_the_second_on() {
    let net = Net::create();
    let (service, backend) = (Family::V4.cluster_ip(1), SocketAddr::new(Family::V4.pod(10), 8443));
    serve(&net.pod, backend);
    let (mut dialer, agent) = (Dialer::apiserver(&net), Agent::start(&net, &[]));
    let _policy = hookwatch_lab::security_module::forbid_connect(&mut dialer);
    assert_eq!(dialer.ask(&format!("dial {service}")), libc::EACCES as u64);
    until("the host-wide probes", || agent.place.status()["probes"].to_string().contains("host-wide"));
    dialer.dial(service);
    assert!(agent.verdict(service).expect("denied_locally").text("fix").contains("security module"));
}
