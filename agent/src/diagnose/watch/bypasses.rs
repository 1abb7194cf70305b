//! The bypasses that are in force. Each is announced when it begins, when its webhook works again, and when it ends.

use std::collections::BTreeMap;

use super::known::Known;
use crate::{diagnose::causes::bypassed, model::*};

#[derive(Debug)]
struct Bypass {
    webhook: Webhook,
    works: bool,
    /// A webhook that comes and goes is said to work only once.
    has_worked: bool,
}

/// By the webhook's kind, name and configuration.
#[derive(Debug, Default)]
pub struct Bypasses(BTreeMap<(WebhookKind, String, Option<String>), Bypass>);

impl Bypasses {
    pub fn review(&mut self, rows: &[TargetStatus], known: &Known) -> Vec<Event> {
        let (cluster, mut earlier, mut events) = (&known.scope.cluster, std::mem::take(&mut self.0), Vec::new());
        for webhook in cluster.webhooks.iter().filter(|webhook| webhook.bypasses_in_force().next().is_some()) {
            let key = (webhook.id.kind, webhook.id.name.clone(), webhook.id.configuration.clone());
            let before = earlier.remove(&key);
            let row = rows.iter().find(|row| row.target == cluster.server_of(webhook).name());
            // The row of a webhook that has just been bypassed may not show its failure yet.
            let works = before.is_some() && row.is_some_and(|row| works(row, webhook, known.time));
            let had_worked = before.as_ref().is_some_and(|before| before.has_worked);
            let bypass = Bypass { webhook: webhook.clone(), works, has_worked: had_worked || works };
            if before.is_none() || (works && !had_worked) {
                events.extend(bypass.finding(known).map(Event::Risk));
            }
            self.0.insert(key, bypass);
        }
        let ended = earlier.into_values().map(|Bypass { webhook, .. }| Recovery {
            cause: Cause::Bypassed,
            timing: None,
            subject: Subject::of_webhook(&webhook),
            summary: format!("The bypass of {} has ended", webhook.id.name),
        });
        events.extend(ended.map(Event::BypassEnded));
        events
    }

    pub fn findings(&self, known: &Known) -> Vec<Finding> {
        self.0.values().filter_map(|bypass| bypass.finding(known)).collect()
    }
}

impl Bypass {
    fn finding(&self, known: &Known) -> Option<Finding> {
        Some(known.finding(bypassed::risk(&self.webhook, self.works, known.time)?))
    }
}

/// Its latest call was answered after the bypass began. A monitor goes by its tests too.
fn works(row: &TargetStatus, webhook: &Webhook, now: WallTime) -> bool {
    let since = webhook.bypasses_in_force().map(|record| record.time).max();
    let latest =
        row.latest_calls.iter().find(|call| call.webhook == webhook.id.name && call.outcome != Outcome::Cancelled);
    let is_answered = |call: &LatestCall| {
        call.outcome == Outcome::Answered && Some(now - std::time::Duration::from_millis(call.ago_ms)) > since
    };
    row.verdict.is_none() && (latest.is_some_and(is_answered) || (row.up == Some(true) && row.failing.is_empty()))
}
