//! What a responder needs besides the cause. Every finding is made here.

mod blocked;
mod way_out;

pub use self::blocked::some_of;
use super::{
    causes::breaks_calls,
    root_causes::{self, Background, called_pod},
};
use crate::{
    diagnose::targets::{Directory, Target},
    model::{Cause, Cluster, ClusterFlags, Diagnosis, DossierRequest, Finding, WallTime, WayOut, Webhook, WebhookName},
};

/// The cluster, as it is known at one time.
pub struct Adviser<'a> {
    pub cluster: &'a Cluster,
    pub directory: &'a Directory,
    pub time: WallTime,
    pub cluster_flags: &'a ClusterFlags,
}

impl Adviser<'_> {
    pub fn finding(&self, diagnosis: Diagnosis) -> Finding {
        // The other risks do not make calls fail by themselves.
        let may_break_calls = matches!(diagnosis.cause, Cause::ProxyIntercepts | Cause::FamilyMismatch);
        let blocks = breaks_calls(diagnosis.cause) || (may_break_calls && diagnosis.subject.names.target.is_some());
        let way_out = if blocks { way_out::way_out(&diagnosis, self) } else { WayOut::default() };
        Finding::new(diagnosis, way_out, self.cluster_flags.clone())
    }

    /// For a diagnosis of something that blocks no request.
    pub fn warning(&self, diagnosis: Diagnosis) -> Finding {
        Finding::new(diagnosis, WayOut::default(), self.cluster_flags.clone())
    }

    /// A diagnosis gets this once, when it is made, since its pod may be gone by the time that it is read.
    pub fn fit_to_pod(&self, diagnosis: Diagnosis) -> Diagnosis {
        match self.target(&diagnosis) {
            Some(target) => called_pod::fit(diagnosis, target, self.time),
            None => diagnosis,
        }
    }

    /// What is to be read to find a diagnosis's root cause. `master` is this host, if it is one.
    pub fn dossier_request(&self, diagnosis: &Diagnosis, master: Option<&str>) -> Option<DossierRequest> {
        root_causes::request(diagnosis, self.target(diagnosis)?, self.cluster, master)
    }

    pub fn with_root_cause(&self, diagnosis: Diagnosis, background: &Background) -> Diagnosis {
        match self.target(&diagnosis) {
            Some(target) => root_causes::explain(diagnosis, target, self.cluster, background),
            None => diagnosis,
        }
    }

    /// The one that a diagnosis is about, unless it is about several.
    pub fn target(&self, diagnosis: &Diagnosis) -> Option<&Target> {
        let names = &diagnosis.subject.names;
        let webhook = self.listed(names.webhooks.first()?, diagnosis).next()?;
        let is_about_one = names.target.is_some() || names.webhooks.len() == 1;
        self.directory.of_server(self.cluster.server_of(webhook)).filter(|_| is_about_one).map(AsRef::as_ref)
    }

    /// The cluster's entries for a webhook that a diagnosis names. A call may not show its configuration.
    pub fn listed<'a>(&'a self, name: &WebhookName, diagnosis: &Diagnosis) -> impl Iterator<Item = &'a Webhook> {
        let service = diagnosis.subject.names.service.as_ref().filter(|_| name.configuration.is_none());
        let is_it = move |webhook: &&Webhook| {
            webhook.id.is(name)
                && service.is_none_or(|service| self.cluster.server_of(webhook).service() == Some(service))
        };
        self.directory.webhooks_named(&name.name, self.cluster).filter(is_it)
    }
}
