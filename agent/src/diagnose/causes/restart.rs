//! Webhooks whose pods run, and of which a new one could not start.

use super::{Definition, Rule, Verdict};
use crate::{
    diagnose::targets::Target,
    model::{Cause, Diagnosis, Evidence, Pod, PodState, fix},
};

pub const CANNOT_RESTART: Definition = Definition {
    hop: None,
    rule: Rule::Risk,
    meaning: "The webhook works, and a new pod of it could not start. Its Secret may be gone, a quota or PodSecurity may \
              refuse it, no node may take it, or a rollout may be stuck. The outage comes when the running pods go.",
    confirm: "`hookwatch check` names the reason, with the Event or the API's answer to a dry run of that pod.",
    fix: "Mend that reason before the pods are evicted or restarted.",
};

/// What the watched pods alone show: those of a new revision fail, while the old ones serve.
pub fn stuck_rollout(target: &Target) -> Option<Verdict> {
    let pods = target.pods.as_ref().filter(|_| target.ready().next().is_some())?;
    let ready = Vec::from_iter(pods.iter().filter(|pod| pod.state == PodState::Ready));
    let is_new = |pod: &Pod| {
        let of_its_workload = || ready.iter().filter(|other| other.owner == pod.owner);
        of_its_workload().next().is_some()
            && of_its_workload().all(|other| other.revision() != pod.revision() && other.started <= pod.started)
    };
    let trouble = |pod: &Pod| match &pod.state {
        PodState::OutOfMemory => Some("is killed for memory".into()),
        PodState::CrashLooping => Some("is crash-looping".into()),
        PodState::Pending(reason) if reason.contains("Image") => {
            Some(format!("cannot pull {}", pod.missing_image.as_deref().unwrap_or("its image")))
        }
        PodState::Pending(reason) if reason.ends_with("Error") => Some(format!("cannot be started ({reason})")),
        _ => None,
    };
    let (pod, trouble): (_, String) =
        pods.iter().filter(|pod| is_new(pod)).find_map(|pod| Some((pod, trouble(pod)?)))?;
    let owner = pod.owner.as_ref()?;
    let summary =
        format!("The rollout of {owner} is stuck, and only its old pods serve: the new pod {} {trouble}", pod.name);
    let fix = fix!["Correct that, or go back to the last revision: ", target.kubectl("rollout undo").arg(owner)];
    Some(
        Verdict::new(Cause::CannotRestart, summary, fix)
            .with(Evidence::Pod { name: pod.name.clone(), state: pod.state.clone() }),
    )
}

/// It stands only once a dossier has shown the reason.
pub fn in_general(target: &Target) -> Diagnosis {
    let summary = format!("{} works, and a new pod of it could not start", target.name);
    Verdict::new(Cause::CannotRestart, summary, CANNOT_RESTART.fix).about(target.subject())
}
