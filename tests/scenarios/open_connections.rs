//! Slow webhooks on each TLS stack, whose handshakes leave different traces in TCP's counters.

use hookwatch_lab::{
    Agent, Cluster, Family, Fault, Hook, healthy,
    hook::{Ask, Stack, Tls},
    sleep_ms,
};
use nix::sys::signal::Signal;
use serde_json::json;

#[test]
fn a_slow_call_is_seen_on_every_stack_first_later_and_busy() {
    let cluster = Cluster::shared();
    let agents = [Agent::start(&cluster.net, &[]), Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()])];
    for tls in Tls::all() {
        let [first, later, busy] =
            [(); 3].map(|()| Hook::deploy_with(&cluster, Family::V4, tls, &json!({"timeoutSeconds": 2})));
        agents[1].await_names(&busy.target());
        later.call();
        sleep_ms(600);
        let mut calls = Vec::new();
        for (hook, calls_before) in [(&first, 0), (&later, 0), (&busy, 40)] {
            healthy::back_to_back(hook, calls_before);
            calls.push(hook.start_call(Ask::sleep(5000)));
            sleep_ms(50);
        }
        for (name, hook) in [("first", &first), ("later", &later), ("busy", &busy)] {
            let live = agents
                .each_ref()
                .map(|agent| agent.verdict(hook.cluster_ip).expect("slow_response").is("flow_stalled"));
            println!("{tls:?} {name}: seen live {live:?}");
            assert_eq!(live, [true; 2]);
        }
        calls.into_iter().for_each(|call| assert!(!call.join().unwrap().is_ok()));
    }
    for agent in &agents {
        assert!(agent.matching(|event| event["flow"].is_u64() && event["cause"] != "slow_response").is_empty());
    }
}

#[test]
fn a_webhook_that_stops_reading_is_slow_and_then_recovers() {
    let cluster = Cluster::shared();
    let (agent, hook) = (
        Agent::start(&cluster.net, &[]),
        Hook::deploy_with(&cluster, Family::V4, Tls::default(), &json!({"timeoutSeconds": 30})),
    );
    hook.call();
    hook.server.as_ref().unwrap().signal(Signal::SIGSTOP);
    let call = hook.start_call(Ask { request_bytes: 1_000_000, ..Ask::default() });
    let verdict = agent.verdict(hook.cluster_ip).expect("slow_response");
    assert!(verdict.text("summary").contains("stopped reading"), "{verdict}");
    hook.server.as_ref().unwrap().signal(Signal::SIGCONT);
    call.join().unwrap().ok();
    let end = agent.end_of(&verdict);
    assert!(end.is("flow_recovered") && end["elapsed_ms"].as_u64() >= verdict["elapsed_ms"].as_u64(), "{end}");
}

#[test]
fn an_agent_that_starts_in_the_middle_of_a_call_sees_it_hang_or_crash() {
    let cluster = Cluster::shared();
    for (family, stack) in [(Family::V4, Stack::Rustls), (Family::V6, Stack::OpenSsl)] {
        for fault in [Fault::SlowWebhook, Fault::CrashInCall] {
            let mut hook =
                Hook::deploy_with(&cluster, family, Tls { stack, ..Tls::default() }, &json!({"timeoutSeconds": 30}));
            healthy::back_to_back(&hook, 3);
            sleep_ms(200);
            let _call = fault.call(&hook);
            sleep_ms(200);
            let agent =
                Agent::start(&cluster.net, if fault == Fault::CrashInCall { &["--response-stall=20s"] } else { &[] });
            fault.strike(&mut hook);
            agent.verdict(hook.cluster_ip).expect(fault.story().1);
        }
    }
}
