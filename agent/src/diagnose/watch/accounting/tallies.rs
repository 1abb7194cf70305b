//! Calls that come as figures, and not one by one.

use std::sync::Arc;

use super::{Accounting, Label};
use crate::{
    diagnose::watch::known::Known,
    model::{Diagnosis, Event, FailureKind, Figure, Netns, Outcome, Tally, WebhookAddress, WebhookName},
};

pub struct TalliedCalls {
    pub netns: Netns,
    pub webhook: WebhookName,
    pub server: Option<WebhookAddress>,
    pub tally: Tally,
}

impl Accounting {
    /// `diagnosis` is the reason for those that failed. It is not used if none did.
    pub fn calls_tallied(&mut self, calls: &TalliedCalls, diagnosis: Diagnosis, known: &Known) -> Vec<Event> {
        let TalliedCalls { netns, webhook, server, tally } = calls;
        let name = server.as_ref().map_or_else(|| webhook.name.clone(), WebhookAddress::name);
        let label = Label { name: name.into(), netns: *netns };
        let mut events = Vec::new();
        for outcome in [Outcome::Rejected, Outcome::AdmittedUnchecked] {
            let is_open = tally.failed() > 0 || self.incidents.is_open(&label, &known.scope);
            let tests = if is_open { tally.get(Figure::FailedTest(outcome)) } else { 0 };
            let count = tally.get(Figure::Ended(outcome)) + tests;
            if count > 0 {
                events.extend(self.incidents.add(
                    &label,
                    &diagnosis,
                    (FailureKind::Call(outcome), count),
                    known.now,
                    known,
                ));
            }
        }
        if tally.failed() == 0 && tally.answered() > 0 {
            self.incidents.answered(*netns, || label.name, known.now, &known.scope);
        }
        server.iter().for_each(|server| self.webhooks.fix_row(*netns, server, &known.scope));
        self.webhooks.of(*netns, webhook, server.as_ref(), known.now).tallied(tally, Arc::new(diagnosis), known.now);
        events
    }
}
