//! `run` and `incidents` where a count, a state or a sentence could say more than was observed.

use hookwatch_lab::{
    Agent, Cluster, Family, Hook,
    agent::Place,
    callers::Callers,
    healthy,
    hook::{Ask, Behaviour, Tls, VALIDATING},
    net::{filter, unfilter},
    program, sleep_ms, until,
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::calls::{accounts_for, fail, state, with_and_without_names};

fn rows(agent: &Agent) -> Vec<Value> {
    agent.place.status()["targets"].as_array().unwrap().clone()
}

#[test]
fn two_configurations_with_a_webhook_of_one_name_are_counted_apart() {
    let cluster = Cluster::shared();
    let (agents, up, mut down) =
        (with_and_without_names(&cluster), Hook::go(&cluster), Hook::service(&cluster, Family::V4, Tls::GO));
    let entry = down.entry(&cluster, &json!({"name": up.webhook()}));
    cluster.api.create(VALIDATING, &json!({"metadata": {"name": "second"}, "webhooks": [entry]}));
    agents[0].await_names(&down.target());
    down.server = None;
    for _ in 0..5 {
        up.call();
        assert!(!down.caller()(Ask::default()).is_ok());
    }
    up.call();
    let labels = [[up.target(), down.target()], [up.cluster_ip.to_string(), down.cluster_ip.to_string()]];
    for (agent, [up, down]) in agents.iter().zip(&labels) {
        for (target, outcome, count) in
            [(up, "answered", 6), (up, "rejected", 0), (down, "rejected", 5), (down, "answered", 0)]
        {
            agent.await_metric("calls_total", &[target, outcome], count);
        }
        let state =
            |target: &String| rows(agent).into_iter().find(|row| row["target"] == *target).unwrap()["state"].take();
        assert_eq!([state(up), state(down)], ["ok", "failing"]);
    }
    assert_eq!(agents[0].failed_call(&up.webhook())["webhooks"][0]["configuration"], "second");
    let [incident] = &agents[0].place.incidents(&[])[..] else { panic!("not one incident") };
    assert_eq!((&incident["configurations"], &incident["rejected"]), (&json!(["second"]), &json!(5)));
}

#[test]
fn a_webhook_that_hangs_is_slow_however_fresh_its_connections_and_whatever_it_does_afterwards() {
    let cluster = Cluster::shared();
    let agents = with_and_without_names(&cluster);
    for behaviour in [Behaviour::Hang, Behaviour::HangThenAbort].repeat(3) {
        let hook = Hook::go(&cluster);
        (0..10).for_each(|_| drop(hook.call()));
        hook.behave(behaviour);
        for call in Vec::from_iter((0..20).map(|_| hook.start_call(Ask::default()))) {
            assert!(!call.join().unwrap().is_ok());
        }
        for agent in &agents {
            accounts_for(agent, &hook, 20, "slow_response");
            let others = agent
                .matching(|it| it.is_to(hook.cluster_ip) && it.is("flow_failed") && it["cause"] != "slow_response");
            assert!(others.is_empty(), "{}", others[0]);
        }
    }
}

#[test]
fn a_bad_answer_is_given_no_status_that_nobody_sent_and_none_of_it_is_repeated() {
    let cluster = Cluster::shared();
    let agent = Agent::start(&cluster.net, &[]);
    for (behaviour, words) in [
        (Behaviour::PatchNotBase64, "patch is not base64"),
        (Behaviour::Garbage, "is not a JSON object"),
        (Behaviour::HtmlAsJson, "is not a JSON object"),
        (Behaviour::PoseAsTheTransport, "HTTP status 400"),
    ] {
        let hook = Hook::go(&cluster);
        hook.behave(behaviour);
        let reply = hook.caller()(Ask::default());
        let event = accounts_for(&agent, &hook, 1, "bad_response");
        assert!(
            event.text("summary").contains(words) && !event.to_string().contains("hunter2"),
            "{event}\n{}",
            reply.body
        );
    }
}

#[test]
fn conversions_that_hang_for_thirty_seconds_have_their_flows_cause() {
    let cluster = Cluster::start();
    let (agents, hook) = (with_and_without_names(&cluster), Hook::service(&cluster, Family::V4, Tls::GO));
    let (crd, widget) = (hook.convert(&cluster), hook.store_widget());
    hook.behave(Behaviour::Hang);
    std::thread::scope(|scope| {
        for _ in 0..10 {
            scope.spawn(|| cluster.api.try_request("GET", &widget, &Value::Null));
        }
    });
    for agent in &agents {
        until("the failures", || agent.find_metric("call_failures_total", &[&crd]) >= Some(10));
        let others = agent.matching(|event| event.is("call_failed") && event["cause"] != "slow_response");
        assert!(others.is_empty(), "{}", others[0]);
    }
}

#[test]
fn a_first_start_under_failing_traffic_gives_one_row_which_recovers() {
    let cluster = Cluster::shared();
    let mut hook = Hook::go(&cluster);
    hook.server = None;
    let callers = Callers::start(&hook, 20, Ask::sleep(290));
    let agent = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]);
    agent.await_names(&hook.target());
    hook.restart(&cluster);
    callers.await_passed(5);
    callers.stop();
    until(
        "one row",
        || matches!(&rows(&agent)[..], [row] if row["target"] == hook.target() && row["state"] != "failing"),
    );
}

#[test]
fn an_aggregated_api_stops_failing_when_its_network_is_back() {
    let cluster = Cluster::shared();
    let (agent, aggregated) =
        (Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]), healthy::Aggregated::start(&cluster));
    let list = || cluster.api.try_request("GET", "/apis/aggregated.example.com/v1/things?timeout=2s", &Value::Null);
    let row = || rows(&agent).into_iter().find(|row| row["target"] == aggregated.service.target()).unwrap_or_default();
    filter(&cluster.net.router, "forward", "drop");
    until("a failed flow", || list().is_ok() && row()["failures"].as_u64() > Some(0));
    unfilter(&cluster.net.router);
    until("it to work again", || list().is_ok_and(|reply| reply.is_ok()) && row()["state"] == "degraded");
}

#[test]
fn an_incident_is_whole_or_not_exact_after_a_full_disk() {
    let cluster = Cluster::shared();
    let (place, hook) = (Place::new(&cluster.net), Hook::go(&cluster));
    let mount = "mkdir $HOOKWATCH_STATE_DIR; mount -t tmpfs -o size=256k state $HOOKWATCH_STATE_DIR";
    let mut holder = cluster.net.host.command_after(mount, "sleep");
    let holder = hookwatch_lab::Daemon::start(place.apply(holder.arg("600")), cluster.net.folder());
    let folder = format!("/proc/{}/root{}", holder.pid(), place.state.display());
    until("the mount", || std::fs::read_to_string(format!("/proc/{}/comm", holder.pid())).unwrap() == "sleep\n");
    let mut agent = place.start_command(
        place.apply(&mut cluster.net.host.command(program("hookwatch"))).arg("run").env("HOOKWATCH_STATE_DIR", &folder),
    );
    hook.behave(Behaviour::Error500);
    let mut failed = fail(&hook, 5);
    sleep_ms(1000);
    assert!(std::fs::write(format!("{folder}/filler"), vec![0; 1 << 20]).is_err());
    failed += fail(&hook, 200);
    hook.behave(Behaviour::Answer);
    hook.call();
    agent.first(|event| event.is("incident_closed"));
    let stored = || place.incidents(&["--from", &folder]).remove(0);
    assert!(stored()["exact"] == false || stored()["rejected"] == failed, "{}", stored());
    std::fs::remove_file(format!("{folder}/filler")).unwrap();
    agent.daemon.signal(Signal::SIGTERM);
    agent.daemon.wait();
    assert!(stored()["rejected"] == failed && stored()["end"].is_string(), "{}", stored());
}

#[test]
fn an_incident_that_spans_a_damaged_file_is_not_exact_and_ends() {
    let cluster = Cluster::shared();
    let (place, hook) = (Place::new(&cluster.net), Hook::go(&cluster));
    hook.behave(Behaviour::Error500);
    let agent = place.start(&[]);
    fail(&hook, 30);
    drop(agent);
    std::fs::write(place.state.join("incidents.json"), "{\"hookwatch_inc").unwrap();
    let agent = place.start(&[]);
    fail(&hook, 5);
    hook.behave(Behaviour::Answer);
    hook.call();
    assert_eq!(agent.first(|event| event.is("incident_closed"))["exact"], false);
    let [incident] = &place.incidents(&[])[..] else { panic!("not one incident") };
    assert!(incident["exact"] == false && incident["end"].is_string(), "{incident}");
    assert_eq!(state(&agent, &hook)["state"], "degraded");
}
