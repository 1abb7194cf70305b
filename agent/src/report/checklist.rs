//! The result of `check`, and its two forms.

use serde::Serialize;
use strum::Display;

use super::{
    terminal::{self, Palette, Tone},
    text,
};
use crate::model::{Details, SCHEMA};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Finding {
    pub severity: Severity,
    #[serde(flatten)]
    pub details: Details,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Outcome {
    Passed,
    Failed,
    Warning,
    Skipped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Step {
    Api,
    Configuration,
    Address,
    Route,
    Dns,
    Handshake,
}

#[derive(Debug, PartialEq, Serialize)]
struct Row {
    subject: String,
    check: Step,
    result: Outcome,
    detail: String,
}

#[derive(Debug, Serialize)]
pub struct Checklist {
    schema: u32,
    pub findings: Vec<Finding>,
    checks: Vec<Row>,
}

impl Default for Checklist {
    fn default() -> Self {
        Self { schema: SCHEMA, findings: Vec::new(), checks: Vec::new() }
    }
}

impl Checklist {
    pub fn note(&mut self, subject: impl ToString, check: Step, result: Outcome, detail: impl Into<String>) {
        let row = Row { subject: subject.to_string(), check, result, detail: detail.into() };
        if !self.checks.contains(&row) {
            self.checks.push(row);
        }
    }

    pub fn find(&mut self, subject: impl ToString, check: Step, severity: Severity, details: Details) {
        let place = details.dst.map_or(String::new(), |dst| format!("{dst}: "));
        let result = if severity == Severity::Error { Outcome::Failed } else { Outcome::Warning };
        self.note(subject, check, result, format!("{place}{}", details.cause()));
        let finding = Finding { severity, details };
        if !self.findings.contains(&finding) {
            self.findings.insert(self.findings.partition_point(|known| known.severity <= severity), finding);
        }
    }

    pub fn count(&self, severity: Severity) -> usize {
        self.findings.iter().filter(|finding| finding.severity == severity).count()
    }

    pub fn json(&self) -> String {
        terminal::json(self) + "\n"
    }

    pub fn text(&self, palette: Palette) -> String {
        let cells = |row: &Row| {
            let tone = match row.result {
                Outcome::Passed => Tone::Good,
                Outcome::Failed => Tone::Bad,
                Outcome::Warning => Tone::Warning,
                Outcome::Skipped => Tone::Faint,
            };
            vec![
                (Tone::Plain, row.subject.clone()),
                (Tone::Plain, row.check.to_string()),
                (tone, row.result.to_string()),
                (Tone::Plain, row.detail.clone()),
            ]
        };
        let mut out = palette
            .table(&["SUBJECT", "CHECK", "RESULT", "DETAIL"], &self.checks.iter().map(cells).collect::<Vec<_>>());
        for Finding { severity, details } in &self.findings {
            let severity =
                palette.paint(if *severity == Severity::Error { Tone::Bad } else { Tone::Warning }, severity);
            out += &format!(
                "\n{severity}  {}\n{}",
                text::headline(details, palette).join("  "),
                text::body(details, palette)
            );
        }
        let count = |wanted| self.checks.iter().filter(|row| row.result == wanted).count();
        out + &format!(
            "\nPassed: {}. Skipped: {}. Errors: {}. Warnings: {}.\n",
            count(Outcome::Passed),
            count(Outcome::Skipped),
            self.count(Severity::Error),
            self.count(Severity::Warning)
        )
    }
}
