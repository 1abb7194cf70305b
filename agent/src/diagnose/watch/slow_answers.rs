//! Webhooks whose answers near their timeout. The warning is slow to come and slower to go, so it does not flap.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{known::Known, open_calls::EndedCall};
use crate::{
    diagnose::causes::{Verdict, fragility},
    model::{Finding, Moment, Outcome, WebhookAddress, WebhookName},
};

const MOST_WEBHOOKS: usize = 512;

/// It takes this many slow answers, over this long, and this share of all since the first of them.
const LEAST_SLOW: u64 = 3;
const LEAST_SPAN: Duration = Duration::from_secs(15);
const LEAST_PERCENT: u64 = 10;

/// Until then, fast answers for this long end the spell.
const PAUSE: Duration = Duration::from_secs(30);

/// A warning ends after a period in which the slow answers were below this share.
const PERIOD: Duration = Duration::from_secs(180);
const CLEARED_PERCENT: u64 = 2;

/// The answers of one webhook since a slow one.
#[derive(Debug)]
struct Spell {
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
pub struct SlowAnswers(BTreeMap<WebhookAddress, BTreeMap<String, Spell>>);

impl SlowAnswers {
    pub fn add(&mut self, call: &EndedCall) {
        let (Some(server), Some(timeout), Outcome::Answered) = (&call.server, call.webhook.timeout(), call.outcome)
        else {
            return;
        };
        let (name, is_slow) = (&call.webhook.name, call.took() > timeout * 7 / 10);
        if is_slow && (self.0.len() < MOST_WEBHOOKS || self.0.contains_key(server)) {
            self.0.entry(server.clone()).or_default().entry(name.clone()).or_insert_with(|| Spell::new(call));
        }
        if let Some(spells) = self.0.get_mut(server)
            && spells.get_mut(name).is_some_and(|spell| !spell.goes_on(call, is_slow))
        {
            spells.remove(name);
        }
    }

    pub fn forget_gone(&mut self, called: &BTreeSet<&WebhookAddress>) {
        self.0.retain(|server, spells| called.contains(server) && !spells.is_empty());
    }

    /// When a server's answers began to be slow, if they still are.
    pub fn since(&self, server: &WebhookAddress) -> Option<Moment> {
        self.0
            .get(server)?
            .values()
            .filter(|spell| spell.slow > 1 || spell.warning.is_some())
            .map(|spell| spell.began)
            .min()
    }

    /// At most one for each server.
    pub fn risks(&self, known: &Known) -> Vec<Finding> {
        let risk = |(server, spells): (&WebhookAddress, &BTreeMap<String, Spell>)| {
            let warned = Vec::from_iter(spells.values().filter(|spell| spell.warning.is_some()));
            let mut subject = known.subject_of(server, None);
            subject.names.webhooks = warned.iter().map(|spell| spell.webhook.clone()).collect();
            Some(warned.first()?.warning.clone()?.about(subject))
        };
        self.0.iter().filter_map(risk).collect()
    }
}

impl Spell {
    fn new(call: &EndedCall) -> Self {
        let at = call.started;
        Self {
            webhook: call.webhook.clone(),
            began: at,
            latest_slow: at,
            counted_from: at,
            slow: 0,
            all: 0,
            longest: Duration::ZERO,
            warning: None,
        }
    }

    /// Counts an answer, and says whether the spell goes on.
    fn goes_on(&mut self, call: &EndedCall, is_slow: bool) -> bool {
        self.all += 1;
        if is_slow {
            self.slow += 1;
            self.latest_slow = call.ended;
            self.longest = self.longest.max(call.took());
        }
        let (percent, quiet_for) = (self.slow * 100 / self.all, call.ended.since(self.latest_slow));
        if self.warning.is_none() {
            // One burst of slow calls that overlap is no lasting share.
            let has_lasted = is_slow && call.started.since(self.began) >= LEAST_SPAN;
            if has_lasted && self.slow >= LEAST_SLOW && percent >= LEAST_PERCENT {
                self.warning = Some(fragility::latency_near_timeout(&call.webhook, self.slow, self.all, self.longest));
            }
            return quiet_for < PAUSE && (percent >= LEAST_PERCENT || call.ended.since(self.began) < PAUSE * 2);
        }
        if call.ended.since(self.counted_from) < PERIOD {
            return quiet_for < PERIOD;
        }
        (self.counted_from, self.slow, self.all) = (call.ended, 0, 0);
        quiet_for < PERIOD && percent >= CLEARED_PERCENT
    }
}
