//! The agent's CPU and memory under load, and at rest.

use std::time::{Duration, Instant};

use hookwatch_lab::{
    Agent, Cluster, Dialer, Family, Hook, Net,
    api::http,
    bpf::Statistics,
    hook::{Behaviour, CRDS, SERVICES, Tls, VALIDATING},
    net::filter,
    sleep_ms,
    stand_in::StandIn,
};
use nix::sys::signal::Signal;
use serde_json::json;

use super::timing::delay_ms;

pub fn mib(agent: &Agent, name: &str) -> f64 {
    agent.daemon.status(name) as f64 / 1024.0
}

/// Percent of a core that the agent's process takes during `work`.
fn load(agent: &Agent, work: impl FnOnce()) -> f64 {
    let (before, began) = (agent.daemon.cpu(), Instant::now());
    work();
    (agent.daemon.cpu() - before).as_secs_f64() / began.elapsed().as_secs_f64() * 100.0
}

pub fn storm() {
    for rate in [5000, 50_000] {
        let net = Net::create();
        let (mut stormy, mut other, agent) =
            (Dialer::apiserver(&net), Dialer::apiserver(&net), Agent::start(&net, &[]));
        net.host.sh("ip route del default");
        let (statistics, count, mut seconds, mut delays) = (Statistics::enable(), rate * 5, 0.0, Vec::new());
        let cpu = load(&agent, || {
            stormy.tell(&format!("fail {} {count} {rate}", Family::V4.cluster_ip(1)));
            for (family, number) in Family::BOTH.into_iter().cycle().zip(2..12) {
                delays.push(delay_ms(&agent, &mut other, family.cluster_ip(number)) - family.pick(0.0, 250.0));
                sleep_ms(100);
            }
            seconds = stormy.answer() as f64 / 1e9;
        });
        let (probes, counted) =
            (statistics.of(&agent.daemon).1 / 1e7 / seconds, agent.metric("flow_failures_total", &["10.96.7.1:"]));
        let late = delays.into_iter().fold(0.0, f64::max);
        println!(
            "{:.0} failures a second: {counted} of {count} counted; agent {cpu:.1}% and probes {probes:.1}% of a core; other faults at most {late:.1} ms late",
            f64::from(count) / seconds
        );
    }
}

pub fn stalls() {
    for count in [1000, 10_000] {
        let net = Net::create();
        let (mut dialer, agent, (service, _)) =
            (Dialer::apiserver(&net), Agent::start(&net, &[]), net.service(Family::V4, 1));
        filter(&net.router, "forward", "drop");
        sleep_ms(1000);
        // Forgets the peak of the start.
        std::fs::write(format!("/proc/{}/clear_refs", agent.daemon.pid()), "5").unwrap();
        dialer.ask(&format!("pend {service} {count}"));
        let began = Instant::now();
        agent.await_metric("stalled_flows", &["syn_unanswered"], count);
        let (took, cpu) = (began.elapsed().as_millis(), load(&agent, || sleep_ms(5000)));
        println!(
            "{count} stalled flows: all diagnosed {took} ms after the last connect(); peak {:.1} MiB; then {cpu:.1}% of a core",
            mib(&agent, "VmHWM")
        );
    }
}

pub fn idle() {
    for (watched, others) in [(10, 5000), (100, 50_000)] {
        let net = Net::create();
        let (service, _) = net.service(Family::V4, 1);
        // The watched process holds a fifth of the other sockets, as an apiserver would.
        let mut dialers: Vec<_> =
            [Dialer::apiserver(&net)].into_iter().chain((0..4).map(|_| Dialer::bystander(&net, &net.host))).collect();
        dialers.iter_mut().for_each(|dialer| _ = dialer.ask(&format!("pairs {}", others / 10)));
        dialers[0].ask(&format!("hold {service} {watched}"));
        let agent = Agent::start(&net, &[]);
        agent.await_metric("open_flows", &[], watched);
        let cpu = load(&agent, || sleep_ms(20_000));
        let maps = agent.daemon.fdinfos().into_iter().filter_map(|info| {
            Some((hookwatch_lab::daemon::field(&info, "map_id")?, hookwatch_lab::daemon::field(&info, "memlock")?))
        });
        let maps = maps.collect::<std::collections::BTreeMap<_, _>>().values().sum::<u64>() as f64 / f64::from(1 << 20);
        println!(
            "{watched} watched among {others} sockets: {cpu:.3}% of a core; {:.1} MiB resident, {:.1} of it anonymous; {maps:.1} MiB of maps",
            mib(&agent, "VmRSS"),
            mib(&agent, "RssAnon")
        );
    }
}

/// Beside a real apiserver, with its names.
pub fn rest() {
    let cluster = Cluster::start();
    let (agent, mut hooks) = (Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]), Vec::new());
    for count in [10, 100] {
        hooks.resize_with(count, || Hook::deploy(&cluster, Family::V4));
        hooks.iter().for_each(|hook| _ = hook.call());
        agent.await_metric("open_flows", &[], count as u64);
        sleep_ms(10_000);
        let cpu = load(&agent, || sleep_ms(30_000));
        println!("{count} webhooks on pooled connections: {cpu:.3}% of a core, {:.1} MiB", mib(&agent, "VmRSS"));
    }
}

/// Each request calls ten webhooks side by side, and all hang for the default timeout.
pub fn timeouts() {
    for calls in [400, 4000] {
        let cluster = Cluster::start();
        let (hook, agent) =
            (Hook::service(&cluster, Family::V4, Tls::GO), Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]));
        let entry =
            |number| hook.entry(&cluster, &json!({"name": format!("w{number}.example.com"), "timeoutSeconds": 10}));
        let webhooks = Vec::from_iter((0..10).map(entry));
        cluster.api.create(VALIDATING, &json!({"metadata": {"name": hook.name}, "webhooks": webhooks}));
        agent.await_names(&hook.target());
        sleep_ms(1000);
        hook.behave(Behaviour::Hang);

        let before = agent.daemon.cpu();
        let requests = Vec::from_iter((0..calls / 10).map(|_| hook.start_call(Default::default())));
        let (mut slowest, mut unhealthy) = (Duration::ZERO, 0);
        let mut ask_health = || {
            let (began, reply) = (Instant::now(), http(&cluster.net.host, agent.place.port, "GET", "/healthz"));
            (slowest, unhealthy) =
                (slowest.max(began.elapsed()), unhealthy + u32::from(!reply.is_ok_and(|it| it.is_ok())));
            sleep_ms(1000);
        };
        while requests.iter().any(|request| !request.is_finished()) {
            ask_health();
        }
        (0..2).for_each(|_| ask_health());
        let each = (agent.daemon.cpu() - before).as_secs_f64() * 1000.0 / f64::from(calls);
        let causes = ["slow_response", "tls_stalled", "syn_unanswered", "peer_silent", "unknown"];
        let counts =
            causes.map(|cause| format!("{} {cause}", agent.find_metric("call_failures_total", &[cause]).unwrap_or(0)));
        let lost = agent.metric("events_lost_total", &[]);
        let (failed, counts) = (agent.metric("call_failures_total", &[]), counts.join(", "));
        println!(
            "{calls} calls that time out: {each:.3} ms of CPU for each; {failed} counted ({counts}); {lost} records lost; /healthz failed {unhealthy} times and took at most {slowest:.0?}"
        );
        agent
            .matching(|event| event.is("call_failed") && event["cause"] == "unknown")
            .iter()
            .take(1)
            .for_each(|event| println!("{event}"));
    }
}

pub fn starved() {
    for calls in [10_000, 100_000] {
        let net = Net::create();
        let (mut apiserver, agent) = (StandIn::start(&net), Agent::start(&net, &[]));
        agent.daemon.signal(Signal::SIGSTOP);
        apiserver.ask(&format!("time {}", calls / 2));
        for policy in ["Fail", "Ignore"].repeat(calls / 4) {
            apiserver.ask(&format!("validate {policy} closed.example.com https://127.0.0.1:1"));
        }
        agent.daemon.signal(Signal::SIGCONT);
        sleep_ms(4000);
        let outcomes = ["answered", "rejected", "admitted_unchecked", "cancelled"];
        let counts = outcomes.map(|outcome| format!("{} {outcome}", agent.metric("calls_total", &[outcome])));
        println!("stopped during {calls} calls, of which half are answered: {}", counts.join(", "));
    }
}

/// The size of the cluster must not show in the agent's.
pub fn names() {
    let cluster = Cluster::start();
    let _hook = Hook::deploy(&cluster, Family::V4);
    let field = |number| (format!("field{number}"), json!({"type": "string", "description": "d".repeat(1000)}));
    let schema =
        json!({"openAPIV3Schema": {"type": "object", "properties": serde_json::Map::from_iter((0..200).map(field))}});
    for (services, crds) in [(0..1000, 0..50), (1000..10_000, 50..500)] {
        let sizes = format!("{} Services and {} CRDs of 200 kB", services.end, crds.end);
        for number in services {
            cluster.api.create(SERVICES, &json!({"metadata": {"name": format!("other-{number}")}, "spec": {"clusterIP": "None", "ports": [{"port": 80}]}}));
        }
        for number in crds {
            let spec = json!({"group": "example.com", "scope": "Cluster", "names": {"plural": format!("k{number}s"), "kind": format!("K{number}")}, "versions": [{"name": "v1", "served": false, "storage": true, "schema": schema}]});
            cluster.api.create(CRDS, &json!({"metadata": {"name": format!("k{number}s.example.com")}, "spec": spec}));
        }
        let (agent, mut peak) = (Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]), 0f64);
        hookwatch_lab::until("the names", || {
            let current = agent.metric("names_stale", &[]) == 0;
            peak = peak.max(mib(&agent, "VmRSS"));
            current
        });
        println!("{sizes}: at most {peak:.1} MiB resident while they are read");
    }
}
