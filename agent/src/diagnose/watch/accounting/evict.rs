//! Forgetting the targets and webhooks that are gone, so that live ones keep their places.

use std::{collections::BTreeSet, time::Duration};

use super::{Accounting, Label, target_counts::Naming};
use crate::{diagnose::watch::known::Known, model::CacheFreshness};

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

        let webhooks = BTreeSet::from_iter(scope.cluster.webhooks.iter().map(|it| (it.id.kind, &it.id.name)));
        self.webhooks.forget(|key, calls| {
            let is_deleted = is_current && key.netns == first && !webhooks.contains(&(key.kind, &key.name));
            (is_deleted && now.since(calls.last_active) > GRACE) || is_abandoned(key.netns)
        });

        let targets = BTreeSet::from_iter(scope.all_targets().map(|target| &target.name));
        let (in_use, has_room) = (BTreeSet::from_iter(in_use), self.targets.has_room());
        self.targets.forget(|label, naming| {
            let is_watched = |address| scope.processes().any(|it| it.netns == label.netns && scope.covers(it, address));
            let is_deleted = match naming {
                Naming::ByCluster => !targets.contains(&label.name),
                // A webhook that was called before the API told of it has a row by its address.
                Naming::ByAddress => label.netns == first && label.name.parse().map_or(has_room, |it| !is_watched(it)),
            };
            ((is_current && is_deleted) || is_abandoned(label.netns)) && !in_use.contains(label)
        });
        true
    }
}
