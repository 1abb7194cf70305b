//! Whether the evidence of a verdict is gone, though no call has been made that would show it.

use super::{known::Known, paths::Paths, risks::ActiveRisks};
use crate::{
    diagnose::targets::Target,
    model::{Cause, Diagnosis, Evidence, Moment, Netns},
};

pub struct PresentFacts<'a> {
    pub known: &'a Known,
    pub paths: &'a Paths,
    pub risks: &'a ActiveRisks,
}

impl PresentFacts<'_> {
    /// `began` is the start of the call or the flow that failed.
    pub fn outdate(&self, netns: Netns, verdict: &Diagnosis, began: Moment) -> bool {
        let adviser = self.known.adviser(verdict.subject.process.as_ref());
        let target = adviser.as_ref().and_then(|adviser| adviser.target(verdict));
        self.way_is_back(netns, verdict, began)
            || target.is_some_and(|target| self.could_work(target) && self.has_changed(target, verdict, began))
    }

    fn way_is_back(&self, netns: Netns, verdict: &Diagnosis, began: Moment) -> bool {
        let addresses = Vec::from_iter([verdict.subject.ends.dst, verdict.subject.ends.backend].into_iter().flatten());
        // A pod's route that was lost to the default route breaks no path.
        let has_a_new_route = || {
            verdict.cause == Cause::NoRoute
                && verdict.far_end().is_some_and(|to| self.known.histories.has_new_route(netns, to.ip(), began))
        };
        let states = Vec::from_iter(addresses.iter().flat_map(|address| self.paths.leading_to(netns, *address)));
        states.iter().all(|path| path.broken.is_none())
            && (has_a_new_route()
                || states.iter().flat_map(|path| path.restored).any(|(cause, at)| cause == verdict.cause && at > began))
    }

    fn could_work(&self, target: &Target) -> bool {
        !target.stale && !target.is_unusable() && !self.risks.break_calls_to(&target.name)
    }

    fn has_changed(&self, target: &Target, verdict: &Diagnosis, began: Moment) -> bool {
        let has_lasting_pods = target.endpoints.is_some() && !target.has_only_terminating_endpoints();
        match verdict.cause {
            Cause::ServiceMissing => !target.cluster_ips.is_empty() || !target.resolved.is_empty() || has_lasting_pods,
            Cause::NoEndpoints => has_lasting_pods,
            Cause::StaleBackend => verdict.evidence.contains(&Evidence::JustLeft),
            Cause::CertificateInvalid if self.known.cluster_changes.of_bundle(&target.server) > Some(began) => true,
            cause => cause.is_the_servers_fault() && target.has_lost_the_pod_of(verdict),
        }
    }
}
