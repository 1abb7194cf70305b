//! What each apiserver had counted when it was last read, so that each call is counted once.

use std::{collections::BTreeMap, time::Duration};

use crate::model::{Counters, Readings, Tallies, Tally, WallTime, WebhookKind};

const MOST_APISERVERS: usize = 64;
/// How long after its start a `check` is taken to be making calls.
const ROUND_OF_TESTS: Duration = Duration::from_mins(2);
/// More failures than these at one webhook are not just tests whose marks are on their way.
const MOST_AWAITED_MARKS: u64 = 3;

#[derive(Default)]
struct Baseline {
    tallies: Tallies,
    failed_tests: u64,
    rounds_of_tests: u64,
    tested_until: Option<WallTime>,
    /// The webhooks whose latest calls are left for the next reading, with the marks of failed tests so far.
    put_off: BTreeMap<(WebhookKind, String), u64>,
    /// The number of the latest reading that it was in.
    read_in: u64,
}

impl Baseline {
    fn at(counters: &Counters) -> Self {
        // A `check` may be under way, so its mark is left to be found as new.
        Self { tallies: counters.webhooks.clone(), failed_tests: counters.failed_tests, ..Self::default() }
    }

    /// Adds the calls since the last reading to `new`.
    ///
    /// A test is marked only after it has failed, and a reading can fall between the two. So while tests are being
    /// made, a few failures with no mark wait for one more reading.
    fn advance(&mut self, counters: &Counters, time: WallTime, new: &mut Tallies) {
        if counters.rounds_of_tests > self.rounds_of_tests {
            (self.rounds_of_tests, self.tested_until) = (counters.rounds_of_tests, Some(time + ROUND_OF_TESTS));
        }
        let is_being_tested = self.tested_until.is_some_and(|until| time < until);
        let new_marks = counters.failed_tests.saturating_sub(self.failed_tests);
        self.failed_tests += new_marks;
        for (webhook, tally) in &counters.webhooks {
            let counted = self.tallies.entry(webhook.clone()).or_default();
            let (rise, earlier_marks) = (tally.since(counted), self.put_off.remove(webhook));
            let marks = new_marks + earlier_marks.unwrap_or(0);
            let unmarked = rise.failed().saturating_sub(marks);
            if is_being_tested && earlier_marks.is_none() && (1..=MOST_AWAITED_MARKS).contains(&unmarked) {
                self.put_off.insert(webhook.clone(), marks);
            } else {
                counted.add_all(&rise);
                new.entry(webhook.clone()).or_default().add_all(&rise.with_tests_apart(marks));
            }
        }
    }
}

#[derive(Default)]
pub struct Baselines {
    /// By the start of the apiserver's process.
    all: BTreeMap<Option<WallTime>, Baseline>,
    /// All the calls of an apiserver that started after this are still to be counted.
    counting_since: Option<WallTime>,
    readings: u64,
}

pub struct NewCalls {
    pub tallies: Tallies,
    /// The counts of the webhooks that had failures when an apiserver was first read. They are not counted.
    pub failed_before: Tallies,
    /// Why some calls may be missing for good.
    pub gap: Option<&'static str>,
}

impl Baselines {
    pub fn has_begun(&self) -> bool {
        self.readings > 0
    }

    pub fn take(&mut self, readings: &Readings, time: WallTime) -> NewCalls {
        self.readings += 1;
        let since = *self.counting_since.get_or_insert(time);
        let mut new = NewCalls { tallies: Tallies::new(), failed_before: Tallies::new(), gap: None };
        for counters in &readings.apiservers {
            self.follow_a_step_of_the_clock(counters, readings);
            let is_older = counters.process_start.is_none_or(|start| start <= since) || self.readings == 1;
            let baseline = self.all.entry(counters.process_start).or_insert_with(|| {
                if is_older && self.readings > 1 {
                    new.gap = Some("an apiserver could not be reached when the monitor started");
                }
                let failed = counters.webhooks.iter().filter(|(_, tally)| is_older && tally.failed() > 0);
                new.failed_before.extend(failed.map(|(webhook, tally)| (webhook.clone(), tally.clone())));
                if is_older { Baseline::at(counters) } else { Baseline::default() }
            });
            baseline.read_in = self.readings;
            baseline.advance(counters, time, &mut new.tallies);
        }
        if self.all.values().any(|baseline| baseline.read_in + 1 == self.readings) {
            new.gap = Some("an apiserver stopped answering after it was last read");
        }
        self.forget_the_oldest();
        new
    }

    /// An apiserver with no `Process-Start-Time-Unix` header seems to have started whole seconds earlier or later once
    /// its clock is stepped. It is known by the rest of that time, and by counts that have not fallen.
    fn follow_a_step_of_the_clock(&mut self, counters: &Counters, readings: &Readings) {
        let Some(start) = counters.process_start.filter(|start| !self.all.contains_key(&Some(*start))) else { return };
        let is_the_same = |(earlier, baseline): &(&Option<WallTime>, &Baseline)| {
            let has_not_fallen = |(webhook, before): (_, &Tally)| {
                counters.webhooks.get(webhook).is_some_and(|tally| before.since(tally) == Tally::default())
            };
            earlier.is_some_and(|earlier| earlier.subsec_millis() == start.subsec_millis())
                && readings.apiservers.iter().all(|other| other.process_start != **earlier)
                && baseline.tallies.values().any(|tally| tally.counts().calls > 0)
                && baseline.tallies.iter().all(has_not_fallen)
        };
        let earlier = self.all.iter().find(is_the_same).map(|(earlier, _)| *earlier);
        if let Some(baseline) = earlier.and_then(|earlier| self.all.remove(&earlier)) {
            self.all.insert(Some(start), baseline);
        }
    }

    fn forget_the_oldest(&mut self) {
        let idlest = self.all.iter().min_by_key(|(_, baseline)| baseline.read_in).map(|(start, _)| *start);
        if let Some(start) = idlest.filter(|_| self.all.len() > MOST_APISERVERS) {
            self.all.remove(&start);
            // If it comes back, it must not be counted from nothing.
            self.counting_since = self.counting_since.max(start);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;
    use crate::model::{Figure, Outcome};

    /// Each reading is the rounds of tests, the rejections and the marks of failed tests. Returns the rejections that
    /// each gives as not those of tests.
    fn real_failures<const N: usize>(readings: [(u64, u64, u64); N], interval: Duration) -> [u64; N] {
        let (mut baselines, mut time) = (Baselines::default(), WallTime::from_epoch(Duration::ZERO));
        let rejections = Figure::Ended(Outcome::Rejected);
        readings.map(|(rounds_of_tests, rejected, failed_tests)| {
            let webhooks = [((WebhookKind::Validating, "w".into()), Tally::from_iter([(rejections, rejected)]))].into();
            let counters =
                Counters { read_at: Instant::now(), process_start: None, webhooks, failed_tests, rounds_of_tests };
            time = time + interval;
            let new = baselines.take(&Readings { apiservers: vec![counters], expected: None }, time);
            new.tallies.values().map(|tally| tally.get(rejections)).sum()
        })
    }

    #[test]
    fn a_reading_between_a_failed_test_and_its_mark_counts_no_failure() {
        let soon = Duration::from_secs(30);
        assert_eq!(real_failures([(0, 0, 0), (1, 1, 0), (1, 1, 1)], soon), [0, 0, 0]);
        assert_eq!(real_failures([(0, 0, 0), (1, 2, 1), (1, 2, 2)], soon), [0, 0, 0]);
    }

    #[test]
    fn a_real_failure_waits_for_one_reading_at_most_and_only_during_tests() {
        let soon = Duration::from_secs(30);
        assert_eq!(real_failures([(0, 0, 0), (0, 1, 0)], soon), [0, 1]);
        assert_eq!(real_failures([(0, 0, 0), (1, 1, 0), (2, 2, 0)], soon), [0, 0, 2]);
        assert_eq!(real_failures([(0, 0, 0), (1, 9, 1)], soon), [0, 8]);
        assert_eq!(real_failures([(0, 0, 0), (1, 0, 0), (1, 1, 0)], ROUND_OF_TESTS), [0, 0, 1]);
    }
}
