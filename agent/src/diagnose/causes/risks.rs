//! A setting that is likely to cause an outage, or that hides connections from the agent. `run` and `check` share it.

use std::sync::Arc;

use super::{
    configuration, egress, fragility,
    lease::{self, LockUse},
    proxy, recovery, restart,
};
use crate::{
    diagnose::targets::{Directory, Target},
    model::{CacheFreshness, Cluster, Diagnosis, Profile, Subject},
};

/// What is wrong with the webhooks themselves.
pub fn in_cluster(
    cluster: &Cluster,
    directory: &Directory,
    names: CacheFreshness,
    apiservers: &[&Profile],
) -> Vec<Diagnosis> {
    let mut risks = lease::risks(&cluster.webhooks, &cluster.locks, LockUse::Known);

    for webhook in &cluster.webhooks {
        let verdict = directory
            .of_server(&webhook.server)
            .and_then(|target| fragility::blocks_own_pods(webhook, target, cluster));
        risks.extend(verdict.map(|verdict| verdict.about(Subject::of_webhook(webhook))));
    }
    risks.extend(recovery::risks(cluster, directory, &[]));
    for target in &directory.targets {
        risks.extend(restart::stuck_rollout(target).map(|verdict| verdict.about(target.subject())));
        let found = configuration::endpoints_in_other_family(target)
            .or_else(|| super::fault_of_the_target(target, apiservers))
            .or_else(|| fragility::single_replica(target));
        risks.extend(found.map(|verdict| verdict.about(target.subject())));
    }
    risks.iter_mut().for_each(|risk| risk.subject.names.stale = names == CacheFreshness::Stale);
    risks
}

/// What is wrong with one apiserver's settings.
pub fn in_apiserver(profile: &Profile, cluster: &Cluster, directory: &Directory) -> Vec<Diagnosis> {
    if profile.is_tunnel_agent {
        return Vec::new();
    }
    // Later ServiceCIDRs may add a family, but the one that comes first must agree.
    let first = |ranges: &'_ [ipnet::IpNet]| ranges.iter().take(1).copied().collect::<Vec<_>>();
    let mismatch = configuration::family_mismatch(&[
        ("apiserver's first service range", &first(&profile.service_ranges)),
        ("cluster's first ServiceCIDR", &first(&cluster.ranges)),
    ]);
    let own = egress::tunnelled(profile.egress).into_iter().chain(mismatch.filter(|_| !profile.ranges_assumed));
    let mut risks = proxy::risks(profile, cluster.minor_version, directory);
    let is_undialable = |target: &&Arc<Target>| {
        let service = target.server.service().and_then(|name| cluster.services.get(name)?.as_ref());
        service
            .is_some_and(|service| if profile.dials_pods { service.external_name.is_some() } else { service.headless })
    };
    let unusable = directory.targets.iter().filter(is_undialable);
    risks.extend(unusable.map(|target| configuration::service_unusable(&target.name).about(target.subject())));
    risks.extend(own.map(|verdict| verdict.about(Subject::default())));
    risks
}
