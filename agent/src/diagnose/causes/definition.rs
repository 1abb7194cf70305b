//! All that must be said of a cause. Each has one `Definition`, beside the code that words its verdicts.

use std::time::Duration;

use super::Verdict;
use crate::{
    diagnose::lookup::{Failure, Path},
    model::{Change, Evidence, Hop, can_be_answered},
};

/// A route change that may be a coincidence is cited only if it is this recent.
const JUST_BEFORE: Duration = Duration::from_secs(10);

pub struct Definition {
    /// Where on the path the call stops, for the diagram and for `trace`.
    pub hop: Option<Hop>,
    pub rule: Rule,
    /// These three are its page in `explain` and in the runbook.
    pub meaning: &'static str,
    pub confirm: &'static str,
    pub fix: &'static str,
}

/// How a cause is recognised.
#[derive(Clone, Copy)]
pub enum Rule {
    /// From addresses, routes and links alone, so it shows with no traffic too.
    Path(fn(&Path) -> Option<Verdict>, Trigger),
    /// From a connection that has failed or stalled.
    Failure(fn(&Failure, &Path) -> Option<Verdict>, Trigger),
    /// The apiserver's error, a handshake or the cluster's objects say outright that calls fail.
    Reported,
    /// From configuration. Calls may still work.
    Risk,
}

/// The kind of change to this host's network that can bring a cause about. A verdict cites the latest.
#[derive(Clone, Copy)]
pub enum Trigger {
    Nothing,
    LostAddress,
    LostRoute,
    LinkChange,
    /// Packets now take another way.
    MovedRoute,
}

impl Trigger {
    pub fn fits(self, change: &Change, ago: Duration, evidence: &[Evidence]) -> bool {
        match (self, change) {
            (Self::LostAddress | Self::LostRoute, Change::Address { ip, added: false }) => can_be_answered(*ip),
            (Self::LostRoute, Change::Route { added, refusal, .. }) => *added == refusal.is_some(),
            (Self::LostRoute, Change::Rule { .. }) => true,
            (Self::LostRoute, Change::Link(link)) => link.is_overlay() && !link.up,
            (Self::LinkChange, Change::Link(link)) => {
                let is_that_link = |fact: &Evidence| matches!(fact, Evidence::Link { dev, .. } if *dev == link.name);
                !link.works() && evidence.iter().any(is_that_link)
            }
            (Self::MovedRoute, Change::Route { .. }) => ago < JUST_BEFORE,
            _ => false,
        }
    }
}
