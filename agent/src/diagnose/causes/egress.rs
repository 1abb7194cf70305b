//! The proxy or tunnel by which an egress selector has the apiserver reach the cluster.

use super::{Definition, Rule, Verdict};
use crate::model::{Cause, Egress, Hop};

pub const TUNNELLED: Definition = Definition {
    hop: Some(Hop::Apiserver),
    rule: Rule::Risk,
    meaning: "The apiserver sends cluster traffic through a Konnectivity tunnel, so no connection to a webhook behind a Service \
        is made on this host. Failed calls are still counted. Stalls are not seen, and a timeout's cause is `unknown`.",
    confirm: "The file in `--egress-selector-config-file` has a `cluster` selection whose `proxyProtocol` is not `Direct`.",
    fix: "Watch the Konnectivity agents, which make the real connections: run hookwatch on their nodes with `--process \
        proxy-agent --cidr SERVICE_RANGE`.",
};

pub fn tunnelled(egress: Egress) -> Option<Verdict> {
    let summary = match egress {
        Egress::Direct | Egress::Proxy(_) | Egress::OwnProxy => return None,
        Egress::Tunnel => {
            "The apiserver reaches the cluster through a tunnel, where its connections to webhooks cannot be followed"
        }
        Egress::Unreadable => {
            "The apiserver has an egress selector file that could not be read; if it sets up a tunnel, connections to webhooks cannot be followed"
        }
    };
    Some(Verdict::new(Cause::Tunnelled, summary, "To learn why a call times out, watch the tunnel's agents too"))
}

pub const TUNNEL_FAILED: Definition = Definition {
    hop: Some(Hop::Network),
    rule: Rule::Reported,
    meaning: "The egress proxy or tunnel failed the call, and not the webhook. Its server is down, or no agent is connected to it.",
    confirm: "`kubectl logs` and `kubectl exec` fail too. The apiserver's log says `No agent available` or `proxy error`.",
    fix: "Check konnectivity-server on this host and the konnectivity-agent pods, and that the nodes reach its agent port, \
        usually 8132. In k3s and RKE2 the proxy is part of the server: read its log.",
};

pub fn tunnel_failed(egress: Egress, who: &str) -> Verdict {
    let (what, fix) = match egress {
        Egress::Proxy(address) => (
            format!("egress proxy at {address}"),
            "Check that the proxy runs, and read its log: in RKE2 it is rke2-server",
        ),
        Egress::OwnProxy => (
            "server's own egress proxy".into(),
            "Read the k3s server's log, and check that the pod's node is connected to it",
        ),
        _ => (
            "tunnel".into(),
            "Check konnectivity-server on this host, and that the konnectivity-agent pods are connected to it",
        ),
    };
    Verdict::new(Cause::TunnelFailed, format!("The {what} failed the call to {who}"), fix)
}

/// For an error that the tunnel's far end has passed back.
pub fn unreachable_from_agent(address: std::net::SocketAddr, error: &str) -> Verdict {
    let fix = format!("Check the route and the firewalls from the konnectivity-agent pods to {address}");
    Verdict::new(Cause::Unknown, format!("The tunnel works, and its agent cannot reach {address} ({error})"), fix)
}

pub fn timed_out(who: &str) -> Verdict {
    let summary = format!("The call to {who} timed out behind the tunnel, where its connection cannot be followed");
    let fix =
        "Run `hookwatch check --via apiserver`. If `kubectl logs` hangs too, check konnectivity-server and its agents";
    Verdict::new(Cause::Unknown, summary, fix)
}
