//! Why a target fails. Each rule is a pure function from a [`Case`] to an [`Explanation`], and names the causes that it
//! can explain. The most certain explanation wins, and among those the one nearest to the outage's start.
//!
//! `general` needs no rule: it quotes the cluster's own words. A rule earns its place by giving a better fix than that.

pub mod ahead;
pub mod called_pod;
mod case;
mod certificates;
mod client_config;
mod explanation;
mod general;
mod issuers;
mod logs;
mod network;
mod pod_trouble;
mod pods;
mod rollout;
mod scheduling;
mod service;
mod workloads;

pub use self::case::{Background, ChangeKind, ChangeKindDiscriminants, SeenChange};
use self::{case::Case, explanation::Explanation};
use super::targets::Target;
use crate::model::*;

type RootCauseRule = fn(&Case) -> Option<Explanation>;

/// Each rule, after what its causes are about. Of two that are alike in all else, the earlier wins.
const RULES: [(Concern, RootCauseRule); 17] = [
    (Concern::Service, service::like_name),
    (Concern::Service, service::other_port),
    (Concern::Service, service::deleted),
    (Concern::Pods, workloads::scaled_to_zero),
    (Concern::Pods, workloads::pods_refused),
    (Concern::Pods, pods::in_trouble),
    (Concern::Pods, service::selects_no_workload),
    (Concern::Pods, service::selects_a_stranger),
    (Concern::Certificate, service::selects_a_stranger),
    (Concern::Certificate, certificates::explain),
    (Concern::Pods, logs::panic),
    (Concern::Pods, network::proxy),
    (Concern::Network, network::node_not_ready),
    (Concern::Network, network::overlay_address),
    (Concern::Network, network::network_pod_down),
    (Concern::Network, network::policy),
    (Concern::Pods, rollout::began_with_the_outage),
];

/// These are tried if no rule is more than a guess.
const GENERAL: [(Concern, RootCauseRule); 7] = [
    (Concern::Pods, pods::removed),
    (Concern::Pods, logs::errors),
    (Concern::Pods, pods::ready_too_soon),
    (Concern::Pods, workloads::url_of_a_pod_that_it_blocks),
    (Concern::Pods, general::warning),
    (Concern::Pods, general::recent_change),
    (Concern::Certificate, general::recent_change),
];

/// `None` for a cause that lies on this host, of which the cluster's objects know nothing.
fn concern(cause: Cause) -> Option<Concern> {
    use Cause::*;
    Some(match cause {
        ServiceMissing => Concern::Service,
        CertificateInvalid => Concern::Certificate,
        NoEndpoints | Refused | TlsStalled | SlowResponse | Reset | NotTls | TlsFailed | BadResponse
        | ProxyIntercepts => Concern::Pods,
        NoRoute | NoServiceRule | StaleBackend | NeighbourUnreachable | IcmpUnreachable | SynUnanswered
        | PeerSilent => Concern::Network,
        BackendUnreachable | ApiUnavailable | Unknown => Concern::Anything,
        _ => return None,
    })
}

/// What is to be read for a diagnosis. `master` is this host, if the diagnosis was made on a master.
pub fn request(
    diagnosis: &Diagnosis,
    target: &Target,
    cluster: &Cluster,
    master: Option<&str>,
) -> Option<DossierRequest> {
    let request = request_about(concern(diagnosis.cause)?, target, cluster)?;
    Some(DossierRequest { pod: diagnosis.subject.names.pod.clone(), master: master.map(String::from), ..request })
}

/// `None` for a target that has no Service of its own.
pub fn request_about(concern: Concern, target: &Target, cluster: &Cluster) -> Option<DossierRequest> {
    Some(DossierRequest {
        target: target.name.clone(),
        service: target.server.service().filter(|_| !target.server.is_the_apiserver())?.clone(),
        selector: target.selector.clone(),
        webhooks: cluster.webhooks.iter().filter(|webhook| webhook.server == target.server).cloned().collect(),
        concern,
        pod: None,
        master: None,
    })
}

/// Gives a diagnosis its root cause, and the fix that follows from that.
pub fn explain(diagnosis: Diagnosis, target: &Target, cluster: &Cluster, background: &Background) -> Diagnosis {
    let Some(concern) = concern(diagnosis.cause) else { return diagnosis };
    let case = Case::new(&diagnosis, target, cluster, background);
    let tried = |(own, rule): &(Concern, RootCauseRule)| concern.covers(*own).then(|| rule(&case))?;
    let best = RULES.iter().filter_map(tried).min_by_key(|it| (it.root_cause.certainty, case.distance(it)));
    let by_the_pod =
        diagnosis.root_cause.as_deref().map(|root_cause| Explanation { root_cause: root_cause.clone(), fix: None });
    let general = GENERAL.iter().filter_map(tried);
    let best = best.into_iter().chain(by_the_pod).chain(general).min_by_key(|it| it.root_cause.certainty);
    let unread = unread(background.dossier, best.as_ref().map(|it| &it.root_cause));
    match best {
        Some(Explanation { root_cause, fix }) => {
            Diagnosis { root_cause: Some(root_cause.into()), fix: fix.unwrap_or(diagnosis.fix), unread, ..diagnosis }
        }
        None => Diagnosis { unread, ..diagnosis },
    }
}

/// Once the cluster has stated the reason, only what would say more about that reason is missed.
fn unread(dossier: &Dossier, found: Option<&RootCause>) -> Vec<String> {
    use RootRule::*;
    fn why<T>(part: &Part<T>) -> Option<&'static str> {
        match part {
            Part::Read(_) | Part::NotNeeded => None,
            Part::CutShort(_) => Some("only in part"),
            Part::Forbidden => Some("forbidden"),
            Part::Late => Some("no answer in time"),
            Part::NotAllowed => Some("needs --read-logs"),
        }
    }
    let parts: [(_, _, &[RootRule]); 14] = [
        ("pods", why(&dossier.pods), &[]),
        ("workloads", why(&dossier.workloads), &[ImagePull, Crash]),
        ("earlier revisions", why(&dossier.revisions), &[ImagePull, Crash, ProbeFails, OutOfMemory]),
        ("Events", why(&dossier.events), &[ImagePull, ProbeFails, ScaledToZero]),
        ("logs", why(&dossier.logs), &[Crash, ProbeFails]),
        ("nodes", why(&dossier.nodes), &[Unschedulable]),
        ("the CNI's pods", why(&dossier.network_pods), &[]),
        ("NetworkPolicies", why(&dossier.policies), &[]),
        ("Services", why(&dossier.services), &[ServiceDeleted]),
        ("Certificates", why(&dossier.certificates), &[MountMissing]),
        ("Jobs' pods", why(&dossier.job_pods), &[]),
        ("Secrets", why(&dossier.secrets), &[]),
        ("ConfigMaps", why(&dossier.config_maps), &[]),
        ("the apiservers' pods", why(&dossier.apiservers), &[]),
    ];
    let stated = found.filter(|found| found.certainty == Certainty::Stated);
    let missed = parts.into_iter().filter(|(.., adds_to)| stated.is_none_or(|stated| adds_to.contains(&stated.rule)));
    missed.filter_map(|(name, why, _)| Some(format!("{name} ({})", why?))).collect()
}
