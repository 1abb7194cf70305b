//! Describing a flow to the agent: through the ring buffer when something happens to it, and
//! through the sample buffer when the agent asks.

use core::mem::MaybeUninit;

use aya_ebpf::{bindings::BPF_RB_NO_WAKEUP, helpers::generated, macros::map, maps::RingBuf};
use hookwatch_common::{Field, FullReport, RING_BYTES, RawReport, RawTcp, kind, state};

use crate::{
    dropped,
    flows::{FlowEntry, Stage, total},
    kernel::{Pointer, add, milliseconds, now, zeroed},
    process::ProcessNameBytes,
    syn,
};

const PF_EXITING: u32 = 0x4;

#[map]
static REPORTS: RingBuf = RingBuf::with_byte_size(RING_BYTES, 0);

#[map]
static SAMPLES: RingBuf = RingBuf::with_byte_size(4096, 0);

#[inline(always)]
fn send<T>(record: &T) {
    if REPORTS.output::<T>(record, 0).is_err() {
        add(total!(reports_lost), 1);
    }
}

/// Such a report is not counted if it is lost: the agent also looks through /proc now and then.
#[inline(always)]
pub fn about_process(kind: u8, pid: u32, netns: u32, name: ProcessNameBytes) {
    if let Some(mut entry) = REPORTS.reserve::<RawReport>(0) {
        let report = zeroed(&mut entry);
        (report.kind, report.pid, report.netns, report.asked.address) = (kind, pid, netns, bytemuck::cast(name));
        entry.submit(0);
    }
}

/// Reading `SO_ERROR` clears an ICMP error that came during `connect()`, and Go then closes the
/// socket. The kernels that wake Go for such an error also queue it, and there it stays.
#[inline(always)]
fn queued_error(socket: Pointer) -> u16 {
    let queue = socket.at(Field::ErrorQueue);
    let first = Pointer(queue.read_at(0));
    if first.0 == queue.0 { 0 } else { first.at(Field::PacketControl).read::<u32>(Field::QueuedError) as u16 }
}

/// Ends an attempt. Its `state` is CLOSE if it was over before, so that its error may have been read.
/// The flow leaves the table first, so that no sample can follow its end.
#[inline(never)]
pub fn failure(flow: &FlowEntry, kind: u8, state: u8) {
    let mut place = MaybeUninit::<RawReport>::uninit();
    let report = zeroed(&mut place);
    describe(flow, report);
    (report.kind, report.state) = (kind, state);
    if report.soft_error == 0 {
        report.soft_error = queued_error(flow.socket);
    }
    if state == state::SYN_SENT && report.error != 0 {
        syn::destination(flow, &mut report.backend);
    }
    if kind == kind::NEVER_SENT {
        report.peer = flow.rewritten;
    }
    report.exiting = exiting();
    if flow.leave() {
        send(report);
    }
}

/// Reports a connection that is entering `state`.
#[inline(never)]
pub fn connection(flow: &mut FlowEntry, kind: u8, state: u8) {
    let mut place = MaybeUninit::<FullReport>::uninit();
    let full = zeroed(&mut place);
    describe(flow, &mut full.report);
    measure(flow.socket, &mut full.tcp, state);
    (full.report.kind, full.report.state) = (kind, state);
    // Only the process's own close runs in that process.
    full.report.exiting = if state == state::CLOSE_WAIT { 0 } else { exiting() };
    // Whether the close is acknowledged tells a slow webhook from a network that has died.
    if state == state::FIN_WAIT1 && full.tcp.in_flight != 0 {
        (flow.unacknowledged, flow.closed_ms) = (flow.socket.read(Field::SendUnacked), milliseconds(full.report.now));
        (flow.local_port, flow.stage) = (full.report.local.port, Stage::CLOSING);
    } else if kind != kind::SAMPLE && !flow.leave() {
        return;
    }
    send(full);
}

/// Gives the agent a flow as it is now.
#[inline(never)]
pub fn sample(flow: &FlowEntry, kind: u8, state: u8) {
    let mut place = MaybeUninit::<FullReport>::uninit();
    let full = zeroed(&mut place);
    describe(flow, &mut full.report);
    (full.report.kind, full.report.state) = (kind, state);
    match state {
        state::ESTABLISHED => measure(flow.socket, &mut full.tcp, state),
        state::CLOSE => full.report.peer = flow.rewritten,
        _ => {}
    }
    // The entry may have been reused while it was read.
    if flow.id() == full.report.id {
        // The agent empties this buffer after each run, so it is never full.
        let _ = SAMPLES.output::<FullReport>(full, BPF_RB_NO_WAKEUP.into());
    }
}

#[inline(always)]
fn exiting() -> u8 {
    (Pointer::current_task().read::<u32>(Field::TaskFlags) & PF_EXITING != 0).into()
}

#[inline(always)]
fn describe(flow: &FlowEntry, report: &mut RawReport) {
    let socket = flow.socket;
    (report.id, report.now, report.started) = (flow.id(), now(), flow.started());
    (report.pid, report.netns, report.asked) = (flow.pid, socket.netns(Field::Net), flow.asked);
    report.peer = socket.peer();
    report.local = socket.local();
    report.mark = socket.read(Field::Mark);
    report.error = socket.read::<u32>(Field::Error) as u16;
    report.soft_error = socket.read::<u32>(Field::SoftError) as u16;
    report.heard = (socket.read::<u32>(Field::SegmentsIn) != 0).into();
    report.transmitted = (socket.read::<u32>(Field::SegmentsOut) != 0).into();
    report.retransmits = socket.read(Field::Retransmits);
    dropped::latest(flow, report.netns, &mut report.dropped);
}

/// Whether a call may be outstanding on a connection that the peer is closing.
#[inline(always)]
pub fn may_be_waiting(socket: Pointer) -> bool {
    let word = |field| socket.read::<u32>(field);
    word(Field::WriteEnd) != word(Field::SendUnacked)
        || (word(Field::DataSegmentsOut) != 0
            && (word(Field::LastSend).wrapping_sub(word(Field::LastReceive)) as i32 > 0 || spoke_last(socket, 1)))
}

/// The times of the last data in each direction are kept in jiffies, and a request often leaves
/// in the jiffy in which something arrived. But whatever arrives is acknowledged: if we owe no
/// acknowledgement, and have sent none since our data was delivered, nothing has come since.
#[inline(always)]
fn spoke_last(socket: Pointer, fin: u32) -> bool {
    let owed = socket.read::<u32>(Field::ReceiveNext).wrapping_sub(socket.read(Field::ReceiveAcked));
    owed <= fin && socket.read::<u64>(Field::LastTransmitNs) / 1000 < socket.read(Field::LastDeliveryUs)
}

#[inline(always)]
fn measure(socket: Pointer, tcp: &mut RawTcp, state: u8) {
    let word = |field| socket.read::<u32>(field);
    let fin = u32::from(state == state::CLOSE_WAIT);
    // Our SYN and the peer's FIN each count as a byte.
    tcp.bytes_acked = socket.read::<u64>(Field::BytesAcked).saturating_sub(1);
    tcp.bytes_received = socket.read::<u64>(Field::BytesReceived).saturating_sub(fin.into());
    let next = word(Field::SendNext);
    tcp.in_flight = next.wrapping_sub(word(Field::SendUnacked));
    tcp.unsent = word(Field::WriteEnd).wrapping_sub(next);
    tcp.segments_out = word(Field::DataSegmentsOut).saturating_sub(word(Field::TotalRetransmits));
    tcp.segments_in = word(Field::DataSegmentsIn);
    tcp.window = word(Field::SendWindow);
    tcp.mss = word(Field::Mss);
    tcp.path_mtu = word(Field::PathMtu);
    tcp.rtt_us = word(Field::SmoothedRtt) >> 3;
    // A late acknowledgement brings a retransmission too, and the peer then reports that it had the data.
    let resent = word(Field::TotalRetransmits).saturating_sub(word(Field::ResentNeedlessly));
    tcp.repairs = resent.wrapping_add(word(Field::ArrivedOutOfOrder));
    tcp.probes = socket.read(Field::Probes);
    tcp.spoke_last = spoke_last(socket, fin).into();

    if word(Field::Sacked) != 0 {
        // The kernel keeps the peer's blocks sorted, at the end of the array.
        let [start, end]: [u32; 2] = socket.at(Field::SacksReceived).read_at(24);
        tcp.sacked = end.wrapping_sub(start);
    }
    // A gap in what we receive shows as data beyond it, or as a bare acknowledgement whose
    // sequence number is beyond it.
    let mut furthest = word(Field::WindowSequence);
    if socket.read::<u64>(Field::OutOfOrder) != 0 {
        let [start, end]: [u32; 2] = socket.read(Field::SacksSent);
        (furthest, tcp.beyond) = (start, end.wrapping_sub(start));
    }
    tcp.missing = (furthest.wrapping_sub(word(Field::ReceiveNext)) as i32).max(0) as u32;

    let stamps = [word(Field::LastSend), word(Field::LastReceive), word(Field::LastAck), word(Field::BusySince)];
    // SAFETY: the helper takes nothing. It is called after the reads, so no age is negative.
    let jiffies = unsafe { generated::bpf_jiffies64() } as u32;
    [tcp.send_age, tcp.receive_age, tcp.ack_age, tcp.busy_age] = stamps.map(|stamp| jiffies.wrapping_sub(stamp));
}
