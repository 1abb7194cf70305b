//! Which flow carries a call that is overdue.

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use super::tracked::TrackedFlow;
use crate::{
    diagnose::targets::Scope,
    model::{CLOCK_SLACK, CallId, FlowKey, Moment, Pid, Process, Protocol, WebhookAddress},
};

/// A call is written to a pooled connection this soon after its start.
const WRITTEN_WITHIN: Duration = Duration::from_millis(100);

/// A call that has been outstanding for longer than its threshold.
#[derive(Clone, Debug)]
pub struct OverdueCall {
    pub id: CallId,
    pub pid: Pid,
    pub protocol: Protocol,
    pub started: Moment,
    pub threshold: Duration,
    pub addresses: CallAddresses,
}

/// Where a call may have gone.
#[derive(Clone, Debug)]
pub enum CallAddresses {
    Known(Vec<SocketAddr>),
    /// With no API, and a connection older than the agent, only the time ties a call to a flow.
    ByTime {
        started: Moment,
        other_webhooks: BTreeSet<SocketAddr>,
    },
}

impl CallAddresses {
    pub fn new(scope: &Scope, process: &Process, server: Option<&WebhookAddress>, started: Moment) -> Self {
        match server.map(|server| scope.addresses_of(process, server)) {
            Some(known) if !known.is_empty() => Self::Known(known),
            _ => Self::ByTime { started, other_webhooks: scope.claimed(process) },
        }
    }

    /// `active` is when a flow to the address last dialled or wrote.
    pub fn admits(&self, address: SocketAddr, active: Moment) -> bool {
        match self {
            Self::Known(addresses) => addresses.contains(&address),
            Self::ByTime { started, other_webhooks } => {
                !other_webhooks.contains(&address)
                    && (*started - CLOCK_SLACK..=*started + WRITTEN_WITHIN).contains(&active)
            }
        }
    }

    /// Whether flows that it admits may belong to different webhooks.
    pub fn is_in_doubt(&self, admitted: impl Iterator<Item = SocketAddr>) -> bool {
        matches!(self, Self::ByTime { .. }) && admitted.collect::<BTreeSet<_>>().len() > 1
    }
}

impl OverdueCall {
    /// Flows to one address are alike, so a mix-up among them does no harm. Between addresses it would.
    pub fn likeliest_flow<'a>(&self, flows: impl Iterator<Item = &'a TrackedFlow>) -> Option<FlowKey> {
        let candidates = Vec::from_iter(flows.filter(|flow| self.may_be_on(flow)));
        let best = candidates.iter().min_by_key(|flow| (!flow.is_visibly_waiting(), flow.last_active()))?;
        let alike = candidates.iter().filter(|flow| flow.is_visibly_waiting() == best.is_visibly_waiting());
        (!self.addresses.is_in_doubt(alike.map(|flow| flow.latest.asked))).then_some(best.latest.key)
    }

    fn may_be_on(&self, flow: &TrackedFlow) -> bool {
        let active = flow.last_active();
        // A connection with one call at a time is not written to again until that call is over.
        let is_quiet = flow.latest.at.since(active) >= self.threshold / 2;
        flow.latest.pid == self.pid
            && flow.is_free()
            && active + CLOCK_SLACK >= self.started
            && (is_quiet || self.protocol != Protocol::Http1)
            && self.addresses.admits(flow.latest.asked, active)
    }
}
