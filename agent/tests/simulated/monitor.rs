//! The monitor's rounds: when a target is down, and how the apiservers' counters add up.

use std::time::Duration;

use hookwatch::{
    diagnose::{Input, Monitor, Output},
    model::*,
};
use serde_json::json;

use crate::{
    cluster::healthy,
    host::{Host, counters, relayed},
};

const START: Duration = Duration::from_hours(500_000);

struct Driver {
    monitor: Monitor,
    now: Moment,
    /// "target_down refused", for each event about a target's state.
    changes: Vec<String>,
    /// The calls that each apiserver has had answered.
    answered: u64,
}

impl Driver {
    fn new() -> Self {
        let monitor =
            Monitor::new("m".into(), ClusterFlags::default(), Duration::from_secs(30), Duration::from_secs(1));
        let mut driver = Self { monitor, now: Moment(Duration::from_hours(24)), changes: Vec::new(), answered: 0 };
        driver.monitor.handle(Input::Clock(time(0)), driver.now);
        driver.see(ApiState::Read { forbidden: Vec::new() });
        driver
    }

    fn see(&mut self, api: ApiState) {
        let names = if matches!(api, ApiState::Read { .. }) { CacheFreshness::Current } else { CacheFreshness::Stale };
        self.monitor.see(ClusterView { cluster: healthy().into(), names, api }, self.now);
    }

    /// Lets a second pass, and says whether a round ran. Each apiserver is its start and its count of rejections.
    fn tick(&mut self, host: &Host, apiservers: &[(i64, u64)]) -> bool {
        self.now = self.now + Duration::from_secs(1);
        self.monitor.handle(Input::Deadline, self.now);
        let round = self.monitor.start_round(self.now);
        let has_run = round.is_some();
        if let Some(round) = round {
            let read = |&(start, rejected): &(i64, u64)| Counters {
                process_start: Some(time(start)),
                ..counters(ApiserverCounts { calls: rejected + self.answered, rejected, admitted_unchecked: 0 })
            };
            let readings = Readings { apiservers: apiservers.iter().map(read).collect(), expected: Some(2) };
            let list = futures_executor::block_on(round.test(host));
            self.monitor.end_round(&list, round.wants_counters(&list).then_some(Ok(readings)), self.now);
        }
        while let Some(output) = self.monitor.poll() {
            if let Output::Event(event) = output
                && matches!(*event, Event::TargetDown(_) | Event::TargetUp(_))
            {
                let event = json!(event);
                self.changes.push(format!("{} {}", event["event"], event["cause"]).replace('"', ""));
            }
        }
        has_run
    }

    fn round(&mut self, host: &Host) {
        while !self.tick(host, &[]) {}
    }

    /// Returns the rejections that are counted a minute later, and what it says of its limits.
    fn minute(&mut self, apiservers: &[(i64, u64)]) -> (u64, String) {
        (0..60).for_each(|_| _ = self.tick(&Host::default(), apiservers));
        let status = self.monitor.status(self.now);
        let metrics = hookwatch::report::metrics::render(&status);
        let lines =
            metrics.lines().filter(|line| line.starts_with("hookwatch_calls_total") && line.contains("rejected"));
        (lines.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum(), status.limits.join(". "))
    }
}

/// So many seconds after the monitor's start.
fn time(seconds: i64) -> WallTime {
    (std::time::UNIX_EPOCH + Duration::from_secs(START.as_secs().saturating_add_signed(seconds))).into()
}

fn refusing() -> Host {
    Host { relays: ["guard-0", "guard-1"].map(|pod| (pod, relayed(RelayReply::Refused))).into(), ..Host::default() }
}

#[test]
fn one_failed_test_raises_nothing_and_two_in_a_row_do() {
    let mut driver = Driver::new();
    [Host::default(), refusing(), Host::default(), refusing()].iter().for_each(|host| driver.round(host));
    assert_eq!(driver.changes, [""; 0]);
    [refusing(), refusing(), Host::default()].iter().for_each(|host| driver.round(host));
    assert_eq!(driver.changes, ["target_down refused", "target_up refused"]);
}

#[test]
fn each_apiservers_calls_count_once_whoever_answers_or_restarts() {
    let mut driver = Driver::new();
    assert_eq!(driver.minute(&[(-100, 500), (-50, 70)]), (0, String::new()));
    assert_eq!(driver.minute(&[(-50, 72), (-100, 505)]), (7, String::new()));
    let (count, limits) = driver.minute(&[(-50, 75)]);
    assert!(count == 10 && limits.contains("only 1 of 2"), "{count} {limits}");
    assert_eq!(driver.minute(&[(-50, 75), (-100, 510)]).0, 15);
    // One that started after the monitor has all its calls still to be counted.
    let (count, limits) = driver.minute(&[(-50, 75), (230, 4)]);
    assert!(count == 19 && limits.contains("lower bounds"), "{count} {limits}");
}

#[test]
fn an_api_that_is_down_is_its_own_finding_and_no_webhook_is_tested_meanwhile() {
    let mut driver = Driver::new();
    driver.round(&Host::default());
    driver.see(ApiState::Unavailable("it refuses".into()));
    assert!((0..100).all(|_| !driver.tick(&refusing(), &[])));
    driver.see(ApiState::Read { forbidden: Vec::new() });
    driver.round(&Host::default());
    assert_eq!(driver.changes, ["target_down apiserver_unreachable", "target_up apiserver_unreachable"]);
}

fn with_relays(https: RelayReply, plain: Option<RelayReply>) -> Host {
    let relayed = Relayed { plain, ..relayed(https) };
    let no_port_forward = DialOutcome::NotForwarded("it may not".into());
    Host {
        relays: ["guard-0", "guard-1"].map(|pod| (pod, relayed.clone())).into(),
        dials: crate::cluster::PODS.map(|pod| (pod, no_port_forward.clone())).into(),
        ..Host::default()
    }
}

impl Driver {
    fn seconds(&mut self, count: u32, host: &Host, rejected: u64) {
        (0..count).for_each(|_| _ = self.tick(host, &[(-100, rejected)]));
    }
}

#[test]
fn a_server_that_may_only_want_a_client_certificate_is_down_only_if_calls_fail() {
    let (mut driver, host) = (Driver::new(), with_relays(RelayReply::HungUp, None));
    driver.seconds(100, &host, 0);
    driver.answered = 30;
    driver.seconds(100, &host, 0);
    assert_eq!(driver.changes, [""; 0]);
    (1..3).for_each(|rejected| driver.seconds(40, &host, rejected));
    assert_eq!(driver.changes, ["target_down tls_failed"]);
}

#[test]
fn a_server_that_answers_no_request_is_down_until_it_answers_the_apiserver() {
    let (mut driver, host) = (Driver::new(), with_relays(RelayReply::Silence, Some(RelayReply::Answered(400))));
    driver.seconds(40, &host, 0);
    assert_eq!(driver.changes, ["target_down slow_response"]);
    driver.answered = 1;
    driver.seconds(600, &host, 0);
    assert_eq!(driver.changes, ["target_down slow_response", "target_up slow_response"]);
}

#[test]
fn one_failed_write_in_every_third_round_is_an_outage_though_each_test_passes() {
    let mut driver = Driver::new();
    (0..5).for_each(|rejected| driver.seconds(90, &Host::default(), rejected));
    assert_eq!(driver.changes, ["target_down unknown"]);
}

#[test]
fn an_outage_that_may_be_older_than_the_monitor_is_not_counted_exactly() {
    for (failed_before, is_exact) in [(0, true), (12, false)] {
        let mut driver = Driver::new();
        for rejected in [failed_before, failed_before + 2] {
            (0..60).for_each(|_| _ = driver.tick(&refusing(), &[(-100, rejected), (-50, 0)]));
        }
        let incident = driver.monitor.status(driver.now).incidents.remove(0);
        assert_eq!((incident.cost.rejected, incident.exact), (2, is_exact));
    }
}

#[test]
fn a_step_of_an_apiservers_clock_counts_nothing_twice() {
    let mut driver = Driver::new();
    driver.minute(&[(-100, 0)]);
    driver.minute(&[(-100, 0), (10, 0)]);
    assert_eq!(driver.minute(&[(-100, 0), (10, 5)]).0, 5);
    assert_eq!(driver.minute(&[(-100, 0), (11, 5)]).0, 5);
}
