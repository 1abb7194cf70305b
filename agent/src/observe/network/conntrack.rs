//! Single conntrack entries over netlink. Subscribing to conntrack's events would make the
//! kernel build one for every connection on the host.

use std::net::SocketAddr;

use netlink_packet_core::{NetlinkDeserializable, NlasIterator};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
    conntrack::{ConntrackAttribute, ConntrackMessage, IPTuple, ProtoTuple, Protocol, Tuple},
};

use super::netlink::{Channel, Message};
use crate::model::{Entry, Tracking, Usage};

const IPS_SEEN_REPLY: u32 = 1 << 1;
const GET_STATS: u8 = 5;

pub fn tracking(channel: &mut Channel, from: SocketAddr, to: SocketAddr) -> Tracking {
    let family = if to.is_ipv4() { NetfilterProtoFamily::IPv4 } else { NetfilterProtoFamily::IPv6 };
    let tuple = vec![
        Tuple::Ip(vec![IPTuple::SourceAddress(from.ip()), IPTuple::DestinationAddress(to.ip())]),
        Tuple::Proto(vec![
            ProtoTuple::Protocol(Protocol::Tcp),
            ProtoTuple::SourcePort(from.port()),
            ProtoTuple::DestinationPort(to.port()),
        ]),
    ];
    let request = NetfilterMessage::new(
        NetfilterHeader::new(family, 0, 0),
        ConntrackMessage::Get(vec![ConntrackAttribute::CtaTupleOrig(tuple)]),
    );
    match channel.get(request, entry) {
        Ok(entry) => Tracking::Entry(entry),
        Err(error) if error.raw_os_error() == Some(libc::ENOENT) => Tracking::Absent,
        Err(_) => Tracking::Unknown,
    }
}

fn entry(message: Message) -> Option<Entry> {
    let NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)) =
        NetfilterMessage::deserialize(&message.header, message.payload).ok()?.inner
    else {
        return None;
    };
    let (mut ips, mut ports, mut replied) = ([None; 2], [None; 2], false);
    for attribute in &attributes {
        match attribute {
            ConntrackAttribute::CtaStatus(status) => replied = status.bits() & IPS_SEEN_REPLY != 0,
            // The reply that is expected comes from the backend, to the translated source.
            ConntrackAttribute::CtaTupleReply(parts) => parts.iter().for_each(|part| match part {
                Tuple::Ip(fields) => fields.iter().for_each(|field| match field {
                    IPTuple::SourceAddress(ip) => ips[0] = Some(*ip),
                    IPTuple::DestinationAddress(ip) => ips[1] = Some(*ip),
                    _ => {}
                }),
                Tuple::Proto(fields) => fields.iter().for_each(|field| match field {
                    ProtoTuple::SourcePort(port) => ports[0] = Some(*port),
                    ProtoTuple::DestinationPort(port) => ports[1] = Some(*port),
                    _ => {}
                }),
                _ => {}
            }),
            _ => {}
        }
    }
    Some(Entry { backend: SocketAddr::new(ips[0]?, ports[0]?), source: SocketAddr::new(ips[1]?, ports[1]?), replied })
}

pub fn usage(channel: &mut Channel) -> Option<Usage> {
    let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0);
    let request =
        NetfilterMessage::new(header, ConntrackMessage::Other { message_type: GET_STATS, attributes: Vec::new() });
    let answer = channel.get(request, |message| {
        let number = |kind| {
            let attribute = NlasIterator::new(message.payload.get(4..)?)
                .map_while(Result::ok)
                .find(|attribute| attribute.kind() == kind)?;
            Some(u32::from_be_bytes(*attribute.value().first_chunk()?))
        };
        Some(Usage { entries: number(1)?, max: number(2)? })
    });
    answer.ok()
}
