//! The errors that are certain while other tests are still under way.

use std::{cell::RefCell, collections::BTreeSet};

use super::Results;
use crate::model::{Cause, Diagnosis, Ignored, Severity, WebhookName};

/// A later test may withdraw one of these, narrow it to fewer webhooks, or find its real cause.
const PROVISIONAL: [Cause; 3] = [Cause::TlsFailed, Cause::CertificateInvalid, Cause::Unknown];

pub struct EarlyErrors<'a> {
    ignored: &'a [Ignored],
    /// It may be given the same error more than once.
    announce: &'a dyn Fn(Diagnosis),
    failing: RefCell<BTreeSet<WebhookName>>,
}

impl<'a> EarlyErrors<'a> {
    pub fn new(ignored: &'a [Ignored], announce: &'a dyn Fn(Diagnosis)) -> Self {
        Self { ignored, announce, failing: RefCell::default() }
    }

    pub fn unannounced() -> Self {
        Self::new(&[], &drop)
    }

    pub fn note(&self, results: &Results) {
        let errors = results.faults.iter().filter(|fault| fault.severity == Severity::Error);
        for diagnosis in errors.map(|fault| &fault.diagnosis).filter(|it| !PROVISIONAL.contains(&it.cause)) {
            self.failing.borrow_mut().extend(diagnosis.subject.names.webhooks.iter().cloned());
            if let Some(left) = self.ignored.iter().try_fold(diagnosis.clone(), |left, ignored| ignored.leaves(left)) {
                (self.announce)(left);
            }
        }
    }

    pub fn has_one_for(&self, webhook: &WebhookName) -> bool {
        self.failing.borrow().contains(webhook)
    }
}
