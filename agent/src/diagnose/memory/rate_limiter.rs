//! Folding a storm of identical events into `suppressed` counts.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use crate::model::{Cause, EventKind, Moment, Outcome, Pid, WebhookName};

/// How many identical events are shown before folding begins.
const BURST: u32 = 10;
const REPORT_EVERY: Duration = Duration::from_secs(1);
/// A storm is over after this long with no event.
const STORM_ENDS_AFTER: Duration = Duration::from_secs(10);
/// Past this many storms, a process's further addresses share one. It is counted for each
/// process, so that one cannot silence another.
const MOST_PER_PROCESS: usize = 512;

/// Events with the same key count as identical.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EventKey {
    pub pid: Pid,
    pub kind: EventKind,
    pub cause: Cause,
    pub dst: Option<SocketAddr>,
    pub call: Option<Arc<FoldedCall>>,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FoldedCall {
    pub webhook: WebhookName,
    pub target: Option<String>,
    pub outcome: Outcome,
}

#[derive(Debug)]
struct Storm {
    allowance: u32,
    refilled: Moment,
    latest: Moment,
    folded: u64,
}

#[derive(Debug, Default)]
pub struct RateLimiter {
    storms: BTreeMap<EventKey, Storm>,
    per_process: BTreeMap<Pid, usize>,
    due: Option<Moment>,
}

impl RateLimiter {
    fn storm(&mut self, mut key: EventKey, now: Moment) -> &mut Storm {
        if !self.storms.contains_key(&key) {
            let count = self.per_process.entry(key.pid).or_default();
            if *count >= MOST_PER_PROCESS {
                (key.dst, key.call) = (None, None);
            } else {
                *count += 1;
            }
        }
        self.due.get_or_insert(now + REPORT_EVERY);
        let storm = self.storms.entry(key).or_insert(Storm { allowance: BURST, refilled: now, latest: now, folded: 0 });
        // A storm that goes on still shows a whole event now and then.
        if now.since(storm.refilled) >= STORM_ENDS_AFTER {
            (storm.allowance, storm.refilled) = (storm.allowance.max(1), now);
        }
        storm.latest = now;
        storm
    }

    /// Whether to show an event. If not, it has been counted.
    pub fn admit(&mut self, key: EventKey, now: Moment) -> bool {
        let storm = self.storm(key, now);
        let shown = storm.allowance > 0;
        if shown {
            storm.allowance -= 1;
        } else {
            storm.folded += 1;
        }
        shown
    }

    /// Counts an event only if it would be folded anyway.
    pub fn fold_if_limited(&mut self, key: EventKey, now: Moment) -> bool {
        self.storm(key.clone(), now).allowance == 0 && !self.admit(key, now)
    }

    /// Counts an event that must not be shown.
    pub fn fold(&mut self, key: EventKey, now: Moment) {
        self.storm(key, now).folded += 1;
    }

    pub fn deadline(&self) -> Option<Moment> {
        self.due
    }

    /// How many events of each key have been folded since the last call.
    pub fn flush(&mut self, now: Moment) -> Vec<(EventKey, u64)> {
        let folding = self.storms.iter_mut().filter(|(_, storm)| storm.folded > 0);
        let counts = folding.map(|(key, storm)| (key.clone(), std::mem::take(&mut storm.folded))).collect();
        self.storms.retain(|_, storm| now.since(storm.latest) < STORM_ENDS_AFTER);
        self.per_process.clear();
        for key in self.storms.keys() {
            *self.per_process.entry(key.pid).or_default() += 1;
        }
        self.due = (!self.storms.is_empty()).then(|| now + REPORT_EVERY);
        counts
    }
}
