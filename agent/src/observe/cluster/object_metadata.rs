//! What an object's metadata says: who owns it, who keeps it as it is, and what a mesh does to its ports.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ManagedFieldsEntry, Time};
use kube::api::ObjectMeta;

use crate::model::{BYPASS_ANNOTATION, BypassRecord, OLM, Provider, Sidecar, WallTime};

/// Each mesh's container, with its annotation for the incoming ports that it leaves alone.
const SIDECARS: [(&str, &str); 4] = [
    ("istio-proxy", "traffic.sidecar.istio.io/excludeInboundPorts"),
    ("linkerd-proxy", "config.linkerd.io/skip-inbound-ports"),
    ("consul-dataplane", "consul.hashicorp.com/transparent-proxy-exclude-inbound-ports"),
    ("kuma-sidecar", "traffic.kuma.io/exclude-inbound-ports"),
];

/// The labels and annotations with which tools mark what they keep as it is.
const KEEPERS: [(&str, &str); 8] = [
    ("argocd.argoproj.io/tracking-id", "Argo CD"),
    ("argocd.argoproj.io/instance", "Argo CD"),
    ("kustomize.toolkit.fluxcd.io/name", "Flux"),
    ("helm.toolkit.fluxcd.io/name", "Flux"),
    ("configmanagement.gke.io/managed", "Config Sync"),
    ("objectset.rio.cattle.io/hash", "Rancher"),
    ("olm.owner", OLM),
    ("webhook.kyverno.io/managed-by", "Kyverno"),
];

pub fn wall_time(time: &Time) -> WallTime {
    WallTime::from_epoch(time.0.as_duration().try_into().unwrap_or_default())
}

fn value<'a>(metadata: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    [&metadata.labels, &metadata.annotations].into_iter().flatten().find_map(|all| all.get(key)).map(String::as_str)
}

/// `None` unless the container is a mesh's.
pub fn sidecar(container: &str, pod: &ObjectMeta) -> Option<Sidecar> {
    let (_, annotation) = SIDECARS.into_iter().find(|(name, _)| *name == container)?;
    let ports = value(pod, annotation).unwrap_or_default().split(',').filter_map(|port| port.trim().parse().ok());
    Some(Sidecar { container: container.into(), annotation: annotation.into(), exempt_ports: ports.collect() })
}

/// A ReplicaSet is named after its Deployment and the hash of its pods' template.
pub fn owner_of_pod(pod: &ObjectMeta) -> Option<String> {
    let owner = pod.owner_references.as_ref()?.first()?;
    let deployment = || owner.name.strip_suffix(value(pod, "pod-template-hash")?)?.strip_suffix('-');
    Some(match deployment().filter(|_| owner.kind == "ReplicaSet") {
        Some(name) => format!("deployment/{name}"),
        None => format!("{}/{}", owner.kind.to_lowercase(), owner.name),
    })
}

/// What would undo a patch to a webhook configuration. Helm and kubectl act only when someone runs them.
pub fn keeper(configuration: &ObjectMeta) -> Option<String> {
    let by_mark = KEEPERS.into_iter().find(|(key, _)| value(configuration, key).is_some()).map(|(_, tool)| tool);
    let is_an_addon = value(configuration, "addonmanager.kubernetes.io/mode") == Some("Reconcile");
    let by_owner = || {
        // Some webhooks name their namespace, only to be deleted with it.
        let owner = configuration.owner_references.iter().flatten().find(|owner| owner.kind != "Namespace")?;
        Some(format!("the operator of the {} {}", owner.kind, owner.name))
    };
    let by_fields = || configuration.managed_fields.iter().flatten().find_map(operator_that_sets_the_policy);
    let by_label =
        || value(configuration, "app.kubernetes.io/managed-by").filter(|it| is_an_operator(it)).map(String::from);
    let tool = by_mark.or(is_an_addon.then_some("the add-on manager")).map(String::from);
    tool.or_else(by_owner).or_else(by_fields).or_else(by_label)
}

/// On AKS, an enforcer adds to the `namespaceSelector` of each webhook.
pub fn provider(configuration: &ObjectMeta) -> Option<Provider> {
    let mut managers = configuration.managed_fields.iter().flatten().filter_map(|entry| entry.manager.as_deref());
    managers.any(|manager| manager == "admissionsenforcer").then_some(Provider::Aks)
}

/// Each annotation of a bypass, with its record if that can be read.
pub fn bypass_records(configuration: &ObjectMeta) -> impl Iterator<Item = (&String, Option<BypassRecord>)> {
    let own = configuration.annotations.iter().flatten().filter(|(key, _)| key.starts_with(BYPASS_ANNOTATION));
    own.map(|(key, value)| (key, serde_json::from_str(value).ok()))
}

fn is_an_operator(name: &str) -> bool {
    ["operator", "controller", "pilot-discovery", "argocd"].iter().any(|word| name.contains(word))
}

/// A controller that only fills in the `caBundle` leaves the rest alone.
fn operator_that_sets_the_policy(entry: &ManagedFieldsEntry) -> Option<String> {
    let manager = entry.manager.as_ref().filter(|manager| is_an_operator(manager))?;
    let mut webhooks = entry.fields_v1.as_ref()?.0.get("f:webhooks")?.as_object()?.values();
    webhooks.any(|fields| fields.get("f:failurePolicy").is_some()).then(|| manager.clone())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn aks_is_known_by_its_enforcer() {
        let by = |manager| provider(&serde_json::from_value(json!({"managedFields": [{"manager": manager}]})).unwrap());
        assert_eq!((by("admissionsenforcer"), by("helm")), (Some(Provider::Aks), None));
    }

    #[test]
    fn only_what_would_undo_a_patch_is_a_keeper() {
        let fields = |manager, field: &str| json!({"managedFields": [{"manager": manager, "fieldsV1": {"f:webhooks": {"k:": {field: {}}}}}]});
        let owner = |kind| json!({"ownerReferences": [{"apiVersion": "v1", "kind": kind, "name": "it", "uid": "1"}]});
        let table = [
            (json!({"annotations": {"argocd.argoproj.io/tracking-id": "x"}}), Some("Argo CD")),
            (json!({"labels": {"kustomize.toolkit.fluxcd.io/name": "x"}}), Some("Flux")),
            (json!({"labels": {"app.kubernetes.io/managed-by": "Helm"}}), None),
            (json!({"labels": {"addonmanager.kubernetes.io/mode": "EnsureExists"}}), None),
            (owner("Istio"), Some("the operator of the Istio it")),
            (owner("Namespace"), None),
            (fields("vault-operator", "f:failurePolicy"), Some("vault-operator")),
            (fields("cert-controller", "f:clientConfig"), None),
            (fields("kubectl-client-side-apply", "f:failurePolicy"), None),
        ];
        for (metadata, expected) in table {
            assert_eq!(keeper(&serde_json::from_value(metadata.clone()).unwrap()).as_deref(), expected, "{metadata}");
        }
    }
}
