//! `bypass` and `restore` on a real apiserver.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use hookwatch_lab::{
    Agent, Cluster, Family, Fault, Hook, Net,
    agent::Place,
    callers::Callers,
    eventually,
    hook::{self, Ask, Behaviour, MUTATING, PODS, Tls, VALIDATING},
    laptop::Laptop,
    netns::output,
    prometheus::Prometheus,
    sleep_ms,
    terminal::Terminal,
    until, unwrapped,
};
use serde_json::{Value, json};

use crate::workarounds::{verdict_on_a_call, watched_cluster, write_passes};

/// The folder of a chart that has one object.
pub fn chart_of(net: &Net, object: &Value) -> String {
    let folder = net.fresh("chart");
    std::fs::create_dir_all(folder.join("templates")).unwrap();
    std::fs::write(folder.join("Chart.yaml"), "{apiVersion: v2, name: guard, version: 1.0.0}").unwrap();
    std::fs::write(folder.join("templates/object.yaml"), format!("{object:#}")).unwrap();
    folder.display().to_string()
}

/// Returns its JSON.
#[track_caller]
fn run(cluster: &Cluster, arguments: &str, status: i32) -> Value {
    let (code, report) = cluster.responder().hookwatch(&format!("{arguments} --yes"));
    assert_eq!(code, status, "{arguments}: {report}");
    report
}

#[track_caller]
fn bypass(cluster: &Cluster, hook: &Hook) -> Value {
    run(cluster, &format!("bypass {}", hook.webhook()), 0)
}

/// "failurePolicy of guard-1.example.com", for each change.
fn changed(report: &Value) -> Vec<String> {
    let named = |change: &Value| format!("{} of {}", change["field"], change["webhook"]).replace('"', "");
    report["changes"].as_array().unwrap().iter().map(named).collect()
}

fn entry_of(cluster: &Cluster, hook: &Hook) -> Value {
    cluster.api.get(&format!("{VALIDATING}/{}", hook.name)).json()["webhooks"][0].take()
}

fn stopped(cluster: &Cluster) -> Hook {
    let mut hook = Hook::go(cluster);
    hook.server = None;
    hook
}

#[test]
fn a_bypass_is_shown_and_warned_of_until_it_is_restored() {
    let (cluster, agent) = watched_cluster();
    let monitor = Place::new(&cluster.net).start_monitor(&[&cluster.kubeconfig_flag(), "--interval=2s"]);
    let (laptop, prometheus) =
        (Laptop::join(&cluster.net, &cluster.authority), Prometheus::start(&cluster.net, &[&agent]));
    let (healthy, mut hook) = (Hook::go(&cluster), stopped(&cluster));
    hook.add_ready_pod(10);
    let before = cluster.responder().webhooks();
    assert_eq!(changed(&bypass(&cluster, &healthy)), [""; 0]);

    let callers = Callers::start(&hook, 2, Ask::default());
    let has_alert = |name: &str| prometheus.alerts().iter().any(|alert| alert["labels"]["alertname"] == name);
    until("the page", || has_alert("HookwatchFlowsFailing"));
    let way_out = verdict_on_a_call(&agent, &hook)["workaround"]["bypass"].as_str().unwrap().to_owned();
    assert!(way_out.starts_with(&format!("hookwatch bypass {} --kubeconfig", hook.webhook())), "{way_out}");
    let report = run(&cluster, way_out.trim_start_matches("hookwatch "), 0);
    assert_eq!(changed(&report), [format!("failurePolicy of {}", hook.webhook())]);
    assert!(
        report["summary"].as_str().unwrap().contains("dry-run CREATE of configmaps") && write_passes(&hook),
        "{report}"
    );

    println!("while calls still fail");
    for daemon in [&agent, &monitor] {
        daemon
            .first(|event| event.is("risk") && event["cause"] == "bypassed")
            .assert_says("fix", &format!("hookwatch restore {}", hook.webhook()));
    }
    until("the page to give way to a warning", || {
        assert!(!has_alert("HookwatchWebhookFailingOpen"));
        has_alert("HookwatchRisk") && !has_alert("HookwatchFlowsFailing")
    });
    run(&cluster, "restore", 1);
    assert_eq!(entry_of(&cluster, &hook)["failurePolicy"], "Ignore");

    println!("once the fault is mended");
    hook.restart(&cluster);
    for daemon in [&agent, &monitor] {
        daemon.first(|event| event["cause"] == "bypassed" && event["evidence"][0]["works_again"] == true);
    }
    callers.stop();
    assert!(unwrapped(&agent.place.text(&["status"])).contains("hookwatch restore"));
    let (status, findings) = laptop.check(&["--strict", "--ignore=single_replica"]);
    assert!(status == 1 && findings.len() == 1, "{findings:?}");
    findings[0].clone().expect("bypassed").assert_says("summary", "works again");

    println!("from another machine");
    output(&mut laptop.command(&["hookwatch", "restore", &hook.target(), "--yes"]));
    assert_eq!(cluster.responder().webhooks(), before);
    cluster.responder().assert_no_trace();
    agent.first(|event| event.is("bypass_ended"));
    assert_eq!(laptop.check(&["--strict", "--ignore=single_replica"]).0, 0);
    let incident = agent.place.incidents(&["--webhook", &hook.name]).remove(0);
    let response = incident["response"].to_string();
    assert!(response.contains("was bypassed") && response.contains("has ended"), "{incident}");
    assert_eq!(
        incident["admitted_unchecked"],
        cluster.net.counts.read().unwrap()[&(hook.webhook(), "admitted_unchecked")]
    );
}

#[test]
fn helms_next_upgrade_and_rollback_go_through() {
    let cluster = Cluster::shared();
    let (responder, mut hook) = (cluster.responder(), Hook::service(&cluster, Family::V4, Tls::GO));
    hook.server = None;
    assert!(responder.try_command("helm version --short").stdout.starts_with(b"v4."), "this needs Helm 4");
    let metadata = json!({"name": hook.name, "labels": {"release": "r{{ .Release.Revision }}"}});
    let webhooks = [hook.entry(&cluster, &json!({"failurePolicy": "Fail"}))];
    let object = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration", "metadata": metadata, "webhooks": webhooks});
    let upgrade = format!("helm upgrade --install guard {}", chart_of(&cluster.net, &object));
    responder.run(&upgrade);

    let ways = ["--yes", "--print | sh"].map(|how| format!("hookwatch bypass {} {how}", hook.webhook()));
    for (way, helm) in ways.iter().zip([&upgrade, "helm rollback guard"]) {
        println!("{way}; {helm}");
        until("writes to fail", || !write_passes(&hook));
        responder.run(way);
        until("writes to pass", || write_passes(&hook));
        responder.run(helm);
        assert_eq!(entry_of(&cluster, &hook)["failurePolicy"], "Fail");
        assert_eq!(changed(&run(&cluster, "restore", 0)), [""; 0]);
        responder.assert_no_trace();
    }
    bypass(&cluster, &hook);
    run(&cluster, "restore --force", 0);
    responder.run(&upgrade);

    println!("a plain patch does conflict");
    responder.run(&format!(
        r#"kubectl patch validatingwebhookconfiguration {} -p '{}'"#,
        hook.name,
        json!({"webhooks": [{"name": hook.webhook(), "failurePolicy": "Ignore"}]})
    ));
    assert!(!responder.try_command(&upgrade).status.success());
}

#[test]
fn each_configuration_is_restored_alone_and_others_changes_stay() {
    let mut cluster = Cluster::start();
    let agent = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]);
    let mut hook = Hook::go(&cluster);
    hook.register_as(MUTATING, &cluster, &json!({"name": "mutate.example.com"}));
    Fault::PodPortFiltered.stage(&mut cluster, &mut hook);
    let (responder, before) = (cluster.responder(), cluster.responder().webhooks());
    let put_back = json!({"webhooks": [{"name": "mutate.example.com", "failurePolicy": "Fail", "timeoutSeconds": 3}]});
    let as_gitops_would =
        || responder.run(&format!("kubectl patch mutatingwebhookconfiguration {} -p '{put_back}'", hook.name));

    println!("with kubectl alone");
    responder.during_workaround(&verdict_on_a_call(&agent, &hook), as_gitops_would);
    println!("with hookwatch");
    assert_eq!(changed(&bypass(&cluster, &hook)).len(), 4);
    as_gitops_would();
    // The second finds the first one's changes in force, and keeps their old values.
    assert_eq!(changed(&run(&cluster, &format!("bypass {}", hook.target()), 0)).len(), 2);
    as_gitops_would();
    let healthy = Hook::service(&cluster, Family::V4, Tls::GO).entry(&cluster, &json!({}));
    let mut own = entry_of(&cluster, &hook);
    own["timeoutSeconds"] = json!(7);
    cluster.api.patch(&format!("{VALIDATING}/{}", hook.name), &json!({"webhooks": [healthy, own]}));

    assert_eq!(changed(&run(&cluster, "restore --force", 0)), [format!("failurePolicy of {}", hook.webhook())]);
    let after = responder.webhooks();
    assert_eq!(
        (&after[0][1]["failurePolicy"], &after[0][1]["timeoutSeconds"], &after[1]),
        (&json!("Fail"), &json!(7), &before[1])
    );
    responder.assert_no_trace();
}

/// Puts some members of a webhook back as soon as they change, until it is dropped.
struct Controller(Arc<AtomicBool>);

impl Controller {
    fn start(cluster: &Cluster, hook: &Hook, name: &str, members: &'static [&str]) -> Self {
        let (api, wanted, stop) = (cluster.api.clone(), entry_of(cluster, hook), Arc::<AtomicBool>::default());
        let (path, has_stopped) = (format!("{VALIDATING}/{}?fieldManager={name}", hook.name), stop.clone());
        std::thread::spawn(move || {
            while !has_stopped.load(Relaxed)
                && let Ok(reply) = api.try_request("GET", &path, &Value::Null)
            {
                let mut object = reply.json();
                if members.iter().any(|member| object["webhooks"][0][member] != wanted[member]) {
                    members.iter().for_each(|member| object["webhooks"][0][member] = wanted[member].clone());
                    let _ = api.try_request("PUT", &path, &object);
                }
                sleep_ms(100);
            }
        });
        Self(stop)
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn a_change_that_is_put_back_gives_way_to_one_that_holds_or_to_the_truth() {
    let cluster = Cluster::shared();
    let hook = Hook::go(&cluster);
    hook.behave(Behaviour::Hang);
    let before = cluster.responder().webhooks();

    let istio = Controller::start(&cluster, &hook, "pilot-discovery", &["failurePolicy"]);
    assert_eq!(changed(&bypass(&cluster, &hook)), [format!("objectSelector of {}", hook.webhook())]);
    assert!(write_passes(&hook) && entry_of(&cluster, &hook)["timeoutSeconds"] == 2);
    run(&cluster, "restore", 1);
    hook.behave(Behaviour::Answer);
    run(&cluster, "restore --wait 1m", 0);
    assert_eq!(cluster.responder().webhooks(), before);
    drop(istio);

    hook.behave(Behaviour::Error500);
    let _kyverno =
        Controller::start(&cluster, &hook, "kyverno", &["failurePolicy", "timeoutSeconds", "objectSelector"]);
    let notes = run(&cluster, &format!("bypass {}", hook.webhook()), 1)["notes"].to_string();
    assert!(notes.contains("put back by kyverno") && notes.contains("forceFailurePolicyIgnore"), "{notes}");
    assert_eq!(cluster.responder().webhooks(), before);
    cluster.responder().assert_no_trace();
}

#[test]
fn one_step_covers_all_that_stands_in_the_way() {
    let (cluster, agent) = watched_cluster();
    let (responder, healthy) = (cluster.responder(), Hook::go(&cluster));

    println!("a patch that does not apply, with the way out from check");
    let patching = Hook::service(&cluster, Family::V4, Tls::GO);
    patching.register_as(MUTATING, &cluster, &json!({}));
    patching.behave(Behaviour::PatchThatDoesNotApply);
    let callers = Callers::start(&patching, 2, Ask::default());
    let laptop = Laptop::join(&cluster.net, &cluster.authority);
    let found = laptop.check(&[]).1.into_iter().find(|it| it["severity"] == "error").unwrap().expect("bad_response");
    callers.stop();
    responder.prove_workaround(&found, || write_passes(&patching));
    assert_eq!(changed(&bypass(&cluster, &patching)), [format!("objectSelector of {}", patching.webhook())]);
    assert!(write_passes(&patching));

    println!("two webhooks on one server, of which the busy one fails open");
    let mut shared = Hook::deploy_with(&cluster, Family::V4, Tls::GO, &json!({"failurePolicy": "Ignore"}));
    let rules = json!([{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["secrets"]}]);
    let quiet = shared.entry(&cluster, &json!({"name": "quiet.example.com", "rules": rules}));
    cluster.api.create(VALIDATING, &json!({"metadata": {"name": "quiet"}, "webhooks": [quiet]}));
    agent.await_cached("quiet.example.com");
    shared.server = None;
    shared.call();
    let verdict = agent.failed_call(&shared.webhook());
    assert_eq!(verdict["outcome"], "admitted_unchecked");
    verdict.assert_says("blocked", "CREATE of secrets");
    assert_eq!(changed(&bypass(&cluster, &shared)), ["failurePolicy of quiet.example.com"]);

    println!("two engines that block each other's pods");
    cluster.api.create("/api/v1/namespaces/default/serviceaccounts", &json!({"metadata": {"name": "default"}}));
    let engines = [(); 2].map(|()| Hook::service(&cluster, Family::V4, Tls::GO));
    for engine in &engines {
        engine.set_endpoints(&cluster, &[]);
        engine.register(&cluster, &hook::for_new_pods());
    }
    let pod = json!({"metadata": {"name": "engine"}, "spec": {"containers": [{"name": "it", "image": "it"}]}});
    let pods_pass = || cluster.api.request("POST", &format!("{PODS}?dryRun=All"), &pod).is_ok();
    let found = laptop.check(&[]).1.into_iter().find(|it| it["target"] == engines[0].target()).unwrap();
    let [command, undo] = ["command", "undo"].map(|member| found["workaround"][member].as_str().unwrap());
    responder.run(command);
    until("pods to pass", pods_pass);
    responder.run(undo);
    assert_eq!(changed(&bypass(&cluster, &engines[0])).len(), 2);
    assert!(pods_pass());
    assert_eq!(changed(&run(&cluster, &format!("restore {} --force", engines[0].webhook()), 0)).len(), 2);

    println!("a conversion");
    let mut converter = Hook::service(&cluster, Family::V4, Tls::GO);
    let (crd, _) = (converter.convert(&cluster), converter.store_widget());
    converter.server = None;
    let report = run(&cluster, &format!("bypass {crd}"), 1);
    assert!(changed(&report).is_empty() && report["notes"].to_string().contains("No safe workaround"), "{report}");
    assert_eq!(entry_of(&cluster, &healthy)["failurePolicy"], "Fail");
}

#[test]
fn webhooks_that_fail_open_and_hang_past_the_requests_deadline() {
    let cluster = Cluster::shared();
    let hook = Hook::service(&cluster, Family::V4, Tls::GO);
    let entry = |number| {
        hook.entry(
            &cluster,
            &json!({"name": format!("hang-{number}.example.com"), "failurePolicy": "Ignore", "timeoutSeconds": 10}),
        )
    };
    cluster.api.create(
        MUTATING,
        &json!({"metadata": {"name": "hanging"}, "webhooks": [entry(0), entry(1), entry(2), entry(3)]}),
    );
    hook.behave(Behaviour::Hang);
    let report = run(&cluster, "bypass hang-0.example.com", 0);
    assert_eq!(changed(&report), [0, 1, 2, 3].map(|number| format!("timeoutSeconds of hang-{number}.example.com")));
    assert!(write_passes(&hook));
}

#[test]
fn it_asks_on_a_terminal_and_needs_yes_without_one() {
    let cluster = Cluster::shared();
    let (hook, place) = (stopped(&cluster), Place::new(&cluster.net));
    let refused = cluster.responder().try_command(&format!("hookwatch bypass {} < /dev/null", hook.webhook()));
    assert!(
        refused.status.code() == Some(2) && String::from_utf8_lossy(&refused.stderr).contains("--yes"),
        "{refused:?}"
    );
    let unknown = cluster.responder().try_command("hookwatch bypass guard-1.example.org --yes");
    assert!(
        unknown.status.code() == Some(2) && String::from_utf8_lossy(&unknown.stderr).contains(&hook.webhook()),
        "{unknown:?}"
    );

    let answer = |command: &str, key: &str, shown: &[&str], policy: &str| {
        let terminal =
            Terminal::run(&cluster.net, &place, &format!("{command} {} {}", hook.webhook(), cluster.kubeconfig_flag()));
        terminal.await_words(&[shown, &["lab, at 127.0.0.1:6443", "[y/N]"]].concat());
        terminal.press(&[key, "Enter"]);
        let screen = eventually("its end", || Some(terminal.screen()).filter(|screen| screen.contains("status ")));
        println!("{screen}");
        assert!(screen.contains(if key == "y" { "status 0" } else { "status 1" }));
        assert_eq!(entry_of(&cluster, &hook)["failurePolicy"], policy);
    };
    answer("bypass", "n", &["failurePolicy from Fail to Ignore", "requests are not validated"], "Fail");
    cluster.responder().assert_no_trace();
    answer("bypass", "y", &["refused"], "Ignore");
    answer("restore --force", "y", &["failurePolicy from Ignore to Fail"], "Fail");
}
