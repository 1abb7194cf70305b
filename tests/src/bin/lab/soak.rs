//! Long runs, outside CI.

use std::time::{Duration, Instant};

use hookwatch_lab::{Agent, Cluster, Family, Fault, Hook, healthy, hook::Tls, sleep_ms};
use serde_json::json;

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

/// Random faults and apiserver restarts. Verdicts must stay right, and the agent's size flat.
pub fn faults(minutes: u64) {
    let mut cluster = Cluster::start();
    let agent = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]);
    let (began, mut rounds, mut wrong, mut reported) = (Instant::now(), 0, 0, 0);
    println!("minute  faults  wrong  resident KiB  descriptors");
    while began.elapsed().as_secs() < minutes * 60 {
        if fastrand::u8(..20) == 0 {
            cluster.plane.restart(&cluster.net);
        }
        let fault = *fastrand::choice(Fault::ALL).unwrap();
        let family = if fault == Fault::LinkLocalOnly || fastrand::bool() { Family::V6 } else { Family::V4 };
        let mut hook = Hook::deploy_with(&cluster, family, Tls::default(), &json!({"timeoutSeconds": 2}));
        agent.await_names(&hook.target());
        fault.stage(&mut cluster, &mut hook);
        agent.await_names(&hook.target());
        let call = fault.call(&hook);
        fault.strike(&mut hook);
        let verdict = agent.verdict(hook.cluster_ip);
        if verdict["cause"] != fault.story().1 {
            println!("{fault:?}: {verdict}");
            wrong += 1;
        }
        call.join().unwrap();
        hook.remove();
        fault.mend(&mut cluster);
        rounds += 1;
        if began.elapsed().as_secs() / 60 > reported {
            reported += 1;
            println!(
                "{reported:>6}  {rounds:>6}  {wrong:>5}  {:>12}  {:>11}",
                agent.daemon.status("VmRSS"),
                agent.daemon.descriptors()
            );
        }
    }
    drop(cluster.plane);
    agent.await_metric("stalled_flows", &[], 0);
    assert_eq!(wrong, 0);
}
