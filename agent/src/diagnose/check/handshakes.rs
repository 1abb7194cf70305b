//! Which handshakes are made with a target, and what both ways of making them judge alike.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use crate::{
    diagnose::{
        causes::{Verdict, fragility, tls},
        targets::Target,
    },
    model::{
        Cause, CertificateVerdict, CheckRequest, Checklist, Cluster, Dial, Step, StepResult, Trust, Webhook,
        WebhookAddress, WebhookKind,
    },
};

pub const LACKS_THE_CERTIFICATE: &str = "it wants a client certificate, which only the apiserver's own calls may have";

/// The handshakes that are made with each address of a target: one for each `caBundle` that it is called with.
pub struct Handshakes<'a> {
    trusts: BTreeMap<&'a WebhookAddress, BTreeSet<&'a Trust>>,
    timeout: Duration,
}

impl<'a> Handshakes<'a> {
    pub fn new(cluster: &'a Cluster, timeout: Duration) -> Self {
        let mut trusts: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for webhook in &cluster.webhooks {
            trusts.entry(&webhook.server).or_default().insert(&webhook.trust);
        }
        Self { trusts, timeout }
    }

    pub fn with(&self, target: &Target, address: SocketAddr) -> Vec<Dial> {
        let server_name = target.server.host();
        let dial = |&trust: &&Trust| Dial {
            address,
            through_proxy_to: None,
            server_name: server_name.clone(),
            kind: target.kind(),
            trust: trust.clone(),
            timeout: self.timeout,
        };
        self.trusts.get(&target.server).into_iter().flatten().map(dial).collect()
    }
}

/// The aggregator always has a client certificate. The others have one if their configuration gives them one.
pub fn may_show_a_certificate(request: &CheckRequest, target: &Target) -> bool {
    let profile = request.apiserver.as_ref().map(|process| &process.profile);
    let is_configured = profile.is_some_and(|profile| profile.has_admission_credentials);
    let mut own = profile.into_iter().chain(&request.plan.apiservers).flat_map(|profile| &profile.own_webhooks);
    own.any(|own| own.has_client_certificate && own.webhook.server == target.server)
        || target
            .webhooks
            .iter()
            .any(|webhook| webhook.kind == WebhookKind::Aggregated || (is_configured && webhook.kind.is_admission()))
}

/// The webhooks of one server may have different bundles, of which only some are wrong.
pub fn spare_those_that_accept_the_certificate(cluster: &Cluster, list: &mut Checklist) {
    let findings = list.findings.iter_mut().map(|rated| &mut rated.finding);
    for finding in findings.filter(|finding| finding.cause == Cause::CertificateInvalid) {
        let Some(address) = finding.subject.ends.dst else { continue };
        let accepts = |webhook: &&Webhook| list.accepted.contains(&(webhook.trust.clone(), address));
        let spared = Vec::from_iter(cluster.webhooks.iter().filter(accepts).map(|webhook| &webhook.id));
        let webhooks = &mut finding.subject.names.webhooks;
        if webhooks.iter().any(|name| !spared.contains(&name)) {
            webhooks.retain(|name| !spared.contains(&name));
        }
    }
}

/// Lists the certificate of a handshake that passed, and returns what is wrong with it.
pub fn judge_certificate(
    target: &str,
    known: Option<&Target>,
    dial: &Dial,
    certificate: &CertificateVerdict,
    list: &mut Checklist,
) -> Option<Verdict> {
    match certificate {
        CertificateVerdict::Valid(_) => {
            list.note(
                target,
                Step::Certificate,
                StepResult::Passed,
                format!("{}: valid for {}", dial.address, dial.server_name),
            );
        }
        CertificateVerdict::Untested(why) => list.note(target, Step::Certificate, StepResult::Skipped, why),
        CertificateVerdict::Invalid(fault) => {
            return Some(tls::certificate_invalid(dial.address, &dial.server_name, dial.kind, fault));
        }
        CertificateVerdict::NotNeeded => {}
    }
    list.working.insert(dial.address);
    list.accepted.insert((dial.trust.clone(), dial.address));
    fragility::certificate_expiring(target, known, certificate)
}
