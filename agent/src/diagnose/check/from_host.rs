//! The path from this host to each webhook's Service and endpoints, then a handshake with each.

use std::{collections::BTreeSet, net::SocketAddr, sync::Arc};

use futures_util::future::join_all;

use super::{
    Results,
    handshakes::{self, Dialling, TestHandshakes},
    ranges,
};
use crate::{
    diagnose::{
        causes::{self, Verdict},
        lookup::{self, Attempt, Dialler, Kernel, Observer, Origin, Path},
        targets::Target,
    },
    model::{DialOutcome, Egress, Profile, ServiceRouting, Severity, Step, TlsFault, Trust},
};

pub async fn check(
    dialling: &Dialling<'_>,
    targets: &[Arc<Target>],
    apiserver: &Profile,
    origin: &Origin,
    host: &(impl Kernel + Dialler),
) -> Results {
    let (mut results, mut open_paths) = (Results::default(), Vec::new());
    for target in targets {
        let mut paths = origin.paths_to_target(target, apiserver);
        if paths.is_empty() && !target.is_unusable() {
            let why = match apiserver.egress {
                Egress::Tunnel(_) => "it is reached through a tunnel, and only the API can test that",
                _ => "its address is not known yet",
            };
            results += Results::skipped(&target.name, Step::Handshake, why);
        }
        for path in &mut paths {
            lookup::unused_path(path, host).await;
        }
        let (routes, open) = judge_paths(&paths);
        results += routes;
        // A missing Service has been reported already, and a dial would only repeat that.
        open_paths.extend(open.into_iter().filter(|_| !target.is_unusable()).map(|address| (target, address)));
    }

    let Some(timeout) = dialling.timeout else { return results };
    let handshakes = TestHandshakes::new(dialling.cluster, timeout);
    // These are this process's own packets, whoever the apiserver runs as.
    let origin = Origin { uid: None, ..origin.clone() };
    let mut attempts = Vec::new();
    for (target, address) in open_paths {
        let routing = target.cluster_ips.contains(&address).then_some(ServiceRouting::Unknown);
        let path = Path { routing, target: Some(target.clone()), ..origin.path_to(address) };
        attempts
            .extend(handshakes.with(target, address).into_iter().map(|dial| lookup::dial(path.clone(), dial, host)));
    }
    results += judge_handshakes(join_all(attempts).await, dialling);
    results
}

/// With the addresses whose paths are open.
fn judge_paths(paths: &[Path]) -> (Results, BTreeSet<SocketAddr>) {
    let verdicts = Vec::from_iter(paths.iter().map(|path| (path, causes::fault_in_path(path))));
    let open = verdicts.iter().filter(|(_, verdict)| verdict.is_none()).map(|(path, _)| path.asked).collect();
    let judged = verdicts.into_iter().filter_map(|(path, verdict)| match verdict {
        Some(verdict) => Some(fault(path, Step::Route, verdict, &open)),
        None if path.routed_hop().is_none() && !path.facts.unanswered.is_empty() => {
            Some(ranges::unanswered(name(path), Step::Route))
        }
        None => Some(Results::passed(name(path), Step::Route, format!("{}: {}", path.asked, path.routed_hop()?))),
    });
    (judged.sum(), open)
}

fn judge_handshakes(mut attempts: Vec<Attempt>, dialling: &Dialling) -> Results {
    let passed = attempts.iter().filter(|attempt| matches!(attempt.outcome, DialOutcome::Passed { .. }));
    let answered = BTreeSet::from_iter(passed.map(|attempt| attempt.path.asked));
    let (mut results, mut failed, mut warned) = (Results::default(), BTreeSet::new(), BTreeSet::new());
    let mut wrong_certificates = BTreeSet::new();
    // A finding is to name the pod, and not the ClusterIP that has led to it.
    attempts.sort_by_key(|attempt| {
        matches!(attempt.outcome, DialOutcome::BadCertificate(..)) && attempt.path.routing.is_some()
    });
    for mut attempt in attempts {
        let Attempt { dial, path, outcome, failure } = &mut attempt;
        let name = name(path).to_owned();
        if let DialOutcome::Passed { took, certificate, .. } = outcome {
            let (row, expiring) = handshakes::judge_certificate(path.target.as_deref(), dial, certificate);
            results += row;
            if let Some(verdict) = expiring.filter(|_| warned.insert(name.clone())) {
                results += Results::fault(&name, Step::Certificate, Severity::Warning, verdict.about(path.subject()));
            }
            let layers = if dial.trust == Trust::NoTls { "TCP" } else { "TCP and TLS" };
            results +=
                Results::passed(name, Step::Handshake, format!("{}: {layers} in {} ms", path.asked, took.as_millis()));
            continue;
        }
        if matches!(outcome, DialOutcome::TlsFailed(TlsFault::WantsClientCertificate))
            && path.target.as_ref().is_some_and(|target| handshakes::may_show_a_certificate(dialling, target))
        {
            results += Results::skipped(name, Step::Handshake, handshakes::LACKS_THE_CERTIFICATE);
            continue;
        }
        // It may have failed in the same way with another `caBundle`, and one certificate is served at several addresses.
        let is_new = match outcome {
            DialOutcome::BadCertificate(fault, Some(served)) => {
                wrong_certificates.insert((name, fault.clone(), served.clone()))
            }
            DialOutcome::BadCertificate(_, None) => true,
            _ => failed.insert((name, path.asked)),
        };
        if !is_new {
            continue;
        }
        if let Some(failure) = failure {
            let mut endpoints = path.target.iter().flat_map(|target| target.preferred());
            let endpoints_answer = path.routing.is_some() && endpoints.all(|endpoint| answered.contains(&endpoint));
            failure.observer = Observer::OwnDial { endpoints_answer };
        }
        if let Some(verdict) = causes::fault_in_attempt(&attempt) {
            results += fault(&attempt.path, Step::Handshake, verdict, &answered);
        }
    }
    results
}

fn name(path: &Path) -> &str {
    path.target.as_ref().map_or("", |target| &target.name)
}

fn fault(path: &Path, step: Step, verdict: Verdict, working: &BTreeSet<SocketAddr>) -> Results {
    let works = |other| other != path.asked && working.contains(&other);
    let has_a_spare = path.target.as_ref().is_some_and(|target| target.has_a_spare(works));
    let severity = if has_a_spare { Severity::Warning } else { Severity::Error };
    Results::fault(name(path), step, severity, verdict.about(path.subject()))
}
