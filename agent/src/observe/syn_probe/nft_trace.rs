//! Following a SYN and its answer through nftables, which iptables-nft's rules are in too.
//!
//! A table of ours sets `meta nftrace` on those packets, and decides nothing. Its socket owns it, so
//! the kernel removes it however this process ends.

use std::{collections::BTreeSet, io, net::IpAddr};

use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
    nftables::{
        ChainAttribute, ChainMessage, Cmp, DataAttribute, ExpressionAttribute, Expressions, Hook, HookNumber,
        Immediate, InetHookNumber, ListAttribute, Meta, MetaKey, NfTablesMessage, Operator, Payload, Register,
        RuleAttribute, RuleMessage, TableAttribute, TableFlags, TableMessage,
    },
    none::ControlMessage,
};
use rtnetlink::{
    packet_core::{DefaultNla, NLM_F_APPEND, NLM_F_CREATE, Nla},
    sys::protocols::NETLINK_NETFILTER,
};

use crate::{
    model::{Direction, Firewall, FirewallRule, OuterPackets, ProbeReport, ProbeRequest},
    observe::network::netlink_socket::NetlinkSocket,
};

const TRACE_GROUP: u32 = 9;
/// Ahead of the raw table, and of conntrack.
const PRIORITY: i32 = -500;
const MOST_MATCHES: usize = 32;
const DROP: u32 = 0;
const BY_POLICY: u32 = 1;
const BY_RULE: u32 = 3;

/// The attributes of a trace message.
mod trace {
    pub const TABLE: u16 = 1;
    pub const CHAIN: u16 = 2;
    pub const HANDLE: u16 = 3;
    pub const TYPE: u16 = 4;
    pub const VERDICT: u16 = 5;
    pub const ID: u16 = 6;
    pub const MARK: u16 = 14;
    pub const POLICY: u16 = 16;
}

pub struct Tracer {
    requests: NetlinkSocket,
    events: NetlinkSocket,
    table: String,
    /// The kernel's numbers for our packets, for someone else may be tracing too.
    outbound: BTreeSet<u32>,
    inbound: BTreeSet<u32>,
    matched: Vec<(NetfilterProtoFamily, FirewallRule)>,
    dropped_by: Option<(Direction, NetfilterProtoFamily, FirewallRule)>,
    mark: Option<u32>,
}

impl Tracer {
    pub fn start(request: &ProbeRequest, port: u16) -> Result<Self, String> {
        Self::open(request, port).map_err(|error| match error.raw_os_error() {
            Some(libc::EPERM) => "that needs CAP_NET_ADMIN".into(),
            Some(libc::EINVAL | libc::EOPNOTSUPP) => {
                "that needs nftables with tables that end with their process (Linux 5.12)".into()
            }
            _ => error.to_string(),
        })
    }

    fn open(request: &ProbeRequest, port: u16) -> io::Result<Self> {
        let (requests, events) = (NetlinkSocket::open(NETLINK_NETFILTER)?, NetlinkSocket::open(NETLINK_NETFILTER)?);
        events.0.add_membership(TRACE_GROUP)?;
        let table = format!("hookwatch-{}-{port}", std::process::id());
        let edge = |message| {
            (
                NetfilterMessage::new(
                    NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, libc::NFNL_SUBSYS_NFTABLES as u16),
                    message,
                ),
                0,
            )
        };
        let changes = changes(&table, request, port)
            .into_iter()
            .map(|change| (message(NetfilterProtoFamily::Inet, change), NLM_F_CREATE | NLM_F_APPEND));
        requests.send(
            [edge(ControlMessage::BatchBegin)].into_iter().chain(changes).chain([edge(ControlMessage::BatchEnd)]),
        )?;
        requests.receive::<NetfilterMessage>()?;
        let (outbound, inbound) = Default::default();
        Ok(Self { requests, events, table, outbound, inbound, matched: Vec::new(), dropped_by: None, mark: None })
    }

    /// Says whether a packet has been dropped.
    pub fn read(&mut self) -> bool {
        for NetfilterMessage { header, inner, .. } in self.events.receive().unwrap_or_default() {
            if let NetfilterMessageInner::NfTables(NfTablesMessage::Trace(attributes)) = inner {
                self.take(header.family, &attributes);
            }
        }
        self.dropped_by.is_some()
    }

    fn take(&mut self, family: NetfilterProtoFamily, attributes: &[DefaultNla]) -> Option<()> {
        let number = |kind| Some(u32::from_be_bytes(*value(attributes, kind)?.first_chunk()?));
        let (id, table, chain) =
            (number(trace::ID)?, text(&value(attributes, trace::TABLE)?), text(&value(attributes, trace::CHAIN)?));
        if table == self.table {
            if chain == "out" { &mut self.outbound } else { &mut self.inbound }.insert(id);
            return None;
        }
        let direction = match () {
            () if self.outbound.contains(&id) => Direction::Outbound,
            () if self.inbound.contains(&id) => Direction::Inbound,
            () => return None,
        };
        if direction == Direction::Outbound {
            self.mark = number(trace::MARK).or(self.mark);
        }
        let handle = value(attributes, trace::HANDLE).and_then(|bytes| Some(u64::from_be_bytes(*bytes.first_chunk()?)));
        // The verdict's code is the first attribute nested in it.
        let code = || Some(u32::from_be_bytes(*value(attributes, trace::VERDICT)?.get(4..)?.first_chunk()?));
        let (verdict, handle) = match number(trace::TYPE)? {
            BY_POLICY => (number(trace::POLICY)?, None),
            BY_RULE => (code()?, handle),
            _ => return None,
        };
        let name = match family {
            NetfilterProtoFamily::IPv4 => "ip",
            NetfilterProtoFamily::IPv6 => "ip6",
            NetfilterProtoFamily::NetDev => "netdev",
            NetfilterProtoFamily::Bridge => "bridge",
            _ => "inet",
        };
        let rule =
            FirewallRule { firewall: Firewall::Nftables, family: name.into(), table, chain, handle, comment: None };
        if verdict == DROP {
            self.dropped_by.get_or_insert((direction, family, rule));
        } else if handle.is_some()
            && self.matched.len() < MOST_MATCHES
            && self.matched.iter().all(|(_, own)| *own != rule)
        {
            self.matched.push((family, rule));
        }
        Some(())
    }

    pub fn finish(&mut self, report: &mut ProbeReport) {
        self.read();
        let whole = |family, rule: &FirewallRule| FirewallRule { comment: self.comment(family, rule), ..rule.clone() };
        report.dropped_by =
            self.dropped_by.as_ref().map(|(direction, family, rule)| (*direction, whole(*family, rule)));
        report.matched = self.matched.iter().map(|(family, rule)| whole(*family, rule)).collect();
        report.mark = self.mark.or((!self.outbound.is_empty()).then_some(0));
    }

    fn comment(&self, family: NetfilterProtoFamily, rule: &FirewallRule) -> Option<String> {
        let (table, chain) = (RuleAttribute::Table(rule.table.clone()), RuleAttribute::Chain(rule.chain.clone()));
        let request = RuleMessage { attributes: vec![table, chain, RuleAttribute::Handle(rule.handle?)] };
        let answer = self.requests.ask(message(family, NfTablesMessage::GetRule(request)), 0).ok()?.pop()?;
        let NetfilterMessageInner::NfTables(NfTablesMessage::NewRule(found)) = answer.inner else { return None };
        found.attributes.iter().find_map(|attribute| match attribute {
            RuleAttribute::UserData(bytes) => nft_comment(bytes),
            RuleAttribute::Expressions(expressions) => expressions.iter().find_map(iptables_comment),
            _ => None,
        })
    }
}

/// The data is a list of a type, a length and a value. A comment's type is 0.
fn nft_comment(mut bytes: &[u8]) -> Option<String> {
    loop {
        let (&[kind, length], rest) = bytes.split_first_chunk()?;
        let (value, rest) = rest.split_at_checked(length.into())?;
        if kind == 0 {
            return Some(text(value));
        }
        bytes = rest;
    }
}

fn iptables_comment(expression: &ListAttribute<ExpressionAttribute>) -> Option<String> {
    const NAME: u16 = 1;
    const INFO: u16 = 3;
    let ListAttribute::Element(parts) = expression else { return None };
    parts
        .iter()
        .find_map(|part| match part {
            ExpressionAttribute::Data(Expressions::Other { attributes, .. } | Expressions::Unknown(attributes)) => {
                value(attributes, INFO).filter(|_| value(attributes, NAME).is_some_and(|name| text(&name) == "comment"))
            }
            _ => None,
        })
        .map(|bytes| text(&bytes))
}

fn value(attributes: &[DefaultNla], kind: u16) -> Option<Vec<u8>> {
    let attribute = attributes.iter().find(|attribute| attribute.kind() & 0x3fff == kind)?;
    let mut bytes = vec![0; attribute.value_len()];
    attribute.emit_value(&mut bytes);
    Some(bytes)
}

/// Up to the first zero.
pub(super) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}

fn message(family: NetfilterProtoFamily, message: NfTablesMessage) -> NetfilterMessage {
    NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), message)
}

/// Something in a packet, and the bytes that it must be.
struct Condition(Expressions, Vec<u8>);

impl Condition {
    fn meta(key: MetaKey, value: i32) -> Self {
        Self(Expressions::Meta(vec![Meta::Key(key), Meta::DestinationRegister(Register::Reg1)]), vec![value as u8])
    }

    fn bytes(base: i32, offset: u32, bytes: &[u8]) -> Self {
        let load = [
            Payload::DestinationRegister(Register::Reg1),
            Payload::Base(base as u32),
            Payload::Offset(offset),
            Payload::Len(bytes.len() as u32),
        ];
        Self(Expressions::Payload(load.into()), bytes.into())
    }

    fn transport(offset: u32, bytes: &[u8]) -> Self {
        Self::bytes(libc::NFT_PAYLOAD_TRANSPORT_HEADER, offset, bytes)
    }

    fn far_end(ip: IpAddr, direction: Direction) -> [Self; 2] {
        let (family, source_at, bytes) = match ip {
            IpAddr::V4(ip) => (libc::NFPROTO_IPV4, 12, ip.octets().to_vec()),
            IpAddr::V6(ip) => (libc::NFPROTO_IPV6, 8, ip.octets().to_vec()),
        };
        let at = source_at + if direction == Direction::Outbound { bytes.len() as u32 } else { 0 };
        [Self::meta(MetaKey::Nfproto, family), Self::bytes(libc::NFT_PAYLOAD_NETWORK_HEADER, at, &bytes)]
    }
}

fn conditions(request: &ProbeRequest, port: u16, direction: Direction) -> Vec<Condition> {
    const SYN_ACK: u8 = 0x12;
    let protocol = |number| Condition::meta(MetaKey::L4Proto, number);
    let (far_end, own) = match (request.outer.zip(request.node), direction) {
        (Some((OuterPackets::Udp(port), node)), _) => {
            (Some(node), vec![protocol(libc::IPPROTO_UDP), Condition::transport(2, &port.to_be_bytes())])
        }
        (Some((OuterPackets::Ipip, node)), _) => (Some(node), vec![protocol(libc::IPPROTO_IPIP)]),
        (None, Direction::Outbound) => {
            (None, vec![protocol(libc::IPPROTO_TCP), Condition::transport(0, &port.to_be_bytes())])
        }
        // Masquerading may have changed our port, so this takes any answer to a SYN from the backend.
        (None, Direction::Inbound) => {
            let from = Condition::transport(0, &request.backend.port().to_be_bytes());
            (Some(request.backend.ip()), vec![protocol(libc::IPPROTO_TCP), from, Condition::transport(13, &[SYN_ACK])])
        }
    };
    far_end.into_iter().flat_map(|ip| Condition::far_end(ip, direction)).chain(own).collect()
}

fn changes(table: &str, request: &ProbeRequest, port: u16) -> Vec<NfTablesMessage> {
    let attributes = vec![TableAttribute::Name(table.into()), TableAttribute::Flags(TableFlags::Owner)];
    let mut changes = vec![NfTablesMessage::NewTable(TableMessage { attributes })];
    for (chain, hook, direction) in
        [("out", InetHookNumber::LocalOut, Direction::Outbound), ("in", InetHookNumber::PreRouting, Direction::Inbound)]
    {
        let hook = ChainAttribute::Hook(vec![Hook::Number(HookNumber::Inet(hook)), Hook::Priority(PRIORITY as u32)]);
        let attributes = vec![
            ChainAttribute::Table(table.into()),
            ChainAttribute::Name(chain.into()),
            hook,
            ChainAttribute::Type("filter".into()),
        ];
        changes.push(NfTablesMessage::NewChain(ChainMessage { attributes }));

        let tests = conditions(request, port, direction).into_iter().flat_map(|Condition(load, bytes)| {
            let compare = vec![
                Cmp::SourceRegister(Register::Reg1),
                Cmp::Op(Operator::Equal),
                Cmp::Data(DataAttribute::Value(bytes)),
            ];
            [load, Expressions::Cmp(compare)]
        });
        let set_trace = [
            Expressions::Immediate(vec![
                Immediate::DestinationRegister(Register::Reg1),
                Immediate::Data(DataAttribute::Value(vec![1])),
            ]),
            Expressions::Meta(vec![Meta::Key(MetaKey::NftraceBit), Meta::SourceRegister(Register::Reg1)]),
        ];
        let expressions = RuleAttribute::Expressions(tests.chain(set_trace).map(Into::into).collect());
        let attributes = vec![RuleAttribute::Table(table.into()), RuleAttribute::Chain(chain.into()), expressions];
        changes.push(NfTablesMessage::NewRule(RuleMessage { attributes }));
    }
    changes
}
