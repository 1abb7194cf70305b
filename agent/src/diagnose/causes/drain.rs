//! Where a webhook's replicas are, what its budget allows, and what a drain would do to it.

use std::collections::BTreeSet;

use serde_json::json;

use super::{Definition, Rule, Verdict};
use crate::{diagnose::targets::Target, model::*};

pub const BLOCKS_DRAIN: Definition = Definition {
    hop: None,
    rule: Rule::Risk,
    meaning: "The webhook's PodDisruptionBudget never allows an eviction, so a drain of its node does not end. With \
              `check --drain`, it also means that the drain would wait for a replacement that cannot start.",
    confirm: "`kubectl -n NAMESPACE get poddisruptionbudgets` shows no allowed disruption while all pods are ready.",
    fix: "Run one more replica than the budget keeps, on another node.",
};

pub const DRAIN_CAUSES_OUTAGE: Definition = Definition {
    hop: None,
    rule: Rule::Risk,
    meaning: "All of the webhook's ready pods are on the nodes of `check --drain`, and no PodDisruptionBudget keeps one. Its \
              calls would fail until a new pod is ready.",
    confirm: "`kubectl -n NAMESPACE get pods -o wide` shows their nodes.",
    fix: "Cordon the nodes, restart the webhook so that it moves, and drain them then. For good, spread two replicas over \
          nodes, with a PodDisruptionBudget.",
};

/// A target with its one workload, and the budgets that cover that.
pub struct Placement<'a> {
    target: &'a Target,
    workload: &'a Workload,
    /// `None` if they could not be read.
    budgets: Option<Vec<&'a Budget>>,
}

impl<'a> Placement<'a> {
    /// `None` for a DaemonSet, whose pods no drain evicts.
    pub fn of(target: &'a Target, dossier: &'a Dossier) -> Option<Self> {
        let is_its_own = |workload: &&Workload| workload.makes_pods_for(&target.selector);
        let [workload] = Vec::from_iter(dossier.workloads.items().iter().filter(is_its_own))[..] else { return None };
        let covers = |budget: &&Budget| {
            budget.spec.selector.as_ref().is_some_and(|it| it.selects(&workload.spec.template.metadata.labels))
        };
        let budgets = dossier.budgets.is_whole().then(|| dossier.budgets.items().iter().filter(covers).collect());
        (workload.kind != WorkloadKind::DaemonSet).then_some(Self { target, workload, budgets })
    }

    /// The budget that keeps the most pods, with their number.
    fn strictest_budget(&self) -> Option<(&'a Budget, u32)> {
        let replicas = self.workload.spec.replicas?;
        let kept = self.budgets.iter().flatten().map(|budget| (*budget, budget.spec.pods_kept_of(replicas)));
        kept.filter(|(_, kept)| *kept > 0).max_by_key(|(budget, kept)| (*kept, budget.name()))
    }

    /// Those of its ready endpoints. `None` unless each is known.
    fn nodes(&self) -> Option<BTreeSet<&'a str>> {
        let nodes = self.target.preferred().map(|address| self.target.endpoint(address)?.node.as_deref());
        nodes.collect::<Option<BTreeSet<_>>>().filter(|nodes| !nodes.is_empty())
    }

    pub fn budget_allows_no_eviction(&self) -> Option<Verdict> {
        let (replicas, (budget, kept)) =
            (self.workload.spec.replicas.filter(|count| *count > 0)?, self.strictest_budget()?);
        let summary = format!(
            "The PodDisruptionBudget {} keeps {kept} of the {replicas} pods of {}, so no drain of their nodes can end",
            budget.name(),
            self.workload.title()
        );
        let allow_one = json!({"spec": {"minAvailable": null, "maxUnavailable": 1}});
        let allow_one =
            self.target.kubectl("patch poddisruptionbudget").arg(budget.name()).args("--type=merge -p").arg(allow_one);
        let fix = match replicas {
            1 => fix!["Run a second replica: ", self.scale_to_two(), ". Then let one go at a time: ", allow_one],
            _ => fix!["Let one go at a time: ", allow_one],
        };
        (kept >= replicas).then(|| Verdict::new(Cause::BlocksDrain, summary, fix))
    }

    fn scale_to_two(&self) -> Command {
        self.target.kubectl("scale").arg(self.workload.reference()).arg("--replicas=2")
    }

    /// For files, which have no endpoints to count.
    pub fn has_one_replica(&self) -> Option<Verdict> {
        let is_alone =
            self.target.endpoints.is_none() && self.workload.spec.replicas == Some(1) && self.target.fails_closed();
        let summary = format!(
            "{} has one replica, and {} fails closed, so requests are rejected whenever that pod is down",
            self.workload.title(),
            self.target.name
        );
        is_alone.then(|| {
            Verdict::new(
                Cause::SingleReplica,
                summary,
                "Run a second replica on another node, with a PodDisruptionBudget",
            )
        })
    }

    pub fn has_one_node(&self) -> Option<Verdict> {
        let [node] = Vec::from_iter(self.nodes()?)[..] else { return None };
        let count = self.target.preferred().count();
        let is_unguarded = self.budgets.is_some() && self.strictest_budget().is_none();
        let summary = format!(
            "All {count} ready pods of {} are on the node {node}, with no PodDisruptionBudget, so one drain takes them all",
            self.target.name
        );
        let fix = "Spread its replicas over nodes with a topologySpreadConstraint, and give them a PodDisruptionBudget";
        (count > 1 && is_unguarded && self.target.fails_closed())
            .then(|| Verdict::new(Cause::SingleReplica, summary, fix))
    }

    /// `obstacle` is why no replacement could start once those nodes are cordoned.
    pub fn after_a_drain(&self, drained: &[String], obstacle: Option<&RootCause>) -> DrainOutcome {
        let Some(nodes) = self.nodes() else { return DrainOutcome::Untold("the nodes of its pods are not known") };
        if let Some(spared) = nodes.iter().find(|node| !drained.iter().any(|own| own == *node)) {
            return DrainOutcome::Survives(format!("a pod on {spared} goes on serving"));
        }
        let obstacle = obstacle.map(|found| match found.rule {
            RootRule::NodeCordoned => "No other node is open to its pods",
            _ => &found.summary,
        });
        let (name, on) = (&self.target.name, listed(&Vec::from_iter(nodes.iter())));
        match (self.budgets.is_some(), self.strictest_budget(), obstacle) {
            (false, ..) => DrainOutcome::Untold("its PodDisruptionBudgets cannot be read"),
            (_, Some((budget, _)), None) => DrainOutcome::Survives(format!(
                "the PodDisruptionBudget {} keeps a pod until another is ready",
                budget.name()
            )),
            (_, Some((budget, _)), Some(obstacle)) => DrainOutcome::Hangs(Verdict::new(
                Cause::BlocksDrain,
                format!(
                    "A drain of {on} would not end: the PodDisruptionBudget {} waits for a replacement that cannot start. {obstacle}",
                    budget.name()
                ),
                "Make room for a new pod on another node first",
            )),
            (_, None, _) => {
                let move_it = self.target.kubectl("rollout restart").arg(self.workload.reference());
                let cordon = nodes.iter().fold(Command::kubectl("cordon"), Command::arg);
                let steps = fix![
                    "Keep new pods off it: ",
                    cordon,
                    ". Move the webhook, and drain once that is done: ",
                    move_it
                ];
                let (afterwards, fix) = match (obstacle, self.target.blocking_own_pods.first()) {
                    (Some(obstacle), _) => (
                        format!("No replacement could start. {obstacle}"),
                        fix!["Make room for a new pod on another node first. ", steps],
                    ),
                    (None, Some(webhook)) => (
                        format!("No replacement could be created, since {} fails closed on its own pods", webhook.name),
                        steps,
                    ),
                    (None, None) => ("Its calls would fail until a replacement is ready".into(), steps),
                };
                let summary = format!(
                    "A drain of {on} would evict every ready pod of {name}, and no PodDisruptionBudget keeps one. {afterwards}"
                );
                DrainOutcome::Outage(Verdict::new(Cause::DrainCausesOutage, summary, fix))
            }
        }
    }
}

pub enum DrainOutcome {
    /// With how.
    Survives(String),
    Hangs(Verdict),
    Outage(Verdict),
    /// With why.
    Untold(&'static str),
}
