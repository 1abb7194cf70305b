//! Long runs, outside CI.

mod faults;
mod trouble;

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use hookwatch_lab::{
    Agent, Cluster, Event, Family, Hook, healthy, hook::Tls, netns::output, real_cluster::RealCluster, sleep_ms, source,
};
use serde_json::json;

pub use self::faults::faults;

/// Mixed healthy traffic before an agent with names and one without. Neither may raise anything.
pub fn healthy(minutes: u64) {
    let cluster = Cluster::start();
    let agents = [
        Agent::start(&cluster.net, &[&cluster.pid_flag()]),
        Agent::start(&cluster.net, &[&cluster.pid_flag(), &cluster.kubeconfig_flag()]),
    ];
    let deploy = |(tls, family)| Hook::deploy_with(&cluster, family, tls, &json!({"timeoutSeconds": 10}));
    let mut hooks: Vec<_> = Tls::all().into_iter().zip(Family::BOTH.into_iter().cycle()).map(deploy).collect();
    let aggregated = healthy::Aggregated::start(&cluster);
    let (mut _watch, end, mut rounds) =
        (aggregated.watch(&cluster), Instant::now() + Duration::from_secs(minutes * 60), 0);
    while Instant::now() < end {
        let hook = fastrand::choice(&mut hooks).unwrap();
        match fastrand::u8(..20) {
            0..4 => healthy::back_to_back(hook, fastrand::usize(1..50)),
            4..8 => healthy::burst(hook, fastrand::usize(2..40)),
            8..10 => healthy::answer_in_300_ms(hook),
            10..12 => healthy::large_review(hook),
            12..15 => healthy::webhook_closes_when_idle(hook),
            15 => healthy::rolling_restart(&cluster, hook),
            16 => aggregated.chatter(&cluster),
            17 => _watch = aggregated.watch(&cluster),
            _ => sleep_ms(fastrand::u64(..2000)),
        }
        rounds += 1;
        if rounds % 200 == 0 {
            println!("{rounds} rounds, {} s left", end.saturating_duration_since(Instant::now()).as_secs());
        }
    }
    sleep_ms(1500);
    for (agent, name) in agents.iter().zip(["without names", "with names"]) {
        println!(
            "{name}: {rounds} rounds, {} connections, {} alarms",
            agent.metric("connects_total", &[]),
            agent.alarms().len()
        );
        agent.alarms().iter().for_each(|alarm| println!("{alarm}"));
    }
    assert!(agents.iter().all(|agent| agent.alarms().is_empty()));
}

/// Healthy traffic on the real cluster, while the webhook's pods come and go.
pub fn churn(minutes: u64) {
    let cluster = RealCluster::start();
    cluster.await_webhook();
    cluster.install(&source("deploy/chart"), &["--set=extraArgs={--probe}"]);
    let (events, callers, began, mut pods) = (cluster.tail(), cluster.callers(20), Instant::now(), BTreeSet::new());
    while began.elapsed().as_secs() < minutes * 60 {
        let names = Vec::from_iter(
            cluster.webhook_pods().iter().map(|pod| pod["metadata"]["name"].as_str().unwrap().to_owned()),
        );
        if fastrand::bool() {
            cluster.replace_webhook_pods();
        } else {
            output(&mut cluster.kubectl(&["delete", "pod", &names[0]]));
            cluster.await_webhook();
        }
        pods.extend(names);
    }
    let (failed, status) = (callers.stop(), cluster.status());
    println!(
        "{} pods, {} calls answered, {failed} failed, {} alarms",
        pods.len(),
        status["targets"][0]["calls"][0]["outcomes"]["answered"],
        events.alarms().len()
    );
    assert_eq!((failed, events.alarms(), events.matching(Event::is_about_replicas).len()), (0, Vec::new(), 0));
}
