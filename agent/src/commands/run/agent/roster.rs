//! Processes coming and going: keeps the engine, the probes and the netlink sockets in step.

use std::time::Duration;

use super::Agent;
use crate::{
    diagnose::Observation,
    model::{Netns, Pid, Process, Profile},
    observe::{network::netns_of, now},
};

/// An apiserver announces itself with its first `connect()`. This finds one that makes none.
const RESCAN_WHILE_WAITING: Duration = Duration::from_secs(2);
const RESCAN: Duration = Duration::from_secs(60);
/// The set is emptied at each rescan. Past this size, a stranger is only read again.
const MOST_REFUSED: usize = 4096;

impl Agent {
    pub(super) fn found(&mut self, process: Process) {
        if let Err(error) = self.networks.join(process.netns, process.pid) {
            tracing::warn!(
                "cannot read the routes of process {}, so most verdicts on it will be unknown: {error:#}",
                process.pid
            );
        }
        self.observe(Observation::ProcessFound(process));
    }

    pub(super) fn meet(&mut self, pid: Pid, name: String, netns: Netns) {
        if self.processes.holds(pid) {
            // The PID may have passed to a new process before we heard of the old one's end.
            if !self.processes.reap(pid..=pid).is_empty() {
                self.observe(Observation::ProcessLost(pid));
                self.probes.set_filter(self.engine.filter());
            }
        }
        if self.processes.holds(pid) || self.refused.contains(&pid) || self.departed.contains(&pid) {
            return;
        }
        match self.processes.hold(pid, false, netns) {
            Ok(process) => self.found(process),
            // Its arguments went with it, so only `--cidr` can say what to watch.
            Err(_) if self.has_chosen_ranges && netns_of(&pid.to_string()).is_err() => {
                self.departed.push(pid);
                self.observe(Observation::ProcessFound(Process { pid, name, netns, profile: Profile::default() }));
            }
            Err(_) if self.refused.len() < MOST_REFUSED => drop(self.refused.insert(pid)),
            Err(_) => {}
        }
    }

    pub(super) fn reap(&mut self) {
        let ended = [self.processes.reap(..), std::mem::take(&mut self.departed)].concat();
        self.read_reports();
        let _ = self.count();
        for pid in ended {
            if !self.processes.holds(pid) {
                self.observe(Observation::ProcessLost(pid));
            }
        }
        self.networks.retain(|netns| self.processes.uses(netns));
        self.timers.rescan = self.timers.rescan.min(now() + RESCAN_WHILE_WAITING);
    }

    pub(super) fn rescan(&mut self) {
        self.refused.clear();
        for pid in self.processes.candidates() {
            self.processes.hold(pid, false, self.networks.home).into_iter().for_each(|process| self.found(process));
        }
        self.timers.rescan = now() + if self.processes.is_empty() { RESCAN_WHILE_WAITING } else { RESCAN };
    }
}
