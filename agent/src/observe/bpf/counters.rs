//! What the BPF programs count in the kernel. Each reader has a cursor of its own.

use std::collections::HashMap;

use anyhow::Result;
use aya::maps::{self, Array, MapData};
use hookwatch_common::{Successes, TargetKey, Totals};

use super::{Plain, decode};
use crate::model::{Connected, Handshakes, Pid};

/// The value that a counter had when it was last acted on.
#[derive(Default)]
struct Cursor(i64);

impl Cursor {
    /// Returns how far the counter has moved.
    fn advance(&mut self, to: i64) -> u64 {
        std::mem::replace(&mut self.0, to).abs_diff(to)
    }
}

/// What has not fitted a buffer.
pub struct Losses {
    pub reports: u64,
    pub flows: u64,
    pub calls: u64,
}

pub struct KernelCounters {
    totals: Array<MapData, Plain<Totals>>,
    targets: maps::HashMap<MapData, Plain<TargetKey>, Plain<Successes>>,
    counted: HashMap<TargetKey, Successes>,
    entered: Cursor,
    successes: Cursor,
    reports_lost: Cursor,
    flows_lost: Cursor,
    calls_lost: Cursor,
}

impl KernelCounters {
    pub(super) fn new(totals: maps::Map, targets: maps::Map) -> Result<Self> {
        let [entered, successes, reports_lost, flows_lost, calls_lost] = Default::default();
        let (totals, targets) = (totals.try_into()?, targets.try_into()?);
        Ok(Self { totals, targets, counted: HashMap::new(), entered, successes, reports_lost, flows_lost, calls_lost })
    }

    fn totals(&self) -> Result<Totals> {
        Ok(self.totals.get(&0, 0)?.0)
    }

    /// How many flows are in the table.
    pub(super) fn flows(&self) -> Result<i64> {
        Ok(self.totals()?.flows())
    }

    /// How many flows have entered the table since the last call.
    pub fn take_entered(&mut self) -> Result<u64> {
        let totals = self.totals()?;
        Ok(self.entered.advance(totals.entered))
    }

    pub(super) fn take_losses(&mut self) -> Result<Losses> {
        let totals = self.totals()?;
        Ok(Losses {
            reports: self.reports_lost.advance(totals.reports_lost),
            calls: self.calls_lost.advance(totals.calls_lost),
            flows: self.flows_lost.advance(totals.flows_lost),
        })
    }

    /// The connections that have succeeded since the last call.
    pub(super) fn take_connected(&mut self, is_watched: impl Fn(Pid) -> bool) -> Result<Vec<Connected>> {
        let totals = self.totals()?;
        if self.successes.advance(totals.successes) == 0 {
            return Ok(Vec::new());
        }
        let now: HashMap<_, _> = self.targets.iter().flatten().map(|(key, successes)| (key.0, successes.0)).collect();
        let mut connected = Vec::new();
        for (key, total) in &now {
            let mut handshakes = Handshakes { buckets: total.buckets, total_ns: total.total_ns };
            if let Some(before) = self.counted.get(key).filter(|before| before.since == total.since) {
                handshakes.total_ns = total.total_ns.saturating_sub(before.total_ns);
                handshakes.buckets = std::array::from_fn(|i| total.buckets[i].saturating_sub(before.buckets[i]));
            }
            if handshakes.count() > 0 {
                let (local, peer) = (decode::address(total.local), decode::address(total.peer));
                connected.push(Connected {
                    pid: Pid(key.pid),
                    asked: decode::address(key.asked),
                    handshakes,
                    local,
                    peer,
                });
            } else if !is_watched(Pid(key.pid)) {
                let _ = self.targets.remove(&Plain(*key));
            }
        }
        self.counted = now;
        Ok(connected)
    }
}
