//! Which processes and destinations are watched, and what they are called.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
};

use ipnet::IpNet;

use super::directory::{Directory, Target};
use crate::model::{Cluster, Coverage, Filter, Names, Netns, Pid, Process};

#[derive(Debug, Default)]
pub struct Scope {
    /// From `--cidr`.
    chosen: Vec<IpNet>,
    /// The agent's own network namespace.
    pub home: Netns,
    /// The namespace whose apiservers belong to the cluster that the agent has credentials for.
    named: Option<Netns>,
    processes: BTreeMap<Pid, Process>,
    pub cluster: Cluster,
    pub directory: Directory,
    pub names: Names,
}

impl Scope {
    pub fn new(chosen: Vec<IpNet>, home: Netns) -> Self {
        Self { chosen, home, ..Self::default() }
    }

    pub fn add(&mut self, process: Process) {
        self.processes.insert(process.pid, process);
        self.choose_named();
    }

    pub fn remove(&mut self, pid: Pid) -> Option<Process> {
        let process = self.processes.remove(&pid);
        self.choose_named();
        process
    }

    pub fn set_cluster(&mut self, cluster: Cluster, names: Names) {
        self.directory = Directory::new(&cluster, names);
        (self.cluster, self.names) = (cluster, names);
    }

    /// Apiservers in other namespaces serve other clusters, whose addresses may be the same as
    /// ours. They get our names only when there is no doubt about who is meant.
    fn choose_named(&mut self) {
        let all: BTreeSet<_> = self.processes.values().map(|process| process.netns).collect();
        self.named = match all.len() {
            _ if all.contains(&self.home) => Some(self.home),
            1 => all.first().copied(),
            _ => self.named.filter(|named| all.contains(named)),
        };
    }

    pub fn is_named(&self, process: &Process) -> bool {
        self.named == Some(process.netns)
    }

    pub fn process(&self, pid: Pid) -> Option<&Process> {
        self.processes.get(&pid)
    }

    pub fn processes(&self) -> impl Iterator<Item = &Process> {
        self.processes.values()
    }

    pub fn target(&self, process: &Process, address: SocketAddr) -> Option<&Arc<Target>> {
        self.directory.find(address).filter(|_| self.is_named(process))
    }

    fn service_ranges<'a>(&'a self, process: &'a Process) -> impl Iterator<Item = IpNet> + 'a {
        let clusters = if self.is_named(process) { &self.cluster.ranges[..] } else { &[] };
        let assumed_wrongly = process.profile.ranges_assumed && !(clusters.is_empty() && self.chosen.is_empty());
        let own = if assumed_wrongly { &[] } else { &process.profile.service_ranges[..] };
        // `--cidr` may name pod ranges too, so it stands in only where nothing else is known.
        let chosen = if own.is_empty() && clusters.is_empty() { &self.chosen[..] } else { &[] };
        own.iter().chain(clusters).chain(chosen).copied()
    }

    /// The ranges that are watched for a process.
    pub fn ranges(&self, process: &Process) -> Vec<IpNet> {
        let mut seen = BTreeSet::new();
        let all: Vec<_> =
            if self.chosen.is_empty() { self.service_ranges(process).collect() } else { self.chosen.clone() };
        all.into_iter().filter(|range| seen.insert(*range)).collect()
    }

    /// The service range that makes `address` a ClusterIP.
    pub fn service_range(&self, process: &Process, address: SocketAddr) -> Option<IpNet> {
        let listed = self.service_ranges(process).find(|range| range.contains(&address.ip()));
        match self.target(process, address) {
            Some(target) if target.cluster_ips.contains(&address) => listed.or(Some(address.ip().into())),
            Some(target) if !target.resolved.contains(&address) => None,
            _ => listed,
        }
    }

    /// Whether a process dials pods whose addresses nothing lists.
    fn dials_anywhere(&self, process: &Process) -> bool {
        let endpoints_known = self.is_named(process) && self.names == Names::Current;
        self.chosen.is_empty()
            && !endpoints_known
            && (process.profile.dials_pods || self.service_ranges(process).next().is_none())
    }

    pub fn covers(&self, process: &Process, address: SocketAddr) -> bool {
        let within = |range: IpNet| range.contains(&address.ip());
        let in_range = if self.chosen.is_empty() {
            self.service_ranges(process).any(within)
        } else {
            self.chosen.iter().copied().any(within)
        };
        let elsewhere = || !address.ip().is_loopback() && !process.profile.other_ports.contains(&address.port());
        in_range || self.target(process, address).is_some() || (self.dials_anywhere(process) && elsewhere())
    }

    pub fn filter(&self) -> Filter {
        Filter {
            processes: self
                .processes()
                .map(|process| {
                    (process.pid, if self.dials_anywhere(process) { Coverage::Everything } else { Coverage::Listed })
                })
                .collect(),
            ranges: self
                .processes()
                .flat_map(|process| self.ranges(process))
                .chain(self.chosen.iter().copied())
                .collect(),
            addresses: self.directory.addresses().collect(),
        }
    }
}
