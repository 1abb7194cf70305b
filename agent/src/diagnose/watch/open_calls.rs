//! The calls that are under way, as the uprobes show them.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    ops::Range,
    sync::Arc,
    time::Duration,
};

use super::{carrier::CallRoute, messages::Thresholds};
use crate::{
    diagnose::targets::{Scope, Target},
    model::{
        CLOCK_SLACK, CallError, CallId, CallResult, CertificateDates, DenialCode, ErrorKind, FailurePolicy, FlowKey,
        Moment, Outcome, Pid, Process, WebhookAddress, WebhookKind, WebhookName,
    },
};

/// For each process.
const MOST_KNOWN_SERVERS: usize = 1024;
/// Another goroutine closes the connection of a call that was given up, and on a busy host this much later.
const CLOSED_WITHIN: Duration = Duration::from_millis(500);
/// An aggregated API's requests are lists and the like, which may take this many times as long as a review.
const AGGREGATED_PATIENCE: u32 = 5;

#[derive(Debug)]
pub struct OpenCall {
    pub pid: Pid,
    pub webhook: WebhookName,
    pub server: Option<WebhookAddress>,
    pub route: CallRoute,
    pub started: Moment,
    pub threshold: Duration,
    timeout: Option<Duration>,
    /// The flow that carries it, once it is overdue and one has been found.
    pub flow: Option<FlowKey>,
    /// The certificate of its connection. That is reported about once a minute for each connection.
    pub certificate: Option<Box<CertificateDates>>,
    pub is_a_test: bool,
}

#[derive(Debug)]
pub struct EndedCall {
    pub process: Arc<Process>,
    pub webhook: WebhookName,
    pub server: Option<WebhookAddress>,
    pub route: CallRoute,
    /// The pod, or the host, that its connection led to.
    pub backend: Option<SocketAddr>,
    pub started: Moment,
    pub ended: Moment,
    pub outcome: Outcome,
    pub denial: Option<DenialCode>,
    /// Its request ran out of time before the webhook's own timeout.
    pub is_cut_short: bool,
    /// hookwatch's own dry runs are counted, as the apiserver counts them. They neither begin an outage nor end one.
    pub is_a_test: bool,
}

/// The calls to one server that are open, and the latest that have ended.
#[derive(Debug, Default)]
struct ServerCalls {
    /// Thousands may be open, and a verdict asks only about each webhook's oldest.
    open: BTreeMap<WebhookName, BTreeSet<CallId>>,
    answered: Option<Moment>,
    ran_out: Option<Moment>,
    /// A call that was overdue, and ended with no answer.
    unanswered: Option<(Moment, WebhookName)>,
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
    /// When each of them is overdue.
    due: BTreeSet<(Moment, CallId)>,
    coverage: BTreeMap<Pid, Coverage>,
    /// The servers that each process has called.
    servers: BTreeMap<Pid, BTreeMap<WebhookAddress, ServerCalls>>,
}

impl OpenCall {
    /// `target` is that of its server, if the cluster lists one.
    pub fn new(
        pid: Pid,
        webhook: WebhookName,
        server: Option<WebhookAddress>,
        route: CallRoute,
        target: Option<&Target>,
        started: Moment,
        thresholds: Thresholds,
    ) -> Self {
        let is_aggregated = webhook.kind == WebhookKind::Aggregated;
        // A call that passes on a webhook's is given up with that one.
        let timeout = if is_aggregated { target.and_then(|target| target.timeouts().min()) } else { webhook.timeout() };
        let threshold = match timeout {
            Some(timeout) => thresholds.response.min(timeout / 2),
            None if is_aggregated => thresholds.response * AGGREGATED_PATIENCE,
            None => thresholds.response,
        };
        Self {
            pid,
            webhook,
            server,
            route,
            started,
            threshold,
            timeout,
            flow: None,
            certificate: None,
            is_a_test: false,
        }
    }

    /// What a result means for this webhook, which the uprobes do not know.
    pub fn correct(&self, result: CallResult, ended: Moment) -> CallResult {
        let WebhookName { kind, failure_policy, .. } = self.webhook;
        let is_cut_short = self.is_cut_short(&result, ended);
        match result {
            // The time was up before this webhook was called.
            CallResult::AdmittedUnchecked(_) if is_cut_short && ended.since(self.started) < CLOCK_SLACK => {
                CallResult::Cancelled
            }
            CallResult::AdmittedUnchecked(error) if is_cut_short => CallResult::Rejected(error),
            CallResult::Rejected(error) if kind.is_in_a_file() && failure_policy == Some(FailurePolicy::Ignore) => {
                CallResult::AdmittedUnchecked(error)
            }
            CallResult::Cancelled if kind == WebhookKind::Aggregated && self.has_run_out(ended) => {
                let text = "the webhook call that it passed on has timed out".into();
                CallResult::Rejected(CallError { kind: ErrorKind::Timeout, text })
            }
            other => other,
        }
    }

    pub fn is_cut_short(&self, result: &CallResult, ended: Moment) -> bool {
        let (CallResult::Rejected(error) | CallResult::AdmittedUnchecked(error)) = result else { return false };
        error.kind == ErrorKind::Deadline
            && self.webhook.kind.is_admission()
            && self.timeout.is_some()
            && !self.has_run_out(ended)
    }

    fn due(&self) -> Moment {
        self.started + self.threshold
    }

    fn is_overdue(&self, now: Moment) -> bool {
        self.due() <= now + CLOCK_SLACK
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

    pub fn target<'a>(&self, scope: &'a Scope) -> Option<&'a Target> {
        scope.target_of_server(self.process.netns, self.server.as_ref()?).map(AsRef::as_ref)
    }
}

impl OpenCalls {
    pub fn watch(&mut self, pid: Pid, kinds: Vec<WebhookKind>, since: Moment) {
        self.coverage.insert(pid, Coverage { kinds, since });
    }

    pub fn sees(&self, pid: Pid, kind: WebhookKind) -> bool {
        self.coverage.get(&pid).is_some_and(|coverage| coverage.kinds.contains(&kind))
    }

    /// Those that are seen of any process.
    pub fn watched_kinds(&self) -> BTreeSet<WebhookKind> {
        self.coverage.values().flat_map(|coverage| &coverage.kinds).copied().collect()
    }

    pub fn start(&mut self, id: CallId, call: OpenCall) {
        if let Some(server) = &call.server {
            let servers = self.servers.entry(call.pid).or_default();
            if servers.len() >= MOST_KNOWN_SERVERS && !servers.contains_key(server) {
                servers.retain(|_, calls| !calls.open.is_empty());
            }
            servers.entry(server.clone()).or_default().open.entry(call.webhook.clone()).or_default().insert(id);
        }
        self.due.insert((call.due(), id));
        self.calls.insert(id, call);
    }

    pub fn end(&mut self, id: CallId, outcome: Outcome, at: Moment) -> Option<OpenCall> {
        let call = self.calls.remove(&id)?;
        self.due.remove(&(call.due(), id));
        if let Some(latest) = call.server.as_ref().and_then(|server| self.servers.get_mut(&call.pid)?.get_mut(server)) {
            if latest.open.get_mut(&call.webhook).is_some_and(|ids| ids.remove(&id) && ids.is_empty()) {
                latest.open.remove(&call.webhook);
            }
            if outcome == Outcome::Answered {
                latest.answered = Some(at);
            } else if call.has_run_out(at) {
                latest.ran_out = Some(at);
            }
            if outcome != Outcome::Answered && call.is_overdue(at) {
                latest.unanswered = Some((at, call.webhook.clone()));
            }
        }
        Some(call)
    }

    pub fn last_answer(&self, pid: Pid, server: &WebhookAddress) -> Option<Moment> {
        self.servers.get(&pid)?.get(server)?.answered
    }

    /// The webhooks of a server that keep a call waiting now, or have done so to its end since some time.
    pub fn slow_webhooks(&self, pid: Pid, server: &WebhookAddress, span: Range<Moment>) -> Vec<&WebhookName> {
        let Some(calls) = self.servers.get(&pid).and_then(|servers| servers.get(server)) else { return Vec::new() };
        let ended = calls.unanswered.iter().filter(|(at, _)| *at >= span.start).map(|(_, webhook)| webhook);
        self.oldest_of_each_webhook(calls)
            .filter(|call| call.is_overdue(span.end))
            .map(|call| &call.webhook)
            .chain(ended)
            .collect()
    }

    fn oldest_of_each_webhook<'a>(&'a self, calls: &'a ServerCalls) -> impl Iterator<Item = &'a OpenCall> {
        calls.open.values().filter_map(|ids| self.calls.get(ids.first()?))
    }

    /// The servers to which a call has just reached its timeout, whether or not its end has been reported.
    pub fn running_out(&self, pid: Pid, now: Moment) -> impl Iterator<Item = &WebhookAddress> {
        let has_run_out = move |calls: &ServerCalls| {
            calls.ran_out > Some(now - CLOSED_WITHIN)
                || self.oldest_of_each_webhook(calls).any(|call| call.has_run_out(now))
        };
        self.servers
            .get(&pid)
            .into_iter()
            .flatten()
            .filter(move |(_, calls)| has_run_out(calls))
            .map(|(server, _)| server)
    }

    /// After a loss of records. Returns the calls that were on a flow.
    pub fn start_again(&mut self, now: Moment) -> Vec<(CallId, FlowKey)> {
        self.coverage.values_mut().for_each(|coverage| coverage.since = now);
        self.servers.values_mut().flat_map(BTreeMap::values_mut).for_each(|calls| calls.open.clear());
        self.due.clear();
        std::mem::take(&mut self.calls).into_iter().filter_map(|(id, call)| Some((id, call.flow?))).collect()
    }

    pub fn process_ended(&mut self, pid: Pid) {
        self.coverage.remove(&pid);
        self.servers.remove(&pid);
        self.calls.retain(|_, call| call.pid != pid);
        self.due.retain(|(_, id)| self.calls.contains_key(id));
    }

    /// Whether it is certain that what a process wrote at some time is not a call that still waits.
    pub fn rules_out(&self, pid: Pid, written: Moment) -> bool {
        // An aggregated API has more time than a flow would give it. Once that is up, its call is put on its flow.
        let has_more_time = |call: &OpenCall| {
            call.webhook.kind == WebhookKind::Aggregated && call.flow.is_none() && call.route.own_socket().is_some()
        };
        let oldest = self.calls.values().find(|call| call.pid == pid && !has_more_time(call));
        self.coverage.get(&pid).is_some_and(|coverage| written > coverage.since)
            && oldest.is_none_or(|call| call.started > written + CLOCK_SLACK)
    }

    /// When the next call becomes overdue, after `now`.
    pub fn next_overdue(&self, now: Moment) -> Option<Moment> {
        self.due.range((now, CallId(u64::MAX))..).map(|(due, _)| *due).find(|due| *due > now)
    }

    /// Those that have no flow yet.
    pub fn overdue(&self, now: Moment) -> impl Iterator<Item = (CallId, &OpenCall)> {
        let overdue = self.calls.iter().filter(move |(_, call)| call.flow.is_none() && call.due() <= now);
        overdue.map(|(id, call)| (*id, call))
    }

    pub fn get_mut(&mut self, id: CallId) -> Option<&mut OpenCall> {
        self.calls.get_mut(&id)
    }
}
