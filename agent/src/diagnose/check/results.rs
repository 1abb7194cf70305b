//! What a check returns. The results of several are added up.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter::Sum,
    net::SocketAddr,
    ops::AddAssign,
};

use crate::model::{
    Cause, CertificateDates, ChecklistRow, Diagnosis, Severity, Step, StepResult, Trust, Webhook, WebhookAddress,
    WebhookName,
};

#[derive(Clone, Debug)]
pub struct Fault {
    pub severity: Severity,
    pub diagnosis: Diagnosis,
}

impl Fault {
    /// Some faults are only warnings until calls are seen to fail.
    pub fn may_fail_calls(&self) -> bool {
        use Cause::*;
        self.severity == Severity::Error
            || matches!(self.diagnosis.cause, SlowResponse | NoEndpoints | ServiceUnusable | ProxyIntercepts)
    }

    pub fn is_about(&self, webhook: &WebhookName) -> bool {
        self.diagnosis.subject.names.webhooks.iter().any(|named| named.is(webhook))
    }
}

/// What a test has shown of a target, besides its faults.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Observation {
    /// The apiserver reaches one of its pods.
    Reached,
    /// A test should have worked, and gave no result.
    InDoubt,
    /// The kernel did not tell the way to it.
    HostUnreadable,
    /// Its failed handshake may lack only a client certificate, which the apiserver may have.
    MayWantACertificate,
    /// Each with the reason.
    WayNotTested(String),
    CertificateNotTested(String),
}

#[derive(Debug, Default)]
pub struct Results {
    /// These are for people, and nothing is concluded from them.
    pub rows: Vec<ChecklistRow>,
    pub faults: Vec<Fault>,
    /// Each with its target's name.
    pub observations: BTreeSet<(String, Observation)>,
    /// Each `caBundle` with the addresses whose certificate it has accepted.
    pub accepted: BTreeSet<(Trust, SocketAddr)>,
    /// The addresses that the apiserver does not reach. A port-forward may.
    pub cut_off: BTreeSet<SocketAddr>,
    /// The certificate that each server has shown at each of its addresses.
    pub served: Vec<(WebhookAddress, SocketAddr, CertificateDates)>,
}

impl Results {
    fn row(subject: impl ToString, check: Step, result: StepResult, detail: String, cause: Option<Cause>) -> Self {
        Self {
            rows: vec![ChecklistRow { subject: subject.to_string(), check, result, detail, cause }],
            ..Self::default()
        }
    }

    pub fn passed(subject: impl ToString, check: Step, detail: impl Into<String>) -> Self {
        Self::row(subject, check, StepResult::Passed, detail.into(), None)
    }

    pub fn skipped(subject: impl ToString, check: Step, why: impl Into<String>) -> Self {
        let (subject, why) = (subject.to_string(), why.into());
        let row = Self::row(&subject, check, StepResult::Skipped, why.clone(), None);
        match check {
            Step::Handshake => row.showing(subject, Observation::WayNotTested(why)),
            Step::Certificate => row.showing(subject, Observation::CertificateNotTested(why)),
            _ => row,
        }
    }

    /// The row of a fault, at one address or at none.
    pub fn row_of_fault(
        subject: impl ToString,
        check: Step,
        severity: Severity,
        at: Option<SocketAddr>,
        cause: Cause,
    ) -> Self {
        let detail = at.map_or(cause.to_string(), |address| format!("{address}: {cause}"));
        let result = if severity == Severity::Error { StepResult::Failed } else { StepResult::Warning };
        Self::row(subject, check, result, detail, Some(cause))
    }

    pub fn fault(subject: impl ToString, check: Step, severity: Severity, diagnosis: Diagnosis) -> Self {
        let row = Self::row_of_fault(subject, check, severity, diagnosis.subject.ends.dst, diagnosis.cause);
        Self { faults: vec![Fault { severity, diagnosis }], ..row }
    }

    /// Adds results, and drops the earlier faults that they repeat.
    pub fn replace_with(&mut self, newer: Self) {
        let keys = BTreeSet::from_iter(newer.faults.iter().map(|fault| fault.diagnosis.key()));
        let rows = BTreeSet::from_iter(newer.rows.iter().filter_map(|row| Some((&row.subject, row.cause?))));
        self.faults.retain(|fault| !keys.contains(&fault.diagnosis.key()));
        self.rows.retain(|row| row.cause.is_none_or(|cause| !rows.contains(&(&row.subject, cause))));
        *self += newer;
    }

    pub fn showing(mut self, target: impl ToString, observation: Observation) -> Self {
        self.observations.insert((target.to_string(), observation));
        self
    }

    pub fn show(&self, target: &str, observation: Observation) -> bool {
        self.observations.contains(&(target.into(), observation))
    }

    pub fn have_an_error_for(&self, webhook: &WebhookName) -> bool {
        self.faults.iter().any(|fault| fault.severity == Severity::Error && fault.is_about(webhook))
    }

    /// The same question, for those who ask it of every webhook. There may be tens of thousands.
    pub fn test_for_errors(&self) -> impl Fn(&WebhookName) -> bool {
        let mut by_name = BTreeMap::<&str, Vec<&WebhookName>>::new();
        let errors = self.faults.iter().filter(|fault| fault.severity == Severity::Error);
        for webhook in errors.flat_map(|fault| &fault.diagnosis.subject.names.webhooks) {
            by_name.entry(&webhook.name).or_default().push(webhook);
        }
        move |webhook| by_name.get(&*webhook.name).is_some_and(|namesakes| namesakes.iter().any(|it| it.is(webhook)))
    }

    /// Whether its calls or a handshake with it have passed.
    pub fn have_tested(&self, webhook: &Webhook) -> bool {
        let target = webhook.server.name();
        let is_a_test = |row: &&ChecklistRow| row.result == StepResult::Passed && row.check.reaches_the_webhook();
        self.rows.iter().filter(is_a_test).any(|row| row.subject == target || row.subject == webhook.id.name)
    }

    pub fn works(&self, address: SocketAddr) -> bool {
        !self.cut_off.contains(&address) && self.accepted.iter().any(|(_, accepted)| *accepted == address)
    }
}

impl AddAssign for Results {
    fn add_assign(&mut self, more: Self) {
        self.rows.extend(more.rows);
        self.faults.extend(more.faults);
        self.observations.extend(more.observations);
        self.accepted.extend(more.accepted);
        self.cut_off.extend(more.cut_off);
        self.served.extend(more.served);
    }
}

impl Sum for Results {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut all = Self::default();
        parts.for_each(|part| all += part);
        all
    }
}
