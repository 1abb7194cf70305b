//! Breaks the lab in one way after another, and shows what the user and hookwatch each say.

use std::time::Duration;

use hookwatch_lab::{Agent, Cluster, Event, Family, Fault, Hook, api::Reply, healthy};
use serde_json::json;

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
        let reply = call.join().unwrap();
        let verdict =
            if fault.has_flow_event() { agent.verdict(hook.cluster_ip) } else { agent.failed_call(&hook.webhook()) };
        let (story, cause) = fault.story();
        let error =
            reply.json()["message"].as_str().unwrap_or_default().rsplit(": ").next().unwrap_or_default().to_owned();
        show(story, &reply, &error, &verdict);
        wrong += usize::from(verdict["cause"] != cause);
        hook.remove();
        fault.mend(&mut cluster);
    }
    let mut hook = Hook::deploy_with(&cluster, Family::V4, Default::default(), &json!({"failurePolicy": "Ignore"}));
    agent.await_names(&hook.target());
    Fault::PortClosed.stage(&mut cluster, &mut hook);
    let (reply, verdict) = (hook.call(), agent.failed_call(&hook.webhook()));
    show("A webhook that fails open is not running", &reply, "created, with no error", &verdict);
    println!("                       impact: {}", verdict.text("impact"));
    wrong += usize::from(verdict["cause"] != "refused" || verdict["outcome"] != "admitted_unchecked");
    assert!(wrong == 0, "{wrong} verdicts were wrong");
    println!("\nAll {} verdicts were right.", Fault::ALL.len() + 1);
}

fn show(story: &str, reply: &Reply, said: &str, verdict: &Event) {
    println!("\n{story}");
    println!("  apiserver {}  {said}", time(reply.took));
    let delay = time(verdict.read.duration_since(reply.sent).unwrap_or_default());
    println!("  hookwatch {delay}  {}: {}", verdict.text("cause"), verdict.text("summary"));
    println!("                       fix: {}", verdict.text("fix"));
}

fn time(time: Duration) -> String {
    format!("{:>6.0} ms", time.as_secs_f64() * 1000.0)
}
