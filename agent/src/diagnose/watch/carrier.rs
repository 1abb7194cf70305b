//! What carries a call to its server: a socket of the apiserver's own, a tunnel or a proxy.

use std::time::Duration;

use crate::diagnose::{
    causes::{Verdict, egress, proxy, webhook},
    targets::Scope,
};
use crate::model::{
    CallSocket, CallStage, CallWay, Egress, Moment, Process, Proxy, TunnelKind, WebhookAddress, WebhookKind,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carrier {
    OwnSocket,
    /// The apiserver calls itself, and passes the call on to an aggregated API.
    Aggregator,
    Egress(Egress),
    HttpsProxy,
}

/// All that is known of a call's way.
#[derive(Clone, Copy, Debug)]
pub struct CallRoute {
    pub carrier: Carrier,
    /// `None` until the uprobes show a step, which they may never do.
    pub way: Option<CallWay>,
}

impl CallRoute {
    /// `server` is the one that the call itself names.
    pub fn expected(process: &Process, kind: WebhookKind, server: Option<&WebhookAddress>) -> Self {
        // The egress selector's choice for the cluster does not apply to a webhook's own URL.
        let is_in_the_cluster = kind == WebhookKind::Aggregated || server.is_some_and(|it| it.service().is_some());
        let carrier = match process.profile.egress {
            _ if server.is_some_and(WebhookAddress::is_the_apiserver) => Carrier::Aggregator,
            egress if egress.is_indirect() && is_in_the_cluster => Carrier::Egress(egress),
            _ => Carrier::OwnSocket,
        };
        Self { carrier, way: None }
    }

    pub fn advance(&mut self, way: CallWay, process: &Process, server: Option<&WebhookAddress>, scope: &Scope) {
        let is_the_proxy = |socket: CallSocket| {
            let (asked, proxy) = (socket.asked(), process.profile.proxy.as_ref().and_then(Proxy::host_and_port));
            let Some((host, _)) = proxy.filter(|(_, port)| *port == asked.port()) else { return false };
            match host.parse() {
                Ok(ip) => asked.ip() == ip,
                Err::<std::net::IpAddr, _>(_) => {
                    scope.target(process, asked).is_none() && server.is_none_or(|server| server.port() != asked.port())
                }
            }
        };
        let leads_to_a_pod = |socket: CallSocket| {
            !socket.asked().ip().is_loopback() && !process.profile.other_ports.contains(&socket.asked().port())
        };
        self.carrier = match self.carrier {
            // Its socket leads to the apiserver itself.
            Carrier::Aggregator => return,
            Carrier::OwnSocket if way.tunnelled_to.is_some() => Carrier::Egress(Egress::Tunnel(TunnelKind::Unknown)),
            // That proxy is only assumed from k3s's settings, and the socket shows whether it is used.
            Carrier::Egress(Egress::OwnProxy)
                if way.tunnelled_to.is_none() && way.socket.is_some_and(leads_to_a_pod) =>
            {
                Carrier::OwnSocket
            }
            Carrier::OwnSocket if way.socket.is_some_and(is_the_proxy) => Carrier::HttpsProxy,
            carrier => carrier,
        };
        self.way = Some(way);
    }

    /// The socket, if it leads to the call's server.
    pub fn own_socket(&self) -> Option<CallSocket> {
        self.way?.socket.filter(|_| self.carrier == Carrier::OwnSocket)
    }

    /// The address that the apiserver has dialled, or has asked a tunnel for.
    pub fn destination(&self) -> Option<std::net::SocketAddr> {
        self.own_socket().map(|socket| socket.asked()).or(self.way?.tunnelled_to)
    }

    pub fn egress(&self) -> Egress {
        if let Carrier::Egress(egress) = self.carrier { egress } else { Egress::Direct }
    }

    /// Its stage, and how long it has been at it.
    pub fn stage(&self, now: Moment) -> Option<(CallStage, Duration)> {
        self.way.map(|way| (way.stage, now.since(way.since)))
    }

    /// Why a call waits, for one that has no flow of its own to show it.
    pub fn verdict_by_stage(
        &self,
        process: &Process,
        server: Option<&WebhookAddress>,
        who: &str,
        now: Moment,
    ) -> Option<Verdict> {
        Some(match (self.carrier, self.way.map(|way| way.stage)) {
            (Carrier::OwnSocket | Carrier::Aggregator, _) => return None,
            (Carrier::Egress(egress), _) => egress::by_stage(egress, who, self.stage(now)),
            (Carrier::HttpsProxy, Some(CallStage::Handshaking)) => webhook::hello_unanswered(who),
            (Carrier::HttpsProxy, Some(CallStage::Sent { is_new, .. })) => proxy::unanswered(who, is_new),
            (Carrier::HttpsProxy, _) => proxy::call_failed(&process.profile, server, who, None),
        })
    }
}
