//! The smallest valid object of each built-in kind. The most harmless kinds come first.

use serde_json::{Value, json};

use crate::model::Labels;

pub const NAME: &str = "hookwatch-check";

/// A kind of object, as discovery gives it.
#[derive(Clone, Debug, PartialEq)]
pub struct Resource {
    pub group: String,
    pub version: String,
    pub plural: String,
    pub kind: String,
    pub is_namespaced: bool,
}

/// The group, the resource, the kind, and whether it is namespaced. All are at version 1.
const BUILT_IN: [(&str, &str, &str, bool); 21] = [
    ("", "configmaps", "ConfigMap", true),
    ("", "serviceaccounts", "ServiceAccount", true),
    ("coordination.k8s.io", "leases", "Lease", true),
    ("networking.k8s.io", "networkpolicies", "NetworkPolicy", true),
    ("policy", "poddisruptionbudgets", "PodDisruptionBudget", true),
    ("", "pods", "Pod", true),
    ("apps", "deployments", "Deployment", true),
    ("apps", "statefulsets", "StatefulSet", true),
    ("apps", "daemonsets", "DaemonSet", true),
    ("apps", "replicasets", "ReplicaSet", true),
    ("batch", "jobs", "Job", true),
    ("batch", "cronjobs", "CronJob", true),
    ("", "services", "Service", true),
    ("networking.k8s.io", "ingresses", "Ingress", true),
    ("", "persistentvolumeclaims", "PersistentVolumeClaim", true),
    ("rbac.authorization.k8s.io", "roles", "Role", true),
    ("", "secrets", "Secret", true),
    ("", "namespaces", "Namespace", false),
    ("rbac.authorization.k8s.io", "clusterroles", "ClusterRole", false),
    ("scheduling.k8s.io", "priorityclasses", "PriorityClass", false),
    ("", "nodes", "Node", false),
];

impl Resource {
    pub fn built_in() -> impl Iterator<Item = Self> {
        BUILT_IN.into_iter().map(|(group, plural, kind, is_namespaced)| Self {
            group: group.into(),
            version: "v1".into(),
            plural: plural.into(),
            kind: kind.into(),
            is_namespaced,
        })
    }

    pub fn has_a_sample(&self) -> bool {
        Self::built_in().any(|known| known == *self)
    }

    pub fn api_version(&self) -> String {
        if self.group.is_empty() { self.version.clone() } else { format!("{}/{}", self.group, self.version) }
    }

    pub fn collection(&self, namespace: Option<&str>) -> String {
        let api = if self.group.is_empty() { "api" } else { "apis" };
        let within = namespace.map_or(String::new(), |namespace| format!("/namespaces/{namespace}"));
        format!("/{api}/{}{within}/{}", self.api_version(), self.plural)
    }

    /// That of an unknown kind has no spec, and so may be invalid.
    pub fn sample(&self, labels: &Labels) -> Value {
        let mut object =
            json!({"apiVersion": self.api_version(), "kind": self.kind, "metadata": {"name": NAME, "labels": labels}});
        if let Some(spec) = spec(&self.kind).filter(|_| self.has_a_sample()) {
            object["spec"] = spec;
        }
        object
    }
}

fn spec(kind: &str) -> Option<Value> {
    // It passes the restricted level of PodSecurity, which is checked before any validating webhook.
    let container = json!({
        "name": NAME, "image": "hookwatch.invalid/never-pulled",
        "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
    });
    let pod = |restart_policy: &str| {
        let security = json!({"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}});
        json!({"containers": [container], "securityContext": security, "restartPolicy": restart_policy})
    };
    let (labels, job) = (json!({"app": NAME}), json!({"template": {"spec": pod("Never")}}));
    Some(match kind {
        "Pod" => pod("Always"),
        "Deployment" | "StatefulSet" | "DaemonSet" | "ReplicaSet" => {
            json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod("Always")}})
        }
        "Job" => job,
        "CronJob" => json!({"schedule": "0 0 1 1 *", "jobTemplate": {"spec": job}}),
        "Service" => json!({"clusterIP": "None"}),
        "Ingress" => json!({"defaultBackend": {"service": {"name": NAME, "port": {"number": 80}}}}),
        "PersistentVolumeClaim" => {
            json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}})
        }
        _ => return None,
    })
}
