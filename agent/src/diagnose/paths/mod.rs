//! Whether addresses, routes and links still lead to each range and target, with no traffic.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use super::{
    causes::{self, Case},
    context::Context,
    look_ups::Purpose,
    memory::{Destination, Memory, touches},
};
use crate::model::{
    Change, Egress, Event, Finding, Moment, Netns, Process, ProcessName, Recovery, ServiceRouting, Subject, Symptom,
};

/// One command makes several changes, and the states between them mean nothing.
const SETTLE: Duration = Duration::from_millis(20);
/// Some things move routes with no notification, a sysctl for one.
const RECHECK: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct PathKey {
    netns: Netns,
    to: Destination,
}

#[derive(Debug)]
struct PathState {
    address: IpAddr,
    broken: Option<Finding>,
}

#[derive(Debug, Default)]
pub struct Paths {
    all: BTreeMap<PathKey, PathState>,
    /// The paths whose cases are being looked up, in the same order.
    checking: Option<Vec<(PathKey, ProcessName)>>,
    due: Option<Moment>,
}

impl Paths {
    /// Each destination, with the finding if its path is broken.
    pub fn all(&self) -> impl Iterator<Item = (Netns, &Destination, Option<&Finding>)> {
        self.all.iter().map(|(key, path)| (key.netns, &key.to, path.broken.as_ref()))
    }

    pub fn deadline(&self) -> Option<Moment> {
        self.due.filter(|_| self.checking.is_none())
    }

    pub fn recheck_by(&mut self, moment: Moment) {
        self.due = Some(self.due.map_or(moment, |due| due.min(moment)));
    }

    pub fn changed(&mut self, netns: Netns, change: &Change, now: Moment) {
        if self.checking.is_some()
            || self.all.iter().any(|(key, path)| key.netns == netns && touches(change, path.address))
        {
            self.recheck_by(now + SETTLE);
        }
    }

    pub fn on_deadline(&mut self, context: &mut Context) {
        if self.deadline().is_none_or(|due| due > context.now) {
            return;
        }
        let mut paths = BTreeMap::new();
        for process in context.memory.scope.processes() {
            for (to, case) in cases(&context.memory, process) {
                paths.entry(PathKey { netns: process.netns, to }).or_insert((process.name(), case));
            }
        }
        let (keys, cases) = paths.into_iter().map(|(key, (process, case))| ((key, process), case)).unzip();
        (self.checking, self.due) = (Some(keys), None);
        context.look_up(Purpose::Paths, cases);
    }

    pub fn looked_up(&mut self, cases: Vec<Case>, context: &mut Context) {
        let (mut earlier, now) = (std::mem::take(&mut self.all), context.now);
        let verdicts: Vec<_> = cases.iter().map(causes::fault_in).collect();
        let working = cases.iter().zip(&verdicts).filter(|(_, verdict)| verdict.is_none());
        let working: std::collections::HashSet<_> = working.map(|(case, _)| (case.netns, case.asked)).collect();
        for (((key, process), case), verdict) in self.checking.take().into_iter().flatten().zip(&cases).zip(verdicts) {
            if context.memory.scope.process(process.pid).is_none() {
                continue;
            }
            // Go tries each address of a name, so one that works is enough.
            let mut spares = case.target.iter().flat_map(|target| &target.resolved);
            let verdict = verdict.filter(|_| !spares.any(|other| working.contains(&(case.netns, *other))));
            let subject = || Subject { process: Some(process), ..case.subject() };
            let history = context.memory.history(key.netns);
            history.devices.extend(case.way_out().map(|hop| (key.to.clone(), hop.link.index)));
            let broken = match (earlier.remove(&key).and_then(|path| path.broken), verdict) {
                (Some(known), Some(verdict)) if known.cause == verdict.cause => Some(known),
                (_, Some(verdict)) => {
                    let finding = verdict.with_change(case, history, now).about(subject());
                    context.emit(Event::PathBroken(finding.clone()));
                    Some(finding)
                }
                (Some(known), None) => {
                    let summary = format!("The path to {} works again", case.named(case.asked.ip()));
                    context.emit(Event::PathRestored(Recovery {
                        cause: known.cause,
                        timing: None,
                        subject: subject(),
                        summary,
                    }));
                    None
                }
                (None, None) => None,
            };
            self.all.insert(key, PathState { address: case.asked.ip(), broken });
        }
        for gone in earlier.keys() {
            context.memory.histories.entry(gone.netns).and_modify(|history| _ = history.devices.remove(&gone.to));
        }
        if !self.all.is_empty() {
            self.recheck_by(now + RECHECK);
        }
    }
}

/// A case for each range and each target's address that a process needs a route to.
fn cases(memory: &Memory, process: &Process) -> Vec<(Destination, Case)> {
    let (scope, netns, history) = (&memory.scope, process.netns, memory.histories.get(&process.netns));
    // Behind a tunnel, the host needs no way into the cluster.
    let ranges = scope.ranges(process).into_iter().filter(|_| process.profile.egress != Egress::Tunnel);
    let ranges = ranges.map(|range| (Destination::Range(range), Case::of_range(netns, Symptom::Untried, range)));
    let targets = scope.directory.targets.iter().filter(|_| scope.is_named(process)).flat_map(|target| {
        target.dialled(&process.profile).into_iter().map(move |address| {
            let cluster_ip = target.cluster_ip_for(address, &process.profile);
            let case = Case { target: Some(target.clone()), cluster_ip, ..Case::new(netns, Symptom::Untried, address) };
            (Destination::Target { name: target.name.clone(), address }, case)
        })
    });
    // A socket load balancer needs no route to a ClusterIP.
    let is_balanced = |case: &Case| {
        let range = scope.service_range(process, case.asked);
        range.and_then(|range| history?.service_routing.get(&range)) == Some(&ServiceRouting::Balanced)
    };
    let with_device = |(to, case): (Destination, Case)| {
        let earlier_device = history.and_then(|history| history.devices.get(&to)).copied();
        (to, Case { earlier_device, uid: Some(process.uid), node: scope.node.clone(), ..case })
    };
    ranges.chain(targets).filter(|(_, case)| !is_balanced(case)).map(with_device).collect()
}
