//! What the engine knows at one moment. Only the engine changes it, and each of its parts may read it.

use std::{net::SocketAddr, sync::Arc};

use super::{
    cluster_changes::ClusterChanges, history::Histories, inquiries::Inquiries, messages::Thresholds,
    open_calls::OpenCalls, slow_answers::SlowAnswers,
};
use crate::{
    diagnose::{
        advice::Adviser,
        causes::breaks_calls,
        lookup::{Origin, Path},
        root_causes::{Background, ChangeKind},
        targets::{Scope, Target},
    },
    model::{
        Cause, ClusterFlags, Diagnosis, Dossier, Evidence, Finding, Moment, Pid, Process, ProcessName, ServiceRouting,
        WallTime, WayOut, WebhookKind,
    },
};

#[derive(Debug, Default)]
pub struct Known {
    pub now: Moment,
    /// What the wall clock shows then.
    pub time: WallTime,
    pub thresholds: Thresholds,
    pub scope: Scope,
    pub histories: Histories,
    pub calls: OpenCalls,
    pub cluster_changes: ClusterChanges,
    pub inquiries: Inquiries,
    pub slow_answers: SlowAnswers,
    pub cluster_flags: ClusterFlags,
}

impl Known {
    /// `None` for a process of another cluster than the one whose objects are known.
    pub fn adviser(&self, process: Option<&ProcessName>) -> Option<Adviser<'_>> {
        let Self { scope, time, cluster_flags, .. } = self;
        let is_foreign = process.and_then(|name| scope.process(name.pid)).is_some_and(|it| !scope.is_named(it));
        (!is_foreign).then_some(Adviser {
            cluster: &scope.cluster,
            directory: &scope.directory,
            time: *time,
            cluster_flags,
        })
    }

    pub fn fit_to_pod(&self, diagnosis: Diagnosis) -> Diagnosis {
        match self.adviser(diagnosis.subject.process.as_ref()) {
            Some(adviser) => adviser.fit_to_pod(diagnosis),
            None => diagnosis,
        }
    }

    /// Only a diagnosis that someone may read gets this, and not the thousands that are folded.
    pub fn finding(&self, diagnosis: Diagnosis) -> Finding {
        let Some(adviser) = self.adviser(diagnosis.subject.process.as_ref()) else {
            return Finding::new(diagnosis, WayOut::default(), ClusterFlags::default());
        };
        // It warns that calls go to a proxy, which may pass them on.
        if diagnosis.cause == Cause::ProxyIntercepts && diagnosis.timing.is_none() {
            return adviser.warning(diagnosis);
        }
        let can_fail_calls = breaks_calls(diagnosis.cause) || diagnosis.cause == Cause::ProxyIntercepts;
        let Some(target) = adviser.target(&diagnosis).filter(|_| can_fail_calls) else {
            return adviser.finding(diagnosis);
        };
        let changes = self.cluster_changes.recent(&target.server, self.now, self.time);
        let ago_ms = |time: WallTime| self.time.since(time).as_millis() as u64;
        let causing = changes.iter().filter(|change| change.kind != ChangeKind::Loosened);
        let slow = self.slow_answers.since(&target.server).map(|at| Evidence::ClusterChange {
            what: format!("the latency of {} rose to over 70% of its timeout", target.name),
            ago_ms: self.now.since(at).as_millis() as u64,
        });
        let diagnosis = diagnosis.with(
            causing.map(|it| Evidence::ClusterChange { what: it.what.clone(), ago_ms: ago_ms(it.time) }).chain(slow),
        );
        let unread = Dossier::default();
        let (dossier, began) = self.inquiries.dossier(&target.name).unwrap_or((&unread, self.time));
        let apiserver =
            self.scope.processes().find(|process| self.scope.is_named(process)).map(|process| &process.profile);
        let background =
            Background { dossier, now: self.time, began: Some(began), changes, apiserver, master: self.master() };
        adviser.finding(adviser.with_root_cause(diagnosis, &background))
    }

    /// This host's name, unless this is a monitor.
    pub fn master(&self) -> Option<&str> {
        self.scope.processes().next().map(|_| &*self.scope.node)
    }

    pub fn target(&self, pid: Pid, address: SocketAddr) -> Option<&Arc<Target>> {
        self.scope.target(self.scope.process(pid)?, address)
    }

    /// All that is known of a process's way to an address, before any look-up.
    pub fn path(&self, process: &Process, address: SocketAddr) -> Path {
        let range = self.scope.service_range(process, address);
        // A pod's packets are translated on its host, out of sight of its own namespace.
        let is_in_a_pod = process.profile.is_tunnel_agent && process.netns != self.scope.home;
        let routing =
            |range| if is_in_a_pod { ServiceRouting::Routed } else { self.histories.routing(process.netns, range) };
        Path {
            target: self.scope.target(process, address).cloned(),
            routing: range.map(routing),
            ..Origin::of(process, &self.scope.node).path_to(address)
        }
    }

    /// An address with no name is taken for an admission webhook's.
    pub fn sees_calls_to(&self, pid: Pid, address: SocketAddr) -> bool {
        match self.target(pid, address) {
            Some(target) => target.webhooks.iter().all(|webhook| self.calls.sees(pid, webhook.kind)),
            None => self.calls.sees(pid, WebhookKind::Validating),
        }
    }

    /// Whether a call that may have gone to an address has just reached its timeout.
    pub fn is_giving_up_on(&self, process: &Process, address: SocketAddr, at: Moment) -> bool {
        let mut addresses = self.calls.running_out(process.pid, at).map(|it| self.scope.addresses_of(process, it));
        addresses.any(|own| own.is_empty() || own.contains(&address))
    }

    /// Whether the uprobes show that no call to an address's target has been answered since some time.
    pub fn shows_no_answer(&self, pid: Pid, address: SocketAddr, since: Moment) -> bool {
        let is_silent = |target: &Arc<Target>| self.calls.last_answer(pid, &target.server) < Some(since);
        self.sees_calls_to(pid, address) && self.target(pid, address).is_some_and(is_silent)
    }

    /// Whether the uprobes show that a write to a webhook awaits no answer.
    pub fn shows_no_call(&self, pid: Pid, address: SocketAddr, written: Moment) -> bool {
        self.calls.rules_out(pid, written)
            && self.sees_calls_to(pid, address)
            && self.scope.process(pid).is_some_and(|process| self.scope.is_claimed(process, address))
    }
}
