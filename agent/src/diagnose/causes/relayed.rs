//! What the apiserver's own dial to a pod shows.

use std::{collections::BTreeSet, net::SocketAddr};

use super::{Verdict, by_error, egress, tls, webhook};
use crate::model::{
    CallError, CallSource, Cause, Egress, Evidence, Provider, Reach, RelayReply, Relayed, TlsFault, TunnelError,
    Webhook, WebhookKind, listed,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RelayFault {
    Tunnel(TunnelError),
    /// No port of the pod answers.
    DeadNetwork,
    Unreachable,
    Filtered {
        port: u16,
    },
    LargePacketsVanish,
    Closed,
    PlainHttp,
    Frozen,
    /// It speaks TLS, and then keeps a plain GET waiting.
    Hangs,
    /// It hangs up, or refuses the apiserver's TLS.
    HangsUp,
    /// The dial fails with an error that is not known.
    Unknown,
}

impl RelayFault {
    /// `None` if the pod answered, or was not dialled.
    pub fn of(Relayed { https, plain, other_port, tunnel }: &Relayed, port: u16) -> Option<Self> {
        use RelayReply::*;
        Some(match (https, plain) {
            (Answered(_) | NotPossible(_) | Inconclusive(_) | WebhookFailed { .. }, _) => return None,
            (HungUp, _) => Self::HangsUp,
            (Failed(_), _) => Self::Unknown,
            (Tunnel(TunnelError::PodSilent, _), _) if other_port.is_some() => Self::Filtered { port },
            (Tunnel(error, _), _) => Self::Tunnel(*error),
            // A tunnel's far end reports a silent pod after 5 s. With no word at all, it never got the request.
            (Silence, Some(Silence)) if other_port.is_none() && tunnel.is_some() => Self::Tunnel(TunnelError::Broken),
            (Unreachable, _) => Self::Unreachable,
            (Refused, _) => Self::Closed,
            // A TLS server that runs turns a plain request down at once, and that takes only small packets.
            (HandshakeTimedOut, Some(Answered(400) | HungUp)) => Self::LargePacketsVanish,
            // A tunnel that says that it has connected before it dials gives its error in the pod's place.
            (HandshakeTimedOut | NotTls, Some(Answered(502..=504))) | (NotTls, Some(Silence)) if tunnel.is_some() => {
                Self::Tunnel(TunnelError::PodUnreachable)
            }
            (HandshakeTimedOut, Some(Answered(_))) => Self::PlainHttp,
            (HandshakeTimedOut | NotTls, Some(Tunnel(..))) => Self::Tunnel(TunnelError::PodUnreachable),
            (NotTls, _) => Self::PlainHttp,
            (HandshakeTimedOut, _) => Self::Frozen,
            (Silence, Some(plain)) if plain.is_from_the_pod() => Self::Hangs,
            (Silence | DialTimedOut, _) if other_port.is_some() => Self::Filtered { port },
            (Silence | DialTimedOut, _) => Self::DeadNetwork,
        })
    }

    /// Whether it is one fault however many webhooks it hits.
    pub fn is_shared(self) -> bool {
        matches!(
            self,
            Self::Tunnel(TunnelError::Broken | TunnelError::PodSilent)
                | Self::DeadNetwork
                | Self::Unreachable
                | Self::Filtered { .. }
                | Self::LargePacketsVanish
        )
    }

    /// `endpoints` are those that have it. There is at least one.
    pub fn verdict(self, endpoints: &[SocketAddr], provider: Option<Provider>, egress: Egress) -> Verdict {
        let first = endpoints[0];
        let who =
            if endpoints.len() == 1 { first.to_string() } else { format!("{first} and {} more", endpoints.len() - 1) };
        let ports = listed(&Vec::from_iter(BTreeSet::from_iter(endpoints.iter().map(SocketAddr::port))));
        let allow = if call_source(provider, egress) == CallSource::SomePod {
            format!(
                "Allow TCP from the pods at the end of the control plane's tunnel, such as konnectivity-agent, to port {ports} (the pod's port, not the Service's) in the network policies that select the pod, and between the nodes"
            )
        } else {
            format!(
                "Allow TCP from the control plane to port {ports} (the pod's port, not the Service's) {}",
                rule(provider, &ports)
            )
        };
        let or_the_network =
            format!("{allow}. If that is allowed, check the CNI, the routes to the pods and their nodes");
        match self {
            Self::Tunnel(error) => egress::by_error(egress, &who, error),
            Self::Filtered { port } => {
                let summary = format!(
                    "The apiserver gets no answer from {who}, though another port of the pod answers: port {port} is filtered"
                );
                Verdict::new(Cause::SynUnanswered, summary, allow)
                    .with(Evidence::Probe { reach: Reach::Pod, last_hop: None })
            }
            Self::DeadNetwork => {
                let summary = format!(
                    "The apiserver gets no answer from {who}, on any port: the pod network is dead, or a firewall drops them all"
                );
                Verdict::new(Cause::SynUnanswered, summary, or_the_network)
                    .with(Evidence::Probe { reach: Reach::NotThePod, last_hop: None })
            }
            Self::Unreachable => Verdict::new(
                Cause::IcmpUnreachable,
                format!(
                    "The apiserver is told that {who} is unreachable: its host or a router has no route, or a firewall rejects the SYN"
                ),
                or_the_network,
            ),
            Self::LargePacketsVanish => Verdict::new(
                Cause::MtuBlackhole,
                format!(
                    "The apiserver's TLS handshake with {who} times out, while a small request is answered: large packets vanish"
                ),
                "Lower the CNI's MTU to the network's less the overlay's header, or allow ICMP \"too big\" on the way",
            ),
            Self::HangsUp => tls::tls_failed(
                who,
                WebhookKind::Validating,
                &TlsFault::Other("the server refuses it, or hangs up just after".into()),
            ),
            Self::Unknown => Verdict::new(
                Cause::Unknown,
                format!("The apiserver's dial to {who} fails, with an error that hookwatch does not know"),
                "Look for that error in the apiserver's log, and in the log of any tunnel or proxy that it dials through",
            ),
            Self::Closed => webhook::not_listening(who),
            Self::PlainHttp => tls::not_tls(who, None),
            Self::Frozen => webhook::hello_unanswered(who),
            Self::Hangs => Verdict::new(
                Cause::SlowResponse,
                format!(
                    "The apiserver reaches {who}, which does not answer a plain GET, and may keep reviews waiting too"
                ),
                webhook::LOOK_AT_THE_WEBHOOK,
            ),
        }
    }
}

/// Where the apiserver's dials come from, as the pod sees them. AKS always has a tunnel.
pub fn call_source(provider: Option<Provider>, egress: Egress) -> CallSource {
    if egress.is_tunnel() || provider == Some(Provider::Aks) { CallSource::SomePod } else { CallSource::SomeHost }
}

/// For a webhook that is called for `pods/proxy`, and whose failure refused that request.
pub fn own_call_failed(webhook: &Webhook, error: &CallError, egress: Egress) -> Verdict {
    let verdict = by_error::verdict(error, webhook.id.kind, Some(&webhook.server), &webhook.server.name(), egress).unwrap_or_else(|| {
        Verdict::new(
            Cause::Unknown,
            format!("The apiserver refused a request for pods/proxy, because its call to {} failed", webhook.id.name),
            "Check that firewalls let the control plane reach the pod's port, then read the webhook's log. `hookwatch check` on a master tells the two apart",
        )
    });
    let is_quoted = verdict.cause == Cause::BadResponse;
    verdict.quoting((!is_quoted).then_some(&error.text))
}

fn rule(provider: Option<Provider>, ports: &str) -> String {
    match provider {
        Some(Provider::Gke) => format!(
            "with a GKE firewall rule, since the cluster's own allows only 443 and 10250: `gcloud compute firewall-rules create NAME \
             --network NETWORK --source-ranges CONTROL_PLANE_RANGE --target-tags NODE_TAG --allow tcp:{}`",
            ports.replace(", ", ",tcp:")
        ),
        Some(Provider::Eks) => "in the EKS node security group, with the cluster security group as the source".into(),
        Some(Provider::Aks) | None => {
            "in firewalls and network policies: on GKE a firewall rule, on EKS the node security group".into()
        }
    }
}

/// For a call that gets no answer, while each pod answers the same review when the apiserver passes it on.
pub fn dead_cluster_ip(target: &str, cluster_ip: std::net::SocketAddr) -> Verdict {
    Verdict::new(
        Cause::NoServiceRule,
        format!(
            "The ClusterIP {cluster_ip} of {target} does not work on a master: a call to it gets no answer, and each of its pods answers the same review"
        ),
        "Get kube-proxy or its replacement running on the masters, or start kube-apiserver with `--enable-aggregator-routing`",
    )
}
