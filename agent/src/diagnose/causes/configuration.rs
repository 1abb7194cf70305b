//! Causes that lie in configuration. The two with longer rules are in `lease` and `proxy`.

use std::net::SocketAddr;

use ipnet::IpNet;

use super::{Definition, Rule, Verdict};
use crate::{
    diagnose::targets::{Absence, Target},
    model::{Cause, Evidence, Family, Hop, WebhookAddress, fix},
};

pub const SERVICE_MISSING: Definition = Definition {
    hop: Some(Hop::Apiserver),
    rule: Rule::Reported,
    meaning: "The Service that a webhook's `clientConfig` names does not exist, or lacks that port. Often the product was removed \
              and its webhook configuration was left behind.",
    confirm: "`kubectl -n NAMESPACE get service NAME`.",
    fix: "Reinstall the webhook, correct its `clientConfig`, or take that webhook out of its configuration.",
};

pub fn service_missing(target: &Target) -> Option<Verdict> {
    let what = match target.absence? {
        Absence::Service if !target.removals.is_empty() => {
            let summary = format!("The Service {} does not exist", target.name);
            let fix = fix![
                "If ",
                target.kubectl("get services"),
                " shows it under another name, correct the clientConfig. Otherwise reinstall the webhook or, if it was removed on purpose, run ",
                target.removal_commands()
            ];
            return Some(Verdict::new(Cause::ServiceMissing, summary, fix));
        }
        Absence::Service => "does not exist".into(),
        Absence::Port => format!("has no TCP port {}", target.server.port()),
        Absence::Address => return None,
    };
    Some(service_lacking(&target.server, &what))
}

pub fn service_lacking(server: &WebhookAddress, what: &str) -> Verdict {
    let (name, port) = (server.name(), server.port());
    let fix = format!("Create the Service {name} with port {port}, or correct or remove the webhook that names it");
    Verdict::new(Cause::ServiceMissing, format!("The Service {name} {what}"), fix)
}

const USE_A_CLUSTER_IP: &str = "Point the webhook at a Service that has a ClusterIP, or use clientConfig.url";

pub const SERVICE_UNUSABLE: Definition = Definition {
    hop: Some(Hop::Apiserver),
    rule: Rule::Reported,
    meaning: "The apiserver refuses to dial this kind of Service: a headless one, which has no ClusterIP, or an ExternalName while \
              `--enable-aggregator-routing` is on.",
    confirm: "`kubectl -n NAMESPACE get service NAME` shows `None` for its cluster IP, or the type `ExternalName`.",
    fix: "Point the webhook at a Service that has a ClusterIP, or use `clientConfig.url`.",
};

/// For when the apiserver's flags are not known.
pub fn service_may_be_unusable(name: &str) -> Verdict {
    let summary = format!(
        "The Service {name} is headless, and an apiserver without --enable-aggregator-routing refuses to dial it"
    );
    Verdict::new(Cause::ServiceUnusable, summary, USE_A_CLUSTER_IP)
}

pub fn service_unusable(name: &str) -> Verdict {
    let summary = format!(
        "The apiserver refuses to dial the Service {name}, which has no ClusterIP: it is headless, or an ExternalName"
    );
    Verdict::new(Cause::ServiceUnusable, summary, USE_A_CLUSTER_IP)
}

pub const DNS_FAILED: Definition = Definition {
    hop: Some(Hop::Apiserver),
    rule: Rule::Reported,
    meaning: "A `url` webhook's name, or the API's own, does not resolve, or one of the host's name servers is slow or dead. A \
              dead first name server delays every look-up by 5 s, which is enough to lose a leader election.",
    confirm: "`dig @SERVER NAME` for each `nameserver` in /etc/resolv.conf.",
    fix: "Repair or remove that name server, or add the missing record. Control-plane hosts seldom resolve `.svc` names: use \
          `clientConfig.service` for those.",
};

pub fn name_unresolved(host: &str) -> Verdict {
    let fix = format!("Add a record for {host} that this host's name servers return, or correct the name");
    Verdict::new(Cause::DnsFailed, format!("{host} does not resolve on this host"), fix)
}

pub fn host_without_address(target: &Target) -> Option<Verdict> {
    (target.absence == Some(Absence::Address)).then(|| name_unresolved(&target.server.host()))
}

pub fn name_server_failed(host: &str, server: SocketAddr, outcome: &str) -> Verdict {
    let fix = format!(
        "Repair {} or remove it from /etc/resolv.conf: each look-up that tries it first waits for it",
        server.ip()
    );
    Verdict::new(Cause::DnsFailed, format!("Asked for {host}, the name server {} {outcome}", server.ip()), fix)
        .with(Evidence::NameServer { server, outcome: outcome.to_owned() })
}

pub const FAMILY_MISMATCH: Definition = Definition {
    hop: Some(Hop::Address),
    rule: Rule::Risk,
    meaning: "The machine, service and pod networks do not have the same address families, or do not list the same one first. \
              The first service range decides the family of new Services, and so the one that the apiserver dials. Also: a \
              Service whose endpoints are all in another family than its ClusterIP.",
    confirm: "Compare the lists in the install or kubeadm configuration, or the Service's `ipFamilies` with its EndpointSlices.",
    fix: "List the same families in the same order everywhere, and give the control-plane hosts an address in each.",
};

/// Compares each of the named lists with the first that is not empty.
pub fn family_mismatch(networks: &[(&str, &[IpNet])]) -> Option<Verdict> {
    let families = |ranges: &[IpNet]| {
        let first = Family::of(ranges.first()?.addr());
        Some((first, ranges.iter().any(|range| Family::of(range.addr()) != first)))
    };
    let mut lists = networks.iter().filter_map(|(name, ranges)| Some((name, families(ranges)?)));
    let (name, shape) = lists.next()?;
    let (other_name, other) = lists.find(|(_, other)| *other != shape)?;
    let say = |(first, dual): (Family, bool)| {
        if dual { format!("dual-stack with {first} first") } else { format!("{first} only") }
    };
    let summary = format!("The {name} is {}, but the {other_name} is {}", say(shape), say(other));
    Some(Verdict::new(
        Cause::FamilyMismatch,
        summary,
        format!("List the same families, in the same order, in the {name} and the {other_name}"),
    ))
}

pub fn endpoints_in_other_family(target: &Target) -> Option<Verdict> {
    let family = Family::of(target.cluster_ips.first()?.ip());
    let other =
        target.endpoints.as_ref()?.iter().find(|endpoint| endpoint.ready).filter(|_| target.has_no_endpoints())?;
    let summary = format!(
        "The Service {} has an {family} ClusterIP, and only {} endpoints",
        target.name,
        Family::of(other.address.ip())
    );
    Some(Verdict::new(
        Cause::FamilyMismatch,
        summary,
        format!("Give the pods {family} addresses, or recreate the Service with their family first"),
    ))
}
