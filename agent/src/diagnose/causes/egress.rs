//! The proxy or tunnel by which an egress selector has the apiserver reach the cluster.

use std::{fmt::Display, time::Duration};

use super::{Definition, Rule, Verdict, webhook};
use crate::model::{CallStage, Cause, Command, Egress, Hop, TunnelError, TunnelKind, fix};

/// A tunnel's far end reports a silent pod after 5 s. If no word has come by this time, the tunnel is at fault.
const FAR_END_REPORTS_WITHIN: Duration = Duration::from_millis(5500);
/// A pod turns down a TLS hello sooner than this. What comes later is the tunnel's own error.
const POD_REACTS_WITHIN: Duration = Duration::from_secs(2);

pub const TUNNELLED: Definition = Definition {
    hop: Some(Hop::Apiserver),
    rule: Rule::Risk,
    meaning: "The apiserver sends cluster traffic through a tunnel, so no connection to a webhook behind a Service is made on \
        this host. Calls are still counted, and judged by the tunnel's errors and by how far they got. What becomes of \
        the packets beyond the tunnel is not seen.",
    confirm: "The file in `--egress-selector-config-file` has a `cluster` selection whose `proxyProtocol` is not `Direct`.",
    fix: "Watch the tunnel's far end too, which makes the real connections. For Konnectivity, run hookwatch on the workers \
        with `--process proxy-agent`, or set the chart's `tunnelAgents.enabled`.",
};

pub fn tunnelled(egress: Egress) -> Option<Verdict> {
    let summary = match egress {
        Egress::Direct | Egress::Proxy(_) | Egress::OwnProxy => return None,
        Egress::Tunnel(_) => {
            "The apiserver reaches the cluster through a tunnel, where its connections to webhooks cannot be followed"
        }
        Egress::Unreadable => {
            "The apiserver has an egress selector file that could not be read; if it sets up a tunnel, connections to webhooks cannot be followed"
        }
    };
    Some(Verdict::new(Cause::Tunnelled, summary, "To learn where packets die beyond the tunnel, watch its agents too"))
}

/// A product is named only where nothing else could be meant.
struct Wording {
    name: String,
    /// What dials the pods.
    far_end: &'static str,
    repair: &'static str,
}

fn wording(egress: Egress) -> Wording {
    let (name, far_end, repair) = match egress {
        Egress::Proxy(address) => (
            format!("egress proxy at {address}"),
            "the egress proxy",
            "Check that the proxy runs, and read its log: `ss -ltnp` names its process",
        ),
        Egress::OwnProxy | Egress::Tunnel(TunnelKind::K3sAgents) => (
            "k3s server's own egress proxy".into(),
            "k3s",
            "Read the k3s server's log, and check that the pod's node is connected to it",
        ),
        Egress::Tunnel(TunnelKind::Grpc) => (
            "Konnectivity tunnel".into(),
            "the konnectivity-agent pods",
            "Check konnectivity-server on the control plane, and that the konnectivity-agent pods are connected to it",
        ),
        _ => (
            "tunnel".into(),
            "the tunnel's far end",
            "Check that the tunnel's server runs, and that its far end in the cluster is connected to it. The file in \
             --egress-selector-config-file says where that server is",
        ),
    };
    Wording { name, far_end, repair }
}

pub const TUNNEL_FAILED: Definition = Definition {
    hop: Some(Hop::Network),
    rule: Rule::Reported,
    meaning: "The egress proxy or tunnel failed the call, and not the webhook. Its server is down or silent, or no agent is \
        connected to it.",
    confirm: "`kubectl logs` and `kubectl exec` fail too. The apiserver's log says `No agent available` or `proxy error`.",
    fix: "Check the tunnel's server and its far end in the cluster. For Konnectivity those are konnectivity-server and the \
        konnectivity-agent pods, which must reach its agent port, usually 8132. In k3s and RKE2 the proxy is part of the \
        server: read its log.",
};

pub fn tunnel_failed(egress: Egress, who: impl Display) -> Verdict {
    let Wording { name, repair, .. } = wording(egress);
    Verdict::new(Cause::TunnelFailed, format!("The {name} failed the call to {who}"), repair)
}

pub const BACKEND_UNREACHABLE: Definition = Definition {
    hop: Some(Hop::Backend),
    rule: Rule::Reported,
    meaning: "The tunnel works. Its far end could not connect to the pod, and does not say why: nothing listens on the port, the \
        pod is gone, or something on the way rejects the connection.",
    confirm: "`kubectl logs` works for other pods. The log of the tunnel's far end has the error of its dial.",
    fix: "Check that the pod runs and listens on the Service's `targetPort`, then the network policies that select it.",
};

pub fn backend_unreachable(egress: Egress, who: impl Display) -> Verdict {
    let Wording { name, far_end, .. } = wording(egress);
    let fix = format!(
        "Check that the pod runs and listens on the Service's targetPort, and that no network policy or firewall rejects {far_end}"
    );
    Verdict::new(
        Cause::BackendUnreachable,
        format!("The {name} works, and its far end could not connect to {who}"),
        fix,
    )
}

pub fn by_error(egress: Egress, who: impl Display, error: TunnelError) -> Verdict {
    let Wording { name, far_end, .. } = wording(egress);
    match error {
        TunnelError::Broken => tunnel_failed(egress, who),
        TunnelError::PodUnreachable => backend_unreachable(egress, who),
        TunnelError::PodSilent => Verdict::new(
            Cause::SynUnanswered,
            format!("The {name} works, and its far end gets no answer to its SYN to {who}"),
            format!(
                "Allow TCP from {far_end} to the pod's port in firewalls and network policies, and check the pod's node"
            ),
        ),
        TunnelError::AddressNotAllowed => Verdict::new(
            Cause::NoRoute,
            format!("The control plane may not dial {who}: the pod is on an overlay network that it has no route to"),
            "Run the webhook with `hostNetwork: true`, on a port that is free on the nodes, and allow that port from the control plane",
        ),
    }
}

/// For a call that has waited so long at its stage, in a tunnel. `None` if its stage is not known.
pub fn by_stage(egress: Egress, who: impl Display, stage: Option<(CallStage, Duration)>) -> Verdict {
    let Wording { name, repair, .. } = wording(egress);
    let undecided = |summary: String| {
        Verdict::new(
            Cause::Unknown,
            summary,
            fix!["Run ", Command::hookwatch("check --via", "apiserver"), ", which tells the two apart"],
        )
    };
    // k3s and RKE2 give their own dials longer than a call has.
    let reports_soon = matches!(egress, Egress::Tunnel(TunnelKind::Grpc | TunnelKind::HttpConnect));
    match stage {
        Some((CallStage::Dialling, _)) => Verdict::new(
            Cause::TunnelFailed,
            format!("The {name} does not accept the connection for the call to {who}"),
            repair,
        ),
        Some((CallStage::AskingTunnel, waited)) if reports_soon && waited > FAR_END_REPORTS_WITHIN => Verdict::new(
            Cause::TunnelFailed,
            format!("The {name} was asked for {who} and has said nothing, not even that its own dial timed out"),
            repair,
        ),
        Some((CallStage::AskingTunnel, _)) => undecided(format!(
            "The {name} has not connected to {who}: either the tunnel is cut, or the pod's port is filtered"
        )),
        // Some of them say that they have connected before they dial.
        Some((CallStage::Handshaking, _)) if egress == Egress::Tunnel(TunnelKind::HttpConnect) => undecided(format!(
            "The TLS hello for {who} went into the {name} and has no answer: either the pod is frozen, or the tunnel does not reach it"
        )),
        Some((CallStage::Handshaking, _)) => webhook::hello_unanswered(who),
        Some((CallStage::Sent { is_new: true, .. }, _)) => Verdict::new(
            Cause::SlowResponse,
            format!(
                "{who} has just completed a TLS handshake through the {name}, so the way is open, and it has not answered the request"
            ),
            webhook::LOOK_AT_THE_WEBHOOK,
        ),
        Some((CallStage::Sent { is_new: false, .. }, _)) | None => undecided(format!(
            "The call to {who} has no answer behind the {name}: either the webhook is slow, or the tunnel is cut"
        )),
    }
}

/// Whether what ended a handshake is the tunnel's own late error, and not the pod's answer. A tunnel that
/// says that it has connected before it dials has no other way to report.
pub fn is_late_error(egress: Egress, stage: Option<(CallStage, Duration)>) -> bool {
    egress == Egress::Tunnel(TunnelKind::HttpConnect)
        && matches!(stage, Some((CallStage::Handshaking, waited)) if waited > POD_REACTS_WITHIN)
}
