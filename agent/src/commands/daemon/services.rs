//! The thread for all that waits on others: HTTP, the control socket and the API.

use std::{io, net::TcpListener, os::unix::net::UnixListener, path::PathBuf, sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::sync::{mpsc, oneshot, watch};

use crate::{
    model::{ApiState, CacheFreshness, ClusterView, DossierRequest, Status},
    observe::cluster::{
        self, Credentials,
        dossier::{self, Access, Gathered},
    },
    report::{AskStatus, control::ControlServer, http, publisher::Publisher},
    state::{ClusterCache, journal::Journal},
};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

/// What the services have for the agent's loop.
pub struct ServiceRequests {
    /// Only the latest view matters.
    pub cluster: watch::Receiver<ClusterView>,
    pub status: mpsc::Receiver<oneshot::Sender<Status>>,
    /// The engine asks for a target's dossier only once it has had the last one, so these two stay short.
    pub dossier_requests: mpsc::UnboundedSender<DossierRequest>,
    pub dossiers: mpsc::UnboundedReceiver<Gathered>,
}

pub struct ClusterSource {
    pub credentials: Credentials,
    pub access: Access,
    pub cache: Option<ClusterCache>,
}

pub struct Services {
    pub http_listener: TcpListener,
    pub control_listener: Option<UnixListener>,
    pub reader_key: Option<PathBuf>,
    pub journal: Option<Journal>,
    pub cluster: Option<ClusterSource>,
}

impl Services {
    pub fn start(self, publisher: &Publisher) -> io::Result<ServiceRequests> {
        let remembered =
            |source: &ClusterSource| source.cache.as_ref().and_then(|cache| cache.load().ok()?).unwrap_or_default();
        let first_view = self
            .cluster
            .as_ref()
            .map(|source| ClusterView {
                cluster: remembered(source).into(),
                names: CacheFreshness::Stale,
                api: ApiState::BeingRead,
            })
            .unwrap_or_default();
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
            status: ask,
            recent: publisher.subscribe(),
            journal: self.journal,
            run: fastrand::u64(..1 << 53),
            first_seq: publisher.next_seq(),
        };
        let ((dossier_requests, requested), (gathered, dossiers)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let all = async move || {
            let gathering = async {
                if let Some(ClusterSource { credentials, access, cache }) = self.cluster {
                    tokio::spawn(cluster::follow(credentials.clone(), cache, views.clone()));
                    dossier::serve(credentials, access, requested, gathered).await;
                }
                Ok(())
            };
            let routes =
                http::Routes { agent: control.clone(), reader_key: self.reader_key, used_proofs: Arc::default() };
            let control = async {
                match self.control_listener {
                    Some(listener) => control.serve(listener).await,
                    None => Ok(()),
                }
            };
            tokio::try_join!(http::serve(self.http_listener, routes), control, gathering)
        };
        let runtime = crate::commands::runtime(16)?;
        std::thread::Builder::new()
            .name("services".into())
            .spawn(move || panic!("the servers stopped: {:?}", runtime.block_on(all())))?;
        Ok(ServiceRequests { cluster, status, dossier_requests, dossiers })
    }
}
