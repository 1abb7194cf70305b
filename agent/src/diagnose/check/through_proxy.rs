//! The webhooks that the apiserver calls through its `HTTPS_PROXY`. Each is asked for as the apiserver would.

use std::{net::SocketAddr, sync::Arc};

use futures_util::future::join_all;

use super::{
    Results,
    handshakes::{self, Dialling, TestHandshakes},
};
use crate::{
    diagnose::{
        causes::{self, proxy},
        lookup::Dialler,
        targets::Target,
    },
    model::{Dial, DialOutcome, Profile, Severity, Step, TlsFault, WebhookAddress},
};

const PROXY_AUTHENTICATION_REQUIRED: u16 = 407;

/// Whether the running apiserver's calls to a target go to a proxy that this process can talk to.
pub fn carries(dialling: &Dialling, target: &Target) -> bool {
    dialling.timeout.is_some() && address(dialling).is_some() && asked_for(dialling, target).is_some()
}

fn asked_for(dialling: &Dialling, target: &Target) -> Option<String> {
    let (host, port) = proxy::asked_for(dialling.running?, dialling.cluster.minor_version, target)?;
    Some(WebhookAddress::Url { host, port }.authority())
}

fn address(dialling: &Dialling) -> Option<SocketAddr> {
    let proxy = dialling.running?.proxy.as_ref().filter(|proxy| !proxy.has_other_scheme)?;
    let (host, port) = proxy.host_and_port()?;
    let ip = host.parse().ok().or_else(|| dialling.cluster.hosts.get(&host)?.first().copied())?;
    Some(SocketAddr::new(ip, port))
}

pub async fn check(dialling: &Dialling<'_>, targets: &[Arc<Target>], host: &impl Dialler) -> Results {
    let (Some(timeout), Some(address), Some(profile)) = (dialling.timeout, address(dialling), dialling.running) else {
        return Results::default();
    };
    let handshakes = TestHandshakes::new(dialling.cluster, timeout);
    let dials = targets.iter().flat_map(|target| {
        let through_the_proxy = |dial| (&**target, Dial { through_proxy_to: asked_for(dialling, target), ..dial });
        Vec::from_iter(handshakes.with(target, address).into_iter().map(through_the_proxy))
    });
    let dialled =
        dials.map(async |(target, dial)| judge(target, &dial, host.dial(&dial).await.outcome, profile, dialling));
    join_all(dialled).await.into_iter().sum()
}

fn judge(target: &Target, dial: &Dial, outcome: DialOutcome, profile: &Profile, dialling: &Dialling) -> Results {
    let name = &*target.name;
    let refused = |status| proxy::call_failed(profile, Some(&target.server), name, status);
    let verdict = match outcome {
        DialOutcome::ProxyRefused(Some(PROXY_AUTHENTICATION_REQUIRED))
            if profile.proxy.iter().any(|it| it.has_credentials) =>
        {
            let why = "its HTTPS_PROXY wants the apiserver's credentials, which hookwatch does not use";
            return Results::skipped(name, Step::Handshake, why);
        }
        DialOutcome::TlsFailed(TlsFault::WantsClientCertificate)
            if handshakes::may_show_a_certificate(dialling, target) =>
        {
            return Results::skipped(name, Step::Handshake, handshakes::LACKS_THE_CERTIFICATE);
        }
        DialOutcome::Passed { took, certificate, .. } => {
            let detail = format!("through the HTTPS_PROXY at {}: TLS in {} ms", dial.address, took.as_millis());
            let (row, expiring) = handshakes::judge_certificate(Some(target), dial, &certificate);
            let warning = expiring
                .map(|it| Results::fault(name, Step::Certificate, Severity::Warning, it.about(target.subject())));
            return [Results::passed(name, Step::Handshake, detail), row].into_iter().chain(warning).sum();
        }
        DialOutcome::ProxyRefused(status) => refused(status),
        DialOutcome::Failed { symptom, .. } if symptom.while_connecting() => refused(None),
        other => causes::fault_beyond_a_proxy(name, dial, &other),
    };
    Results::fault(name, Step::Handshake, Severity::Error, verdict.about(target.subject()))
}
