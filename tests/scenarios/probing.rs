//! `run --probe`: the rule or the program that drops a call, and how far packets get beyond this host.

use std::net::SocketAddr;

use hookwatch_lab::{
    Agent, Dialer, Event, Family, Net,
    bpf::{DeviceHook, drop_all},
    net::{filter, serve, unfilter},
    overlay::{Overlay, WORKER},
    sleep_ms, until,
};
use nix::sys::signal::Signal;
use serde_json::json;

/// Dials a new Service with a new agent, since one agent's probes are limited in rate. On a busy
/// machine a probe may miss its deadline, and the verdict then goes without it.
fn probed(net: &Net, family: Family, kind: &str) -> Event {
    let mut tries = 0;
    loop {
        let (mut dialer, agent, service) =
            (Dialer::apiserver(net), Agent::start(net, &["--probe"]), family.cluster_ip(1));
        net.translate(family, service, SocketAddr::new(family.pod(10), 8443));
        dialer.dial(service);
        let verdict = agent.verdict(service);
        tries += 1;
        if tries == 3 || verdict["evidence"].as_array().unwrap().iter().any(|evidence| evidence["kind"] == kind) {
            return verdict;
        }
    }
}

const WAYS: [(&str, &str, &str); 2] = [("output", "outbound", "dport"), ("input", "inbound", "sport")];

#[test]
fn an_nftables_rule_or_policy_is_named() {
    let net = Net::create();
    Family::BOTH.into_iter().for_each(|family| serve(&net.pod, (family.pod(10), 8443).into()));
    for (family, (hook, direction, port)) in Family::BOTH.into_iter().flat_map(|family| WAYS.map(|way| (family, way))) {
        filter(&net.host, hook, "udp dport 9 drop");
        filter(&net.host, hook, &format!(r#"tcp {port} 8443 drop comment "no webhooks""#));
        let verdict = probed(&net, family, "rule").expect("dropped_locally");
        let expected = json!({"kind": "rule", "firewall": "nftables", "family": "inet", "table": "fault", "chain": hook, "handle": 3, "comment": "no webhooks"});
        assert_eq!(
            (verdict.evidence("rule"), verdict.evidence("drop")["direction"].as_str()),
            (&expected, Some(direction))
        );
        assert!(
            verdict.text("summary").contains("no webhooks")
                && verdict.text("fix").contains("nft -a list chain inet fault"),
            "{verdict}"
        );
        unfilter(&net.host);

        filter(&net.host, hook, &format!("tcp {port} != 8443 accept"));
        filter(&net.host, hook, "meta l4proto != tcp accept");
        net.host.sh(&format!("nft 'add chain inet fault {hook} {{ policy drop; }}'"));
        let verdict = probed(&net, family, "rule");
        assert_eq!(
            verdict.evidence("rule"),
            &json!({"kind": "rule", "firewall": "nftables", "family": "inet", "table": "fault", "chain": hook})
        );
        assert!(verdict.text("summary").contains("the policy of chain"), "{verdict}");
        unfilter(&net.host);
    }
}

fn an_iptables_rule_or_policy_is_named(variant: &str, firewall: &str) {
    for (family, (hook, _, port)) in Family::BOTH.into_iter().flat_map(|family| WAYS.map(|way| (family, way))) {
        println!("{family:?} {hook}");
        let (net, iptables, hook) = (Net::create(), format!("{}tables-{variant}", family.nft()), hook.to_uppercase());
        serve(&net.pod, (family.pod(10), 8443).into());
        net.host.sh(&format!(
            "{iptables} -N guard; {iptables} -A {hook} -j guard; {iptables} -A guard -p udp -j DROP
            {iptables} -A guard -p tcp --{port} 8443 -m comment --comment 'no webhooks' -j DROP"
        ));
        let verdict = probed(&net, family, "rule").expect("dropped_locally");
        let rule = verdict.evidence("rule");
        let found =
            ["firewall", "family", "table", "chain", "comment"].map(|field| rule[field].as_str().unwrap_or_default());
        assert_eq!(found, [firewall, family.nft(), "filter", "guard", "no webhooks"], "{verdict}");
        assert!(if variant == "legacy" { rule["handle"] == 2 } else { rule["handle"].is_u64() }, "{verdict}");

        net.host.sh(&format!("{iptables} -F; {iptables} -A {hook} ! -p tcp -j ACCEPT; {iptables} -A {hook} -p tcp ! --{port} 8443 -j ACCEPT; {iptables} -P {hook} DROP"));
        let verdict = probed(&net, family, "rule");
        assert!(verdict.evidence("rule")["chain"] == hook && verdict.evidence("rule")["handle"].is_null(), "{verdict}");
    }
}

#[test]
fn an_iptables_nft_rule_or_policy_is_named() {
    an_iptables_rule_or_policy_is_named("nft", "nftables");
}

#[test]
fn an_iptables_legacy_rule_or_policy_is_named() {
    an_iptables_rule_or_policy_is_named("legacy", "iptables_legacy");
}

#[test]
fn a_rule_that_drops_a_tunnels_packets_is_named() {
    let net = Net::create();
    Overlay::Vxlan.lay(&net);
    serve(&net.pod, (Family::V4.pod(10), 8443).into());
    for hook in ["output", "input"] {
        filter(&net.host, hook, "udp dport 8472 drop");
        let verdict = probed(&net, Family::V4, "rule").expect("dropped_locally");
        Overlay::Vxlan.assert_named_in_fix(&verdict);
        assert_eq!(verdict.evidence("rule")["chain"], hook);
        unfilter(&net.host);
    }
}

#[test]
fn a_tc_or_xdp_program_is_named() {
    for (hook, name, cause) in [
        (DeviceHook::TcEgress, "tc_egress", "dropped_locally"),
        (DeviceHook::TcIngress, "tc_ingress", "dropped_locally"),
        (DeviceHook::GenericXdp, "xdp", "dropped_locally"),
        // What a driver drops never becomes a packet, so the program is only a suspect.
        (DeviceHook::DriverXdp, "xdp", "syn_unanswered"),
    ] {
        println!("{hook:?}");
        let net = Net::create();
        serve(&net.pod, (Family::V4.pod(10), 8443).into());
        let _program = drop_all(&net.host, hook);
        let verdict = probed(&net, Family::V4, "program").expect(cause);
        let program = verdict.evidence("program");
        assert!(
            program["dev"] == "eth0" && program["hook"] == name && program["name"] == "lab" && program["id"].is_u64(),
            "{verdict}"
        );
    }
}

#[test]
fn a_filtered_port_is_told_from_a_dead_tunnel_and_a_dead_node() {
    let net = Net::create();
    Overlay::Vxlan.lay(&net);
    for (netns, hook, rule, reach, last_hop, fix) in [
        (&net.pod, "input", "tcp dport 8443 drop", "pod", "192.0.2.254", "Allow TCP"),
        (&net.router, "forward", "udp dport 8472 drop", "node", WORKER, "Allow UDP 8472"),
        (&net.pod, "input", "drop", "not_the_node", "192.0.2.254", "Check that its node 198.51.100.2 is up"),
    ] {
        filter(netns, hook, rule);
        let verdict = probed(&net, Family::V4, "probe").expect("syn_unanswered");
        assert_eq!(
            verdict.evidence("probe"),
            &json!({"kind": "probe", "reach": reach, "last_hop": last_hop}),
            "{verdict}"
        );
        assert!(verdict.text("fix").starts_with(fix), "{verdict}");
        unfilter(netns);
    }
}

/// The SYNs from the control plane that the router has seen since [`count_syns`].
fn syns(net: &Net) -> [u64; 2] {
    let listing = net.router.sh("nft list chain inet fault prerouting");
    let counts = listing.split("packets ").skip(1).map(|rest| rest.split(' ').next().unwrap().parse().unwrap());
    Vec::from_iter(counts).try_into().unwrap()
}

/// Counts those to the pod's other ports, and any to other addresses.
fn count_syns(net: &Net) {
    filter(&net.router, "prerouting", "iifname host ip daddr 10.244.1.10 tcp dport 1 counter");
    filter(&net.router, "prerouting", "iifname host ip daddr != 10.244.1.10 counter");
    filter(&net.router, "forward", "drop");
}

#[test]
fn probes_are_few_and_go_only_to_the_target_and_none_is_sent_unasked() {
    let net = Net::create();
    let services = Vec::from_iter((1..=40).map(|number| net.service(Family::V4, number).0));
    count_syns(&net);
    let generation = || {
        net.host.sh("nft 'add table ip now; delete table ip now; add table ip now'; nft -a list table ip now; nft delete table ip now")
    };
    let handle =
        |listing: String| listing.split("handle ").nth(1).unwrap().lines().next().unwrap().parse::<u64>().unwrap();
    for flags in [&[][..], &["--probe"]] {
        let (mut dialer, agent, before) = (Dialer::apiserver(&net), Agent::start(&net, flags), handle(generation()));
        let began = std::time::Instant::now();
        services.iter().for_each(|service| dialer.dial(service));
        services.iter().for_each(|service| drop(agent.verdict(*service).expect("syn_unanswered")));
        // Each table that is made takes the next handle, and this test makes two.
        let ([probes, elsewhere], tables) = (syns(&net), handle(generation()) - before - 2);
        let allowed = if flags.is_empty() { 0..=0 } else { 1..=10 + began.elapsed().as_secs().div_ceil(2) };
        assert!(
            allowed.contains(&probes) && allowed.contains(&tables) && elsewhere == 0,
            "{flags:?}: {probes} {tables} {elsewhere}"
        );
    }
}

#[test]
fn no_rule_is_left_after_sigkill() {
    let net = Net::create();
    let (service, _) = net.service(Family::V4, 1);
    filter(&net.router, "forward", "drop");
    let rules = || net.host.sh("nft list ruleset");
    let before = rules();
    until("an agent to be killed in the middle of a probe", || {
        let (mut dialer, mut agent) = (Dialer::apiserver(&net), Agent::start(&net, &["--probe"]));
        dialer.dial(service);
        sleep_ms(310);
        agent.daemon.signal(Signal::SIGSTOP);
        let was_tracing = rules().contains("nftrace");
        agent.daemon.signal(Signal::SIGKILL);
        agent.daemon.wait();
        assert_eq!(rules(), before);
        was_tracing
    });
}
