//! Which of an incident's reasons has lasted longest.

use std::time::Duration;

use crate::model::{Cause, Moment, RootCause};

const MOST_REASONS: usize = 32;

#[derive(Debug)]
struct Held {
    cause: Cause,
    /// `None` for the time in which that cause had no reason.
    root_cause: Option<Box<RootCause>>,
    lasted: Duration,
}

#[derive(Debug, Default)]
pub struct Reasons {
    all: Vec<Held>,
    /// The one that holds now, and when its time was last added to.
    present: Option<(usize, Moment)>,
}

impl Reasons {
    /// For an incident that comes from an earlier run.
    pub fn inherited(cause: Cause, root_cause: Box<RootCause>, lasted: Duration) -> Self {
        Self { all: vec![Held { cause, root_cause: Some(root_cause), lasted }], present: None }
    }

    pub fn note(&mut self, cause: Cause, root_cause: Option<&RootCause>, now: Moment) {
        if let Some((index, since)) = self.present.take() {
            self.all[index].lasted += now.since(since);
        }
        let is_it = |held: &Held| {
            held.cause == cause && held.root_cause.as_deref().map(|own| own.rule) == root_cause.map(|found| found.rule)
        };
        let index = self.all.iter().position(is_it).unwrap_or(self.all.len());
        if index == self.all.len() && index < MOST_REASONS {
            self.all.push(Held { cause, root_cause: None, lasted: Duration::ZERO });
        }
        let Some(held) = self.all.get_mut(index) else { return };
        // Events expire, and a repair takes the evidence away. So the fullest account is kept.
        let says_more = |found: &&RootCause| {
            held.root_cause
                .as_ref()
                .is_none_or(|own| found.facts.len() > own.facts.len() || found.certainty < own.certainty)
        };
        if let Some(found) = root_cause.filter(says_more) {
            held.root_cause = Some(found.clone().into());
        }
        self.present = Some((index, now));
    }

    /// For when the incident ends. It may go on later.
    pub fn pause(&mut self) {
        self.present = None;
    }

    /// Of the cause that has lasted longest, the reason that has.
    pub fn longest(&self) -> Option<&RootCause> {
        let time_of =
            |cause| self.all.iter().filter(|held| held.cause == cause).map(|held| held.lasted).sum::<Duration>();
        let cause = self.all.iter().map(|held| held.cause).max_by_key(|cause| time_of(*cause))?;
        let explained = self.all.iter().filter(|held| held.cause == cause && held.root_cause.is_some());
        explained.max_by_key(|held| held.lasted)?.root_cause.as_deref()
    }
}
