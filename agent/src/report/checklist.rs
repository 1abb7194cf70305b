//! The text form of `check`.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    terminal::{Palette, Tone, escape_controls, wrap},
    text,
    text::Detail,
};
use crate::model::{Checklist, ChecklistRow, Diagnosis, Place, RatedFinding, SCHEMA, Severity, StepResult, Via};

pub fn text(list: &Checklist, detail: Detail, palette: Palette) -> String {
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
    let mut out = match detail {
        Detail::All => {
            palette.table(&["SUBJECT", "CHECK", "RESULT", "DETAIL"], &list.checks.iter().map(cells).collect::<Vec<_>>())
        }
        Detail::Brief => String::new(),
    };
    // While calls fail, the risks get one line each, so that they do not bury the errors.
    let is_brief = detail == Detail::Brief && list.count(Severity::Error) > 0;
    let (risks, whole): (Vec<_>, Vec<_>) = list.findings.iter().partition(|it| {
        is_brief
            && it.severity == Severity::Warning
            && it.finding.cause != crate::model::Cause::Bypassed
            && !crate::diagnose::causes::breaks_calls(it.finding.cause)
    });
    let rating =
        |severity| palette.paint(if severity == Severity::Error { Tone::Bad } else { Tone::Warning }, severity);
    out.extend(whole.iter().map(|it| {
        let place =
            it.place.iter().map(|Place { file, line }| text::labelled("file", &format!("{file}:{line}"), palette));
        text::verdict(Some(rating(it.severity)), &it.finding, detail, palette) + &String::from_iter(place)
    }));
    let mut rest =
        String::from_iter(risks.iter().map(|it| text::brief_verdict(rating(it.severity), &it.finding, palette)));
    rest.extend((detail == Detail::Brief).then(|| untested(list, palette)));
    out.extend((!rest.is_empty()).then(|| format!("\n{rest}")));
    let count = |wanted| list.checks.iter().filter(|row| row.result == wanted).count();
    let way = if list.via == Via::Host { "from this host" } else { "through the apiserver" };
    let (passed, skipped, errors, warnings) = (
        count(StepResult::Passed),
        count(StepResult::Skipped),
        list.count(Severity::Error),
        list.count(Severity::Warning),
    );
    out +=
        &format!("\nChecked {way}.\nPassed: {passed}. Skipped: {skipped}. Errors: {errors}. Warnings: {warnings}.\n");
    if list.untested > 0 {
        out += &format!("Webhooks that went untested: {}.\n", list.untested);
    }
    if list.ignored > 0 {
        out += &format!("Findings left out by --ignore: {}.\n", list.ignored);
    }
    out.split_off(usize::from(out.starts_with('\n')))
}

/// An error that is known before the other tests have ended.
pub fn found_so_far(Diagnosis { cause, summary, subject, .. }: &Diagnosis) -> String {
    let target = subject.names.target.as_ref().map_or(String::new(), |target| format!(" at {target}"));
    escape_controls(&format!("found so far: {cause}{target}: {summary}"))
}

/// What `--wait` is waiting for: the gravest finding, in one line.
pub fn awaited(list: &Checklist) -> String {
    let line = |first: &RatedFinding| {
        let others = list.count(first.severity) - 1;
        let more = if others > 0 { format!(" (and {others} more)") } else { String::new() };
        format!("hookwatch: waiting: {}\n", escape_controls(&(first.finding.in_one_line() + &more)))
    };
    list.findings.first().map(line).unwrap_or_default()
}

/// One line for each reason.
fn untested(list: &Checklist, palette: Palette) -> String {
    let mut reasons = BTreeMap::<_, BTreeSet<_>>::new();
    for row in list.checks.iter().filter(|row| row.result == StepResult::Skipped) {
        reasons.entry((row.check.to_string(), &row.detail)).or_default().insert(&row.subject);
    }
    let line = |((check, why), subjects): ((String, &String), BTreeSet<&String>)| {
        let more = if subjects.len() > 1 { format!(" and {} more", subjects.len() - 1) } else { String::new() };
        let what = format!("{check} of {}{more}: {why}", subjects.first().map_or("", |first| first));
        wrap(&(palette.paint(Tone::Faint, "not tested") + "  "), &" ".repeat(12), &palette.paint(Tone::Plain, what))
    };
    reasons.into_iter().map(line).collect()
}

#[derive(serde::Serialize)]
pub struct CheckedCluster {
    pub context: String,
    #[serde(flatten)]
    pub list: Checklist,
}

pub fn json_of_clusters(clusters: &[CheckedCluster]) -> String {
    #[derive(serde::Serialize)]
    struct Document<'a> {
        schema: u32,
        clusters: &'a [CheckedCluster],
    }
    super::terminal::json(&Document { schema: SCHEMA, clusters }) + "\n"
}

/// The findings of each cluster that has any, and then one row for each.
pub fn text_of_clusters(clusters: &[CheckedCluster], detail: Detail, palette: Palette) -> String {
    let section = |CheckedCluster { context, list }: &CheckedCluster| {
        format!(
            "{}{}\n",
            wrap("", "", &palette.paint(Tone::Strong, format!("Context {context}"))),
            text(list, detail, palette)
        )
    };
    let row = |CheckedCluster { context, list }: &CheckedCluster| {
        let count = |count: usize, tone| (if count > 0 { tone } else { Tone::Plain }, count.to_string());
        vec![
            (Tone::Plain, context.clone()),
            count(list.count(Severity::Error), Tone::Bad),
            count(list.count(Severity::Warning), Tone::Warning),
            count(list.untested, Tone::Warning),
        ]
    };
    let shown = clusters.iter().filter(|cluster| detail == Detail::All || !cluster.list.findings.is_empty());
    String::from_iter(shown.map(section))
        + &palette.table(&["CONTEXT", "ERRORS", "WARNINGS", "UNTESTED"], &Vec::from_iter(clusters.iter().map(row)))
}
