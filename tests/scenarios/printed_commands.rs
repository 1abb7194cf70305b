//! A printed command acts on the cluster that was read, and touches only what is broken.

use hookwatch_lab::{
    Agent, Cluster, Family, Hook,
    agent::{self, Place},
    api::TOKEN,
    cluster::kubeconfig,
    hook::{SERVICES, Tls, VALIDATING},
    netns::output,
    pki::Authority,
    responder::Responder,
    until,
};
use serde_json::{Value, json};

use crate::workarounds::{verdict_on_a_call, write_passes};

/// The context `lab` is the cluster. The current context is another, where nothing listens.
fn kubeconfig_at_staging(authority: &Authority) -> String {
    let mut config: Value = serde_json::from_str(&kubeconfig("https://127.0.0.1:6443", authority, TOKEN)).unwrap();
    let staging = json!({"name": "staging", "cluster": {"server": "https://127.0.0.1:1"}});
    config["clusters"].as_array_mut().unwrap().push(staging);
    let staging = json!({"name": "staging", "context": {"cluster": "staging", "user": "lab"}});
    config["contexts"].as_array_mut().unwrap().push(staging);
    config["current-context"] = "staging".into();
    config.to_string()
}

/// Each `kubectl` command anywhere in some JSON.
fn commands_in(value: &Value) -> Vec<String> {
    match value {
        Value::String(text) => {
            let pieces = text.split('`').flat_map(|piece| piece.split(" && ")).flat_map(|piece| piece.split("; "));
            pieces.filter(|piece| piece.starts_with("kubectl ")).map(String::from).collect()
        }
        Value::Array(items) => items.iter().flat_map(commands_in).collect(),
        Value::Object(members) => members.values().flat_map(commands_in).collect(),
        _ => Vec::new(),
    }
}

#[test]
fn every_command_names_the_cluster_that_was_read() {
    let cluster = Cluster::shared();
    let (net, hook) = (&cluster.net, Hook::go(&cluster));
    let shells = net.write("both", kubeconfig_at_staging(&cluster.authority));
    let key = "the-readers-key-of-the-lab";
    let secret = json!({"metadata": {"name": "hookwatch-reader"}, "stringData": {"key": key}});
    cluster.api.create("/api/v1/namespaces/kube-system/secrets", &secret);
    let key = format!("--reader-key={}", net.write("key", key).display());
    let agent = Place::as_in_the_readme(net).start(&[&cluster.kubeconfig_flag(), &key, "--listen=0.0.0.0:9447"]);
    let monitor = Place::new(net).start_monitor(&[&format!("--kubeconfig={}", shells.display()), "--context=lab"]);
    hook.set_endpoints(&cluster, &[]);
    let verdict = verdict_on_a_call(&agent, &hook);

    let by_file = format!("kubectl {} ", cluster.kubeconfig_flag().replace('=', " "));
    let by_context = format!("kubectl --kubeconfig {} --context lab ", shells.display());
    let assert_aimed = |printed: &Value, start: &str| {
        let commands = commands_in(printed);
        assert!(
            !commands.is_empty() && commands.iter().all(|command| command.starts_with(start)),
            "{start}: {printed}"
        );
        assert!(commands.iter().all(|command| command.matches("--kubeconfig").count() == 1), "{printed}");
    };
    let down = monitor.first(|event| event.is("target_down"));
    assert_aimed(&verdict.json, &by_file);
    assert_aimed(&agent.place.status(), &by_file);
    assert_aimed(&down.json, &by_context);
    assert_aimed(&monitor.place.status(), &by_context);
    for arguments in [&["check"][..], &["trace", &hook.target()], &["status", "--cluster"], &["incidents", "--cluster"]]
    {
        let printed = |flag: &str| {
            let printed = Place::new(net).command(arguments).arg(flag).env("KUBECONFIG", &shells).output().unwrap();
            serde_json::from_slice::<Value>(&printed.stdout).unwrap_or_else(|_| panic!("{printed:?}"))
        };
        assert_aimed(&printed(&cluster.kubeconfig_flag()), &by_file);
        assert_aimed(&printed("--context=lab"), &by_context);
    }

    let at_staging = Responder { net, kubeconfig: &shells, api: &cluster.api };
    at_staging.prove_workaround(&verdict, || write_passes(&hook));
    at_staging.prove_workaround(&down, || write_passes(&hook));

    println!("a configuration of the same name and content is still another object");
    cluster.api.delete(&format!("{VALIDATING}/{}", hook.name));
    hook.register(&cluster, &json!({"timeoutSeconds": 2}));
    assert!(!at_staging.try_command(verdict["workaround"]["command"].as_str().unwrap()).status.success());
}

#[test]
fn no_advice_removes_or_weakens_a_healthy_webhook() {
    let cluster = Cluster::shared();
    let [healthy, gone, alone] = [(); 3].map(|()| Hook::service(&cluster, Family::V4, Tls::GO));
    let entries = [&gone, &healthy].map(|hook| hook.entry(&cluster, &json!({})));
    cluster.api.create(VALIDATING, &json!({"metadata": {"name": "shared"}, "webhooks": entries}));
    alone.register(&cluster, &json!({}));
    [&gone, &alone].iter().for_each(|hook| cluster.api.delete(&format!("{SERVICES}/{}", hook.name)));

    let check = || agent::check(&mut Place::new(&cluster.net).command(&["check", &cluster.kubeconfig_flag()])).1;
    let findings = check();
    assert_eq!(findings.len(), 2);
    findings.iter().for_each(|finding| cluster.responder().run_from_fix(finding, "delete"));
    let left =
        output(cluster.kubectl().args(["get", "validatingwebhookconfigurations", "-o=jsonpath={..webhooks[*].name}"]));
    assert_eq!(left, healthy.webhook());
    until("writes to pass", || write_passes(&gone) && write_passes(&alone));

    println!("two webhooks share a server and their requests, and one has a wrong caBundle");
    let agent = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]);
    let mut wrong = healthy.entry(&cluster, &json!({"name": "wrong.example.com"}));
    wrong["clientConfig"]["caBundle"] = Authority::create("another").bundle().into();
    cluster.api.create(VALIDATING, &json!({"metadata": {"name": "wrong"}, "webhooks": [wrong]}));
    agent.await_cached("wrong.example.com");
    until("writes to fail", || !write_passes(&healthy));
    let from_a_call = agent.failed_call("wrong.example.com");
    for verdict in check().into_iter().chain([from_a_call]) {
        let verdict = verdict.expect("certificate_invalid");
        assert!(!verdict["workaround"].to_string().contains(&healthy.webhook()), "{verdict}");
        cluster.responder().prove_workaround(&verdict, || write_passes(&healthy));
    }
}
