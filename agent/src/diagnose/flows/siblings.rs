//! What one flow's samples say about its backend, for the verdicts on other flows to use.

use std::time::Duration;

use super::{tracked::TrackedFlow, wait::Wait};
use crate::{
    diagnose::{
        context::Context,
        memory::{Backend, Loss},
    },
    model::Symptom,
};

/// Longer than a delayed acknowledgement and one retransmission take.
const LONG_UNACKNOWLEDGED: Duration = Duration::from_millis(300);

impl TrackedFlow {
    pub(super) fn backend<'a>(&self, context: &'a mut Context) -> &'a mut Backend {
        context
            .memory
            .stats
            .of(&self.label)
            .backends
            .of(self.first_entry().map_or(self.latest.peer, |entry| entry.backend))
    }

    pub(super) fn tell_backend(&mut self, context: &mut Context) {
        let Some(tcp) = self.latest.tcp() else { return };
        self.backend(context).heard(self.latest.at - tcp.ack_age.min(tcp.receive_age));
        let total = Loss::so_far(&tcp);
        // Only a loss that is over, and that stalled nothing, is known to have been a random one.
        let is_repairing = tcp.in_flight > 0 && self.counted.map_or(0, |before| before.lost) != tcp.repairs;
        if is_repairing || tcp.missing > 0 {
            // A long repair is an outage, whose retransmissions say nothing about random loss.
            if self.stall.is_some() {
                self.counted = Some(total);
            }
            return;
        }
        let start = self.latest.started.map(|_| Loss::default());
        if let Some(before) = self.counted.replace(total).or(start).filter(|_| self.stall.is_none()) {
            let more = Loss {
                lost: total.lost.wrapping_sub(before.lost),
                segments: total.segments.wrapping_sub(before.segments),
            };
            let now = context.now;
            self.backend(context).count_segments(more, now);
        }
    }

    pub(super) fn warn_backend(&self, wait: &Wait, context: &mut Context) {
        let has_left = self.latest.tcp().is_some_and(|tcp| tcp.in_flight > 0 && tcp.sacked == 0);
        if wait.symptom == Symptom::Unacknowledged
            && has_left
            && self.latest.at.since(wait.since) >= LONG_UNACKNOWLEDGED
        {
            let backend = self.backend(context);
            backend.unacknowledged_since = backend.unacknowledged_since.max(Some(wait.since));
        }
    }
}
