//! `check`: what was read, then the ranges and the configuration, then a handshake with each webhook.

mod api;
mod counters;
mod from_host;
mod names;
mod ranges;
mod through_apiserver;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use ipnet::IpNet;

pub use self::through_apiserver::Apiserver;
use super::{
    causes::{
        breaks_calls,
        lease::{self, LockUse},
        risks,
    },
    lookup::{Dialler, Kernel, Origin},
    targets::{Directory, Target},
};
use crate::model::{
    CacheFreshness, Cause, CheckRequest, Checklist, Cluster, Dial, Egress, Finding, Lock, LockResource, Plan, Process,
    Profile, Severity, Step, StepResult, Trust, Via, WebhookAddress,
};

pub async fn run(mut request: CheckRequest, host: &(impl Kernel + Dialler), apiserver: &impl Apiserver) -> Checklist {
    let mut list = Checklist::new(request.via);
    if let Some(Process { name, pid, .. }) = &request.apiserver {
        list.note("apiserver", Step::Configuration, StepResult::Passed, format!("{name} ({pid})"));
    }
    let freshness = api::check(&request.api, &request.cluster, &mut list);
    request.names.iter().for_each(|test| names::check(test, &mut list));
    add_planned_webhooks(&request.plan, &mut request.cluster, &mut list);

    let running = request.apiserver.as_ref();
    let profiles = Vec::from_iter(running.map(|process| &process.profile).into_iter().chain(&request.plan.apiservers));
    let origin = Origin { netns: request.netns, uid: running.map(|it| it.uid), node: request.node.as_str().into() };
    ranges::check(&request.plan, &service_ranges(&request, &profiles), &origin, host, &mut list).await;

    let directory = Directory::new(&request.cluster, freshness);
    check_configuration(&request, &profiles, &directory, freshness, &mut list);
    match request.via {
        Via::Apiserver => through_apiserver::check(&request, &directory, apiserver, &mut list).await,
        Via::Host => {
            let dials_pods = profiles.iter().any(|profile| profile.dials_pods);
            let egress = running.map_or(Egress::Direct, |process| process.profile.egress);
            let profile = Profile { dials_pods, egress, ..Profile::default() };
            from_host::check(&request, &directory, &profile, &origin, host, &mut list).await;
        }
    }
    if let Some(counts) = &request.counts {
        counters::check(counts, &request.cluster, &mut list);
    }
    list.findings.sort_by_cached_key(|rated| rated.severity);
    list
}

fn check_configuration(
    request: &CheckRequest,
    apiservers: &[&Profile],
    directory: &Directory,
    freshness: CacheFreshness,
    list: &mut Checklist,
) {
    let cluster = &request.cluster;
    if apiservers.is_empty() {
        counters::check_headless(request.counts.iter().flatten().next(), cluster, list);
    }
    let own = apiservers.iter().flat_map(|profile| risks::in_apiserver(profile, cluster, directory));
    let mut seen = BTreeSet::new();
    for risk in risks::in_cluster(cluster, directory, freshness).into_iter().chain(own) {
        let has_no_usable_pod = risk.cause == Cause::FamilyMismatch && risk.subject.names.target.is_some();
        let severity = if breaks_calls(risk.cause) || has_no_usable_pod { Severity::Error } else { Severity::Warning };
        if seen.insert(risk.key()) {
            list.find(subject(&risk), Step::Configuration, severity, risk);
        }
    }
}

/// The handshakes that are made with each address of a target: one for each `caBundle` that it is called with.
struct Handshakes<'a> {
    trusts: BTreeMap<&'a WebhookAddress, BTreeSet<&'a Trust>>,
    timeout: Duration,
}

impl<'a> Handshakes<'a> {
    fn new(cluster: &'a Cluster, timeout: Duration) -> Self {
        let mut trusts: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for webhook in &cluster.webhooks {
            trusts.entry(&webhook.server).or_default().insert(&webhook.trust);
        }
        Self { trusts, timeout }
    }

    fn with(&self, target: &Target, address: SocketAddr) -> Vec<Dial> {
        let server_name = target.server.host();
        let dial = |&trust: &&Trust| Dial {
            address,
            server_name: server_name.clone(),
            trust: trust.clone(),
            timeout: self.timeout,
        };
        self.trusts.get(&target.server).into_iter().flatten().map(dial).collect()
    }
}

fn service_ranges(request: &CheckRequest, apiservers: &[&Profile]) -> Vec<IpNet> {
    if !request.chosen_ranges.is_empty() {
        return request.chosen_ranges.clone();
    }
    if request.via == Via::Apiserver
        || request.apiserver.as_ref().is_some_and(|process| process.profile.egress == Egress::Tunnel)
    {
        return Vec::new();
    }
    let trusted = apiservers.iter().filter(|profile| !profile.ranges_assumed || request.cluster.ranges.is_empty());
    trusted.flat_map(|profile| &profile.service_ranges).chain(&request.cluster.ranges).copied().collect()
}

/// What the table lists a risk under.
fn subject(risk: &Finding) -> String {
    let names = &risk.subject.names;
    names.target.clone().or(names.webhooks.first().map(|webhook| webhook.name.clone())).unwrap_or("apiserver".into())
}

fn add_planned_webhooks(plan: &Plan, cluster: &mut Cluster, list: &mut Checklist) {
    if plan.webhooks.is_empty() {
        return;
    }
    // A file's webhook will replace the cluster's of that name.
    let planned: BTreeSet<_> = plan.webhooks.iter().map(|webhook| (&webhook.id.name, webhook.id.kind)).collect();
    cluster.webhooks.retain(|own| !planned.contains(&(&own.id.name, own.id.kind)));
    cluster.webhooks.extend(plan.webhooks.iter().cloned());
    if !cluster.locks.iter().any(|lock| lock.resource == LockResource::Leases) {
        cluster.locks.push(Lock::controller_manager(LockResource::Leases));
    }
    // No file says whether anything still locks on the older kinds.
    let certain: BTreeSet<_> =
        lease::risks(&cluster.webhooks, &cluster.locks, LockUse::Known).iter().map(Finding::key).collect();
    let older = [LockResource::ConfigMaps, LockResource::Endpoints].map(Lock::controller_manager);
    for risk in lease::risks(&plan.webhooks, &older, LockUse::Possible) {
        if !certain.contains(&risk.key()) {
            list.find(subject(&risk), Step::Configuration, Severity::Warning, risk);
        }
    }
}
