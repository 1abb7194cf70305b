//! Each thing that is asked of the API, as a stream of its latest value.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use futures_util::{
    StreamExt,
    future::ready,
    stream::{self, BoxStream},
};
use ipnet::IpNet;
use kube::{
    Api, Client,
    api::{ApiResource, GroupVersionKind, ListParams},
    runtime::watcher::{self, Event},
};

use super::objects::{self, Object};
use crate::model::{
    DefinedIn, Deployment, Endpoint, Labels, Lock, LockResource, NetworkPolicy, Pod, Provider, Service, ServiceName,
    Webhook, WebhookKind, label_selector,
};

/// A page is held whole while it is parsed, and one CRD can take a megabyte.
const CRDS_PER_PAGE: u32 = 4;
const HEARTBEAT: Duration = Duration::from_secs(10);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(5);
const LEADER_ANNOTATION: &str = "control-plane.alpha.kubernetes.io/leader";
const MOST_LOCKS: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// Also the heartbeat: a watch on a dead connection would stay quiet for minutes.
    Version,
    Webhooks(WebhookKind),
    Ranges,
    Service(ServiceName),
    Endpoints(ServiceName),
    /// Those that a Service selects, by these labels.
    Pods(ServiceName, Labels),
    /// Those of a namespace.
    Policies(String),
    /// Those of a namespace.
    Deployments(String),
    /// Its labels.
    Namespace(String),
    Locks(LockResource),
    Host(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// This needs no permission to watch.
    ListOnce,
    Watch,
}

#[derive(Debug)]
pub enum Update {
    Version(Option<u32>, Option<Provider>),
    Namespace(String, Option<Labels>),
    Webhooks(WebhookKind, Vec<Webhook>),
    Ranges(Vec<IpNet>),
    Service(ServiceName, Option<Service>),
    Endpoints(ServiceName, Vec<Endpoint>),
    Pods(ServiceName, Vec<Pod>),
    Policies(String, Vec<NetworkPolicy>),
    Deployments(String, Vec<Deployment>),
    Locks(LockResource, Vec<Lock>),
    /// With no addresses if no name server answered.
    Host(String, Option<Vec<IpAddr>>),
}

#[derive(Debug)]
pub enum SourceError {
    /// This release has no such kind.
    NotServed,
    Forbidden,
    /// The watch has fallen too far behind.
    Expired,
    Unavailable(String),
}

impl SourceError {
    fn of_status(code: u16) -> Self {
        match code {
            404 => Self::NotServed,
            403 => Self::Forbidden,
            410 => Self::Expired,
            401 => Self::Unavailable("it does not accept the credentials (401)".into()),
            code => Self::Unavailable(format!("it answers {code}")),
        }
    }
}

impl From<kube::Error> for SourceError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::of_status(status.code),
            // These two can quote a token, or an object.
            kube::Error::Auth(_) => Self::Unavailable("no token could be had".into()),
            kube::Error::SerdeError(_) => Self::Unavailable("its answer could not be parsed".into()),
            other => Self::Unavailable(anyhow::Error::from(other).root_cause().to_string()),
        }
    }
}

impl From<watcher::Error> for SourceError {
    fn from(error: watcher::Error) -> Self {
        use watcher::Error::*;
        match error {
            InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => error.into(),
            WatchError(status) => Self::of_status(status.code),
            other => Self::Unavailable(other.to_string()),
        }
    }
}

pub type Updates = BoxStream<'static, Result<Update, SourceError>>;

fn api(client: &Client, group: &str, plural: &str, namespace: Option<&str>) -> Api<Object> {
    let resource = ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, "v1", plural), plural);
    match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
        None => Api::all_with(client.clone(), &resource),
    }
}

impl Source {
    /// The group and the resource that RBAC must allow.
    pub fn resource(&self) -> (&'static str, &'static str) {
        match self {
            Self::Webhooks(kind) => match kind.traits().defined_in {
                DefinedIn::Objects { group, resource, .. } => (group, resource),
                DefinedIn::File { .. } => unreachable!("no source is opened for the apiserver's own files"),
            },
            Self::Ranges => ("networking.k8s.io", "servicecidrs"),
            Self::Service(_) => ("", "services"),
            Self::Pods(..) => ("", "pods"),
            Self::Namespace(_) => ("", "namespaces"),
            Self::Deployments(_) => ("apps", "deployments"),
            Self::Policies(_) => ("networking.k8s.io", "networkpolicies"),
            Self::Endpoints(_) => ("discovery.k8s.io", "endpointslices"),
            Self::Locks(LockResource::Leases) => ("coordination.k8s.io", "leases"),
            Self::Locks(LockResource::ConfigMaps) => ("", "configmaps"),
            Self::Locks(LockResource::Endpoints) => ("", "endpoints"),
            Self::Version | Self::Host(_) => ("", "/version"),
        }
    }

    /// Verdicts say more with it, and are right without.
    pub fn is_optional(&self) -> bool {
        matches!(self, Self::Pods(..) | Self::Policies(_) | Self::Deployments(_) | Self::Namespace(_))
    }

    /// The verb and the resource that one reading takes.
    pub fn permission(&self) -> String {
        format!(
            "{} {}",
            if matches!(self, Self::Namespace(_) | Self::Version) { "get" } else { "list" },
            self.resource().1
        )
    }

    pub fn open(&self, client: &Client, extent: Extent) -> Updates {
        let updates = self.updates(client);
        // A watch is not started until the value after the list is asked for.
        if extent == Extent::ListOnce { updates.take(1).chain(stream::pending()).boxed() } else { updates }
    }

    fn updates(&self, client: &Client) -> Updates {
        let (group, plural) = self.resource();
        let within = |namespace| api(client, group, plural, namespace);
        let (all, client) = (watcher::Config::default().page_size(100), client.clone());
        match self.clone() {
            Self::Version => every(HEARTBEAT, move || version(client.clone())),
            Self::Webhooks(kind) => {
                let config = if kind == WebhookKind::Conversion { all.page_size(CRDS_PER_PAGE) } else { all };
                watch(
                    within(None),
                    config,
                    move |object| webhooks(kind, object),
                    move |found| Update::Webhooks(kind, found),
                )
            }
            Self::Ranges => {
                // The default one, which the apiserver's flags set, must come first.
                let ranges = |object: Object| {
                    object
                        .spec
                        .cidrs
                        .iter()
                        .filter_map(|range| Some((object.name() != "kubernetes", range.parse::<IpNet>().ok()?)))
                        .collect()
                };
                watch(within(None), all, ranges, |mut found| {
                    found.sort_by_key(|(added, _)| *added);
                    Update::Ranges(found.into_iter().map(|(_, range)| range).collect())
                })
            }
            // One watch for each Service: the API then sends nothing about the other thousands.
            Self::Service(name) => {
                let (namespace, own) = name.parts();
                let (api, config) =
                    (api(&client, group, plural, Some(namespace)), all.fields(&format!("metadata.name={own}")));
                watch(
                    api,
                    config,
                    |object| vec![object.service()],
                    move |mut found| Update::Service(name.clone(), found.pop()),
                )
            }
            Self::Endpoints(name) => {
                let (namespace, own) = name.parts();
                let (api, config) = (
                    api(&client, group, plural, Some(namespace)),
                    all.labels(&format!("kubernetes.io/service-name={own}")),
                );
                watch(api, config, Object::endpoints, move |found| Update::Endpoints(name.clone(), found))
            }
            Self::Pods(name, labels) => {
                let selector = label_selector(&labels);
                let (api, config) =
                    (api(&client, group, plural, Some(name.parts().0)), all.page_size(20).labels(&selector));
                watch(api, config, |object| vec![object.pod()], move |found| Update::Pods(name.clone(), found))
            }
            Self::Policies(namespace) => {
                let api = api(&client, group, plural, Some(&namespace));
                watch(
                    api,
                    all,
                    |object| Vec::from_iter(object.policy()),
                    move |found| Update::Policies(namespace.clone(), found),
                )
            }
            Self::Deployments(namespace) => {
                let api = api(&client, group, plural, Some(&namespace));
                watch(
                    api,
                    all.page_size(20),
                    |object| vec![object.deployment()],
                    move |found| Update::Deployments(namespace.clone(), found),
                )
            }
            // Locks are renewed every two seconds, so a watch on them would never rest.
            Self::Locks(resource) => {
                let api = within(None);
                every(Duration::from_secs(300), move || locks(client.clone(), api.clone(), resource))
            }
            Self::Namespace(name) => every(Duration::from_secs(300), move || {
                let (client, name) = (client.clone(), name.clone());
                async move { Ok(Update::Namespace(name.clone(), namespace_labels(&client, &name).await?)) }
            }),
            Self::Host(host) => every(Duration::from_secs(30), move || resolve(host.clone())),
        }
    }
}

fn webhooks(kind: WebhookKind, object: Object) -> Vec<Webhook> {
    let (name, managed_by) = (object.name().to_owned(), super::object_metadata::keeper(&object.metadata));
    let webhooks: Vec<Webhook> = match kind {
        WebhookKind::Conversion => object
            .spec
            .conversion
            .and_then(|conversion| objects::conversion(&name, conversion).ok()?)
            .into_iter()
            .collect(),
        WebhookKind::Aggregated => {
            let with_condition =
                |api: Webhook| Webhook { availability: object.status.availability(&api.server), ..api };
            objects::aggregated(&name, object.spec).map(with_condition).into_iter().collect()
        }
        WebhookKind::Authentication | WebhookKind::Authorization | WebhookKind::Audit => Vec::new(),
        WebhookKind::Validating | WebhookKind::Mutating => object
            .webhooks
            .into_iter()
            .flatten()
            .enumerate()
            .filter_map(|(index, webhook)| {
                Some(Webhook { position: Some(index), ..objects::admission(&name, kind, webhook).ok()? })
            })
            .collect(),
    };
    let complete = |webhook: Webhook| Webhook {
        managed_by: managed_by.clone(),
        authorities: crate::observe::certificate_dates::of_authorities(&webhook.trust),
        ..webhook
    };
    webhooks.into_iter().map(complete).collect()
}

/// Watches a collection, keeping only what `keep` makes of each object.
fn watch<T: Clone + Send + 'static>(
    api: Api<Object>,
    config: watcher::Config,
    keep: impl Fn(Object) -> Vec<T> + Send + 'static,
    value: impl Fn(Vec<T>) -> Update + Send + 'static,
) -> Updates {
    let mut kept: BTreeMap<String, Vec<T>> = BTreeMap::new();
    let mut step = move |event: Event<Object>| {
        let complete = !matches!(event, Event::Init | Event::InitApply(_));
        match event {
            Event::Init => kept.clear(),
            Event::InitDone => {}
            Event::Delete(object) => drop(kept.remove(object.name())),
            Event::InitApply(object) | Event::Apply(object) => {
                drop(kept.insert(object.name().to_owned(), keep(object)))
            }
        }
        kept.retain(|_, found| !found.is_empty());
        complete.then(|| value(kept.values().flatten().cloned().collect()))
    };
    watcher::watcher(api, config)
        .filter_map(move |event| ready(event.map(&mut step).map_err(SourceError::from).transpose()))
        .boxed()
}

fn every<F: Future<Output = Result<Update, SourceError>> + Send + 'static>(
    period: Duration,
    ask: impl Fn() -> F + Send + 'static,
) -> Updates {
    let pauses = stream::once(ready(Duration::ZERO)).chain(stream::repeat(period));
    let answers = pauses.then(move |pause| {
        let answer = ask();
        async move {
            tokio::time::sleep(pause).await;
            answer.await
        }
    });
    answers.boxed()
}

async fn version(client: Client) -> Result<Update, SourceError> {
    let answer = tokio::time::timeout(HEARTBEAT_TIMEOUT, client.apiserver_version()).await;
    let version = answer.map_err(|_| SourceError::Unavailable("it does not answer".into()))??;
    Ok(Update::Version(version.minor.trim_end_matches('+').parse().ok(), Provider::recognise(&version.git_version, "")))
}

async fn namespace_labels(client: &Client, name: &str) -> Result<Option<Labels>, SourceError> {
    Ok(api(client, "", "namespaces", None)
        .get_metadata_opt(name)
        .await?
        .and_then(|namespace| namespace.metadata.labels))
}

async fn resolve(host: String) -> Result<Update, SourceError> {
    let ips = crate::observe::dns::resolve(&host).await;
    Ok(Update::Host(host, ips))
}

/// Reads metadata alone, a page at a time.
async fn locks(client: Client, objects: Api<Object>, resource: LockResource) -> Result<Update, SourceError> {
    let mut request = ListParams::default().limit(100).fields("metadata.namespace!=kube-node-lease");
    let (mut locks, mut namespaces) = (Vec::new(), BTreeMap::<String, Labels>::new());
    if resource == LockResource::Leases {
        locks.push(Lock::controller_manager(resource));
    }
    loop {
        let page = objects.list_metadata(&request).await?;
        for object in page.items.into_iter().map(|item| item.metadata) {
            let (namespace, name, labels) = (
                object.namespace.unwrap_or_default(),
                object.name.unwrap_or_default(),
                object.labels.unwrap_or_default(),
            );
            let is_lock = match resource {
                // Each apiserver has a Lease that only says that it is there.
                LockResource::Leases => !labels.contains_key("apiserver.kubernetes.io/identity"),
                _ => object.annotations.is_some_and(|annotations| annotations.contains_key(LEADER_ANNOTATION)),
            };
            if is_lock && locks.len() < MOST_LOCKS {
                let at = locks.iter().position(|lock| (&lock.namespace, &lock.name) == (&namespace, &name));
                let lock = Lock { resource, namespace, name, labels, namespace_labels: Labels::new() };
                match at {
                    Some(at) => locks[at] = lock,
                    None => locks.push(lock),
                }
            }
        }
        request.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if request.continue_token.is_none() {
            break;
        }
    }
    for lock in &mut locks {
        if !namespaces.contains_key(&lock.namespace) {
            namespaces
                .insert(lock.namespace.clone(), namespace_labels(&client, &lock.namespace).await?.unwrap_or_default());
        }
        lock.namespace_labels.clone_from(&namespaces[&lock.namespace]);
    }
    Ok(Update::Locks(resource, locks))
}
