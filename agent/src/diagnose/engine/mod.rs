//! The engine. Its driver calls, in a loop:
//!
//! 1. [`Engine::handle`] with whatever has happened, or with [`Input::Deadline`] once
//!    [`Engine::deadline`] has come;
//! 2. [`Engine::poll`] until it returns `None`.

mod status;
mod tidy;

use std::{collections::BTreeMap, time::Duration};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{
    calls::{Calls, Learned},
    causes::Probing,
    checks::Check,
    context::{Context, Output},
    flows::{Flows, Thresholds},
    look_ups::Purpose,
    memory::{EventKey, Flush, Scope},
    paths::Paths,
    risks::ActiveRisks,
    trace,
};
use crate::model::{
    Answer, CacheFreshness, CallReport, Change, CheckRequest, Cluster, Connected, Event, Filter, Flow, Incident,
    Moment, Netns, Phase, Pid, Process, QUIET_TO_END, Query, TargetNames, TraceRequest, WallTime, listed,
};

/// How many of a process's reports are kept while its configuration is being read.
const MOST_HELD: usize = 4096;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Setup {
    pub thresholds: Thresholds,
    /// From `--cidr`.
    pub ranges: Vec<IpNet>,
    /// The agent's own network namespace.
    pub home: Netns,
    /// This host's name.
    pub node: String,
    pub probing: Probing,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(strum::EnumDiscriminants), strum_discriminants(derive(strum::VariantArray)))]
pub enum Input {
    /// A process's configuration is being read. `ProcessFound` or `ProcessLost` follows.
    ProcessSeen(Pid),
    ProcessFound(Process),
    /// The process on this host that dials the pods for an apiserver. `ProcessLost` ends that too.
    ProxyFound {
        proxy: Pid,
        apiserver: Pid,
    },
    ProcessLost(Pid),
    /// What the wall clock shows: at the start, and after it has jumped.
    Clock(WallTime),
    /// The last `Output::SaveIncidents` of an earlier run.
    Resume(Vec<Incident>),
    Flow(Flow),
    /// Every flow in the kernel's table has been reported since the last `Sampled`.
    Sampled,
    Connected(Connected),
    Call(CallReport),
    /// Some call reports were lost, so no outstanding call can be expected to end.
    CallsLost,
    Changed(Netns, Change),
    Cluster(Box<Cluster>, CacheFreshness),
    Answer(Query, Answer),
    /// Makes one round of checks, and ends in `Output::Checked`.
    Check(Box<CheckRequest>),
    /// Follows one connection of its own, and ends in `Output::Traced`.
    Trace(Box<TraceRequest>),
    Deadline,
    /// The agent is stopping, and wants the counts of all that is still folded.
    Stopping,
}

#[derive(Debug)]
pub struct Engine {
    context: Context,
    flows: Flows,
    calls: Calls,
    paths: Paths,
    risks: ActiveRisks,
    check: Option<Check>,
    /// The reports of processes whose configuration is being read.
    held: BTreeMap<Pid, Vec<Input>>,
    filter_changed: bool,
    /// When deleted targets were last forgotten.
    tidied: Moment,
}

impl Engine {
    pub fn new(setup: Setup) -> Self {
        let mut context = Context { probing: setup.probing, ..Context::default() };
        context.memory.scope = Scope::new(setup.ranges, setup.home, &setup.node);
        Self {
            context,
            flows: Flows::new(setup.thresholds),
            calls: Calls::default(),
            tidied: Moment::default(),
            paths: Paths::default(),
            risks: ActiveRisks::default(),
            check: None,
            held: BTreeMap::new(),
            filter_changed: false,
        }
    }

    pub fn handle(&mut self, input: Input, now: Moment) {
        self.context.now = now;
        // A flow's report comes many times a sample, and `Sampled` follows.
        let may_explain = !matches!(input, Input::Flow(Flow { phase: Phase::Open(_), .. }));
        self.dispatch(input);
        self.finish_look_ups();
        // A flow that is being looked up may be the one that explains a call.
        if may_explain && !self.context.look_ups.waits_for_a_flow() {
            self.calls.explain(&self.flows, &mut self.context);
            self.finish_look_ups();
        }
    }

    fn finish_look_ups(&mut self) {
        while let Some((purpose, cases)) = self.context.look_ups.next_complete() {
            let context = &mut self.context;
            match purpose {
                Purpose::Flow(key) => cases.iter().for_each(|case| self.flows.looked_up(key, case, context)),
                Purpose::Call(id) => cases.iter().for_each(|case| self.calls.looked_up(id, case, context)),
                Purpose::Handshake(pid) => {
                    cases.iter().for_each(|case| super::flows::handshake_looked_up(pid, case, context))
                }
                Purpose::Trace => cases.iter().for_each(|case| trace::looked_up(case, context)),
                Purpose::Paths => self.paths.looked_up(cases, context),
                Purpose::Check => self.check = self.check.take().and_then(|check| check.looked_up(cases, context)),
            }
        }
    }

    pub fn poll(&mut self) -> Option<Output> {
        if std::mem::take(&mut self.filter_changed) {
            return Some(Output::Watch(self.filter()));
        }
        self.context.outputs.pop_front().or_else(|| self.context.look_ups.next_query().map(Output::Query))
    }

    /// When the engine next wants [`Input::Deadline`].
    pub fn deadline(&self) -> Moment {
        let others = [
            self.paths.deadline(),
            self.risks.deadline(),
            self.calls.deadline().filter(|_| !self.context.look_ups.waits_for_a_flow()),
            self.context.memory.limiter.deadline(),
        ];
        others.into_iter().flatten().fold(self.flows.deadline(), Moment::min)
    }

    pub fn filter(&self) -> Filter {
        self.context.memory.scope.filter()
    }

    fn dispatch(&mut self, mut input: Input) {
        if let Input::Flow(Flow { pid, .. }) | Input::Connected(Connected { pid, .. }) = &mut input {
            *pid = self.context.memory.scope.dialling_for(*pid);
        }
        if let Input::Flow(Flow { pid, .. }) | Input::Connected(Connected { pid, .. }) = &input
            && let Some(held) = self.held.get_mut(pid)
        {
            return held.extend((held.len() < MOST_HELD).then_some(input));
        }
        let context = &mut self.context;
        match input {
            Input::ProcessSeen(pid) => drop(self.held.entry(pid).or_default()),
            Input::ProcessFound(process) => self.process_found(process),
            Input::ProxyFound { proxy, apiserver } => {
                context.memory.scope.add_proxy(proxy, apiserver);
                self.filter_changed = true;
            }
            Input::Clock(time) => context.incidents.set_clock(context.now, time),
            Input::Resume(saved) => {
                context.incidents.resume(saved, context.now).into_iter().for_each(|event| context.emit(event))
            }
            Input::Trace(request) => trace::start(*request, context),
            Input::ProcessLost(pid) => self.process_lost(pid),
            Input::Flow(flow) => self.flows.observe(flow, context),
            Input::Sampled => {
                self.flows.sampled(context);
                self.calls.find_flows(&mut self.flows, context);
                self.calls.next_overdue(context.now).into_iter().for_each(|due| self.flows.sample_by(due));
            }
            Input::Call(report) => {
                self.filter_changed |= self.calls.observe(report, &mut self.flows, context) == Learned::Address
            }
            Input::CallsLost => self.calls.forget_outstanding(&mut self.flows, context),
            Input::Connected(connected) => super::flows::handshakes_counted(&connected, context),
            Input::Changed(netns, change) => {
                self.paths.changed(netns, &change, context.now);
                self.flows.network_changed();
                context.memory.history(netns).record(change, context.now);
            }
            Input::Cluster(cluster, names) => {
                context.memory.scope.set_cluster(*cluster, names, context.now);
                self.scope_changed();
            }
            Input::Answer(query, answer) => context.look_ups.answer(&query, &answer),
            Input::Check(request) => self.check = Some(Check::start(*request, context)),
            Input::Deadline => {
                self.calls.next_overdue(context.now).into_iter().for_each(|due| self.flows.sample_by(due));
                self.flows.on_deadline(context);
                self.paths.on_deadline(context);
                self.risks.announce(context.now).for_each(|event| context.emit(event));
                let closed = context.incidents.close_ended(&context.memory, context.now);
                // An incident's last counts come before its end.
                if !closed.is_empty() {
                    self.report_folded(Flush::AlsoQuietFor(QUIET_TO_END / 2));
                } else if context.memory.limiter.deadline().is_some_and(|due| due <= context.now) {
                    self.report_folded(Flush::Due);
                }
                self.forget_deleted();
                let context = &mut self.context;
                closed.into_iter().for_each(|event| context.emit(event));
                context.outputs.extend(context.incidents.take_due_to_save(context.now).map(Output::SaveIncidents));
            }
            Input::Stopping => {
                context.outputs.extend(context.incidents.take_unsaved(context.now).map(Output::SaveIncidents));
                self.report_folded(Flush::AlsoQuietFor(Duration::ZERO));
            }
        }
    }

    fn process_found(&mut self, process: Process) {
        let scope = &mut self.context.memory.scope;
        scope.add(process.clone());
        let ranges = scope.ranges(&process);
        let what = if ranges.is_empty() { "all its connections beyond this host".into() } else { listed(&ranges) };
        let summary = format!("Watching {} ({}): {what}", process.name, process.pid);
        self.context.emit(Event::ProcessFound { process: process.name(), summary, ranges });
        self.scope_changed();
        self.held.remove(&process.pid).into_iter().flatten().for_each(|input| self.dispatch(input));
    }

    fn process_lost(&mut self, pid: Pid) {
        self.held.remove(&pid);
        self.calls.process_ended(pid);
        self.context.memory.open_calls.forget(pid);
        self.flows.process_ended(pid, &mut self.context);
        let Some(process) = self.context.memory.scope.remove(pid) else { return };
        let summary = format!("{} ({pid}) has ended", process.name);
        self.context.emit(Event::ProcessLost { process: process.name(), summary });
        let (scope, histories) = (&self.context.memory.scope, &mut self.context.memory.histories);
        histories.retain(|netns, _| *netns == scope.home || scope.processes().any(|process| process.netns == *netns));
        self.scope_changed();
    }

    fn scope_changed(&mut self) {
        self.filter_changed = true;
        self.paths.recheck_by(self.context.now);
        self.risks.reassess(&self.context.memory.scope, self.context.now);
    }

    fn report_folded(&mut self, which: Flush) {
        for (EventKey { pid, kind, cause, dst, call }, count) in
            self.context.memory.limiter.flush(which, self.context.now)
        {
            let (about, names) = match (&call, dst) {
                (Some(call), _) => {
                    let names = TargetNames {
                        target: call.target.clone(),
                        service: call.service.clone(),
                        webhooks: vec![call.webhook.clone()],
                        ..TargetNames::default()
                    };
                    (call.webhook.name.clone(), names)
                }
                (None, Some(dst)) => {
                    let unnamed = || TargetNames { target: Some(dst.to_string()), ..TargetNames::default() };
                    (
                        dst.to_string(),
                        self.context.memory.target(pid, dst).map_or_else(unnamed, |target| target.names(Some(dst))),
                    )
                }
                (None, None) => ("further addresses".into(), TargetNames::default()),
            };
            let (summary, outcome) = (format!("{count} more {kind} events for {about}"), call.map(|call| call.outcome));
            self.context.emit(Event::Suppressed { cause, pid, dst, names, summary, count, folded: kind, outcome });
        }
    }
}

#[cfg(test)]
mod replay;
#[cfg(test)]
pub mod tests;
