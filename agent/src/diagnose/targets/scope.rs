//! Which processes and destinations are watched, and what they are called.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
};

use ipnet::IpNet;

use super::directory::{Directory, Target};
use crate::model::{
    CacheFreshness, Cluster, Coverage, Filter, Moment, Netns, OwnWebhook, Pid, Process, Profile, Subject, TargetNames,
    Webhook, WebhookAddress, WebhookKind, WebhookName,
};

const MOST_DIALLED: usize = 512;

#[derive(Debug, Default)]
pub struct Scope {
    /// From `--cidr`.
    chosen: Vec<IpNet>,
    /// The agent's own network namespace.
    pub home: Netns,
    /// The namespace whose apiservers belong to the cluster that the agent has credentials for.
    named: Option<Netns>,
    processes: BTreeMap<Pid, Arc<Process>>,
    /// The webhooks in each process's own files.
    own_webhooks: BTreeMap<Pid, Directory>,
    /// What each process was seen to dial for its webhooks, most recent last. This needs no API.
    dialled: BTreeMap<Pid, Vec<(WebhookAddress, SocketAddr)>>,
    /// Each egress proxy on this host, with the apiserver for which it dials.
    proxies: BTreeMap<Pid, Pid>,
    /// This host's name.
    pub node: Arc<str>,
    pub cluster: Arc<Cluster>,
    pub directory: Directory,
    pub names: CacheFreshness,
}

impl Scope {
    pub fn new(chosen: Vec<IpNet>, home: Netns, node: &str) -> Self {
        Self { chosen, home, node: node.into(), ..Self::default() }
    }

    pub fn add(&mut self, process: Process) {
        self.own_webhooks.insert(process.pid, Directory::of_own_webhooks(&process.profile));
        self.processes.insert(process.pid, process.into());
        self.choose_named();
    }

    /// Takes in a new reading of a process's files. Says whether anything has changed.
    pub fn set_own_webhooks(&mut self, pid: Pid, mut own_webhooks: Vec<OwnWebhook>) -> bool {
        let Some(process) = self.processes.get(&pid) else { return false };
        // One lost answer does not mean that the addresses have changed.
        for own in own_webhooks.iter_mut().filter(|own| own.addresses.is_none()) {
            let earlier = process.profile.own_webhooks.iter().find(|it| it.webhook.server == own.webhook.server);
            own.addresses = earlier.and_then(|earlier| earlier.addresses.clone());
        }
        let has_changed = own_webhooks != process.profile.own_webhooks;
        let profile = Profile { own_webhooks, ..process.profile.clone() };
        self.add(Process { profile, ..Process::clone(process) });
        has_changed
    }

    pub fn remove(&mut self, pid: Pid) -> Option<Arc<Process>> {
        self.own_webhooks.remove(&pid);
        self.dialled.remove(&pid);
        self.proxies.retain(|proxy, apiserver| ![*proxy, *apiserver].contains(&pid));
        let process = self.processes.remove(&pid);
        self.choose_named();
        process
    }

    pub fn add_proxy(&mut self, proxy: Pid, apiserver: Pid) {
        if self.processes.contains_key(&apiserver) && !self.processes.contains_key(&proxy) {
            self.proxies.insert(proxy, apiserver);
        }
    }

    /// A proxy's connections count as its apiserver's.
    pub fn dialling_for(&self, pid: Pid) -> Pid {
        self.proxies.get(&pid).copied().unwrap_or(pid)
    }

    pub fn set_cluster(&mut self, cluster: Arc<Cluster>, names: CacheFreshness, now: Moment) {
        self.directory = self.directory.updated(&cluster, names, now);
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

    pub fn process(&self, pid: Pid) -> Option<&Arc<Process>> {
        self.processes.get(&pid)
    }

    pub fn processes(&self) -> impl Iterator<Item = &Arc<Process>> {
        self.processes.values()
    }

    pub fn target(&self, process: &Process, address: SocketAddr) -> Option<&Arc<Target>> {
        let named = self.directory.find(address).filter(|_| self.is_named(process));
        named.or_else(|| self.own_webhooks.get(&process.pid)?.find(address))
    }

    /// The name of a server's row in `status`. With no API, that is the one address of its flows.
    pub fn row_name(&self, netns: Netns, server: &WebhookAddress) -> String {
        let has_api = self.names != CacheFreshness::None && self.named == Some(netns);
        let processes = self.processes().filter(|process| process.netns == netns && !process.profile.dials_pods);
        let mut dialled = processes.flat_map(|process| self.dialled(process.pid)).filter(|(own, _)| own == server);
        match (dialled.next(), dialled.next()) {
            (Some((_, only)), None) if !has_api => only.to_string(),
            _ => server.name(),
        }
    }

    pub fn server_dialled_at(&self, process: &Process, address: SocketAddr) -> Option<&WebhookAddress> {
        self.dialled(process.pid).find(|(_, own)| *own == address).map(|(server, _)| server)
    }

    /// Those that the cluster or a process's files list, of any kind and configuration.
    pub fn webhooks_named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Webhook> {
        let own = self.processes().flat_map(|process| &process.profile.own_webhooks).map(|own| &own.webhook);
        let listed = self.directory.webhooks_named(name, &self.cluster);
        listed.chain(own.filter(move |webhook| webhook.id.name == name))
    }

    /// The listed webhook that a call was for, unless several fit. The call shows all but its configuration.
    pub fn called<'a>(&'a self, webhook: &'a WebhookName, server: Option<&WebhookAddress>) -> Option<&'a Webhook> {
        let mut fitting = self.fitting(webhook, server);
        fitting.pop().filter(|_| fitting.is_empty())
    }

    /// Webhooks of one name, one server and the same settings cannot be told apart, so all of them are named.
    pub fn may_have_called(
        &self,
        process: &Process,
        webhook: &WebhookName,
        server: Option<&WebhookAddress>,
    ) -> Vec<WebhookName> {
        let is_in_doubt = webhook.configuration.is_none() && server.is_some() && self.is_named(process);
        match is_in_doubt.then(|| self.fitting(webhook, server)) {
            Some(namesakes) if namesakes.len() > 1 => namesakes.iter().map(|listed| listed.id.clone()).collect(),
            _ => vec![webhook.clone()],
        }
    }

    fn fitting<'a>(&'a self, webhook: &'a WebhookName, server: Option<&WebhookAddress>) -> Vec<&'a Webhook> {
        // A call to an aggregated API shows only the address that its Service was resolved to.
        let server = server.filter(|_| webhook.kind != WebhookKind::Aggregated);
        let is_at_server =
            |it: &Webhook| server.is_none_or(|server| it.server == *server || self.cluster.server_of(it) == server);
        let namesakes = self.webhooks_named(&webhook.name);
        let mut fitting = Vec::from_iter(namesakes.filter(|it| it.id.is(webhook) && is_at_server(it)));
        if fitting.len() > 1 {
            fitting.retain(|it| {
                (it.id.failure_policy, it.id.timeout_seconds) == (webhook.failure_policy, webhook.timeout_seconds)
            });
        }
        fitting
    }

    /// Adds the configuration to a webhook that was called, and gives the server at which the call ends up.
    pub fn identify(
        &self,
        process: &Process,
        webhook: &mut WebhookName,
        server: Option<WebhookAddress>,
    ) -> Option<WebhookAddress> {
        if webhook.kind.is_in_a_file() {
            return identify_own(process, webhook, server);
        }
        let Some(listed) = self.called(webhook, server.as_ref()).filter(|_| self.is_named(process)) else {
            return server;
        };
        let (configuration, server) = (listed.id.configuration.clone(), self.cluster.server_of(listed).clone());
        webhook.configuration = configuration;
        Some(server)
    }

    /// Whether a request that the aggregator passes on is for no aggregated API, but for another apiserver.
    pub fn is_for_a_peer(&self, process: &Process, api: &WebhookName, server: Option<&WebhookAddress>) -> bool {
        let address = server.and_then(WebhookAddress::socket_address);
        self.names == CacheFreshness::Current
            && self.is_named(process)
            && self.called(api, None).is_none()
            && address.is_some_and(|address| !self.covers(process, address))
    }

    /// For a diagnosis about a server of the first cluster.
    pub fn subject_of(&self, server: &WebhookAddress, backend: Option<SocketAddr>) -> Subject {
        let netns = self.first_netns();
        let unlisted = || TargetNames {
            target: Some(self.row_name(netns, server)),
            service: server.service().cloned(),
            ..TargetNames::default()
        };
        let names = self.target_of_server(netns, server).map_or_else(unlisted, |target| target.names(backend));
        Subject { names, ..Subject::default() }
    }

    /// Those of the cluster, and those of every process.
    pub fn all_targets(&self) -> impl Iterator<Item = &Arc<Target>> {
        self.own_webhooks.values().chain([&self.directory]).flat_map(|directory| &directory.targets)
    }

    /// A process's own webhooks, and those of the cluster if it belongs to that.
    pub fn targets(&self, process: &Process) -> impl Iterator<Item = &Arc<Target>> {
        let named = if self.is_named(process) { &self.directory.targets[..] } else { &[] };
        named.iter().chain(self.own_targets(process))
    }

    pub fn own_targets(&self, process: &Process) -> impl Iterator<Item = &Arc<Target>> + use<'_> {
        self.own_webhooks.get(&process.pid).into_iter().flat_map(|own| &own.targets)
    }

    pub fn target_of_server(&self, netns: Netns, server: &WebhookAddress) -> Option<&Arc<Target>> {
        let own = || {
            let mut processes = self.processes().filter(|process| process.netns == netns);
            processes.find_map(|process| self.own_webhooks.get(&process.pid)?.of_server(server))
        };
        self.directory.of_server(server).filter(|_| self.first_netns() == netns).or_else(own)
    }

    /// Says whether that is news.
    pub fn note_dialled(&mut self, pid: Pid, server: &WebhookAddress, address: SocketAddr) -> bool {
        let known = self.dialled.entry(pid).or_default();
        if known.iter().any(|(own, to)| (own, *to) == (server, address)) {
            return false;
        }
        // An address that has passed to another Service no longer stands for the old one.
        known.retain(|(own, to)| *to != address || own.service().is_none() || server.service().is_none());
        known.drain(..(known.len() + 1).saturating_sub(MOST_DIALLED));
        known.push((server.clone(), address));
        true
    }

    /// Forgets the addresses of the idle servers that the cluster no longer has. Says whether there were any.
    pub fn forget_dialled(&mut self, is_idle: impl Fn(&WebhookAddress) -> bool) -> bool {
        if self.names != CacheFreshness::Current {
            return false;
        }
        let named = self
            .dialled
            .iter_mut()
            .filter(|(pid, _)| self.processes.get(pid).map(|process| process.netns) == self.named);
        let is_gone = |(server, _): &mut (WebhookAddress, SocketAddr)| {
            is_idle(server)
                && self.own_webhooks.values().chain([&self.directory]).all(|it| it.of_server(server).is_none())
        };
        named.map(|(_, known)| known.extract_if(.., is_gone).count()).sum::<usize>() > 0
    }

    fn dialled(&self, pid: Pid) -> impl Iterator<Item = &(WebhookAddress, SocketAddr)> {
        self.dialled.get(&pid).into_iter().flatten()
    }

    /// The addresses that a process's calls to a server may go to. Empty if none is known.
    pub fn addresses_of(&self, process: &Process, server: &WebhookAddress) -> Vec<SocketAddr> {
        let named = self.target_of_server(process.netns, server).into_iter();
        let named =
            named.flat_map(|target| target.addresses().chain(target.retired.iter().map(|endpoint| endpoint.address)));
        named.chain(self.dialled(process.pid).filter(|(own, _)| own == server).map(|(_, address)| *address)).collect()
    }

    /// Whether an address is known to be that of some webhook.
    pub fn is_claimed(&self, process: &Process, address: SocketAddr) -> bool {
        self.target(process, address).is_some() || self.server_dialled_at(process, address).is_some()
    }

    /// The namespace of the cluster that needs no label to tell it from others.
    pub fn first_netns(&self) -> Netns {
        self.named.unwrap_or(self.home)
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
        let endpoints_known = self.is_named(process) && self.names == CacheFreshness::Current;
        self.chosen.is_empty()
            && !process.profile.egress.is_tunnel()
            && !endpoints_known
            && (process.profile.dials_pods
                || process.profile.is_tunnel_agent
                || self.service_ranges(process).next().is_none())
    }

    pub fn covers(&self, process: &Process, address: SocketAddr) -> bool {
        let within = |range: IpNet| range.contains(&address.ip());
        let in_range = if self.chosen.is_empty() {
            self.service_ranges(process).any(within)
        } else {
            self.chosen.iter().copied().any(within)
        };
        let Profile { other_ports, pod_ranges, has_kubelet, .. } = &process.profile;
        // The apiserver dials no pod that is not ready. The kubelet does, to learn when it is.
        let endpoint = self
            .target(process, address)
            .and_then(|target| target.endpoints.as_ref()?.iter().find(|it| it.address == address));
        if *has_kubelet && endpoint.is_some_and(|endpoint| !endpoint.ready) {
            return false;
        }
        let may_be_webhook = || {
            pod_ranges.iter().copied().any(within)
                || !(address.ip().is_loopback() || other_ports.contains(&address.port()))
        };
        in_range || self.is_claimed(process, address) || (self.dials_anywhere(process) && may_be_webhook())
    }

    pub fn filter(&self) -> Filter {
        let coverage =
            |process: &Process| if self.dials_anywhere(process) { Coverage::Everything } else { Coverage::Listed };
        let proxies = self.proxies.iter().filter_map(|(proxy, apiserver)| Some((*proxy, self.process(*apiserver)?)));
        Filter {
            processes: (self.processes.iter().map(|(pid, process)| (*pid, process)).chain(proxies))
                .map(|(pid, process)| (pid, coverage(process)))
                .collect(),
            kubelets: self
                .processes()
                .filter(|process| process.profile.has_kubelet)
                .map(|process| process.pid)
                .collect(),
            ranges: self
                .processes()
                .flat_map(|process| self.ranges(process))
                .chain(self.chosen.iter().copied())
                .collect(),
            addresses: (self.own_webhooks.values().chain([&self.directory]).flat_map(Directory::addresses))
                .chain(self.dialled.values().flatten().map(|(_, address)| *address))
                .collect(),
        }
    }
}

/// Such a call shows only its kind and its host. It has no port if its URL has none.
fn identify_own(
    process: &Process,
    webhook: &mut WebhookName,
    server: Option<WebhookAddress>,
) -> Option<WebhookAddress> {
    let listed = process.profile.own_webhooks.iter().map(|own| &own.webhook).filter(|it| it.id.kind == webhook.kind);
    let at_its_host = listed.filter(|it| server.as_ref().is_none_or(|server| server.host() == it.server.host()));
    let Some(own) = at_its_host.min_by_key(|it| Some(&it.server) != server.as_ref()) else { return server };
    *webhook = own.id.clone();
    Some(own.server.clone())
}
