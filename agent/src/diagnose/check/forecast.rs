//! Could each webhook that works come back, and could its nodes be drained?

use std::{collections::BTreeMap, sync::Arc};

use futures_util::future::join_all;

use super::{Apiserver, Caller, Results, planned, subject};
use crate::{
    diagnose::{
        causes::{
            drain::{DrainOutcome, Placement},
            recovery,
        },
        root_causes::{self, ahead},
        targets::{Directory, Target},
    },
    model::*,
};

pub struct Forecast<'a> {
    request: &'a CheckRequest,
    directory: &'a Directory,
    /// Each with the API's refusal of a new pod.
    dossiers: BTreeMap<Arc<str>, (Dossier, Option<OutsideText>)>,
}

impl<'a> Forecast<'a> {
    pub async fn read(
        request: &'a CheckRequest,
        directory: &'a Directory,
        apiserver: &(impl Apiserver + Caller),
    ) -> Self {
        let may_work =
            |target: &&Arc<Target>| request.looks_ahead && !target.selector.is_empty() && !target.is_unusable();
        let wanted = directory.targets.iter().filter(may_work);
        let requests =
            wanted.filter_map(|target| root_causes::request_about(Concern::Restart, target, &request.cluster));
        let selectors = BTreeMap::from_iter(directory.targets.iter().map(|target| (&target.name, &target.selector)));
        let with_refusal = async |(name, dossier): (Arc<str>, Dossier)| {
            let can_be_tried = |workload: &&Workload| {
                let is_its_own = workload.makes_pods_for(selectors[&name]);
                request.makes_calls && is_its_own && !request.plan.objects.has(workload)
            };
            let refusal = match dossier.workloads.items().iter().find(can_be_tried) {
                Some(workload) => apiserver.refusal_of_a_pod(workload).await,
                None => None,
            };
            (name, (dossier, refusal))
        };
        let dossiers = planned::dossiers(&request.plan, requests.collect(), apiserver).await;
        Self {
            request,
            directory,
            dossiers: join_all(dossiers.into_iter().map(with_refusal)).await.into_iter().collect(),
        }
    }

    /// What it finds replaces the same risks of the configuration's check, which knew less.
    pub fn add_to(&self, mut results: Results) -> Results {
        let mut found = Results::default();
        let has_an_error = results.test_for_errors();
        for target in self.directory.targets.iter().filter(|it| !it.webhooks.iter().any(&has_an_error)) {
            match self.dossiers.get(&target.name) {
                Some((dossier, refusal)) => found += self.of_target(target, dossier, refusal.as_ref()),
                None if self.request.drained.is_empty() || target.server.service().is_none() => {}
                None => found += Results::skipped(&target.name, Step::Drain, "its pods are not known"),
            }
        }
        drop(has_an_error);
        let mut networks = self.dossiers.values().map(|(dossier, _)| dossier.network_workloads.items());
        if let Some(network) = networks.find(|network| !network.is_empty()) {
            let risks = recovery::risks(&self.request.cluster, self.directory, network);
            found += risks.into_iter().map(|risk| warning(Step::Configuration, risk)).sum();
        }
        results.replace_with(found);
        results
    }

    fn of_target(&self, target: &Target, dossier: &Dossier, refusal: Option<&OutsideText>) -> Results {
        let CheckRequest { cluster, time, drained, .. } = self.request;
        let placement = Placement::of(target, dossier);
        let mut results = match ahead::cannot_restart(target, cluster, dossier, refusal, *time) {
            Some(risk) => warning(Step::Restart, risk),
            None => what_was_not_read(target, dossier, placement.is_some()),
        };
        let Some(placement) = placement else {
            let why = "its pods are not those of one Deployment or StatefulSet that could be read";
            results += drained.iter().take(1).map(|_| Results::skipped(&target.name, Step::Drain, why)).sum();
            return results;
        };
        let never_ends = placement.budget_allows_no_eviction();
        if !drained.is_empty() && never_ends.is_none() {
            let obstacle = ahead::cannot_restart(target, cluster, &cordoned(dossier, drained), refusal, *time);
            results += match placement.after_a_drain(drained, obstacle.and_then(|it| it.root_cause).as_deref()) {
                DrainOutcome::Survives(how) => Results::passed(&target.name, Step::Drain, how),
                DrainOutcome::Untold(why) => Results::skipped(&target.name, Step::Drain, why),
                DrainOutcome::Hangs(verdict) => warning(Step::Drain, verdict.about(target.subject())),
                DrainOutcome::Outage(verdict) => {
                    let only_fails_open =
                        target.webhooks.iter().all(|it| it.failure_policy == Some(FailurePolicy::Ignore));
                    let severity = if only_fails_open { Severity::Warning } else { Severity::Error };
                    Results::fault(&target.name, Step::Drain, severity, verdict.about(target.subject()))
                }
            };
        }
        let risks = [never_ends, placement.has_one_replica(), placement.has_one_node()].into_iter().flatten();
        results += risks.map(|verdict| warning(Step::Drain, verdict.about(target.subject()))).sum();
        results
    }
}

fn warning(step: Step, risk: Diagnosis) -> Results {
    Results::fault(subject(&risk), step, Severity::Warning, risk)
}

/// The row of a target for which no obstacle was found.
fn what_was_not_read(target: &Target, dossier: &Dossier, has_a_workload: bool) -> Results {
    let parts = [
        ("workloads", dossier.workloads.is_unread()),
        ("Secrets", dossier.secrets.is_unread()),
        ("ConfigMaps", dossier.config_maps.is_unread()),
        ("nodes", dossier.nodes.is_unread()),
        ("PodDisruptionBudgets", dossier.budgets.is_unread()),
    ];
    match Vec::from_iter(parts.into_iter().filter(|(_, is_unread)| *is_unread).map(|(name, _)| name)) {
        unread if !unread.is_empty() => {
            Results::skipped(&target.name, Step::Restart, format!("{} could not be read", listed(&unread)))
        }
        _ if has_a_workload => {
            Results::passed(&target.name, Step::Restart, "nothing that was read keeps a new pod from starting")
        }
        _ => Results::default(),
    }
}

/// As it will be once a drain has begun.
fn cordoned(dossier: &Dossier, drained: &[String]) -> Dossier {
    let nodes = dossier.nodes.map(|node| {
        let mut node = node.clone();
        node.spec.unschedulable |= drained.contains(&node.metadata.name);
        Some(node)
    });
    Dossier { nodes, ..dossier.clone() }
}
