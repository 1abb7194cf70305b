//! Routes, addresses, links and neighbours over rtnetlink.
//!
//! No table is mirrored. The kernel is asked how it would route one address, which takes its
//! rules into account and costs the same with 100,000 routes as with one.

use std::net::{IpAddr, SocketAddr};

use futures_util::{StreamExt, TryStreamExt};
use rtnetlink::{
    Error, Handle, RouteMessageBuilder,
    packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload},
    packet_route::{
        AddressFamily, RouteNetlinkMessage as Rt,
        address::{AddressAttribute, AddressHeaderFlags, AddressMessage},
        link::{LinkAttribute, LinkExtentMask, LinkFlags, LinkMessage},
        neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState},
        route::{RouteAddress, RouteAttribute, RouteType, RouteVia},
    },
};

use crate::model::{Address, Interfaces, Link, NextHop, Refusal, Route};

pub fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(ip) => Some(ip.into()),
        RouteAddress::Inet6(ip) => Some(ip.into()),
        _ => None,
    }
}

pub async fn route(handle: &Handle, to: SocketAddr) -> Option<Route> {
    let request = RouteMessageBuilder::<IpAddr>::new().destination_prefix(to.ip(), if to.is_ipv4() { 32 } else { 128 });
    let request = request.ok()?.ip_protocol(libc::IPPROTO_TCP as u8).dport(to.port()).build();
    let answer = match handle.route().get(request).execute().next().await? {
        Ok(answer) => answer,
        Err(Error::NetlinkError(error)) => return refusal(-error.raw_code()).map(Route::Refused),
        Err(_) => return None,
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
    let link = link(&links(handle).match_index(device).execute().next().await?.ok()?)?;
    Some(Route::Found(NextHop { link, via, source, local: answer.header.kind == RouteType::Local }))
}

fn refusal(errno: i32) -> Option<Refusal> {
    match errno {
        libc::ENETUNREACH => Some(Refusal::Missing),
        libc::EHOSTUNREACH => Some(Refusal::Unreachable),
        libc::EACCES => Some(Refusal::Prohibit),
        libc::EINVAL => Some(Refusal::Blackhole),
        libc::EOPNOTSUPP | libc::EAFNOSUPPORT => Some(Refusal::Unsupported),
        _ => None,
    }
}

fn links(handle: &Handle) -> rtnetlink::LinkGetRequest {
    handle.link().get().set_filter_mask(AddressFamily::Unspec, vec![LinkExtentMask::SkipStats])
}

pub fn link(message: &LinkMessage) -> Option<Link> {
    let name =
        |attribute: &LinkAttribute| if let LinkAttribute::IfName(name) = attribute { Some(name.clone()) } else { None };
    let has = |flag| message.header.flags.contains(flag);
    Some(Link {
        index: message.header.index,
        name: message.attributes.iter().find_map(name)?,
        up: has(LinkFlags::Up),
        carrier: has(LinkFlags::LowerUp),
        loopback: has(LinkFlags::Loopback),
    })
}

pub fn address(message: &AddressMessage) -> Option<Address> {
    // On a point-to-point link `Address` is the far end's, and `Local` comes after it.
    let ip = message.attributes.iter().rev().find_map(|attribute| match attribute {
        AddressAttribute::Address(ip) | AddressAttribute::Local(ip) => Some(*ip),
        _ => None,
    })?;
    let flags = message.header.flags;
    let tentative = flags.contains(AddressHeaderFlags::Tentative) && !flags.contains(AddressHeaderFlags::Optimistic);
    Some(Address { ip, device: message.header.index, tentative })
}

pub async fn interfaces(handle: &Handle) -> Option<Interfaces> {
    let links: Vec<_> =
        links(handle).execute().try_filter_map(async |found| Ok(link(&found))).try_collect().await.ok()?;
    let addresses = handle.address().get().execute().try_filter_map(async |found| Ok(address(&found)));
    let mut addresses: Vec<_> = addresses.try_collect().await.ok()?;
    // IPVS parks every ClusterIP there, and none of them is a source.
    addresses.retain(|address| !links.iter().any(|link| link.index == address.device && link.name == "kube-ipvs0"));
    Some(Interfaces { links, addresses })
}

/// Asks for one entry. The library's own request would dump the whole table.
pub async fn neighbour_silent(handle: &Handle, device: u32, ip: IpAddr) -> Option<bool> {
    let (family, address) = match ip {
        IpAddr::V4(ip) => (AddressFamily::Inet, NeighbourAddress::Inet(ip)),
        IpAddr::V6(ip) => (AddressFamily::Inet6, NeighbourAddress::Inet6(ip)),
    };
    let mut neighbour = NeighbourMessage::default();
    (neighbour.header.family, neighbour.header.ifindex) = (family, device);
    neighbour.attributes.push(NeighbourAttribute::Destination(address));
    let mut request = NetlinkMessage::from(Rt::GetNeighbour(neighbour));
    request.header.flags = NLM_F_REQUEST;
    let NetlinkPayload::InnerMessage(Rt::NewNeighbour(found)) =
        handle.clone().request(request).ok()?.next().await?.payload
    else {
        return None;
    };
    Some(matches!(found.header.state, NeighbourState::Incomplete | NeighbourState::Failed))
}
