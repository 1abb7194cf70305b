//! Forgetting the targets and webhooks that are gone, so that live ones keep their places.

use std::{collections::BTreeSet, time::Duration};

use super::Engine;
use crate::{
    diagnose::memory::{Memory, Naming},
    model::Names,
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
        let (first, is_current) = (scope.first_netns(), scope.names == Names::Current);
        // The counts outlast a restart, unless an apiserver elsewhere shows that this is none.
        let namespaces: BTreeSet<_> = scope.processes().map(|process| process.netns).collect();
        let is_left = |netns| netns != scope.home && !namespaces.is_empty() && !namespaces.contains(&netns);
        let targets = scope.processes().flat_map(|process| scope.targets(process)).chain(&scope.directory.targets);
        let targets: BTreeSet<_> = targets.map(|target| &target.name).collect();
        let in_use: BTreeSet<_> = self.flows.labels().collect();
        stats.forget(|label, naming| {
            let is_deleted = naming == Naming::ByCluster && is_current && !targets.contains(&label.name);
            (is_deleted || is_left(label.netns)) && !in_use.contains(label)
        });
        let webhooks: BTreeSet<_> =
            scope.cluster.webhooks.iter().map(|webhook| (webhook.id.kind, &webhook.id.name)).collect();
        self.calls.stats.forget(|key, calls| {
            let is_deleted = is_current && key.netns == first && !webhooks.contains(&(key.kind, &key.name));
            (is_deleted && now.since(calls.last_active) > GRACE) || is_left(key.netns)
        });
    }
}
