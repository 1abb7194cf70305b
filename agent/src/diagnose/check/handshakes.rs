//! Which handshakes are made with a target, and what both ways of making them judge alike.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use super::{Results, early_errors::EarlyErrors};
use crate::{
    diagnose::{
        causes::{Verdict, fragility, tls},
        targets::Target,
    },
    model::{CertificateVerdict, Cluster, Dial, Profile, Step, Trust, WebhookAddress, WebhookKind},
};

/// What is known when the dials are made.
pub struct Dialling<'a> {
    pub cluster: &'a Cluster,
    /// The apiserver on this host.
    pub running: Option<&'a Profile>,
    /// That one, and those of the files.
    pub profiles: &'a [&'a Profile],
    /// `None` to send nothing.
    pub timeout: Option<Duration>,
    pub early: &'a EarlyErrors<'a>,
}

pub const LACKS_THE_CERTIFICATE: &str = "it wants a client certificate, which only the apiserver's own calls may have";

/// The handshakes that are made with each address of a target: one for each `caBundle` that it is called with.
pub struct TestHandshakes<'a> {
    trusts: BTreeMap<&'a WebhookAddress, BTreeSet<&'a Trust>>,
    timeout: Duration,
}

impl<'a> TestHandshakes<'a> {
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
pub fn may_show_a_certificate(dialling: &Dialling, target: &Target) -> bool {
    let is_configured = dialling.running.is_some_and(|profile| profile.has_admission_credentials);
    let mut own = dialling.profiles.iter().flat_map(|profile| &profile.own_webhooks);
    own.any(|own| own.has_client_certificate && own.webhook.server == target.server)
        || target
            .webhooks
            .iter()
            .any(|webhook| webhook.kind == WebhookKind::Aggregated || (is_configured && webhook.kind.is_admission()))
}

/// The row for the certificate of a handshake that passed, and what is wrong with it.
pub fn judge_certificate(
    target: Option<&Target>,
    dial: &Dial,
    certificate: &CertificateVerdict,
) -> (Results, Option<Verdict>) {
    let name = target.map_or("", |target| &target.name);
    let row = match certificate {
        CertificateVerdict::Valid(_) => {
            Results::passed(name, Step::Certificate, format!("{}: valid for {}", dial.address, dial.server_name))
        }
        CertificateVerdict::Untested(why) => Results::skipped(name, Step::Certificate, why),
        CertificateVerdict::Invalid(fault) => {
            return (
                Results::default(),
                Some(tls::certificate_invalid(dial.address, &dial.server_name, dial.kind, fault)),
            );
        }
        CertificateVerdict::NotNeeded => Results::default(),
    };
    let accepted = [(dial.trust.clone(), dial.address)].into();
    (Results { accepted, ..row }, fragility::certificate_expiring(name, target, certificate))
}
