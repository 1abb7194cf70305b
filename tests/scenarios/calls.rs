//! Every way for a call to fail, under 20 callers. Each must be counted, with its own cause.

use hookwatch_lab::{
    Agent, Cluster, Event, Family, Fault, Hook, Net,
    callers::Callers,
    cluster::ProxyMode,
    hook::{Ask, Behaviour, MUTATING, SERVICES, Tls},
    net::{filter, unfilter},
    sleep_ms, until,
};
use serde_json::json;

/// Asserts that an agent has counted all the failed calls, and all under one cause.
#[track_caller]
pub fn accounts_for(agent: &Agent, hook: &Hook, failed: u64, cause: &str) -> Event {
    let webhook = format!("webhook=\"{}\"", hook.webhook());
    agent.await_metric("call_failures_total", &[&webhook], failed);
    let right = agent.find_metric("call_failures_total", &[&webhook, &format!("cause=\"{cause}\"")]);
    let others = agent
        .matching(|it| it.is("call_failed") && it["webhooks"][0]["name"] == hook.webhook() && it["cause"] != cause);
    assert_eq!(right, Some(failed), "not {cause}: {}", String::from_iter(others.iter().map(|it| format!("\n{it}"))));
    agent.failed_call(&hook.webhook())
}

pub fn state(agent: &Agent, hook: &Hook) -> serde_json::Value {
    let has_it = |row: &&serde_json::Value| row["webhooks"].to_string().contains(&format!("\"{}\"", hook.webhook()));
    agent.place.status()["targets"].as_array().unwrap().iter().find(has_it).cloned().unwrap_or_default()
}

pub fn with_and_without_names(cluster: &Cluster) -> [Agent; 2] {
    [Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]), Agent::start(&cluster.net, &[])]
}

pub fn fail(hook: &Hook, at_least: u64) -> u64 {
    let callers = Callers::start(hook, 20, Ask::default());
    callers.await_failed(at_least);
    callers.stop()
}

fn faults_that_the_wire_does_not_show(mut cluster: Cluster) {
    let agents = with_and_without_names(&cluster);
    let expect = |hook: &Hook, cause: &str, words: &str| {
        println!("{cause}: {words}");
        let failed = fail(hook, 30);
        for agent in &agents {
            let event = accounts_for(agent, hook, failed, cause);
            assert!(event["outcome"] == "rejected" && event.to_string().contains(words), "{event}");
            let row = state(agent, hook);
            assert!(row["cause"] == cause && ["failing", "broken"].contains(&row["state"].as_str().unwrap()), "{row}");
        }
    };
    let deploy = |cluster: &Cluster| {
        let hook = Hook::service(cluster, Family::V4, Tls::GO);
        let mut client = hook.client_config(cluster);
        client["service"]["path"] = "/path-holds-hunter2".into();
        hook.register(cluster, &json!({"clientConfig": client, "timeoutSeconds": 10}));
        hook
    };

    let mut hook = deploy(&cluster);
    Fault::ExpiredCertificate.stage(&mut cluster, &mut hook);
    expect(&hook, "certificate_invalid", "expired");

    let mut hook = deploy(&cluster);
    hook.certificate = cluster.authority.issue(cluster.net.folder(), &["another.name".into()], |_| {});
    hook.restart(&cluster);
    expect(&hook, "certificate_invalid", "another.name");

    for (behaviour, cause, words) in [
        (Behaviour::PlainHttp, "not_tls", "TLS"),
        (Behaviour::Error500, "bad_response", "\"status\":500"),
        (Behaviour::Garbage, "bad_response", "response"),
        (Behaviour::Panic, "reset", "EOF"),
    ] {
        let mut hook = deploy(&cluster);
        hook.behave(behaviour);
        hook.restart(&cluster);
        expect(&hook, cause, words);
    }

    let hook = deploy(&cluster);
    cluster.api.delete(&format!("{SERVICES}/{}", hook.name));
    cluster.api.create(
        SERVICES,
        &json!({"metadata": {"name": hook.name}, "spec": {"clusterIP": "None", "ports": [{"port": 443}]}}),
    );
    sleep_ms(500);
    expect(&hook, "service_unusable", "headless");

    for agent in &agents {
        agent.assert_counts_equal();
        agent.first(|event| {
            event.is("suppressed") && event["folded"] == "call_failed" && event["outcome"] == "rejected"
        });
        let said = format!("{:?}{}{}{}", agent.all(), agent.place.status(), agent.place.metrics(), agent.daemon.log());
        assert!(!said.contains("hunter2"), "a path or a body was printed");
    }
}

#[test]
fn certificates_plain_http_bad_answers_and_a_headless_service() {
    faults_that_the_wire_does_not_show(Cluster::start());
}

#[test]
fn the_same_on_the_oldest_kubernetes() {
    let mut net = Net::create();
    net.release = "-oldest";
    let cluster = Cluster::start_with(net, ProxyMode::Iptables, |_| {});
    assert_eq!(cluster.api.get("/version").json()["minor"], "29");
    every_kind_and_policy(&cluster);
    faults_that_the_wire_does_not_show(cluster);
}

#[test]
fn mutating_and_conversion_webhooks_denials_and_failing_open() {
    every_kind_and_policy(&Cluster::shared());
}

fn every_kind_and_policy(cluster: &Cluster) {
    let agent = Agent::start(&cluster.net, &[]);
    for (path, kind) in [(MUTATING, "mutating"), (hookwatch_lab::hook::VALIDATING, "validating")] {
        for (policy, outcome) in [("Fail", "rejected"), ("Ignore", "admitted_unchecked")] {
            let hook = Hook::service(cluster, Family::V4, Tls::GO);
            hook.register_as(path, cluster, &json!({"failurePolicy": policy}));
            let series = |outcome: &'static str| [format!("\"{}\"", hook.webhook()), format!("\"{outcome}\"")];
            hook.call();
            hook.behave(Behaviour::Deny);
            assert!(!hook.caller()(Ask::default()).is_ok());
            hook.behave(Behaviour::Error500);
            (0..3).for_each(|_| assert_eq!(hook.caller()(Ask::default()).is_ok(), policy == "Ignore"));
            let event = accounts_for(&agent, &hook, 3, "bad_response");
            assert_eq!(
                event["webhooks"],
                json!([{"name": hook.webhook(), "kind": kind, "failure_policy": policy, "timeout_seconds": 3}])
            );
            assert_eq!((event.text("outcome"), event.text("service")), (outcome, &*hook.target()));
            for (outcome, count) in [("answered", 2), (outcome, 3), ("cancelled", 0)] {
                agent.await_metric("calls_total", &series(outcome).each_ref().map(String::as_str), count);
            }
        }
    }

    let mut hook = Hook::service(cluster, Family::V4, Tls::GO);
    let (crd, widget) = (hook.convert(cluster), hook.store_widget());
    let convert = || cluster.api.get(&widget);
    convert().ok();
    let expect = |cause: &str| {
        assert!(!convert().is_ok());
        let event = agent.first(|it| it.is("call_failed") && it["webhooks"][0]["name"] == crd && it["cause"] == cause);
        assert_eq!((&event["webhooks"][0]["kind"], event.text("outcome")), (&json!("conversion"), "rejected"));
    };
    hook.behave(Behaviour::Error500);
    expect("bad_response");
    hook.server = None;
    expect("refused");
    hook.reissue(cluster, |params| params.not_after = rcgen::date_time_ymd(2020, 1, 1));
    hook.restart(cluster);
    expect("certificate_invalid");
    until("equal counts of failed conversions", || {
        let name = "apiserver_conversion_webhook_request_total";
        let theirs = hookwatch_lab::agent::sum_of_series(&cluster.api.get("/metrics").body, name, &["\"failure\""]);
        theirs == agent.find_metric("call_failures_total", &[&crd])
    });
    cluster.api.delete(&format!("{}/{crd}", hookwatch_lab::hook::CRDS));
}

#[test]
fn a_router_that_rejects_the_syn_with_any_icmp_error() {
    let cluster = Cluster::shared();
    let agents = with_and_without_names(&cluster);
    for family in Family::BOTH {
        for error in ["host-unreachable", "no-route", "admin-prohibited", "port-unreachable"] {
            println!("{family:?} {error}");
            let hook = Hook::deploy_with(&cluster, family, Tls::GO, &json!({"timeoutSeconds": 10}));
            filter(
                &cluster.net.router,
                "forward",
                &format!("tcp dport {} reject with icmpx {error}", hook.backend.port()),
            );
            let failed = fail(&hook, 20);
            for agent in &agents {
                accounts_for(agent, &hook, failed, "icmp_unreachable");
                agent.verdict(hook.cluster_ip).expect("icmp_unreachable");
            }
        }
    }
}

#[test]
fn calls_fail_though_their_dials_recover() {
    let cluster = Cluster::shared();
    let (agents, hook) = (with_and_without_names(&cluster), Hook::go(&cluster));
    filter(&cluster.net.router, "forward", &format!("tcp dport {} drop", hook.backend.port()));
    let failed = fail(&hook, 30);
    unfilter(&cluster.net.router);
    for agent in &agents {
        accounts_for(agent, &hook, failed, "syn_unanswered");
        agent.first(|event| event.is("flow_recovered"));
    }
}

#[test]
fn a_handler_that_panics_in_one_call_of_fifty() {
    let cluster = Cluster::shared();
    let (agents, hook) = (
        with_and_without_names(&cluster),
        Hook::deploy_with(&cluster, Family::V4, Tls::GO, &json!({"timeoutSeconds": 10})),
    );
    hook.behave(Behaviour::PanicRarely);
    let failed = fail(&hook, 15);
    for agent in &agents {
        accounts_for(agent, &hook, failed, "reset");
        assert_eq!(state(agent, &hook)["state"], "degraded");
    }
}

#[test]
fn a_call_that_hangs_on_http2_or_after_its_headers_stalls_and_then_fails() {
    let cluster = Cluster::shared();
    let agents = with_and_without_names(&cluster);
    for (on_loopback, behaviour) in
        [(true, Behaviour::Hang), (true, Behaviour::HangAfterHeaders), (false, Behaviour::HangAfterHeaders)]
    {
        println!("{behaviour}, on loopback: {on_loopback}");
        let mut hook = Hook::service(&cluster, Family::V4, Tls::GO);
        let (mut overrides, mut dialled) = (json!({"timeoutSeconds": 4}), hook.cluster_ip);
        if on_loopback {
            hook.backend.set_ip([127, 0, 0, 1].into());
            hook.reissue(&cluster, |_| {});
            hook.restart(&cluster);
            dialled = hook.backend;
            overrides["clientConfig"] =
                json!({"url": format!("https://{dialled}/"), "caBundle": cluster.authority.bundle()});
        }
        hook.register(&cluster, &overrides);
        hook.call();
        hook.behave(behaviour);
        let failed = fail(&hook, 1);
        for agent in &agents {
            let (stall, call) =
                (agent.verdict(dialled).expect("slow_response"), accounts_for(agent, &hook, failed, "slow_response"));
            assert!(stall.is("flow_stalled") && stall["seq"].as_u64() < call["seq"].as_u64(), "{stall}");
        }
    }
}

/// So it is by default for a webhook with a timeout of 1 s.
#[test]
fn with_no_kubeconfig_a_timeout_below_the_stall_threshold_has_its_cause() {
    let cluster = Cluster::shared();
    let agent = Agent::start(&cluster.net, &["--response-stall=30s"]);
    let hook = Hook::deploy_with(&cluster, Family::V4, Tls::GO, &json!({"timeoutSeconds": 4}));
    hook.behave(Behaviour::Hang);
    let failed = fail(&hook, 1);
    accounts_for(&agent, &hook, failed, "slow_response");
    assert!(agent.verdict(hook.cluster_ip).expect("slow_response").is("flow_stalled"));
}
