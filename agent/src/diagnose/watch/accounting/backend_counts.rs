//! The counts for each pod's calls, and which pods fail while their siblings work.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use super::health::{Health, SHOWN_FOR};
use crate::diagnose::{targets::Scope, watch::open_calls::EndedCall};
use crate::model::{BackendStatus, Diagnosis, Moment, Netns, Outcome, WebhookAddress};

/// For each server. The one that has been idle longest makes room.
const MOST_BACKENDS: usize = 64;

#[derive(Debug, Default)]
pub struct BackendCounts(BTreeMap<Netns, BTreeMap<WebhookAddress, Backends>>);

type Backends = BTreeMap<SocketAddr, BackendCalls>;

#[derive(Debug, Default)]
struct BackendCalls {
    pod: Option<String>,
    node: Option<String>,
    last_active: Moment,
    health: Health,
    outcomes: BTreeMap<Outcome, u64>,
    total_ns: u64,
    /// By the webhook's name. One webhook of a server may fail on every pod, while its others work.
    webhooks: BTreeMap<String, LatestResults>,
}

#[derive(Debug, Default)]
struct LatestResults {
    /// When the latest call that was answered began.
    answered: Option<Moment>,
    failed: Option<Moment>,
    /// The first failure since the latest answer.
    failing_since: Option<Moment>,
}

impl BackendCounts {
    /// A failed call comes with its diagnosis.
    pub fn add(&mut self, call: &EndedCall, diagnosis: Option<Arc<Diagnosis>>, scope: &Scope) {
        let Some((server, address)) = call.server.as_ref().zip(call.backend) else { return };
        let backends = self.0.entry(call.process.netns).or_default().entry(server.clone()).or_default();
        if backends.len() >= MOST_BACKENDS && !backends.contains_key(&address) {
            let idlest = backends.iter().min_by_key(|(_, calls)| calls.last_active).map(|(address, _)| *address);
            backends.retain(|address, _| Some(*address) != idlest);
        }
        let calls = backends.entry(address).or_default();
        if let Some(endpoint) = call.target(scope).and_then(|target| target.endpoint(address))
            && endpoint.pod != calls.pod
        {
            // Its series go by the pod's name, and a new one starts at 0.
            *calls = BackendCalls { pod: endpoint.pod.clone(), node: endpoint.node.clone(), ..BackendCalls::default() };
        }
        calls.last_active = call.ended;
        *calls.outcomes.entry(call.outcome).or_default() += 1;
        calls.total_ns = calls.total_ns.saturating_add(call.took().as_nanos() as u64);
        let latest = calls.webhooks.entry(call.webhook.name.clone()).or_default();
        if diagnosis.is_some() {
            latest.failed = Some(call.ended);
            latest.failing_since.get_or_insert(call.ended);
        } else if call.outcome == Outcome::Answered {
            (latest.answered, latest.failing_since) = (Some(call.started), None);
        }
        calls.health.call_ended(call, diagnosis);
    }

    /// For a call that has just failed. These have answered its webhook since its pod's previous failure
    /// began a run of them, and have not failed lately. A single failure blames no pod.
    pub fn siblings_that_work(&self, call: &EndedCall) -> Option<Vec<SocketAddr>> {
        let backends = self.0.get(&call.process.netns)?.get(call.server.as_ref()?)?;
        let since = backends.get(&call.backend?)?.webhooks.get(&call.webhook.name)?.failing_since?;
        let works = |latest: &LatestResults| {
            latest.answered > Some(since) && latest.failed.is_none_or(|failed| call.ended.since(failed) > SHOWN_FOR)
        };
        let working = backends.iter().filter(|(_, calls)| calls.webhooks.get(&call.webhook.name).is_some_and(works));
        Some(working.map(|(address, _)| *address).take(8).collect())
    }

    pub fn rows(&self, now: Moment) -> impl Iterator<Item = (Netns, &WebhookAddress, BackendStatus)> {
        let servers =
            self.0.iter().flat_map(|(netns, servers)| servers.iter().map(|(server, all)| (*netns, server, all)));
        servers.flat_map(move |(netns, server, backends)| {
            backends.iter().map(move |(address, calls)| (netns, server, calls.row(*address, now)))
        })
    }

    /// Forgets the servers that are not `called` any more, and the idle pods that are gone.
    pub fn forget_gone(&mut self, called: impl Fn(&WebhookAddress) -> bool, scope: &Scope, now: Moment) {
        for (netns, servers) in &mut self.0 {
            servers.retain(|server, _| called(server));
            for (server, backends) in servers {
                let target = scope.target_of_server(*netns, server);
                let is_listed = |address| target.is_none_or(|target| target.addresses().any(|own| own == address));
                backends.retain(|address, calls| now.since(calls.last_active) < SHOWN_FOR || is_listed(*address));
                backends.values_mut().for_each(|calls| {
                    calls.webhooks.retain(|_, latest| latest.answered.max(latest.failed) > Some(now - SHOWN_FOR));
                });
            }
        }
        self.0.retain(|_, servers| !servers.is_empty());
    }
}

impl BackendCalls {
    fn row(&self, address: SocketAddr, now: Moment) -> BackendStatus {
        BackendStatus {
            name: self.pod.clone().unwrap_or_else(|| address.to_string()),
            address: Some(address),
            node: self.node.clone(),
            state: self.health.state(now),
            outcomes: self.outcomes.clone(),
            total_ns: self.total_ns,
            recent: self.health.last_minute.total(now),
        }
    }
}
