//! Routes, addresses, links and neighbours over rtnetlink.
//!
//! No table is mirrored. The kernel is asked how it would route one address, which takes its
//! rules into account and costs the same with 100,000 routes as with one.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;
use netlink_packet_core::{NetlinkDeserializable, NlasIterator};
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Rt,
    address::{AddressAttribute, AddressHeaderFlags, AddressMessage},
    link::LinkMessage,
    neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState},
    route::{RouteAddress, RouteAttribute, RouteMessage, RouteType, RouteVia},
};

use super::netlink::{Channel, Message};
use crate::model::{Address, Change, Family, Interfaces, Link, NextHop, Refusal, Route};

/// Links, then addresses, routes and rules in both families, then next-hop objects.
pub const GROUPS: &[u32] = &[1, 5, 9, 7, 11, 8, 19, 32];

fn decode(message: &Message) -> Option<Rt> {
    Rt::deserialize(&message.header, message.payload).ok()
}

fn family_of(ip: IpAddr) -> AddressFamily {
    if ip.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(ip) => Some(ip.into()),
        RouteAddress::Inet6(ip) => Some(ip.into()),
        _ => None,
    }
}

pub fn route(channel: &mut Channel, to: SocketAddr) -> Route {
    let mut request = RouteMessage::default();
    request.header.address_family = family_of(to.ip());
    request.header.destination_prefix_length = if to.is_ipv4() { 32 } else { 128 };
    request.attributes = vec![
        RouteAttribute::Destination(to.ip().into()),
        RouteAttribute::IpProto(libc::IPPROTO_TCP as u8),
        RouteAttribute::Dport(to.port()),
    ];
    let answer = match channel.get(Rt::GetRoute(request), |message| decode(&message)) {
        Ok(Rt::NewRoute(answer)) => answer,
        Ok(_) => return Route::Unknown,
        Err(error) => {
            return match error.raw_os_error() {
                Some(libc::ENETUNREACH) => Route::Refused(Refusal::Missing),
                Some(libc::EHOSTUNREACH) => Route::Refused(Refusal::Unreachable),
                Some(libc::EACCES) => Route::Refused(Refusal::Prohibit),
                Some(libc::EINVAL) => Route::Refused(Refusal::Blackhole),
                Some(libc::EOPNOTSUPP | libc::EAFNOSUPPORT) => Route::Refused(Refusal::Unsupported),
                _ => Route::Unknown,
            };
        }
    };
    let (mut device, mut via, mut source) = (0, None, None);
    for attribute in &answer.attributes {
        match attribute {
            RouteAttribute::Oif(index) => device = *index,
            RouteAttribute::Gateway(address) => via = ip(address),
            RouteAttribute::Via(RouteVia::Inet6(address)) => via = Some((*address).into()),
            RouteAttribute::PrefSource(address) => source = ip(address),
            _ => {}
        }
    }
    let mut request = LinkMessage::default();
    request.header.index = device;
    let found = |link| Route::Found(NextHop { link, via, source, local: answer.header.kind == RouteType::Local });
    channel.get(Rt::GetLink(request), |message| link(&message)).map_or(Route::Unknown, found)
}

/// Reads only the header and the name. A link has a hundred other attributes, which change
/// with each kernel and driver, and any one that is not understood would fail the whole.
pub fn link(message: &Message) -> Option<Link> {
    let (header, attributes) = message.payload.split_at_checked(16)?;
    let [_, index, flags, _]: [u32; 4] = bytemuck::pod_read_unaligned(header);
    let name =
        NlasIterator::new(attributes).map_while(Result::ok).find(|attribute| attribute.kind() == libc::IFLA_IFNAME)?;
    let has = |flag: libc::c_int| flags & flag as u32 != 0;
    let name = String::from_utf8_lossy(name.value()).trim_end_matches('\0').to_owned();
    Some(Link {
        index,
        name,
        up: has(libc::IFF_UP),
        carrier: has(libc::IFF_LOWER_UP),
        loopback: has(libc::IFF_LOOPBACK),
    })
}

fn address(message: &AddressMessage) -> Option<Address> {
    // On a point-to-point link `Address` is the far end's, and `Local` comes after it.
    let ip = message.attributes.iter().rev().find_map(|attribute| match attribute {
        AddressAttribute::Address(ip) | AddressAttribute::Local(ip) => Some(*ip),
        _ => None,
    })?;
    let flags = message.header.flags;
    let tentative = flags.contains(AddressHeaderFlags::Tentative) && !flags.contains(AddressHeaderFlags::Optimistic);
    Some(Address { ip, device: message.header.index, tentative })
}

pub fn interfaces(channel: &mut Channel) -> Option<Interfaces> {
    let links = channel.dump(Rt::GetLink(LinkMessage::default()), |message| link(&message)).ok()?;
    let each = |message: Message| if let Rt::NewAddress(found) = decode(&message)? { address(&found) } else { None };
    let mut addresses = channel.dump(Rt::GetAddress(AddressMessage::default()), each).ok()?;
    // IPVS parks every ClusterIP there, and none of them is a source.
    addresses.retain(|address| !links.iter().any(|link| link.index == address.device && link.name == "kube-ipvs0"));
    Some(Interfaces { links, addresses })
}

pub fn neighbour_silent(channel: &mut Channel, device: u32, ip: IpAddr) -> bool {
    let mut request = NeighbourMessage::default();
    (request.header.family, request.header.ifindex) = (family_of(ip), device);
    request.attributes.push(NeighbourAttribute::Destination(match ip {
        IpAddr::V4(ip) => NeighbourAddress::Inet(ip),
        IpAddr::V6(ip) => NeighbourAddress::Inet6(ip),
    }));
    let answer = channel.get(Rt::GetNeighbour(request), |message| decode(&message));
    matches!(answer, Ok(Rt::NewNeighbour(found)) if matches!(found.header.state, NeighbourState::Incomplete | NeighbourState::Failed))
}

/// What a notification says. `None` for those that cannot matter.
pub fn change(message: &Message) -> Option<Change> {
    let kind = message.header.message_type;
    let change = match kind {
        libc::RTM_NEWLINK => link(message).map(Change::Link),
        libc::RTM_NEWRULE | libc::RTM_DELRULE => {
            let family =
                if message.payload.first() == Some(&(libc::AF_INET as u8)) { Family::IPv4 } else { Family::IPv6 };
            Some(Change::Rule { family, added: kind == libc::RTM_NEWRULE })
        }
        _ => match decode(message) {
            Some(Rt::NewAddress(found) | Rt::DelAddress(found)) => {
                address(&found).map(|address| Change::Address { ip: address.ip, added: kind == libc::RTM_NEWADDR })
            }
            Some(Rt::NewRoute(route) | Rt::DelRoute(route)) => return route_change(&route, kind == libc::RTM_NEWROUTE),
            _ => None,
        },
    };
    change.or(Some(Change::Other))
}

fn route_change(route: &RouteMessage, added: bool) -> Option<Change> {
    let refusal = match route.header.kind {
        RouteType::BlackHole => Some(Refusal::Blackhole),
        RouteType::Unreachable => Some(Refusal::Unreachable),
        RouteType::Prohibit => Some(Refusal::Prohibit),
        RouteType::Multicast | RouteType::Broadcast => return None,
        _ => None,
    };
    let any = if route.header.address_family == AddressFamily::Inet {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let start = route
        .attributes
        .iter()
        .find_map(|attribute| if let RouteAttribute::Destination(address) = attribute { ip(address) } else { None });
    Some(Change::Route {
        prefix: IpNet::new(start.unwrap_or(any), route.header.destination_prefix_length).ok()?,
        added,
        refusal,
    })
}
