//! `tail`, `status` and `explain`, and the journal behind them.

use std::{collections::BTreeSet, io::Read, process::Stdio};

use hookwatch_lab::{
    Agent, Daemon, Dialer, Family, Net,
    agent::{Events, Place},
    net::filter,
    netns::output,
    program, sleep_ms, source, until, unwrapped,
};
use nix::sys::signal::Signal;
use serde_json::Value;

fn numbers(events: &[Value]) -> Vec<u64> {
    events.iter().filter_map(|event| event["seq"].as_u64()).collect()
}

/// Makes many events that are not folded, since each has a target of its own.
pub fn many_failures(dialer: &mut Dialer, numbers: std::ops::Range<u16>) {
    numbers.for_each(|number| _ = dialer.ask(&format!("fail {} 10", Family::V4.cluster_ip(number))));
}

#[test]
fn tail_crosses_restarts_and_kills_with_no_gap_and_no_repeat() {
    let net = Net::create();
    let (place, mut dialer) = (Place::new(&net), Dialer::apiserver(&net));
    net.host.sh("ip route del default");
    let mut tail = Daemon::piped(&mut place.command(&["tail"]), net.folder());
    let seen = Events::collect(tail.child.stdout.take().unwrap());
    for (round, signal) in
        (0..).zip([Signal::SIGTERM, Signal::SIGKILL, Signal::SIGKILL, Signal::SIGKILL, Signal::SIGTERM])
    {
        let mut agent = place.start(&[]);
        many_failures(&mut dialer, round * 10..round * 10 + 10);
        sleep_ms(if signal == Signal::SIGTERM { 300 } else { fastrand::u64(..5) });
        agent.daemon.signal(signal);
        assert_eq!(agent.daemon.wait().success(), signal == Signal::SIGTERM);
    }
    // With the agent down, it reads the journal.
    let journal = place.history(&[]);
    assert_eq!(numbers(&journal), Vec::from_iter(1..=journal.len() as u64));
    seen.first(|event| event.json == journal[journal.len() - 1]);
    // An event can reach a reader and then miss the journal, but none may be missed or repeated.
    let seen: Vec<_> = seen.all().into_iter().map(|event| event.json).collect();
    assert_eq!(seen.iter().filter(|event| journal.contains(event)).cloned().collect::<Vec<_>>(), journal);

    let _agent = place.start(&[]);
    assert_eq!(place.history(&[])[..journal.len()], journal);
    assert!(place.history(&["--cause=refused"]).is_empty() && place.history(&["--since=1ns"]).is_empty());
    let one = place.history(&["--webhook=10.96.7.3:", "--cause=no_route"]);
    assert!(one.len() == 10 && one.iter().all(|event| event["dst"] == "10.96.7.3:443"));
}

#[test]
fn a_slow_reader_holds_nothing_up_and_is_told_what_it_missed() {
    let net = Net::create();
    let (place, mut dialer) = (Place::new(&net), Dialer::apiserver(&net));
    // With no journal to fall back on.
    std::fs::write(&place.state, "not a folder").unwrap();
    let agent = place.start(&[]);
    let mut tail = Daemon::piped(&mut place.command(&["tail"]), net.folder());
    let mut pipe = tail.child.stdout.take().unwrap();
    pipe.read_exact(&mut [0]).unwrap();
    net.host.sh("ip route del default");
    many_failures(&mut dialer, 0..200);
    let last = agent.verdict(Family::V4.cluster_ip(199));

    let seen = Events::collect(b"{".chain(pipe));
    seen.first(|event| event.json == last.json);
    let seen: Vec<_> = seen.all().into_iter().map(|event| event.json).collect();
    let missed: u64 =
        seen.iter().filter(|event| event["buffer"] == "reader").map(|event| event["count"].as_u64().unwrap()).sum();
    assert!(missed > 0);
    assert_eq!(numbers(&seen).len() as u64 + missed, *numbers(&seen).last().unwrap());
}

#[test]
fn a_storm_is_folded_and_still_counted() {
    let net = Net::create();
    let (mut dialer, agent) = (Dialer::apiserver(&net), Agent::start(&net, &[]));
    net.host.sh("ip route del default");
    let (storm, other) = (Family::V4.cluster_ip(1), Family::V4.cluster_ip(2));
    dialer.ask(&format!("fail {storm} 5000 10000"));
    dialer.dial(other);
    agent.verdict(other).expect("no_route");
    agent.await_metric("flow_failures_total", &[&storm.to_string(), "no_route"], 5000);
    let shown = || {
        agent.matching(|event| event.is_to(storm)).iter().map(|event| event["count"].as_u64().unwrap_or(1)).sum::<u64>()
    };
    until("the events to add up", || shown() == 5000);
    assert!(agent.all().len() < 50);
}

#[test]
fn status_draws_the_path_and_colours_only_a_terminal() {
    let net = Net::create();
    let (mut dialer, agent) = (Dialer::apiserver(&net), Agent::start(&net, &[]));
    let ((healthy, _), (broken, backend)) = (net.service(Family::V4, 1), net.service(Family::V4, 2));
    dialer.open(healthy);
    filter(&net.router, "forward", &format!("tcp dport {} drop", backend.port()));
    dialer.dial(broken);
    agent.verdict(broken);

    let status = agent.place.status();
    let rows: Vec<_> = status["targets"]
        .as_array()
        .unwrap()
        .iter()
        .map(|row| format!("{} {} {} {}", row["target"], row["state"], row["cause"], row["open_flows"]))
        .collect();
    assert_eq!(rows, [r#""10.96.7.2:443" "stalled" "syn_unanswered" 0"#, r#""10.96.7.1:443" "ok" null 1"#]);

    let on_a_terminal = |variables: &str| {
        let line = format!("{variables} {} status", program("hookwatch").display());
        output(agent.place.apply(net.host.command("script").args(["-qec", &line, "/dev/null"])))
    };
    let plain = on_a_terminal("NO_COLOR=1");
    assert!(
        plain.contains("translation ─ ✗ [network] · backend")
            && unwrapped(&plain).contains("port 8002")
            && !plain.contains('\x1b'),
        "{plain}"
    );
    assert!(on_a_terminal("").contains("\x1b["));

    let mut watch = Daemon::start(&mut agent.place.command(&["status", "--watch"]), net.folder());
    watch.await_ready("a second page", |watch| watch.log().lines().count() >= 2);
}

#[test]
fn every_command_ends_quietly_on_a_closed_pipe() {
    let net = Net::create();
    let agent = Agent::start(&net, &[]);
    for arguments in [
        &["tail"][..],
        &["status", "--watch"],
        &["incidents"],
        &["explain", "refused"],
        &["man"],
        &["completions", "bash"],
        &["check", "--cidr=10.96.0.0/16"],
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = agent.place.command(arguments).stdout(writer).stderr(Stdio::piped()).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{arguments:?}: {output:?}");
    }
    let page = output(&mut agent.place.command(&["explain", "no_service_rule"]));
    assert!(page.contains("How to fix it") && page.contains("BGP"), "{page}");
}

/// What this release stores must open in every later one, so these files never change.
#[test]
fn version_1_of_the_state_folder_opens() {
    let net = Net::create();
    let (place, mut dialer) = (Place::new(&net), Dialer::apiserver(&net));
    output(net.host.command("cp").arg("-r").arg(source("tests/fixtures/state-v1")).arg(&place.state));
    let stored = std::fs::read_to_string(place.state.join("journal/0000000000000001.jsonl")).unwrap();
    let stored: Vec<Value> = stored.lines().skip(1).map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(place.history(&["--since=100years"]), stored);
    assert_eq!(place.history(&["--since=2026-12-25 06:39:14.2", "--until=2026-12-25T07:39:15.2+01:00"]), stored[5..7]);
    let incidents = place.incidents(&[]);
    let first = Value::from_iter(
        ["target", "nodes", "start", "causes", "rejected", "failed_flows", "exact"]
            .map(|field| incidents[0][field].clone()),
    );
    assert_eq!(
        first,
        serde_json::json!([
            "default/guard-2",
            ["cp-1"],
            "2026-12-25T06:39:14.100263Z",
            ["no_source_address"],
            0,
            1,
            false
        ])
    );
    let changes = |incident: &Value| {
        Value::from_iter(incident["changes"].as_array().unwrap().iter().map(|change| change["summary"].clone()))
    };
    assert_eq!(
        Value::from_iter(incidents.iter().map(changes)),
        serde_json::json!([["the address 2001:db8:1::1 was removed"], ["the default route was removed"], []])
    );
    let failed = BTreeSet::from_iter(
        stored.iter().filter(|event| event["event"] == "flow_failed").map(|event| event["target"].as_str()),
    );
    assert!(failed.is_subset(&incidents.iter().map(|incident| incident["target"].as_str()).collect()), "{incidents:?}");
    place.text(&["incidents"]);
    place.text(&["tail", "--no-follow", "--since=100years", "--verbose"]);

    let config = hookwatch_lab::cluster::kubeconfig(
        "https://127.0.0.1:1",
        &hookwatch_lab::pki::Authority::create("gone"),
        "none",
    );
    let agent = place.start(&[&format!("--kubeconfig={}", net.write("kubeconfig", config).display())]);
    assert_eq!(agent.all()[0]["seq"], stored.len() + 1);
    dialer.dial(Family::V4.cluster_ip(1));
    assert_eq!(agent.verdict(Family::V4.cluster_ip(1))["webhooks"][0]["name"], "guard-1.example.com");
}

#[test]
fn help_and_the_runbook_fit_a_screen() {
    let place = Place::new(&Net::create());
    let commands =
        "run monitor tail status incidents check trace bypass restore explain credentials completions man".split(' ');
    for command in commands.map(|name| vec![name]).chain([vec![]]) {
        place.text(&[&command[..], &["--help"]].concat());
        let short = place.text(&[&command[..], &["-h"]].concat());
        assert!(short.lines().count() < 24 && short.contains("Example"), "{short}");
    }
    for line in output(&mut place.command(&["explain", "-o", "json"])).lines() {
        place.text(&["explain", serde_json::from_str::<Value>(line).unwrap()["cause"].as_str().unwrap()]);
    }
    place.text(&["explain"]);
}

#[test]
fn the_33rd_client_is_told_of_the_limit() {
    let net = Net::create();
    let agent = Agent::start(&net, &[]);
    let follow = |_| {
        let mut tail = Daemon::start(&mut agent.place.command(&["tail"]), net.folder());
        tail.await_ready("its first event", |tail| tail.log().contains("started"));
        tail
    };
    let mut tails = Vec::from_iter((0..32).map(follow));
    for command in ["status", "tail"] {
        let output = agent.place.command(&[command]).output().unwrap();
        assert!(
            output.status.code() == Some(2) && String::from_utf8_lossy(&output.stderr).contains("limit of 32 clients"),
            "{output:?}"
        );
    }
    tails.pop();
    until("a free place", || agent.place.command(&["status"]).output().unwrap().status.success());
}

#[test]
fn a_huge_line_in_the_journal_is_skipped_and_not_loaded() {
    let net = Net::create();
    let (place, stored) = (
        Place::new(&net),
        std::fs::read_to_string(source("tests/fixtures/state-v1/journal/0000000000000001.jsonl")).unwrap(),
    );
    let (path, lines) =
        (place.state.join("journal/0000000000000001.jsonl"), Vec::from_iter(stored.split_inclusive('\n')));
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(&path, lines[..3].concat()).unwrap();
    // A hole of 600 MiB, as a crash can leave.
    let rest = format!("\n{}", lines[3..].concat());
    std::os::unix::fs::FileExt::write_all_at(
        &std::fs::File::options().write(true).open(&path).unwrap(),
        rest.as_bytes(),
        600 << 20,
    )
    .unwrap();
    let in_256_mib = |arguments: &[&str]| {
        output(place.apply(net.host.command("prlimit").arg("--as=268435456").arg(program("hookwatch")).args(arguments)))
    };
    assert_eq!(in_256_mib(&["tail", "--no-follow", "--since=100years"]), lines[1..].concat());
    assert!(in_256_mib(&["incidents", "--from", path.to_str().unwrap()]).contains("default/guard-2"));
    let agent = place.start(&[]);
    assert_eq!(agent.all()[0]["seq"], lines.len());
    assert!(agent.daemon.status("VmHWM") < 256 << 10);
}

#[test]
fn it_leaves_an_administrators_kubeconfig_alone_and_says_how_to_get_its_own() {
    let net = Net::create();
    for path in ["/etc/kubernetes/admin.conf", "/etc/rancher/k3s/k3s.yaml"] {
        let (place, mounts) = (
            Place::new(&net),
            format!("mount -t tmpfs none /etc; mkdir -p $(dirname {path}); echo TOP-SECRET > {path}"),
        );
        let agent = place.start_command(place.apply(net.host.command_after(&mounts, program("hookwatch")).arg("run")));
        let started = agent.all()[0].to_string();
        assert!(started.contains("hookwatch credentials") && !started.contains(path), "{started}");
        assert_eq!(place.status()["names"], "none");
    }
}
