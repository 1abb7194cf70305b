//! What is remembered of each network namespace: its recent changes, and how its service ranges are reached.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    net::IpAddr,
    time::Duration,
};

use ipnet::IpNet;

use crate::{
    diagnose::{
        causes::{self, Rule, Verdict},
        lookup::Path,
    },
    model::{Change, Evidence, Moment, Netns, ServiceRouting, Tracking},
};

const MOST_CHANGES: usize = 256;
/// An older change is not offered as the reason.
const RECENT: Duration = Duration::from_secs(120);

#[derive(Debug, Default)]
struct History {
    changes: VecDeque<(Moment, Change)>,
    routing: HashMap<IpNet, ServiceRouting>,
}

#[derive(Debug, Default)]
pub struct Histories(BTreeMap<Netns, History>);

impl Histories {
    pub fn record(&mut self, netns: Netns, change: Change, at: Moment) {
        let changes = &mut self.0.entry(netns).or_default().changes;
        if changes.len() == MOST_CHANGES {
            changes.pop_front();
        }
        changes.push_back((at, change));
    }

    pub fn retain(&mut self, is_in_use: impl Fn(Netns) -> bool) {
        self.0.retain(|netns, _| is_in_use(*netns));
    }

    fn newest_first(&self, netns: Netns) -> impl Iterator<Item = &(Moment, Change)> {
        self.0.get(&netns).into_iter().flat_map(|history| history.changes.iter().rev())
    }

    pub fn changed_since(&self, netns: Netns, moment: Moment, address: IpAddr) -> bool {
        self.newest_first(netns).take_while(|(at, _)| *at >= moment).any(|(_, change)| change.touches(address))
    }

    /// Whether a route of its own, and no default one, has been added for an address.
    pub fn has_new_route(&self, netns: Netns, address: IpAddr, since: Moment) -> bool {
        let mut changes = self.newest_first(netns).take_while(|(at, _)| *at > since);
        let latest = changes.find_map(|(_, change)| match change {
            Change::Route { prefix, added, refusal, .. } if prefix.contains(&address) && prefix.prefix_len() > 0 => {
                Some(*added && refusal.is_none())
            }
            _ => None,
        });
        latest == Some(true)
    }

    /// The name of the tunnel device that changed last, if it is down or gone.
    pub fn lost_tunnel(&self, netns: Netns) -> Option<String> {
        let latest = self.newest_first(netns).find_map(|(_, change)| match change {
            Change::Link(link) if link.is_overlay() => Some(link),
            _ => None,
        });
        // Loading the IPIP module makes a device in each namespace, which is down and has never been up.
        latest.filter(|link| !link.up && link.name != "tunl0").map(|link| link.name.clone())
    }

    /// Adds the latest change on a path that can have brought the verdict about, if there is one.
    pub fn explain(&self, verdict: Verdict, path: &Path, now: Moment) -> Verdict {
        let (Rule::Path(_, trigger) | Rule::Failure(_, trigger)) = causes::definition(verdict.cause).rule else {
            return verdict;
        };
        let aged = self.newest_first(path.origin.netns).map(|(at, change)| (change, now.since(*at)));
        let found = aged.take_while(|(_, ago)| *ago < RECENT).find(|(change, ago)| {
            (change.touches(path.asked.ip()) || change.touches(path.far_end().ip()))
                && trigger.fits(change, *ago, &verdict.evidence)
        });
        verdict.with(
            found.map(|(change, ago)| Evidence::Change { what: change.to_string(), ago_ms: ago.as_millis() as u64 }),
        )
    }

    pub fn routing(&self, netns: Netns, range: IpNet) -> ServiceRouting {
        self.0.get(&netns).and_then(|history| history.routing.get(&range)).copied().unwrap_or_default()
    }

    /// Learns from a connection that works. One that `is_new`, and still open, is sure to have a
    /// conntrack entry if this host tracks anything.
    pub fn learn_routing(&mut self, range: IpNet, path: &Path, is_new: bool) {
        let routing = match path.facts.tracking {
            _ if path.peer != path.asked => ServiceRouting::Balanced,
            Tracking::Entry(entry) if entry.backend == path.asked => ServiceRouting::Routed,
            Tracking::Entry(_) => ServiceRouting::Translated,
            Tracking::Absent if is_new => match self.routing(path.origin.netns, range) {
                // The entry may just have been flushed, so one such connection only raises a doubt.
                ServiceRouting::Translated => ServiceRouting::Unknown,
                _ => ServiceRouting::Routed,
            },
            Tracking::Absent | Tracking::Unknown => return,
        };
        self.0.entry(path.origin.netns).or_default().routing.insert(range, routing);
    }
}
