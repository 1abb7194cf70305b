//! From an address to the Service and the webhooks behind it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use serde_json::json;

use crate::model::{
    Availability, CacheFreshness, CallError, Cluster, Command, DefinedIn, Diagnosis, Endpoint, FailurePolicy, Fix,
    Labels, Moment, NetworkPolicy, Pod, Profile, Protocol, Subject, TargetNames, Webhook, WebhookAddress, WebhookKind,
    WebhookName,
};

/// One port of a Service, or one host and port of a URL, with all the webhooks that name it.
#[derive(Clone, Debug)]
pub struct Target {
    /// The Service, or the URL's host and port.
    pub name: Arc<str>,
    pub server: WebhookAddress,
    pub webhooks: Vec<WebhookName>,
    /// The apiserver dials the first.
    pub cluster_ips: Vec<SocketAddr>,
    /// What a URL's host or an ExternalName resolves to.
    pub resolved: Vec<SocketAddr>,
    /// `None` where they are not known.
    pub endpoints: Option<Vec<Endpoint>>,
    pub retired: Vec<Endpoint>,
    /// The Service's selector, its pods if they may be read, and its namespace's policies.
    pub selector: Labels,
    pub pods: Option<Vec<Pod>>,
    pub policies: Vec<NetworkPolicy>,
    /// Those of its webhooks that are called, and fail closed, when its own pods are created.
    pub blocking_own_pods: Vec<WebhookName>,
    pub absence: Option<Absence>,
    /// The first of its aggregated APIs that the apiserver has just said is unavailable.
    pub unavailable: Option<UnavailableApi>,
    /// It has aggregated APIs, and the apiserver has just said that all of them are available.
    pub is_available: bool,
    pub with_unreadable_bundles: Vec<WebhookName>,
    /// Its certificates are renewed only on their last day.
    pub is_renewed_late: bool,
    /// The commands that remove its webhooks and no other, if its Service is gone or has no pod.
    pub removals: BTreeSet<Command>,
    /// The API has not confirmed all this lately.
    pub stale: bool,
    /// When it got a ready endpoint after having none, if that was seen.
    pub ready_since: Option<Moment>,
    /// When each of the retired endpoints left, if that was seen.
    pub left_at: BTreeMap<SocketAddr, Moment>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct UnavailableApi {
    pub name: String,
    pub reason: String,
    pub error: CallError,
}

/// What a `clientConfig` names that is not there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Absence {
    Service,
    Port,
    Address,
}

impl Target {
    pub fn new(server: &WebhookAddress, webhooks: &[&Webhook], cluster: &Cluster, names: CacheFreshness) -> Self {
        let port = server.port();
        let apis =
            || webhooks.iter().filter(|it| it.id.kind == WebhookKind::Aggregated && names == CacheFreshness::Current);
        let unavailable = apis().find_map(|api| match api.availability.clone()? {
            Availability::Available => None,
            Availability::Unavailable { reason, error } => {
                Some(UnavailableApi { name: api.id.name.clone(), reason, error })
            }
        });
        let mut target = Self {
            name: server.name().into(),
            server: server.clone(),
            webhooks: webhooks.iter().map(|webhook| webhook.id.clone()).collect(),
            cluster_ips: Vec::new(),
            resolved: Vec::new(),
            endpoints: None,
            retired: Vec::new(),
            selector: Labels::default(),
            pods: None,
            removals: BTreeSet::new(),
            policies: Vec::new(),

            blocking_own_pods: Vec::new(),
            absence: None,
            unavailable,
            is_available: apis().next().is_some()
                && apis().all(|api| api.availability == Some(Availability::Available)),
            with_unreadable_bundles: webhooks
                .iter()
                .filter(|it| it.has_an_unreadable_bundle())
                .map(|it| it.id.clone())
                .collect(),
            is_renewed_late: webhooks.iter().any(|webhook| webhook.is_renewed_late()),
            ready_since: None,
            left_at: BTreeMap::new(),
            stale: names == CacheFreshness::Stale,
        };
        let at_port = |ips: &[IpAddr]| ips.iter().map(|ip| SocketAddr::new(*ip, port)).collect::<Vec<_>>();
        let host = match server {
            _ if server.is_the_apiserver() => None,
            WebhookAddress::Url { host, .. } => Some(host),
            WebhookAddress::Service { name, .. } => match cluster.services.get(name) {
                Some(Some(service)) if service.external_name.is_none() => {
                    target.cluster_ips = at_port(&service.cluster_ips);
                    target.selector = service.selector.clone();
                    target.pods = cluster.pods.get(name).cloned();
                    target.policies = cluster.policies.get(name.parts().0).cloned().unwrap_or_default();

                    let port_name = service.ports.get(&port);
                    let serving = |all: &[Endpoint]| {
                        let mut own = all.to_vec();
                        own.retain(|endpoint| Some(&endpoint.port_name) == port_name);
                        own
                    };
                    target.endpoints = service.endpoints.as_deref().filter(|_| port_name.is_some()).map(serving);
                    target.retired = serving(&service.retired);
                    target.absence = port_name.is_none().then_some(Absence::Port);
                    None
                }
                Some(Some(service)) => service.external_name.as_ref(),
                known => {
                    target.absence = known.map(|_| Absence::Service);
                    if known.is_some() {
                        target.removals = removals(webhooks, cluster);
                    }
                    None
                }
            },
        };
        target.note_how_pods_are_created(webhooks, cluster);
        if let Some(host) = host {
            let ips = host.parse().map(|ip| vec![ip]).ok().or_else(|| cluster.hosts.get(host).cloned());
            target.absence = ips.as_ref().is_some_and(Vec::is_empty).then_some(Absence::Address);
            target.resolved = at_port(&ips.unwrap_or_default());
        }
        target
    }

    fn note_how_pods_are_created(&mut self, webhooks: &[&Webhook], cluster: &Cluster) {
        if !self.selector.is_empty() && self.pods.as_ref().is_some_and(Vec::is_empty) {
            self.removals = removals(webhooks, cluster);
        }
        let blocking = webhooks.iter().filter(|webhook| self.has_its_pods_blocked_by(webhook, cluster));
        self.blocking_own_pods = blocking.map(|webhook| webhook.id.clone()).collect();
    }

    pub fn has_its_pods_blocked_by(&self, webhook: &Webhook, cluster: &Cluster) -> bool {
        let labels = self.pods.iter().flatten().map(|pod| &pod.labels).next();
        let service = self.server.service().filter(|_| !self.server.is_the_apiserver());
        service.is_some_and(|it| {
            cluster.blocks_new_pod(webhook, it.parts().0, labels.unwrap_or(&self.selector), labels.is_some())
        })
    }

    pub fn removal_commands(&self) -> Fix {
        Fix::joined(self.removals.iter().take(8).cloned(), " and ")
    }

    /// The pod at an address, if it may be read.
    pub fn pod(&self, address: SocketAddr) -> Option<&Pod> {
        let name = self.endpoint(address)?.pod.as_ref()?;
        self.pods.iter().flatten().find(|pod| pod.name == *name)
    }

    /// A command in its namespace.
    pub fn kubectl(&self, start: &str) -> Command {
        Command::kubectl_in(self.server.service().map_or("default", |service| service.parts().0), start)
    }

    /// The endpoints that a call can reach: ready, and in the family of the first ClusterIP.
    pub fn ready(&self) -> impl Iterator<Item = SocketAddr> {
        let v4 = self.cluster_ips.first().map(SocketAddr::is_ipv4);
        let usable = move |endpoint: &&Endpoint| endpoint.ready && v4.is_none_or(|v4| v4 == endpoint.address.is_ipv4());
        self.endpoints.iter().flatten().filter(usable).map(|endpoint| endpoint.address)
    }

    /// Those of them that new connections go to. One that terminates gets none while another is ready.
    pub fn preferred(&self) -> impl Iterator<Item = SocketAddr> {
        let is_terminating = |address: &SocketAddr| self.endpoint(*address).is_some_and(|it| it.terminating);
        let all_terminate = self.ready().all(|address| is_terminating(&address));
        self.ready().filter(move |address| all_terminate || !is_terminating(address))
    }

    pub fn has_no_endpoints(&self) -> bool {
        self.endpoints.is_some() && self.ready().next().is_none()
    }

    /// Whether a diagnosis is about a pod that is no longer among those that get calls, as in a rollout.
    pub fn has_lost_the_pod_of(&self, diagnosis: &Diagnosis) -> bool {
        let pod = diagnosis.far_end().filter(|_| diagnosis.subject.names.pod.is_some());
        pod.is_some_and(|pod| self.preferred().all(|address| address != pod))
    }

    /// kube-proxy still sends calls to such endpoints. An apiserver that dials pods itself does not.
    pub fn has_only_terminating_endpoints(&self) -> bool {
        let is_terminating = |address| self.endpoint(address).is_some_and(|endpoint| endpoint.terminating);
        self.ready().next().is_some() && self.ready().all(is_terminating)
    }

    /// The addresses that the apiserver's packets go to, before translation and after.
    pub fn dialled(&self, apiserver: &Profile) -> Vec<SocketAddr> {
        if apiserver.egress.is_tunnel() && self.server.service().is_some() {
            return Vec::new();
        }
        let cluster_ip = self.cluster_ips.first().filter(|_| !apiserver.dials_pods);
        cluster_ip.into_iter().chain(&self.resolved).copied().chain(self.preferred()).collect()
    }

    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        let endpoints = self.endpoints.iter().flatten().map(|endpoint| endpoint.address);
        self.cluster_ips.iter().chain(&self.resolved).copied().chain(endpoints)
    }

    pub fn protocol(&self) -> Protocol {
        let is_on_loopback = self.server.is_on_loopback() || self.resolved.iter().any(|to| to.ip().is_loopback());
        let protocols = self.webhooks.iter().map(|webhook| webhook.kind.protocol(is_on_loopback));
        protocols.reduce(|one, other| if one == other { one } else { Protocol::Either }).unwrap_or(Protocol::Either)
    }

    /// That of its first webhook. Most targets have only one kind.
    pub fn kind(&self) -> WebhookKind {
        self.webhooks.first().map_or(WebhookKind::Validating, |webhook| webhook.kind)
    }

    pub fn timeouts(&self) -> impl Iterator<Item = Duration> {
        self.webhooks.iter().filter_map(WebhookName::timeout)
    }

    /// Whether requests fail while it does.
    pub fn fails_closed(&self) -> bool {
        self.webhooks
            .iter()
            .any(|it| it.failure_policy == Some(FailurePolicy::Fail) || it.kind == WebhookKind::Conversion)
    }

    /// Whether admission webhooks are called through its aggregated API.
    pub fn serves_webhooks(&self) -> bool {
        self.webhooks.iter().any(|webhook| webhook.kind.is_admission())
    }

    /// Whether two views of one target agree in all that a test or a dossier depends on.
    pub fn is_in_the_same_state_as(&self, other: &Self) -> bool {
        (&self.endpoints, &self.pods, &self.policies, &self.resolved)
            == (&other.endpoints, &other.pods, &other.policies, &other.resolved)
            && (self.absence, self.is_available, &self.webhooks) == (other.absence, other.is_available, &other.webhooks)
    }

    /// Whether a pod has lately gone, or another is on its way.
    pub fn is_changing(&self) -> bool {
        !self.retired.is_empty() || self.endpoints.iter().flatten().any(|endpoint| !endpoint.ready)
    }

    /// One that it has, or had until lately.
    pub fn endpoint(&self, address: SocketAddr) -> Option<&Endpoint> {
        self.endpoints.iter().flatten().chain(&self.retired).find(|endpoint| endpoint.address == address)
    }

    /// Go tries each address of a name in turn, so a call succeeds while any of them works.
    pub fn has_a_spare(&self, works: impl Fn(SocketAddr) -> bool) -> bool {
        self.resolved.iter().copied().any(works)
    }

    /// Whether its Service is known to be unable to work, which makes a dial pointless.
    pub fn is_unusable(&self) -> bool {
        self.absence.is_some() || self.has_no_endpoints()
    }

    /// The ClusterIP that the apiserver dials to reach an address, if it does not dial that itself.
    pub fn cluster_ip_for(&self, address: SocketAddr, apiserver: &Profile) -> Option<SocketAddr> {
        self.cluster_ips.first().copied().filter(|own| *own != address && !apiserver.dials_pods)
    }

    /// Its names, with the pod of `backend` if that is one of its endpoints.
    pub fn names(&self, backend: Option<SocketAddr>) -> TargetNames {
        let endpoint = backend.and_then(|backend| self.endpoint(backend));
        TargetNames {
            target: Some(self.name.to_string()),
            service: self.server.service().cloned(),
            pod: endpoint.and_then(|endpoint| endpoint.pod.clone()),
            backend_node: endpoint.and_then(|endpoint| endpoint.node.clone()),
            webhooks: self.webhooks.clone(),
            stale: self.stale,
            impact: (!self.webhooks.is_empty()).then(|| impact(&self.webhooks)),
        }
    }

    /// With only these of its webhooks, unless it has none of them.
    pub fn names_of_some(&self, backend: Option<SocketAddr>, some: &[&WebhookName]) -> TargetNames {
        let webhooks = Vec::from_iter(self.webhooks.iter().filter(|own| some.iter().any(|it| own.is(it))).cloned());
        if webhooks.is_empty() {
            return self.names(backend);
        }
        TargetNames { impact: Some(impact(&webhooks)), webhooks, ..self.names(backend) }
    }

    /// For a finding about the target as a whole.
    pub fn subject(&self) -> Subject {
        Subject { names: self.names(None), ..Subject::default() }
    }
}

/// An object is deleted only if all of its webhooks are among the `dead`. Otherwise those are taken out by name.
fn removals(dead: &[&Webhook], cluster: &Cluster) -> BTreeSet<Command> {
    let removal = |webhook: &&Webhook| {
        let WebhookName { kind, name, configuration, .. } = &webhook.id;
        let DefinedIn::Objects { resource, holds_data: false, .. } = kind.traits().defined_in else { return None };
        // One that was not read from the API may be in no cluster.
        let uid = webhook.uid.as_ref()?;
        let object = configuration.as_ref().or((!kind.is_admission()).then_some(name))?;
        let on_the_object = |verb| Command::kubectl(verb).arg(resource.trim_end_matches('s')).arg(object);
        let is_beside_it = |other: &&Webhook| (&other.id.kind, &other.id.configuration) == (kind, configuration);
        let own_dead = Vec::from_iter(dead.iter().copied().filter(is_beside_it));
        if !kind.is_admission() || own_dead.len() == cluster.webhooks.iter().filter(is_beside_it).count() {
            return Some(on_the_object("delete"));
        }
        let entries = Vec::from_iter(own_dead.iter().map(|own| json!({"name": own.id.name, "$patch": "delete"})));
        let patch = json!({"metadata": {"uid": uid}, "webhooks": entries});
        Some(on_the_object("patch").arg("-p").arg(patch))
    };
    dead.iter().filter_map(removal).collect()
}

fn impact(webhooks: &[WebhookName]) -> String {
    let mut effects: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for webhook in webhooks {
        effects.entry(webhook.effect_of_failure()).or_default().push(&webhook.name);
    }
    let alone = effects.len() == 1;
    let clauses = effects
        .iter()
        .map(|(effect, names)| if alone { (*effect).to_owned() } else { format!("{effect} ({})", names.join(", ")) });
    format!("When calls fail, {}", clauses.collect::<Vec<_>>().join("; "))
}

#[derive(Debug, Default)]
pub struct Directory {
    /// In the order of their servers.
    pub targets: Vec<Arc<Target>>,
    by_address: HashMap<SocketAddr, Arc<Target>>,
    /// Where in the cluster's list the webhooks of each name are.
    by_name: HashMap<String, Vec<usize>>,
}

impl Directory {
    pub fn new(cluster: &Cluster, names: CacheFreshness) -> Self {
        Self::default().updated(cluster, names, Moment::default())
    }

    /// The webhooks in an apiserver's own files.
    pub fn of_own_webhooks(profile: &Profile) -> Self {
        let mut cluster = Cluster::default();
        cluster.add_own(&profile.own_webhooks);
        Self::new(&cluster, CacheFreshness::Current)
    }

    pub fn updated(&self, cluster: &Cluster, names: CacheFreshness, now: Moment) -> Self {
        let mut servers: BTreeMap<&WebhookAddress, Vec<&Webhook>> = BTreeMap::new();
        for webhook in &cluster.webhooks {
            servers.entry(cluster.server_of(webhook)).or_default().push(webhook);
        }
        let target = |(server, webhooks): (_, Vec<_>)| {
            let mut new = Target::new(server, &webhooks, cluster, names);
            if let Some(old) = self.of_server(server) {
                new.ready_since = if old.has_no_endpoints() { Some(now) } else { old.ready_since };
                let left_at = |address: SocketAddr| {
                    let leaves_now = !old.stale && old.endpoints.iter().flatten().any(|it| it.address == address);
                    Some((address, if leaves_now { now } else { *old.left_at.get(&address)? }))
                };
                new.left_at = new.retired.iter().filter_map(|endpoint| left_at(endpoint.address)).collect();
            }
            Arc::new(new)
        };
        let targets: Vec<_> = servers.into_iter().map(target).collect();
        let mut by_address: HashMap<SocketAddr, Arc<Target>> = HashMap::new();
        for target in &targets {
            for address in BTreeSet::from_iter(target.addresses()) {
                // One pod may stand behind several Services, and the flow does not say which.
                let holder = by_address.entry(address).or_insert_with(|| target.clone());
                if holder.server != target.server {
                    Arc::make_mut(holder).webhooks.extend_from_slice(&target.webhooks);
                }
            }
        }
        for target in &targets {
            for endpoint in &target.retired {
                by_address.entry(endpoint.address).or_insert_with(|| target.clone());
            }
        }
        let mut by_name = HashMap::<_, Vec<_>>::new();
        for (index, webhook) in cluster.webhooks.iter().enumerate() {
            by_name.entry(webhook.id.name.clone()).or_default().push(index);
        }
        Self { targets, by_address, by_name }
    }

    /// The webhooks of a name, of any kind and configuration. `cluster` is the one that this was made from.
    pub fn webhooks_named<'a>(
        &'a self,
        name: &str,
        cluster: &'a Cluster,
    ) -> impl Iterator<Item = &'a Webhook> + use<'a> {
        self.by_name.get(name).into_iter().flatten().map(|index| &cluster.webhooks[*index])
    }

    pub fn of_server(&self, server: &WebhookAddress) -> Option<&Arc<Target>> {
        self.targets.binary_search_by(|target| target.server.cmp(server)).ok().map(|index| &self.targets[index])
    }

    pub fn find(&self, address: SocketAddr) -> Option<&Arc<Target>> {
        self.by_address.get(&address)
    }

    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.by_address.keys().copied()
    }
}
