//! What the engine remembers, for every verdict to draw on.

mod backends;
mod directory;
mod history;
mod rate_limiter;
mod scope;
mod target_stats;
mod troubles;

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

pub use self::{
    backends::{Backend, CLOCK_SLACK, Contact, Loss},
    directory::{Absence, Directory, Protocol, Target},
    history::{Destination, History, touches},
    rate_limiter::{EventKey, FoldedCall, RateLimiter},
    scope::Scope,
    target_stats::{FailedWhile, Label, MOST_TARGETS, Naming, OVERFLOW, SHOWN_FOR, TargetStats},
    troubles::{EndedTroubles, FlowTrouble},
};
use crate::model::{Netns, Pid};

#[derive(Debug, Default)]
pub struct Memory {
    pub scope: Scope,
    pub histories: BTreeMap<Netns, History>,
    pub stats: TargetStats,
    pub limiter: RateLimiter,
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

    pub fn history(&mut self, netns: Netns) -> &mut History {
        self.histories.entry(netns).or_default()
    }
}
