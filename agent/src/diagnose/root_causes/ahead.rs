//! The same rules ahead of time: why a new pod of a target that works could not start.

use super::{
    Background,
    case::Case,
    explanation::{Explanation, quotation},
    pod_trouble::Trouble,
    pods,
    rollout::is_outdated,
    scheduling, workloads,
};
use crate::{
    diagnose::{causes::restart, targets::Target},
    model::*,
};

/// These refusals hold whoever asks. Others may be meant for the caller alone, and not for the pods' controller.
const REFUSALS_OF_THE_POD: [&str; 5] = [
    "exceeded quota",
    "failed quota",
    "violates PodSecurity",
    "error looking up service account",
    "no PriorityClass with name",
];

/// `refusal` is the API's answer to a dry run of a new pod.
pub fn cannot_restart(
    target: &Target,
    cluster: &Cluster,
    dossier: &Dossier,
    refusal: Option<&OutsideText>,
    now: WallTime,
) -> Option<Diagnosis> {
    let background = Background { dossier, now, began: None, changes: Vec::new(), apiserver: None, master: None };
    let diagnosis = restart::in_general(target);
    let case = Case::new(&diagnosis, target, cluster, &background);
    let workload = *case.workloads().first().filter(|workload| workload.spec.replicas != Some(0))?;
    let Explanation { root_cause, fix } = stuck_rollout(&case)
        .or_else(|| missing_mount(&case, &workload.spec.template))
        .or_else(|| refused(&case, workload, refusal?))
        .or_else(|| has_no_node(&case, workload))?;
    Some(Diagnosis {
        root_cause: Some(root_cause.into()),
        fix: fix.unwrap_or(diagnosis.fix.clone()),
        ..diagnosis.clone()
    })
}

/// The pods of the latest revision fail, and none of them is ready.
fn stuck_rollout(case: &Case) -> Option<Explanation> {
    let (old, new): (Vec<_>, Vec<_>) = case.pods().into_iter().partition(|pod| is_outdated(case, pod));
    if old.is_empty() || new.iter().any(|pod| pod.status.holds("Ready").is_some()) {
        return None;
    }
    new.into_iter().filter_map(|pod| Trouble::of(pod, case)).find_map(|trouble| pods::explain(case, trouble))
}

fn missing_mount(case: &Case, pod: &PodObject) -> Option<Explanation> {
    let Dossier { secrets, config_maps, .. } = case.dossier;
    let is_missing = |(kind, name): &(MountKind, &str)| match kind {
        MountKind::Secret => secrets.is_whole() && secrets.items().iter().all(|secret| secret.metadata.name != *name),
        MountKind::ConfigMap => {
            config_maps.is_whole()
                && *name != ROOT_CA
                && config_maps.items().iter().all(|object| object.name() != *name)
        }
    };
    let (kind, name) = pod.spec.needed_mounts().find(is_missing)?;
    Some(pods::needs_what_is_missing(case, pod, kind, name))
}

fn refused(case: &Case, workload: &Workload, message: &OutsideText) -> Option<Explanation> {
    let said = quotation("A dry run of a new pod".into(), message, None);
    let holds_for_anyone = REFUSALS_OF_THE_POD.iter().any(|words| message.contains(words));
    holds_for_anyone.then(|| workloads::refused_with(case, workload, message.unmasked()).citing_first(said))
}

/// A DaemonSet's pods tolerate a cordon, and a pod that names its node needs no scheduler.
fn has_no_node(case: &Case, workload: &Workload) -> Option<Explanation> {
    let pod = &workload.spec.template;
    scheduling::by_the_nodes(case, pod)
        .filter(|_| workload.kind != WorkloadKind::DaemonSet && pod.spec.node_name.is_empty())
}
