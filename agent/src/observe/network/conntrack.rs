//! Single conntrack entries over netlink. Subscribing to conntrack's events would make the
//! kernel build one for every connection on the host.

use std::{io, net::SocketAddr};

use futures_util::StreamExt;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
    conntrack::{ConntrackAttribute, ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple, Protocol, Tuple},
};
use rtnetlink::{
    packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload, Nla},
    proto::ConnectionHandle,
    sys::protocols::NETLINK_NETFILTER,
};
use tokio::task::JoinSet;

use crate::model::{Entry, Tracking, Usage};

const SYN_RECV: u8 = 2;
const GET_STATS: u8 = 5;

pub struct Conntrack(ConnectionHandle<NetfilterMessage>);

impl Conntrack {
    pub fn open(connections: &mut JoinSet<()>) -> io::Result<Self> {
        let (connection, handle, _) = rtnetlink::proto::new_connection(NETLINK_NETFILTER)?;
        connections.spawn(connection);
        Ok(Self(handle))
    }

    /// The answer, or its `errno`.
    async fn ask(
        &self,
        family: NetfilterProtoFamily,
        message: ConntrackMessage,
    ) -> Option<Result<ConntrackMessage, i32>> {
        let mut request = NetlinkMessage::from(NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), message));
        request.header.flags = NLM_F_REQUEST;
        match self.0.request(request, rtnetlink::sys::SocketAddr::new(0, 0)).ok()?.next().await?.payload {
            NetlinkPayload::InnerMessage(NetfilterMessage {
                inner: NetfilterMessageInner::Conntrack(answer), ..
            }) => Some(Ok(answer)),
            NetlinkPayload::Error(error) => Some(Err(-error.raw_code())),
            _ => None,
        }
    }

    pub async fn tracking(&self, from: SocketAddr, to: SocketAddr) -> Option<Tracking> {
        let family = if to.is_ipv4() { NetfilterProtoFamily::IPv4 } else { NetfilterProtoFamily::IPv6 };
        let tuple = vec![
            Tuple::Ip(vec![IPTuple::SourceAddress(from.ip()), IPTuple::DestinationAddress(to.ip())]),
            Tuple::Proto(vec![
                ProtoTuple::Protocol(Protocol::Tcp),
                ProtoTuple::SourcePort(from.port()),
                ProtoTuple::DestinationPort(to.port()),
            ]),
        ];
        match self.ask(family, ConntrackMessage::Get(vec![ConntrackAttribute::CtaTupleOrig(tuple)])).await? {
            Ok(ConntrackMessage::New(attributes)) => entry(&attributes).map(Tracking::Entry),
            Err(libc::ENOENT) => Some(Tracking::Absent),
            _ => None,
        }
    }

    pub async fn usage(&self) -> Option<Usage> {
        let request = ConntrackMessage::Other { message_type: GET_STATS, attributes: Vec::new() };
        let Ok(ConntrackMessage::Other { attributes, .. }) = self.ask(NetfilterProtoFamily::Unspec, request).await?
        else {
            return None;
        };
        let number = |kind| {
            let mut bytes = [0; 4];
            attributes.iter().find(|it| it.kind() == kind && it.value_len() == 4)?.emit_value(&mut bytes);
            Some(u32::from_be_bytes(bytes))
        };
        Some(Usage { entries: number(1)?, max: number(2)? })
    }
}

fn entry(attributes: &[ConntrackAttribute]) -> Option<Entry> {
    let (mut ips, mut ports, mut syn_answered) = ([None; 2], [None; 2], false);
    for attribute in attributes {
        match attribute {
            // The entry of an earlier connection with the same ports has seen replies too, so its state decides.
            ConntrackAttribute::CtaProtoInfo(parts) => {
                syn_answered = parts.iter().any(
                    |part| matches!(part, ProtoInfo::TCP(fields) if fields.contains(&ProtoInfoTCP::State(SYN_RECV))),
                );
            }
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
    Some(Entry {
        backend: SocketAddr::new(ips[0]?, ports[0]?),
        source: SocketAddr::new(ips[1]?, ports[1]?),
        syn_answered,
    })
}
