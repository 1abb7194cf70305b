//! The eBPF programs of `agent-ebpf`: telling them what to watch, and reading what they saw.

mod btf;
pub mod decode;
mod load;
mod placement;
mod programs;
mod syscall;

use std::{
    collections::{HashMap, HashSet},
    os::fd::{AsFd, AsRawFd, BorrowedFd},
};

use anyhow::{Context, Result};
use aya::{
    maps::{self, Array, LpmTrie, MapData, RingBuf, lpm_trie::Key},
    programs::{RawTracePoint, RawTracePointRunOptions, TestRun},
};
pub use decode::Report;
use hookwatch_common::{Endpoint, Successes, TargetKey, Totals, Watch, follow};
pub use load::check_host;

use self::{decode::Decoder, placement::Placement};
use crate::{
    diagnose::Filter,
    model::{Connected, Handshakes, Netns, Pid},
};

pub struct Options<'a> {
    pub names: &'a [String],
    pub flows: u32,
    pub ring_bytes: u32,
    /// Do without what Linux 5.10 lacks.
    pub oldest_kernel: bool,
}

/// Lends aya's `Pod` to the shared records, whose crate does not know aya.
#[repr(transparent)]
#[derive(Clone, Copy)]
struct Plain<T>(T);

// SAFETY: bytemuck's `Pod` promises all that aya's does: no padding, and any bytes are valid.
unsafe impl<T: bytemuck::Pod> aya::Pod for Plain<T> {}

pub struct Probes {
    pub placement: Placement,
    ring: RingBuf<MapData>,
    samples: RingBuf<MapData>,
    flows: MapData,
    /// Kept between samples for its capacity.
    keys: Vec<u64>,
    processes: maps::HashMap<MapData, u32, Plain<Watch>>,
    ranges: LpmTrie<MapData, Plain<Endpoint>, u8>,
    targets: maps::HashMap<MapData, Plain<TargetKey>, Plain<Successes>>,
    totals: Array<MapData, Plain<Totals>>,
    decoder: Decoder,
    filter: Filter,
    /// Each watched process's share of the flow table.
    owners: HashMap<Pid, u32>,
    ignored: HashSet<Pid>,
    counted: HashMap<TargetKey, Successes>,
    /// Whether probes may have to be attached through `perf_event_open`.
    pub needs_perf_events: bool,
    /// What this kernel, or this container, cannot show.
    pub limits: Vec<String>,
}

impl Probes {
    pub fn attach(options: &Options) -> Result<Self> {
        let load::Loaded { mut programs, layout, limits } = load::load(options)?;
        let mut map = |name| programs.ebpf.take_map(name).with_context(|| format!("the object has no map {name}"));
        let maps::Map::HashMap(flows) = map("FLOWS")? else { anyhow::bail!("FLOWS is not a hash map") };
        // The coarse clock ticks once a jiffy.
        let jiffy = nix::time::clock_getres(nix::time::ClockId::CLOCK_MONOTONIC_COARSE)?.into();
        Ok(Self {
            ring: map("REPORTS")?.try_into()?,
            samples: map("SAMPLES")?.try_into()?,
            flows,
            keys: Vec::new(),
            processes: map("PROCESSES")?.try_into()?,
            ranges: map("RANGES")?.try_into()?,
            targets: map("TARGETS")?.try_into()?,
            totals: map(".bss")?.try_into()?,
            placement: Placement::new(programs, layout.sockets_keep_cgroup),
            owners: HashMap::new(),
            ignored: HashSet::new(),
            decoder: Decoder { jiffy, drop_reasons: layout.drop_reasons },
            filter: Filter::default(),
            counted: HashMap::new(),
            needs_perf_events: !layout.uprobe_links,
            limits,
        })
    }

    /// Readable when [`Self::next_report`] has something.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }

    pub fn next_report(&mut self) -> Option<Report> {
        loop {
            if let Some(report) = self.decoder.decode(&self.ring.next()?) {
                return Some(report);
            }
        }
    }

    /// Reports every flow as it is now.
    pub fn sample(&mut self, mut each: impl FnMut(Report)) -> Result<()> {
        syscall::flow_keys(self.flows.fd().as_fd(), &mut self.keys).context("cannot read the flow table")?;
        let sample = self.placement.programs.get("sample")?;
        for key in &self.keys {
            run(sample, [*key, 0]).context("cannot sample a flow")?;
            let report = self.samples.next().and_then(|bytes| self.decoder.decode(&bytes));
            report.into_iter().for_each(&mut each);
        }
        Ok(())
    }

    /// Enters the watched processes' open connections that are not in the flow table.
    pub fn adopt(&mut self) -> Result<()> {
        let adopt = self.placement.programs.get("adopt")?;
        for directory in self.filter.processes.keys().filter_map(|pid| std::fs::File::open(format!("/proc/{pid}")).ok())
        {
            let mut next = Some(0);
            while let Some(first) = next {
                let arguments = [directory.as_raw_fd() as u64, first];
                let returned = run(adopt, arguments).context("cannot adopt open connections")?;
                next = (returned != 0).then_some(returned.into());
            }
        }
        Ok(())
    }

    pub fn totals(&self) -> Result<Totals> {
        Ok(self.totals.get(&0, 0)?.0)
    }

    /// Attaches whatever it takes to see a process's connections.
    pub fn cover(&mut self, pid: Pid, uid: u32, netns: Netns) {
        self.ignored.remove(&pid);
        self.owners.insert(pid, hookwatch_common::owner(uid, netns.0));
        self.placement.cover(pid, super::now());
    }

    pub fn forget(&mut self, pid: Pid) {
        self.owners.remove(&pid);
        self.placement.forget(pid, super::now());
    }

    /// Stops the probes from following a process for its name alone.
    pub fn ignore(&mut self, pid: Pid) {
        if self.ignored.len() < hookwatch_common::MAX_PROCESSES as usize && self.ignored.insert(pid) {
            let _ = self.processes.insert(pid.0, watch(follow::NOTHING, 0), 0);
        }
    }

    pub fn ignore_only(&mut self, pids: &[Pid]) {
        self.ignored.extract_if(|pid| !pids.contains(pid)).for_each(|pid| drop(self.processes.remove(&pid.0)));
        pids.iter().for_each(|pid| self.ignore(*pid));
    }

    /// Says whether the filter now lets through something that it did not before.
    pub fn set_filter(&mut self, filter: Filter) -> bool {
        let (old, new) = (prefixes(&self.filter), prefixes(&filter));
        // Ranges first: once a process is known, only they let its connections through.
        let refused = new
            .difference(&old)
            .filter(|(length, to)| self.ranges.insert(&Key::new(*length, Plain(*to)), 1, 0).is_err())
            .count();
        if refused > 0 {
            tracing::warn!("{refused} ranges and addresses do not fit the probes' filter, and are not watched");
        }
        let mut wider = !new.is_subset(&old);
        for (pid, everything) in
            filter.processes.iter().filter(|(pid, everything)| self.filter.processes.get(pid) != Some(everything))
        {
            let follow = if *everything { follow::EVERYTHING } else { follow::RANGES };
            let owner = self.owners.get(pid).copied().unwrap_or_default();
            // Left out, a process is still followed by its name.
            wider |= self.processes.insert(pid.0, watch(follow, owner), 0).is_ok();
        }
        for pid in self.filter.processes.keys().filter(|pid| !filter.processes.contains_key(pid)) {
            let _ = self.processes.remove(&pid.0);
        }
        for (length, to) in old.difference(&new) {
            let _ = self.ranges.remove(&Key::new(*length, Plain(*to)));
        }
        self.filter = filter;
        wider
    }

    /// The connections that have succeeded since the last call.
    pub fn connected(&mut self) -> Vec<Connected> {
        let now: HashMap<_, _> = self.targets.iter().flatten().map(|(key, successes)| (key.0, successes.0)).collect();
        let mut connected = Vec::new();
        for (key, total) in &now {
            let mut handshakes = Handshakes { buckets: total.buckets, total_ns: total.total_ns };
            if let Some(before) = self.counted.get(key).filter(|before| before.since == total.since) {
                handshakes.total_ns = total.total_ns.saturating_sub(before.total_ns);
                handshakes.buckets = std::array::from_fn(|i| total.buckets[i].saturating_sub(before.buckets[i]));
            }
            if handshakes.count() > 0 {
                let latest = (decode::address(total.local), decode::address(total.peer));
                connected.push(Connected { pid: Pid(key.pid), asked: decode::address(key.asked), handshakes, latest });
            } else if !self.filter.processes.contains_key(&Pid(key.pid)) {
                let _ = self.targets.remove(&Plain(*key));
            }
        }
        self.counted = now;
        connected
    }
}

fn watch(follow: u32, owner: u32) -> Plain<Watch> {
    Plain(Watch { since: super::now().0.as_nanos() as u64, follow, owner })
}

/// Runs a program that is attached to nothing, here and now, and returns its result.
fn run(program: &RawTracePoint, arguments: [u64; 2]) -> Result<u32> {
    let mut options = RawTracePointRunOptions::new();
    options.args[..2].copy_from_slice(&arguments);
    Ok(program.test_run(options)?.return_value)
}

fn prefixes(filter: &Filter) -> HashSet<(u32, Endpoint)> {
    let ranges = filter.ranges.iter().map(|range| {
        (u32::from(128 - range.max_prefix_len() + range.prefix_len()), decode::endpoint(range.network(), 0))
    });
    ranges.chain(filter.addresses.iter().map(|address| (144, decode::endpoint(address.ip(), address.port())))).collect()
}
