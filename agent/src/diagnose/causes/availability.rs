//! Aggregated APIs that the apiserver holds to be unavailable, and an apiserver that cannot be asked at all.

use super::{Definition, Rule, Verdict, by_error};
use crate::{
    diagnose::targets::{Target, UnavailableApi},
    model::{Cause, Command, Diagnosis, Egress, ErrorKind, Evidence, Hop, WebhookKind, fix},
};

pub const API_UNAVAILABLE: Definition = Definition {
    hop: Some(Hop::Answer),
    rule: Rule::Reported,
    meaning: "The apiserver has marked an aggregated API as unavailable, and nothing more exact is known. It answers 503 in that \
        API's place. Discovery is then incomplete, so deleted namespaces stay Terminating and garbage collection lags.",
    confirm: "`kubectl get apiservice NAME` shows `False`, and `kubectl describe apiservice NAME` has the message.",
    fix: "Read the log of the API's pods, and check that the control plane reaches their port. If the product was removed, delete \
        the APIService.",
};

/// For an API whose condition is not known.
pub fn api_unavailable(name: &str) -> Verdict {
    let fix = fix![
        "See ",
        Command::kubectl("describe apiservice").arg(name),
        ", then the log of its pods, and check that the control plane reaches their port. If it was removed on purpose, run ",
        Command::kubectl("delete apiservice").arg(name)
    ];
    Verdict::new(Cause::ApiUnavailable, format!("The apiserver holds the API {name} to be unavailable"), fix)
}

/// `None` unless one of the target's APIs is unavailable.
fn unavailable(target: &Target, egress: Egress) -> Option<Verdict> {
    let UnavailableApi { name, error, .. } = target.unavailable.as_ref()?;
    // An error page, a timeout or a close says nothing about where the fault lies.
    let is_exact = !matches!(error.kind, ErrorKind::BadResponse(_) | ErrorKind::Closed | ErrorKind::HandshakeTimeout);
    let verdict = super::fault_of_the_target(target, &[]).or_else(|| {
        by_error::verdict(error, WebhookKind::Aggregated, Some(&target.server), &target.name, egress)
            .filter(|_| is_exact)
    });
    Some(verdict.unwrap_or_else(|| api_unavailable(name)))
}

/// Adds the apiserver's own reason to a diagnosis about an unavailable API.
pub fn with_reason(diagnosis: Diagnosis, target: &Target) -> Diagnosis {
    let Some(UnavailableApi { name, reason, error }) = &target.unavailable else { return diagnosis };
    let said = match diagnosis.cause {
        Cause::ApiUnavailable => diagnosis,
        _ => diagnosis.saying_also(format!("The apiserver holds the API {name} to be unavailable")),
    };
    // The target's other APIs may be available.
    let is_about_others = said.subject.names.target.as_deref() != Some(&target.name);
    Diagnosis { summary: format!("{} ({reason}: {})", said.summary, error.text), ..said }
        .narrowed_to(|own| is_about_others || own.kind != WebhookKind::Aggregated || own.name == *name)
        .with([Evidence::Condition { name: name.clone(), reason: reason.clone() }])
}

/// The diagnosis on a target one of whose APIs is unavailable, from the cluster's objects alone.
pub fn diagnosis(target: &Target, egress: Egress) -> Option<Diagnosis> {
    Some(with_reason(unavailable(target, egress)?.about(target.subject()), target))
}

pub const APISERVER_UNREACHABLE: Definition = Definition {
    hop: Some(Hop::Apiserver),
    rule: Rule::Reported,
    meaning: "The API does not answer `check` or `monitor`, or does not accept their credentials. That says nothing about the \
              webhooks, which go untested meanwhile.",
    confirm: "`kubectl get --raw /readyz`, with the same kubeconfig and from the same place.",
    fix: "Check that the apiserver runs, and that the kubeconfig's server and credentials are right.",
};

/// `which` is "The API", with its address if that is known. `then` is what is done without it.
pub fn apiserver_unreachable(which: &str, then: &str, why: &str) -> Verdict {
    let fix = APISERVER_UNREACHABLE.fix.trim_end_matches('.');
    Verdict::new(Cause::ApiserverUnreachable, format!("{which} is unavailable, so {then}: {why}"), fix)
}
