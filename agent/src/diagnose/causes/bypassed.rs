//! A webhook that someone has bypassed, and has not restored yet.

use super::{Definition, Rule, Verdict};
use crate::{diagnose::bypass, model::*};

pub const BYPASSED: Definition = Definition {
    hop: None,
    rule: Rule::Risk,
    meaning: "Someone has run `hookwatch bypass`, or a verdict's `workaround`, and the change is still in force. The webhook's \
              policy is not enforced as its owner has set it.",
    confirm: "Its configuration has annotations that begin with `hookwatch/bypass-`. They hold the old values and the time.",
    fix: "Mend the webhook, and run `hookwatch restore NAME`.",
};

/// `works` says that its calls are answered again.
pub fn risk(webhook: &Webhook, works: bool, now: WallTime) -> Option<Diagnosis> {
    let since = webhook.bypasses_in_force().map(|record| record.time).min()?;
    let name = &webhook.id.name;
    let edits =
        Vec::from_iter(webhook.bypasses_in_force().map(|record| BypassChange { webhook, edit: record.edit.clone() }));
    let state = if works { ". The webhook works again" } else { "" };
    let summary = format!(
        "{name} has been bypassed for {}, since {}. {}{state}",
        format_duration(now.since(since)),
        since.short(),
        bypass::unenforced(&edits)
    );
    let step = if works { "End the bypass: " } else { "Mend the webhook, and then end the bypass: " };
    let verdict = Verdict::new(Cause::Bypassed, summary, fix![step, Command::hookwatch("restore", name)]);
    Some(verdict.with(Evidence::Bypass { since, works_again: works }).about(Subject::of_webhook(webhook)))
}
