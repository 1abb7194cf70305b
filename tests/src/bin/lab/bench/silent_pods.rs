//! How soon `check` and `monitor` tell of pods that do not answer.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
    time::Instant,
};

use hookwatch_lab::{
    Agent, Cluster,
    agent::Place,
    hook::Ask,
    laptop::Laptop,
    net::{filter, unfilter},
    sleep_ms,
};
use serde_json::json;

use super::{Sample, check::with_webhooks};

/// Beside the time in which the apiserver itself gives a call up.
pub fn one_filtered_port() {
    for timeout in [3, 10] {
        let (cluster, hooks) = with_webhooks(1, &json!({"timeoutSeconds": timeout}));
        let (laptop, router) = (Laptop::join(&cluster.net, &cluster.authority), &cluster.net.router);
        let rule = format!("tcp dport {} drop", hooks[0].backend.port());
        filter(router, "forward", &rule);
        let given_up = hooks[0].caller()(Ask::default()).took.as_secs_f64();
        let (first, whole) = time_check(&laptop);
        println!(
            "a filtered port, timeoutSeconds {timeout}: the apiserver gives up after {given_up:.1} s; check tells of it after {first:.1} s, and ends after {whole:.1} s, which is {:.2} times",
            whole / given_up
        );

        unfilter(router);
        let monitor = start_monitor(&cluster, "3s");
        let outage = |_| {
            seconds_until_up(&monitor, 1);
            sleep_ms(fastrand::u64(..3000));
            filter(router, "forward", &rule);
            let seconds = seconds_until_up(&monitor, 0);
            unfilter(router);
            seconds
        };
        let times = Sample((0..3).map(outage).collect());
        println!("  a monitor at --interval 3s has it down after {times:.1} s");
    }
}

/// The seconds until it first names the cause, and until it ends.
fn time_check(laptop: &Laptop) -> (f64, f64) {
    let (began, mut command) = (Instant::now(), laptop.command(&["sh", "-c", "hookwatch check 2>&1"]));
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
    let times = Vec::from_iter(lines.filter(|line| line.contains("syn_unanswered")).map(|_| began.elapsed()));
    child.wait().unwrap();
    (times.first().expect("check must name the cause").as_secs_f64(), began.elapsed().as_secs_f64())
}

/// With the default timeout and interval. The network dies just before a round.
pub fn all_at_once() {
    const TARGETS: usize = 300;
    let (cluster, _hooks) = with_webhooks(TARGETS, &json!({"timeoutSeconds": 10}));
    let (began, monitor) = (Instant::now(), start_monitor(&cluster, "30s"));
    seconds_until_up(&monitor, TARGETS);
    sleep_ms(30_000 - began.elapsed().as_millis() as u64 % 30_000);
    filter(&cluster.net.router, "forward", "drop");
    let seconds = seconds_until_up(&monitor, 0);
    let named = monitor.metric("target_down_info", &["syn_unanswered"]);
    let peak = monitor.daemon.status("VmHWM") as f64 / 1024.0;
    println!(
        "{TARGETS} targets go silent: all are down after {seconds:.1} s, {named} as syn_unanswered; a peak of {peak:.1} MiB"
    );
}

fn start_monitor(cluster: &Cluster, interval: &str) -> Agent {
    Place::new(&cluster.net).start_monitor(&[&cluster.kubeconfig_flag(), "--interval", interval])
}

/// Until so many targets are up.
fn seconds_until_up(monitor: &Agent, count: usize) -> f64 {
    let began = Instant::now();
    while monitor.find_metric("target_up", &[]) != Some(count as u64) {
        assert!(began.elapsed().as_secs() < 300, "the monitor never had {count} targets up");
        sleep_ms(200);
    }
    began.elapsed().as_secs_f64()
}
