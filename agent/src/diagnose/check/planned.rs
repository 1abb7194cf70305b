//! What `--from` has read, put in the place of the cluster's own objects. No rule can tell the two apart.

use std::{collections::BTreeSet, sync::Arc};

use super::{Apiserver, Results, subject};
use crate::{
    diagnose::causes::lease::{self, LockUse},
    model::*,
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

    cluster.namespaces.extend(plan.namespaces.clone());
    // Files that have Services in a webhook's namespace are taken to have all of that namespace's.
    let namespaces = BTreeSet::from_iter(plan.services.keys().map(|name| name.parts().0));
    for name in plan.webhooks.iter().filter_map(|webhook| webhook.server.service()) {
        // A chart may leave the namespace to the install.
        let planned = plan.services.get(name).or_else(|| plan.services.get(&ServiceName::new("", name.parts().1)));
        let running = cluster.services.get(name).cloned().flatten();
        let service = match planned.filter(|service| service.external_name.is_none()) {
            // Its addresses and endpoints are the cluster's to give, or else a dump's.
            Some(planned) => {
                let dumped = || Service { endpoints: plan.endpoints.get(name).cloned(), ..Service::default() };
                let Service { ports, selector, .. } = planned.clone();
                if let Some(pods) =
                    plan.pods.get(name.parts().0).filter(|_| running.is_none() && plan.endpoints.contains_key(name))
                {
                    let selected = pods.iter().filter(|pod| is_selected(&selector, &pod.labels));
                    cluster.pods.insert(name.clone(), selected.cloned().collect());
                }
                Some(Service { ports, selector, ..running.unwrap_or_else(dumped) })
            }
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

/// Files give the dossier of a target whose workload they have, and the API gives the others.
pub async fn dossiers(
    plan: &Plan,
    requests: Vec<DossierRequest>,
    apiserver: &impl Apiserver,
) -> Vec<(Arc<str>, Dossier)> {
    let (mut planned, mut others) = (Vec::new(), Vec::new());
    for request in requests {
        match dossier(&plan.objects, &request) {
            Some(dossier) => planned.push((request.target, dossier)),
            None => others.push(request),
        }
    }
    planned.extend(apiserver.dossiers(others).await);
    planned
}

/// It has no Secrets, since those that files lack may be an issuer's to make.
fn dossier(objects: &PlannedObjects, request: &DossierRequest) -> Option<Dossier> {
    fn part<T: Clone>(all: &[T], is_kept: impl Fn(&T) -> bool) -> Part<T> {
        Part::Read(all.iter().filter(|item| is_kept(item)).cloned().collect())
    }
    let is_near = |namespace: &str| ["", request.service.parts().0].contains(&namespace);
    let is_selected = |pod: &PodObject| is_selected(&request.selector, &pod.metadata.labels);
    let workloads = part(&objects.workloads, |it| is_near(&it.metadata.namespace) && is_selected(&it.spec.template));
    let pods = part(&objects.pods, |pod| is_near(&pod.metadata.namespace) && is_selected(pod));
    if workloads.items().is_empty() && pods.items().is_empty() {
        return None;
    }
    let is_the_networks =
        |it: &Workload| it.kind == WorkloadKind::DaemonSet && is_part_of_the_network(&it.metadata.name);
    let with_its_replicas = |workload: &Workload| {
        let is_fixed =
            workload.kind != WorkloadKind::DaemonSet && !objects.autoscaled.contains(&workload.metadata.name);
        let mut workload = workload.clone();
        workload.spec.replicas = workload.spec.replicas.or(is_fixed.then_some(1));
        Some(workload)
    };
    Some(Dossier {
        workloads: workloads.map(with_its_replicas),
        pods,
        revisions: part(&objects.revisions, |it| is_near(&it.metadata.namespace)),
        budgets: part(&objects.budgets, |it| is_near(&it.metadata.namespace)),
        events: part(&objects.events, |(namespace, _)| is_near(namespace)).map(|(_, event)| Some(event.clone())),
        nodes: Part::Read(objects.nodes.clone()),
        network_workloads: part(&objects.workloads, is_the_networks),
        ..Dossier::default()
    })
}

pub fn left_out(plan: &Plan) -> Results {
    plan.left_out.iter().map(|(what, why)| Results::skipped(what, Step::Configuration, why)).sum()
}

/// A row for each of the files' webhooks that has no finding.
pub fn passed(plan: &Plan, results: &Results) -> Results {
    let named = results.faults.iter().flat_map(|fault| &fault.diagnosis.subject.names.webhooks);
    let with_findings = BTreeSet::from_iter(named.map(|webhook| webhook.identity()));
    let clean = plan.webhooks.iter().filter(|webhook| !with_findings.contains(&webhook.id.identity()));
    clean
        .map(|it| {
            Results::passed(
                &it.id.name,
                Step::Configuration,
                "its rules, selectors, timeout and caBundle raise no risk",
            )
        })
        .sum()
}
