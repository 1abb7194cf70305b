//! Outages for which the usual advice of their cause would not help. Where the lab can, it follows the fix.

use hookwatch_lab::{
    Agent, Cluster, Family, Hook, Net,
    agent::{self, Place},
    cluster::ProxyMode,
    hook::{Ask, Behaviour, PODS, SERVICES, SLICES, Tls, VALIDATING},
    laptop::Laptop,
    net::{filter, unfilter},
    overlay::Overlay,
    pki::Authority,
    tunnel::{Tunnel, TunnelMode},
    until,
};
use serde_json::json;

use crate::workarounds::{verdict_on_a_call, watched_cluster, write_passes};

#[test]
fn what_kubectl_describe_shows_of_the_pod_changes_the_advice() {
    let (cluster, agent) = watched_cluster();
    let ready = |hook: &Hook| hook.ready_status(10);

    println!("a terminating pod exits in a call");
    let mut hook = Hook::deploy_with(&cluster, Family::V4, Tls::GO, &json!({"timeoutSeconds": 30}));
    hook.add_pod_with(10, &ready(&hook), |pod| pod["spec"]["nodeName"] = "worker-10".into());
    hook.call();
    let call = hook.start_call(Ask::sleep(20_000));
    until("the call to arrive", || hook.server.as_ref().unwrap().log().contains("sleeping"));
    cluster.api.delete(&format!("{PODS}/{}-10", hook.name));
    agent.await_cached(r#""is_terminating":true"#);
    hook.server = None;
    assert!(!call.join().unwrap().is_ok());
    let verdict = agent.failed_call(&hook.webhook()).expect("reset");
    verdict.assert_why("no_draining", &["was terminating"]);
    verdict.assert_says("fix", "drain");
    verdict.assert_never_says("crashed");

    println!("a pod that is seconds old does not listen yet");
    let mut hook = Hook::go(&cluster);
    hook.server = None;
    hook.add_pod(10, &json!({"phase": "Running", "conditions": ready(&hook)["conditions"]}));
    let verdict = verdict_on_a_call(&agent, &hook).expect("refused");
    verdict.assert_says("summary", "is starting");
    assert!(verdict.text("fix").starts_with("Wait"), "{verdict}");
    hook.restart(&cluster);
    hook.call();

    println!("a sidecar answers with the mesh's certificate");
    let mut hook = Hook::go(&cluster);
    let mesh = Authority::create("mesh").issue(cluster.net.folder(), &["workload.cluster.local".into()], |_| {});
    let own = std::mem::replace(&mut hook.certificate, mesh);
    hook.restart(&cluster);
    hook.add_pod_with(10, &ready(&hook), |pod| {
        pod["spec"]["containers"].as_array_mut().unwrap().push(json!({"name": "istio-proxy", "image": "proxy"}));
    });
    let verdict = verdict_on_a_call(&agent, &hook).expect("certificate_invalid");
    verdict.assert_why("sidecar", &["sidecar istio-proxy"]);
    verdict.assert_says("fix", &format!("excludeInboundPorts: \"{}\"", hook.backend.port()));
    verdict.assert_never_says("Issue it with");
    hook.certificate = own;
    hook.restart(&cluster);
    hook.call();

    println!("the Service leads to the metrics port");
    let hook = Hook::go(&cluster);
    let mut metrics = Hook::service(&cluster, Family::V4, Tls::GO);
    metrics.behave(Behaviour::PlainHttp);
    metrics.restart(&cluster);
    let (right, wrong) = (hook.backend.port(), metrics.backend.port());
    let ports = json!([{"name": "metrics", "containerPort": wrong}, {"name": "webhook", "containerPort": right}]);
    hook.add_pod_with(10, &ready(&hook), |pod| pod["spec"]["containers"][0]["ports"] = ports);
    let lead_to = |port: u16| {
        cluster.api.patch(&format!("{SLICES}/{}", hook.name), &json!({"ports": [{"name": "https", "port": port}]}));
        until("kube-proxy to follow", || cluster.rules().contains(&hook.backend.to_string()) == (port == right));
    };
    lead_to(wrong);
    verdict_on_a_call(&agent, &hook).expect("not_tls").assert_says("fix", &format!("targetPort {right}"));
    lead_to(right);
    hook.call();
}

#[test]
fn each_way_for_a_handshake_to_fail_has_its_own_words() {
    let (cluster, agent) = watched_cluster();
    let table = [
        (Behaviour::OnlyOldTls, "no TLS version", "TLS 1.2 or 1.3"),
        (Behaviour::LoseTheCertificate, "internal error", "issued and mounted"),
        (Behaviour::RequireClientCertificate, "demands a client certificate", "--admission-control-config-file"),
    ];
    for (behaviour, summary, fix) in table {
        let mut hook = Hook::go(&cluster);
        hook.behave(behaviour);
        hook.restart(&cluster);
        let (_, findings) = agent::check(&mut agent.place.command(&["check", &cluster.kubeconfig_flag()]));
        // In TLS 1.3 the alert may lose the race with the server's close.
        let is_exact =
            |event: &hookwatch_lab::Event| event["target"] == hook.target() && event.text("summary").contains(summary);
        until("the server's alert", || !write_passes(&hook) && !agent.matching(is_exact).is_empty());
        for verdict in [agent.first(is_exact), findings[0].clone()] {
            verdict.expect("tls_failed").assert_says("fix", fix);
        }
        hook.behave(Behaviour::Answer);
        hook.restart(&cluster);
        hook.call();
        hook.remove();
    }

    println!("nothing has filled in the caBundle");
    let hook = Hook::service(&cluster, Family::V4, Tls::GO);
    hook.register(&cluster, &json!({"clientConfig": {"service": {"namespace": "default", "name": hook.name}}}));
    let verdict = verdict_on_a_call(&agent, &hook).expect("certificate_invalid");
    verdict.assert_says("summary", "the caBundle is empty");
    cluster.api.patch(&format!("{VALIDATING}/{}", hook.name), &json!({"webhooks": [hook.entry(&cluster, &json!({}))]}));
    until("a write to pass", || write_passes(&hook));
}

#[test]
fn a_selector_that_also_matches_the_pod_of_another_workload() {
    let (cluster, agent) = watched_cluster();
    let hook = Hook::go(&cluster);
    for (number, owner) in [(10, "webhook"), (11, "controller")] {
        hook.add_pod_with(number, &hook.ready_status(number), |pod| {
            let reference = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": owner, "uid": owner});
            pod["metadata"]["ownerReferences"] = json!([reference]);
            pod["metadata"]["labels"]["role"] = owner.into();
            pod["spec"]["nodeName"] = "cp".into();
            if owner == "webhook" {
                pod["spec"]["containers"][0]["ports"] = json!([{"containerPort": hook.backend.port()}]);
            }
        });
    }
    hook.set_endpoints(&cluster, &[11]);
    let verdict = verdict_on_a_call(&agent, &hook).expect("refused");
    verdict.assert_why("wrong_selector", &["is part of statefulset/controller"]);
    verdict.assert_says("fix", r#"{"role":"webhook"}"#);

    let _endpoints =
        hookwatch_lab::cluster::controllers(&cluster.net, &cluster.kubeconfig, &cluster.authority, "endpointslice");
    cluster.api.patch(&format!("{SERVICES}/{}", hook.name), &json!({"spec": {"selector": {"role": "webhook"}}}));
    cluster.api.delete(&format!("{SLICES}/{}", hook.name));
    cluster
        .api
        .patch(&format!("{PODS}/{}-10/status", hook.name), &json!({"status": {"podIPs": [{"ip": hook.backend.ip()}]}}));
    until("a write to pass", || write_passes(&hook));
}

#[test]
fn overlay_faults_that_no_firewall_rule_mends() {
    let net = Net::create();
    Overlay::Vxlan.lay(&net);
    let cluster = Cluster::start_with(net, ProxyMode::Nftables, |_| {});
    let (net, flag) = (&cluster.net, cluster.kubeconfig_flag());
    let (agent, probing) = (Agent::start(net, &[&flag]), Agent::start(net, &[&flag, "--probe"]));
    let check = || agent::check(&mut Place::new(net).command(&["check", &flag])).1.remove(0);

    // Today's kernels no longer have that fault, so the worker drops what the master has translated.
    println!("translated packets are lost in the tunnel");
    let hook = Hook::go(&cluster);
    filter(&net.host, "postrouting", "ct status dnat ip dscp set cs1");
    filter(&net.pod, "input", "ip dscp cs1 tcp flags syn drop");
    let ethtool = "`ethtool -K flannel.1 tx-checksum-ip-generic off`";
    verdict_on_a_call(&agent, &hook).expect("syn_unanswered").assert_says("fix", ethtool);
    for verdict in [check(), probing.first(|event| event.text("summary").contains("checksum offload"))] {
        verdict.assert_says("fix", ethtool);
        verdict.assert_never_says("Allow UDP");
    }
    [&net.host, &net.pod].into_iter().for_each(unfilter);
    hook.remove();

    println!("the tunnel's device is deleted under a pooled connection");
    let hook = Hook::go(&cluster);
    hook.call();
    net.host.sh("ip link del flannel.1");
    let verdict = verdict_on_a_call(&agent, &hook).expect("no_route");
    verdict.assert_says("summary", "flannel.1");
    verdict.assert_says("fix", "Restart the CNI's agent on this host");
    hook.remove();

    println!("no CNI has ever run on this master");
    let (hook, late) = (Hook::go(&cluster), Agent::start(net, &[&flag]));
    net.router.sh("ip route add blackhole 10.244.0.0/16");
    for verdict in [verdict_on_a_call(&late, &hook), check()] {
        verdict.expect("syn_unanswered").assert_says("fix", "no CNI runs on this host");
    }
    Overlay::Vxlan.join_the_master(net);
    until("a write to pass", || write_passes(&hook));
}

#[test]
fn a_network_policy_that_rejects_with_icmp() {
    let (cluster, agent) = watched_cluster();
    let hook = Hook::go(&cluster);
    hook.add_ready_pod(10);
    let policy = json!({"metadata": {"name": "deny"}, "spec": {"podSelector": {}, "policyTypes": ["Ingress"]}});
    cluster.api.create("/apis/networking.k8s.io/v1/namespaces/default/networkpolicies", &policy);
    filter(&cluster.net.router, "forward", &format!("tcp dport {} reject", hook.backend.port()));
    let from_a_laptop = Laptop::join(&cluster.net, &cluster.authority).check(&["--ignore=single_replica"]).1.remove(0);
    for verdict in [verdict_on_a_call(&agent, &hook), from_a_laptop] {
        assert!(verdict.text("fix").starts_with("Add an ingress rule to the NetworkPolicy default/deny"), "{verdict}");
        verdict.assert_never_says("nothing listens");
    }
}

#[test]
fn a_control_plane_that_may_not_dial_an_overlay() {
    let (cluster, tunnel) = Tunnel::with_a_cluster("GRPC");
    let (agent, hook) = (Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]), Hook::go(&cluster));
    hook.add_ready_pod(10);
    tunnel.set(TunnelMode::AddressNotAllowed);
    let (status, mut findings) = Laptop::join(&cluster.net, &cluster.authority).check(&["--ignore=single_replica"]);
    assert_eq!(status, 1);
    for verdict in [verdict_on_a_call(&agent, &hook), findings.remove(0)] {
        verdict.assert_says("fix", "hostNetwork");
        assert_ne!(verdict["cause"], "unknown");
    }
}
