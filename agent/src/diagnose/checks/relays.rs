//! The control plane's own way to each endpoint, and each endpoint's certificate, from anywhere.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
};

use super::targets::{self, name};
use crate::{
    diagnose::{
        causes::{self, Case, Observer, relayed::RelayFault},
        memory::{Directory, Target},
    },
    model::{
        CertificateFault, CheckRequest, Checklist, Dial, DialOutcome, PodPort, Provider, RatedFinding, Relay,
        RelayReply, Severity, Step, StepResult, Symptom, TargetNames, Trust,
    },
};

pub fn cases(directory: &Directory, request: &CheckRequest, list: &mut Checklist) -> Vec<Case> {
    let (trusts, mut cases) = (targets::trusts(&request.cluster), Vec::new());
    for target in directory.targets.iter().filter(|target| target.absence.is_none() && !target.has_no_endpoints()) {
        let mut skip = |why: &str| list.note(&target.name, Step::Handshake, StepResult::Skipped, why);
        let Some(timeout) = request.dial_timeout else {
            skip("--no-dial");
            continue;
        };
        let case = |address| Case {
            target: Some(target.clone()),
            observer: Observer::Elsewhere,
            ..Case::new(request.netns, Symptom::Untried, address)
        };
        // This machine's loopback is not the control plane's.
        let hosts = target.resolved.iter().copied().filter(|address| !address.ip().is_loopback()).take(1);
        let mut ends = Vec::from_iter(hosts.map(|address| (address, None)));
        match &target.endpoints {
            None if target.cluster_ips.is_empty() && (target.server.service().is_none() || !ends.is_empty()) => {
                skip("the apiserver can be asked to dial only pods, and this is a host")
            }
            None => skip("its endpoints are not known"),
            Some(_) => ends.extend(target.ready().map(|address| (address, pod_port(target, address)))),
        }
        for (address, pod) in ends {
            match &pod {
                Some(to) => {
                    cases.push(Case { relay: Some(Relay { to: to.clone(), patience: timeout }), ..case(address) })
                }
                None if target.endpoints.is_some() => {
                    skip("the apiserver can be asked to dial only pods, and an endpoint names none")
                }
                None => {}
            }
            let checked = trusts.get(&target.server).into_iter().flatten().filter(|trust| ***trust != Trust::Anyone);
            let dial = |&trust: &&Trust| Dial {
                address,
                server_name: target.server.host(),
                trust: trust.clone(),
                through: pod.clone(),
                timeout,
            };
            cases.extend(checked.map(|trust| Case { dial: Some(dial(trust)), ..case(address) }));
        }
    }
    cases
}

fn pod_port(target: &Target, address: SocketAddr) -> Option<PodPort> {
    let (namespace, pod) = (target.server.service()?.parts().0.to_owned(), target.endpoint(address)?.pod.clone()?);
    Some(PodPort { namespace, pod, port: address.port() })
}

pub fn judge(cases: &[Case], provider: Option<Provider>, list: &mut Checklist) {
    let (mut faults, mut faulty) = (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new());
    for (case, relayed) in cases.iter().filter_map(|case| Some((case, case.facts.relayed.as_ref()?))) {
        let (result, detail) = match (RelayFault::of(relayed, case.asked.port()), &relayed.https) {
            (Some(fault), _) => {
                faults.entry((fault, (!fault.is_shared()).then(|| name(case)))).or_default().push(case);
                faulty.insert(case.asked);
                continue;
            }
            (None, RelayReply::Forbidden) => (StepResult::Skipped, "these credentials may not get pods/proxy".into()),
            (None, RelayReply::Inconclusive(why)) => (StepResult::Skipped, why.clone()),
            (None, _) => (StepResult::Passed, format!("{}: the apiserver reaches it", case.asked)),
        };
        list.note(name(case), Step::Handshake, result, detail);
    }
    for ((fault, _), cases) in faults {
        report(fault, &cases, provider, list);
    }
    let mut reported = BTreeSet::new();
    cases.iter().for_each(|case| judge_certificate(case, &faulty, &mut reported, list));
}

/// A row for each endpoint, and one finding for them all.
fn report(fault: RelayFault, cases: &[&Case], provider: Option<Provider>, list: &mut Checklist) {
    let (verdict, mut subject) = (fault.verdict(cases, provider), cases[0].subject());
    let (severity, result) = if fault == RelayFault::Hangs {
        (Severity::Warning, StepResult::Warning)
    } else {
        (Severity::Error, StepResult::Failed)
    };
    cases
        .iter()
        .for_each(|case| list.note(name(case), Step::Handshake, result, format!("{}: {}", case.asked, verdict.cause)));
    let targets =
        BTreeMap::from_iter(cases.iter().flat_map(|case| &case.target).map(|target| (&target.server, target)));
    if targets.len() > 1 {
        let webhooks = targets.into_values().flat_map(|target: &Arc<Target>| target.webhooks.iter().cloned()).collect();
        subject.names = TargetNames { webhooks, ..TargetNames::default() };
    }
    list.findings.push(RatedFinding { severity, finding: verdict.about(subject) });
}

fn judge_certificate(
    case: &Case,
    faulty: &BTreeSet<SocketAddr>,
    reported: &mut targets::Reported,
    list: &mut Checklist,
) {
    let (Some(dial), Some(outcome)) = (&case.dial, &case.facts.dialled) else { return };
    let why = match outcome {
        DialOutcome::Passed { validity, .. } => {
            list.note(
                name(case),
                Step::Certificate,
                StepResult::Passed,
                format!("{}: valid for {}", dial.address, dial.server_name),
            );
            return targets::judge_validity(case, *validity, reported, list);
        }
        DialOutcome::BadCertificate(CertificateFault::WrongAuthority)
            if dial.trust == Trust::System && dial.through.is_none() =>
        {
            "this machine does not trust its authority, and the control plane may"
        }
        DialOutcome::BadCertificate(_) => {
            let verdict =
                causes::fault_in_handshake(dial, outcome).filter(|it| reported.insert((name(case).into(), it.cause)));
            return verdict
                .into_iter()
                .for_each(|it| list.find(name(case), Step::Certificate, Severity::Error, it.about(case.subject())));
        }
        _ if faulty.contains(&dial.address) => return,
        DialOutcome::NotForwarded(why) | DialOutcome::NotTried(why) => why,
        _ => "it showed this machine no certificate",
    };
    list.note(name(case), Step::Certificate, StepResult::Skipped, why);
}
