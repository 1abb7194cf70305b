//! Configuration that will hurt, or that hides flows from the agent. `run` and `check` share it.

pub mod lease;
pub mod proxy;

use super::{
    causes::configuration,
    directory::{Absence, Directory},
};
use crate::model::{Cluster, Details, Profile};

/// What is wrong with the webhooks, whichever apiserver calls them.
pub fn in_cluster(cluster: &Cluster, directory: &Directory) -> Vec<Details> {
    let mut risks = lease::risks(&cluster.webhooks, &cluster.locks);
    for target in &directory.targets {
        let unresolved = || {
            (target.absence == Some(Absence::Address)).then(|| configuration::name_unresolved(&target.client.host()))
        };
        let found = configuration::service_missing(target)
            .or_else(unresolved)
            .or_else(|| configuration::endpoints_in_other_family(target))
            .or_else(|| configuration::no_endpoints(target));
        risks.extend(found.map(|mut risk| {
            target.name_in(&mut risk);
            risk
        }));
    }
    risks
}

/// What is wrong with one apiserver's settings.
pub fn in_apiserver(profile: &Profile, cluster: &Cluster, directory: &Directory) -> Vec<Details> {
    let mut risks = proxy::risks(profile, cluster.minor_version, directory);
    risks.extend(configuration::tunnelled(profile.egress));
    if !profile.ranges_assumed {
        // Later ServiceCIDRs may add a family, but the one that comes first must agree.
        let first = |ranges: &'_ [ipnet::IpNet]| ranges.iter().take(1).copied().collect::<Vec<_>>();
        let (own, clusters) = (first(&profile.service_ranges), first(&cluster.ranges));
        risks.extend(configuration::family_mismatch(&[
            ("apiserver's first service range", &own),
            ("cluster's first ServiceCIDR", &clusters),
        ]));
    }
    risks
}
