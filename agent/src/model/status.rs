//! The agent's state at one moment. `status` prints it, and the metrics are made from it.

use std::{collections::BTreeMap, time::Duration};

use hookwatch_common::{BUCKETS, FIRST_BUCKET_NS};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use strum::Display;

use super::{Cause, Finding, Netns, Outcome, ProcessName, WebhookName};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub schema: u32,
    pub node: String,
    pub version: String,
    pub processes: Vec<ProcessName>,
    /// Where the probes are attached.
    pub probes: Vec<String>,
    /// What the agent cannot see here.
    pub limits: Vec<String>,
    pub names: Names,
    /// Whether calls are seen exactly.
    pub calls_watched: bool,
    pub lost: u64,
    pub ranges: Vec<RangeStatus>,
    /// Worst first.
    pub targets: Vec<TargetStatus>,
    pub risks: Vec<Finding>,
}

/// How far the names from the cluster can be trusted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Names {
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
    pub open_flows: u64,
    pub connects_ok: u64,
    pub connects_failed: u64,
    pub connects_abandoned: u64,
    /// Of flows. `calls` has those of calls.
    pub failures: u64,
    /// The mean.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub handshake_ms: Option<f64>,
    pub handshakes: Handshakes,
    pub causes: BTreeMap<Cause, CauseCounts>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path_up: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verdict: Option<Finding>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CauseCounts {
    pub failures: u64,
    pub stalls: u64,
    /// Flows that are stalled now.
    pub stalled: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_failure_age_seconds: Option<u64>,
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
    pub durations: CallDurations,
}

impl CallCounts {
    pub fn failed(&self) -> u64 {
        self.failures.values().sum()
    }
}

/// A histogram of the time that calls took, however they ended.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct CallDurations {
    pub buckets: [u64; CallDurations::BOUNDS_MS.len() + 1],
    pub total_ns: u64,
}

impl CallDurations {
    /// The upper bounds of all buckets but the last. No timeout is longer than 30 s.
    pub const BOUNDS_MS: [u64; 13] = [1, 2, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 10_000, 30_000];

    pub fn add(&mut self, took: Duration) {
        self.buckets[Self::BOUNDS_MS.partition_point(|bound| Duration::from_millis(*bound) < took)] += 1;
        self.total_ns = self.total_ns.saturating_add(took.as_nanos() as u64);
    }
}
