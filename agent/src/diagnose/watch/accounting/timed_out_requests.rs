//! A request calls its mutating webhooks one after another. If several hang and fail open, it runs out of time
//! itself, and none of them has admitted it.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use super::{Accounting, Label};
use crate::{
    diagnose::watch::{known::Known, open_calls::EndedCall},
    model::{Diagnosis, Evidence, Moment, Outcome, Pid, WebhookAddress, WebhookKind, WebhookName},
};

/// A call does not show its request. The next call of one request begins this soon after the last.
const FOLLOWS_WITHIN: Duration = Duration::from_millis(250);
/// A quicker failure takes too little of a request's time to matter.
const LEAST_WAIT: Duration = Duration::from_millis(900);
/// No write is given longer.
const LONGEST_REQUEST: Duration = Duration::from_mins(1);
const MOST_KEPT: usize = 4096;

#[derive(Debug)]
struct Wait {
    pid: Pid,
    webhook: WebhookName,
    server: Option<WebhookAddress>,
    label: Label,
    started: Moment,
    ended: Moment,
}

/// The latest calls that kept their request waiting, and then failed open. Oldest first.
#[derive(Debug, Default)]
pub struct FailOpenWaits(VecDeque<Wait>);

impl FailOpenWaits {
    pub fn note(&mut self, call: &EndedCall, label: &Label) {
        let EndedCall { process, webhook, server, started, ended, outcome, .. } = call;
        if *outcome != Outcome::AdmittedUnchecked || webhook.kind != WebhookKind::Mutating || call.took() < LEAST_WAIT {
            return;
        }
        while self.0.len() >= MOST_KEPT || self.0.front().is_some_and(|old| ended.since(old.ended) > LONGEST_REQUEST) {
            self.0.pop_front();
        }
        let (webhook, server, label) = (webhook.clone(), server.clone(), label.clone());
        self.0.push_back(Wait { pid: process.pid, webhook, server, label, started: *started, ended: *ended });
    }

    /// Takes out the one that ended just before a call began.
    fn take_before(&mut self, pid: Pid, started: Moment) -> Option<Wait> {
        let distance = |wait: &Wait| wait.ended.0.abs_diff(started.0);
        let near = self.0.iter().enumerate().filter(|(_, wait)| wait.pid == pid && distance(wait) < FOLLOWS_WITHIN);
        let (index, _) = near.min_by_key(|(_, wait)| distance(wait))?;
        self.0.remove(index)
    }
}

impl Accounting {
    /// For a call during which its request ran out of time. `label` is that of its own incident.
    pub(super) fn request_timed_out(
        &mut self,
        call: &EndedCall,
        label: &Label,
        diagnosis: Diagnosis,
        known: &Known,
    ) -> Diagnosis {
        let (mut after, mut counted, mut started) = (Vec::new(), BTreeSet::from([label.clone()]), call.started);
        while let Some(wait) = self.fail_open_waits.take_before(call.process.pid, started) {
            self.incidents.request_timed_out_later(&wait.label, !counted.insert(wait.label.clone()), &known.scope);
            let calls = self.webhooks.of(wait.label.netns, &wait.webhook, wait.server.as_ref(), wait.ended);
            if let Some(verdict) = &mut calls.health.verdict {
                Arc::make_mut(verdict).subject.names.impact =
                    Some("The request ran out of time later, and was rejected".into());
            }
            started = wait.started;
            after.insert(0, wait.webhook);
        }
        let sentence = match after.len() {
            0 => "The request ran out of time during this call".into(),
            count => format!(
                "The request ran out of time during this call, after it had waited for {count} more that fail open"
            ),
        };
        diagnosis.saying_also(sentence).with([Evidence::RequestTimedOut { after }])
    }
}
