//! Incidents outlast a monitor's pod, and a spell with a full disk.

use hookwatch_lab::{Agent, Cluster, Hook, Net, agent::Place, program, stand_in::StandIn, until};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::workarounds::write_passes;

const CONFIGMAPS: &str = "/api/v1/namespaces/default/configmaps";

#[test]
fn a_monitor_with_an_empty_folder_has_the_incidents_of_the_last() {
    let cluster = Cluster::shared();
    let (mut over, mut lasting) = (Hook::go(&cluster), Hook::go(&cluster));
    [&over, &lasting].iter().for_each(|hook| hook.add_ready_pod(10));
    cluster.api.create(CONFIGMAPS, &json!({"metadata": {"name": "kept"}}));
    let flags = [&cluster.kubeconfig_flag(), "--interval=1s", "--state-configmap=default/kept"];
    let new_pod = || Place::new(&cluster.net).start_monitor(&flags);
    let fail = |hook: &Hook, count| (0..count).for_each(|_| assert!(!write_passes(hook)));
    let figures = |monitor: &Agent| {
        let incidents = monitor.place.incidents(&["--since=7d"]);
        serde_json::Value::from_iter(incidents.iter().map(|it| json!([it["target"], it["rejected"], it["exact"]])))
    };

    let mut first = new_pod();
    assert!(first.place.text(&["incidents", "--since=7d"]).starts_with("No incidents since 20"));
    over.server = None;
    fail(&over, 3);
    first.first(|event| event.is("incident_opened"));
    over.restart(&cluster);
    first.first(|event| event.is("incident_closed"));
    lasting.server = None;
    fail(&lasting, 5);
    until("the counts", || figures(&first) == json!([[over.target(), 3, true], [lasting.target(), 5, true]]));
    first.daemon.signal(Signal::SIGTERM);
    first.daemon.wait();

    fail(&lasting, 7);
    let second = new_pod();
    fail(&lasting, 2);
    until("the counts", || figures(&second) == json!([[over.target(), 3, true], [lasting.target(), 7, false]]));
    assert_eq!(second.place.incidents(&[])[0]["verdicts"][0]["cause"], "refused");
    assert!(second.place.text(&["incidents", "--since=7d"]).contains("only since"));

    cluster.api.delete(&format!("{CONFIGMAPS}/kept"));
    lasting.restart(&cluster);
    until("the limit", || second.place.status()["limits"].to_string().contains("ConfigMap default/kept"));
}

#[test]
fn an_outage_while_the_disk_is_full_is_kept_whole() {
    let net = Net::create();
    let (place, mut apiserver) = (Place::new(&net), StandIn::start(&net));
    let mount =
        "S=$HOOKWATCH_STATE_DIR; mkdir $S; mount -t tmpfs -o size=256k state $S; cat /dev/zero > $S/filler || true";
    let mut agent = place.start_command(place.apply(net.host.command_after(mount, program("hookwatch")).arg("run")));
    // The folder outlives the agent's mounts for as long as this is open.
    let folder = std::fs::File::open(format!("/proc/{}/root{}", agent.daemon.pid(), place.state.display())).unwrap();
    let state = format!("/proc/{}/fd/{}", std::process::id(), std::os::fd::AsRawFd::as_raw_fd(&folder));
    agent.await_metric("calls_watched", &[], 1);
    (0..30).for_each(|_| _ = apiserver.ask("validate Fail guard.example.com https://127.0.0.1:1/"));
    agent.await_metric("calls_total", &["rejected"], 30);
    let is_full = || place.status()["limits"].to_string().contains("journal cannot be written");
    assert!(is_full());

    std::fs::remove_file(format!("{state}/filler")).unwrap();
    until("the journal to be written", || !is_full());
    agent.daemon.signal(Signal::SIGTERM);
    agent.daemon.wait();
    let mut later = place.clone();
    later.state = state.into();
    // The journal must have it all by itself, as it must once the incident is long over.
    std::fs::remove_file(later.state.join("incidents.json")).unwrap();
    assert_eq!(later.incidents(&[])[0]["rejected"], 30);
    let numbers = Vec::from_iter(later.history(&[]).iter().map(|event| event["seq"].as_u64().unwrap()));
    assert_eq!(numbers, Vec::from_iter(1..=agent.all().len() as u64));
}
