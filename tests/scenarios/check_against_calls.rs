//! `check`, from a master and from a laptop, beside what becomes of real calls.

use std::net::SocketAddr;

use hookwatch_lab::{
    Cluster, Event, Family, Hook, Net, SharedCluster,
    agent::{Place, check},
    callers::Callers,
    cluster::ProxyMode,
    hook::{Ask, Behaviour, SLICES, Tls},
    laptop::Laptop,
    net::filter,
    pki::Authority,
    sleep_ms,
    tunnel::egress_flag,
    until,
};
use serde_json::json;

/// From the master, then from the laptop.
fn check_both_ways(cluster: &Cluster, laptop: &Laptop, flags: &[&str]) -> [(i32, Vec<Event>); 2] {
    let flags = [flags, &["--ignore=single_replica"]].concat();
    std::thread::scope(|scope| {
        let remote = scope.spawn(|| laptop.check(&flags));
        [
            check(Place::new(&cluster.net).command(&["check", &cluster.kubeconfig_flag()]).args(&flags)),
            remote.join().unwrap(),
        ]
    })
}

#[track_caller]
fn assert_error((status, findings): &(i32, Vec<Event>), hook: &Hook, cause: &str) {
    let own = Vec::from_iter(findings.iter().filter(|it| it["service"] == hook.target() && it["severity"] == "error"));
    assert!(*status == 1 && !own.is_empty() && own.iter().all(|it| it["cause"] == cause), "not {cause}: {findings:#?}");
}

fn start() -> (SharedCluster, Laptop) {
    let cluster = Cluster::shared();
    let laptop = Laptop::join(&cluster.net, &cluster.authority);
    (cluster, laptop)
}

fn deploy(cluster: &Cluster) -> Hook {
    let hook = Hook::go(cluster);
    hook.add_ready_pod(10);
    hook
}

#[test]
fn calls_that_time_out_behind_a_good_handshake_are_an_error_until_they_are_cured() {
    let (cluster, laptop) = start();
    let (hook, converter) = (deploy(&cluster), Hook::service(&cluster, Family::V4, Tls::GO));
    converter.convert(&cluster);
    let (api, widget) = (cluster.api.clone(), converter.store_widget());
    let _readers = Callers::start_with(move |_| api.get(&widget), 1, Ask::default());
    hook.behave(Behaviour::Hang);
    converter.behave(Behaviour::Error500);
    let callers = Callers::start(&hook, 1, Ask::default());
    callers.await_failed(1);
    for report in check_both_ways(&cluster, &laptop, &[]) {
        assert_error(&report, &hook, "slow_response");
        assert_error(&report, &converter, "bad_response");
    }
    [&hook, &converter].iter().for_each(|hook| hook.behave(Behaviour::Answer));
    callers.await_passed(1);
    for (status, findings) in check_both_ways(&cluster, &laptop, &["--strict"]) {
        assert!(status == 0, "{findings:#?}");
    }
}

#[test]
fn a_server_that_hangs_up_or_demands_a_client_certificate_fails_and_one_that_asks_does_not() {
    let (cluster, laptop) = start();
    let behaviours =
        [Behaviour::HangUpInHandshake, Behaviour::RequireClientCertificate, Behaviour::RequestClientCertificate];
    let [hangs_up, demands, asks] = behaviours.map(|behaviour| {
        let mut hook = deploy(&cluster);
        hook.behave(behaviour);
        hook.restart(&cluster);
        hook
    });
    for report in check_both_ways(&cluster, &laptop, &[]) {
        assert_error(&report, &hangs_up, "tls_failed");
        assert_error(&report, &demands, "tls_failed");
        assert!(report.1.iter().all(|finding| finding["service"] != asks.target()), "{report:#?}");
    }
    assert_eq!([&hangs_up, &demands, &asks].map(|hook| hook.caller()(Ask::default()).is_ok()), [false, false, true]);
}

#[test]
fn a_webhook_that_matches_pods_proxy_and_is_filtered_refuses_the_test_itself() {
    let (cluster, laptop) = start();
    let hook = Hook::service(&cluster, Family::V4, Tls::GO);
    hook.add_ready_pod(10);
    let rules = json!([{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["*"], "resources": ["pods/*"]}]);
    hook.register(&cluster, &json!({"rules": rules, "objectSelector": {}}));
    let flags =
        ["--ignore=single_replica,blocks_recovery", "--ignore", &format!("blocks_own_pods={}", hook.name), "--strict"];
    assert_eq!(laptop.check(&flags).0, 0);
    filter(&cluster.net.router, "forward", &format!("tcp dport {} drop", hook.backend.port()));
    let report = laptop.check(&flags);
    assert_error(&report, &hook, "unknown");
    assert!(report.1[0].text("summary").contains("refused a request for pods/proxy"), "{report:#?}");
}

#[test]
fn an_expired_ca_is_named_by_check_and_trace_and_not_ruled_out_by_run() {
    let cluster = Cluster::shared();
    let agent = hookwatch_lab::Agent::start(&cluster.net, &[]);
    let authority = Authority::create_with("old", |params| params.not_after = rcgen::date_time_ymd(2020, 1, 1));
    let mut hook = Hook::service(&cluster, Family::V4, Tls::GO);
    hook.certificate = authority.issue(cluster.net.folder(), &[format!("{}.default.svc", hook.name)], |_| {});
    hook.restart(&cluster);
    let client = json!({"service": {"namespace": "default", "name": hook.name}, "caBundle": authority.bundle()});
    hook.register(&cluster, &json!({"clientConfig": client}));
    for arguments in [&["check"][..], &["trace", &hook.webhook()]] {
        let output = Place::new(&cluster.net).command(arguments).arg(cluster.kubeconfig_flag()).output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        assert!(output.status.code() == Some(1) && text.contains("that CA has expired"), "{text}");
    }
    assert!(!hook.caller()(Ask::default()).is_ok());
    let event = agent.failed_call(&hook.webhook()).expect("certificate_invalid");
    assert!(event.text("summary").contains("or the CA that signed it"), "{event}");
}

#[test]
fn a_tunnel_whose_server_is_down_is_an_error_that_quotes_the_apiserver() {
    let net = Net::create();
    let connection = json!({"proxyProtocol": "HTTPConnect", "transport": {"uds": {"udsName": net.fresh("tunnel")}}});
    let flag = egress_flag(net.folder(), &connection);
    let cluster = Cluster::start_with(net, ProxyMode::Nftables, |apiserver| _ = apiserver.arg(flag));
    let (laptop, hook) = (Laptop::join(&cluster.net, &cluster.authority), deploy(&cluster));
    for report in check_both_ways(&cluster, &laptop, &[]) {
        assert_error(&report, &hook, "tunnel_failed");
        assert!(report.1[0].text("summary").contains("(dial"), "{report:#?}");
    }
}

#[test]
fn a_terminating_pod_that_has_exited_beside_a_ready_one_is_no_error() {
    let (cluster, laptop) = start();
    let hook = deploy(&cluster);
    hook.add_ready_pod(11);
    let endpoint = |pod: u8, ready: bool| {
        let conditions = json!({"ready": ready, "serving": true, "terminating": !ready});
        json!({"addresses": [Family::V4.pod(pod)], "conditions": conditions, "targetRef": {"kind": "Pod", "name": format!("{}-{pod}", hook.name)}})
    };
    cluster
        .api
        .patch(&format!("{SLICES}/{}", hook.name), &json!({"endpoints": [endpoint(10, true), endpoint(11, false)]}));
    for (status, findings) in check_both_ways(&cluster, &laptop, &["--strict"]) {
        assert!(status == 0, "{findings:#?}");
    }
    hook.call();
}

#[test]
fn a_webhook_on_the_apiservers_own_service_has_the_state_of_its_aggregated_api() {
    let (cluster, laptop) = start();
    let mut hook = Hook::service(&cluster, Family::V4, Tls::GO);
    hook.add_ready_pod(10);
    hook.aggregate(&cluster, "a.example.com");
    let service = json!({"namespace": "default", "name": "kubernetes", "path": "/apis/a.example.com/v1/reviews"});
    hook.register(&cluster, &json!({"clientConfig": {"service": service}}));
    until("calls to work", || hook.caller()(Ask::default()).is_ok());
    for (status, findings) in check_both_ways(&cluster, &laptop, &["--strict"]) {
        assert!(status == 0, "{findings:#?}");
    }
    let agent = hookwatch_lab::Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]);
    agent.await_names(&hook.target());
    hook.call();
    hook.server = None;
    sleep_ms(300);
    crate::calls::accounts_for(&agent, &hook, crate::calls::fail(&hook, 20), "refused");
    for report in check_both_ways(&cluster, &laptop, &[]) {
        assert_error(&report, &hook, "refused");
        assert!(report.1[0]["webhooks"].to_string().contains(&hook.webhook()), "{report:#?}");
    }
}

#[test]
fn a_url_that_only_the_proxy_resolves_is_healthy_and_without_a_proxy_it_is_dns() {
    for has_proxy in [true, false] {
        let net = Net::create();
        let authority = Authority::create("proxy");
        let certificate = authority.issue(net.folder(), &["127.0.0.1".into()], |_| {});
        let cluster = Cluster::start_with(net, ProxyMode::Nftables, |apiserver| {
            apiserver.envs(has_proxy.then_some(("HTTPS_PROXY", "https://127.0.0.1:3128"))).env("NO_PROXY", ".svc");
        });
        let hosts = cluster.net.write("hosts", "127.0.0.1 private.lab.test\n");
        let mut proxy = cluster.net.host.command_after(
            &format!("mount --bind {} /etc/hosts", hosts.display()),
            hookwatch_lab::program("go-connect"),
        );
        let _proxy = hookwatch_lab::Daemon::start(proxy.arg("127.0.0.1:3128").arg(&certificate), cluster.net.folder());
        let mut hook = Hook::service(&cluster, Family::V4, Tls::GO);
        hook.certificate = authority.issue(cluster.net.folder(), &["private.lab.test".into()], |_| {});
        let _server = hook.serve(&cluster, SocketAddr::from(([127, 0, 0, 1], 9443)));
        hook.register(
            &cluster,
            &json!({"clientConfig": {"url": "https://private.lab.test:9443", "caBundle": authority.bundle()}}),
        );
        let agent = hookwatch_lab::Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]);
        agent.await_cached("\"private.lab.test\":[]");
        let (status, findings) =
            check(&mut Place::new(&cluster.net).command(&["check", "--strict", &cluster.kubeconfig_flag()]));
        if has_proxy {
            hook.call();
            assert!(status == 0, "{findings:#?}");
            until("an ok row", || crate::calls::state(&agent, &hook)["state"] == "ok");
            agent.assert_silent();
        } else {
            assert_eq!((status, findings[0].text("cause")), (1, "dns_failed"));
            crate::calls::accounts_for(&agent, &hook, crate::calls::fail(&hook, 5), "dns_failed");
        }
    }
}
