//! Outages of minutes and days, played through the engine, the text stream and the reader.

use std::time::Duration;

use super::reports;
use crate::{
    diagnose::{Engine, Input, Output, Setup, watch::tests::process},
    model::*,
    report::{
        digest::Digest,
        terminal::{self, Palette},
    },
};

const SECOND: Duration = Duration::from_secs(1);
const BOOT: Duration = Duration::from_secs(1_800_000_000);

struct Master {
    engine: Engine,
    now: Moment,
    calls: u64,
    recorded: NodeRecords,
}

fn failure(kind: ErrorKind) -> CallResult {
    CallResult::Rejected(CallError { kind, text: "it failed".into() })
}

impl Master {
    fn new(node: &str) -> Self {
        let recorded = NodeRecords { node: node.into(), ..NodeRecords::default() };
        let mut master = Self { engine: Engine::new(Setup::default()), now: Moment(SECOND), calls: 0, recorded };
        master.restart();
        master
    }

    fn time(&self) -> WallTime {
        WallTime::from_epoch(BOOT + self.now.0)
    }

    /// As after a SIGKILL.
    fn restart(&mut self) {
        self.engine = Engine::new(Setup::default());
        let watching =
            CallReport { pid: Pid(0), at: self.now, step: CallStep::Watching(vec![WebhookKind::Validating]) };
        for input in [
            Input::Clock(self.time()),
            Input::Resume(self.recorded.open_incidents.clone()),
            process(0),
            Input::Call(watching),
        ] {
            self.give(input);
        }
    }

    fn give(&mut self, input: Input) {
        self.engine.handle(input, self.now);
        while let Some(output) = self.engine.poll() {
            let (seq, time, node) = (Some(self.recorded.records.len() as u64), self.time(), self.recorded.node.clone());
            match output {
                Output::Event(event) => {
                    self.recorded.records.push(Record { schema: SCHEMA, seq, time, node, event: *event })
                }
                Output::SaveIncidents(incidents) => self.recorded.open_incidents = incidents,
                Output::Query(query) => self.engine.handle(Input::Answer(query, Answer::Unavailable), self.now),
                _ => {}
            }
        }
    }

    /// One call, and then a pause, so many times.
    fn call(&mut self, result: &CallResult, times: u64, pause: Duration) {
        for _ in 0..times {
            let webhook = WebhookName {
                name: "guard.example.com".into(),
                kind: WebhookKind::Validating,
                failure_policy: Some(FailurePolicy::Fail),
                timeout_seconds: Some(10),
            };
            let (id, server) = (
                CallId(self.calls),
                Some(WebhookAddress::Service { name: ServiceName::new("default", "guard"), port: 443 }),
            );
            self.calls += 1;
            for step in [
                CallStep::Started { id, webhook: webhook.clone(), server },
                CallStep::Ended { id, webhook, took: Duration::ZERO, result: result.clone() },
            ] {
                self.give(Input::Call(CallReport { pid: Pid(0), at: self.now, step }));
            }
            self.wait(pause);
        }
    }

    fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            self.now = end.min(self.now + SECOND);
            self.give(Input::Deadline);
        }
    }

    fn count(&self, kind: EventKind) -> usize {
        self.recorded.records.iter().filter(|record| record.event.kind() == kind).count()
    }

    fn copy(&self) -> NodeRecords {
        NodeRecords {
            node: self.recorded.node.clone(),
            records: self.recorded.records.clone(),
            open_incidents: self.recorded.open_incidents.clone(),
        }
    }

    /// Each incident's rejections, and whether it has ended.
    fn listed(&self) -> Vec<(u64, bool)> {
        reports(vec![self.copy()], self.time())
            .iter()
            .map(|report| (report.incident.cost.rejected, report.incident.end.is_some()))
            .collect()
    }
}

#[test]
fn it_ends_after_five_answered_seconds_and_a_failure_within_the_minute_continues_it() {
    let mut master = Master::new("a");
    master.call(&failure(ErrorKind::NotTls), 30, SECOND);
    master.wait(100 * SECOND);
    assert_eq!(master.listed(), [(30, false)], "nothing shows that it works");
    master.call(&CallResult::Answered, 4, SECOND);
    assert_eq!(master.listed(), [(30, false)]);
    master.wait(SECOND);
    assert_eq!(master.listed(), [(30, true)]);
    master.wait(59 * SECOND);
    master.call(&failure(ErrorKind::Tls), 2, SECOND);
    assert_eq!(master.listed(), [(32, false)]);
    master.call(&CallResult::Answered, 66, SECOND);
    master.call(&failure(ErrorKind::Tls), 1, SECOND);
    master.call(&CallResult::Cancelled, 3600, SECOND);
    assert_eq!(master.listed(), [(32, true), (1, true)]);
    let [first, second] = &reports(vec![master.copy()], master.time())[..] else { unreachable!() };
    assert_eq!((&first.incident.causes[..], first.incident.exact), (&[Cause::NotTls, Cause::TlsFailed][..], true));
    assert_eq!([first.incident.ended_by, second.incident.ended_by], [Some(EndedBy::Answers), Some(EndedBy::Silence)]);
}

#[test]
fn it_outlasts_a_killed_agent_with_the_counts_that_were_folded() {
    let mut master = Master::new("a");
    for _ in 0..2 {
        master.call(&failure(ErrorKind::NotTls), 1000, SECOND / 10);
        master.wait(SECOND / 2);
        master.restart();
    }
    assert_eq!(master.listed(), [(2000, false)]);
    master.call(&CallResult::Answered, 6, SECOND);
    assert_eq!((master.listed(), master.count(EventKind::IncidentOpened)), (vec![(2000, true)], 1));
    assert!(!reports(vec![master.copy()], master.time())[0].incident.exact, "calls may have failed while it was down");
}

#[test]
fn it_ends_when_its_webhook_is_deleted() {
    let mut master = Master::new("a");
    master.call(&failure(ErrorKind::NotTls), 3, SECOND);
    master.give(Input::Cluster(Box::default(), CacheFreshness::Current));
    master.wait(5 * SECOND);
    assert_eq!(master.recorded.open_incidents[0].ended_by, Some(EndedBy::Removal));
}

#[test]
fn a_day_of_failures_takes_little_of_the_journal_at_any_pace() {
    // Failures in a row, the pause after each, and the answers that follow them.
    for (failures, pause, answers) in [(1, SECOND, 0), (1, 15 * SECOND, 0), (1, SECOND, 7)] {
        let mut master = Master::new("a");
        while master.now.0 < 86_400 * SECOND {
            master.call(&failure(ErrorKind::NotTls), failures, pause);
            master.call(&CallResult::Answered, answers, SECOND);
        }
        let failed = master.calls / (failures + answers);
        master.call(&CallResult::Answered, 61, SECOND);
        let bytes: usize = master.recorded.records.iter().map(|record| terminal::json(record).len()).sum();
        assert!(bytes < 128 << 10, "{bytes} bytes at {pause:?}");
        let told: u64 = master.recorded.records.iter().filter_map(|record| Some(record.event.failure_kind()?.1)).sum();
        assert_eq!((master.listed(), told), (vec![(failed, true)], failed));
    }
}

#[test]
fn in_text_an_outage_of_minutes_with_three_causes_takes_under_twenty_lines() {
    let mut master = Master::new("a");
    for kind in [ErrorKind::NotTls, ErrorKind::Tls, ErrorKind::BadResponse(Some(500))] {
        master.call(&failure(kind), 700, SECOND / 10);
    }
    master.call(&CallResult::Answered, 6, SECOND);
    let mut digest = Digest::new(Palette::PLAIN);
    let text = String::from_iter(master.recorded.records.iter().skip(1).map(|record| digest.text(record)));
    assert!(text.lines().count() < 20 && text.lines().all(|line| line.chars().count() <= 80), "{text}");
    for words in ["not_tls", "tls_failed", "bad_response", "still failing", "Over after 3 min 30 s: 2100 rejected"] {
        assert!(text.contains(words), "{words}:\n{text}");
    }
}

#[test]
fn masters_are_merged_and_a_copy_or_an_excerpt_counts_once() {
    let mut masters = ["a", "b", "c"].map(Master::new);
    for (master, failures) in masters.iter_mut().zip([100, 50, 0]) {
        master.call(&failure(ErrorKind::NotTls), failures, SECOND);
        master.call(&CallResult::Answered, 6, SECOND);
    }
    let excerpt = |range: std::ops::Range<usize>| NodeRecords {
        node: "a".into(),
        records: masters[0].recorded.records[range].into(),
        open_incidents: Vec::new(),
    };
    let all = masters.iter().chain(&masters).map(Master::copy).chain([excerpt(0..4), excerpt(5..9)]);
    let [report] = &reports(all.collect(), masters[0].time())[..] else { panic!("not one incident") };
    assert_eq!(
        (report.incident.cost.rejected, &report.nodes, &report.spared_nodes),
        (150, &["a".into(), "b".into()].into(), &["c".into()].into())
    );
    let [middle] = &reports(vec![excerpt(5..9)], masters[0].time())[..] else { panic!("not one incident") };
    assert_eq!((middle.incident.cost.rejected, middle.incident.exact), (4, false));
}
