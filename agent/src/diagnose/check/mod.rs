//! `check`: what was read, then the ranges and the configuration, then a handshake with each webhook,
//! and last the calls that the apiserver has made meanwhile.

mod api;
mod availability;
mod bundles;
mod calls;
mod conclusion;
mod counters;
mod early_errors;
mod forecast;
mod from_host;
mod handshakes;
mod hangs;
mod names;
mod planned;
mod ranges;
mod results;
mod through_apiserver;
mod through_proxy;

use std::{collections::BTreeSet, time::Duration};

use futures_util::future::join3;
use ipnet::IpNet;

pub use self::{
    calls::Caller,
    results::{Fault, Observation, Results},
    through_apiserver::Apiserver,
};
use self::{
    calls::{Calls, Circumstances},
    early_errors::EarlyErrors,
    forecast::Forecast,
    handshakes::Dialling,
};
use super::{
    advice::Adviser,
    causes::{availability::apiserver_unreachable, breaks_calls, proxy, risks},
    lookup::{Dialler, Kernel, Origin},
    targets::Directory,
};
use crate::{
    diagnose::causes::bypassed,
    model::{
        ApiContact, CacheFreshness, Cause, CheckRequest, Checklist, Cluster, ClusterFlags, Counters, Diagnosis, Egress,
        Places, Process, Profile, Severity, Step, Subject, Via, WallTime, Webhook,
    },
};

const THROUGH_ITSELF: &str =
    "it is called through the apiserver itself, and no aggregated API is known to serve its path";

/// `announce` gets each error as soon as it is certain.
pub async fn run(
    mut request: CheckRequest,
    host: &(impl Kernel + Dialler),
    apiserver: &(impl Apiserver + Caller),
    announce: &dyn Fn(Diagnosis),
) -> Checklist {
    let found = |Process { name, pid, .. }: &Process| {
        Results::passed("apiserver", Step::Configuration, format!("{name} ({pid})"))
    };
    let mut results: Results = request.apiserver.iter().map(found).sum();
    results += api::check(&request.api, &request.cluster);
    results += request.names.iter().map(names::check).sum();
    planned::add(&request.plan, &mut request.cluster);
    results += planned::left_out(&request.plan);
    results += planned::check_older_locks(&request.plan, &request.cluster);

    let running = request.apiserver.as_ref().map(|process| &process.profile);
    let profiles = Vec::from_iter(running.into_iter().chain(&request.plan.apiservers));
    profiles.iter().for_each(|profile| request.cluster.add_own(&profile.own_webhooks));
    let uid = request.apiserver.as_ref().map(|process| process.uid);
    let origin = Origin { netns: request.netns, uid, node: request.node.as_str().into() };
    results += ranges::check(&request.plan, &service_ranges(&request, &profiles), &origin, host).await;

    let (cluster, freshness, first_reading) =
        (&request.cluster, api::freshness(&request.api), request.counters.iter().flatten().next());
    let directory = Directory::new(cluster, freshness);
    results += check_configuration(cluster, &profiles, &directory, freshness, first_reading);
    let egress = running.map_or(Egress::Direct, |profile| profile.egress);
    let is_tunnelled = egress.is_tunnel() && matches!(request.api, ApiContact::Read { .. });
    let early = EarlyErrors::new(&request.ignored, announce);
    early.note(&results);
    let dialling = Dialling { cluster, running, profiles: &profiles, timeout: request.dial_timeout, early: &early };
    let (mut relayed, mut dialled, mut proxied) = (Vec::new(), Vec::new(), Vec::new());
    for target in directory.targets.iter().cloned() {
        if target.server.is_the_apiserver() {
            results += Results::skipped(&target.name, Step::Handshake, THROUGH_ITSELF);
        } else if target.endpoints.is_some() && matches!(request.api, ApiContact::NotWanted) {
            results += Results::skipped(&target.name, Step::Handshake, "its addresses are those of another cluster");
        } else if request.via == Via::Host && !is_tunnelled && through_proxy::carries(&dialling, &target) {
            proxied.push(target);
        } else if profiles.iter().any(|profile| proxy::carries_url(profile, &target.server)) {
            results +=
                Results::skipped(&target.name, Step::Handshake, "the apiserver calls it through its HTTPS_PROXY");
        } else if request.via == Via::Apiserver || (is_tunnelled && target.server.service().is_some()) {
            relayed.push(target);
        } else {
            dialled.push(target);
        }
    }
    let profile =
        Profile { dials_pods: profiles.iter().any(|profile| profile.dials_pods), egress, ..Profile::default() };
    let handshakes = async {
        results += from_host::check(&dialling, &dialled, &profile, &origin, host).await;
        results += through_proxy::check(&dialling, &proxied, host).await;
        early.note(&results);
        results += through_apiserver::check(&dialling, &relayed, &results, apiserver).await;
    };
    let called = if request.makes_calls { &cluster.webhooks[..] } else { &[] };
    // The calls come first, so that whether the first ones are made does not depend on how soon a handshake fails.
    let (calls, (), forecast) = join3(
        Calls::make(called, &directory, &early, apiserver),
        handshakes,
        Forecast::read(&request, &directory, apiserver),
    )
    .await;
    results += ranges::warn_of_the_unanswered(&results);
    results += bundles::check(cluster, &results, request.time);
    results = availability::weigh(results, &directory, egress);
    if profiles.is_empty() {
        results += counters::check_terminating(first_reading, cluster, &directory, &results);
    }
    let around = Circumstances { cluster, directory: &directory, egress, via: request.via, time: request.time };
    results = calls.with_failures(results, &around);
    early.note(&results);
    let mut rises = None;
    if let Some(first) = &request.counters {
        (results, rises) = counters::weigh(results, first, cluster, apiserver).await;
    }
    results =
        hangs::tell_apart(results, &calls, rises.as_ref(), &around, request.makes_calls.then_some(apiserver)).await;
    results += calls.rows(rises.as_ref(), &results);
    results += check_bypasses(cluster, &results, request.time);

    let adviser = Adviser { cluster, directory: &directory, time: request.time, cluster_flags: &request.cluster_flags };
    let master = running.map(|profile| (request.node.as_str(), profile));
    let results = conclusion::refine(results, &adviser);
    let mut results =
        forecast.add_to(conclusion::with_root_causes(results, &adviser, master, &request.plan, apiserver).await);
    results += planned::passed(&request.plan, &results);
    conclusion::checklist(results, request.via, &request.ignored, &request.plan.places, &adviser)
}

fn check_bypasses(cluster: &Cluster, earlier: &Results, now: WallTime) -> Results {
    let check = |webhook: &Webhook| {
        let works = || !earlier.have_an_error_for(&webhook.id) && earlier.have_tested(webhook);
        let risk = bypassed::risk(webhook, !webhook.bypasses.is_empty() && works(), now)?;
        Some(Results::fault(&webhook.id.name, Step::Configuration, Severity::Warning, risk))
    };
    cluster.webhooks.iter().filter_map(check).sum()
}

/// The tests of a monitor's round, which knows the cluster and nothing of any host.
pub async fn through_the_api(
    cluster: &Cluster,
    time: WallTime,
    timeout: Duration,
    apiserver: &impl Apiserver,
) -> Results {
    let directory = Directory::new(cluster, CacheFreshness::Current);
    let mut results = check_configuration(cluster, &[], &directory, CacheFreshness::Current, None);
    let (own, others): (Vec<_>, Vec<_>) =
        directory.targets.iter().cloned().partition(|target| target.server.is_the_apiserver());
    results += own.iter().map(|target| Results::skipped(&target.name, Step::Handshake, THROUGH_ITSELF)).sum();
    let early = EarlyErrors::unannounced();
    let dialling = Dialling { cluster, running: None, profiles: &[], timeout: Some(timeout), early: &early };
    results += through_apiserver::check(&dialling, &others, &results, apiserver).await;
    results = availability::weigh(results, &directory, Egress::Direct);
    results += counters::check_terminating(None, cluster, &directory, &results);
    conclusion::refine(
        results,
        &Adviser { cluster, directory: &directory, time, cluster_flags: &ClusterFlags::default() },
    )
}

/// For a cluster that could not be checked at all.
pub fn unreachable(why: &str) -> Checklist {
    let diagnosis = apiserver_unreachable("The API", "no webhook was checked", why).about(Subject::default());
    let (cluster, directory, cluster_flags) = &Default::default();
    let adviser = Adviser { cluster, directory, time: WallTime::default(), cluster_flags };
    conclusion::checklist(
        Results::fault("apiserver", Step::Api, Severity::Error, diagnosis),
        Via::Apiserver,
        &[],
        &Places::default(),
        &adviser,
    )
}

fn check_configuration(
    cluster: &Cluster,
    apiservers: &[&Profile],
    directory: &Directory,
    freshness: CacheFreshness,
    reading: Option<&Counters>,
) -> Results {
    let headless = apiservers.is_empty().then(|| counters::check_headless(reading, cluster));
    let own = apiservers.iter().flat_map(|profile| risks::in_apiserver(profile, cluster, directory));
    let mut seen = BTreeSet::new();
    let risks = risks::in_cluster(cluster, directory, freshness, apiservers).into_iter().chain(own);
    let rated = risks.filter(|risk| seen.insert(risk.key())).map(|risk| {
        let has_no_usable_pod = risk.cause == Cause::FamilyMismatch && risk.subject.names.target.is_some();
        let severity = if breaks_calls(risk.cause) || has_no_usable_pod { Severity::Error } else { Severity::Warning };
        Results::fault(subject(&risk), Step::Configuration, severity, risk)
    });
    headless.into_iter().chain(rated).sum()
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
fn subject(risk: &Diagnosis) -> String {
    let names = &risk.subject.names;
    names.target.clone().or(names.webhooks.first().map(|webhook| webhook.name.clone())).unwrap_or("apiserver".into())
}
