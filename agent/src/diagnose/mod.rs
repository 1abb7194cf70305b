//! Observations in, events out. Nothing here reads a clock or opens a socket: the time comes
//! with each call, and look-ups go through [`Network`].

pub mod case;
pub mod causes;
pub mod directory;
mod exchange;
mod flows;
mod fold;
mod history;
mod judge;
mod ledger;
pub mod paths;
pub mod risks;
mod scope;
mod standing;
mod summary;
mod wait;

use std::{collections::BTreeMap, time::Duration};

use ipnet::IpNet;
pub use scope::Filter;
pub use standing::breaks_calls;
pub use wait::Thresholds;

use self::{
    flows::Flows,
    fold::Folder,
    history::History,
    judge::{Judge, Precedents},
    ledger::Ledger,
    paths::Paths,
    scope::Scope,
    standing::Standing,
};
use crate::model::{
    Change, Cluster, Connected, Details, Event, EventKind, Flow, Moment, Names, Netns, Network, Pid, Process,
};

/// How often the kernel's counts of successful connections are to be observed.
pub const COUNTING_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub enum Observation {
    ProcessFound(Process),
    ProcessLost(Pid),
    Flow(Flow),
    /// Every flow in the kernel's table has been observed since the last `Swept`.
    Swept,
    Connected(Connected),
    Changed(Netns, Change),
    Cluster(Box<Cluster>, Names),
}

/// Everything that a verdict draws on, or adds to.
#[derive(Debug, Default)]
struct Memory {
    scope: Scope,
    histories: BTreeMap<Netns, History>,
    paths: Paths,
    ledger: Ledger,
    folder: Folder,
    precedents: Precedents,
    events: Vec<Event>,
}

#[derive(Debug)]
pub struct Engine {
    thresholds: Thresholds,
    home: Netns,
    memory: Memory,
    flows: Flows,
    standing: Standing,
    next_sample: Moment,
}

impl Engine {
    /// `ranges` are those of `--cidr`, and `home` is the agent's own namespace.
    pub fn new(thresholds: Thresholds, ranges: Vec<IpNet>, home: Netns) -> Self {
        let memory = Memory { scope: Scope::new(ranges, home), ..Memory::default() };
        Self {
            thresholds,
            home,
            memory,
            flows: Flows::default(),
            standing: Standing::default(),
            next_sample: Moment::default(),
        }
    }

    pub fn observe(&mut self, observation: Observation, now: Moment, network: &mut dyn Network) {
        let mut judge = Judge { memory: &mut self.memory, network, now };
        match observation {
            Observation::Flow(flow) => self.flows.observe(flow, self.thresholds, &mut judge),
            Observation::Swept => {
                let regular = now + self.thresholds.sampling_interval();
                self.next_sample = self.flows.swept(&mut judge).map_or(regular, |due| due.min(regular));
            }
            Observation::Connected(connected) => judge.connected(&connected),
            Observation::Changed(netns, change) => {
                self.memory.paths.changed(netns, &change, now);
                self.memory.precedents = Precedents::default();
                self.memory.histories.entry(netns).or_default().record(change, now);
            }
            Observation::ProcessFound(process) => {
                self.memory.scope.add(process.clone());
                let ranges = self.memory.scope.ranges(&process);
                let listed: Vec<_> = ranges.iter().map(ToString::to_string).collect();
                let what =
                    if listed.is_empty() { "all its connections beyond this host".into() } else { listed.join(", ") };
                self.announce(
                    &process,
                    EventKind::ProcessFound,
                    Details {
                        ranges: Some(ranges),
                        ..Details::note(format!("Watching {} ({}): {what}", process.name, process.pid))
                    },
                );
                self.rescoped(now);
            }
            Observation::ProcessLost(pid) => {
                self.flows.process_ended(pid, &mut judge);
                if let Some(process) = self.memory.scope.remove(pid) {
                    self.announce(
                        &process,
                        EventKind::ProcessLost,
                        Details::note(format!("{} ({pid}) has ended", process.name)),
                    );
                }
                let Memory { scope, histories, .. } = &mut self.memory;
                histories
                    .retain(|netns, _| *netns == self.home || scope.processes().any(|process| process.netns == *netns));
                self.rescoped(now);
            }
            Observation::Cluster(cluster, names) => {
                self.memory.scope.set_cluster(*cluster, names);
                self.rescoped(now);
            }
        }
    }

    fn announce(&mut self, process: &Process, kind: EventKind, details: Details) {
        self.memory
            .events
            .push(Details { pid: Some(process.pid), process: Some(process.name.clone()), ..details }.into_event(kind));
    }

    fn rescoped(&mut self, now: Moment) {
        self.memory.paths.recheck_by(now);
        self.standing.reassess(&self.memory.scope, now);
    }

    /// Does what has fallen due, and returns the events since the last call.
    pub fn poll(&mut self, now: Moment, network: &mut dyn Network) -> Vec<Event> {
        let Memory { scope, histories, paths, events, .. } = &mut self.memory;
        if paths.deadline().is_some_and(|due| due <= now) {
            events.extend(paths.check(scope, histories, now, network));
        }
        events.extend(self.standing.announce(now));
        if self.memory.folder.deadline().is_some_and(|due| due <= now) {
            let folded = self.folded(now);
            self.memory.events.extend(folded);
        }
        std::mem::take(&mut self.memory.events)
    }

    /// The `suppressed` events for all that has been folded so far.
    pub fn folded(&mut self, now: Moment) -> Vec<Event> {
        let Memory { scope, folder, .. } = &mut self.memory;
        let mut events = folder.flush(now);
        for Event { details, .. } in &mut events {
            details.target = details.dst.map(|dst| dst.to_string());
            if let Some(target) =
                details.pid.zip(details.dst).and_then(|(pid, dst)| scope.target(scope.process(pid)?, dst))
            {
                target.name_in(details);
            }
        }
        events
    }

    /// When [`Self::poll`] next has something to do.
    pub fn deadline(&self) -> Option<Moment> {
        [self.memory.paths.deadline(), self.memory.folder.deadline(), self.standing.deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    /// When every flow should be observed again. A stall is only ever declared on a sample.
    pub fn next_sample(&self) -> Moment {
        self.next_sample
    }

    /// Skips every other sample while all connections are at rest. Only for when the caller
    /// knows that none has been dialled: a SYN has the shortest threshold.
    pub fn skip_sample(&mut self, now: Moment) -> bool {
        let interval = self.thresholds.sampling_interval();
        let skip = self.flows.take_rest() && self.thresholds.response >= 2 * interval;
        if skip {
            self.next_sample = self.next_sample.min(now) + interval;
        }
        skip
    }

    pub fn filter(&self) -> Filter {
        self.memory.scope.filter()
    }
}

#[cfg(test)]
mod tests;
