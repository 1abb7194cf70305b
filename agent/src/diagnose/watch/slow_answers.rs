//! Webhooks whose answers near their timeout. The warning is slow to come and slower to go, so it does not flap.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::open_calls::EndedCall;
use crate::{
    diagnose::{
        causes::{Verdict, fragility},
        targets::Scope,
    },
    model::{Diagnosis, Moment, Outcome, WebhookAddress, WebhookName},
};

const MOST_WEBHOOKS: usize = 512;

/// It takes this many slow answers, over this long, and this share of all since the first of them.
const LEAST_SLOW: u64 = 3;
const LEAST_SPAN: Duration = Duration::from_secs(15);
const LEAST_PERCENT: u64 = 10;

/// Until then, fast answers for this long end the period.
const PAUSE: Duration = Duration::from_secs(30);

/// A warning ends after a period in which the slow answers were below this share.
const PERIOD: Duration = Duration::from_secs(180);
const CLEARED_PERCENT: u64 = 2;

/// One answer, or several of which only the mean time is known.
pub struct Answers<'a> {
    pub webhook: &'a WebhookName,
    pub count: u64,
    pub took: Duration,
    pub started: Moment,
    pub ended: Moment,
}

/// The answers of one webhook since a slow one.
#[derive(Debug)]
struct SlowPeriod {
    webhook: WebhookName,
    began: Moment,
    latest_slow: Moment,
    /// The counts are those since then.
    counted_from: Moment,
    slow: u64,
    all: u64,
    longest: Duration,
    /// Its figures stay those that raised it.
    warning: Option<Verdict>,
}

/// By the server, and the webhook's name.
#[derive(Debug, Default)]
pub struct SlowAnswers(BTreeMap<WebhookAddress, BTreeMap<String, SlowPeriod>>);

impl SlowAnswers {
    pub fn add(&mut self, call: &EndedCall) {
        if let (Some(server), Outcome::Answered) = (&call.server, call.outcome) {
            self.add_answers(
                server,
                &Answers {
                    webhook: &call.webhook,
                    count: 1,
                    took: call.took(),
                    started: call.started,
                    ended: call.ended,
                },
            );
        }
    }

    pub fn add_answers(&mut self, server: &WebhookAddress, answers: &Answers) {
        let Some(timeout) = answers.webhook.timeout() else { return };
        let (name, is_slow) = (&answers.webhook.name, answers.took > timeout * 7 / 10);
        if is_slow && (self.0.len() < MOST_WEBHOOKS || self.0.contains_key(server)) {
            self.0.entry(server.clone()).or_default().entry(name.clone()).or_insert_with(|| SlowPeriod::new(answers));
        }
        if let Some(periods) = self.0.get_mut(server)
            && periods.get_mut(name).is_some_and(|period| !period.goes_on(answers, is_slow))
        {
            periods.remove(name);
        }
    }

    pub fn forget_gone(&mut self, called: &BTreeSet<&WebhookAddress>) {
        self.0.retain(|server, periods| called.contains(server) && !periods.is_empty());
    }

    /// When a server's answers began to be slow, if they still are.
    pub fn since(&self, server: &WebhookAddress) -> Option<Moment> {
        self.0
            .get(server)?
            .values()
            .filter(|period| period.slow > 1 || period.warning.is_some())
            .map(|period| period.began)
            .min()
    }

    /// At most one for each server.
    pub fn risks(&self, scope: &Scope) -> Vec<Diagnosis> {
        let risk = |(server, periods): (&WebhookAddress, &BTreeMap<String, SlowPeriod>)| {
            let warned = Vec::from_iter(periods.values().filter(|period| period.warning.is_some()));
            let mut subject = scope.subject_of(server, None);
            subject.names.webhooks = warned.iter().map(|period| period.webhook.clone()).collect();
            Some(warned.first()?.warning.clone()?.about(subject))
        };
        self.0.iter().filter_map(risk).collect()
    }
}

impl SlowPeriod {
    fn new(answers: &Answers) -> Self {
        let at = answers.started;
        Self {
            webhook: answers.webhook.clone(),
            began: at,
            latest_slow: at,
            counted_from: at,
            slow: 0,
            all: 0,
            longest: Duration::ZERO,
            warning: None,
        }
    }

    /// Counts the answers, and says whether the period goes on.
    fn goes_on(&mut self, answers: &Answers, is_slow: bool) -> bool {
        self.all += answers.count;
        if is_slow {
            self.slow += answers.count;
            self.latest_slow = answers.ended;
            self.longest = self.longest.max(answers.took);
        }
        let (percent, quiet_for) = (self.slow * 100 / self.all, answers.ended.since(self.latest_slow));
        if self.warning.is_none() {
            // One burst of slow calls that overlap is no lasting share.
            let has_lasted = is_slow && answers.started.since(self.began) >= LEAST_SPAN;
            if has_lasted && self.slow >= LEAST_SLOW && percent >= LEAST_PERCENT {
                self.warning =
                    Some(fragility::latency_near_timeout(answers.webhook, self.slow, self.all, self.longest));
            }
            return quiet_for < PAUSE && (percent >= LEAST_PERCENT || answers.ended.since(self.began) < PAUSE * 2);
        }
        if answers.ended.since(self.counted_from) < PERIOD {
            return quiet_for < PERIOD;
        }
        (self.counted_from, self.slow, self.all) = (answers.ended, 0, 0);
        quiet_for < PERIOD && percent >= CLEARED_PERCENT
    }
}
