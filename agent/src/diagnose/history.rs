//! What is remembered about one network namespace: its recent changes and its habits.

use std::{
    collections::{HashMap, VecDeque},
    net::IpAddr,
    time::Duration,
};

use ipnet::IpNet;

use super::case::Habit;
use crate::model::{Cause, Change, Details, Evidence, Family, Moment, can_be_answered};

const MOST_CHANGES: usize = 256;
/// An older change is not offered as the reason.
const RECENT: Duration = Duration::from_secs(120);

/// For a change that may be a coincidence.
const JUST_BEFORE: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub struct History {
    changes: VecDeque<(Moment, Change)>,
    pub habits: HashMap<IpNet, Habit>,
}

/// Whether a change can affect the way to `address`.
pub fn touches(change: &Change, address: IpAddr) -> bool {
    match change {
        Change::Route { prefix, .. } => prefix.contains(&address),
        Change::Address { ip, .. } => Family::of(*ip) == Family::of(address),
        Change::Rule { family, .. } => *family == Family::of(address),
        Change::Link(_) | Change::Other => true,
    }
}

impl History {
    pub fn record(&mut self, change: Change, at: Moment) {
        if self.changes.len() == MOST_CHANGES {
            self.changes.pop_front();
        }
        self.changes.push_back((at, change));
    }

    pub fn changed_since(&self, moment: Moment, address: IpAddr) -> bool {
        let mut recent = self.changes.iter().rev().take_while(|(at, _)| *at >= moment);
        recent.any(|(_, change)| touches(change, address))
    }

    /// Adds to a verdict the latest change that can have brought its cause about.
    pub fn cite(&self, verdict: &mut Details, now: Moment) {
        let ends: Vec<_> = verdict.dst.iter().chain(&verdict.backend).map(|end| end.ip()).collect();
        let explains = |change: &Change, ago: Duration| match (verdict.cause(), change) {
            _ if !ends.iter().any(|end| touches(change, *end)) => false,
            (Cause::NoSourceAddress | Cause::NoRoute, Change::Address { ip, added: false }) => can_be_answered(*ip),
            (Cause::NoRoute, Change::Route { added, refusal, .. }) => *added == refusal.is_some(),
            (Cause::NoRoute, Change::Rule { .. }) => true,
            (Cause::LinkDown, Change::Link(link)) => {
                !link.works()
                    && verdict
                        .evidence
                        .iter()
                        .any(|fact| matches!(fact, Evidence::Link { dev, .. } if *dev == link.name))
            }
            // Packets that now take another way.
            (
                Cause::NeighbourUnreachable
                | Cause::SynUnanswered
                | Cause::IcmpUnreachable
                | Cause::PeerSilent
                | Cause::NoServiceRule,
                Change::Route { .. },
            ) => ago < JUST_BEFORE,
            _ => false,
        };
        let mut recent = self.changes.iter().rev().take_while(|(at, _)| now.since(*at) < RECENT);
        if let Some((at, change)) = recent.find(|(at, change)| explains(change, now.since(*at))) {
            let ago = now.since(*at);
            let when =
                if ago.as_secs() == 0 { format!("{} ms", ago.as_millis()) } else { format!("{} s", ago.as_secs()) };
            verdict.summary.push_str(&format!("; {change} {when} ago"));
            verdict.evidence.push(Evidence::Change { what: change.to_string(), ago_ms: ago.as_millis() as u64 });
        }
    }
}
