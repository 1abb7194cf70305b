//! The watched processes: holding them, reading them in the background, and learning when they end.

mod identity;
mod listener;
mod origin;
mod procfs;

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    ops::RangeBounds,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    task::{Context as TaskContext, Poll},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::{io::unix::AsyncFd, sync::oneshot};

use crate::model::{Netns, OwnWebhook, Pid};

pub use self::{
    identity::{ChosenBy, Depth, Identity, Names, ProcessSelector, Reading, as_the_kernel_keeps},
    origin::Doubt,
};

/// A process whose files take longer than this is watched by its arguments alone.
const WAIT_FOR_FILES: Duration = Duration::from_secs(2);

const WAIT_FOR_NAMES: Duration = Duration::from_secs(20);

type LaterReading = (Pid, Vec<OwnWebhook>);

struct HeldProcess {
    /// Unlike the PID, this never comes to mean another process.
    pidfd: AsyncFd<OwnedFd>,
    identity: Identity,
    is_being_read: bool,
    /// Each thread that reads its files holds a clone.
    readers: Arc<()>,
}

/// Must be used inside a Tokio runtime.
pub struct Processes {
    pub selector: ProcessSelector,
    held: BTreeMap<Pid, HeldProcess>,
    readings: FuturesUnordered<BoxFuture<'static, (Identity, Reading)>>,
    later_readings: FuturesUnordered<BoxFuture<'static, Option<LaterReading>>>,
    /// Each gives an apiserver, and its egress proxy if that was found.
    searches: FuturesUnordered<BoxFuture<'static, (Pid, Option<Pid>)>>,
}

impl Processes {
    pub fn new(selector: ProcessSelector) -> Self {
        Self {
            selector,
            held: BTreeMap::new(),
            readings: FuturesUnordered::new(),
            later_readings: FuturesUnordered::new(),
            searches: FuturesUnordered::new(),
        }
    }

    pub fn hold(&mut self, pid: Pid, chosen_by: ChosenBy, home: Netns) -> Result<Identity> {
        let pidfd = procfs::pidfd_open(pid).with_context(|| format!("there is no process {pid}"))?;
        let identity = self.selector.identify(pid, chosen_by, home)?;
        ensure!(self.held.len() < hookwatch_common::MAX_PROCESSES as usize, "too many processes are watched");
        let pidfd = super::readable(pidfd)?;
        self.held.insert(
            pid,
            HeldProcess { pidfd, identity: identity.clone(), is_being_read: false, readers: Arc::default() },
        );
        Ok(identity)
    }

    /// Reads a held process's configuration on a thread of its own. [`Self::poll_reading`] gives it.
    pub fn start_reading(&mut self, pid: Pid) {
        let Some(held) = self.held.get_mut(&pid) else { return };
        held.is_being_read = true;
        let ((first, mut without_files), identity, own) =
            (oneshot::channel(), held.identity.clone(), held.identity.clone());
        let with_files = self.in_background(pid, move || {
            if let Err(doubt) = own.check_executable() {
                return Reading::NoServer(Some(doubt));
            }
            let _ = first.send(own.read(Depth::Arguments));
            own.read(Depth::Files)
        });
        let reading = async move {
            let mut process = match tokio::time::timeout(WAIT_FOR_FILES, with_files).await {
                Ok(Some(Reading::Apiserver(process))) => process,
                Ok(Some(doubted @ Reading::NoServer(Some(_)))) => return (identity, doubted),
                _ => return (identity, without_files.try_recv().unwrap_or(Reading::Ended)),
            };
            resolve_names(&mut process.profile.own_webhooks, WAIT_FOR_FILES).await;
            (identity, Reading::Apiserver(process))
        };
        self.readings.push(reading.boxed());
    }

    /// Reads a held process's files again, since the apiserver reloads some, and names move.
    /// [`Self::poll_own_webhooks`] gives what they say.
    pub fn start_reading_again(&mut self, pid: Pid) {
        // A reading that hangs is not joined by another each time.
        let idle = self.held.get(&pid).filter(|held| Arc::strong_count(&held.readers) == 1);
        let Some(identity) = idle.map(|held| held.identity.clone()) else { return };
        let reading =
            tokio::time::timeout(WAIT_FOR_FILES, self.in_background(pid, move || identity.read(Depth::Files)));
        let resolved = async move {
            let Ok(Some(Reading::Apiserver(mut process))) = reading.await else { return None };
            resolve_names(&mut process.profile.own_webhooks, WAIT_FOR_NAMES).await;
            Some((pid, process.profile.own_webhooks))
        };
        self.later_readings.push(resolved.boxed());
    }

    pub fn poll_own_webhooks(&mut self, context: &mut TaskContext) -> Poll<(Pid, Vec<OwnWebhook>)> {
        while let Poll::Ready(Some(reading)) = self.later_readings.poll_next_unpin(context) {
            if let Some(found) = reading {
                return Poll::Ready(found);
            }
        }
        Poll::Pending
    }

    /// Runs work that reads a held process's files, and so may never end, on a thread of its own.
    pub fn in_background<T: Send + 'static>(
        &mut self,
        pid: Pid,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> BoxFuture<'static, Option<T>> {
        let (result, receiver) = oneshot::channel();
        if let Some(held) = self.held.get(&pid) {
            let reader = held.readers.clone();
            let _ =
                std::thread::Builder::new().name("reader".into()).spawn(move || drop((result.send(work()), reader)));
        }
        receiver.map(Result::ok).boxed()
    }

    /// A process that turns out to be no apiserver is no longer held.
    pub fn poll_reading(&mut self, context: &mut TaskContext) -> Poll<(Identity, Reading)> {
        let Poll::Ready(Some((identity, reading))) = self.readings.poll_next_unpin(context) else {
            return Poll::Pending;
        };
        if matches!(reading, Reading::Apiserver(_)) {
            self.held.entry(identity.pid).and_modify(|held| held.is_being_read = false);
        } else {
            self.held.remove(&identity.pid);
        }
        Poll::Ready((identity, reading))
    }

    /// Looks for the process that listens at an address. [`Self::poll_proxy`] gives it.
    pub fn start_finding_proxy(&mut self, apiserver: Pid, address: SocketAddr) {
        let search = self.in_background(apiserver, move || listener::proxy_at(address, apiserver));
        let search = tokio::time::timeout(WAIT_FOR_FILES, search);
        self.searches.push(search.map(move |found| (apiserver, found.ok().flatten().flatten())).boxed());
    }

    pub fn poll_proxy(&mut self, context: &mut TaskContext) -> Poll<(Pid, Option<Pid>)> {
        if let Poll::Ready(Some(found)) = self.searches.poll_next_unpin(context) {
            Poll::Ready(found)
        } else {
            Poll::Pending
        }
    }

    pub fn is_finding_proxy(&self) -> bool {
        !self.searches.is_empty()
    }

    pub fn release(&mut self, pid: Pid) {
        self.held.remove(&pid);
    }

    pub fn is_reading(&self) -> bool {
        !self.readings.is_empty()
    }

    pub fn holds(&self, pid: Pid) -> bool {
        self.held.contains_key(&pid)
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub fn uses(&self, netns: Netns) -> bool {
        self.held.values().any(|held| held.identity.netns == netns)
    }

    /// Ready when [`Self::reap`] has something.
    pub fn poll_exit(&self, context: &mut TaskContext) -> Poll<()> {
        let has_ended = |held: &HeldProcess| !held.is_being_read && held.pidfd.poll_read_ready(context).is_ready();
        if self.held.values().any(has_ended) { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Lets go of those among `pids` that have ended, and have been read.
    pub fn reap(&mut self, pids: impl RangeBounds<Pid>) -> Vec<Pid> {
        let has_ended = |held: &HeldProcess| {
            poll(&mut [PollFd::new(held.pidfd.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
        };
        self.held.extract_if(pids, |_, held| !held.is_being_read && has_ended(held)).map(|(pid, _)| pid).collect()
    }
}

/// Those that are not resolved in time keep no addresses.
async fn resolve_names(webhooks: &mut [OwnWebhook], patience: Duration) {
    let resolving =
        webhooks.iter_mut().map(async |own| own.addresses = super::dns::resolve(&own.webhook.server.host()).await);
    let _ = tokio::time::timeout(patience, futures_util::future::join_all(resolving)).await;
}
