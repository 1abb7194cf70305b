//! From a real Prometheus's page to the postmortem, with three apiservers. `alerts.test.yaml` holds the
//! alerts to their times.

use std::{collections::BTreeSet, net::SocketAddr, time::Instant};

use hookwatch_lab::{
    Agent, Cluster, Family, Hook, Net,
    callers::Callers,
    cluster::ProxyMode,
    hook::{Ask, Behaviour, Tls},
    net::{filter, unfilter},
    netns::output,
    prometheus::Prometheus,
    sleep_ms, source, until, until_paged,
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::calls::state;

#[test]
fn only_outages_page_each_once_and_their_report_has_the_apiservers_counts() {
    let masters = [(); 3].map(|()| start_with_an_audit_log());
    let agents = [0, 1, 2].map(|index| {
        Agent::start(&masters[index].net, &[&masters[index].kubeconfig_flag(), &format!("--node=m{index}")])
    });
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

    let (began, began_at) = (Instant::now(), std::time::SystemTime::now());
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
    until_paged("the pages", || [&down[0], &local[0], &open[0]].into_iter().all(|hook| page(hook).is_some()));
    println!("paged after {:?}", began.elapsed());
    let first = page(&down[0]).unwrap();
    assert_eq!(
        first["annotations"]["summary"],
        format!("Calls to {} fail on 3 of the masters: refused", down[0].webhook())
    );
    let anchor = first["annotations"]["cause"].as_str().unwrap();
    assert!(std::fs::read_to_string(source("docs/causes.md")).unwrap().contains(&format!("\n## {anchor}\n")));
    assert!(state(&agents[0], &down[0])["verdict"]["fix"].as_str().unwrap().contains("targetPort"));
    // Its calls take as long as the threshold, so it is also stalled at times.
    until("the half that answers", || state(&agents[0], &half[0])["state"] == "degraded");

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

    // The responder has only the name in each page to go on.
    for (hook, outcome, extent) in [
        (&down[0], "rejected", "all 3 were hit"),
        (&local[0], "rejected", "only one was hit: m1"),
        (&open[0], "admitted_unchecked", "only one was hit: m0"),
    ] {
        let (report, counted) = (report(&masters[0], &agents, &hook.webhook()), |master: &Cluster| {
            master.net.counts.read().unwrap().get(&(hook.webhook(), outcome)).copied()
        });
        println!("{report}");
        let count: u64 = masters.iter().filter_map(counted).sum();
        assert!(report.matches("# Incident").count() == 1 && report.contains(extent) && !report.contains("still open"));
        assert!(
            count > 100 && report.contains(&format!("| Requests {} | {count} |", outcome.replace('_', " "))),
            "not {count}"
        );
        let audit_command = report.split("```sh\n").skip(1).find(|block| block.starts_with("jq"));
        if let Some(command) = audit_command {
            let log = masters[0].net.folder().join("audit.log");
            let command =
                command.split_once("```").unwrap().0.replace("/var/log/kubernetes/audit.log", log.to_str().unwrap());
            assert_eq!(masters[0].net.host.sh(&command).lines().count() as u64, count, "requests in the audit log");
        }
        assert_eq!(audit_command.is_some(), outcome == "admitted_unchecked");
    }
    let stream = agents[1].place.text(&[
        "tail",
        "--no-follow",
        "--webhook",
        &local[1].webhook(),
        &format!("--since={}", humantime::format_rfc3339_micros(began_at)),
    ]);
    assert!(
        stream.lines().filter(|line| !line.starts_with(' ')).count() < 10
            && stream.contains("still failing")
            && stream.contains("Over after"),
        "{stream}"
    );
}

fn start_with_an_audit_log() -> Cluster {
    let net = Net::create();
    let rules = json!([{"level": "Metadata", "resources": [{"resources": ["configmaps"]}]}]);
    let policy = net
        .write("audit-policy", json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules}).to_string());
    let flags = [
        format!("--audit-policy-file={}", policy.display()),
        format!("--audit-log-path={}/audit.log", net.folder().display()),
    ];
    Cluster::start_with(net, ProxyMode::Nftables, |apiserver| _ = apiserver.args(flags))
}

/// On the first master, with the state folder of the second and what `tail` printed on the third.
fn report(master: &Cluster, agents: &[Agent; 3], webhook: &str) -> String {
    let saved = master.net.write("m2.jsonl", output(&mut agents[2].place.command(&["tail", "--no-follow"])));
    let mut command = agents[0].place.command(&["incidents", "--webhook", webhook, "--output=markdown"]);
    output(command.arg("--from").arg(&agents[1].place.state).arg("--from").arg(saved))
}

#[test]
fn with_the_readmes_settings_a_total_outage_pages() {
    let cluster = Cluster::shared();
    let _agent = hookwatch_lab::agent::Place::as_in_the_readme(&cluster.net).start(&[&cluster.kubeconfig_flag()]);
    let (mut down, healthy) = (Hook::go(&cluster), Hook::go(&cluster));
    down.server = None;
    let _callers = [&down, &healthy].map(|hook| Callers::start(hook, 1, Ask::default()));
    let prometheus = Prometheus::as_in_the_readme(&cluster.net);
    assert!(prometheus.await_page(&down.webhook()), "{:?}", prometheus.alerts());
    assert_eq!(prometheus.paged_webhooks(), [down.webhook()]);
    assert!(prometheus.alerts()[0]["annotations"]["summary"].as_str().unwrap().ends_with("refused"));
}
