//! The least drastic change that lets a failing webhook's requests through. One plan gives what `bypass` sends, what
//! `bypass --print` prints, and a verdict's `workaround`.

mod in_the_way;
mod keepers;
mod patches;
mod plan;

use std::collections::BTreeSet;

pub use self::{
    in_the_way::{in_the_way, may_meet},
    keepers::how_to_pause,
    patches::{applying, undoing, workaround},
    plan::plan,
};
use super::advice::some_of;
use crate::model::*;

/// A call that hangs is given up after this long, while its webhook is bypassed.
const SHORTEST_TIMEOUT: u32 = 1;

/// From the least drastic to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Remedy {
    FailOpen,
    /// Each call would still wait for its whole timeout.
    FailOpenSooner,
    /// The failure policy does not apply to the fault, or a controller puts it back.
    StopCalling,
}

impl Remedy {
    pub fn for_diagnosis(diagnosis: &Diagnosis) -> Self {
        use Cause::*;
        // These fail at once. Any other may hang.
        let fails_at_once = matches!(
            diagnosis.cause,
            NoSourceAddress
                | PortsExhausted
                | NoEndpoints
                | DeniedLocally
                | Refused
                | Reset
                | ServiceMissing
                | CertificateInvalid
                | NotTls
                | TlsFailed
                | BadResponse
                | ServiceUnusable
                | ApiUnavailable
        );
        let by_evidence = diagnosis.evidence.iter().find_map(|evidence| match evidence {
            Evidence::RequestTimedOut { .. } => Some(Self::FailOpenSooner),
            Evidence::Answer { fault: AnswerFault::PatchDoesNotApply } => Some(Self::StopCalling),
            _ => None,
        });
        by_evidence.unwrap_or(if fails_at_once { Self::FailOpen } else { Self::FailOpenSooner })
    }

    /// Those that the webhook does not have yet.
    pub fn edits(self, webhook: &Webhook) -> Vec<Edit> {
        let stop_calling = Edit::stop_calling(webhook);
        let fail_open = Edit::FailurePolicy { old: FailurePolicy::Fail, new: FailurePolicy::Ignore };
        let sooner = webhook.id.timeout_seconds.map(|old| Edit::TimeoutSeconds { old, new: SHORTEST_TIMEOUT });
        let mut edits = match self {
            _ if stop_calling.is_in_force(webhook) => Vec::new(),
            Self::FailOpen => vec![fail_open],
            Self::FailOpenSooner => [fail_open].into_iter().chain(sooner).collect(),
            Self::StopCalling => vec![stop_calling],
        };
        edits.retain(|edit| !edit.is_in_force(webhook));
        edits
    }
}

/// The changes that a bypass makes, or has made.
pub fn changes<'a>(remedies: impl IntoIterator<Item = (&'a Webhook, Remedy)>) -> Vec<BypassChange<'a>> {
    // One that was not read from the API has no object to change.
    let of_the_api = remedies.into_iter().filter(|(webhook, _)| webhook.position.is_some());
    of_the_api
        .flat_map(|(webhook, remedy)| remedy.edits(webhook).into_iter().map(move |edit| BypassChange { webhook, edit }))
        .collect()
}

/// What goes unchecked while these are in force.
pub fn unenforced(changes: &[BypassChange]) -> String {
    let is_paused = |change: &&BypassChange| matches!(change.edit, Edit::ObjectSelector { .. });
    let (paused, open): (Vec<_>, Vec<_>) = changes.iter().partition(is_paused);
    let by_whom = |changes: &[&BypassChange]| {
        let has = |kind| changes.iter().any(|change| change.webhook.id.kind == kind);
        let what = match (has(WebhookKind::Validating), has(WebhookKind::Mutating)) {
            (true, true) => "validated or mutated",
            (true, false) => "validated",
            (false, _) => "mutated",
        };
        let names = BTreeSet::from_iter(changes.iter().map(|change| change.webhook.id.name.clone()));
        format!("{what} by {}", some_of(&Vec::from_iter(names), ", "))
    };
    let is_sooner = open.iter().any(|change| matches!(change.edit, Edit::TimeoutSeconds { .. }));
    let when = if is_sooner { format!("fail or take over {SHORTEST_TIMEOUT} s") } else { "fail".into() };
    let sentences = [
        (!paused.is_empty()).then(|| format!("No request is {}", by_whom(&paused))),
        (!open.is_empty()).then(|| format!("While calls {when}, requests are not {}", by_whom(&open))),
    ];
    Vec::from_iter(sentences.into_iter().flatten()).join(". ")
}
