//! Folding a storm of like events into `suppressed` counts.

use std::{collections::HashMap, net::SocketAddr, time::Duration};

use crate::model::{Cause, Details, Event, EventKind, Moment, Pid};

/// Like events that are shown before folding begins.
const BURST: u32 = 10;
const REPORT_EVERY: Duration = Duration::from_secs(1);
/// A storm is over after this long with no event.
const CALM: Duration = Duration::from_secs(10);
/// Past this many storms, a process's further addresses share one. It is counted for each
/// process, so that one cannot silence another.
const MOST_PER_PROCESS: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Likeness {
    pub pid: Pid,
    pub kind: EventKind,
    pub cause: Cause,
    pub dst: Option<SocketAddr>,
}

#[derive(Debug)]
struct Storm {
    allowance: u32,
    refilled: Moment,
    latest: Moment,
    folded: u64,
}

#[derive(Debug, Default)]
pub struct Folder {
    storms: HashMap<Likeness, Storm>,
    per_process: HashMap<Pid, usize>,
    due: Option<Moment>,
}

impl Folder {
    fn storm(&mut self, mut like: Likeness, now: Moment) -> &mut Storm {
        if !self.storms.contains_key(&like) {
            let count = self.per_process.entry(like.pid).or_default();
            if *count >= MOST_PER_PROCESS {
                like.dst = None;
            } else {
                *count += 1;
            }
        }
        self.due.get_or_insert(now + REPORT_EVERY);
        let storm =
            self.storms.entry(like).or_insert(Storm { allowance: BURST, refilled: now, latest: now, folded: 0 });
        // A storm that goes on still shows a whole event now and then.
        if now.since(storm.refilled) >= CALM {
            (storm.allowance, storm.refilled) = (storm.allowance.max(1), now);
        }
        storm.latest = now;
        storm
    }

    /// Whether to show an event. If not, it has been counted.
    pub fn admit(&mut self, like: Likeness, now: Moment) -> bool {
        let storm = self.storm(like, now);
        let shown = storm.allowance > 0;
        if shown {
            storm.allowance -= 1;
        } else {
            storm.folded += 1;
        }
        shown
    }

    /// Counts an event only if it would be folded anyway.
    pub fn absorb(&mut self, like: Likeness, now: Moment) -> bool {
        self.storm(like, now).allowance == 0 && !self.admit(like, now)
    }

    /// Counts an event that must not be shown.
    pub fn fold(&mut self, like: Likeness, now: Moment) {
        self.storm(like, now).folded += 1;
    }

    pub fn deadline(&self) -> Option<Moment> {
        self.due
    }

    pub fn flush(&mut self, now: Moment) -> Vec<Event> {
        let mut events = Vec::new();
        for (like, storm) in self.storms.iter_mut().filter(|(_, storm)| storm.folded > 0) {
            let count = std::mem::take(&mut storm.folded);
            let to = like.dst.map_or("further addresses".into(), |dst| dst.to_string());
            let note = Details::note(format!("{count} more {} events for {to}", like.kind));
            let details = Details {
                cause: Some(like.cause),
                pid: Some(like.pid),
                dst: like.dst,
                count: Some(count),
                folded: Some(like.kind),
                ..note
            };
            events.push(details.into_event(EventKind::Suppressed));
        }
        self.storms.retain(|_, storm| now.since(storm.latest) < CALM);
        self.per_process.clear();
        for like in self.storms.keys() {
            *self.per_process.entry(like.pid).or_default() += 1;
        }
        self.due = (!self.storms.is_empty()).then(|| now + REPORT_EVERY);
        events
    }
}
