//! Devices that wrap packets and send them to another node.

use std::{fmt, net::IpAddr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::Display;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, Display)]
#[serde(rename_all = "lowercase")]
pub enum TunnelProtocol {
    #[strum(serialize = "VXLAN")]
    Vxlan,
    Geneve,
    #[strum(serialize = "IPIP")]
    Ipip,
    WireGuard,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Tunnel {
    pub protocol: TunnelProtocol,
    /// The outer packets' UDP port. IPIP has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    /// The far node. Most devices serve many, and it is then known only for one destination.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remote: Option<IpAddr>,
}

impl Tunnel {
    /// What a firewall must allow: "UDP 8472".
    pub fn outer(&self) -> String {
        match (self.protocol, self.port) {
            (TunnelProtocol::Ipip, _) => "IP protocol 4".into(),
            (_, Some(port)) => format!("UDP {port}"),
            (_, None) => "the tunnel's UDP port".into(),
        }
    }

    pub fn far_node(&self) -> String {
        self.remote.map_or("the pod's node".into(), |remote| remote.to_string())
    }
}

impl fmt::Display for Tunnel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} to {}, {}", self.protocol, self.far_node(), self.outer())
    }
}
