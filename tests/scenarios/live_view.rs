//! `status --watch` in a real terminal, and `status` for several masters.

use hookwatch_lab::{
    Agent, Cluster, Dialer, Family, Hook, Net,
    agent::Place,
    callers::Callers,
    hook::{Ask, VALIDATING},
    net::filter,
    netns::output,
    terminal::Terminal,
    unwrapped,
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

fn selected(screen: &str) -> &str {
    screen.lines().find(|line| line.starts_with("> ")).unwrap_or_default()
}

#[test]
fn fifty_targets_on_80_by_24() {
    let cluster = Cluster::shared();
    let (slow, broken) = (Hook::go(&cluster), Hook::go(&cluster));
    let idle = |number: u16| {
        let (name, client) =
            (format!("idle-{number}.example.com"), json!({"url": format!("https://10.244.1.11:{}/", 9000 + number)}));
        slow.entry(
            &cluster,
            &json!({"name": name, "clientConfig": client, "objectSelector": {"matchLabels": {"no": "one"}}}),
        )
    };
    cluster
        .api
        .create(VALIDATING, &json!({"metadata": {"name": "others"}, "webhooks": Vec::from_iter((0..48).map(idle))}));
    let mut agent = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]);
    agent.await_metric("webhook_info", &[], 50);
    let terminal = Terminal::run(&cluster.net, &agent.place, "status --watch");
    let _steady = Callers::start(&slow, 1, Ask::sleep(300));
    terminal.await_words(&["1 of 50", "% of its 2 s timeout", "answered in"]);

    filter(&cluster.net.router, "forward", &format!("tcp dport {} drop", broken.backend.port()));
    assert!(!broken.caller()(Ask::default()).is_ok());
    let screen = terminal.await_words(&["✗ [network]", "port 8444", "rejected in 2", "1 rejected"]);
    println!("{screen}");
    assert!(
        selected(&screen).contains(&broken.target()) && screen.lines().nth(3) == Some(selected(&screen)),
        "the worst comes first"
    );

    terminal.press(&["Enter"]);
    assert!(!terminal.await_words(&["way out hookwatch bypass", "esc back"]).contains("TARGET"));
    terminal.press(&["End"]);
    terminal.await_words(&["evidence NAT", "flow_stalled", "incident_opened"]);
    terminal.press(&["Enter", "End"]);
    terminal.await_screen(|screen| {
        selected(screen).contains(":9047") && screen.contains("50 of 50") && !screen.contains(&broken.target())
    });
    terminal.press(&["PageUp", "Down"]);
    terminal.await_words(&["43 of 50"]);
    terminal.press(&["/", "idle-3"]);
    terminal.await_screen(|screen| selected(screen).contains(":9003"));
    terminal.press(&["Enter"]);
    terminal.await_words(&[r#"1 of 11 with "idle-3""#]);
    terminal.press(&["/", "qq", "Enter"]);
    terminal.await_words(&[r#"No target with "qq""#]);
    terminal.press(&["Escape"]);
    terminal.await_words(&["1 of 50"]);
    for (columns, lines) in [(1, 1), (20, 5), (80, 24)] {
        terminal.resize(columns, lines);
        hookwatch_lab::sleep_ms(300);
    }

    agent.daemon.signal(Signal::SIGTERM);
    agent.daemon.wait();
    assert!(!terminal.await_words(&["no agent is running"]).contains(" ok "), "old states must not stay up");
    let _agent = agent.place.start(&[&cluster.kubeconfig_flag()]);
    terminal.await_words(&["1 of 50"]);
    terminal.press(&["q"]);
    assert_eq!(unwrapped(&terminal.await_words(&["icanon"])), "status 0 icanon", "the terminal is as it was");
}

#[test]
fn masters_are_found_through_the_api_and_one_that_does_not_answer_is_marked() {
    let cluster = Cluster::start();
    let (net, mut hook) = (&cluster.net, Hook::go(&cluster));
    // Each agent listens on the usual port, at an address of its own.
    let start = |node: &str, ip: &str| {
        let place = Place::new(net);
        place.start(&[&format!("--node={node}"), &format!("--listen={ip}:9447"), &cluster.kubeconfig_flag()])
    };
    net.host.sh("ip addr add 192.0.2.2/24 dev eth0; ip addr add 192.0.2.3/24 dev eth0");
    let agents = [start("cp", "192.0.2.1"), start("cp-2", "192.0.2.2")];
    for number in [2, 3] {
        let metadata = json!({"name": format!("cp-{number}"), "labels": {"node-role.kubernetes.io/control-plane": ""}});
        cluster.api.create("/api/v1/nodes", &json!({"metadata": metadata, "status": {"addresses": [{"type": "InternalIP", "address": format!("192.0.2.{number}")}]}}));
    }
    hookwatch_lab::until("the names", || agents.iter().all(|agent| agent.place.status()["names"] == "current"));
    hook.server = None;
    assert!(!hook.caller()(Ask::default()).is_ok());
    agents.iter().for_each(|agent| _ = agent.failed_call(&hook.webhook()));

    let place = Place::new(net);
    let text = unwrapped(&place.text(&["status", "--cluster", &cluster.kubeconfig_flag()]));
    for words in [
        "2 of 3 masters answer",
        "cp-3 http://192.0.2.3:9447 does not answer",
        "default/guard-1 failing ? failing 2 refused",
    ] {
        assert!(text.contains(words), "{words}: {text}");
    }
    let named = ["status", "--agent=192.0.2.1", "--agent=http://192.0.2.2:9447", "--agent=192.0.2.3:9447"];
    let terminal = Terminal::run(net, &place, &format!("{} --watch", named.join(" ")));
    println!("{}", terminal.await_words(&["does not answer", "failing failing ? refused"]));

    let kubeconfig = cluster.kubeconfig_flag();
    drop(cluster.plane);
    let listed: Value = serde_json::from_str(&output(&mut place.command(&named))).unwrap();
    let answers = Value::from_iter(
        listed["agents"].as_array().unwrap().iter().map(|agent| json!([agent["node"], agent["answers"]])),
    );
    assert_eq!(answers, json!([["cp", true], ["cp-2", true], ["192.0.2.3", false]]));
    let without_api = place.command(&["status", "--cluster", &kubeconfig]).output().unwrap();
    assert!(
        without_api.status.code() == Some(2) && String::from_utf8_lossy(&without_api.stderr).contains("--agent"),
        "{without_api:?}"
    );
    assert_eq!(place.command(&["status", "--agent=192.0.2.3"]).output().unwrap().status.code(), Some(2));
}

#[test]
fn the_http_port_tells_only_what_the_docs_list() {
    let net = Net::create();
    let (mut dialer, agent) = (Dialer::apiserver(&net), Agent::start(&net, &[]));
    dialer.dial(Family::V4.cluster_ip(1));
    agent.verdict(Family::V4.cluster_ip(1));
    let ask = |method| hookwatch_lab::api::http(&net.host, agent.place.port, method, "/status").unwrap();
    let (status, docs) =
        (ask("GET").ok().json(), std::fs::read_to_string(hookwatch_lab::source("docs/security.md")).unwrap());
    let fields = [&status, &status["targets"][0]].into_iter().flat_map(|object| object.as_object().unwrap().keys());
    fields.for_each(|field| assert!(docs.contains(&format!("`{field}`")), "{field}"));
    assert_eq!((status["targets"][0]["cause"].as_str(), ask("POST").code), (Some("no_service_rule"), 405));
}
