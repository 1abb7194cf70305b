//! Webhooks and their Services, from the API. Read-only, and never in the way of a verdict.

pub mod apiservers;
pub mod configurations;
mod connector;
mod credentials;
pub mod dossier;
mod groups;
pub mod host_account;
pub mod masters;
pub mod metrics;
mod object_metadata;
mod object_status;
pub mod objects;
mod pace;
mod port_forward;
mod reader;
pub mod relay;
pub mod relay_reply;
mod relay_request;
mod session;
mod sources;
pub mod test_calls;
mod wanted;
mod watching;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
pub use connector::Connector;
pub use credentials::{Caller, Credentials};
use reader::BackOff;
use tokio::sync::watch;

use self::{session::Session, sources::Extent};
use crate::{
    model::{ApiState, CacheFreshness, Cluster, ClusterView, ServiceName},
    state::ClusterCache,
};

/// A rollout changes endpoints many times a second.
const COALESCE: Duration = Duration::from_millis(25);

/// Publishes each new view, for ever. The first is the one that was remembered.
pub async fn follow(credentials: Credentials, cache: Option<ClusterCache>, views: watch::Sender<ClusterView>) {
    let mut cluster = views.borrow().cluster.clone();
    tokio::spawn(keep_saved(cache, views.subscribe()));
    let (mut back_off, mut has_complained) = (BackOff::new(), false);
    loop {
        let why = match credentials.client().await.map(|client| Session::new(client, Extent::Watch)) {
            Err(error) => format!("{error:#}"),
            Ok(mut session) => loop {
                if let Err(why) = session.update(&mut cluster).await {
                    break why;
                }
                has_complained &= session.names() != CacheFreshness::Current;
                if views.send_if_modified(|view| refresh(view, &mut cluster, &session)) {
                    tokio::time::sleep(COALESCE).await;
                }
            },
        };
        if !std::mem::replace(&mut has_complained, true) {
            tracing::warn!("the API is unavailable, so Services and pods are named from the cache: {why}");
        }
        views.send_if_modified(|view| {
            view.names = CacheFreshness::Stale;
            !matches!(std::mem::replace(&mut view.api, ApiState::Unavailable(why)), ApiState::Unavailable(_))
        });
        back_off.wait(Duration::ZERO).await;
    }
}

/// Says whether anything has changed.
fn refresh(view: &mut ClusterView, cluster: &mut Arc<Cluster>, session: &Session) -> bool {
    let api = if session.settled() { ApiState::Read { forbidden: session.forbidden() } } else { ApiState::BeingRead };
    let is_another_cluster = view.cluster != *cluster;
    if is_another_cluster {
        view.cluster = cluster.clone();
    } else {
        *cluster = view.cluster.clone();
    }
    let has_changed = is_another_cluster || view.names != session.names() || view.api != api;
    (view.names, view.api) = (session.names(), api);
    has_changed
}

/// The disk may be slow, and a large view takes time to write, so saving skips to the latest.
async fn keep_saved(cache: Option<ClusterCache>, mut views: watch::Receiver<ClusterView>) {
    const LONGEST_PAUSE: Duration = Duration::from_secs(5);
    let (Some(cache), mut failing) = (cache, false) else { return };
    let mut latest = Arc::downgrade(&views.borrow().cluster);
    while failing || views.changed().await.is_ok() {
        let (cache, cluster, began) = (cache.clone(), views.borrow_and_update().cluster.clone(), Instant::now());
        if std::mem::replace(&mut latest, Arc::downgrade(&cluster)).ptr_eq(&latest) && cache.path.exists() && !failing {
            continue;
        }
        let Ok(saved) = tokio::task::spawn_blocking(move || cache.save(&cluster)).await else { return };
        if let (false, Err(error)) = (std::mem::replace(&mut failing, saved.is_err()), saved) {
            tracing::warn!(
                "cannot save the cluster cache, so after a restart with the API down no Service or pod will be named: {error}"
            );
        }
        tokio::time::sleep(if failing { LONGEST_PAUSE } else { (began.elapsed() * 20).min(LONGEST_PAUSE) }).await;
    }
}

/// The cluster as it is now, and what the credentials may not do, such as `list pods`.
/// `also` is read whether or not a webhook names it.
pub async fn snapshot(client: kube::Client, also: Option<ServiceName>) -> Result<(Cluster, Vec<String>)> {
    let (mut session, mut cluster) = (Session::new(client, Extent::ListOnce), Arc::default());
    session.also = also;
    loop {
        let update = tokio::time::timeout(Duration::from_secs(30), session.update(&mut cluster)).await;
        update.unwrap_or_else(|_| Err("it does not answer".into())).map_err(|why| anyhow!(why))?;
        if session.settled() {
            return Ok((Arc::unwrap_or_clone(cluster), session.forbidden()));
        }
    }
}

/// For how long to leave the API alone. `None` unless it has answered 429.
fn retry_after(status: http::StatusCode, headers: &http::HeaderMap) -> Option<Duration> {
    let asked = headers.get(http::header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    (status == http::StatusCode::TOO_MANY_REQUESTS).then(|| Duration::from_secs(asked.unwrap_or(1)))
}
