//! The control plane's own way to each endpoint, and each endpoint's certificate, from anywhere.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use futures_util::future::{join, join_all};

use super::Handshakes;
use crate::{
    diagnose::{
        causes::{self, fragility, relayed::RelayFault},
        targets::{Directory, Target},
    },
    model::{
        CertificateFault, CheckRequest, Checklist, Dial, DialOutcome, Ends, PodPort, Provider, RatedFinding, Relay,
        RelayReply, Relayed, Severity, Step, StepResult, Subject, TargetNames, Trust,
    },
};

/// What the apiserver can be asked to do.
pub trait Apiserver {
    fn relay(&self, relay: &Relay) -> impl Future<Output = Relayed>;
    /// A handshake through a port-forward to the pod, or else straight from this machine.
    fn handshake(&self, dial: &Dial, pod: Option<&PodPort>) -> impl Future<Output = DialOutcome>;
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

pub async fn check(request: &CheckRequest, directory: &Directory, apiserver: &impl Apiserver, list: &mut Checklist) {
    let targets = directory.targets.iter().filter(|target| !target.is_unusable());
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
        for dial in handshakes.with(backend.target, backend.address).into_iter().filter(|it| it.trust != Trust::Anyone)
        {
            certificates.push(async move {
                let outcome = apiserver.handshake(&dial, backend.pod.as_ref()).await;
                (backend, dial, outcome)
            });
        }
    }
    let (relays, certificates) = join(join_all(relays), join_all(certificates)).await;
    let faulty = judge_relays(&relays, request.cluster.provider, list);
    judge_certificates(&certificates, &faulty, list);
}

fn backends<'a>(target: &'a Target, list: &mut Checklist) -> Vec<Backend<'a>> {
    let mut skip = |why: &str| list.note(&target.name, Step::Handshake, StepResult::Skipped, why);
    // This machine's loopback is not the control plane's.
    let host = target.resolved.iter().copied().find(|address| !address.ip().is_loopback());
    let mut backends = Vec::from_iter(host.map(|address| Backend { target, address, pod: None }));
    match &target.endpoints {
        None if target.cluster_ips.is_empty() && (target.server.service().is_none() || host.is_some()) => {
            skip("the apiserver can be asked to dial only pods, and this is a host")
        }
        None => skip("its endpoints are not known"),
        Some(_) => {}
    }
    for address in target.ready() {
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

/// Returns the addresses that have a fault.
fn judge_relays(
    relays: &[(&Backend, Relayed)],
    provider: Option<Provider>,
    list: &mut Checklist,
) -> BTreeSet<SocketAddr> {
    let mut faults = BTreeMap::<_, Vec<_>>::new();
    for (backend, relayed) in relays {
        let name = &backend.target.name;
        let (result, detail) = match (RelayFault::of(relayed, backend.address.port()), &relayed.https) {
            (Some(fault), _) => {
                faults.entry((fault, (!fault.is_shared()).then_some(name))).or_default().push((*backend, relayed));
                continue;
            }
            (None, RelayReply::Forbidden) => (StepResult::Skipped, "these credentials may not get pods/proxy".into()),
            (None, RelayReply::Inconclusive(why)) => (StepResult::Skipped, why.clone()),
            (None, _) => (StepResult::Passed, format!("{}: the apiserver reaches it", backend.address)),
        };
        list.note(name, Step::Handshake, result, detail);
    }
    for ((fault, _), hit) in &faults {
        report(*fault, hit, provider, list);
    }
    faults.values().flatten().map(|(backend, _)| backend.address).collect()
}

/// A row for each endpoint, and one finding for them all.
fn report(fault: RelayFault, hit: &[(&Backend, &Relayed)], provider: Option<Provider>, list: &mut Checklist) {
    let (backends, replies): (Vec<&Backend>, Vec<&Relayed>) = hit.iter().copied().unzip();
    let verdict =
        fault.verdict(&Vec::from_iter(backends.iter().map(|backend| backend.address)), provider).logged(replies);
    let (severity, result) = match fault {
        RelayFault::Hangs => (Severity::Warning, StepResult::Warning),
        _ => (Severity::Error, StepResult::Failed),
    };
    for backend in &backends {
        list.note(&backend.target.name, Step::Handshake, result, format!("{}: {}", backend.address, verdict.cause));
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
    list: &mut Checklist,
) {
    let mut reported = BTreeSet::new();
    for (backend, dial, outcome) in handshakes {
        let name = &backend.target.name;
        let mut note = |result, detail: &str| list.note(name, Step::Certificate, result, detail);
        let mut fault = None;
        match outcome {
            DialOutcome::Passed { validity, .. } => {
                note(StepResult::Passed, &format!("{}: valid for {}", dial.address, dial.server_name));
                fault = validity.and_then(|validity| fragility::certificate_expiring(name, validity));
            }
            DialOutcome::BadCertificate(CertificateFault::WrongAuthority)
                if dial.trust == Trust::System && backend.pod.is_none() =>
            {
                note(StepResult::Skipped, "this machine does not trust its authority, and the control plane may")
            }
            DialOutcome::BadCertificate(_) => fault = causes::fault_in_handshake(dial, outcome),
            _ if faulty.contains(&dial.address) => {}
            DialOutcome::NotForwarded(why) | DialOutcome::NotTried(why) => note(StepResult::Skipped, why),
            _ => note(StepResult::Skipped, "it showed this machine no certificate"),
        }
        if let Some(verdict) = fault.filter(|verdict| reported.insert((name, verdict.cause))) {
            let severity = if causes::breaks_calls(verdict.cause) { Severity::Error } else { Severity::Warning };
            list.find(name, Step::Certificate, severity, verdict.about(backend.subject()));
        }
    }
}
