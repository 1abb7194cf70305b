//! `check`: what was read, then the ranges and the configuration, then a handshake with each webhook,
//! and last the calls that the apiserver has made meanwhile.

mod api;
mod availability;
mod counters;
mod from_host;
mod handshakes;
mod names;
mod planned;
mod ranges;
mod through_apiserver;
mod through_proxy;

use std::collections::BTreeSet;

use ipnet::IpNet;

pub use self::through_apiserver::Apiserver;
use super::{
    causes::{breaks_calls, proxy, risks},
    lookup::{Dialler, Kernel, Origin},
    targets::Directory,
};
use crate::{
    diagnose::{advice::Adviser, causes::availability::apiserver_unreachable},
    model::{
        ApiContact, CacheFreshness, Cause, CheckRequest, Checklist, ChecklistRow, Egress, Evidence, Finding, Process,
        Profile, RatedFinding, Severity, Step, StepResult, Subject, Via,
    },
};

pub async fn run(mut request: CheckRequest, host: &(impl Kernel + Dialler), apiserver: &impl Apiserver) -> Checklist {
    let mut list = Checklist::new(request.via);
    if let Some(Process { name, pid, .. }) = &request.apiserver {
        list.note("apiserver", Step::Configuration, StepResult::Passed, format!("{name} ({pid})"));
    }
    let freshness = api::check(&request.api, &request.cluster, &mut list);
    request.names.iter().for_each(|test| names::check(test, &mut list));
    planned::add(&request.plan, &mut request.cluster, &mut list);

    for profile in request.apiserver.iter().map(|process| &process.profile).chain(&request.plan.apiservers) {
        request.cluster.add_own(&profile.own_webhooks);
    }
    let running = request.apiserver.as_ref();
    let profiles = Vec::from_iter(running.map(|process| &process.profile).into_iter().chain(&request.plan.apiservers));
    let origin = Origin { netns: request.netns, uid: running.map(|it| it.uid), node: request.node.as_str().into() };
    ranges::check(&request.plan, &service_ranges(&request, &profiles), &origin, host, &mut list).await;

    let directory = Directory::new(&request.cluster, freshness);
    check_configuration(&request, &profiles, &directory, freshness, &mut list);
    let egress = running.map_or(Egress::Direct, |process| process.profile.egress);
    let is_tunnelled = egress.is_tunnel() && matches!(request.api, ApiContact::Read { .. });
    let (mut relayed, mut dialled, mut proxied) = (Vec::new(), Vec::new(), Vec::new());
    for target in directory.targets.iter().cloned() {
        let mut skip = |why| list.note(&target.name, Step::Handshake, StepResult::Skipped, why);
        if target.server.is_the_apiserver() {
            skip("it is called through the apiserver itself, and no aggregated API is known to serve its path");
        } else if request.via == Via::Host && !is_tunnelled && through_proxy::carries(&request, &target) {
            proxied.push(target);
        } else if profiles.iter().any(|profile| proxy::carries_url(profile, &target.server)) {
            skip("the apiserver calls it through its HTTPS_PROXY");
        } else if request.via == Via::Apiserver || (is_tunnelled && target.server.service().is_some()) {
            relayed.push(target);
        } else {
            dialled.push(target);
        }
    }
    let profile =
        Profile { dials_pods: profiles.iter().any(|profile| profile.dials_pods), egress, ..Profile::default() };
    from_host::check(&request, &dialled, &profile, &origin, host, &mut list).await;
    through_proxy::check(&request, &proxied, host, &mut list).await;
    through_apiserver::check(&request, &relayed, apiserver, &mut list).await;
    handshakes::spare_those_that_accept_the_certificate(&request.cluster, &mut list);
    availability::check(&directory, egress, &mut list);
    if profiles.is_empty() {
        counters::check_terminating(request.counters.iter().flatten().next(), &request.cluster, &directory, &mut list);
    }
    if let Some(first) = &request.counters {
        counters::check(first, &request.cluster, apiserver, &mut list).await;
    }
    list.untested = count_untested(&directory, &list);
    list.ignore(&request.ignored);
    advise(&Adviser { cluster: &request.cluster, directory: &directory, time: request.time }, &mut list);
    list.findings.sort_by_cached_key(|rated| rated.severity);
    list
}

/// For a cluster that could not be checked at all.
pub fn unreachable(why: &str) -> Checklist {
    let (mut list, verdict) =
        (Checklist::new(Via::Apiserver), apiserver_unreachable("The API", "no webhook was checked", why));
    list.find("apiserver", Step::Api, Severity::Error, verdict.about(Subject::default()));
    list
}

fn advise(adviser: &Adviser, list: &mut Checklist) {
    for RatedFinding { severity, finding } in &mut list.findings {
        if *severity == Severity::Warning {
            continue;
        }
        let (target, failing) = (adviser.target(finding), finding.far_end());
        let siblings = target
            .filter(|target| failing.is_some_and(|address| target.endpoint(address).is_some()))
            .into_iter()
            .flat_map(|it| it.preferred());
        let backends = Vec::from_iter(siblings.filter(|other| Some(*other) != failing && list.working.contains(other)));
        finding.evidence.extend((!backends.is_empty()).then_some(Evidence::OthersAnswer { backends }));
        adviser.advise(finding);
    }
}

/// The webhooks that were shown neither to work nor to fail.
fn count_untested(directory: &Directory, list: &Checklist) -> usize {
    let is_a_test = |row: &&ChecklistRow| {
        row.result == StepResult::Failed
            || (row.result != StepResult::Skipped && matches!(row.check, Step::Handshake | Step::Counters))
    };
    let tested = BTreeSet::from_iter(list.checks.iter().filter(is_a_test).map(|row| row.subject.as_str()));
    let others = directory.targets.iter().filter(|target| !tested.contains(&*target.name));
    others.flat_map(|target| &target.webhooks).filter(|webhook| !tested.contains(webhook.name.as_str())).count()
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
        counters::check_headless(request.counters.iter().flatten().next(), cluster, list);
    }
    let own = apiservers.iter().flat_map(|profile| risks::in_apiserver(profile, cluster, directory));
    let mut seen = BTreeSet::new();
    for risk in risks::in_cluster(cluster, directory, freshness, apiservers).into_iter().chain(own) {
        let has_no_usable_pod = risk.cause == Cause::FamilyMismatch && risk.subject.names.target.is_some();
        let severity = if breaks_calls(risk.cause) || has_no_usable_pod { Severity::Error } else { Severity::Warning };
        if seen.insert(risk.key()) {
            list.find(subject(&risk), Step::Configuration, severity, risk);
        }
    }
}

fn service_ranges(request: &CheckRequest, apiservers: &[&Profile]) -> Vec<IpNet> {
    if !request.chosen_ranges.is_empty() {
        return request.chosen_ranges.clone();
    }
    if request.via == Via::Apiserver
        || request.apiserver.as_ref().is_some_and(|process| process.profile.egress.is_tunnel())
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
