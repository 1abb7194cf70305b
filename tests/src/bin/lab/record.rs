//! Makes the recordings in `tests/fixtures/recordings`, with an agent that has the `record` feature.

use hookwatch_lab::{
    Cluster, Family, Hook,
    agent::Place,
    callers::Callers,
    healthy,
    hook::Ask,
    net::{filter, unfilter},
    sleep_ms, source,
};
use nix::sys::signal::Signal;

pub fn run() {
    record("busy-and-healthy", |_, hook, _| {
        healthy::burst(hook, 20);
        healthy::large_review(hook);
    });
    record("busy-through-a-crash", |cluster, hook, callers| {
        hook.server = None;
        callers.await_failed(12);
        hook.server = Some(hook.serve(cluster, hook.backend));
    });
    record("busy-through-an-outage", |cluster, _, callers| {
        filter(&cluster.net.router, "forward", "drop");
        callers.await_failed(6);
        sleep_ms(500);
        unfilter(&cluster.net.router);
    });
    record("busy-through-a-restart", |cluster, _, _| cluster.plane.restart(&cluster.net));
}

fn record(name: &str, happen: impl FnOnce(&mut Cluster, &mut Hook, &Callers)) {
    let mut cluster = Cluster::start();
    let (mut hook, place) = (Hook::deploy(&cluster, Family::V4), Place::new(&cluster.net));
    let file = source(&format!("tests/fixtures/recordings/{name}.jsonl"));
    let mut agent =
        place.start_command(place.command(&["run", &cluster.kubeconfig_flag()]).env("HOOKWATCH_RECORD", file));
    agent.await_names(&hook.target());
    let callers = Callers::start(&hook, 6, Ask::sleep(300));
    callers.await_passed(12);
    happen(&mut cluster, &mut hook, &callers);
    callers.await_passed(12);
    callers.stop();
    drop(cluster.plane);
    agent.await_metric("watched_processes", &[], 0);
    agent.daemon.signal(Signal::SIGTERM);
    assert!(agent.daemon.wait().success());
    println!("{name}: {} events", agent.all().len());
}
