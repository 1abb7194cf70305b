//! The XDP and tc programs on devices.

use rtnetlink::{
    packet_core::NLM_F_DUMP,
    packet_route::{
        RouteNetlinkMessage as Rt,
        link::{LinkAttribute, LinkMessage, LinkXdp},
        tc::{TcAttribute, TcFilterBpfOption, TcHandle, TcMessage, TcOption},
    },
    sys::protocols::NETLINK_ROUTE,
};

use crate::{
    model::{DeviceHook, DeviceProgram},
    observe::{bpf::tcx_programs, network::netlink_socket::NetlinkSocket},
};

const MOST_PROGRAMS: usize = 16;

pub fn programs(devices: &[String]) -> Vec<DeviceProgram> {
    let Ok(netlink) = NetlinkSocket::open(NETLINK_ROUTE) else { return Vec::new() };
    let mut all =
        Vec::from_iter(devices.iter().filter_map(|dev| of_device(&netlink, dev)).flatten().take(MOST_PROGRAMS));
    // That takes CAP_SYS_ADMIN. Without it, the ID must do.
    if all.iter().any(|program| program.name.is_none()) {
        for loaded in aya::programs::loaded_programs().map_while(Result::ok) {
            for program in all.iter_mut().filter(|program| program.id == Some(loaded.id()) && program.name.is_none()) {
                program.name = loaded.name_as_str().filter(|name| !name.is_empty()).map(str::to_owned);
            }
        }
    }
    all
}

fn of_device(netlink: &NetlinkSocket, dev: &str) -> Option<Vec<DeviceProgram>> {
    let mut request = LinkMessage::default();
    request.attributes.push(LinkAttribute::IfName(dev.into()));
    let Rt::NewLink(link) = netlink.ask(Rt::GetLink(request), 0).ok()?.pop()? else { return None };
    let program = |hook, name, id| DeviceProgram { dev: dev.into(), hook, name, id };
    let xdp =
        link.attributes.iter().filter_map(|it| if let LinkAttribute::Xdp(parts) = it { Some(parts) } else { None });
    let xdp = xdp.flatten().filter_map(|it| if let LinkXdp::ProgId(id) = it { Some(*id) } else { None });
    let mut all = Vec::from_iter(xdp.map(|id| program(DeviceHook::Xdp, None, Some(id))));
    for (hook, minor) in [(DeviceHook::TcIngress, TcHandle::MIN_INGRESS), (DeviceHook::TcEgress, TcHandle::MIN_EGRESS)]
    {
        all.extend(tcx_programs(link.header.index, hook).into_iter().map(|id| program(hook, None, Some(id))));
        let mut request = TcMessage::with_index(link.header.index as i32);
        request.header.parent = TcHandle { major: u16::MAX, minor };
        let filters = netlink.ask(Rt::GetTrafficFilter(request), NLM_F_DUMP).unwrap_or_default();
        all.extend(filters.iter().filter_map(filter).map(|(name, id)| program(hook, name, id)));
    }
    all.dedup();
    Some(all)
}

/// A filter's name and its program's ID. `None` for the message that only heads a priority's filters.
fn filter(message: &Rt) -> Option<(Option<String>, Option<u32>)> {
    let Rt::NewTrafficFilter(filter) = message else { return None };
    let options =
        filter.attributes.iter().find_map(|it| if let TcAttribute::Options(all) = it { Some(all) } else { None })?;
    let kind =
        filter.attributes.iter().find_map(|it| if let TcAttribute::Kind(kind) = it { Some(kind) } else { None })?;
    let (mut name, mut id) = (None, None);
    for option in options {
        match option {
            TcOption::Bpf(TcFilterBpfOption::ProgName(own)) => name = Some(own.clone()),
            TcOption::Bpf(TcFilterBpfOption::ProgId(own)) => id = Some(*own),
            _ => {}
        }
    }
    Some((name.or_else(|| id.is_none().then(|| kind.clone())), id))
}
