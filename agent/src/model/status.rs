//! The agent's state at one moment. `status` prints it, and the metrics are made from it.

use std::{collections::BTreeMap, time::Duration};

use hookwatch_common::{BUCKETS, FIRST_BUCKET_NS};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use strum::Display;

use super::{
    Cause, ClusterFlags, Cost, DenialCode, Figure, Finding, Incident, Netns, Outcome, ProcessName, Registration, Tally,
    WebhookKind, WebhookName,
};
use crate::model::{CertificateRole, WallTime};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub schema: u32,
    pub node: String,
    pub version: String,
    pub processes: Vec<ProcessName>,
    /// Where the BPF programs are attached.
    pub probes: Vec<String>,
    /// What the agent cannot see here.
    pub limits: Vec<String>,
    pub names: CacheFreshness,
    /// Whether calls are seen exactly.
    pub calls_watched: bool,
    /// The kinds of call that are.
    pub watched_kinds: Vec<WebhookKind>,
    pub lost: u64,
    pub ranges: Vec<RangeStatus>,
    /// Worst first.
    pub targets: Vec<TargetStatus>,
    pub risks: Vec<Finding>,
    /// Those that last, and those that a failure would continue.
    pub incidents: Vec<Incident>,
    pub registrations: Vec<Registration>,
    /// Only `monitor` has this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub monitor: Option<MonitorStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MonitorStatus {
    pub api_up: bool,
    /// How many apiservers' counters were read in the latest round.
    pub apiservers: usize,
    /// The rounds of tests that have ended.
    pub rounds: u64,
}

impl Status {
    /// Those of the targets and the ranges that do not work, worst first.
    pub fn verdicts(&self) -> impl Iterator<Item = &Finding> {
        let targets =
            self.targets.iter().filter(|target| target.state <= State::Degraded).map(|target| &target.verdict);
        targets.chain(self.ranges.iter().map(|range| &range.verdict)).flatten()
    }

    pub fn for_a_reader_with(mut self: Box<Self>, flags: &ClusterFlags) -> Box<Self> {
        let of_targets = self.targets.iter_mut().filter_map(|target| target.verdict.as_mut());
        let of_ranges = self.ranges.iter_mut().filter_map(|range| range.verdict.as_mut());
        of_targets.chain(of_ranges).chain(&mut self.risks).for_each(|own| *own = own.for_a_reader_with(flags));
        self
    }
}

/// How far the names from the cluster can be trusted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum CacheFreshness {
    /// There are no credentials.
    #[default]
    None,
    Stale,
    Current,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RangeStatus {
    pub range: IpNet,
    pub up: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verdict: Option<Finding>,
}

/// Ordered from worst to best.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum State {
    /// Its path is cut, or its Service cannot work.
    Broken,
    Stalled,
    /// Its latest call failed.
    Failing,
    /// Some calls have failed or stalled lately, and others work.
    Degraded,
    Ok,
    /// No call has been seen.
    #[default]
    Idle,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TargetStatus {
    pub target: String,
    /// The network namespace of its apiserver, where that is not the first cluster's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub netns: Option<Netns>,
    pub state: State,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    pub webhooks: Vec<WebhookName>,
    /// For each webhook whose calls are seen exactly.
    pub calls: Vec<CallCounts>,
    /// The same calls, by the pod or the address that they reached.
    pub backends: Vec<BackendStatus>,
    /// Whether it was last found to work, if it is tested at all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub up: Option<bool>,
    /// When the first of its CAs, and of the certificates that its pods serve, expires.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub certificates_expire: BTreeMap<CertificateRole, WallTime>,
    pub recent: Recent,
    /// Newest first.
    pub latest_calls: Vec<LatestCall>,
    pub open_flows: u64,
    pub connects_ok: u64,
    pub connects_failed: u64,
    pub connects_abandoned: u64,
    /// Of flows. `calls` has those of calls.
    pub failures: u64,
    /// The mean since the agent started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub handshake_ms: Option<f64>,
    pub handshakes: Handshakes,
    pub causes: BTreeMap<Cause, CauseCounts>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path_up: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verdict: Option<Finding>,
    /// It has this in place of a verdict for a few minutes after its failures are over.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ended: Option<EndedFault>,
    /// What the alerts go by.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub failing: Vec<FailingShare>,
}

/// The share of a webhook's calls that now end in one way.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FailingShare {
    /// `None` for the dials of a target whose calls are not seen.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub webhook: Option<String>,
    pub outcome: Outcome,
    pub cause: Cause,
    pub share: f64,
}

impl TargetStatus {
    pub fn mark_broken(&mut self, verdict: Finding) {
        (self.state, self.cause, self.ended) = (State::Broken, Some(verdict.cause), None);
        self.verdict = Some(verdict);
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct EndedFault {
    pub cause: Cause,
    /// Since the last failure.
    pub ago_ms: u64,
}

/// One pod of a target, or one address where no pod is known.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct BackendStatus {
    /// The pod's name, or else the address.
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<std::net::SocketAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    pub state: State,
    pub outcomes: BTreeMap<Outcome, u64>,
    /// The time that all those calls took.
    pub total_ns: u64,
    pub recent: Recent,
}

/// A target's last minute.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Recent {
    pub calls: u64,
    #[serde(flatten)]
    pub failed: Cost,
    /// Answers that denied their request, and those of them that gave a 5xx code.
    pub denied: u64,
    pub denied_5xx: u64,
    /// Of the calls that were answered.
    pub answers: Times,
    pub handshakes: Times,
    /// The shortest among its webhooks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout_seconds: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Times {
    pub count: u64,
    pub total_us: u64,
    pub longest_us: u64,
}

impl Times {
    pub fn one(took: Duration) -> Self {
        let took = took.as_micros() as u64;
        Self { count: 1, total_us: took, longest_us: took }
    }

    pub fn mean(&self) -> Option<Duration> {
        self.total_us.checked_div(self.count).map(Duration::from_micros)
    }

    pub fn longest(&self) -> Option<Duration> {
        (self.count > 0).then(|| Duration::from_micros(self.longest_us))
    }

    fn add(&mut self, more: Self) {
        (self.count, self.total_us) =
            (self.count.saturating_add(more.count), self.total_us.saturating_add(more.total_us));
        self.longest_us = self.longest_us.max(more.longest_us);
    }
}

impl Recent {
    pub fn add(&mut self, more: &Self) {
        self.calls = self.calls.saturating_add(more.calls);
        self.failed.add(more.failed);
        self.denied = self.denied.saturating_add(more.denied);
        self.denied_5xx = self.denied_5xx.saturating_add(more.denied_5xx);
        self.answers.add(more.answers);
        self.handshakes.add(more.handshakes);
        self.timeout_seconds = self.timeout_seconds.into_iter().chain(more.timeout_seconds).min();
    }

    /// Calls, or flows where no call was seen.
    pub fn failures(&self) -> u64 {
        if self.calls == 0 {
            self.failed.failed_flows
        } else {
            self.failed.rejected.saturating_add(self.failed.admitted_unchecked)
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LatestCall {
    pub webhook: String,
    pub ago_ms: u64,
    pub took_us: u64,
    pub outcome: Outcome,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CauseCounts {
    pub failures: u64,
    pub stalls: u64,
    /// Flows that are stalled now.
    pub stalled: u64,
}

/// A histogram of the time from `connect()` to the end of the TCP handshake.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handshakes {
    pub buckets: [u64; BUCKETS],
    pub total_ns: u64,
}

impl Handshakes {
    /// The upper bounds of all buckets but the last.
    pub fn bounds() -> impl Iterator<Item = Duration> {
        (0..BUCKETS - 1).map(|bucket| Duration::from_nanos(FIRST_BUCKET_NS << bucket))
    }

    pub fn count(&self) -> u64 {
        self.buckets.iter().sum()
    }

    pub fn add(&mut self, more: &Self) {
        self.total_ns = self.total_ns.saturating_add(more.total_ns);
        self.buckets.iter_mut().zip(more.buckets).for_each(|(bucket, more)| *bucket += more);
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CallCounts {
    pub webhook: String,
    pub outcomes: BTreeMap<Outcome, u64>,
    pub failures: BTreeMap<Cause, u64>,
    /// These are among the answered.
    pub denials: BTreeMap<DenialCode, u64>,
    pub durations: CallDurations,
}

/// A histogram of the time that calls took, however they ended.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CallDurations {
    /// By upper bound. Empty buckets are left out.
    #[serde(default)]
    pub by_bound_ms: BTreeMap<u64, u64>,
    pub total_ns: u64,
}

impl CallDurations {
    /// From half a second on, no bound is more than a fifth above the last. No timeout is longer than 30 s.
    pub const FINE_MS: [u64; 35] = [
        1, 2, 5, 10, 25, 50, 100, 250, 500, 600, 700, 840, 1000, 1200, 1400, 1650, 1900, 2200, 2500, 3000, 3500, 4200,
        5000, 6000, 7000, 8400, 10_000, 12_000, 14_000, 16_500, 19_000, 22_000, 26_000, 30_000, 35_000,
    ];

    /// Those of the apiserver's own histogram of admission calls. `monitor` knows no finer ones.
    pub const APISERVERS_MS: [u64; 8] = [5, 25, 100, 500, 1000, 2500, 10_000, 25_000];

    /// One count for each of these bounds, and one more.
    pub fn buckets_for(&self, bounds: &[u64]) -> Vec<u64> {
        let mut buckets = vec![0; bounds.len() + 1];
        for (own, count) in &self.by_bound_ms {
            buckets[bounds.partition_point(|bound| bound < own)] += count;
        }
        buckets
    }

    pub fn add_tally(&mut self, tally: &Tally) {
        let within = tally
            .figures()
            .filter_map(|(figure, count)| if let Figure::Within(ms) = figure { Some((ms, count)) } else { None });
        let mut quicker = 0;
        for (bound, count) in within.chain([(u32::MAX.into(), tally.get(Figure::Timed))]) {
            let own = count.saturating_sub(quicker);
            quicker += own;
            *self.by_bound_ms.entry(bound).or_default() += own;
        }
        self.total_ns = self.total_ns.saturating_add(tally.get(Figure::Microseconds).saturating_mul(1000));
    }

    pub fn add(&mut self, took: Duration) {
        let bound = Self::FINE_MS.into_iter().find(|bound| took <= Duration::from_millis(*bound));
        *self.by_bound_ms.entry(bound.unwrap_or(u32::MAX.into())).or_default() += 1;
        self.total_ns = self.total_ns.saturating_add(took.as_nanos() as u64);
    }
}
