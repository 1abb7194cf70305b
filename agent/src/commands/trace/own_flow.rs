//! The probes, turned on this process itself. They see drops and translation, which its socket does not.

use std::net::SocketAddr;

use anyhow::Result;

use crate::{
    model::{Coverage, Filter, Flow, Phase, Pid},
    observe::{
        network::Networks,
        probes::{self, ProbeOptions, Probes, Report},
        processes::{ChosenBy, ProcessSelector},
    },
};

pub struct OwnFlow {
    pub probes: Probes,
    pid: Pid,
}

impl OwnFlow {
    pub async fn watch(networks: &mut Networks) -> Result<Self> {
        probes::check_host()?;
        let options = ProbeOptions { names: &[], flows: 256, oldest_kernel: false, log: false, calls: false };
        let ((mut probes, _), pid) = (Probes::attach(&options)?, Pid(std::process::id()));
        probes.cover(&ProcessSelector::new(Vec::new(), None)?.identify(pid, ChosenBy::Pid, networks.home)?);
        probes.outer_drops.watch(&networks.tunnel_ports().await)?;
        Ok(Self { probes, pid })
    }

    pub fn expect(&mut self, to: SocketAddr) {
        let processes = [(self.pid, Coverage::Listed)].into();
        self.probes.watch(Filter { processes, addresses: [to].into(), ..Filter::default() });
    }

    /// The connection as it is now, or as it ended.
    pub fn latest(&mut self) -> Option<Flow> {
        let reports = std::iter::from_fn(|| self.probes.next_report());
        let reported =
            Vec::from_iter(reports.filter_map(|it| if let Report::Flow(flow) = it { Some(flow) } else { None }));
        let sampled = self.probes.flow_keys().ok()?.into_iter().filter_map(|key| self.probes.sample(key).ok()?);
        reported
            .into_iter()
            .chain(sampled)
            .rfind(|flow| !matches!(flow.phase, Phase::ClosePending | Phase::CloseAcknowledged))
    }
}
