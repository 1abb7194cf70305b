//! The share of the last minute's calls, or dials, that failed.

use std::{ops::Range, time::Duration};

use super::last_minute::LastMinute;
use crate::model::{Cost, FailureKind, Moment, Outcome, Recent};

/// Failures with a longer pause between them have nothing to do with each other.
const LONGEST_PAUSE: Duration = Duration::from_mins(1);
/// Failures that are over this soon may be one restart. They are shown only briefly, since two scrapes that saw them
/// could be far enough apart for a page.
const LONGEST_BLIP: Duration = Duration::from_secs(10);
const BLIP_SHOWN_FOR: Duration = Duration::from_secs(20);
/// A caller whose call has timed out makes the next one within this.
const RETRY: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub struct Attempts {
    last_minute: LastMinute,
    /// From the first of the present failures to the latest.
    failures: Option<Range<Moment>>,
}

impl Attempts {
    pub fn add(&mut self, outcome: Outcome, count: u64, at: Moment) {
        let failed = match outcome {
            _ if count == 0 => return,
            // A caller who hangs up says nothing about the webhook.
            Outcome::Cancelled => return,
            Outcome::Answered => Cost::default(),
            Outcome::Rejected | Outcome::AdmittedUnchecked => {
                let earlier = self.failures.take().filter(|earlier| at.since(earlier.end) < LONGEST_PAUSE);
                self.failures = Some(earlier.map_or(at..at, |earlier| earlier.start..at.max(earlier.end)));
                Cost::of(FailureKind::Call(outcome), count)
            }
        };
        self.last_minute.add(&Recent { calls: count, failed, ..Recent::default() }, at);
    }

    /// `None` if none has failed in that way of late. The next failure of a webhook that hangs is a `timeout` away.
    pub fn share(&self, outcome: Outcome, timeout: Duration, now: Moment) -> Option<f64> {
        let Range { start, end } = self.failures.clone()?;
        let is_a_past_blip = end.since(start) < LONGEST_BLIP && now.since(end) >= BLIP_SHOWN_FOR.max(timeout + RETRY);
        let Recent { calls, failed, .. } = self.last_minute.total(now);
        let count = if outcome == Outcome::Rejected { failed.rejected } else { failed.admitted_unchecked };
        (count > 0 && !is_a_past_blip).then(|| count as f64 / calls as f64)
    }
}

#[cfg(test)]
mod tests {
    use Outcome::*;

    use super::*;

    /// The seconds in which the rules of `deploy/alerts.yaml` fire, for the calls that end in each second.
    fn firing(scrape: u64, phase: u64, timeout: u64, calls: impl Fn(u64) -> Option<Outcome>) -> Vec<u64> {
        let (mut attempts, mut pending_since) = (Attempts::default(), None);
        let fires = |second: &u64| {
            let now = Moment(Duration::from_secs(*second));
            calls(*second).into_iter().for_each(|outcome| attempts.add(outcome, 1, now));
            if second % scrape == phase {
                let share = |outcome| attempts.share(outcome, Duration::from_secs(timeout), now);
                let fails = share(Rejected) >= Some(0.1) || share(AdmittedUnchecked).is_some();
                pending_since = pending_since.or(Some(*second)).filter(|_| fails);
            }
            pending_since.is_some_and(|since| second - since >= 70)
        };
        (0..1300).filter(fires).collect()
    }

    fn all_scrapes() -> impl Iterator<Item = (u64, u64)> {
        [5, 15, 30, 45, 60].into_iter().flat_map(|scrape| (0..scrape).map(move |phase| (scrape, phase)))
    }

    #[test]
    fn an_outage_pages_within_90_seconds_and_a_scrape_without_a_break_and_clears_within_two_minutes() {
        let busy = |failure| move |second| Some(if (360..900).contains(&second) { failure } else { Answered });
        let one_caller_who_waits = |second| ((360..900).contains(&second) && second % 30 == 0).then_some(Rejected);
        let few_fail_open = |second| busy(if second % 15 == 0 { AdmittedUnchecked } else { Answered })(second);
        let impatient_callers =
            |second| busy(if second % 15 == 0 { Rejected } else { Cancelled })(second).filter(|_| second > 300);
        let outages: [&dyn Fn(u64) -> Option<Outcome>; 4] =
            [&busy(Rejected), &busy(AdmittedUnchecked), &one_caller_who_waits, &few_fail_open];
        for (scrape, phase) in all_scrapes() {
            for outage in outages {
                let seconds = firing(scrape, phase, 30, outage);
                let (first, last) = (seconds[0], seconds[seconds.len() - 1]);
                assert!(first <= 360 + 90 + scrape && (899..1020).contains(&last), "{scrape} s: {first} to {last}");
                assert_eq!(seconds.len() as u64, last - first + 1);
            }
            assert!(firing(scrape, phase, 30, impatient_callers).contains(&899));
        }
    }

    #[test]
    fn one_failure_a_blip_one_in_58_and_callers_who_hang_up_never_page() {
        let blip = |failure, seconds: u64| move |second| (360..360 + seconds).contains(&second).then_some(failure);
        let one_in_58 = |second| Some(if second % 58 == 0 { Rejected } else { Answered });
        let harmless: [&dyn Fn(u64) -> Option<Outcome>; 6] = [
            &blip(Rejected, 1),
            &blip(AdmittedUnchecked, 1),
            &blip(Rejected, 7),
            &blip(AdmittedUnchecked, 7),
            &one_in_58,
            &|_| Some(Cancelled),
        ];
        for (scrape, phase) in all_scrapes() {
            for (calls, timeout) in harmless.into_iter().flat_map(|calls| [(calls, 10), (calls, 30)]) {
                assert_eq!(firing(scrape, phase, timeout, calls), [0; 0], "scraped every {scrape} s");
            }
        }
    }
}
