//! What keeps one pod from serving, by its status.

use std::time::Duration;

use super::case::Case;
use crate::model::*;

/// Once a container has run for this long, the way in which it last ended explains nothing.
pub const EXIT_EXPLAINS_FOR: Duration = Duration::from_mins(2);
/// A program may fail its readiness probe for this long while it starts, besides the probe's own delay.
pub const TIME_TO_START: Duration = Duration::from_secs(10);

/// The trouble that says the most comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TroubleKind {
    Image,
    OutOfMemory,
    Exits,
    /// The kubelet cannot make its container, as for want of a Secret.
    CannotBeCreated,
    Unscheduled,
    /// It has a node, and no container yet. That may only take a moment.
    NotStarted,
    NotReady,
}

#[derive(Clone, Copy)]
pub struct Trouble<'a> {
    pub kind: TroubleKind,
    pub pod: &'a PodObject,
    pub container: Option<&'a ContainerStatus>,
}

impl<'a> Trouble<'a> {
    pub fn of(pod: &'a PodObject, case: &Case) -> Option<Self> {
        let whole = |kind| Self { kind, pod, container: None };
        if pod.status.lacks("PodScheduled").is_some() {
            return Some(whole(TroubleKind::Unscheduled));
        }
        let of_container =
            |container| Some(Self { kind: of_container(pod, container, case)?, pod, container: Some(container) });
        let worst = pod.status.containers().filter_map(of_container).min_by_key(|trouble| trouble.kind);
        worst.or_else(|| (pod.status.phase == "Pending").then(|| whole(TroubleKind::NotStarted)))
    }

    pub fn container_spec(&self) -> Option<&'a ContainerSpec> {
        self.pod.spec.all_containers().find(|spec| self.container.is_some_and(|status| status.name == spec.name))
    }

    /// Why its container waits.
    pub fn waiting(&self) -> Option<&'a StateDetails> {
        self.container?.state.waiting.as_ref()
    }
}

fn of_container(pod: &PodObject, container: &ContainerStatus, case: &Case) -> Option<TroubleKind> {
    let waits_for = container.state.waiting.as_ref().map(|waiting| waiting.reason.as_str());
    if waits_for.is_some_and(|reason| reason.contains("Image") || reason == "RegistryUnavailable") {
        return Some(TroubleKind::Image);
    }
    if waits_for.is_some_and(|reason| reason.starts_with("CreateContainer")) {
        return Some(TroubleKind::CannotBeCreated);
    }
    let has_done_its_work = pod.status.init_container_statuses.iter().any(|it| it.name == container.name)
        && container.state.terminated.as_ref().is_some_and(|exit| exit.exit_code == 0);
    let is_new = |since: WallTime| since + EXIT_EXPLAINS_FOR > case.background.began.unwrap_or(case.background.now);
    match (container.last_exit(), container.running_since()) {
        _ if has_done_its_work => None,
        // Only a call that was cut off or refused can have met the exit of a container that is ready again.
        (Some(_), Some(_))
            if container.ready
                && !matches!(case.cause(), Cause::Reset | Cause::Refused | Cause::BackendUnreachable) =>
        {
            None
        }
        (Some(exit), since) if since.is_none_or(is_new) => {
            Some(if exit.reason == "OOMKilled" { TroubleKind::OutOfMemory } else { TroubleKind::Exits })
        }
        (_, Some(since)) if !container.ready => {
            let spec = pod.spec.all_containers().find(|spec| spec.name == container.name);
            let delay = spec.and_then(|spec| spec.others.get("readinessProbe")?["initialDelaySeconds"].as_u64());
            let time_to_start = TIME_TO_START + Duration::from_secs(delay.unwrap_or(0));
            (case.background.now.since(since) > time_to_start).then_some(TroubleKind::NotReady)
        }
        _ => None,
    }
}
