//! The controllers that put a webhook's configuration back, and how each is paused.

/// By a word in the controller's name.
const PAUSES: [(&str, &str); 9] = [
    ("kyverno", "Set features.forceFailurePolicyIgnore in its chart, or scale its admission controller to zero"),
    ("argo", "Turn off the self-healing of its Application"),
    ("flux", "Suspend its Kustomization or HelmRelease, with `flux suspend`"),
    ("kustomize-controller", "Suspend its Kustomization, with `flux suspend kustomization`"),
    ("helm-controller", "Suspend its HelmRelease, with `flux suspend helmrelease`"),
    ("pilot-discovery", "Scale istiod to zero"),
    ("gardener", "Give the object the annotation resources.gardener.cloud/ignore=true"),
    ("lifecycle manager", "Scale the olm-operator to zero"),
    ("add-on manager", "Change the object's label addonmanager.kubernetes.io/mode to EnsureExists in its manifest"),
];

pub fn how_to_pause(controller: &str) -> &'static str {
    let name = controller.to_lowercase();
    let known = PAUSES.into_iter().find(|(word, _)| name.contains(word));
    known.map_or("Scale its Deployment to zero, or make the change in its own settings", |(_, how)| how)
}
