//! What the engine knows at one moment. Only the engine changes it, and each of its parts may read it.

use std::{net::SocketAddr, sync::Arc};

use super::{Thresholds, history::Histories, open_calls::OpenCalls};
use crate::{
    diagnose::{
        advice::Adviser,
        lookup::{Origin, Path},
        targets::{Scope, Target},
    },
    model::{
        Finding, Moment, Pid, Process, ProcessName, ServiceRouting, Subject, TargetNames, WallTime, WebhookAddress,
        WebhookKind,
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
}

impl Known {
    /// `None` for a process of another cluster than the one whose objects are known.
    pub fn adviser(&self, process: Option<&ProcessName>) -> Option<Adviser<'_>> {
        let is_foreign =
            process.and_then(|name| self.scope.process(name.pid)).is_some_and(|it| !self.scope.is_named(it));
        (!is_foreign).then_some(Adviser {
            cluster: &self.scope.cluster,
            directory: &self.scope.directory,
            time: self.time,
        })
    }

    /// For a finding about a server of the first cluster.
    pub fn subject_of(&self, server: &WebhookAddress, backend: Option<SocketAddr>) -> Subject {
        let netns = self.scope.first_netns();
        let unlisted = || TargetNames {
            target: Some(self.scope.row_name(netns, server)),
            service: server.service().cloned(),
            ..TargetNames::default()
        };
        let names = self.scope.target_of_server(netns, server).map_or_else(unlisted, |target| target.names(backend));
        Subject { names, ..Subject::default() }
    }

    pub fn fit_to_pod(&self, finding: &mut Finding) {
        if let Some(adviser) = self.adviser(finding.subject.process.as_ref()) {
            adviser.fit_to_pod(finding);
        }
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
