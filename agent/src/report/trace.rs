//! The text form of `trace`.

use super::{
    terminal::{Palette, Tone},
    text,
};
use crate::model::{StepResult, Trace, TraceStep};

pub fn text(trace: &Trace, palette: Palette) -> String {
    let mut out = palette.paint(Tone::Strong, &trace.target) + "\n";
    for TraceStep { step, result, details } in &trace.steps {
        let (tone, mark) = match result {
            StepResult::Passed => (Tone::Good, '✓'),
            StepResult::Failed | StepResult::Warning => (Tone::Bad, '✗'),
            StepResult::Skipped => (Tone::Faint, '·'),
        };
        let first = format!(
            "  {}  {}",
            palette.paint(tone, format!("{mark} {step:<11}")),
            palette.paint(Tone::Plain, details.first().map_or("", String::as_str))
        );
        out += &format!("{}\n", first.trim_end());
        for detail in details.iter().skip(1) {
            out += &format!(
                "  {}  {}\n",
                palette.paint(Tone::Faint, format!("{:<13}", '│')),
                palette.paint(Tone::Plain, detail)
            );
        }
    }
    for finding in &trace.findings {
        out += &format!(
            "\n{}\n{}",
            text::headline(finding.cause, &finding.subject, palette).join("  "),
            text::body(finding, palette)
        );
    }
    out
}
