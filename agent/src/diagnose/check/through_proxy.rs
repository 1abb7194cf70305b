//! The webhooks that the apiserver calls through its `HTTPS_PROXY`. Each is asked for as the apiserver would.

use std::{net::SocketAddr, sync::Arc};

use futures_util::future::join_all;

use super::handshakes::{self, Handshakes};
use crate::{
    diagnose::{
        causes::{self, proxy},
        lookup::Dialler,
        targets::Target,
    },
    model::{
        CheckRequest, Checklist, Dial, DialOutcome, Process, Severity, Step, StepResult, TlsFault, WebhookAddress,
    },
};

const PROXY_AUTHENTICATION_REQUIRED: u16 = 407;

/// Whether the running apiserver's calls to a target go to a proxy that this process can talk to.
pub fn carries(request: &CheckRequest, target: &Target) -> bool {
    request.dial_timeout.is_some() && address(request).is_some() && asked_for(request, target).is_some()
}

fn asked_for(request: &CheckRequest, target: &Target) -> Option<String> {
    let (host, port) = proxy::asked_for(&request.apiserver.as_ref()?.profile, request.cluster.minor_version, target)?;
    Some(WebhookAddress::Url { host, port }.authority())
}

fn address(request: &CheckRequest) -> Option<SocketAddr> {
    let proxy = request.apiserver.as_ref()?.profile.proxy.as_ref().filter(|proxy| !proxy.has_other_scheme)?;
    let (host, port) = proxy.host_and_port()?;
    let ip = host.parse().ok().or_else(|| request.cluster.hosts.get(&host)?.first().copied())?;
    Some(SocketAddr::new(ip, port))
}

pub async fn check(request: &CheckRequest, targets: &[Arc<Target>], host: &impl Dialler, list: &mut Checklist) {
    let (Some(timeout), Some(address), Some(Process { profile, .. })) =
        (request.dial_timeout, address(request), &request.apiserver)
    else {
        return;
    };
    let handshakes = Handshakes::new(&request.cluster, timeout);
    let dials = targets.iter().flat_map(|target| {
        let through_the_proxy = |dial| (&**target, Dial { through_proxy_to: asked_for(request, target), ..dial });
        Vec::from_iter(handshakes.with(target, address).into_iter().map(through_the_proxy))
    });
    let dialled = dials.map(async |(target, dial)| (target, host.dial(&dial).await.outcome, dial));
    for (target, outcome, dial) in join_all(dialled).await {
        let name = &*target.name;
        let mut skip = |why: &str| list.note(name, Step::Handshake, StepResult::Skipped, why);
        let refused = |status| proxy::call_failed(profile, Some(&target.server), name, status);
        let verdict = match outcome {
            DialOutcome::ProxyRefused(Some(PROXY_AUTHENTICATION_REQUIRED))
                if profile.proxy.iter().any(|it| it.has_credentials) =>
            {
                skip("its HTTPS_PROXY wants the apiserver's credentials, which hookwatch does not use");
                continue;
            }
            DialOutcome::TlsFailed(TlsFault::WantsClientCertificate)
                if handshakes::may_show_a_certificate(request, target) =>
            {
                skip(handshakes::LACKS_THE_CERTIFICATE);
                continue;
            }
            DialOutcome::Passed { took, certificate, .. } => {
                let detail = format!("through the HTTPS_PROXY at {address}: TLS in {} ms", took.as_millis());
                list.note(name, Step::Handshake, StepResult::Passed, detail);
                if let Some(verdict) = handshakes::judge_certificate(name, None, &dial, &certificate, list) {
                    list.find(name, Step::Certificate, Severity::Warning, verdict.about(target.subject()));
                }
                continue;
            }
            DialOutcome::ProxyRefused(status) => refused(status),
            DialOutcome::Failed { symptom, .. } if symptom.while_connecting() => refused(None),
            other => causes::fault_beyond_a_proxy(name, &dial, &other),
        };
        // The warning that its calls go to the proxy has come true.
        let finding = verdict.about(target.subject());
        list.findings.retain(|rated| {
            (rated.finding.cause, &rated.finding.subject.names.target) != (finding.cause, &finding.subject.names.target)
        });
        list.find(name, Step::Handshake, Severity::Error, finding);
    }
}
