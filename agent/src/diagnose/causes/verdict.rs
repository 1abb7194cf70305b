//! What a rule concludes, and how that becomes a diagnosis.

use std::{fmt::Debug, panic::Location};

use crate::model::{Cause, Diagnosis, Evidence, Fix, Subject, fix};

#[derive(Clone, Debug)]
pub struct Verdict {
    pub cause: Cause,
    /// The fault, in a sentence that [`Self::about`] may go on from.
    statement: String,
    fix: Fix,
    pub evidence: Vec<Evidence>,
    /// Where in the source it was concluded.
    rule: &'static Location<'static>,
}

impl Verdict {
    #[track_caller]
    pub fn new(cause: Cause, statement: impl Into<String>, fix: impl Into<Fix>) -> Self {
        Self { cause, statement: statement.into(), fix: fix.into(), evidence: Vec::new(), rule: Location::caller() }
    }

    pub fn with(mut self, evidence: impl Into<Option<Evidence>>) -> Self {
        self.evidence.extend(evidence.into());
        self
    }

    /// Adds the error that it rests on. That must be safe to print.
    pub fn quoting(mut self, error: Option<&str>) -> Self {
        self.statement.extend(error.map(|error| format!(" ({error})")));
        self
    }

    /// Adds a sentence to its statement.
    pub fn saying_also(mut self, sentence: impl AsRef<str>) -> Self {
        self.statement = format!("{}. {}", self.statement, sentence.as_ref());
        self
    }

    /// Puts a step ahead of its fix.
    pub fn first(mut self, step: impl Into<Fix>) -> Self {
        self.fix = fix![step, ". ", self.fix];
        self
    }

    /// Puts other evidence ahead of its own.
    pub(super) fn after(mut self, evidence: Vec<Evidence>) -> Self {
        self.evidence.splice(0..0, evidence);
        self
    }

    /// Writes the rule that matched, and the facts that it was given, to the debug log.
    pub fn logged(self, facts: impl Debug) -> Self {
        tracing::debug!("verdict {} by the rule at {}: {}; facts: {facts:?}", self.cause, self.rule, self.statement);
        self
    }

    /// The summary is written here, once, from the statement and the evidence that belongs in it.
    pub fn about(self, subject: Subject) -> Diagnosis {
        let clause = |evidence: &Evidence| match evidence {
            Evidence::Change { what, ago_ms: ago @ ..1000 } => Some(format!("; {what} {ago} ms ago")),
            Evidence::Change { what, ago_ms } => Some(format!("; {what} {} s ago", ago_ms / 1000)),
            Evidence::OthersAnswer { backends } => {
                let node =
                    subject.names.backend_node.as_ref().map_or(String::new(), |node| format!(" or its node {node}"));
                Some(format!(". Other backends answer, {} for one, so look at this pod{node}", backends.first()?))
            }
            _ => None,
        };
        let summary = std::iter::once(self.statement).chain(self.evidence.iter().filter_map(clause)).collect();
        Diagnosis {
            cause: self.cause,
            timing: None,
            subject,
            summary,
            evidence: self.evidence,
            fix: self.fix,
            root_cause: None,
            unread: Vec::new(),
        }
    }
}
