//! Every fault, in both families and both kube-proxy modes, before three agents at once.

use hookwatch_lab::{
    Agent, Cluster, Family, Fault, Hook, Net,
    agent::Place,
    api::TOKEN,
    cluster::{ProxyMode, kubeconfig},
    hook::SLICES,
    until,
};
use serde_json::{Value, json};

fn every_fault(mode: ProxyMode, family: Family) {
    let mut cluster = Cluster::start_with(Net::create(), mode, |_| {});
    let plain = Agent::start(&cluster.net, &[]);
    let named = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]);
    let unreachable = cluster.net.write("unreachable", kubeconfig("https://127.0.0.1:1", &cluster.authority, TOKEN));
    let applies = |fault: &Fault| fault.has_flow_event() && (*fault != Fault::LinkLocalOnly || family == Family::V6);
    for fault in Fault::ALL.iter().copied().filter(applies) {
        println!("{fault:?}");
        let (cause, mut hook) =
            (fault.story().1, Hook::deploy_with(&cluster, family, Default::default(), &json!({"timeoutSeconds": 2})));
        named.await_names(&hook.target());
        fault.stage(&mut cluster, &mut hook);
        named.await_names(&hook.target());
        let restarted = restart_from(&named, &cluster, &hook, &format!("--kubeconfig={}", unreachable.display()));

        let call = fault.call(&hook);
        fault.strike(&mut hook);
        let verdict = named.verdict(hook.cluster_ip).expect(cause);

        assert_eq!(verdict["service"], hook.target());
        assert_eq!(
            verdict["webhooks"],
            json!([{"name": hook.webhook(), "kind": "validating", "configuration": hook.name, "failure_policy": "Fail", "timeout_seconds": 2}])
        );
        assert!(verdict.text("impact").contains("rejected") && verdict["stale"].is_null(), "{verdict}");
        plain.verdict(hook.cluster_ip).expect(fault.cause_without_names());
        let remembered = restarted.verdict(hook.cluster_ip).expect(cause);
        assert_eq!((&remembered["webhooks"], &remembered["stale"]), (&verdict["webhooks"], &json!(true)));
        assert!(!call.join().unwrap().is_ok(), "the fault must break the call");
        named.failed_call(&hook.webhook()).expect(cause);
        plain.failed_call(&hook.webhook()).expect(fault.cause_without_names());
        plain.assert_counts_equal();
        drop(restarted);

        if matches!(fault, Fault::CniRestart | Fault::SlowWebhook) {
            let end = named.end_of(&verdict).expect(cause);
            assert!(end.is("flow_failed") && end.text("summary").contains("given up"), "{end}");
        }
        hook.remove();
        fault.mend(&mut cluster);
    }
    drop(cluster.plane);
    named.await_no_stalls();
}

/// The timeout is long, so that the call still hangs however slowly the agent starts.
fn an_agent_that_starts_late(mode: ProxyMode, family: Family) {
    use Fault::*;
    let mut cluster = Cluster::start_with(Net::create(), mode, |_| {});
    let witness = Agent::start(&cluster.net, &[]);
    for fault in [NoKubeProxy, PodPortFiltered, HostFirewall, CniRestart, Mtu, MtuInbound, FrozenWebhook] {
        println!("{fault:?}");
        let mut hook = Hook::deploy_with(&cluster, family, Default::default(), &json!({"timeoutSeconds": 30}));
        fault.stage(&mut cluster, &mut hook);
        let call = fault.call(&hook);
        assert!(witness.verdict(hook.cluster_ip).is("flow_stalled"));
        let late = Agent::start(&cluster.net, &[]);
        assert!(!call.is_finished(), "the call must still hang");
        late.verdict(hook.cluster_ip).expect(fault.cause_without_names());
        hook.remove();
        fault.mend(&mut cluster);
    }
}

#[test]
fn a_late_start_with_nftables() {
    Family::BOTH.into_iter().for_each(|family| an_agent_that_starts_late(ProxyMode::Nftables, family));
}

#[test]
fn a_late_start_with_iptables() {
    Family::BOTH.into_iter().for_each(|family| an_agent_that_starts_late(ProxyMode::Iptables, family));
}

/// An agent that has another's state folder, and no API.
fn restart_from(agent: &Agent, cluster: &Cluster, hook: &Hook, flag: &str) -> Agent {
    let (place, cache) = (Place::new(&cluster.net), agent.place.state.join("cluster.json"));
    let pods = |endpoints: &Value, pointer: &str| {
        let each = endpoints.as_array().into_iter().flatten();
        Vec::from_iter(each.map(|endpoint| endpoint.pointer(pointer).cloned()))
    };
    let listed = cluster.api.get(&format!("{SLICES}/{}", hook.name)).ok().json();
    until("the cache to have the present endpoints", || {
        let saved: Value = serde_json::from_slice(&std::fs::read(&cache).unwrap_or_default()).unwrap_or_default();
        let endpoints = &saved["cluster"]["services"][hook.target()]["endpoints"];
        endpoints.is_array() && pods(endpoints, "/pod") == pods(&listed["endpoints"], "/targetRef/name")
    });
    std::fs::create_dir(&place.state).unwrap();
    std::fs::copy(cache, place.state.join("cluster.json")).unwrap();
    place.start(&[flag])
}

#[test]
fn nftables_ipv4() {
    every_fault(ProxyMode::Nftables, Family::V4);
}

#[test]
fn nftables_ipv6() {
    every_fault(ProxyMode::Nftables, Family::V6);
}

#[test]
fn iptables_ipv4() {
    every_fault(ProxyMode::Iptables, Family::V4);
}

#[test]
fn iptables_ipv6() {
    every_fault(ProxyMode::Iptables, Family::V6);
}

#[test]
fn straight_to_the_pod() {
    let mut cluster = Cluster::start_with(Net::create(), ProxyMode::Nftables, |apiserver| {
        _ = apiserver.arg("--enable-aggregator-routing")
    });
    let (plain, named) = (Agent::start(&cluster.net, &[]), Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]));
    for family in Family::BOTH {
        let mut hook = Hook::deploy(&cluster, family);
        named.await_names(&hook.target());
        Fault::PodPortFiltered.stage(&mut cluster, &mut hook);
        let _call = hook.start_call(Default::default());
        plain.verdict(hook.backend).expect("syn_unanswered");
        let verdict = named.verdict(hook.backend).expect("syn_unanswered");
        assert_eq!((verdict.text("service"), verdict.text("backend_node")), (&*hook.target(), "worker-10"));
    }
}
