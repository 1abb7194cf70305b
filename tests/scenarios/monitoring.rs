//! The metrics, the alert rules and the dashboard, with a real Prometheus.

use hookwatch_lab::{
    Agent, Cluster, Daemon, Family, Fault, Hook, api::http, eventually, healthy, netns::output, program, source, until,
};
use serde_json::{Value, json};

#[test]
fn the_alert_rules_pass_their_tests() {
    output(
        std::process::Command::new(program("promtool"))
            .args(["test", "rules"])
            .arg(source("tests/fixtures/alerts.test.yaml")),
    );
}

#[test]
fn the_first_failure_fires_an_alert_and_every_panel_has_data() {
    let mut cluster = Cluster::start();
    let agent = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]);
    let scrape =
        json!({"job_name": "hookwatch", "static_configs": [{"targets": [format!("127.0.0.1:{}", agent.place.port)]}]});
    let config = json!({"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "rule_files": [source("deploy/alerts.yaml")], "scrape_configs": [scrape]});
    let mut command = cluster.net.host.command(program("prometheus"));
    command
        .arg("--config.file")
        .arg(cluster.net.write("prometheus.yml", config.to_string()))
        .arg("--storage.tsdb.path")
        .arg(cluster.net.fresh("tsdb"));
    let mut prometheus = Daemon::start(command.arg("--web.listen-address=127.0.0.1:9090"), cluster.net.folder());
    let host = cluster.net.host.clone();
    let ask = |path: &str| {
        http(&host, 9090, "GET", path)
            .ok()
            .filter(|reply| reply.code != 503)
            .map(|reply| reply.ok().json()["data"].clone())
    };
    let query = |expression: &str| {
        let encoded: String = expression.bytes().map(|byte| format!("%{byte:02x}")).collect();
        ask(&format!("/api/v1/query?query={encoded}"))
            .and_then(|data| data["result"].as_array().cloned())
            .unwrap_or_default()
    };

    let rules = json!([{"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["leases"]}]);
    let _risky = Hook::deploy_with(
        &cluster,
        Family::V6,
        Default::default(),
        &json!({"rules": rules, "objectSelector": {"matchExpressions": [{"key": "apiserver.kubernetes.io/identity", "operator": "DoesNotExist"}]}, "timeoutSeconds": 9}),
    );
    let (working, mut hook) = (Hook::deploy(&cluster, Family::V4), Hook::deploy(&cluster, Family::V4));
    prometheus.await_ready("a scrape", |_| query("hookwatch_webhook_info").len() == 3);
    healthy::burst(&working, 5);
    Fault::PortClosed.stage(&mut cluster, &mut hook);
    assert!(!hook.caller()(Default::default()).is_ok());

    let alert = eventually("the alert", || {
        ask("/api/v1/alerts")?["alerts"].as_array()?.iter().find(|alert| alert["state"] == "firing").cloned()
    });
    assert_eq!(alert["labels"]["alertname"], "HookwatchFlowsFailing");
    assert_eq!((&alert["labels"]["webhook"], &alert["labels"]["cause"]), (&json!(hook.webhook()), &json!("refused")));
    let anchor = alert["annotations"]["runbook_url"].as_str().unwrap().split_once("causes.md#").unwrap().1;
    assert!(std::fs::read_to_string(source("docs/causes.md")).unwrap().contains(&format!("\n## {anchor}\n")));

    // From the alert to the fix.
    assert!(agent.place.status()["targets"][0]["verdict"]["fix"].as_str().unwrap().contains("targetPort"));
    assert_eq!(agent.place.history(&["--webhook", &hook.webhook()])[0]["cause"], "refused");

    let dashboard: Value = serde_json::from_slice(&std::fs::read(source("deploy/dashboard.json")).unwrap()).unwrap();
    for target in dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap())
    {
        let expression = target["expr"]
            .as_str()
            .unwrap()
            .replace("$instance", ".*")
            .replace("$__rate_interval", "1m")
            .replace(" or vector(0)", "");
        until(&format!("data for {expression}"), || {
            query(&expression).iter().any(|series| series["value"][1] != "NaN")
        });
    }

    let metrics = agent.place.metrics();
    let file = std::fs::File::open(cluster.net.write("metrics", &metrics)).unwrap();
    output(host.command(program("promtool")).args(["check", "metrics"]).stdin(file));
    let documented = std::fs::read_to_string(source("docs/metrics.md")).unwrap();
    let names = |text: &str, before: &str| {
        text.lines()
            .filter_map(|line| Some(line.strip_prefix(before)?.split([' ', '`']).next()?.to_owned()))
            .collect::<std::collections::BTreeSet<_>>()
    };
    assert_eq!(names(&metrics, "# TYPE hookwatch_"), names(&documented, "| `hookwatch_"));
}
