//! A network namespace, as the kernel describes it when asked.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::Display;

use super::Tunnel;
use crate::model::TunnelProtocol;

/// A network namespace's inode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Netns(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, Serialize, Deserialize)]
pub enum Family {
    IPv4,
    IPv6,
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::IPv4 } else { Self::IPv6 }
    }

    /// The `ip` command for this family.
    pub fn ip(self) -> &'static str {
        if self == Self::IPv4 { "ip" } else { "ip -6" }
    }
}

/// What routing rules can ask about a packet, besides where it goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Sender {
    /// `None` for the one that `connect()` would pick.
    pub source: Option<IpAddr>,
    pub mark: u32,
    /// `None` for this process's own.
    pub uid: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Route {
    Found(NextHop),
    Refused(Refusal),
    /// The kernel could not be asked.
    #[default]
    Unknown,
}

impl Route {
    pub fn hop(&self) -> Option<&NextHop> {
        if let Self::Found(hop) = self { Some(hop) } else { None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NextHop {
    pub link: Link,
    pub via: Option<IpAddr>,
    pub source: Option<IpAddr>,
    /// The destination is one of this host's own addresses.
    pub local: bool,
}

impl fmt::Display for NextHop {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.link.name)?;
        self.via.map_or(Ok(()), |via| write!(f, " via {via}"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
#[strum(serialize_all = "lowercase")]
pub enum Refusal {
    Missing,
    Unreachable,
    Prohibit,
    Blackhole,
    /// There is a route, but not for the source address that goes with it.
    #[strum(to_string = "refused for the source {0}")]
    ForSource(IpAddr),
    /// The kernel has no support for the address family.
    Unsupported,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub up: bool,
    pub carrier: bool,
    pub loopback: bool,
    pub tunnel: Option<Tunnel>,
}

impl Link {
    /// Whether it is a tunnel of the kind that a CNI makes. Most WireGuard devices are someone's VPN.
    pub fn is_overlay(&self) -> bool {
        let is_a_cnis = || ["flannel", "cali", "cilium"].iter().any(|name| self.name.contains(name));
        self.tunnel.is_some_and(|tunnel| tunnel.protocol != TunnelProtocol::WireGuard || is_a_cnis())
    }

    pub fn works(&self) -> bool {
        self.up && self.carrier
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Interfaces {
    pub links: Vec<Link>,
    pub addresses: Vec<Address>,
}

impl Interfaces {
    pub fn has_calico(&self) -> bool {
        self.links.iter().any(|link| link.name.starts_with("cali") || link.name.ends_with(".calico"))
    }

    pub fn has_ovn(&self) -> bool {
        self.links.iter().any(|link| link.name.starts_with("ovn-k8s-") || ["br-int", "br-ex"].contains(&&*link.name))
    }
}

/// The blackhole route that covers an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blackhole {
    pub prefix: IpNet,
    /// BIRD or Felix added it.
    pub by_calico: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Address {
    pub ip: IpAddr,
    pub device: u32,
    /// Duplicate address detection has not passed.
    pub tentative: bool,
}

impl Address {
    pub fn usable(&self) -> bool {
        !self.tentative && can_be_answered(self.ip)
    }
}

/// Whether a host beyond the link can reply to this source. IPv4 link-local addresses count:
/// OVN-Kubernetes uses one as the source for Services, and translates it.
pub fn can_be_answered(source: IpAddr) -> bool {
    !source.is_loopback() && !source.is_unspecified() && !matches!(source, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// How a service range has been seen to be reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ServiceRouting {
    #[default]
    Unknown,
    Translated,
    /// It answers with no translation on this host: it is announced to the network.
    Routed,
    /// A socket load balancer rewrites it inside `connect()`.
    Balanced,
}

/// What conntrack holds for one connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tracking {
    Entry(Entry),
    Absent,
    /// The kernel could not be asked.
    #[default]
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// The destination after translation.
    pub backend: SocketAddr,
    /// The source after translation.
    pub source: SocketAddr,
    /// Conntrack has seen the SYN answered, and nothing since.
    pub syn_answered: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub entries: u32,
    pub max: u32,
}

/// A notification from rtnetlink.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    Route {
        prefix: IpNet,
        added: bool,
        refusal: Option<Refusal>,
    },
    Address {
        ip: IpAddr,
        added: bool,
    },
    Link(Link),
    Rule {
        family: Family,
        added: bool,
    },
    /// Something that may move routes, and that is not worth quoting.
    Other,
}

impl Change {
    /// Whether it can affect the way to `address`.
    pub fn touches(&self, address: IpAddr) -> bool {
        match self {
            Self::Route { prefix, .. } => prefix.contains(&address),
            Self::Address { ip, .. } => Family::of(*ip) == Family::of(address),
            Self::Rule { family, .. } => *family == Family::of(address),
            Self::Link(_) | Self::Other => true,
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let verb = |added: &bool| if *added { "added" } else { "removed" };
        match self {
            Self::Route { prefix, added, refusal: Some(kind) } => {
                write!(f, "the {kind} route for {prefix} was {}", verb(added))
            }
            Self::Route { prefix, added, .. } if prefix.prefix_len() == 0 => {
                write!(f, "the default route was {}", verb(added))
            }
            Self::Route { prefix, added, .. } => write!(f, "the route to {prefix} was {}", verb(added)),
            Self::Address { ip, added } => write!(f, "the address {ip} was {}", verb(added)),
            Self::Link(link) if link.works() => write!(f, "{} came up", link.name),
            Self::Link(link) if link.up => write!(f, "{} lost its carrier", link.name),
            Self::Link(link) => write!(f, "{} went down", link.name),
            Self::Rule { family, added } => write!(f, "an {family} routing rule was {}", verb(added)),
            Self::Other => f.write_str("the routing changed"),
        }
    }
}
