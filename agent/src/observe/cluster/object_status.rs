//! From an object's status to why a pod takes no traffic or cannot be created, or why an aggregated API is unavailable.

use serde::Deserialize;

use crate::{
    model::{Availability, PodState, WallTime, WebhookAddress},
    observe::webhook_errors,
};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ObjectStatus {
    #[serde(rename = "hostIP")]
    pub host_ip: Option<String>,
    phase: String,
    start_time: Option<WallTime>,
    conditions: Option<Vec<Condition>>,
    container_statuses: Vec<ContainerStatus>,
    init_container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
    reason: String,
    message: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    ready: bool,
    restart_count: u32,
    state: ContainerState,
    last_state: ContainerState,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct ContainerState {
    waiting: Option<Reason>,
    terminated: Option<Reason>,
    running: Option<Running>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Reason {
    reason: String,
    finished_at: Option<WallTime>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Running {
    started_at: Option<WallTime>,
}

const LONGEST_MESSAGE: usize = 300;

impl ObjectStatus {
    /// When a pod was started, and each of its containers that runs.
    pub fn start_times(&self) -> impl Iterator<Item = WallTime> {
        self.container_statuses
            .iter()
            .filter_map(|container| container.state.running.as_ref()?.started_at)
            .chain(self.start_time)
    }

    pub fn restarts(&self) -> u32 {
        self.container_statuses.iter().map(|container| container.restart_count).max().unwrap_or(0)
    }

    pub fn last_exit(&self) -> Option<String> {
        let ContainerStatus { state, last_state, .. } =
            self.container_statuses.iter().max_by_key(|it| it.restart_count)?;
        Some(state.terminated.as_ref().or(last_state.terminated.as_ref())?.reason.clone()).filter(|it| !it.is_empty())
    }

    /// Since when the container of [`Self::last_exit`] has been running again, if it does.
    pub fn running_again_since(&self) -> Option<WallTime> {
        let ContainerStatus { state, last_state, .. } =
            self.container_statuses.iter().max_by_key(|it| it.restart_count)?;
        let restarted = state.running.as_ref()?.started_at;
        restarted.max(last_state.terminated.as_ref()?.finished_at)
    }

    /// For a Deployment. A webhook's answer or its URL may follow in the message, and is cut off.
    pub fn replica_failure(&self) -> Option<String> {
        let message = &self.condition("ReplicaFailure").filter(|condition| condition.status == "True")?.message;
        let end_of = |words: &str| message.find(words).map(|start| start + words.len());
        let after_the_name =
            end_of("failed calling webhook \"").and_then(|name| Some(name + message[name..].find('"')? + 1));
        let end = after_the_name.into_iter().chain(end_of("denied the request")).min().unwrap_or(message.len());
        let words = message[..end].split(' ').filter(|word| !word.contains("://"));
        Some(Vec::from_iter(words).join(" ").chars().take(LONGEST_MESSAGE).collect())
    }

    /// For an APIService. `None` until the apiserver has tested it.
    pub fn availability(&self, server: &WebhookAddress) -> Option<Availability> {
        let Condition { status, reason, message, .. } = self.condition("Available")?;
        let reason: String = reason.chars().take_while(char::is_ascii_alphanumeric).take(64).collect();
        match status.as_str() {
            "True" => Some(Availability::Available),
            "False" => Some(Availability::Unavailable {
                error: webhook_errors::of_condition(&reason, message, server),
                reason,
            }),
            _ => None,
        }
    }

    fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().flatten().find(|condition| condition.r#type == kind)
    }

    /// For a pod.
    pub fn state(&self) -> PodState {
        let unready =
            self.init_container_statuses.iter().chain(&self.container_statuses).filter(|container| !container.ready);
        match &*self.phase {
            _ if self.condition("Ready").is_some_and(|ready| ready.status == "True") => PodState::Ready,
            "Succeeded" | "Failed" => PodState::Ended,
            phase => unready.filter_map(ContainerStatus::trouble).min().unwrap_or_else(|| match phase {
                "Running" => PodState::NotReady,
                _ => PodState::Pending(self.condition("PodScheduled").map(|it| it.reason.clone()).unwrap_or_default()),
            }),
        }
    }
}

impl ContainerStatus {
    fn trouble(&self) -> Option<PodState> {
        let ContainerState { waiting, terminated, .. } = &self.state;
        // One that runs again is judged by its probe, and not by how it ended some time ago.
        let ended = terminated.as_ref().or(self.last_state.terminated.as_ref().filter(|_| waiting.is_some()));
        match (ended.map(|it| &*it.reason), waiting.as_ref().map(|it| &*it.reason)) {
            (Some("OOMKilled"), _) => Some(PodState::OutOfMemory),
            (_, Some("CrashLoopBackOff")) => Some(PodState::CrashLooping),
            (Some(_), None) if self.restart_count > 0 => Some(PodState::CrashLooping),
            (_, reason) => reason.map(|reason| PodState::Pending(reason.into())),
        }
    }
}
