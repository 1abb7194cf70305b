//! The agent's loop: waits for a source or a deadline, and carries observations to the engine
//! and events to the feed. Nothing in it waits on a disk, a reader or the API.

mod roster;

use std::{
    collections::HashSet,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use hookwatch_common::Totals;
use ipnet::IpNet;
use nix::{
    poll::{PollFd, PollFlags, ppoll},
    sys::signalfd::SignalFd,
};
use sd_notify::NotifyState;

use super::services::Inbox;
use crate::{
    diagnose::{COUNTING_INTERVAL, Engine, Observation},
    model::{Buffer, Details, EventKind, Moment, Pid, Process, Status},
    observe::{
        network::Networks,
        now,
        probes::{Probes, Report},
        processes::Processes,
    },
    report::{feed::Feed, text::list},
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// In a storm the ring buffer is read this seldom, so that one wake-up serves many reports.
const STORM_REST: Duration = Duration::from_millis(2);
const REPORTS_PER_TURN: usize = 8192;
/// Sampling and adopting each rest this many times as long as they took.
const REST_FACTOR: u32 = 6;
const RELEASE_MEMORY: Duration = Duration::from_secs(10);

/// The sources that have something to read.
#[derive(Default)]
struct Ready {
    signal: bool,
    mail: bool,
    changes: bool,
    exits: bool,
}

/// When each periodic or rationed job may next run.
#[derive(Default)]
struct Timers {
    ring: Moment,
    last_report: Moment,
    sample: Moment,
    adopt: Moment,
    counts: Moment,
    rescan: Moment,
    release: Moment,
}

pub struct Agent {
    engine: Engine,
    probes: Probes,
    networks: Networks,
    processes: Processes,
    feed: Feed,
    inbox: Arc<Inbox>,
    timers: Timers,
    flow_capacity: u32,
    /// The kernel's counters when they were last acted on.
    totals: Totals,
    /// Flows that had entered the table by the last sample.
    entered: i64,
    rescoped: bool,
    adoption_wanted: bool,
    overflows: u64,
    /// Processes that were seen to start, and have closed no unused socket yet.
    starting: HashSet<Pid>,
    /// Strangers that ended before they could be read. They are known for one turn.
    departed: Vec<Pid>,
    has_chosen_ranges: bool,
}

impl Agent {
    pub fn new(
        engine: Engine,
        probes: Probes,
        networks: Networks,
        processes: Processes,
        feed: Feed,
        inbox: Arc<Inbox>,
        flow_capacity: u32,
    ) -> Self {
        let (timers, totals) = (Timers::default(), bytemuck::Zeroable::zeroed());
        Self {
            engine,
            probes,
            networks,
            processes,
            feed,
            inbox,
            timers,
            flow_capacity,
            totals,
            entered: 0,
            rescoped: true,
            adoption_wanted: false,
            overflows: 0,
            starting: HashSet::new(),
            departed: Vec::new(),
            has_chosen_ranges: false,
        }
    }

    pub fn observe(&mut self, observation: Observation) {
        self.rescoped |= matches!(
            observation,
            Observation::ProcessFound(_) | Observation::ProcessLost(_) | Observation::Cluster(..)
        );
        self.engine.observe(observation, now(), &mut self.networks);
    }

    /// Finds the processes, adopts their connections, and says so.
    pub fn start(&mut self, chosen: Vec<Process>, chosen_ranges: &[IpNet]) -> Result<()> {
        self.has_chosen_ranges = !chosen_ranges.is_empty();
        chosen.into_iter().for_each(|process| self.found(process));
        self.rescan();
        self.probes.placement.review(now());
        self.refilter()?;
        let (processes, ranges) = (self.engine.status(now()).processes, Vec::from_iter(self.engine.filter().ranges));
        let summary = if processes.is_empty() {
            format!("hookwatch {VERSION} is waiting for {}", self.processes.names.join(" or "))
        } else {
            format!("hookwatch {VERSION} is watching; ranges: {}", list(&ranges))
        };
        let details = Details {
            version: Some(VERSION.into()),
            processes: Some(processes),
            ranges: Some(ranges),
            limits: Some([self.probes.limits.clone(), self.probes.placement.limits()].concat()),
            ..Details::note(summary)
        };
        self.feed.publish(details.into_event(EventKind::Started));
        let _ = sd_notify::notify(&[NotifyState::Ready]);
        Ok(())
    }

    pub fn run(mut self, signals: &SignalFd) -> Result<()> {
        let mut ready = Ready::default();
        while !ready.signal && !self.feed.reader_left() {
            self.turn(&ready)?;
            ready = self.wait(signals.as_fd())?;
        }
        let _ = sd_notify::notify(&[NotifyState::Stopping]);
        self.read_reports();
        let last = [self.engine.poll(now(), &mut self.networks), self.engine.folded(now())].concat();
        last.into_iter().for_each(|event| self.feed.publish(event));
        self.feed.finish();
        Ok(())
    }

    fn wait(&self, signals: BorrowedFd) -> Result<Ready> {
        let resting = now() < self.timers.ring;
        let deadlines = [self.engine.deadline(), self.probes.placement.deadline(), resting.then_some(self.timers.ring)];
        let deadline = deadlines.into_iter().flatten().fold(self.next_sample(), Moment::min);
        let watched = |fd| PollFd::new(fd, PollFlags::POLLIN);
        let mut fds = vec![watched(signals), watched(self.inbox.fd())];
        fds.extend(self.networks.fds().map(watched));
        let exits = fds.len();
        fds.extend(self.processes.fds().map(watched));
        let ring = fds.len();
        fds.extend((!resting).then(|| watched(self.probes.fd())));
        match ppoll(&mut fds, Some(deadline.since(now()).into()), None) {
            Ok(_) | Err(nix::Error::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
        let any = |fds: &[PollFd]| fds.iter().any(|fd| fd.any() == Some(true));
        Ok(Ready {
            signal: any(&fds[..1]),
            mail: any(&fds[1..2]),
            changes: any(&fds[2..exits]),
            exits: any(&fds[exits..ring]),
        })
    }

    fn next_sample(&self) -> Moment {
        self.engine.next_sample().max(self.timers.sample)
    }

    /// Changes come before the failures that they explain, and a process's last reports before
    /// its end.
    fn turn(&mut self, ready: &Ready) -> Result<()> {
        self.networks.forget_answers();
        if ready.changes {
            let (changes, overflows) = self.networks.changes();
            self.overflows += overflows;
            changes.into_iter().for_each(|(netns, change)| self.observe(Observation::Changed(netns, change)));
        }
        let mail = if ready.mail { self.inbox.take() } else { Default::default() };
        if let Some((cluster, names)) = mail.cluster {
            self.observe(Observation::Cluster(cluster.into(), names));
        }
        self.read_reports();
        if ready.exits || !self.departed.is_empty() {
            self.reap();
        }
        if now() >= self.timers.rescan {
            self.rescan();
        }
        if self.probes.placement.deadline().is_some_and(|due| due <= now()) {
            self.probes.placement.review(now());
        }
        self.refilter()?;
        if now() >= self.next_sample() || (!mail.askers.is_empty() && now() >= self.timers.sample) {
            self.sample()?;
        }
        for event in self.engine.poll(now(), &mut self.networks) {
            self.feed.publish(event);
        }
        if now() >= self.timers.counts {
            self.each_second()?;
        }
        if !mail.askers.is_empty() {
            self.count()?;
            let status = self.status();
            mail.askers.into_iter().for_each(|asker| drop(asker.send(status.clone())));
        }
        Ok(())
    }

    fn read_reports(&mut self) {
        let mut count = 0;
        while let Some(report) = (count < REPORTS_PER_TURN).then(|| self.probes.next_report()).flatten() {
            count += 1;
            match report {
                Report::Flow(flow) => self.observe(Observation::Flow(flow)),
                Report::NewProcess { pid, name, netns } => self.meet(pid, name, netns),
                Report::Moved(pid) if self.processes.holds(pid) => self.probes.placement.cover(pid, now()),
                Report::Moved(_) => {}
                Report::UnusedSocket(pid) => self.unused_socket(pid),
            }
        }
        if count > 0 {
            let now = now();
            if count > 8 || now.since(self.timers.last_report) < STORM_REST / 2 {
                self.timers.ring = now + STORM_REST;
            }
            self.timers.last_report = now;
        }
    }

    fn sample(&mut self) -> Result<()> {
        let began = now();
        let totals = self.probes.totals()?;
        let nothing_new = std::mem::replace(&mut self.entered, totals.entered) == totals.entered;
        if nothing_new && self.engine.skip_sample(began) {
            return Ok(());
        }
        if totals.flows() != 0 {
            let Self { probes, engine, networks, .. } = self;
            probes.sample(|report| {
                if let Report::Flow(flow) = report {
                    let at = flow.at;
                    engine.observe(Observation::Flow(flow), at, networks);
                }
            })?;
        }
        self.observe(Observation::Swept);
        // Thresholds still hold with a full table, or after the agent was stopped mid-sample.
        self.timers.sample = now() + (now().since(began) * REST_FACTOR).min(Duration::from_millis(250));
        Ok(())
    }

    fn count(&mut self) -> Result<()> {
        let successes = self.probes.totals()?.successes;
        if std::mem::replace(&mut self.totals.successes, successes) != successes {
            self.probes.connected().into_iter().for_each(|connected| self.observe(Observation::Connected(connected)));
        }
        Ok(())
    }

    fn each_second(&mut self) -> Result<()> {
        self.timers.counts = now() + COUNTING_INTERVAL;
        self.count()?;
        let totals = self.probes.totals()?;
        let before = self.totals;
        self.totals = Totals { successes: before.successes, ..totals };
        self.feed.lose(Buffer::Ring, totals.reports_lost.abs_diff(before.reports_lost));
        self.feed.lose(Buffer::Flows, totals.flows_lost.abs_diff(before.flows_lost));
        self.feed.lose(Buffer::Netlink, std::mem::take(&mut self.overflows));
        self.feed.announce_losses();
        self.adoption_wanted |= totals.flows_lost != before.flows_lost;
        if now() >= self.timers.release {
            self.timers.release = now() + RELEASE_MEMORY;
            super::release_memory();
            let _ = sd_notify::notify(&[NotifyState::Watchdog]);
        }
        Ok(())
    }

    /// Tells the probes of a change in what is watched, and adopts what they have not seen.
    fn refilter(&mut self) -> Result<()> {
        let widened = std::mem::take(&mut self.rescoped) && self.probes.set_filter(self.engine.filter());
        self.adoption_wanted |= widened;
        // In a table that is still crowded, adopting would only lose the same flows again.
        let crowded = self.totals.flows() >= hookwatch_common::crowded_at(self.flow_capacity).into();
        if self.adoption_wanted && (widened || !crowded) && now() >= self.timers.adopt {
            let began = now();
            self.probes.adopt()?;
            (self.adoption_wanted, self.timers.adopt) =
                (false, now() + now().since(began).min(COUNTING_INTERVAL) * REST_FACTOR);
        }
        Ok(())
    }

    fn status(&self) -> Status {
        let limits = self
            .probes
            .limits
            .iter()
            .cloned()
            .chain(self.probes.placement.limits())
            .chain(self.feed.limits())
            .collect();
        Status {
            node: self.feed.node.clone(),
            version: VERSION.into(),
            limits,
            probes: self.probes.placement.attached(),
            lost: self.feed.lost(),
            ..self.engine.status(now())
        }
    }
}
