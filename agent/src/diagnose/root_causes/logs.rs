//! Finding the one line of a log that says what is wrong.

use std::{collections::BTreeSet, time::Duration};

use super::{
    case::Case,
    explanation::{Explanation, quotation},
    pods,
    rollout::Rollout,
};
use crate::model::*;

/// The clocks of the node and of this host may differ by this much.
const SLACK: Duration = Duration::from_secs(30);
/// Where the outage's start is not known, only the lines of so long count.
const LATELY: Duration = Duration::from_mins(5);

/// How much a line says, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Weight {
    /// It has no level, and speaks of a failure.
    Complaint,
    Error,
    Fatal,
    Panic,
    /// A program says this first, and then prints its usage, in which many words stand.
    BadArgument,
}

fn weight(line: &OutsideText) -> Option<Weight> {
    let (raw, lower) = (line.unmasked(), line.unmasked().to_lowercase());
    let has = |signs: &[&str]| signs.iter().any(|sign| lower.contains(sign));
    // klog begins a line with a letter for its level, and the date.
    let has_klog_level = |level| {
        raw.strip_prefix(level).is_some_and(|rest| rest.bytes().take(4).filter(u8::is_ascii_digit).count() == 4)
    };
    let has_level = |level: &str| {
        has(&[
            &format!("level={level}"),
            &format!("\"level\":\"{level}\""),
            &format!("\"severity\":\"{level}\""),
            &format!("\t{level}\t"),
            &format!("[{level}]"),
        ])
    };
    let is_an_exception = raw
        .split(": ")
        .next()
        .is_some_and(|name| !name.contains(' ') && (name.ends_with("Error") || name.ends_with("Exception")));
    // Every probe and port scan leaves such a line on a healthy webhook.
    let is_noise = has(&["tls handshake error"])
        && has(&["eof", "connection reset", "broken pipe", "http request to an https server"]);
    Some(match () {
        () if raw.starts_with([' ', '\t']) || is_noise => return None,
        () if has(&[
            "flag provided but not defined",
            "unknown flag",
            "unknown shorthand flag",
            "unrecognized argument",
            "unrecognized option",
        ]) =>
        {
            Weight::BadArgument
        }
        () if has(&["panic serving", "observed a panic", "panicked at"])
            || raw.starts_with("panic: ")
            || raw.starts_with("fatal error: ") =>
        {
            Weight::Panic
        }
        () if has_klog_level('F') || has_level("fatal") || raw.starts_with("Error: ") || is_an_exception => {
            Weight::Fatal
        }
        () if has_klog_level('E') || has_level("error") || raw.contains("ERROR") => Weight::Error,
        () if has_level("debug") || has_level("info") => return None,
        () if has(&[
            "error",
            "failed",
            "cannot ",
            "unable to",
            "forbidden",
            "denied",
            "no such file",
            "timed out",
            "refused",
        ]) =>
        {
            Weight::Complaint
        }
        () => return None,
    })
}

fn fact(log: &Log, line: &LogLine) -> Option<Fact> {
    quotation(format!("Log of pod {}", log.pod), &line.text, line.time)
}

/// For a container that has exited. A line that says nothing of a failure is quoted only if it is the last one.
pub fn last_words(case: &Case, pod: &PodObject, container: &str) -> Option<Fact> {
    let log = case.dossier.logs.items().iter().find(|log| log.pod == pod.name() && log.container == container)?;
    let lines = log.lines.iter().filter(|line| !line.text.is_empty());
    // The first panic is the cause of those that follow it, and otherwise the last complaint is the one that it died of.
    let rank = |(index, line): &(usize, &LogLine)| {
        let weight = weight(&line.text);
        (weight, if weight >= Some(Weight::Panic) { usize::MAX - index } else { *index })
    };
    fact(log, lines.enumerate().max_by_key(rank)?.1)
}

/// For a pod that runs. What it was logging long before the outage explains nothing.
fn weightiest<'a>(case: &Case<'a>, pod: &PodObject) -> Option<(Weight, &'a Log, &'a LogLine)> {
    let is_ready = pod.status.holds("Ready").is_some();
    let since = case.background.began.map_or(case.background.now - LATELY, |began| began - SLACK);
    let is_old = |line: &LogLine| is_ready && line.time.is_some_and(|time| time < since);
    let shape = |line: &LogLine| line.text.unmasked().replace(|letter: char| letter.is_ascii_hexdigit(), "");
    let of_log = |log: &'a Log| {
        let is_usual = |line: &&LogLine| is_old(line) && case.background.began.is_some();
        let usual = BTreeSet::from_iter(log.lines.iter().filter(is_usual).map(shape));
        let new = log.lines.iter().filter(|line| !is_old(line) && !usual.contains(&shape(line)));
        new.filter_map(|line| Some((weight(&line.text)?, log, line))).max_by_key(|(weight, ..)| *weight)
    };
    let logs = case.dossier.logs.items().iter().filter(|log| log.pod == pod.name());
    logs.filter_map(of_log).max_by_key(|(weight, log, line)| (*weight, line.time, &log.container))
}

pub fn telling_line(case: &Case, pod: &PodObject) -> Option<Fact> {
    weightiest(case, pod).and_then(|(_, log, line)| fact(log, line))
}

/// `net/http` recovers from a panic and closes the connection. The pod stays ready, and has no previous log.
pub fn panic(case: &Case) -> Option<Explanation> {
    if !matches!(case.cause(), Cause::Reset | Cause::BadResponse | Cause::Unknown | Cause::ApiUnavailable) {
        return None;
    }
    let has_panicked = |pod| Some((pod, weightiest(case, pod).filter(|(weight, ..)| *weight == Weight::Panic)?));
    let (pod, (_, log, line)) = case.suspect_pods().into_iter().find_map(has_panicked)?;
    Some(match Rollout::of_pod(case, pod, |_| true) {
        Some(rollout) => rollout.blamed_for(case, RootRule::Panic, "its handler panics", [fact(log, line)]),
        None => Explanation::stated(
            RootRule::Panic,
            format!("The handler of {} panics, and its pod stays ready", pods::owner(case, pod)),
        )
        .citing(fact(log, line))
        .fixed_by(fix![
            "Mend that fault, or run a release that lacks it. The stack follows that line in: ",
            case.kubectl("logs").arg(pod.name())
        ]),
    })
}

/// From `… is forbidden: User "system:serviceaccount:ns:name" cannot list resource "pods" in API group "" …`.
pub fn permission_missing(case: &Case, line: &Fact) -> Option<Explanation> {
    let text = line.text.replace('\\', "");
    let word_after = |words: &str, end: char| text.split_once(words)?.1.split(end).next();
    let account = word_after("User \"system:serviceaccount:", '"')?;
    let (verb, resource, group) =
        (word_after("\" cannot ", ' ')?, word_after(" resource \"", '"')?, word_after("API group \"", '"')?);
    let is_a_name = |word: &&str| word.chars().all(|it| it.is_ascii_alphanumeric() || "-.:/".contains(it));
    if ![account, verb, resource, group].iter().all(is_a_name) {
        return None;
    }
    let resource = if group.is_empty() { resource.into() } else { format!("{resource}.{group}") };
    let summary = format!("Its ServiceAccount {} may not {verb} {resource}", account.replace(':', "/"));
    let rights = case.kubectl("auth can-i --list").arg(format!("--as=system:serviceaccount:{account}"));
    let fix = fix!["Put its roles and their bindings back, as its chart has them. What it may do now: ", rights];
    Some(Explanation::stated(RootRule::PermissionMissing, summary).citing([line.clone()]).fixed_by(fix))
}

/// For a pod that is ready, and answers badly.
pub fn errors(case: &Case) -> Option<Explanation> {
    let (pod, line) = case.suspect_pods().into_iter().find_map(|pod| Some((pod, telling_line(case, pod)?)))?;
    let is_of_the_outage = case.background.began.is_some() && case.cause() != Cause::Unknown;
    let certainty = if is_of_the_outage { Certainty::Correlated } else { Certainty::Possible };
    let in_general = || {
        let explanation =
            Explanation::new(RootRule::LogLine, certainty, format!("The log of {} has errors", pods::owner(case, pod)))
                .citing([line.clone()]);
        let whole_log = fix!["Mend what that line says. The whole log: ", case.kubectl("logs").arg(pod.name())];
        if is_of_the_outage { explanation.fixed_by(whole_log) } else { explanation }
    };
    Some(
        permission_missing(case, &line)
            .unwrap_or_else(in_general)
            .at_most(certainty)
            .citing(super::general::latest_change(case)),
    )
}
