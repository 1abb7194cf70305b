//! An outage from its first verdict to its entry in `hookwatch incidents`.

use hookwatch_lab::{
    Agent, Cluster, Daemon, Dialer, Family, Hook, Net,
    agent::Place,
    callers::Callers,
    hook::{Ask, Behaviour, VALIDATING},
    net::{filter, unfilter},
    netns::output,
    source, until, unwrapped,
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::calls::fail;

fn fields(incident: &Value, names: &[&str]) -> Value {
    names.iter().map(|name| incident[name].clone()).collect()
}

#[test]
fn it_is_one_incident_across_causes_and_restarts_of_the_agent() {
    let cluster = Cluster::shared();
    let (place, mut hook) =
        (Place::new(&cluster.net), Hook::service(&cluster, Family::V4, hookwatch_lab::hook::Tls::GO));
    let configuration = json!({"metadata": {"name": "policy-engine"}, "webhooks": [hook.entry(&cluster, &json!({}))]});
    cluster.api.create(VALIDATING, &configuration);
    let (mut agent, unnamed) = (place.start(&[&cluster.kubeconfig_flag()]), Agent::start(&cluster.net, &[]));
    agent.await_names(&hook.target());
    until("a call", || hook.call().is_ok() && agent.find_metric("calls_total", &["answered"]) > Some(0));

    let mut failed = 0;
    for (behaviour, signal) in [(Behaviour::Error500, Signal::SIGKILL), (Behaviour::Panic, Signal::SIGTERM)] {
        hook.behave(behaviour);
        failed += fail(&hook, 60);
        let saved = || std::fs::read_to_string(place.state.join("incidents.json")).unwrap_or_default();
        until("the figures to be saved", || {
            signal == Signal::SIGTERM || saved().contains(&format!("\"rejected\":{failed},"))
        });
        until("the count", || place.incidents(&[])[0]["rejected"] == failed);
        agent.daemon.signal(signal);
        agent.daemon.wait();
        let [open] = &place.incidents(&[])[..] else { panic!("not one incident") };
        assert_eq!(fields(open, &["rejected", "end"]), json!([failed, null]), "with the agent down");
        drop(agent);
        agent = place.start(&[&cluster.kubeconfig_flag()]);
    }
    hook.server = None;
    failed += fail(&hook, 30);
    hook.behave(Behaviour::Answer);
    hook.restart(&cluster);
    hook.call();

    let expected = json!([hook.target(), ["bad_response", "reset", "refused"], failed, 0]);
    for (agent, exact) in [(&agent, false), (&unnamed, true)] {
        let closed = agent.first(|event| event.is("incident_closed"));
        let [listed] = &agent.place.incidents(&[])[..] else { panic!("not one incident") };
        for incident in [listed, &closed.json] {
            assert_eq!(fields(incident, &["target", "causes", "rejected", "admitted_unchecked"]), expected);
            assert!(incident["exact"] == exact && incident["webhooks"][0]["name"] == hook.webhook(), "{incident}");
        }
        assert_eq!(agent.place.history(&[]).iter().filter(|event| event["event"] == "incident_opened").count(), 1);
    }
    assert_eq!(cluster.net.counts.read().unwrap()[&(hook.webhook(), "rejected")], failed);
    assert!(unwrapped(&place.text(&["incidents"])).contains(&format!("at least {failed} rejected")));
    let end = place.incidents(&[])[0]["end"].as_str().unwrap().to_owned();
    for (flags, count) in
        [(["--since", &*end], 1), (["--since", "1ms"], 0), (["--until", "1h"], 0), (["--webhook", "policy-engine"], 1)]
    {
        assert_eq!(place.incidents(&flags).len(), count, "{flags:?}");
    }

    assert_eq!(place.history(&["--webhook=policy-engine"]), place.history(&["--webhook", &hook.webhook()]));
    for command in [&["tail", "--no-follow"][..], &["incidents"]] {
        let said = |name: &str| {
            String::from_utf8(place.command(command).args(["--webhook", name]).output().unwrap().stderr).unwrap()
        };
        assert!(
            said("gaurd").contains("gaurd matches no webhook")
                && said("gaurd").contains(&hook.webhook())
                && said("policy-engine").is_empty()
        );
    }
}

/// The pooled connections fall silent, and then the dials go unanswered.
#[test]
fn in_text_it_is_its_first_verdict_and_its_end() {
    let cluster = Cluster::shared();
    let (hook, place) = (Hook::go(&cluster), Place::new(&cluster.net));
    let mut agent =
        Daemon::piped(&mut place.command(&["run", "-o", "text", &cluster.kubeconfig_flag()]), cluster.net.folder());
    agent.await_ready("hookwatch", |agent| agent.log().contains("serving"));
    until("its risk", || place.find_metric("risk", &["single_replica"]).is_some());
    let (callers, since) =
        (Callers::start(&hook, 20, Ask::default()), humantime::format_rfc3339_micros(std::time::SystemTime::now()));
    callers.await_passed(40);
    filter(&cluster.net.router, "forward", "drop");
    callers.await_failed(60);
    unfilter(&cluster.net.router);
    until("its end", || place.incidents(&[])[0]["end"].is_string());
    let (failed, text) = (callers.stop(), place.text(&["tail", "--no-follow", &format!("--since={since}")]));
    println!("{text}");
    assert!(
        text.lines().filter(|line| !line.starts_with(' ')).count() < 8
            && text.matches("way out").count() == 1
            && text.contains("syn_unanswered")
            && unwrapped(&text).ends_with(&format!(": {failed} rejected"))
    );
    assert!(place.text(&["tail", "--no-follow", "--verbose"]).lines().count() > 200);
    agent.signal(Signal::SIGTERM);
    assert!(
        std::io::read_to_string(agent.child.stdout.take().unwrap()).unwrap().ends_with(&text),
        "`run` prints the same"
    );
}

#[test]
fn where_calls_are_not_seen_it_counts_flows_and_claims_no_request() {
    let net = Net::create();
    let (mut dialer, agent, (service, _)) =
        (Dialer::apiserver(&net), Agent::start(&net, &[]), net.service(Family::V4, 1));
    net.host.sh("ip route del default");
    dialer.ask(&format!("fail {service} 25"));
    agent.await_metric("flow_failures_total", &[], 25);
    net.restore_host();
    dialer.open(service);
    agent.first(|event| event.is("incident_closed"));
    let [incident] = &agent.place.incidents(&[])[..] else { panic!("not one incident") };
    assert_eq!(
        fields(incident, &["target", "causes", "failed_flows", "rejected", "exact"]),
        json!([service, ["no_route"], 25, 0, false])
    );
    let report = output(&mut agent.place.command(&["incidents", "-o", "markdown"]));
    for words in ["the default route was removed", "✗ [route]", "| Requests rejected | not known"] {
        assert!(report.contains(words), "{words}:\n{report}");
    }
}

#[test]
fn the_output_of_tail_is_read_however_it_was_saved() {
    let net = Net::create();
    let (place, journal) = (Place::new(&net), source("tests/fixtures/state-v1/journal/0000000000000001.jsonl"));
    let from = |content: &[u8]| format!("--from={}", net.write("saved", content).display());
    let text = std::fs::read_to_string(&journal).unwrap().split_once('\n').unwrap().1.to_owned();
    let clean = place.incidents(&[&format!("--from={}", source("tests/fixtures/state-v1").display())]);
    assert_eq!(clean.len(), 3);
    let pretty = |line: &str| format!("{:#}\n", serde_json::from_str::<Value>(line).unwrap());
    let variants: [(&str, Vec<u8>); 8] = [
        ("nothing", text.clone().into()),
        ("a BOM and CRLF", format!("\u{feff}{}", text.replace('\n', "\r\n")).into()),
        ("PowerShell's UTF-16", format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("jq", String::from_iter(text.lines().map(pretty)).into()),
        ("a pod's log", String::from_iter(text.lines().map(|line| format!("[pod/a] {line}\nINFO serving\n"))).into()),
        ("times with an offset", text.replace("Z\"", "+00:00\"").replace("2026-12-25T", "2026-12-25 ").into()),
        ("itself twice", text.repeat(2).into()),
        ("a last line that is cut", format!("{text}{}", &text[..50]).into()),
    ];
    for (how, content) in variants {
        assert_eq!(place.incidents(&[&from(&content)]), clean, "with {how}");
    }
    for (content, words) in
        [(text.replacen("}\n", ",}\n", 1), "line 1 is a damaged event"), (String::new(), "is empty")]
    {
        let output = place.command(&["incidents", &from(content.as_bytes())]).output().unwrap();
        assert!(
            output.status.success() && unwrapped(&String::from_utf8_lossy(&output.stderr)).contains(words),
            "{output:?}"
        );
    }
    let as_text = place.text(&["incidents", &from(text.as_bytes())]);
    for (flag, words) in [
        (from(as_text.as_bytes()), "tail -o json"),
        ("--from=/no/such".into(), "/no/such"),
        ("--since=1h".into(), "no agent is running"),
    ] {
        let output = place.command(&["incidents", &flag]).output().unwrap();
        assert!(
            output.status.code() == Some(2) && String::from_utf8_lossy(&output.stderr).contains(words),
            "{output:?}"
        );
    }
}

#[test]
fn figures_that_cannot_be_read_are_kept_and_stop_nothing() {
    let net = Net::create();
    let place = Place::new(&net);
    std::fs::create_dir(&place.state).unwrap();
    std::fs::write(place.state.join("incidents.json"), r#"{"hookwatch_incidents":2,"incidents":[]}"#).unwrap();
    let agent = place.start(&[]);
    until("the warning", || agent.daemon.log().contains("from a later release"));
    assert!(place.state.join("incidents.json.unreadable").exists() && place.incidents(&[]).is_empty());
}
