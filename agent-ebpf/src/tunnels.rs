//! Dropped packets of tunnels. One that arrives belongs to no socket yet, and WireGuard's show
//! nothing of what they carry, so each is noted under the far node. The agent knows each flow's.

use aya_ebpf::{
    macros::map,
    maps::{Array, LruHashMap},
};
use hookwatch_common::{FarNodeKey, Field, RawDropped, RawEndpoint, TunnelPorts};

use crate::kernel::{Pointer, now};

const IPPROTO_IPIP: u8 = 4;
const IPPROTO_UDP: u8 = 17;

#[map]
static TUNNELS: Array<TunnelPorts> = Array::with_max_entries(1, 0);

#[map]
static OUTER_DROPS: LruHashMap<FarNodeKey, RawDropped> = LruHashMap::with_max_entries(256, 0);

/// Whether a packet is one of a tunnel of this host. `byte_at` reads from its IP header on.
#[inline(always)]
pub fn is_outer(byte_at: impl Fn(u64) -> u8) -> bool {
    let Some(tunnels) = TUNNELS.get(0).filter(|tunnels| tunnels.any != 0) else { return false };
    let (protocol, header) = if byte_at(0) >> 4 == 4 { (byte_at(9), 20) } else { (byte_at(6), 40) };
    if protocol != IPPROTO_UDP {
        return protocol == IPPROTO_IPIP;
    }
    let port = |at: u64| u16::from_ne_bytes([byte_at(header + at), byte_at(header + at + 1)]);
    let (source, destination) = (port(0), port(2));
    tunnels.ports.iter().any(|own| *own != 0 && (*own == source || *own == destination))
}

#[inline(always)]
pub fn note(packet: Pointer, reason: u16) {
    let packet = packet.untyped();
    let header = Pointer(packet.follow(Field::PacketHead).0 + u64::from(packet.read::<u16>(Field::PacketNetwork)));
    let inbound = packet.read::<u32>(Field::PacketArrival) != 0;
    let remote = if header.read_at::<u8>(0) >> 4 == 4 {
        RawEndpoint::v4(header.read_at(if inbound { 12 } else { 16 }), 0)
    } else {
        RawEndpoint::v6(header.read_at(if inbound { 8 } else { 24 }), 0)
    };
    // One that is leaving has a route before it has a device. The lowest bit is a flag.
    let route = Pointer(packet.follow(Field::PacketRoute).0 & !1);
    let device =
        if inbound || route.0 == 0 { packet.follow(Field::PacketDevice) } else { route.follow(Field::RouteDevice) };
    let key = FarNodeKey { netns: device.netns(Field::DeviceNet), address: remote.address };
    let _ = OUTER_DROPS.insert(
        key,
        RawDropped { at: now(), remote, reason, inbound: inbound.into(), mark: 0, outer: 1 },
        0,
    );
}
