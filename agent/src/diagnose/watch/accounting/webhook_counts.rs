//! The counts for each webhook's calls.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use super::{OVERFLOW, health::Health};
use crate::{
    diagnose::watch::open_calls::EndedCall,
    model::{
        CallCounts, CallDurations, Cause, FailureKind, Finding, LatestCall, Moment, Netns, Outcome, Recent, Times,
        WebhookAddress, WebhookKind, WebhookName,
    },
};

const MOST_WEBHOOKS: usize = 512;
/// How many of a target's calls `status` lists.
pub const LATEST_CALLS: usize = 8;
/// A webhook that has been idle for this long gives up its place when there is no other.
const IDLE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WebhookKey {
    pub netns: Netns,
    pub kind: WebhookKind,
    pub name: String,
}

#[derive(Debug)]
pub struct WebhookCalls {
    pub webhook: WebhookName,
    pub server: Option<WebhookAddress>,
    pub last_active: Moment,
    pub health: Health,
    outcomes: BTreeMap<Outcome, u64>,
    durations: CallDurations,
    /// Oldest first.
    latest: VecDeque<PastCall>,
}

#[derive(Debug)]
struct PastCall {
    ended: Moment,
    took: Duration,
    outcome: Outcome,
    cause: Option<Cause>,
}

#[derive(Debug, Default)]
pub struct WebhookCounts(BTreeMap<WebhookKey, WebhookCalls>);

fn key(netns: Netns, webhook: &WebhookName) -> WebhookKey {
    WebhookKey { netns, kind: webhook.kind, name: webhook.name.clone() }
}

impl WebhookCounts {
    pub fn of(&mut self, netns: Netns, webhook: &WebhookName, now: Moment) -> &mut WebhookCalls {
        let mut key = key(netns, webhook);
        if self.0.len() >= MOST_WEBHOOKS && !self.0.contains_key(&key) {
            let idle = self.0.iter().filter(|(_, calls)| now.since(calls.last_active) > IDLE);
            match idle.min_by_key(|(_, calls)| calls.last_active).map(|(key, _)| key.clone()) {
                Some(idlest) => drop(self.0.remove(&idlest)),
                None => key.name = OVERFLOW.into(),
            }
        }
        let calls = self.0.entry(key).or_insert_with_key(|key| WebhookCalls {
            webhook: WebhookName { name: key.name.clone(), ..webhook.clone() },
            server: None,
            last_active: now,
            health: Health::default(),
            outcomes: BTreeMap::new(),
            durations: CallDurations::default(),
            latest: VecDeque::new(),
        });
        calls.last_active = calls.last_active.max(now);
        calls
    }

    pub fn server(&self, netns: Netns, webhook: &WebhookName) -> Option<&WebhookAddress> {
        self.0.get(&key(netns, webhook))?.server.as_ref()
    }

    pub fn all(&self) -> impl Iterator<Item = (&WebhookKey, &WebhookCalls)> {
        self.0.iter()
    }

    pub fn forget(&mut self, is_gone: impl Fn(&WebhookKey, &WebhookCalls) -> bool) {
        self.0.retain(|key, calls| !is_gone(key, calls));
    }
}

impl WebhookCalls {
    /// Keeps the webhook's latest settings. The overflow has none.
    pub fn called(&mut self, webhook: &WebhookName, server: Option<&WebhookAddress>) {
        if self.webhook.name == webhook.name && (&self.webhook, self.server.as_ref()) != (webhook, server) {
            self.webhook = webhook.clone();
            self.server = server.cloned();
        }
    }

    /// A failed call comes with its finding.
    pub fn ended(&mut self, call: &EndedCall, finding: Option<Arc<Finding>>) {
        let (ended, took, outcome) = (call.ended, call.took(), call.outcome);
        *self.outcomes.entry(outcome).or_default() += 1;
        self.durations.add(took);
        self.latest.drain(..(self.latest.len() + 1).saturating_sub(LATEST_CALLS));
        self.latest.push_back(PastCall { ended, took, outcome, cause: finding.as_ref().map(|finding| finding.cause) });
        let mut recent = Recent { calls: 1, ..Recent::default() };
        if let Some(finding) = finding {
            self.health.failed(FailureKind::Call(outcome), finding, ended);
        } else if outcome == Outcome::Answered {
            self.health.succeeded(call.started);
            recent.answers = Times::one(took);
        }
        self.health.last_minute.add(&recent, ended);
    }

    pub fn counts(&self) -> CallCounts {
        CallCounts {
            webhook: self.webhook.name.clone(),
            outcomes: self.outcomes.clone(),
            failures: self.health.failures.iter().map(|(cause, (count, _))| (*cause, *count)).collect(),
            durations: self.durations,
        }
    }

    pub fn latest(&self, now: Moment) -> impl Iterator<Item = LatestCall> {
        self.latest.iter().map(move |call| LatestCall {
            webhook: self.webhook.name.clone(),
            ago_ms: now.since(call.ended).as_millis() as u64,
            took_us: call.took.as_micros() as u64,
            outcome: call.outcome,
            cause: call.cause,
        })
    }
}
