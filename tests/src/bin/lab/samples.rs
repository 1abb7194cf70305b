//! Follows the manual through one outage, and puts each command's real output in it.
//!
//! A sample is a `console` block that begins with `$ ` and its command, or a `text` block under `<!-- NAME -->`.

use std::{collections::BTreeMap, path::PathBuf};

use hookwatch_lab::{
    Cluster, Daemon, Family, Fault, Hook,
    agent::Place,
    callers::Callers,
    eventually,
    hook::{Ask, Behaviour, Tls},
    prometheus::Prometheus,
    sleep_ms, source, until,
    workload::Stage,
};
use serde_json::json;

const READER_KEY: &str = "the key of the samples";
/// It stands for the lab's own, whose folder is new in each run.
const SHOWN_KUBECONFIG: &str = "/home/sre/.kube/production";

struct Samples<'a> {
    place: &'a Place,
    kubeconfig: PathBuf,
    /// By the text that stands before each.
    taken: BTreeMap<String, String>,
}

impl Samples<'_> {
    fn output_of(&self, command: &str) -> String {
        let mut shell = self.place.netns.command("sh");
        self.place.apply(&mut shell).current_dir(source("tests/fixtures"));
        shell.env("HOME", self.kubeconfig.parent().unwrap());
        shell.env("KUBECONFIG", &self.kubeconfig).env("HOOKWATCH_OUTPUT", "text").env("HOOKWATCH_NODE", "cp-1");
        // The lab is root already.
        let result = shell.args(["-c", &format!("sudo() {{ \"$@\"; }}; {command}")]).output().unwrap();
        assert!(matches!(result.status.code(), Some(0 | 1)), "{command}: {result:?}");
        // kubectl's errors are what its user sees. hookwatch writes only its progress there.
        let errors = if command.starts_with("kubectl") { result.stderr } else { Vec::new() };
        String::from_utf8([result.stdout, errors].concat()).unwrap()
    }

    fn run(&mut self, command: &str) {
        self.taken.insert(format!("```console\n$ {command}\n"), self.output_of(command));
    }

    fn name(&mut self, name: &str, text: &str) {
        self.taken.insert(format!("<!-- {name} -->\n```text\n"), text.to_owned());
    }

    fn write(&self) {
        let pages = std::fs::read_dir(source("docs")).unwrap().map(|entry| entry.unwrap().path());
        let mut unused = self.taken.clone();
        for page in pages.filter(|page| page.extension().is_some_and(|it| it == "md")).chain([source("README.md")]) {
            let mut text = std::fs::read_to_string(&page).unwrap();
            let mut stale = text.matches("```console\n").count() + text.matches("-->\n```text\n").count();
            for (opening, sample) in &self.taken {
                let Some(start) = text.find(opening).map(|place| place + opening.len()) else { continue };
                // A sample that has fences of its own stands between longer ones.
                let fence = if text[..start - opening.len()].ends_with('`') { "\n````" } else { "\n```" };
                let end = start + text[start - 1..].find(fence).unwrap();
                let sample = sample.replace(self.kubeconfig.to_str().unwrap(), SHOWN_KUBECONFIG);
                text.replace_range(start..end, &format!("{}\n", sample.trim_end()));
                unused.remove(opening);
                stale -= 1;
            }
            assert_eq!(stale, 0, "{} shows a command that is not run here", page.display());
            std::fs::write(page, text).unwrap();
        }
        assert!(unused.is_empty(), "no page shows {:?}", unused.keys());
    }
}

fn with_two_pods(cluster: &Cluster) -> (Hook, Daemon) {
    let mut hook = Hook::service(cluster, Family::V4, Tls::GO);
    [10, 11].into_iter().for_each(|pod| hook.add_ready_pod(pod));
    let replica = hook.replica(cluster, 11, Behaviour::Answer);
    hook.set_endpoints(cluster, &[10, 11]);
    (hook, replica)
}

pub fn take() {
    let mut cluster = Cluster::start();
    let in_default = json!({"matchLabels": {"kubernetes.io/metadata.name": "default"}});
    let [(mut hook, _replica), (mut healthy, healthy_replica)] = [(); 2].map(|()| with_two_pods(&cluster));
    healthy.register(&cluster, &json!({"timeoutSeconds": 10}));
    cluster.net.host.sh("ip route add 10.244.0.0/16 via 192.0.2.254");
    let key = cluster.net.write("key", READER_KEY);
    cluster
        .responder()
        .run(&format!("kubectl -n kube-system create secret generic hookwatch-reader --from-file={}", key.display()));
    let (place, kubeconfig) = (Place::as_in_the_readme(&cluster.net), cluster.kubeconfig_flag());
    let agent =
        place.start(&[&kubeconfig, "--node=cp-1", "--listen=:9447", &format!("--reader-key={}", key.display())]);
    let prometheus = Prometheus::start(&cluster.net, &[&agent]);
    let mut samples = Samples { place: &place, kubeconfig: cluster.kubeconfig.clone(), taken: BTreeMap::new() };
    healthy.call();
    hook.register(&cluster, &json!({"timeoutSeconds": 10, "objectSelector": {}, "namespaceSelector": in_default}));
    agent.await_names(&hook.target());

    Fault::PodPortFiltered.stage(&mut cluster, &mut hook);
    samples.output_of("kubectl create configmap settings");
    agent.failed_call(&hook.webhook());
    let mut first = agent.first(|event| event.is("flow_stalled")).json;
    first.as_object_mut().unwrap().retain(|field, _| !field.starts_with("workaround"));
    samples.name("event", &first.to_string());
    let callers = Callers::start(&hook, 3, Ask::default());
    let page =
        eventually("the alert", || prometheus.alerts().into_iter().find(|it| it["labels"]["severity"] == "critical"));
    let [summary, description] = ["summary", "description"].map(|part| page["annotations"][part].as_str().unwrap());
    samples.name("page", &format!("{summary}\n{}", description.replace(". ", ".\n")));
    for command in [
        "hookwatch status --cluster",
        "sudo hookwatch trace guard-1.example.com | head -n 10",
        "hookwatch check --via apiserver",
        "curl -s 127.0.0.1:9447/metrics | grep '^hookwatch_call_failures'",
    ] {
        samples.run(command);
    }
    callers.stop();

    samples.run("hookwatch bypass guard-1.example.com --yes");
    until("a write to pass", || samples.output_of("kubectl create configmap settings").contains("created"));
    hookwatch_lab::net::unfilter(&cluster.net.router);
    samples.run("hookwatch restore --yes --wait 5m");
    cluster.responder().assert_no_trace();
    until("the incident to end", || {
        hook.call();
        sleep_ms(500);
        !agent.matching(|event| event.is("incident_closed")).is_empty()
    });
    samples.run("sudo hookwatch incidents --since 2h");
    samples.run("hookwatch incidents --cluster --webhook guard-1 -o markdown | head -n 9");

    let stage = Stage::start(&cluster);
    let workload = stage.deploy(&healthy, |_| {});
    workload.serve(&healthy);
    drop(healthy_replica);
    workload.roll_out_a_missing_image(&mut healthy);
    until("a write to fail", || !healthy.caller()(Ask::default()).is_ok());
    agent.root_cause(&healthy.target(), "image_pull");
    let status = samples.output_of("hookwatch status");
    samples.name("reason", status.split("\n\n").find(|part| part.starts_with("no_endpoints")).unwrap());
    samples.write();
}
