//! Notifications of changes to links, addresses, routes and rules.
//!
//! Neighbours are left out, because they change all the time. So is conntrack, which would make the kernel build an
//! event for every connection on the host.

use std::{
    io,
    task::{Context, Poll},
};

use futures_channel::mpsc::UnboundedReceiver;
use futures_util::{FutureExt, StreamExt};
use rtnetlink::{
    Handle, MulticastGroup,
    packet_core::{NetlinkMessage, NetlinkPayload},
    packet_route::{
        AddressFamily, RouteNetlinkMessage as Rt,
        route::{RouteMessage, RouteType},
    },
    proto::Connection,
    sys::SocketAddr,
};

use super::routing::{address, link, prefix};
use crate::model::{Change, Family, Refusal};

pub struct Changes {
    /// Polled here and not by a task, so that nothing is read faster than it is used.
    connection: Connection<Rt>,
    messages: UnboundedReceiver<(NetlinkMessage<Rt>, SocketAddr)>,
    _handle: Handle,
}

impl Changes {
    pub fn subscribe() -> io::Result<Self> {
        use MulticastGroup::*;
        let groups = [Link, Ipv4Ifaddr, Ipv6Ifaddr, Ipv4Route, Ipv6Route, Ipv4Rule, Ipv6Rule, Nexthop];
        let (connection, handle, messages) = rtnetlink::new_multicast_connection(&groups)?;
        Ok(Self { connection, messages, _handle: handle })
    }

    /// Returns how often the socket overflowed. Since no table is mirrored, checking every path
    /// again is all that an overflow needs.
    pub fn poll(&mut self, context: &mut Context, mut each: impl FnMut(Change)) -> u64 {
        let (_, mut overflows) = (self.connection.poll_unpin(context), 0);
        while let Poll::Ready(Some((message, _))) = self.messages.poll_next_unpin(context) {
            match message.payload {
                NetlinkPayload::InnerMessage(message) => change(&message).into_iter().for_each(&mut each),
                NetlinkPayload::Overrun(_) => {
                    overflows += 1;
                    each(Change::Other);
                }
                _ => {}
            }
        }
        overflows
    }
}

/// `None` for a notification that cannot matter.
fn change(message: &Rt) -> Option<Change> {
    let added = matches!(message, Rt::NewAddress(_) | Rt::NewRoute(_) | Rt::NewRule(_));
    let change = match message {
        Rt::NewLink(found) => link(found).map(Change::Link),
        Rt::NewRule(rule) | Rt::DelRule(rule) => {
            let family = if rule.header.family == AddressFamily::Inet { Family::IPv4 } else { Family::IPv6 };
            Some(Change::Rule { family, added })
        }
        Rt::NewAddress(found) | Rt::DelAddress(found) => {
            address(found).map(|found| Change::Address { ip: found.ip, added })
        }
        Rt::NewRoute(route) | Rt::DelRoute(route) => return route_change(route, added),
        _ => None,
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
    Some(Change::Route { prefix: prefix(route)?, added, refusal })
}
