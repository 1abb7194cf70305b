//! One home for each cause: its page in the runbook, then the rule that recognises it and
//! words the verdict. The files follow a packet's way.

mod case;
mod cni;
pub mod configuration;
mod definition;
pub mod egress;
pub mod endpoints;
pub mod fragility;
mod host;
pub mod lease;
mod local_drop;
mod look_up_steps;
mod network;
pub mod proxy;
pub mod relayed;
mod remote_hints;
pub mod routing;
mod verdict;
pub mod webhook;

use strum::VariantArray;

pub use self::{
    case::{Case, Observer, Probing},
    definition::{Definition, Rule, Trigger},
    look_up_steps::LookUpStep,
    verdict::Verdict,
};
use crate::model::{Cause, Dial, DialOutcome, Symptom, Tracking};

/// The verdict on a failure.
pub fn judge(case: &Case) -> Verdict {
    fault_in(case).unwrap_or_else(|| unknown(case).after(case.common_evidence()))
}

/// The verdict of the first rule that holds. For an untried path, `None` means that it works.
pub fn fault_in(case: &Case) -> Option<Verdict> {
    let verdict = Cause::VARIANTS.iter().find_map(|cause| match definition(*cause).rule {
        Rule::Path(rule) | Rule::Failure(rule) => rule(case),
        Rule::Reported | Rule::Risk => None,
    });
    Some(verdict?.after(case.common_evidence()))
}

/// The verdict on a handshake that got past the network, or was never tried.
pub fn fault_in_handshake(dial: &Dial, outcome: &DialOutcome) -> Option<Verdict> {
    match outcome {
        DialOutcome::Passed { .. } | DialOutcome::Failed { .. } | DialOutcome::NotForwarded(_) => None,
        DialOutcome::BadCertificate(fault) => {
            Some(configuration::certificate_invalid(dial.address, &dial.server_name, fault))
        }
        DialOutcome::NotTls => Some(webhook::not_tls(dial.address)),
        DialOutcome::TlsFailed => Some(webhook::tls_failed(dial.address)),
        DialOutcome::NotTried(error) => {
            let summary = format!("{} could not be dialled: {error}", dial.address);
            Some(Verdict::new(Cause::Unknown, summary, "Raise this process's limits (ulimit -n)"))
        }
    }
}

/// Whether a finding with this cause means that calls fail now.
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
        Cause::CertificateInvalid => &configuration::CERTIFICATE_INVALID,
        Cause::NotTls => &webhook::NOT_TLS,
        Cause::TlsFailed => &webhook::TLS_FAILED,
        Cause::BadResponse => &webhook::BAD_RESPONSE,
        Cause::ServiceUnusable => &configuration::SERVICE_UNUSABLE,
        Cause::TimeoutExceedsLease => &lease::TIMEOUT_EXCEEDS_LEASE,
        Cause::ProxyIntercepts => &proxy::PROXY_INTERCEPTS,
        Cause::Tunnelled => &egress::TUNNELLED,
        Cause::TunnelFailed => &egress::TUNNEL_FAILED,
        Cause::FamilyMismatch => &configuration::FAMILY_MISMATCH,
        Cause::CertificateExpiring => &fragility::CERTIFICATE_EXPIRING,
        Cause::BlocksOwnPods => &fragility::BLOCKS_OWN_PODS,
        Cause::SingleReplica => &fragility::SINGLE_REPLICA,
        Cause::Unknown => &UNKNOWN,
    }
}

const UNKNOWN: Definition = Definition {
    hop: None,
    rule: Rule::Reported,
    trigger: Trigger::Nothing,
    meaning: "A call failed or stalled, and the evidence does not decide between causes. This happens when the agent cannot read \
              routes or conntrack, when the failure began before the agent started, or when the network changed while it looked.",
    confirm: "Read the event's evidence, and the limits that `hookwatch status` lists.",
    fix: "Run `hookwatch check` as root on this host: it dials the Service and each endpoint. The next call usually gets a verdict.",
};

/// For a failed call that neither its error nor any flow explains.
pub fn unexplained(who: impl std::fmt::Display, error: &str) -> Verdict {
    let fix =
        "Run `hookwatch check` as root on this host, and look for `Failed calling webhook` in the apiserver's log";
    Verdict::new(Cause::Unknown, format!("The call to {who} failed ({error}), and no connection shows why"), fix)
}

fn unknown(case: &Case) -> Verdict {
    let to = case.far_end();
    let seen = match case.symptom {
        Symptom::NeverSent => format!("connect() to {to} failed before a packet was sent"),
        Symptom::ErrorRead => format!("The attempt to connect to {to} ended in an error"),
        Symptom::Gap => format!("Some of the data from {to} does not arrive"),
        Symptom::Unacknowledged => format!("Data for {to} is not acknowledged"),
        _ => format!("The SYN to {to} has had no answer"),
    };
    let (hint, fix) = match case.observer {
        Observer::OwnDial { endpoints_answer } if case.symptom == Symptom::SynSilent => (
            if endpoints_answer {
                ". Its endpoints answer, so look at kube-proxy and the firewall on this host"
            } else {
                ""
            },
            if case.facts.tracking == Tracking::Unknown {
                "Run this as root, so that it can read conntrack"
            } else {
                "conntrack has no entry for it, so look for a drop in this host's firewall; `hookwatch run` sees those"
            },
        ),
        _ => ("", "Run `hookwatch check` as root on this host, or wait for the next call"),
    };
    Verdict::new(Cause::Unknown, format!("{seen}, and the evidence does not say why{hint}"), fix)
}

#[cfg(test)]
mod tests;
