//! Folding a storm of identical events into `suppressed` counts.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use crate::{
    diagnose::watch::known::Known,
    model::{CONTINUED_WITHIN, Cause, Event, EventKind, Moment, Outcome, Pid, ServiceName, TargetNames, WebhookName},
};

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
/// Past this many storms, a process's further addresses and webhooks share one. It is counted for
/// each process, so that one cannot silence another. A target that the cluster lists always gets its own.
const MOST_PER_PROCESS: usize = 512;

/// Events with the same key count as identical.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FoldKey {
    pub pid: Pid,
    pub kind: EventKind,
    pub cause: Cause,
    pub topic: Topic,
    /// For calls.
    pub outcome: Option<Outcome>,
}

impl FoldKey {
    fn is_listed(&self, known: &Known) -> bool {
        match &self.topic {
            Topic::Address(address) => known.target(self.pid, *address).is_some(),
            Topic::Webhook(call) => {
                known.scope.webhooks_named(&call.webhook.name).any(|listed| listed.id.is(&call.webhook))
            }
            Topic::Others => false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Address(SocketAddr),
    Webhook(Arc<FoldedCall>),
    /// All that had no room.
    Others,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FoldedCall {
    pub webhook: WebhookName,
    pub target: Option<String>,
    pub service: Option<ServiceName>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Showing {
    Always,
    UnlessInAStorm,
    Never,
}

#[derive(Clone, Debug)]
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

    fn is_young(&self, now: Moment) -> bool {
        now.since(self.began) < YOUNG
    }

    fn note(&mut self, now: Moment) {
        if now.since(self.latest) >= SHORT_PAUSE && self.is_young(now) {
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
pub struct Folding {
    storms: BTreeMap<FoldKey, Storm>,
    per_process: BTreeMap<Pid, usize>,
    due: Option<Moment>,
}

impl Folding {
    fn with_room(&self, key: FoldKey, known: &Known) -> FoldKey {
        let is_full = self.per_process.get(&key.pid).is_some_and(|count| *count >= MOST_PER_PROCESS);
        let has_room = !is_full || self.storms.contains_key(&key) || key.is_listed(known);
        if has_room { key } else { FoldKey { topic: Topic::Others, ..key } }
    }

    /// Whether to show an event. If not, it has been counted.
    pub fn show(&mut self, key: FoldKey, showing: Showing, known: &Known) -> bool {
        let now = known.now;
        if showing == Showing::Always {
            return true;
        }
        self.due.get_or_insert(now + FIRST_INTERVAL);
        let storm = self.storms.entry(self.with_room(key, known)).or_insert_with_key(|key| {
            *self.per_process.entry(key.pid).or_default() += 1;
            Storm::new(now)
        });
        storm.note(now);
        let is_shown = showing == Showing::UnlessInAStorm && storm.allowance > 0;
        if is_shown {
            storm.allowance -= 1;
        } else {
            storm.folded += 1;
        }
        is_shown
    }

    pub fn admit(&mut self, key: FoldKey, known: &Known) -> bool {
        self.show(key, Showing::UnlessInAStorm, known)
    }

    /// Whether [`Self::admit`] would fold an event.
    pub fn is_in_a_storm(&self, key: &FoldKey, known: &Known) -> bool {
        self.storms.get(&self.with_room(key.clone(), known)).cloned().is_some_and(|mut storm| {
            storm.note(known.now);
            storm.allowance == 0
        })
    }

    pub fn deadline(&self) -> Option<Moment> {
        self.due
    }

    /// A `suppressed` event for each storm whose count is wanted.
    pub fn flush(&mut self, which: Flush, known: &Known) -> Vec<Event> {
        let now = known.now;
        if matches!(which, Flush::Due) && self.due.is_none_or(|due| due > now) {
            return Vec::new();
        }
        let is_wanted = |storm: &Storm| {
            storm.is_due(now) || matches!(which, Flush::AlsoQuietFor(pause) if now.since(storm.latest) >= pause)
        };
        let mut events = Vec::new();
        for (key, storm) in self.storms.iter_mut().filter(|(_, storm)| storm.folded > 0 && is_wanted(storm)) {
            storm.counted = now;
            storm.interval = (storm.interval * 2).min(LAST_INTERVAL);
            events.push(suppressed(key, std::mem::take(&mut storm.folded), known));
        }
        // Where room is short, a storm that only just began makes way after the short pause.
        let is_full = |pid| self.per_process.get(&pid).is_some_and(|count| *count >= MOST_PER_PROCESS);
        self.storms.retain(|key, storm| {
            let makes_way = is_full(key.pid) && storm.allowance > 0 && storm.folded == 0 && storm.is_young(now);
            now.since(storm.latest) < if makes_way { SHORT_PAUSE } else { LONG_PAUSE }
        });
        self.per_process.clear();
        for key in self.storms.keys() {
            *self.per_process.entry(key.pid).or_default() += 1;
        }
        self.due = (!self.storms.is_empty()).then(|| now + FIRST_INTERVAL);
        events
    }
}

fn suppressed(key: &FoldKey, count: u64, known: &Known) -> Event {
    let FoldKey { pid, kind, cause, outcome, .. } = *key;
    let (about, dst, names) = match &key.topic {
        Topic::Webhook(call) => {
            let FoldedCall { webhook, target, service } = &**call;
            let (target, service, webhooks) = (target.clone(), service.clone(), vec![webhook.clone()]);
            (webhook.name.clone(), None, TargetNames { target, service, webhooks, ..TargetNames::default() })
        }
        &Topic::Address(dst) => {
            let unnamed = || TargetNames { target: Some(dst.to_string()), ..TargetNames::default() };
            (dst.to_string(), Some(dst), known.target(pid, dst).map_or_else(unnamed, |target| target.names(Some(dst))))
        }
        Topic::Others => ("further addresses".into(), None, TargetNames::default()),
    };
    let summary = format!("{count} more {kind} events for {about}");
    Event::Suppressed { cause, pid, dst, names, summary, count, folded: kind, outcome }
}
