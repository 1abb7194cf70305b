//! Whether something works: a webhook by its calls, or a target by its flows.

use std::{collections::BTreeMap, ops::Range, sync::Arc, time::Duration};

use super::{last_minute::LastMinute, streak::FailureStreak};
use crate::{
    diagnose::watch::open_calls::EndedCall,
    model::{
        CLOCK_SLACK, Cause, Cost, DenialCode, Diagnosis, FailureKind, Figure, Moment, Outcome, QUIET_TO_END, Recent,
        State, Tally, Times,
    },
};

/// A failure shows in `status` for this long, which outlasts any alert that it can keep firing.
pub const SHOWN_FOR: Duration = Duration::from_secs(180);
/// It is degraded, and not failing, if it has worked within this of its latest failure.
const SUCCESS_COUNTS_FOR: Duration = Duration::from_secs(5);
/// The cluster's objects may be this much ahead of what the apiserver acts on, or behind it.
const SETTLES_WITHIN: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub struct Health {
    pub last_success: Option<Moment>,
    /// The failure with which it stopped being ok.
    unwell_since: Moment,
    pub last_failure: Option<Moment>,
    /// That of the failure or stall that began last. One that began earlier and hung says less of the present.
    pub verdict: Option<Arc<Diagnosis>>,
    pub verdict_began: Moment,
    /// The cause and the last failure of a verdict whose evidence is gone.
    pub ended: Option<(Cause, Moment)>,
    /// With how its latest call ended.
    streak: Option<(FailureStreak, Outcome)>,
    /// For each cause, how many have failed and when the latest did.
    pub failures: BTreeMap<Cause, (u64, Moment)>,
    pub last_minute: LastMinute,
}

impl Health {
    /// `began` is when the call or the exchange that worked began, or failing that when it ended.
    pub fn succeeded(&mut self, began: Moment) {
        self.last_success = self.last_success.max(Some(began));
        self.streak = None;
    }

    pub fn note_verdict(&mut self, diagnosis: Arc<Diagnosis>, began: Moment) {
        if self.verdict.is_none() || began >= self.verdict_began {
            (self.verdict, self.verdict_began, self.ended) = (Some(diagnosis), began, None);
        }
    }

    pub fn failed(&mut self, (kind, count): (FailureKind, u64), diagnosis: Arc<Diagnosis>, span: Range<Moment>) {
        let at = span.end;
        if self.state(at) >= State::Ok {
            self.unwell_since = at;
        }
        let (total, latest) = self.failures.entry(diagnosis.cause).or_default();
        *total += count;
        *latest = at;
        self.last_minute.add(&Recent { failed: Cost::of(kind, count), ..Recent::default() }, at);
        self.last_failure = Some(at);
        self.note_verdict(diagnosis, span.start);
        if let FailureKind::Call(outcome) = kind {
            self.streak = Some((FailureStreak::extended(self.streak.map(|(streak, _)| streak), at), outcome));
        }
    }

    /// A failed call comes with its diagnosis.
    pub fn call_ended(&mut self, call: &EndedCall, diagnosis: Option<Arc<Diagnosis>>) {
        let mut recent = Recent {
            calls: 1,
            denied: call.denial.is_some().into(),
            denied_5xx: (call.denial == Some(DenialCode::ServerError)).into(),
            ..Recent::default()
        };
        if let Some(diagnosis) = diagnosis {
            self.failed((FailureKind::Call(call.outcome), 1), diagnosis, call.started..call.ended);
        } else if call.outcome == Outcome::Answered {
            if !call.is_a_test {
                self.succeeded(call.started);
            }
            recent.answers = Times::one(call.took());
        }
        self.last_minute.add(&recent, call.ended);
    }

    /// Their order is not known, so a webhook that has both answered and failed counts as degraded.
    pub fn calls_tallied(&mut self, tally: &Tally, diagnosis: Arc<Diagnosis>, now: Moment) {
        for outcome in [Outcome::Rejected, Outcome::AdmittedUnchecked] {
            let count = tally.get(Figure::Ended(outcome));
            if count > 0 {
                self.failed(
                    (FailureKind::Call(outcome), count),
                    diagnosis.clone(),
                    now - CLOCK_SLACK..now - CLOCK_SLACK,
                );
            }
        }
        if tally.answered() > 0 {
            self.succeeded(now);
        }
        let [denied_4xx, denied_5xx] =
            [DenialCode::ClientError, DenialCode::ServerError].map(|code| tally.get(Figure::Denied(code)));
        // The times are those of all calls, and only their mean is known.
        let mean = tally.mean_time().filter(|_| tally.failed() == 0).map(Times::one).unwrap_or_default();
        let count = mean.count * tally.answered();
        let answers = Times { count, total_us: mean.total_us.saturating_mul(count), ..mean };
        let recent = Recent {
            calls: tally.counts().calls,
            denied: denied_4xx + denied_5xx,
            denied_5xx,
            answers,
            ..Recent::default()
        };
        self.last_minute.add(&recent, now);
    }

    pub fn end_state(&mut self) {
        self.ended = self.verdict.take().map(|verdict| verdict.cause).zip(self.last_failure).or(self.ended);
        (self.last_success, self.last_failure, self.streak) = (None, None, None);
    }

    /// Ends a verdict that no answer has followed, if it `is_outdated`. Says whether it did.
    pub fn end_if(&mut self, now: Moment, is_outdated: impl Fn(&Diagnosis, Moment) -> bool) -> bool {
        let is_quiet =
            self.last_failure.is_some_and(|at| Some(at) > self.last_success && now.since(at) >= SETTLES_WITHIN);
        let ends = is_quiet && self.verdict.as_ref().is_some_and(|verdict| is_outdated(verdict, self.verdict_began));
        if ends {
            self.end_state();
        }
        ends
    }

    /// Whether calls have been answered since its last failure, which was some time ago.
    pub fn has_recovered(&self, now: Moment) -> bool {
        self.last_failure.is_some_and(|at| self.last_success >= Some(at) && now.since(at) >= QUIET_TO_END)
    }

    /// How its calls end, if all of them have failed for long.
    pub fn fails_always(&self, now: Moment) -> Option<Outcome> {
        self.streak.filter(|(streak, _)| streak.shows_an_outage(now)).map(|(_, outcome)| outcome)
    }

    /// The verdict's cause, or else the latest one that says more than `unknown`. `None` once its state has ended.
    pub fn leading_cause(&self, now: Moment) -> Option<Cause> {
        let of_verdict = self.verdict.as_ref()?.cause;
        let is_telling =
            |(cause, (_, at)): &(&Cause, &(u64, Moment))| **cause != Cause::Unknown && now.since(*at) < SHOWN_FOR;
        let latest = self.failures.iter().filter(is_telling).max_by_key(|(_, (_, at))| *at);
        Some(latest.filter(|_| of_verdict == Cause::Unknown).map_or(of_verdict, |(cause, _)| *cause))
    }

    /// Takes in what was counted for the same thing under another name.
    pub fn absorb(&mut self, other: Self) {
        for (cause, (count, at)) in other.failures {
            let (own, latest) = self.failures.entry(cause).or_default();
            (*own, *latest) = (*own + count, at.max(*latest));
        }
        if other.last_failure > self.last_failure {
            (self.last_failure, self.unwell_since) = (other.last_failure, other.unwell_since);
        }
        other.verdict.into_iter().for_each(|verdict| self.note_verdict(verdict, other.verdict_began));
        self.last_success = self.last_success.max(other.last_success);
    }

    pub fn state(&self, now: Moment) -> State {
        match (self.last_success, self.last_failure) {
            (None, None) => State::Idle,
            (Some(_), None) => State::Ok,
            (Some(success), Some(failure)) if success >= failure && now.since(failure) >= SHOWN_FOR => State::Ok,
            (Some(success), Some(failure)) if success > self.unwell_since && success + SUCCESS_COUNTS_FOR > failure => {
                State::Degraded
            }
            (_, Some(_)) => State::Failing,
        }
    }
}
