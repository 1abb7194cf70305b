//! The calls that are under way, as the uprobes show them.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use super::{
    Thresholds,
    flows::{CallAddresses, OverdueCall},
};
use crate::{
    diagnose::targets::Scope,
    model::{
        CLOCK_SLACK, CallId, Egress, FlowKey, KUBELET_PORT, Moment, Outcome, Pid, Process, Profile, Protocol,
        WebhookAddress, WebhookKind, WebhookName,
    },
};

/// For each process.
const MOST_KNOWN_SERVERS: usize = 1024;
/// Another goroutine closes the connection of a call that was given up, and on a busy host this much later.
const CLOSED_WITHIN: Duration = Duration::from_millis(500);
const DNS_PORT: u16 = 53;

#[derive(Debug)]
pub struct OpenCall {
    pid: Pid,
    pub server: Option<WebhookAddress>,
    protocol: Protocol,
    started: Moment,
    threshold: Duration,
    timeout: Option<Duration>,
    /// The flow that carries it, once it is overdue and one has been found.
    pub flow: Option<FlowKey>,
}

#[derive(Debug)]
pub struct EndedCall {
    pub process: Arc<Process>,
    pub webhook: WebhookName,
    pub server: Option<WebhookAddress>,
    pub started: Moment,
    pub ended: Moment,
    pub outcome: Outcome,
}

/// Of the calls to one server.
#[derive(Debug, Default)]
struct LatestEnds {
    answered: Option<Moment>,
    ran_out: Option<Moment>,
}

/// Which of a process's calls are seen.
#[derive(Debug)]
struct Coverage {
    kinds: Vec<WebhookKind>,
    /// Calls that started earlier are not known.
    since: Moment,
}

#[derive(Debug, Default)]
pub struct OpenCalls {
    /// Oldest first.
    calls: BTreeMap<CallId, OpenCall>,
    coverage: BTreeMap<Pid, Coverage>,
    /// The servers that each process has called, by which its dials are recognised.
    servers: BTreeMap<Pid, BTreeMap<WebhookAddress, LatestEnds>>,
}

impl OpenCall {
    /// A call that `is_relayed` goes through the apiserver itself, and on to an aggregated API.
    pub fn new(
        pid: Pid,
        webhook: &WebhookName,
        server: Option<WebhookAddress>,
        started: Moment,
        thresholds: Thresholds,
        is_relayed: bool,
    ) -> Self {
        let threshold = webhook.timeout().map_or(thresholds.response, |timeout| thresholds.response.min(timeout / 2));
        let protocol = if is_relayed {
            Protocol::Http2
        } else {
            webhook.kind.protocol(server.as_ref().is_some_and(WebhookAddress::is_on_loopback))
        };
        Self { pid, server, protocol, started, threshold, timeout: webhook.timeout(), flow: None }
    }

    fn has_run_out(&self, now: Moment) -> bool {
        self.timeout.is_some_and(|timeout| self.started + timeout <= now + CLOCK_SLACK)
    }
}

impl EndedCall {
    pub fn took(&self) -> Duration {
        self.ended.since(self.started)
    }

    /// Its Service or host. That stays the same whatever the cause, and on every master.
    pub fn server_name(&self) -> String {
        self.server.as_ref().map_or_else(|| self.webhook.name.clone(), WebhookAddress::name)
    }
}

impl OpenCalls {
    pub fn watch(&mut self, pid: Pid, kinds: Vec<WebhookKind>, since: Moment) {
        self.coverage.insert(pid, Coverage { kinds, since });
    }

    pub fn sees(&self, pid: Pid, kind: WebhookKind) -> bool {
        self.coverage.get(&pid).is_some_and(|coverage| coverage.kinds.contains(&kind))
    }

    pub fn start(&mut self, id: CallId, call: OpenCall) {
        self.calls.insert(id, call);
    }

    pub fn end(&mut self, id: CallId, outcome: Outcome, at: Moment) -> Option<OpenCall> {
        let call = self.calls.remove(&id)?;
        if let Some(latest) = call.server.as_ref().and_then(|server| self.servers.get_mut(&call.pid)?.get_mut(server)) {
            if outcome == Outcome::Answered {
                latest.answered = Some(at);
            } else if call.has_run_out(at) {
                latest.ran_out = Some(at);
            }
        }
        Some(call)
    }

    pub fn last_answer(&self, pid: Pid, server: &WebhookAddress) -> Option<Moment> {
        self.servers.get(&pid)?.get(server)?.answered
    }

    /// The servers to which a call has just reached its timeout, whether or not its end has been reported.
    pub fn running_out(&self, pid: Pid, now: Moment) -> BTreeSet<&WebhookAddress> {
        let open = self.calls.values().filter(|call| call.pid == pid && call.has_run_out(now));
        let ended = self
            .servers
            .get(&pid)
            .into_iter()
            .flatten()
            .filter(|(_, latest)| latest.ran_out > Some(now - CLOSED_WITHIN));
        open.filter_map(|call| call.server.as_ref()).chain(ended.map(|(server, _)| server)).collect()
    }

    /// After a loss of records. Returns the calls that were on a flow.
    pub fn start_again(&mut self, now: Moment) -> Vec<(CallId, FlowKey)> {
        self.coverage.values_mut().for_each(|coverage| coverage.since = now);
        std::mem::take(&mut self.calls).into_iter().filter_map(|(id, call)| Some((id, call.flow?))).collect()
    }

    pub fn process_ended(&mut self, pid: Pid) {
        self.coverage.remove(&pid);
        self.servers.remove(&pid);
        self.calls.retain(|_, call| call.pid != pid);
    }

    /// Whether it is certain that what a process wrote at some time is not a call that still waits.
    pub fn rules_out(&self, pid: Pid, written: Moment) -> bool {
        let oldest = self.calls.values().find(|call| call.pid == pid);
        self.coverage.get(&pid).is_some_and(|coverage| written > coverage.since)
            && oldest.is_none_or(|call| call.started > written + CLOCK_SLACK)
    }

    /// When the next call becomes overdue, after `now`.
    pub fn next_overdue(&self, now: Moment) -> Option<Moment> {
        self.calls.values().map(|call| call.started + call.threshold).filter(|due| *due > now).min()
    }

    /// Those that have no flow yet.
    pub fn overdue(&self, scope: &Scope, now: Moment) -> Vec<OverdueCall> {
        let overdue = self.calls.iter().filter(|(_, call)| call.flow.is_none() && call.started + call.threshold <= now);
        let describe = |(&id, call): (&CallId, &OpenCall)| {
            let OpenCall { pid, protocol, started, threshold, .. } = *call;
            let addresses = CallAddresses::new(scope, scope.process(pid)?, call.server.as_ref(), started);
            Some(OverdueCall { id, pid, protocol, started, threshold, addresses })
        };
        overdue.filter_map(describe).collect()
    }

    pub fn set_flow(&mut self, id: CallId, flow: FlowKey) {
        self.calls.entry(id).and_modify(|call| call.flow = Some(flow));
    }

    /// Returns a new server with its address, if its URL has one for a host.
    pub fn note_server(&mut self, pid: Pid, server: &WebhookAddress) -> Option<(WebhookAddress, SocketAddr)> {
        let servers = self.servers.entry(pid).or_default();
        if servers.contains_key(server) {
            return None;
        }
        if servers.len() >= MOST_KNOWN_SERVERS {
            servers.clear();
        }
        servers.insert(server.clone(), LatestEnds::default());
        Some((server.clone(), (server.host().parse::<IpAddr>().ok()?, server.port()).into()))
    }

    /// The webhook's server that a dial was for, if it was for one.
    pub fn server_dialled(
        &self,
        process: &Process,
        host: &str,
        address: SocketAddr,
    ) -> Option<(WebhookAddress, SocketAddr)> {
        let server = self.servers.get(&process.pid)?.keys().find(|server| server.authority() == host)?;
        may_dial(&process.profile, server, address).then(|| (server.clone(), address))
    }
}

/// Go reuses goroutines, so after a dial that ended early the next address may be anyone's.
fn may_dial(profile: &Profile, server: &WebhookAddress, address: SocketAddr) -> bool {
    let port = address.port();
    // For a Service, it is then the egress proxy that is dialled.
    if server.service().is_some() && profile.egress != Egress::Direct {
        return false;
    }
    if server.service().is_none() || !profile.dials_pods {
        return port == server.port();
    }
    // Many webhooks listen on the kubelet's port, since firewalls let that one pass.
    !address.ip().is_loopback() && port != DNS_PORT && (port == KUBELET_PORT || !profile.other_ports.contains(&port))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ServiceName;

    #[test]
    fn another_dial_on_a_reused_goroutine_is_not_the_webhooks() {
        let server = WebhookAddress::Service { name: ServiceName::new("a", "b"), port: 443 };
        let table = [
            ("10.96.0.9:443", true, true),
            ("10.244.1.9:8443", false, true),
            ("10.244.1.9:10250", false, true),
            ("127.0.0.1:2379", false, false),
            ("192.0.2.7:2379", false, false),
            ("192.0.2.53:53", false, false),
        ];
        for (address, by_cluster_ip, by_pod) in table {
            for (dials_pods, expected) in [(false, by_cluster_ip), (true, by_pod)] {
                let profile = Profile { dials_pods, other_ports: vec![2379, 10250], ..Profile::default() };
                assert_eq!(may_dial(&profile, &server, address.parse().unwrap()), expected, "{address} {dials_pods}");
            }
        }
    }
}
