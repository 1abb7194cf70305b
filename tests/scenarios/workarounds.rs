//! Each workaround is run against the real apiserver: writes must pass, and the undo must leave no trace.

use hookwatch_lab::{
    Agent, Cluster, Event, Family, Fault, Hook, SharedCluster,
    hook::{self, Ask, Behaviour, MUTATING, Tls, VALIDATING},
    laptop::Laptop,
    netns::output,
    until, unwrapped,
};
use serde_json::json;

pub fn watched_cluster() -> (SharedCluster, Agent) {
    let cluster = Cluster::shared();
    let agent = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]);
    (cluster, agent)
}

pub fn write_passes(hook: &Hook) -> bool {
    hook.caller()(Ask::default()).is_ok()
}

/// The agent names its kubeconfig, and the laptop needs no flag.
#[track_caller]
fn assert_same_workaround(on_the_laptop: &Event, of_the_agent: &Event) {
    let flags = format!(" {}", of_the_agent.text("cluster_flags"));
    // The commands record when they were made.
    let without_times = |event: &Event| {
        let text = event["workaround"].to_string().replace(&flags, "");
        String::from_iter(text.split('"').filter(|part| !part.ends_with("Z\\\\\\")))
    };
    assert_eq!(without_times(on_the_laptop), without_times(of_the_agent));
}

/// Makes one call, which must fail.
pub fn verdict_on_a_call(agent: &Agent, hook: &Hook) -> Event {
    agent.await_names(&hook.target());
    assert!(!write_passes(hook));
    agent.first(|event| event.is("call_failed") && event["target"] == hook.target())
}

#[test]
fn a_webhook_that_is_down_fails_open_and_one_that_hangs_does_so_sooner() {
    let mut cluster = Cluster::start();
    let agent = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]);
    let laptop = Laptop::join(&cluster.net, &cluster.authority);
    for (fault, hangs) in [(Fault::PortClosed, false), (Fault::PodPortFiltered, true)] {
        let mut hook = Hook::go(&cluster);
        hook.add_ready_pod(10);
        fault.stage(&mut cluster, &mut hook);
        let verdict = verdict_on_a_call(&agent, &hook);
        let blocked = format!("CREATE of configmaps, in all namespaces, for objects with hook={}", hook.name);
        assert_eq!(verdict["blocked"], blocked);
        assert_eq!(verdict["workaround"]["command"].to_string().contains("timeoutSeconds"), hangs, "{verdict}");
        if !hangs {
            let findings = laptop.check(&["--ignore=single_replica"]).1;
            assert_same_workaround(&findings[0], &verdict);
        }
        let postmortem = output(&mut agent.place.command(&["incidents", "--webhook", &hook.name, "-o", "markdown"]));
        for text in [unwrapped(&agent.place.text(&["status"])), postmortem] {
            assert!(
                text.contains(&blocked) && text.contains(&format!("hookwatch bypass {}", hook.webhook())),
                "{text}"
            );
        }
        cluster.responder().prove_workaround(&verdict, || write_passes(&hook));
        hook.remove();
        fault.mend(&mut cluster);
    }
}

#[test]
fn each_answer_that_cannot_be_used_is_named_and_has_a_way_around_it() {
    let (cluster, agent) = watched_cluster();
    let table = [
        (Behaviour::PatchThatDoesNotApply, MUTATING, "does not apply", "JSON patch"),
        (Behaviour::PatchThatIsNoList, MUTATING, "not a JSON patch", "list of operations"),
        (Behaviour::PatchWithoutItsType, MUTATING, "patchType", "patchType: JSONPatch"),
        (Behaviour::PatchThatDoesNotApply, VALIDATING, "validating webhook may not send", "mutating"),
        (Behaviour::WrongUid, VALIDATING, "uid", "copy request.uid"),
        (Behaviour::WrongVersion, VALIDATING, "apiVersion", "admissionReviewVersions"),
        (Behaviour::NoResponse, VALIDATING, "no response", "under `response`"),
    ];
    for (behaviour, kind, summary, fix) in table {
        println!("{behaviour} from {kind}");
        let hook = Hook::service(&cluster, Family::V4, Tls::GO);
        hook.register_as(kind, &cluster, &json!({}));
        hook.behave(behaviour);
        let verdict = verdict_on_a_call(&agent, &hook).expect("bad_response");
        verdict.assert_says("summary", summary);
        verdict.assert_says("fix", fix);
        verdict.assert_never_says("hunter2");
        cluster.responder().prove_workaround(&verdict, || write_passes(&hook));
        hook.behave(Behaviour::Answer);
        hook.call();
    }
}

#[test]
fn a_command_changes_only_its_own_entry_even_once_that_has_moved() {
    let (cluster, agent) = watched_cluster();
    let (healthy, mut broken) =
        (Hook::service(&cluster, Family::V4, Tls::GO), Hook::service(&cluster, Family::V4, Tls::GO));
    broken.server = None;
    let [first, second] = [&healthy, &broken].map(|hook| hook.entry(&cluster, &json!({})));
    let metadata = json!({"name": "shared", "annotations": {"argocd.argoproj.io/tracking-id": "platform"}});
    cluster.api.create(VALIDATING, &json!({"metadata": metadata, "webhooks": [first, second]}));
    until("the webhook to be called", || !write_passes(&broken));
    agent.await_names(&broken.target());
    assert!(!write_passes(&broken));
    let verdict = agent.first(|event| event.is("call_failed") && event["workaround"].is_object());
    verdict.assert_says("workaround_note", "Argo CD");

    let (path, responder) = (format!("{VALIDATING}/shared"), cluster.responder());
    let policies = || [0, 1].map(|index| cluster.api.get(&path).json()["webhooks"][index]["failurePolicy"].take());
    responder.during_workaround(&verdict, || assert_eq!(policies(), ["Fail", "Ignore"]));

    // As `status` shows it.
    let status = agent.place.text(&["status"]);
    let shown = status.lines().find_map(|line| line.trim().strip_prefix("way out")).unwrap();
    responder.run(&format!("{shown} --yes"));
    assert_eq!(policies(), ["Fail", "Ignore"]);
    responder.run("hookwatch restore --yes --force");

    cluster.api.patch(&path, &json!({"webhooks": [second, first]}));
    responder.during_workaround(&verdict, || assert_eq!(policies(), ["Ignore", "Fail"]));
}

#[test]
fn a_conversion_has_no_workaround_and_a_webhook_that_fails_open_needs_none() {
    let (cluster, agent) = watched_cluster();
    let mut converter = Hook::service(&cluster, Family::V4, Tls::GO);
    let (crd, widget) = (converter.convert(&cluster), converter.store_widget());
    agent.await_names(&converter.target());
    converter.server = None;
    assert!(!cluster.api.get(&widget).is_ok());
    let verdict = agent.failed_call(&crd);
    verdict.assert_says("workaround_note", "No safe workaround");
    verdict.assert_says("blocked", &crd);
    assert!(verdict["workaround"].is_null());

    let mut open = Hook::deploy_with(&cluster, Family::V4, Tls::GO, &json!({"failurePolicy": "Ignore"}));
    agent.await_names(&open.target());
    open.server = None;
    open.call();
    let verdict = agent.failed_call(&open.webhook());
    assert!(verdict["workaround"].is_null() && verdict["blocked"].is_null(), "{verdict}");
}

#[test]
fn a_deployment_that_cannot_create_its_pods() {
    let (cluster, agent) = watched_cluster();
    let (_controllers, responder) = (cluster.start_controllers(), cluster.responder());
    let risk = |hook: &Hook, rule: &str| {
        agent.first(|event| {
            event["cause"] == "no_endpoints" && event["service"] == hook.target() && event["root_cause"]["rule"] == rule
        })
    };

    println!("a policy refuses them");
    let enforce = |level| {
        let labels = json!({"pod-security.kubernetes.io/enforce": level});
        cluster.api.patch("/api/v1/namespaces/default", &json!({"metadata": {"labels": labels}}));
    };
    enforce("restricted");
    let refused = Hook::go(&cluster);
    refused.add_deployment(&cluster);
    let verdict = risk(&refused, "pods_refused").expect("no_endpoints");
    verdict.assert_why("pods_refused", &["violates PodSecurity"]);
    verdict.assert_never_says("scale it up");
    enforce("privileged");
    responder.run_from_fix(&verdict, "rollout restart");
    until("its pods", || refused.pod_count() >= 2);

    println!("the webhook itself refuses them");
    let deadlocked = Hook::service(&cluster, Family::V4, Tls::GO);
    deadlocked.set_endpoints(&cluster, &[]);
    deadlocked.register(&cluster, &hook::for_new_pods());
    deadlocked.add_deployment(&cluster);
    let verdict = risk(&deadlocked, "deadlock").expect("no_endpoints");
    let laptop = Laptop::join(&cluster.net, &cluster.authority);
    let found = laptop.check(&[]).1.into_iter().find(|finding| finding["service"] == deadlocked.target()).unwrap();
    assert_same_workaround(&found, &verdict);
    assert_eq!(deadlocked.pod_count(), 0);
    responder.during_workaround(&verdict, || {
        responder.run_from_fix(&found, "rollout restart");
        until("its pods", || deadlocked.pod_count() >= 2);
    });
}
