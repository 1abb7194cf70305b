//! Routes, addresses, links and neighbours over rtnetlink.
//!
//! No table is mirrored. The kernel is asked how it would route one address, which takes its
//! rules into account and costs the same with 100,000 routes as with one.
//!
//! rtnetlink's own request for a neighbour dumps the whole table, so ours is written here.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use futures_util::{StreamExt, TryStreamExt};
use ipnet::IpNet;
use rtnetlink::{
    Error, Handle, IpVersion, RouteMessageBuilder,
    packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload},
    packet_route::{
        AddressFamily, RouteNetlinkMessage as Rt,
        address::{AddressAttribute, AddressHeaderFlags, AddressMessage},
        link::{LinkAttribute, LinkExtentMask, LinkFlags, LinkMessage},
        neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState},
        route::{
            RouteAddress, RouteAttribute, RouteIp6Tunnel, RouteIpTunnel, RouteLwTunnelEncap, RouteMessage,
            RouteProtocol, RouteType, RouteVia,
        },
        rule::RuleAttribute,
    },
};

use super::{netlink_socket::NetlinkSocket, tunnels};
use crate::model::{Address, Blackhole, Interfaces, Link, NextHop, Refusal, Route, Sender};

/// Of sources or of marks, for one route.
const MOST_TRIED: usize = 16;

pub fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(ip) => Some(ip.into()),
        RouteAddress::Inet6(ip) => Some(ip.into()),
        _ => None,
    }
}

/// As `connect()` does it: once to pick a source, and again with that source.
pub async fn route(handle: &Handle, to: SocketAddr, sender: Sender) -> Option<Route> {
    let first = look_up(handle, to, sender).await?;
    let from = async |source| look_up(handle, to, Sender { source: Some(source), ..sender }).await;
    match (&first, sender.source) {
        (Route::Found(NextHop { source: Some(source), local: false, .. }), None) => match from(*source).await? {
            Route::Refused(_) => Some(Route::Refused(Refusal::ForSource(*source))),
            second => Some(second),
        },
        // IPv6 picks a source even with no route, and so finds those that are for that source alone.
        (Route::Refused(Refusal::Missing), None) if to.is_ipv6() => {
            let mut request = handle.address().get();
            request.message_mut().header.family = AddressFamily::Inet6;
            let held: Vec<_> =
                request.execute().try_filter_map(async |it| Ok(address(&it))).try_collect().await.ok()?;
            for source in held.iter().filter(|address| address.usable()).take(MOST_TRIED) {
                if let found @ Route::Found(_) = from(source.ip).await? {
                    return Some(found);
                }
            }
            Some(first)
        }
        _ => Some(first),
    }
}

/// A packet's mark is set by rules of the firewall, so which of these it takes is not known here.
pub async fn marked_routes(handle: &Handle, to: SocketAddr, sender: Sender) -> Option<Vec<(u32, NextHop)>> {
    let rules = handle.rule().get(if to.is_ipv4() { IpVersion::V4 } else { IpVersion::V6 }).execute();
    let attributes = rules.try_collect::<Vec<_>>().await.ok()?.into_iter().flat_map(|rule| rule.attributes);
    let marks = attributes.filter_map(|it| if let RuleAttribute::FwMark(mark) = it { Some(mark) } else { None });
    let mut routes = Vec::new();
    for mark in BTreeSet::from_iter(marks).into_iter().take(MOST_TRIED) {
        if let Route::Found(hop) = look_up(handle, to, Sender { mark, ..sender }).await? {
            routes.extend((!hop.local).then_some((mark, hop)));
        }
    }
    Some(routes)
}

/// A look-up that ends in a blackhole gives only an error. The socket must check requests strictly,
/// or the kernel would send every route.
pub fn blackhole(strict: &NetlinkSocket, to: IpAddr) -> Option<Blackhole> {
    const FELIX: RouteProtocol = RouteProtocol::Other(80);
    let mut request = RouteMessage::default();
    request.header.address_family = if to.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    request.header.kind = RouteType::BlackHole;
    let all = strict.ask(Rt::GetRoute(request), NLM_F_DUMP).ok()?.into_iter().filter_map(|message| {
        let Rt::NewRoute(route) = message else { return None };
        let by_calico = matches!(route.header.protocol, RouteProtocol::Bird | FELIX);
        Some(Blackhole { prefix: prefix(&route)?, by_calico })
    });
    all.filter(|route| route.prefix.contains(&to)).max_by_key(|route| route.prefix.prefix_len())
}

pub fn prefix(route: &RouteMessage) -> Option<IpNet> {
    let is_v4 = route.header.address_family == AddressFamily::Inet;
    let any = if is_v4 { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let start =
        route.attributes.iter().find_map(|it| if let RouteAttribute::Destination(to) = it { ip(to) } else { None });
    IpNet::new(start.unwrap_or(any), route.header.destination_prefix_length).ok()
}

async fn look_up(handle: &Handle, to: SocketAddr, sender: Sender) -> Option<Route> {
    let length = if to.is_ipv4() { 32 } else { 128 };
    let mut request = RouteMessageBuilder::<IpAddr>::new().destination_prefix(to.ip(), length).ok()?;
    if let Some(source) = sender.source {
        request = request.source_prefix(source, length).ok()?;
    }
    let mut request = request.ip_protocol(libc::IPPROTO_TCP as u8).dport(to.port()).mark(sender.mark).build();
    request.attributes.extend(sender.uid.map(RouteAttribute::Uid));
    let answer = match handle.route().get(request).execute().next().await? {
        Ok(answer) => answer,
        Err(Error::NetlinkError(error)) => return refusal(-error.raw_code()).map(Route::Refused),
        Err(_) => return None,
    };
    let (mut device, mut via, mut source, mut far_node) = (0, None, sender.source, None);
    for attribute in &answer.attributes {
        match attribute {
            RouteAttribute::Oif(index) => device = *index,
            RouteAttribute::Gateway(address) => via = ip(address),
            RouteAttribute::Via(RouteVia::Inet6(address)) => via = Some((*address).into()),
            RouteAttribute::PrefSource(address) => source = source.or(ip(address)),
            RouteAttribute::Encap(parts) => {
                far_node = parts.iter().find_map(|part| match part {
                    RouteLwTunnelEncap::Ip(RouteIpTunnel::Destination(ip)) => Some(IpAddr::from(*ip)),
                    RouteLwTunnelEncap::Ip6(RouteIp6Tunnel::Destination(ip)) => Some(IpAddr::from(*ip)),
                    _ => None,
                })
            }
            _ => {}
        }
    }
    let mut link = link(&links(handle).match_index(device).execute().next().await?.ok()?)?;
    link.tunnel.iter_mut().for_each(|tunnel| tunnel.remote = far_node.or(tunnel.remote));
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

pub fn links(handle: &Handle) -> rtnetlink::LinkGetRequest {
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
        tunnel: tunnels::of_link(message),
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

pub async fn neighbour_silent(handle: &Handle, device: u32, ip: IpAddr) -> Option<bool> {
    Some(matches!(
        neighbour(handle, device, ip).await?.header.state,
        NeighbourState::Incomplete | NeighbourState::Failed
    ))
}

pub async fn neighbour(handle: &Handle, device: u32, ip: IpAddr) -> Option<NeighbourMessage> {
    let (family, address) = match ip {
        IpAddr::V4(ip) => (AddressFamily::Inet, NeighbourAddress::Inet(ip)),
        IpAddr::V6(ip) => (AddressFamily::Inet6, NeighbourAddress::Inet6(ip)),
    };
    let mut neighbour = NeighbourMessage::default();
    (neighbour.header.family, neighbour.header.ifindex) = (family, device);
    neighbour.attributes.push(NeighbourAttribute::Destination(address));
    get_neighbour(handle, neighbour).await
}

/// Asks for one entry. The library's own request would dump the whole table.
pub async fn get_neighbour(handle: &Handle, key: NeighbourMessage) -> Option<NeighbourMessage> {
    let mut request = NetlinkMessage::from(Rt::GetNeighbour(key));
    request.header.flags = NLM_F_REQUEST;
    match handle.clone().request(request).ok()?.next().await?.payload {
        NetlinkPayload::InnerMessage(Rt::NewNeighbour(found)) => Some(found),
        _ => None,
    }
}
