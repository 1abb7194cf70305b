//! The BPF programs, turned on this process itself. They see drops and translation, which its socket does not.

use std::net::SocketAddr;

use anyhow::Result;

use crate::{
    model::{Coverage, Filter, Flow, Phase, Pid},
    observe::{
        bpf::{self, Bpf, BpfOptions, Report},
        network::Networks,
    },
};

pub struct OwnFlow {
    pub bpf: Bpf,
    pid: Pid,
}

impl OwnFlow {
    pub async fn watch(networks: &mut Networks) -> Result<Self> {
        bpf::check_host()?;
        let options =
            BpfOptions { names: &[], home: networks.home, flows: 256, oldest_kernel: false, log: false, calls: false };
        let ((mut bpf, _), pid) = (Bpf::attach(&options)?, Pid(std::process::id()));
        bpf.cover(pid);
        bpf.outer_drops.watch(&networks.tunnel_ports().await)?;
        Ok(Self { bpf, pid })
    }

    pub fn expect(&mut self, to: SocketAddr) {
        let processes = [(self.pid, Coverage::Listed)].into();
        self.bpf.watch(Filter { processes, addresses: [to].into(), ..Filter::default() });
    }

    /// The connection as it is now, or as it ended.
    pub fn latest(&mut self) -> Option<Flow> {
        let reports = std::iter::from_fn(|| self.bpf.next_report());
        let reported =
            Vec::from_iter(reports.filter_map(|it| if let Report::Flow(flow) = it { Some(flow) } else { None }));
        let sampled = self.bpf.flow_keys().ok()?.into_iter().filter_map(|(socket, _)| self.bpf.sample(socket).ok()?);
        reported
            .into_iter()
            .chain(sampled)
            .rfind(|flow| !matches!(flow.phase, Phase::ClosePending | Phase::CloseAcknowledged))
    }
}
