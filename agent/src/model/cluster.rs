//! What hookwatch keeps of a cluster. This is also version 1 of the cache's format: a new
//! member needs a default, and none may be renamed.

use std::{collections::BTreeMap, fmt, net::IpAddr, sync::Arc};

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::Display;

use super::{
    BypassRecord, CacheFreshness, CallError, Labels, NetworkPolicy, OwnWebhook, Pod, Provider, WebhookKind,
    WebhookName, one_label,
};
use crate::model::{CertificateDates, Operation, RequestOutline};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cluster {
    pub webhooks: Vec<Webhook>,
    /// The Services that webhooks name. `None` where the API says that there is no such
    /// Service; no entry where it has not said.
    pub services: BTreeMap<ServiceName, Option<Service>>,
    pub ranges: Vec<IpNet>,
    pub locks: Vec<Lock>,
    /// The addresses of the hosts that `url` webhooks and ExternalName Services name. Empty
    /// where the name does not resolve.
    pub hosts: BTreeMap<String, Vec<IpAddr>>,
    /// For each namespace of those Services that has any.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub policies: BTreeMap<String, Vec<NetworkPolicy>>,
    /// The pods of those Services, where they may be read.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub pods: BTreeMap<ServiceName, Vec<Pod>>,
    /// The labels of the namespaces whose pods a webhook might block.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub namespaces: BTreeMap<String, Labels>,
    #[serde(skip)]
    pub provider: Option<Provider>,
    /// The 34 of Kubernetes 1.34.
    pub minor_version: Option<u32>,
}

/// A cluster that is being followed, as it was last seen.
#[derive(Clone, Debug, Default)]
pub struct ClusterView {
    pub cluster: Arc<Cluster>,
    pub names: CacheFreshness,
    pub api: ApiState,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ApiState {
    #[default]
    BeingRead,
    /// With what the credentials may not do, such as `list pods`.
    Read {
        forbidden: Vec<String>,
    },
    Unavailable(String),
}

/// Which configuration holds a webhook.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Registration {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub configuration: Option<String>,
    pub webhook: String,
    pub target: String,
}

impl Cluster {
    /// Where a webhook's calls end up: at its own server, or at the aggregated API to which the apiserver passes them.
    pub fn server_of<'a>(&'a self, webhook: &'a Webhook) -> &'a WebhookAddress {
        let serving = |name: &String| {
            self.webhooks.iter().find(|api| api.id.kind == WebhookKind::Aggregated && api.id.name == *name)
        };
        &webhook.served_by.as_ref().and_then(serving).unwrap_or(webhook).server
    }

    /// Whether a webhook is certain to be called for a new pod, and to reject it if the call fails. With
    /// `has_all_labels` false, the pod may have more labels than these.
    pub fn blocks_new_pod(&self, webhook: &Webhook, namespace: &str, labels: &Labels, has_all_labels: bool) -> bool {
        let scope = &webhook.scope;
        let has_its_labels = if has_all_labels {
            scope.objects.selects(labels)
        } else {
            scope.objects.selects_by_some(labels) == Some(true)
        };
        webhook.fails_closed_on_new_pods() && self.is_in_its_namespaces(webhook, namespace) && has_its_labels
    }

    /// Whether its `namespaceSelector` is certain to select a namespace.
    pub fn is_in_its_namespaces(&self, webhook: &Webhook, namespace: &str) -> bool {
        match self.namespaces.get(namespace) {
            Some(labels) => webhook.scope.namespaces.selects(labels),
            None => webhook.scope.namespaces.selects_by_some(&name_label(namespace)) == Some(true),
        }
    }

    /// As far as they are known.
    pub fn labels_of_namespace(&self, namespace: &str) -> Labels {
        self.namespaces.get(namespace).cloned().unwrap_or_else(|| name_label(namespace))
    }

    pub fn run_by(&self) -> Option<Provider> {
        self.provider.or_else(|| self.webhooks.iter().find_map(|webhook| webhook.marked_by))
    }

    /// Adds the webhooks of an apiserver's own files.
    pub fn add_own(&mut self, own: &[OwnWebhook]) {
        for OwnWebhook { webhook, addresses, .. } in own {
            self.hosts.extend(addresses.clone().map(|addresses| (webhook.server.host(), addresses)));
            if !self.webhooks.contains(webhook) {
                self.webhooks.push(webhook.clone());
            }
        }
    }

    pub fn registrations(&self) -> Vec<Registration> {
        let of = |webhook: &Webhook| Registration {
            configuration: webhook.id.configuration.clone().filter(|_| webhook.id.kind.is_admission()),
            webhook: webhook.id.name.clone(),
            target: self.server_of(webhook).name(),
        };
        self.webhooks.iter().map(of).collect()
    }
}

/// `namespace/name`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct ServiceName(String);

impl ServiceName {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self(format!("{namespace}/{name}"))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The namespace and the name.
    pub fn parts(&self) -> (&str, &str) {
        self.0.split_once('/').unwrap_or(("", &self.0))
    }

    /// The name that the apiserver expects on the certificate.
    pub fn host(&self) -> String {
        let (namespace, name) = self.parts();
        format!("{name}.{namespace}.svc")
    }
}

impl fmt::Display for ServiceName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, Display)]
pub enum FailurePolicy {
    Fail,
    Ignore,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Webhook {
    #[serde(flatten)]
    pub id: WebhookName,
    /// For one that is called through the apiserver itself: the APIService that serves its path.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub served_by: Option<String>,
    #[serde(rename = "client")]
    pub server: WebhookAddress,
    pub trust: Trust,
    #[serde(default)]
    pub scope: RequestScope,
    /// For an aggregated API. It is never stored, since an old answer says nothing.
    #[serde(skip)]
    pub availability: Option<Availability>,
    /// Its index in its configuration's list. Only an admission webhook that was read from the API has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub position: Option<usize>,
    /// That of its configuration. No other cluster has an object with it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uid: Option<String>,
    /// The operator or the GitOps tool that keeps its configuration as it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub managed_by: Option<String>,
    /// The provider that has left its mark on its configuration.
    #[serde(skip)]
    pub marked_by: Option<Provider>,
    /// The CAs of its `caBundle`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub authorities: Vec<CertificateDates>,
    /// What its configuration records of a bypass. Someone may have put those fields back since.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bypasses: Vec<BypassRecord>,
}

impl Webhook {
    pub fn new(id: WebhookName, server: WebhookAddress, trust: Trust) -> Self {
        Self {
            id,
            served_by: None,
            server,
            trust,
            scope: RequestScope::default(),
            availability: None,
            position: None,
            uid: None,
            managed_by: None,
            marked_by: None,
            authorities: Vec::new(),
            bypasses: Vec::new(),
        }
    }

    /// The changes of a bypass that still stand.
    pub fn bypasses_in_force(&self) -> impl Iterator<Item = &BypassRecord> {
        self.bypasses.iter().filter(|record| record.edit.is_in_force(self))
    }

    /// Its selectors may still leave a pod out.
    pub fn fails_closed_on_new_pods(&self) -> bool {
        self.id.failure_policy == Some(FailurePolicy::Fail)
            && !self.scope.conditional
            && self.scope.rules.iter().any(Rule::covers_new_pods)
    }

    pub fn has_an_unreadable_bundle(&self) -> bool {
        matches!(self.trust, Trust::Bundle(_)) && self.authorities.is_empty()
    }

    /// OLM renews certificates only on their last day.
    pub fn is_renewed_late(&self) -> bool {
        self.managed_by.as_deref() == Some(OLM)
    }
}

pub const OLM: &str = "the Operator Lifecycle Manager";

/// An APIService's `Available` condition.
#[derive(Clone, Debug, PartialEq)]
pub enum Availability {
    Available,
    /// `reason` is the apiserver's word for it, such as `FailedDiscoveryCheck`.
    Unavailable {
        reason: String,
        error: CallError,
    },
}

/// Where a webhook is served: its `clientConfig`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WebhookAddress {
    Service {
        name: ServiceName,
        port: u16,
    },
    /// The rest of the URL is not kept: it may hold a token.
    Url {
        host: String,
        port: u16,
    },
}

impl WebhookAddress {
    pub fn host(&self) -> String {
        match self {
            Self::Service { name, .. } => name.host(),
            Self::Url { host, .. } => host.clone(),
        }
    }

    /// The Service, or the URL's host and port.
    pub fn name(&self) -> String {
        self.service().map_or_else(|| self.authority(), ToString::to_string)
    }

    /// The host and port of the apiserver's request.
    pub fn authority(&self) -> String {
        let (host, port) = (self.host(), self.port());
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }

    /// For a URL whose host is an address.
    pub fn socket_address(&self) -> Option<std::net::SocketAddr> {
        let Self::Url { host, port } = self else { return None };
        Some((host.parse::<IpAddr>().ok()?, *port).into())
    }

    pub fn port(&self) -> u16 {
        let (Self::Service { port, .. } | Self::Url { port, .. }) = self;
        *port
    }

    /// The apiserver calls this Service on its own loopback connection, with its own certificates.
    pub fn is_the_apiserver(&self) -> bool {
        matches!(self, Self::Service { name, port: 443 } if name.as_str() == "default/kubernetes")
    }

    pub fn is_on_loopback(&self) -> bool {
        let Self::Url { host, .. } = self else { return false };
        host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    }

    pub fn service(&self) -> Option<&ServiceName> {
        if let Self::Service { name, .. } = self { Some(name) } else { None }
    }
}

/// Whose certificates the apiserver accepts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Trust {
    /// The `caBundle`, in base64.
    Bundle(Arc<str>),
    System,
    Anyone,
    /// The URL is plain `http`, which only the apiserver's own files may give.
    NoTls,
}

/// Which requests an admission webhook is called for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RequestScope {
    pub rules: Vec<Rule>,
    pub namespaces: Selector,
    pub objects: Selector,
    /// It has `matchConditions`, which hookwatch does not evaluate.
    pub conditional: bool,
    /// It does not declare that a dry run is free of them.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_side_effects: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Rule {
    pub api_groups: Vec<String>,
    pub api_versions: Vec<String>,
    pub operations: Vec<String>,
    pub resources: Vec<String>,
    pub scope: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Selector {
    #[serde(skip_serializing_if = "Labels::is_empty")]
    pub match_labels: Labels,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub match_expressions: Vec<Requirement>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Requirement {
    pub key: String,
    pub operator: Operator,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Service {
    /// The apiserver dials the first.
    pub cluster_ips: Vec<IpAddr>,
    /// Its cluster IP is `None`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub headless: bool,
    /// Each TCP port, with its name.
    pub ports: BTreeMap<u16, String>,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    pub selector: Labels,
    pub external_name: Option<String>,
    /// `None` until the API has listed them.
    pub endpoints: Option<Vec<Endpoint>>,
    /// The latest endpoints to have gone away.
    pub retired: Vec<Endpoint>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: std::net::SocketAddr,
    pub port_name: String,
    /// It takes traffic: it is ready, or it still serves while it terminates.
    pub ready: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub terminating: bool,
    pub pod: Option<String>,
    pub node: Option<String>,
}

/// An object that a leader updates to stay the leader.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lock {
    pub resource: LockResource,
    pub namespace: String,
    pub name: String,
    pub labels: Labels,
    pub namespace_labels: Labels,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display, strum::VariantArray)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum LockResource {
    Leases,
    ConfigMaps,
    Endpoints,
}

impl LockResource {
    pub fn group(self) -> &'static str {
        if self == Self::Leases { "coordination.k8s.io" } else { "" }
    }
}

/// The one label that every namespace has.
pub const NAMESPACE_NAME_LABEL: &str = "kubernetes.io/metadata.name";

pub fn name_label(namespace: &str) -> Labels {
    one_label(NAMESPACE_NAME_LABEL, namespace)
}

impl Lock {
    /// The controller manager's lock, with the labels that every cluster gives it.
    pub fn controller_manager(resource: LockResource) -> Self {
        Self {
            resource,
            namespace: "kube-system".into(),
            name: "kube-controller-manager".into(),
            labels: Labels::default(),
            namespace_labels: name_label("kube-system"),
        }
    }
}

impl Rule {
    /// Whether one request may match both.
    pub fn overlaps(&self, other: &Self) -> bool {
        let meet = |own: &[String], others: &[String]| {
            own.iter().any(|one| others.iter().any(|other| one == other || one.contains('*') || other.contains('*')))
        };
        meet(&self.operations, &other.operations)
            && meet(&self.api_groups, &other.api_groups)
            && meet(&self.resources, &other.resources)
    }

    pub fn covers_updates(&self, resource: LockResource) -> bool {
        self.covers(Operation::Update, resource.group(), &resource.to_string(), "Namespaced")
    }

    pub fn covers_new_pods(&self) -> bool {
        self.covers(Operation::Create, "", "pods", "Namespaced")
    }

    /// A CNI notes its address on the node, or the node's network as ready.
    pub fn covers_node_updates(&self) -> bool {
        ["nodes", "nodes/status"].iter().any(|resource| self.covers(Operation::Update, "", resource, "Cluster"))
    }

    pub fn covers_pod_proxies(&self) -> bool {
        self.operations.iter().any(|operation| ["*", "CONNECT"].contains(&operation.as_str()))
            && self.resources.iter().any(|it| ["*/*", "pods/*", "*/proxy", "pods/proxy"].contains(&it.as_str()))
    }

    pub fn matches(&self, request: &RequestOutline) -> bool {
        let scope = if request.namespace.is_some() { "Namespaced" } else { "Cluster" };
        self.covers_at(&request.version, request.operation, &request.group, &request.resource, scope)
    }

    fn covers(&self, operation: Operation, group: &str, resource: &str, scope: &str) -> bool {
        self.covers_at("v1", operation, group, resource, scope)
    }

    fn covers_at(&self, version: &str, operation: Operation, group: &str, resource: &str, scope: &str) -> bool {
        let has = |list: &[String], wanted: &str| list.iter().any(|item| item == "*" || item == wanted);
        // `*/*` and `leases/*` also cover the resource itself, and `*` covers no subresource.
        let names_it = |item: &String| match resource.split_once('/') {
            None => ["*", resource].contains(&item.strip_suffix("/*").unwrap_or(item)),
            Some((whole, part)) => {
                item.split_once('/').is_some_and(|own| ["*", whole].contains(&own.0) && ["*", part].contains(&own.1))
            }
        };
        has(&self.api_groups, group)
            && self.resources.iter().any(names_it)
            && has(&self.operations, operation.into())
            && has(&self.api_versions, version)
            && self.scope.as_deref().is_none_or(|own| own == "*" || own == scope)
    }
}

impl Selector {
    pub fn is_empty(&self) -> bool {
        self.match_labels.is_empty() && self.match_expressions.is_empty()
    }

    /// For an object of which only some labels are known. `None` if others might decide.
    pub fn selects_by_some(&self, labels: &Labels) -> Option<bool> {
        let mut keys = self.match_labels.keys().chain(self.match_expressions.iter().map(|it| &it.key));
        keys.all(|key| labels.contains_key(key)).then(|| self.selects(labels))
    }

    pub fn selects(&self, labels: &Labels) -> bool {
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(|requirement| {
                let value = labels.get(&requirement.key);
                let listed = value.is_some_and(|value| requirement.values.contains(value));
                match requirement.operator {
                    Operator::In => listed,
                    Operator::NotIn => !listed,
                    Operator::Exists => value.is_some(),
                    Operator::DoesNotExist => value.is_none(),
                }
            })
    }
}
