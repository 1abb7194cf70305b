//! The text form of `bypass` and `restore`.

use super::{
    commands,
    terminal::{Palette, Tone, wrap},
    text::{self, Paragraph},
};
use crate::model::*;

fn change(ShownChange { configuration, kind, webhook, edit }: &ShownChange, is_undone: bool) -> String {
    let from_to = |old: &dyn ToString, new: &dyn ToString| {
        let (from, to) = if is_undone { (new, old) } else { (old, new) };
        format!("from {} to {}", from.to_string(), to.to_string())
    };
    let what = match edit {
        Edit::FailurePolicy { old, new } => from_to(old, new),
        Edit::TimeoutSeconds { old, new } => from_to(old, new),
        Edit::ObjectSelector { added, .. } if is_undone => format!("no longer asks for the label {}", added.key),
        Edit::ObjectSelector { added, .. } => format!("asks for the label {}, which no object has", added.key),
    };
    format!("{webhook}, in the {kind} configuration {configuration}: {edit} {what}")
}

fn listed_under(
    label: &'static str,
    lines: impl IntoIterator<Item = String>,
) -> impl Iterator<Item = (&'static str, Paragraph)> {
    lines
        .into_iter()
        .enumerate()
        .map(move |(index, line)| (if index == 0 { label } else { "" }, Paragraph::Prose(line)))
}

/// What is about to be done, for someone to agree to.
pub fn proposal(proposal: &Proposal, palette: Palette) -> String {
    let Proposal { cluster, reasons, changes, unenforced } = proposal;
    let mut lines = vec![("cluster", Paragraph::Prose(cluster.clone()))];
    lines.extend(listed_under("why", reasons.iter().cloned()));
    lines.extend(listed_under("change", changes.iter().map(|own| change(own, unenforced.is_none()))));
    lines.extend(listed_under("its cost", unenforced.clone()));
    text::lines(&lines, palette)
}

pub fn outcome(outcome: &ChangeOutcome, flags: &ClusterFlags, palette: Palette) -> String {
    let tone = if outcome.succeeded { Tone::Good } else { Tone::Bad };
    let mut lines = Vec::from_iter(listed_under("note", outcome.notes.iter().cloned()));
    lines.extend(outcome.next.iter().map(|command| ("later", Paragraph::Command(commands::command(command, flags)))));
    wrap("", "", &palette.paint(tone, format!("{}.", outcome.summary))) + &text::lines(&lines, palette)
}

pub fn json(outcome: &ChangeOutcome, cluster: &str, flags: &ClusterFlags) -> String {
    let ChangeOutcome { succeeded, summary, changes, unenforced, notes, next } = outcome;
    let restore = next.as_ref().map(|command| commands::command(command, flags));
    let document = serde_json::json!({
        "schema": SCHEMA, "cluster": cluster, "succeeded": succeeded, "summary": summary, "changes": changes,
        "unenforced": unenforced, "notes": notes, "restore": restore,
    });
    super::terminal::json(&document) + "\n"
}

/// With the members that a finding's `workaround` has.
pub fn script_json(Workaround { commands, undo, unenforced, .. }: &Workaround, flags: &ClusterFlags) -> String {
    let workaround = serde_json::json!({"command": commands::sequence(commands, flags), "undo": commands::each(undo, flags), "unenforced": unenforced});
    super::terminal::json(&serde_json::json!({"schema": SCHEMA, "workaround": workaround})) + "\n"
}

/// A script. Its undo is a comment, so that all of it can be given to a shell.
pub fn script(workaround: &Workaround, flags: &ClusterFlags) -> String {
    let lines = [
        format!("# {}.", workaround.unenforced),
        commands::sequence(&workaround.commands, flags),
        "# To undo it:".into(),
        format!("# {}", commands::each(&workaround.undo, flags)),
    ];
    lines.iter().map(|line| super::terminal::escape_controls(line) + "\n").collect()
}
