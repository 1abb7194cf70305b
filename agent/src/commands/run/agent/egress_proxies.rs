//! The process that dials the pods for an apiserver, as RKE2's server does. It is watched too.

use std::net::SocketAddr;

use super::Agent;
use crate::{
    diagnose::Input,
    model::{Egress, Pid, Process},
    observe::processes::ChosenBy,
};

pub(super) struct EgressProxy {
    address: SocketAddr,
    /// `None` while nothing is known to listen there.
    pid: Option<Pid>,
}

impl Agent {
    pub(super) fn note_proxy_of(&mut self, apiserver: &Process) {
        if let Egress::Proxy(address) = apiserver.profile.egress {
            self.egress_proxies.insert(apiserver.pid, EgressProxy { address, pid: None });
            self.sources.processes.start_finding_proxy(apiserver.pid, address);
            self.rescan_soon();
        }
    }

    /// Says whether any is missing.
    pub(super) fn seek_missing_proxies(&mut self) -> bool {
        let missing = Vec::from_iter(self.egress_proxies.iter().filter(|(_, proxy)| proxy.pid.is_none()));
        for (apiserver, proxy) in &missing {
            self.sources.processes.start_finding_proxy(**apiserver, proxy.address);
        }
        !missing.is_empty()
    }

    pub(super) fn proxy_sought(&mut self, apiserver: Pid, found: Option<Pid>) {
        let processes = &mut self.sources.processes;
        if let Some(proxy) = self.egress_proxies.get_mut(&apiserver)
            && let Some(pid) = found.filter(|pid| !processes.holds(*pid))
            && processes.hold(pid, ChosenBy::Pid, self.sources.networks.home).is_ok()
        {
            proxy.pid = Some(pid);
            self.sources.bpf.cover(pid);
            self.give(Input::ProxyFound { proxy: pid, apiserver });
        }
    }

    /// For any process that is no longer watched: an apiserver, a proxy or neither.
    pub(super) fn forget_proxy(&mut self, pid: Pid) {
        self.egress_proxies.values_mut().for_each(|proxy| _ = proxy.pid.take_if(|own| *own == pid));
        if let Some(EgressProxy { pid: Some(proxy), .. }) = self.egress_proxies.remove(&pid) {
            self.sources.processes.release(proxy);
            self.sources.bpf.forget(proxy);
        }
    }
}
