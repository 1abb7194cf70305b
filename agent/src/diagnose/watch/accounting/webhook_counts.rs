//! The counts for each webhook's calls.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use super::{attempts::Attempts, health::Health};
use crate::{
    diagnose::{
        targets::Scope,
        watch::{label::OVERFLOW, open_calls::EndedCall},
    },
    model::{
        CallCounts, CallDurations, Cause, DenialCode, Diagnosis, Figure, LatestCall, Moment, Netns, Outcome, Tally,
        WebhookAddress, WebhookKind, WebhookName,
    },
};

const MOST_WEBHOOKS: usize = 512;
/// How many of a target's calls `status` lists.
pub const LATEST_CALLS: usize = 8;

/// A call does not show its configuration. Its server tells apart the webhooks that share a name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WebhookKey {
    pub netns: Netns,
    pub kind: WebhookKind,
    pub name: String,
    /// The name of its Service or host.
    pub server: Option<String>,
}

#[derive(Debug)]
pub struct WebhookCalls {
    pub webhook: WebhookName,
    pub server: Option<WebhookAddress>,
    pub last_active: Moment,
    pub health: Health,
    pub attempts: Attempts,
    outcomes: BTreeMap<Outcome, u64>,
    denials: BTreeMap<DenialCode, u64>,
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
pub struct WebhookCounts {
    all: BTreeMap<WebhookKey, WebhookCalls>,
    /// The target under which each server's calls are counted. It is fixed when the first ends, so that no counter moves.
    rows: BTreeMap<Netns, BTreeMap<WebhookAddress, Arc<str>>>,
}

impl WebhookCounts {
    pub fn of(
        &mut self,
        netns: Netns,
        webhook: &WebhookName,
        server: Option<&WebhookAddress>,
        now: Moment,
    ) -> &mut WebhookCalls {
        let mut key = WebhookKey {
            netns,
            kind: webhook.kind,
            name: webhook.name.clone(),
            server: server.map(WebhookAddress::name),
        };
        if !self.all.contains_key(&key) {
            // Calls that began before the uprobes were attached were counted with no server.
            let earlier = self.all.remove(&WebhookKey { server: None, ..key.clone() });
            self.all.extend(earlier.map(|calls| (key.clone(), calls)));
        }
        if !self.has_room() && !self.all.contains_key(&key) {
            (key.name, key.server) = (OVERFLOW.into(), None);
        }
        let calls = self.all.entry(key).or_insert_with_key(|key| WebhookCalls {
            webhook: WebhookName { name: key.name.clone(), ..webhook.clone() },
            server: None,
            last_active: now,
            health: Health::default(),
            attempts: Attempts::default(),
            outcomes: BTreeMap::new(),
            denials: BTreeMap::new(),
            durations: CallDurations::default(),
            latest: VecDeque::new(),
        });
        calls.last_active = calls.last_active.max(now);
        calls.keep_settings(webhook, server);
        calls
    }

    pub fn has_room(&self) -> bool {
        self.all.len() < MOST_WEBHOOKS
    }

    /// That of the webhook of this name that was last called.
    pub fn server(&self, netns: Netns, webhook: &WebhookName) -> Option<&WebhookAddress> {
        let first = WebhookKey { netns, kind: webhook.kind, name: webhook.name.clone(), server: None };
        let namesakes = self
            .all
            .range(&first..)
            .take_while(|(key, _)| (key.netns, key.kind, &key.name) == (netns, first.kind, &first.name));
        namesakes.max_by_key(|(_, calls)| calls.last_active)?.1.server.as_ref()
    }

    pub fn row_of(&self, netns: Netns, server: &WebhookAddress) -> Option<&Arc<str>> {
        self.rows.get(&netns)?.get(server)
    }

    /// Gives a server its row, unless it has one.
    pub fn fix_row(&mut self, netns: Netns, server: &WebhookAddress, scope: &Scope) {
        if self.row_of(netns, server).is_none() {
            self.rows.entry(netns).or_default().insert(server.clone(), scope.row_name(netns, server).into());
        }
    }

    /// Ends the state of some, and keeps their counts.
    pub fn retire(&mut self, is_retired: impl Fn(&WebhookKey, &WebhookCalls) -> bool) {
        self.all
            .iter_mut()
            .filter(|(key, calls)| is_retired(key, calls))
            .for_each(|(_, calls)| calls.health.end_state());
    }

    pub fn all(&self) -> impl Iterator<Item = (&WebhookKey, &WebhookCalls)> {
        self.all.iter()
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = (&WebhookKey, &mut WebhookCalls)> {
        self.all.iter_mut()
    }

    pub fn forget(&mut self, is_gone: impl Fn(&WebhookKey, &WebhookCalls) -> bool) {
        self.all.retain(|key, calls| !is_gone(key, calls));
        let called =
            BTreeSet::from_iter(self.all.iter().filter_map(|(key, calls)| Some((key.netns, calls.server.as_ref()?))));
        for (netns, rows) in &mut self.rows {
            rows.retain(|server, _| called.contains(&(*netns, server)));
        }
        self.rows.retain(|_, rows| !rows.is_empty());
    }
}

impl WebhookCalls {
    /// The overflow has none.
    fn keep_settings(&mut self, webhook: &WebhookName, server: Option<&WebhookAddress>) {
        let is_known = server.is_some() && self.webhook.name == webhook.name;
        if is_known && (&self.webhook, self.server.as_ref()) != (webhook, server) {
            self.webhook = webhook.clone();
            self.server = server.cloned();
        }
    }

    /// A failed call comes with its diagnosis.
    pub fn ended(&mut self, call: &EndedCall, diagnosis: Option<Arc<Diagnosis>>) {
        let (ended, took, outcome) = (call.ended, call.took(), call.outcome);
        *self.outcomes.entry(outcome).or_default() += 1;
        if !call.is_a_test {
            self.attempts.add(outcome, 1, ended);
        }
        self.durations.add(took);
        self.latest.drain(..(self.latest.len() + 1).saturating_sub(LATEST_CALLS));
        self.latest.push_back(PastCall {
            ended,
            took,
            outcome,
            cause: diagnosis.as_ref().map(|diagnosis| diagnosis.cause),
        });
        call.denial.into_iter().for_each(|code| *self.denials.entry(code).or_default() += 1);
        self.health.call_ended(call, diagnosis);
    }

    pub fn tallied(&mut self, tally: &Tally, diagnosis: Arc<Diagnosis>, now: Moment) {
        for (figure, count) in tally.figures() {
            match figure {
                Figure::Ended(outcome) => {
                    *self.outcomes.entry(outcome).or_default() += count;
                    self.attempts.add(outcome, count, now);
                }
                Figure::FailedTest(outcome) => *self.outcomes.entry(outcome).or_default() += count,
                Figure::Denied(code) => *self.denials.entry(code).or_default() += count,
                _ => {}
            }
        }
        self.durations.add_tally(tally);
        self.health.calls_tallied(tally, diagnosis, now);
    }

    pub fn counts(&self) -> CallCounts {
        CallCounts {
            webhook: self.webhook.name.clone(),
            outcomes: self.outcomes.clone(),
            denials: self.denials.clone(),
            failures: self.health.failures.iter().map(|(cause, (count, _))| (*cause, *count)).collect(),
            durations: self.durations.clone(),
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
