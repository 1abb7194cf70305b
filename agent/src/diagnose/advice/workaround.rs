//! The least drastic change that lets a failing webhook's requests through.

use std::collections::BTreeSet;

use serde_json::json;

use super::{
    Adviser, blocked,
    patch::{self, Edit, PatchDirection},
};
use crate::model::{
    AnswerFault, Cause, Diagnosis, Evidence, FailurePolicy, NAMESPACE_NAME_LABEL, Operator, Requirement, Selector,
    WayOut, Webhook, WebhookKind, WebhookName, Workaround,
};

/// A command for more than this would be too long to read before running it.
const MOST_WEBHOOKS: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Remedy<'a> {
    FailOpen,
    /// Each call would still wait for its whole timeout.
    FailOpenSooner,
    ExemptNamespace(&'a str),
    /// The failure policy does not apply to the fault.
    StopCalling,
}

pub fn way_out(diagnosis: &Diagnosis, adviser: &Adviser) -> WayOut {
    let (names, remedy) = (&diagnosis.subject.names.webhooks, remedy(diagnosis));
    let waited_for = diagnosis.evidence.iter().find_map(|evidence| match evidence {
        Evidence::RequestTimedOut { after } => Some(after),
        _ => None,
    });
    let is_blocking = |name: &WebhookName| {
        let blocks_whatever_its_policy = remedy == Remedy::StopCalling || waited_for.is_some();
        name.kind.is_admission() && (name.failure_policy != Some(FailurePolicy::Ignore) || blocks_whatever_its_policy)
    };
    // A webhook may be called twice for one request.
    let earlier = BTreeSet::from_iter(waited_for.into_iter().flatten().filter(|name| !names.contains(name)));
    let listed = names.iter().chain(earlier).flat_map(|name| adviser.listed(name, diagnosis));
    let named = Vec::from_iter(listed.filter(|webhook| is_blocking(&webhook.id) && !webhook.scope.rules.is_empty()));
    let other_kind = names.iter().find_map(|name| without_a_workaround(name, diagnosis));
    if named.is_empty() {
        let is_unlisted =
            names.iter().any(|name| is_blocking(name) && adviser.listed(name, diagnosis).next().is_none());
        let note = "No workaround can be given, since this webhook's configuration is not known from the API. With a kubeconfig, `hookwatch check` gives one";
        return other_kind.unwrap_or(WayOut { workaround_note: is_unlisted.then(|| note.into()), ..WayOut::default() });
    }

    let changed = to_change(&named, remedy, diagnosis, adviser);
    let workaround = workaround(&changed, remedy).filter(|_| changed.len() <= MOST_WEBHOOKS);
    let mut notes = if workaround.is_some() { cautions(&changed, remedy) } else { Vec::new() };
    if changed.len() > MOST_WEBHOOKS {
        notes.push(
            "One command cannot cover so many failing webhooks. Set failurePolicy to Ignore in those that hold up the repair"
                .into(),
        );
    }
    let mut blocked = blocked::requests_of_all(&named);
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

fn remedy(diagnosis: &Diagnosis) -> Remedy<'_> {
    let by_evidence = diagnosis.evidence.iter().find_map(|evidence| match evidence {
        Evidence::Deadlock { namespace } => Some(Remedy::ExemptNamespace(namespace)),
        Evidence::RequestTimedOut { .. } => Some(Remedy::FailOpenSooner),
        Evidence::Answer { fault: AnswerFault::PatchDoesNotApply } => Some(Remedy::StopCalling),
        _ => None,
    });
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
    by_evidence.unwrap_or(if fails_at_once { Remedy::FailOpen } else { Remedy::FailOpenSooner })
}

/// A request that gets past one webhook may be called for by another of the same server, which fails too.
fn to_change<'a>(
    named: &[&'a Webhook],
    remedy: Remedy,
    diagnosis: &Diagnosis,
    adviser: &'a Adviser,
) -> Vec<&'a Webhook> {
    let Some(target) = adviser.target(diagnosis).filter(|_| remedy != Remedy::StopCalling) else {
        return named.to_vec();
    };
    let listed =
        |names: &'a [WebhookName]| Vec::from_iter(names.iter().flat_map(|name| adviser.listed(name, diagnosis)));
    if matches!(remedy, Remedy::ExemptNamespace(_)) {
        return listed(&target.blocking_own_pods);
    }
    let shares_requests = |other: &Webhook| {
        let mut rules = named.iter().flat_map(|own| &own.scope.rules);
        rules.any(|rule| other.scope.rules.iter().any(|others| rule.overlaps(others)))
    };
    let fails_too = |other: &Webhook| match diagnosis.cause {
        Cause::CertificateInvalid => named.iter().any(|own| own.trust == other.trust),
        // Each webhook has a handler of its own.
        Cause::BadResponse | Cause::SlowResponse | Cause::Reset | Cause::Unknown => false,
        _ => true,
    };
    let mut siblings = if target.webhooks.len() > named.len() { listed(&target.webhooks) } else { Vec::new() };
    siblings.retain(|it| {
        it.id.failure_policy == Some(FailurePolicy::Fail)
            && !named.iter().any(|own| own.id == it.id)
            && shares_requests(it)
            && fails_too(it)
    });
    [named, &siblings].concat()
}

fn edits<'a>(webhook: &'a Webhook, remedy: Remedy) -> Vec<Edit<'a>> {
    let edit = |member, old, new| Edit { webhook, member, old, new };
    let narrowed = |member, selector: &Selector, requirement| {
        let mut new = selector.clone();
        new.match_expressions.push(requirement);
        edit(member, json!(selector), json!(new))
    };
    let fail_open = edit("failurePolicy", json!(FailurePolicy::Fail), json!(FailurePolicy::Ignore));
    let fail_open = Some(fail_open).filter(|_| webhook.id.failure_policy != Some(FailurePolicy::Ignore));
    match (remedy, webhook.id.timeout_seconds) {
        (Remedy::FailOpenSooner, Some(seconds @ 2..)) => {
            fail_open.into_iter().chain([edit("timeoutSeconds", json!(seconds), json!(1))]).collect()
        }
        (Remedy::FailOpen | Remedy::FailOpenSooner, _) => Vec::from_iter(fail_open),
        (Remedy::ExemptNamespace(namespace), _) => {
            let others = Requirement {
                key: NAMESPACE_NAME_LABEL.into(),
                operator: Operator::NotIn,
                values: vec![namespace.into()],
            };
            vec![narrowed("namespaceSelector", &webhook.scope.namespaces, others)]
        }
        (Remedy::StopCalling, _) => {
            let nothing =
                Requirement { key: "hookwatch-paused".into(), operator: Operator::Exists, values: Vec::new() };
            vec![narrowed("objectSelector", &webhook.scope.objects, nothing)]
        }
    }
}

fn workaround(webhooks: &[&Webhook], remedy: Remedy) -> Option<Workaround> {
    let edits = Vec::from_iter(webhooks.iter().flat_map(|webhook| edits(webhook, remedy)));
    let names =
        blocked::some_of(&Vec::from_iter(BTreeSet::from_iter(webhooks.iter().map(|it| it.id.name.clone()))), ", ");
    let has = |kind| webhooks.iter().any(|webhook| webhook.id.kind == kind);
    let what = match (has(WebhookKind::Validating), has(WebhookKind::Mutating)) {
        (true, true) => "validated or mutated",
        (true, false) => "validated",
        (false, _) => "mutated",
    };
    let unenforced = match remedy {
        Remedy::FailOpen => format!("While calls fail, these requests are not {what} by {names}"),
        Remedy::FailOpenSooner => {
            format!("While calls fail or take over 1 s, these requests are not {what} by {names}")
        }
        Remedy::ExemptNamespace(namespace) => {
            format!("Requests in the namespace {namespace} are not {what} by {names}")
        }
        Remedy::StopCalling => format!("No request is {what} by {names}"),
    };
    let (commands, undo) =
        (patch::commands(&edits, PatchDirection::Apply)?, patch::commands(&edits, PatchDirection::Undo)?);
    (!edits.is_empty()).then_some(Workaround { commands, undo, unenforced })
}

fn cautions(webhooks: &[&Webhook], remedy: Remedy) -> Vec<String> {
    let of_the_remedy = match remedy {
        Remedy::FailOpen => None,
        Remedy::FailOpenSooner => Some("Each of these requests still waits 1 s"),
        Remedy::ExemptNamespace(_) => {
            Some("Requests in other namespaces stay blocked until the webhook's pods are ready")
        }
        Remedy::StopCalling => {
            Some("failurePolicy Ignore does not cover this fault, so the workaround stops the calls")
        }
    };
    let kept = webhooks.iter().filter_map(|it| it.id.configuration.as_ref().zip(it.managed_by.as_ref()));
    let put_back = BTreeSet::from_iter(kept).into_iter().map(|(configuration, keeper)| {
        format!("The configuration {configuration} is managed by {keeper}, which may put it back: pause that first, or make the change there")
    });
    of_the_remedy.map(String::from).into_iter().chain(put_back).collect()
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
