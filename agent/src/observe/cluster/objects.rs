//! The few fields of Kubernetes objects that hookwatch reads. Whatever is not named here, a
//! CRD's schema above all, is skipped as it is parsed and takes no memory.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use kube::{
    Resource,
    api::{ApiResource, ObjectMeta},
    core::DynamicResourceScope,
};
use serde::{Deserialize, de::IgnoredAny};

use super::object_metadata;
use crate::{
    model::{
        Endpoint, FailurePolicy, IngressRule, NetworkPolicy, ObjectStatus, Pod, PodState, RequestScope, Rule, Selector,
        Service, ServiceName, Trust, Webhook, WebhookAddress, WebhookKind, WebhookName,
    },
    observe::certificate_dates,
};

/// An object of any of the kinds that are watched.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Object {
    pub metadata: ObjectMeta,
    pub spec: Spec,
    pub webhooks: Option<Vec<Admission>>,
    endpoints: Option<Vec<SliceEndpoint>>,
    ports: Option<Vec<Port>>,
    pub status: ObjectStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub conversion: Option<Conversion>,
    service: Option<ServiceReference>,
    ca_bundle: Option<String>,
    #[serde(rename = "insecureSkipTLSVerify")]
    insecure: bool,
    pub cidrs: Vec<String>,
    #[serde(rename = "clusterIPs")]
    cluster_ips: Vec<String>,
    external_name: Option<String>,
    ports: Vec<Port>,
    /// A Service's holds labels, and a Deployment's more.
    selector: BTreeMap<String, serde_json::Value>,

    pod_selector: Selector,
    policy_types: Vec<String>,
    ingress: Vec<IngressRule>,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    host_network: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Container {
    name: String,
    image: String,
    ports: Vec<Port>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Admission {
    name: String,
    client_config: ClientConfig,
    failure_policy: Option<FailurePolicy>,
    timeout_seconds: Option<u32>,
    rules: Option<Vec<Rule>>,
    namespace_selector: Option<Selector>,
    object_selector: Option<Selector>,
    match_conditions: Option<Vec<IgnoredAny>>,
    side_effects: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Conversion {
    strategy: Option<String>,
    webhook: Option<ConversionWebhook>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ConversionWebhook {
    client_config: Option<ClientConfig>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClientConfig {
    service: Option<ServiceReference>,
    url: Option<String>,
    ca_bundle: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
struct ServiceReference {
    namespace: String,
    name: String,
    port: Option<u16>,
    path: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
struct Port {
    name: Option<String>,
    #[serde(alias = "containerPort")]
    port: Option<u16>,
    protocol: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SliceEndpoint {
    addresses: Vec<String>,
    conditions: Conditions,
    node_name: Option<String>,
    target_ref: Option<TargetReference>,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct Conditions {
    ready: Option<bool>,
    serving: Option<bool>,
    terminating: Option<bool>,
}

#[derive(Clone, Debug, Deserialize)]
struct TargetReference {
    kind: Option<String>,
    name: Option<String>,
}

impl Resource for Object {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        resource.kind.as_str().into()
    }
    fn group(resource: &ApiResource) -> Cow<'_, str> {
        resource.group.as_str().into()
    }
    fn version(resource: &ApiResource) -> Cow<'_, str> {
        resource.version.as_str().into()
    }
    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        resource.plural.as_str().into()
    }
    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }
    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

impl ServiceReference {
    fn server(&self) -> WebhookAddress {
        WebhookAddress::Service { name: ServiceName::new(&self.namespace, &self.name), port: self.port.unwrap_or(443) }
    }
}

impl ClientConfig {
    fn webhook(self, id: WebhookName, scope: RequestScope) -> Result<Webhook, &'static str> {
        let server = match (&self.service, &self.url) {
            (Some(service), _) => service.server(),
            (None, Some(url)) => host_and_port(url).map(|(host, port)| WebhookAddress::Url { host, port })?,
            (None, None) => return Err("the clientConfig has neither a service nor a url"),
        };
        let path = self.service.and_then(|service| service.path).filter(|_| server.is_the_apiserver());
        let served_by = path.and_then(|path| match path.split('/').collect::<Vec<_>>()[..] {
            ["", "apis", group, version, ..] => Some(format!("{version}.{group}")),
            _ => None,
        });
        Ok(Webhook { served_by, scope, ..Webhook::new(id, server, trust(self.ca_bundle)) })
    }
}

fn trust(bundle: Option<String>) -> Trust {
    bundle.filter(|bundle| !bundle.is_empty()).map_or(Trust::System, |bundle| Trust::Bundle(bundle.into()))
}

pub fn host_and_port(url: &str) -> Result<(String, u16), &'static str> {
    let url = url.parse::<http::Uri>().ok().filter(|url| url.scheme_str() == Some("https"));
    let host = url
        .as_ref()
        .and_then(|url| url.host())
        .filter(|host| !host.is_empty())
        .ok_or("the url is not a valid https URL")?;
    Ok((host.trim_matches(['[', ']']).to_lowercase(), url.as_ref().and_then(http::Uri::port_u16).unwrap_or(443)))
}

pub fn admission(configuration: &str, kind: WebhookKind, webhook: Admission) -> Result<Webhook, &'static str> {
    let timeout = webhook.timeout_seconds.unwrap_or(10);
    if !(1..=30).contains(&timeout) {
        return Err("timeoutSeconds must be from 1 to 30");
    }
    let id = WebhookName {
        name: webhook.name,
        kind,
        configuration: Some(configuration.into()),
        failure_policy: webhook.failure_policy.or(Some(FailurePolicy::Fail)),
        timeout_seconds: Some(timeout),
    };
    let scope = RequestScope {
        rules: webhook.rules.unwrap_or_default(),
        namespaces: webhook.namespace_selector.unwrap_or_default(),
        objects: webhook.object_selector.unwrap_or_default(),
        has_side_effects: !matches!(webhook.side_effects.as_deref(), Some("None" | "NoneOnDryRun")),
        conditional: webhook.match_conditions.is_some_and(|conditions| !conditions.is_empty()),
    };
    webhook.client_config.webhook(id, scope)
}

/// These are named after their object, and have no policy and no timeout of their own.
fn plain_name(name: &str, kind: WebhookKind) -> WebhookName {
    WebhookName { configuration: Some(name.into()), ..WebhookName::new(name, kind) }
}

pub fn conversion(crd: &str, conversion: Conversion) -> Result<Option<Webhook>, &'static str> {
    let config = conversion
        .webhook
        .filter(|_| conversion.strategy.as_deref() == Some("Webhook"))
        .and_then(|webhook| webhook.client_config);
    config.map(|config| config.webhook(plain_name(crd, WebhookKind::Conversion), RequestScope::default())).transpose()
}

pub fn aggregated(name: &str, spec: Spec) -> Option<Webhook> {
    let trust = if spec.insecure { Trust::Anyone } else { trust(spec.ca_bundle) };
    Some(Webhook::new(plain_name(name, WebhookKind::Aggregated), spec.service?.server(), trust))
}

fn tcp_ports(ports: &[Port]) -> impl Iterator<Item = (u16, String)> {
    let tcp = ports.iter().filter(|port| port.protocol.as_deref().is_none_or(|protocol| protocol == "TCP"));
    tcp.filter_map(|port| Some((port.port?, port.name.clone().unwrap_or_default())))
}

impl Object {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    /// The webhooks that an object of the API defines.
    pub fn into_webhooks(self, kind: WebhookKind) -> Vec<Webhook> {
        let (name, metadata) = (self.name().to_owned(), &self.metadata);
        let webhooks: Vec<Webhook> = match kind {
            WebhookKind::Conversion => Vec::from_iter(self.spec.conversion.and_then(|it| conversion(&name, it).ok()?)),
            WebhookKind::Aggregated => {
                let with_condition =
                    |api: Webhook| Webhook { availability: self.status.availability(&api.server), ..api };
                Vec::from_iter(aggregated(&name, self.spec).map(with_condition))
            }
            WebhookKind::Authentication | WebhookKind::Authorization | WebhookKind::Audit => Vec::new(),
            WebhookKind::Validating | WebhookKind::Mutating => {
                let entries = self.webhooks.into_iter().flatten().enumerate();
                entries
                    .filter_map(|(index, entry)| {
                        Some(Webhook { position: Some(index), ..admission(&name, kind, entry).ok()? })
                    })
                    .collect()
            }
        };
        let (managed_by, marked_by) = (object_metadata::keeper(metadata), object_metadata::provider(metadata));
        let records = Vec::from_iter(object_metadata::bypass_records(metadata).filter_map(|(_, record)| record));
        let complete = |webhook: Webhook| Webhook {
            managed_by: managed_by.clone(),
            marked_by,
            uid: metadata.uid.clone(),
            authorities: certificate_dates::of_authorities(&webhook.trust),
            bypasses: records.iter().filter(|record| record.webhook == webhook.id.name).cloned().collect(),
            ..webhook
        };
        webhooks.into_iter().map(complete).collect()
    }

    pub fn service(self) -> Service {
        let cluster_ips = self.spec.cluster_ips.iter().filter_map(|ip| ip.parse().ok()).collect();
        Service {
            cluster_ips,
            headless: self.spec.cluster_ips.iter().any(|ip| ip == "None"),
            ports: tcp_ports(&self.spec.ports).collect(),
            selector: self
                .spec
                .selector
                .into_iter()
                .filter_map(|(key, value)| Some((key, value.as_str()?.to_owned())))
                .collect::<BTreeMap<_, _>>()
                .into(),
            external_name: self.spec.external_name,
            ..Service::default()
        }
    }

    /// `None` for one that restricts only egress.
    pub fn policy(self) -> Option<NetworkPolicy> {
        let name = self.name().to_owned();
        let Spec { pod_selector: pods, policy_types, ingress, .. } = self.spec;
        policy_types.iter().any(|kind| kind == "Ingress").then_some(NetworkPolicy { name, pods, ingress })
    }

    pub fn pod(self) -> Pod {
        let containers = || self.spec.containers.iter().chain(&self.spec.init_containers);
        let sidecar = containers().find_map(|container| object_metadata::sidecar(&container.name, &self.metadata));
        let own = containers().filter(|container| sidecar.as_ref().is_none_or(|it| it.container != container.name));
        let ports = Vec::from_iter(own.flat_map(|container| tcp_ports(&container.ports)));
        let is_terminating = self.metadata.deletion_timestamp.is_some();
        let created = self.metadata.creation_timestamp.as_ref().map(object_metadata::wall_time);
        let cannot_pull = |container: &&Container| {
            let status = self.status.containers().find(|status| status.name == container.name);
            status.and_then(|status| status.state.waiting.as_ref()).is_some_and(|it| it.reason.contains("Image"))
        };
        Pod {
            name: self.name().to_owned(),
            missing_image: containers().find(cannot_pull).map(|container| container.image.clone()),
            state: if is_terminating { PodState::Ended } else { self.status.state() },
            ports: ports.iter().map(|(port, _)| *port).collect(),
            named_ports: ports
                .into_iter()
                .filter(|(_, name)| !name.is_empty())
                .map(|(port, name)| (name, port))
                .collect(),
            host_network: self.spec.host_network,
            started: self.status.start_times().chain(created).min(),
            is_terminating,
            restarts: self.status.restarts(),
            last_exit: self.status.last_exit(),
            running_again_since: self.status.running_again_since(),
            owner: object_metadata::owner_of_pod(&self.metadata),
            sidecar,
            host: self.status.host_ip.and_then(|ip| ip.parse().ok()),
            labels: self.metadata.labels.unwrap_or_default().into(),
        }
    }

    pub fn endpoints(self) -> Vec<Endpoint> {
        let (ports, mut all) = (self.ports.unwrap_or_default(), Vec::new());
        for endpoint in self.endpoints.iter().flatten() {
            let Some(ip) = endpoint.addresses.first().and_then(|ip| ip.parse::<IpAddr>().ok()) else { continue };
            let Conditions { ready, serving, terminating } = endpoint.conditions;
            all.extend(tcp_ports(&ports).map(|(port, port_name)| {
                Endpoint {
                    address: SocketAddr::new(ip, port),
                    port_name,
                    ready: ready != Some(false) || (serving == Some(true) && terminating == Some(true)),
                    terminating: terminating == Some(true),
                    pod: endpoint
                        .target_ref
                        .as_ref()
                        .filter(|target| target.kind.as_deref().is_none_or(|kind| kind == "Pod"))
                        .and_then(|target| target.name.clone()),
                    node: endpoint.node_name.clone(),
                }
            }));
        }
        all
    }
}
