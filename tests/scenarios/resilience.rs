//! Things that go wrong around the agent. Each ends with a fresh fault being reported rightly.

use std::{
    io::{Read, Write},
    net::TcpListener,
    sync::{Arc, Mutex},
};

use hookwatch_lab::{
    Agent, Cluster, Daemon, Dialer, Family, Hook, Net, Netns,
    agent::{Events, Place},
    cluster::{ProxyMode, kubeconfig},
    hook::{Behaviour, Tls},
    net::{filter, unfilter},
    pki::Authority,
    program, sleep_ms, until,
};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::responders::many_failures;

/// A new apiserver, whose very first connection fails.
#[track_caller]
fn still_works(net: &Net, events: &Events) {
    net.restore_host();
    let (mut dialer, address) = (Dialer::apiserver(net), Family::V6.cluster_ip(fastrand::u16(1000..30_000)));
    dialer.dial(address);
    events.verdict(address).expect("no_service_rule");
}

#[test]
fn the_apiserver_restarts_twenty_times() {
    let mut cluster = Cluster::start();
    let agent = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]);
    let mut hook = Hook::deploy(&cluster, Family::V4);
    agent.await_names(&hook.target());
    hook.server = None;
    for _ in 0..20 {
        cluster.plane.restart(&cluster.net);
        assert!(!hook.caller()(Default::default()).is_ok());
        let verdict = agent.first(|event| event.is("flow_failed") && event["pid"] == cluster.plane.apiserver.pid());
        assert_eq!(verdict.expect("refused")["service"], hook.target());
    }
    assert_eq!(
        (agent.matching(|event| event.is("process_lost")).len(), agent.metric("watched_processes", &[])),
        (20, 1)
    );
}

/// Runs in the agent's PID namespace, where the next PID can be chosen.
fn beside(agent: &Agent, net: &Net, name: &str, pid: u32) -> Dialer {
    let mut command = net.host.command("nsenter");
    let script = format!(
        "exec 3<&0; echo {} > /proc/sys/kernel/ns_last_pid; \"$0\" dialer --service-cluster-ip-range=10.96.0.0/16 <&3 & wait",
        pid - 1
    );
    command
        .args(["-p", "-m", "-t", &inner_pid(agent).to_string(), "sh", "-c", &script])
        .arg(Dialer::executable(net.folder(), name));
    Dialer::start(net.cgroup.contain(&mut command), net.folder())
}

fn inner_pid(agent: &Agent) -> i32 {
    std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", agent.daemon.pid())).unwrap().trim().parse().unwrap()
}

#[test]
fn in_its_own_pid_namespace_it_works_and_a_reused_pid_is_not_watched() {
    let net = Net::create();
    let place = Place::new(&net);
    let agent = place.start_command(
        place.apply(
            net.host
                .command("unshare")
                .args(["--pid", "--mount-proc", "--kill-child"])
                .arg(program("hookwatch"))
                .arg("run"),
        ),
    );
    assert!(agent.all()[0]["limits"].to_string().contains("PID namespace"));
    net.host.sh("ip route del default");
    let [first, second, third] = [1, 2, 3].map(|number| Family::V4.cluster_ip(number));
    let mut apiserver = beside(&agent, &net, "kube-apiserver", 500);
    apiserver.dial(first);
    assert_eq!(agent.verdict(first).expect("no_route")["pid"], 500);

    // The agent is stopped, so the probes still hold the PID when another process gets it.
    let signal = |signal| nix::sys::signal::kill(nix::unistd::Pid::from_raw(inner_pid(&agent)), signal).unwrap();
    signal(Signal::SIGSTOP);
    for (name, address) in [("bystander", second), ("kube-apiserver", third)] {
        drop(apiserver.daemon.child.stdin.take());
        apiserver.daemon.wait();
        apiserver = beside(&agent, &net, name, 500);
        apiserver.dial(address);
    }
    signal(Signal::SIGCONT);
    assert_eq!(agent.verdict(third).expect("no_route")["pid"], 500);
    assert!(agent.matching(|event| event.is_to(second)).is_empty());
}

#[test]
fn a_namespace_that_vanishes_is_not_kept_alive() {
    let net = Net::create();
    let (agent, other) = (Agent::start(&net, &[]), Netns::create());
    net.router.sh(&format!("ip link add witness type veth peer name eth0 netns {}", other.path()));
    let mut command = other.command(Dialer::executable(net.folder(), "kube-apiserver"));
    net.cgroup.contain_in(&format!("{}/docker", net.cgroup.name), command.args(Dialer::ARGUMENTS));
    let mut dialer = Dialer::start(&mut command, net.folder());
    agent.await_metric("watched_processes", &[], 1);
    dialer.dial(Family::V4.cluster_ip(1));
    agent.verdict(Family::V4.cluster_ip(1)).expect("link_down");
    drop((dialer, command, other));
    until("the namespace to go", || !net.router.sh("ip link").contains("witness"));
    still_works(&net, &agent);
}

#[test]
fn stopped_for_thirty_seconds_it_counts_what_overflowed_and_leaves_no_stall_stuck() {
    let net = Net::create();
    let (mut dialer, agent) = (Dialer::apiserver(&net), Agent::start(&net, &[]));
    let (healthy, _) = net.service(Family::V6, 1);
    let mut steady = Dialer::apiserver(&net);
    steady.open(healthy);
    dialer.ask(&format!("pend {} 5", Family::V4.cluster_ip(2)));
    agent.await_metric("stalled_flows", &[], 5);

    agent.daemon.signal(Signal::SIGSTOP);
    let routes: String =
        (0..20_000).map(|n| format!("route add blackhole 172.16.{}.{}/32\n", n / 256, n % 256)).collect();
    net.host.sh(&format!("ip -batch {}; ip route del default", net.write("routes", routes).display()));
    dialer.ask(&format!("fail {} 30000", Family::V4.cluster_ip(3)));
    dialer.ask("close");
    sleep_ms(30_000);
    agent.daemon.signal(Signal::SIGCONT);

    agent.first(|event| event["buffer"] == "netlink");
    agent.first(|event| event.is("path_broken")).expect("no_route");
    let lost = agent.first(|event| event["buffer"] == "ring")["count"].as_u64().unwrap();
    agent.await_metric("stalled_flows", &[], 0);
    assert_eq!(agent.metric("flow_failures_total", &["10.96.7.3:"]) + lost, 30_005, "the five ends were lost too");
    assert!(agent.metric("events_lost_total", &[]) > lost && agent.matching(|event| event.is_to(healthy)).is_empty());
    still_works(&net, &agent);
}

#[test]
fn flows_that_did_not_fit_are_adopted_once_there_is_room() {
    let net = Net::create();
    let (mut hog, mut dialer, agent) =
        (Dialer::apiserver(&net), Dialer::apiserver(&net), Agent::start(&net, &["--max-flows=64"]));
    let (service, _) = net.service(Family::V4, 1);
    hog.ask(&format!("pend {} 100", Family::V4.cluster_ip(2)));
    filter(&net.router, "forward", "drop");
    dialer.dial(service);
    assert_eq!(agent.first(|event| event["buffer"] == "flows")["count"], 37);
    hog.ask("close");
    agent.verdict(service).expect("syn_unanswered");
    unfilter(&net.router);
    agent.await_metric("stalled_flows", &[], 0);
    still_works(&net, &agent);
}

#[test]
fn a_blocked_standard_output_costs_only_itself() {
    let net = Net::create();
    let (place, mut dialer) = (Place::new(&net), Dialer::apiserver(&net));
    let mut daemon = Daemon::piped(&mut place.command(&["run"]), net.folder());
    daemon.await_ready("the agent", |_| hookwatch_lab::api::http(&net.host, place.port, "GET", "/readyz").is_ok());
    net.host.sh("ip route del default");
    for start in (0..300).step_by(50) {
        many_failures(&mut dialer, start..start + 50);
        until("the journal", || {
            let last = place.history(&["--webhook", &Family::V4.cluster_ip(start + 49).to_string()]);
            last.iter().filter(|event| event["event"] == "flow_failed").count() == 10
        });
    }
    assert!(place.status()["limits"].to_string().contains("Standard output is blocked"));

    let events = Events::collect(daemon.child.stdout.take().unwrap());
    let lost = events.first(|event| event["buffer"] == "stdout");
    assert_eq!(
        events.matching(|event| event["seq"].as_u64() <= lost["seq"].as_u64()).len() as u64
            + lost["count"].as_u64().unwrap(),
        lost["seq"]
    );
    still_works(&net, &events);
}

#[test]
fn a_state_folder_that_is_read_only_full_or_corrupt() {
    let net = Net::create();
    let config = format!(
        "--kubeconfig={}",
        net.write("kubeconfig", kubeconfig("https://127.0.0.1:1", &Authority::create("gone"), "none")).display()
    );
    let corrupt =
        "mkdir $S/journal; head -c 9000 /dev/urandom | tee $S/cluster.json > $S/journal/0000000000000001.jsonl";
    for (damage, journal_works) in [
        ("mount -t tmpfs -o ro state $S", false),
        ("mount -t tmpfs -o size=4k state $S; head -c 4096 /dev/zero > $S/filler", false),
        (corrupt, true),
    ] {
        let place = Place::new(&net);
        let mut command =
            net.host.command_after(&format!("S=$HOOKWATCH_STATE_DIR; mkdir $S; {damage}"), program("hookwatch"));
        let agent = place.start_command(place.apply(command.args(["run", &config])));
        still_works(&net, &agent);
        assert_eq!(
            !place.status()["limits"].to_string().contains("journal cannot be written"),
            journal_works,
            "{damage}"
        );
        assert_eq!(place.history(&["--cause=no_service_rule"])[0]["event"], "flow_stalled");
        assert_eq!(place.state.join("cluster.json.unreadable").exists(), journal_works, "a damaged cache is kept");
    }
}

#[test]
fn an_api_that_hangs_or_refuses() {
    let net = Net::create();
    let listener = net.host.enter(|| TcpListener::bind("127.0.0.1:8080").unwrap());
    let state = Arc::new(Mutex::new((0, 0)));
    let shared = state.clone();
    std::thread::spawn(move || {
        let mut hanging = Vec::new();
        for mut stream in listener.incoming().flatten() {
            let (_, mut state) = (stream.read(&mut [0; 4096]), shared.lock().unwrap());
            state.1 += 1;
            let body = format!(
                r#"{{"kind":"Status","apiVersion":"v1","status":"Failure","message":"no","reason":"No","code":{}}}"#,
                state.0
            );
            match state.0 {
                0 => hanging.push(stream),
                code => {
                    _ = write!(
                        stream,
                        "HTTP/1.1 {code} No\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
                        body.len()
                    )
                }
            }
        }
    });
    let config = net.write("kubeconfig", kubeconfig("http://127.0.0.1:8080", &Authority::create("none"), "TOP-SECRET"));
    for code in [0, 401, 403, 410, 429] {
        *state.lock().unwrap() = (code, 0);
        let agent = Agent::start(&net, &[&format!("--kubeconfig={}", config.display())]);
        until("a request", || state.lock().unwrap().1 > 0);
        still_works(&net, &agent);
        sleep_ms(1000);
        assert!(state.lock().unwrap().1 < 200, "it must back off from {code}");
        assert_eq!(agent.place.status()["names"], "stale", "{code}");
        assert!(!agent.daemon.log().contains("SECRET"));
    }
}

#[test]
fn an_older_api_with_no_service_cidrs() {
    let cluster = Cluster::start_with(Net::create(), ProxyMode::Iptables, |apiserver| {
        _ = apiserver.arg("--emulated-version=1.31")
    });
    assert_eq!(cluster.api.get("/apis/networking.k8s.io/v1/servicecidrs").code, 404);
    let (agent, mut hook) =
        (Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]), Hook::deploy(&cluster, Family::V4));
    agent.await_names(&hook.target());
    hook.server = None;
    hook.caller()(Default::default());
    assert_eq!(agent.verdict(hook.cluster_ip).expect("refused")["service"], hook.target());
}

#[test]
fn a_second_agent_on_the_same_socket_leaves_the_first_alone() {
    let net = Net::create();
    let agent = Agent::start(&net, &[]);
    let second = agent.place.command(&["run"]).output().unwrap();
    assert!(
        second.status.code() == Some(2)
            && String::from_utf8_lossy(&second.stderr).contains("another hookwatch is running"),
        "{second:?}"
    );
    assert_eq!(agent.place.status()["schema"], 1);
    still_works(&net, &agent);
}

/// Opening a file waits while another process holds a lease on it, as it would for a disk that hangs.
#[test]
fn a_configuration_file_that_hangs_holds_up_no_verdict() {
    let net = Net::create();
    let (mut first, agent) = (Dialer::apiserver(&net), Agent::start(&net, &[]));
    let path = net.write("egress.yaml", "egressSelections: []");
    let file = std::fs::File::open(&path).unwrap();
    let fd = std::os::fd::AsRawFd::as_raw_fd(&file);
    // SAFETY: all the arguments are numbers. With no owner, no signal is sent for the lease.
    unsafe {
        assert_eq!((libc::fcntl(fd, libc::F_SETLEASE, libc::F_WRLCK), libc::fcntl(fd, libc::F_SETOWN, 0)), (0, 0))
    };
    let mut command = Dialer::command(&net, &net.host, "kube-apiserver");
    let mut second = Dialer::start(command.arg("--egress-selector-config-file").arg(&path), net.folder());

    net.host.sh("ip route del default");
    for (dialer, number) in [(&mut first, 1), (&mut second, 2)] {
        dialer.dial(Family::V4.cluster_ip(number));
        agent.verdict(Family::V4.cluster_ip(number)).expect("no_route");
    }
    assert!(agent.first(|event| event.is_another_risk()).text("summary").contains("could not be read"));
}

#[test]
fn the_probes_log_only_at_debug() {
    let net = Net::create();
    let mut dialer = Dialer::apiserver(&net);
    let (quiet, mut verbose) = (Agent::start(&net, &[]), Agent::start(&net, &["--log-level=debug"]));
    dialer.dial(Family::V4.cluster_ip(1));
    let line = format!("probes: process {} dials port 443", dialer.daemon.pid());
    verbose.daemon.await_ready("the probes' log", |daemon| daemon.log().contains(&line));
    quiet.verdict(Family::V4.cluster_ip(1));
    assert!(!quiet.daemon.log().contains("probes:"));
}

#[test]
fn at_debug_a_verdict_is_logged_with_its_rule_and_its_facts() {
    let net = Net::create();
    let mut dialer = Dialer::apiserver(&net);
    let (quiet, verbose) = (Agent::start(&net, &[]), Agent::start(&net, &["--log-level=debug"]));
    let address = Family::V4.cluster_ip(1);
    dialer.dial(address);
    let start = format!("verdict {} by the rule at agent/src/diagnose/causes/", verbose.verdict(address).text("cause"));
    let is_the_line = |line: &str| line.contains(&start) && line.contains(&format!("asked: {address}"));
    until("the verdict in the log", || verbose.daemon.log().lines().any(is_the_line));
    quiet.verdict(address);
    assert!(!quiet.daemon.log().contains("by the rule"));
}

#[test]
fn calls_that_end_while_it_is_stopped_are_counted_exactly() {
    let cluster = Cluster::shared();
    let agent = Agent::start(&cluster.net, &[]);
    let kinds = [
        (Behaviour::Answer, "Fail", "answered"),
        (Behaviour::Deny, "Fail", "answered"),
        (Behaviour::Error500, "Fail", "rejected"),
        (Behaviour::Error500, "Ignore", "admitted_unchecked"),
    ];
    let hooks = kinds.map(|(behaviour, policy, _)| {
        let hook =
            Hook::deploy_with(&cluster, Family::V4, Tls::GO, &json!({"failurePolicy": policy, "timeoutSeconds": 30}));
        hook.behave(behaviour);
        hook
    });
    agent.daemon.signal(Signal::SIGSTOP);
    std::thread::scope(|scope| {
        for call in hooks.iter().map(Hook::caller) {
            scope.spawn(move || (0..800).for_each(|_| drop(call(Default::default()))));
        }
    });
    agent.daemon.signal(Signal::SIGCONT);
    agent.first(|event| event["buffer"] == "ring");
    for (hook, (_, _, outcome)) in hooks.iter().zip(kinds) {
        agent.await_metric("calls_total", &[&hook.webhook(), outcome], 800);
    }
    agent.await_metric("denials_total", &[], 800);
    sleep_ms(2500);
    assert_eq!(agent.metric("calls_total", &[]), 3200);
}
