//! The counts for each webhook's calls, and what they say of its health.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::Range,
    time::Duration,
};

use crate::{
    diagnose::memory::{Label, LastMinute, OVERFLOW, SHOWN_FOR, Scope},
    model::{
        CallCounts, Cause, Cost, FailureKind, Finding, LatestCall, Moment, Netns, Outcome, Process, Recent, State,
        Times, WebhookAddress, WebhookKind, WebhookName,
    },
};

const MOST_WEBHOOKS: usize = 512;
/// How many of a target's calls `status` lists.
pub const LATEST_CALLS: usize = 8;
/// A webhook is degraded, and not failing, if it has answered within this of its latest failure.
const ANSWERS_COUNT_FOR: Duration = Duration::from_secs(5);
/// A webhook that has been idle for this long gives up its place when there is no other.
const IDLE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WebhookKey {
    pub netns: Netns,
    pub kind: WebhookKind,
    pub name: String,
}

impl WebhookKey {
    pub fn new(process: &Process, webhook: &WebhookName) -> Self {
        Self { netns: process.netns, kind: webhook.kind, name: webhook.name.clone() }
    }
}

#[derive(Debug)]
pub struct WebhookCalls {
    pub webhook: WebhookName,
    server: Option<WebhookAddress>,
    pub counts: CallCounts,
    pub last_active: Moment,
    /// When the latest call that was answered started.
    pub answered: Option<Moment>,
    trouble: Option<FailingCalls>,
    pub last_minute: LastMinute,
    /// Oldest first.
    latest: VecDeque<EndedCall>,
}

#[derive(Debug)]
struct EndedCall {
    span: Range<Moment>,
    outcome: Outcome,
    cause: Option<Cause>,
}

/// Failures with no long pause between them.
#[derive(Debug)]
struct FailingCalls {
    first_ended: Moment,
    latest_ended: Moment,
    finding: Finding,
}

#[derive(Debug, Default)]
pub struct CallStats(BTreeMap<WebhookKey, WebhookCalls>);

impl CallStats {
    fn of(&mut self, mut key: WebhookKey, webhook: &WebhookName, now: Moment) -> &mut WebhookCalls {
        if self.0.len() >= MOST_WEBHOOKS && !self.0.contains_key(&key) {
            let idlest = self
                .0
                .iter()
                .min_by_key(|(_, calls)| calls.last_active)
                .filter(|(_, calls)| now.since(calls.last_active) > IDLE);
            match idlest.map(|(key, _)| key.clone()) {
                Some(idlest) => drop(self.0.remove(&idlest)),
                None => key.name = OVERFLOW.into(),
            }
        }
        let calls = self.0.entry(key).or_insert_with_key(|key| WebhookCalls {
            webhook: WebhookName { name: key.name.clone(), ..webhook.clone() },
            server: None,
            counts: CallCounts { webhook: key.name.clone(), ..CallCounts::default() },
            last_active: now,
            answered: None,
            trouble: None,
            last_minute: LastMinute::default(),
            latest: VecDeque::new(),
        });
        calls.last_active = calls.last_active.max(now);
        calls
    }

    pub fn started(&mut self, key: WebhookKey, webhook: &WebhookName, server: Option<&WebhookAddress>, at: Moment) {
        let calls = self.of(key, webhook, at);
        if calls.webhook.name == webhook.name && (&calls.webhook, calls.server.as_ref()) != (webhook, server) {
            (calls.webhook, calls.server) = (webhook.clone(), server.cloned());
        }
    }

    /// A failed call comes with its finding.
    pub fn ended(
        &mut self,
        key: WebhookKey,
        webhook: &WebhookName,
        outcome: Outcome,
        span: Range<Moment>,
        finding: Option<Finding>,
    ) {
        let calls = self.of(key, webhook, span.end);
        *calls.counts.outcomes.entry(outcome).or_default() += 1;
        calls.counts.durations.add(span.end.since(span.start));
        let answers =
            if outcome == Outcome::Answered { Times::one(span.end.since(span.start)) } else { Times::default() };
        calls.last_minute.add(
            &Recent { calls: 1, failed: Cost::of(FailureKind::Call(outcome), 1), answers, ..Recent::default() },
            span.end,
        );
        calls.latest.drain(..(calls.latest.len() + 1).saturating_sub(LATEST_CALLS));
        calls.latest.push_back(EndedCall {
            span: span.clone(),
            outcome,
            cause: finding.as_ref().map(|finding| finding.cause),
        });
        if outcome == Outcome::Answered {
            calls.answered = calls.answered.max(Some(span.start));
        }
        if let Some(finding) = finding {
            *calls.counts.failures.entry(finding.cause).or_default() += 1;
            let ongoing = calls.trouble.take().filter(|trouble| span.end.since(trouble.latest_ended) < SHOWN_FOR);
            let first_ended = ongoing.map_or(span.end, |trouble| trouble.first_ended);
            calls.trouble = Some(FailingCalls { first_ended, latest_ended: span.end, finding });
        }
    }

    pub fn server(&self, key: &WebhookKey) -> Option<&WebhookAddress> {
        self.0.get(key)?.server.as_ref()
    }

    pub fn servers(&self) -> BTreeSet<&WebhookAddress> {
        self.0.values().filter_map(|calls| calls.server.as_ref()).collect()
    }

    pub fn forget(&mut self, is_gone: impl Fn(&WebhookKey, &WebhookCalls) -> bool) {
        self.0.retain(|key, calls| !is_gone(key, calls));
    }

    /// Each webhook with the row of its target.
    pub fn rows<'a>(&'a self, scope: &'a Scope) -> impl Iterator<Item = (Label, &'a WebhookCalls)> {
        self.0.iter().map(move |(key, calls)| {
            let has_it = |webhook: &WebhookName| (&webhook.name, webhook.kind) == (&key.name, key.kind);
            let listed = || {
                scope
                    .cluster
                    .webhooks
                    .iter()
                    .find(|it| key.netns == scope.first_netns() && has_it(&it.id))
                    .map(|it| &it.server)
            };
            let name = calls
                .server
                .as_ref()
                .or_else(listed)
                .map_or(key.name.clone(), |server| label(scope, key.netns, server));
            (Label { name: name.into(), netns: key.netns }, calls)
        })
    }
}

impl WebhookCalls {
    pub fn latest(&self, now: Moment) -> impl Iterator<Item = LatestCall> {
        self.latest.iter().map(move |EndedCall { span, outcome, cause }| LatestCall {
            webhook: self.webhook.name.clone(),
            ago_ms: now.since(span.end).as_millis() as u64,
            took_us: span.end.since(span.start).as_micros() as u64,
            outcome: *outcome,
            cause: *cause,
        })
    }

    /// With the finding that accounts for it.
    pub fn state(&self, now: Moment) -> (State, Option<&Finding>) {
        let Some(trouble) = &self.trouble else {
            return (if self.answered.is_some() { State::Ok } else { State::Idle }, None);
        };
        let still_answers =
            self.answered.is_some_and(|at| at > trouble.first_ended && at + ANSWERS_COUNT_FOR > trouble.latest_ended);
        if !still_answers {
            (State::Failing, Some(&trouble.finding))
        } else if now.since(trouble.latest_ended) < SHOWN_FOR || self.answered < Some(trouble.latest_ended) {
            (State::Degraded, Some(&trouble.finding))
        } else {
            (State::Ok, None)
        }
    }
}

/// The `target` of a server's calls: the one that its flows have, where they are known.
pub fn label(scope: &Scope, netns: Netns, server: &WebhookAddress) -> String {
    let dialled =
        scope.processes().filter(|process| process.netns == netns).flat_map(|process| scope.dialled(process.pid));
    let mut addresses = dialled.filter(|(own, _)| own == server).map(|(_, address)| address);
    match (addresses.next(), addresses.next()) {
        (Some(only), None) if scope.target_of_server(netns, server).is_none() => only.to_string(),
        _ => server.name(),
    }
}
