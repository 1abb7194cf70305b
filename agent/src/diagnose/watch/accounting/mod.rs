//! The one place that turns what flows and calls did into counts, health, events and incidents.

mod attempts;
mod backend_counts;
mod ended_verdicts;
mod evict;
mod failing;
mod folding;
mod health;
mod last_minute;
mod lasting_reason;
mod open_incidents;
mod rows;
mod streak;
mod tallies;
mod target_counts;
mod tested;
mod timed_out_requests;
mod webhook_counts;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use self::{
    backend_counts::BackendCounts,
    folding::{Flush, FoldKey, FoldedCall, Folding, Showing, Topic},
    open_incidents::OpenIncidents,
    target_counts::TargetCounts,
    tested::TestResult,
    timed_out_requests::FailOpenWaits,
    webhook_counts::{WebhookCalls, WebhookCounts},
};
pub use self::{rows::Rows, streak::FailureStreak, tallies::TalliedCalls};
use super::{
    flows::{Ending, FlowFault, FlowNews, GivenUp},
    known::Known,
    label::Label,
    open_calls::EndedCall,
};
use crate::{
    diagnose::targets::{Scope, Target},
    model::{
        CallError, Cause, Diagnosis, Ends, Event, EventKind, FailedCall, FailureKind, Handshakes, Incident, Moment,
        Netns, Outcome, Process, QUIET_TO_END, Subject, TargetNames, Timing, WallTime, WebhookAddress, WebhookKind,
        WebhookName,
    },
};

#[derive(Debug)]
struct OpenStall {
    /// What its event said, and what it is counted under.
    cause: Cause,
    /// If its event was shown, its end is shown too.
    was_shown: bool,
}

#[derive(Debug, Default)]
pub struct Accounting {
    targets: TargetCounts,
    webhooks: WebhookCounts,
    backends: BackendCounts,
    tested: BTreeMap<Label, TestResult>,
    /// By the flow's number.
    stalls: HashMap<u64, OpenStall>,
    folding: Folding,
    incidents: OpenIncidents,
    fail_open_waits: FailOpenWaits,
    last_eviction: Moment,
    next_review: Moment,
}

impl Accounting {
    /// Where a process's flows to an address are counted. `None` if they are not watched.
    pub fn row_for(&mut self, scope: &Scope, process: &Process, address: SocketAddr) -> Option<Label> {
        if !scope.covers(process, address) {
            return None;
        }
        let name = name_of(&self.webhooks, scope, process, address);
        Some(self.targets.label(process.netns, name.as_ref(), address))
    }

    /// Where the calls to a server are counted that stand in for flows.
    pub fn row_for_server(
        &mut self,
        scope: &Scope,
        netns: Netns,
        server: &WebhookAddress,
        address: SocketAddr,
    ) -> Label {
        self.webhooks.fix_row(netns, server, scope);
        self.targets.label(netns, Some(&self.row_name(scope, netns, server)), address)
    }

    pub fn siblings_that_work(&self, call: &EndedCall) -> Vec<SocketAddr> {
        self.backends.siblings_that_work(call).unwrap_or_default()
    }

    /// For when names may have become known.
    pub fn join_named_rows(&mut self, scope: &Scope) {
        self.targets.join_named(|netns, address| {
            let mut processes = scope.processes().filter(|process| process.netns == netns);
            processes.find_map(|process| name_of(&self.webhooks, scope, process, address))
        });
    }

    pub fn has_row(&self, label: &Label) -> bool {
        self.targets.get(label).is_some()
    }

    pub fn connected(&mut self, label: &Label, handshakes: &Handshakes, now: Moment) {
        self.targets.of(label).connected(handshakes, now);
    }

    pub fn flow_news(&mut self, label: &Label, news: FlowNews, known: &Known) -> Vec<Event> {
        match news {
            FlowNews::Answered(at) => self.targets.of(label).health.succeeded(at),
            FlowNews::Abandoned => self.targets.of(label).connects_abandoned += 1,
            FlowNews::Stalled(fault) => return self.flow_stalled(label, &fault, known),
            FlowNews::Ended(fault, ending) => return self.flow_ended(label, &fault, ending, known),
        }
        Vec::new()
    }

    fn flow_stalled(&mut self, label: &Label, fault: &FlowFault, known: &Known) -> Vec<Event> {
        let cause = fault.diagnosis.cause;
        self.targets.of(label).stall_began(fault);
        let was_shown = self.folding.admit(flow_key(EventKind::FlowStalled, cause, fault), known);
        self.stalls.insert(fault.flow, OpenStall { cause, was_shown });
        let mut events = Vec::from_iter(was_shown.then(|| Event::FlowStalled(known.finding(fault.own_diagnosis()))));
        // A webhook that is slow may yet answer.
        if cause != Cause::SlowResponse {
            events.extend(self.count_flow_for_incident(label, fault, FailureKind::Stall, known));
        }
        events
    }

    fn flow_ended(&mut self, label: &Label, fault: &FlowFault, ending: Ending, known: &Known) -> Vec<Event> {
        let (counts, stall) = (self.targets.of(label), self.stalls.remove(&fault.flow));
        if let Some(stall) = &stall {
            counts.stall_ended(stall.cause);
        }
        let (kind, cause) = match (ending, &stall) {
            (Ending::Recovered, Some(stall)) => (EventKind::FlowRecovered, stall.cause),
            _ => (EventKind::FlowFailed, fault.diagnosis.cause),
        };
        let showing = match stall {
            Some(OpenStall { was_shown: true, .. }) => Showing::Always,
            _ if ending == Ending::Error => Showing::UnlessInAStorm,
            _ => Showing::Never,
        };
        let is_shown = self.folding.show(flow_key(kind, cause, fault), showing, known);
        let mut events = Vec::from_iter(is_shown.then(|| fault.end_event(ending, cause, known)));
        match ending {
            Ending::Recovered => counts.health.succeeded(fault.seen),
            Ending::GivenUp(GivenUp::Cancelled) => {}
            Ending::Error | Ending::GivenUp(_) => {
                counts.failed(fault);
                events.extend(self.count_flow_for_incident(label, fault, FailureKind::Flow, known));
            }
        }
        events
    }

    /// Whether a flow's failure would get no event of its own.
    pub fn would_fold(&self, fault: &FlowFault, known: &Known) -> bool {
        self.stalls.get(&fault.flow).is_none_or(|stall| !stall.was_shown)
            && self.folding.is_in_a_storm(&flow_key(EventKind::FlowFailed, fault.diagnosis.cause, fault), known)
    }

    /// Where calls are seen, only they make an incident.
    fn count_flow_for_incident(
        &mut self,
        label: &Label,
        fault: &FlowFault,
        kind: FailureKind,
        known: &Known,
    ) -> Option<Event> {
        if known.sees_calls_to(fault.pid, fault.asked) {
            return None;
        }
        self.incidents.add(label, &fault.diagnosis, (kind, 1), fault.since, known)
    }

    pub fn call_started(&mut self, netns: Netns, webhook: &WebhookName, server: Option<&WebhookAddress>, at: Moment) {
        self.webhooks.of(netns, webhook, server, at);
    }

    pub fn row_name(&self, scope: &Scope, netns: Netns, server: &WebhookAddress) -> Arc<str> {
        self.webhooks.row_of(netns, server).cloned().unwrap_or_else(|| scope.row_name(netns, server).into())
    }

    fn counts_of(&mut self, call: &EndedCall, scope: &Scope) -> &mut WebhookCalls {
        call.server.iter().for_each(|server| self.webhooks.fix_row(call.process.netns, server, scope));
        self.webhooks.of(call.process.netns, &call.webhook, call.server.as_ref(), call.ended)
    }

    /// For a call that was answered or cancelled.
    pub fn call_ended(&mut self, call: &EndedCall, known: &Known) {
        self.counts_of(call, &known.scope).ended(call, None);
        self.backends.add(call, None, &known.scope);
        if call.outcome == Outcome::Answered && !call.is_a_test {
            self.incidents.answered(call.process.netns, || call.server_name().into(), call.ended, &known.scope);
        }
    }

    /// `diagnosis` may be that of a flow, which names every webhook behind its target.
    pub fn call_failed(
        &mut self,
        mut call: EndedCall,
        error: CallError,
        diagnosis: Diagnosis,
        known: &Known,
    ) -> Vec<Event> {
        // A dial that failed has no connection, and only its flow knows where it went.
        call.backend = call.backend.or(diagnosis.subject.ends.backend.filter(|_| call.route.own_socket().is_some()));
        let call = &call;
        let EndedCall { process, webhook, outcome, .. } = call;
        let flow = diagnosis.timing.and_then(|timing| timing.flow);
        let timing = Some(Timing { flow, elapsed_ms: call.took().as_millis() as u64 });
        let mut diagnosis =
            Diagnosis { timing, subject: self.subject_of_call(call, diagnosis.subject, &known.scope), ..diagnosis };
        let label = Label { name: call.server_name().into(), netns: process.netns };
        self.fail_open_waits.note(call, &label);
        if call.is_cut_short {
            diagnosis = self.request_timed_out(call, &label, diagnosis, known);
        }
        let names = &diagnosis.subject.names;
        let folded =
            FoldedCall { webhook: webhook.clone(), target: names.target.clone(), service: names.service.clone() };
        let key = FoldKey {
            pid: process.pid,
            kind: EventKind::CallFailed,
            cause: diagnosis.cause,
            topic: Topic::Webhook(folded.into()),
            outcome: Some(*outcome),
        };
        let event = || {
            Event::CallFailed(FailedCall {
                finding: known.finding(diagnosis.clone()),
                outcome: *outcome,
                error: error.text,
            })
        };
        let mut events = Vec::from_iter(self.folding.admit(key, known).then(event));
        // Its request is counted already, as the failure of the webhook call that it passed on.
        let is_passed_on =
            webhook.kind == WebhookKind::Aggregated && call.target(&known.scope).is_some_and(Target::serves_webhooks);
        if !is_passed_on && (!call.is_a_test || self.incidents.is_open(&label, &known.scope)) {
            events.extend(self.incidents.add(
                &label,
                &diagnosis,
                (FailureKind::Call(*outcome), 1),
                call.started,
                known,
            ));
        }
        let diagnosis = Arc::new(diagnosis);
        self.backends.add(call, Some(diagnosis.clone()), &known.scope);
        self.counts_of(call, &known.scope).ended(call, Some(diagnosis));
        events
    }

    /// `found` is what its error or its flow has shown.
    fn subject_of_call(&self, call: &EndedCall, found: Subject, scope: &Scope) -> Subject {
        let (EndedCall { process, webhook, server, .. }, Subject { ends, names, .. }) = (call, found);
        let endpoint = call.target(scope).zip(call.backend).and_then(|(target, address)| target.endpoint(address));
        let (pod, backend_node) =
            endpoint.map_or((names.pod, names.backend_node), |it| (it.pod.clone(), it.node.clone()));
        Subject {
            process: Some(process.name()),
            ends: Ends { backend: call.backend.or(ends.backend), dst: ends.dst.or(call.route.destination()), ..ends },
            names: TargetNames {
                target: names
                    .target
                    .or_else(|| Some(self.row_name(scope, process.netns, server.as_ref()?).to_string())),
                service: server.as_ref().and_then(WebhookAddress::service).cloned().or(names.service),
                pod,
                backend_node,
                webhooks: scope.may_have_called(process, webhook, server.as_ref()),
                stale: names.stale,
                impact: Some(impact_of(call)),
            },
        }
    }

    /// Where a webhook is served, as its other calls or the cluster say.
    pub fn server_of(&self, scope: &Scope, process: &Process, webhook: &WebhookName) -> Option<WebhookAddress> {
        let listed = || scope.targets(process).find(|target| target.webhooks.iter().any(|own| own.is(webhook)));
        self.webhooks.server(process.netns, webhook).or_else(|| Some(&listed()?.server)).cloned()
    }

    pub fn called_servers(&self) -> BTreeSet<&WebhookAddress> {
        self.webhooks.all().filter_map(|(_, calls)| calls.server.as_ref()).collect()
    }

    pub fn calls_were_missed(&mut self, now: Moment) {
        self.incidents.calls_were_missed(now);
    }

    pub fn deadline(&self) -> Option<Moment> {
        self.folding.deadline()
    }

    /// Gives the counts of folded events that are due, and closes the incidents that are over.
    pub fn on_deadline(&mut self, known: &Known) -> Vec<Event> {
        let closed = self.incidents.close_ended(&self.targets, known);
        // An incident's last counts come before its end.
        let flush = if closed.is_empty() { Flush::Due } else { Flush::AlsoQuietFor(QUIET_TO_END / 2) };
        let mut events = self.folding.flush(flush, known);
        events.extend(closed);
        events
    }

    pub fn flush_folded(&mut self, known: &Known) -> Vec<Event> {
        self.folding.flush(Flush::AlsoQuietFor(Duration::ZERO), known)
    }

    pub fn set_clock(&mut self, now: Moment, time: WallTime) {
        self.incidents.set_clock(now, time);
    }

    pub fn wall_time(&self, at: Moment) -> WallTime {
        self.incidents.wall(at)
    }

    pub fn resume(&mut self, saved: Vec<Incident>, now: Moment) -> Vec<Event> {
        self.incidents.resume(saved, now)
    }

    pub fn open_incident_count(&self) -> usize {
        self.incidents.open_count()
    }

    pub fn incidents(&self) -> Vec<Incident> {
        self.incidents.open_or_recent()
    }

    pub fn incidents_due_to_save(&mut self, now: Moment) -> Option<Vec<Incident>> {
        self.incidents.take_due_to_save(now)
    }

    pub fn unsaved_incidents(&mut self, now: Moment) -> Option<Vec<Incident>> {
        self.incidents.take_unsaved(now)
    }
}

/// That of an address's target, or else of the row that has the calls for which it was dialled.
fn name_of(webhooks: &WebhookCounts, scope: &Scope, process: &Process, address: SocketAddr) -> Option<Arc<str>> {
    let listed = scope.target(process, address).map(|target| &target.name);
    let called = || webhooks.row_of(process.netns, scope.server_dialled_at(process, address)?);
    listed.or_else(|| called().filter(|name| name.parse() != Ok(address))).cloned()
}

fn impact_of(EndedCall { webhook, outcome, is_a_test, .. }: &EndedCall) -> String {
    match webhook.kind {
        _ if *is_a_test => {
            format!("This was a dry run by hookwatch. While calls fail, {}", webhook.effect_of_failure())
        }
        WebhookKind::Aggregated => format!("The request failed. While calls fail, {}", webhook.effect_of_failure()),
        kind if kind.is_in_a_file() => {
            format!("This attempt failed, and may be retried. While calls fail, {}", webhook.effect_of_failure())
        }
        _ if *outcome == Outcome::Rejected => "The request was rejected".into(),
        _ => "The request was admitted unchecked".into(),
    }
}

fn flow_key(kind: EventKind, cause: Cause, fault: &FlowFault) -> FoldKey {
    FoldKey { pid: fault.pid, kind, cause, topic: Topic::Address(fault.asked), outcome: None }
}
