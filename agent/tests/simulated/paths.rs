//! Paths that break and come back, with no traffic.

use hookwatch::{diagnose::Input, model::*};
use serde_json::{Value, json};

use crate::{
    agent::{Agent, SECOND},
    cluster::{self, TARGET, assert_says, healthy, webhook},
};

fn change_route(agent: &mut Agent, prefix: &str, added: bool) {
    let prefix = prefix.parse().unwrap();
    agent.host.unrouted = if added { Vec::new() } else { vec![prefix] };
    agent.give(Input::Changed(Netns(0), Change::Route { prefix, added, refusal: None }));
    agent.wait(SECOND);
}

fn members(events: Vec<Value>, member: &str) -> Value {
    events.iter().map(|event| event[member].clone()).collect()
}

#[test]
fn a_lost_route_breaks_the_paths_behind_it_until_it_is_back() {
    let mut agent = Agent::watching(healthy());
    change_route(&mut agent, "10.96.0.0/16", false);
    let broken = agent.events("path_broken");
    assert_says(&broken[0], "summary", "the route to 10.96.0.0/16 was removed 20 ms ago");
    assert_eq!(members(broken.clone(), "cause"), json!(["no_route", "no_route"]));
    assert_eq!([&broken[0]["range"], &broken[1]["target"]], ["10.96.0.0/16", TARGET]);
    let status = agent.status();
    assert_eq!((&status["ranges"][0]["up"], &status["targets"][0]["state"]), (&json!(false), &json!("broken")));

    agent.wait(100 * SECOND);
    assert_eq!(agent.events("path_broken").len(), 2, "a path that stays broken is reported once");

    change_route(&mut agent, "10.96.0.0/16", true);
    assert_eq!(members(agent.events("path_restored"), "cause"), json!(["no_route", "no_route"]));
    assert_eq!(agent.status()["targets"][0]["path_up"], true);
}

#[test]
fn a_change_with_no_notification_is_found_within_half_a_minute() {
    let mut agent = Agent::watching(healthy());
    agent.host.has_no_carrier = true;
    agent.wait(30 * SECOND);
    assert_eq!(members(agent.events("path_broken"), "cause"), json!(vec!["link_down"; 4]));
}

#[test]
fn a_route_that_is_replaced_in_two_steps_breaks_nothing() {
    let mut agent = Agent::watching(healthy());
    let prefix = "0.0.0.0/0".parse().unwrap();
    agent.host.unrouted.push(prefix);
    agent.give(Input::Changed(Netns(0), Change::Route { prefix, added: false, refusal: None }));
    agent.wait(SECOND / 200);
    change_route(&mut agent, "0.0.0.0/0", true);
    assert_eq!(agent.events("path_broken"), [json!(null); 0]);
}

#[test]
fn one_address_of_a_name_that_works_is_enough() {
    let by_url = webhook(json!({"client": {"url": {"host": "hook.example.com", "port": 443}}}));
    for (addresses, broken) in [(&["2001:db8::9", "198.51.100.9"][..], 0), (&["2001:db8::9"], 1)] {
        let hosts = [("hook.example.com".into(), addresses.iter().map(|ip| ip.parse().unwrap()).collect())].into();
        let agent = Agent::watching(Cluster { webhooks: vec![by_url.clone()], hosts, ..Cluster::default() });
        assert_eq!(agent.events("path_broken").len(), broken, "{addresses:?}");
    }
}

#[test]
fn a_host_behind_a_tunnel_needs_no_route() {
    let mut apiserver = cluster::apiserver();
    apiserver.profile.egress = Egress::Tunnel(TunnelKind::Grpc);
    let mut agent = Agent::start(apiserver);
    agent.host.unrouted.push("0.0.0.0/0".parse().unwrap());
    agent.see(healthy());
    assert_eq!(agent.events("path_broken"), [json!(null); 0]);
}

#[test]
fn routes_are_looked_up_as_the_apiservers_user() {
    let mut agent = Agent::start(Process { uid: 997, ..cluster::apiserver() });
    agent.host.refused_user = Some(997);
    agent.wait(SECOND);
    assert_says(&agent.only("path_broken"), "summary", "prohibit");
}
