//! Why a Service has no ready endpoint.

use super::Verdict;
use crate::{
    diagnose::targets::Target,
    model::{Cause, Command, Evidence, Fix, PodState, ServiceName, fix, label_selector},
};

pub fn no_endpoints(target: &Target) -> Option<Verdict> {
    let service = target.server.service().filter(|_| target.has_no_endpoints())?;
    if let Some(verdict) = deadlock(target, service) {
        return Some(verdict);
    }
    let Some(pods) = &target.pods else { return Some(service_empty(service)) };
    let Some(pod) = pods.iter().min_by_key(|pod| &pod.state) else {
        let fix = fix![
            "Install the webhook or scale it up, or correct the selector. Compare: ",
            target.kubectl("get pods --show-labels")
        ];
        return Some(empty(
            service,
            &format!(": its selector {} matches no pod", label_selector(&target.selector)),
            fix,
        ));
    };
    let describe = target.kubectl("describe pod").arg(&pod.name);
    let (state, fix) = match &pod.state {
        PodState::OutOfMemory => {
            ("was killed, out of memory (OOMKilled)".into(), fix!["Raise its memory limit: ", describe])
        }
        PodState::CrashLooping => (
            "is crash-looping (CrashLoopBackOff)".into(),
            fix!["See why it exits: ", target.kubectl("logs --previous").arg(&pod.name)],
        ),
        PodState::Pending(reason) if reason.contains("ImagePull") || reason == "InvalidImageName" => (
            format!("is Pending ({reason})"),
            fix!["Correct its image's name, or its pull secret: ", describe, " has the registry's error"],
        ),
        PodState::Pending(reason) => {
            let reason = if reason.is_empty() { String::new() } else { format!(" ({reason})") };
            (format!("is Pending{reason}"), fix!["See what it waits for: ", describe])
        }
        PodState::NotReady => ("runs, and fails its readiness probe".into(), fix!["See the probe's error: ", describe]),
        PodState::Ended => {
            ("is terminating or has ended".into(), fix!["See why no new pod comes: ", target.kubectl("get events")])
        }
        PodState::Ready => (
            "is ready, and is not listed".into(),
            "If this lasts, check that the pod has the Service's targetPort, and that the controller manager runs"
                .into(),
        ),
    };
    let evidence = pods.iter().take(8).map(|pod| Evidence::Pod { name: pod.name.clone(), state: pod.state.clone() });
    let verdict = evidence.fold(empty(service, &format!(": its pod {} {state}", pod.name), fix), Verdict::with);
    Some(match target.blocking_own_pods.first() {
        Some(webhook) => {
            verdict.saying_also(format!("Do not delete that pod yet: {} would reject its replacement", webhook.name))
        }
        None => verdict,
    })
}

pub fn only_terminating(target: &Target) -> Option<Verdict> {
    let service = target.server.service().filter(|_| target.has_only_terminating_endpoints())?;
    let why =
        ": all of its pods are terminating, and an apiserver with --enable-aggregator-routing calls none of those";
    let fix = fix![
        "See why no new pod is ready: ",
        target.kubectl("get pods,events"),
        ". Keep a replica ready while another stops"
    ];
    Some(empty(service, why, fix))
}

/// Whether it has no pod that could become ready by itself.
fn has_no_pod_left(target: &Target) -> bool {
    match &target.pods {
        Some(pods) => pods.iter().all(|pod| pod.state == PodState::Ended),
        None => target.endpoints.iter().flatten().all(|endpoint| endpoint.terminating),
    }
}

fn deadlock(target: &Target, service: &ServiceName) -> Option<Verdict> {
    let webhook = &target.blocking_own_pods.first().filter(|_| has_no_pod_left(target))?.name;
    let namespace = service.parts().0;
    let fix = "Take the way out, and have its pods created again. For good, leave its own namespace out of the webhook's namespaceSelector".into();
    let why = format!(
        ", and is in a deadlock: {webhook} fails closed on its own pods, so none can be created while it is down"
    );
    Some(empty(service, &why, fix).with(Evidence::Deadlock { namespace: namespace.into() }))
}

/// For when its pods are not known.
pub fn service_empty(service: &ServiceName) -> Verdict {
    let (namespace, name) = service.parts();
    let describe = Command::kubectl_in(namespace, "describe service").arg(name);
    empty(service, "", fix!["Get the webhook's pods running and ready: ", describe, " shows the selector"])
}

fn empty(service: &ServiceName, why: &str, fix: Fix) -> Verdict {
    Verdict::new(Cause::NoEndpoints, format!("The Service {service} has no ready endpoint{why}"), fix)
        .with(Evidence::Endpoints { ready: Vec::new() })
}
