//! The control plane's own way to each endpoint, and each endpoint's certificate, from anywhere.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use futures_util::future::{join, join_all};

use super::handshakes::{self, Handshakes};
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
        CallSource, Cause, CertificateFault, CheckRequest, Checklist, Counters, Dial, DialOutcome, Egress, Ends,
        PodPort, Provider, RatedFinding, Relay, RelayReply, Relayed, Rule, Severity, Step, StepResult, Subject,
        TargetNames, TlsFault, Trust, Webhook, listed,
    },
};

/// What the apiserver can be asked to do.
pub trait Apiserver {
    fn relay(&self, relay: &Relay) -> impl Future<Output = Relayed>;
    /// A handshake through a port-forward to the pod, or else straight from this machine.
    fn handshake(&self, dial: &Dial, pod: Option<&PodPort>) -> impl Future<Output = DialOutcome>;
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

pub async fn check(request: &CheckRequest, targets: &[Arc<Target>], apiserver: &impl Apiserver, list: &mut Checklist) {
    let targets = targets.iter().filter(|target| !target.is_unusable());
    let Some(timeout) = request.dial_timeout else {
        return targets.for_each(|target| list.note(&target.name, Step::Handshake, StepResult::Skipped, "--no-dial"));
    };
    let backends = Vec::from_iter(targets.flat_map(|target| backends(target, list)));
    let handshakes = Handshakes::new(&request.cluster, timeout);
    let (mut relays, mut certificates) = (Vec::new(), Vec::new());
    for backend in &backends {
        if let Some(to) = backend.pod.clone() {
            relays.push(async move { (backend, apiserver.relay(&Relay { to, patience: timeout }).await) });
        }
        for dial in handshakes.with(backend.target, backend.address) {
            certificates.push(async move {
                let outcome = apiserver.handshake(&dial, backend.pod.as_ref()).await;
                (backend, dial, outcome)
            });
        }
    }
    let (relays, certificates) = join(join_all(relays), join_all(certificates)).await;
    judge_own_calls(&relays, request, list);
    let faulty = judge_relays(&relays, &certificates, request, list);
    judge_certificates(&certificates, &faulty, request, list);
    // A port-forward does not take the way that calls take.
    list.working.retain(|address| !faulty.contains(address));
}

fn backends<'a>(target: &'a Target, list: &mut Checklist) -> Vec<Backend<'a>> {
    let mut skip = |why: &str| list.note(&target.name, Step::Handshake, StepResult::Skipped, why);
    // This machine's loopback is not the control plane's.
    let host = target.resolved.iter().copied().find(|address| !address.ip().is_loopback());
    let mut backends = Vec::from_iter(host.map(|address| Backend { target, address, pod: None }));
    match &target.endpoints {
        None if target.cluster_ips.is_empty() && (target.server.service().is_none() || host.is_some()) => {
            skip("the apiserver will dial only pods on request, and this webhook has a URL")
        }
        None => skip("its endpoints are not known"),
        Some(_) => {}
    }
    for address in target.preferred() {
        let pod = pod_port(target, address);
        if pod.is_none() {
            skip("the apiserver can be asked to dial only pods, and an endpoint names none");
        }
        backends.push(Backend { target, address, pod });
    }
    backends
}

fn pod_port(target: &Target, address: SocketAddr) -> Option<PodPort> {
    let (namespace, pod) = (target.server.service()?.parts().0.to_owned(), target.endpoint(address)?.pod.clone()?);
    Some(PodPort { namespace, pod, port: address.port() })
}

/// A webhook that matches `pods/proxy` is called for these requests, so their refusal may be its own failure.
fn judge_own_calls(relays: &[(&Backend, Relayed)], request: &CheckRequest, list: &mut Checklist) {
    let failures = BTreeMap::from_iter(relays.iter().filter_map(|(_, relayed)| match &relayed.https {
        RelayReply::WebhookFailed { name, error } => Some((name, error)),
        _ => None,
    }));
    for (name, error) in failures {
        let is_it =
            |webhook: &&Webhook| webhook.id.name == *name && webhook.scope.rules.iter().any(Rule::covers_pod_proxies);
        for webhook in request.cluster.webhooks.iter().filter(is_it) {
            let (mut subject, target) = (Subject::of_webhook(webhook), webhook.server.name());
            subject.names.target = Some(target.clone());
            // A fault of its Service has been reported already.
            if !list.has_error_for(&webhook.id) {
                list.find(
                    target,
                    Step::Handshake,
                    Severity::Error,
                    relayed::own_call_failed(
                        webhook,
                        error,
                        way_out(request, relays.iter().map(|(_, relayed)| relayed)),
                    )
                    .about(subject),
                );
            }
        }
    }
}

/// Returns the addresses that have a fault.
fn judge_relays(
    relays: &[(&Backend, Relayed)],
    handshakes: &[(&Backend, Dial, DialOutcome)],
    request: &CheckRequest,
    list: &mut Checklist,
) -> BTreeSet<SocketAddr> {
    // Where this machine has made a handshake of its own, that says more than a hang-up does.
    let says_more = |outcome: &DialOutcome| {
        matches!(outcome, DialOutcome::Passed { .. })
            || matches!(outcome, DialOutcome::TlsFailed(fault) if fault.is_exact())
    };
    let shaken = BTreeSet::from_iter(
        handshakes.iter().filter(|(.., outcome)| says_more(outcome)).map(|(_, dial, _)| dial.address),
    );
    let mut faults = BTreeMap::<_, Vec<_>>::new();
    let mut in_doubt = BTreeMap::<_, BTreeSet<_>>::new();
    for (backend, relayed) in relays {
        let name = &backend.target.name;
        let reached = (StepResult::Passed, format!("{}: the apiserver reaches it", backend.address));
        let (result, detail) = match (RelayFault::of(relayed, backend.address.port()), &relayed.https) {
            (Some(RelayFault::HangsUp), _) if shaken.contains(&backend.address) => reached,
            (Some(RelayFault::HangsUp), _) if handshakes::may_show_a_certificate(request, backend.target) => {
                (StepResult::Skipped, handshakes::LACKS_THE_CERTIFICATE.into())
            }
            (Some(fault), _) => {
                if fault == RelayFault::HangsUp && request.apiserver.is_none() {
                    list.may_want_a_certificate.insert(name.to_string());
                }
                faults.entry((fault, (!fault.is_shared()).then_some(name))).or_default().push((*backend, relayed));
                continue;
            }
            (None, RelayReply::Answered(_)) => reached,
            (None, RelayReply::NotPossible(why)) => (StepResult::Skipped, why.clone()),
            (None, RelayReply::WebhookFailed { name: refusing, .. }) => {
                list.in_doubt.insert(name.to_string());
                (StepResult::Skipped, format!("pods/proxy is refused while calls to {refusing} fail"))
            }
            (None, other) => {
                let why = if let RelayReply::Inconclusive(why) = other { why.clone() } else { format!("{other:?}") };
                in_doubt.entry(why.clone()).or_default().insert(name);
                list.in_doubt.insert(name.to_string());
                (StepResult::Skipped, why)
            }
        };
        list.note(name, Step::Handshake, result, detail);
    }
    for ((fault, _), hit) in &faults {
        report(*fault, hit, request, list);
    }
    for (why, names) in in_doubt {
        let finding = unknown::not_tested(&listed(&Vec::from_iter(names)), &why).about(Subject::default());
        list.findings.push(RatedFinding { severity: Severity::Warning, finding });
    }
    faults.values().flatten().map(|(backend, _)| backend.address).collect()
}

/// How the apiserver reaches pods: as its flags say, or else as its metrics do.
fn way_out<'a>(request: &CheckRequest, mut replies: impl Iterator<Item = &'a Relayed>) -> Egress {
    let by_flags =
        request.apiserver.as_ref().map(|process| process.profile.egress).filter(|egress| egress.is_indirect());
    by_flags.or_else(|| replies.find_map(|relayed| relayed.tunnel).map(Egress::Tunnel)).unwrap_or_default()
}

/// A row for each endpoint, and one finding for them all.
fn report(fault: RelayFault, hit: &[(&Backend, &Relayed)], request: &CheckRequest, list: &mut Checklist) {
    let (backends, replies): (Vec<&Backend>, Vec<&Relayed>) = hit.iter().copied().unzip();
    let way_out = way_out(request, replies.iter().copied());
    let verdict = fault
        .verdict(&Vec::from_iter(backends.iter().map(|backend| backend.address)), request.cluster.run_by(), way_out)
        .quoting(replies[0].https.error())
        .logged(replies);
    let source = if way_out.is_tunnel() || request.cluster.run_by() == Some(Provider::Aks) {
        CallSource::SomePod
    } else {
        CallSource::SomeHost
    };
    let verdict = policies::with_suspects(verdict, backends[0].target, backends[0].address, source);
    let severity = if fault == RelayFault::Hangs { Severity::Warning } else { Severity::Error };
    for backend in &backends {
        list.note_fault(&backend.target.name, Step::Handshake, severity, Some(backend.address), verdict.cause);
    }
    let mut subject = backends[0].subject();
    let targets = BTreeMap::from_iter(backends.iter().map(|backend| (&backend.target.server, backend.target)));
    if targets.len() > 1 {
        let webhooks = targets.into_values().flat_map(|target| target.webhooks.iter().cloned()).collect();
        subject.names = TargetNames { webhooks, ..TargetNames::default() };
    }
    list.findings.push(RatedFinding { severity, finding: verdict.about(subject) });
}

fn judge_certificates(
    handshakes: &[(&Backend, Dial, DialOutcome)],
    faulty: &BTreeSet<SocketAddr>,
    request: &CheckRequest,
    list: &mut Checklist,
) {
    let mut reported = BTreeSet::new();
    for (backend, dial, outcome) in handshakes {
        let name = &backend.target.name;
        let mut skip = |why: &str| {
            list.note(name, Step::Certificate, StepResult::Skipped, why);
            None
        };
        let fault = match outcome {
            DialOutcome::Passed { certificate, served, .. } => {
                list.served.extend(served.clone().map(|dates| (backend.target.server.clone(), dial.address, dates)));
                handshakes::judge_certificate(name, Some(backend.target), dial, certificate, list)
            }
            DialOutcome::BadCertificate(CertificateFault::NoBundle) if backend.pod.is_none() => {
                skip("this machine does not trust its authority, and the control plane may")
            }
            DialOutcome::BadCertificate(_) => causes::fault_in_handshake(dial, outcome),
            _ if faulty.contains(&dial.address) => None,
            DialOutcome::TlsFailed(TlsFault::WantsClientCertificate) => {
                if handshakes::may_show_a_certificate(request, backend.target) {
                    skip(handshakes::LACKS_THE_CERTIFICATE)
                } else {
                    list.may_want_a_certificate.extend(request.apiserver.is_none().then(|| name.to_string()));
                    causes::fault_in_handshake(dial, outcome)
                }
            }
            DialOutcome::TlsFailed(fault) if fault.is_exact() => causes::fault_in_handshake(dial, outcome),
            _ if dial.trust == Trust::Anyone => None,
            DialOutcome::NotForwarded(why) | DialOutcome::NotTried(why) => skip(why),
            DialOutcome::NotTls
            | DialOutcome::ProxyRefused(_)
            | DialOutcome::TlsFailed(_)
            | DialOutcome::Failed { .. } => skip("it showed this machine no certificate"),
        };
        if let Some(verdict) = fault.filter(|verdict| reported.insert((name, verdict.cause))) {
            let severity = if causes::breaks_calls(verdict.cause) { Severity::Error } else { Severity::Warning };
            let step = if verdict.cause == Cause::TlsFailed { Step::Handshake } else { Step::Certificate };
            list.find(name, step, severity, verdict.about(backend.subject()));
        }
    }
}
