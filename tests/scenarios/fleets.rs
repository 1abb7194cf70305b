//! Several clusters, seen from one place.

use std::{net::TcpListener, time::Instant};

use hookwatch_lab::{
    Agent, Cluster, Family, Hook,
    agent::Place,
    alertmanager::Alertmanager,
    api::TOKEN,
    callers::Callers,
    cluster::kubeconfig,
    hook::{Ask, Tls},
    prometheus::Prometheus,
    sleep_ms, until, until_paged,
};
use serde_json::{Value, json};

#[test]
fn each_outage_is_one_page_that_names_its_cluster_and_a_healthy_cluster_has_none() {
    let [production, staging] = [(); 2].map(|()| Cluster::start());
    // The webhooks have the same names in both.
    let deploy = |cluster| {
        ["Fail", "Ignore"].map(|policy| {
            let hook = Hook::deploy_with(cluster, Family::V4, Tls::GO, &json!({"failurePolicy": policy}));
            hook.add_ready_pod(10);
            hook
        })
    };
    let ([mut busy, mut idle], healthy) = (deploy(&production), deploy(&staging));
    let monitors = [&production, &staging].map(|it| Place::new(&it.net).start_monitor(&[&it.kubeconfig_flag()]));
    let agent = Agent::start(&production.net, &[&production.kubeconfig_flag()]);
    let alertmanager = Alertmanager::start(&production.net);
    let scraped = [
        ("production", "monitor", &monitors[0]),
        ("production", "agents", &agent),
        ("staging", "monitor", &monitors[1]),
    ];
    let _prometheus = Prometheus::for_a_fleet(&production.net, &scraped);
    let callers = [Callers::start(&busy, 1, Ask::default()), Callers::start(&healthy[0], 4, Ask::default())];

    let began = Instant::now();
    busy.server = None;
    idle.reissue(&production, |params| params.not_after = rcgen::date_time_ymd(2020, 1, 1));
    idle.restart(&production);
    until_paged("both pages", || alertmanager.pages().len() >= 2);
    println!("paged after {:?}", began.elapsed());
    // By then the agent and the monitor have both seen the busy one fail for long enough.
    sleep_ms(20_000);

    let mut pages = alertmanager.pages();
    pages.sort_by_key(|page| page["labels"]["webhook"].to_string());
    let labels = |page: &Value| json!(["cluster", "alertname", "webhook"].map(|name| &page["labels"][name]));
    let expected = [
        json!(["production", "HookwatchFlowsFailing", busy.webhook()]),
        json!(["production", "HookwatchWebhookFailingOpen", idle.webhook()]),
    ];
    assert_eq!(Vec::from_iter(pages.iter().map(labels)), expected);
    for (page, hook, cause, step) in
        [(&pages[0], &busy, "refused", "targetPort"), (&pages[1], &idle, "certificate_invalid", "caBundle")]
    {
        let text = page["annotations"].to_string();
        println!("{text}");
        for words in ["production: ", &hook.webhook(), &format!("Configuration {}.", hook.name), cause, step] {
            assert!(text.contains(words) && !text.contains("file:"), "{words}: {text}");
        }
    }
    callers.into_iter().for_each(|callers| _ = callers.stop());
    // A monitor has the last calls only with its next round.
    until("the monitor's counts", || monitors[0].has_equal_counts());
}

#[test]
fn all_contexts_are_checked_though_one_is_silent_and_one_is_down() {
    let cluster = Cluster::shared();
    let mut hook = Hook::go(&cluster);
    hook.add_ready_pod(10);
    hook.server = None;
    let _silent = cluster.net.host.enter(|| TcpListener::bind("127.0.0.1:7001").unwrap());
    let mut config: Value =
        serde_json::from_str(&kubeconfig("https://127.0.0.1:6443", &cluster.authority, TOKEN)).unwrap();
    for (name, port) in [("a-silent", 7001), ("b-down", 7002)] {
        let server = json!({"server": format!("https://127.0.0.1:{port}"), "certificate-authority-data": cluster.authority.bundle()});
        config["clusters"].as_array_mut().unwrap().push(json!({"name": name, "cluster": server}));
        config["contexts"]
            .as_array_mut()
            .unwrap()
            .push(json!({"name": name, "context": {"cluster": name, "user": "lab"}}));
    }
    let mut command = Place::new(&cluster.net).command(&["check", "--all-contexts", "--ignore=single_replica"]);
    let result = command.env("KUBECONFIG", cluster.net.write("fleet", config.to_string())).output().unwrap();
    let report: Value = serde_json::from_slice(&result.stdout).unwrap();
    let clusters = report["clusters"].as_array().unwrap();
    let mut found = Vec::from_iter(
        clusters.iter().map(|it| format!("{} {}", it["context"], it["findings"][0]["cause"]).replace('"', "")),
    );
    found.sort();
    assert_eq!(found, ["a-silent apiserver_unreachable", "b-down apiserver_unreachable", "lab refused"], "{report}");
    assert_eq!((result.status.code(), &report["schema"]), (Some(1), &json!(1)));
    assert!(report.to_string().contains(" --context lab patch"), "{report}");
}
