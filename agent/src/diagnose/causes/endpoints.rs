//! Why a Service has no ready endpoint.

use super::Verdict;
use crate::{
    diagnose::targets::Target,
    model::{Cause, Evidence, PodState, ServiceName, label_selector, shell_word},
};

pub fn no_endpoints(target: &Target) -> Option<Verdict> {
    let service = target.server.service().filter(|_| target.has_no_endpoints())?;
    let Some(pods) = &target.pods else { return Some(service_empty(service)) };
    let kubectl = format!("kubectl -n {}", shell_word(service.parts().0));
    let selector = label_selector(&target.selector);
    let Some(pod) = pods.iter().min_by_key(|pod| &pod.state) else {
        let fix = format!(
            "Install the webhook or scale it up, or correct the selector: compare `{kubectl} get pods --show-labels`"
        );
        return Some(empty(service, &format!(": its selector {selector} matches no pod"), fix));
    };
    let name = shell_word(&pod.name);
    let (state, fix) = match &pod.state {
        PodState::OutOfMemory => (
            "was killed, out of memory (OOMKilled)".into(),
            format!("Raise its memory limit: `{kubectl} describe pod {name}`"),
        ),
        PodState::CrashLooping => (
            "is crash-looping (CrashLoopBackOff)".into(),
            format!("See why it exits: `{kubectl} logs --previous {name}`"),
        ),
        PodState::Pending(reason) => {
            let reason = if reason.is_empty() { String::new() } else { format!(" ({reason})") };
            (format!("is Pending{reason}"), format!("See what it waits for: `{kubectl} describe pod {name}`"))
        }
        PodState::NotReady => (
            "runs, and fails its readiness probe".into(),
            format!("See the probe's error: `{kubectl} describe pod {name}`"),
        ),
        PodState::Ended => {
            ("is terminating or has ended".into(), format!("See why no new pod comes: `{kubectl} get events`"))
        }
        PodState::Ready => (
            "is ready, and is not listed".into(),
            "If this lasts, check that the pod has the Service's targetPort, and that the controller manager runs"
                .into(),
        ),
    };
    let evidence = pods.iter().take(8).map(|pod| Evidence::Pod { name: pod.name.clone(), state: pod.state.clone() });
    Some(evidence.fold(empty(service, &format!(": its pod {} {state}", pod.name), fix), Verdict::with))
}

/// For when its pods are not known.
pub fn service_empty(service: &ServiceName) -> Verdict {
    let (namespace, name) = service.parts();
    empty(
        service,
        "",
        format!(
            "Get the webhook's pods running and ready: `kubectl -n {namespace} describe service {name}` shows the selector"
        ),
    )
}

fn empty(service: &ServiceName, why: &str, fix: String) -> Verdict {
    Verdict::new(Cause::NoEndpoints, format!("The Service {service} has no ready endpoint{why}"), fix)
        .with(Evidence::Endpoints { ready: Vec::new() })
}
