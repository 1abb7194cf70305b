//! How far a call has got on its way to its server, and on which socket.

use std::{net::SocketAddr, ops::RangeInclusive, time::Duration};

use serde::{Deserialize, Serialize};

use super::{FlowKey, Moment, Protocol};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallWay {
    pub stage: CallStage,
    /// When it got to that stage.
    pub since: Moment,
    /// `None` before `connect()`, and in a tunnel that has no TCP socket of its own.
    pub socket: Option<CallSocket>,
    /// The address that an egress selector's tunnel was asked to connect to.
    pub tunnelled_to: Option<SocketAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CallStage {
    /// No connection was idle, so one is being made.
    Dialling,
    /// The tunnel has been asked for a connection to the pod.
    AskingTunnel,
    Handshaking,
    Sent {
        protocol: Protocol,
        /// The connection's handshake was completed during this call.
        is_new: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum CallSocket {
    /// It is about to be connected, and so has no flow yet. Its flow's key will be `partial_key`,
    /// mixed with the time of that `connect()`.
    Connecting { asked: SocketAddr, partial_key: FlowKey, at: Moment },
    /// `flow` is `None` if the BPF programs did not follow it when the request was sent.
    Open { asked: SocketAddr, flow: Option<FlowKey>, local: SocketAddr, peer: SocketAddr },
}

impl CallWay {
    pub fn protocol(&self) -> Protocol {
        // A connection that is still being made serves no other call.
        if let CallStage::Sent { protocol, .. } = self.stage { protocol } else { Protocol::Http1 }
    }
}

/// A flow is adopted within this long. Another socket's key gives a time that is hours off.
const FOLLOWED_WITHIN: Duration = Duration::from_secs(30);

impl CallSocket {
    /// What the process passed to `connect()`.
    pub fn asked(&self) -> SocketAddr {
        let (Self::Connecting { asked, .. } | Self::Open { asked, .. }) = self;
        *asked
    }

    /// Whether a flow is this socket's. The kernel soon reuses a socket's memory, so of several flows
    /// that pass, it is the earliest.
    pub fn is_flow(&self, key: FlowKey, source: Option<SocketAddr>, to: SocketAddr) -> bool {
        match *self {
            Self::Connecting { asked, partial_key, at } => {
                let followed_since = Moment(Duration::from_nanos(key.0 ^ partial_key.0));
                to == asked && (at..at + FOLLOWED_WITHIN).contains(&followed_since)
            }
            Self::Open { flow: Some(own), .. } => key == own,
            Self::Open { asked, local, .. } => to == asked && source == Some(local),
        }
    }

    /// Its flow's key is in one of these ranges, so that thousands of flows need not each be tried.
    pub fn possible_keys(&self) -> Vec<RangeInclusive<FlowKey>> {
        match *self {
            Self::Connecting { partial_key, at, .. } => {
                // The low bits of the time are not known. The rest are those of the period's start, or of its end.
                let unknown_bits = (FOLLOWED_WITHIN.as_nanos() as u64).next_power_of_two() - 1;
                let keys = [at, at + FOLLOWED_WITHIN].map(|time| partial_key.0 ^ time.0.as_nanos() as u64);
                keys.map(|key| FlowKey(key & !unknown_bits)..=FlowKey(key | unknown_bits)).into()
            }
            Self::Open { flow: Some(own), .. } => vec![own..=own],
            Self::Open { flow: None, .. } => vec![FlowKey(0)..=FlowKey(u64::MAX)],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flow_of_a_connecting_socket_has_one_of_its_possible_keys() {
        let (asked, partial_key) = ("10.96.0.7:443".parse().unwrap(), FlowKey(0x9e37_79b9_7f4a_7c15));
        for seconds in 0..140 {
            let at = Moment(Duration::from_secs(seconds));
            let socket = CallSocket::Connecting { asked, partial_key, at };
            for delay in [0, 1, 4_000, 17_000, 29_999].map(Duration::from_millis) {
                let key = FlowKey(partial_key.0 ^ (at + delay).0.as_nanos() as u64);
                assert!(socket.is_flow(key, None, asked));
                assert!(socket.possible_keys().iter().any(|range| range.contains(&key)), "{at:?} + {delay:?}");
            }
        }
    }
}
