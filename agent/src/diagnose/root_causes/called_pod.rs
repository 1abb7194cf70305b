//! What the watched state of the pod that was called explains, with no dossier. The first rule that holds wins.
//!
//! A diagnosis gets this once, when it is made, since the pod may be gone by the time that it is read.

use std::time::Duration;

use super::{explanation::Explanation, pod_trouble::EXIT_EXPLAINS_FOR};
use crate::{
    diagnose::targets::Target,
    model::{
        Cause, Certainty, Command, Diagnosis, Endpoint, Evidence, Fix, KUBELET_PORT, Pod, PodState, RootRule, Sidecar,
        WallTime, fix,
    },
};
/// A pod that has never restarted may need this long to listen and to become ready.
pub(super) const STARTING: Duration = Duration::from_secs(60);
struct Facts<'a> {
    cause: Cause,
    evidence: &'a [Evidence],
    target: &'a Target,
    /// `None` for a pod that is no ready endpoint.
    endpoint: Option<&'a Endpoint>,
    /// `None` if it is not among the pods that are known.
    pod: Option<&'a Pod>,
    age: Option<Duration>,
    now: WallTime,
    /// The fix for its cause in general.
    usual_fix: &'a Fix,
}

pub fn fit(diagnosis: Diagnosis, target: &Target, now: WallTime) -> Diagnosis {
    let endpoint =
        diagnosis.far_end().and_then(|address| target.endpoint(address)).or_else(|| only_endpoint(&diagnosis, target));
    let pod = match endpoint {
        _ if diagnosis.cause == Cause::NoEndpoints => target.pods.iter().flatten().min_by_key(|pod| &pod.state),
        Some(endpoint) => target.pod(endpoint.address),
        None => return diagnosis,
    };
    let age = pod.and_then(|pod| pod.started).map(|started| now.since(started));
    let facts = Facts {
        cause: diagnosis.cause,
        evidence: &diagnosis.evidence,
        target,
        endpoint,
        pod,
        age,
        now,
        usual_fix: &diagnosis.fix,
    };
    let rules = [terminating, unselected, kubelet_answers, sidecar, wrong_port, bad_revision, crashing];
    let explanation = rules.iter().find_map(|rule| rule(&facts));
    // A pod that is only starting is no reason, since it soon works or shows one.
    let fitted = match (explanation, starting(&facts)) {
        (None, Some((sentence, fix))) => Diagnosis { fix, ..diagnosis }.saying_also(sentence),
        (explanation, _) => match explanation.or_else(|| unlike_its_siblings(&facts)) {
            Some(Explanation { root_cause, fix }) => {
                Diagnosis { root_cause: Some(root_cause.into()), fix: fix.unwrap_or(diagnosis.fix), ..diagnosis }
            }
            None => return diagnosis,
        },
    };
    fitted.with(pod.map(|pod| Evidence::FailingPod {
        name: pod.name.clone(),
        age_seconds: age.map(|age| age.as_secs()),
        restarts: pod.restarts,
        terminating: pod.is_terminating,
        sidecar: pod.sidecar.as_ref().map(|sidecar| sidecar.container.clone()),
    }))
}

/// For a diagnosis that does not say which pod it was.
fn only_endpoint<'a>(diagnosis: &Diagnosis, target: &'a Target) -> Option<&'a Endpoint> {
    let [only] = target.endpoints.as_deref()? else { return None };
    diagnosis.subject.ends.backend.is_none().then_some(only)
}

impl Facts<'_> {
    fn is_not_listening(&self) -> bool {
        matches!(self.cause, Cause::Refused | Cause::BackendUnreachable)
            && !self.evidence.iter().any(|it| matches!(it, Evidence::NetworkPolicy { .. }))
    }

    /// The pods that have been seen to work while this one fails.
    fn working_siblings(&self) -> Vec<&Pod> {
        let addresses = self.evidence.iter().flat_map(|evidence| match evidence {
            Evidence::OthersAnswer { backends } => &backends[..],
            _ => &[],
        });
        addresses.filter_map(|address| self.target.pod(*address)).collect()
    }
}

fn terminating(facts: &Facts) -> Option<Explanation> {
    let is_terminating = facts.endpoint?.terminating || facts.pod.is_some_and(|pod| pod.is_terminating);
    let name = facts.endpoint?.pod.as_deref().unwrap_or("behind it");
    let summary = format!("The pod {name} was terminating, and stopped before its calls had drained");
    let fix = "Have the webhook drain: on SIGTERM it must serve until it has left the Service, finish its calls, and close its connections. A preStop sleep of 10 s covers the first part";
    (is_terminating && (facts.cause == Cause::Reset || facts.is_not_listening()))
        .then(|| Explanation::new(RootRule::NoDraining, Certainty::Correlated, summary).fixed_by(fix))
}

/// The list of pods may lag behind, but not for an endpoint that names none.
fn unselected(facts: &Facts) -> Option<Explanation> {
    let (endpoint, target) = (facts.endpoint.filter(|_| facts.cause.is_the_servers_fault())?, facts.target);
    let selects_pods = target.pods.as_ref().is_some_and(|pods| !pods.is_empty());
    let service = target.server.service().filter(|_| selects_pods && endpoint.pod.is_none())?.parts().1;
    let summary = format!("The endpoint {} is none of the pods that the Service selects", endpoint.address);
    let slices = target.kubectl("get endpointslices -l").arg(format!("kubernetes.io/service-name={service}"));
    let fix = fix!["Delete the EndpointSlice that was made by hand or left behind: see ", slices];
    Some(Explanation::new(RootRule::WrongSelector, Certainty::Correlated, summary).fixed_by(fix))
}

fn show_certificate(address: std::net::SocketAddr) -> Command {
    Command::on_the_host("openssl s_client -connect").arg(address)
}

fn kubelet_answers(facts: &Facts) -> Option<Explanation> {
    let address = facts.endpoint.map(|endpoint| endpoint.address).filter(|address| address.port() == KUBELET_PORT)?;
    facts.evidence.contains(&Evidence::ForeignCertificate).then(|| Explanation::new(RootRule::WrongPort, Certainty::Possible, format!("Port {KUBELET_PORT} is also the kubelet's, which answers in the pod's place on Fargate or with hostNetwork")).fixed_by(fix![
            "If ",
            show_certificate(address),
            format!(" shows a node's name, move the webhook and the Service's targetPort to another port than {KUBELET_PORT}. Otherwise: "),
            facts.usual_fix.clone()
        ]))
}

fn sidecar(facts: &Facts) -> Option<Explanation> {
    let (pod, address) = (facts.pod?, facts.endpoint?.address);
    let Sidecar { container, annotation, exempt_ports } =
        pod.sidecar.as_ref().filter(|it| !it.exempt_ports.contains(&address.port()))?;
    let is_like_a_proxy = |evidence: &Evidence| {
        matches!(evidence, Evidence::ForeignCertificate | Evidence::HttpStatus { status: 403 | 503 })
    };
    if facts.cause != Cause::TlsFailed && !facts.evidence.iter().any(is_like_a_proxy) {
        return None;
    }
    let ports = Vec::from_iter(exempt_ports.iter().chain([&address.port()]).map(u16::to_string)).join(",");
    Some(Explanation::new(RootRule::Sidecar, Certainty::Possible, format!(
            "The pod {} has the sidecar {container}, which takes connections to this port, and the apiserver is outside the mesh",
            pod.name
        )).fixed_by(fix![
            format!(
                "Exempt the port from the mesh: add the annotation `{annotation}: \"{ports}\"` to the pod's template. If "
            ),
            show_certificate(address),
            " shows the webhook's own certificate, the sidecar passes it through, and the fault is the webhook's"
        ]))
}

fn wrong_port(facts: &Facts) -> Option<Explanation> {
    let (pod, port) = (facts.pod?, facts.endpoint?.address.port());
    let name_of = |port: u16| pod.named_ports.iter().find(|(_, own)| **own == port).map(|(name, _)| name);
    let is_for_plain_http = |port| {
        name_of(port)
            .is_some_and(|name| ["metrics", "health", "probe"].iter().any(|word| name.contains(word)) || name == "http")
    };
    let is_wrong = match facts.cause {
        Cause::NotTls => is_for_plain_http(port) || !pod.ports.contains(&port),
        _ => facts.is_not_listening() && !pod.ports.contains(&port),
    };
    let right = *pod.ports.iter().find(|other| is_wrong && **other != port && !is_for_plain_http(**other))?;
    let named = |port| name_of(port).map_or(format!("{port}"), |name| format!("{port} ({name})"));
    let service = facts.target.server.service()?.parts().1;
    Some(
        Explanation::new(
            RootRule::WrongPort,
            Certainty::Possible,
            format!(
                "The Service sends calls to port {}, and the pod {} declares port {}",
                named(port),
                pod.name,
                named(right)
            ),
        )
        .fixed_by(fix![
            format!("Make the Service's targetPort {right}, if that is where the webhook serves TLS: "),
            facts.target.kubectl("patch service").arg(service).arg("-p").arg(
                serde_json::json!({"spec": {"ports": [{"port": facts.target.server.port(), "targetPort": right}]}})
            )
        ]),
    )
}

fn bad_revision(facts: &Facts) -> Option<Explanation> {
    let (pod, siblings) = (facts.pod.filter(|_| facts.cause.is_the_servers_fault())?, facts.working_siblings());
    let is_older =
        |other: &&Pod| other.owner == pod.owner && other.revision() != pod.revision() && other.started <= pod.started;
    let owner = pod.owner.as_ref().filter(|_| !siblings.is_empty() && siblings.iter().all(is_older))?;
    let (undo, logs) = (facts.target.kubectl("rollout undo").arg(owner), facts.target.kubectl("logs").arg(&pod.name));
    Some(
        Explanation::new(
            RootRule::BadRollout,
            Certainty::Correlated,
            format!(
                "A rollout of {owner} is under way: the pod {} is of the new revision, and the old one works",
                pod.name
            ),
        )
        .fixed_by(fix!["Go back with ", undo, ", and see ", logs, " for what is wrong with the new one"]),
    )
}

fn crashing(facts: &Facts) -> Option<Explanation> {
    let pod = facts.pod.filter(|pod| pod.restarts > 0 && (facts.cause == Cause::Reset || facts.is_not_listening()))?;
    if pod.running_again_since.is_some_and(|since| facts.now.since(since) > EXIT_EXPLAINS_FOR) {
        return None;
    }
    let (exit, on_the_pod) = (pod.last_exit.as_deref()?, |start| facts.target.kubectl(start).arg(&pod.name));
    let fix = match exit {
        "OOMKilled" => {
            fix!["Raise its memory limit: ", on_the_pod("describe pod"), " shows it, and when the pod was last killed"]
        }
        _ => fix!["See why it exits: ", on_the_pod("logs --previous")],
    };
    Some(
        Explanation::new(
            if exit == "OOMKilled" { RootRule::OutOfMemory } else { RootRule::Crash },
            Certainty::Correlated,
            format!("The pod {} has a restart count of {}, and last ended as {exit}", pod.name, pod.restarts),
        )
        .fixed_by(fix),
    )
}

/// The sentence for its summary, and the fix.
fn starting(facts: &Facts) -> Option<(String, Fix)> {
    let (pod, age) = (facts.pod.filter(|pod| pod.restarts == 0)?, facts.age.filter(|age| *age < STARTING)?);
    let is_on_its_way = match &pod.state {
        PodState::Pending(reason) => ["", "ContainerCreating", "PodInitializing"].contains(&reason.as_str()),
        state => matches!(state, PodState::NotReady | PodState::Ready),
    };
    let step = match facts.cause {
        Cause::NoEndpoints => fix!["Wait for it, and try again: ", facts.target.kubectl("wait --for=condition=Ready pod").arg(&pod.name)],
        _ if facts.is_not_listening() => "Wait a few seconds, and try again. A readiness probe on the webhook's port keeps calls from a pod until it listens".into(),
        _ => return None,
    };
    let sentence = format!("The pod {} is starting: it is only {} s old", pod.name, age.as_secs());
    is_on_its_way.then(|| (sentence, fix![step, ". If this lasts for a minute: ", facts.usual_fix.clone()]))
}

/// Replicas that differ by design, so that a new pod would fail in the same way.
fn unlike_its_siblings(facts: &Facts) -> Option<Explanation> {
    if !facts.evidence.iter().any(|evidence| matches!(evidence, Evidence::OthersAnswer { .. })) {
        return None;
    }
    let logs = facts.target.kubectl("logs").arg(facts.endpoint?.pod.as_ref()?);
    let (sentence, fix) = if facts.evidence.contains(&Evidence::ForeignCertificate) {
        (
            "Its replicas serve different certificates",
            fix![
                "Have all replicas serve the same certificate, from one Secret, and restart those that hold an old one. ",
                logs,
                " shows whether each makes its own"
            ],
        )
    } else if facts.is_not_listening() {
        (
            "This pod counts as ready and does not listen, as when only an elected leader starts the server",
            fix![
                "Start the server in every replica, or add a readiness probe on the webhook's port. ",
                logs,
                " shows whether it waits for a lease"
            ],
        )
    } else {
        return None;
    };
    Some(Explanation::new(RootRule::ReplicasDiffer, Certainty::Possible, sentence).fixed_by(fix))
}
