//! The engine's part in a call's life: from its start, through its flow or its tunnel, to the accounting.

use std::sync::Arc;

use super::{
    Engine, LookedUp,
    accounting::TalliedCalls,
    carrier::CallRoute,
    failed_calls::{Explained, UnexplainedCall},
    flows::{FlowFault, FlowOutput, GivenUp},
    open_calls::{EndedCall, OpenCall},
    tunnel_stalls,
};
use crate::{
    diagnose::{causes::unknown, lookup},
    model::{
        CallId, CallReport, CallResult, CallStep, CallWay, Diagnosis, Moment, Outcome, Pid, Process, Tally, Timing,
        WebhookAddress, WebhookKind, WebhookName,
    },
};

impl Engine {
    pub(super) fn call_reported(&mut self, CallReport { pid, at, step }: CallReport) {
        let Some(process) = self.known.scope.process(pid).cloned() else { return };
        match step {
            CallStep::Watching(kinds) => {
                if kinds.is_empty() {
                    self.forget_open_calls();
                }
                self.known.calls.watch(pid, kinds, at);
            }
            CallStep::Started { id, webhook, server } => self.call_started(&process, id, webhook, server, at),
            CallStep::IsATest(id) => self.known.calls.get_mut(id).into_iter().for_each(|call| call.is_a_test = true),
            CallStep::Progressed { id, way } => self.call_progressed(&process, id, way),
            CallStep::Certificate { id, certificate } => {
                if let Some(call) = self.known.calls.get_mut(id) {
                    call.certificate = Some(certificate.into());
                }
            }
            CallStep::Ended { id, webhook, took, result } => {
                self.call_ended(process, id, webhook, at - took..at, result)
            }
            CallStep::Lost(id) => {
                if let Some(flow) = self.known.calls.end(id, Outcome::Cancelled, at).and_then(|call| call.flow) {
                    self.flows.call_ended(flow, id, Outcome::Cancelled, at, &self.known);
                }
                self.end_tunnel_stall(id, Outcome::Cancelled, None, at);
            }
            CallStep::Tallied { webhook, tally } => self.calls_tallied(&process, webhook, tally),
        }
    }

    fn calls_tallied(&mut self, process: &Process, mut webhook: WebhookName, tally: Tally) {
        let server = self.accounting.server_of(&self.known.scope, process, &webhook);
        let server = self.known.scope.identify(process, &mut webhook, server);
        let mut subject = server.as_ref().map(|server| self.known.scope.subject_of(server, None)).unwrap_or_default();
        subject.names.webhooks = vec![webhook.clone()];
        let diagnosis = unknown::calls_only_counted(&webhook, &tally).about(subject);
        let calls = TalliedCalls { netns: process.netns, webhook, server, tally };
        let events = self.accounting.calls_tallied(&calls, diagnosis, &self.known);
        self.emit(events);
    }

    fn call_started(
        &mut self,
        process: &Process,
        id: CallId,
        mut webhook: WebhookName,
        server: Option<WebhookAddress>,
        at: Moment,
    ) {
        let scope = &mut self.known.scope;
        if webhook.kind == WebhookKind::Aggregated && scope.is_for_a_peer(process, &webhook, server.as_ref()) {
            return;
        }
        let route = CallRoute::expected(process, webhook.kind, server.as_ref());
        let server = scope.identify(process, &mut webhook, server);
        if let Some((server, address)) = server.as_ref().and_then(|server| Some((server, server.socket_address()?))) {
            self.filter_changed |= scope.note_dialled(process.pid, server, address);
        }
        self.accounting.call_started(process.netns, &webhook, server.as_ref(), at);
        let target =
            server.as_ref().and_then(|server| scope.target_of_server(process.netns, server)).map(AsRef::as_ref);
        let call = OpenCall::new(process.pid, webhook, server, route, target, at, self.known.thresholds);
        self.known.calls.start(id, call);
    }

    fn call_progressed(&mut self, process: &Process, id: CallId, way: CallWay) {
        let Some(call) = self.known.calls.get_mut(id) else { return };
        call.route.advance(way, process, call.server.as_ref(), &self.known.scope);
        if let Some(flow) = call.flow.take() {
            self.flows.release(flow, id);
        }
        if let Some((server, address)) = call.server.as_ref().zip(call.route.destination()) {
            self.filter_changed |= self.known.scope.note_dialled(process.pid, server, address);
        }
        if let Some(socket) = call.route.own_socket()
            && let Some(mut path) = self.call_backends.note(process, socket, &self.known)
        {
            let pid = process.pid;
            self.lookups.start(async move |kernel| {
                lookup::translation(&mut path, kernel).await;
                LookedUp::Connection(pid, socket, path)
            });
        }
    }

    fn call_ended(
        &mut self,
        process: Arc<Process>,
        id: CallId,
        mut webhook: WebhookName,
        span: std::ops::Range<Moment>,
        result: CallResult,
    ) {
        let mut open = self.known.calls.end(id, result.outcome(), span.end);
        if open.is_none() && webhook.kind == WebhookKind::Aggregated {
            return;
        }
        let result = open.as_ref().map_or(result.clone(), |call| call.correct(result, span.end));
        let is_cut_short = open.as_ref().is_some_and(|call| call.is_cut_short(&result, span.end));
        let (outcome, is_a_test) = (result.outcome(), open.as_ref().is_some_and(|call| call.is_a_test));
        if let Some(flow) = open.as_ref().and_then(|call| call.flow) {
            self.flows.call_ended(flow, id, outcome, span.end, &self.known);
            self.settle();
        }
        let certificate = open.as_mut().and_then(|call| call.certificate.take());
        // For a call that began before the uprobes were attached, a later one or the API may know.
        let (route, server) = open.map_or((None, None), |call| (Some(call.route), call.server));
        let server = self.known.scope.identify(&process, &mut webhook, server);
        let server = server.or_else(|| self.accounting.server_of(&self.known.scope, &process, &webhook));
        let route = route.unwrap_or_else(|| CallRoute::expected(&process, webhook.kind, server.as_ref()));
        let backend = self.call_backends.of(&process, &route, &self.known);
        let denial = if let CallResult::Denied(code) = result { Some(code) } else { None };
        let call = EndedCall {
            process,
            webhook,
            server,
            route,
            backend,
            started: span.start,
            ended: span.end,
            outcome,
            denial,
            is_cut_short,
            is_a_test,
        };
        if self.known.scope.is_named(&call.process) {
            self.known.slow_answers.add(&call);
            if let Some(certificate) = certificate {
                self.certificates.add(&call, *certificate, self.known.time);
            }
        }
        match result {
            CallResult::Rejected(error) | CallResult::AdmittedUnchecked(error) => {
                self.failed_calls.add(UnexplainedCall { id, call, error })
            }
            CallResult::Answered | CallResult::Denied(_) | CallResult::Cancelled => {
                self.end_tunnel_stall(id, outcome, None, call.ended);
                self.accounting.call_ended(&call, &self.known);
            }
        }
    }

    /// For when their ends will not be reported.
    pub(super) fn forget_open_calls(&mut self) {
        self.accounting.calls_were_missed(self.known.now);
        for (id, flow) in self.known.calls.start_again(self.known.now) {
            self.flows.call_ended(flow, id, Outcome::Cancelled, self.known.now, &self.known);
        }
        self.end_tunnel_stalls(GivenUp::Cancelled, |_| true);
    }

    pub(super) fn end_tunnel_stalls(&mut self, how: GivenUp, is_gone: impl Fn(Pid) -> bool) {
        for (label, news) in self.tunnel_stalls.end_where(how, self.known.now, is_gone) {
            self.take_from_flows(FlowOutput::News(label, news));
        }
    }

    fn end_tunnel_stall(&mut self, id: CallId, outcome: Outcome, diagnosis: Option<Diagnosis>, at: Moment) {
        if let Some((label, news)) = self.tunnel_stalls.end(id, outcome, diagnosis, at) {
            self.take_from_flows(FlowOutput::News(label, news));
        }
    }

    /// Only for when all flows have just been sampled.
    pub(super) fn follow_overdue_calls(&mut self) {
        let (mut assigned, mut hanging) = (Vec::new(), Vec::new());
        for (id, call) in self.known.calls.overdue(self.known.now).filter(|(id, _)| !self.tunnel_stalls.has(*id)) {
            assigned.extend(self.flows.assign(id, call, &self.known).map(|flow| (id, flow)));
            hanging.extend(
                tunnel_stalls::stall_of(call, &self.known)
                    .zip(call.server.clone())
                    .map(|(stall, server)| (id, server, stall)),
            );
        }
        for (id, flow) in assigned {
            self.known.calls.get_mut(id).into_iter().for_each(|call| call.flow = Some(flow));
        }
        for (id, server, stall) in hanging {
            self.begin_tunnel_stall(id, &server, stall);
        }
        self.flows.sample_by(self.known.calls.next_overdue(self.known.now));
    }

    fn begin_tunnel_stall(&mut self, id: CallId, server: &WebhookAddress, stall: FlowFault) {
        let Some(process) = self.known.scope.process(stall.pid) else { return };
        // The dial of a proxy on this host is a flow, which says more.
        if self.flows.is_waiting_for(stall.pid, stall.asked) {
            return;
        }
        let label = self.accounting.row_for_server(&self.known.scope, process.netns, server, stall.asked);
        let stall = FlowFault { flow: self.flows.next_number(), ..stall };
        let news = self.tunnel_stalls.begin(id, label.clone(), stall);
        self.take_from_flows(FlowOutput::News(label, news));
    }

    pub(super) fn explain_calls(&mut self) {
        for (call, explained) in self.failed_calls.explain(&self.flows, &self.accounting, &self.known) {
            match explained {
                Explained::By(diagnosis) => self.call_explained(call, *diagnosis),
                Explained::AfterLookUp(failure, mut path) => self.lookups.start(async |kernel| {
                    lookup::failed_path(&failure, &mut path, kernel).await;
                    LookedUp::FailedDial(call.into(), *failure, *path)
                }),
            }
        }
    }

    pub(super) fn call_explained(
        &mut self,
        UnexplainedCall { id, call, error }: UnexplainedCall,
        mut diagnosis: Diagnosis,
    ) {
        if let Some(number) = self.tunnel_stalls.number(id) {
            self.end_tunnel_stall(id, call.outcome, Some(diagnosis.clone()), call.ended);
            diagnosis.timing.get_or_insert(Timing { flow: Some(number), elapsed_ms: 0 });
        }
        let events = self.accounting.call_failed(call, error, diagnosis, &self.known);
        self.emit(events);
    }
}
