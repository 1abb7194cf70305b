//! The eBPF programs of `agent-ebpf`: telling them what to watch, and reading what they saw.

mod btf;
mod counters;
pub mod decode;
mod filter;
mod load;
mod log;
#[cfg(test)]
mod old_kernel_tests;
mod outer_drops;
mod placement;
mod programs;
mod syscall;
mod uprobes;

use std::{
    net::IpAddr,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    task::{Context as TaskContext, Poll, ready},
};

use anyhow::{Context, Result};
use aya::{
    maps::{self, MapData, RingBuf},
    programs::{RawTracePoint, RawTracePointRunOptions, TestRun},
};
use tokio::io::unix::AsyncFd;

use self::{
    counters::KernelCounters, decode::Decoder, filter::KernelFilter, log::BpfLog, outer_drops::OuterDrops,
    placement::Placement,
};
pub use self::{counters::Losses, decode::Report, load::check_host, syscall::tcx_programs, uprobes::CallProgram};
use super::{calls::Uprobes, now};
use crate::model::{Answer, Connected, Filter, Flow, FlowKey, Netns, Pid};

pub struct BpfOptions<'a> {
    pub names: &'a [String],
    /// The agent's own network namespace.
    pub home: Netns,
    pub flows: u32,
    /// Do without what Linux 5.10 lacks.
    pub oldest_kernel: bool,
    pub log: bool,
    pub calls: bool,
}

/// Lends aya's `Pod` to the shared records, whose crate does not know aya.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Plain<T>(pub T);

// SAFETY: bytemuck's `Pod` promises all that aya's does: no padding, and any bytes are valid.
unsafe impl<T: bytemuck::Pod> aya::Pod for Plain<T> {}

/// Why the watched processes' open connections are to be adopted.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Adoption {
    NotWanted,
    /// Some did not fit the table. While it is still crowded, they would only be lost again.
    OnceThereIsRoom,
    FilterWidened,
}

/// The address of a flow's socket, which is its key in the kernel's table.
#[derive(Clone, Copy)]
pub struct SocketKey(u64);

/// Must be made and used inside a Tokio runtime.
pub struct Bpf {
    pub placement: Placement,
    pub filter: KernelFilter,
    pub counters: KernelCounters,
    pub outer_drops: OuterDrops,
    ring: RingBuf<MapData>,
    ring_ready: AsyncFd<OwnedFd>,
    samples: RingBuf<MapData>,
    flows: syscall::FlowTable,
    capacity: u32,
    adoption: Adoption,
    decoder: Decoder,
    log: Option<BpfLog>,
    /// Whether probes may have to be attached through `perf_event_open`.
    pub needs_perf_events: bool,
    kernel_limits: Vec<String>,
}

impl Bpf {
    pub fn attach(options: &BpfOptions) -> Result<(Self, Uprobes)> {
        let load::Loaded { mut programs, layout, limits } = load::load(options)?;
        let kind = if layout.uprobe_links { syscall::UprobeKind::Link } else { syscall::UprobeKind::PerfEvent };
        let call_program = options.calls.then(|| CallProgram::load(load::OBJECT, &programs.ebpf, kind));
        let needs_perf_events =
            !layout.uprobe_links || call_program.iter().flatten().any(CallProgram::needs_perf_events);
        let log = options.log.then(|| BpfLog::open(&mut programs.ebpf)).transpose()?;
        let mut map = |name| programs.ebpf.take_map(name).with_context(|| format!("the object has no map {name}"));
        let maps::Map::HashMap(flows) = map("FLOWS")? else { anyhow::bail!("FLOWS is not a hash map") };
        let ring: RingBuf<_> = map("REPORTS")?.try_into()?;
        // The coarse clock ticks once a jiffy.
        let jiffy = nix::time::clock_getres(nix::time::ClockId::CLOCK_MONOTONIC_COARSE)?.into();
        let calls = Uprobes::new(call_program, [map("FUNCTIONS")?, map("CALLS")?, map("TALLIES")?])?;
        let probes = Self {
            filter: KernelFilter::new(map("PROCESSES")?, map("RANGES")?)?,
            counters: KernelCounters::new(map(".bss")?, map("TARGETS")?)?,
            outer_drops: OuterDrops::new(map("TUNNELS")?, map("OUTER_DROPS")?)?,
            ring_ready: super::readable(ring.as_fd().try_clone_to_owned()?)?,
            ring,
            samples: map("SAMPLES")?.try_into()?,
            placement: Placement::new(programs, &layout),
            flows: syscall::FlowTable::new(flows)?,
            capacity: options.flows,
            adoption: Adoption::NotWanted,
            needs_perf_events,
            decoder: Decoder { jiffy, drop_reasons: layout.drop_reasons },
            log,
            kernel_limits: limits,
        };
        Ok((probes, calls))
    }

    /// What this kernel, this container or a neighbour keeps the BPF programs from.
    pub fn limits(&self) -> Vec<String> {
        [self.kernel_limits.clone(), self.placement.limits()].concat()
    }

    /// Ready when [`Self::next_report`] may have something. It must then be called until it has not.
    pub fn poll_reports(&self, context: &mut TaskContext) -> Poll<()> {
        ready!(self.ring_ready.poll_read_ready(context)).iter_mut().for_each(|ready| ready.clear_ready());
        Poll::Ready(())
    }

    pub fn next_report(&mut self) -> Option<Report> {
        loop {
            if let Some(report) = self.decoder.decode(&self.ring.next()?) {
                return Some(report);
            }
        }
    }

    pub fn flush_log(&mut self) {
        self.log.iter_mut().for_each(BpfLog::flush);
    }

    /// Attaches whatever it takes to see a process's connections.
    pub fn cover(&mut self, pid: Pid) {
        self.filter.expect(pid);
        self.placement.cover(pid, now());
    }

    pub fn forget(&mut self, pid: Pid) {
        self.filter.forget(pid);
        self.placement.forget(pid, now());
    }

    pub fn watch(&mut self, filter: Filter) {
        if self.filter.set(filter) {
            self.adoption = Adoption::FilterWidened;
        }
    }

    pub fn flow_keys(&self) -> Result<Vec<(SocketKey, FlowKey)>> {
        if self.counters.flows()? == 0 {
            return Ok(Vec::new());
        }
        let heads = self.flows.heads().context("cannot read the flow table")?;
        Ok(heads.into_iter().map(|head| (SocketKey(head.socket), FlowKey(head.id()))).collect())
    }

    /// A flow as it is now. `None` if it has ended.
    pub fn sample(&mut self, key: SocketKey) -> Result<Option<Flow>> {
        run(self.placement.programs.get("sample")?, [key.0, 0]).context("cannot sample a flow")?;
        let report = self.samples.next().and_then(|bytes| self.decoder.decode(&bytes));
        Ok(if let Some(Report::Flow(flow)) = report { Some(flow) } else { None })
    }

    pub fn outer_drop(&self, netns: Netns, node: IpAddr) -> Answer {
        let dropped = self.outer_drops.latest(netns, node).and_then(|raw| self.decoder.dropped(raw));
        dropped.map_or(Answer::Unavailable, Answer::OuterDrop)
    }

    pub fn wants_adoption(&self) -> Result<bool> {
        Ok(match self.adoption {
            Adoption::NotWanted => false,
            Adoption::OnceThereIsRoom => self.counters.flows()? < (self.capacity / 4 * 3).into(),
            Adoption::FilterWidened => true,
        })
    }

    /// Enters the watched processes' open connections that are not in the flow table.
    pub fn adopt(&mut self) -> Result<()> {
        self.adoption = Adoption::NotWanted;
        let adopt = self.placement.programs.get("adopt")?;
        for directory in self.filter.pids().filter_map(|pid| std::fs::File::open(format!("/proc/{pid}")).ok()) {
            let mut next = Some(0);
            while let Some(first) = next {
                let returned =
                    run(adopt, [directory.as_raw_fd() as u64, first]).context("cannot adopt open connections")?;
                next = (returned != 0).then_some(returned.into());
            }
        }
        Ok(())
    }

    pub fn take_connected(&mut self) -> Result<Vec<Connected>> {
        self.counters.take_connected(|pid| self.filter.pids().any(|watched| watched == pid))
    }

    pub fn take_losses(&mut self) -> Result<Losses> {
        let losses = self.counters.take_losses()?;
        if losses.flows > 0 {
            self.adoption = self.adoption.max(Adoption::OnceThereIsRoom);
        }
        Ok(losses)
    }
}

/// Runs a program that is attached to nothing, here and now, and returns its result.
fn run(program: &RawTracePoint, arguments: [u64; 2]) -> Result<u32> {
    let mut options = RawTracePointRunOptions::new();
    options.args[..2].copy_from_slice(&arguments);
    Ok(program.test_run(options)?.return_value)
}
