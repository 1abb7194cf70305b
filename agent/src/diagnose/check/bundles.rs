//! What a `caBundle` alone shows, for a webhook that no handshake has judged.

use base64::prelude::*;

use super::Results;
use crate::{diagnose::causes::tls, model::*};

pub fn check(cluster: &Cluster, earlier: &Results, now: WallTime) -> Results {
    let has_an_error = earlier.test_for_errors();
    let check = |webhook: &Webhook| {
        let Trust::Bundle(bundle) = &webhook.trust else { return None };
        let name = &webhook.id.name;
        let verdict = if BASE64_STANDARD.decode(bundle.replace(['\n', '\r'], "")).is_err() {
            tls::bundle_is_not_base64(name)
        } else if webhook.authorities.is_empty() {
            // A chart may ship one that is empty, for a Job or an injector to fill in.
            let why = "its caBundle holds no certificate yet";
            return Some(Results::skipped(name, Step::Configuration, why)).filter(|_| webhook.uid.is_none());
        } else {
            let last_day = webhook.authorities.iter().map(|authority| authority.not_after).max();
            tls::bundle_has_expired(name, last_day.filter(|time| *time < now)?)
        };
        let is_judged = has_an_error(&webhook.id) || earlier.accepted.iter().any(|(trust, _)| *trust == webhook.trust);
        (!is_judged).then(|| {
            Results::fault(name, Step::Certificate, Severity::Error, verdict.about(Subject::of_webhook(webhook)))
        })
    };
    cluster.webhooks.iter().filter_map(check).sum()
}
