//! A webhook's Deployment with no node to run it. The real controllers make its ReplicaSets and pods, and a scenario writes
//! what a kubelet would: the pods' status, their Events and their logs.

use std::{path::PathBuf, time::SystemTime};

use serde_json::{Value, json};

use crate::{
    Cluster, Daemon, Family, Hook, eventually,
    hook::{DEPLOYMENTS, PODS, SLICES},
    program, until,
};

pub const NODE: &str = "worker-10";
pub const FIRST_IMAGE: &str = "acme/webhook:1.4.0";
const KUBELET_PORT: u16 = 10255;

/// The controllers, and a node whose kubelet only serves logs.
pub struct Stage<'a> {
    pub cluster: &'a Cluster,
    logs: PathBuf,
    _daemons: [Daemon; 2],
}

pub struct Workload<'a> {
    stage: &'a Stage<'a>,
    pub name: String,
}

/// As the API writes it, so many seconds ago.
pub fn seconds_ago(seconds: u64) -> String {
    humantime::format_rfc3339_seconds(SystemTime::now() - std::time::Duration::from_secs(seconds)).to_string()
}

impl<'a> Stage<'a> {
    pub fn start(cluster: &'a Cluster) -> Self {
        let (address, logs) = (Family::V4.pod(10).to_string(), cluster.net.fresh("logs"));
        let certificate = cluster.authority.issue(cluster.net.folder(), std::slice::from_ref(&address), |_| {});
        let mut kubelet = cluster.net.pod.command(program("go-webhook"));
        kubelet.args([&address, &KUBELET_PORT.to_string()]).args([&certificate, &logs]);
        let status = json!({
            "addresses": [{"type": "InternalIP", "address": address}], "daemonEndpoints": {"kubeletEndpoint": {"Port": KUBELET_PORT}},
            "conditions": [{"type": "Ready", "status": "True"}],
        });
        cluster.api.create("/api/v1/nodes", &json!({"metadata": {"name": NODE}, "status": status}));
        Self {
            cluster,
            logs,
            _daemons: [cluster.start_controllers(), Daemon::start(&mut kubelet, cluster.net.folder())],
        }
    }

    /// One replica, which the hook's Service selects. `change` gets its pod's spec.
    pub fn deploy(&self, hook: &Hook, change: impl FnOnce(&mut Value)) -> Workload<'_> {
        let labels = json!({"app": hook.name});
        hook.select(&labels);
        self.deploy_named(&hook.name, &labels, change)
    }

    pub fn deploy_named(&self, name: &str, labels: &Value, change: impl FnOnce(&mut Value)) -> Workload<'_> {
        let container = json!({"name": "webhook", "image": FIRST_IMAGE});
        let mut pod = json!({"nodeName": NODE, "terminationGracePeriodSeconds": 0, "containers": [container]});
        change(&mut pod);
        let template = json!({"metadata": {"labels": labels}, "spec": pod});
        let spec = json!({"selector": {"matchLabels": labels}, "strategy": {"type": "Recreate"}, "template": template});
        self.cluster.api.create(DEPLOYMENTS, &json!({"metadata": {"name": name}, "spec": spec}));
        Workload { stage: self, name: name.into() }
    }
}

impl Workload<'_> {
    pub fn pod(&self) -> Value {
        eventually("its pod", || {
            let listed = self.stage.cluster.api.get(PODS).ok().json();
            let is_its_own =
                |pod: &&Value| pod["metadata"]["name"].as_str().unwrap().rsplitn(3, '-').last() == Some(&self.name);
            listed["items"].as_array()?.iter().find(is_its_own).cloned()
        })
    }

    pub fn pod_name(&self) -> String {
        self.pod()["metadata"]["name"].as_str().unwrap().into()
    }

    /// `container` has the members of its container's status that matter.
    pub fn set_status(&self, phase: &str, container: &Value) {
        let is_ready = container["ready"] == true;
        let mut status = json!({"name": "webhook", "image": "webhook", "imageID": "", "ready": false, "restartCount": 0, "state": {}});
        status.as_object_mut().unwrap().extend(container.as_object().unwrap().clone());
        let ready = json!({"type": "Ready", "status": if is_ready { "True" } else { "False" }, "lastTransitionTime": seconds_ago(0)});
        let status = json!({"phase": phase, "startTime": seconds_ago(600), "conditions": [ready], "containerStatuses": [status]});
        self.stage.cluster.api.patch(&format!("{PODS}/{}/status", self.pod_name()), &json!({"status": status}));
    }

    /// Its container has run for ten minutes.
    pub fn run(&self, is_ready: bool) {
        self.set_status("Running", &json!({"ready": is_ready, "state": {"running": {"startedAt": seconds_ago(600)}}}));
    }

    pub fn crash(&self, reason: &str, code: i32) {
        let exit = json!({"terminated": {"reason": reason, "exitCode": code, "startedAt": seconds_ago(12), "finishedAt": seconds_ago(10)}});
        self.set_status(
            "Running",
            &json!({"restartCount": 4, "state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": exit}),
        );
    }

    /// Makes its pod the hook's one ready endpoint.
    pub fn serve(&self, hook: &Hook) {
        self.run(true);
        hook.set_endpoints(self.stage.cluster, &[10]);
        self.stage.cluster.api.patch(&format!("{SLICES}/{}", hook.name), &json!({"endpoints": [self.endpoint(10)]}));
    }

    /// Rolls out an image that its registry lacks. The old pod goes first, so the hook has no endpoint left.
    pub fn roll_out_a_missing_image(&self, hook: &mut Hook) {
        let (cluster, image) = (self.stage.cluster, "acme/webhook:1.4.1");
        cluster.responder().run(&format!("kubectl set image deployment/{} webhook={image}", self.name));
        hook.set_endpoints(cluster, &[]);
        hook.server = None;
        self.await_image(image);
        self.set_status("Pending", &json!({"state": {"waiting": {"reason": "ImagePullBackOff"}}}));
        self.warn("Failed", &format!("Failed to pull image \"{image}\": {image}: not found"));
    }

    pub fn await_image(&self, image: &str) {
        until("a pod with that image", || self.pod()["spec"]["containers"][0]["image"] == image);
    }

    pub fn endpoint(&self, number: u8) -> Value {
        json!({"addresses": [Family::V4.pod(number)], "nodeName": NODE, "targetRef": {"kind": "Pod", "name": self.pod_name()}})
    }

    pub fn warn(&self, reason: &str, message: &str) {
        let metadata = &self.pod()["metadata"];
        let pod = json!({"kind": "Pod", "namespace": "default", "name": metadata["name"], "uid": metadata["uid"]});
        let event = json!({
            "metadata": {"generateName": "event-"}, "involvedObject": pod, "type": "Warning", "reason": reason, "message": message,
            "firstTimestamp": seconds_ago(5), "lastTimestamp": seconds_ago(0),
        });
        self.stage.cluster.api.create("/api/v1/namespaces/default/events", &event);
    }

    /// The lines are of this moment.
    pub fn log(&self, lines: &[&str]) {
        let text = String::from_iter(lines.iter().map(|line| format!("{} {line}\n", seconds_ago(0))));
        std::fs::write(self.stage.logs.with_added_extension(self.pod_name()), text).unwrap();
    }
}
