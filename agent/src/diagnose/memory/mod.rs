//! What the engine remembers, for every verdict to draw on.

mod directory;
mod history;
mod rate_limiter;
mod scope;
mod target_stats;

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

pub use self::{
    directory::{Absence, Directory, Protocol, Target},
    history::{Destination, History, touches},
    rate_limiter::{EventKey, RateLimiter},
    scope::Scope,
    target_stats::{Label, MOST_TARGETS, TargetStats},
};
use crate::model::{Netns, Pid};

#[derive(Debug, Default)]
pub struct Memory {
    pub scope: Scope,
    pub histories: BTreeMap<Netns, History>,
    pub stats: TargetStats,
    pub limiter: RateLimiter,
}

impl Memory {
    /// `None` for a destination that is not watched.
    pub fn label(&mut self, pid: Pid, address: SocketAddr) -> Option<Label> {
        let process = self.scope.process(pid).filter(|process| self.scope.covers(process, address))?;
        Some(self.stats.label(self.scope.target(process, address).map(|target| &target.name), address))
    }

    pub fn target(&self, pid: Pid, address: SocketAddr) -> Option<&Arc<Target>> {
        self.scope.target(self.scope.process(pid)?, address)
    }

    pub fn history(&mut self, netns: Netns) -> &mut History {
        self.histories.entry(netns).or_default()
    }
}
