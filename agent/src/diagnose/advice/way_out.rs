//! What a failing webhook blocks, and how to get past it meanwhile.

use std::collections::BTreeSet;

use super::{Adviser, blocked};
use crate::{
    diagnose::bypass::{self, Remedy},
    model::*,
};

/// The kubectl line for more than this would be too long to read before running it.
const MOST_CHANGES: usize = 64;

pub fn way_out(diagnosis: &Diagnosis, adviser: &Adviser) -> WayOut {
    let (names, in_the_way) = (&diagnosis.subject.names, bypass::in_the_way(diagnosis, adviser));
    let has_timed_out = diagnosis.evidence.iter().any(|evidence| matches!(evidence, Evidence::RequestTimedOut { .. }));
    let blocks = |name: &WebhookName, remedy| {
        name.failure_policy != Some(FailurePolicy::Ignore) || has_timed_out || remedy == Remedy::StopCalling
    };
    let blocking = in_the_way
        .iter()
        .filter(|(webhook, remedy)| blocks(&webhook.id, *remedy) && !Edit::stop_calling(webhook).is_in_force(webhook));
    let is_its_own = |webhook: &Webhook| {
        names.webhooks.iter().any(|name| name.is(&webhook.id))
            || names.target == Some(adviser.cluster.server_of(webhook).name())
    };
    let blocking =
        Vec::from_iter(blocking.map(|(webhook, _)| *webhook).filter(|webhook| has_timed_out || is_its_own(webhook)));
    let other_kind = names.webhooks.iter().find_map(|name| without_a_workaround(name, diagnosis));
    let Some(first) = blocking.first() else {
        let is_unlisted = |name: &WebhookName| {
            name.kind.is_admission()
                && blocks(name, Remedy::for_diagnosis(diagnosis))
                && adviser.listed(name, diagnosis).next().is_none()
        };
        let note = names.webhooks.iter().find(|name| is_unlisted(name)).map(|name| {
            format!(
                "Its configuration is not known here. With a kubeconfig, run `hookwatch bypass {}`",
                OutsideText::from(name.name.as_str()).quoted()
            )
        });
        return other_kind.unwrap_or(WayOut { workaround_note: note, ..WayOut::default() });
    };
    let changes = bypass::changes(in_the_way.iter().copied());
    let workaround = (!changes.is_empty()).then(|| {
        let whole = bypass::workaround(&changes, &first.id.name, adviser.time);
        if changes.len() > MOST_CHANGES {
            Workaround { commands: Vec::new(), undo: Vec::new(), ..whole }
        } else {
            whole
        }
    });
    let (mut blocked, mut notes) = (blocked::requests_of_all(&blocking), cautions(&changes));
    if let Some(other) = other_kind {
        blocked.extend(other.blocked.map(|more| format!(". Also {more}")));
        notes.extend(other.workaround_note);
    }
    WayOut {
        blocked: Some(blocked),
        workaround: workaround.map(Box::new),
        workaround_note: (!notes.is_empty()).then(|| notes.join(". ")),
    }
}

fn cautions(changes: &[BypassChange]) -> Vec<String> {
    let of_an_edit = changes.iter().filter_map(|change| match change.edit {
        Edit::FailurePolicy { .. } => None,
        Edit::TimeoutSeconds { .. } => Some("Each of these requests still waits 1 s".into()),
        Edit::ObjectSelector { .. } => {
            Some("failurePolicy Ignore does not cover this fault, so the calls are stopped".into())
        }
    });
    let kept = changes.iter().filter_map(|it| it.webhook.id.configuration.as_ref().zip(it.webhook.managed_by.as_ref()));
    let put_back = kept.map(|(configuration, keeper)| {
        format!("The configuration {configuration} is managed by {keeper}, which may put it back: pause that first, or make the change there")
    });
    let too_long = (changes.len() > MOST_CHANGES)
        .then(|| "`hookwatch bypass --print` gives the kubectl commands for so many".into());
    Vec::from_iter(BTreeSet::from_iter(of_an_edit.chain(put_back).chain(too_long)))
}

/// `None` for an admission webhook, and for one whose failure blocks no request.
fn without_a_workaround(webhook: &WebhookName, diagnosis: &Diagnosis) -> Option<WayOut> {
    let name = &webhook.name;
    let in_a_file = |what: &str| {
        format!(
            "No workaround is safe. Only a change to the apiserver's flags and a restart would take it out, and {what}"
        )
    };
    let (blocked, note) = match webhook.kind {
        WebhookKind::Validating | WebhookKind::Mutating => return None,
        WebhookKind::Audit if webhook.failure_policy != Some(FailurePolicy::Fail) => return None,
        // Its own failures are those of the webhooks that it serves.
        WebhookKind::Aggregated if diagnosis.subject.names.webhooks.iter().any(|it| it.kind.is_admission()) => return None,
        WebhookKind::Conversion => (
            format!("reads and writes of {name} at any version but the one that each is stored in, in all namespaces"),
            "No safe workaround exists for a conversion: without it, objects would be served and stored with the wrong fields. Requests at the storage version still work, except for objects that are stored in an older one: the CRD's status.storedVersions lists those".into(),
        ),
        WebhookKind::Aggregated => (
            format!("all requests to the API {name}, and the deletion of namespaces"),
            "No safe workaround exists for an aggregated API. Deleting its APIService frees namespaces that are Terminating, and leaves their objects in that API behind".into(),
        ),
        WebhookKind::Authentication => ("all requests with a token that it checks".into(), in_a_file("its users would stay locked out. Client certificates and service accounts still work")),
        WebhookKind::Authorization => ("all requests that need its consent".into(), in_a_file("its rules would go unenforced. Members of system:masters are still allowed")),
        WebhookKind::Audit => ("all audited requests".into(), in_a_file("audit events would be lost. With --audit-webhook-mode=batch, requests go on")),
    };
    Some(WayOut { blocked: Some(blocked), workaround: None, workaround_note: Some(note) })
}
