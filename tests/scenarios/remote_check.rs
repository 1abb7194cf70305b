//! `hookwatch check`, run by an ordinary user from a machine that reaches only the API.

use std::{net::SocketAddr, os::unix::fs::PermissionsExt, process::Command};

use hookwatch_lab::{
    Cluster, Daemon, Event, Family, Fault, Hook, Net,
    api::TOKEN,
    cluster::{ProxyMode, kubeconfig},
    hook::{Ask, Behaviour, Tls},
    laptop::{Laptop, SERVER},
    net::{filter, unfilter},
    netns::output,
    program, source,
    tunnel::egress_flag,
};
use serde_json::{Value, json};

/// A webhook on Go with two replicas. The second lasts as long as the result.
fn deploy(cluster: &Cluster, overrides: &Value) -> (Hook, Daemon) {
    let hook = Hook::deploy_with(cluster, Family::V4, Tls::GO, overrides);
    let second = hook.serve(cluster, SocketAddr::new(Family::V4.pod(11), hook.backend.port()));
    hook.set_endpoints(cluster, &[10, 11]);
    [10, 11].into_iter().for_each(|number| hook.add_ready_pod(number));
    (hook, second)
}

#[track_caller]
fn the_only((status, mut findings): (i32, Vec<Event>), expected: i32, cause: &str) -> Event {
    assert_eq!((status, findings.len()), (expected, 1), "{findings:#?}");
    findings.remove(0).expect(cause)
}

#[test]
fn a_healthy_cluster_has_no_finding_and_a_filtered_port_has_one() {
    let cluster = Cluster::start_with(Net::create(), ProxyMode::Nftables, |apiserver| {
        _ = apiserver.arg("--version=v1.34.3-gke.100")
    });
    let (laptop, (hook, _second)) = (Laptop::join(&cluster.net, &cluster.authority), deploy(&cluster, &json!({})));
    // A name that only the control plane's network knows.
    let by_url = Hook::service(&cluster, Family::V4, Tls::GO);
    by_url.register(&cluster, &json!({"clientConfig": {"url": "https://private.lab.test"}}));
    let writes = || {
        Vec::from_iter(
            cluster
                .api
                .get("/metrics")
                .body
                .lines()
                .filter(|line| line.starts_with("apiserver_request_total") && line.contains("POST"))
                .map(String::from),
        )
    };
    let before = writes();
    let (status, text) = laptop.check_text(&["--strict", "--no-call"]);
    println!("{text}");
    assert!(
        status == 0
            && text.contains("Checked through the apiserver")
            && text.contains("only pods")
            && !text.contains("reaches it")
    );
    assert_eq!(laptop.check_text(&["--verbose", "--no-call"]).1.matches("the apiserver reaches it").count(), 2);
    assert_eq!(writes(), before);
    assert_eq!(laptop.check(&["--via=host", "--no-call"]).0, 1);
    // In the lab, nobody knows that name.
    assert_eq!(the_only(laptop.check(&[]), 1, "unknown")["webhooks"][0]["name"], by_url.webhook());
    by_url.remove();

    filter(&cluster.net.router, "forward", "iifname host tcp dport != { 443, 10250 } drop");
    let finding = the_only(laptop.check(&[]), 1, "syn_unanswered");
    assert!(
        finding["service"] == hook.target() && finding.text("summary").contains("port 8443 is filtered"),
        "{finding}"
    );
    assert!(finding.text("fix").contains("GKE firewall rule") && finding.text("fix").contains("tcp:8443"), "{finding}");
}

#[test]
fn each_fault_behind_the_control_plane_gives_one_finding() {
    let mut cluster = Cluster::start();
    let laptop = Laptop::join(&cluster.net, &cluster.authority);
    let [mut closed, mut plain, mut frozen, mut small, _healthy] = [(); 5].map(|()| deploy(&cluster, &json!({})));
    drop(closed.1);
    closed.0.server = None;
    plain.0.behave(Behaviour::PlainHttp);
    plain.0.restart(&cluster);
    Fault::FrozenWebhook.stage(&mut cluster, &mut frozen.0);
    Fault::Mtu.stage(&mut cluster, &mut small.0);
    let (status, findings) = laptop.check(&[]);
    let mut found =
        Vec::from_iter(findings.iter().map(|finding| (finding.text("service").to_owned(), finding.text("cause"))));
    found.sort();
    let expected =
        [(&closed.0, "refused"), (&plain.0, "not_tls"), (&frozen.0, "tls_stalled"), (&small.0, "mtu_blackhole")];
    assert_eq!((status, found), (1, expected.map(|(hook, cause)| (hook.target(), cause)).into()));

    unfilter(&cluster.net.router);
    filter(&cluster.net.router, "forward", "drop");
    let (status, text) = laptop.check_text(&["--verbose"]);
    println!("{text}");
    assert!(
        status == 1
            && text.contains("Errors: 1.")
            && text.contains("pod network is dead")
            && text.contains("tests done")
    );
    assert!(text.contains("EKS the node security group") && text.matches(".example.com (validating").count() == 5);
}

#[test]
fn the_first_error_is_told_while_a_frozen_pod_is_still_awaited() {
    let mut cluster = Cluster::start();
    let laptop = Laptop::join(&cluster.net, &cluster.authority);
    let [filtered, mut frozen] = [(); 2].map(|()| deploy(&cluster, &json!({})));
    filter(&cluster.net.router, "forward", &format!("tcp dport {} drop", filtered.0.backend.port()));
    Fault::FrozenWebhook.stage(&mut cluster, &mut frozen.0);
    let (status, text) = laptop.check_text(&[]);
    let first = format!("found so far: syn_unanswered at {}", filtered.0.target());
    assert!(status == 1 && text.contains(&first) && text.contains("tls_stalled"), "{text}");
}

/// Each request for `pods/proxy` waits for another webhook, and so do the dials to a healthy pod.
#[test]
fn a_pod_is_not_called_silent_while_the_apiserver_is_slow_to_dial_it() {
    let cluster = Cluster::shared();
    let (laptop, (healthy, _second)) = (Laptop::join(&cluster.net, &cluster.authority), deploy(&cluster, &json!({})));
    let rules =
        json!([{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CONNECT"], "resources": ["pods/proxy"]}]);
    let overrides = json!({"rules": rules, "objectSelector": {}, "failurePolicy": "Ignore", "timeoutSeconds": 6});
    let hanging = Hook::deploy_with(&cluster, Family::V4, Tls::GO, &overrides);
    hanging.behave(Behaviour::Hang);
    let (_, findings) = laptop.check(&[]);
    assert!(findings.iter().all(|finding| finding["service"] != healthy.target()), "{findings:#?}");
    assert!(findings.iter().any(|it| it["severity"] == "error" && it["service"] == hanging.target()), "{findings:#?}");
}

#[test]
fn a_failed_tunnel_is_one_finding() {
    for protocol in ["HTTPConnect", "GRPC"] {
        let net = Net::create();
        let flag = egress_flag(
            net.folder(),
            &json!({"proxyProtocol": protocol, "transport": {"uds": {"udsName": net.fresh("tunnel")}}}),
        );
        let cluster = Cluster::start_with(net, ProxyMode::Nftables, |apiserver| _ = apiserver.arg(flag));
        let _hooks = [(); 2].map(|()| deploy(&cluster, &json!({})));
        let finding = the_only(Laptop::join(&cluster.net, &cluster.authority).check(&[]), 1, "tunnel_failed");
        assert_eq!(finding["webhooks"].as_array().unwrap().len(), 2);
    }
}

#[test]
fn a_webhook_that_fails_open_unnoticed_is_found_by_the_apiservers_counters() {
    let cluster = Cluster::shared();
    let (laptop, (hook, _second)) =
        (Laptop::join(&cluster.net, &cluster.authority), deploy(&cluster, &json!({"failurePolicy": "Ignore"})));
    hook.call();
    hook.behave(Behaviour::Deny);
    assert!(!hook.caller()(Ask::default()).is_ok());
    assert_eq!(laptop.check(&["--strict"]).0, 0, "a denial is no failure");
    hook.behave(Behaviour::Error500);
    let callers = hookwatch_lab::callers::Callers::start(&hook, 1, Ask::default());
    let finding = the_only(laptop.check(&[]), 1, "bad_response");
    let counters = finding.evidence("counters");
    assert!(counters["admitted_unchecked"].as_u64() > Some(0) && counters["rejected"] == 0, "{finding}");
    callers.stop();
    let (status, text) = laptop.check_text(&["--strict", "--no-call"]);
    assert!(status == 0 && text.contains("failed earlier"), "{text}");
    the_only(laptop.check(&[]), 1, "bad_response");
}

#[test]
fn the_shipped_role_is_enough_and_a_missing_permission_is_named() {
    let cluster = Cluster::shared();
    let (laptop, _hook) = (Laptop::join(&cluster.net, &cluster.authority), deploy(&cluster, &json!({})));
    let kubectl = |line: &str| output(cluster.kubectl().args(line.split(' ')));
    let role = std::fs::read_to_string(source("deploy/check-role.yaml")).unwrap();
    kubectl("create serviceaccount checker");
    kubectl("create clusterrolebinding checker --clusterrole=hookwatch-check --serviceaccount=default:checker");
    laptop.set_kubeconfig(&kubeconfig(SERVER, &cluster.authority, kubectl("create token checker").trim()));
    for (left_out, expected, words) in [
        ("nothing at all", 0, "Errors: 0"),
        ("pods/proxy", 0, "may not get pods/proxy"),
        ("pods/portforward", 0, "may not get and create pods/portforward"),
        ("/metrics", 0, "may not get /metrics"),
        ("endpointslices", 0, "may not list endpointslices"),
        ("services, pods", 0, "may not list services"),
        ("webhookconfigurations", 2, "may not list mutatingwebhookconfigurations"),
    ] {
        let kept =
            String::from_iter(role.lines().filter(|line| !line.contains(left_out)).map(|line| format!("{line}\n")));
        output(cluster.kubectl().args(["apply", "-f"]).arg(cluster.net.write("role.yaml", kept)));
        let (status, text) = laptop.check_text(&["--strict"]);
        // The role has no right to write.
        let of_the_call = "call of guard-1.example.com: these credentials may not make such a request";
        assert!(left_out != "nothing at all" || text.contains(of_the_call), "{text}");
        let text = text.replace(of_the_call, "");
        assert!(
            status == expected && text.contains(words) && text.contains("may not") != words.starts_with("Errors"),
            "{left_out}: {text}"
        );
    }
}

#[test]
fn it_finds_credentials_as_kubectl_does_and_runs_as_its_plugin() {
    let cluster = Cluster::shared();
    let laptop = Laptop::join(&cluster.net, &cluster.authority);
    let credential =
        json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": TOKEN}});
    let script = laptop.home.join(".kube/login");
    std::fs::write(&script, format!("#!/bin/sh\necho '{credential}'\n")).unwrap();
    std::fs::set_permissions(script, std::fs::Permissions::from_mode(0o755)).unwrap();
    let mut config: Value = serde_json::from_str(&kubeconfig(SERVER, &cluster.authority, "TOP-SECRET")).unwrap();
    for (name, command) in [("cloud", "./login"), ("broken", "./absent")] {
        let exec =
            json!({"apiVersion": "client.authentication.k8s.io/v1", "command": command, "interactiveMode": "Never"});
        config["users"].as_array_mut().unwrap().push(json!({"name": name, "user": {"exec": exec}}));
        config["contexts"]
            .as_array_mut()
            .unwrap()
            .push(json!({"name": name, "context": {"cluster": "lab", "user": name}}));
    }
    laptop.set_kubeconfig(&config.to_string());
    for (flag, expected, words) in [
        ("--context=cloud", 0, "Checked through the apiserver"),
        ("--context=lab", 1, "does not accept the credentials"),
        ("--context=broken", 2, "absent is missing"),
        ("--context=prod", 2, "no context prod; it has: lab, cloud, broken"),
    ] {
        let (status, text) = laptop.check_text(&[flag]);
        assert!(status == expected && text.contains(words) && !text.contains("TOP-SECRET"), "{flag}: {text}");
    }

    output(Command::new("cp").arg(program("kubectl")).arg(laptop.home.join("bin")));
    std::os::unix::fs::symlink("hookwatch", laptop.home.join("bin/kubectl-hookwatch")).unwrap();
    assert!(
        output(&mut laptop.command(&["kubectl", "hookwatch", "check", "--context=cloud"]))
            .contains(r#""via":"apiserver""#)
    );
    assert!(
        output(&mut laptop.command(&["kubectl", "hookwatch", "check", "--help"]))
            .contains("Usage: kubectl hookwatch check")
    );

    std::fs::remove_file(laptop.home.join(".kube/config")).unwrap();
    let (status, text) = laptop.check_text(&[]);
    assert!(status == 2 && text.contains("no kubeconfig"), "{text}");
    let on_the_master = output(&mut hookwatch_lab::agent::Place::new(&cluster.net).command(&["check", "-o", "text"]));
    assert!(hookwatch_lab::unwrapped(&on_the_master).contains("no webhook was checked"), "{on_the_master}");
}
