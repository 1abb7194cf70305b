//! What an open connection is waiting for, since when, and for how long it may.

use std::time::Duration;

use super::request_heuristic::{Pending, RequestHeuristic, SMALLEST_ANSWER};
use crate::diagnose::watch::messages::Thresholds;
use crate::model::{Moment, Protocol, Symptom, Tcp};

impl Thresholds {
    /// Every wait is sampled at least once before its threshold, and then exactly on it.
    pub fn sampling_interval(&self) -> Duration {
        self.connect.min(self.response).clamp(Duration::from_millis(10), Duration::from_millis(250))
    }

    /// Time for a loss probe and a retransmission, so that one lost packet raises nothing.
    fn unacknowledged(&self, tcp: &Tcp) -> Duration {
        (2 * self.connect).max(Duration::from_millis(500) + 4 * tcp.rtt)
    }

    /// Time for three transmissions, so that random loss is not taken for an MTU fault.
    fn gap(&self, tcp: &Tcp) -> Duration {
        self.unacknowledged(tcp) + Duration::from_millis(250)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Wait {
    pub symptom: Symptom,
    pub since: Moment,
    pub limit: Duration,
}

impl Wait {
    pub fn due(&self) -> Moment {
        self.since + self.limit
    }
}

#[derive(Debug, Default)]
pub struct Progress {
    pub requests: RequestHeuristic,
    /// The bytes acknowledged so far, and when the last of them were.
    acked: Option<(u64, Moment)>,
    /// The bytes received so far, and since when what follows them has been missing.
    gap: Option<(u64, Moment)>,
}

impl Progress {
    /// Takes a sample in, and says whether a call has been answered since the last.
    pub fn update(&mut self, tcp: &Tcp, now: Moment, protocol: Protocol) -> bool {
        if self.acked.is_none_or(|(acked, _)| acked != tcp.acked) {
            self.acked = Some((tcp.acked, now - tcp.ack_age));
        }
        self.gap = match self.gap {
            _ if tcp.missing == 0 => None,
            Some((received, since)) if received == tcp.received => Some((received, since)),
            _ => Some((tcp.received, now - tcp.ack_age)),
        };
        self.requests.update(tcp, now, protocol)
    }

    pub fn wait(&self, tcp: &Tcp, now: Moment, thresholds: Thresholds) -> Option<Wait> {
        let wait = |symptom, since, limit| Some(Wait { symptom, since, limit });
        if let Some((_, since)) = self.gap {
            return wait(Symptom::Gap, since, thresholds.gap(tcp));
        }
        if tcp.queued() > 0 {
            let shut = tcp.window == 0 || (tcp.in_flight == 0 && tcp.window < tcp.mss.min(tcp.unsent));
            // A receiver that has only stopped reading still answers the window probes.
            if shut && tcp.probes < 2 {
                return wait(Symptom::NotReading, now - tcp.send_age, thresholds.response);
            }
            let since = (now - tcp.busy_age).max(self.acked.map(|(_, at)| at).unwrap_or_default());
            let limit = if tcp.sacked > 0 { thresholds.gap(tcp) } else { thresholds.unacknowledged(tcp) };
            return wait(Symptom::Unacknowledged, since, limit);
        }
        match self.requests.pending {
            Pending::Hello(since) => wait(Symptom::HelloUnanswered, since, thresholds.response),
            Pending::Answer(since) => wait(Symptom::Unanswered, since, thresholds.response),
            Pending::Nothing => None,
        }
    }
}

/// A connection's bytes so far.
#[derive(Clone, Copy, Debug)]
pub struct Transferred {
    acked: u64,
    received: u64,
}

impl Transferred {
    pub fn of(tcp: &Tcp) -> Self {
        Self { acked: tcp.acked, received: tcp.received }
    }
}

/// Whether what a stall was waiting for has happened between its two samples.
pub fn moved(symptom: Symptom, stalled: Option<Transferred>, now: &Tcp) -> bool {
    let Some(stalled) = stalled else { return true };
    let answered = now.received >= stalled.received.saturating_add(SMALLEST_ANSWER);
    match symptom {
        Symptom::Unacknowledged | Symptom::NotReading => answered || now.acked > stalled.acked,
        Symptom::Gap => now.received > stalled.received,
        _ => answered,
    }
}
