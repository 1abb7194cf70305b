//! From an object's status to why a pod takes no traffic, or why an aggregated API is unavailable.

use serde::Deserialize;

use crate::model::{Availability, PodState, WebhookAddress};
use crate::observe::webhook_errors;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ObjectStatus {
    #[serde(rename = "hostIP")]
    pub host_ip: Option<String>,
    phase: String,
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
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Reason {
    reason: String,
}

impl ObjectStatus {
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
        let ContainerState { waiting, terminated } = &self.state;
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
