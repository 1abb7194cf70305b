//! The NetworkPolicies that may stop a call.

use std::net::SocketAddr;

use super::Verdict;
use crate::{
    diagnose::targets::Target,
    model::{CallSource, Cause, Evidence, NetworkPolicy, fix},
};

/// The policies that select the pod at an address, if none of them may admit the call.
pub fn suspects(target: &Target, address: SocketAddr, source: CallSource) -> Vec<String> {
    let pod = target.pod(address);
    // Without the pod, only the labels that its Service selects it by are known.
    let selects = |policy: &NetworkPolicy| {
        pod.map_or(policy.pods.selects_by_some(&target.selector), |pod| Some(policy.pods.selects(&pod.labels)))
    };
    let may_admit =
        |policy: &NetworkPolicy| policy.ingress.iter().any(|rule| rule.may_admit(source, address.port(), pod));
    if pod.is_some_and(|pod| pod.host_network)
        || target.policies.iter().any(|it| selects(it) != Some(false) && may_admit(it))
    {
        return Vec::new();
    }
    let namespace = target.server.service().map_or("", |service| service.parts().0);
    let selecting = target.policies.iter().filter(|policy| selects(policy) == Some(true));
    selecting.take(8).map(|policy| format!("{namespace}/{}", policy.name)).collect()
}

/// For a dial of the apiserver's that was stopped, where only its error is known.
pub fn with_suspects(verdict: Verdict, target: &Target, address: SocketAddr, source: CallSource) -> Verdict {
    let (suspects, port) = (suspects(target, address, source), address.port());
    let Some(first) = suspects.first() else { return verdict };
    let suspicion = format!("NetworkPolicy {first} selects the pod, and none admits the control plane to port {port}");
    let caller = match source {
        CallSource::SomePod => {
            "selectors for the pods at the end of the control plane's tunnel, such as konnectivity-agent"
        }
        CallSource::Host(_) | CallSource::SomeHost => "an ipBlock for the control plane",
    };
    let admit =
        format!("Add an ingress rule to the NetworkPolicy {first} for port {port}, with no `from` or with {caller}");
    let verdict = match verdict.cause {
        // Go reports an ICMP "port unreachable" as it does a closed port.
        Cause::Refused => {
            let pod = target.endpoint(address).and_then(|it| it.pod.as_deref()).unwrap_or("POD");
            let forward = target.kubectl("port-forward").arg(pod).arg(port);
            let fix = fix![admit, ". If ", forward, ", which no policy stops, is refused too, then the port is closed"];
            Verdict::new(Cause::Refused, format!("The connection to {address} is rejected. The {suspicion}"), fix)
        }
        Cause::SynUnanswered | Cause::IcmpUnreachable | Cause::BackendUnreachable => {
            verdict.saying_also(format!("A suspect: the {suspicion}")).first(admit)
        }
        _ => return verdict,
    };
    suspects.into_iter().map(|name| Evidence::NetworkPolicy { name }).fold(verdict, Verdict::with)
}
