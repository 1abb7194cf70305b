//! Ranges against this host's addresses and routes.

use std::collections::BTreeSet;

use ipnet::IpNet;

use super::{Fault, Observation, Results};
use crate::{
    diagnose::{
        causes::{self, configuration, routing, unknown},
        lookup::{self, Kernel, Origin, Path},
    },
    model::{Cause, Family, Plan, Severity, Step, Subject, listed},
};

const NO_ANSWER: &str = "this host's addresses and routes cannot be read";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Network {
    Machine,
    Service,
    Pod,
}

/// Each range once, in the order that they were given.
pub async fn check(plan: &Plan, service_ranges: &[IpNet], origin: &Origin, kernel: &impl Kernel) -> Results {
    let planned = plan.networks.iter().flat_map(|networks| {
        [
            (Network::Machine, &networks.machine[..]),
            (Network::Service, &networks.service),
            (Network::Pod, &networks.pod),
        ]
    });
    let (mut results, mut seen) = (Results::default(), BTreeSet::new());
    for (network, ranges) in planned.chain([(Network::Service, service_ranges)]) {
        for &range in ranges.iter().filter(|range| seen.insert((network, **range))) {
            let mut path = origin.path_to_range(range);
            match network {
                Network::Machine => lookup::interfaces(&mut path, kernel).await,
                Network::Service | Network::Pod => lookup::unused_path(&mut path, kernel).await,
            }
            results += match network {
                Network::Machine => machine(range, plan, &path),
                Network::Service => service(range, &path),
                Network::Pod => pod(range, &path),
            };
        }
    }
    for networks in &plan.networks {
        let lists = [
            ("service network", &networks.service[..]),
            ("machine network", &networks.machine),
            ("pod network", &networks.pod),
        ];
        if let Some(verdict) = configuration::family_mismatch(&lists) {
            results +=
                Results::fault("networks", Step::Configuration, Severity::Warning, verdict.about(Subject::default()));
        }
    }
    results
}

/// What the kernel does not tell neither passes nor fails.
pub fn unanswered(subject: impl ToString, step: Step) -> Results {
    Results::skipped(subject.to_string(), step, NO_ANSWER).showing(subject, Observation::HostUnreadable)
}

/// One warning for all that was [`unanswered`], so that such a check does not end as if all were well.
pub fn warn_of_the_unanswered(earlier: &Results) -> Results {
    let unanswered = earlier.observations.iter().filter(|(_, seen)| *seen == Observation::HostUnreadable);
    let subjects = Vec::from_iter(unanswered.map(|(subject, _)| subject));
    if subjects.is_empty() {
        return Results::default();
    }
    let diagnosis = unknown::not_tested(&listed(&subjects), NO_ANSWER).about(Subject::default());
    Results { faults: vec![Fault { severity: Severity::Warning, diagnosis }], ..Results::default() }
}

fn service(range: IpNet, path: &Path) -> Results {
    match (causes::fault_in_path(path), path.routed_hop()) {
        (Some(verdict), _) => Results::fault(range, Step::Route, Severity::Error, verdict.about(path.subject())),
        (None, Some(hop)) => {
            let source = hop.source.map_or(String::new(), |source| format!(", from {source}"));
            Results::passed(range, Step::Route, format!("{hop}{source}"))
        }
        (None, None) => unanswered(range, Step::Route),
    }
}

/// Routes to pods are the CNI's to add, so until then only the address can be wrong.
fn pod(range: IpNet, path: &Path) -> Results {
    match causes::fault_in_path(path).filter(|verdict| verdict.cause == Cause::NoSourceAddress) {
        Some(verdict) => Results::fault(range, Step::Address, Severity::Error, verdict.about(path.subject())),
        None if !path.facts.unanswered.is_empty() => unanswered(range, Step::Address),
        None => Results::passed(range, Step::Address, format!("pod network; this host has {}", path.family())),
    }
}

fn machine(range: IpNet, plan: &Plan, path: &Path) -> Results {
    let Some(interfaces) = &path.facts.interfaces else { return unanswered(range, Step::Address) };
    let usable =
        interfaces.addresses.iter().filter(|address| address.usable() && Family::of(address.ip) == path.family());
    let held: Vec<_> = usable.map(|address| address.ip).collect();
    if let Some(ip) = held.iter().find(|ip| range.contains(*ip)) {
        return Results::passed(range, Step::Address, format!("machine network; this host has {ip}"));
    }
    // Hosts may be spread over several subnets.
    let lists = plan.networks.iter().map(|networks| &networks.machine).filter(|list| list.contains(&range));
    match lists.flatten().find(|other| held.iter().any(|ip| other.contains(ip))) {
        Some(other) => Results::skipped(range, Step::Address, format!("machine network; this host is in {other}")),
        None => Results::fault(
            range,
            Step::Address,
            Severity::Error,
            routing::no_address_in(range, &held).about(path.subject()),
        ),
    }
}
