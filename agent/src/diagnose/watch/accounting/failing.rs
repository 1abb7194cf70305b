//! Which webhooks fail now, and how much. The alerts read this, and only compare the masters.

use std::time::Duration;

use super::{target_counts::FlowCounts, webhook_counts::WebhookCalls};
use crate::model::{Diagnosis, FailingShare, FailurePolicy, Moment, Outcome, WebhookName};

/// A failed dial may have no call waiting on it, so it takes more of them than of calls.
const LEAST_SHARE_OF_DIALS: f64 = 0.5;

pub fn of_calls(calls: &WebhookCalls, now: Moment) -> impl Iterator<Item = FailingShare> {
    let timeout = calls.webhook.timeout().unwrap_or_default();
    [Outcome::Rejected, Outcome::AdmittedUnchecked].into_iter().filter_map(move |outcome| {
        let fails_always = calls.health.fails_always(now) == Some(outcome);
        let share = if fails_always { 1.0 } else { calls.attempts.share(outcome, timeout, now)? };
        let cause = calls.health.leading_cause(now)?;
        Some(FailingShare { webhook: Some(calls.webhook.name.clone()), outcome, cause, share })
    })
}

/// For a target whose calls are not seen.
pub fn of_dials(flows: &FlowCounts, now: Moment) -> Option<FailingShare> {
    let outcome = Outcome::Rejected;
    let share = flows.dials.share(outcome, Duration::ZERO, now).filter(|share| *share >= LEAST_SHARE_OF_DIALS)?;
    Some(FailingShare { webhook: None, outcome, cause: flows.health.leading_cause(now)?, share })
}

/// Each call would fail, whether or not there is one.
pub fn of_a_target_that_is_down(verdict: &Diagnosis) -> impl Iterator<Item = FailingShare> {
    let outcome = |webhook: &WebhookName| match webhook.failure_policy {
        Some(FailurePolicy::Ignore) => Outcome::AdmittedUnchecked,
        _ => Outcome::Rejected,
    };
    verdict.subject.names.webhooks.iter().map(move |webhook| FailingShare {
        webhook: Some(webhook.name.clone()),
        outcome: outcome(webhook),
        cause: verdict.cause,
        share: 1.0,
    })
}
