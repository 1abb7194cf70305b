//! Outages of minutes and days, played through the engine, the text stream and the reader.

use std::time::Duration;

use hookwatch::{
    diagnose::{Input, incidents},
    model::*,
    report::{
        digest::Digest,
        terminal::{self, Palette},
    },
    state::journal::{Journal, JournalWriter, Line},
};
use serde_json::json;

use crate::{
    agent::{Agent, Recorded, SECOND, rejected},
    cluster::{self, webhook},
};

fn master(node: &str) -> Agent {
    let mut master = Agent::start(cluster::apiserver());
    master.recorded.node = node.into();
    master
}

/// One call, and then a pause, so many times.
fn calls(master: &mut Agent, result: &CallResult, times: u64, pause: Duration) {
    let webhook = webhook(json!({}));
    for _ in 0..times {
        master.call(&webhook, result.clone());
        master.wait(pause);
    }
}

fn copy(master: &Agent) -> NodeRecords {
    let Recorded { node, records, open_incidents } = &master.recorded;
    NodeRecords {
        node: node.clone(),
        records: records.iter().map(Into::into).collect(),
        open_incidents: open_incidents.clone(),
        is_live: true,
    }
}

fn reports(nodes: Vec<NodeRecords>, now: WallTime) -> Vec<IncidentReport> {
    incidents::reports(nodes, None, now).collect()
}

/// Each incident's rejections, and whether it has ended.
fn listed(master: &Agent) -> Vec<(u64, bool)> {
    let reports = reports(vec![copy(master)], master.time());
    reports.iter().map(|report| (report.incident.cost.rejected, report.incident.end.is_some())).collect()
}

#[test]
fn it_ends_after_five_answered_seconds_and_a_failure_within_the_minute_continues_it() {
    let mut master = master("a");
    calls(&mut master, &rejected(ErrorKind::NotTls), 30, SECOND);
    master.wait(100 * SECOND);
    assert_eq!(listed(&master), [(30, false)], "nothing shows that it works");
    calls(&mut master, &CallResult::Answered, 4, SECOND);
    assert_eq!(listed(&master), [(30, false)]);
    master.wait(SECOND);
    assert_eq!(listed(&master), [(30, true)]);
    master.wait(59 * SECOND);
    calls(&mut master, &rejected(ErrorKind::Tls(TlsFault::HungUp)), 2, SECOND);
    assert_eq!(listed(&master), [(32, false)]);
    calls(&mut master, &CallResult::Answered, 66, SECOND);
    calls(&mut master, &rejected(ErrorKind::Tls(TlsFault::HungUp)), 1, SECOND);
    calls(&mut master, &CallResult::Cancelled, 3600, SECOND);
    assert_eq!(listed(&master), [(32, true), (1, true)]);
    let [first, second] = &reports(vec![copy(&master)], master.time())[..] else { unreachable!() };
    assert_eq!((&first.incident.causes[..], first.incident.exact), (&[Cause::NotTls, Cause::TlsFailed][..], true));
    assert_eq!([first.incident.ended_by, second.incident.ended_by], [Some(EndedBy::Answers), Some(EndedBy::Silence)]);
}

#[test]
fn it_outlasts_a_killed_agent_with_the_counts_that_were_folded() {
    let mut master = master("a");
    for _ in 0..2 {
        calls(&mut master, &rejected(ErrorKind::NotTls), 1000, SECOND / 10);
        master.wait(SECOND / 2);
        master.restart(cluster::apiserver());
    }
    assert_eq!(listed(&master), [(2000, false)]);
    calls(&mut master, &CallResult::Answered, 6, SECOND);
    assert_eq!((listed(&master), master.events("incident_opened").len()), (vec![(2000, true)], 1));
    assert!(!reports(vec![copy(&master)], master.time())[0].incident.exact, "calls may have failed while it was down");
}

#[test]
fn it_ends_when_its_webhook_is_deleted() {
    let mut master = master("a");
    calls(&mut master, &rejected(ErrorKind::NotTls), 3, SECOND);
    master.give(Input::Cluster(Default::default(), CacheFreshness::Current));
    master.wait(5 * SECOND);
    assert_eq!(master.recorded.open_incidents[0].ended_by, Some(EndedBy::Removal));
}

#[test]
fn a_day_of_failures_takes_little_of_the_journal_at_any_pace() {
    // Failures in a row, the pause after each, and the answers that follow them.
    for (failures, pause, answers) in [(1, SECOND, 0), (1, 15 * SECOND, 0), (1, SECOND, 7)] {
        let mut master = master("a");
        let mut failed = 0;
        while master.now.0 < 86_400 * SECOND {
            failed += failures;
            calls(&mut master, &rejected(ErrorKind::NotTls), failures, pause);
            calls(&mut master, &CallResult::Answered, answers, SECOND);
        }
        calls(&mut master, &CallResult::Answered, 61, SECOND);
        let bytes: usize = master.recorded.records.iter().map(|record| terminal::json(record).len()).sum();
        assert!(bytes < 128 << 10, "{bytes} bytes at {pause:?}");
        let told: u64 = master.recorded.records.iter().filter_map(|record| Some(record.event.failure_kind()?.1)).sum();
        assert_eq!((listed(&master), told), (vec![(failed, true)], failed));
    }
}

#[test]
fn in_text_an_outage_of_minutes_with_three_causes_takes_under_twenty_lines() {
    let mut master = master("a");
    for kind in [ErrorKind::NotTls, ErrorKind::Tls(TlsFault::HungUp), ErrorKind::BadResponse(Some(500))] {
        calls(&mut master, &rejected(kind), 700, SECOND / 10);
    }
    calls(&mut master, &CallResult::Answered, 6, SECOND);
    let mut digest = Digest::new(Palette::PLAIN);
    let text = String::from_iter(master.recorded.records.iter().skip(1).map(|record| digest.text(record)));
    assert!(text.lines().count() < 20 && text.lines().all(|line| line.chars().count() <= 80), "{text}");
    for words in ["not_tls", "tls_failed", "bad_response", "still failing", "Over after 3 min 30 s: 2100 rejected"] {
        assert!(text.contains(words), "{words}:\n{text}");
    }
}

#[test]
fn masters_are_merged_and_a_copy_or_an_excerpt_counts_once() {
    let mut masters = ["a", "b", "c"].map(master);
    for (master, failures) in masters.iter_mut().zip([100, 50, 0]) {
        calls(master, &rejected(ErrorKind::NotTls), failures, SECOND);
        calls(master, &CallResult::Answered, 6, SECOND);
    }
    let excerpt = |range: std::ops::Range<usize>| NodeRecords {
        is_live: false,
        node: "a".into(),
        records: masters[0].recorded.records[range].iter().map(Into::into).collect(),
        open_incidents: Vec::new(),
    };
    let all = masters.iter().chain(&masters).map(copy).chain([excerpt(0..4), excerpt(5..9)]);
    let [report] = &reports(all.collect(), masters[0].time())[..] else { panic!("not one incident") };
    assert_eq!(
        (report.incident.cost.rejected, &report.nodes, &report.spared_nodes),
        (150, &["a".into(), "b".into()].into(), &["c".into()].into())
    );
    let [middle] = &reports(vec![excerpt(5..9)], masters[0].time())[..] else { panic!("not one incident") };
    assert_eq!((middle.incident.cost.rejected, middle.incident.exact), (4, false));
}

#[test]
fn the_fix_is_that_of_the_commonest_cause() {
    let mut master = master("a");
    for (kind, times) in [(ErrorKind::NotTls, 2), (ErrorKind::Tls(TlsFault::HungUp), 35), (ErrorKind::Closed, 5)] {
        calls(&mut master, &rejected(kind), times, SECOND / 10);
    }
    calls(&mut master, &CallResult::Answered, 6, SECOND);
    assert_eq!(reports(vec![copy(&master)], master.time())[0].commonest_cause, Some(Cause::TlsFailed));
}

#[test]
fn an_open_incident_is_exact_only_from_the_running_agent() {
    let mut master = master("a");
    calls(&mut master, &rejected(ErrorKind::Tls(TlsFault::HungUp)), 5, SECOND);
    for is_live in [true, false] {
        assert_eq!(reports(vec![NodeRecords { is_live, ..copy(&master) }], master.time())[0].incident.exact, is_live);
    }
}

#[test]
fn the_changes_before_it_leave_out_those_that_healed_and_those_that_came_later() {
    let mut master = Agent::watching(cluster::healthy());
    let route = |master: &mut Agent, is_there: bool| {
        master.host.unrouted = if is_there { Vec::new() } else { vec!["10.0.0.0/8".parse().unwrap()] };
        let change = json!({"Route": {"prefix": "0.0.0.0/0", "added": is_there, "refusal": null}});
        master.give(Input::Changed(Netns(0), serde_json::from_value(change).unwrap()));
        master.wait(10 * SECOND);
    };
    let unreachable = rejected(ErrorKind::Dial { address: Some(cluster::CLUSTER_IP), errno: Some(libc::ENETUNREACH) });
    route(&mut master, false);
    route(&mut master, true);
    let began = master.time();
    calls(&mut master, &rejected(ErrorKind::Tls(TlsFault::HungUp)), 3, SECOND);
    route(&mut master, false);
    calls(&mut master, &unreachable, 3, SECOND);
    let [report] = &reports(vec![copy(&master)], master.time())[..] else { panic!("not one incident") };
    assert!(report.incident.causes.contains(&Cause::NoRoute) && report.changes.is_empty(), "{report:#?}");
    assert!(
        report.timeline.iter().any(|entry| entry.what.time > began && entry.what.summary.contains("was removed")),
        "{report:#?}"
    );
}

#[test]
fn a_month_of_incidents_outlasts_a_day_of_flapping() {
    const DAY: Duration = Duration::from_hours(24);
    let mut master = master("a");
    calls(&mut master, &rejected(ErrorKind::NotTls), 10, SECOND);
    calls(&mut master, &CallResult::Answered, 6, SECOND);
    let folder = tempfile::tempdir().unwrap();
    let journal = Journal::in_folder(folder.path());
    let (mut writer, mut seq) = (JournalWriter::new(journal.clone()), 0);
    let flaps = (0..1000).map(|flap| 30 * DAY + 85 * SECOND * flap);
    for later in (0..30).map(|day| day * DAY).chain(flaps) {
        for mut record in master.recorded.records.clone() {
            seq += 1;
            (record.seq, record.time) = (Some(seq), record.time + later);
            match &mut record.event {
                Event::IncidentOpened(IncidentNews { incident, .. })
                | Event::IncidentClosed(IncidentNews { incident, .. }) => {
                    (incident.start, incident.last_failure) = (incident.start + later, incident.last_failure + later);
                    incident.end = incident.end.map(|end| end + later);
                }
                // As large as a verdict with all its evidence and a workaround.
                Event::CallFailed(call) => {
                    let large = Diagnosis { fix: "x".repeat(2000).into(), ..Diagnosis::clone(&call.finding) };
                    call.finding = Finding::new(large, call.finding.way_out().clone(), ClusterFlags::default());
                }
                _ => {}
            }
            writer.append(&Line { seq, json: serde_json::to_string(&record).unwrap().into() }).unwrap();
        }
    }
    let pages = std::iter::successors(journal.after(0).ok(), |page| journal.after(page.last()?.seq).ok());
    let records = Vec::from_iter(pages.flatten().map(|line| SavedEvent::read(&line.json).unwrap().1));
    assert!((records.len() as u64) < seq * 3 / 4, "the journal has not filled");
    let node = || NodeRecords { records: records.clone(), ..NodeRecords::default() };
    let all = reports(vec![node()], master.time() + 31 * DAY);
    for (day, report) in (0..30).zip(&all) {
        assert_eq!(report.incident.start, all[0].incident.start + day * DAY);
        assert_eq!((report.incident.cost.rejected, report.incident.exact), (10, true));
        assert_eq!(report.verdicts[0].what.cause, Cause::NotTls);
    }
    let since = Some(master.time() + 19 * DAY);
    let later = Vec::from_iter(incidents::reports(vec![node()], since, master.time() + 31 * DAY));
    assert_eq!(json!(later[..10]), json!(all[20..30]));
}
