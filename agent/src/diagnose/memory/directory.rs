//! From an address to the Service and the webhooks behind it.

use std::{
    collections::{BTreeMap, HashMap},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use crate::model::{
    Client, Cluster, Endpoint, FailurePolicy, Names, Profile, Subject, TargetNames, WebhookKind, WebhookName,
};

/// One port of a Service, or one host and port of a URL, with all the webhooks that name it.
#[derive(Clone, Debug)]
pub struct Target {
    /// The Service, or the URL's host and port.
    pub name: Arc<str>,
    pub client: Client,
    pub webhooks: Vec<WebhookName>,
    /// The apiserver dials the first.
    pub cluster_ips: Vec<SocketAddr>,
    /// What a URL's host or an ExternalName resolves to.
    pub resolved: Vec<SocketAddr>,
    /// `None` where they are not known.
    pub endpoints: Option<Vec<Endpoint>>,
    pub retired: Vec<Endpoint>,
    pub absence: Option<Absence>,
    /// The API has not confirmed all this lately.
    pub stale: bool,
}

/// What the cluster says that a target speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// HTTP/1.1: a webhook.
    OneAtATime,
    /// HTTP/2: an aggregated API, whose watches are quiet for as long as they like.
    Multiplexed,
    Unknown,
}

/// What a `clientConfig` names that is not there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Absence {
    Service,
    Port,
    Address,
}

impl Target {
    fn new(client: &Client, webhooks: Vec<WebhookName>, cluster: &Cluster, names: Names) -> Self {
        let port = client.port();
        let name = match client {
            Client::Service { name, .. } => name.to_string(),
            Client::Url { host, .. } if host.contains(':') => format!("[{host}]:{port}"),
            Client::Url { host, .. } => format!("{host}:{port}"),
        };
        let mut target = Self {
            name: name.into(),
            client: client.clone(),
            webhooks,
            cluster_ips: Vec::new(),
            resolved: Vec::new(),
            endpoints: None,
            retired: Vec::new(),
            absence: None,
            stale: names == Names::Stale,
        };
        let at_port = |ips: &[IpAddr]| ips.iter().map(|ip| SocketAddr::new(*ip, port)).collect::<Vec<_>>();
        let host = match client {
            Client::Url { host, .. } => Some(host),
            Client::Service { name, .. } => match cluster.services.get(name) {
                Some(Some(service)) if service.external_name.is_none() => {
                    target.cluster_ips = at_port(&service.cluster_ips);
                    let port_name = service.ports.get(&port);
                    let serving = |all: &[Endpoint]| {
                        all.iter().filter(|endpoint| Some(&endpoint.port_name) == port_name).cloned().collect()
                    };
                    target.endpoints = service.endpoints.as_deref().filter(|_| port_name.is_some()).map(serving);
                    target.retired = serving(&service.retired);
                    target.absence = port_name.is_none().then_some(Absence::Port);
                    None
                }
                Some(Some(service)) => service.external_name.as_ref(),
                known => {
                    target.absence = known.map(|_| Absence::Service);
                    None
                }
            },
        };
        if let Some(host) = host {
            let ips = host.parse().map(|ip| vec![ip]).ok().or_else(|| cluster.hosts.get(host).cloned());
            target.absence = ips.as_ref().is_some_and(Vec::is_empty).then_some(Absence::Address);
            target.resolved = at_port(&ips.unwrap_or_default());
        }
        target
    }

    /// The endpoints that a call can reach: ready, and in the family of the first ClusterIP.
    pub fn ready(&self) -> impl Iterator<Item = SocketAddr> {
        let v4 = self.cluster_ips.first().map(SocketAddr::is_ipv4);
        let usable = move |endpoint: &&Endpoint| endpoint.ready && v4.is_none_or(|v4| v4 == endpoint.address.is_ipv4());
        self.endpoints.iter().flatten().filter(usable).map(|endpoint| endpoint.address)
    }

    pub fn has_no_endpoints(&self) -> bool {
        self.endpoints.is_some() && self.ready().next().is_none()
    }

    /// The addresses that the apiserver's packets go to, before translation and after.
    pub fn dialled(&self, apiserver: &Profile) -> Vec<SocketAddr> {
        let cluster_ip = self.cluster_ips.first().filter(|_| !apiserver.dials_pods);
        cluster_ip.into_iter().chain(&self.resolved).copied().chain(self.ready()).collect()
    }

    fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        let endpoints = self.endpoints.iter().flatten().map(|endpoint| endpoint.address);
        self.cluster_ips.iter().chain(&self.resolved).copied().chain(endpoints)
    }

    pub fn protocol(&self) -> Protocol {
        let aggregated = self.webhooks.iter().filter(|webhook| webhook.kind == WebhookKind::Aggregated).count();
        // The apiserver allows HTTP/2 to a webhook on its own host.
        match aggregated {
            0 if !self.resolved.iter().any(|address| address.ip().is_loopback()) => Protocol::OneAtATime,
            all if all == self.webhooks.len() => Protocol::Multiplexed,
            _ => Protocol::Unknown,
        }
    }

    pub fn timeouts(&self) -> impl Iterator<Item = Duration> {
        self.webhooks.iter().filter_map(|webhook| Some(Duration::from_secs(webhook.timeout_seconds?.into())))
    }

    /// Its names, with the pod of `backend` if that is one of its endpoints.
    pub fn names(&self, backend: Option<SocketAddr>) -> TargetNames {
        let mut endpoints = self.endpoints.iter().flatten().chain(&self.retired);
        let endpoint = endpoints.find(|endpoint| Some(endpoint.address) == backend);
        TargetNames {
            target: Some(self.name.to_string()),
            service: self.client.service().cloned(),
            pod: endpoint.and_then(|endpoint| endpoint.pod.clone()),
            backend_node: endpoint.and_then(|endpoint| endpoint.node.clone()),
            webhooks: self.webhooks.clone(),
            stale: self.stale,
            impact: Some(impact(&self.webhooks)),
        }
    }

    /// For a finding about the target as a whole.
    pub fn subject(&self) -> Subject {
        Subject { names: self.names(None), ..Subject::default() }
    }
}

fn impact(webhooks: &[WebhookName]) -> String {
    let mut effects: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for webhook in webhooks {
        let effect = match (webhook.kind, webhook.failure_policy) {
            (WebhookKind::Conversion, _) => "requests that need conversion are rejected",
            (WebhookKind::Aggregated, _) => "the aggregated API is unavailable",
            (_, Some(FailurePolicy::Ignore)) => "matching requests are admitted unchecked",
            _ => "matching requests are rejected",
        };
        effects.entry(effect).or_default().push(&webhook.name);
    }
    let alone = effects.len() == 1;
    let clauses = effects
        .iter()
        .map(|(effect, names)| if alone { (*effect).to_owned() } else { format!("{effect} ({})", names.join(", ")) });
    format!("When calls fail, {}", clauses.collect::<Vec<_>>().join("; "))
}

#[derive(Debug, Default)]
pub struct Directory {
    pub targets: Vec<Arc<Target>>,
    by_address: HashMap<SocketAddr, Arc<Target>>,
}

impl Directory {
    pub fn new(cluster: &Cluster, names: Names) -> Self {
        let mut clients: BTreeMap<&Client, Vec<WebhookName>> = BTreeMap::new();
        for webhook in &cluster.webhooks {
            clients.entry(&webhook.client).or_default().push(webhook.id.clone());
        }
        let targets: Vec<_> = clients
            .into_iter()
            .map(|(client, webhooks)| Arc::new(Target::new(client, webhooks, cluster, names)))
            .collect();
        let mut by_address: HashMap<SocketAddr, Arc<Target>> = HashMap::new();
        for target in &targets {
            for address in target.addresses() {
                // One pod may stand behind several Services, and the flow does not say which.
                let holder = by_address.entry(address).or_insert_with(|| target.clone());
                for webhook in &target.webhooks {
                    if !holder.webhooks.contains(webhook) {
                        Arc::make_mut(holder).webhooks.push(webhook.clone());
                    }
                }
            }
        }
        for target in &targets {
            for endpoint in &target.retired {
                by_address.entry(endpoint.address).or_insert_with(|| target.clone());
            }
        }
        Self { targets, by_address }
    }

    pub fn find(&self, address: SocketAddr) -> Option<&Arc<Target>> {
        self.by_address.get(&address)
    }

    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.by_address.keys().copied()
    }
}
