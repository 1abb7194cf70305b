//! Aggregated APIs by the apiserver's own test of them, which needs no call and no uprobe.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::{flows::Flows, known::Known};
use crate::diagnose::{
    causes::availability,
    targets::{Scope, Target},
};
use crate::model::{CallError, Cause, Diagnosis, Egress, ErrorKind, Moment, Process, RISK_GRACE, WebhookAddress};

/// The apiserver tests an API at least twice a minute, so a flow that failed this lately was such a test.
const FAULT_EXPLAINS_FOR: Duration = Duration::from_secs(35);
/// The verdict on an API that stays down is made again this often, since its flows may say more by then.
const JUDGE_AGAIN: Duration = Duration::from_secs(10);

/// When each target that is unavailable is next judged.
#[derive(Debug, Default)]
pub struct UnavailableTargets(BTreeMap<WebhookAddress, Moment>);

impl UnavailableTargets {
    /// Returns the targets that are available.
    pub fn reassess(&mut self, scope: &Scope, now: Moment) -> Vec<Arc<Target>> {
        let unavailable = scope.directory.targets.iter().filter(|target| target.unavailable.is_some());
        let due = |target: &Target| self.0.get(&target.server).copied().unwrap_or(now + RISK_GRACE);
        self.0 = unavailable.map(|target| (target.server.clone(), due(target))).collect();
        scope.directory.targets.iter().filter(|target| target.is_available).cloned().collect()
    }

    pub fn deadline(&self) -> Option<Moment> {
        self.0.values().copied().min()
    }

    pub fn due_diagnoses(&mut self, flows: &Flows, known: &Known) -> Vec<(Arc<Target>, Diagnosis)> {
        let due = self.0.iter_mut().filter(|(_, due)| **due <= known.now);
        let judge = |(server, due): (&WebhookAddress, &mut Moment)| {
            *due = known.now + JUDGE_AGAIN;
            let target = known.scope.directory.of_server(server)?;
            Some((target.clone(), diagnosis(target, flows, known)?))
        };
        due.filter_map(judge).collect()
    }
}

/// Why a target's API is unavailable. `None` unless the apiserver says that it is.
pub fn diagnosis(target: &Target, flows: &Flows, known: &Known) -> Option<Diagnosis> {
    let process = known.scope.processes().find(|process| known.scope.is_named(process));
    let by_the_cluster = availability::diagnosis(target, process.map_or(Egress::Direct, |it| it.profile.egress))?;
    let by_the_cluster = known.fit_to_pod(by_the_cluster);
    let is_a_network_error =
        |error: &CallError| error.kind.is_timeout() || matches!(error.kind, ErrorKind::Dial { .. });
    let by_a_flow = process
        .filter(|_| {
            !target.is_unusable() && target.unavailable.as_ref().is_some_and(|api| is_a_network_error(&api.error))
        })
        .and_then(|process| latest_fault(process, target, flows, known));
    Some(by_a_flow.map_or(by_the_cluster, |diagnosis| availability::with_reason(diagnosis, target)))
}

/// The verdict on the latest connection to a target that has failed or stalled.
pub fn latest_fault(process: &Process, target: &Target, flows: &Flows, known: &Known) -> Option<Diagnosis> {
    let addresses = known.scope.addresses_of(process, &target.server);
    let is_recent = |until: Option<Moment>| until.is_none_or(|until| known.now.since(until) < FAULT_EXPLAINS_FOR);
    let faults = flows.ended_faults(process.pid).cloned().chain(flows.stalls(process.pid));
    let own = faults.filter(|fault| addresses.contains(&fault.asked) && is_recent(fault.until));
    own.filter(|fault| fault.diagnosis.cause != Cause::Unknown).last().map(|fault| fault.own_diagnosis())
}
