//! The path to each webhook's Service and endpoints, then a handshake with each.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use crate::{
    diagnose::{
        causes::{self, Case, Observer, Verdict, fragility},
        memory::Directory,
    },
    model::{
        Cause, CheckRequest, Checklist, Cluster, Dial, DialOutcome, Egress, Netns, Profile, ServiceRouting, Severity,
        Step, StepResult, Symptom, Trust, Validity, WebhookAddress,
    },
};

pub fn paths(directory: &Directory, apiserver: &Profile, netns: Netns, list: &mut Checklist) -> Vec<Case> {
    let mut cases = Vec::new();
    for target in &directory.targets {
        let addresses = target.dialled(apiserver);
        if addresses.is_empty() && target.absence.is_none() && !target.has_no_endpoints() {
            let why = if apiserver.egress == Egress::Tunnel {
                "it is reached through a tunnel: use --via apiserver"
            } else {
                "its address is not known yet"
            };
            list.note(&target.name, Step::Handshake, StepResult::Skipped, why);
        }
        let case = |address| Case {
            target: Some(target.clone()),
            cluster_ip: target.cluster_ip_for(address, apiserver),
            ..Case::new(netns, Symptom::Untried, address)
        };
        cases.extend(addresses.into_iter().map(case));
    }
    cases
}

/// Returns the cases whose paths are open.
pub fn judge_paths(cases: Vec<Case>, list: &mut Checklist) -> Vec<Case> {
    let verdicts: Vec<_> = cases.iter().map(causes::fault_in).collect();
    let working =
        cases.iter().zip(&verdicts).filter(|(_, verdict)| verdict.is_none()).map(|(case, _)| case.asked).collect();
    let mut open = Vec::new();
    for (case, verdict) in cases.into_iter().zip(verdicts) {
        match verdict {
            Some(verdict) => report(&case, Step::Route, verdict, &working, list),
            None => {
                if let Some(hop) = case.way_out() {
                    list.note(name(&case), Step::Route, StepResult::Passed, format!("{}: {hop}", case.asked));
                }
                open.push(case);
            }
        }
    }
    open
}

/// The `caBundle`s that each target is called with.
pub fn trusts(cluster: &Cluster) -> BTreeMap<&WebhookAddress, BTreeSet<&Trust>> {
    let mut trusts: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for webhook in &cluster.webhooks {
        trusts.entry(&webhook.server).or_default().insert(&webhook.trust);
    }
    trusts
}

/// The faults of certificates that each target already has a finding for.
pub type Reported = BTreeSet<(String, Cause)>;

pub fn judge_validity(case: &Case, validity: Option<Validity>, reported: &mut Reported, list: &mut Checklist) {
    if let Some(verdict) = validity.and_then(|validity| fragility::certificate_expiring(name(case), validity))
        && reported.insert((name(case).into(), verdict.cause))
    {
        list.find(name(case), Step::Certificate, Severity::Warning, verdict.about(case.subject()));
    }
}

/// One for each open path and each `caBundle` that is used on it.
pub fn handshakes(open: Vec<Case>, request: &CheckRequest) -> Vec<Case> {
    let (Some(timeout), mut cases) = (request.dial_timeout, Vec::new()) else { return Vec::new() };
    let trusts = trusts(&request.cluster);
    for Case { netns, asked: address, target, .. } in open {
        // A missing Service has been reported as a risk, and a dial would only repeat that.
        let Some(target) = target.filter(|target| target.absence.is_none() && !target.has_no_endpoints()) else {
            continue;
        };
        cases.extend(trusts.get(&target.server).into_iter().flatten().map(|&trust| Case {
            dial: Some(Dial {
                address,
                server_name: target.server.host(),
                trust: trust.clone(),
                through: None,
                timeout,
            }),
            routing: target.cluster_ips.contains(&address).then_some(ServiceRouting::Unknown),
            target: Some(target.clone()),
            ..Case::new(netns, Symptom::Untried, address)
        }));
    }
    cases
}

pub fn judge_handshakes(cases: Vec<Case>, list: &mut Checklist) {
    let passed = cases.iter().filter(|case| matches!(case.facts.dialled, Some(DialOutcome::Passed { .. })));
    let (answered, mut failed): (BTreeSet<_>, _) = (passed.map(|case| case.asked).collect(), BTreeSet::new());
    let mut reported = Reported::new();
    for mut case in cases {
        let (Some(dial), Some(outcome)) = (case.dial.take(), case.facts.dialled.take()) else { continue };
        if let DialOutcome::Passed { took, validity } = outcome {
            judge_validity(&case, validity, &mut reported, list);
            let detail = format!("{}: TCP and TLS in {} ms", dial.address, took.as_millis());
            list.note(name(&case), Step::Handshake, StepResult::Passed, detail);
            continue;
        }
        // It may have failed in the same way with another `caBundle`.
        if !matches!(outcome, DialOutcome::BadCertificate(_)) && !failed.insert((name(&case).to_owned(), dial.address))
        {
            continue;
        }
        let endpoints_answer = case.routing.is_some()
            && case.target.iter().flat_map(|target| target.ready()).all(|endpoint| answered.contains(&endpoint));
        case.observer = Observer::OwnDial { endpoints_answer };
        let verdict = causes::fault_in_handshake(&dial, &outcome).unwrap_or_else(|| causes::judge(&case));
        report(&case, Step::Handshake, verdict, &answered, list);
    }
}

pub fn name(case: &Case) -> &str {
    case.target.as_ref().map_or("", |target| &target.name)
}

/// Go tries each address of a name in turn, so one that fails is only a warning while another works.
fn report(case: &Case, step: Step, verdict: Verdict, working: &BTreeSet<SocketAddr>, list: &mut Checklist) {
    let mut others = case.target.iter().flat_map(|target| &target.resolved).filter(|other| **other != case.asked);
    let severity = if others.any(|other| working.contains(other)) { Severity::Warning } else { Severity::Error };
    list.find(name(case), step, severity, verdict.about(case.subject()));
}
