//! The apiserver has given up on an answer. Whether its close, or its reset of the stream, is
//! acknowledged tells a slow webhook from a network that died during the wait.

use std::time::Duration;

use super::backend_health::Backend;
use crate::{
    diagnose::lookup::Contact,
    model::{CLOCK_SLACK, Flow, Moment, Phase, Protocol},
};

/// Linux usually delays an acknowledgement by 40 ms, and at most by this.
const LONGEST_ACK_DELAY: Duration = Duration::from_millis(200);
/// The lack of an answer to a stream's reset shows nothing, so it is not waited for long.
const WAIT_FOR_RESET: Duration = Duration::from_millis(40);
const MOST_WAIT_FOR_CLOSE: Duration = Duration::from_millis(500);
/// How often the flow is sampled meanwhile.
const SAMPLE_EVERY: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug)]
pub struct GivingUp {
    pub at: Moment,
    /// Whether the connection is closed with the call. Otherwise only its stream is reset.
    closes: bool,
    wait: Duration,
    until: Moment,
    /// When the kernel last reported on the flow.
    seen: Moment,
}

impl GivingUp {
    pub fn new(flow: &Flow, protocol: Protocol, at: Moment) -> Self {
        let rtt = flow.tcp().map(|tcp| tcp.rtt).unwrap_or_default();
        let closes = protocol == Protocol::Http1;
        let wait = if closes { (LONGEST_ACK_DELAY + 3 * rtt).min(MOST_WAIT_FOR_CLOSE) } else { WAIT_FOR_RESET };
        Self { at, closes, wait, until: at + wait, seen: at }
    }

    pub fn observe(&mut self, flow: &Flow) {
        self.seen = flow.at;
        // Another goroutine closes the connection, and on a busy host much later.
        if matches!(flow.phase, Phase::Closed { .. }) {
            self.until = flow.at + self.wait;
        }
    }

    pub fn next_sample(&self, now: Moment) -> Moment {
        self.until.min(now + SAMPLE_EVERY)
    }

    /// The clock alone does not end the wait, since the agent may not have been running when the
    /// acknowledgement came.
    pub fn has_waited_enough(&self, has_left_the_table: bool, now: Moment) -> bool {
        self.seen >= self.until || (has_left_the_table && now >= self.until)
    }

    pub fn contact(&self, backend: &Backend, now: Moment) -> Contact {
        backend.contact(self.at - CLOCK_SLACK, now)
    }

    /// What the wait has shown of the backend.
    pub fn conclude(self, flow: &Flow, backend: &mut Backend, now: Moment) -> Contact {
        if self.closes && flow.tcp().is_some_and(|tcp| tcp.in_flight > 0) {
            backend.close_was_unacknowledged(self.at);
        }
        self.contact(backend, now)
    }
}
