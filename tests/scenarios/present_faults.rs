//! What is said is true now, and real calls outrank hookwatch's own tests.

use hookwatch_lab::{
    Agent, Cluster, Family, Hook, Net,
    agent::{self, Place},
    cluster::ProxyMode,
    hook::{Behaviour, MUTATING, SERVICES, SLICES, Tls, VALIDATING},
    laptop::Laptop,
    until, unwrapped,
};
use serde_json::{Value, json};

use crate::workarounds::{verdict_on_a_call, watched_cluster, write_passes};

#[test]
fn a_service_that_is_put_back_ends_its_verdict_with_no_call() {
    let (cluster, agent) = watched_cluster();
    let hook = Hook::go(&cluster);
    let path = format!("{SERVICES}/{}", hook.name);
    let spec = cluster.api.get(&path).json()["spec"].take();
    cluster.api.delete(&path);
    agent.first(|event| event.is("risk") && event["cause"] == "service_missing");
    verdict_on_a_call(&agent, &hook).expect("service_missing");

    cluster.api.create(SERVICES, &json!({"metadata": {"name": hook.name}, "spec": spec}));
    assert_eq!(agent.first(|event| event.is("incident_closed"))["ended_by"], "repair");
    let (status, postmortem) = (unwrapped(&agent.place.text(&["status"])), agent.place.incidents(&[]).remove(0));
    assert!(status.contains("ended") && !status.contains("does not exist") && !status.contains(" delete "), "{status}");
    assert!(postmortem["verdicts"][0]["workaround"].is_null(), "{postmortem}");
}

#[test]
fn with_aggregator_routing_a_terminating_endpoint_is_none() {
    let cluster = Cluster::start_with(Net::create(), ProxyMode::Nftables, |apiserver| {
        apiserver.arg("--enable-aggregator-routing");
    });
    let hook = Hook::go(&cluster);
    let conditions = json!({"ready": false, "serving": true, "terminating": true});
    let endpoints = json!({"endpoints": [{"addresses": [hook.backend.ip()], "conditions": conditions}]});
    cluster.api.patch(&format!("{SLICES}/{}", hook.name), &endpoints);
    until("writes to fail", || !write_passes(&hook));

    let on_the_master = agent::check(&mut Place::new(&cluster.net).command(&["check", &cluster.kubeconfig_flag()]));
    let on_a_laptop = Laptop::join(&cluster.net, &cluster.authority).check(&["--ignore=single_replica"]);
    for (status, findings) in [on_the_master, on_a_laptop] {
        assert_eq!((status, findings[0].text("cause")), (1, "no_endpoints"));
    }
}

#[test]
fn a_request_that_runs_out_of_time_was_rejected_though_each_webhook_fails_open() {
    let (cluster, agent) = watched_cluster();
    let hooks = [(); 2].map(|()| Hook::service(&cluster, Family::V4, Tls::GO));
    let entry = |number: usize| {
        let selector = json!({"matchLabels": {"hook": hooks[0].name}});
        let settings = json!({"name": format!("w{number}.example.com"), "failurePolicy": "Ignore", "timeoutSeconds": 10, "objectSelector": selector});
        hooks[number / 2].entry(&cluster, &settings)
    };
    cluster
        .api
        .create(MUTATING, &json!({"metadata": {"name": "chain"}, "webhooks": Vec::from_iter((0..4).map(entry))}));
    hooks.iter().for_each(|hook| hook.behave(Behaviour::Hang));
    agent.await_names(&hooks[1].target());
    until("a write to time out", || !write_passes(&hooks[0]));

    let verdict = agent.first(|event| event.is("call_failed") && event["outcome"] == "rejected");
    let cost = |incident: &Value| json!([incident["rejected"], incident["admitted_unchecked"]]);
    assert_eq!(Value::from_iter(agent.place.incidents(&[]).iter().map(cost)), json!([[1, 0], [1, 0]]));
    let status = unwrapped(&agent.place.text(&["status"]));
    assert!(status.contains("way out") && !status.contains("was admitted unchecked"), "{status}");
    cluster.responder().during_workaround(&verdict, || until("a write to pass", || write_passes(&hooks[0])));
    // The apiserver's own counter has the last call as failed open, so the two are not to be compared.
    cluster.api.delete(&format!("{MUTATING}/chain"));
}

#[test]
fn the_monitor_believes_calls_over_its_own_tests() {
    let net = Net::create();
    let folder = net.folder().to_owned();
    let cluster = Cluster::start_with(net, ProxyMode::Nftables, |apiserver| {
        let client = hookwatch_lab::pki::Authority::create("clients").issue(&folder, &["apiserver".into()], |_| {});
        let user = json!({"name": "*", "user": {"client-certificate": client, "client-key": client}});
        let kubeconfig = folder.join("webhook-kubeconfig");
        std::fs::write(&kubeconfig, json!({"apiVersion": "v1", "kind": "Config", "users": [user]}).to_string())
            .unwrap();
        let plugin = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "WebhookAdmissionConfiguration", "kubeConfigFile": kubeconfig});
        let plugins = json!([{"name": "ValidatingAdmissionWebhook", "configuration": plugin}]);
        let admission =
            json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration", "plugins": plugins});
        std::fs::write(folder.join("admission"), admission.to_string()).unwrap();
        apiserver.arg(format!("--admission-control-config-file={}", folder.join("admission").display()));
    });
    let [mut demanding, hanging, unreadable] = [(); 3].map(|()| Hook::go(&cluster));
    [&demanding, &hanging, &unreadable].iter().for_each(|hook| hook.add_ready_pod(10));
    demanding.behave(Behaviour::RequireClientCertificate);
    demanding.restart(&cluster);
    hanging.behave(Behaviour::HangOnAnyRequest);
    let mut entry = unreadable.entry(&cluster, &json!({}));
    entry["clientConfig"]["caBundle"] = "Cg==".into();
    cluster.api.patch(&format!("{VALIDATING}/{}", unreadable.name), &json!({"webhooks": [entry]}));

    let monitor: Agent = Place::new(&cluster.net).start_monitor(&[&cluster.kubeconfig_flag(), "--interval=2s"]);
    let down = |hook: &Hook| monitor.matching(|event| event.is("target_down") && event["target"] == hook.target());
    until("the two that fail to be down", || {
        demanding.call();
        assert!(!write_passes(&unreadable));
        !down(&hanging).is_empty() && !down(&unreadable).is_empty()
    });
    assert_eq!([&down(&hanging)[0]["cause"], &down(&unreadable)[0]["cause"]], ["slow_response", "certificate_invalid"]);
    monitor.await_metric("target_up", &[&demanding.target()], 1);
    assert_eq!(down(&demanding).len(), 0);
    let findings = Laptop::join(&cluster.net, &cluster.authority).check(&[]).1;
    assert!(!findings.iter().any(|it| it["severity"] == "error" && it["target"] == demanding.target()), "{findings:?}");
}
