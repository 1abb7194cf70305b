//! What is remembered about one network namespace: its recent changes, and how things were reached
//! while they worked.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use ipnet::IpNet;

use crate::model::{Cause, Change, Evidence, Family, Moment, ServiceRouting, can_be_answered};

const MOST_CHANGES: usize = 256;
/// An older change is not offered as the reason.
const RECENT: Duration = Duration::from_secs(120);

/// A route change that may be a coincidence is offered only if it is this recent.
const JUST_BEFORE: Duration = Duration::from_secs(10);

/// Something that the agent checks the way to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Destination {
    Range(IpNet),
    Target { name: Arc<str>, address: SocketAddr },
}

#[derive(Debug, Default)]
pub struct History {
    changes: VecDeque<(Moment, Change)>,
    pub service_routing: HashMap<IpNet, ServiceRouting>,
    /// The device of each path when it last worked.
    pub devices: BTreeMap<Destination, u32>,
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

    /// The device that the way to `address` used while it worked.
    pub fn device(&self, address: SocketAddr) -> Option<u32> {
        let leads_there = |to: &Destination| match to {
            Destination::Range(range) => range.contains(&address.ip()),
            Destination::Target { address: own, .. } => *own == address,
        };
        self.devices.iter().rev().find(|(to, _)| leads_there(to)).map(|(_, device)| *device)
    }

    /// The latest change on the way to `ends` that can have brought a cause about.
    pub fn change_behind(
        &self,
        cause: Cause,
        evidence: &[Evidence],
        ends: [IpAddr; 2],
        now: Moment,
    ) -> Option<Evidence> {
        let explains = |change: &Change, ago: Duration| match (cause, change) {
            _ if !ends.iter().any(|end| touches(change, *end)) => false,
            (Cause::NoSourceAddress | Cause::NoRoute, Change::Address { ip, added: false }) => can_be_answered(*ip),
            (Cause::NoRoute, Change::Route { added, refusal, .. }) => *added == refusal.is_some(),
            (Cause::NoRoute, Change::Rule { .. }) => true,
            (Cause::LinkDown, Change::Link(link)) => {
                !link.works()
                    && evidence.iter().any(|fact| matches!(fact, Evidence::Link { dev, .. } if *dev == link.name))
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
        let (at, change) = recent.find(|(at, change)| explains(change, now.since(*at)))?;
        Some(Evidence::Change { what: change.to_string(), ago_ms: now.since(*at).as_millis() as u64 })
    }
}
