//! Failures whose cause the evidence does not give.

use std::net::SocketAddr;

use super::{Definition, Rule, Verdict};
use crate::{
    diagnose::lookup::{Failure, Observer, Path},
    model::{
        AnswerFault, Cause, CertificateFault, Evidence, Figure, Symptom, Tally, Tracking, WebhookKind, WebhookName,
    },
};

pub const UNKNOWN: Definition = Definition {
    hop: None,
    rule: Rule::Reported,
    meaning: "A call failed or stalled, and the evidence does not decide between causes. This happens when the agent cannot read \
              routes or conntrack, when the failure began before the agent started, or when the network changed while it looked.",
    confirm: "Read the event's evidence, and the limits that `hookwatch status` lists.",
    fix: "Run `hookwatch check` as root on this host: it dials the Service and each endpoint. The next call usually gets a verdict.",
};

/// For a failed call that neither its error nor any flow explains.
pub fn unexplained(who: impl std::fmt::Display, error: &str) -> Verdict {
    let fix =
        "Run `hookwatch check` as root on this host, and look for `Failed calling webhook` in the apiserver's log";
    Verdict::new(Cause::Unknown, format!("The call to {who} failed ({error}), and no connection shows why"), fix)
}

pub fn test_call_fails(who: &str, error: &str) -> Verdict {
    Verdict::new(
        Cause::Unknown,
        format!("The call to {who} fails ({error}), and no other test shows why"),
        "Read the webhook's log: if the request is in it, the fault is the webhook's. Otherwise check its name, its address and the way there from the masters",
    )
}

pub fn call_fails_and_pods_answer(who: &str, error: &str) -> Verdict {
    Verdict::new(
        Cause::Unknown,
        format!(
            "The call to {who} fails ({error}), though the apiserver reaches its pods. Either the webhook hangs, or its ClusterIP does not work on a master"
        ),
        "Read the webhook's log: if the request is in it, the webhook hangs. Otherwise check kube-proxy and the routes on the masters",
    )
}

pub fn undecided(failure: &Failure, path: &Path) -> Verdict {
    let to = path.far_end();
    let seen = match failure.symptom {
        Symptom::NeverSent => format!("connect() to {to} failed before a packet was sent"),
        Symptom::ErrorRead => format!("The attempt to connect to {to} ended in an error"),
        Symptom::Gap => format!("Some of the data from {to} does not arrive"),
        Symptom::Unacknowledged => format!("Data for {to} is not acknowledged"),
        _ => format!("The SYN to {to} has had no answer"),
    };
    let (hint, fix) = match failure.observer {
        Observer::OwnDial { endpoints_answer } if failure.symptom == Symptom::SynSilent => (
            if endpoints_answer {
                ". Its endpoints answer, so look at kube-proxy and the firewall on this host"
            } else {
                ""
            },
            if path.facts.tracking == Tracking::Unknown {
                "Run this as root, so that it can read conntrack"
            } else {
                "conntrack has no entry for it, so look for a drop in this host's firewall; `hookwatch run` sees those"
            },
        ),
        _ => ("", "Run `hookwatch check` as root on this host, or wait for the next call"),
    };
    Verdict::new(Cause::Unknown, format!("{seen}, and the evidence does not say why{hint}"), fix)
}

pub fn not_dialled(address: SocketAddr, error: &str) -> Verdict {
    Verdict::new(
        Cause::Unknown,
        format!("{address} could not be dialled: {error}"),
        "Raise this process's limits (ulimit -n)",
    )
}

/// For a test that should have worked.
pub fn not_tested(what: &str, why: &str) -> Verdict {
    Verdict::new(
        Cause::Unknown,
        format!("The way to {what} could not be tested: {why}"),
        "Run this again, or run it on a master",
    )
}

/// For a rise in the apiserver's own counters, which seldom say why. `when` is the time over which they rose.
pub fn calls_fail_now(webhook: &WebhookName, has_an_unreadable_bundle: bool, rise: &Tally, when: &str) -> Verdict {
    let (name, counts) = (&webhook.name, rise.counts());
    let effect = if counts.admitted_unchecked > 0 { "admitted unchecked" } else { "rejected" };
    let summary = format!(
        "Calls to {name} fail now: {} of {} {when}, and their requests were {effect}",
        counts.failed(),
        counts.calls
    );
    let status = rise.figures().find_map(|(figure, count)| match figure {
        Figure::ErrorStatus(status) if count * 2 > counts.failed() => Some(status),
        _ => None,
    });
    let runs_out = rise.runs_into(webhook.timeout());
    let verdict = match status {
        _ if webhook.kind == WebhookKind::Mutating && rise.get(Figure::Unusable) * 2 > counts.failed() => {
            super::answer::unusable(name, AnswerFault::PatchDoesNotApply).saying_also(summary)
        }
        // From Kubernetes 1.34 the apiserver counts its own failure to make a client as a 500.
        None | Some(500) if has_an_unreadable_bundle && !runs_out => {
            super::tls::certificate_invalid(name, name, webhook.kind, &CertificateFault::BadBundle).saying_also(summary)
        }
        Some(_) => super::answer::bad_response(name, webhook.kind, status, "").saying_also(summary),
        None if runs_out => Verdict::new(
            Cause::Unknown,
            format!(
                "{summary}. They wait for their whole timeout, so either the webhook hangs, or a master cannot reach its address"
            ),
            "Read the webhook's log: if the requests are in it, the webhook hangs. Otherwise check kube-proxy and the routes on the masters. `hookwatch check` tells the two apart, on a master or with the right to create `pods/proxy`",
        ),
        None => Verdict::new(
            Cause::Unknown,
            summary,
            "Read the webhook's log. The apiserver's has each reason: look for `Failed calling webhook`. On a master, `hookwatch status` has the cause",
        ),
    };
    verdict.with(Evidence::Counters(counts))
}

/// For calls that the agent was too slow to follow one by one.
pub fn calls_only_counted(webhook: &WebhookName, tally: &Tally) -> Verdict {
    Verdict::new(
        Cause::Unknown,
        format!(
            "{} calls to {} failed while the agent was stopped or short of CPU. They were counted, but their errors were not kept",
            tally.failed(),
            webhook.name
        ),
        "Read the verdicts just before and after these in `hookwatch tail`, and give the agent more CPU",
    )
}
