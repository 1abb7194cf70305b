//! The text form of `check`.

use super::{
    terminal::{Palette, Tone},
    text,
};
use crate::model::{Checklist, ChecklistRow, RatedFinding, Severity, StepResult};

pub fn text(list: &Checklist, palette: Palette) -> String {
    let cells = |row: &ChecklistRow| {
        let tone = match row.result {
            StepResult::Passed => Tone::Good,
            StepResult::Failed => Tone::Bad,
            StepResult::Warning => Tone::Warning,
            StepResult::Skipped => Tone::Faint,
        };
        vec![
            (Tone::Plain, row.subject.clone()),
            (Tone::Plain, row.check.to_string()),
            (tone, row.result.to_string()),
            (Tone::Plain, row.detail.clone()),
        ]
    };
    let mut out =
        palette.table(&["SUBJECT", "CHECK", "RESULT", "DETAIL"], &list.checks.iter().map(cells).collect::<Vec<_>>());
    for RatedFinding { severity, finding } in &list.findings {
        let severity = palette.paint(if *severity == Severity::Error { Tone::Bad } else { Tone::Warning }, severity);
        out += &format!(
            "\n{severity}  {}\n{}",
            text::headline(finding.cause, &finding.subject, palette).join("  "),
            text::body(finding, palette)
        );
    }
    let count = |wanted| list.checks.iter().filter(|row| row.result == wanted).count();
    out + &format!(
        "\nPassed: {}. Skipped: {}. Errors: {}. Warnings: {}.\n",
        count(StepResult::Passed),
        count(StepResult::Skipped),
        list.count(Severity::Error),
        list.count(Severity::Warning)
    )
}
