//! What connections that work teach: which backend answers, and how a service range is reached.

use std::time::Duration;

use crate::{
    diagnose::{causes::Case, context::Context, look_ups::Purpose},
    model::{Connected, Pid, ServiceRouting, Symptom, Tracking},
};

/// How often the kernel's counts of successful connections are to be reported.
pub const COUNTING_INTERVAL: Duration = Duration::from_secs(1);

/// Whether a connection is sure to have a conntrack entry, if this host tracks anything.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Freshness {
    /// Its handshake was seen, and it is still open.
    New,
    MayHaveExpired,
}

pub fn handshakes_counted(connected: &Connected, context: &mut Context) {
    let Some(label) = context.memory.label(connected.pid, connected.asked) else { return };
    context.memory.stats.of(&label).connected(&connected.handshakes, context.now);
    let Some(process) = context.memory.scope.process(connected.pid) else { return };
    let case = Case::new(process.netns, Symptom::Connected, connected.asked);
    let case = Case { source: Some(connected.local), peer: connected.peer, ..case };
    context.look_up(Purpose::Handshake(connected.pid), vec![case]);
}

pub fn handshake_looked_up(pid: Pid, case: &Case, context: &mut Context) {
    learn_routing(pid, case, Freshness::MayHaveExpired, context);
    if let Some(label) = context.memory.label(pid, case.asked) {
        // The count is read up to a second after the handshake.
        context.memory.stats.of(&label).backends.of(case.far_end()).connected_at =
            Some(context.now - COUNTING_INTERVAL);
    }
}

pub fn learn_routing(pid: Pid, case: &Case, freshness: Freshness, context: &mut Context) {
    let scope = &context.memory.scope;
    let Some(range) = scope.process(pid).and_then(|process| scope.service_range(process, case.asked)) else { return };
    let known = &mut context.memory.history(case.netns).service_routing;
    let routing = match case.facts.tracking {
        _ if case.peer != case.asked => ServiceRouting::Balanced,
        Tracking::Entry(entry) if entry.backend == case.asked => ServiceRouting::Routed,
        Tracking::Entry(_) => ServiceRouting::Translated,
        Tracking::Absent if freshness == Freshness::New => match known.get(&range) {
            // The entry may just have been flushed, so one such connection only raises a doubt.
            Some(ServiceRouting::Translated) => ServiceRouting::Unknown,
            _ => ServiceRouting::Routed,
        },
        Tracking::Absent | Tracking::Unknown => return,
    };
    known.insert(range, routing);
}
