//! Outages from public issue trackers, each staged by its kind. The fix must be the one that its reporter needed.

use std::net::SocketAddr;

use hookwatch_lab::{
    Agent, Cluster, Event, Family, Hook, eventually,
    hook::{self, Ask, Behaviour, SERVICES, SLICES, Tls},
    pki::Authority,
    until,
};
use serde_json::json;

use crate::workarounds::{verdict_on_a_call, watched_cluster};

/// Stages an outage, and returns its verdict.
type Staging = fn(&Cluster, &Agent) -> Event;

/// Each report, with words that the fix must have.
const REPORTS: [(&str, Staging, &str); 10] = [
    ("GoogleCloudPlatform/k8s-config-connector#406", only_a_common_name, "subject alternative names"),
    ("cert-manager/cert-manager#4901", a_certificate_for_the_old_service, "subject alternative names"),
    ("external-secrets/external-secrets#1306", the_kubelet_answers, "another port than 10250"),
    ("percona/percona-xtradb-cluster-operator#1675", each_replica_has_its_own_authority, "same certificate"),
    ("milo-os/milo#684", only_the_leader_listens, "readiness probe"),
    ("devfile/devworkspace-operator#888", out_of_memory, "Raise its memory limit"),
    ("actions/actions-runner-controller#1159", the_service_is_deleted, " delete validatingwebhookconfiguration"),
    ("metallb/metallb#1823", the_service_is_deleted, "another name"),
    ("kai-scheduler/KAI-Scheduler#751", only_the_pods_are_uninstalled, " delete validatingwebhookconfiguration"),
    ("gopaddle-io/configurator#74", a_deadlock_after_a_reboot, "out of the webhook's namespaceSelector"),
];

#[test]
fn each_gets_the_fix_that_its_reporter_needed() {
    let (cluster, agent) = watched_cluster();
    let mut wrong = Vec::new();
    for (report, stage, needed) in REPORTS {
        println!("{report}");
        let verdict = stage(&cluster, &agent);
        if !verdict.text("fix").contains(needed) {
            wrong.push(format!("{report}: {}. {}", verdict.text("summary"), verdict.text("fix")));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

fn with_names(cluster: &Cluster, names: &[&str]) -> Hook {
    let mut hook = Hook::go(cluster);
    let names = names.iter().map(|name| rcgen::SanType::DnsName((*name).try_into().unwrap())).collect();
    hook.reissue(cluster, |params| params.subject_alt_names = names);
    hook.restart(cluster);
    hook
}

fn only_a_common_name(cluster: &Cluster, agent: &Agent) -> Event {
    verdict_on_a_call(agent, &with_names(cluster, &[]))
}

fn a_certificate_for_the_old_service(cluster: &Cluster, agent: &Agent) -> Event {
    verdict_on_a_call(agent, &with_names(cluster, &["old-name.default.svc"]))
}

fn the_kubelet_answers(cluster: &Cluster, agent: &Agent) -> Event {
    let hook = with_names(cluster, &["worker-10.compute.internal"]);
    let address = SocketAddr::new(hook.backend.ip(), 10250);
    let _kubelet = hook.serve(cluster, address);
    cluster.api.patch(&format!("{SLICES}/{}", hook.name), &json!({"ports": [{"name": "https", "port": 10250}]}));
    until("kube-proxy to follow", || cluster.rules().contains(&address.to_string()));
    agent.await_cached(&address.to_string());
    verdict_on_a_call(agent, &hook)
}

/// The verdict once the first pod has been seen to work while the second fails.
fn verdict_on_the_second_pod(cluster: &Cluster, agent: &Agent, hook: &Hook) -> Event {
    [10, 11].into_iter().for_each(|number| hook.add_ready_pod(number));
    agent.await_names(&hook.target());
    hook.call();
    hook.set_endpoints(cluster, &[10, 11]);
    agent.await_cached(&format!("{}-11", hook.name));
    // Only new connections can reach the second pod, so each burst has more calls than the apiserver keeps connections.
    let verdict = eventually("status to compare the pods", || {
        let burst = Vec::from_iter((0..36).map(|_| hook.start_call(Ask::sleep(250))));
        burst.into_iter().for_each(|call| drop(call.join()));
        let status = agent.place.status();
        let row = status["targets"].as_array()?.iter().find(|row| row["target"] == hook.target())?;
        row["verdict"]["evidence"].to_string().contains("others_answer").then(|| row["verdict"].clone())
    });
    let any_event = agent.first(|event| event.is("call_failed") && event["target"] == hook.target());
    Event { json: verdict, ..any_event }
}

fn each_replica_has_its_own_authority(cluster: &Cluster, agent: &Agent) -> Event {
    let mut hook = Hook::go(cluster);
    hook.certificate =
        Authority::create("own").issue(cluster.net.folder(), &[format!("{}.default.svc", hook.name)], |_| {});
    let _second = hook.replica(cluster, 11, Behaviour::Answer);
    verdict_on_the_second_pod(cluster, agent, &hook)
}

fn only_the_leader_listens(cluster: &Cluster, agent: &Agent) -> Event {
    verdict_on_the_second_pod(cluster, agent, &Hook::go(cluster))
}

fn out_of_memory(cluster: &Cluster, agent: &Agent) -> Event {
    let hook = Hook::go(cluster);
    let container = json!({
        "name": "webhook", "image": "webhook", "imageID": "", "ready": false, "restartCount": 7,
        "state": {"waiting": {"reason": "CrashLoopBackOff"}},
        "lastState": {"terminated": {"reason": "OOMKilled", "exitCode": 137}},
    });
    hook.add_pod(10, &json!({"phase": "Running", "containerStatuses": [container]}));
    hook.set_endpoints(cluster, &[]);
    verdict_on_a_call(agent, &hook)
}

fn the_service_is_deleted(cluster: &Cluster, agent: &Agent) -> Event {
    let hook = Hook::go(cluster);
    cluster.api.delete(&format!("{SERVICES}/{}", hook.name));
    verdict_on_a_call(agent, &hook)
}

/// The first event of a kind about a webhook that is called for new pods, and that has none of its own.
fn with_no_pod(cluster: &Cluster, agent: &Agent, hook: Hook, kind: &str) -> Event {
    hook.register(cluster, &hook::for_new_pods());
    let verdict =
        agent.first(|event| event.is(kind) && event["service"] == hook.target() && event["cause"] == "no_endpoints");
    hook.remove();
    verdict
}

fn only_the_pods_are_uninstalled(cluster: &Cluster, agent: &Agent) -> Event {
    let hook = Hook::service(cluster, Family::V4, Tls::GO);
    hook.select(&json!({"app": hook.name}));
    hook.set_endpoints(cluster, &[]);
    with_no_pod(cluster, agent, hook, "root_cause")
}

fn a_deadlock_after_a_reboot(cluster: &Cluster, agent: &Agent) -> Event {
    let hook = Hook::service(cluster, Family::V4, Tls::GO);
    hook.add_deployment(cluster);
    with_no_pod(cluster, agent, hook, "risk")
}
