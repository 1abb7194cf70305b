//! What a responder needs besides the cause. Every finding passes through here before anyone reads it.

mod blocked;
mod failing_pod;
mod patch;
mod workaround;

use super::causes::breaks_calls;
use crate::{
    diagnose::targets::{Directory, Target},
    model::{Cause, Cluster, Finding, WallTime, Webhook, WebhookName},
};

/// The cluster, as it is known at one time.
pub struct Adviser<'a> {
    pub cluster: &'a Cluster,
    pub directory: &'a Directory,
    pub time: WallTime,
}

impl Adviser<'_> {
    pub fn advise(&self, finding: &mut Finding) {
        self.fit_to_pod(finding);
        // The other risks do not make calls fail by themselves.
        if breaks_calls(finding.cause)
            || matches!(finding.cause, Cause::ProxyIntercepts | Cause::FamilyMismatch)
                && finding.subject.names.target.is_some()
        {
            finding.way_out = workaround::way_out(finding, self);
        }
    }

    /// A verdict that is kept gets this when it is made, since its pod may be gone by the time that it is read.
    pub fn fit_to_pod(&self, finding: &mut Finding) {
        if !std::mem::replace(&mut finding.is_fitted_to_pod, true)
            && let Some(target) = self.target(finding)
        {
            failing_pod::fit(finding, target, self.time);
        }
    }

    /// The one that a finding is about, unless it is about several.
    pub fn target(&self, finding: &Finding) -> Option<&Target> {
        let names = &finding.subject.names;
        let webhook = self.listed(names.webhooks.first()?, finding).next()?;
        let is_about_one = names.target.is_some() || names.webhooks.len() == 1;
        self.directory.of_server(self.cluster.server_of(webhook)).filter(|_| is_about_one).map(AsRef::as_ref)
    }

    /// The cluster's entries for a webhook that a finding names. A call may not show its configuration.
    fn listed<'a>(&'a self, name: &WebhookName, finding: &Finding) -> impl Iterator<Item = &'a Webhook> {
        let service = finding.subject.names.service.as_ref().filter(|_| name.configuration.is_none());
        let is_it = move |webhook: &&Webhook| {
            webhook.id.is(name)
                && service.is_none_or(|service| self.cluster.server_of(webhook).service() == Some(service))
        };
        self.directory.webhooks_named(&name.name, self.cluster).filter(is_it)
    }
}
