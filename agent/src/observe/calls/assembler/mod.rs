//! From entries into the apiserver's functions to calls and their results.
//!
//! All of one call happens on one goroutine. An admission call has one of these orders:
//!
//! | result | entries after the call's start |
//! |---|---|
//! | allowed | end, with status 200 |
//! | denied | rejection of type `no_error`, end |
//! | rejected | rejection, end, error |
//! | admitted unchecked | end, error, fail-open |
//! | cancelled | end, error, and neither a rejection nor a fail-open |
//!
//! A function is entered again after its stack has grown, so any entry may come twice.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use super::{
    connections::Connections,
    record::{Arguments, FunctionEntry, RejectionType},
    typed_errors::TypedError,
};
use crate::{
    model::{
        AnswerFault, CallError, CallId, CallReport, CallResult, CallStep, DenialCode, ErrorKind, Moment, Outcome, Pid,
        WebhookAddress, WebhookKind, WebhookName,
    },
    observe::webhook_errors,
};

/// The last entries of a call follow within microseconds, unless the goroutine is descheduled.
const WAIT_FOR_REST: Duration = Duration::from_secs(1);
/// The type of a conversion's error may have no function that says more.
const WAIT_FOR_DETAIL: Duration = Duration::from_millis(25);
/// The apiserver ends any request after a minute. A call that is older has ended in a panic.
const LONGEST_CALL: Duration = Duration::from_secs(65);
/// A function is entered again within this long, after its stack has grown. A new request takes longer.
const ENTERED_AGAIN_WITHIN: Duration = Duration::from_micros(50);
/// For each process.
const MOST_GOROUTINES: usize = 16_384;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Goroutine(u64);

#[derive(Debug)]
struct OpenCall {
    id: CallId,
    webhook: WebhookName,
    server: Option<WebhookAddress>,
    started: Moment,
    /// When it ended, and how long it took by the apiserver's clock.
    end: Option<(Moment, Duration)>,
    status: u64,
    error: Option<CallError>,
    /// What is reported if nothing more comes.
    expected: Expected,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Expected {
    Answered,
    Rejected,
    /// Only a fail-open would make it a failure.
    Cancelled,
    /// It has been reported, and is kept to recognise repeated entries.
    Reported(Outcome),
}

#[derive(Debug, Default)]
struct GoroutineState {
    call: Option<OpenCall>,
    rejection: Option<RejectionType>,
    due: Moment,
}

/// Follows one process.
#[derive(Debug)]
pub struct Assembler {
    pid: Pid,
    goroutines: BTreeMap<Goroutine, GoroutineState>,
    connections: Connections,
    /// No later than the earliest of the goroutines' own.
    due: Option<Moment>,
    /// Entries in a row that made no sense.
    pub undecodable_in_a_row: u32,
}

/// Where reports go, and the numbering that all processes share.
#[derive(Debug, Default)]
pub struct CallReports {
    pub queue: VecDeque<CallReport>,
    numbered: u64,
}

impl CallReports {
    fn open(&mut self, webhook: WebhookName, started: Moment) -> OpenCall {
        self.numbered += 1;
        OpenCall {
            id: CallId(self.numbered),
            webhook,
            server: None,
            started,
            end: None,
            status: 0,
            error: None,
            expected: Expected::Cancelled,
        }
    }

    fn end(&mut self, pid: Pid, call: &mut OpenCall, result: CallResult, now: Moment) {
        let (at, took) = call.end.unwrap_or((now, now.since(call.started)));
        call.expected = Expected::Reported(result.outcome());
        self.queue.push_back(CallReport {
            pid,
            at,
            step: CallStep::Ended { id: call.id, webhook: call.webhook.clone(), took, result },
        });
    }

    /// Reports a call with what is known of it, unless it has been.
    fn settle(&mut self, pid: Pid, call: &mut OpenCall, now: Moment) {
        let result = match call.expected {
            Expected::Reported(_) => return,
            // Its end has been counted by the probe, or by nobody.
            Expected::Cancelled if call.end.is_none() && call.webhook.kind.is_admission() => {
                return self.queue.push_back(CallReport { pid, at: now, step: CallStep::Lost(call.id) });
            }
            Expected::Answered => CallResult::Answered,
            Expected::Cancelled => CallResult::Cancelled,
            Expected::Rejected => CallResult::Rejected(call.error.take().unwrap_or_else(webhook_errors::unread)),
        };
        self.end(pid, call, result, now);
    }
}

impl Assembler {
    pub fn new(pid: Pid) -> Self {
        Self {
            pid,
            goroutines: BTreeMap::new(),
            connections: Connections::default(),
            due: None,
            undecodable_in_a_row: 0,
        }
    }

    pub fn cannot_read_connections(&self) -> bool {
        self.connections.are_unreadable()
    }

    pub fn deadline(&self) -> Option<Moment> {
        self.due
    }

    /// Only for when all entries up to `now` have been taken.
    pub fn expire(&mut self, now: Moment, reports: &mut CallReports) {
        if self.due.is_some_and(|due| due <= now) {
            for (_, state) in self.goroutines.extract_if(.., |_, state| state.due <= now) {
                if let Some(mut call) = state.call {
                    self.connections.forget(call.id);
                    reports.settle(self.pid, &mut call, now);
                }
            }
            self.due = self.goroutines.values().map(|state| state.due).min();
        }
    }

    /// After a loss of records, no call that is under way can be trusted to end.
    pub fn forget_open_calls(&mut self) {
        self.goroutines.values_mut().for_each(|state| drop(state.call.take_if(|call| call.end.is_none())));
        self.connections = Connections::default();
    }

    /// Settles the calls that have ended. Those that have not are no longer followed.
    pub fn finish(&mut self, now: Moment, reports: &mut CallReports) {
        let ended =
            self.goroutines.values_mut().filter_map(|state| state.call.as_mut().filter(|call| call.end.is_some()));
        ended.for_each(|call| reports.settle(self.pid, call, now));
    }

    pub fn take(&mut self, entry: FunctionEntry, reports: &mut CallReports) {
        let goroutine = Goroutine(entry.goroutine);
        let Some(arguments) = entry.arguments else { return self.undecodable_in_a_row += 1 };
        if matches!(arguments, Arguments::End { .. }) {
            self.undecodable_in_a_row = 0;
        }
        let open_call = self.goroutines.get(&goroutine).and_then(GoroutineState::open_call);
        if let Arguments::Transport(step) = arguments {
            let progress = self.connections.take(entry.goroutine, open_call, step, entry.at);
            let report = |(id, way)| CallReport { pid: self.pid, at: entry.at, step: CallStep::Progressed { id, way } };
            reports.queue.extend(progress.map(report));
        } else if let Arguments::Certificate(certificate) = arguments {
            let report =
                |id| CallReport { pid: self.pid, at: entry.at, step: CallStep::Certificate { id, certificate } };
            reports.queue.extend(open_call.map(report));
        } else if self.goroutines.len() < MOST_GOROUTINES || self.goroutines.contains_key(&goroutine) {
            let state = self.goroutines.entry(goroutine).or_default();
            state.due = state.take(self.pid, entry.at, arguments, reports);
            if let Some(id) = open_call.filter(|id| state.open_call() != Some(*id)) {
                self.connections.forget(id);
            }
            self.due = Some(self.due.map_or(state.due, |due| due.min(state.due)));
        }
    }
}

impl GoroutineState {
    fn open_call(&self) -> Option<CallId> {
        self.call.as_ref().filter(|call| call.end.is_none()).map(|call| call.id)
    }

    /// Returns when to settle the call, if nothing more comes.
    fn take(&mut self, pid: Pid, at: Moment, arguments: Arguments, reports: &mut CallReports) -> Moment {
        match arguments {
            Arguments::Call { webhook, server, is_a_test } => {
                if !self.call.as_ref().is_some_and(|call| call.end.is_none() && call.webhook == webhook) {
                    self.start(pid, webhook, server, at, reports);
                    let id = self.call.as_ref().map(|call| call.id).filter(|_| is_a_test);
                    reports.queue.extend(id.map(|id| CallReport { pid, at, step: CallStep::IsATest(id) }));
                }
            }
            Arguments::Rejection(rejection) => self.rejection = Some(rejection),
            Arguments::End { webhook, took, status, rejected } => {
                let rejection = self.rejection.take();
                let call = match &mut self.call {
                    Some(call) if call.end.is_some_and(|(_, own)| own == took) => return self.due,
                    Some(call) if call.end.is_none() && call.webhook.name == webhook.name => call,
                    // It started before the uprobes were attached.
                    _ => self.begin(pid, webhook, at - took, reports),
                };
                (call.end, call.status) = (Some((at, took)), status);
                match rejection {
                    Some(RejectionType::CallFailed) => call.expected = Expected::Rejected,
                    // A dry run is refused, with no call, for a webhook that may have side effects.
                    Some(RejectionType::Internal) if status == 400 => reports.end(pid, call, CallResult::Cancelled, at),
                    Some(RejectionType::Internal) => {
                        let error = webhook_errors::fixed(
                            ErrorKind::UnusableAnswer(AnswerFault::PatchDoesNotApply),
                            "the apiserver could not apply the response",
                        );
                        reports.end(pid, call, CallResult::Rejected(error), at);
                    }
                    Some(RejectionType::Denied) => {
                        let code = if status >= 500 { DenialCode::ServerError } else { DenialCode::ClientError };
                        reports.end(pid, call, CallResult::Denied(code), at);
                    }
                    None if rejected => reports.end(pid, call, CallResult::Cancelled, at),
                    None if status == 200 => reports.end(pid, call, CallResult::Answered, at),
                    None => {}
                }
            }
            Arguments::CallError(message) => {
                if let Some(call) =
                    self.call.as_mut().filter(|call| call.end.is_some() && call.webhook.kind.is_admission())
                {
                    call.error = Some(webhook_errors::of_admission(&message, Some(call.status), call.server.as_ref()));
                    let is_cancelled = message.ends_with("context canceled")
                        && call.error.as_ref().is_some_and(|error| {
                            !matches!(error.kind, ErrorKind::BadResponse(_) | ErrorKind::UnusableAnswer(_))
                        });
                    if call.expected == Expected::Rejected || is_cancelled {
                        reports.settle(pid, call, at);
                    }
                }
            }
            Arguments::FailOpen(webhook) => {
                let call = match &mut self.call {
                    Some(call) if call.webhook.name == webhook.name => call,
                    _ => self.begin(pid, webhook, at, reports),
                };
                if call.expected != Expected::Reported(Outcome::AdmittedUnchecked) {
                    let error = call.error.take().unwrap_or_else(webhook_errors::unread);
                    call.end.get_or_insert((at, at.since(call.started)));
                    reports.end(pid, call, CallResult::AdmittedUnchecked(error), at);
                }
            }
            Arguments::StatusError(status) => {
                if let Some(call) = self.call.as_mut().filter(|call| call.end.is_none()) {
                    call.error = Some(webhook_errors::http_status(status));
                }
            }
            Arguments::AttemptEnded(error) => {
                self.end_if(WebhookKind::is_in_a_file, pid, at, reports, |call| attempt_result(call, &error))
            }
            Arguments::ProxyAnswered(status) => self.end_if(is_aggregated, pid, at, reports, |_| match status {
                ..500 => CallResult::Answered,
                _ => CallResult::Rejected(webhook_errors::http_status(status)),
            }),
            Arguments::ProxyFailed(message) => {
                self.end_if(is_aggregated, pid, at, reports, |call| proxy_result(call, &message))
            }
            Arguments::ProxyRefused(webhook, status) => {
                let is_repeated =
                    |call: &OpenCall| call.webhook == webhook && at.since(call.started) < ENTERED_AGAIN_WITHIN;
                if !self.call.as_ref().is_some_and(is_repeated) {
                    let text = format!("the aggregator answered {status} in its place");
                    self.start(pid, webhook, None, at, reports);
                    self.end_if(is_aggregated, pid, at, reports, |_| {
                        CallResult::Rejected(webhook_errors::fixed(ErrorKind::ApiUnavailable, text))
                    });
                }
            }
            other => return self.take_for_conversion(pid, at, other, reports),
        }
        at + if self.call.as_ref().is_some_and(|call| call.end.is_none()) { LONGEST_CALL } else { WAIT_FOR_REST }
    }

    /// The functions that format errors also run for much else, and count only around a conversion.
    fn take_for_conversion(&mut self, pid: Pid, at: Moment, arguments: Arguments, reports: &mut CallReports) -> Moment {
        let is_open = |call: &&mut OpenCall| {
            call.webhook.kind == WebhookKind::Conversion && !matches!(call.expected, Expected::Reported(_))
        };
        let Some(call) = self.call.as_mut().filter(is_open) else { return self.due };
        match (arguments, call.expected) {
            // A failure may still follow, if the objects in the answer are not as they should be.
            (Arguments::ConversionAnswered, Expected::Cancelled) => {
                (call.end, call.expected) = (Some((at, at.since(call.started))), Expected::Answered);
                return at + WAIT_FOR_REST;
            }
            (Arguments::ConversionFailed { took }, Expected::Cancelled | Expected::Answered) => {
                let is_explained = call.expected == Expected::Answered || call.error.is_some();
                call.error.get_or_insert_with(|| {
                    webhook_errors::fixed(
                        ErrorKind::UnusableAnswer(AnswerFault::Conversion),
                        "the webhook refused, or its response is not a valid conversion",
                    )
                });
                (call.end, call.expected) = (Some((at, took)), Expected::Rejected);
                return if is_explained { at } else { at + WAIT_FOR_DETAIL };
            }
            (Arguments::UrlError(error), Expected::Rejected) => {
                call.error = error.interpret(call.server.as_ref()).or(call.error.take());
                reports.settle(pid, call, at);
            }
            _ => {}
        }
        self.due
    }

    /// Reports the end of the call that is under way, if it is of a kind that `ends_so`.
    fn end_if(
        &mut self,
        ends_so: fn(WebhookKind) -> bool,
        pid: Pid,
        at: Moment,
        reports: &mut CallReports,
        result: impl FnOnce(&mut OpenCall) -> CallResult,
    ) {
        if let Some(call) = self.call.as_mut().filter(|call| call.end.is_none() && ends_so(call.webhook.kind)) {
            call.end = Some((at, at.since(call.started)));
            let result = result(call);
            reports.end(pid, call, result, at);
        }
    }

    fn start(
        &mut self,
        pid: Pid,
        webhook: WebhookName,
        server: Option<WebhookAddress>,
        at: Moment,
        reports: &mut CallReports,
    ) {
        let call = self.begin(pid, webhook.clone(), at, reports);
        call.server.clone_from(&server);
        reports.queue.push_back(CallReport { pid, at, step: CallStep::Started { id: call.id, webhook, server } });
    }

    fn begin(&mut self, pid: Pid, webhook: WebhookName, started: Moment, reports: &mut CallReports) -> &mut OpenCall {
        self.call.iter_mut().for_each(|earlier| reports.settle(pid, earlier, started));
        self.call.insert(reports.open(webhook, started))
    }
}

fn is_aggregated(kind: WebhookKind) -> bool {
    kind == WebhookKind::Aggregated
}

fn attempt_result(call: &mut OpenCall, error: &TypedError) -> CallResult {
    if error.is_nil() {
        return CallResult::Answered;
    }
    if error.is_cancellation() {
        return CallResult::Cancelled;
    }
    let error = error.interpret(call.server.as_ref()).or(call.error.take());
    CallResult::Rejected(error.unwrap_or_else(webhook_errors::unread))
}

/// `message` is what the aggregator tells its client when it has got no answer.
fn proxy_result(call: &OpenCall, message: &str) -> CallResult {
    if message.ends_with("context canceled") || message.ends_with("operation was canceled") {
        return CallResult::Cancelled;
    }
    let message = message.trim_start_matches("error trying to reach service: ");
    CallResult::Rejected(webhook_errors::of_transport(message, call.server.as_ref()))
}

#[cfg(test)]
mod tests;
