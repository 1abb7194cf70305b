//! Giving the engine what the BPF programs have: their reports, samples, counts and losses.

use std::time::Duration;

use anyhow::Result;

use super::Agent;
use crate::{
    commands::run::timers::{Pause, Timer},
    diagnose::{Input, Sampling},
    model::Buffer,
    observe::{bpf::Report, now},
};

/// In a storm the ring buffer is read this seldom, so that one wake-up serves many reports.
const STORM_PAUSE: Duration = Duration::from_millis(2);
/// Among thousands of flows some limit is always due, and one sample serves for many of those.
const PAUSE_FOR_EACH_FLOW: Duration = Duration::from_micros(30);
/// Thresholds still hold with a full table, or after the agent was stopped in a sample.
const LONGEST_SAMPLING_PAUSE: Duration = Duration::from_millis(250);
const REPORTS_PER_TURN: usize = 8192;

impl Agent {
    /// A flow's end is reported before that of the call that it fails, so calls are read first and given last.
    pub(super) async fn read_reports(&mut self) {
        self.sources.calls.read();
        let mut count = 0;
        while let Some(report) = (count < REPORTS_PER_TURN).then(|| self.sources.bpf.next_report()).flatten() {
            count += 1;
            match report {
                Report::Flow(flow) => self.give(Input::Flow(flow)),
                Report::NewProcess { pid, name, netns, is_followed } => {
                    self.process_announced(pid, name, netns, is_followed)
                }
                Report::Moved(pid) => self.sources.bpf.placement.moved(pid, now()),
                Report::UnusedSocket(pid) => self.sources.bpf.placement.unused_socket(pid, now()),
            }
            self.carry_out().await;
        }
        self.give_calls().await;
        if count > 0 {
            let previous = std::mem::replace(&mut self.last_report, now());
            let is_storm = count > 8 || self.last_report.since(previous) < STORM_PAUSE / 2;
            self.timers.set(Timer::Reports, is_storm.then(|| self.last_report + STORM_PAUSE));
        }
    }

    async fn give_calls(&mut self) {
        while let Some(report) = self.sources.calls.next_report() {
            self.feed(Input::Call(report)).await;
        }
    }

    pub(super) fn request_sample(&mut self, sampling: Sampling) {
        self.sampling = self.sampling.max(Some(sampling));
        self.timers.set(Timer::Sample, self.sampling_pause.until);
    }

    pub(super) async fn sample(&mut self) -> Result<()> {
        let dialled = self.sources.bpf.counters.take_entered()?;
        if self.sampling.take() == Some(Sampling::IfDialled) && dialled == 0 {
            return Ok(());
        }
        let (began, flows) = (now(), self.sources.bpf.flow_keys()?);
        let least_pause = PAUSE_FOR_EACH_FLOW * flows.len() as u32;
        for (socket, key) in flows {
            if self.engine.wants_a_sample_of(key)
                && let Some(flow) = self.sources.bpf.sample(socket)?
            {
                self.feed(Input::Flow(flow)).await;
            }
        }
        self.give(Input::Sampled);
        self.sampling_pause = Pause::after(began, now(), least_pause..LONGEST_SAMPLING_PAUSE);
        Ok(())
    }

    pub(super) async fn count_connections(&mut self) -> Result<()> {
        for connected in self.sources.bpf.take_connected()? {
            self.feed(Input::Connected(connected)).await;
        }
        Ok(())
    }

    pub(super) async fn count_losses(&mut self) -> Result<()> {
        let losses = self.sources.bpf.take_losses()?;
        self.publisher.lose(Buffer::Ring, losses.reports + losses.calls);
        self.sources.calls.make_up_for_losses(losses.calls);
        if losses.calls > 0 {
            self.give(Input::CallsLost);
        }
        self.give_calls().await;
        self.publisher.lose(Buffer::Flows, losses.flows);
        self.publisher.lose(Buffer::Netlink, self.sources.networks.take_overflows());
        self.publisher.announce_losses();
        Ok(())
    }
}
