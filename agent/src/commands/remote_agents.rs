//! The agents of several masters, and the cluster's monitors, for `status` and `incidents`.

use anyhow::{Context, Result, anyhow};
use futures_util::future::join_all;
use tokio::runtime::Runtime;

use super::flags::ClusterAccess;
use crate::{
    model::{ClusterFlags, Master, Status},
    observe::{agents::AgentAddress, cluster::masters},
    report::terminal,
    state::journal::{self, Line},
};

pub struct RemoteAgents {
    runtime: Runtime,
    addresses: Vec<AgentAddress>,
    /// The reader's own. Those of an agent name files and contexts of its host.
    pub cluster_flags: ClusterFlags,
}

impl RemoteAgents {
    /// Those that are `named`, and those that a `cluster` lists.
    pub fn find(named: &[String], cluster: Option<&ClusterAccess>) -> Result<Self> {
        let runtime = super::runtime(16)?;
        let mut addresses = named.iter().map(|url| AgentAddress::parse(url)).collect::<Result<Vec<_>>>()?;
        let listed = async |cluster: &ClusterAccess| {
            let credentials = cluster.credentials().context("there is no kubeconfig")?;
            masters::agents(credentials.client().await?, cluster.namespace.as_deref()).await
        };
        match cluster.map(|cluster| runtime.block_on(listed(cluster))) {
            Some(Ok(found)) => {
                addresses.iter_mut().for_each(|address| address.key = found[0].key.clone());
                addresses.extend(found);
            }
            Some(Err(why)) if addresses.is_empty() => {
                return Err(anyhow!("cannot find the masters: {why:#}. Name their agents with --agent"));
            }
            Some(Err(why)) => terminal::warn(&format!("cannot find more masters: {why:#}")),
            None => {}
        }
        let mut seen = std::collections::BTreeSet::new();
        addresses.retain(|address| seen.insert(address.url()));
        let cluster_flags = cluster.and_then(ClusterAccess::credentials).map(|it| it.cluster_flags());
        Ok(Self { runtime, addresses, cluster_flags: cluster_flags.unwrap_or_default() })
    }

    pub fn ask(&mut self) -> Vec<Master> {
        let masters = self.runtime.block_on(join_all(self.addresses.iter_mut().map(AgentAddress::ask)));
        let for_this_reader = |status: Box<Status>| status.for_a_reader_with(&self.cluster_flags);
        let masters = masters.into_iter().map(|master| Master { status: master.status.map(for_this_reader), ..master });
        let answers = std::mem::take(&mut self.addresses).into_iter().zip(masters);
        let (addresses, masters) =
            answers.filter(|(address, master)| !address.is_a_guess || master.overview.is_ok()).unzip();
        self.addresses = addresses;
        masters
    }

    /// The next events of the agent with this index in the last answer of [`Self::ask`]. Empty when there are no more.
    pub fn events_after(&self, index: usize, seq: u64) -> Result<Vec<Line>, String> {
        let page = self.runtime.block_on(self.addresses[index].events_after(seq))?;
        Ok(journal::lines(&page[..]).filter(|line| line.seq > seq).collect())
    }
}
