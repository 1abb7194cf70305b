//! What Linux can tell `check` and `trace`.

use std::{cell::RefCell, net::SocketAddr, time::Duration};

use anyhow::Result;
use tokio::sync::Mutex;

use super::{Search, own_flow::OwnFlow};
use crate::{
    commands::flags::Selection,
    model::{Answer, Flow, Netns, Process, Query},
    observe::{
        cluster::Caller,
        network::{self, Networks},
        processes::{ChosenBy, Depth, Identity, Reading},
        syn_probe,
    },
};

const WAIT_FOR_PROBE: Duration = Duration::from_millis(500);

pub struct System {
    pub netns: Netns,
    networks: Mutex<Networks>,
    own_flow: RefCell<Option<OwnFlow>>,
}

impl System {
    pub fn open() -> Result<Self> {
        let networks = Networks::new()?;
        Ok(Self { netns: networks.home, networks: networks.into(), own_flow: RefCell::default() })
    }

    /// Turns the BPF programs on this process, which must then dial one address at a time.
    pub async fn see_own_drops(&mut self) -> Result<()> {
        *self.own_flow.get_mut() = Some(OwnFlow::watch(self.networks.get_mut()).await?);
        Ok(())
    }

    pub async fn answer(&self, query: Query) -> Answer {
        match query {
            Query::Kernel(netns, query) => self.networks.lock().await.answer(netns, query).await,
            Query::OuterDrop(netns, node) => {
                self.own_flow.borrow().as_ref().map_or(Answer::Unavailable, |own| own.bpf.outer_drop(netns, node))
            }
            Query::Probe(_, request) => {
                let mut answer = Answer::Unavailable;
                syn_probe::probe(&request, WAIT_FOR_PROBE, |report| answer = Answer::Probed(report.into()));
                answer
            }
        }
    }

    /// Also returns the connection as the BPF programs saw it, if they are attached.
    pub async fn watch<T>(&self, address: SocketAddr, dialling: impl Future<Output = T>) -> (T, Option<Flow>) {
        self.own_flow.borrow_mut().iter_mut().for_each(|own| own.expect(address));
        let dialled = dialling.await;
        (dialled, self.own_flow.borrow_mut().as_mut().and_then(OwnFlow::latest))
    }
}

/// Also moves to its network namespace, so this must be the only thread.
pub fn find_apiserver(selection: &Selection, search: Search) -> Result<Option<Process>> {
    let (selector, home) = (selection.selector()?, network::netns_of("self")?);
    let read = |identity: Identity| {
        identity.check_executable().ok()?;
        if let Reading::Apiserver(process) = identity.read(Depth::Files) { Some(process) } else { None }
    };
    let chosen = selection.pids().map(|pid| selector.identify(pid, ChosenBy::Pid, home)).collect::<Result<Vec<_>>>()?;
    let process = chosen.into_iter().find_map(read).or_else(|| {
        let candidates = selector.candidates().into_iter().filter(|_| search == Search::ByName);
        let mut found: Vec<_> =
            candidates.filter_map(|pid| read(selector.identify(pid, ChosenBy::Name, home).ok()?)).collect();
        // One in another namespace may serve another cluster, so it counts only if nothing else is given.
        let is_the_only_lead = found.len() == 1
            && selection.cidr.is_empty()
            && selection.api.credentials(Caller::Person { context: None }).is_none();
        found.retain(|process| process.netns == home || is_the_only_lead);
        found.into_iter().next()
    });
    if let Some(process) = process.as_ref().filter(|process| process.netns != home) {
        network::enter(process.pid)?;
    }
    Ok(process)
}
