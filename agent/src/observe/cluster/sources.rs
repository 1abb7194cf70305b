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
    api::{ApiResource, GroupVersionKind, ListParams, ObjectMeta},
    runtime::watcher::{self},
};

use super::{
    groups::{Collection, Group},
    objects::Object,
    watching::{Owners, events, events_from_the_cache, watch, watch_all},
};
use crate::model::{
    DefinedIn, Endpoint, Labels, Lock, LockResource, NetworkPolicy, Pod, Provider, Service, ServiceName, Webhook,
    WebhookKind,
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
    Objects(Collection, Group),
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
    /// The API is overloaded, and may have said for how long to wait.
    Throttled(Duration),
    Unavailable(String),
}

impl SourceError {
    fn of_status(code: u16) -> Self {
        match code {
            404 => Self::NotServed,
            403 => Self::Forbidden,
            410 => Self::Expired,
            429 => Self::Throttled(Duration::ZERO),
            401 => Self::Unavailable("it does not accept the credentials (401)".into()),
            code => Self::Unavailable(format!("it answers {code}")),
        }
    }
}

impl From<kube::Error> for SourceError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) if status.code == 429 => Self::Throttled(Duration::from_secs(
                status.details.map_or(0, |details| details.retry_after_seconds).into(),
            )),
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

pub type Updates = BoxStream<'static, Result<Vec<Update>, SourceError>>;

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
            Self::Objects(Collection::Services, _) => ("", "services"),
            Self::Objects(Collection::Pods, _) => ("", "pods"),
            Self::Namespace(_) => ("", "namespaces"),

            Self::Objects(Collection::Policies, _) => ("networking.k8s.io", "networkpolicies"),
            Self::Objects(Collection::Endpoints, _) => ("discovery.k8s.io", "endpointslices"),
            Self::Locks(LockResource::Leases) => ("coordination.k8s.io", "leases"),
            Self::Locks(LockResource::ConfigMaps) => ("", "configmaps"),
            Self::Locks(LockResource::Endpoints) => ("", "endpoints"),
            Self::Version | Self::Host(_) => ("", "/version"),
        }
    }

    /// Verdicts say more with it, and are right without.
    pub fn is_optional(&self) -> bool {
        use Collection::{Pods, Policies};
        matches!(self, Self::Objects(Pods | Policies, _) | Self::Namespace(_))
    }

    /// The verb and the resource that one reading takes.
    pub fn permission(&self) -> String {
        format!(
            "{} {}",
            if matches!(self, Self::Namespace(_) | Self::Version) { "get" } else { "list" },
            self.resource().1
        )
    }

    /// A watch is not started until the value after its list is asked for.
    pub fn updates(&self, client: &Client) -> Updates {
        let (group, plural) = self.resource();
        let within = |namespace: Option<&str>| api(client, group, plural, namespace);
        let (all, client) = (watcher::Config::default().page_size(100), client.clone());
        match self.clone() {
            Self::Version => every(HEARTBEAT, move || version(client.clone())),
            Self::Webhooks(kind) => {
                let config = if kind == WebhookKind::Conversion { all.page_size(CRDS_PER_PAGE) } else { all };
                watch_all(
                    within(None),
                    config,
                    move |object| object.into_webhooks(kind),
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
                watch_all(within(None), all, ranges, |mut found| {
                    found.sort_by_key(|(added, _)| *added);
                    Update::Ranges(found.into_iter().map(|(_, range)| range).collect())
                })
            }
            Self::Objects(collection, group) => collection_updates(collection, group, &client),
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

fn collection_updates(collection: Collection, group: Group, client: &Client) -> Updates {
    let mut config = watcher::Config::default().page_size(if collection == Collection::Services { 250 } else { 50 });
    config.label_selector = group.selector();
    let only_service = group.only_member().filter(|_| collection == Collection::Services);
    config.field_selector = only_service.map(|member| format!("metadata.name={}", member.name));

    let (api_group, plural) = Source::Objects(collection, group.clone()).resource();
    let api = |client: &Client| api(client, api_group, plural, group.namespace());
    let events = if collection == Collection::Pods && group.only_member().is_none() {
        events_from_the_cache(client, api, config)
    } else {
        events(api(client), config)
    };
    let members = Vec::from_iter(group.members().cloned());
    let owners = move |object: &Object| {
        let ObjectMeta { namespace, name, labels, .. } = &object.metadata;
        let label = |key: &str| labels.as_ref()?.get(key);
        let name = name.as_deref().filter(|_| collection == Collection::Services);
        let candidates = group.members_in(namespace.as_deref().unwrap_or_default(), name);
        candidates
            .filter(|member| member.labels.iter().all(|(key, value)| label(key) == Some(value)))
            .cloned()
            .collect()
    };
    let owners = Owners { all: members, of: Box::new(owners) };
    match collection {
        Collection::Services => {
            watch(events, owners, |it| vec![it.service()], |own, mut found| Update::Service(own.service(), found.pop()))
        }
        Collection::Endpoints => {
            watch(events, owners, Object::endpoints, |own, found| Update::Endpoints(own.service(), found))
        }
        Collection::Pods => watch(events, owners, |it| vec![it.pod()], |own, found| Update::Pods(own.service(), found)),
        Collection::Policies => watch(
            events,
            owners,
            |it| Vec::from_iter(it.policy()),
            |own, found| Update::Policies(own.namespace.to_string(), found),
        ),
    }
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
            answer.await.map(|update| vec![update])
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
        .and_then(|namespace| namespace.metadata.labels.map(Labels::from)))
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
                let lock =
                    Lock { resource, namespace, name, labels: labels.into(), namespace_labels: Labels::default() };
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
