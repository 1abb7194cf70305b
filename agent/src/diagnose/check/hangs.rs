//! Calls that wait for their whole timeout, although each handshake passes. Either the webhook hangs, or its ClusterIP is dead.

use futures_util::future::join_all;

use super::{
    Fault, Results,
    calls::{Caller, Calls, Circumstances},
};
use crate::{
    diagnose::causes::{Verdict, relayed, webhook},
    model::*,
};

const MOST_PODS: usize = 4;

/// `rises` are those of the apiserver's counters, and `caller` is `None` if no request may be made.
pub async fn tell_apart(
    mut results: Results,
    calls: &Calls<'_>,
    rises: Option<&Tallies>,
    around: &Circumstances<'_>,
    caller: Option<&impl Caller>,
) -> Results {
    let runs_out = |webhook: &&Webhook| {
        let rise = rises.and_then(|rises| rises.get(&(webhook.id.kind, webhook.id.name.clone())));
        calls.ran_out_at(webhook) || rise.is_some_and(|rise| rise.runs_into(webhook.id.timeout()))
    };
    let judge = async |fault: &Fault| {
        let [name] = &fault.diagnosis.subject.names.webhooks[..] else { return None };
        let is_open = (fault.severity, fault.diagnosis.cause) == (Severity::Error, Cause::Unknown);
        let mut listed = around.directory.webhooks_named(&name.name, around.cluster);
        let webhook =
            listed.find(|it| it.id == *name && is_open).filter(runs_out).filter(|it| results.have_tested(it))?;
        // From a master, the handshakes have taken the apiserver's own way.
        if around.via == Via::Host && !around.egress.is_indirect() {
            return Some(webhook::given_up(webhook.server.name()));
        }
        by_its_pods(webhook, around, caller?).await
    };
    let verdicts = join_all(results.faults.iter().map(judge)).await;
    for (fault, verdict) in results.faults.iter_mut().zip(verdicts) {
        let Some(verdict) = verdict else { continue };
        let (old, name) = (fault.diagnosis.clone(), &fault.diagnosis.subject.names.webhooks[0].name);
        for row in results.rows.iter_mut().filter(|row| row.subject == *name && row.cause == Some(Cause::Unknown)) {
            (row.cause, row.detail) = (Some(verdict.cause), verdict.cause.to_string());
        }
        fault.diagnosis = verdict.about(old.subject).with(old.evidence);
    }
    results
}

async fn by_its_pods(webhook: &Webhook, around: &Circumstances<'_>, caller: &impl Caller) -> Option<Verdict> {
    let (target, namespace) = (around.directory.of_server(&webhook.server)?, webhook.server.service()?.parts().0);
    let pod_at = |address: std::net::SocketAddr| {
        Some(PodPort { namespace: namespace.into(), pod: target.endpoint(address)?.pod.clone()?, port: address.port() })
    };
    let pods: Vec<_> = target.preferred().map(pod_at).collect::<Option<_>>()?;
    let reviews = join_all(pods.iter().take(MOST_PODS).map(|pod| caller.review_at(webhook, pod))).await;
    if reviews.contains(&PodReview::Unanswered) {
        return Some(webhook::given_up(&target.name));
    }
    let all_answer = reviews.len() == pods.len() && reviews.iter().all(|review| *review == PodReview::Answered);
    target
        .cluster_ips
        .first()
        .filter(|_| all_answer && !pods.is_empty())
        .map(|address| relayed::dead_cluster_ip(&target.name, *address))
}
