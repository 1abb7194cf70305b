//! One session with the API: keeps a [`Cluster`] current until contact is lost.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use strum::VariantArray;
use tokio::sync::mpsc;

use super::{
    groups::{Collection, Grouping},
    reader::{self, News, Reader},
    sources::{Extent, Source, SourceError, Update},
    wanted::Wanted,
};
use crate::model::{CacheFreshness, Cluster, Endpoint, Lock, LockResource, ServiceName};

const MOST_RETIRED: usize = 16;
/// A single reading gives up on a source after this many failures in a row.
const MOST_FAILURES: u32 = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum SourceState {
    Waiting,
    Current,
    Forbidden,
    Failing { times: u32 },
}

struct OpenSource {
    source: Source,
    state: SourceState,
    _reader: Reader,
}

pub struct Session {
    extent: Extent,
    /// For the heartbeat, which must not wait its turn behind slow lists.
    client: kube::Client,
    client_for_lists: kube::Client,
    /// A Service to follow besides those of the webhooks.
    pub also: Option<ServiceName>,
    news: (mpsc::Sender<News>, mpsc::Receiver<News>),
    /// By the numbers of their readers.
    sources: BTreeMap<u64, OpenSource>,
    next_number: u64,
    groupings: BTreeMap<Collection, Grouping>,
    /// Endpoints that came before their Service did.
    early: BTreeMap<ServiceName, Vec<Endpoint>>,
}

impl Session {
    pub fn new(client: kube::Client, extent: Extent) -> Self {
        let mut session = Self {
            extent,
            client_for_lists: reader::with_limited_concurrency(client.clone()),
            client,
            also: None,
            news: mpsc::channel(256),
            sources: BTreeMap::new(),
            next_number: 0,
            groupings: BTreeMap::new(),
            early: BTreeMap::new(),
        };
        // The others are opened once this has been answered, and then share its connection.
        session.open(Source::Version);
        session
    }

    /// Waits for news and applies it. An error says why the API is unavailable.
    pub async fn update(&mut self, cluster: &mut Arc<Cluster>) -> Result<(), String> {
        let mut next = self.news.1.recv().await;
        // It is copied only now, so that at rest the session and its readers share one.
        let cluster = Arc::make_mut(cluster);
        while let Some((number, news)) = next {
            if let Some(open) = self.sources.get(&number) {
                let state = match news {
                    Ok(updates) => {
                        updates.into_iter().for_each(|update| self.apply(update, cluster));
                        SourceState::Current
                    }
                    Err(error) => self.state_after(open, error, cluster)?,
                };
                self.sources.entry(number).and_modify(|open| open.state = state);
            }
            next = self.news.1.try_recv().ok();
        }
        self.follow_what_is_named(cluster);
        Ok(())
    }

    fn state_after(
        &self,
        OpenSource { source, state, .. }: &OpenSource,
        error: SourceError,
        cluster: &mut Cluster,
    ) -> Result<SourceState, String> {
        let why = match error {
            SourceError::Unavailable(why) if *source == Source::Version => return Err(why),
            SourceError::Unavailable(why) => why,
            SourceError::Throttled(_) => "it is overloaded, and answers 429".into(),
            SourceError::Expired => return Ok(SourceState::Waiting),
            SourceError::NotServed => return Ok(SourceState::Current),
            SourceError::Forbidden => {
                if *state != SourceState::Forbidden && !source.is_optional() {
                    tracing::warn!("these credentials may not read {}", source.resource().1);
                }
                do_without(source, cluster);
                return Ok(SourceState::Forbidden);
            }
        };
        let times = if let SourceState::Failing { times } = state { times + 1 } else { 1 };
        if times == MOST_FAILURES && !source.is_optional() {
            let why = format!("cannot {}: {why}", source.permission());
            if self.extent == Extent::ListOnce {
                return Err(why);
            }
            tracing::warn!("{why}; only that is tried again");
        }
        Ok(SourceState::Failing { times })
    }

    /// Whether every source has answered, has refused, or keeps failing.
    pub fn settled(&self) -> bool {
        let is_pending = |open: &OpenSource| {
            matches!(open.state, SourceState::Waiting | SourceState::Failing { times: ..MOST_FAILURES })
        };
        !self.sources.values().any(is_pending)
    }

    pub fn names(&self) -> CacheFreshness {
        let matters = |source: &Source| {
            !source.is_optional() && !matches!(source, Source::Locks(_) | Source::Ranges | Source::Host(_))
        };
        let current = self.sources.values().all(|open| open.state == SourceState::Current || !matters(&open.source));
        if current { CacheFreshness::Current } else { CacheFreshness::Stale }
    }

    /// What these credentials may not do.
    pub fn forbidden(&self) -> Vec<String> {
        let refused = self.sources.values().filter(|open| open.state == SourceState::Forbidden);
        Vec::from_iter(BTreeSet::from_iter(refused.map(|open| open.source.permission())))
    }

    fn open(&mut self, source: Source) {
        let client = if source == Source::Version { &self.client } else { &self.client_for_lists };
        let reader = Reader::start(self.next_number, source.clone(), client.clone(), self.extent, self.news.0.clone());
        self.sources.insert(self.next_number, OpenSource { source, state: SourceState::Waiting, _reader: reader });
        self.next_number += 1;
    }

    /// Opens a source for each thing that the webhooks name, and forgets the rest.
    fn follow_what_is_named(&mut self, cluster: &mut Cluster) {
        let mut wanted = Wanted::of(cluster, self.also.as_ref());
        wanted.forget_the_rest(cluster);
        self.early.retain(|name, _| wanted.has_service(name));

        for &collection in Collection::VARIANTS {
            let grouping = self.groupings.entry(collection).or_default();
            if grouping.regroup(wanted.members.remove(&collection).unwrap_or_default()) {
                self.sources.retain(|_, open| !matches!(open.source, Source::Objects(own, _) if own == collection));
            }
            wanted.sources.extend(grouping.groups.iter().map(|group| Source::Objects(collection, group.clone())));
        }
        self.sources.retain(|_, open| wanted.sources.remove(&open.source));
        wanted.sources.into_iter().for_each(|source| self.open(source));
    }

    fn apply(&mut self, value: Update, cluster: &mut Cluster) {
        match value {
            Update::Version(minor, provider) => (cluster.minor_version, cluster.provider) = (minor, provider),
            Update::Namespace(name, labels) => cluster.namespaces.extend(labels.map(|labels| (name, labels))),
            Update::Pods(name, pods) => drop(cluster.pods.insert(name, pods)),
            Update::Policies(namespace, policies) if policies.is_empty() => drop(cluster.policies.remove(&namespace)),
            Update::Policies(namespace, policies) => drop(cluster.policies.insert(namespace, policies)),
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

/// For a source that these credentials may not read.
fn do_without(source: &Source, cluster: &mut Cluster) {
    match source {
        Source::Objects(Collection::Pods, group) => {
            group.members().for_each(|member| drop(cluster.pods.remove(&member.service())))
        }
        Source::Objects(Collection::Policies, group) => {
            group.members().for_each(|member| drop(cluster.policies.remove(&*member.namespace)))
        }
        // Every cluster has this lock, whether or not we may see it.
        Source::Locks(LockResource::Leases) if cluster.locks.is_empty() => {
            cluster.locks.push(Lock::controller_manager(LockResource::Leases))
        }
        _ => {}
    }
}
