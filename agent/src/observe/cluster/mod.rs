//! Webhooks and their Services, from the API. Read-only, and never in the way of a verdict.

mod credentials;
pub mod masters;
pub mod metrics;
mod object_metadata;
mod object_status;
pub mod objects;
pub mod relay;
mod relay_reply;
mod session;
mod sources;

use std::time::Duration;

use anyhow::{Result, anyhow};
pub use credentials::{Caller, Credentials};

use self::{session::Session, sources::Extent};
use crate::{
    model::{CacheFreshness, Cluster, ServiceName},
    state::ClusterCache,
};

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_secs(30);
/// A rollout changes endpoints many times a second.
const COALESCE: Duration = Duration::from_millis(25);

/// Publishes each new view, for ever.
pub async fn follow(
    credentials: Credentials,
    mut cluster: Cluster,
    cache: Option<ClusterCache>,
    publish: impl Fn(Cluster, CacheFreshness),
) {
    let (mut published, mut pause, mut complained) = ((cluster.clone(), CacheFreshness::Stale), FIRST_RETRY, false);
    let (to_save, saving) = tokio::sync::watch::channel(cluster.clone());
    tokio::spawn(keep_saved(cache, saving));
    loop {
        let began = tokio::time::Instant::now();
        let why = match credentials.client().await.map(|client| Session::new(client, Extent::Watch)) {
            Err(error) => format!("{error:#}"),
            Ok(mut session) => loop {
                if let Err(why) = session.update(&mut cluster).await {
                    break why;
                }
                if (&cluster, session.names()) != (&published.0, published.1) {
                    published = (cluster.clone(), session.names());
                    publish(cluster.clone(), session.names());
                    to_save.send_replace(cluster.clone());
                    complained &= session.names() != CacheFreshness::Current;
                    tokio::time::sleep(COALESCE).await;
                }
            },
        };
        if !std::mem::replace(&mut complained, true) {
            tracing::warn!("the API is unavailable, so names come from the last view: {why}");
        }
        if std::mem::replace(&mut published.1, CacheFreshness::Stale) != CacheFreshness::Stale {
            publish(cluster.clone(), CacheFreshness::Stale);
        }
        pause = if began.elapsed() > LAST_RETRY { FIRST_RETRY } else { (pause * 2).min(LAST_RETRY) };
        // Every master's agent loses the API at the same moment.
        tokio::time::sleep(pause.mul_f32(0.5 + fastrand::f32() / 2.0)).await;
    }
}

/// The disk may be slow, so saving skips to the latest view.
async fn keep_saved(cache: Option<ClusterCache>, mut views: tokio::sync::watch::Receiver<Cluster>) {
    let (Some(cache), mut failing) = (cache, false) else { return };
    while views.changed().await.is_ok() {
        let (cache, cluster) = (cache.clone(), views.borrow_and_update().clone());
        let Ok(saved) = tokio::task::spawn_blocking(move || cache.save(&cluster)).await else { return };
        if let (false, Err(error)) = (std::mem::replace(&mut failing, saved.is_err()), saved) {
            tracing::warn!("cannot save the cluster's view, so a start with the API down will lack names: {error}");
        }
    }
}

/// The cluster as it is now, and what the credentials may not do, such as `list pods`.
/// `also` is read whether or not a webhook names it.
pub async fn snapshot(client: kube::Client, also: Option<ServiceName>) -> Result<(Cluster, Vec<String>)> {
    let (mut session, mut cluster) = (Session::new(client, Extent::ListOnce), Cluster::default());
    session.also = also;
    loop {
        let update = tokio::time::timeout(Duration::from_secs(30), session.update(&mut cluster)).await;
        update.unwrap_or_else(|_| Err("it does not answer".into())).map_err(|why| anyhow!(why))?;
        if session.settled() {
            return Ok((cluster, session.forbidden().into_iter().collect()));
        }
    }
}
