//! What the engine knows at one moment. Only the engine changes it, and each of its parts may read it.

use std::{net::SocketAddr, sync::Arc};

use super::{Thresholds, history::Histories, open_calls::OpenCalls};
use crate::diagnose::{
    lookup::{Origin, Path},
    targets::{Scope, Target},
};
use crate::model::{Moment, Pid, Process, ServiceRouting, WebhookKind};

#[derive(Debug, Default)]
pub struct Known {
    pub now: Moment,
    pub thresholds: Thresholds,
    pub scope: Scope,
    pub histories: Histories,
    pub calls: OpenCalls,
}

impl Known {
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
        let mut addresses =
            self.calls.running_out(process.pid, at).into_iter().map(|it| self.scope.addresses_of(process, it));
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
