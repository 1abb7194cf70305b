//! The webhooks that the apiserver's own files configure: for authentication, authorization and audit.

use std::{net::SocketAddr, path::PathBuf};

use hookwatch_lab::{
    Agent, Cluster, Daemon, Dialer, Event, Family, Net,
    agent::{self, Place, sum_of_series},
    cluster::ProxyMode,
    net::filter,
    pki::Authority,
    third_party::opa,
    until,
};
use serde_json::json;

const ALLOW: &str = r#"main := {"apiVersion": input.apiVersion, "kind": input.kind,
    "status": {"allowed": true, "authenticated": true, "user": {"username": "someone"}}}"#;
/// OPA answers 500 when a rule has two values.
const CONFLICT: &str = "main := 1 if input.kind\nmain := 2 if input.kind";
const KINDS: [(&str, u16); 3] = [("authentication", 7001), ("authorization", 7002), ("audit", 7003)];

fn address(port: u16) -> SocketAddr {
    (Family::V4.pod(10), port).into()
}

/// It names its client certificate by file, as is usual. client-go then wraps each connection, to close it when that
/// file changes.
fn kubeconfig(net: &Net, authority: &Authority, host: &str, port: u16) -> String {
    let cluster = json!({"server": format!("https://{host}:{port}/?key=hunter2"), "certificate-authority-data": authority.bundle()});
    let certificate = authority.issue(net.folder(), &["kube-apiserver".into()], |_| {});
    let users = json!([{"name": "it", "user": {"client-certificate": certificate, "client-key": certificate}}]);
    let contexts = json!([{"name": "it", "context": {"cluster": "it", "user": "it"}}]);
    let config = json!({"apiVersion": "v1", "kind": "Config", "current-context": "it", "clusters": [{"name": "it", "cluster": cluster}], "users": users, "contexts": contexts});
    net.write(&format!("webhook-{port}"), config.to_string()).display().to_string()
}

fn certificate(net: &Net, authority: &Authority, year: i32) -> PathBuf {
    authority.issue(net.folder(), &[Family::V4.pod(10).to_string(), "authz.test".into()], |params| {
        params.not_after = rcgen::date_time_ymd(year, 1, 1)
    })
}

/// Only Secrets are audited.
fn start(release: &'static str, authority: &Authority, audit_mode: &str) -> Cluster {
    let mut net = Net::create();
    net.release = release;
    let config = |port| kubeconfig(&net, authority, &Family::V4.pod(10).to_string(), port);
    let rules = json!([{"level": "Metadata", "resources": [{"resources": ["secrets"]}], "users": ["admin"]}]);
    let policy =
        net.write("policy", json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules}).to_string());
    let flags = [
        format!("--authentication-token-webhook-config-file={}", config(7001)),
        "--authentication-token-webhook-cache-ttl=0s".into(),
        format!("--authorization-webhook-config-file={}", config(7002)),
        "--authorization-mode=Webhook".into(),
        format!("--audit-webhook-config-file={}", config(7003)),
        format!("--audit-webhook-mode={audit_mode}"),
        "--audit-webhook-initial-backoff=10ms".into(),
        "--audit-webhook-batch-max-wait=100ms".into(),
        format!("--audit-policy-file={}", policy.display()),
    ];
    Cluster::start_with(net, ProxyMode::Iptables, |apiserver| _ = apiserver.args(flags))
}

/// One request that needs each of the three webhooks. Says which of them went through.
fn request_each(cluster: &Cluster) -> [bool; 3] {
    let unique = fastrand::u32(..);
    let flags = [
        (format!("--token=hunter2-{unique}"), "/version"),
        (format!("--as=user-{unique}"), "/api/v1/pods"),
        ("--v=0".into(), "/api/v1/secrets"),
    ];
    let requests = flags
        .map(|(flag, path)| Daemon::start(cluster.kubectl().args(["get", "--raw", path, &flag]), cluster.net.folder()));
    requests.map(|mut request| request.wait().success())
}

/// Asserts that the agent has counted each attempt that the apiserver's own client has.
#[track_caller]
fn assert_counts_equal(cluster: &Cluster, agent: &Agent) {
    for (kind, port) in KINDS {
        let theirs = |labels: &[&str]| {
            let labels = [&[&*format!("host=\"{}\"", address(port))], labels].concat().join("\n");
            sum_of_series(
                &cluster.api.get("/metrics").body,
                "rest_client_requests_total",
                &Vec::from_iter(labels.lines()),
            )
            .unwrap_or(0)
        };
        let webhook = format!("webhook=\"{kind}\"");
        until(&format!("equal counts for {kind}"), || {
            (agent.metric("calls_total", &[&webhook]), agent.metric("calls_total", &[&webhook, "answered"]))
                == (theirs(&[]), theirs(&["code=\"200\""]))
        });
    }
}

fn check(cluster: &Cluster) -> (i32, Vec<Event>) {
    agent::check(&mut Place::new(&cluster.net).command(&["check"]))
}

fn each_fault(release: &'static str, audit_mode: &str) {
    let authority = Authority::create("own");
    let cluster = start(release, &authority, audit_mode);
    let (net, is_strict) = (&cluster.net, audit_mode == "blocking-strict");
    let serve =
        |year, policy| KINDS.map(|(_, port)| opa(net, address(port), &certificate(net, &authority, year), policy));
    let (servers, agent) = (serve(2090, ALLOW), Agent::start(net, &[]));
    assert_eq!(request_each(&cluster), [true; 3]);
    until("the audit event", || agent.metric("calls_total", &["\"audit\"", "answered"]) > 0);
    agent.assert_silent();
    for (_, port) in KINDS {
        let backend = format!("backend_pod=\"{}\"", address(port));
        until("a call that is tied to its connection", || {
            agent.find_metric("backend_calls_total", &[&backend, "answered"]) > Some(0)
        });
        until("the served certificate", || {
            let labels = [&*address(port).to_string(), "certificate=\"serving\""];
            agent.find_metric("certificate_expiry_timestamp_seconds", &labels).is_some()
        });
    }
    assert_eq!(agent.place.status()["limits"], json!([]));
    assert_eq!(check(&cluster).0, 0);
    drop(servers);

    let expect = |cause: &str, is_seen_by_check: bool| {
        assert_eq!(request_each(&cluster), [false, false, !is_strict], "{cause}");
        let audit = if is_strict { "requests fail" } else { "audit events are delayed or lost" };
        for ((kind, port), impact) in KINDS.into_iter().zip(["tokens", "denied", audit]) {
            let event =
                agent.first(|it| it.is("call_failed") && it["webhooks"][0]["kind"] == kind && it["cause"] == cause);
            let outcome = if kind == "audit" && !is_strict { "admitted_unchecked" } else { "rejected" };
            assert!(event["outcome"] == outcome && event.text("impact").contains(impact), "{event}");
            assert_eq!([event.text("target"), event.text("backend")], [address(port).to_string().as_str(); 2]);
        }
        assert_counts_equal(&cluster, &agent);
        let (status, findings) = check(&cluster);
        let expected = if is_seen_by_check { vec![cause; 3] } else { Vec::new() };
        assert_eq!(
            (status, Vec::from_iter(findings.iter().map(|it| it.text("cause")))),
            (is_seen_by_check.into(), expected)
        );
    };
    expect("refused", true);
    let servers = serve(2090, CONFLICT);
    expect("bad_response", false);
    drop(servers);
    let _servers = serve(2020, ALLOW);
    expect("certificate_invalid", true);

    assert_eq!(agent.place.incidents(&[]).len(), 3);
    assert!(!format!("{:?}{}{}", agent.all(), agent.place.status(), agent.place.metrics()).contains("hunter2"));
}

#[test]
fn opa_is_down_then_answers_500_then_has_an_expired_certificate() {
    each_fault("", "blocking-strict");
}

#[test]
fn the_same_on_the_oldest_kubernetes_with_audit_in_batches() {
    each_fault("-oldest", "batch");
}

#[test]
fn an_authorizers_name_is_followed_when_it_first_resolves_and_when_it_moves() {
    let (net, authority) = (Net::create(), Authority::create("own"));
    let (hosts, config) =
        (net.write("hosts", "127.0.0.1 localhost\n"), kubeconfig(&net, &authority, "authz.test", 7002));
    // Only the agent's view of the name is staged. With no call probes, that alone says what to follow.
    let mut command = net
        .host
        .command_after(&format!("mount --bind {} /etc/hosts", hosts.display()), hookwatch_lab::program("hookwatch"));
    let place = Place::new(&net);
    let mut apiserver = net.host.command(Dialer::executable(net.folder(), "kube-apiserver"));
    apiserver.args([
        "dialer",
        "--service-cluster-ip-range=10.96.0.0/16",
        &format!("--authorization-webhook-config-file={config}"),
    ]);
    let mut apiserver = Dialer::start(net.cgroup.contain(&mut apiserver), net.folder());
    let agent = place.start_command(place.apply(command.args(["run", "--no-call-probes"])));
    filter(&net.router, "forward", "tcp dport 7002 reject with tcp reset");
    for pod in [10, 11] {
        let address = SocketAddr::new(Family::V4.pod(pod), 7002);
        std::fs::write(&hosts, format!("{} authz.test\n", address.ip())).unwrap();
        until("the new address to be followed", || {
            apiserver.dial(address);
            !agent.matching(|event| event.is_to(address) && event["target"] == "authz.test:7002").is_empty()
        });
    }
}

#[test]
fn check_tests_the_webhooks_of_static_manifests() {
    let net = Net::create();
    std::fs::create_dir(net.folder().join("static")).unwrap();
    let webhook = json!({"name": "static.example.com", "clientConfig": {"url": format!("https://{}/", address(7004))}});
    let manifest = json!({"kind": "ValidatingWebhookConfiguration", "metadata": {"name": "a.static.k8s.io"}, "webhooks": [webhook]});
    net.write("static/a.json", manifest.to_string());
    let plugins = json!([{"name": "ValidatingAdmissionWebhook", "configuration": {"staticManifestsDir": net.folder().join("static")}}]);
    let config = net.write("admission.json", json!({"plugins": plugins}).to_string());
    // The lab's Kubernetes is older than this feature, so only the process's arguments are staged.
    let mut apiserver = net.host.command(Dialer::executable(net.folder(), "kube-apiserver"));
    apiserver.args(["dialer", &format!("--admission-control-config-file={}", config.display())]);
    let _apiserver = Dialer::start(net.cgroup.contain(&mut apiserver), net.folder());
    let (status, findings) = agent::check(&mut Place::new(&net).command(&["check"]));
    assert_eq!(
        (status, findings[0].text("cause"), &findings[0]["webhooks"][0]["configuration"]),
        (1, "refused", &json!("a.static.k8s.io"))
    );
}
