//! What the probes tell the agent. Times are nanoseconds of `CLOCK_MONOTONIC`.

use bytemuck::{Pod, Zeroable};

/// An address, with IPv4 in its mapped form, and a port. All in network byte order, so that
/// this is also the key of the longest-prefix map.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable, PartialEq, Eq, Hash)]
pub struct RawEndpoint {
    pub address: [u32; 4],
    pub port: u16,
    pub zero: u16,
}

impl RawEndpoint {
    pub const fn v4(address: u32, port: u16) -> Self {
        Self::v6([0, 0, 0xffff_u32.to_be(), address], port)
    }

    pub const fn v6(address: [u32; 4], port: u16) -> Self {
        Self { address, port, zero: 0 }
    }
}

/// The values of [`RawReport::kind`].
pub mod kind {
    /// The flow as it is now.
    pub const SAMPLE: u8 = 0;
    /// The socket was released, and its `connect()` never reached SYN-SENT.
    pub const NEVER_SENT: u8 = 1;
    /// SYN-SENT ended without a connection.
    pub const NOT_CONNECTED: u8 = 2;
    /// The connection left ESTABLISHED; [`super::RawReport::state`] says for what.
    pub const CLOSED: u8 = 3;
    /// A process has a watched name, and the agent does not know it yet. Its name is in the
    /// address of [`super::RawReport::asked`]. Its connections are followed meanwhile.
    pub const NEW_PROCESS: u8 = 4;
    /// The connection was found closed some time afterwards, so its error may have been read.
    pub const FOUND_CLOSED: u8 = 5;
    /// A watched process was moved to another cgroup.
    pub const MOVED: u8 = 6;
    /// A watched process released a TCP socket that no cgroup hook had seen it use.
    pub const UNUSED_SOCKET: u8 = 7;
    /// The process has closed the connection, and its last bytes are still not acknowledged.
    pub const CLOSE_PENDING: u8 = 8;
    /// They have been now.
    pub const CLOSE_ACKNOWLEDGED: u8 = 9;
    /// Like [`NEW_PROCESS`], for one that is followed only once the agent has accepted it.
    pub const CANDIDATE: u8 = 10;
}

/// The kernel's numbers for TCP states.
pub mod state {
    pub const ESTABLISHED: u8 = 1;
    pub const SYN_SENT: u8 = 2;
    pub const FIN_WAIT1: u8 = 4;
    pub const CLOSE: u8 = 7;
    pub const CLOSE_WAIT: u8 = 8;
}

/// A packet of a flow that this host dropped.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RawDropped {
    /// 0 where there was none.
    pub at: u64,
    /// The far end in the packet's headers: the backend, once it is translated.
    pub remote: RawEndpoint,
    /// The kernel's number, or 0 where it gives none.
    pub reason: u16,
    pub inbound: u16,
    pub mark: u32,
    /// Not 0 if it was a tunnel's outer packet. `remote` is then the far node, if it is set.
    pub outer: u32,
}

/// The key of the `OUTER_DROPS` map, which has the latest tunnel packet dropped for each far node.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct FarNodeKey {
    pub netns: u32,
    pub address: [u32; 4],
}

/// How each value of the `FLOWS` map begins.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct FlowHead {
    pub socket: u64,
    pub entered: u64,
}

impl FlowHead {
    /// The kernel reuses a socket's address at once, so the time is mixed in.
    #[inline(always)]
    pub fn id(self) -> u64 {
        self.socket.rotate_left(32) ^ self.entered
    }
}

/// A flow's identity and handshake. Reports of open connections are followed by a [`RawTcp`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RawReport {
    pub id: u64,
    pub now: u64,
    /// 0 for an adopted connection.
    pub started: u64,
    pub dropped: RawDropped,
    pub pid: u32,
    pub netns: u32,
    /// What the process passed to `connect()`.
    pub asked: RawEndpoint,
    /// What the socket is connected to. A socket load balancer makes the two differ.
    pub peer: RawEndpoint,
    pub local: RawEndpoint,
    /// Where a SYN that failed at once was sent, after translation. Zeros if that is not known.
    pub backend: RawEndpoint,
    pub mark: u32,
    pub error: u16,
    pub soft_error: u16,
    pub kind: u8,
    pub state: u8,
    /// Whether any TCP segment has reached the socket. An ICMP error is none.
    pub heard: u8,
    /// Whether the process was exiting.
    pub exiting: u8,
    /// Whether the socket has tried to transmit anything.
    pub transmitted: u8,
    /// Timeouts in a row.
    pub retransmits: u8,
    pub zero: u16,
}

/// An open connection's counters. Ages are in jiffies.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RawTcp {
    pub bytes_acked: u64,
    pub bytes_received: u64,
    pub in_flight: u32,
    pub unsent: u32,
    pub segments_out: u32,
    pub segments_in: u32,
    pub send_age: u32,
    pub receive_age: u32,
    pub ack_age: u32,
    /// How long the send queue has not been empty. Only meaningful while it is not.
    pub busy_age: u32,
    pub window: u32,
    pub mss: u32,
    pub path_mtu: u32,
    pub rtt_us: u32,
    /// Length of the last run of our bytes that the peer holds beyond a gap.
    pub sacked: u32,
    /// Bytes that the peer has sent and that have not arrived.
    pub missing: u32,
    /// Length of a run of the peer's bytes that arrived beyond that gap.
    pub beyond: u32,
    /// Segments that we had to resend, and those that have reached us out of order.
    pub repairs: u32,
    pub probes: u8,
    /// Whether it is certain that nothing has arrived since our data was acknowledged.
    pub spoke_last: u8,
    pub zero: [u16; 3],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct FullReport {
    pub report: RawReport,
    pub tcp: RawTcp,
}

/// The key of the `TARGETS` map.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable, PartialEq, Eq, Hash)]
pub struct TargetKey {
    pub pid: u32,
    pub asked: RawEndpoint,
}

/// Handshake times fall in buckets that double from this bound; the last has no bound.
pub const FIRST_BUCKET_NS: u64 = 125_000;
pub const BUCKETS: usize = 16;

/// Successful connections to one target, counted in the kernel.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Successes {
    /// When the entry was made. The map evicts, and the counts then start again.
    pub since: u64,
    pub total_ns: u64,
    pub buckets: [u64; BUCKETS],
    /// When `local` and `peer` were set.
    pub noted: u64,
    /// Both ends of a recent one, with which to ask conntrack whether it was translated.
    pub local: RawEndpoint,
    pub peer: RawEndpoint,
}

/// The probes' writable data.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Totals {
    /// Flows that have entered the table, and that have left it.
    pub entered: i64,
    pub left: i64,
    pub successes: i64,
    /// Reports that did not fit the ring buffer.
    pub reports_lost: i64,
    /// Records of the call probe that did not fit its ring buffer.
    pub calls_lost: i64,
    /// Connections that did not fit the flow table.
    pub flows_lost: i64,
}

impl Totals {
    pub fn flows(&self) -> i64 {
        self.entered - self.left
    }
}
