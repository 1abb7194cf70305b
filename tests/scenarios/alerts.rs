//! The alerts, on a real Prometheus with three apiservers. `alerts.test.yaml` holds them to their times.

use std::{collections::BTreeSet, net::SocketAddr, time::Instant};

use hookwatch_lab::{
    Agent, Cluster, Family, Hook,
    callers::Callers,
    hook::{Ask, Behaviour, Tls},
    net::{filter, unfilter},
    prometheus::Prometheus,
    sleep_ms, source, until,
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::calls::state;

#[test]
fn only_outages_page_and_each_once() {
    let masters = [(); 3].map(|()| Cluster::start());
    let agents = masters.each_ref().map(|master| Agent::start(&master.net, &[&master.kubeconfig_flag()]));
    let everywhere = |policy: &str| {
        let overrides = json!({"failurePolicy": policy, "timeoutSeconds": 4});
        masters.each_ref().map(|master| Hook::deploy_with(master, Family::V4, Tls::GO, &overrides))
    };
    let [mut down, local, open, idle, mut rolling, half] =
        ["Fail", "Fail", "Ignore", "Ignore", "Fail", "Fail"].map(everywhere);
    let frozen = half[0].serve(&masters[0], SocketAddr::new(Family::V4.pod(11), half[0].backend.port()));
    half[0].set_endpoints(&masters[0], &[10, 11]);
    let prometheus = Prometheus::start(&masters[0].net, &agents.each_ref());
    let busy = down.iter().chain(&local).chain([&open[0], &rolling[0]]);
    let mut callers = Vec::from_iter(busy.map(|hook| Callers::start(hook, 1, Ask::default())));
    callers.push(Callers::start(&half[0], 20, Ask::sleep(1000)));
    callers.iter().for_each(|callers| callers.await_passed(3));

    let began = Instant::now();
    (down[0].server, down[1].server) = (None, None);
    down[2].behave(Behaviour::Error500);
    filter(&masters[1].net.router, "forward", &format!("tcp dport {} reject", local[1].backend.port()));
    open[0].behave(Behaviour::Panic);
    idle[0].behave(Behaviour::Panic);
    idle[0].call();
    rolling[0].restart(&masters[0]);
    frozen.signal(Signal::SIGSTOP);

    let is_critical = |alert: &Value| alert["labels"]["severity"] == "critical";
    let pages =
        || Vec::from_iter(prometheus.alerts().into_iter().filter(|it| is_critical(it) && it["state"] == "firing"));
    let page = |hook: &Hook| pages().into_iter().find(|alert| alert["labels"]["webhook"] == hook.webhook());
    sleep_ms(60_000);
    until("the pages", || [&down[0], &local[0], &open[0]].into_iter().all(|hook| page(hook).is_some()));
    println!("paged after {:?}", began.elapsed());
    let first = page(&down[0]).unwrap();
    assert_eq!(
        first["annotations"]["summary"],
        format!("Calls to {} fail on 3 of the masters: refused", down[0].webhook())
    );
    let anchor = first["annotations"]["runbook_url"].as_str().unwrap().split_once("causes.md#").unwrap().1;
    assert!(std::fs::read_to_string(source("docs/causes.md")).unwrap().contains(&format!("\n## {anchor}\n")));
    assert!(state(&agents[0], &down[0])["verdict"]["fix"].as_str().unwrap().contains("targetPort"));
    assert_eq!(state(&agents[0], &half[0])["state"], "degraded");

    down[0].behave(Behaviour::Panic);
    down[0].restart(&masters[0]);
    down[1].behave(Behaviour::Garbage);
    down[1].restart(&masters[1]);
    sleep_ms(25_000);
    assert_eq!(page(&down[0]).unwrap()["activeAt"], first["activeAt"]);

    let mended = Instant::now();
    down.iter().chain(&open).for_each(|hook| hook.behave(Behaviour::Answer));
    unfilter(&masters[1].net.router);
    frozen.signal(Signal::SIGCONT);
    until("the pages to clear", || {
        // `status` is read first, so an alert that still fires afterwards fired at that time.
        let (row, fires) = (state(&agents[0], &down[0]), page(&down[0]).is_some());
        assert!(!fires || row["cause"] == "reset", "{row}");
        pages().is_empty()
    });
    println!("cleared after {:?}", mended.elapsed());

    // The frozen replica pages only if it took a tenth of the calls.
    let query = format!(
        "max_over_time(ALERTS{{alertstate='firing',alertname!='HookwatchFlowsStalled',webhook!='{}'}}[10m])",
        half[0].webhook()
    );
    let name = |series: &Value| {
        ["alertname", "webhook", "instance"].map(|label| series["metric"][label].as_str().unwrap_or_default()).join(" ")
    };
    let expected = [
        format!("HookwatchFlowsFailing {} ", down[0].webhook()),
        format!("HookwatchFlowsFailing {} ", local[0].webhook()),
        format!("HookwatchOneMasterFailing {} m1", local[0].webhook()),
        format!("HookwatchWebhookFailingOpen {} ", open[0].webhook()),
    ];
    assert_eq!(BTreeSet::from_iter(prometheus.query(&query).iter().map(name)), expected.into());
    callers.into_iter().for_each(|callers| _ = callers.stop());
}
