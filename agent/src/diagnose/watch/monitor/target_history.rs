//! Whether one target is down, by its tests and by the apiservers' counts of its calls.
//!
//! One failed test may be a pod that has just been replaced, or a slow moment of the API. It takes a second one,
//! or calls that failed meanwhile, for the target to be down. Real calls outrank the tests, both ways.

use std::{collections::BTreeSet, time::Duration};

use super::test_result::{TestOutcome, Tested};
use crate::{
    diagnose::{
        causes::unknown,
        targets::Target,
        watch::accounting::{FailureStreak, TalliedCalls},
    },
    model::{Cause, Diagnosis, Moment},
};

/// With no fault that a test shows, a target is down once this share of its calls has failed in two readings.
const FAILING_PERCENT: u64 = 10;
/// The apiserver may be answered on a connection from before the fault. It closes one that is idle for 90 s.
const ANSWER_OUTRANKS_FOR: Duration = Duration::from_mins(2);

#[derive(Default)]
pub struct TargetHistory {
    /// What its latest test has found.
    fault: Option<Diagnosis>,
    is_confirmed: bool,
    /// When calls were last answered in spite of that, with no failure since.
    answered_despite: Option<Moment>,
    /// One that has gone since the counters were last read. It explains the failures of the next reading.
    mended: Option<Diagnosis>,
    /// Calls that failed for no known reason. They are counted once the target has been tested again.
    held: Vec<TalliedCalls>,
    /// The latest failures that no test explains, until a call is answered.
    unexplained: Option<Diagnosis>,
    /// The readings that have had such failures.
    failing_readings: Option<FailureStreak>,
    /// Calls had failed before the counters were first read, and none has been answered since.
    pub may_have_failed_before: bool,
    pub skipped: BTreeSet<String>,
}

pub enum Conclusion {
    Down(Box<Diagnosis>),
    Up,
    Untested,
    Unchanged,
}

pub struct Judgement {
    /// To be counted now, each with the reason for its failures.
    pub calls: Vec<(TalliedCalls, Diagnosis)>,
    pub conclusion: Conclusion,
    /// A fault that was known is gone, and nothing else is wrong.
    pub is_mended: bool,
    pub needs_another_test: bool,
}

impl TargetHistory {
    pub fn has_a_fault(&self) -> bool {
        self.fault.is_some() || self.mended.is_some()
    }

    /// For calls that are to be counted with its next test.
    pub fn hold(&mut self, calls: Vec<TalliedCalls>) {
        self.held.extend(calls);
    }

    fn is_outranked_by_answers(&self, now: Moment) -> bool {
        // The test's request is no review, and it has no client certificate.
        let may_hit_only_the_test = |fault: &Diagnosis| matches!(fault.cause, Cause::SlowResponse | Cause::TlsFailed);
        let both = self.fault.as_ref().zip(self.answered_despite);
        both.is_some_and(|(fault, at)| may_hit_only_the_test(fault) || now.since(at) < ANSWER_OUTRANKS_FOR)
    }

    /// `reading` has its webhooks' new calls, if the counters were read in this round.
    pub fn judge(
        &mut self,
        target: &Target,
        tested: Tested,
        reading: Option<Vec<TalliedCalls>>,
        now: Moment,
    ) -> Judgement {
        let Tested { result, suspicion, skipped } = tested;
        self.skipped = skipped;
        let earlier_cause = self.fault.as_ref().map(|fault| fault.cause);
        let had_fault = earlier_cause.is_some();
        match &result {
            TestOutcome::Failed(diagnosis) => {
                self.is_confirmed = self.fault.replace(Diagnosis::clone(diagnosis)).is_some()
            }
            TestOutcome::Passed | TestOutcome::Untested => self.mended = self.fault.take().or(self.mended.take()),
            TestOutcome::InDoubt => {}
        }
        let mended = if reading.is_some() { self.mended.take() } else { self.mended.clone() };
        let is_mended = (had_fault || mended.is_some()) && self.fault.is_none();
        let reason = self.fault.clone().or(mended);

        let was_read = reading.is_some();
        let was_held = !self.held.is_empty();
        let mut calls = std::mem::take(&mut self.held);
        calls.extend(reading.into_iter().flatten());
        let has_failures = calls.iter().any(|own| own.tally.failed() > 0);
        let has_answers = calls.iter().any(|own| own.tally.answered() > 0);
        self.may_have_failed_before &= has_failures || !has_answers;
        // The counters are read after each test that fails, so only a later reading has calls from after the fault.
        match self.fault.as_ref().filter(|fault| Some(fault.cause) == earlier_cause && !has_failures) {
            Some(fault) => {
                let is_named = |own: &&TalliedCalls| fault.subject.names.webhooks.iter().any(|it| it.is(&own.webhook));
                if calls.iter().filter(is_named).any(|own| own.tally.answered() > 0) {
                    self.answered_despite = Some(now);
                }
            }
            None => self.answered_despite = None,
        }
        // The fault may have begun between the test and the reading.
        if has_failures && reason.is_none() && !was_held && self.unexplained.is_none() {
            self.held = calls;
            return Judgement {
                calls: Vec::new(),
                conclusion: Conclusion::Unchanged,
                is_mended,
                needs_another_test: true,
            };
        }
        self.is_confirmed |= has_failures;

        let explain = |own: TalliedCalls| {
            let by_the_counters = || {
                let mut subject = target.subject();
                subject.names.webhooks = vec![own.webhook.clone()];
                let is_unreadable = target.with_unreadable_bundles.contains(&own.webhook);
                unknown::calls_fail_now(&own.webhook, is_unreadable, &own.tally, "since the counters were last read")
                    .about(subject)
            };
            let diagnosis = reason.clone().or(suspicion.clone()).unwrap_or_else(by_the_counters);
            (own, diagnosis)
        };
        let calls = Vec::from_iter(calls.into_iter().map(explain));
        if was_read || was_held {
            let is_failing =
                |own: &TalliedCalls| own.tally.failed() * 100 >= own.tally.counts().calls.max(1) * FAILING_PERCENT;
            let failing = calls.iter().find(|(own, _)| reason.is_none() && is_failing(own));
            self.failing_readings = match failing {
                Some(_) => Some(FailureStreak::extended(self.failing_readings, now)),
                None => self.failing_readings.filter(|_| !has_answers && reason.is_none()),
            };
            let earlier = self.unexplained.take().filter(|_| !has_answers && reason.is_none());
            self.unexplained = failing.map(|(_, diagnosis)| diagnosis.clone()).or(earlier);
        }

        let conclusion = match (&self.fault, &self.unexplained, result) {
            _ if self.is_outranked_by_answers(now) => Conclusion::Up,
            (Some(diagnosis), ..) if self.is_confirmed => Conclusion::Down(diagnosis.clone().into()),
            (Some(_), ..) => Conclusion::Unchanged,
            (_, Some(diagnosis), _) if self.failing_readings.is_some_and(|it| it.is_repeated_and_recent(now)) => {
                Conclusion::Down(diagnosis.clone().into())
            }
            (_, Some(_), _) => Conclusion::Untested,
            (.., TestOutcome::Passed) => Conclusion::Up,
            _ if has_answers && !has_failures => Conclusion::Up,
            (.., TestOutcome::Untested) if had_fault => Conclusion::Untested,
            _ => Conclusion::Unchanged,
        };
        Judgement { calls, conclusion, is_mended, needs_another_test: self.fault.is_some() && !self.is_confirmed }
    }
}
