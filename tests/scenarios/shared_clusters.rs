//! No scenario meets what another has left in a shared cluster.

use hookwatch_lab::{
    Cluster, Family, Hook,
    hook::{Ask, SERVICES},
    net::filter,
    shared_cluster::Trace,
    until,
};
use serde_json::json;

#[test]
fn a_used_cluster_is_as_new_or_is_not_used_again() {
    let cluster = Cluster::shared();
    let hook = Hook::go(&cluster);
    filter(&cluster.net.router, "forward", "meta l4proto tcp reject with tcp reset");
    until("a call to fail", || !hook.caller()(Ask::default()).is_ok());
    assert_eq!(cluster.reset(), Err(Trace::RequestsUnderWay));
    drop(hook);

    until("the reset", || cluster.reset().is_ok());
    assert_eq!(cluster.api.get(&format!("{SERVICES}/guard-1")).code, 404);
    assert!(cluster.net.counts.read().unwrap().is_empty());
    let hook = Hook::deploy(&cluster, Family::V4);
    assert_eq!(hook.name, "guard-1");
    hook.call();
    drop(hook);

    cluster.net.host.sh("ip route add blackhole 203.0.113.0/24");
    until("the route to be noticed", || cluster.reset() == Err(Trace::Network));
    cluster.net.host.sh("ip route delete blackhole 203.0.113.0/24");
    cluster.api.patch("/api/v1/nodes/cp", &json!({"spec": {"unschedulable": true}}));
    until("the changed node to be noticed", || cluster.reset() == Err(Trace::Objects));
}
