//! How long `check` takes, and what `monitor` costs.

use std::time::Instant;

use hookwatch_lab::{
    Cluster, Family, Hook, Net,
    agent::{Place, check},
    hook::{Tls, VALIDATING},
    laptop::Laptop,
    net::filter,
    program,
};
use serde_json::{Value, json};

use super::Sample;

/// Each has a server, a Service and a pod of its own.
pub fn with_webhooks(count: usize, overrides: &Value) -> (Cluster, Vec<Hook>) {
    let mut cluster = Cluster::start();
    cluster.proxy = None;
    let deploy = |_| {
        let hook = Hook::service(&cluster, Family::V4, Tls::GO);
        let webhooks = [hook.entry(&cluster, overrides)];
        cluster.api.create(VALIDATING, &json!({"metadata": {"name": hook.name}, "webhooks": webhooks}));
        hook.add_ready_pod(10);
        hook
    };
    let hooks = Vec::from_iter((0..count).map(deploy));
    cluster.start_proxy();
    (cluster, hooks)
}

fn with_100_webhooks() -> (Cluster, Vec<Hook>) {
    with_webhooks(100, &json!({"failurePolicy": "Ignore"}))
}

/// At the default interval, for four rounds, with every webhook in the apiserver's counters.
pub fn monitor() {
    let (cluster, hooks) = with_100_webhooks();
    hooks.iter().for_each(|hook| _ = hook.call());
    let monitor = Place::new(&cluster.net).start_monitor(&[&cluster.kubeconfig_flag()]);
    monitor.await_metric("target_up", &[], 100);
    let (began, before) = (Instant::now(), monitor.daemon.cpu());
    hookwatch_lab::sleep_ms(120_000);
    let percent = 100.0 * (monitor.daemon.cpu() - before).as_secs_f64() / began.elapsed().as_secs_f64();
    let [now, peak] = ["VmRSS", "VmHWM"].map(|name| monitor.daemon.status(name) as f64 / 1024.0);
    println!("a monitor of 100 webhooks: {percent:.2}% of a core, {now:.1} MiB, and {peak:.1} MiB at its peak");
}

pub fn webhooks() {
    let (cluster, _hooks) = with_100_webhooks();
    let laptop = Laptop::join(&cluster.net, &cluster.authority);
    let from_the_master =
        |via| check(&mut Place::new(&cluster.net).command(&["check", via, &cluster.kubeconfig_flag()]));
    for (state, rounds) in [("healthy", 5), ("dead", 1)] {
        let ways: [(&str, &dyn Fn() -> (i32, _)); 3] = [
            ("a laptop", &|| laptop.check(&[])),
            ("a laptop, with no real calls", &|| laptop.check(&["--no-call"])),
            ("the master", &|| from_the_master("--via=host")),
        ];
        for (place, run) in ways {
            let mut findings = Vec::new();
            let once = |_| {
                let began = Instant::now();
                findings = run().1;
                began.elapsed().as_secs_f64()
            };
            let times = Sample((0..rounds).map(once).collect());
            println!("100 {state} webhooks from {place}: {times:.2} s, {} findings", findings.len());
        }
        filter(&cluster.net.router, "forward", "drop");
    }
}

/// Each has 1 GiB of address space.
pub fn files() {
    let net = Net::create();
    let rules = json!([{"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["*"], "resources": ["*"]}]);
    for count in [2000, 20_000, 50_000] {
        let webhook = |n| json!({"name": format!("w{n}.example.com"), "clientConfig": {"service": {"namespace": "a", "name": format!("s{n}")}}, "rules": rules});
        let json =
            json!({"kind": "ValidatingWebhookConfiguration", "webhooks": Vec::from_iter((0..count).map(webhook))})
                .to_string();
        for (format, content) in [("JSON", json.clone()), ("YAML", format!("---\n{json}"))] {
            let (file, mut command) = (net.write("large", &content), net.host.command("prlimit"));
            command.arg("--as=1073741824").arg(program("hookwatch")).args(["check", "--no-dial", "--from"]).arg(file);
            let began = Instant::now();
            let status = command.stdout(std::process::Stdio::null()).status().unwrap();
            println!(
                "{count} webhooks with two risks each, {:.1} MB of {format}: {:.2} s, {status}",
                content.len() as f64 / 1e6,
                began.elapsed().as_secs_f64()
            );
        }
    }
    let service =
        json!({"kind": "Service", "metadata": {"name": "a", "namespace": "b"}, "spec": {"ports": [{"port": 443}]}});
    let repeated = |item: String| format!("[{}{service}]", item.repeat(60_000_000 / item.len()));
    let lists = [
        ("one small Service, repeated", repeated(format!("{service},"))),
        ("numbers", repeated("1,".into())),
        ("different Services, as kubectl prints them", dump_of_services(60_000_000)),
    ];
    for (what, list) in lists {
        let file = net.write("list", list);
        let (seconds, peak) =
            super::history::measure(Place::new(&net).command(&["check", "--no-dial", "--from"]).arg(file));
        println!("a JSON list with 60 MB of {what}: {seconds:.2} s, {peak:.0} MiB");
    }
}

fn dump_of_services(bytes: usize) -> String {
    let service = |number: usize| {
        let labels =
            json!({"app.kubernetes.io/name": format!("app-{number:06}"), "app.kubernetes.io/instance": "shop"});
        let metadata = json!({"name": format!("app-{number:06}"), "namespace": "shop", "labels": labels, "creationTimestamp": "2026-01-01T00:00:00Z", "uid": format!("{number:036}")});
        let ports = json!([{"name": "https", "port": 443, "protocol": "TCP", "targetPort": 8443}]);
        let spec = json!({"clusterIP": "10.96.0.9", "clusterIPs": ["10.96.0.9"], "ipFamilies": ["IPv4"], "ports": ports, "selector": labels, "type": "ClusterIP"});
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec, "status": {"loadBalancer": {}}})
    };
    // kubectl indents by four spaces, and serde_json by two.
    let list = |count| {
        let list = json!({"apiVersion": "v1", "items": Vec::from_iter((0..count).map(service)), "kind": "List"});
        format!("{list:#}").replace("  ", "    ")
    };
    list(bytes / (list(100).len() / 100))
}
