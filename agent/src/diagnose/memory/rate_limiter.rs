//! Folding a storm of identical events into `suppressed` counts.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use crate::model::{CONTINUED_WITHIN, Cause, EventKind, Moment, Outcome, Pid, ServiceName, WebhookName};

/// How many identical events are shown before folding begins.
const BURST: u32 = 10;
/// The time between a storm's counts doubles from the first of these to the second.
const FIRST_INTERVAL: Duration = Duration::from_secs(1);
const LAST_INTERVAL: Duration = Duration::from_secs(600);
/// So does the time between its whole events.
const FIRST_REFILL: Duration = Duration::from_secs(10);
const LAST_REFILL: Duration = Duration::from_secs(3600);
/// A storm that has lasted less than [`YOUNG`] is over after this pause.
const SHORT_PAUSE: Duration = Duration::from_secs(10);
const YOUNG: Duration = Duration::from_secs(120);
/// Any storm is over after this one, so each new incident has a whole event.
const LONG_PAUSE: Duration = CONTINUED_WITHIN;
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
    pub service: Option<ServiceName>,
    pub outcome: Outcome,
}

#[derive(Debug)]
struct Storm {
    began: Moment,
    latest: Moment,
    longest_gap: Duration,
    allowance: u32,
    refilled: Moment,
    refill_after: Duration,
    folded: u64,
    counted: Moment,
    interval: Duration,
}

impl Storm {
    fn new(now: Moment) -> Self {
        Self {
            began: now,
            latest: now,
            longest_gap: Duration::ZERO,
            allowance: BURST,
            refilled: now,
            refill_after: FIRST_REFILL,
            folded: 0,
            counted: now,
            interval: FIRST_INTERVAL,
        }
    }

    fn note(&mut self, now: Moment) {
        if now.since(self.latest) >= SHORT_PAUSE && now.since(self.began) < YOUNG {
            *self = Self { began: self.began, folded: self.folded, ..Self::new(now) };
        } else if now.since(self.refilled) >= self.refill_after {
            self.refill_after = (self.refill_after * 2).min(LAST_REFILL);
            (self.allowance, self.refilled) = (self.allowance.max(1), now);
        }
        self.longest_gap = self.longest_gap.max(now.since(self.latest));
        self.latest = now;
    }

    /// Its last count does not wait for a whole interval, only for a pause that is long by its own pace.
    fn is_due(&self, now: Moment) -> bool {
        let pause = (self.longest_gap * 3 / 2).clamp(FIRST_INTERVAL, LONG_PAUSE / 2);
        now.since(self.counted) >= self.interval || now.since(self.latest) >= pause
    }
}

/// Which storms give their counts.
#[derive(Clone, Copy, Debug)]
pub enum Flush {
    Due,
    /// Also those that have had no event for this long.
    AlsoQuietFor(Duration),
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
        self.due.get_or_insert(now + FIRST_INTERVAL);
        let storm = self.storms.entry(key).or_insert_with(|| Storm::new(now));
        storm.note(now);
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

    /// How many events of each key have been folded since its last count.
    pub fn flush(&mut self, which: Flush, now: Moment) -> Vec<(EventKey, u64)> {
        let is_wanted = |storm: &Storm| {
            storm.is_due(now) || matches!(which, Flush::AlsoQuietFor(pause) if now.since(storm.latest) >= pause)
        };
        let mut counts = Vec::new();
        for (key, storm) in self.storms.iter_mut().filter(|(_, storm)| storm.folded > 0 && is_wanted(storm)) {
            (storm.counted, storm.interval) = (now, (storm.interval * 2).min(LAST_INTERVAL));
            counts.push((key.clone(), std::mem::take(&mut storm.folded)));
        }
        self.storms.retain(|_, storm| now.since(storm.latest) < LONG_PAUSE);
        self.per_process.clear();
        for key in self.storms.keys() {
            *self.per_process.entry(key.pid).or_default() += 1;
        }
        self.due = (!self.storms.is_empty()).then(|| now + FIRST_INTERVAL);
        counts
    }
}
