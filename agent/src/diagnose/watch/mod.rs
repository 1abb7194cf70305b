//! The engine of `run`. Its driver calls, in a loop:
//!
//! 1. [`Engine::handle`] with whatever has happened, or with [`Input::Deadline`] once
//!    [`Engine::deadline`] has come;
//! 2. [`Engine::poll`] until it returns `None`.
//!
//! Each part owns its state and returns values. The engine carries those from one part to the next.
//!
//! | part | job |
//! |---|---|
//! | `flows` | Says when a connection has stalled, failed or recovered. |
//! | `open_calls` | Knows which calls are under way. |
//! | `call_backends` | Knows the pod behind each connection. |
//! | `tunnel_stalls` | Says when a call hangs in a tunnel, where it has no flow. |
//! | `availability` | Says when the apiserver holds an aggregated API to be unavailable. |
//! | `failed_calls` | Finds the cause of each call that failed. |
//! | `paths` | Says when the way to a range or a target is cut, with no traffic. |
//! | `past_faults` | Says when a verdict's evidence is gone. |
//! | `risks` | Announces configuration that will hurt. |
//! | `certificates`, `slow_answers` | Warn before a certificate expires, or before answers time out. |
//! | `cluster_changes` | Remembers what changed about each target, for its verdicts. |
//! | `inquiries`, `reasons` | Have the dossiers of failing targets read, and announce their root causes. |
//! | `bypasses` | Says when a bypass begins, when its webhook works again, and when it ends. |
//! | `accounting` | Turns what flows and calls did into counts, health, events and incidents. |
//!
//! `monitor` drives the same engine with rounds of `check`, in place of flows and calls.

mod accounting;
mod availability;
mod bypasses;
mod call_backends;
mod calls;
mod carrier;
mod certificates;
mod cluster_changes;
mod failed_calls;
mod flows;
mod history;
mod inquiries;
mod known;
mod label;
mod messages;
mod monitor;
mod open_calls;
mod past_faults;
mod paths;
mod reasons;
mod risks;
mod slow_answers;
mod status;
mod tunnel_stalls;

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use futures_util::future::join_all;

use self::{
    accounting::Accounting,
    availability::UnavailableTargets,
    bypasses::Bypasses,
    call_backends::CallBackends,
    certificates::Certificates,
    failed_calls::{FailedCalls, UnexplainedCall},
    flows::{FlowOutput, Flows, GivenUp},
    known::Known,
    past_faults::PresentFacts,
    paths::{PathCheck, Paths},
    risks::ActiveRisks,
    tunnel_stalls::TunnelStalls,
};
pub use self::{
    messages::{Input, Output, Probing, Sampling, Setup, Thresholds},
    monitor::{Monitor, Round},
};
use super::{
    causes,
    lookup::{self, Failure, LookupQueue, Origin, Path},
    targets::Scope,
};
use crate::model::{CallSocket, Connected, Event, Filter, Flow, FlowKey, Moment, Phase, Pid, Process, listed};

/// How often the kernel's counts of successful connections are to be reported.
pub const COUNTING_INTERVAL: Duration = Duration::from_secs(1);
/// How many of a process's reports are kept while its configuration is being read.
const MOST_HELD: usize = 4096;

const FORECAST_EVERY: Duration = Duration::from_secs(2);

/// A look-up that has all its facts, with whatever was waiting for them.
enum LookedUp {
    NewFlow(Flow, Path),
    FailedFlow(FlowKey, Failure, Path),
    /// A connection that the kernel has only counted.
    Handshake(Pid, Path),
    /// A connection on which a call has been sent.
    Connection(Pid, CallSocket, Path),
    FailedDial(Box<UnexplainedCall>, Failure, Path),
    Paths(Vec<PathCheck>),
}

pub struct Engine {
    known: Known,
    probing: Probing,
    flows: Flows,
    call_backends: CallBackends,
    tunnel_stalls: TunnelStalls,
    /// `None` in a monitor, whose rounds cover these too.
    unavailable: Option<UnavailableTargets>,
    failed_calls: FailedCalls,
    paths: Paths,
    risks: ActiveRisks,
    certificates: Certificates,
    /// The risks of certificates and slow answers. They come with time, and not with a change.
    forecasts: ActiveRisks,
    next_forecast: Moment,
    next_review: Moment,
    bypasses: Bypasses,
    accounting: Accounting,
    lookups: LookupQueue<LookedUp>,
    /// The reports of processes whose configuration is being read.
    held: BTreeMap<Pid, Vec<Input>>,
    filter_changed: bool,
    outputs: VecDeque<Output>,
}

impl Engine {
    pub fn new(setup: Setup) -> Self {
        let scope = Scope::new(setup.ranges, setup.home, &setup.node);
        Self {
            known: Known {
                thresholds: setup.thresholds,
                scope,
                cluster_flags: setup.cluster_flags,
                ..Known::default()
            },
            probing: setup.probing,
            flows: Flows::default(),
            call_backends: CallBackends::default(),
            tunnel_stalls: TunnelStalls::default(),
            unavailable: Some(UnavailableTargets::default()),
            failed_calls: FailedCalls::default(),
            paths: Paths::default(),
            risks: ActiveRisks::default(),
            certificates: Certificates::default(),
            forecasts: ActiveRisks::default(),
            next_forecast: Moment::default(),
            next_review: Moment::default(),
            bypasses: Bypasses::default(),
            accounting: Accounting::default(),
            lookups: LookupQueue::new(),
            held: BTreeMap::new(),
            filter_changed: false,
            outputs: VecDeque::new(),
        }
    }

    pub fn handle(&mut self, input: Input, now: Moment) {
        self.known.now = now;
        self.known.time = self.accounting.wall_time(now);
        // A flow's report comes many times a sample, and `Sampled` follows.
        let may_explain = !matches!(input, Input::Flow(Flow { phase: Phase::Open(_), .. }));
        self.dispatch(input);
        self.settle();
        if may_explain {
            self.explain_calls();
        }
    }

    pub fn poll(&mut self) -> Option<Output> {
        if std::mem::take(&mut self.filter_changed) {
            return Some(Output::Watch(self.filter()));
        }
        self.outputs.pop_front().or_else(|| self.lookups.next_query().map(Output::Query))
    }

    /// When the engine next wants [`Input::Deadline`].
    pub fn deadline(&self) -> Moment {
        let others = [
            self.paths.deadline(),
            self.risks.deadline(),
            self.unavailable.as_ref().and_then(UnavailableTargets::deadline),
            self.failed_calls.deadline(),
            self.accounting.deadline(),
            self.review_deadline(),
        ];
        others.into_iter().flatten().fold(self.flows.deadline(), Moment::min)
    }

    /// Whether a flow in the kernel's table must be in the sample that is being taken.
    pub fn wants_a_sample_of(&self, key: FlowKey) -> bool {
        self.flows.wants_a_sample_of(key)
    }

    pub fn filter(&self) -> Filter {
        self.known.scope.filter()
    }

    fn emit(&mut self, events: impl IntoIterator<Item = Event>) {
        self.outputs.extend(events.into_iter().map(|event| Output::Event(event.into())));
    }

    fn forecast(&mut self) -> Vec<Event> {
        let (now, called) = (self.known.now, self.accounting.called_servers());
        self.next_forecast = now + FORECAST_EVERY;
        self.known.slow_answers.forget_gone(&called);
        let Known { scope, slow_answers, .. } = &self.known;
        self.certificates.forget_gone(&called, scope);
        self.forecasts.replace([self.certificates.risks(&self.known), slow_answers.risks(scope)].concat(), scope, now);
        [self.forecasts.announce(&self.known), self.review_bypasses()].concat()
    }

    fn review_bypasses(&mut self) -> Vec<Event> {
        let has_any = self.known.scope.cluster.webhooks.iter().any(|webhook| !webhook.bypasses.is_empty());
        let rows = if has_any { self.status(self.known.now).targets } else { Vec::new() };
        self.bypasses.review(&rows, &self.known)
    }

    fn dispatch(&mut self, mut input: Input) {
        if let Input::Flow(Flow { pid, .. }) | Input::Connected(Connected { pid, .. }) = &mut input {
            *pid = self.known.scope.dialling_for(*pid);
            if let Some(held) = self.held.get_mut(pid) {
                return held.extend((held.len() < MOST_HELD).then_some(input));
            }
        }
        let now = self.known.now;
        match input {
            Input::ProcessSeen(pid) => drop(self.held.entry(pid).or_default()),
            Input::ProcessFound(process) => self.process_found(process),
            Input::ProxyFound { proxy, apiserver } => {
                self.known.scope.add_proxy(proxy, apiserver);
                self.filter_changed = true;
            }
            Input::OwnWebhooks(pid, webhooks) => {
                if self.known.scope.set_own_webhooks(pid, webhooks) {
                    self.scope_changed();
                }
            }
            Input::ProcessLost(pid) => self.process_lost(pid),
            Input::Clock(time) => self.accounting.set_clock(now, time),
            Input::Resume(saved) => {
                let closed = self.accounting.resume(saved, now);
                self.emit(closed);
            }
            Input::Flow(flow) => self.flow_reported(flow),
            Input::Sampled => {
                self.flows.sampled(&self.known);
                self.follow_overdue_calls();
            }
            Input::Connected(connected) => self.handshakes_counted(&connected),
            Input::Call(report) => self.call_reported(report),
            Input::CallsLost => self.forget_open_calls(),
            Input::Changed(netns, change) => {
                self.paths.changed(netns, &change, now);
                self.flows.network_changed();
                self.known.histories.record(netns, change, now);
            }
            Input::Cluster(cluster, freshness) => {
                self.known.cluster_changes.compare(&self.known.scope, &cluster, now);
                self.known.scope.set_cluster(cluster, freshness, now);
                self.scope_changed();
            }
            Input::Answer(query, answer) => self.lookups.answer(&query, &answer),
            Input::Dossier(target, dossier) => self.dossier_read(&target, *dossier),
            Input::Deadline => self.on_deadline(),
            Input::Stopping => {
                self.outputs.extend(self.accounting.unsaved_incidents(now).map(Output::SaveIncidents));
                let counts = self.accounting.flush_folded(&self.known);
                self.emit(counts);
            }
        }
    }

    fn on_deadline(&mut self) {
        let now = self.known.now;
        self.flows.sample_by(self.known.calls.next_overdue(now));
        self.outputs.extend(self.flows.due_sample(&self.known).map(Output::Sample));
        if let Some(mut checks) = self.paths.due_checks(&self.known) {
            self.lookups.start(async |kernel| {
                join_all(checks.iter_mut().map(|check| lookup::unused_path(&mut check.path, kernel))).await;
                LookedUp::Paths(checks)
            });
        }
        let mut events = self.risks.announce(&self.known);
        if now >= self.next_forecast {
            events.extend(self.forecast());
        }
        for (target, diagnosis) in self.unavailable.iter_mut().flat_map(|it| it.due_diagnoses(&self.flows, &self.known))
        {
            events.extend(self.accounting.target_down(&target, diagnosis, &self.known));
        }
        let facts = PresentFacts { known: &self.known, paths: &self.paths, risks: &self.risks };
        self.accounting.end_outdated_verdicts(&facts);
        events.extend(self.accounting.on_deadline(&self.known));
        self.emit(events);
        if self.review_deadline().is_some_and(|due| due <= now) {
            self.review_reasons();
        }
        if self.accounting.evict_deleted(&self.known, self.flows.labels().chain(self.tunnel_stalls.labels())) {
            self.flows.retain_targets(|label| self.accounting.has_row(label));
            let called = self.accounting.called_servers();
            self.filter_changed |= self.known.scope.forget_dialled(|server| !called.contains(server));
        }
        self.outputs.extend(self.accounting.incidents_due_to_save(now).map(Output::SaveIncidents));
    }

    fn process_found(&mut self, process: Process) {
        self.known.scope.add(process.clone());
        let ranges = self.known.scope.ranges(&process);
        let what = if ranges.is_empty() { "all its connections beyond this host".into() } else { listed(&ranges) };
        let summary = format!("Watching {} ({}): {what}", process.name, process.pid);
        self.emit([Event::ProcessFound { process: process.name(), summary, ranges }]);
        self.scope_changed();
        for input in self.held.remove(&process.pid).unwrap_or_default() {
            self.dispatch(input);
            self.settle();
        }
    }

    fn process_lost(&mut self, pid: Pid) {
        self.held.remove(&pid);
        self.known.calls.process_ended(pid);
        self.flows.process_ended(pid, &self.known);
        self.end_tunnel_stalls(GivenUp::ProcessEnded, |own| own == pid);
        self.settle();
        let Some(process) = self.known.scope.remove(pid) else { return };
        let summary = format!("{} ({pid}) has ended", process.name);
        self.emit([Event::ProcessLost { process: process.name(), summary }]);
        let Known { scope, histories, .. } = &mut self.known;
        histories.retain(|netns| netns == scope.home || scope.processes().any(|process| process.netns == netns));
        self.scope_changed();
    }

    fn flow_reported(&mut self, flow: Flow) {
        if self.flows.is_new(&flow) {
            let Some(process) = self.known.scope.process(flow.pid) else { return };
            let Some(label) = self.accounting.row_for(&self.known.scope, process, flow.asked) else { return };
            self.flows.follow(&flow, label, process.clone());
        }
        self.observe_flow(flow);
    }

    fn observe_flow(&mut self, flow: Flow) {
        self.flows.observe(flow, &self.known, |fault| self.accounting.would_fold(fault, &self.known));
    }

    fn handshakes_counted(&mut self, connected: &Connected) {
        let (pid, scope) = (connected.pid, &self.known.scope);
        let Some(process) = scope.process(pid) else { return };
        let Some(label) = self.accounting.row_for(scope, process, connected.asked) else { return };
        self.accounting.connected(&label, &connected.handshakes, self.known.now);
        let path = Origin::of(process, &scope.node).path_to(connected.asked);
        let mut path = Path { source: Some(connected.local), peer: connected.peer, ..path };
        self.lookups.start(async move |kernel| {
            lookup::translation(&mut path, kernel).await;
            LookedUp::Handshake(pid, path)
        });
    }

    /// Passes on what the flows and the look-ups have produced, until they have no more.
    fn settle(&mut self) {
        loop {
            if let Some(output) = self.flows.poll() {
                self.take_from_flows(output);
            } else if let Some(looked_up) = self.lookups.next_finished() {
                self.take_facts(looked_up);
            } else {
                return;
            }
        }
    }

    fn take_from_flows(&mut self, output: FlowOutput) {
        match output {
            FlowOutput::News(label, news) => {
                let events = self.accounting.flow_news(&label, news, &self.known);
                self.emit(events);
            }
            FlowOutput::Again(flow) => self.observe_flow(*flow),
            FlowOutput::LookUpTranslation(flow, mut path) => self.lookups.start(async |kernel| {
                lookup::translation(&mut path, kernel).await;
                LookedUp::NewFlow(*flow, *path)
            }),
            FlowOutput::LookUpFailure(key, failure, mut path) => {
                path.earlier_device = self.paths.last_working_device(path.origin.netns, path.asked);
                let may_probe = self.probing == Probing::OnFailure;
                self.lookups.start(async move |kernel| {
                    lookup::failed_path(&failure, &mut path, kernel).await;
                    if may_probe && let Some(depth) = causes::useful_probe(&failure, &path) {
                        lookup::probe(Some(&failure), &mut path, depth, kernel).await;
                    }
                    LookedUp::FailedFlow(key, *failure, *path)
                });
            }
        }
    }

    fn take_facts(&mut self, looked_up: LookedUp) {
        match looked_up {
            LookedUp::NewFlow(flow, path) => {
                self.learn_routing(flow.pid, &path, flow.started.is_some());
                self.flows.translation_found(flow.key, path.entry(), &self.known);
            }
            LookedUp::FailedFlow(key, failure, path) => self.flows.facts_found(key, &failure, &path, &self.known),
            LookedUp::Handshake(pid, path) => {
                self.learn_routing(pid, &path, false);
                let Known { scope, now, .. } = &self.known;
                if let Some(label) = scope.process(pid).and_then(|it| self.accounting.row_for(scope, it, path.asked)) {
                    // The count is read up to a second after the handshake.
                    self.flows.backend_connected(&label, path.far_end(), *now - COUNTING_INTERVAL);
                }
            }
            LookedUp::Connection(pid, socket, path) => self.call_backends.found(pid, socket, &path),
            LookedUp::FailedDial(call, failure, path) => {
                self.call_explained(*call, self.known.fit_to_pod(causes::judge(&failure, &path).about(path.subject())))
            }
            LookedUp::Paths(checks) => {
                let events = self.paths.checked(checks, &self.known);
                self.emit(events);
            }
        }
    }

    fn learn_routing(&mut self, pid: Pid, path: &Path, is_new: bool) {
        let Known { scope, histories, .. } = &mut self.known;
        if let Some(range) = scope.process(pid).and_then(|process| scope.service_range(process, path.asked)) {
            histories.learn_routing(range, path, is_new);
        }
    }

    fn scope_changed(&mut self) {
        self.filter_changed = true;
        self.accounting.join_named_rows(&self.known.scope);
        self.paths.recheck_by(self.known.now);
        self.risks.reassess(&self.known.scope, self.known.now);
        let news = self.review_bypasses();
        self.emit(news);
        let available = self.unavailable.as_mut().map(|it| it.reassess(&self.known.scope, self.known.now));
        for target in available.into_iter().flatten() {
            let recovery = self.accounting.target_up(&target, &self.known);
            self.emit(recovery);
        }
    }
}

#[cfg(test)]
pub mod tests;
