//! From a pod's status to why it takes no traffic.

use serde::Deserialize;

use crate::model::PodState;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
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

impl PodStatus {
    pub fn state(&self) -> PodState {
        let condition = |kind| self.conditions.iter().flatten().find(|condition| condition.r#type == kind);
        let unready =
            self.init_container_statuses.iter().chain(&self.container_statuses).filter(|container| !container.ready);
        match &*self.phase {
            _ if condition("Ready").is_some_and(|ready| ready.status == "True") => PodState::Ready,
            "Succeeded" | "Failed" => PodState::Ended,
            phase => unready.filter_map(ContainerStatus::trouble).min().unwrap_or_else(|| match phase {
                "Running" => PodState::NotReady,
                _ => PodState::Pending(condition("PodScheduled").map(|it| it.reason.clone()).unwrap_or_default()),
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
