//! Calls that were counted elsewhere and not seen one by one, as in an apiserver's `/metrics`.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DenialCode, Outcome, WallTime, WebhookKind};

/// The apiserver counts by kind and name, so webhooks of several configurations may share their counts.
pub type Tallies = BTreeMap<(WebhookKind, String), Tally>;

/// One reading of an apiserver's `/metrics`.
#[derive(Clone, Debug)]
pub struct Counters {
    pub read_at: Instant,
    /// It tells the apiservers behind a load balancer apart.
    pub process_start: Option<WallTime>,
    pub webhooks: Tallies,
    /// hookwatch's own test requests that may have failed. Each has had any one webhook called once at most.
    pub failed_tests: u64,
    /// The runs of `check` and `bypass` that have begun to send such requests.
    pub rounds_of_tests: u64,
}

/// One reading of each apiserver that could be reached.
#[derive(Clone, Debug, Default)]
pub struct Readings {
    pub apiservers: Vec<Counters>,
    /// How many apiservers the cluster has, if that is known.
    pub expected: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Figure {
    Ended(Outcome),
    /// Failed calls that were tests by `check`. They are not among the ended, so that no rule goes by them.
    FailedTest(Outcome),
    /// These are among the answered.
    Denied(DenialCode),
    /// These are among the failed. The webhook answered with this HTTP status.
    ErrorStatus(u16),
    /// These are among the rejected. The webhook answered, and the apiserver could not go on with its answer.
    Unusable,
    /// The calls that took at most so many milliseconds, however they ended.
    Within(u64),
    /// All calls whose time was taken, and that time.
    Timed,
    Microseconds,
}

/// The figures of one webhook's calls. Each only ever rises.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally(BTreeMap<Figure, u64>);

impl Tally {
    pub fn get(&self, figure: Figure) -> u64 {
        self.0.get(&figure).copied().unwrap_or(0)
    }

    pub fn figures(&self) -> impl Iterator<Item = (Figure, u64)> {
        self.0.iter().map(|(figure, count)| (*figure, *count))
    }

    pub fn add(&mut self, figure: Figure, count: u64) {
        if count > 0 {
            self.0.insert(figure, self.get(figure).saturating_add(count));
        }
    }

    pub fn add_all(&mut self, more: &Self) {
        more.figures().for_each(|(figure, count)| self.add(figure, count));
    }

    pub fn since(&self, earlier: &Self) -> Self {
        self.figures().map(|(figure, count)| (figure, count.saturating_sub(earlier.get(figure)))).collect()
    }

    /// Takes so many of its failed calls to have been tests.
    pub fn with_tests_apart(&self, most: u64) -> Self {
        let mut apart = Self::default();
        for (figure, count) in self.figures() {
            let tests = count.min(most);
            match figure {
                Figure::Ended(outcome @ (Outcome::Rejected | Outcome::AdmittedUnchecked)) => {
                    apart.add(Figure::FailedTest(outcome), tests);
                    apart.add(figure, count - tests);
                }
                Figure::ErrorStatus(_) | Figure::Unusable => apart.add(figure, count - tests),
                _ => apart.add(figure, count),
            }
        }
        apart
    }

    pub fn answered(&self) -> u64 {
        self.get(Figure::Ended(Outcome::Answered))
    }

    pub fn failed(&self) -> u64 {
        self.counts().failed()
    }

    /// Whether its calls fail, and wait for nearly all of their timeout.
    pub fn runs_into(&self, timeout: Option<Duration>) -> bool {
        self.failed() > 0 && self.mean_time().zip(timeout).is_some_and(|(mean, timeout)| mean > timeout * 9 / 10)
    }

    pub fn mean_time(&self) -> Option<Duration> {
        self.get(Figure::Microseconds).checked_div(self.get(Figure::Timed)).map(Duration::from_micros)
    }

    pub fn counts(&self) -> ApiserverCounts {
        let ended = |outcome| self.get(Figure::Ended(outcome));
        let (rejected, admitted_unchecked) = (ended(Outcome::Rejected), ended(Outcome::AdmittedUnchecked));
        let calls = [self.answered(), rejected, admitted_unchecked].into_iter().fold(0, u64::saturating_add);
        ApiserverCounts { calls, rejected, admitted_unchecked }
    }
}

impl FromIterator<(Figure, u64)> for Tally {
    fn from_iter<I: IntoIterator<Item = (Figure, u64)>>(figures: I) -> Self {
        let mut tally = Self::default();
        figures.into_iter().for_each(|(figure, count)| tally.add(figure, count));
        tally
    }
}

/// One apiserver's own counts for one webhook.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ApiserverCounts {
    pub calls: u64,
    pub rejected: u64,
    pub admitted_unchecked: u64,
}

impl ApiserverCounts {
    pub fn failed(&self) -> u64 {
        self.rejected.saturating_add(self.admitted_unchecked)
    }
}
