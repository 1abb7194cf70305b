//! The text form of `trace`.

use super::{
    terminal::{Palette, Tone, wrap},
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
        let (first, later) = (
            format!("  {}  ", palette.paint(tone, format!("{mark} {step:<11}"))),
            format!("  {}  ", palette.paint(Tone::Faint, format!("{:<13}", '│'))),
        );
        if details.is_empty() {
            out += &format!("  {}\n", palette.paint(tone, format!("{mark} {step}")));
        }
        for (index, detail) in details.iter().enumerate() {
            out += &wrap(
                if index == 0 { &first } else { &later },
                &format!("{later}  "),
                &palette.paint(Tone::Plain, detail),
            );
        }
    }
    for finding in &trace.findings {
        out += &text::verdict(None, finding, text::Detail::Brief, palette);
    }
    out
}
