//! What the apiserver's real calls show, which `check` has brought about with dry-run requests.

use std::{collections::BTreeMap, time::Duration};

use futures_util::{StreamExt, stream};

use super::{Observation, Results, early_errors::EarlyErrors};
use crate::{
    diagnose::{
        causes::{Verdict, answer, by_error, unknown},
        targets::Directory,
    },
    model::*,
};

/// A call that has taken this share of its timeout has run into it.
const NEARLY_ALL: f32 = 0.95;
/// Each call that hangs holds one of the apiserver's places for writes.
const MOST_AT_ONCE: usize = 32;

/// The tests that take a right to write, although they store nothing. A monitor has no such right.
pub trait Caller {
    /// Has the apiserver call a webhook.
    fn call(&self, webhook: &Webhook) -> impl Future<Output = TestCall>;
    fn review_at(&self, webhook: &Webhook, pod: &PodPort) -> impl Future<Output = PodReview>;
    /// The API's message, if it would refuse a new pod.
    fn refusal_of_a_pod(&self, workload: &Workload) -> impl Future<Output = Option<OutsideText>>;
}

pub struct Calls<'a>(Vec<(&'a Webhook, TestCall)>);

/// What is known besides the calls.
pub struct Circumstances<'a> {
    pub cluster: &'a Cluster,
    pub directory: &'a Directory,
    pub egress: Egress,
    pub via: Via,
    pub time: WallTime,
}

impl<'a> Calls<'a> {
    /// None is made to a webhook whose Service is known to be unable to work, or that has failed another test by its turn.
    pub async fn make(
        webhooks: &'a [Webhook],
        directory: &Directory,
        early: &EarlyErrors<'_>,
        apiserver: &impl Caller,
    ) -> Self {
        let can_work =
            |webhook: &&Webhook| directory.of_server(&webhook.server).is_none_or(|target| !target.is_unusable());
        let of_the_api =
            webhooks.iter().filter(|webhook| webhook.uid.is_some() && webhook.id.kind.traits().has_counters);
        let call = async |(index, webhook): (usize, &'a Webhook)| {
            let call = if early.has_one_for(&webhook.id) {
                TestCall::NotMade("it has failed another test".into())
            } else {
                apiserver.call(webhook).await
            };
            (index, (webhook, call))
        };
        let calls = stream::iter(of_the_api.filter(can_work).enumerate()).map(call).buffer_unordered(MOST_AT_ONCE);
        Self(calls.collect::<BTreeMap<_, _>>().await.into_values().collect())
    }

    /// For the failures that the replies show, and that the handshakes have not explained.
    pub fn with_failures(&self, mut results: Results, around: &Circumstances) -> Results {
        for (webhook, _) in &self.0 {
            let Some(verdict) =
                self.failure_of(webhook, &results, around).filter(|_| !results.have_an_error_for(&webhook.id))
            else {
                continue;
            };
            let target = around.directory.of_server(&webhook.server);
            let names =
                target.map_or(Subject::of_webhook(webhook).names, |target| target.names_of_some(None, &[&webhook.id]));
            let diagnosis = verdict.about(Subject { names, ..Subject::default() });
            results += Results::fault(&webhook.id.name, Step::Call, Severity::Error, diagnosis);
        }
        results
    }

    /// The request for one webhook may have met the failure of another.
    fn failure_of(&self, failing: &Webhook, results: &Results, around: &Circumstances) -> Option<Verdict> {
        let who = failing.server.name();
        let mut made = self.0.iter().filter_map(|(webhook, call)| match call {
            TestCall::Made { reply, .. } => Some((*webhook, reply)),
            TestCall::NotMade(_) => None,
        });
        // Webhooks of several configurations may have one name.
        let has_no_namesake = self.0.iter().filter(|(other, _)| other.id.name == failing.id.name).count() == 1;
        made.find_map(|(tested, reply)| match reply {
            TestReply::CallFailed(name, error)
                if *name == failing.id.name && (has_no_namesake || tested.id == failing.id) =>
            {
                let error = by_error::made_exact(error, failing, around.time);
                let by_the_error =
                    by_error::verdict(&error, failing.id.kind, Some(&failing.server), &who, around.egress);
                Some(by_the_error.unwrap_or_else(|| without_an_answer(failing, &error, results)))
            }
            TestReply::PatchDoesNotApply if tested.id == failing.id && self.is_the_only_one_to_patch(failing) => {
                Some(answer::unusable(&who, AnswerFault::PatchDoesNotApply))
            }
            _ => None,
        })
    }

    /// Whether a test request has waited for a webhook's whole timeout, and has failed for that.
    pub fn ran_out_at(&self, webhook: &Webhook) -> bool {
        self.0.iter().any(|(_, call)| match call {
            TestCall::Made { reply: TestReply::CallFailed(name, error), .. } => {
                *name == webhook.id.name
                    && matches!(error.kind, ErrorKind::Deadline | ErrorKind::Timeout | ErrorKind::DialTimeout)
            }
            _ => false,
        })
    }

    /// Otherwise only the counters can say whose patch it was.
    fn is_the_only_one_to_patch(&self, webhook: &Webhook) -> bool {
        let may_have_patched = |(other, call): &&(&Webhook, TestCall)| {
            other.id.kind == WebhookKind::Mutating
                && matches!(call, TestCall::Made { reply: TestReply::PatchDoesNotApply, .. })
        };
        webhook.id.kind == WebhookKind::Mutating && self.0.iter().filter(may_have_patched).count() == 1
    }

    /// One row for each webhook that has no error: whether it was called, or why not. `rises` are those of the
    /// apiserver's counters, if they were read.
    pub fn rows(&self, rises: Option<&Tallies>, results: &Results) -> Results {
        let row = |(webhook, call): &(&Webhook, TestCall)| {
            let rise =
                rises.map(|rises| rises.get(&(webhook.id.kind, webhook.id.name.clone())).cloned().unwrap_or_default());
            let name = &webhook.id.name;
            match call {
                TestCall::NotMade(why) => Results::skipped(name, Step::Call, why),
                TestCall::Made { request, reply, took } => match was_answered(webhook, reply, *took, rise.as_ref()) {
                    Ok(()) => Results::passed(name, Step::Call, format!("it has answered {request}")),
                    Err(why) => Results::skipped(name, Step::Call, why),
                },
            }
        };
        let has_an_error = results.test_for_errors();
        self.0.iter().filter(|(webhook, _)| !has_an_error(&webhook.id)).map(row).sum()
    }
}

/// The error says why that is not known.
fn was_answered(webhook: &Webhook, reply: &TestReply, took: Duration, rise: Option<&Tally>) -> Result<(), String> {
    let name = &webhook.id.name;
    let is_counted = rise.map(|rise| rise.answered() > 0);
    let has_reached_it =
        *reply == TestReply::Admitted || (*reply == TestReply::Invalid && webhook.id.kind == WebhookKind::Mutating);
    let has_run_out = webhook.id.timeout().is_some_and(|timeout| took >= timeout.mul_f32(NEARLY_ALL));
    let why_not = match reply {
        TestReply::DeniedBy(denier) if denier == name => return Ok(()),
        _ if is_counted == Some(true) && !matches!(reply, TestReply::Refused(_)) => return Ok(()),
        _ if has_reached_it && webhook.scope.conditional => "its matchConditions may have left the request out".into(),
        _ if has_reached_it && webhook.id.failure_policy == Some(FailurePolicy::Ignore) => {
            let sign = if has_run_out { ". The request took its whole timeout" } else { "" };
            format!("it fails open, and the apiserver's counters did not show its call{sign}")
        }
        _ if has_reached_it => return Ok(()),
        TestReply::DeniedBy(other) => format!("{other} denies the request first"),
        TestReply::CallFailed(other, _) => format!("the call to {other} fails first"),
        TestReply::PatchDoesNotApply => "the patch of a mutating webhook fails first".into(),
        TestReply::TimedOut => "the request ran out of time".into(),
        TestReply::Invalid | TestReply::Admitted => "no valid object of its kinds could be made".into(),
        TestReply::Refused(why) => why.clone(),
    };
    Err(why_not)
}

fn without_an_answer(failing: &Webhook, error: &CallError, results: &Results) -> Verdict {
    let who = failing.server.name();
    if results.show(&who, Observation::Reached) {
        unknown::call_fails_and_pods_answer(&who, &error.text)
    } else {
        unknown::test_call_fails(&who, &error.text)
    }
}
