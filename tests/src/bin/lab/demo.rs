//! Breaks the lab in one way after another, and shows what the user and hookwatch each say.

use std::time::Duration;

use hookwatch_lab::{
    Agent, Cluster, Event, Family, Fault, Hook,
    api::Reply,
    callers::Callers,
    healthy,
    hook::{Ask, Behaviour, Tls, for_new_pods},
    until,
    workload::{FIRST_IMAGE, Stage},
};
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
        show(story, &reply, &error_in(&reply), &verdict);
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
    hook.remove();
    wrong += usize::from(!bad_replica(&cluster, &agent)) + usize::from(!broken_api(&cluster, &agent));
    let stage = Stage::start(&cluster);
    wrong += usize::from(!bad_rollout(&stage, &agent)) + usize::from(!deadlock(&cluster, &agent));
    assert!(wrong == 0, "{wrong} verdicts were wrong");
    println!("\nAll {} verdicts were right.", Fault::ALL.len() + 5);
}

fn bad_replica(cluster: &Cluster, agent: &Agent) -> bool {
    let mut hook = Hook::go(cluster);
    let _bad = hook.replica(cluster, 11, Behaviour::Error500);
    hook.set_endpoints(cluster, &[10, 11]);
    agent.await_names(&hook.target());
    let callers = Callers::start(&hook, 10, Ask::sleep(250));
    let verdict = agent.first(|event| event["target"] == hook.target() && event.text("fix").contains("Only this pod"));
    callers.stop();
    println!("\nOne replica of two answers 500\n  apiserver            an error on the server, for some requests");
    show_verdict(&" ".repeat(9), &verdict);
    verdict["cause"] == "bad_response" && verdict["pod"] == format!("{}-11", hook.name)
}

fn broken_api(cluster: &Cluster, agent: &Agent) -> bool {
    let hook = Hook::service(cluster, Family::V4, Tls::GO);
    hook.behave(Behaviour::Unavailable);
    hook.aggregate(cluster, "metrics.example.com");
    let verdict = agent.first(|event| event.is("target_down"));
    let said = cluster.api.get("/apis/metrics.example.com/v1/pods").body;
    println!("\nAn aggregated API answers 503, and nobody has called it\n  apiserver            {}", said.trim());
    show_verdict(&" ".repeat(9), &verdict);
    println!("                       impact: {}", verdict.text("impact"));
    verdict["cause"] == "api_unavailable"
}

fn bad_rollout(stage: &Stage, agent: &Agent) -> bool {
    let (cluster, mut hook) = (stage.cluster, Hook::go(stage.cluster));
    let workload = stage.deploy(&hook, |_| {});
    workload.serve(&hook);
    agent.await_names(&hook.target());
    hook.call();
    workload.roll_out_a_missing_image(&mut hook);
    let caller = hook.caller();
    let write = || caller(Ask::default());
    until("writes to fail", || !write().is_ok());
    let verdict = agent.root_cause(&hook.target(), "image_pull");
    println!("\nA rollout names an image that was never pushed (the demo plays the kubelet)");
    println!("  apiserver            {}", error_in(&write()));
    show_verdict(&" ".repeat(9), &verdict);

    cluster.responder().run_from_fix(&verdict, "rollout undo");
    workload.await_image(FIRST_IMAGE);
    hook.restart(cluster);
    workload.serve(&hook);
    until("writes to work", || write().is_ok());
    println!("  The demo ran that command, and saw the last image come back and writes work.");
    hook.remove();
    verdict["cause"] == "no_endpoints"
}

fn deadlock(cluster: &Cluster, agent: &Agent) -> bool {
    let (responder, hook) = (cluster.responder(), Hook::service(cluster, Family::V4, Tls::GO));
    hook.set_endpoints(cluster, &[]);
    hook.register(cluster, &for_new_pods());
    hook.add_deployment(cluster);
    let verdict = agent.first(|event| event["service"] == hook.target() && event["root_cause"]["rule"] == "deadlock");
    let way_out = verdict["workaround"]["bypass"].as_str().unwrap_or_default();
    println!("\nA webhook is called for new pods, and all of its own are gone");
    println!("  apiserver            its Deployment has {} of 2 pods", hook.pod_count());
    show_verdict(&" ".repeat(9), &verdict);
    println!("                       blocked: {}", verdict.text("blocked"));
    println!("                       way out: {way_out}");

    responder.run(&format!("{way_out} --yes"));
    responder.run_from_fix(&verdict, "rollout restart");
    until("its pods", || hook.pod_count() >= 2);
    hook.set_endpoints(cluster, &[10]);
    responder.run("hookwatch restore --yes --wait 1m");
    responder.assert_no_trace();
    println!("  The demo ran that command and the fix, saw the pods created, and ran `hookwatch restore`.");
    verdict["cause"] == "no_endpoints"
}

/// The last and most telling part of the apiserver's message.
fn error_in(reply: &Reply) -> String {
    reply.json()["message"].as_str().unwrap_or_default().rsplit(": ").next().unwrap_or_default().to_owned()
}

fn show(story: &str, reply: &Reply, said: &str, verdict: &Event) {
    println!("\n{story}");
    println!("  apiserver {}  {said}", time(reply.took));
    show_verdict(&time(verdict.read.duration_since(reply.sent).unwrap_or_default()), verdict);
}

fn show_verdict(delay: &str, verdict: &Event) {
    println!("  hookwatch {delay}  {}: {}", verdict.text("cause"), verdict.text("summary"));
    if let Some(why) = verdict["root_cause"]["summary"].as_str() {
        println!("                       why: {why}");
    }
    println!("                       fix: {}", verdict.text("fix"));
}

fn time(time: Duration) -> String {
    format!("{:>6.0} ms", time.as_secs_f64() * 1000.0)
}
