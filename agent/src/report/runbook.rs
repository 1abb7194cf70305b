//! The causes' pages, for the terminal and as `docs/causes.md`.

use strum::VariantArray;

use super::terminal::{Palette, Tone, wrap};
use crate::{diagnose::causes::definition, model::Cause};

pub fn explain(cause: Cause, palette: Palette) -> String {
    let page = definition(cause);
    let sections = [("What it means", page.meaning), ("How to confirm it", page.confirm), ("How to fix it", page.fix)];
    let sections =
        sections.map(|(title, text)| format!("\n{}\n{}", palette.paint(Tone::Strong, title), wrap("  ", "  ", text)));
    format!("{}\n{}", palette.paint(Tone::Bad, cause), sections.concat())
}

/// Each cause with the first sentence of its meaning.
pub fn index(palette: Palette) -> String {
    let first = |cause| definition(cause).meaning.split_inclusive(". ").next().unwrap_or_default().trim().to_owned();
    let rows: Vec<_> = Cause::VARIANTS
        .iter()
        .map(|&cause| vec![(Tone::Strong, cause.to_string()), (Tone::Plain, first(cause))])
        .collect();
    palette.table(&["CAUSE", "MEANING"], &rows)
}

pub fn markdown() -> String {
    let sections = Cause::VARIANTS.iter().map(|&cause| {
        let page = definition(cause);
        format!("\n## {cause}\n\n{}\n\n**Confirm.** {}\n\n**Fix.** {}\n", page.meaning, page.confirm, page.fix)
    });
    let head = "# Causes\n\n<!-- Made by `cargo xtask generate` from agent/src/diagnose. Edit the source. -->\n\n\
                The runbook, in the order of a packet's way. `hookwatch explain CAUSE` prints the same text.\n";
    std::iter::once(head.to_owned()).chain(sections).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_runbook_is_current() {
        let committed = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/causes.md")).unwrap();
        assert!(committed == super::markdown(), "docs/causes.md is stale: run `cargo xtask generate`");
    }
}
