//! What each apiserver had counted when it was last read, so that each call is counted once.

use std::collections::BTreeMap;

use crate::model::{Readings, Tallies, WallTime};

const MOST_APISERVERS: usize = 64;

#[derive(Default)]
struct Baseline {
    tallies: Tallies,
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
        let mut new = NewCalls { tallies: Tallies::new(), gap: None };
        for counters in &readings.apiservers {
            let is_older = counters.process_start.is_none_or(|start| start <= since) || self.readings == 1;
            let baseline = self.all.entry(counters.process_start).or_insert_with(|| {
                if is_older && self.readings > 1 {
                    new.gap = Some("an apiserver could not be reached when the monitor started");
                }
                Baseline { tallies: if is_older { counters.webhooks.clone() } else { Tallies::new() }, read_in: 0 }
            });
            baseline.read_in = self.readings;
            for (webhook, tally) in &counters.webhooks {
                let counted = baseline.tallies.entry(webhook.clone()).or_default();
                let rise = tally.since(counted);
                counted.add_all(&rise);
                new.tallies.entry(webhook.clone()).or_default().add_all(&rise);
            }
        }
        if self.all.values().any(|baseline| baseline.read_in + 1 == self.readings) {
            new.gap = Some("an apiserver stopped answering after it was last read");
        }
        self.forget_the_oldest();
        new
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
