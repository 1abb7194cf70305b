//! The dossier of the simulated webhook, as JSON for each test to change.

use hookwatch::model::*;
use serde_json::{Value, json};

use crate::{agent::SECOND, cluster};

pub const IMAGE: &str = "acme/guard:1.4.0";

/// So many seconds before the simulated agent's start.
pub fn ago(seconds: u32) -> WallTime {
    WallTime::from_epoch(1_800_001_000 * SECOND) - seconds * SECOND
}

pub fn written(manager: &str, field: &str, seconds_ago: u32) -> Value {
    json!([{"manager": manager, "time": ago(seconds_ago), "fieldsV1": {format!("f:{field}"): {}}}])
}

fn template() -> Value {
    let container = json!({"name": "webhook", "image": IMAGE, "resources": {"limits": {"memory": "128Mi"}}});
    json!({"metadata": {"labels": {"app": "guard"}}, "spec": {"containers": [container], "volumes": [{"secret": {"secretName": "guard-tls"}}]}})
}

fn revision(number: usize, template: &Value, seconds_ago: u32) -> Value {
    let metadata = json!({
        "name": format!("guard-r{number}"), "uid": format!("r{number}"), "creationTimestamp": ago(seconds_ago),
        "ownerReferences": [{"uid": "deployment"}], "annotations": {"deployment.kubernetes.io/revision": number.to_string()},
    });
    json!({"metadata": metadata, "spec": {"template": template}})
}

/// Each part is a list that was read whole. It begins with one ready pod, of a rollout that ended a day ago.
pub struct Parts(pub Value);

impl Default for Parts {
    fn default() -> Self {
        let mut pod = template();
        pod["metadata"] = json!({"name": "guard-0", "labels": {"app": "guard"}, "ownerReferences": [{"uid": "r1"}]});
        pod["spec"]["nodeName"] = json!("worker");
        let running = json!({"name": "webhook", "ready": true, "state": {"running": {"startedAt": ago(86_400)}}});
        pod["status"] = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}], "containerStatuses": [running]});
        let workload = json!({
            "metadata": {"name": "guard", "uid": "deployment"},
            "spec": {"replicas": 2, "selector": {"matchLabels": {"app": "guard"}}, "template": template()},
            "status": {"conditions": [{"type": "Progressing", "status": "True", "reason": "NewReplicaSetAvailable"}]},
        });
        let nodes = [json!({"metadata": {"name": "worker"}})];
        Self(
            json!({"pods": [pod], "workloads": [workload], "revisions": [revision(1, &template(), 86_400)], "events": [], "nodes": nodes}),
        )
    }
}

impl Parts {
    pub fn with(mut self, change: impl FnOnce(&mut Value)) -> Self {
        change(&mut self.0);
        self
    }

    /// `change` gets the spec of the pods. The pod is then of the new revision.
    pub fn rolled_out(mut self, seconds_ago: u32, is_finished: bool, change: impl FnOnce(&mut Value)) -> Self {
        let mut template = self.0["workloads"][0]["spec"]["template"].clone();
        change(&mut template["spec"]);
        let number = self.0["revisions"].as_array().unwrap().len() + 1;
        self.push("revisions", revision(number, &template, seconds_ago));
        self.0["pods"][0]["spec"] = template["spec"].clone();
        self.0["pods"][0]["metadata"]["ownerReferences"][0]["uid"] = json!(format!("r{number}"));
        let workload = &mut self.0["workloads"][0];
        (workload["spec"]["template"], workload["metadata"]["managedFields"]) =
            (template, written("helm", "image", seconds_ago));
        workload["status"]["conditions"][0]["reason"] =
            json!(if is_finished { "NewReplicaSetAvailable" } else { "ReplicaSetUpdated" });
        self
    }

    /// The pod is then not ready.
    pub fn container(mut self, phase: &str, mut status: Value) -> Self {
        status["name"] = json!("webhook");
        self.0["pods"][0]["status"] = json!({"phase": phase, "containerStatuses": [status]});
        self
    }

    pub fn waiting(self, reason: &str) -> Self {
        self.container("Pending", json!({"state": {"waiting": {"reason": reason}}}))
    }

    pub fn exiting(self, reason: &str) -> Self {
        let exit = json!({"terminated": {"reason": reason, "exitCode": 2, "finishedAt": ago(3)}});
        self.container(
            "Running",
            json!({"restartCount": 3, "state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": exit}),
        )
    }

    pub fn unscheduled(self) -> Self {
        let condition = json!({"type": "PodScheduled", "status": "False", "message": "0/1 nodes are available"});
        self.with(|parts| parts["pods"][0]["status"] = json!({"phase": "Pending", "conditions": [condition]}))
    }

    pub fn refused(self, message: &str) -> Self {
        self.with(|parts| {
            parts["pods"] = json!([]);
            parts["workloads"][0]["status"]["conditions"] =
                json!([{"type": "ReplicaFailure", "status": "True", "message": message}]);
        })
    }

    pub fn warning(mut self, reason: &str, message: &str, seconds_ago: u32) -> Self {
        let pod = json!({"kind": "Pod", "name": "guard-0"});
        self.push("events", json!({"involvedObject": pod, "type": "Warning", "reason": reason, "message": message, "lastTimestamp": ago(seconds_ago)}));
        self
    }

    /// With the message of the Deployment's latest Event.
    pub fn scaled_to_zero(mut self, message: &str) -> Self {
        (self.0["pods"], self.0["workloads"][0]["spec"]["replicas"]) = (json!([]), json!(0));
        let deployment = json!({"kind": "Deployment", "name": "guard"});
        self.push("events", json!({"involvedObject": deployment, "type": "Normal", "reason": "ScalingReplicaSet", "message": message, "lastTimestamp": ago(2)}));
        self
    }

    /// Each line with its age in seconds.
    pub fn log(self, lines: &[(u32, &str)]) -> Self {
        let lines = Vec::from_iter(lines.iter().map(|(age, text)| json!({"time": ago(*age), "text": text})));
        self.with(|parts| parts["logs"] = json!([{"pod": "guard-0", "container": "webhook", "lines": lines}]))
    }

    pub fn push(&mut self, part: &str, item: Value) {
        self.0[part].as_array_mut().unwrap().push(item);
    }

    pub fn dossier(&self) -> Dossier {
        let parts = self.0.as_object().unwrap().iter().map(|(name, items)| (name, json!({"read": items})));
        serde_json::from_str(&Value::from_iter(parts).to_string()).unwrap()
    }
}

/// The Service selects the dossier's pods, and has so many endpoints.
pub fn selecting(endpoints: usize) -> Cluster {
    let mut cluster = cluster::with_pods(endpoints);
    cluster.services.values_mut().flatten().for_each(|service| service.selector = one_label("app", "guard"));
    cluster
}
