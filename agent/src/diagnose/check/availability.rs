//! Aggregated APIs that the apiserver holds to be unavailable, however their handshakes went.

use super::{Fault, Results};
use crate::{
    diagnose::{causes::availability, targets::Directory},
    model::{Egress, Severity, Step},
};

/// Comes after the handshakes, since a fault that they have found is the more exact.
pub fn weigh(mut results: Results, directory: &Directory, egress: Egress) -> Results {
    for target in &directory.targets {
        let Some(diagnosis) = availability::diagnosis(target, egress) else { continue };
        let is_its_error =
            |it: &&mut Fault| it.severity == Severity::Error && target.webhooks.iter().any(|own| it.is_about(own));
        match results.faults.iter_mut().find(is_its_error) {
            Some(fault) => fault.diagnosis = availability::with_reason(fault.diagnosis.clone(), target),
            None => results += Results::fault(&target.name, Step::Api, Severity::Error, diagnosis),
        }
    }
    results
}
