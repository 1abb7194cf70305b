//! One session with the API: keeps a [`Cluster`] current until contact is lost.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures_util::{
    FutureExt, StreamExt,
    stream::{self, AbortHandle, BoxStream, SelectAll},
};
use strum::VariantArray;

use super::sources::{Extent, Source, SourceError, Update};
use crate::model::{
    CacheFreshness, Cluster, DefinedIn, Endpoint, Lock, LockResource, Rule, ServiceName, WebhookAddress, WebhookKind,
};

const MOST_RETIRED: usize = 16;
/// Permissions and API groups seldom change.
const RETRY_REFUSED: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq)]
enum SourceState {
    Waiting,
    Current,
    Forbidden,
}

pub struct Session {
    extent: Extent,
    client: kube::Client,
    /// A Service to follow besides those of the webhooks.
    pub also: Option<ServiceName>,
    values: SelectAll<BoxStream<'static, (Source, Result<Update, SourceError>)>>,
    sources: BTreeMap<Source, (AbortHandle, SourceState)>,
    /// Endpoints that came before their Service did.
    early: BTreeMap<ServiceName, Vec<Endpoint>>,
}

impl Session {
    pub fn new(client: kube::Client, extent: Extent) -> Self {
        Self { client, extent, also: None, values: SelectAll::new(), sources: BTreeMap::new(), early: BTreeMap::new() }
    }

    /// Waits for news and applies it. An error says why the API is unavailable.
    pub async fn update(&mut self, cluster: &mut Cluster) -> Result<(), String> {
        self.follow_what_is_named(cluster);
        let mut next = self.values.next().await;
        while let Some((source, value)) = next {
            let state = match value {
                Ok(value) => {
                    self.apply(value, cluster);
                    SourceState::Current
                }
                Err(SourceError::Unavailable(why)) => return Err(why),
                Err(error) => self.retry(&source, &error, cluster),
            };
            self.sources.entry(source).and_modify(|(_, own)| *own = state);
            next = self.values.next().now_or_never().flatten();
        }
        self.follow_what_is_named(cluster);
        Ok(())
    }

    fn retry(&mut self, source: &Source, error: &SourceError, cluster: &mut Cluster) -> SourceState {
        let was = self.sources.get(source).map(|(_, state)| *state);
        self.open(source, if matches!(error, SourceError::Expired) { Duration::from_secs(1) } else { RETRY_REFUSED });
        match error {
            SourceError::Forbidden => {
                if was != Some(SourceState::Forbidden) && !source.is_optional() {
                    tracing::warn!("these credentials may not read {}", source.resource().1);
                }
                match source {
                    Source::Pods(name, _) => drop(cluster.pods.remove(name)),
                    Source::Policies(namespace) => self.apply(Update::Policies(namespace.clone(), Vec::new()), cluster),
                    _ => {}
                }
                // Every cluster has this lock, whether or not we may see it.
                if *source == Source::Locks(LockResource::Leases) && cluster.locks.is_empty() {
                    cluster.locks.push(Lock::controller_manager(LockResource::Leases));
                }
                SourceState::Forbidden
            }
            SourceError::NotServed => SourceState::Current,
            _ => SourceState::Waiting,
        }
    }

    /// Whether every source has answered, if only to refuse.
    pub fn settled(&self) -> bool {
        self.sources.values().all(|(_, state)| *state != SourceState::Waiting)
    }

    pub fn names(&self) -> CacheFreshness {
        let matters = |source: &Source| {
            !source.is_optional() && !matches!(source, Source::Locks(_) | Source::Ranges | Source::Host(_))
        };
        let current =
            self.sources.iter().all(|(source, (_, state))| *state == SourceState::Current || !matters(source));
        if current { CacheFreshness::Current } else { CacheFreshness::Stale }
    }

    /// What these credentials may not do.
    pub fn forbidden(&self) -> BTreeSet<String> {
        self.sources
            .iter()
            .filter(|(_, (_, state))| *state == SourceState::Forbidden)
            .map(|(source, _)| source.permission())
            .collect()
    }

    fn open(&mut self, source: &Source, after: Duration) {
        let (values, tag) = (source.open(&self.client, self.extent), source.clone());
        let delayed = tokio::time::sleep(after).map(|()| values).flatten_stream();
        let (values, handle) = stream::abortable(delayed.map(move |value| (tag.clone(), value)));
        self.values.push(values.boxed());
        if let Some((earlier, _)) = self.sources.insert(source.clone(), (handle, SourceState::Waiting)) {
            earlier.abort();
        }
    }

    /// Opens a source for each thing that the webhooks name, and forgets the rest.
    fn follow_what_is_named(&mut self, cluster: &mut Cluster) {
        let kinds = WebhookKind::VARIANTS.iter().copied();
        let kinds = kinds.filter(|kind| matches!(kind.traits().defined_in, DefinedIn::Objects { .. }));
        let mut wanted: BTreeSet<_> = kinds.map(Source::Webhooks).chain([Source::Version, Source::Ranges]).collect();
        let also = self.also.clone().map(|name| WebhookAddress::Service { name, port: 0 });
        for server in cluster.webhooks.iter().map(|webhook| &webhook.server).chain(&also) {
            let host = match server {
                WebhookAddress::Service { name, .. } => {
                    wanted.extend([Source::Service(name.clone()), Source::Endpoints(name.clone())]);
                    let service = cluster.services.get(name).and_then(Option::as_ref);
                    let selector = service.map(|service| &service.selector).filter(|labels| !labels.is_empty());
                    wanted.extend(selector.map(|labels| Source::Pods(name.clone(), labels.clone())));
                    wanted.insert(Source::Policies(name.parts().0.to_owned()));
                    let endpoints =
                        service.filter(|_| selector.is_some()).and_then(|service| service.endpoints.as_ref());
                    if endpoints.is_some_and(|endpoints| endpoints.iter().all(|endpoint| !endpoint.ready)) {
                        wanted.insert(Source::Deployments(name.parts().0.to_owned()));
                    }
                    service.and_then(|service| service.external_name.as_ref())
                }
                WebhookAddress::Url { host, .. } => Some(host),
            };
            wanted.extend(host.filter(|host| host.parse::<std::net::IpAddr>().is_err()).cloned().map(Source::Host));
        }
        for webhook in &cluster.webhooks {
            if webhook.scope.rules.iter().any(Rule::covers_new_pods) {
                let own = webhook.server.service().map(|service| service.parts().0);
                wanted.extend(own.into_iter().chain(["kube-system"]).map(|name| Source::Namespace(name.into())));
            }
            let locks = LockResource::VARIANTS
                .iter()
                .filter(|resource| webhook.scope.rules.iter().any(|rule| rule.covers_updates(**resource)));
            wanted.extend(locks.copied().map(Source::Locks));
        }
        self.sources.extract_if(.., |source, _| !wanted.contains(source)).for_each(|(_, (handle, _))| handle.abort());
        cluster.services.retain(|name, _| wanted.contains(&Source::Service(name.clone())));
        self.early.retain(|name, _| wanted.contains(&Source::Service(name.clone())));
        cluster
            .pods
            .retain(|name, _| cluster.services.get(name).is_some_and(|it| it.iter().any(|it| !it.selector.is_empty())));
        cluster.policies.retain(|namespace, _| wanted.contains(&Source::Policies(namespace.clone())));
        cluster.deployments.retain(|namespace, _| wanted.contains(&Source::Deployments(namespace.clone())));
        cluster.namespaces.retain(|name, _| wanted.contains(&Source::Namespace(name.clone())));
        cluster.hosts.retain(|host, _| wanted.contains(&Source::Host(host.clone())));
        cluster.locks.retain(|lock| wanted.contains(&Source::Locks(lock.resource)));
        for source in &wanted {
            if !self.sources.contains_key(source) {
                self.open(source, Duration::ZERO);
            }
        }
    }

    fn apply(&mut self, value: Update, cluster: &mut Cluster) {
        match value {
            Update::Version(minor, provider) => (cluster.minor_version, cluster.provider) = (minor, provider),
            Update::Namespace(name, labels) => cluster.namespaces.extend(labels.map(|labels| (name, labels))),
            Update::Pods(name, pods) => drop(cluster.pods.insert(name, pods)),
            Update::Policies(namespace, policies) if policies.is_empty() => drop(cluster.policies.remove(&namespace)),
            Update::Policies(namespace, policies) => drop(cluster.policies.insert(namespace, policies)),
            Update::Deployments(namespace, deployments) => drop(cluster.deployments.insert(namespace, deployments)),
            Update::Ranges(ranges) => cluster.ranges = ranges,
            Update::Host(host, Some(ips)) => drop(cluster.hosts.insert(host, ips)),
            // One lost answer does not mean that the addresses have changed.
            Update::Host(host, None) => drop(cluster.hosts.entry(host).or_default()),
            Update::Webhooks(kind, webhooks) => {
                cluster.webhooks.retain(|webhook| webhook.id.kind != kind);
                cluster.webhooks.extend(webhooks);
                cluster.webhooks.sort_by_key(|webhook| webhook.id.kind);
            }
            Update::Locks(resource, locks) => {
                cluster.locks.retain(|lock| lock.resource != resource);
                cluster.locks.extend(locks);
                cluster.locks.sort_by_key(|lock| lock.resource);
            }
            Update::Service(name, mut service) => {
                let before = cluster.services.remove(&name).flatten().unwrap_or_default();
                let endpoints = self.early.remove(&name).or(before.endpoints);
                match &mut service {
                    Some(service) => (service.endpoints, service.retired) = (endpoints, before.retired),
                    None => self.early.extend(endpoints.map(|endpoints| (name.clone(), endpoints))),
                }
                cluster.services.insert(name, service);
            }
            Update::Endpoints(name, endpoints) => match cluster.services.get_mut(&name) {
                Some(Some(service)) => {
                    service.retired.splice(0..0, service.endpoints.take().unwrap_or_default());
                    service.retired.retain(|old| endpoints.iter().all(|new| new.address != old.address));
                    service.retired.truncate(MOST_RETIRED);
                    service.endpoints = Some(endpoints);
                }
                _ => drop(self.early.insert(name, endpoints)),
            },
        }
    }
}
