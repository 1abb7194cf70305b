//! What is remembered about one network namespace: its recent changes, and how things were reached
//! while they worked.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use ipnet::IpNet;

use crate::model::{Change, Family, Moment, ServiceRouting};

const MOST_CHANGES: usize = 256;
/// An older change is not offered as the reason.
const RECENT: Duration = Duration::from_secs(120);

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

    /// The changes of the last two minutes, each with its age, newest first.
    pub fn recent(&self, now: Moment) -> impl Iterator<Item = (&Change, Duration)> {
        self.changes.iter().rev().map(move |(at, change)| (change, now.since(*at))).take_while(|(_, ago)| *ago < RECENT)
    }
}
