//! What `status` says is true now: a verdict stands only while its evidence does, and the live fault leads.

use std::net::SocketAddr;

use hookwatch::{
    diagnose::Input,
    model::*,
    report::{metrics, status::table, terminal::Palette},
};
use serde_json::{Value, json};

use crate::{
    agent::{Agent, SECOND, rejected},
    cluster::{self, CLUSTER_IP, PODS, TARGET, assert_says, healthy, webhook, with_pods, with_service},
};

/// Its webhook is called for every request, and so has a way out.
fn with_rules(mut cluster: Cluster) -> Cluster {
    let all = json!({"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["secrets"]});
    for webhook in &mut cluster.webhooks {
        (webhook.scope.rules, webhook.position) = (vec![serde_json::from_value(all.clone()).unwrap()], Some(0));
    }
    cluster
}

fn status(agent: &Agent) -> Status {
    serde_json::from_value(agent.status()).unwrap()
}

fn text(agent: &Agent) -> String {
    table::text(&status(agent), hookwatch::report::text::Detail::Brief, Palette::PLAIN)
}

fn row(agent: &Agent) -> Value {
    agent.status()["targets"][0].take()
}

fn call_to(agent: &mut Agent, to: SocketAddr, result: CallResult) {
    let call = agent.start_call(&webhook(json!({})));
    agent.send(&call, to, None);
    agent.end_call(call, result);
    agent.wait(SECOND / 10);
}

/// The first pod has left the Service.
fn without_the_first_pod() -> Cluster {
    with_rules(with_service(|service| {
        let service = service.as_mut().unwrap();
        service.retired = vec![service.endpoints.as_mut().unwrap().remove(0)];
    }))
}

fn wrong_authority() -> CallResult {
    rejected(ErrorKind::Certificate(CertificateFault::WrongAuthority))
}

#[track_caller]
fn assert_ended(agent: &Agent, cause: &str) {
    let (row, text) = (row(agent), text(agent));
    assert!(row["ended"]["cause"] == cause && row["verdict"].is_null(), "{row}");
    assert!(text.contains("ended") && !text.contains("kubectl"), "{text}");
}

#[test]
fn a_verdict_goes_with_its_cause_and_no_sooner_though_nobody_calls() {
    let mut new_bundle = healthy();
    new_bundle.webhooks[0].trust = Trust::Bundle("bmV3".into());
    let table = [
        (with_service(|service| *service = None), rejected(ErrorKind::ServiceMissing), healthy(), "service_missing"),
        (with_pods(0), rejected(ErrorKind::NoEndpoints), healthy(), "no_endpoints"),
        (healthy(), rejected(ErrorKind::Closed), without_the_first_pod(), "reset"),
        (healthy(), wrong_authority(), new_bundle, "certificate_invalid"),
    ];
    for (broken, result, mended, cause) in table {
        let mut agent = Agent::watching(with_rules(broken));
        call_to(&mut agent, PODS[0], result);
        agent.wait(60 * SECOND);
        assert!(row(&agent)["verdict"]["cause"] == cause && text(&agent).contains("way out"), "{}", text(&agent));

        agent.see(with_rules(mended));
        agent.wait(10 * SECOND);
        assert_ended(&agent, cause);
        assert_eq!(
            (&row(&agent)["state"], &agent.only("incident_closed")["ended_by"]),
            (&json!("idle"), &json!("repair"))
        );
    }
}

#[test]
fn a_verdict_goes_when_the_route_is_back() {
    let (mut agent, prefix) = (Agent::watching(with_rules(healthy())), "10.96.0.0/16".parse().unwrap());
    agent.host.unrouted = vec![prefix];
    agent.give(Input::Changed(Netns(0), Change::Route { prefix, added: false, refusal: None }));
    let error = ErrorKind::Dial { address: Some(CLUSTER_IP), errno: Some(libc::ENETUNREACH) };
    agent.call(&webhook(json!({})), rejected(error));
    agent.wait(60 * SECOND);
    assert_eq!(row(&agent)["verdict"]["cause"], "no_route");

    agent.host.unrouted.clear();
    agent.give(Input::Changed(Netns(0), Change::Route { prefix, added: true, refusal: None }));
    agent.wait(3 * SECOND);
    assert_ended(&agent, "no_route");
}

#[test]
fn failures_that_answers_have_followed_are_shown_as_ended() {
    let mut agent = Agent::watching(with_rules(healthy()));
    (0..3).for_each(|_| call_to(&mut agent, PODS[0], rejected(ErrorKind::Closed)));
    call_to(&mut agent, PODS[0], CallResult::Answered);
    assert!(text(&agent).contains("way out"), "one answer may be luck");
    agent.wait(10 * SECOND);
    assert_ended(&agent, "reset");
}

#[test]
fn a_proxys_lag_is_no_fault_of_the_host_and_hides_no_later_failure() {
    let hanging_dial = |seconds_after_it_left: u32| {
        let mut agent = Agent::watching(with_rules(healthy()));
        agent.see(without_the_first_pod());
        agent.wait(seconds_after_it_left * SECOND);
        agent.connect(CLUSTER_IP, Phase::SynSent { icmp: None, retransmits: 0 });
        let call = agent.start_call(&webhook(json!({})));
        agent.wait(SECOND);
        (agent.only("flow_stalled"), agent, call)
    };
    assert_says(&hanging_dial(30).0, "fix", "restart kube-proxy");
    let (stall, mut agent, call) = hanging_dial(1);
    assert!(stall["cause"] == "stale_backend" && !stall["fix"].to_string().contains("restart"), "{stall}");

    call_to(&mut agent, PODS[1], wrong_authority());
    assert_eq!(row(&agent)["cause"], "certificate_invalid");
    agent.wait(9 * SECOND);
    agent.end_call(call, rejected(ErrorKind::Timeout));
    agent.wait(SECOND);
    assert_eq!(row(&agent)["cause"], "certificate_invalid");
}

#[test]
fn a_pod_with_its_nodes_network_needs_an_open_port_and_no_cni() {
    for host_network in [false, true] {
        let mut cluster = healthy();
        let pod = Pod { name: "guard-0".into(), host_network, ..Pod::default() };
        cluster.pods.insert(ServiceName::new("default", "guard"), vec![pod]);
        let mut agent = Agent::watching(cluster);
        agent.connect(CLUSTER_IP, Phase::SynSent { icmp: None, retransmits: 0 });
        agent.wait(SECOND);
        let fix = agent.only("flow_stalled")["fix"].to_string();
        assert_eq!((fix.contains("between the nodes"), fix.contains("CNI")), (host_network, !host_network), "{fix}");
    }
}

#[test]
fn an_old_exit_explains_nothing() {
    for (seconds_ago, explains) in [(20, true), (9 * 24 * 3600, false)] {
        let (mut agent, mut cluster) = (Agent::start(cluster::apiserver()), healthy());
        let pod = Pod {
            name: "guard-0".into(),
            restarts: 1,
            last_exit: Some("OOMKilled".into()),
            running_again_since: Some(agent.time() - seconds_ago * SECOND),
            ..Pod::default()
        };
        cluster.pods.insert(ServiceName::new("default", "guard"), vec![pod]);
        agent.see(cluster);
        call_to(&mut agent, PODS[0], rejected(ErrorKind::Closed));
        assert_eq!(agent.only("call_failed").to_string().contains("memory limit"), explains);
    }
}

#[test]
fn a_webhook_whose_every_call_fails_says_so_however_seldom_it_is_called() {
    let mut agent = Agent::watching(healthy());
    let says_so = |agent: &Agent| metrics::render(&status(agent)).contains("hookwatch_failing_share{");
    call_to(&mut agent, PODS[0], wrong_authority());
    agent.wait(1200 * SECOND);
    assert!(!says_so(&agent), "one failure may be a blip");
    call_to(&mut agent, PODS[0], wrong_authority());
    agent.wait(1200 * SECOND);
    assert!(says_so(&agent));
    call_to(&mut agent, PODS[0], CallResult::Answered);
    assert!(!says_so(&agent));
}

fn failing_shares(agent: &Agent) -> Vec<String> {
    let metrics = metrics::render(&status(agent));
    metrics.lines().filter_map(|line| line.strip_prefix("hookwatch_failing_share")).map(String::from).collect()
}

#[test]
fn a_busy_webhook_does_not_hide_its_namesake_that_fails() {
    let elsewhere = json!({"configuration": "second", "client": {"service": {"name": "default/other", "port": 443}}});
    let mut cluster = healthy();
    cluster.webhooks.push(webhook(elsewhere.clone()));
    let mut agent = Agent::watching(cluster);
    (0..100).for_each(|_| agent.call(&webhook(elsewhere.clone()), CallResult::Answered));
    call_to(&mut agent, PODS[0], CallResult::Answered);
    call_to(&mut agent, PODS[0], wrong_authority());
    agent.wait(SECOND);
    let labels = r#"target="default/guard",webhook="guard.example.com",configuration="guard",outcome="rejected""#;
    assert_eq!(failing_shares(&agent), [format!(r#"{{{labels},cause="certificate_invalid"}} 0.5"#)]);
}

#[test]
fn namesakes_on_one_service_are_one_row_that_names_both() {
    let mut cluster = healthy();
    cluster.webhooks.push(webhook(json!({"configuration": "second"})));
    let mut agent = Agent::watching(cluster);
    agent.call(&webhook(json!({"configuration": null})), wrong_authority());
    agent.wait(SECOND);
    let named = &agent.only("call_failed")["webhooks"];
    assert_eq!([&named[0]["configuration"], &named[1]["configuration"]], ["guard", "second"]);
    assert!(text(&agent).contains("configurations guard, second"), "{}", text(&agent));
}

#[test]
fn status_lists_every_target() {
    let at = |number| {
        webhook(
            json!({"name": format!("w{number}"), "client": {"service": {"name": format!("{TARGET}-{number}"), "port": 443}}}),
        )
    };
    let agent = Agent::watching(Cluster { webhooks: (0..1500).map(at).collect(), ..Cluster::default() });
    assert_eq!(status(&agent).targets.len(), 1500);
}

#[test]
fn a_certificate_that_olm_renews_is_due_only_on_its_last_day() {
    for (hours_left, warnings) in [(100, 0), (20, 1)] {
        let (mut cluster, mut agent) = (healthy(), Agent::watching(healthy()));
        let not_after = agent.time() + 3600 * hours_left * SECOND;
        let dates = CertificateDates {
            authority: "CN=olm".into(),
            not_before: not_after - 730 * 24 * 3600 * SECOND,
            not_after,
        };
        (cluster.webhooks[0].authorities, cluster.webhooks[0].managed_by) = (vec![dates], Some(OLM.into()));
        agent.see(cluster);
        agent.wait(3 * SECOND);
        assert_eq!(agent.events("risk").len(), warnings);
    }
}
