//! The two promises: every name that a release had still exists, and all that it stored still opens.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use clap::CommandFactory;
use hookwatch::{
    commands::Cli,
    diagnose::{Input, incidents},
    model::*,
    observe::files::yaml::{self, Node},
    report::{http, metrics},
    state::{self, journal::Journal},
};
use serde_json::{Value, json};

use crate::{
    agent::{Agent, SECOND, rejected},
    cluster::{self, CLUSTER_IP, webhook},
    schema,
};

fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// Each name with its group, as in the releases' lists.
#[derive(Default)]
struct Names(BTreeSet<(String, String)>);

impl Names {
    fn add(&mut self, group: &str, names: impl IntoIterator<Item = impl ToString>) {
        self.0.insert((group.into(), String::new()));
        self.0.extend(names.into_iter().map(|name| (group.into(), name.to_string())));
    }

    fn add_commands(&mut self) {
        let mut cli = Cli::command();
        cli.build();
        for command in cli.get_subcommands() {
            for flag in command.get_arguments() {
                let long = flag.get_long().map(|long| format!("--{long}"));
                let short = flag.get_short().map(|short| format!("-{short}"));
                let variable = flag.get_env().map(|name| name.display().to_string());
                self.add(&format!("command {}", command.get_name()), [long, short, variable].into_iter().flatten());
            }
        }
    }

    fn add_events(&mut self) {
        let fields = &schema::generate()["properties"];
        let keys = |object: &Value| Vec::from_iter(object.as_object().unwrap().keys().cloned());
        self.add("fields", keys(fields));
        for (name, field) in fields.as_object().unwrap() {
            self.add(
                &format!("field {name}"),
                field["enum"].as_array().into_iter().flatten().filter_map(Value::as_str),
            );
        }
        self.add("field webhooks", keys(&fields["webhooks"]["items"]["properties"]));
        for kind in fields["evidence"]["items"]["oneOf"].as_array().unwrap() {
            let group = format!("evidence {}", kind["properties"]["kind"]["const"].as_str().unwrap());
            for part in kind["oneOf"].as_array().into_iter().flatten().chain([kind]) {
                self.add(&group, keys(&part["properties"]));
            }
        }
    }

    /// From an agent that has had every kind of trouble.
    fn add_metrics(&mut self) {
        let mut agent = Agent::watching(cluster::with_pods(1));
        agent.connect(CLUSTER_IP, Phase::Refused);
        agent.call(&webhook(json!({})), rejected(ErrorKind::NotTls));
        agent.wait(5 * SECOND);
        let status = Status { version: "1".into(), ..serde_json::from_value(agent.status()).unwrap() };
        for series in metrics::render(&status).lines().filter(|line| !line.starts_with('#')) {
            let (name, labels) = series.split_once(['{', ' ']).unwrap();
            let labels = labels.split(',').filter_map(|label| Some(label.split_once('=')?.0));
            self.add(&format!("metric {}", name.trim_end_matches("_bucket")), labels);
        }
    }

    fn add_deployment(&mut self) {
        let document = |path| yaml::parse(&std::fs::read(source(path)).unwrap()).unwrap().remove(0);
        for group in document("deploy/chart/files/alerts.yaml").find(&["groups"]).unwrap().items() {
            let rules = group.find(&["rules"]).unwrap().items().iter();
            self.add(
                "rules",
                rules.filter_map(|rule| rule.find(&["record"]).or(rule.find(&["alert"])).and_then(Node::text)),
            );
        }
        for (name, value) in document("deploy/chart/values.yaml").entries() {
            self.add("chart values", value.entries().map(|(inner, _)| format!("{name}.{inner}")).chain([name.into()]));
        }
        self.add("routes", http::ROUTES);
    }
}

#[test]
fn every_name_of_every_release_still_exists() {
    let mut names = Names::default();
    names.add_commands();
    names.add_events();
    names.add_metrics();
    names.add_deployment();
    let (mut missing, mut count) = (Vec::new(), 0);
    for release in std::fs::read_dir(source("tests/fixtures/releases")).unwrap() {
        let list = std::fs::read_to_string(release.unwrap().path()).unwrap();
        for (group, promised) in list.lines().skip(1).map(|line| line.split_once(':').unwrap()) {
            for name in promised.split(' ') {
                count += 1;
                missing.extend((!names.0.contains(&(group.into(), name.into()))).then(|| format!("{group}: {name}")));
            }
        }
    }
    assert!(count > 600 && missing.is_empty(), "of {count} names, these are gone: {missing:#?}");
}

/// Each must be read whole: written again, it gives the same JSON.
fn records(folder: &Path) -> Vec<Record> {
    let read = |line: &state::journal::Line| {
        let record: Record = serde_json::from_str(&line.json).unwrap();
        assert_eq!(json!(record), serde_json::from_str::<Value>(&line.json).unwrap());
        assert_ne!(record.event.kind(), EventKind::Other, "{}", line.json);
        record
    };
    Journal::in_folder(folder).after(0).unwrap().iter().map(read).collect()
}

/// Whether each member of `stored` is in `read` too, which may have later ones besides.
fn holds(read: &Value, stored: &Value) -> bool {
    match stored {
        Value::Object(members) => members.iter().all(|(name, member)| holds(&read[name], member)),
        Value::Array(items) => items.iter().enumerate().all(|(index, item)| holds(&read[index], item)),
        _ => read == stored,
    }
}

#[test]
fn every_releases_journal_and_cluster_cache_open_whole() {
    for (folder, events) in [("state-v1", 14), ("state-0.2.0", 34)] {
        let folder = source("tests/fixtures").join(folder);
        assert_eq!(records(&folder).len(), events);
        let cache = state::cluster_cache(&folder);
        let stored: Value = serde_json::from_slice(&std::fs::read(&cache.path).unwrap()).unwrap();
        assert!(holds(&json!(cache.read().unwrap()), &stored["cluster"]), "{folder:?}");
    }
}

#[test]
fn the_incidents_of_release_0_2_0_are_listed_and_the_open_one_is_taken_over() {
    let folder = source("tests/fixtures/state-0.2.0");
    let open_incidents = state::open_incidents(&folder).read().unwrap().unwrap();
    let now = open_incidents[1].last_failure + SECOND;
    let node = NodeRecords {
        is_live: false,
        node: "cp-1".into(),
        records: records(&folder).iter().map(Into::into).collect(),
        open_incidents: open_incidents.clone(),
    };
    let figures = |Incident { target, cost, end, .. }: &Incident| {
        json!([target, cost.rejected, cost.admitted_unchecked, end.is_some()])
    };
    let listed = Value::from_iter(incidents::reports(vec![node], None, now).map(|report| figures(&report.incident)));
    assert_eq!(listed, json!([["default/guard-1", 14, 0, true], ["default/guard-2", 0, 3, false]]));

    let mut agent = Agent::start(cluster::apiserver());
    agent.give(Input::Clock(now));
    agent.give(Input::Resume(open_incidents));
    let same_service = json!({"client": {"service": {"name": "default/guard-2", "port": 443}}});
    agent.call(&webhook(same_service), rejected(ErrorKind::NotTls));
    let incident = &agent.status()["incidents"][1];
    assert_eq!(json!([incident["rejected"], incident["admitted_unchecked"], incident["exact"]]), json!([1, 3, false]));
}
