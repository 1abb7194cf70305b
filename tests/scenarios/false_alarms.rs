//! Traffic that invites a false alarm, or the wrong cause.

use std::net::SocketAddr;

use hookwatch_lab::{
    Agent, Cluster, Daemon, Family, Hook,
    callers::Callers,
    healthy,
    hook::{Ask, Behaviour, Tls, VALIDATING},
    net::{filter, unfilter},
    sleep_ms, until,
};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::calls::{accounts_for, state, with_and_without_names};

#[test]
fn a_caller_that_hangs_up_is_no_failure() {
    let cluster = Cluster::shared();
    let agent = Agent::start(&cluster.net, &[]);
    for policy in ["Ignore", "Fail"] {
        let hook =
            Hook::deploy_with(&cluster, Family::V4, Tls::GO, &json!({"failurePolicy": policy, "timeoutSeconds": 30}));
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "it", "labels": {"hook": hook.name}}, "data": {"sleep": "25000"}});
        let mut command = cluster.kubectl();
        command
            .args(["create", "--raw=/api/v1/namespaces/default/configmaps", "-f"])
            .arg(cluster.net.write("object", object.to_string()));
        let caller = Daemon::start(&mut command, cluster.net.folder());
        assert!(agent.verdict(hook.cluster_ip).is("flow_stalled"));
        drop(caller);
        agent.await_metric("calls_total", &[&hook.webhook(), "cancelled"], 1);
        agent.await_metric("stalled_flows", &[], 0);
        assert!(state(&agent, &hook)["state"] != "failing");
    }
    agent.assert_counts_equal();
    assert_eq!(agent.find_metric("call_failures_total", &[]), None);
    assert!(agent.matching(|event| event.is("call_failed") || event.to_string().contains("was admitted")).is_empty());
}

#[test]
fn of_the_webhooks_that_share_a_service_only_the_called_one_fails() {
    let cluster = Cluster::shared();
    let (agents, mut hook) = (with_and_without_names(&cluster), Hook::go(&cluster));
    let other = hook.entry(&cluster, &json!({"name": "uncalled.example.com", "failurePolicy": "Ignore", "objectSelector": {"matchLabels": {"no": "one"}}}));
    cluster.api.create(VALIDATING, &json!({"metadata": {"name": "uncalled"}, "webhooks": [other]}));
    agents[0].await_metric("webhook_info", &[], 2);
    hook.server = None;
    assert!(!hook.caller()(Ask::default()).is_ok());
    for agent in &agents {
        assert_eq!(accounts_for(agent, &hook, 1, "refused")["webhooks"].as_array().unwrap().len(), 1);
        assert_eq!(agent.metric("call_failures_total", &[]), 1);
    }
}

#[test]
fn an_idle_timeout_that_equals_the_webhooks_timeout_raises_nothing() {
    let cluster = Cluster::shared();
    let (agents, mut hook) = (with_and_without_names(&cluster), Hook::go(&cluster));
    hook.behave(Behaviour::CloseAfterTwoIdleSeconds);
    hook.restart(&cluster);
    for _ in 0..3 {
        healthy::burst(&hook, 20);
        agents[0].await_metric("open_flows", &[&hook.target()], 0);
    }
    agents.iter().for_each(Agent::assert_silent);
}

#[test]
fn a_dead_network_under_a_slowish_webhook_is_not_the_webhooks_fault() {
    let cluster = Cluster::shared();
    let (agents, hook) = (with_and_without_names(&cluster), Hook::go(&cluster));
    let callers = Callers::start(&hook, 20, Ask::sleep(300));
    callers.await_passed(60);
    filter(&cluster.net.router, "forward", "drop");
    callers.await_failed(20);
    let failed = callers.stop();
    for agent in &agents {
        // The calls that came after those on the pooled connections had to dial.
        agent.await_metric("call_failures_total", &[], failed);
        let [silent, dialled] = ["peer_silent", "syn_unanswered"]
            .map(|cause| agent.find_metric("call_failures_total", &[cause]).unwrap_or(0));
        assert!(silent >= 15 && silent + dialled == failed, "{:#?}", agent.alarms());
        // Until something is sent, a stall can say only that the answer has not come.
        let blamed = agent.matching(|event| {
            event.text("summary").contains("network is fine")
                || (event.is("flow_failed") && event["cause"] == "slow_response")
        });
        assert!(blamed.is_empty(), "{}", blamed[0]);
    }
}

/// No other flow shows it, so only the close can.
#[test]
fn a_network_that_dies_under_a_lone_call_is_not_the_webhooks_fault() {
    let cluster = Cluster::shared();
    let (agents, hook) = (
        with_and_without_names(&cluster),
        Hook::deploy_with(&cluster, Family::V4, Tls::GO, &json!({"timeoutSeconds": 4})),
    );
    let call = hook.start_call(Ask::sleep(10_000));
    agents.iter().for_each(|agent| _ = agent.verdict(hook.cluster_ip).expect("slow_response"));
    filter(&cluster.net.router, "forward", "drop");
    assert!(!call.join().unwrap().is_ok());
    agents.iter().for_each(|agent| _ = accounts_for(agent, &hook, 1, "peer_silent"));
}

#[test]
fn random_loss_is_neither_the_mtu_nor_the_webhook() {
    let cluster = Cluster::shared();
    let (agent, hook) = (Agent::start(&cluster.net, &[]), Hook::go(&cluster));
    let callers = Callers::start(&hook, 20, Ask { request_bytes: 4000, ..Ask::default() });
    callers.await_passed(40);
    filter(&cluster.net.router, "forward", "numgen random mod 100 lt 20 drop");
    until("stalls", || agent.find_metric("flow_stalls_total", &[]) >= Some(45));
    unfilter(&cluster.net.router);
    callers.stop();
    let wrong =
        agent.matching(|event| ["mtu_blackhole", "slow_response", "tls_stalled"].contains(&event.text("cause")));
    assert!(wrong.is_empty(), "{}", wrong[0]);
    assert!(agent.first(|event| event.to_string().contains("\"loss\"")).evidence("loss")["lost"].as_u64() > Some(0));
}

#[test]
fn a_call_that_races_kube_proxy_after_a_scale_from_zero() {
    let mut cluster = Cluster::start();
    let (agent, hook) = (Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]), Hook::go(&cluster));
    hook.set_endpoints(&cluster, &[]);
    agent.await_names(&hook.target());
    let proxy = cluster.proxy.take().unwrap();
    proxy.signal(Signal::SIGSTOP);
    hook.set_endpoints(&cluster, &[10]);
    sleep_ms(200);
    assert!(!hook.caller()(Ask::default()).is_ok());
    accounts_for(&agent, &hook, 1, "no_endpoints");
    assert_eq!(state(&agent, &hook)["cause"], "no_endpoints");
}

#[test]
fn a_source_port_that_is_used_again_after_a_dead_flow() {
    let cluster = Cluster::shared();
    let (agent, hook) = (Agent::start(&cluster.net, &[]), Hook::go(&cluster));
    // The first flow leaves a conntrack entry that has seen a reply, and every later one takes its port.
    filter(&cluster.net.host, "input", &format!("tcp sport {} drop", hook.backend.port()));
    filter(&cluster.net.host, "input", &format!("ip saddr {} drop", hook.cluster_ip.ip()));
    let mut dialer = hookwatch_lab::Dialer::apiserver(&cluster.net);
    agent.await_metric("watched_processes", &[], 2);
    cluster.net.host.sysctl("ipv4/ip_local_port_range", "61000 61000");
    dialer.dial(hook.cluster_ip);
    let first = agent.verdict(hook.cluster_ip).expect("dropped_locally");
    filter(&cluster.net.router, "forward", "drop");
    drop(dialer);
    unfilter(&cluster.net.host);
    agent.end_of(&first);
    // Each scrape of the metrics needs a port of its own.
    cluster.net.host.sysctl("ipv4/ip_local_port_range", "32768 60999");
    let mut dialer = hookwatch_lab::Dialer::apiserver(&cluster.net);
    agent.await_metric("watched_processes", &[], 2);
    cluster.net.host.sysctl("ipv4/ip_local_port_range", "61000 61000");
    dialer.dial(hook.cluster_ip);
    let second = agent.first(|event| event.is("flow_stalled") && event["flow"] != first["flow"]);
    cluster.net.host.sysctl("ipv4/ip_local_port_range", "32768 60999");
    assert_eq!(second.expect("syn_unanswered")["src"], first["src"]);
}

#[test]
fn nothing_crosses_between_two_clusters_on_one_host() {
    let (ours, theirs) = (Cluster::start(), Cluster::start());
    let mut command = hookwatch_lab::agent::Place::new(&ours.net);
    command.cgroup = "/".into();
    let agent = command.start(&[&ours.pid_flag(), &theirs.pid_flag()]);
    let (working, failing) = (Hook::go(&ours), Hook::go(&theirs));
    assert_eq!(working.cluster_ip, failing.cluster_ip);
    failing.server.as_ref().unwrap().signal(Signal::SIGSTOP);
    let callers = Callers::start(&working, 5, Ask::default());
    callers.await_passed(10);
    assert!(!failing.caller()(Ask::default()).is_ok());
    let event = agent.failed_call(&failing.webhook()).expect("tls_stalled");
    assert!(event["pid"] == theirs.plane.apiserver.pid() && !event.to_string().contains("others_answer"), "{event}");
    let rows = agent.place.status()["targets"].take();
    let states = Vec::from_iter(rows.as_array().unwrap().iter().map(|row| row["state"] == "ok"));
    assert!(states == [false, true] && rows[0]["netns"] != rows[1]["netns"], "{rows}");
    // Its counts are those of two apiservers.
    assert_eq!((agent.metric("call_failures_total", &[]), callers.stop()), (1, 0));
    agent.daemon.signal(Signal::SIGKILL);
}

#[test]
fn a_thousand_deleted_webhooks_are_forgotten() {
    let cluster = Cluster::shared();
    let (agent, mut hook) =
        (Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]), Hook::service(&cluster, Family::V4, Tls::GO));
    for batch in 0..10 {
        let entry = |number| {
            let client = json!({"url": format!("https://10.244.1.10:{}/", 20_000 + batch * 100 + number)});
            hook.entry(&cluster, &json!({"name": format!("w{batch}-{number}.example.com"), "clientConfig": client, "failurePolicy": "Ignore"}))
        };
        cluster.api.create(
            VALIDATING,
            &json!({"metadata": {"name": "many"}, "webhooks": Vec::from_iter((0..100).map(entry))}),
        );
        let last = format!("\"w{batch}-99.example.com\"");
        until("calls to them", || hook.call().is_ok() && agent.find_metric("call_failures_total", &[&last]).is_some());
        cluster.api.delete(&format!("{VALIDATING}/many"));
    }
    until("the deleted to be forgotten", || agent.place.status()["targets"] == json!([]));
    hook.register(&cluster, &json!({}));
    agent.await_names(&hook.target());
    hook.server = None;
    assert!(!hook.caller()(Ask::default()).is_ok());
    assert_eq!(accounts_for(&agent, &hook, 1, "refused")["target"], hook.target());
    assert_eq!(state(&agent, &hook)["target"], hook.target());
}

#[test]
fn one_frozen_replica_is_degraded_and_two_have_no_others_that_answer() {
    let cluster = Cluster::shared();
    let (agent, hook) = (Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]), Hook::go(&cluster));
    let second = hook.serve(&cluster, SocketAddr::new(Family::V4.pod(11), hook.backend.port()));
    hook.set_endpoints(&cluster, &[10, 11]);
    second.signal(Signal::SIGSTOP);
    let callers = Callers::start(&hook, 20, Ask::sleep(100));
    until("a verdict with the pod", || {
        let row = state(&agent, &hook);
        row["state"] == "degraded" && row["verdict"]["pod"] == format!("{}-11", hook.name)
    });
    callers.stop();

    let hook = Hook::go(&cluster);
    let _second = hook.serve(&cluster, SocketAddr::new(Family::V4.pod(11), hook.backend.port()));
    hook.set_endpoints(&cluster, &[10, 11]);
    hook.behave(Behaviour::Hang);
    let callers = Callers::start(&hook, 20, Ask::default());
    callers.await_failed(30);
    accounts_for(&agent, &hook, callers.stop(), "slow_response");
    let claims = agent.matching(|event| event.is_to(hook.cluster_ip) && event.to_string().contains("others_answer"));
    assert!(claims.is_empty(), "{}", claims[0]);
}
