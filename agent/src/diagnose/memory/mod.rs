//! What the engine remembers, for every verdict to draw on.

mod backends;
mod directory;
mod history;
mod last_minute;
mod open_calls;
mod rate_limiter;
mod scope;
mod target_stats;
mod troubles;

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

pub use self::{
    backends::{Backend, CLOCK_SLACK, Contact, Loss},
    directory::{Absence, Directory, Target},
    history::{Destination, History, touches},
    last_minute::LastMinute,
    open_calls::OpenCalls,
    rate_limiter::{EventKey, Flush, FoldedCall, RateLimiter},
    scope::Scope,
    target_stats::{FailedWhile, Label, MOST_TARGETS, Naming, OVERFLOW, SHOWN_FOR, TargetStats},
    troubles::{EndedTroubles, FlowTrouble},
};
use crate::model::{Moment, Netns, Pid, WebhookKind};

#[derive(Debug, Default)]
pub struct Memory {
    pub scope: Scope,
    pub histories: BTreeMap<Netns, History>,
    pub stats: TargetStats,
    pub limiter: RateLimiter,
    pub open_calls: OpenCalls,
    pub troubles: EndedTroubles,
}

impl Memory {
    /// `None` for a destination that is not watched.
    pub fn label(&mut self, pid: Pid, address: SocketAddr) -> Option<Label> {
        let process = self.scope.process(pid).filter(|process| self.scope.covers(process, address))?;
        Some(self.stats.label(process.netns, self.scope.target(process, address).map(|target| &target.name), address))
    }

    pub fn target(&self, pid: Pid, address: SocketAddr) -> Option<&Arc<Target>> {
        self.scope.target(self.scope.process(pid)?, address)
    }

    /// Whether the uprobes show that a write to a webhook awaits no answer.
    pub fn shows_no_call(&self, pid: Pid, address: SocketAddr, written: Moment) -> bool {
        let is_a_webhook = || self.scope.process(pid).is_some_and(|process| self.scope.is_claimed(process, address));
        self.open_calls.rule_out(pid, written) && self.sees_calls_to(pid, address) && is_a_webhook()
    }

    /// An address with no name is taken for an admission webhook's.
    pub fn sees_calls_to(&self, pid: Pid, address: SocketAddr) -> bool {
        let is_seen = |kind| self.open_calls.sees(pid, kind);
        self.target(pid, address).map_or(is_seen(WebhookKind::Validating), |target| {
            target.webhooks.iter().all(|webhook| is_seen(webhook.kind))
        })
    }

    pub fn history(&mut self, netns: Netns) -> &mut History {
        self.histories.entry(netns).or_default()
    }
}
