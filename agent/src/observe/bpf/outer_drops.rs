//! Telling the BPF programs of this host's tunnels, and reading which of their packets were dropped.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::Result;
use aya::maps::{self, Array, MapData};
use hookwatch_common::{FarNodeKey, RawDropped, TunnelPorts};

use super::{Plain, decode};
use crate::model::Netns;

pub struct OuterDrops {
    tunnels: Array<MapData, Plain<TunnelPorts>>,
    drops: maps::HashMap<MapData, Plain<FarNodeKey>, Plain<RawDropped>>,
}

impl OuterDrops {
    pub(super) fn new(tunnels: maps::Map, drops: maps::Map) -> Result<Self> {
        Ok(Self { tunnels: tunnels.try_into()?, drops: drops.try_into()? })
    }

    pub fn watch(&mut self, tunnels: &BTreeSet<Option<u16>>) -> Result<()> {
        let mut ports = tunnels.iter().flatten();
        let ports = std::array::from_fn(|_| ports.next().map_or(0, |port| port.to_be()));
        Ok(self.tunnels.set(0, Plain(TunnelPorts { any: (!tunnels.is_empty()).into(), ports }), 0)?)
    }

    pub(super) fn latest(&self, netns: Netns, node: IpAddr) -> Option<RawDropped> {
        let key = FarNodeKey { netns: netns.0, address: decode::endpoint(node, 0).address };
        Some(self.drops.get(&Plain(key), 0).ok()?.0)
    }
}
