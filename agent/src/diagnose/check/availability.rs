//! Aggregated APIs that the apiserver holds to be unavailable, however their handshakes went.

use crate::diagnose::{causes::availability, targets::Directory};
use crate::model::{Checklist, Egress, RatedFinding, Severity, Step};

/// Comes after the handshakes, since a fault that they have found is the more exact.
pub fn check(directory: &Directory, egress: Egress, list: &mut Checklist) {
    for target in &directory.targets {
        let Some(finding) = availability::finding(target, egress) else { continue };
        let is_its_error = |rated: &&mut RatedFinding| {
            let named = &rated.finding.subject.names.webhooks;
            rated.severity == Severity::Error && target.webhooks.iter().any(|own| named.contains(own))
        };
        match list.findings.iter_mut().find(is_its_error) {
            Some(rated) => rated.finding = availability::with_reason(rated.finding.clone(), target),
            None => list.find(&target.name, Step::Api, Severity::Error, finding),
        }
    }
}
