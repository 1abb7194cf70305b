//! From an object's status to why a pod takes no traffic, or why an aggregated API is unavailable.

use crate::{
    model::{
        Availability, Condition, ContainerState, ContainerStatus, ObjectStatus, PodState, WallTime, WebhookAddress,
    },
    observe::webhook_errors,
};

impl ObjectStatus {
    /// When a pod was started, and each of its containers that runs.
    pub fn start_times(&self) -> impl Iterator<Item = WallTime> {
        self.container_statuses.iter().filter_map(ContainerStatus::running_since).chain(self.start_time)
    }

    fn most_restarted(&self) -> Option<&ContainerStatus> {
        self.container_statuses.iter().max_by_key(|container| container.restart_count)
    }

    pub fn restarts(&self) -> u32 {
        self.most_restarted().map_or(0, |container| container.restart_count)
    }

    pub fn last_exit(&self) -> Option<String> {
        Some(self.most_restarted()?.last_exit()?.reason.clone()).filter(|reason| !reason.is_empty())
    }

    /// Since when the container of [`Self::last_exit`] has been running again, if it does.
    pub fn running_again_since(&self) -> Option<WallTime> {
        let ContainerStatus { state, last_state, .. } = self.most_restarted()?;
        let restarted = state.running.as_ref()?.started_at;
        restarted.max(last_state.terminated.as_ref()?.finished_at)
    }

    /// For an APIService. `None` until the apiserver has tested it.
    pub fn availability(&self, server: &WebhookAddress) -> Option<Availability> {
        let Condition { status, reason, message, .. } = self.condition("Available")?;
        let reason: String = reason.chars().take_while(char::is_ascii_alphanumeric).take(64).collect();
        match status.as_str() {
            "True" => Some(Availability::Available),
            "False" => Some(Availability::Unavailable {
                error: webhook_errors::of_condition(&reason, message.unmasked(), server),
                reason,
            }),
            _ => None,
        }
    }

    /// For a pod.
    pub fn state(&self) -> PodState {
        let unready = self.containers().filter(|container| !container.ready);
        match &*self.phase {
            _ if self.holds("Ready").is_some() => PodState::Ready,
            "Succeeded" | "Failed" => PodState::Ended,
            phase => unready.filter_map(trouble).min().unwrap_or_else(|| match phase {
                "Running" => PodState::NotReady,
                _ => PodState::Pending(self.condition("PodScheduled").map(|it| it.reason.clone()).unwrap_or_default()),
            }),
        }
    }
}

fn trouble(container: &ContainerStatus) -> Option<PodState> {
    let ContainerState { waiting, terminated, .. } = &container.state;
    // One that runs again is judged by its probe, and not by how it ended some time ago.
    let ended = terminated.as_ref().or(container.last_state.terminated.as_ref().filter(|_| waiting.is_some()));
    match (ended.map(|it| &*it.reason), waiting.as_ref().map(|it| &*it.reason)) {
        (Some("OOMKilled"), _) => Some(PodState::OutOfMemory),
        (_, Some("CrashLoopBackOff")) => Some(PodState::CrashLooping),
        (Some(_), None) if container.restart_count > 0 => Some(PodState::CrashLooping),
        (_, reason) => reason.map(|reason| PodState::Pending(reason.into())),
    }
}
