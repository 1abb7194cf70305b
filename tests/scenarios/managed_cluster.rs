//! The chart's monitor on a real kubelet, behind a balancer over three apiservers and a tunnel.

use hookwatch_lab::{
    agent::Events,
    callers::Callers,
    cluster::kubeconfig,
    hook::{Ask, SERVICES, caller},
    laptop::{Laptop, SERVER},
    managed_cluster::{ManagedCluster, NAMESPACE},
    net::{filter, unfilter},
    netns::output,
    real_cluster::WEBHOOK,
    tunnel::TunnelMode,
    until, unwrapped,
};
use serde_json::{Value, json};

#[test]
fn the_charts_monitor_finds_each_outage_and_counts_as_the_apiservers_do() {
    let mut cluster = ManagedCluster::start();
    let (events, _follower) = cluster.install_monitor();
    until("all three apiservers to be read", || {
        let status = cluster.monitor_status();
        status["monitor"]["apiservers"] == 3 && status["calls_watched"] == true
    });

    println!("a rolling update");
    cluster.real.replace_webhook_pods();
    assert_eq!(events.matching(|event| event.is("target_down")).len(), 0);

    let (worker, responder) = (&cluster.real.net.pod, cluster.real.responder());
    let set_port = |port: Value| {
        cluster
            .real
            .api
            .patch(&format!("{SERVICES}/{WEBHOOK}"), &json!({"spec": {"ports": [{"port": 443, "targetPort": port}]}}));
    };
    let drop_packets = |rule: &str| filter(worker, "forward", &format!("{rule} drop"));
    let outage = |cause, stage: &dyn Fn(), mend: &dyn Fn()| outage(&cluster, &events, cause, stage, mend);
    outage("refused", &|| set_port(json!(9)), &|| set_port(json!("https")));
    outage("syn_unanswered", &|| drop_packets("tcp dport 8443"), &|| unfilter(worker));
    outage("mtu_blackhole", &|| drop_packets("tcp dport 8443 meta length gt 1300"), &|| unfilter(worker));
    outage("tunnel_failed", &|| cluster.tunnel.set(TunnelMode::NoAgent), &|| cluster.tunnel.set(TunnelMode::Working));
    let scale = |replicas: u8| responder.run(&format!("kubectl scale deployment {WEBHOOK} --replicas={replicas}"));
    outage("no_endpoints", &|| scale(0), &|| scale(2));
    cluster.await_equal_counts();

    println!("an apiserver is replaced, and a webhook is slow");
    cluster.replace_an_apiserver();
    let slow = cluster.apis.each_ref().map(|api| Callers::start_with(caller(api, WEBHOOK), 1, Ask::sleep(10_000)));
    slow.iter().for_each(|callers| callers.await_failed(2));
    slow.into_iter().for_each(|callers| _ = callers.stop());
    cluster.await_equal_counts();
    println!("{:?}", cluster.failed_calls());

    println!("the monitor's pod is replaced");
    cluster.real.responder().run(&format!("kubectl -n {NAMESPACE} delete pods --all"));
    cluster.real.await_rollout(NAMESPACE, "deployment/hookwatch-monitor");
    only_those_who_may_read_the_key_see_verdicts(&cluster);
}

/// The fault must be found with no call. Each apiserver then makes calls, until it is mended.
fn outage(cluster: &ManagedCluster, events: &Events, cause: &str, stage: &dyn Fn(), mend: &dyn Fn()) {
    println!("{cause}");
    let seen = events.all().len() as u64;
    stage();
    let down =
        events.first(|event| event["seq"].as_u64() > Some(seen) && event.is("target_down") && event["cause"] == cause);
    assert!(down["target"] == "default/guard" && down["workaround"].is_object(), "{down}");
    // Each review fills a packet, so that an MTU fault hits it on a pooled connection too.
    let ask = Ask { request_bytes: 2000, ..Ask::sleep(290) };
    let callers = cluster.apis.each_ref().map(|api| Callers::start_with(caller(api, WEBHOOK), 8, ask));
    callers.iter().for_each(|callers| callers.await_failed(3));
    mend();
    callers.iter().for_each(|callers| callers.await_passed(10));
    callers.into_iter().for_each(|callers| _ = callers.stop());
    events.first(|event| event["seq"].as_u64() > down["seq"].as_u64() && event.is("target_up"));
}

fn only_those_who_may_read_the_key_see_verdicts(cluster: &ManagedCluster) {
    let real = &cluster.real;
    let (laptop, responder) = (Laptop::join(&real.net, &real.authority), real.responder());
    let ask = |command: &str, format: &str| laptop.command(&["hookwatch", command, "--cluster", "-o", format]);
    let listed: Value = serde_json::from_str(&output(&mut ask("incidents", "json"))).unwrap();
    let rejected = listed["incidents"].as_array().unwrap().iter().map(|it| it["rejected"].as_u64().unwrap());
    assert_eq!(rejected.sum::<u64>(), cluster.failed_calls().values().sum::<u64>(), "{listed}");
    assert!(output(&mut ask("incidents", "markdown")).contains("mtu_blackhole"));
    responder.run(&format!("kubectl scale deployment {WEBHOOK} --replicas=0"));
    until("the fix and the way out", || {
        let text = unwrapped(&output(&mut ask("status", "text")));
        text.contains("from 2 to zero") && text.contains("way out hookwatch bypass")
    });

    responder.run("kubectl create serviceaccount visitor");
    responder.run("kubectl create clusterrole visitor --verb=get,list --resource=pods,pods/proxy");
    responder.run("kubectl create clusterrolebinding visitor --clusterrole=visitor --serviceaccount=default:visitor");
    let token = output(&mut real.kubectl(&["create", "token", "visitor"]));
    laptop.set_kubeconfig(&kubeconfig(SERVER, &real.authority, token.trim()));
    // A visitor may not read the bindings that say where hookwatch is.
    let lost = ask("status", "text").output().unwrap();
    assert!(!lost.status.success() && String::from_utf8_lossy(&lost.stderr).contains("--namespace"), "{lost:?}");
    let ask = |command: &str, format: &str| {
        laptop.command(&["hookwatch", command, "--cluster", "--namespace", NAMESPACE, "-o", format])
    };
    let text = unwrapped(&output(&mut ask("status", "text")));
    assert!(text.contains("no_endpoints") && !text.contains("from 2 to zero"), "{text}");
    let refused = ask("incidents", "json").output().unwrap();
    let error = String::from_utf8_lossy(&refused.stderr);
    assert!(
        !refused.status.success() && error.contains("hookwatch-reader") && error.contains(NAMESPACE),
        "{refused:?}"
    );
}
