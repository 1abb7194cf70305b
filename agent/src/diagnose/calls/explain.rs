//! The cause of a failed call: from its error where that says enough, and otherwise from its flow.

use std::time::Duration;

use super::{UnexplainedCall, addresses};
use crate::{
    diagnose::{
        causes::{self, Case, Verdict, configuration, egress, endpoints, proxy, webhook},
        context::Context,
        flows::Flows,
        memory::{CLOCK_SLACK, FlowTrouble, Memory},
    },
    model::{Cause, Egress, ErrorKind, Finding, Moment, ServiceRouting, Subject, Symptom, Timing, WebhookAddress},
};

/// A call that timed out waits this long for the verdict on its flow's close.
const WAIT_FOR_FLOW: Duration = Duration::from_millis(40);
/// Once that close has been seen, it waits for as long as a far backend may take to acknowledge.
const LONGEST_WAIT: Duration = Duration::from_millis(600);
const LOOK_AGAIN: Duration = Duration::from_millis(10);

pub enum Explanation {
    Found(Box<Finding>),
    LookUp(Box<Case>),
    WaitUntil(Moment),
}

impl UnexplainedCall {
    pub(super) fn explain(&self, flows: &Flows, context: &Context) -> Explanation {
        let (memory, server) = (&context.memory, self.server.as_ref());
        let who = server.map_or(self.webhook.name.clone(), WebhookAddress::name);
        let unexplained =
            || self.in_configuration(memory).unwrap_or_else(|| causes::unexplained(&who, &self.error.text));
        let egress = self.process.profile.egress;
        let is_proxied = egress != Egress::Direct && server.is_none_or(|server| server.service().is_some());
        let verdict = match *self.error_kind() {
            ErrorKind::Dial { address: Some(address), errno }
                if is_proxied && egress == Egress::Tunnel && !address.ip().is_loopback() =>
            {
                match errno {
                    Some(libc::ECONNREFUSED) => {
                        causes::judge(&Case::new(self.process.netns, Symptom::SynReset, address))
                    }
                    _ => egress::unreachable_from_agent(address, &self.error.text),
                }
            }
            ErrorKind::Dial { .. } if is_proxied && egress != Egress::Unreadable => egress::tunnel_failed(egress, &who),
            // A proxy on this host says only that its own dial failed.
            ErrorKind::Egress(address) => {
                let is_the_dial = |trouble: &&FlowTrouble| {
                    (trouble.pid, Some(trouble.asked)) == (self.process.pid, address) && self.saw_the_end_of(trouble)
                };
                match memory.troubles.iter().filter(is_the_dial).last() {
                    Some(trouble) => return found_in(trouble),
                    None if address.is_some()
                        && egress != Egress::Tunnel
                        && context.now < self.ended + WAIT_FOR_FLOW =>
                    {
                        return Explanation::WaitUntil(context.now + LOOK_AGAIN);
                    }
                    None => egress::tunnel_failed(egress, &who),
                }
            }
            ErrorKind::Timeout | ErrorKind::DialTimeout | ErrorKind::HandshakeTimeout => {
                match self.best_flow(flows, memory, |trouble| self.was_held_up_by(trouble)) {
                    // Whether the webhook was slow or the network died shows only in the close.
                    Some(trouble)
                        if trouble.symptom == Symptom::Unanswered
                            && trouble.until.is_none()
                            && self.may_wait(&trouble, flows, context.now) =>
                    {
                        return Explanation::WaitUntil(context.now + LOOK_AGAIN);
                    }
                    Some(trouble) => return found_in(&trouble),
                    None if context.now < self.ended + WAIT_FOR_FLOW => {
                        return Explanation::WaitUntil(self.ended + WAIT_FOR_FLOW);
                    }
                    None if is_proxied && egress == Egress::Tunnel => egress::timed_out(&who),
                    None => unexplained(),
                }
            }
            ErrorKind::Dial { address, errno } => {
                let is_the_dial = |trouble: &FlowTrouble| {
                    trouble.symptom.while_connecting()
                        && self.saw_the_end_of(trouble)
                        && address.is_none_or(|address| address == trouble.asked)
                };
                let by_address = || {
                    memory
                        .troubles
                        .iter()
                        .filter(|trouble| trouble.pid == self.process.pid && is_the_dial(trouble))
                        .last()
                        .cloned()
                };
                match (
                    if address.is_some() { by_address() } else { self.best_flow(flows, memory, is_the_dial) },
                    address.zip(errno),
                ) {
                    (Some(trouble), _) if trouble.finding.cause != Cause::Unknown || errno.is_none() => {
                        return found_in(&trouble);
                    }
                    (_, Some((address, errno))) => {
                        return Explanation::LookUp(self.case_of_dial(address, errno, memory).into());
                    }
                    _ => unexplained(),
                }
            }
            ErrorKind::Closed => {
                let is_the_close = |trouble: &FlowTrouble| {
                    matches!(trouble.symptom, Symptom::PeerClosed | Symptom::PeerReset) && self.saw_the_end_of(trouble)
                };
                match self.best_flow(flows, memory, is_the_close) {
                    Some(trouble) if trouble.in_handshake && trouble.finding.cause == Cause::Reset => {
                        webhook::tls_failed(&who)
                    }
                    Some(trouble) => return found_in(&trouble),
                    None => webhook::ended_early(&who, "closed"),
                }
            }
            ErrorKind::Certificate(ref fault) => {
                configuration::certificate_invalid(&who, &server.map_or(who.clone(), WebhookAddress::host), fault)
            }
            ErrorKind::NotTls => webhook::not_tls(&who),
            ErrorKind::Tls => webhook::tls_failed(&who),
            ErrorKind::BadResponse(status) => webhook::bad_response(&who, status),
            ErrorKind::Dns => configuration::name_unresolved(&server.map_or(who.clone(), WebhookAddress::host)),
            ErrorKind::ServiceMissing => match (self.in_configuration(memory), server) {
                (None, Some(server)) => configuration::service_lacking(server, "does not exist, or lacks that port"),
                _ => unexplained(),
            },
            ErrorKind::NoEndpoints => self
                .in_configuration(memory)
                .or(server.and_then(WebhookAddress::service).map(endpoints::service_empty))
                .unwrap_or_else(unexplained),
            ErrorKind::ServiceUnusable => configuration::service_unusable(&who),
            ErrorKind::Proxy => proxy::call_failed(&self.process.profile, &who),
            ErrorKind::Other => unexplained(),
        };
        let target = server.and_then(|server| memory.scope.target_of_server(self.process.netns, server));
        Explanation::Found(verdict.about(target.map_or_else(Subject::default, |target| target.subject())).into())
    }

    /// As a call is given up, the webhook may still get in an empty answer or a close.
    fn error_kind(&self) -> &ErrorKind {
        let took = self.ended.since(self.started);
        let ran_out = self.webhook.timeout_seconds.is_some_and(|seconds| took >= Duration::from_secs(seconds.into()));
        match self.error.kind {
            ErrorKind::BadResponse(_) | ErrorKind::Closed if ran_out => &ErrorKind::Timeout,
            ref other => other,
        }
    }

    /// What the cluster's current view says is wrong with the call's Service.
    fn in_configuration(&self, memory: &Memory) -> Option<Verdict> {
        let target =
            memory.scope.target_of_server(self.process.netns, self.server.as_ref()?).filter(|target| !target.stale)?;
        configuration::service_missing(target).or_else(|| endpoints::no_endpoints(target))
    }

    fn may_wait(&self, trouble: &FlowTrouble, flows: &Flows, now: Moment) -> bool {
        now < self.ended + if flows.is_giving_up(trouble.flow) { LONGEST_WAIT } else { WAIT_FOR_FLOW }
    }

    fn saw_the_end_of(&self, trouble: &FlowTrouble) -> bool {
        trouble.until.is_some_and(|until| (self.started..=self.ended + CLOCK_SLACK).contains(&until))
    }

    /// Whether a trouble lasted for a fair part of the call.
    fn was_held_up_by(&self, trouble: &FlowTrouble) -> bool {
        let overlap = trouble.until.unwrap_or(self.ended).min(self.ended).since(trouble.since.max(self.started));
        overlap >= self.ended.since(self.started) / 4
    }

    /// The flow that carried the call, or else the one to its webhook whose trouble began closest to its start.
    fn best_flow(&self, flows: &Flows, memory: &Memory, fits: impl Fn(&FlowTrouble) -> bool) -> Option<FlowTrouble> {
        let addresses = addresses(&memory.scope, &self.process, self.server.as_ref(), self.started);
        let ended = memory.troubles.iter().filter(|trouble| trouble.pid == self.process.pid && fits(trouble)).cloned();
        let all = ended.chain(flows.troubles(self.process.pid).filter(&fits));
        let (own, others): (Vec<_>, Vec<_>) = all.partition(|trouble| Some(trouble.flow) == self.flow);
        let others: Vec<_> =
            others.into_iter().filter(|trouble| addresses.admits(trouble.asked, trouble.since)).collect();
        let is_in_doubt = addresses.is_in_doubt(others.iter().map(|trouble| trouble.asked));
        let nearest =
            others.into_iter().filter(|_| !is_in_doubt).min_by_key(|trouble| trouble.since.0.abs_diff(self.started.0));
        own.into_iter().next_back().or(nearest)
    }

    /// For a dial to an address that was not watched yet.
    fn case_of_dial(&self, address: std::net::SocketAddr, errno: i32, memory: &Memory) -> Case {
        let symptom = match errno {
            libc::ECONNREFUSED => Symptom::SynReset,
            libc::EHOSTUNREACH | libc::ENETUNREACH => Symptom::SynError(errno),
            // ICMPv6's "administratively prohibited" gives this too.
            libc::EACCES if address.is_ipv6() => Symptom::SynError(errno),
            _ => Symptom::NeverSent,
        };
        Case {
            target: memory.scope.target(&self.process, address).cloned(),
            uid: Some(self.process.uid),
            routing: memory.scope.service_range(&self.process, address).map(|_| ServiceRouting::Unknown),
            ..Case::new(self.process.netns, symptom, address)
        }
    }
}

fn found_in(trouble: &FlowTrouble) -> Explanation {
    let timing = Some(Timing { flow: Some(trouble.flow), elapsed_ms: 0 });
    let mut finding = Finding { timing, ..Finding::clone(&trouble.finding) };
    finding.subject.ends.src = finding.subject.ends.src.and(trouble.source);
    Explanation::Found(finding.into())
}
