//! Checking ranges against this host's addresses and routes.

use ipnet::IpNet;

use crate::{
    diagnose::{
        causes::configuration,
        paths::{for_range, representative, try_path},
    },
    model::{Cause, Details, Evidence, Family, Network},
    observe::{files::plan, network::Networks},
    report::checklist::{Checklist, Outcome, Severity, Step},
};

pub fn check_range(range: IpNet, host: &mut Networks, list: &mut Checklist) {
    let to = representative(range);
    match (try_path(to, None, host.home, host).0, host.route(host.home, to).hop()) {
        (Some(verdict), _) => list.find(range, Step::Route, Severity::Error, for_range(verdict, range)),
        (None, Some(hop)) => list.note(
            range,
            Step::Route,
            Outcome::Passed,
            format!("{hop}{}", hop.source.map_or(String::new(), |source| format!(", from {source}"))),
        ),
        (None, None) => list.note(range, Step::Route, Outcome::Skipped, "the routes cannot be read"),
    }
}

pub fn check_planned(networks: &plan::Networks, host: &mut Networks, list: &mut Checklist) {
    networks.machine.iter().for_each(|range| check_machine(*range, &networks.machine, host, list));
    networks.service.iter().for_each(|range| check_range(*range, host, list));
    // Routes to pods are the CNI's to add, so until then only the address can be wrong.
    for &range in &networks.pod {
        match try_path(representative(range), None, host.home, host)
            .0
            .filter(|verdict| verdict.cause() == Cause::NoSourceAddress)
        {
            Some(verdict) => list.find(range, Step::Address, Severity::Error, for_range(verdict, range)),
            None => list.note(
                range,
                Step::Address,
                Outcome::Passed,
                format!("pod network; this host has {}", Family::of(range.addr())),
            ),
        }
    }
    let lists = [
        ("service network", &networks.service[..]),
        ("machine network", &networks.machine),
        ("pod network", &networks.pod),
    ];
    configuration::family_mismatch(&lists)
        .into_iter()
        .for_each(|risk| list.find("networks", Step::Configuration, Severity::Warning, risk));
}

fn check_machine(range: IpNet, all: &[IpNet], host: &mut Networks, list: &mut Checklist) {
    let (family, interfaces) = (Family::of(range.addr()), host.interfaces(host.home).unwrap_or_default());
    let held: Vec<_> = interfaces
        .addresses
        .iter()
        .filter(|address| address.usable() && Family::of(address.ip) == family)
        .map(|address| address.ip)
        .collect();
    if let Some(ip) = held.iter().find(|ip| range.contains(*ip)) {
        return list.note(range, Step::Address, Outcome::Passed, format!("machine network; this host has {ip}"));
    }
    // Hosts may be spread over several subnets.
    if let Some(other) = all.iter().find(|other| held.iter().any(|ip| other.contains(ip))) {
        return list.note(range, Step::Address, Outcome::Skipped, format!("machine network; this host is in {other}"));
    }
    let fix =
        format!("Give each control-plane host an address in {range}, or take that network out of the configuration");
    let verdict = Details::verdict(
        Cause::NoSourceAddress,
        format!("This host has no usable {family} address in the machine network {range}"),
        fix,
    );
    let held = held.iter().map(ToString::to_string).collect();
    list.find(
        range,
        Step::Address,
        Severity::Error,
        Details { range: Some(range), ..verdict.with(Evidence::Addresses { held }) },
    );
}
