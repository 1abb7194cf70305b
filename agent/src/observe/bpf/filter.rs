//! Telling the BPF programs which processes and destinations to follow.

use std::collections::HashSet;

use aya::maps::{self, LpmTrie, MapData, lpm_trie::Key};
use hookwatch_common::{MAX_PROCESSES, RawEndpoint, Watch, follow};

use super::{Plain, decode};
use crate::{
    model::{Coverage, Filter, Pid},
    observe::now,
};

/// A key of the `RANGES` map: so many leading bits of an address and its port.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Prefix {
    bits: u32,
    start: RawEndpoint,
}

impl Prefix {
    fn key(&self) -> Key<Plain<RawEndpoint>> {
        Key::new(self.bits, Plain(self.start))
    }
}

pub struct KernelFilter {
    processes: maps::HashMap<MapData, u32, Plain<Watch>>,
    ranges: LpmTrie<MapData, Plain<RawEndpoint>, u8>,
    current: Filter,
    /// The processes that are watched, whether or not a filter lists them yet.
    expected: HashSet<Pid>,
    ignored: HashSet<Pid>,
}

impl KernelFilter {
    pub(super) fn new(processes: maps::Map, ranges: maps::Map) -> anyhow::Result<Self> {
        let (processes, ranges) = (processes.try_into()?, ranges.try_into()?);
        Ok(Self { processes, ranges, current: Filter::default(), expected: HashSet::new(), ignored: HashSet::new() })
    }

    pub fn pids(&self) -> impl Iterator<Item = Pid> {
        self.current.processes.keys().copied()
    }

    /// Until a filter lists the process, all its connections are followed.
    pub(super) fn expect(&mut self, pid: Pid) {
        self.ignored.remove(&pid);
        self.expected.insert(pid);
        let _ = self.processes.insert(pid.0, Plain(watch(follow::EVERYTHING)), 0);
    }

    pub(super) fn forget(&mut self, pid: Pid) {
        self.current.processes.remove(&pid);
        if self.expected.remove(&pid) {
            let _ = self.processes.remove(&pid.0);
        }
    }

    /// Stops the BPF programs from following a process for its name alone.
    pub fn ignore(&mut self, pid: Pid) {
        if self.ignored.len() < MAX_PROCESSES as usize || self.ignored.contains(&pid) {
            self.ignored.insert(pid);
            let _ = self.processes.insert(pid.0, Plain(watch(follow::NOTHING)), 0);
        }
    }

    /// Makes room by dropping those that no longer run.
    pub fn forget_ended(&mut self) {
        let ended = self.ignored.extract_if(|pid| !std::path::Path::new(&format!("/proc/{pid}")).exists());
        ended.for_each(|pid| drop(self.processes.remove(&pid.0)));
    }

    /// Says whether the filter now lets through something that it did not before.
    pub(super) fn set(&mut self, mut filter: Filter) -> bool {
        filter.processes.retain(|pid, _| self.expected.contains(pid));
        let (old, new) = (prefixes(&self.current), prefixes(&filter));
        // Ranges first: once a process is listed, only they let its connections through.
        let refused = new.difference(&old).filter(|prefix| self.ranges.insert(&prefix.key(), 1, 0).is_err()).count();
        if refused > 0 {
            tracing::warn!("{refused} ranges and addresses do not fit the probes' filter, and are not watched");
        }
        let mut wider = !new.is_subset(&old);
        for (pid, coverage) in filter.processes.iter().filter(|(pid, new)| self.current.processes.get(pid) != Some(new))
        {
            let follow = if *coverage == Coverage::Everything { follow::EVERYTHING } else { follow::RANGES };
            let watch = Watch { has_kubelet: filter.kubelets.contains(pid).into(), ..watch(follow) };
            wider |= self.processes.insert(pid.0, Plain(watch), 0).is_ok();
        }
        old.difference(&new).for_each(|prefix| drop(self.ranges.remove(&prefix.key())));
        self.current = filter;
        wider
    }
}

fn watch(follow: u32) -> Watch {
    Watch { since: now().0.as_nanos() as u64, follow, has_kubelet: 0 }
}

fn prefixes(filter: &Filter) -> HashSet<Prefix> {
    let ranges = filter.ranges.iter().map(|range| Prefix {
        bits: u32::from(128 - range.max_prefix_len() + range.prefix_len()),
        start: decode::endpoint(range.network(), 0),
    });
    let addresses = filter.addresses.iter().map(|to| Prefix { bits: 144, start: decode::endpoint(to.ip(), to.port()) });
    ranges.chain(addresses).collect()
}
