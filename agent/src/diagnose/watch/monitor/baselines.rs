//! What each apiserver had counted when it was last read, so that each call is counted once.

use std::collections::BTreeMap;

use crate::model::{Counters, Readings, Tallies, Tally, WallTime};

const MOST_APISERVERS: usize = 64;

#[derive(Default)]
struct Baseline {
    tallies: Tallies,
    failed_tests: u64,
    /// The number of the latest reading that it was in.
    read_in: u64,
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
                if is_older {
                    Baseline { tallies: counters.webhooks.clone(), failed_tests: counters.failed_tests, read_in: 0 }
                } else {
                    Baseline::default()
                }
            });
            baseline.read_in = self.readings;
            let failed_tests = counters.failed_tests.saturating_sub(baseline.failed_tests);
            baseline.failed_tests += failed_tests;
            for (webhook, tally) in &counters.webhooks {
                let counted = baseline.tallies.entry(webhook.clone()).or_default();
                let rise = tally.since(counted);
                counted.add_all(&rise);
                new.tallies.entry(webhook.clone()).or_default().add_all(&rise.with_tests_apart(failed_tests));
            }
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
