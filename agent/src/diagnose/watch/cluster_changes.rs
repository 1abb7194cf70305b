//! The recent changes to each target's configuration, Service and pods. A verdict cites them, and so a postmortem has them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::{
    diagnose::{
        root_causes::{ChangeKind, ChangeKindDiscriminants, SeenChange},
        targets::Scope,
    },
    model::{
        CacheFreshness, Cluster, Endpoint, Moment, Pod, ServiceName, Trust, WallTime, Webhook, WebhookAddress, listed,
    },
};

/// An older change is not offered as the reason.
const RECENT: Duration = Duration::from_mins(15);

#[derive(Debug, Default)]
pub struct ClusterChanges {
    /// For each server, the latest change of each kind.
    latest: BTreeMap<WebhookAddress, BTreeMap<ChangeKindDiscriminants, (Moment, ChangeKind, String)>>,
    /// The last pods of the Services that have none now. A rollout may remove all before it makes the first new one.
    last_pods: BTreeMap<ServiceName, Vec<Pod>>,
}

impl ClusterChanges {
    /// For just before `known` takes in the `new` view.
    pub fn compare(&mut self, known: &Scope, new: &Cluster, now: Moment) {
        self.latest.retain(|_, changes| changes.values().any(|(at, ..)| now.since(*at) < RECENT));
        // When something changed while the API was out of reach is not known.
        if known.names != CacheFreshness::Current {
            return;
        }
        let old = &known.cluster;
        for webhook in &new.webhooks {
            let Some(before) = known.directory.webhooks_named(&webhook.id.name, old).find(|it| it.id.is(&webhook.id))
            else {
                continue;
            };
            let server = new.server_of(webhook);
            let of_service =
                server.service().map(|name| of_service(name, old, new, self.last_pods.get(name))).unwrap_or_default();
            for (kind, what) in of_webhook(before, webhook).into_iter().chain(of_service) {
                self.latest.entry(server.clone()).or_default().insert((&kind).into(), (now, kind, what));
            }
        }
        let has_none = |name: &ServiceName| new.pods.get(name).is_some_and(Vec::is_empty);
        self.last_pods.retain(|name, _| has_none(name));
        let emptied = old.pods.iter().filter(|(name, pods)| !pods.is_empty() && has_none(name));
        self.last_pods.extend(emptied.map(|(name, pods)| (name.clone(), pods.clone())));
    }

    /// When the `caBundle` of one of a server's webhooks last changed.
    pub fn of_bundle(&self, server: &WebhookAddress) -> Option<Moment> {
        Some(self.latest.get(server)?.get(&ChangeKindDiscriminants::Bundle)?.0)
    }

    pub fn recent(&self, server: &WebhookAddress, now: Moment, time: WallTime) -> Vec<SeenChange> {
        let recent =
            self.latest.get(server).into_iter().flat_map(BTreeMap::values).filter(|(at, ..)| now.since(*at) < RECENT);
        recent
            .map(|(at, kind, what)| SeenChange { kind: kind.clone(), time: time - now.since(*at), what: what.clone() })
            .collect()
    }
}

fn of_webhook(old: &Webhook, new: &Webhook) -> Vec<(ChangeKind, String)> {
    let name = &new.id.name;
    let from_to = |field: &str, values: [Option<String>; 2]| {
        let [Some(from), Some(to)] = values else { return None };
        (from != to).then(|| format!("{field} from {from} to {to}"))
    };
    let differences = [
        from_to("clientConfig", [old, new].map(|it| Some(it.server.authority()))),
        from_to("failurePolicy", [old, new].map(|it| Some(it.id.failure_policy?.to_string()))),
        from_to("timeoutSeconds", [old, new].map(|it| Some(it.id.timeout_seconds?.to_string()))),
        (old.scope != new.scope).then(|| "rules or selectors".into()),
    ];
    let changed = Vec::from_iter(differences.into_iter().flatten());
    let kind = if old.id.failure_policy < new.id.failure_policy { ChangeKind::Loosened } else { ChangeKind::Settings };
    // A bypass and its end have events of their own.
    let is_a_bypass = !old.bypasses_in_force().eq(new.bypasses_in_force()) && old.server == new.server;
    let settings = (!changed.is_empty() && !is_a_bypass)
        .then(|| (kind, format!("the configuration of {name} was changed: {}", listed(&changed))));
    let how = if new.trust == Trust::System { "dropped" } else { "changed" };
    let bundle = (old.trust != new.trust)
        .then(|| (ChangeKind::Bundle { before: old.trust.clone() }, format!("the caBundle of {name} was {how}")));
    settings.into_iter().chain(bundle).collect()
}

fn of_service(
    name: &ServiceName,
    old: &Cluster,
    new: &Cluster,
    last_pods: Option<&Vec<Pod>>,
) -> Vec<(ChangeKind, String)> {
    let (before, after) = match (old.services.get(name), new.services.get(name)) {
        (Some(Some(before)), Some(Some(after))) => (before, after),
        (Some(Some(_)), Some(None)) => {
            return vec![(ChangeKind::ServiceDeleted, format!("the Service {name} was deleted"))];
        }
        _ => return Vec::new(),
    };
    let mut changes = Vec::new();
    if (&before.ports, &before.selector, &before.cluster_ips) != (&after.ports, &after.selector, &after.cluster_ips) {
        changes.push((
            ChangeKind::Service,
            format!("the Service {name} got other ports, another selector or another address"),
        ));
    }
    if let Some((before, after)) = before.endpoints.as_ref().zip(after.endpoints.as_ref())
        && before != after
    {
        changes.extend(
            of_endpoints(before, after)
                .map(|what| (ChangeKind::Endpoints, format!("the endpoints of {name} changed: {what}"))),
        );
    }
    if let Some((before, after)) = last_pods.or(old.pods.get(name)).zip(new.pods.get(name)) {
        let is_of_a_new_revision = |pod: &&Pod| {
            let mut siblings = before.iter().filter(|other| other.owner == pod.owner).peekable();
            siblings.peek().is_some() && siblings.all(|other| other.revision() != pod.revision())
        };
        let rollout = |pod: &Pod| {
            format!("a rollout of {} began, with the pod {}", pod.owner.as_deref().unwrap_or("its pods"), pod.name)
        };
        changes.extend(after.iter().find(is_of_a_new_revision).map(|pod| (ChangeKind::Rollout, rollout(pod))));
    }
    changes
}

fn of_endpoints(before: &[Endpoint], after: &[Endpoint]) -> Option<String> {
    let only_in = |own: &[Endpoint], others: &[Endpoint]| {
        let alone =
            own.iter().filter(|it| it.ready && !others.iter().any(|other| other.ready && other.address == it.address));
        Vec::from_iter(BTreeSet::from_iter(
            alone.take(4).map(|it| it.pod.clone().unwrap_or_else(|| it.address.to_string())),
        ))
    };
    let parts = [(only_in(before, after), "left"), (only_in(after, before), "joined")];
    let said = Vec::from_iter(
        parts.iter().filter(|(pods, _)| !pods.is_empty()).map(|(pods, verb)| format!("{} {verb}", listed(pods))),
    );
    (!said.is_empty()).then(|| said.join(", and "))
}
