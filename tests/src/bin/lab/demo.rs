//! Breaks the lab in one way after another, and shows what the user and hookwatch each say.

use std::time::Duration;

use hookwatch_lab::{Agent, Cluster, Family, Fault, Hook, healthy};

pub fn run() {
    println!("Starting etcd, kube-apiserver and kube-proxy in network namespaces of their own...");
    let mut cluster = Cluster::start();
    let agent = Agent::start(&cluster.net, &[&cluster.pid_flag(), &cluster.kubeconfig_flag()]);
    let hook = Hook::deploy(&cluster, Family::V4);
    agent.await_names(&hook.target());
    healthy::back_to_back(&hook, 50);
    agent.assert_silent();
    println!("50 healthy calls raised nothing. Times below count from the API request; the webhook's timeout is 3 s.");

    let mut wrong = 0;
    for &fault in Fault::ALL {
        let ipv6 = matches!(fault, Fault::LinkLocalOnly | Fault::NoDefaultRoute);
        let mut hook = Hook::deploy(&cluster, if ipv6 { Family::V6 } else { Family::V4 });
        fault.stage(&mut cluster, &mut hook);
        agent.await_names(&hook.target());
        let call = fault.call(&hook);
        fault.strike(&mut hook);
        let (reply, verdict) = (call.join().unwrap(), agent.verdict(hook.cluster_ip));
        let (story, cause) = fault.story();
        let error =
            reply.json()["message"].as_str().unwrap_or_default().rsplit(": ").next().unwrap_or_default().to_owned();
        println!("\n{story}");
        println!("  apiserver {}  {error}", time(reply.took));
        println!(
            "  hookwatch {}  {}: {}",
            time(verdict.read.duration_since(reply.sent).unwrap_or_default()),
            verdict.text("cause"),
            verdict.text("summary")
        );
        println!("                       fix: {}", verdict.text("fix"));
        wrong += usize::from(verdict["cause"] != cause);
        hook.remove();
        fault.mend(&mut cluster);
    }
    assert!(wrong == 0, "{wrong} verdicts were wrong");
    println!("\nAll {} verdicts were right.", Fault::ALL.len());
}

fn time(time: Duration) -> String {
    format!("{:>6.0} ms", time.as_secs_f64() * 1000.0)
}
