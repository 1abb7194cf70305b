//! When each target's certificates expire. The CAs come from its configuration, and the certificates that
//! its pods serve from the apiserver's own connections.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use super::{carrier::Carrier, known::Known, open_calls::EndedCall};
use crate::{
    diagnose::{causes::fragility, targets::Scope},
    model::{
        CallStage, CertificateDates, CertificateRole, CertificateVerdict, Diagnosis, Validity, WallTime, Webhook,
        WebhookAddress,
    },
};

/// For each server.
const MOST_BACKENDS: usize = 64;

/// A connection may outlive a certificate that lasts no longer than this, and so may show one that has been renewed.
const SHORT_LIVED: Duration = Duration::from_hours(14 * 24);

#[derive(Debug)]
struct Served {
    dates: CertificateDates,
    /// When a handshake was last seen to give it.
    shown: Option<WallTime>,
}

/// By the server, and by its pod where that is known.
#[derive(Debug, Default)]
pub struct Certificates(BTreeMap<WebhookAddress, BTreeMap<Option<SocketAddr>, Served>>);

impl Certificates {
    pub fn add(&mut self, call: &EndedCall, dates: CertificateDates, time: WallTime) {
        // A call through the aggregator is made on the apiserver's connection to itself.
        if let Some(server) = call.server.as_ref().filter(|_| call.route.carrier != Carrier::Aggregator) {
            let is_new = call.route.way.is_some_and(|way| matches!(way.stage, CallStage::Sent { is_new: true, .. }));
            self.note(server, call.backend, dates, is_new.then_some(time));
        }
    }

    /// `shown` is the time of the handshake, if that has just been made.
    pub fn note(
        &mut self,
        server: &WebhookAddress,
        backend: Option<SocketAddr>,
        dates: CertificateDates,
        shown: Option<WallTime>,
    ) {
        let backends = self.0.entry(server.clone()).or_default();
        if backends.len() >= MOST_BACKENDS && !backends.contains_key(&backend) {
            backends.clear();
        }
        if backend.is_some() {
            backends.remove(&None);
        }
        // An old connection keeps the certificate that it was made with.
        if shown.is_some() || backends.get(&backend).is_none_or(|known| known.dates.not_after < dates.not_after) {
            backends.insert(backend, Served { dates, shown });
        }
    }

    /// Forgets the servers that are neither `called` nor listed any more, and the pods that are gone.
    pub fn forget_gone(&mut self, called: &BTreeSet<&WebhookAddress>, scope: &Scope) {
        self.0.retain(|server, backends| {
            if let Some(target) = scope.directory.of_server(server).filter(|target| target.endpoints.is_some()) {
                backends
                    .retain(|backend, _| backend.is_none_or(|backend| target.addresses().any(|own| own == backend)));
            }
            called.contains(server) || scope.directory.of_server(server).is_some()
        });
    }

    fn first_served(&self, server: &WebhookAddress) -> Option<(Option<SocketAddr>, &Served)> {
        self.0
            .get(server)?
            .iter()
            .min_by_key(|(_, served)| served.dates.not_after)
            .map(|(backend, served)| (*backend, served))
    }

    /// A `caBundle` lasts as long as the last of its CAs that may have signed what is served.
    fn authority<'a>(&self, webhook: &'a Webhook) -> Option<&'a CertificateDates> {
        let issuer = self.first_served(&webhook.server).map(|(_, served)| &served.dates.authority);
        webhook.authorities.iter().max_by_key(|ca| (Some(&ca.authority) == issuer, ca.not_after))
    }

    /// For each server, the first of its CAs to expire.
    fn authorities<'a>(&self, scope: &'a Scope) -> BTreeMap<&'a WebhookAddress, &'a CertificateDates> {
        let own = scope.processes().flat_map(|process| &process.profile.own_webhooks).map(|own| &own.webhook);
        let mut first = BTreeMap::<_, &CertificateDates>::new();
        for webhook in scope.cluster.webhooks.iter().chain(own).filter(|webhook| webhook.served_by.is_none()) {
            if let Some(ca) = self.authority(webhook)
                && first.get(&webhook.server).is_none_or(|other| ca.not_after < other.not_after)
            {
                first.insert(&webhook.server, ca);
            }
        }
        first
    }

    pub fn expiries<'a>(
        &'a self,
        scope: &'a Scope,
    ) -> impl Iterator<Item = (&'a WebhookAddress, CertificateRole, WallTime)> {
        let served = self.0.keys().filter_map(|server| {
            Some((server, CertificateRole::Serving, self.first_served(server)?.1.dates.not_after))
        });
        self.authorities(scope)
            .into_iter()
            .map(|(server, ca)| (server, CertificateRole::Ca, ca.not_after))
            .chain(served)
    }

    /// At most one for each server.
    pub fn risks(&self, known: &Known) -> Vec<Diagnosis> {
        let risk = |server: &WebhookAddress, backend, dates: &CertificateDates, is_an_authoritys| {
            let validity = Validity { left: dates.left(known.time), whole: dates.whole(), is_an_authoritys };
            let target = known.scope.directory.of_server(server).map(AsRef::as_ref);
            let verdict =
                fragility::certificate_expiring(&server.name(), target, &CertificateVerdict::Valid(validity))?;
            Some((server.clone(), verdict.about(known.scope.subject_of(server, backend))))
        };
        let served = self.0.keys().filter_map(|server| {
            let (backend, served) = self.first_served(server)?;
            let was_due = |shown| served.dates.left(shown) < served.dates.whole() / 10;
            let is_still_served = served.dates.whole() > SHORT_LIVED || served.shown.is_some_and(was_due);
            risk(server, backend, &served.dates, false).filter(|_| is_still_served)
        });
        let authorities =
            self.authorities(&known.scope).into_iter().filter_map(|(server, ca)| risk(server, None, ca, true));
        BTreeMap::from_iter(served.chain(authorities)).into_values().collect()
    }
}
