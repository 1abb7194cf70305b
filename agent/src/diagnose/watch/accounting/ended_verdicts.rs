//! Ending the verdicts whose evidence is gone, and their incidents with them.

use std::{collections::BTreeSet, time::Duration};

use super::{Accounting, Label, health::Health};
use crate::{diagnose::watch::past_faults::PresentFacts, model::State};

const EVERY: Duration = Duration::from_millis(500);

impl Accounting {
    pub fn end_outdated_verdicts(&mut self, facts: &PresentFacts) {
        let now = facts.known.now;
        if now < self.next_review {
            return;
        }
        self.next_review = now + EVERY;
        let review =
            |netns, health: &mut Health| health.end_if(now, |verdict, began| facts.outdate(netns, verdict, began));
        let mut repaired = BTreeSet::new();
        for (label, flows) in self.targets.all_mut() {
            if flows.stalled_by().is_none() && review(label.netns, &mut flows.health) {
                repaired.insert(label.clone());
            }
        }
        for (key, calls) in self.webhooks.all_mut() {
            if review(key.netns, &mut calls.health) {
                repaired
                    .insert(Label { name: key.server.as_ref().unwrap_or(&key.name).as_str().into(), netns: key.netns });
            }
        }
        for label in repaired {
            let mut own = self.webhooks.all().filter(|(key, _)| key.server.as_deref() == Some(&label.name));
            if own.all(|(_, calls)| calls.health.state(now) != State::Failing) {
                self.incidents.repaired(&label, facts.known);
            }
        }
    }
}
