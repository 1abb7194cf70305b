//! The thread for all that waits on others: HTTP, the control socket and the API.

use std::{
    io,
    net::TcpListener,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixListener,
    },
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use futures_util::FutureExt;
use nix::sys::eventfd::{EfdFlags, EventFd};
use tokio::sync::oneshot;

use crate::{
    model::{Cluster, Names, Status},
    observe::cluster::{self, Credentials, cache::Cache},
    report::{AskStatus, control, feed::Feed, http, journal::Journal},
};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

/// What the services have for the agent's loop.
#[derive(Default)]
pub struct Mail {
    /// Only the latest view matters.
    pub cluster: Option<(Cluster, Names)>,
    pub askers: Vec<oneshot::Sender<Status>>,
}

pub struct Inbox {
    mail: Mutex<Mail>,
    bell: EventFd,
}

impl Inbox {
    fn post(&self, write: impl FnOnce(&mut Mail)) {
        write(&mut self.mail.lock().unwrap_or_else(PoisonError::into_inner));
        let _ = self.bell.write(1);
    }

    /// Readable when there is mail.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    pub fn take(&self) -> Mail {
        let _ = self.bell.read();
        std::mem::take(&mut self.mail.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

pub struct Services {
    pub http_listener: TcpListener,
    pub control_listener: UnixListener,
    pub journal: Option<Journal>,
    /// The credentials, the view to start from, and where to keep it.
    pub cluster: Option<(Credentials, Cluster, Option<Cache>)>,
}

impl Services {
    pub fn start(self, runtime: tokio::runtime::Runtime, feed: &Feed) -> io::Result<Arc<Inbox>> {
        let inbox = Arc::new(Inbox {
            mail: Mutex::default(),
            bell: EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?,
        });
        let (for_status, for_cluster) = (inbox.clone(), inbox.clone());
        let status: AskStatus = Arc::new(move || {
            let (asker, answer) = oneshot::channel();
            for_status.post(|mail| {
                mail.askers.retain(|waiting| !waiting.is_closed());
                mail.askers.push(asker);
            });
            async { tokio::time::timeout(ANSWER_TIMEOUT, answer).await.ok()?.ok() }.boxed()
        });
        let control = control::Server {
            status: status.clone(),
            recent: feed.subscribe(),
            journal: self.journal,
            run: fastrand::u64(..1 << 53),
            first_seq: feed.next_seq(),
        };
        let all = async move {
            if let Some((credentials, cluster, cache)) = self.cluster {
                tokio::spawn(cluster::follow(credentials, cluster, cache, move |cluster, names| {
                    for_cluster.post(|mail| mail.cluster = Some((cluster, names)))
                }));
            }
            tokio::try_join!(http::serve(self.http_listener, status), control.serve(self.control_listener))
        };
        std::thread::Builder::new()
            .name("services".into())
            .spawn(move || panic!("the servers stopped: {:?}", runtime.block_on(all)))?;
        Ok(inbox)
    }
}
