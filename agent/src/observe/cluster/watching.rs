//! Watching a collection of objects, and keeping only what hookwatch needs of each.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::ready,
};

use futures_util::{StreamExt, stream::BoxStream};
use http_body_util::Limited;
use kube::{
    Api, Client,
    client::Body,
    runtime::watcher::{self, Event},
};

use super::{
    objects::Object,
    sources::{SourceError, Update, Updates},
};

const MOST_BYTES_IN_A_LIST: usize = 4 << 20;

pub type Events = BoxStream<'static, watcher::Result<Event<Object>>>;
type OwnersOf<K> = dyn Fn(&Object) -> Vec<K> + Send;

/// Those for whom a watch is kept. Each gets an update of its own, and an object that is nobody's is passed over.
pub struct Owners<K> {
    pub all: Vec<K>,
    pub of: Box<OwnersOf<K>>,
}

/// For a collection that is wanted as a whole.
pub fn watch_all<T: Clone + PartialEq + Send + 'static>(
    api: Api<Object>,
    config: watcher::Config,
    keep: impl Fn(Object) -> Vec<T> + Send + 'static,
    update: impl Fn(Vec<T>) -> Update + Send + 'static,
) -> Updates {
    watch(events(api, config), Owners { all: vec![()], of: Box::new(|_| vec![()]) }, keep, move |(), found| {
        update(found)
    })
}

pub fn watch<K: Clone + Ord + Send + 'static, T: Clone + PartialEq + Send + 'static>(
    events: Events,
    owners: Owners<K>,
    keep: impl Fn(Object) -> Vec<T> + Send + 'static,
    update: impl Fn(&K, Vec<T>) -> Update + Send + 'static,
) -> Updates {
    let mut kept = Kept::default();
    let mut step = move |event: Event<Object>| {
        let changed = match event {
            Event::Init => {
                kept = Kept::default();
                return None;
            }
            Event::InitApply(object) => {
                kept.set(identity(&object), (owners.of)(&object), || keep(object));
                return None;
            }
            Event::InitDone => owners.all.clone(),
            Event::Apply(object) => kept.set(identity(&object), (owners.of)(&object), || keep(object)),
            Event::Delete(object) => kept.set(identity(&object), Vec::new(), Vec::new),
        };
        let updates = Vec::from_iter(changed.iter().map(|owner| update(owner, kept.of(owner))));
        (!updates.is_empty()).then_some(updates)
    };
    events.filter_map(move |event| ready(event.map(&mut step).map_err(SourceError::from).transpose())).boxed()
}

/// Not generic, so that the library's watcher is compiled once.
pub fn events(api: Api<Object>, config: watcher::Config) -> Events {
    watcher::watcher(api, config).boxed()
}

/// For a few objects among many. To fill a page, an apiserver may read them all from etcd, which costs it ten times as
/// much as an answer from its cache. But that answer comes whole, so pages are still used if it is too large.
pub fn events_from_the_cache(client: &Client, api: impl Fn(&Client) -> Api<Object>, config: watcher::Config) -> Events {
    let whole = watcher::Config { page_size: None, ..config.clone() }.any_semantic();
    let is_unread = |event: &watcher::Result<Event<Object>>| matches!(event, Err(watcher::Error::InitialListFailed(error)) if !matches!(error, kube::Error::Api(_)));
    let in_pages = events(api(client), config);
    events(api(&with_short_lists(client.clone())), whole)
        .take_while(move |event| ready(!is_unread(event)))
        .chain(in_pages)
        .boxed()
}

fn with_short_lists(client: Client) -> Client {
    let service = tower::service_fn(move |request: http::Request<Body>| {
        let is_a_watch = request.uri().query().is_some_and(|query| query.split('&').any(|part| part == "watch=true"));
        let (client, most_bytes) = (client.clone(), if is_a_watch { usize::MAX } else { MOST_BYTES_IN_A_LIST });
        async move { client.send(request).await.map(|response| response.map(|body| Limited::new(body, most_bytes))) }
    });
    Client::new(service, "default")
}

fn identity(object: &Object) -> String {
    format!("{}/{}", object.metadata.namespace.as_deref().unwrap_or_default(), object.name())
}

struct Kept<K, T> {
    /// By the object's namespace and name: its owners, and what is kept of it.
    objects: BTreeMap<String, (Vec<K>, Vec<T>)>,
    by_owner: BTreeSet<(K, String)>,
}

impl<K, T> Default for Kept<K, T> {
    fn default() -> Self {
        Self { objects: BTreeMap::new(), by_owner: BTreeSet::new() }
    }
}

impl<K: Clone + Ord, T: Clone + PartialEq> Kept<K, T> {
    /// Returns the owners for whom something has changed.
    fn set(&mut self, object: String, mut owners: Vec<K>, keep: impl FnOnce() -> Vec<T>) -> Vec<K> {
        // Most lists in an object have one item. A parsed one has room for four, and a copy has none to spare.
        let found = if owners.is_empty() { Vec::new() } else { keep().as_slice().to_vec() };
        owners.shrink_to_fit();
        let new = (!found.is_empty()).then_some((owners, found));
        if self.objects.get(&object) == new.as_ref() {
            return Vec::new();
        }
        let mut changed = self.objects.remove(&object).map(|(owners, _)| owners).unwrap_or_default();
        for owner in &changed {
            self.by_owner.remove(&(owner.clone(), object.clone()));
        }
        if let Some((owners, found)) = new {
            self.by_owner.extend(owners.iter().map(|owner| (owner.clone(), object.clone())));
            changed.extend_from_slice(&owners);
            self.objects.insert(object, (owners, found));
        }
        changed.dedup();
        changed
    }

    fn of(&self, owner: &K) -> Vec<T> {
        let own = self.by_owner.range((owner.clone(), String::new())..).take_while(|(other, _)| other == owner);
        let mut found = Vec::from_iter(own.flat_map(|(_, object)| &self.objects[object].1).cloned());
        found.shrink_to_fit();
        found
    }
}

#[cfg(test)]
mod tests {
    use kube::api::{ApiResource, GroupVersionKind};
    use serde_json::json;

    use super::*;

    /// The name of the first pod that is listed, which says how it was asked for.
    async fn first_listed(padding: usize) -> String {
        let answer = move |request: http::Request<Body>| {
            let name = if request.uri().to_string().contains("resourceVersion=0") { "cached" } else { "paged" };
            let list = json!({"metadata": {"resourceVersion": "1"}, "items": [{"metadata": {"name": name}, "x": " ".repeat(padding)}]});
            ready(Ok::<_, kube::Error>(http::Response::new(Body::from(list.to_string().into_bytes()))))
        };
        let pods = ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", "Pod"));
        let api = |client: &Client| Api::all_with(client.clone(), &pods);
        let mut events =
            events_from_the_cache(&Client::new(tower::service_fn(answer), "default"), api, Default::default());
        loop {
            if let Event::InitApply(pod) = events.next().await.unwrap().unwrap() {
                return pod.name().into();
            }
        }
    }

    #[tokio::test]
    async fn a_list_comes_from_the_cache_unless_it_is_too_large() {
        assert_eq!([first_listed(0).await, first_listed(MOST_BYTES_IN_A_LIST).await], ["cached", "paged"]);
    }
}
