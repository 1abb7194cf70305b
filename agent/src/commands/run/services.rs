//! The thread for all that waits on others: HTTP, the control socket and the API.

use std::{io, net::TcpListener, os::unix::net::UnixListener, sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::sync::{mpsc, oneshot, watch};

use crate::{
    model::{CacheFreshness, Cluster, Status},
    observe::cluster::{self, Credentials},
    report::{AskStatus, control::ControlServer, http, publisher::Publisher},
    state::{ClusterCache, journal::Journal},
};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

/// What the services have for the agent's loop.
pub struct ServiceRequests {
    /// Only the latest view matters.
    pub cluster: watch::Receiver<(Cluster, CacheFreshness)>,
    pub status: mpsc::Receiver<oneshot::Sender<Status>>,
}

pub struct ClusterSource {
    pub credentials: Credentials,
    pub cache: Option<ClusterCache>,
}

pub struct Services {
    pub http_listener: TcpListener,
    pub control_listener: UnixListener,
    pub journal: Option<Journal>,
    pub cluster: Option<ClusterSource>,
}

impl Services {
    pub fn start(self, publisher: &Publisher) -> io::Result<ServiceRequests> {
        let remembered =
            |source: &ClusterSource| source.cache.as_ref().and_then(|cache| cache.load().ok()?).unwrap_or_default();
        let first_view =
            self.cluster.as_ref().map(|source| (remembered(source), CacheFreshness::Stale)).unwrap_or_default();
        let ((views, cluster), (askers, status)) = (watch::channel(first_view), mpsc::channel(128));
        let ask: AskStatus = Arc::new(move || {
            let ((asker, answer), askers) = (oneshot::channel(), askers.clone());
            let asking = async move {
                askers.send(asker).await.ok()?;
                answer.await.ok()
            };
            tokio::time::timeout(ANSWER_TIMEOUT, asking).map(|answer| answer.ok()?).boxed()
        });
        let control = ControlServer {
            status: ask.clone(),
            recent: publisher.subscribe(),
            journal: self.journal,
            run: fastrand::u64(..1 << 53),
            first_seq: publisher.next_seq(),
        };
        let all = async move {
            if let Some(ClusterSource { credentials, cache }) = self.cluster {
                let (first, views) = (views.borrow().0.clone(), views.clone());
                tokio::spawn(cluster::follow(credentials, first, cache, move |view, names| {
                    _ = views.send_replace((view, names))
                }));
            }
            tokio::try_join!(http::serve(self.http_listener, ask), control.serve(self.control_listener))
        };
        let runtime = crate::commands::runtime(16)?;
        std::thread::Builder::new()
            .name("services".into())
            .spawn(move || panic!("the servers stopped: {:?}", runtime.block_on(all)))?;
        Ok(ServiceRequests { cluster, status })
    }
}
