//! What each part of the engine works with: the time, the memory, and the ways out.

use std::collections::VecDeque;

use super::{
    causes::{Case, Probing},
    incidents::{Failure, Incidents},
    look_ups::{LookUps, Purpose},
    memory::Memory,
};
use crate::model::{Checklist, Event, Filter, Incident, Moment, Query, Trace};

#[derive(Debug)]
pub enum Output {
    Event(Box<Event>),
    /// To be answered with `Input::Answer`. Other inputs may come first.
    Query(Query),
    /// What the BPF programs are to follow from now on.
    Watch(Filter),
    /// Asks for an `Input::Flow` for each flow in the kernel's table, then `Input::Sampled`.
    Sample(Sampling),
    /// To be saved, and given to the next run in `Input::Resume`.
    SaveIncidents(Vec<Incident>),
    /// The result of `Input::Check`.
    Checked(Checklist),
    /// The result of `Input::Trace`.
    Traced(Trace),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sampling {
    /// All known flows are idle, so it can be left out unless a new one has been dialled.
    IfDialled,
    Always,
}

#[derive(Debug, Default)]
pub struct Context {
    pub now: Moment,
    pub probing: Probing,
    pub memory: Memory,
    pub incidents: Incidents,
    pub look_ups: LookUps,
    pub outputs: VecDeque<Output>,
}

impl Context {
    pub fn emit(&mut self, event: Event) {
        self.outputs.push_back(Output::Event(Box::new(event)));
    }

    /// Comes after the failure's own event, so that an outage begins with its verdict.
    pub fn count_for_incident(&mut self, failure: &Failure) {
        if let Some(opened) = self.incidents.failed(failure, &self.memory.scope, self.now) {
            self.emit(opened);
        }
    }

    /// The engine hands the cases back to `purpose` once they have all their facts.
    pub fn look_up(&mut self, purpose: Purpose, cases: Vec<Case>) {
        self.look_ups.start(purpose, cases);
    }
}
