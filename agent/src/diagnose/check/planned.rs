//! What `--from` has read, put in the place of the cluster's own objects. No rule can tell the two apart.

use std::collections::BTreeSet;

use super::{Results, subject};
use crate::{
    diagnose::causes::lease::{self, LockUse},
    model::{Cluster, Diagnosis, Lock, LockResource, Plan, Service, ServiceName, Severity, Step},
};

pub fn add(plan: &Plan, cluster: &mut Cluster) {
    if plan.webhooks.is_empty() {
        return;
    }
    // A file's webhook will replace the cluster's of that name, in that configuration.
    let planned = BTreeSet::from_iter(plan.webhooks.iter().map(|webhook| webhook.id.identity()));
    cluster.webhooks.retain(|own| !planned.contains(&own.id.identity()));
    cluster.webhooks.extend(plan.webhooks.iter().cloned());
    if !cluster.locks.iter().any(|lock| lock.resource == LockResource::Leases) {
        cluster.locks.push(Lock::controller_manager(LockResource::Leases));
    }

    // Files that have Services in a webhook's namespace are taken to have all of that namespace's.
    let namespaces = BTreeSet::from_iter(plan.services.keys().map(|name| name.parts().0));
    for name in plan.webhooks.iter().filter_map(|webhook| webhook.server.service()) {
        // A chart may leave the namespace to the install.
        let planned = plan.services.get(name).or_else(|| plan.services.get(&ServiceName::new("", name.parts().1)));
        let running = cluster.services.get(name).cloned().flatten();
        let service = match planned.filter(|service| service.external_name.is_none()) {
            // Its addresses and endpoints are the cluster's to give.
            Some(planned) => Some(Service { ports: planned.ports.clone(), ..running.unwrap_or_default() }),
            None if planned.is_none() && namespaces.contains(name.parts().0) => running,
            None => continue,
        };
        cluster.services.insert(name.clone(), service);
    }
}

/// No file says whether anything still locks on the older kinds.
pub fn check_older_locks(plan: &Plan, cluster: &Cluster) -> Results {
    if plan.webhooks.is_empty() {
        return Results::default();
    }
    let certain =
        BTreeSet::from_iter(lease::risks(&cluster.webhooks, &cluster.locks, LockUse::Known).iter().map(Diagnosis::key));
    let older = [LockResource::ConfigMaps, LockResource::Endpoints].map(Lock::controller_manager);
    let possible = lease::risks(&plan.webhooks, &older, LockUse::Possible).into_iter();
    let warning = |risk| Results::fault(subject(&risk), Step::Configuration, Severity::Warning, risk);
    possible.filter(|risk| !certain.contains(&risk.key())).map(warning).sum()
}
