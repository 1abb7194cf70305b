//! The metrics, the rules' own tests and the dashboard, with a real Prometheus.

use hookwatch_lab::{
    Agent, Cluster, Family, Fault, Hook, agent::Place, healthy, hook::API_SERVICES, netns::output, program,
    prometheus::Prometheus, source, until,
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
fn every_panel_has_data_and_every_metric_is_documented() {
    let mut cluster = Cluster::start();
    let agent = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]);
    let prometheus = Prometheus::start(&cluster.net, &[&agent]);
    let query = |expression: &str| prometheus.query(expression);
    let rules = json!([{"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["leases"]}]);
    let _risky = Hook::deploy_with(
        &cluster,
        Family::V6,
        Default::default(),
        &json!({"rules": rules, "objectSelector": {"matchExpressions": [{"key": "apiserver.kubernetes.io/identity", "operator": "DoesNotExist"}]}, "timeoutSeconds": 9}),
    );
    let (working, mut hook) = (Hook::deploy(&cluster, Family::V4), Hook::deploy(&cluster, Family::V4));
    until("a scrape", || query("hookwatch_webhook_info").len() == 3);
    healthy::burst(&working, 5);
    Fault::PortClosed.stage(&mut cluster, &mut hook);
    assert!(!hook.caller()(Default::default()).is_ok());

    let verdict = || agent.place.history(&["--webhook", &hook.webhook()]).into_iter().find(|it| it["event"] != "risk");
    assert_eq!(hookwatch_lab::eventually("its verdict in the journal", verdict)["cause"], "refused");

    let unavailable = Hook::service(&cluster, Family::V4, Default::default());
    unavailable.set_endpoints(&cluster, &[]);
    unavailable.aggregate(&cluster, "down.example.com");
    agent.await_metric("target_up", &[], 0);
    // The metrics of a reason exist only while one is known.
    let elsewhere = Hook::service(&cluster, Family::V4, Default::default());
    let misnamed = json!({"namespace": "kube-system", "name": elsewhere.name});
    let spec = json!({"group": "a.example.com", "version": "v1", "groupPriorityMinimum": 100, "versionPriority": 100, "insecureSkipTLSVerify": true, "service": misnamed});
    cluster.api.create(API_SERVICES, &json!({"metadata": {"name": "v1.a.example.com"}, "spec": spec}));
    agent.await_metric("root_cause_info", &["wrong_service"], 1);
    let dashboard: Value = serde_json::from_slice(&std::fs::read(source("deploy/dashboard.json")).unwrap()).unwrap();
    for target in dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap())
    {
        let expression = target["expr"]
            .as_str()
            .unwrap()
            .replace("$instance", ".*")
            .replace("$cluster", ".*")
            .replace("$job", ".*")
            .replace("$__rate_interval", "1m")
            .replace(" or vector(0)", "");
        until(&format!("data for {expression}"), || {
            working.call();
            query(&expression).iter().any(|series| series["value"][1] != "NaN")
        });
    }

    let metrics = agent.place.metrics();
    let monitor = Place::new(&cluster.net).start_monitor(&[&cluster.kubeconfig_flag()]);
    let file = std::fs::File::open(cluster.net.write("metrics", &metrics)).unwrap();
    output(cluster.net.host.command(program("promtool")).args(["check", "metrics"]).stdin(file));
    let documented = std::fs::read_to_string(source("docs/metrics.md")).unwrap();
    let names = |text: &str, before: &str| {
        text.lines()
            .filter_map(|line| Some(line.strip_prefix(before)?.split([' ', '`']).next()?.to_owned()))
            .collect::<std::collections::BTreeSet<_>>()
    };
    assert_eq!(names(&(metrics + &monitor.place.metrics()), "# TYPE hookwatch_"), names(&documented, "| `hookwatch_"));
}
