//! Forgetting the targets and webhooks that are gone, so that live ones keep their places.

use std::{collections::BTreeSet, time::Duration};

use super::Engine;
use crate::{
    diagnose::memory::{Memory, Naming},
    model::CacheFreshness,
};

const EVERY: Duration = Duration::from_secs(1);
/// A webhook can be called before the API has told of it.
const GRACE: Duration = Duration::from_secs(5);

impl Engine {
    pub(super) fn forget_deleted(&mut self) {
        let now = self.context.now;
        if now.since(self.tidied) < EVERY {
            return;
        }
        self.tidied = now;
        let Memory { scope, stats, .. } = &mut self.context.memory;
        let (home, first, is_current) = (scope.home, scope.first_netns(), scope.names == CacheFreshness::Current);
        // The counts outlast a restart, unless an apiserver elsewhere shows that this is none.
        let namespaces: BTreeSet<_> = scope.processes().map(|process| process.netns).collect();
        let is_left = |netns| netns != home && !namespaces.is_empty() && !namespaces.contains(&netns);
        let webhooks: BTreeSet<_> =
            scope.cluster.webhooks.iter().map(|webhook| (webhook.id.kind, &webhook.id.name)).collect();
        self.calls.stats.forget(|key, calls| {
            let is_deleted = is_current && key.netns == first && !webhooks.contains(&(key.kind, &key.name));
            (is_deleted && now.since(calls.last_active) > GRACE) || is_left(key.netns)
        });

        let called = self.calls.stats.servers();
        self.filter_changed |= is_current && scope.forget_dialled(|server| !called.contains(server));

        let targets = scope.processes().flat_map(|process| scope.targets(process)).chain(&scope.directory.targets);
        let targets: BTreeSet<_> = targets.map(|target| &target.name).collect();
        let in_use: BTreeSet<_> = self.flows.labels().collect();
        let has_room = stats.has_room();
        stats.forget(|label, naming| {
            // A webhook that was called before the API told of it has a row by its address.
            let is_watched = |address| {
                scope.processes().any(|process| process.netns == label.netns && scope.covers(process, address))
            };
            let is_deleted = is_current
                && match naming {
                    Naming::ByCluster => !targets.contains(&label.name),
                    Naming::ByAddress => {
                        label.netns == first && label.name.parse().map_or(has_room, |address| !is_watched(address))
                    }
                };
            (is_deleted || is_left(label.netns)) && !in_use.contains(label)
        });
    }
}
