//! What the BPF programs have seen of one connection.

use std::{
    net::SocketAddr,
    ops::{Add, Sub},
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{Direction, Netns, Pid};

/// The kernel's times are in jiffies, and what was on the wire when a network died still arrives.
pub const CLOCK_SLACK: Duration = Duration::from_millis(20);

/// A reading of the monotonic clock, which the BPF programs share and which never jumps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Moment(pub Duration);

impl Moment {
    pub fn since(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

impl Add<Duration> for Moment {
    type Output = Self;
    fn add(self, time: Duration) -> Self {
        Self(self.0.saturating_add(time))
    }
}

impl Sub<Duration> for Moment {
    type Output = Self;
    fn sub(self, time: Duration) -> Self {
        Self(self.0.saturating_sub(time))
    }
}

/// The BPF programs' name for a flow. It derives from a kernel address, so it is never shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FlowKey(pub u64);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Flow {
    pub key: FlowKey,
    pub at: Moment,
    /// Unknown for a connection that was open before the agent watched it.
    pub started: Option<Moment>,
    pub pid: Pid,
    pub netns: Netns,
    /// What the process passed to `connect()`.
    pub asked: SocketAddr,
    /// What the socket is connected to, before any NAT.
    pub peer: SocketAddr,
    pub local: Option<SocketAddr>,
    /// Where a SYN that failed at once was sent, after translation.
    pub sent_to: Option<SocketAddr>,
    /// The socket's firewall mark.
    pub mark: u32,
    pub dropped: Option<Dropped>,
    pub phase: Phase,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Phase {
    /// `connect()` has not reached SYN-SENT, and the socket is still held.
    Dialling,
    SynSent {
        icmp: Option<i32>,
        retransmits: u8,
    },
    Open(Tcp),
    /// The socket was released with no SYN sent.
    NeverSent,
    NoPort,
    /// The SYN was answered with a TCP reset.
    Refused,
    /// The kernel ended SYN-SENT, and the process has read the error before the BPF programs could.
    ErrorRead,
    /// SYN-SENT ended otherwise. With no error, the process gave up.
    NotConnected {
        error: Option<i32>,
    },
    Closed {
        tcp: Tcp,
        by: Closer,
    },
    /// These follow a close by the process that left bytes unacknowledged.
    ClosePending,
    CloseAcknowledged,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Closer {
    Process,
    Exit,
    PeerFin,
    PeerReset,
    /// The kernel gave up on it.
    Timeout,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dropped {
    pub at: Moment,
    pub direction: Direction,
    /// The kernel's name for the reason, without its prefix.
    pub reason: Option<Arc<str>>,
    pub remote: Option<SocketAddr>,
    pub mark: u32,
    pub layer: Layer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Layer {
    /// The flow's own packet.
    Inner,
    /// A tunnel's packet around it.
    Outer,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Tcp {
    pub acked: u64,
    pub received: u64,
    pub in_flight: u32,
    pub unsent: u32,
    /// Segments with data, without retransmissions.
    pub segments_out: u32,
    pub segments_in: u32,
    pub send_age: Duration,
    pub receive_age: Duration,
    pub ack_age: Duration,
    /// How long the send queue has held something.
    pub busy_age: Duration,
    pub window: u32,
    pub mss: u32,
    pub path_mtu: u32,
    pub rtt: Duration,
    /// Bytes of ours that the peer holds beyond a gap.
    pub sacked: u32,
    /// Bytes that the peer sent and that have not arrived.
    pub missing: u32,
    /// Bytes of the peer's that arrived beyond that gap.
    pub beyond: u32,
    /// Segments that we had to resend, and those that have reached us out of order.
    pub repairs: u32,
    pub retransmits: u8,
    pub probes: u8,
    /// It is certain that nothing has arrived since our data was acknowledged.
    pub spoke_last: bool,
}

impl Phase {
    /// Whether the connection is over.
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Dialling | Self::SynSent { .. } | Self::Open(_))
    }
}

impl Flow {
    pub fn tcp(&self) -> Option<Tcp> {
        match self.phase {
            Phase::Open(tcp) | Phase::Closed { tcp, .. } => Some(tcp),
            _ => None,
        }
    }
}

impl Tcp {
    pub fn queued(&self) -> u64 {
        u64::from(self.in_flight) + u64::from(self.unsent)
    }

    pub fn written(&self) -> u64 {
        self.acked.saturating_add(self.queued())
    }
}

/// Connections to one address that have succeeded since the last such report.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Connected {
    pub pid: Pid,
    pub asked: SocketAddr,
    pub handshakes: super::Handshakes,
    /// The two ends of the latest.
    pub local: SocketAddr,
    pub peer: SocketAddr,
}
