//! Forgetting the targets and webhooks that are gone, so that live ones keep their places.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    Accounting, Label,
    health::SHOWN_FOR,
    target_counts::Naming,
    webhook_counts::{WebhookCalls, WebhookKey},
};
use crate::{
    diagnose::watch::{known::Known, label::OVERFLOW},
    model::CacheFreshness,
};

const EVERY: Duration = Duration::from_secs(1);
/// A webhook can be called before the API has told of it.
const GRACE: Duration = Duration::from_secs(5);

impl Accounting {
    /// Keeps the rows that flows still use. Says whether it was time to look.
    pub fn evict_deleted<'a>(
        &mut self,
        Known { scope, now, .. }: &Known,
        in_use: impl Iterator<Item = &'a Label>,
    ) -> bool {
        if now.since(self.last_eviction) < EVERY {
            return false;
        }
        self.last_eviction = *now;
        let (first, is_current) = (scope.first_netns(), scope.names == CacheFreshness::Current);
        // Keep counts across restarts of the apiserver; drop those of abandoned namespaces.
        let namespaces = BTreeSet::from_iter(scope.processes().map(|process| process.netns));
        let is_abandoned = |netns| netns != scope.home && !namespaces.is_empty() && !namespaces.contains(&netns);

        let listed_kinds = |key: &WebhookKey| {
            let namesakes = scope.webhooks_named(&key.name);
            let at_its_server = namesakes.filter(|it| key.server == Some(scope.cluster.server_of(it).name()));
            Vec::from_iter(at_its_server.map(|it| it.id.kind))
        };
        let has_free_places = self.webhooks.has_room();
        let may_be_deleted = |key: &WebhookKey, calls: &WebhookCalls| {
            is_current
                && key.netns == first
                && (key.name != OVERFLOW || has_free_places)
                && now.since(calls.last_active) > GRACE
        };
        // A mutating and a validating webhook of one name and server share their series, which must not fall.
        self.webhooks.forget(|key, calls| {
            (may_be_deleted(key, calls) && listed_kinds(key).is_empty()) || is_abandoned(key.netns)
        });
        // With no API, a webhook has moved if its name has long been called only at another server.
        let mut latest = BTreeMap::new();
        for (key, calls) in self.webhooks.all() {
            let at = latest.entry((key.netns, key.kind, key.name.clone())).or_insert(calls.last_active);
            *at = calls.last_active.max(*at);
        }
        self.webhooks.retire(|key, calls| {
            if may_be_deleted(key, calls) {
                return !listed_kinds(key).contains(&key.kind);
            }
            latest[&(key.netns, key.kind, key.name.clone())].since(calls.last_active) > SHOWN_FOR
        });
        self.join_named_rows(scope);
        let called = BTreeSet::from_iter(self.webhooks.all().filter_map(|(_, calls)| calls.server.as_ref()));
        self.backends.forget_gone(|server| called.contains(server), scope, *now);

        let targets = BTreeSet::from_iter(scope.all_targets().map(|target| &target.name));
        self.tested.retain(|label, _| !is_current || targets.contains(&label.name));
        let (in_use, has_room) =
            (BTreeSet::from_iter(in_use.map(|label| self.targets.row_of(label).clone())), self.targets.has_room());
        self.targets.forget(|label, naming| {
            let is_watched = |address| scope.processes().any(|it| it.netns == label.netns && scope.covers(it, address));
            let is_deleted = match naming {
                Naming::ByCluster => !targets.contains(&label.name),
                Naming::ByAddress => label.netns == first && label.name.parse().map_or(has_room, |it| !is_watched(it)),
            };
            ((is_current && is_deleted) || is_abandoned(label.netns)) && !in_use.contains(label)
        });
        true
    }
}
