//! All that a release has stored still opens.

use std::path::{Path, PathBuf};

use hookwatch::{
    diagnose::{Input, incidents},
    model::*,
    state::{self, journal::Journal},
};
use serde_json::{Value, json};

use crate::{
    agent::{Agent, SECOND, rejected},
    cluster::{self, webhook},
};

fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// Each must be read whole: written again, it gives the same JSON.
fn records(folder: &Path) -> Vec<Record> {
    let read = |line: &state::journal::Line| {
        let record: Record = serde_json::from_str(&line.json).unwrap();
        assert_eq!(json!(record), serde_json::from_str::<Value>(&line.json).unwrap());
        assert_ne!(record.event.kind(), EventKind::Other, "{}", line.json);
        record
    };
    Journal::in_folder(folder).all().unwrap().iter().map(read).collect()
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
    for (folder, events) in [("state-v1", 14), ("state-0.2.0", 34), ("state-0.3.0", 35)] {
        let folder = source("tests/fixtures").join(folder);
        assert_eq!(records(&folder).len(), events);
        let cache = state::cluster_cache(&folder);
        let stored: Value = serde_json::from_slice(&std::fs::read(&cache.path).unwrap()).unwrap();
        assert!(holds(&json!(cache.read().unwrap()), &stored["cluster"]), "{folder:?}");
    }
}

/// The incidents that are listed for a folder, the saved ones, and a time just after those.
fn incidents_in(folder: &str) -> (Value, Vec<Incident>, WallTime) {
    let folder = source("tests/fixtures").join(folder);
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
    (listed, open_incidents, now)
}

#[test]
fn the_incidents_of_release_0_3_0_are_listed_from_its_older_days_too() {
    let listed = incidents_in("state-0.3.0").0;
    assert_eq!(listed, json!([["default/guard-1", 6, 0, true], ["default/guard-2", 4, 0, false]]));
}

#[test]
fn the_incidents_of_release_0_2_0_are_listed_and_the_open_one_is_taken_over() {
    let (listed, open_incidents, now) = incidents_in("state-0.2.0");
    assert_eq!(listed, json!([["default/guard-1", 14, 0, true], ["default/guard-2", 0, 3, false]]));

    let mut agent = Agent::start(cluster::apiserver());
    agent.give(Input::Clock(now));
    agent.give(Input::Resume(open_incidents));
    let same_service = json!({"client": {"service": {"name": "default/guard-2", "port": 443}}});
    agent.call(&webhook(same_service), rejected(ErrorKind::NotTls));
    let incident = &agent.status()["incidents"][1];
    assert_eq!(json!([incident["rejected"], incident["admitted_unchecked"], incident["exact"]]), json!([1, 3, false]));
}

/// dpkg would stop an upgrade to ask about a file that both we and its owner have changed.
#[test]
fn the_file_of_settings_is_the_first_releases() {
    let read = |path| std::fs::read_to_string(source(path)).unwrap();
    assert_eq!(read("deploy/systemd/hookwatch.default"), read("tests/fixtures/settings-0.1.0/hookwatch.default"));
}
