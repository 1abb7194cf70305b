//! One outage of one target. This is also version 1 of the format of `incidents.json`: a new member
//! needs a default, and none may be renamed.

use std::{collections::BTreeSet, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Cause, Finding, Netns, Outcome, RootCause, SavedEvent, ServiceName, TargetKey, TargetNames, WallTime, WebhookName,
    format_duration, target_keys,
};

/// An incident ends once calls have been answered, and none has failed, for this long.
pub const QUIET_TO_END: Duration = Duration::from_secs(5);
/// A failure this soon after that continues it.
pub const CONTINUED_WITHIN: Duration = Duration::from_secs(60);
/// A failure later than this after the last one, or after the end, begins a new incident.
pub const LONGEST_PAUSE: Duration = QUIET_TO_END.saturating_add(CONTINUED_WITHIN);
/// A risk that breaks calls is announced this long after it appears. An install creates its objects one
/// after another, and a restart empties a Service briefly.
pub const RISK_GRACE: Duration = Duration::from_secs(3);
const MOST_WEBHOOKS: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Incident {
    pub target: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<ServiceName>,
    /// The network namespace of its apiserver, where that is not the first cluster's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub netns: Option<Netns>,
    pub webhooks: Vec<WebhookName>,
    /// The webhook configurations that hold them, where the agent knew.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub configurations: BTreeSet<String>,
    /// When the first call that failed began.
    pub start: WallTime,
    pub last_failure: WallTime,
    /// Absent while it lasts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub end: Option<WallTime>,
    /// `answers` to its calls, the `repair` of its cause, the `removal` of its webhooks, or `silence` for an hour.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ended_by: Option<EndedBy>,
    /// In the order in which they came.
    pub causes: Vec<Cause>,
    #[serde(flatten)]
    pub cost: Cost,
    /// Calls that failed open, and whose requests then ran out of time. Those requests count as rejected.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub timed_out_later: u64,
    /// A `target_down` is part of it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub found_down: bool,
    /// Of the reasons that it has had, the one that lasted longest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub root_cause: Option<Box<RootCause>>,
    /// What was changed about its webhooks, Service and workload after it began.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub later_changes: Vec<TimelineEntry>,
    /// If not, the counts are lower bounds, as after a restart of the agent.
    pub exact: bool,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum EndedBy {
    Answers,
    /// No webhook has this target any more.
    Removal,
    /// What made its calls fail is gone, and no call has been made since.
    Repair,
    /// Nothing shows that it works, and nothing has failed since.
    #[serde(other)]
    Silence,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Cost {
    /// The failed calls whose requests were rejected.
    pub rejected: u64,
    /// The failed calls whose requests went through.
    pub admitted_unchecked: u64,
    /// The failed connections. They are counted only where calls are not seen.
    pub failed_flows: u64,
}

/// What has shown that a target does not work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    Call(Outcome),
    Flow,
    /// A flow that may yet recover.
    Stall,
    /// A test of the target, or the apiserver's own.
    Down,
}

impl Cost {
    pub fn of(kind: FailureKind, count: u64) -> Self {
        let none = Self::default();
        match kind {
            FailureKind::Call(Outcome::Rejected) => Self { rejected: count, ..none },
            FailureKind::Call(Outcome::AdmittedUnchecked) => Self { admitted_unchecked: count, ..none },
            FailureKind::Flow => Self { failed_flows: count, ..none },
            FailureKind::Call(Outcome::Answered | Outcome::Cancelled) | FailureKind::Stall | FailureKind::Down => none,
        }
    }

    pub fn add(&mut self, more: Self) {
        self.combine(more, u64::saturating_add);
    }

    /// For two accounts of the same incident, either of which may be short.
    pub fn raise_to(&mut self, other: Self) {
        self.combine(other, u64::max);
    }

    fn combine(&mut self, other: Self, how: fn(u64, u64) -> u64) {
        self.rejected = how(self.rejected, other.rejected);
        self.admitted_unchecked = how(self.admitted_unchecked, other.admitted_unchecked);
        self.failed_flows = how(self.failed_flows, other.failed_flows);
    }

    pub fn has_calls(&self) -> bool {
        self.rejected > 0 || self.admitted_unchecked > 0
    }

    /// "12 rejected, 3 admitted unchecked". Empty if nothing was counted.
    pub fn in_words(&self) -> String {
        let parts = [
            (self.rejected, "rejected"),
            (self.admitted_unchecked, "admitted unchecked"),
            (self.failed_flows, if self.failed_flows == 1 { "failed flow" } else { "failed flows" }),
        ];
        Vec::from_iter(parts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}")))
            .join(", ")
    }
}

impl Incident {
    /// One with no failure yet. The agent, `incidents` and the text stream all group failures with
    /// this, [`Self::add`] and [`Self::goes_on_at`].
    pub fn begin(target: &str, names: &TargetNames, start: WallTime) -> Self {
        Self { target: target.into(), service: names.service.clone(), start, last_failure: start, ..Self::default() }
    }

    /// Opens it again if it had ended.
    pub fn add(&mut self, cause: Cause, names: &TargetNames, cost: Cost, time: WallTime) {
        self.last_failure = time;
        self.end = None;
        self.ended_by = None;
        self.cost.add(cost);
        self.note_cause(cause);
        self.note_webhooks(&names.webhooks);
    }

    /// Whether a failure at that time is part of it.
    pub fn goes_on_at(&self, time: WallTime) -> bool {
        self.end.is_none_or(|end| time.since(end) < LONGEST_PAUSE)
    }

    pub fn keys(&self) -> Vec<TargetKey<'_>> {
        target_keys(Some(&self.target), self.service.as_ref(), &self.webhooks)
    }

    pub fn note_cause(&mut self, cause: Cause) {
        if !self.causes.contains(&cause) {
            self.causes.push(cause);
        }
    }

    pub fn note_webhooks(&mut self, webhooks: &[WebhookName]) {
        for webhook in webhooks {
            if self.webhooks.len() < MOST_WEBHOOKS && !self.webhooks.iter().any(|known| known.is(webhook)) {
                self.webhooks.push(webhook.clone());
            }
        }
    }

    /// Takes in the names, causes and times of another account of the same outage, but not its cost or its end.
    pub fn widen_to(&mut self, other: &Self) {
        (self.start, self.last_failure) = (self.start.min(other.start), self.last_failure.max(other.last_failure));
        self.service = self.service.take().or(other.service.clone());
        self.note_webhooks(&other.webhooks);
        self.configurations.extend(other.configurations.iter().cloned());
        other.causes.iter().for_each(|cause| self.note_cause(*cause));
        self.exact &= other.exact;
        self.found_down |= other.found_down;
    }

    /// So far, while it lasts.
    pub fn length(&self) -> Duration {
        self.end.unwrap_or(self.last_failure).since(self.start)
    }

    pub fn cost_in_words(&self) -> String {
        match self.cost.in_words() {
            words if words.is_empty() && self.found_down => "no failed call was seen".into(),
            words if words.is_empty() => "stalled flows".into(),
            words if self.exact || !self.cost.has_calls() => words,
            words => format!("at least {words}"),
        }
    }

    /// "Over after 3 min 30 s: 1234 rejected".
    pub fn end_in_words(&self) -> String {
        let how = match self.ended_by {
            None => "Failing for",
            Some(EndedBy::Answers) => "Over after",
            Some(EndedBy::Removal) => "Its webhooks were removed after",
            Some(EndedBy::Repair) => "Its cause was gone after",
            Some(EndedBy::Silence) => "Failures stopped after",
        };
        format!("{how} {}: {}", format_duration(self.length()), self.cost_in_words())
    }
}

/// An `incident_opened` or `incident_closed` event.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct IncidentNews {
    #[serde(flatten)]
    pub incident: Incident,
    /// It had been closed, and goes on.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub continued: bool,
    pub summary: String,
}

/// What one master has recorded.
#[derive(Debug, Default)]
pub struct NodeRecords {
    pub node: String,
    /// Oldest first.
    pub records: Vec<SavedEvent>,
    /// The agent's own latest figures, which are ahead of its events while those are folded.
    pub open_incidents: Vec<Incident>,
    /// Whether the running agent gave those. Otherwise an incident that is open may have had more failures.
    pub is_live: bool,
}

/// An incident over all the masters that were read.
#[derive(Debug, Serialize)]
pub struct IncidentReport {
    #[serde(flatten)]
    pub incident: Incident,
    /// Those that were hit.
    pub nodes: BTreeSet<String>,
    /// Those that recorded no failure of it.
    pub spared_nodes: BTreeSet<String>,
    /// Those whose records begin after it.
    pub unknown_nodes: BTreeSet<String>,
    pub by_node: Vec<OnNode<Incident>>,
    /// What changed on a master just before its failures.
    pub changes: Vec<OnNode<TimelineEntry>>,
    /// What was done about it: bypasses and their ends, rollbacks and other repairs.
    pub response: Vec<TimelineEntry>,
    pub timeline: Vec<OnNode<TimelineEntry>>,
    /// The cause of the most failures.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commonest_cause: Option<Cause>,
    /// One for each cause: that with the root cause, or else the first.
    pub verdicts: Vec<OnNode<Finding>>,
}

impl IncidentReport {
    /// The verdict that has the root cause, or else that on most of the failures.
    pub fn main_verdict(&self) -> Option<&OnNode<Finding>> {
        let rank = |verdict: &&OnNode<Finding>| {
            let both = verdict.what.root_cause.as_ref().zip(self.incident.root_cause.as_ref());
            (
                both.is_some_and(|(own, lasting)| own.rule == lasting.rule),
                Some(verdict.what.cause) == self.commonest_cause,
            )
        };
        self.verdicts.iter().max_by_key(rank)
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct OnNode<T> {
    pub node: String,
    #[serde(flatten)]
    pub what: T,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TimelineEntry {
    pub time: WallTime,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    pub summary: String,
}
