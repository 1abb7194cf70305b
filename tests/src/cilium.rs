//! What Cilium does to the root cgroup, done to any cgroup above the apiserver. The guests do it to
//! the real root, and the other scenarios to their lab's own cgroup.

use std::{net::SocketAddr, path::Path};

use crate::{
    Agent, Dialer, Family, Net,
    neighbour::{Balancer, Manner, detach_all, programs_on},
    net::{filter, serve, unfilter},
    until,
};

/// One fault before the SYN and one after it.
fn still_reports(net: &Net, dialer: &mut Dialer, agent: &Agent) {
    let number = fastrand::u16(100..20_000);
    dialer.dial(Family::V4.cluster_ip(number));
    agent.verdict(Family::V4.cluster_ip(number)).expect("no_service_rule");
    net.host.sh("ip -6 route del default");
    dialer.dial(Family::V6.cluster_ip(number));
    agent.verdict(Family::V6.cluster_ip(number)).expect("no_route");
    net.restore_host();
}

pub fn detaches_all_that_it_finds(net: &Net, cgroup: &Path) {
    detach_all(cgroup).unwrap();
    let agent = Agent::start(net, &[]);
    detach_all(cgroup).expect("while the agent waits for an apiserver");
    let mut dialer = Dialer::apiserver(net);
    agent.await_probes(&[&format!("cgroup {}", net.cgroup.pod())]);
    assert_eq!(programs_on(cgroup), []);
    detach_all(cgroup).expect("while the agent watches");
    still_reports(net, &mut dialer, &agent);
}

pub fn attaches_without_flags(net: &Net, cgroup: &Path) {
    let (service, refused, backend) =
        (Family::V4.cluster_ip(1), Family::V4.cluster_ip(2), SocketAddr::new(Family::V4.pod(10), 8443));
    serve(&net.pod, backend);
    let attach = || Balancer::attach(cgroup, Manner::NoFlags, service, backend, refused).expect("it must get its hook");
    let names_the_neighbour = |limits: &serde_json::Value| limits.to_string().contains("holds the connect4 hook");
    let mut dialer = Dialer::apiserver(net);

    let (balancer, agent) = (attach(), Agent::start(net, &[]));
    assert!(names_the_neighbour(&agent.all()[0]["limits"]), "{}", agent.all()[0]);
    dialer.open(service);
    still_reports(net, &mut dialer, &agent);
    drop(balancer);
    agent.await_probes(&[&format!("cgroup {}", net.cgroup.pod())]);
    assert!(!names_the_neighbour(&agent.place.status()["limits"]));

    // This time it comes second. The agent is asked nothing until the balancer runs.
    let _balancer = attach();
    until("the balancer to run for the apiserver", || dialer.ask(&format!("dial {refused}")) == libc::EPERM as u64);
    assert!(names_the_neighbour(&agent.place.status()["limits"]));
    agent.first(|event| event.is_to(refused) && event["cause"] == "denied_locally");
    dialer.open(service);
    filter(&net.router, "forward", "drop");
    dialer.dial(service);
    assert_eq!(agent.verdict(service).expect("syn_unanswered")["backend"], backend.to_string());
    unfilter(&net.router);
}
