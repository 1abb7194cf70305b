//! What a rule concludes, and how that becomes a finding.

use super::Case;
use crate::{
    diagnose::memory::{History, touches},
    model::{Cause, Evidence, Finding, Moment, Subject},
};

#[derive(Clone, Debug)]
pub struct Verdict {
    pub cause: Cause,
    /// The fault, in a sentence that [`Self::about`] may go on from.
    statement: String,
    fix: String,
    pub evidence: Vec<Evidence>,
}

impl Verdict {
    pub fn new(cause: Cause, statement: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { cause, statement: statement.into(), fix: fix.into(), evidence: Vec::new() }
    }

    pub fn with(mut self, evidence: impl Into<Option<Evidence>>) -> Self {
        self.evidence.extend(evidence.into());
        self
    }

    /// Puts other evidence ahead of its own.
    pub(super) fn after(mut self, evidence: Vec<Evidence>) -> Self {
        self.evidence.splice(0..0, evidence);
        self
    }

    /// Adds the change to the network that explains it, if there is one.
    pub fn with_change(self, case: &Case, history: &History, now: Moment) -> Self {
        let trigger = super::definition(self.cause).trigger;
        let is_on_the_path = |change| touches(change, case.asked.ip()) || touches(change, case.far_end().ip());
        let change = history
            .recent(now)
            .find(|(change, ago)| is_on_the_path(change) && trigger.fits(change, *ago, &self.evidence));
        self.with(
            change.map(|(change, ago)| Evidence::Change { what: change.to_string(), ago_ms: ago.as_millis() as u64 }),
        )
    }

    /// The summary is written here, once, from the statement and the evidence that belongs in it.
    pub fn about(self, subject: Subject) -> Finding {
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
        Finding { cause: self.cause, timing: None, subject, summary, evidence: self.evidence, fix: self.fix }
    }
}
