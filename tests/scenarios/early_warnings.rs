//! What `run` warns of while all calls still work, and what a postmortem then says came before.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use hookwatch_lab::{
    Agent, Cluster, Family, Hook,
    callers::Callers,
    hook::{Ask, Tls, VALIDATING},
    netns::output,
    pki::Authority,
    until,
};
use serde_json::json;

use crate::workarounds::{watched_cluster, write_passes};

const DAY: Duration = Duration::from_hours(24);

fn seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap().as_secs()
}

#[test]
fn certificates_are_known_from_the_apiservers_own_connections() {
    let (cluster, now) = (Cluster::shared(), SystemTime::now());
    let serving = |age: Duration, left: Duration| {
        let mut hook = Hook::go(&cluster);
        hook.reissue(&cluster, |params| {
            (params.not_before, params.not_after) = ((now - age).into(), (now + left).into())
        });
        hook.restart(&cluster);
        hook
    };
    let (mut old, short_lived) = (serving(360 * DAY, 5 * DAY), serving(DAY / 2, DAY / 2));
    let authority = Authority::create_with("old", |params| params.not_after = (now + 3 * DAY).into());
    let uncalled = Hook::service(&cluster, Family::V4, Tls::GO);
    let client = json!({"service": {"namespace": "default", "name": uncalled.name}, "caBundle": authority.bundle()});
    uncalled.register(&cluster, &json!({"clientConfig": client}));

    // This connection is older than the agent, which sees no handshake.
    old.call();
    let agent = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]);
    agent.await_names(&old.target());
    [&old, &short_lived].into_iter().for_each(|hook| drop(hook.call()));
    let await_expiry = |hook: &Hook, which, left| {
        agent.await_metric("certificate_expiry_timestamp_seconds", &[&hook.target(), which], seconds(now + left));
    };
    await_expiry(&old, "\"serving\"", 5 * DAY);
    await_expiry(&short_lived, "\"serving\"", DAY / 2);
    await_expiry(&uncalled, "\"ca\"", 3 * DAY);

    let warning = |hook: &Hook| {
        agent.first(|event| event["cause"] == "certificate_expiring" && event["service"] == hook.target())
    };
    warning(&old).assert_says("summary", "expires in 4 days");
    warning(&uncalled).assert_says("summary", "The CA");
    assert_eq!(agent.alarms().len(), 2, "{:?}", agent.alarms());

    old.reissue(&cluster, |_| {});
    old.restart(&cluster);
    until("the warning to end", || {
        write_passes(&old) && agent.find_metric("risk", &["certificate_expiring", &old.webhook()]).is_none()
    });
}

#[test]
fn answers_that_near_the_timeout_warn_once_and_are_in_the_postmortem() {
    let (cluster, agent) = watched_cluster();
    let hook = Hook::deploy_with(&cluster, Family::V4, Tls::GO, &json!({"timeoutSeconds": 5}));
    agent.await_names(&hook.target());
    assert_eq!(agent.metric("webhook_timeout_seconds", &[&hook.webhook()]), 5);
    hook.call();
    let callers = Callers::start(&hook, 2, Ask::sleep(3600));
    callers.await_passed(6);
    let is_the_warning = |event: &hookwatch_lab::Event| event.is("risk") && event["cause"] == "latency_near_timeout";
    agent.first(is_the_warning).assert_says("summary", "near its timeout of 5 s");
    callers.await_passed(2);
    assert_eq!((callers.stop(), agent.matching(is_the_warning).len()), (0, 1));

    let other_bundle = Authority::create("other").bundle();
    let client = json!({"service": {"namespace": "default", "name": hook.name}, "caBundle": other_bundle});
    let entry = hook.entry(&cluster, &json!({"clientConfig": client, "timeoutSeconds": 5}));
    cluster.api.patch(&format!("{VALIDATING}/{}", hook.name), &json!({"webhooks": [entry]}));
    agent.await_cached(&other_bundle);
    until("a write to fail", || !write_passes(&hook));
    agent.failed_call(&hook.webhook()).expect("certificate_invalid");
    let postmortem = output(&mut agent.place.command(&["incidents", "-o", "markdown"]));
    for words in [&format!("the caBundle of {} was changed", hook.webhook()), "timeout", "hookwatch bypass"] {
        assert!(postmortem.contains(words), "no {words:?} in {postmortem}");
    }
}
