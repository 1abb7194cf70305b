//! Is a call outstanding on this connection? Decided from TCP's counters, with no payload.
//!
//! On HTTP/1.1 the client is waiting exactly when it spoke last. Three things also leave the
//! client speaking last, and are healthy: the end of a TLS 1.3 handshake on a connection that is
//! then not used, HTTP/2's control frames, and the closing alert. All three are small writes, so
//! the sizes between two samples tell them from a request.
//!
//! Where the sizes do not decide, nothing counts as pending. The uprobes cover those cases:
//! session tickets or headers that look like the answer, HTTP/2, and a small first request.

use std::time::Duration;

use crate::model::{Moment, Protocol, Tcp};

/// An HTTP/2 control frame is smaller, and any HTTP/1.1 request is larger.
const SMALLEST_REQUEST: u64 = 100;
/// The smallest admission review, with its HTTP headers.
const SMALLEST_REVIEW: u64 = 400;
/// A TLS alert is smaller, and any HTTP answer is larger.
pub const SMALLEST_ANSWER: u64 = 64;
/// Go's post-quantum hello and its Finished message.
const HANDSHAKE: u64 = 1600;
/// No handshake without a client certificate sends more, even with a second hello.
const LONGEST_HANDSHAKE: u64 = 2300;
/// A post-quantum key share and a chain of two large certificates.
const LONGEST_SERVER_HANDSHAKE: u64 = 5000;
/// The apiserver's limit for any one request.
const LONGEST_CALL: Duration = Duration::from_secs(60);
/// A write this long after the last arrival is no reaction to it.
const UNPROMPTED: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pending {
    #[default]
    Nothing,
    Hello(Moment),
    Answer(Moment),
}

#[derive(Debug, Default)]
pub struct RequestHeuristic {
    pub pending: Pending,
    /// The counters at the previous sample.
    last: Traffic,
    /// More than the handshake has been written.
    called: bool,
    /// A control frame has given the connection away as HTTP/2.
    multiplexed: bool,
    /// The latest write was sampled together with other traffic, so its own size is not known.
    is_last_write_hidden: bool,
}

/// What a connection has carried, in all or between two samples.
#[derive(Clone, Copy, Debug, Default)]
struct Traffic {
    written: u64,
    received: u64,
    segments_out: u64,
    segments_in: u64,
    mss: u64,
}

impl Traffic {
    fn so_far(tcp: &Tcp) -> Self {
        Self::default().until(tcp)
    }

    /// From these totals to a later sample.
    fn until(&self, to: &Tcp) -> Self {
        Self {
            written: to.written().saturating_sub(self.written),
            received: to.received.saturating_sub(self.received),
            segments_out: u64::from(to.segments_out).saturating_sub(self.segments_out),
            segments_in: u64::from(to.segments_in).saturating_sub(self.segments_in),
            mss: to.mss.max(1).into(),
        }
    }

    fn holds_a_request(&self) -> bool {
        self.written >= SMALLEST_REQUEST * self.segments_out.max(1)
    }

    /// A lower bound for the peer's writes after its first.
    fn extra_writes_in(&self) -> u64 {
        self.segments_in.saturating_sub(self.received.div_ceil(self.mss))
    }

    /// A handshake is two writes, and two writes cannot make this many segments.
    fn goes_beyond_handshake(&self) -> bool {
        self.written >= LONGEST_HANDSHAKE
            && (self.segments_out > self.written.div_ceil(self.mss) + 1 || self.written > 4 * HANDSHAKE)
    }
}

impl RequestHeuristic {
    /// Takes a sample in, and says whether a call has been answered since the last.
    pub fn update(&mut self, tcp: &Tcp, now: Moment, protocol: Protocol) -> bool {
        let span = self.last.until(tcp);
        let (before, opening) = (self.pending, !self.called);
        self.pending = if tcp.received == 0 {
            match before {
                Pending::Nothing if tcp.written() > 0 => Pending::Hello(now - tcp.send_age),
                _ => before,
            }
        } else if protocol == Protocol::Http2 || (self.multiplexed && protocol == Protocol::Either) {
            Pending::Nothing
        } else if opening {
            self.during_opening(&span, tcp, now, protocol)
        } else {
            self.after_opening(&span, tcp, now, protocol)
        };
        // HTTP/2 shows no single call. But after the handshake, only an answer is larger than an alert.
        let is_past_the_handshake = self.last.received > 0 || tcp.received > LONGEST_SERVER_HANDSHAKE;
        self.called |= protocol == Protocol::Http2 && is_past_the_handshake;
        self.is_last_write_hidden = self.hides_the_last_write(&span);
        self.last = Traffic::so_far(tcp);
        let replied = span.received >= SMALLEST_ANSWER && self.called;
        replied && (self.pending == Pending::Nothing || !opening)
    }

    /// Up to and including the first request. The whole connection counts as one span, because a
    /// sample can fall anywhere in the handshake.
    fn during_opening(&mut self, span: &Traffic, tcp: &Tcp, now: Moment, protocol: Protocol) -> Pending {
        let whole = Traffic::so_far(tcp);
        let sent_at = now - tcp.send_age;
        let unprompted = tcp.receive_age > tcp.send_age + UNPROMPTED;
        // A client certificate is large too, but it is the second write and follows an arrival.
        let handshake_over = self.last.received > 0 && (unprompted || self.last.segments_out >= 3);
        if handshake_over && span.received == 0 && span.holds_a_request() {
            // The first call on a connection that was dialled earlier.
            self.called = true;
            return Pending::Answer(sent_at);
        }
        if span.written < SMALLEST_ANSWER && span.received < SMALLEST_ANSWER {
            return self.pending;
        }
        self.called = whole.goes_beyond_handshake();
        if tcp.send_age > LONGEST_CALL || !we_spoke_last(tcp) {
            return Pending::Nothing;
        }
        // HTTP/2 opens with several small writes each way; reviews are large for their number.
        let requests = whole.written.saturating_sub(HANDSHAKE);
        let few_and_large = whole.extra_writes_in() <= 1
            || requests >= 1000 * whole.extra_writes_in()
            || (unprompted && requests >= 500 * whole.segments_out.saturating_sub(3));
        // An API sends more than it gets, and a webhook less.
        let sends_little = whole.received <= whole.written.max(LONGEST_SERVER_HANDSHAKE);
        let like_a_webhook = protocol == Protocol::Http1 || (few_and_large && sends_little);
        if self.called && like_a_webhook { Pending::Answer(sent_at) } else { Pending::Nothing }
    }

    fn after_opening(&mut self, span: &Traffic, tcp: &Tcp, now: Moment, protocol: Protocol) -> Pending {
        let sent_at = now - tcp.send_age;
        let answered = span.received >= SMALLEST_ANSWER;
        if span.written < SMALLEST_REQUEST {
            self.multiplexed |= span.written > 0 && self.pending == Pending::Nothing;
            return if answered { Pending::Nothing } else { self.pending };
        }
        if answered && !we_spoke_last(tcp) {
            return Pending::Nothing;
        }
        let mostly_reviews = span.written >= span.received.max(SMALLEST_REVIEW * span.extra_writes_in().max(1));
        let like_a_webhook = protocol == Protocol::Http1 || (span.holds_a_request() && (!answered || mostly_reviews));
        if like_a_webhook { Pending::Answer(sent_at) } else { Pending::Nothing }
    }

    fn hides_the_last_write(&self, span: &Traffic) -> bool {
        span.received >= SMALLEST_ANSWER || (span.written == 0 && self.is_last_write_hidden)
    }

    /// Looks for TLS alerts in what a connection's last counters add to its last sample.
    pub fn close_alerts(&self, tcp: &Tcp) -> CloseAlerts {
        let (span, alert) = (self.last.until(tcp), 1..SMALLEST_ANSWER);
        let just_now = tcp.send_age <= 2 * tcp.rtt + Duration::from_millis(8);
        CloseAlerts {
            theirs: alert.contains(&span.received),
            ours_perhaps: self.hides_the_last_write(&span) && tcp.queued() < SMALLEST_REQUEST && just_now,
        }
    }
}

/// Which ends sent a TLS close_notify. Go sends one whenever it closes a connection, and a process
/// that dies sends none.
#[derive(Clone, Copy, Debug)]
pub struct CloseAlerts {
    pub theirs: bool,
    /// Our last write may be a TLS close_notify that other traffic hides, and not a request.
    pub ours_perhaps: bool,
}

fn we_spoke_last(tcp: &Tcp) -> bool {
    tcp.queued() > 0 || tcp.spoke_last || tcp.send_age < tcp.receive_age
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Moment = Moment(Duration::from_secs(100));

    /// Totals so far: bytes and segments out, bytes and segments in, and who spoke last.
    fn totals(acked: u64, segments_out: u32, received: u64, segments_in: u32, spoke_last: bool) -> Tcp {
        Tcp { acked, segments_out, received, segments_in, spoke_last, mss: 1448, ..Tcp::default() }
    }

    fn after(samples: &[Tcp], protocol: Protocol) -> Pending {
        let mut requests = RequestHeuristic::default();
        for tcp in samples {
            requests.update(tcp, NOW, protocol);
        }
        requests.pending
    }

    #[test]
    fn requests_are_outstanding() {
        let answered = totals(2900, 5, 2400, 3, false);
        let cases = [
            ("first call", vec![totals(2900, 5, 2100, 2, true)]),
            ("first call on TLS 1.2", vec![totals(2900, 5, 950, 2, true)]),
            ("sampled inside the handshake", vec![totals(1524, 2, 0, 0, true), totals(2900, 5, 2100, 2, true)]),
            ("later call", vec![answered, totals(4200, 6, 2400, 3, true)]),
            ("busy connection", vec![answered, totals(29_000, 25, 8100, 22, true)]),
        ];
        for (name, samples) in cases {
            assert_eq!(after(&samples, Protocol::Either), Pending::Answer(NOW), "{name}");
        }
    }

    #[test]
    fn small_final_writes_are_not_requests() {
        let settled = totals(3200, 7, 2900, 6, false);
        let cases = [
            ("unused dial", vec![totals(1604, 3, 2100, 2, true)]),
            ("unused dial with a second hello", vec![totals(1950, 4, 1100, 2, true)]),
            ("unused dial with a client certificate", vec![totals(2850, 3, 2100, 2, true)]),
            ("SETTINGS acknowledged", vec![totals(3100, 6, 2700, 5, true)]),
            ("WINDOW_UPDATE", vec![settled, totals(3535, 9, 90_000, 70, true)]),
            ("WINDOW_UPDATE, adopted after large writes", vec![totals(90_000, 120, 330_000, 260, true)]),
            ("WINDOW_UPDATE after the first answer", vec![totals(3135, 7, 90_000, 64, true)]),
            ("many watches cancelled", vec![settled, totals(3900, 27, 2900, 6, true)]),
        ];
        for (name, samples) in cases {
            assert!(!matches!(after(&samples, Protocol::Either), Pending::Answer(_)), "{name}");
        }
    }

    #[test]
    fn our_closing_alert_is_no_request_wherever_a_sample_falls() {
        let answered = totals(2900, 5, 2400, 3, false);
        let (second_call_and_our_alert, their_alert) =
            (totals(4231, 7, 2700, 4, true), totals(4231, 7, 2731, 5, false));
        let alerts_after = |samples: &[Tcp], at_the_close: Tcp| {
            let mut requests = RequestHeuristic::default();
            samples.iter().for_each(|tcp| _ = requests.update(tcp, NOW, Protocol::Http1));
            requests.close_alerts(&at_the_close)
        };
        let samples = [answered, second_call_and_our_alert, second_call_and_our_alert];
        for taken in 0..=samples.len() {
            assert!(alerts_after(&samples[..taken], their_alert).ours_perhaps, "after {taken} samples");
        }

        let request_alone = totals(4200, 6, 2400, 3, true);
        assert!(!alerts_after(&[answered, request_alone], request_alone).ours_perhaps);
        let much_later = Tcp { send_age: Duration::from_millis(100), ..their_alert };
        assert!(!alerts_after(&samples, much_later).ours_perhaps);
    }

    #[test]
    fn tickets_hide_the_first_call() {
        assert_eq!(after(&[totals(2900, 5, 2610, 4, false)], Protocol::Http1), Pending::Nothing);
    }

    #[test]
    fn an_aggregated_api_may_take_its_time() {
        assert_eq!(after(&[totals(2900, 5, 2100, 2, true)], Protocol::Http2), Pending::Nothing);
    }
}
