//! Ranges against this host's addresses and routes.

use std::collections::BTreeSet;

use ipnet::IpNet;

use crate::{
    diagnose::causes::{self, Case, configuration, routing},
    model::{Cause, Checklist, Family, Netns, Plan, Severity, Step, StepResult, Subject, Symptom},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RangeTest {
    Machine(IpNet),
    Service(IpNet),
    Pod(IpNet),
}

impl RangeTest {
    pub fn case(self, netns: Netns) -> Case {
        match self {
            Self::Machine(range) => Case::of_range(netns, Symptom::Planned, range),
            Self::Service(range) | Self::Pod(range) => Case::of_range(netns, Symptom::Untried, range),
        }
    }
}

/// Each range once, in the order that they were given.
pub fn tests(plan: &Plan, service_ranges: &[IpNet]) -> Vec<RangeTest> {
    let planned = plan.networks.iter().flat_map(|networks| {
        let machine = networks.machine.iter().copied().map(RangeTest::Machine);
        let service = networks.service.iter().copied().map(RangeTest::Service);
        machine.chain(service).chain(networks.pod.iter().copied().map(RangeTest::Pod))
    });
    let mut seen = BTreeSet::new();
    planned.chain(service_ranges.iter().copied().map(RangeTest::Service)).filter(|test| seen.insert(*test)).collect()
}

pub fn judge(plan: &Plan, tests: &[RangeTest], cases: &[Case], list: &mut Checklist) {
    for (test, case) in tests.iter().zip(cases) {
        match *test {
            RangeTest::Machine(range) => machine(range, plan, case, list),
            RangeTest::Service(range) => service(range, case, list),
            RangeTest::Pod(range) => pod(range, case, list),
        }
    }
    for networks in &plan.networks {
        let lists = [
            ("service network", &networks.service[..]),
            ("machine network", &networks.machine),
            ("pod network", &networks.pod),
        ];
        if let Some(verdict) = configuration::family_mismatch(&lists) {
            list.find("networks", Step::Configuration, Severity::Warning, verdict.about(Subject::default()));
        }
    }
}

fn service(range: IpNet, case: &Case, list: &mut Checklist) {
    match (causes::fault_in(case), case.way_out()) {
        (Some(verdict), _) => list.find(range, Step::Route, Severity::Error, verdict.about(case.subject())),
        (None, Some(hop)) => {
            let source = hop.source.map_or(String::new(), |source| format!(", from {source}"));
            list.note(range, Step::Route, StepResult::Passed, format!("{hop}{source}"));
        }
        (None, None) => list.note(range, Step::Route, StepResult::Skipped, "the routes cannot be read"),
    }
}

/// Routes to pods are the CNI's to add, so until then only the address can be wrong.
fn pod(range: IpNet, case: &Case, list: &mut Checklist) {
    match causes::fault_in(case).filter(|verdict| verdict.cause == Cause::NoSourceAddress) {
        Some(verdict) => list.find(range, Step::Address, Severity::Error, verdict.about(case.subject())),
        None => {
            list.note(range, Step::Address, StepResult::Passed, format!("pod network; this host has {}", case.family()))
        }
    }
}

fn machine(range: IpNet, plan: &Plan, case: &Case, list: &mut Checklist) {
    let addresses = case.facts.interfaces.iter().flat_map(|interfaces| &interfaces.addresses);
    let usable = addresses.filter(|address| address.usable() && Family::of(address.ip) == case.family());
    let held: Vec<_> = usable.map(|address| address.ip).collect();
    if let Some(ip) = held.iter().find(|ip| range.contains(*ip)) {
        return list.note(range, Step::Address, StepResult::Passed, format!("machine network; this host has {ip}"));
    }
    // Hosts may be spread over several subnets.
    let lists = plan.networks.iter().map(|networks| &networks.machine).filter(|list| list.contains(&range));
    match lists.flatten().find(|other| held.iter().any(|ip| other.contains(ip))) {
        Some(other) => {
            list.note(range, Step::Address, StepResult::Skipped, format!("machine network; this host is in {other}"))
        }
        None => {
            list.find(range, Step::Address, Severity::Error, routing::no_address_in(range, &held).about(case.subject()))
        }
    }
}
