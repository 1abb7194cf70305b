//! Processes coming and going: keeps the engine, the probes and the netlink sockets in step.

use std::time::Duration;

use super::Agent;
use crate::{
    diagnose::Observation,
    model::{Netns, Pid, Process, Profile},
    observe::{network::netns_of, now},
};

/// The probes announce each new apiserver. This finds one whose announcement was lost.
const RESCAN_WHILE_WAITING: Duration = Duration::from_secs(2);
const RESCAN: Duration = Duration::from_secs(60);
/// The probes announce a new name a moment before /proc shows it.
const RESCAN_AFTER_RENAME: Duration = Duration::from_millis(100);

impl Agent {
    pub(super) fn found(&mut self, process: Process) {
        self.probes.cover(process.pid, self.processes.uid(process.pid).unwrap_or_default(), process.netns);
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
        if self.processes.holds(pid) || self.departed.contains(&pid) {
            return;
        }
        match self.processes.hold(pid, false, netns) {
            Ok(process) => {
                self.starting.insert(pid);
                self.found(process);
            }
            // Its arguments went with it, so only `--cidr` can say what to watch.
            Err(_)
                if self.has_chosen_ranges
                    && (netns == self.networks.home || !self.processes.is_limited_to_a_cgroup())
                    && netns_of(&pid.to_string()).is_err() =>
            {
                self.departed.push(pid);
                self.observe(Observation::ProcessFound(Process { pid, name, netns, profile: Profile::default() }));
            }
            Err(_) if !self.processes.has_watched_name(pid) => {
                self.timers.rescan = self.timers.rescan.min(now() + RESCAN_AFTER_RENAME)
            }
            Err(_) => self.probes.ignore(pid),
        }
    }

    /// Go closes one unused socket at its start, to learn whether the host has IPv4.
    pub(super) fn unused_socket(&mut self, pid: Pid) {
        if !self.starting.remove(&pid) {
            self.probes.placement.watch_refusals(now());
        }
    }

    pub(super) fn reap(&mut self) {
        let ended = [self.processes.reap(..), std::mem::take(&mut self.departed)].concat();
        self.read_reports();
        let _ = self.count();
        for pid in ended {
            if !self.processes.holds(pid) {
                self.starting.remove(&pid);
                self.probes.forget(pid);
                self.observe(Observation::ProcessLost(pid));
            }
        }
        self.networks.retain(|netns| self.processes.uses(netns));
        self.timers.rescan = self.timers.rescan.min(now() + RESCAN_WHILE_WAITING);
    }

    pub(super) fn rescan(&mut self) {
        let mut refused = Vec::new();
        for pid in self.processes.candidates() {
            match self.processes.hold(pid, false, self.networks.home) {
                Ok(process) => self.found(process),
                Err(_) => refused.push(pid),
            }
        }
        self.probes.ignore_only(&refused);
        self.timers.rescan = now() + if self.processes.is_empty() { RESCAN_WHILE_WAITING } else { RESCAN };
    }
}
