//! When the next round is due, and which targets it tests.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use crate::model::Moment;

/// A target that has changed, or has failed one test, is tested this soon. A rollout's changes then share a round.
const SOON: Duration = Duration::from_secs(2);

pub enum RoundExtent {
    /// The apiservers' counters are read too.
    Everything,
    Only(BTreeSet<Arc<str>>),
}

pub struct Schedule {
    interval: Duration,
    next_whole: Moment,
    /// These are tested before the next whole round, from that moment on.
    sooner: Option<(Moment, BTreeSet<Arc<str>>)>,
}

impl Schedule {
    pub fn new(interval: Duration) -> Self {
        Self { interval, next_whole: Moment::default(), sooner: None }
    }

    pub fn test_soon(&mut self, target: Arc<str>, now: Moment) {
        self.sooner.get_or_insert((now + SOON, BTreeSet::new())).1.insert(target);
    }

    pub fn test_all_now(&mut self) {
        self.next_whole = Moment::default();
    }

    pub fn deadline(&self) -> Moment {
        self.sooner.as_ref().map_or(self.next_whole, |(due, _)| self.next_whole.min(*due))
    }

    pub fn take_due(&mut self, now: Moment) -> Option<RoundExtent> {
        if now >= self.next_whole {
            (self.next_whole, self.sooner) = (now + self.interval, None);
            return Some(RoundExtent::Everything);
        }
        self.sooner.take_if(|(due, _)| now >= *due).map(|(_, targets)| RoundExtent::Only(targets))
    }
}
