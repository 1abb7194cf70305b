//! Aggregated APIs: their calls, and the apiserver's own test of them.

use std::net::SocketAddr;

use hookwatch_lab::{
    Agent, Cluster, Daemon, Family, Hook, Net,
    agent::{self, Place, sum_of_series},
    callers::Callers,
    cluster::{ControlPlane, ProxyMode},
    hook::{API_SERVICES, Ask, Behaviour, CRDS, SERVICES, SLICES, Tls},
    laptop::Laptop,
    net::filter,
    until,
};
use serde_json::json;

const GROUP: &str = "inner.example.com";
const API: &str = "v1.inner.example.com";
const WIDGETS: &str = "/apis/inner.example.com/v1/widgets";

fn await_available(cluster: &Cluster, is_available: bool) {
    until("the apiserver's test", || {
        let api = cluster.api.get(&format!("{API_SERVICES}/{API}")).json();
        api["status"]["conditions"][0]["status"] == if is_available { "True" } else { "False" }
    });
}

/// A second kube-apiserver, in the pod namespace, serves a CRD's group for the first.
fn real_server(cluster: &Cluster) -> (Hook, ControlPlane) {
    let mut hook = Hook::service(cluster, Family::V4, Tls::GO);
    hook.server = None;
    let inner =
        ControlPlane::start(&cluster.net.pod, &cluster.net, &cluster.authority, &["guard-1.default.svc"], |_| {});
    let version =
        json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
    let spec = json!({"group": GROUP, "scope": "Cluster", "names": {"plural": "widgets", "kind": "Widget"}, "versions": [version]});
    inner.api.create(CRDS, &json!({"metadata": {"name": format!("widgets.{GROUP}")}, "spec": spec}));
    hook.backend = SocketAddr::new(hook.backend.ip(), 6443);
    cluster.api.patch(&format!("{SLICES}/{}", hook.name), &json!({"ports": [{"name": "https", "port": 6443}]}));
    hook.set_endpoints(cluster, &[10]);
    // Older apiservers look for these, and not for the EndpointSlices.
    let subset = json!({"addresses": [{"ip": hook.backend.ip()}], "ports": [{"name": "https", "port": 6443}]});
    cluster
        .api
        .create("/api/v1/namespaces/default/endpoints", &json!({"metadata": {"name": hook.name}, "subsets": [subset]}));
    hook.aggregate(cluster, GROUP);
    await_available(cluster, true);
    until("the API to be served", || cluster.api.get(WIDGETS).is_ok());
    (hook, inner)
}

fn calls_to_a_real_server(cluster: &Cluster) {
    let (hook, mut inner) = real_server(cluster);
    let start = |flags: &[&str]| Agent::start(&cluster.net, &[&[&*cluster.pid_flag()], flags].concat());
    let agents = [start(&[&cluster.kubeconfig_flag()]), start(&[])];
    agents[0].await_names(&hook.target());
    let served = |inner: &ControlPlane| {
        sum_of_series(
            &inner.api.get("/metrics").body,
            "apiserver_request_total",
            &["resource=\"widgets\"", "verb=\"GET\""],
        )
        .unwrap_or(0)
    };
    let _watch =
        Daemon::start(cluster.kubectl().args(["get", "--raw", &format!("{WIDGETS}?watch=1")]), cluster.net.folder());
    agents[0].await_metric("calls_total", &[API, "answered"], 1);
    let api = cluster.api.clone();
    let missing = move |_| api.get(&format!("{WIDGETS}/hunter2"));
    let callers = Callers::start_with(missing.clone(), 10, Ask::default());
    callers.await_failed(200);
    let not_found = callers.stop();
    until("the server to count its last request", || served(&inner) >= not_found);
    assert_eq!(served(&inner), not_found);
    // The watch has been quiet for longer than any threshold by now.
    hookwatch_lab::sleep_ms(5000);
    for agent in &agents {
        agent.await_metric("calls_total", &[API, "answered"], not_found + 1);
        agent.assert_silent();
    }
    assert_eq!(agents[0].metric("backend_calls_total", &["guard-1-10"]), not_found + 1);
    assert_eq!(agents[0].metric("target_up", &[&hook.target()]), 1);

    inner.apiserver.child.kill().unwrap();
    inner.apiserver.wait();
    let callers = Callers::start_with(missing, 10, Ask::default());
    callers.await_failed(50);
    await_available(cluster, false);
    callers.await_failed(50);
    let failed = callers.stop();
    assert!(
        agents[0]
            .first(|event| event.is("target_down"))
            .expect("refused")
            .text("summary")
            .contains("FailedDiscoveryCheck")
    );
    for agent in &agents {
        // Other parts of the apiserver may ask for the API's discovery meanwhile.
        until("the counts", || agent.metric("calls_total", &[API, "rejected"]) >= failed);
        assert!(agent.metric("calls_total", &[API, "rejected"]) <= failed + 3);
        let event = agent.failed_call(API).expect("refused");
        assert!(
            event["webhooks"][0]["kind"] == "aggregated" && event.text("impact").contains("Terminating"),
            "{event}"
        );
        assert!(!format!("{:?}", agent.all()).contains("hunter2"));
    }
    assert_eq!(
        agents[0].find_metric("call_failures_total", &["refused"]),
        agents[0].find_metric("call_failures_total", &[])
    );
    assert_eq!(agents[0].place.incidents(&[]).len(), 1);
}

#[test]
fn a_real_servers_404s_and_quiet_watch_are_no_failure_and_its_death_is() {
    calls_to_a_real_server(&Cluster::shared());
}

#[test]
fn the_same_on_the_oldest_kubernetes() {
    let mut net = Net::create();
    net.release = "-oldest";
    calls_to_a_real_server(&Cluster::start_with(net, ProxyMode::Iptables, |_| {}));
}

#[test]
fn one_that_answers_503_is_down_with_no_call_probes_and_in_check_and_trace() {
    let cluster = Cluster::shared();
    let agent = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag(), "--no-call-probes"]);
    let hook = Hook::service(&cluster, Family::V4, Tls::GO);
    hook.add_ready_pod(10);
    hook.behave(Behaviour::Unavailable);
    hook.aggregate(&cluster, GROUP);
    let down = agent.first(|event| event.is("target_down"));
    let on_the_master =
        |arguments: &[&str]| agent::check(Place::new(&cluster.net).command(arguments).arg(cluster.kubeconfig_flag()));
    let others = [
        on_the_master(&["check"]),
        on_the_master(&["trace", API]),
        Laptop::join(&cluster.net, &cluster.authority).check(&[]),
    ];
    assert!(others.iter().all(|(status, findings)| (*status, findings.len()) == (1, 1)), "{others:?}");
    for finding in others.into_iter().flat_map(|(_, findings)| findings).chain([down]) {
        let finding = finding.expect("api_unavailable");
        assert!(
            finding.text("summary").contains("FailedDiscoveryCheck: the server responded with the status code 503"),
            "{finding}"
        );
        assert!(finding.text("impact").contains("Terminating") && !finding.to_string().contains("hunter2"));
    }
    assert_eq!([agent.metric("target_up", &[]), agent.metric("target_down_info", &[API, "api_unavailable"])], [0, 1]);

    hook.behave(Behaviour::Answer);
    // A change to its Service has the apiserver test it at once.
    cluster.api.patch(&format!("{SERVICES}/{}", hook.name), &json!({"metadata": {"labels": {"mended": "yes"}}}));
    agent.first(|event| event.is("target_up"));
    assert_eq!(agent.first(|event| event.is("incident_closed"))["ended_by"], "answers");
    assert_eq!((agent.metric("target_up", &[]), on_the_master(&["check"]).0), (1, 0));
}

#[test]
fn one_whose_port_is_filtered_is_down_with_that_cause() {
    let cluster = Cluster::shared();
    let (agent, hook) =
        (Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]), Hook::service(&cluster, Family::V4, Tls::GO));
    filter(&cluster.net.router, "forward", &format!("tcp dport {} drop", hook.backend.port()));
    hook.aggregate(&cluster, GROUP);
    agent.first(|event| event.is("target_down")).expect("syn_unanswered");
    assert_eq!(cluster.api.get(WIDGETS).code, 503);
    agent.failed_call(API).expect("syn_unanswered");
}
