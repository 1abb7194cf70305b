//! Dropped packets. Nothing is reported from here: a drop is noted, and travels with the
//! flow's next report, so a flood of drops fills no buffer.
//!
//! An outgoing packet still points to its socket. A reply may not, and before address
//! translation has been undone its addresses and ports are not the socket's either. Its
//! acknowledgement number is, so replies are noted under that.

use aya_ebpf::{
    macros::{btf_tracepoint, map},
    maps::Array,
    programs::BtfTracePointContext,
};
use aya_log_ebpf::debug;
use hookwatch_common::{Field, RawDropped, RawEndpoint};

use crate::{
    flows::{self, FlowEntry},
    kernel::{IPPROTO_TCP, Pointer, SETTINGS, now, volatile},
    tunnels,
};

const SLOTS: u32 = 8192;
const LOOPBACK: u32 = 1;
const ETH_P_IP: u16 = 0x0800;
const ETH_P_IPV6: u16 = 0x86dd;
const SYN: u8 = 0x02;
const ACK: u8 = 0x10;

#[repr(C)]
struct Arrival {
    dropped: RawDropped,
    /// The `snd_nxt` of the socket that it belongs to.
    acknowledges: u32,
    /// The end of its data.
    end: u32,
    has_data: u32,
    netns: u32,
}

#[map]
static ARRIVALS: Array<Arrival> = Array::with_max_entries(SLOTS, 0);

/// For kernels from 6.17 on, whose verifier allows loads from a packet's bytes.
#[btf_tracepoint(function = "kfree_skb")]
pub fn dropped_with_loads(ctx: BtfTracePointContext) -> i32 {
    note(&ctx, |head, offset| head.load_at(offset))
}

#[btf_tracepoint(function = "kfree_skb")]
pub fn dropped(ctx: BtfTracePointContext) -> i32 {
    note(&ctx, |head, offset| head.read_at(offset))
}

/// This runs for every drop on the host, so other traffic leaves by the shortest way.
#[inline(always)]
fn note(ctx: &BtfTracePointContext, byte_at: impl Fn(Pointer, u64) -> u8) -> i32 {
    let reason = if volatile(&SETTINGS.drop_reasons) == 0 { 0 } else { ctx.arg::<u64>(2) as u32 };
    // Larger numbers belong to subsystems, and none of those is routine.
    let reason = if reason < 256 { reason as u16 } else { 0 };
    // The volatile read keeps the compiler from proving the mask needless. Linux 6.1 needs it.
    if volatile(&SETTINGS.harmless_drops[usize::from(volatile(&reason)) & 0xff]) != 0 {
        return 0;
    }

    let packet = Pointer(ctx.arg(0));
    let protocol_at = match u16::from_be(packet.load(Field::PacketProtocol)) {
        ETH_P_IP => 9,
        ETH_P_IPV6 => 6,
        // An outgoing packet has none until it is routed.
        0 => 0,
        _ => return 0,
    };
    let socket = Pointer(packet.load(Field::PacketSocket));
    let is_tcp = if socket.0 != 0 {
        socket.load::<u16>(Field::Protocol) == IPPROTO_TCP
    } else {
        let offset = u64::from(packet.load::<u16>(Field::PacketNetwork)) + protocol_at;
        protocol_at != 0
            && flows::count() != 0
            && u16::from(byte_at(Pointer(packet.load(Field::PacketHead)), offset)) == IPPROTO_TCP
    };
    let header_byte =
        |at| byte_at(Pointer(packet.load(Field::PacketHead)), u64::from(packet.load::<u16>(Field::PacketNetwork)) + at);
    if flows::count() == 0 || !(is_tcp || (protocol_at != 0 && tunnels::is_outer(header_byte))) {
        return 0;
    }
    if !is_tcp {
        tunnels::note(packet, reason);
        return 0;
    }
    debug!(ctx, "a TCP packet was dropped, for reason {}", reason);
    match packet.load::<u32>(Field::PacketArrival) {
        0 if socket.0 != 0 => leaving(packet, socket, reason),
        0 => {}
        device => arriving(packet, device, reason),
    }
    0
}

#[inline(always)]
fn leaving(packet: Pointer, socket: Pointer, reason: u16) {
    let Some(flow) = FlowEntry::find(socket) else { return };
    // Past a veth the packet is in another namespace, which for this flow is the network.
    let device = packet.follow(Field::PacketDevice);
    if device.0 == 0 || device.netns(Field::DeviceNet) == flow.socket.netns(Field::Net) {
        // Once a tunnel has wrapped it, it still has its socket, and its header is no longer TCP's.
        let segment = Segment::of(packet);
        let outer = segment.is_none().into();
        let remote = segment.map_or(bytemuck::Zeroable::zeroed(), |segment| segment.destination);
        flow.dropped =
            RawDropped { at: now(), remote, reason, inbound: 0, mark: packet.load(Field::PacketMark), outer };
    }
}

#[inline(always)]
fn arriving(packet: Pointer, device: u32, reason: u16) {
    let Some(segment) = Segment::of(packet) else { return };
    let (acknowledges, remote, inbound) = if segment.flags & ACK != 0 {
        (segment.acknowledgement, segment.source, 1)
    } else if segment.flags & SYN != 0 && device == LOOPBACK {
        // Our own SYN, on its way in to a backend on this host.
        (segment.sequence.wrapping_add(1), segment.destination, 0)
    } else {
        return;
    };
    let Some(slot) = ARRIVALS.get_ptr_mut(acknowledges % SLOTS) else { return };
    let arrival = Arrival {
        dropped: RawDropped { at: now(), remote, reason, inbound, mark: 0, outer: 0 },
        acknowledges,
        end: segment.sequence.wrapping_add(segment.length),
        has_data: (segment.length != 0).into(),
        netns: packet.follow(Field::PacketDevice).netns(Field::DeviceNet),
    };
    // SAFETY: the pointer is into an array map. A torn slot only fails to match its flow.
    unsafe { slot.write(arrival) };
}

/// Fills in the flow's latest drop. An arrival counts only while the socket still lacks what
/// that packet carried, which also rules out the copies that packet captures drop.
#[inline(always)]
pub fn latest(flow: &FlowEntry, netns: u32, into: &mut RawDropped) {
    *into = flow.dropped;
    let next: u32 = flow.socket.read(Field::SendNext);
    let Some(arrival) = ARRIVALS.get(next % SLOTS) else { return };
    if arrival.acknowledges != next
        || arrival.netns != netns
        || arrival.dropped.at <= flow.dropped.at.max(flow.started())
    {
        return;
    }
    let ahead = arrival.end.wrapping_sub(flow.socket.read(Field::ReceiveNext)) as i32;
    if flow.socket.read::<u32>(Field::SendUnacked) != next || (arrival.has_data != 0 && ahead > 0) {
        *into = arrival.dropped;
    }
}

/// A packet's IP and TCP headers.
struct Segment {
    source: RawEndpoint,
    destination: RawEndpoint,
    sequence: u32,
    acknowledgement: u32,
    length: u32,
    flags: u8,
}

impl Segment {
    #[inline(always)]
    fn of(packet: Pointer) -> Option<Self> {
        let head = packet.untyped().follow(Field::PacketHead);
        let offset = u64::from(packet.load::<u16>(Field::PacketNetwork));
        // Both families put the version, the length and the protocol in these twelve bytes.
        let start: [u8; 12] = head.read_at(offset);
        let word = |at: usize| u32::from(u16::from_be_bytes([start[at], start[at + 1]]));
        let (header, length, mut source, mut destination) = match start[0] >> 4 {
            4 if u16::from(start[9]) == IPPROTO_TCP => {
                let [from, to]: [u32; 2] = head.read_at(offset + 12);
                let header = u32::from(start[0] & 0xf) * 4;
                (header, word(2).saturating_sub(header), RawEndpoint::v4(from, 0), RawEndpoint::v4(to, 0))
            }
            6 if u16::from(start[6]) == IPPROTO_TCP => {
                let [from, to]: [[u32; 4]; 2] = head.read_at(offset + 8);
                (40, word(4), RawEndpoint::v6(from, 0), RawEndpoint::v6(to, 0))
            }
            _ => return None,
        };
        let [ports, sequence, acknowledgement, control]: [u32; 4] = head.read_at(offset + u64::from(header));
        (source.port, destination.port) = (ports as u16, (ports >> 16) as u16);
        Some(Self {
            source,
            destination,
            sequence: u32::from_be(sequence),
            acknowledgement: u32::from_be(acknowledgement),
            length: length.saturating_sub((control >> 4 & 0xf) * 4),
            flags: (control >> 8) as u8,
        })
    }
}
