//! One home for each cause: its page in the runbook, then the rule that recognises it and
//! words the verdict. The files follow a packet's way.

mod before;
pub mod configuration;
mod host;
mod network;
mod webhook;

use super::case::{Case, Symptom};
use crate::model::{Cause, Details, Hop};

/// What `explain` prints, and what the runbook is made from.
pub struct Page {
    /// Where on the path the call stops.
    pub hop: Option<Hop>,
    pub meaning: &'static str,
    pub confirm: &'static str,
    pub fix: &'static str,
}

type Rule = fn(&Case) -> Option<Details>;

/// The first rule that holds wins, so the nearest fault is named, and a rule may assume that
/// none above it held.
const RULES: &[Rule] = &[
    before::link_down,
    before::no_source_address,
    before::no_route,
    before::ports_exhausted,
    host::no_endpoints,
    before::denied_locally,
    host::stale_backend,
    host::conntrack_full,
    host::neighbour_unreachable,
    host::dropped_locally,
    host::no_service_rule,
    host::conntrack_lost,
    webhook::refused,
    network::icmp_unreachable,
    network::syn_unanswered,
    network::mtu_blackhole,
    network::peer_silent,
    webhook::tls_stalled,
    webhook::slow_response,
    webhook::reset,
];

/// The verdict on a case. `None` only for an untried path with nothing wrong.
pub fn judge(case: &Case) -> Option<Details> {
    let found = RULES.iter().find_map(|rule| rule(case));
    let mut verdict = found.or_else(|| (case.symptom != Symptom::Untried).then(|| unknown(case)))?;
    verdict.evidence.splice(0..0, case.common_evidence());
    verdict.src = case.source;
    verdict.dst = Some(case.asked);
    verdict.backend = case.backend();
    Some(verdict)
}

pub fn page(cause: Cause) -> &'static Page {
    match cause {
        Cause::NoSourceAddress => &before::NO_SOURCE_ADDRESS,
        Cause::NoRoute => &before::NO_ROUTE,
        Cause::LinkDown => &before::LINK_DOWN,
        Cause::PortsExhausted => &before::PORTS_EXHAUSTED,
        Cause::DeniedLocally => &before::DENIED_LOCALLY,
        Cause::NoServiceRule => &host::NO_SERVICE_RULE,
        Cause::NoEndpoints => &host::NO_ENDPOINTS,
        Cause::StaleBackend => &host::STALE_BACKEND,
        Cause::DroppedLocally => &host::DROPPED_LOCALLY,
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
        Cause::TimeoutExceedsLease => &super::risks::lease::PAGE,
        Cause::ProxyIntercepts => &super::risks::proxy::PAGE,
        Cause::Tunnelled => &configuration::TUNNELLED,
        Cause::FamilyMismatch => &configuration::FAMILY_MISMATCH,
        Cause::Unknown => &UNKNOWN,
    }
}

const UNKNOWN: Page = Page {
    hop: None,
    meaning: "A call failed or stalled, and the evidence does not decide between causes. This happens when the agent cannot read \
              routes or conntrack, when the failure began before the agent started, or when the network changed while it looked.",
    confirm: "Read the event's evidence, and the limits that `hookwatch status` lists.",
    fix: "Run `hookwatch check` as root on this host: it dials the Service and each endpoint. The next call usually gets a verdict.",
};

fn unknown(case: &Case) -> Details {
    let to = case.far_end();
    let seen = match case.symptom {
        Symptom::NeverSent => format!("connect() to {to} failed before a packet was sent"),
        Symptom::Gap => format!("Some of the data from {to} does not arrive"),
        Symptom::Unacknowledged => format!("Data for {to} is not acknowledged"),
        _ => format!("The SYN to {to} has had no answer"),
    };
    Details::verdict(
        Cause::Unknown,
        format!("{seen}, and the evidence does not say why"),
        "Run `hookwatch check` as root on this host, or wait for the next call",
    )
}

#[cfg(test)]
mod tests;
