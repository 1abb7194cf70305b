//! Whether addresses, routes and links still lead to each range and target, with no traffic.

use std::{
    collections::{BTreeMap, HashSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use ipnet::IpNet;

use super::known::Known;
use crate::{
    diagnose::{
        causes,
        lookup::{Origin, Path},
    },
    model::{Cause, Change, Diagnosis, Event, Moment, Netns, Process, ProcessName, Recovery, ServiceRouting, Subject},
};

/// One command makes several changes, and the states between them mean nothing.
const SETTLE: Duration = Duration::from_millis(20);
/// Some things move routes with no notification, a sysctl for one.
const RECHECK: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Destination {
    Range(IpNet),
    Target { name: Arc<str>, address: SocketAddr },
}

#[derive(Debug)]
pub struct PathState {
    address: IpAddr,
    /// Its device when it last worked.
    device: Option<u32>,
    pub broken: Option<Box<Diagnosis>>,
    /// What last broke it, and when that was mended.
    pub restored: Option<(Cause, Moment)>,
}

/// A path to be looked up, and then given to [`Paths::checked`].
pub struct PathCheck {
    pub path: Path,
    to: Destination,
    process: ProcessName,
}

#[derive(Debug, Default)]
pub struct Paths {
    all: BTreeMap<(Netns, Destination), PathState>,
    is_checking: bool,
    due: Option<Moment>,
}

impl Paths {
    /// Each destination, with the diagnosis if its path is broken.
    pub fn all(&self) -> impl Iterator<Item = (Netns, &Destination, Option<&Diagnosis>)> {
        self.all.iter().map(|((netns, to), path)| (*netns, to, path.broken.as_deref()))
    }

    /// The paths of targets come before those of ranges.
    pub fn leading_to(&self, netns: Netns, address: SocketAddr) -> impl Iterator<Item = &PathState> {
        let leads_there = move |to: &Destination| match to {
            Destination::Range(range) => range.contains(&address.ip()),
            Destination::Target { address: own, .. } => *own == address,
        };
        self.all.iter().rev().filter(move |((own, to), _)| *own == netns && leads_there(to)).map(|(_, path)| path)
    }

    pub fn last_working_device(&self, netns: Netns, address: SocketAddr) -> Option<u32> {
        self.leading_to(netns, address).find_map(|path| path.device)
    }

    pub fn deadline(&self) -> Option<Moment> {
        self.due.filter(|_| !self.is_checking)
    }

    pub fn recheck_by(&mut self, moment: Moment) {
        self.due = Some(self.due.map_or(moment, |due| due.min(moment)));
    }

    pub fn changed(&mut self, netns: Netns, change: &Change, now: Moment) {
        if self.is_checking || self.all.iter().any(|((own, _), path)| *own == netns && change.touches(path.address)) {
            self.recheck_by(now + SETTLE);
        }
    }

    pub fn due_checks(&mut self, known: &Known) -> Option<Vec<PathCheck>> {
        self.deadline().filter(|due| *due <= known.now)?;
        self.is_checking = true;
        self.due = None;
        let mut checks = BTreeMap::new();
        for process in known.scope.processes() {
            for (to, mut path) in needed_paths(known, process) {
                let key = (process.netns, to.clone());
                path.earlier_device = self.all.get(&key).and_then(|earlier| earlier.device);
                checks.entry(key).or_insert(PathCheck { path, to, process: process.name() });
            }
        }
        Some(checks.into_values().collect())
    }

    pub fn checked(&mut self, checks: Vec<PathCheck>, known: &Known) -> Vec<Event> {
        let verdicts = Vec::from_iter(checks.iter().map(|check| causes::fault_in_path(&check.path)));
        let working = checks.iter().zip(&verdicts).filter(|(_, verdict)| verdict.is_none());
        let working: HashSet<_> = working.map(|(check, _)| (check.path.origin.netns, check.path.asked)).collect();
        let (mut earlier, mut events) = (std::mem::take(&mut self.all), Vec::new());
        for (PathCheck { path, to, process }, verdict) in checks.into_iter().zip(verdicts) {
            if known.scope.process(process.pid).is_none() {
                continue;
            }
            let key = (path.origin.netns, to);
            let works = |other| working.contains(&(path.origin.netns, other));
            let verdict = verdict.filter(|_| !path.target.as_ref().is_some_and(|target| target.has_a_spare(works)));
            let subject = || Subject { process: Some(process), ..path.subject() };
            let (was_broken, mut restored) =
                earlier.remove(&key).map_or((None, None), |it| (it.broken.map(|diagnosis| *diagnosis), it.restored));
            let broken = match (was_broken, verdict) {
                (Some(reported), Some(verdict)) if reported.cause == verdict.cause => Some(reported),
                (_, Some(verdict)) => {
                    let diagnosis = known.histories.explain(verdict, &path, known.now).about(subject());
                    events.push(Event::PathBroken(known.finding(diagnosis.clone())));
                    Some(diagnosis)
                }
                (Some(Diagnosis { cause, .. }), None) => {
                    restored = Some((cause, known.now));
                    let summary = format!("The path to {} works again", path.named(path.asked.ip()));
                    events.push(Event::PathRestored(Recovery { cause, timing: None, subject: subject(), summary }));
                    None
                }
                (None, None) => None,
            };
            let device = path.routed_hop().map(|hop| hop.link.index).or(path.earlier_device);
            self.all
                .insert(key, PathState { address: path.asked.ip(), device, broken: broken.map(Box::new), restored });
        }
        self.is_checking = false;
        if !self.all.is_empty() {
            self.recheck_by(known.now + RECHECK);
        }
        events
    }
}

/// The path to each range and each target's address that a process needs a route to.
fn needed_paths(Known { scope, histories, .. }: &Known, process: &Process) -> Vec<(Destination, Path)> {
    let (origin, mut paths) = (Origin::of(process, &scope.node), Vec::new());
    // Behind a tunnel, the host needs no way into the cluster.
    if !process.profile.egress.is_tunnel() {
        paths.extend(
            scope.ranges(process).into_iter().map(|range| (Destination::Range(range), origin.path_to_range(range))),
        );
    }
    for target in scope.directory.targets.iter().filter(|_| scope.is_named(process)) {
        for path in origin.paths_to_target(target, &process.profile) {
            paths.push((Destination::Target { name: target.name.clone(), address: path.asked }, path));
        }
    }
    // A socket load balancer needs no route to a ClusterIP.
    let is_balanced = |range| histories.routing(process.netns, range) == ServiceRouting::Balanced;
    paths.retain(|(_, path)| !scope.service_range(process, path.asked).is_some_and(is_balanced));
    paths
}
