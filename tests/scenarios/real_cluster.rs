//! hookwatch as a DaemonSet, on nodes with real kubelets.

use std::fs::File;

use hookwatch_lab::{
    Daemon, Event,
    agent::check,
    callers::Callers,
    cluster::ProxyMode,
    eventually,
    hook::{Ask, SERVICES, VALIDATING, caller, entry, for_new_pods},
    laptop::Laptop,
    net::{filter, unfilter},
    netns::output,
    node::LAB_IMAGE,
    overlay::Overlay,
    program,
    real_cluster::{PodEvents, RealCluster, WEBHOOK},
    source, until,
};
use serde_json::json;

const GUARD: &str = "guard.example.com";

#[test]
fn an_install_then_a_rolling_update_and_the_five_incidents() {
    let mut cluster = RealCluster::start();
    cluster.await_webhook();
    cluster.install(&source("deploy/chart"), &["--set=extraArgs={--probe}"]);
    cluster.assert_agent_sees_calls();
    let events = cluster.tail();
    a_rolling_update_raises_nothing(&cluster, &events);
    let laptop = Laptop::join(&cluster.net, &cluster.authority);
    check_from_a_laptop(&cluster, &laptop);
    a_firewall_on_the_pods_port(&cluster, &events);
    a_firewall_on_the_tunnel(&cluster, &events);
    masters_without_kube_proxy(&mut cluster, &events);
    an_ipv6_webhook_and_ipv4_masters(&cluster, &events);
    ipv6_first_in_the_list(&cluster);
    cluster.await_equal_counts();
    the_incidents_and_the_masters_are_listed(&cluster, &laptop);
    a_webhook_that_blocks_its_own_pods(&cluster, &events);
    a_new_apiserver_pod_is_watched(&cluster);
    a_webhook_that_outlasts_the_lease(&cluster, &cluster.tail());
}

fn a_rolling_update_raises_nothing(cluster: &RealCluster, events: &PodEvents) {
    println!("a rolling update");
    let (before, callers) = (events.alarms(), cluster.callers(10));
    callers.await_passed(50);
    cluster.replace_webhook_pods();
    callers.await_passed(50);
    assert_eq!((callers.stop(), events.alarms()), (0, before));
}

fn check_from_a_laptop(cluster: &RealCluster, laptop: &Laptop) {
    println!("check from a laptop");

    let (status, text) = laptop.check_text(&["--strict", "--verbose", "--ignore=single_replica"]);
    assert!(
        status == 0 && text.matches("valid for guard.default.svc").count() == 2 && text.contains("Skipped: 0"),
        "{text}"
    );

    // The pods' certificate lacks this name, which only a port-forward can show.
    cluster.expose("misnamed", "IPv4", &json!({}));
    let (container, labels) = (
        json!({"name": "it", "image": LAB_IMAGE, "imagePullPolicy": "Never", "command": ["/busybox", "false"]}),
        json!({"app": "crashing"}),
    );
    cluster.api.create(
        "/api/v1/namespaces/default/pods",
        &json!({"metadata": {"name": "crashing", "labels": labels}, "spec": {"containers": [container]}}),
    );
    cluster.expose("crashing", "IPv4", &json!({}));
    cluster.api.patch(&format!("{SERVICES}/crashing"), &json!({"spec": {"selector": labels}}));
    until("both findings", || {
        let text = laptop.check_text(&[]).1;
        ["not valid for the name misnamed.default.svc", "of the pod crashing exits", "Errors: 2."]
            .iter()
            .all(|words| text.contains(words))
    });
    ["misnamed", "crashing"].iter().for_each(|name| cluster.api.delete(&format!("{VALIDATING}/{name}")));
    cluster.api.delete("/api/v1/namespaces/default/pods/crashing");
}

/// Calls until one fails for a cause. Those on pooled connections may pass, or fail otherwise.
fn fail(cluster: &RealCluster, events: &PodEvents, name: &str, is_wanted: impl Fn(&Event) -> bool) -> Event {
    let (seen, callers) =
        (events.all().len() as u64, Callers::start_with(caller(&cluster.api, name), 30, Ask::sleep(290)));
    let event = events.first(|event| event["seq"].as_u64() > Some(seen) && event.is("call_failed") && is_wanted(event));
    callers.stop();
    event
}

fn a_firewall_on_the_pods_port(cluster: &RealCluster, events: &PodEvents) {
    println!("a firewall on the pod's port");
    let policy =
        json!({"metadata": {"name": "deny"}, "spec": {"podSelector": {}, "ingress": [{"ports": [{"port": 443}]}]}});
    cluster.api.create("/apis/networking.k8s.io/v1/namespaces/default/networkpolicies", &policy);
    filter(&cluster.net.pod, "forward", "tcp dport 8443 drop");
    let event = fail(cluster, events, WEBHOOK, |event| event["cause"] == "syn_unanswered");
    assert!(
        event["backend_node"] == "worker"
            && event.text("pod").starts_with("guard-")
            && event.text("fix").contains("port 8443"),
        "{event}"
    );
    assert_eq!(event.evidence("network_policy")["name"], "default/deny");
    let traced = cluster.hookwatch(&["trace", GUARD, "-o", "text"]).output().unwrap();
    assert!(
        hookwatch_lab::unwrapped(&String::from_utf8_lossy(&traced.stdout)).contains("this port is filtered"),
        "{traced:?}"
    );
    unfilter(&cluster.net.pod);
    cluster.api.delete("/apis/networking.k8s.io/v1/namespaces/default/networkpolicies/deny");
}

fn a_firewall_on_the_tunnel(cluster: &RealCluster, events: &PodEvents) {
    println!("a firewall on the tunnel");
    filter(&cluster.net.router, "forward", "udp dport 8472 drop");
    let traced = cluster.hookwatch(&["trace", GUARD]).output().unwrap();
    let finding = serde_json::from_slice::<serde_json::Value>(&traced.stdout).unwrap()["findings"][0].take();
    Overlay::Vxlan.assert_named_in_fix(&Event { json: finding, ..events.all().remove(0) });
    unfilter(&cluster.net.router);
}

fn masters_without_kube_proxy(cluster: &mut RealCluster, events: &PodEvents) {
    println!("no kube-proxy");
    cluster.proxy = None;
    cluster.net.host.sh("nft delete table ip kube-proxy; conntrack -F");
    fail(cluster, events, WEBHOOK, |event| event["cause"] == "no_service_rule");
    cluster.proxy = Some(ProxyMode::Nftables.start(&cluster.net, &cluster.kubeconfig));
    until("calls to pass", || cluster.call(WEBHOOK).is_ok());
}

fn an_ipv6_webhook_and_ipv4_masters(cluster: &RealCluster, events: &PodEvents) {
    println!("an IPv6 webhook");
    cluster.net.host.sh("ip -6 route del default; ip -6 addr del 2001:db8:1::1/64 dev eth0");
    cluster.expose("v6", "IPv6", &json!({"failurePolicy": "Ignore"}));
    events.first(|event| event.is("path_broken") && event["service"] == "default/v6").expect("no_source_address");
    let event = fail(cluster, events, "v6", |event| event["service"] == "default/v6").expect("no_source_address");
    assert_eq!(event["outcome"], "admitted_unchecked");
}

fn ipv6_first_in_the_list(cluster: &RealCluster) {
    println!("IPv6 first in the list");
    let file = File::open(source("tests/fixtures/install-config.yaml")).unwrap();
    let (status, findings) = check(cluster.hookwatch(&["check", "--no-dial", "--from=-"]).stdin(file));
    assert_eq!(
        (status, findings[0].text("cause"), findings[0].text("range")),
        (1, "no_source_address", "2001:db8:1::/64")
    );
}

fn the_incidents_and_the_masters_are_listed(cluster: &RealCluster, laptop: &Laptop) {
    println!("incidents, and status from a laptop");
    until("the incidents to add up to the apiserver's counts", || {
        let listed: serde_json::Value =
            serde_json::from_str(&output(&mut cluster.hookwatch(&["incidents", "--webhook=guard"]))).unwrap();
        let rejected =
            listed["incidents"].as_array().unwrap().iter().map(|incident| incident["rejected"].as_u64().unwrap());
        rejected.sum::<u64>() == cluster.net.counts.read().unwrap()[&(GUARD.into(), "rejected")]
    });
    // The laptop reaches no port but the API's.
    let text = output(&mut laptop.command(&["hookwatch", "status", "--cluster", "-o", "text"]));
    assert!(
        text.starts_with("TARGET") && text.contains("1 of 1 masters answer") && text.contains("default/v6"),
        "{text}"
    );
    assert!(text.contains("fix "), "{text}");
    let report = output(&mut laptop.command(&["hookwatch", "incidents", "--cluster", "-o", "markdown"]));
    assert!(report.contains("no_service_rule"), "{report}");
}

fn a_webhook_that_blocks_its_own_pods(cluster: &RealCluster, events: &PodEvents) {
    println!("a deadlock");
    let entry = entry(WEBHOOK, &cluster.authority, &for_new_pods());
    cluster.api.create(VALIDATING, &json!({"metadata": {"name": "pods"}, "webhooks": [entry]}));
    events.first(|event| event.is("risk") && event["cause"] == "blocks_own_pods");
    let responder = cluster.responder();
    responder.run("kubectl scale deployment guard --replicas=0");
    until("the pods to go", || cluster.webhook_pods().is_empty());
    responder.run("kubectl scale deployment guard --replicas=2");

    let verdict = eventually("the deadlock", || {
        let mut targets = cluster.status()["targets"].take();
        let row = targets.as_array_mut()?.iter_mut().find(|row| row["target"] == "default/guard")?;
        let verdict = Event { json: row["verdict"].take(), ..events.all().remove(0) };
        (verdict["root_cause"]["rule"] == "deadlock").then_some(verdict)
    });
    assert!(verdict["cause"] == "no_endpoints" && cluster.webhook_pods().is_empty(), "{verdict}");
    responder.during_workaround(&verdict, || {
        responder.run_from_fix(&verdict, "rollout restart");
        cluster.await_webhook();
    });
    until("calls to pass", || cluster.call(WEBHOOK).is_ok());
    cluster.api.delete(&format!("{VALIDATING}/pods"));
}

fn a_new_apiserver_pod_is_watched(cluster: &RealCluster) {
    println!("a new apiserver pod");
    let before = cluster.status()["processes"].take();
    cluster.replace_apiserver();
    until("its calls to be watched", || {
        let status = cluster.status();
        status["processes"] != before && status["calls_watched"] == true && status["names"] == "current"
    });
    cluster.call("v6").ok();
    cluster.await_equal_counts();
}

fn a_webhook_that_outlasts_the_lease(cluster: &RealCluster, events: &PodEvents) {
    println!("a webhook that outlasts the lease");
    let mut command = cluster.net.host.command(program("kube-controller-manager"));
    command.arg("--kubeconfig").arg(&cluster.kubeconfig).args(["--controllers=ttl", "--secure-port=0"]);
    let mut leader = Daemon::start(&mut command, cluster.net.folder());
    leader.await_ready("a leader", |leader| leader.log().to_lowercase().contains("successfully acquired lease"));
    let rules = json!([{"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["leases"]}]);
    let settings = json!({"rules": rules, "objectSelector": {}, "failurePolicy": "Ignore", "timeoutSeconds": 10});
    cluster.api.patch(
        &format!("{VALIDATING}/{WEBHOOK}"),
        &json!({"webhooks": [entry(WEBHOOK, &cluster.authority, &settings)]}),
    );
    events.first(|event| event.is("risk") && event["cause"] == "timeout_exceeds_lease");
    let seen = events.all().len() as u64;
    filter(&cluster.net.router, "forward", "udp dport 8472 drop");
    Overlay::Vxlan
        .assert_named_in_fix(&events.first(|event| event["seq"].as_u64() > Some(seen) && event.is("flow_stalled")));
    assert!(!leader.wait().success() && leader.log().contains("leaderelection lost"));
}
