//! Behind a tunnel, the error and the call's stage tell the tunnel, the way to the pod and the webhook apart.

use hookwatch::model::*;
use serde_json::json;

use crate::{
    agent::{Agent, SECOND, rejected},
    cluster::{self, PODS, healthy, webhook},
};

fn behind(kind: TunnelKind) -> Agent {
    let mut apiserver = cluster::apiserver();
    apiserver.profile.egress = Egress::Tunnel(kind);
    let mut agent = Agent::start(apiserver);
    agent.see(healthy());
    agent
}

#[test]
fn each_error_and_stage_has_its_cause() {
    use CallStage::*;
    use TunnelKind::{Grpc, HttpConnect, K3sAgents};
    let dial = |errno| ErrorKind::Dial { address: Some(PODS[0]), errno: Some(errno) };
    let sent = |is_new| Sent { protocol: Protocol::Http1, is_new };
    let table = [
        (Grpc, AskingTunnel, 0, ErrorKind::Tunnel(TunnelError::Broken), "tunnel_failed"),
        (Grpc, AskingTunnel, 0, dial(libc::ECONNREFUSED), "refused"),
        (Grpc, AskingTunnel, 0, dial(libc::EHOSTUNREACH), "backend_unreachable"),
        (Grpc, AskingTunnel, 5, ErrorKind::DialTimeout, "syn_unanswered"),
        (Grpc, AskingTunnel, 3, ErrorKind::Timeout, "unknown"),
        (Grpc, AskingTunnel, 10, ErrorKind::Timeout, "tunnel_failed"),
        (Grpc, Dialling, 10, ErrorKind::Timeout, "tunnel_failed"),
        (Grpc, Handshaking, 10, ErrorKind::HandshakeTimeout, "tls_stalled"),
        (Grpc, sent(true), 10, ErrorKind::Timeout, "slow_response"),
        (Grpc, sent(false), 10, ErrorKind::Timeout, "unknown"),
        (HttpConnect, Dialling, 0, dial(libc::ECONNREFUSED), "tunnel_failed"),
        (HttpConnect, AskingTunnel, 0, ErrorKind::Tunnel(TunnelError::PodUnreachable), "backend_unreachable"),
        (HttpConnect, AskingTunnel, 5, ErrorKind::Tunnel(TunnelError::PodSilent), "syn_unanswered"),
        (HttpConnect, AskingTunnel, 0, ErrorKind::Tunnel(TunnelError::AddressNotAllowed), "no_route"),
        (HttpConnect, Handshaking, 0, ErrorKind::NotTls, "not_tls"),
        (HttpConnect, Handshaking, 5, ErrorKind::NotTls, "backend_unreachable"),
        (HttpConnect, Handshaking, 10, ErrorKind::Timeout, "unknown"),
        (K3sAgents, AskingTunnel, 10, ErrorKind::Timeout, "unknown"),
    ];
    for (kind, stage, seconds, error, cause) in table {
        let mut agent = behind(kind);
        let call = agent.start_call(&webhook(json!({})));
        agent.tunnel(&call, stage, (stage != Dialling).then_some(PODS[0]));
        agent.wait(seconds * SECOND);
        agent.end_call(call, rejected(error.clone()));
        agent.wait(SECOND);
        let failed = agent.only("call_failed");
        assert_eq!(failed["cause"], cause, "{kind:?} {stage:?} {error:?}");
        assert_eq!(failed["pod"] == "guard-0", stage != Dialling);
        assert!(kind == Grpc || !failed.to_string().to_lowercase().contains("konnectivity"), "{failed}");
    }
}

#[test]
fn a_call_that_hangs_is_reported_meanwhile_and_its_stall_ends_with_it() {
    for (result, end) in [(CallResult::Answered, "flow_recovered"), (rejected(ErrorKind::Timeout), "flow_failed")] {
        let mut agent = behind(TunnelKind::Grpc);
        let call = agent.start_call(&webhook(json!({})));
        agent.tunnel(&call, CallStage::Handshaking, Some(PODS[1]));
        agent.wait(2 * SECOND);
        let stall = agent.only("flow_stalled");
        assert_eq!(
            [&stall["cause"], &stall["pod"], &agent.status()["targets"][0]["state"]],
            ["tls_stalled", "guard-1", "stalled"]
        );
        agent.end_call(call, result);
        agent.wait(SECOND);
        assert_eq!(agent.only(end)["flow"], stall["flow"]);
        assert_ne!(agent.status()["targets"][0]["state"], "stalled");
    }
}
