//! Aggregated APIs that the apiserver holds to be unavailable, and an apiserver that cannot be asked at all.

use super::{Definition, Rule, Verdict, by_error, configuration, endpoints};
use crate::{
    diagnose::targets::{Target, UnavailableApi},
    model::{Cause, Egress, ErrorKind, Evidence, Finding, Hop, WebhookKind, shell_word},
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
    let word = shell_word(name);
    let fix = format!(
        "See `kubectl describe apiservice {word}`, then the log of its pods, and check that the control plane reaches \
         their port. If it was removed on purpose, run `kubectl delete apiservice {word}`"
    );
    Verdict::new(Cause::ApiUnavailable, format!("The apiserver holds the API {name} to be unavailable"), fix)
}

/// `None` unless one of the target's APIs is unavailable.
fn unavailable(target: &Target, egress: Egress) -> Option<Verdict> {
    let UnavailableApi { name, error, .. } = target.unavailable.as_ref()?;
    // An error page, a timeout or a close says nothing about where the fault lies.
    let is_exact = !matches!(error.kind, ErrorKind::BadResponse(_) | ErrorKind::Closed | ErrorKind::HandshakeTimeout);
    let verdict = configuration::service_missing(target).or_else(|| endpoints::no_endpoints(target)).or_else(|| {
        by_error::verdict(error, WebhookKind::Aggregated, Some(&target.server), &target.name, egress)
            .filter(|_| is_exact)
    });
    Some(verdict.unwrap_or_else(|| api_unavailable(name)))
}

/// Adds the apiserver's own reason to a finding about an unavailable API.
pub fn with_reason(mut finding: Finding, target: &Target) -> Finding {
    if let Some(UnavailableApi { name, reason, error }) = &target.unavailable {
        if finding.cause != Cause::ApiUnavailable {
            finding.summary += &format!(". The apiserver holds the API {name} to be unavailable");
        }
        finding.summary += &format!(" ({reason}: {})", error.text);
        // The target's other APIs may be available.
        if finding.subject.names.target.as_deref() == Some(&target.name) {
            finding.subject.names.webhooks.retain(|own| own.kind != WebhookKind::Aggregated || own.name == *name);
        }
        finding.evidence.push(Evidence::Condition { name: name.clone(), reason: reason.clone() });
    }
    finding
}

/// The finding on a target one of whose APIs is unavailable, from the cluster's objects alone.
pub fn finding(target: &Target, egress: Egress) -> Option<Finding> {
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
