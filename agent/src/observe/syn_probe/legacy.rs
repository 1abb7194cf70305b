//! The rule of iptables-legacy that dropped a packet. Those cannot be traced without a rule that
//! outlasts its process, but each has a counter.
//!
//! libiptc could read them, but Debian does not ship it as an interface, and our binary is static.

use std::{
    net::{IpAddr, SocketAddr},
    os::fd::AsRawFd,
};

use socket2::{Domain, Socket, Type};

use super::nft_trace::text;
use crate::model::{Direction, Firewall, FirewallRule, OuterPackets, ProbeRequest};

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const ENTRIES_AT: usize = 40;
/// A match's or a target's data follows its size and its name.
const DATA_AT: usize = 32;
const HOOKS: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];

/// The bits of a rule's `comefrom` for the hooks that a packet passes.
const OUTBOUND_HOOKS: u32 = 0b11000;
const INBOUND_HOOKS: u32 = 0b00011;
/// The bits of a rule's `invflags`.
const NOT_SOURCE: u8 = 0x08;
const NOT_DESTINATION: u8 = 0x10;
const NOT_PROTOCOL: u8 = 0x40;

/// The kernel's `ipt_getinfo`.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct TableInfo {
    name: [u8; 32],
    valid_hooks: u32,
    /// For each hook, the offset of its chain's first rule, and that of its policy.
    hook_entry: [u32; 5],
    underflow: [u32; 5],
    num_entries: u32,
    size: u32,
}

/// Where one family keeps things in a rule.
struct RuleLayout {
    address_bytes: usize,
    protocol_at: usize,
    inverted_at: usize,
    target_offset_at: usize,
    counters_at: usize,
}

const V4: RuleLayout =
    RuleLayout { address_bytes: 4, protocol_at: 80, inverted_at: 83, target_offset_at: 88, counters_at: 96 };
const V6: RuleLayout =
    RuleLayout { address_bytes: 16, protocol_at: 128, inverted_at: 132, target_offset_at: 140, counters_at: 152 };

/// As much of a packet as is known before it is sent.
#[derive(Clone, Copy)]
struct Packet {
    direction: Direction,
    far_end: IpAddr,
    protocol: u8,
    /// The source's and the destination's.
    ports: [Option<u16>; 2],
}

/// The rules and policies that drop, and that the probe's packets may match, with their counts.
pub struct RuleCounters(Vec<(Direction, FirewallRule, u64)>);

impl RuleCounters {
    pub fn read(request: &ProbeRequest) -> Self {
        let packets = [Direction::Outbound, Direction::Inbound].map(|direction| packet(request, direction));
        let (family, layout) = if packets[0].far_end.is_ipv4() { ("ip", &V4) } else { ("ip6", &V6) };
        // Asking for any other table would load it.
        let tables =
            std::fs::read_to_string(format!("/proc/thread-self/net/{family}_tables_names")).unwrap_or_default();
        let mut found = Vec::new();
        for table in tables.lines().filter(|table| *table != "nat") {
            let Some((info, entries)) = fetch(table, packets[0].far_end) else { continue };
            for (mut rule, bytes) in rules(&info, &entries, layout) {
                (rule.family, rule.table) = (family.into(), table.into());
                let count = bytes
                    .get(layout.counters_at..)
                    .and_then(<[u8]>::first_chunk)
                    .map_or(0, |it| u64::from_ne_bytes(*it));
                let matching = packets.iter().filter(|packet| may_drop(bytes, layout, packet) == Some(true));
                found.extend(matching.map(|packet| (packet.direction, rule.clone(), count)));
            }
        }
        Self(found)
    }

    /// `None` unless exactly one rule's count has risen.
    pub fn dropping_rule(&self, request: &ProbeRequest) -> Option<(Direction, FirewallRule)> {
        let has_risen = |(direction, rule, count): &(Direction, FirewallRule, u64)| {
            self.0.iter().any(|(way, earlier, before)| (way, earlier) == (direction, rule) && before < count)
        };
        let mut risen = (!self.0.is_empty()).then(|| Self::read(request))?.0.into_iter().filter(has_risen);
        let (direction, rule, _) = risen.next()?;
        risen.all(|(_, other, _)| other == rule).then_some((direction, rule))
    }
}

fn packet(request: &ProbeRequest, direction: Direction) -> Packet {
    let (far_end, protocol, ports) = match (request.outer.zip(request.node), direction) {
        (Some((OuterPackets::Udp(port), node)), _) => (node, libc::IPPROTO_UDP, [None, Some(port)]),
        (Some((OuterPackets::Ipip, node)), _) => (node, libc::IPPROTO_IPIP, [None, None]),
        (None, Direction::Outbound) => (request.backend.ip(), libc::IPPROTO_TCP, [None, Some(request.backend.port())]),
        (None, Direction::Inbound) => (request.backend.ip(), libc::IPPROTO_TCP, [Some(request.backend.port()), None]),
    };
    Packet { direction, far_end, protocol: protocol as u8, ports }
}

fn fetch(table: &str, ip: IpAddr) -> Option<(TableInfo, Vec<u8>)> {
    let socket = Socket::new(Domain::for_address(SocketAddr::new(ip, 0)), Type::DGRAM, None).ok()?;
    let get = |option, size: Option<u32>| {
        let mut bytes = vec![0; size.map_or(size_of::<TableInfo>(), |size| ENTRIES_AT + size as usize)];
        bytes[..DATA_AT].get_mut(..table.len())?.copy_from_slice(table.as_bytes());
        bytes[DATA_AT..][..4].copy_from_slice(&size.unwrap_or(0).to_ne_bytes());
        let (level, mut length) =
            (if ip.is_ipv4() { libc::SOL_IP } else { libc::SOL_IPV6 }, bytes.len() as libc::socklen_t);
        // SAFETY: the kernel reads and writes at most `length` bytes, which the buffer has.
        let result =
            unsafe { libc::getsockopt(socket.as_raw_fd(), level, option, bytes.as_mut_ptr().cast(), &raw mut length) };
        (result == 0).then_some(bytes)
    };
    let info: TableInfo = bytemuck::pod_read_unaligned(&get(GET_INFO, None)?);
    let entries = get(GET_ENTRIES, Some(info.size))?.split_off(ENTRIES_AT);
    Some((info, entries))
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn short(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// A rule's matches and then its target, each with its name and its data.
fn parts<'a>(rule: &'a [u8], layout: &RuleLayout) -> impl Iterator<Item = (String, &'a [u8])> {
    let mut rest = rule.get(layout.counters_at + 16..).unwrap_or_default();
    std::iter::from_fn(move || {
        let part;
        (part, rest) = rest.split_at_checked(short(rest, 0)?.into())?;
        Some((text(part.get(2..DATA_AT - 1)?), &part[DATA_AT.min(part.len())..]))
    })
}

/// Each rule with its chain, its number and its comment.
fn rules<'a>(info: &TableInfo, entries: &'a [u8], layout: &RuleLayout) -> Vec<(FirewallRule, &'a [u8])> {
    let hook_at = |offsets: [u32; 5], offset: usize| {
        (0..HOOKS.len()).find(|hook| info.valid_hooks >> hook & 1 != 0 && offsets[*hook] == offset as u32)
    };
    let (mut all, mut offset, mut chain, mut number) = (Vec::new(), 0, String::new(), 0);
    let size = |offset| short(entries, offset + layout.target_offset_at + 2).filter(|size| *size > 0);
    while let Some(bytes) = size(offset).and_then(|size| entries.get(offset..offset + usize::from(size))) {
        if let Some(hook) = hook_at(info.hook_entry, offset) {
            (chain, number) = (HOOKS[hook].into(), 0);
        }
        // A user's chain begins with a rule that holds only its name.
        if let Some((_, name)) = parts(bytes, layout).last().filter(|(target, _)| target == "ERROR") {
            (chain, number) = (text(name), 0);
        } else {
            number += 1;
            let comment = parts(bytes, layout).find(|(name, _)| name == "comment").map(|(_, data)| text(data));
            let (firewall, handle) =
                (Firewall::IptablesLegacy, hook_at(info.underflow, offset).is_none().then_some(number));
            all.push((
                FirewallRule {
                    firewall,
                    family: String::new(),
                    table: String::new(),
                    chain: chain.clone(),
                    handle,
                    comment,
                },
                bytes,
            ));
        }
        offset += bytes.len();
    }
    all
}

/// Only the far end's address, the protocol and plain ports can rule a packet out.
fn may_drop(rule: &[u8], layout: &RuleLayout, packet: &Packet) -> Option<bool> {
    let is_outbound = packet.direction == Direction::Outbound;
    let (target, verdict) = parts(rule, layout).last()?;
    let drops = target == "REJECT" || (target.is_empty() && word(verdict, 0) == Some(u32::MAX));
    let is_on_its_way =
        word(rule, layout.target_offset_at + 4)? & if is_outbound { OUTBOUND_HOOKS } else { INBOUND_HOOKS } != 0;

    let (size, inverted) = (layout.address_bytes, *rule.get(layout.inverted_at)?);
    let field = |number: usize| rule.get((number + usize::from(is_outbound)) * size..)?.get(..size);
    let ip = match packet.far_end {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let in_range = ip.iter().zip(field(0)?).zip(field(2)?).all(|((own, start), mask)| own & mask == *start);
    let is_address = in_range != (inverted & if is_outbound { NOT_DESTINATION } else { NOT_SOURCE } != 0);
    let protocol = short(rule, layout.protocol_at)?;
    let is_protocol = protocol == 0 || (protocol == u16::from(packet.protocol)) != (inverted & NOT_PROTOCOL != 0);

    let ports = parts(rule, layout).find(|(name, _)| name == "tcp" || name == "udp");
    let is_port = |end: usize| {
        let ((name, data), port) = (ports.as_ref()?, packet.ports[end]?);
        let is_inverted = data.get(if name == "tcp" { 11 } else { 8 })? >> end & 1 != 0;
        Some((short(data, 4 * end)?..=short(data, 4 * end + 2)?).contains(&port) != is_inverted)
    };
    Some(drops && is_on_its_way && is_address && is_protocol && (0..2).all(|end| is_port(end) != Some(false)))
}
