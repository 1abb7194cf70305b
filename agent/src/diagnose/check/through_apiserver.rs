//! The control plane's own way to each endpoint, and each endpoint's certificate, from anywhere.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use futures_util::future::{join, join_all};

use super::{
    Fault, Observation, Results,
    handshakes::{self, Dialling, TestHandshakes},
};
use crate::{
    diagnose::{
        causes::{
            self, policies,
            relayed::{self, RelayFault},
            unknown,
        },
        targets::Target,
    },
    model::{
        Cause, CertificateFault, Counters, Dial, DialOutcome, Dossier, DossierRequest, Egress, Ends, PodPort, Relay,
        RelayReply, Relayed, Rule, Severity, Step, Subject, TargetNames, TlsFault, Trust, Webhook, listed,
    },
};

/// What the apiserver can be asked to do.
pub trait Apiserver {
    fn relay(&self, relay: &Relay) -> impl Future<Output = Relayed>;
    /// A handshake through a port-forward to the pod, or else straight from this machine.
    fn handshake(&self, dial: &Dial, pod: Option<&PodPort>) -> impl Future<Output = DialOutcome>;
    /// Each with its target's name.
    fn dossiers(&self, requests: Vec<DossierRequest>) -> impl Future<Output = Vec<(Arc<str>, Dossier)>>;
    /// A second reading of the apiserver that gave the `first`, at least `pause` after that.
    fn counters_again(&self, first: &Counters, pause: Duration) -> impl Future<Output = Result<Counters, String>>;
}

/// One address of a target.
struct Backend<'a> {
    target: &'a Target,
    address: SocketAddr,
    pod: Option<PodPort>,
}

impl Backend<'_> {
    fn subject(&self) -> Subject {
        let ends = Ends { dst: Some(self.address), ..Ends::default() };
        Subject { process: None, ends, names: self.target.names(Some(self.address)) }
    }
}

/// `earlier` has the faults that need not be reported again.
pub async fn check(
    dialling: &Dialling<'_>,
    targets: &[Arc<Target>],
    earlier: &Results,
    apiserver: &impl Apiserver,
) -> Results {
    let targets = targets.iter().filter(|target| !target.is_unusable());
    let Some(timeout) = dialling.timeout else {
        return targets.map(|target| Results::skipped(&target.name, Step::Handshake, "--no-dial")).sum();
    };
    let backends = Vec::from_iter(targets.clone().flat_map(|target| backends(target)));
    let mut results: Results = targets.map(|target| untestable(target)).sum();
    let handshakes = TestHandshakes::new(dialling.cluster, timeout);
    let (mut relays, mut certificates) = (Vec::new(), Vec::new());
    for backend in &backends {
        if let Some(to) = backend.pod.clone() {
            relays.push(async move {
                let relayed = apiserver.relay(&Relay { to, patience: timeout }).await;
                if let Some(fault) = RelayFault::of(&relayed, backend.address.port()) {
                    dialling.early.note(&one_fault(fault, &[(backend, &relayed)], dialling));
                }
                (backend, relayed)
            });
        }
        for dial in handshakes.with(backend.target, backend.address) {
            certificates.push(async move {
                let outcome = apiserver.handshake(&dial, backend.pod.as_ref()).await;
                (backend, dial, outcome)
            });
        }
    }
    let (relays, certificates) = join(join_all(relays), join_all(certificates)).await;
    results += judge_own_calls(&relays, dialling, earlier);
    results += judge_relays(&relays, &certificates, dialling);
    results += judge_certificates(&certificates, &results.cut_off, dialling);
    results
}

/// This machine's loopback is not the control plane's.
fn host_of_url(target: &Target) -> Option<SocketAddr> {
    target.resolved.iter().copied().find(|address| !address.ip().is_loopback())
}

fn backends(target: &Target) -> impl Iterator<Item = Backend<'_>> {
    let addresses = host_of_url(target).into_iter().chain(target.preferred());
    addresses.map(move |address| Backend { target, address, pod: pod_port(target, address) })
}

/// The rows for those of a target's addresses that the apiserver cannot be asked to dial.
fn untestable(target: &Target) -> Results {
    let skipped = |why| Results::skipped(&target.name, Step::Handshake, why);
    let has_a_url =
        target.cluster_ips.is_empty() && (target.server.service().is_none() || host_of_url(target).is_some());
    match &target.endpoints {
        None if has_a_url => skipped("the apiserver will dial only pods on request, and this webhook has a URL"),
        None => skipped("its endpoints are not known"),
        Some(_) => {
            let unnamed = target.preferred().filter(|address| pod_port(target, *address).is_none());
            unnamed.map(|_| skipped("the apiserver can be asked to dial only pods, and an endpoint names none")).sum()
        }
    }
}

fn pod_port(target: &Target, address: SocketAddr) -> Option<PodPort> {
    let (namespace, pod) = (target.server.service()?.parts().0.to_owned(), target.endpoint(address)?.pod.clone()?);
    Some(PodPort { namespace, pod, port: address.port() })
}

/// A webhook that matches `pods/proxy` is called for these requests, so their refusal may be its own failure.
fn judge_own_calls(relays: &[(&Backend, Relayed)], dialling: &Dialling, earlier: &Results) -> Results {
    let egress = egress(dialling, relays.iter().map(|(_, relayed)| relayed));
    let mut results = Results::default();
    let failures = BTreeMap::from_iter(relays.iter().filter_map(|(_, relayed)| match &relayed.https {
        RelayReply::WebhookFailed { name, error } => Some((name, error)),
        _ => None,
    }));
    for (name, error) in failures {
        let is_it =
            |webhook: &&Webhook| webhook.id.name == *name && webhook.scope.rules.iter().any(Rule::covers_pod_proxies);
        // A fault of its Service has been reported already.
        for webhook in dialling.cluster.webhooks.iter().filter(is_it).filter(|it| !earlier.have_an_error_for(&it.id)) {
            let (mut subject, target) = (Subject::of_webhook(webhook), webhook.server.name());
            subject.names.target = Some(target.clone());
            let diagnosis = relayed::own_call_failed(webhook, error, egress).about(subject);
            results += Results::fault(target, Step::Handshake, Severity::Error, diagnosis);
        }
    }
    results
}

fn judge_relays(
    relays: &[(&Backend, Relayed)],
    handshakes: &[(&Backend, Dial, DialOutcome)],
    dialling: &Dialling,
) -> Results {
    // Where this machine has made a handshake of its own, that says more than a hang-up does.
    let says_more = |outcome: &DialOutcome| {
        matches!(outcome, DialOutcome::Passed { .. })
            || matches!(outcome, DialOutcome::TlsFailed(fault) if fault.is_exact())
    };
    let shaken = BTreeSet::from_iter(
        handshakes.iter().filter(|(.., outcome)| says_more(outcome)).map(|(_, dial, _)| dial.address),
    );
    let (mut results, mut faults) = (Results::default(), BTreeMap::<_, Vec<_>>::new());
    let mut in_doubt = BTreeMap::<_, BTreeSet<_>>::new();
    for (backend, relayed) in relays {
        let name = &backend.target.name;
        let reached = || {
            let detail = format!("{}: the apiserver reaches it", backend.address);
            Results::passed(name, Step::Handshake, detail).showing(name, Observation::Reached)
        };
        let skipped = |why: &str| Results::skipped(name, Step::Handshake, why);
        results += match (RelayFault::of(relayed, backend.address.port()), &relayed.https) {
            (Some(RelayFault::HangsUp), _) if shaken.contains(&backend.address) => reached(),
            (Some(RelayFault::HangsUp), _) if handshakes::may_show_a_certificate(dialling, backend.target) => {
                skipped(handshakes::LACKS_THE_CERTIFICATE)
            }
            (Some(fault), _) => {
                faults.entry((fault, (!fault.is_shared()).then_some(name))).or_default().push((*backend, relayed));
                let cut_off = Results { cut_off: [backend.address].into(), ..Results::default() };
                let may_want_one = fault == RelayFault::HangsUp && dialling.running.is_none();
                if may_want_one { cut_off.showing(name, Observation::MayWantACertificate) } else { cut_off }
            }
            (None, RelayReply::Answered(_)) => reached(),
            (None, RelayReply::NotPossible(why)) => skipped(why),
            (None, RelayReply::WebhookFailed { name: refusing, .. }) => {
                skipped(&format!("pods/proxy is refused while calls to {refusing} fail"))
                    .showing(name, Observation::InDoubt)
            }
            (None, other) => {
                let why = if let RelayReply::Inconclusive(why) = other { why.clone() } else { format!("{other:?}") };
                in_doubt.entry(why.clone()).or_default().insert(name);
                skipped(&why).showing(name, Observation::InDoubt)
            }
        };
    }
    results += faults.iter().map(|((fault, _), hit)| one_fault(*fault, hit, dialling)).sum();
    for (why, names) in in_doubt {
        let diagnosis = unknown::not_tested(&listed(&Vec::from_iter(names)), &why).about(Subject::default());
        results.faults.push(Fault { severity: Severity::Warning, diagnosis });
    }
    results
}

/// How the apiserver reaches pods: as its flags say, or else as its metrics do.
fn egress<'a>(dialling: &Dialling, mut replies: impl Iterator<Item = &'a Relayed>) -> Egress {
    let by_flags = dialling.running.map(|profile| profile.egress).filter(|egress| egress.is_indirect());
    by_flags.or_else(|| replies.find_map(|relayed| relayed.tunnel).map(Egress::Tunnel)).unwrap_or_default()
}

/// A row for each endpoint, and one diagnosis for them all.
fn one_fault(fault: RelayFault, hit: &[(&Backend, &Relayed)], dialling: &Dialling) -> Results {
    let (backends, replies): (Vec<&Backend>, Vec<&Relayed>) = hit.iter().copied().unzip();
    let (egress, provider) = (egress(dialling, replies.iter().copied()), dialling.cluster.run_by());
    let verdict = fault
        .verdict(&Vec::from_iter(backends.iter().map(|backend| backend.address)), provider, egress)
        .quoting(replies[0].https.error())
        .logged(replies);
    let source = relayed::call_source(provider, egress);
    let verdict = policies::with_suspects(verdict, backends[0].target, backends[0].address, source);
    let severity = if fault == RelayFault::Hangs { Severity::Warning } else { Severity::Error };
    let row = |it: &&Backend| {
        Results::row_of_fault(&it.target.name, Step::Handshake, severity, Some(it.address), verdict.cause)
    };
    let rows: Results = backends.iter().map(row).sum();
    let mut subject = backends[0].subject();
    let targets = BTreeMap::from_iter(backends.iter().map(|backend| (&backend.target.server, backend.target)));
    if targets.len() > 1 {
        let webhooks = targets.into_values().flat_map(|target| target.webhooks.iter().cloned()).collect();
        subject.names = TargetNames { webhooks, ..TargetNames::default() };
    }
    Results { faults: vec![Fault { severity, diagnosis: verdict.about(subject) }], ..rows }
}

fn judge_certificates(
    handshakes: &[(&Backend, Dial, DialOutcome)],
    cut_off: &BTreeSet<SocketAddr>,
    dialling: &Dialling,
) -> Results {
    let (mut results, mut reported) = (Results::default(), BTreeSet::new());
    for (backend, dial, outcome) in handshakes {
        let name = &backend.target.name;
        let skipped = |why: &str| (Results::skipped(name, Step::Certificate, why), None);
        let failed = || (Results::default(), causes::fault_in_handshake(dial, outcome));
        let (own, fault) = match outcome {
            DialOutcome::Passed { certificate, served, .. } => {
                results.served.extend(served.clone().map(|dates| (backend.target.server.clone(), dial.address, dates)));
                handshakes::judge_certificate(Some(backend.target), dial, certificate)
            }
            DialOutcome::BadCertificate(CertificateFault::NoBundle, _) if backend.pod.is_none() => {
                skipped("this machine does not trust its authority, and the control plane may")
            }
            DialOutcome::BadCertificate(..) => failed(),
            _ if cut_off.contains(&dial.address) => continue,
            DialOutcome::TlsFailed(TlsFault::WantsClientCertificate) => {
                if handshakes::may_show_a_certificate(dialling, backend.target) {
                    skipped(handshakes::LACKS_THE_CERTIFICATE)
                } else if dialling.running.is_none() {
                    (Results::default().showing(name, Observation::MayWantACertificate), failed().1)
                } else {
                    failed()
                }
            }
            DialOutcome::TlsFailed(fault) if fault.is_exact() => failed(),
            _ if dial.trust == Trust::Anyone => continue,
            DialOutcome::NotForwarded(why) | DialOutcome::NotTried(why) => skipped(why),
            DialOutcome::NotTls
            | DialOutcome::ProxyRefused(_)
            | DialOutcome::TlsFailed(_)
            | DialOutcome::Failed { .. } => skipped("it showed this machine no certificate"),
        };
        results += own;
        if let Some(verdict) = fault.filter(|verdict| reported.insert((name, verdict.cause))) {
            let severity = if causes::breaks_calls(verdict.cause) { Severity::Error } else { Severity::Warning };
            let step = if verdict.cause == Cause::TlsFailed { Step::Handshake } else { Step::Certificate };
            results += Results::fault(name, step, severity, verdict.about(backend.subject()));
        }
    }
    results
}
