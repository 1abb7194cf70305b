//! The webhooks that `--from` has read, beside those of the cluster.

use std::collections::BTreeSet;

use super::subject;
use crate::{
    diagnose::causes::{
        configuration,
        lease::{self, LockUse},
    },
    model::{Checklist, Cluster, Finding, Lock, LockResource, Plan, ServiceName, Severity, Step, Subject},
};

pub fn add(plan: &Plan, cluster: &mut Cluster, list: &mut Checklist) {
    if plan.webhooks.is_empty() {
        return;
    }
    // A file's webhook will replace the cluster's of that name, in that configuration.
    let planned = BTreeSet::from_iter(plan.webhooks.iter().map(|webhook| webhook.id.identity()));
    cluster.webhooks.retain(|own| !planned.contains(&own.id.identity()));
    cluster.webhooks.extend(plan.webhooks.iter().cloned());
    check_services(plan, cluster, list);
    if !cluster.locks.iter().any(|lock| lock.resource == LockResource::Leases) {
        cluster.locks.push(Lock::controller_manager(LockResource::Leases));
    }
    // No file says whether anything still locks on the older kinds.
    let certain: BTreeSet<_> =
        lease::risks(&cluster.webhooks, &cluster.locks, LockUse::Known).iter().map(Finding::key).collect();
    let older = [LockResource::ConfigMaps, LockResource::Endpoints].map(Lock::controller_manager);
    for risk in lease::risks(&plan.webhooks, &older, LockUse::Possible) {
        if !certain.contains(&risk.key()) {
            list.find(subject(&risk), Step::Configuration, Severity::Warning, risk);
        }
    }
}

/// Files that have Services in a webhook's namespace are taken to have all of that namespace's.
fn check_services(plan: &Plan, cluster: &Cluster, list: &mut Checklist) {
    let namespaces = BTreeSet::from_iter(plan.services.keys().map(|name| name.parts().0));
    for webhook in &plan.webhooks {
        let Some(name) = webhook.server.service().filter(|_| !webhook.server.is_the_apiserver()) else { continue };
        // A chart may leave the namespace to the install.
        let planned = plan.services.get(name).or_else(|| plan.services.get(&ServiceName::new("", name.parts().1)));
        let is_in_the_cluster = cluster.services.get(name).is_some_and(Option::is_some);
        let port = webhook.server.port();
        let what = match planned {
            Some(service) if service.external_name.is_none() && !service.ports.contains_key(&port) => {
                format!("has no TCP port {port} in the files")
            }
            None if namespaces.contains(name.parts().0) && !is_in_the_cluster => {
                "is not in the files, though other Services of its namespace are".into()
            }
            _ => continue,
        };
        let finding = configuration::service_lacking(&webhook.server, &what).about(Subject::of_webhook(webhook));
        list.find(name, Step::Configuration, Severity::Error, finding);
    }
}
