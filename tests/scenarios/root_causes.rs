//! Why a webhook fails, on a real apiserver with no node. Each printed fix that is a command is run.

use std::net::SocketAddr;

use hookwatch_lab::{
    Agent, Cluster, Event, Family, Fault, Hook, Net,
    agent::{Place, check, sum_of_series},
    callers::Callers,
    cluster::ProxyMode,
    eventually,
    hook::{API_SERVICES, Ask, Behaviour, SERVICES, SLICES, Tls, VALIDATING, entry},
    laptop::{Laptop, SERVER},
    net::{filter, unfilter},
    overlay::Overlay,
    prometheus::Prometheus,
    until, unwrapped,
    workload::Stage,
};
use serde_json::json;

use crate::workarounds::{verdict_on_a_call, watched_cluster, write_passes};

fn is_available(cluster: &Cluster, group: &str) -> bool {
    cluster.api.get(&format!("{API_SERVICES}/v1.{group}")).json()["status"]["conditions"][0]["status"] == "True"
}

#[track_caller]
fn finding_on(laptop: &Laptop, hook: &Hook) -> Event {
    let findings = laptop.check(&[]).1;
    let own = findings.iter().find(|it| it["severity"] == "error" && it["service"] == hook.target());
    own.unwrap_or_else(|| panic!("no error on {} in {findings:?}", hook.target())).clone()
}

#[test]
fn the_log_says_why_to_those_who_may_read_it() {
    let (cluster, without_logs) = watched_cluster();
    let flags = [&cluster.kubeconfig_flag(), "--read-logs"];
    let (agent, monitor) = (
        Agent::start(&cluster.net, &flags),
        Place::new(&cluster.net).start_monitor(&[flags[0], flags[1], "--interval=3s"]),
    );
    let (stage, laptop) = (Stage::start(&cluster), Laptop::join(&cluster.net, &cluster.authority));

    println!("a metrics API that never turns ready");
    let metrics = Hook::service(&cluster, Family::V4, Tls::GO);
    let workload = stage.deploy(&metrics, |_| {});
    workload.run(false);
    workload.warn("Unhealthy", "Readiness probe failed: HTTP probe failed with statuscode: 500");
    workload.log(&[
        "I1231 06:00:00.000000 1 serving.go:374] connecting with token=hunter2",
        r#"E1231 06:00:01.000000 1 scraper.go:149] "Failed to scrape node" password=hunter2 err="Get \"https://192.0.2.7:10250/metrics/resource\": x509: cannot validate certificate for 192.0.2.7 because it doesn't contain any IP SANs""#,
        r#"I1231 06:00:02.000000 1 server.go:191] "Failed probe" probe="metric-storage-ready" err="no metrics to serve""#,
    ]);
    metrics.set_endpoints(&cluster, &[]);
    metrics.aggregate(&cluster, "metrics.example.com");
    let of_daemons = [&agent, &monitor].map(|daemon| daemon.root_cause(&metrics.target(), "probe_fails"));
    for verdict in of_daemons.into_iter().chain([finding_on(&laptop, &metrics)]) {
        verdict.assert_why("probe_fails", &["doesn't contain any IP SANs", "statuscode: 500"]);
        verdict.assert_never_says("hunter2");
    }
    let unread = without_logs.root_cause(&metrics.target(), "probe_fails");
    assert_eq!(unread["unread"], json!(["logs (needs --read-logs)"]));
    agent.await_metric("root_cause_info", &[&metrics.target(), "probe_fails", "stated"], 1);
    let public = hookwatch_lab::api::http(&cluster.net.host, agent.place.port, "GET", "/status").unwrap().body;
    assert!(!(public + &agent.place.metrics()).contains("IP SANs"));

    println!("a handler that panics");
    let hook = Hook::go(&cluster);
    let workload = stage.deploy(&hook, |_| {});
    workload.serve(&hook);
    hook.behave(Behaviour::Panic);
    workload.log(&[
        "2026/12/31 06:00:00 http: TLS handshake error from 192.0.2.1:4000: EOF",
        "2026/12/31 06:00:01 http: panic serving 192.0.2.1:4002: assignment to entry in nil map",
        "goroutine 34 [running]:",
        "\t/src/webhook.go:41 +0x1d failed",
    ]);
    verdict_on_a_call(&agent, &hook);
    let verdict = agent.root_cause(&hook.target(), "panic");
    verdict.assert_why("panic", &["assignment to entry in nil map"]);
    verdict.assert_never_says("--previous");
}

#[test]
fn services_that_are_missing_or_select_too_much() {
    let (cluster, agent) = watched_cluster();
    let (stage, responder) = (Stage::start(&cluster), cluster.responder());

    println!("an APIService that names a Service of a like name");
    let real = Hook::service(&cluster, Family::V4, Tls::GO);
    let misnamed = json!({"namespace": "kube-system", "name": real.name});
    let spec = json!({"group": "a.example.com", "version": "v1", "groupPriorityMinimum": 100, "versionPriority": 100, "insecureSkipTLSVerify": true, "service": misnamed});
    cluster.api.create(API_SERVICES, &json!({"metadata": {"name": "v1.a.example.com"}, "spec": spec}));
    let verdict = agent.root_cause(&format!("kube-system/{}", real.name), "wrong_service");
    verdict.assert_why("wrong_service", &[&real.target()]);
    verdict.assert_never_says("left behind");
    responder.run_from_fix(&verdict, "patch apiservice");
    until("the API to be available", || is_available(&cluster, "a.example.com"));

    println!("a Service that also selects another product's pod");
    let mut hook = Hook::go(&cluster);
    hook.select(&json!({"release": "platform"}));
    let own = stage.deploy_named(&hook.name, &json!({"release": "platform", "app": "guard"}), |_| {});
    let other = stage.deploy_named("billing", &json!({"release": "platform", "app": "billing"}), |_| {});
    hook.certificate = cluster.authority.issue(cluster.net.folder(), &["billing.default.svc".into()], |_| {});
    let _billing = hook.serve(&cluster, SocketAddr::new(Family::V4.pod(11), hook.backend.port()));
    [&own, &other].iter().for_each(|workload| workload.run(true));
    hook.set_endpoints(&cluster, &[10, 11]);
    cluster
        .api
        .patch(&format!("{SLICES}/{}", hook.name), &json!({"endpoints": [own.endpoint(10), other.endpoint(11)]}));
    let callers = Callers::start(&hook, 10, Ask::sleep(250));
    let verdict = agent.root_cause(&hook.target(), "wrong_selector");
    callers.stop();
    verdict.assert_why("wrong_selector", &["deployment/billing"]);
    let (_, on_the_master) = check(&mut agent.place.command(&["check", &cluster.kubeconfig_flag()]));
    on_the_master
        .iter()
        .find(|it| it["target"] == hook.target())
        .unwrap()
        .assert_why("wrong_selector", &["deployment/billing"]);
    responder.run_from_fix(&verdict, "patch service");
    let selector = cluster.api.get(&format!("{SERVICES}/{}", hook.name)).json()["spec"]["selector"].take();
    assert_eq!(selector, json!({"release": "platform", "app": "guard"}));
    // The EndpointSlice controller would do this.
    hook.set_endpoints(&cluster, &[10]);
    assert!((0..10).all(|_| write_passes(&hook)));
}

#[test]
fn conversions_and_certificates_are_told_exactly() {
    let (cluster, agent) = watched_cluster();
    for (cause, words) in [("bad_response", "a refusal to convert"), ("service_missing", "does not exist")] {
        let hook = Hook::service(&cluster, Family::V4, Tls::GO);
        let (crd, widget) = (hook.convert(&cluster), hook.store_widget());
        agent.await_names(&hook.target());
        hook.behave(Behaviour::RefuseToConvert);
        if cause == "service_missing" {
            cluster.api.delete(&format!("{SERVICES}/{}", hook.name));
            agent.first(|event| event.is("risk") && event["cause"] == cause);
        }
        let seen = agent.all().len() as u64;
        assert!(!cluster.api.get(&widget).is_ok());
        let verdict = agent.first(|event| {
            event.is("call_failed") && event["seq"].as_u64() > Some(seen) && event["webhooks"][0]["name"] == crd
        });
        verdict.clone().expect(cause).assert_says("summary", words);
        verdict.assert_says("blocked", &crd);
        verdict.assert_never_says("hunter2");
    }

    let mut hook = Hook::go(&cluster);
    hook.certificate = cluster.authority.issue(cluster.net.folder(), &["old-name.default.svc".into()], |_| {});
    hook.restart(&cluster);
    let _second = hook.replica(&cluster, 11, Behaviour::Answer);
    hook.set_endpoints(&cluster, &[10, 11]);
    verdict_on_a_call(&agent, &hook).assert_says("summary", "valid for old-name.default.svc");
    let printed = agent.place.command(&["check", &cluster.kubeconfig_flag(), "-o", "text"]).output().unwrap().stdout;
    let text = unwrapped(&String::from_utf8(printed).unwrap());
    assert_eq!(text.matches("a certificate for old-name.default.svc by CN=lab, valid from 1975").count(), 1, "{text}");
}

#[test]
fn an_aggregated_api_behind_the_apiservers_proxy() {
    let variables = [("HTTPS_PROXY", "http://127.0.0.1:3128"), ("NO_PROXY", "localhost,.svc")];
    let cluster = Cluster::start_with(Net::create(), ProxyMode::Nftables, |apiserver| _ = apiserver.envs(variables));
    let agent = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]);
    let hook = Hook::service(&cluster, Family::V4, Tls::GO);
    hook.add_ready_pod(10);
    hook.aggregate(&cluster, "metrics.example.com");
    let container = json!({
        "name": "kube-apiserver", "image": "kube-apiserver", "command": ["kube-apiserver", "--service-cluster-ip-range=10.96.0.0/16"],
        "env": variables.map(|(name, value)| json!({"name": name, "value": value})),
    });
    let metadata = json!({"name": "kube-apiserver-cp", "labels": {"component": "kube-apiserver"}, "annotations": {"kubernetes.io/config.mirror": "1"}});
    cluster.api.create(
        "/api/v1/namespaces/kube-system/pods",
        &json!({"metadata": metadata, "spec": {"nodeName": "cp", "containers": [container]}}),
    );
    let of_the_agent = agent.root_cause(&hook.target(), "proxy");
    for verdict in [of_the_agent, finding_on(&Laptop::join(&cluster.net, &cluster.authority), &hook)] {
        verdict.assert_why("proxy", &["127.0.0.1:3128"]);
        verdict.assert_says("fix", "10.96.0.0/16");
    }
}

#[test]
fn a_webhook_on_nodes_keeps_a_masters_cni_from_starting() {
    let mut cluster = Cluster::start();
    let agent = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag(), "--node=cp"]);
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["nodes"]});
    let mut hook = Hook::service(&cluster, Family::V4, Tls::GO);
    hook.add_ready_pod(10);
    let pods = "/api/v1/namespaces/default/pods";
    let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "kube-flannel-ds", "uid": "1"});
    let spec = json!({"nodeName": "cp", "terminationGracePeriodSeconds": 0, "containers": [{"name": "flannel", "image": "flannel"}]});
    cluster
        .api
        .create(pods, &json!({"metadata": {"name": "kube-flannel-ds-x", "ownerReferences": [owner]}, "spec": spec}));
    hook.register(&cluster, &json!({"rules": [rule], "objectSelector": {}}));
    Fault::PodPortFiltered.stage(&mut cluster, &mut hook);
    let cni_starts = || {
        cluster
            .api
            .request("PATCH", "/api/v1/nodes/cp", &json!({"metadata": {"annotations": {"flannel": "up"}}}))
            .is_ok()
    };
    agent.await_names(&hook.target());
    assert!(!cni_starts());

    let verdict = agent.root_cause(&hook.target(), "deadlock");
    verdict.assert_why("deadlock", &["the node cp", "only through that CNI"]);
    cluster.responder().run(&format!("{} --yes", verdict["workaround"]["bypass"].as_str().unwrap()));
    cluster.responder().run_from_fix(&verdict, "delete pod kube-flannel-ds-x");
    assert!(cni_starts());
}

#[test]
fn an_overlay_on_an_address_that_every_node_has() {
    let net = Net::create();
    Overlay::Vxlan.lay(&net);
    let cluster = Cluster::start_with(net, ProxyMode::Nftables, |_| {});
    let agent = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]);
    let hook = Hook::go(&cluster);
    let worker = hookwatch_lab::overlay::WORKER;
    cluster.net.host.sh(&format!("ip link add nat0 type veth peer name nat1; ip addr add {worker}/32 dev nat0; ip link set nat0 up; ip link set nat1 up"));
    verdict_on_a_call(&agent, &hook);
    let verdict = agent.root_cause(&hook.target(), "overlay_address");
    verdict.assert_why("overlay_address", &[worker, "nat0"]);
    assert!(verdict.text("fix").contains("--iface") && !verdict.text("fix").contains("Allow UDP"), "{verdict}");
}

#[test]
fn one_service_with_many_webhooks_is_one_page_that_names_them_and_the_reason() {
    let (cluster, agent) = watched_cluster();
    let (stage, prometheus) = (Stage::start(&cluster), Prometheus::start(&cluster.net, &[&agent]));
    let mut hook = Hook::service(&cluster, Family::V4, Tls::GO);
    let names = Vec::from_iter((0..8).map(|number| format!("rule-{number}.example.com")));
    let policy = |name: &String| if name == &names[0] { "Ignore" } else { "Fail" };
    let entries = Vec::from_iter(
        names.iter().map(|name| hook.entry(&cluster, &json!({"name": name, "failurePolicy": policy(name)}))),
    );
    cluster.api.create(VALIDATING, &json!({"metadata": {"name": "many"}, "webhooks": entries}));
    let (crd, widget) = (hook.convert(&cluster), hook.store_widget());
    stage.deploy(&hook, |_| {}).crash("OOMKilled", 137);
    hook.server = None;
    hook.set_endpoints(&cluster, &[]);
    let _callers = Callers::start(&hook, 2, Ask::default());

    let pages = eventually("a page with all that is known", || {
        cluster.api.get(&widget);
        let pages =
            Vec::from_iter(prometheus.alerts().into_iter().filter(|alert| alert["labels"]["severity"] == "critical"));
        let summary = pages.first()?["annotations"]["summary"].as_str()?;
        (summary.contains("run out of memory") && names.iter().chain([&crd]).all(|name| summary.contains(name)))
            .then_some(pages.clone())
    });
    println!("{}", pages[0]["annotations"]["summary"]);
    assert!(pages.len() == 1 && pages[0]["labels"]["target"] == hook.target(), "{pages:?}");
}

#[test]
fn a_healthy_cluster_is_asked_nothing_and_many_failures_share_their_requests() {
    let (cluster, agent) = watched_cluster();
    let lists_of = |resource: &str| {
        let labels = [&format!("resource=\"{resource}\""), "verb=\"LIST\""];
        sum_of_series(&cluster.api.get("/metrics").body, "apiserver_request_total", &labels).unwrap_or(0)
    };
    let healthy = Hook::go(&cluster);
    agent.await_names(&healthy.target());
    healthy.call();
    agent.assert_silent();
    assert_eq!(["events", "deployments", "replicasets"].map(lists_of), [0; 3]);

    cluster.proxy.as_ref().unwrap().signal(nix::sys::signal::Signal::SIGSTOP);
    let names = Vec::from_iter((0..300).map(|number| format!("gone-{number}")));
    for name in &names {
        cluster.api.create(
            SERVICES,
            &json!({"metadata": {"name": name}, "spec": {"selector": {"app": name}, "ports": [{"port": 443}]}}),
        );
    }
    let entries = Vec::from_iter(names.iter().map(|name| entry(name, &cluster.authority, &json!({}))));
    cluster.api.create(VALIDATING, &json!({"metadata": {"name": "gone"}, "webhooks": entries}));
    until("each one's reason", || agent.matching(|event| event.is("root_cause")).len() >= names.len());
    let lists = ["events", "deployments"].map(lists_of);
    assert!(lists.iter().all(|count| (1..30).contains(count)), "{lists:?}");
}

#[test]
fn with_few_rights_it_says_what_it_could_not_read() {
    let cluster = Cluster::shared();
    let (stage, laptop, hook) =
        (Stage::start(&cluster), Laptop::join(&cluster.net, &cluster.authority), Hook::go(&cluster));
    stage.deploy(&hook, |_| {}).crash("Error", 2);
    hook.set_endpoints(&cluster, &[]);
    let resources = "validatingwebhookconfigurations,mutatingwebhookconfigurations,services,endpointslices,pods";
    cluster.responder().run(&format!(
        "kubectl create sa few && kubectl create clusterrole few --verb=list --resource={resources} && kubectl create clusterrolebinding few --clusterrole=few --serviceaccount=default:few"
    ));
    let token = String::from_utf8(cluster.responder().try_command("kubectl create token few").stdout).unwrap();
    laptop.set_kubeconfig(&hookwatch_lab::cluster::kubeconfig(SERVER, &cluster.authority, token.trim()));
    let verdict = finding_on(&laptop, &hook);
    verdict.assert_why("crash", &["exits with the code 2"]);
    assert_eq!(verdict["unread"], json!(["workloads (forbidden)", "logs (forbidden)"]));

    println!("a firewall beside that pod's trouble is not explained by it");
    let filtered = Hook::go(&cluster);
    let workload = stage.deploy(&filtered, |_| {});
    workload.serve(&filtered);
    workload.log(&["E1231 06:00:01.000000 1 sync.go:9] a sync failed"]);
    filter(&cluster.net.router, "forward", &format!("tcp dport {} drop", filtered.backend.port()));
    let (_, findings) = check(&mut Place::new(&cluster.net).command(&["check", &cluster.kubeconfig_flag()]));
    let own = Vec::from_iter(findings.iter().filter(|it| it["target"] == filtered.target()));
    assert!(!own.is_empty() && own.iter().all(|it| it["root_cause"].is_null()), "{own:?}");
    unfilter(&cluster.net.router);
}
