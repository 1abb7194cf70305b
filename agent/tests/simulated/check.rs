//! `check`, from a master and through the apiserver.

use std::time::Duration;

use hookwatch::{diagnose, model::*};
use serde_json::{Value, json};

use crate::{
    cluster::{self, CLUSTER_IP, PODS, TARGET, WEBHOOK, assert_says, healthy},
    host::{Host, counters, failed_dial, relayed, valid_for},
};

pub fn request(via: Via) -> CheckRequest {
    CheckRequest {
        netns: Netns(0),
        node: "cp-1".into(),
        time: WallTime::default(),
        via,
        apiserver: (via == Via::Host).then(cluster::apiserver),
        plan: Plan::default(),
        chosen_ranges: Vec::new(),
        cluster: healthy(),
        cluster_flags: ClusterFlags::default(),
        api: ApiContact::Read { address: "192.0.2.1:6443".into(), forbidden: Vec::new() },
        names: Vec::new(),
        counters: None,
        ignored: Vec::new(),
        makes_calls: false,
        looks_ahead: true,
        drained: Vec::new(),
        dial_timeout: Some(Duration::from_secs(1)),
    }
}

pub fn check(request: CheckRequest, host: &Host) -> Value {
    json!(futures_executor::block_on(diagnose::check::run(request, host, host, &drop)))
}

/// "error refused", for each finding.
fn findings(report: &Value) -> Vec<String> {
    let rated = |finding: &Value| format!("{} {}", finding["severity"], finding["cause"]).replace('"', "");
    report["findings"].as_array().unwrap().iter().map(rated).collect()
}

/// The results of the webhook's rows for one kind of test.
fn results(report: &Value, test: &str) -> Vec<Value> {
    let rows = report["checks"].as_array().unwrap().iter();
    rows.filter(|row| row["subject"] == TARGET && row["check"] == test).map(|row| row["result"].clone()).collect()
}

#[test]
fn a_healthy_webhook_passes_at_its_cluster_ip_and_at_each_pod() {
    let report = check(request(Via::Host), &Host::default());
    assert_eq!(findings(&report), [""; 0]);
    assert_eq!([results(&report, "route"), results(&report, "handshake")], [["passed"; 3]; 2]);

    let report = check(request(Via::Apiserver), &Host::default());
    assert_eq!(findings(&report), [""; 0]);
    assert_eq!([results(&report, "handshake"), results(&report, "certificate")], [["passed"; 2]; 2]);
}

#[test]
fn each_way_for_a_handshake_to_fail_has_its_cause_and_its_pod() {
    let table = [
        (failed_dial(Symptom::SynReset), "error refused"),
        (failed_dial(Symptom::SynSilent), "error syn_unanswered"),
        (failed_dial(Symptom::SynError(libc::EHOSTUNREACH)), "error icmp_unreachable"),
        (failed_dial(Symptom::HelloUnanswered), "error tls_stalled"),
        (DialOutcome::NotTls, "error not_tls"),
        (DialOutcome::TlsFailed(TlsFault::HungUp), "error tls_failed"),
        (DialOutcome::TlsFailed(TlsFault::WantsClientCertificate), "error tls_failed"),
        (DialOutcome::BadCertificate(CertificateFault::WrongAuthority, None), "error certificate_invalid"),
    ];
    for (outcome, finding) in table {
        let report = check(request(Via::Host), &Host { dials: [(PODS[1], outcome)].into(), ..Host::default() });
        assert_eq!((findings(&report), &report["findings"][0]["pod"]), (vec![finding.into()], &json!("guard-1")));
    }
}

#[test]
fn a_cluster_ip_that_is_not_translated_lacks_its_service_rule() {
    let dials = [(CLUSTER_IP, failed_dial(Symptom::SynSilent))].into();
    let report = check(request(Via::Host), &Host { has_no_service_rule: true, dials, ..Host::default() });
    assert_eq!(findings(&report), ["error no_service_rule"]);
}

#[test]
fn nothing_is_dialled_on_a_broken_path_or_with_no_dial() {
    let host = Host { unrouted: vec!["10.244.0.0/16".parse().unwrap()], ..Host::default() };
    let report = check(request(Via::Host), &host);
    assert_eq!((findings(&report), results(&report, "handshake").len()), (vec!["error no_route".into(); 2], 1));

    let report = check(CheckRequest { dial_timeout: None, ..request(Via::Host) }, &Host::default());
    assert!(!results(&report, "handshake").contains(&json!("passed")), "{report}");
}

#[test]
fn a_fault_of_the_service_is_reported_once() {
    for via in [Via::Host, Via::Apiserver] {
        let report = check(CheckRequest { cluster: cluster::with_pods(0), ..request(via) }, &Host::default());
        assert_eq!(findings(&report), ["error no_endpoints"]);
    }
}

#[test]
fn a_certificate_that_will_soon_expire_is_one_warning_for_all_pods() {
    let dials = PODS
        .map(|pod| (pod, DialOutcome::Passed { took: Duration::ZERO, certificate: valid_for(3), served: None }))
        .into();
    let host = Host { dials, ..Host::default() };
    for via in [Via::Host, Via::Apiserver] {
        assert_eq!(findings(&check(request(via), &host)), ["warning certificate_expiring"]);
    }
}

#[test]
fn what_the_apiserver_says_of_its_own_dial_names_the_cause() {
    use RelayReply::*;
    let table = [
        (relayed(Refused), "error refused", "nothing listens"),
        (relayed(NotTls), "error not_tls", "not in TLS"),
        (relayed(Unreachable), "error icmp_unreachable", "unreachable"),
        (relayed(Tunnel(TunnelError::Broken, None)), "error tunnel_failed", "tunnel"),
        (relayed(Failed("a new error".into())), "error unknown", "(a new error)"),
        (relayed(Silence), "error syn_unanswered", "on any port"),
        (Relayed { other_port: Some(443), ..relayed(Silence) }, "error syn_unanswered", "port 8443 is filtered"),
        (relayed(HandshakeTimedOut), "error tls_stalled", "TLS hello"),
        (Relayed { plain: Some(Answered(400)), ..relayed(HandshakeTimedOut) }, "error mtu_blackhole", "large packets"),
    ];
    for (reply, finding, words) in table {
        let relays = [("guard-0", reply.clone()), ("guard-1", reply)].into();
        let report = check(request(Via::Apiserver), &Host { relays, ..Host::default() });
        assert_eq!(
            (findings(&report), results(&report, "handshake")),
            (vec![finding.into()], vec![json!("failed"); 2])
        );
        assert_says(&report["findings"][0], "summary", words);
    }
}

#[test]
fn a_missing_permission_skips_its_test() {
    let relays = [("guard-0", relayed(RelayReply::NotPossible("forbidden".into())))].into();
    let report = check(request(Via::Apiserver), &Host { relays, ..Host::default() });
    assert_eq!((findings(&report).len(), results(&report, "handshake")), (0, vec![json!("skipped"), json!("passed")]));
}

#[test]
fn a_planned_network_needs_an_address_of_its_family() {
    let ranges = |list: &[&str]| list.iter().map(|range| range.parse().unwrap()).collect();
    let networks = PlannedNetworks {
        machine: ranges(&["192.0.2.0/24", "2001:db8:1::/64"]),
        service: ranges(&["172.30.0.0/16", "fd02::/112"]),
        pod: ranges(&["10.128.0.0/14", "fd01::/48"]),
    };
    let plan = Plan { networks: vec![networks], ..Plan::default() };
    let planned = || CheckRequest { plan: plan.clone(), apiserver: None, ..request(Via::Host) };
    assert_eq!(findings(&check(planned(), &Host::default())), ["error no_source_address"; 3]);

    // What the kernel does not tell neither passes nor fails.
    let report = check(planned(), &Host { is_silent: true, ..Host::default() });
    let rows = report["checks"].as_array().unwrap().iter();
    let of_the_host = Vec::from_iter(rows.filter(|row| row["check"] == "address" || row["check"] == "route"));
    assert!(of_the_host.len() == 9 && of_the_host.iter().all(|row| row["result"] == "skipped"), "{of_the_host:#?}");
    assert_eq!(findings(&report), ["warning unknown"]);
    assert_says(
        &report["findings"][0],
        "summary",
        "could not be tested: this host's addresses and routes cannot be read",
    );
}

#[test]
fn only_a_rise_in_the_apiservers_failures_is_a_finding() {
    let counts = |calls, admitted_unchecked| ApiserverCounts { calls, rejected: 0, admitted_unchecked };
    let with_second_reading = |second| {
        let request = CheckRequest { counters: Some(Ok(counters(counts(100, 40)))), ..request(Via::Apiserver) };
        check(request, &Host { counts: second, ..Host::default() })
    };
    for second in [counts(100, 40), counts(120, 40)] {
        assert_eq!(findings(&with_second_reading(second)), [""; 0]);
    }
    let report = with_second_reading(counts(120, 42));
    assert_eq!(findings(&report), ["error unknown"]);
    assert_says(
        &report["findings"][0],
        "summary",
        "2 of 20 during this check, and their requests were admitted unchecked",
    );
}

#[test]
fn what_could_not_be_tested_is_counted_and_warns_unless_that_is_by_design() {
    let table = [(RelayReply::NotPossible("forbidden".into()), 0), (RelayReply::Inconclusive("overloaded".into()), 1)];
    for (reply, warnings) in table {
        let relays = ["guard-0", "guard-1"].map(|pod| (pod, relayed(reply.clone()))).into();
        let report = check(request(Via::Apiserver), &Host { relays, ..Host::default() });
        assert_eq!((findings(&report), &report["untested"]), (vec!["warning unknown".into(); warnings], &json!(1)));
    }
    assert_eq!(check(request(Via::Apiserver), &Host::default())["untested"], 0);
}

#[test]
fn a_finding_is_ignored_by_its_cause_and_any_of_its_names() {
    let table = [(None, 0), (Some(WEBHOOK), 0), (Some(TARGET), 0), (Some("guard"), 0), (Some("another"), 1)];
    for (name, left) in table {
        for (cause, left) in [(Cause::NoEndpoints, left), (Cause::Refused, 1)] {
            let ignored = vec![Ignored { cause, name: name.map(String::from) }];
            let request = CheckRequest { cluster: cluster::with_pods(0), ignored, ..request(Via::Host) };
            let report = check(request, &Host::default());
            assert_eq!([findings(&report).len(), results(&report, "configuration").len()], [left; 2], "{name:?}");
        }
    }
}

#[test]
fn a_terminating_pod_is_dialled_only_if_no_other_is_ready() {
    for (terminating, errors) in [(1, 0), (2, 1)] {
        let mut cluster = healthy();
        let endpoints =
            cluster.services.values_mut().flatten().flat_map(|service| service.endpoints.iter_mut().flatten());
        endpoints.rev().take(terminating).for_each(|endpoint| endpoint.terminating = true);
        let dials = [(PODS[1], failed_dial(Symptom::SynReset))].into();
        let host = Host { dials, relays: [("guard-1", relayed(RelayReply::Refused))].into(), ..Host::default() };
        for via in [Via::Host, Via::Apiserver] {
            assert_eq!(
                findings(&check(CheckRequest { cluster: cluster.clone(), ..request(via) }, &host)),
                vec!["error refused"; errors]
            );
        }
    }
}

#[test]
fn a_rule_for_the_apiservers_user_gets_the_verdict_of_run() {
    let host = Host { refused_user: Some(cluster::apiserver().uid), ..Host::default() };
    assert!(findings(&check(request(Via::Host), &host)).contains(&"error no_route".into()));
}

#[test]
fn calicos_ebpf_mode_is_not_told_to_run_kube_proxy() {
    let dials = [(CLUSTER_IP, failed_dial(Symptom::SynSilent))].into();
    let host = Host { has_no_service_rule: true, device: Some("bpfin.cali"), dials, ..Host::default() };
    let report = check(request(Via::Host), &host);
    assert_eq!(findings(&report), ["error syn_unanswered"]);
    assert_says(&report["findings"][0], "fix", "calico-node");
}

#[test]
fn a_network_policy_is_no_suspect_for_a_pod_on_this_host() {
    let mut cluster = healthy();
    let deny_all = NetworkPolicy { name: "deny-all".into(), pods: Selector::default(), ingress: Vec::new() };
    cluster.policies.insert("default".into(), vec![deny_all]);
    let host = Host { dials: [(PODS[1], failed_dial(Symptom::SynSilent))].into(), ..Host::default() };
    for (node, is_suspect) in [("cp-1", true), ("worker", false)] {
        let report = check(CheckRequest { cluster: cluster.clone(), node: node.into(), ..request(Via::Host) }, &host);
        assert_eq!(report["findings"].to_string().contains("deny-all"), is_suspect, "{report}");
    }
}

#[test]
fn before_kubernetes_1_28_a_few_rejections_among_answers_may_be_cancelled_calls() {
    for (minor, rejected, errors) in [(27, 2, 0), (27, 60, 1), (28, 2, 1)] {
        let mut request =
            CheckRequest { counters: Some(Ok(counters(ApiserverCounts::default()))), ..request(Via::Apiserver) };
        request.cluster.minor_version = Some(minor);
        let host = Host { counts: ApiserverCounts { calls: 100, rejected, admitted_unchecked: 0 }, ..Host::default() };
        assert_eq!(findings(&check(request, &host)).len(), errors, "1.{minor}, {rejected} rejected");
    }
}

#[test]
fn behind_a_tunnel_the_fix_admits_its_agents_and_names_no_firewall_rule_of_the_cloud() {
    for (tunnel, words) in [(None, "gcloud"), (Some(TunnelKind::Grpc), "konnectivity-agent")] {
        let mut request = request(Via::Apiserver);
        request.cluster.provider = Some(Provider::Gke);
        let filtered = Relayed { other_port: Some(8080), tunnel, ..relayed(RelayReply::DialTimedOut) };
        let report = check(request, &Host { relays: [("guard-0", filtered)].into(), ..Host::default() });
        assert_says(&report["findings"][0], "fix", words);
        assert_eq!(report.to_string().contains("gcloud"), tunnel.is_none());
    }
}

#[test]
fn an_error_is_announced_early_unless_it_is_ignored_or_may_be_withdrawn() {
    let table = [
        (RelayReply::Refused, None, Some(Cause::Refused)),
        (RelayReply::Refused, Some(Cause::Refused), None),
        (RelayReply::HungUp, None, None),
        (RelayReply::Answered(404), None, None),
    ];
    for (reply, ignored, expected) in table {
        let ignored = Vec::from_iter(ignored.map(|cause| Ignored { cause, name: None }));
        let host = Host { relays: [("guard-0", relayed(reply))].into(), ..Host::default() };
        let announced = std::cell::Cell::new(None);
        let announce = |diagnosis: Diagnosis| announced.set(Some(diagnosis.cause));
        let request = CheckRequest { ignored, ..request(Via::Apiserver) };
        futures_executor::block_on(diagnose::check::run(request, &host, &host, &announce));
        assert_eq!(announced.get(), expected);
    }
}

#[test]
fn the_real_call_is_made_however_soon_a_handshake_fails() {
    let host = Host { relays: [("guard-0", relayed(RelayReply::Refused))].into(), ..Host::default() };
    let mut cluster = healthy();
    cluster.webhooks[0].uid = Some("read from the API".into());
    let report = check(CheckRequest { cluster, makes_calls: true, ..request(Via::Apiserver) }, &host);
    assert_eq!((findings(&report), host.calls_made.get()), (vec!["error refused".into()], 1));
}
