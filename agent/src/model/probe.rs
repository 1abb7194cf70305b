//! The few SYNs that the agent sends of its own, with `--probe` and in `trace`, and what they show.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::Display;

use super::{Command, Direction};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProbeRequest {
    /// Where the SYN goes that is followed through this host's rules.
    pub to: SocketAddr,
    pub backend: SocketAddr,
    pub source: Option<IpAddr>,
    pub mark: u32,
    /// The backend's node, where that is known.
    pub node: Option<IpAddr>,
    /// Where the routers are counted to: the backend, or the far node of its tunnel.
    pub routers_to: IpAddr,
    /// Set if it is the tunnel's packets that this host drops.
    pub outer: Option<OuterPackets>,
    /// The devices that its packets use.
    pub devices: Vec<String>,
    pub depth: ProbeDepth,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum OuterPackets {
    Udp(u16),
    Ipip,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ProbeDepth {
    ThisHost,
    /// Also another port of the backend, its node, and the routers on the way.
    WholeWay,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ProbeReport {
    /// The rules that the SYN and its answer matched, in order.
    pub matched: Vec<FirewallRule>,
    pub dropped_by: Option<(Direction, FirewallRule)>,
    /// The firewall mark that the SYN ended up with.
    pub mark: Option<u32>,
    pub programs: Vec<DeviceProgram>,
    pub reach: Option<Reach>,
    /// The routers that answered, nearest first.
    pub routers: Vec<IpAddr>,
    /// Why nftables could not be traced.
    pub untraced: Option<String>,
}

/// How far SYNs get.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Reach {
    /// The backend's own port answers.
    Port,
    /// Only another port of the backend does.
    Pod,
    /// Only its node does.
    Node,
    /// Not even its node does.
    NotTheNode,
    /// The backend does not, and its node's address is not known.
    NotThePod,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, Display)]
#[serde(rename_all = "snake_case")]
pub enum Firewall {
    /// iptables-nft's rules too.
    #[strum(serialize = "nftables")]
    Nftables,
    #[strum(serialize = "iptables-legacy")]
    IptablesLegacy,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct FirewallRule {
    pub firewall: Firewall,
    /// `ip`, `ip6` or `inet`.
    pub family: String,
    pub table: String,
    pub chain: String,
    /// In iptables-legacy, its number in the chain. `None` for the chain's policy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub handle: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub comment: Option<String>,
}

impl FirewallRule {
    /// The command that lists its chain.
    pub fn listing(&self) -> Command {
        let Self { family, table, chain, .. } = self;
        match self.firewall {
            Firewall::Nftables => Command::on_the_host("nft -a list chain").arg(family).arg(table).arg(chain),
            Firewall::IptablesLegacy => {
                let program = Command::on_the_host(&format!("{family}tables-legacy -t"));
                program.arg(table).arg("-nvL").arg(chain).arg("--line-numbers")
            }
        }
    }
}

impl fmt::Display for FirewallRule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { firewall, family, table, chain, handle, comment } = self;
        match (handle, firewall) {
            (None, _) => f.write_str("the policy"),
            (Some(handle), Firewall::Nftables) => write!(f, "the rule with handle {handle}"),
            (Some(number), Firewall::IptablesLegacy) => write!(f, "rule {number}"),
        }?;
        write!(f, " of chain {chain} in {firewall} table {family} {table}")?;
        comment.iter().try_for_each(|comment| write!(f, " (\"{comment}\")"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, Display)]
#[serde(rename_all = "snake_case")]
pub enum DeviceHook {
    #[strum(serialize = "tc ingress")]
    TcIngress,
    #[strum(serialize = "tc egress")]
    TcEgress,
    #[strum(serialize = "XDP")]
    Xdp,
}

/// A BPF program or a tc filter on a device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct DeviceProgram {
    pub dev: String,
    pub hook: DeviceHook,
    /// For a filter that is no BPF program, its kind.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<u32>,
}

impl fmt::Display for DeviceProgram {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the {} program", self.hook)?;
        self.name.iter().try_for_each(|name| write!(f, " {name}"))?;
        self.id.iter().try_for_each(|id| write!(f, " (ID {id})"))?;
        write!(f, " on {}", self.dev)
    }
}
