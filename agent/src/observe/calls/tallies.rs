//! The admission calls that the probe has counted itself, while its ring buffer was full.

use std::collections::HashMap;

use anyhow::Result;
use aya::maps::{self, MapData};
use hookwatch_common::tally::{Counts, Key};

use super::record;
use crate::{
    model::{DenialCode, Figure, Outcome, Pid, Tally, WebhookName},
    observe::bpf::Plain,
};

#[derive(Default)]
struct Progress {
    reported: Tally,
    /// The calls that looked cancelled at the last reading. A fail-open may have been about to follow.
    looked_cancelled: u64,
}

pub struct KernelTallies {
    map: maps::HashMap<MapData, Plain<Key>, Plain<Counts>>,
    progress: HashMap<Key, Progress>,
}

impl KernelTallies {
    pub fn new(map: maps::Map) -> Result<Self> {
        Ok(Self { map: map.try_into()?, progress: HashMap::new() })
    }

    /// Whether the last reading has left calls whose outcome only the next can tell.
    pub fn are_unsettled(&self) -> bool {
        self.progress.values().any(|own| own.looked_cancelled > own.reported.get(Figure::Ended(Outcome::Cancelled)))
    }

    /// The calls that have been counted since the last reading.
    pub fn take(&mut self) -> Vec<(Pid, WebhookName, Tally)> {
        let new_calls = |(Plain(key), Plain(counts)): (Plain<Key>, Plain<Counts>)| {
            let name = key.name.as_flattened().split(|byte| *byte == 0).next()?;
            let webhook = record::admission_webhook(name, key.step_length as usize)?;
            let tally = self.progress.entry(key).or_default().advance(&counts);
            (tally != Tally::default()).then_some((Pid(key.pid as u32), webhook, tally))
        };
        self.map.iter().flatten().filter_map(new_calls).collect()
    }

    pub fn forget(&mut self, pid: Pid) {
        let is_its = |key: &Key| key.pid == u64::from(pid.0);
        for key in Vec::from_iter(self.map.keys().flatten().filter(|key| is_its(&key.0))) {
            let _ = self.map.remove(&key);
        }
        self.progress.retain(|key, _| !is_its(key));
    }
}

impl Progress {
    fn advance(&mut self, counts: &Counts) -> Tally {
        let look_cancelled = (counts.unanswered - counts.admitted_unchecked).max(0) as u64;
        let cancelled = std::mem::replace(&mut self.looked_cancelled, look_cancelled).min(look_cancelled);
        let total = Tally::from_iter([
            (Figure::Ended(Outcome::Answered), (counts.allowed + counts.denied_4xx + counts.denied_5xx) as u64),
            (Figure::Ended(Outcome::Rejected), counts.rejected as u64),
            (Figure::Ended(Outcome::AdmittedUnchecked), counts.admitted_unchecked as u64),
            (Figure::Ended(Outcome::Cancelled), cancelled),
            (Figure::Denied(DenialCode::ClientError), counts.denied_4xx as u64),
            (Figure::Denied(DenialCode::ServerError), counts.denied_5xx as u64),
        ]);
        let new = total.since(&self.reported);
        self.reported.add_all(&new);
        new
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;

    #[test]
    fn a_reading_between_an_end_and_its_fail_open_counts_no_cancellation() {
        let mut progress = Progress::default();
        for (unanswered, admitted_unchecked) in [(5, 2), (5, 3), (5, 3)] {
            progress.advance(&Counts { unanswered, admitted_unchecked, ..Counts::zeroed() });
        }
        let ended = [Outcome::AdmittedUnchecked, Outcome::Cancelled].map(|it| progress.reported.get(Figure::Ended(it)));
        assert_eq!(ended, [3, 2]);
    }
}
