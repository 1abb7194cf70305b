//! The probes in the apiserver do it no harm, and the agent manages without them.

use hookwatch_lab::{
    Agent, Cluster, Daemon, Family, Hook, Net,
    agent::Place,
    callers::Callers,
    hook::{Ask, Behaviour, Tls},
    net::filter,
    sleep_ms,
    stand_in::StandIn,
    until,
};
use nix::sys::signal::Signal;
use serde_json::json;

/// A hash of the code that a process runs, with any breakpoints in it.
fn code(process: &Daemon) -> u64 {
    use std::{hash::Hasher, os::unix::fs::FileExt};
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", process.pid())).unwrap();
    let text = maps.lines().find(|line| line.contains(" r-xp ") && line.contains('/')).unwrap();
    let ends = Vec::from_iter(text.split([' ', '-']).take(2).map(|end| u64::from_str_radix(end, 16).unwrap()));
    let (mut bytes, mut hasher) = (vec![0; (ends[1] - ends[0]) as usize], std::hash::DefaultHasher::new());
    std::fs::File::open(format!("/proc/{}/mem", process.pid())).unwrap().read_exact_at(&mut bytes, ends[0]).unwrap();
    hasher.write(&bytes);
    hasher.finish()
}

#[test]
fn two_hundred_agents_attach_and_are_killed_and_no_call_is_lost() {
    let cluster = Cluster::shared();
    let (hook, place) =
        (Hook::deploy_with(&cluster, Family::V4, Tls::GO, &json!({"timeoutSeconds": 30})), Place::new(&cluster.net));
    let (before, callers) = (code(&cluster.plane.apiserver), Callers::start(&hook, 10, Ask::default()));
    for round in 0..200 {
        let mut agent = Daemon::start(&mut place.command(&["run"]), cluster.net.folder());
        agent.await_ready("hookwatch", |agent| agent.log().contains("\"started\""));
        assert!(agent.log().contains("\"limits\":[]"), "{}", agent.log());
        assert!(round > 0 || code(&cluster.plane.apiserver) != before);
        callers.await_passed(1);
    }
    // Some more die in the middle of attaching.
    for _ in 0..20 {
        let _agent = Daemon::start(&mut place.command(&["run"]), cluster.net.folder());
        sleep_ms(fastrand::u64(..300));
    }
    assert_eq!(callers.stop(), 0);
    until("the breakpoints to go", || code(&cluster.plane.apiserver) == before);
}

#[test]
fn without_them_the_agent_says_so_and_claims_only_what_the_wire_shows() {
    let cluster = Cluster::shared();
    let before = code(&cluster.plane.apiserver);
    let agent = Agent::start(&cluster.net, &["--no-call-probes", &cluster.kubeconfig_flag()]);
    assert!(
        agent.all()[0]["limits"].to_string().contains("--no-call-probes") && code(&cluster.plane.apiserver) == before
    );
    assert_eq!((agent.metric("calls_watched", &[]), &agent.place.status()["calls_watched"]), (0, &json!(false)));
    let mut hook =
        Hook::deploy_with(&cluster, Family::V4, Tls::GO, &json!({"timeoutSeconds": 2, "failurePolicy": "Ignore"}));
    agent.await_names(&hook.target());
    hook.behave(Behaviour::Hang);
    hook.call();
    agent.end_of(&agent.verdict(hook.cluster_ip).expect("slow_response"));
    hook.server = None;
    hook.call();
    agent.first(|event| event.is("flow_failed") && event["cause"] == "refused");
    assert!(agent.matching(|event| event.is("call_failed") || event["outcome"].is_string()).is_empty());
    assert_eq!(agent.find_metric("calls_total", &[]), None);
}

/// This one also runs in the guests.
#[test]
fn a_stand_in_is_read_and_its_twin_is_left_alone() {
    let (net, other) = (Net::create(), Net::create());
    let (mut apiserver, twin) = (StandIn::start(&net), StandIn::start(&other));
    apiserver.ask("time 1");
    let before = code(&twin.0);
    let agent = Agent::start(&net, &[]);
    agent.await_metric("calls_watched", &[], 1);
    assert!(code(&apiserver.0) != before && code(&twin.0) == before);
    // Like Kubernetes 1.25 to 1.27, it lacks the functions that show conversions.
    let limits = agent.place.status()["limits"].to_string();
    assert!(limits.contains("conversion calls") && limits.contains("admission calls are counted"), "{limits}");

    apiserver.ask("time 100");
    agent.await_metric("calls_total", &["timed.example.com", "answered"], 100);
    filter(&net.router, "forward", "tcp dport 2 drop");
    for (step, kind, policy, port, cause) in
        [("validate", "validating", "Fail", 1, "refused"), ("admit", "mutating", "Ignore", 2, "syn_unanswered")]
    {
        let name = format!("{kind}.example.com");
        let outcome = apiserver.ask(&format!("{step} {policy} {name} https://10.244.1.10:{port}/hunter2"));
        let event = agent.failed_call(&name).expect(cause);
        assert_eq!(
            event["webhooks"],
            json!([{"name": name, "kind": kind, "failure_policy": policy, "timeout_seconds": 4}])
        );
        assert!(event["outcome"] == outcome && !event.to_string().contains("hunter2"), "{event}");
    }
    agent.daemon.signal(Signal::SIGKILL);
    until("the breakpoints to go", || code(&apiserver.0) == before);
    apiserver.ask("time 1");
}

/// This one also runs in the guests.
#[test]
fn a_stand_ins_calls_are_counted_while_the_agent_is_stopped() {
    let net = Net::create();
    let (mut apiserver, agent) = (StandIn::start(&net), Agent::start(&net, &[]));
    agent.await_metric("calls_watched", &[], 1);
    agent.daemon.signal(Signal::SIGSTOP);
    apiserver.ask("time 2000");
    agent.daemon.signal(Signal::SIGCONT);
    agent.first(|event| event["buffer"] == "ring");
    agent.await_metric("calls_total", &["timed.example.com", "answered"], 2000);
}
