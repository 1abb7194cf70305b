//! Watching a collection of objects, and keeping only what hookwatch needs of each.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::ready,
};

use futures_util::StreamExt;
use kube::{
    Api,
    runtime::watcher::{self, Event},
};

use super::{
    objects::Object,
    sources::{SourceError, Update, Updates},
};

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
    watch(api, config, Owners { all: vec![()], of: Box::new(|_| vec![()]) }, keep, move |(), found| update(found))
}

pub fn watch<K: Clone + Ord + Send + 'static, T: Clone + PartialEq + Send + 'static>(
    api: Api<Object>,
    config: watcher::Config,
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
    events(api, config)
        .filter_map(move |event| ready(event.map(&mut step).map_err(SourceError::from).transpose()))
        .boxed()
}

/// Not generic, so that the library's watcher is compiled once.
fn events(
    api: Api<Object>,
    config: watcher::Config,
) -> futures_util::stream::BoxStream<'static, watcher::Result<Event<Object>>> {
    watcher::watcher(api, config).boxed()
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
    fn set(&mut self, object: String, owners: Vec<K>, keep: impl FnOnce() -> Vec<T>) -> Vec<K> {
        let mut found = if owners.is_empty() { Vec::new() } else { keep() };
        // Most objects give one item, and a growing vector has room for four.
        found.shrink_to_fit();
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
        own.flat_map(|(_, object)| &self.objects[object].1).cloned().collect()
    }
}
