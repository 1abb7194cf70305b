//! What reading a large cluster costs hookwatch and the apiserver.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use hookwatch_lab::{
    Cluster, Daemon,
    agent::Place,
    hook::{self, VALIDATING},
    sleep_ms,
};
use serde_json::{Value, json};

use super::scale::mib;

/// The webhooks lie in a tenth as many namespaces, and each of those has other Services and pods too.
const NAMESPACES: usize = 100;

fn create_all(numbers: Range<usize>, create: impl Fn(usize) + Sync) {
    std::thread::scope(|scope| {
        for first in 0..16 {
            let (own, create) = (numbers.clone().skip(first).step_by(16), &create);
            scope.spawn(move || own.for_each(create));
        }
    });
}

fn grow(cluster: &Cluster, webhooks: Range<usize>) {
    let Cluster { api, authority, .. } = cluster;
    let namespace = |number: usize| format!("team-{}", number / 10 % NAMESPACES);
    let create = |number, prefix: &str, kind: &str, object: Value| {
        api.create(&format!("{prefix}/namespaces/{}/{kind}", namespace(number)), &object);
    };
    let service =
        |name: &str| json!({"metadata": {"name": name}, "spec": {"selector": {"app": name}, "ports": [{"port": 443}]}});
    let pod = |name: &str| json!({"metadata": {"name": name, "labels": {"app": name}}, "spec": {"containers": [{"name": "c", "image": "c"}]}});
    for number in webhooks.clone().step_by(10) {
        api.create("/api/v1/namespaces", &json!({"metadata": {"name": namespace(number)}}));
        create(number, "/api/v1", "serviceaccounts", json!({"metadata": {"name": "default"}}));
    }
    create_all(webhooks, |number| {
        let name = format!("webhook-{number}");
        create(number, "/api/v1", "services", service(&name));
        create(number, "/api/v1", "pods", pod(&name));
        let slice = json!({
            "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}}, "addressType": "IPv4", "ports": [{"port": 1}],
            "endpoints": [{"addresses": ["10.244.1.10"], "targetRef": {"kind": "Pod", "name": name}}],
        });
        create(number, "/apis/discovery.k8s.io/v1", "endpointslices", slice);
        for other in 0..10 {
            let mut headless = service(&format!("other-{number}-{other}"));
            headless["spec"]["clusterIP"] = json!("None");
            create(number, "/api/v1", "services", headless);
        }
        (0..50).for_each(|other| create(number, "/api/v1", "pods", pod(&format!("other-{number}-{other}"))));
        let mut entry = hook::entry(&name, authority, &json!({"failurePolicy": "Ignore"}));
        entry["clientConfig"]["service"]["namespace"] = json!(namespace(number));
        api.create(VALIDATING, &json!({"metadata": {"name": name}, "webhooks": [entry]}));
    });
}

fn connections(cluster: &Cluster, process: &Daemon) -> usize {
    let sockets = cluster.net.host.sh("ss -Htnp state established dport = :6443");
    sockets.matches(&format!("pid={},", process.pid())).count()
}

/// The apiserver's seconds of CPU during `work`.
fn load(cluster: &Cluster, work: impl FnOnce()) -> f64 {
    let before = cluster.plane.apiserver.cpu();
    work();
    (cluster.plane.apiserver.cpu() - before).as_secs_f64()
}

pub fn webhooks() {
    let mut cluster = Cluster::start();
    cluster.proxy = None;
    for range in [0..100, 100..1000] {
        let count = range.end;
        grow(&cluster, range);
        sleep_ms(10_000);
        println!("{count} webhook Services among {} others and {} pods:", count * 10, count * 51);
        let rest = || 100.0 * load(&cluster, || sleep_ms(20_000)) / 20.0;
        let alone = rest();

        let (began, before) = (Instant::now(), cluster.plane.apiserver.cpu());
        let (agent, mut most) = (Place::new(&cluster.net).start(&[&cluster.kubeconfig_flag()]), 0);
        while agent.metric("names_stale", &[]) > 0 {
            most = most.max(connections(&cluster, &agent.daemon));
            sleep_ms(500);
        }
        let current = began.elapsed().as_secs_f64();
        // Pods are read after the names.
        sleep_ms(Duration::from_secs(20).saturating_sub(began.elapsed()).as_millis() as u64);
        let start = (cluster.plane.apiserver.cpu() - before).as_secs_f64();
        let (beside, most) = (rest(), most.max(connections(&cluster, &agent.daemon)));
        println!(
            "  run: current after {current:.1} s; {:.1} MiB, and {:.1} at its peak; {most} connections",
            mib(&agent, "VmRSS"),
            mib(&agent, "VmHWM")
        );
        println!(
            "  the apiserver: {start:.2} s of CPU in the agent's first 20 s; at rest {beside:.1}% of a core, and {alone:.1}% alone"
        );
        drop(agent);

        for arguments in [&["check", "--via=apiserver"][..], &["monitor"]] {
            let mut command = Place::new(&cluster.net).command(arguments);
            let mut process = Daemon::start(command.arg(cluster.kubeconfig_flag()), cluster.net.folder());
            let (began, mut most) = (Instant::now(), 0);
            while process.child.try_wait().unwrap().is_none() && began.elapsed().as_secs() < 45 {
                most = most.max(connections(&cluster, &process));
                sleep_ms(200);
            }
            println!("  {}: at most {most} connections in {:.1} s", arguments[0], began.elapsed().as_secs_f64());
        }
    }
}
