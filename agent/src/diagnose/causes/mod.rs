//! One home for each cause: its [`Definition`], then the code that recognises it and words the
//! verdict. The files follow a packet's way.

pub mod answer;
pub mod availability;
pub mod by_error;
pub mod bypassed;
mod cni;
pub mod configuration;
mod definition;
pub mod drain;
pub mod egress;
pub mod endpoints;
pub mod fragility;
mod host;
pub mod lease;
mod local_drop;
mod network;
mod overlay;
pub mod policies;
pub mod proxy;
pub mod recovery;
pub mod relayed;
mod remote_hints;
pub mod restart;
pub mod risks;
pub mod routing;
pub mod tls;
pub mod unknown;
mod verdict;
pub mod webhook;

use strum::VariantArray;

pub use self::{
    definition::{Definition, Rule, Trigger},
    verdict::Verdict,
};
use super::{
    lookup::{Attempt, Failure, Path},
    targets::Target,
};
use crate::model::{Cause, Dial, DialOutcome, Evidence, ProbeDepth, Profile};

/// The verdict on a failure.
pub fn judge(failure: &Failure, path: &Path) -> Verdict {
    let verdict = first_match(Some(failure), path).unwrap_or_else(|| unknown::undecided(failure, path));
    let evidence = [path.evidence(failure.symptom.may_be_path()), failure.evidence()].concat();
    verdict.after(evidence).logged((failure, path))
}

/// The verdict on a path that nobody has dialled. `None` means that it works.
pub fn fault_in_path(path: &Path) -> Option<Verdict> {
    Some(first_match(None, path)?.after(path.evidence(true)).logged(path))
}

/// What the cluster's objects alone say is wrong with a target. Every command asks this before it looks any further.
pub fn fault_of_the_target(target: &Target, apiservers: &[&Profile]) -> Option<Verdict> {
    // A proxy resolves the name itself.
    let is_proxied = apiservers.iter().any(|profile| proxy::carries_url(profile, &target.server));
    configuration::service_missing(target)
        .or_else(|| configuration::host_without_address(target).filter(|_| !is_proxied))
        .or_else(|| endpoints::no_endpoints(target))
        .or_else(|| endpoints::only_terminating(target).filter(|_| apiservers.iter().any(|profile| profile.dials_pods)))
}

/// The first rule that holds wins, so the nearest fault is named, and a rule may assume that none
/// before it held.
fn first_match(failure: Option<&Failure>, path: &Path) -> Option<Verdict> {
    Cause::VARIANTS.iter().find_map(|cause| match definition(*cause).rule {
        Rule::Path(rule, _) if failure.is_none_or(|failure| failure.symptom.may_be_path()) => rule(path),
        Rule::Failure(rule, _) => rule(failure?, path),
        Rule::Path(..) | Rule::Reported | Rule::Risk => None,
    })
}

/// How far a probe should go, if one can add to the verdict.
pub fn useful_probe(failure: &Failure, path: &Path) -> Option<ProbeDepth> {
    match first_match(Some(failure), path).map(|verdict| verdict.cause) {
        Some(Cause::DroppedLocally) if failure.symptom.may_be_path() => Some(ProbeDepth::ThisHost),
        Some(Cause::SynUnanswered | Cause::PeerSilent) | None if failure.symptom.unheard() => {
            Some(ProbeDepth::WholeWay)
        }
        _ => None,
    }
}

/// The verdict on a handshake of this process's own. `None` means that it passed.
pub fn fault_in_attempt(Attempt { dial, path, outcome, failure }: &Attempt) -> Option<Verdict> {
    failure.as_ref().map(|failure| judge(failure, path)).or_else(|| fault_in_handshake(dial, outcome))
}

/// The verdict on a handshake that got past the network, or was never tried.
pub fn fault_in_handshake(dial: &Dial, outcome: &DialOutcome) -> Option<Verdict> {
    handshake_verdict(&dial.address.to_string(), dial, outcome)
}

/// The verdict on a handshake that failed after a proxy had connected to `who`.
pub fn fault_beyond_a_proxy(who: &str, dial: &Dial, outcome: &DialOutcome) -> Verdict {
    handshake_verdict(who, dial, outcome).unwrap_or_else(|| webhook::hello_unanswered(who))
}

fn handshake_verdict(who: &str, dial: &Dial, outcome: &DialOutcome) -> Option<Verdict> {
    let verdict = match outcome {
        DialOutcome::Passed { .. }
        | DialOutcome::Failed { .. }
        | DialOutcome::NotForwarded(_)
        | DialOutcome::ProxyRefused(_) => return None,
        DialOutcome::BadCertificate(fault, served) => {
            tls::certificate_invalid(who, &dial.server_name, dial.kind, fault)
                .with(served.clone().map(Evidence::Certificate))
        }
        DialOutcome::NotTls => tls::not_tls(who, None),
        DialOutcome::TlsFailed(fault) => tls::tls_failed(who, dial.kind, fault),
        DialOutcome::NotTried(error) => unknown::not_dialled(dial.address, error),
    };
    Some(verdict.logged(outcome))
}

/// Whether a diagnosis with this cause means that calls fail now.
pub fn breaks_calls(cause: Cause) -> bool {
    !matches!(definition(cause).rule, Rule::Risk)
}

pub fn definition(cause: Cause) -> &'static Definition {
    match cause {
        Cause::NoSourceAddress => &routing::NO_SOURCE_ADDRESS,
        Cause::NoRoute => &routing::NO_ROUTE,
        Cause::LinkDown => &routing::LINK_DOWN,
        Cause::PortsExhausted => &routing::PORTS_EXHAUSTED,
        Cause::DeniedLocally => &routing::DENIED_LOCALLY,
        Cause::NoServiceRule => &host::NO_SERVICE_RULE,
        Cause::NoEndpoints => &host::NO_ENDPOINTS,
        Cause::StaleBackend => &host::STALE_BACKEND,
        Cause::DroppedLocally => &local_drop::DROPPED_LOCALLY,
        Cause::ConntrackFull => &host::CONNTRACK_FULL,
        Cause::ConntrackLost => &host::CONNTRACK_LOST,
        Cause::NeighbourUnreachable => &host::NEIGHBOUR_UNREACHABLE,
        Cause::SynUnanswered => &network::SYN_UNANSWERED,
        Cause::IcmpUnreachable => &network::ICMP_UNREACHABLE,
        Cause::MtuBlackhole => &network::MTU_BLACKHOLE,
        Cause::PeerSilent => &network::PEER_SILENT,
        Cause::Refused => &webhook::REFUSED,
        Cause::TlsStalled => &webhook::TLS_STALLED,
        Cause::SlowResponse => &webhook::SLOW_RESPONSE,
        Cause::Reset => &webhook::RESET,
        Cause::ServiceMissing => &configuration::SERVICE_MISSING,
        Cause::DnsFailed => &configuration::DNS_FAILED,
        Cause::CertificateInvalid => &tls::CERTIFICATE_INVALID,
        Cause::NotTls => &tls::NOT_TLS,
        Cause::TlsFailed => &tls::TLS_FAILED,
        Cause::BadResponse => &answer::BAD_RESPONSE,
        Cause::ServiceUnusable => &configuration::SERVICE_UNUSABLE,
        Cause::TimeoutExceedsLease => &lease::TIMEOUT_EXCEEDS_LEASE,
        Cause::ProxyIntercepts => &proxy::PROXY_INTERCEPTS,
        Cause::Tunnelled => &egress::TUNNELLED,
        Cause::TunnelFailed => &egress::TUNNEL_FAILED,
        Cause::BackendUnreachable => &egress::BACKEND_UNREACHABLE,
        Cause::ApiUnavailable => &availability::API_UNAVAILABLE,
        Cause::ApiserverUnreachable => &availability::APISERVER_UNREACHABLE,
        Cause::FamilyMismatch => &configuration::FAMILY_MISMATCH,
        Cause::CertificateExpiring => &fragility::CERTIFICATE_EXPIRING,
        Cause::LatencyNearTimeout => &fragility::LATENCY_NEAR_TIMEOUT,
        Cause::BlocksOwnPods => &fragility::BLOCKS_OWN_PODS,
        Cause::BlocksRecovery => &recovery::BLOCKS_RECOVERY,
        Cause::SingleReplica => &fragility::SINGLE_REPLICA,
        Cause::CannotRestart => &restart::CANNOT_RESTART,
        Cause::BlocksDrain => &drain::BLOCKS_DRAIN,
        Cause::DrainCausesOutage => &drain::DRAIN_CAUSES_OUTAGE,
        Cause::Bypassed => &bypassed::BYPASSED,
        Cause::Unknown => &unknown::UNKNOWN,
    }
}

#[cfg(test)]
mod tests;
