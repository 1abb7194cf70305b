//! What a flow does with a call that is known to be on it, and with a call that is given up.

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use super::{
    exchange::Pending,
    outcomes::{Ending, Stall},
    tracked::{Next, TrackedFlow},
    wait::Wait,
};
use crate::{
    diagnose::{
        context::Context,
        memory::{CLOCK_SLACK, Contact},
    },
    model::{CallId, Closer, Flow, Moment, Outcome, Phase, Symptom},
};

/// Linux usually delays an acknowledgement by 40 ms, and at most by this.
const LONGEST_ACK_DELAY: Duration = Duration::from_millis(200);
/// The lack of an answer to a stream's reset shows nothing, so it is not waited for long.
const WAIT_FOR_RESET: Duration = Duration::from_millis(40);
const MOST_WAIT_FOR_CLOSE: Duration = Duration::from_millis(500);

/// A call is written to a pooled connection this soon after its start.
const WRITTEN_WITHIN: Duration = Duration::from_millis(100);

/// A call that has been outstanding for longer than its threshold.
#[derive(Clone, Debug)]
pub struct OverdueCall {
    pub id: CallId,
    pub started: Moment,
    pub threshold: Duration,
    /// It shares an HTTP/2 connection, on which other calls may come and go.
    pub is_multiplexed: bool,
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

#[derive(Clone, Copy, Debug)]
pub struct CarriedCall {
    pub id: CallId,
    /// The call knows its webhook's timeout, which the flow does only from the API.
    pub threshold: Duration,
    /// The wait, where the flow's own counters do not show one.
    hidden_wait: Option<Wait>,
    outcome: Option<Outcome>,
}

/// The apiserver has given up on an answer. Whether its close, or its reset of the stream, is
/// acknowledged tells a slow webhook from a network that died during the wait.
#[derive(Clone, Copy, Debug)]
pub struct GivingUp {
    at: Moment,
    pub until: Moment,
    /// When the kernel last reported on the flow.
    seen: Moment,
}

impl TrackedFlow {
    /// When it last dialled or wrote.
    pub fn last_active(&self) -> Moment {
        self.latest.tcp().map_or(self.started(), |tcp| self.latest.at - tcp.send_age)
    }

    /// Whether its own counters show that it waits for something.
    pub fn is_visibly_waiting(&self) -> bool {
        self.stall.is_some()
            || self.progress.exchange.pending != Pending::Nothing
            || self.latest.tcp().is_none_or(|tcp| tcp.queued() > 0 || tcp.missing > 0)
    }

    /// A connection with one call at a time is not written to again until that call is over.
    pub fn may_carry(&self, call: &OverdueCall) -> bool {
        let is_free = self.call.is_none() && self.giving_up.is_none() && !self.latest.phase.is_final();
        let is_quiet = self.latest.at.since(self.last_active()) >= call.threshold / 2;
        is_free && self.last_active() + CLOCK_SLACK >= call.started && (is_quiet || call.is_multiplexed)
    }

    pub(super) fn carry(&mut self, call: &OverdueCall, context: &mut Context) -> Next {
        let since = if call.is_multiplexed { call.started } else { self.last_active() };
        let hidden_wait = (!self.is_visibly_waiting() || call.is_multiplexed).then_some(Wait {
            symptom: Symptom::Unanswered,
            since,
            limit: call.threshold,
        });
        self.call = Some(CarriedCall { id: call.id, threshold: call.threshold, hidden_wait, outcome: None });
        match hidden_wait {
            Some(wait) if !self.is_looking_up() && !self.is_visibly_waiting() => self.wait(wait, context),
            None if self.stall.is_none() => Next::SampleAt(since + call.threshold),
            _ => Next::Waiting,
        }
    }

    pub(super) fn known_wait(&self) -> Option<Wait> {
        self.call?.hidden_wait
    }

    /// What arrives on such a flow may be tickets, headers or another call's answer.
    pub(super) fn ends_with_its_call(&self, stall: &Stall) -> bool {
        stall.symptom == Symptom::Unanswered && self.known_wait().is_some()
    }

    pub(super) fn call_ended(&mut self, outcome: Outcome, at: Moment, context: &mut Context) {
        self.call.iter_mut().for_each(|call| call.outcome = Some(outcome));
        let is_its_stall = self.stall.as_ref().is_some_and(|stall| self.ends_with_its_call(stall));
        match outcome {
            _ if self.giving_up.is_some() => {}
            Outcome::Answered if is_its_stall => {
                self.call = None;
                self.latest.at = self.latest.at.max(at);
                self.recovered(context);
            }
            _ if is_its_stall => self.begin_giving_up(at),
            // The close is still to come, and what it means depends on this.
            Outcome::Cancelled => self.call.iter_mut().for_each(|call| call.hidden_wait = None),
            _ => self.call = None,
        }
    }

    pub fn was_cancelled(&self) -> bool {
        self.call.is_some_and(|call| call.outcome == Some(Outcome::Cancelled))
    }

    /// Only a webhook on this host speaks HTTP/2.
    fn is_multiplexed(&self) -> bool {
        self.latest.asked.ip().is_loopback()
    }

    fn wait_for_close(&self) -> Duration {
        let rtt = self.latest.tcp().map(|tcp| tcp.rtt).unwrap_or_default();
        if self.is_multiplexed() { WAIT_FOR_RESET } else { (LONGEST_ACK_DELAY + 3 * rtt).min(MOST_WAIT_FOR_CLOSE) }
    }

    pub(super) fn begin_giving_up(&mut self, at: Moment) {
        let until = at + self.wait_for_close();
        self.giving_up.get_or_insert(GivingUp { at, until, seen: at });
    }

    /// Takes the close, a sample of it, or on HTTP/2 a sample of a connection that outlives the call.
    pub(super) fn observe_while_giving_up(&mut self, flow: Flow, context: &mut Context) {
        let wait = self.wait_for_close();
        if let Some(giving_up) = &mut self.giving_up {
            giving_up.seen = flow.at;
            // Another goroutine closes the connection, and on a busy host much later.
            if matches!(flow.phase, Phase::Closed { .. }) {
                giving_up.until = flow.at + wait;
            }
        }
        match flow.phase {
            Phase::ClosePending => {}
            Phase::CloseAcknowledged => self.backend(context).heard(flow.at),
            _ => {
                self.latest = flow;
                self.tell_backend(context);
            }
        }
    }

    /// Whether all is known that [`Self::conclude`] could use. The clock alone does not end the
    /// wait, since the agent may not have been running when the acknowledgement came.
    pub(super) fn can_conclude(&self, context: &mut Context) -> bool {
        let Some(GivingUp { at, until, seen }) = self.giving_up else { return false };
        let now = context.now;
        let is_decided = self.backend(context).contact(at - CLOCK_SLACK, now) != Contact::Unknown;
        let has_left_the_table = self.misses > 1;
        seen >= until
            || (has_left_the_table && now >= until)
            || (is_decided && self.call.is_none_or(|call| call.outcome.is_some()))
    }

    pub(super) fn conclude(&mut self, context: &mut Context) {
        let Some(GivingUp { at, .. }) = self.giving_up.take() else { return };
        let (now, has_unacknowledged) =
            (context.now, !self.is_multiplexed() && self.latest.tcp().is_some_and(|tcp| tcp.in_flight > 0));
        let backend = self.backend(context);
        if has_unacknowledged && backend.heard_at < Some(at - CLOCK_SLACK) {
            backend.unacknowledged_since = Some(at);
        }
        let contact = backend.contact(at - CLOCK_SLACK, now);
        self.latest.at = self.latest.at.max(at);
        self.judge_again(Symptom::GivenUp, contact, context);
        self.give_up(Ending::Closed(Closer::Process), context);
        self.call = None;
    }
}
