//! Processes coming and going: keeps the engine, the BPF programs and the netlink sockets in step.

use std::time::Duration;

use anyhow::Result;

use super::Agent;
use crate::{
    commands::run::timers::Timer,
    diagnose::Input,
    model::{Netns, Pid, Process, Profile},
    observe::{
        network::netns_of,
        now,
        processes::{ChosenBy, Doubt, Identity, Reading},
    },
};

const RESCAN_WHILE_WAITING: Duration = Duration::from_secs(2);
const OWN_WEBHOOKS_EVERY: Duration = Duration::from_secs(30);
const RESCAN: Duration = Duration::from_secs(60);
/// The BPF programs announce a new name a moment before /proc shows it.
const RECHECK_AFTER: Duration = Duration::from_millis(20);

impl Agent {
    pub(super) fn begin_watching(&mut self, process: &Identity) {
        self.sources.processes.start_reading(process.pid);
        if !self.impostors.contains_key(&process.pid) {
            self.follow(process);
        }
    }

    fn follow(&mut self, process: &Identity) {
        self.sources.bpf.cover(process.pid);
        if let Err(error) = self.sources.networks.join(process.netns, process.pid) {
            tracing::warn!(
                "cannot read the routes of process {}, so most verdicts on it will be unknown: {error:#}",
                process.pid
            );
        }
        self.timers.set_by(Timer::Tunnels, now());
        self.give(Input::ProcessSeen(process.pid));
    }

    /// Says whether the process is watched now. If not, the BPF programs stop following it.
    fn consider(&mut self, pid: Pid) -> bool {
        if !self.sources.processes.holds(pid) {
            match self.sources.processes.hold(pid, ChosenBy::Name, self.sources.networks.home) {
                Ok(process) => self.begin_watching(&process),
                Err(error) => self.turn_down(pid, error.downcast_ref().copied()),
            }
        }
        self.sources.processes.holds(pid)
    }

    /// A process that only has an apiserver's name comes with the reason, which `status` shows while none is watched.
    fn turn_down(&mut self, pid: Pid, doubt: Option<Doubt>) {
        self.sources.bpf.filter.ignore(pid);
        self.latest_doubt = doubt.map(|doubt| (pid, doubt)).or(self.latest_doubt);
    }

    pub(super) fn why_none_is_watched(&self) -> Option<String> {
        let is_running = |(pid, _): &(Pid, Doubt)| self.sources.processes.selector.has_watched_name(*pid);
        let (pid, doubt) = self.latest_doubt.filter(|_| self.sources.processes.is_empty()).filter(is_running)?;
        Some(format!(
            "Process {pid} has an apiserver's name, and is not watched, since {doubt}. If it is your apiserver, give its name with --process"
        ))
    }

    pub(super) fn process_announced(&mut self, pid: Pid, name: String, netns: Netns, is_followed: bool) {
        // The PID may have passed to a new process before we heard of the old one's end.
        self.sources.processes.reap(pid..=pid).into_iter().for_each(|pid| self.stop_watching(pid));
        if self.sources.processes.holds(pid) || self.announced.contains(&pid) {
            return;
        }
        if self.consider(pid) {
            return self.sources.bpf.placement.starting(pid);
        }
        self.announced.insert(pid);
        self.timers.set_by(Timer::Recheck, now() + RECHECK_AFTER);
        if is_followed && netns_of(&pid.to_string()).is_err() {
            self.found_too_late(pid, name, netns);
        }
    }

    /// A process that ended before it could be read took its arguments with it, so only `--cidr`
    /// can say what to watch. It is known until [`Timer::Recheck`], by when its reports are in.
    fn found_too_late(&mut self, pid: Pid, name: String, netns: Netns) {
        if self.has_chosen_ranges {
            self.announced.insert(pid);
            self.timers.set_by(Timer::Recheck, now() + RECHECK_AFTER);
            self.give(Input::ProcessFound(Process { pid, name, uid: 0, netns, profile: Profile::default() }));
        } else {
            self.stop_watching(pid);
        }
    }

    pub(super) fn recheck_announced(&mut self) {
        for pid in std::mem::take(&mut self.announced) {
            if !self.consider(pid) {
                self.stop_watching(pid);
            }
        }
    }

    pub(super) fn process_read(&mut self, identity: Identity, reading: Reading) {
        let pid = identity.pid;
        match reading {
            Reading::Apiserver(process) => {
                if self.impostors.remove(&pid).is_some() {
                    self.follow(&identity);
                }
                if !process.profile.is_tunnel_agent {
                    self.sources.calls.start_attaching(pid, &mut self.sources.processes);
                }
                if !process.profile.own_webhooks.is_empty() || process.profile.has_admission_credentials {
                    self.with_own_webhooks.insert(pid);
                    self.timers.set_by(Timer::OwnWebhooks, now() + OWN_WEBHOOKS_EVERY);
                }
                self.note_proxy_of(&process);
                self.give(Input::ProcessFound(process));
            }
            Reading::Ended if identity.uid == 0 => self.found_too_late(pid, identity.name, identity.netns),
            Reading::Ended => self.stop_watching(pid),
            Reading::NoServer(doubt) => {
                self.stop_watching(pid);
                self.turn_down(pid, doubt);
                self.impostors.extend(doubt.map(|_| (pid, now() + RESCAN)));
                // It may start the server under a name that the BPF programs do not announce.
                if self.sources.processes.is_empty() {
                    self.rescan_soon();
                }
            }
        }
    }

    pub(super) fn read_own_webhooks_again(&mut self) {
        self.with_own_webhooks.iter().for_each(|pid| self.sources.processes.start_reading_again(*pid));
        self.timers.set(Timer::OwnWebhooks, self.with_own_webhooks.first().map(|_| now() + OWN_WEBHOOKS_EVERY));
    }

    pub(super) async fn reap(&mut self) -> Result<()> {
        self.read_reports().await;
        self.count_connections().await?;
        self.sources.processes.reap(..).into_iter().for_each(|pid| self.stop_watching(pid));
        self.rescan_soon();
        Ok(())
    }

    fn stop_watching(&mut self, pid: Pid) {
        self.forget_proxy(pid);
        self.with_own_webhooks.remove(&pid);
        self.sources.bpf.forget(pid);
        self.sources.calls.forget(pid);
        while let Some(report) = self.sources.calls.next_report() {
            self.give(Input::Call(report));
        }
        self.sources.networks.retain(|netns| self.sources.processes.uses(netns));
        self.give(Input::ProcessLost(pid));
    }

    pub(super) fn rescan_soon(&mut self) {
        self.timers.set_by(Timer::Rescan, now() + RESCAN_WHILE_WAITING);
    }

    pub(super) fn rescan(&mut self) {
        self.sources.bpf.filter.forget_ended();
        let mut candidates = self.sources.processes.selector.candidates();
        self.impostors.retain(|pid, _| candidates.contains(pid));
        candidates.retain(|pid| self.impostors.get(pid).is_none_or(|next_look| *next_look <= now()));
        candidates.into_iter().for_each(|pid| _ = self.consider(pid));
        let pause = if self.seek_missing_proxies() || self.sources.processes.is_empty() {
            RESCAN_WHILE_WAITING
        } else {
            RESCAN
        };
        self.timers.set(Timer::Rescan, now() + pause);
    }
}
