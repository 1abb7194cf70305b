//! From the chart of an old release to this one, on nodes with real kubelets.

use hookwatch_lab::{artefact, real_cluster::RealCluster, source};

#[test]
fn an_upgrade_keeps_the_journal_and_the_names() {
    let cluster = RealCluster::with_images(&[artefact("HOOKWATCH_FIXTURES", "released.oci.tar")]);
    cluster.await_webhook();
    cluster.install(
        &artefact("HOOKWATCH_FIXTURES", "released").join("deploy/chart"),
        &["--set=image.tag=released,extraArgs={--response-stall=2s}"],
    );
    cluster.net.host.sh("ip route add unreachable 10.96.0.0/16");
    let old = cluster.tail().first(|event| event.is("path_broken") && event["service"] == "default/guard");
    cluster.net.host.sh("ip route del unreachable 10.96.0.0/16");

    cluster.install(&source("deploy/chart"), &["--reuse-values", "--set=image.tag=,extraArgs={--probe}"]);
    let events = cluster.tail();
    assert_eq!(events.first(|event| event["seq"] == old["seq"]).json, old.json);
    events.first(|event| event.is("started") && event["seq"].as_u64() > old["seq"].as_u64());
    cluster.assert_agent_sees_calls();
}
