//! Which devices are tunnels, and to which node each sends a packet.

use std::net::IpAddr;

use futures_util::StreamExt;
use ipnet::IpNet;
use netlink_packet_generic::{
    GenlMessage,
    ctrl::{GenlCtrl, GenlCtrlCmd, nlas::GenlCtrlAttrs},
};
use netlink_packet_wireguard::{
    WireguardAllowedIp, WireguardAllowedIpAttr, WireguardAttribute, WireguardCmd, WireguardMessage,
    WireguardPeerAttribute,
};
use rtnetlink::{
    Handle,
    packet_core::NLM_F_DUMP,
    packet_route::{
        AddressFamily,
        link::{InfoData, InfoGeneve, InfoIpTunnel, InfoKind, InfoVxlan, LinkAttribute, LinkInfo, LinkMessage},
        neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage},
    },
};

use super::{netlink_socket::NetlinkSocket, routing};
use crate::model::{Tunnel, TunnelProtocol};

pub fn of_link(link: &LinkMessage) -> Option<Tunnel> {
    let infos = link.attributes.iter().find_map(|attribute| match attribute {
        LinkAttribute::LinkInfo(infos) => Some(infos),
        _ => None,
    })?;
    let protocol = infos.iter().find_map(|info| match info {
        LinkInfo::Kind(InfoKind::Vxlan) => Some(TunnelProtocol::Vxlan),
        LinkInfo::Kind(InfoKind::Geneve) => Some(TunnelProtocol::Geneve),
        LinkInfo::Kind(InfoKind::IpIp) => Some(TunnelProtocol::Ipip),
        LinkInfo::Kind(InfoKind::Wireguard) => Some(TunnelProtocol::WireGuard),
        _ => None,
    })?;
    let (mut port, mut remote) = (None, None::<IpAddr>);
    for info in infos {
        match info {
            LinkInfo::Data(InfoData::Vxlan(settings)) => settings.iter().for_each(|setting| match *setting {
                InfoVxlan::Port(number) => port = Some(number),
                InfoVxlan::Group(ip) => remote = Some(ip.into()),
                InfoVxlan::Group6(ip) => remote = Some(ip.into()),
                _ => {}
            }),
            LinkInfo::Data(InfoData::Geneve(settings)) => settings.iter().for_each(|setting| match *setting {
                InfoGeneve::Port(number) => port = Some(number),
                InfoGeneve::Remote(ip) => remote = Some(ip.into()),
                InfoGeneve::Remote6(ip) => remote = Some(ip.into()),
                _ => {}
            }),
            LinkInfo::Data(InfoData::IpTunnel(settings)) => {
                remote = settings.iter().find_map(|it| if let InfoIpTunnel::Remote(ip) = it { Some(*ip) } else { None })
            }
            _ => {}
        }
    }
    Some(Tunnel { protocol, port, remote: remote.filter(|ip| !ip.is_unspecified() && !ip.is_multicast()) })
}

pub async fn far_node(
    handle: &Handle,
    generic: Option<&NetlinkSocket>,
    device: u32,
    next_hop: IpAddr,
    to: IpAddr,
) -> Option<Tunnel> {
    let tunnel = of_link(&routing::links(handle).match_index(device).execute().next().await?.ok()?)?;
    match tunnel.protocol {
        TunnelProtocol::Vxlan => forwarding_entry(handle, device, next_hop, tunnel).await,
        // With no remote of its own, as Calico's tunl0, it sends to the route's gateway.
        TunnelProtocol::Ipip => Some(Tunnel { remote: tunnel.remote.or(Some(next_hop)), ..tunnel }),
        TunnelProtocol::WireGuard => wireguard_peer(&wireguard_device(generic?, device)?, to, tunnel),
        TunnelProtocol::Geneve => None,
    }
}

/// The next hop's hardware address picks the node.
async fn forwarding_entry(handle: &Handle, device: u32, next_hop: IpAddr, mut tunnel: Tunnel) -> Option<Tunnel> {
    let neighbour = routing::neighbour(handle, device, next_hop).await?;
    let mut request = NeighbourMessage::default();
    (request.header.family, request.header.ifindex) = (AddressFamily::Bridge, device);
    request.header.flags = NeighbourFlags::Own;
    request
        .attributes
        .extend(neighbour.attributes.into_iter().find(|it| matches!(it, NeighbourAttribute::LinkLayerAddress(_))));
    for attribute in routing::get_neighbour(handle, request).await?.attributes {
        match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(ip)) => tunnel.remote = Some(ip.into()),
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)) => tunnel.remote = Some(ip.into()),
            NeighbourAttribute::Destination(NeighbourAddress::Other(bytes)) => {
                let v4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
                tunnel.remote = v4.or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok();
            }
            NeighbourAttribute::Port(port) => tunnel.port = Some(port),
            _ => {}
        }
    }
    Some(tunnel)
}

/// The kernel's answer holds the device's keys, which go no further than this file.
fn wireguard_device(generic: &NetlinkSocket, device: u32) -> Option<Vec<WireguardAttribute>> {
    let name = vec![GenlCtrlAttrs::FamilyName("wireguard".into())];
    let mut request = GenlMessage::from_payload(GenlCtrl { cmd: GenlCtrlCmd::GetFamily, nlas: name });
    request.finalize();
    let family = generic.ask(request, 0).ok()?.pop()?.payload.nlas;
    let id = family.iter().find_map(|it| if let GenlCtrlAttrs::FamilyId(id) = it { Some(*id) } else { None })?;
    let attributes = vec![WireguardAttribute::IfIndex(device)];
    let mut request = GenlMessage::from_payload(WireguardMessage { cmd: WireguardCmd::GetDevice, attributes });
    request.set_resolved_family_id(id);
    request.finalize();
    Some(generic.ask(request, NLM_F_DUMP).ok()?.into_iter().flat_map(|part| part.payload.attributes).collect())
}

pub fn wireguard_port(generic: &NetlinkSocket, device: u32) -> Option<u16> {
    let port = |it| if let WireguardAttribute::ListenPort(port) = it { Some(port) } else { None };
    wireguard_device(generic, device)?.into_iter().find_map(port)
}

/// The peer whose allowed addresses cover `to` most narrowly.
fn wireguard_peer(device: &[WireguardAttribute], to: IpAddr, tunnel: Tunnel) -> Option<Tunnel> {
    let range = |WireguardAllowedIp(parts): &WireguardAllowedIp| {
        let ip = parts.iter().find_map(|it| if let WireguardAllowedIpAttr::IpAddr(ip) = it { Some(*ip) } else { None });
        let length = parts.iter().find_map(|it| if let WireguardAllowedIpAttr::Cidr(n) = it { Some(*n) } else { None });
        IpNet::new(ip?, length?).ok()
    };
    let (mut endpoint, mut key, mut candidates) = (None, None, Vec::new());
    let peers =
        device.iter().filter_map(|it| if let WireguardAttribute::Peers(peers) = it { Some(peers) } else { None });
    for attribute in peers.flatten().flat_map(|peer| &peer.0) {
        match attribute {
            // A peer with many addresses goes on in the next message, under the same key.
            WireguardPeerAttribute::PublicKey(own) if key.replace(own) != Some(own) => endpoint = None,
            WireguardPeerAttribute::Endpoint(address) => endpoint = Some(*address),
            WireguardPeerAttribute::AllowedIps(all) => {
                let covering = all.iter().filter_map(range).filter(|range| range.contains(&to));
                candidates.extend(covering.map(|range| (range.prefix_len(), endpoint)));
            }
            _ => {}
        }
    }
    let endpoint = candidates.into_iter().max()?.1?;
    Some(Tunnel { remote: Some(endpoint.ip()), port: Some(endpoint.port()), ..tunnel })
}
