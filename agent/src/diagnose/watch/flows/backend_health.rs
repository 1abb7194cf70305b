//! What all the connections to one backend show together.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use super::wait::Wait;
use crate::{
    diagnose::lookup::{Contact, Failure, Loss},
    model::{CLOCK_SLACK, Flow, Moment, Symptom, Tcp},
};

const MOST_BACKENDS: usize = 64;
/// Longer than a delayed acknowledgement and one retransmission take.
const LONG_UNACKNOWLEDGED: Duration = Duration::from_millis(300);
/// What comes this soon after a request may be TLS session tickets, and not the answer.
const TICKETS: Duration = Duration::from_millis(100);
const LOSS_WINDOW: Duration = Duration::from_secs(10);
/// A network is lossy from this many losses on, if they are also this share of its segments.
const LEAST_LOSSES: u32 = 3;
const LEAST_LOSS_PERCENT: u32 = 3;

/// One flow's counters when they were last added to its backend's.
#[derive(Debug, Default)]
pub struct LossMeter(Option<Loss>);

impl LossMeter {
    /// What a sample adds. Only a loss that is over, and that stalled nothing, is known to have been a random one.
    pub fn read(&mut self, flow: &Flow, is_stalled: bool) -> Option<Loss> {
        let tcp = flow.tcp()?;
        let total = Loss { lost: tcp.repairs, segments: tcp.segments_out.wrapping_add(tcp.segments_in) };
        // The retransmissions of an outage say nothing about random loss.
        if is_stalled {
            self.0 = Some(total);
            return None;
        }
        let is_retransmitting = tcp.in_flight > 0 && self.0.map_or(0, |before| before.lost) != total.lost;
        if is_retransmitting || tcp.missing > 0 {
            return None;
        }
        let before = self.0.replace(total).or(flow.started.map(|_| Loss::default()))?;
        Some(Loss {
            // It falls when the peer reports that a retransmission was needless.
            lost: total.lost.saturating_sub(before.lost),
            segments: total.segments.wrapping_sub(before.segments),
        })
    }
}

#[derive(Debug, Default)]
pub struct Backend {
    pub connected_at: Option<Moment>,
    answered_at: Option<Moment>,
    failing_since: Option<Moment>,
    heard_at: Option<Moment>,
    /// When the latest data was sent that went unacknowledged for long.
    unacknowledged_since: Option<Moment>,
    /// For this window and the one before, and when this one began.
    losses: [Loss; 2],
    window: Moment,
}

impl Backend {
    pub fn answered(&mut self, at: Moment) {
        (self.answered_at, self.failing_since) = (Some(at), None);
    }

    pub fn heard(&mut self, at: Moment) {
        self.heard_at = self.heard_at.max(Some(at));
    }

    /// Notes what a flow is waiting for, since data that is long unacknowledged shows the backend silent.
    pub fn awaited(&mut self, wait: &Wait, tcp: &Tcp, now: Moment) {
        let has_left = tcp.in_flight > 0 && tcp.sacked == 0;
        if wait.symptom == Symptom::Unacknowledged && has_left && now.since(wait.since) >= LONG_UNACKNOWLEDGED {
            self.unacknowledged_since = self.unacknowledged_since.max(Some(wait.since));
        }
    }

    pub fn close_was_unacknowledged(&mut self, closed: Moment) {
        if self.heard_at < Some(closed - CLOCK_SLACK) {
            self.unacknowledged_since = Some(closed);
        }
    }

    /// `recent` is the earliest time from which an acknowledgement counts as evidence.
    pub fn contact(&self, recent: Moment, now: Moment) -> Contact {
        match self.heard_at {
            heard if self.unacknowledged_since.is_some_and(|since| heard <= Some(since + CLOCK_SLACK)) => {
                Contact::Silent
            }
            Some(at) if at >= recent => Contact::Heard(now.since(at)),
            _ => Contact::Unknown,
        }
    }

    pub fn count_segments(&mut self, more: Loss, now: Moment) {
        if now.since(self.window) >= LOSS_WINDOW / 2 {
            let earlier = if now.since(self.window) < LOSS_WINDOW { self.losses[0] } else { Loss::default() };
            (self.losses, self.window) = ([Loss::default(), earlier], now);
        }
        let Loss { lost, segments } = self.losses[0];
        self.losses[0] =
            Loss { lost: lost.saturating_add(more.lost), segments: segments.saturating_add(more.segments) };
    }

    /// `None` unless packets have been getting lost at random lately.
    pub fn loss(&self, now: Moment) -> Option<Loss> {
        let [recent, earlier] = self.losses;
        let (lost, segments) =
            (recent.lost.saturating_add(earlier.lost), recent.segments.saturating_add(earlier.segments));
        let is_lossy =
            lost >= LEAST_LOSSES && u64::from(lost) * 100 >= u64::from(segments) * u64::from(LEAST_LOSS_PERCENT);
        (is_lossy && now.since(self.window) < LOSS_WINDOW).then_some(Loss { lost, segments })
    }
}

/// The backends of one target.
#[derive(Debug, Default)]
pub struct Backends(BTreeMap<SocketAddr, Backend>);

impl Backends {
    pub fn of(&mut self, address: SocketAddr) -> &mut Backend {
        if self.0.len() >= MOST_BACKENDS && !self.0.contains_key(&address) {
            self.0.clear();
        }
        self.0.entry(address).or_default()
    }

    /// Notes a backend's failure, and returns the others that have got further since it began.
    /// A handshake counts only against a failure to connect: a frozen webhook's kernel still makes one.
    /// What looks like an answer may be a slow handshake, so it does not count if the uprobes show none.
    pub fn failed(
        &mut self,
        address: SocketAddr,
        failure: &Failure,
        shows_no_answer: impl Fn(Moment) -> bool,
    ) -> Vec<SocketAddr> {
        let since = *self.of(address).failing_since.get_or_insert(failure.since);
        let gets_further = |other: &Backend| {
            (other.answered_at > Some(since + TICKETS) && !shows_no_answer(since))
                || (failure.symptom.while_connecting() && other.connected_at > Some(since))
        };
        let others = self.0.iter().filter(|(_, other)| other.failing_since.is_none() && gets_further(other));
        others.map(|(address, _)| *address).collect()
    }
}
