//! Calls to webhooks. The apiserver says whether one failed, and its error or its flow says why.

mod explain;
mod stats;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    ops::Range,
    sync::Arc,
    time::Duration,
};

pub use self::stats::{CallStats, LATEST_CALLS, WebhookCalls};
use self::{explain::Explanation, stats::WebhookKey};
use super::{
    causes::{self, Case},
    context::Context,
    flows::{CallAddresses, Flows, OverdueCall},
    incidents::Failure,
    look_ups::Purpose,
    memory::{EventKey, FoldedCall, Scope},
};
use crate::model::{
    CallError, CallId, CallReport, CallResult, CallStep, Egress, Event, EventKind, FailedCall, FailureKind, Finding,
    FlowKey, KUBELET_PORT, Moment, Outcome, Pid, Process, Profile, Timing, WebhookAddress, WebhookName,
};

/// For each process.
const MOST_KNOWN_SERVERS: usize = 1024;
const DNS_PORT: u16 = 53;

#[derive(Debug)]
struct OutstandingCall {
    pid: Pid,
    server: Option<WebhookAddress>,
    started: Moment,
    threshold: Duration,
    /// The flow that carries it, once it is overdue and one has been found.
    flow: Option<FlowKey>,
}

struct CallEnd {
    pid: Pid,
    webhook: WebhookName,
    server: Option<WebhookAddress>,
    span: Range<Moment>,
    result: CallResult,
    flow: Option<u64>,
}

/// A failed call that has no cause yet.
#[derive(Debug)]
struct UnexplainedCall {
    process: Process,
    webhook: WebhookName,
    server: Option<WebhookAddress>,
    started: Moment,
    ended: Moment,
    outcome: Outcome,
    error: CallError,
    /// The number of the flow that carried it.
    flow: Option<u64>,
    /// When to stop waiting for a flow's verdict. `None` while its own case is looked up.
    until: Option<Moment>,
}

#[derive(Debug, Default)]
pub struct Calls {
    outstanding: BTreeMap<CallId, OutstandingCall>,
    unexplained: BTreeMap<CallId, UnexplainedCall>,
    /// The webhooks that each process has called, by which its dials are recognised.
    servers: BTreeMap<Pid, BTreeSet<WebhookAddress>>,
    pub stats: CallStats,
}

/// Whether a report has added to the addresses that are watched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Learned {
    Address,
    Nothing,
}

impl Calls {
    pub fn observe(
        &mut self,
        CallReport { pid, at, step }: CallReport,
        flows: &mut Flows,
        context: &mut Context,
    ) -> Learned {
        let Some(process) = context.memory.scope.process(pid) else { return Learned::Nothing };
        let dialled = match step {
            CallStep::Started { id, webhook, server } => {
                let timeout =
                    webhook.timeout_seconds.map_or(Duration::MAX, |seconds| Duration::from_secs(seconds.into()));
                let threshold = flows.thresholds().response.min(timeout / 2);
                self.stats.started(WebhookKey::new(process, &webhook), &webhook, server.as_ref(), at);
                let dialled = server.as_ref().and_then(|server| self.note_server(pid, server));
                self.outstanding.insert(id, OutstandingCall { pid, server, started: at, threshold, flow: None });
                dialled
            }
            CallStep::Watching(kinds) => {
                if kinds.is_empty() {
                    self.forget_outstanding(flows, context);
                }
                context.memory.open_calls.watching(pid, kinds, at);
                None
            }
            CallStep::Dialled { host, address } => {
                let mut servers = self.servers.get(&pid).into_iter().flatten();
                let server = servers.find(|server| server.authority() == host);
                server
                    .filter(|server| may_dial(&process.profile, server, address))
                    .map(|server| (server.clone(), address))
            }
            CallStep::Ended { id, webhook, took, result } => {
                let call = self.outstanding.remove(&id);
                let flow =
                    call.as_ref().and_then(|call| flows.call_ended(call.flow?, id, result.outcome(), at, context));
                let end = CallEnd {
                    pid,
                    webhook,
                    server: call.and_then(|call| call.server),
                    span: at - took..at,
                    result,
                    flow,
                };
                self.ended(id, end, context);
                None
            }
        };
        let oldest = self.outstanding.values().find(|call| call.pid == pid).map(|call| call.started);
        context.memory.open_calls.set_oldest(pid, oldest);
        let is_news = dialled.is_some_and(|(server, address)| context.memory.scope.note_dialled(pid, &server, address));
        if is_news { Learned::Address } else { Learned::Nothing }
    }

    /// Returns a new server with its address, if its URL has one for a host.
    fn note_server(&mut self, pid: Pid, server: &WebhookAddress) -> Option<(WebhookAddress, SocketAddr)> {
        let servers = self.servers.entry(pid).or_default();
        if servers.contains(server) {
            return None;
        }
        if servers.len() >= MOST_KNOWN_SERVERS {
            servers.clear();
        }
        servers.insert(server.clone());
        Some((server.clone(), (server.host().parse::<IpAddr>().ok()?, server.port()).into()))
    }

    fn ended(
        &mut self,
        id: CallId,
        CallEnd { pid, webhook, server, span, result, flow }: CallEnd,
        context: &mut Context,
    ) {
        let scope = &context.memory.scope;
        let Some(process) = scope.process(pid) else { return };
        let (key, outcome) = (WebhookKey::new(process, &webhook), result.outcome());
        // For a call that began before the uprobes were attached, a later one or the API may know.
        let server =
            server.or_else(|| self.stats.server(&key).cloned()).or_else(|| server_in_cluster(scope, process, &webhook));
        let (CallResult::Rejected(error) | CallResult::AdmittedUnchecked(error)) = result else {
            if let Some(server) = server.filter(|_| outcome == Outcome::Answered) {
                context.incidents.answered(process.netns, &server, scope, span.end);
            }
            return self.stats.ended(key, &webhook, outcome, span, None);
        };
        let (Range { start: started, end: ended }, process) = (span, process.clone());
        self.unexplained.insert(
            id,
            UnexplainedCall { process, webhook, server, started, ended, outcome, error, flow, until: Some(ended) },
        );
    }

    /// When [`Self::explain`] is next due.
    pub fn deadline(&self) -> Option<Moment> {
        self.unexplained.values().filter_map(|call| call.until).min()
    }

    /// When the next call becomes overdue, after `now`.
    pub fn next_overdue(&self, now: Moment) -> Option<Moment> {
        self.outstanding.values().map(|call| call.started + call.threshold).filter(|due| *due > now).min()
    }

    /// Finds the flows of the calls that are overdue, once all flows have been sampled.
    pub fn find_flows(&mut self, flows: &mut Flows, context: &mut Context) {
        let now = context.now;
        for (id, call) in
            self.outstanding.iter_mut().filter(|(_, call)| call.flow.is_none() && call.started + call.threshold <= now)
        {
            let Some(process) = context.memory.scope.process(call.pid) else { continue };
            let addresses = addresses(&context.memory.scope, process, call.server.as_ref(), call.started);
            let is_multiplexed = call.server.as_ref().is_some_and(allows_http2);
            let overdue = OverdueCall { id: *id, started: call.started, threshold: call.threshold, is_multiplexed };
            call.flow = flows.assign(call.pid, &overdue, &addresses, context);
        }
    }

    /// Reports the failed calls whose causes are known by now.
    pub fn explain(&mut self, flows: &Flows, context: &mut Context) {
        for (id, mut call) in std::mem::take(&mut self.unexplained) {
            match call.until.map(|_| call.explain(flows, context)) {
                Some(Explanation::Found(finding)) => {
                    self.report(call, *finding, context);
                    continue;
                }
                Some(Explanation::LookUp(case)) => {
                    call.until = None;
                    context.look_up(Purpose::Call(id), vec![*case]);
                }
                Some(Explanation::WaitUntil(until)) => call.until = Some(until),
                None => {}
            }
            self.unexplained.insert(id, call);
        }
    }

    pub fn looked_up(&mut self, id: CallId, case: &Case, context: &mut Context) {
        if let Some(call) = self.unexplained.remove(&id) {
            self.report(call, causes::judge(case).about(case.subject()), context);
        }
    }

    /// `finding` may be that of a flow, which names every webhook behind its target.
    fn report(&mut self, call: UnexplainedCall, mut finding: Finding, context: &mut Context) {
        let key = WebhookKey::new(&call.process, &call.webhook);
        let elapsed_ms = call.ended.since(call.started).as_millis() as u64;
        finding.timing = Some(Timing { flow: finding.timing.and_then(|timing| timing.flow), elapsed_ms });
        finding.subject.process = Some(call.process.name());
        let names = &mut finding.subject.names;
        names.target = names
            .target
            .take()
            .or_else(|| Some(stats::label(&context.memory.scope, call.process.netns, call.server.as_ref()?)));
        names.service = call.server.as_ref().and_then(WebhookAddress::service).cloned().or(names.service.take());
        names.webhooks = vec![call.webhook.clone()];
        names.impact = Some(format!(
            "The request was {}",
            if call.outcome == Outcome::Rejected { "rejected" } else { "admitted unchecked" }
        ));

        let folded = FoldedCall {
            webhook: call.webhook.clone(),
            target: names.target.clone(),
            service: names.service.clone(),
            outcome: call.outcome,
        };
        let event_key = EventKey {
            pid: call.process.pid,
            kind: EventKind::CallFailed,
            cause: finding.cause,
            dst: None,
            call: Some(Arc::new(folded)),
        };
        if context.memory.limiter.admit(event_key, context.now) {
            context.emit(Event::CallFailed(FailedCall {
                finding: finding.clone(),
                outcome: call.outcome,
                error: call.error.text,
            }));
        }
        // The server's name stays the same whatever the cause, and on every master.
        context.count_for_incident(&Failure {
            netns: call.process.netns,
            target: &call.server.as_ref().map_or(call.webhook.name.clone(), WebhookAddress::name),
            service: call.server.as_ref().and_then(WebhookAddress::service),
            webhooks: std::slice::from_ref(&call.webhook),
            cause: finding.cause,
            kind: FailureKind::Call(call.outcome),
            began: call.started,
        });
        self.stats.ended(key, &call.webhook, call.outcome, call.started..call.ended, Some(finding));
    }

    /// For when their ends will not be reported.
    pub fn forget_outstanding(&mut self, flows: &mut Flows, context: &mut Context) {
        context.memory.open_calls.start_again(context.now);
        context.incidents.calls_were_missed();
        for (id, call) in std::mem::take(&mut self.outstanding) {
            call.flow.and_then(|flow| flows.call_ended(flow, id, Outcome::Cancelled, context.now, context));
        }
    }

    pub fn process_ended(&mut self, pid: Pid) {
        self.servers.remove(&pid);
        self.outstanding.retain(|_, call| call.pid != pid);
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

fn addresses(scope: &Scope, process: &Process, server: Option<&WebhookAddress>, started: Moment) -> CallAddresses {
    match server.map(|server| scope.addresses_of(process, server)) {
        Some(known) if !known.is_empty() => CallAddresses::Known(known),
        _ => CallAddresses::ByTime { started, other_webhooks: scope.claimed(process) },
    }
}

fn server_in_cluster(scope: &Scope, process: &Process, webhook: &WebhookName) -> Option<WebhookAddress> {
    let has_it = |listed: &WebhookName| listed.is(webhook);
    scope.targets(process).find(|target| target.webhooks.iter().any(has_it)).map(|target| target.server.clone())
}

/// The apiserver uses HTTP/1.1 for all other webhooks, so that calls spread over the replicas.
fn allows_http2(server: &WebhookAddress) -> bool {
    matches!(server, WebhookAddress::Url { host, .. } if host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback()))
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
