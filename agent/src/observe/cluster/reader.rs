//! Reading one source for as long as it is wanted. A source that fails is tried again alone, and ever more slowly.

use std::{sync::Arc, time::Duration};

use futures_util::StreamExt;
use kube::Client;
use tokio::{
    sync::{Semaphore, mpsc},
    task::JoinHandle,
    time::Instant,
};
use tower::BoxError;

use super::sources::{Extent, Source, SourceError, Update};

/// How many requests may wait for the start of their answer. A watch that has started no longer counts.
const MOST_AT_ONCE: usize = 4;
/// The apiserver itself gives up on a request after a minute.
const LONGEST_WAIT: Duration = Duration::from_secs(70);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_secs(30);

/// What a reader has to say, after its number.
pub type News = (u64, Result<Vec<Update>, SourceError>);

/// The pauses between tries.
pub struct BackOff {
    pause: Duration,
    last_try: Instant,
}

impl BackOff {
    pub fn new() -> Self {
        Self { pause: FIRST_RETRY, last_try: Instant::now() }
    }

    pub async fn wait(&mut self, at_least: Duration) {
        if self.last_try.elapsed() > LAST_RETRY {
            self.pause = FIRST_RETRY;
        }
        // Every master's agent meets the same trouble at the same moment.
        tokio::time::sleep(at_least.max(self.pause).mul_f32(1.0 + fastrand::f32() / 4.0)).await;
        self.pause = (self.pause * 2).min(LAST_RETRY);
        self.last_try = Instant::now();
    }
}

/// A client that sends only a few requests at a time.
pub fn with_limited_concurrency(client: Client) -> Client {
    let turns = Arc::new(Semaphore::new(MOST_AT_ONCE));
    let service = tower::service_fn(move |request| {
        let (client, turns) = (client.clone(), turns.clone());
        async move {
            let _turn = turns.acquire().await?;
            Ok::<_, BoxError>(tokio::time::timeout(LONGEST_WAIT, client.send(request)).await??)
        }
    });
    Client::new(service, "default")
}

/// It stops when it is dropped.
pub struct Reader(JoinHandle<Option<()>>);

impl Reader {
    pub fn start(number: u64, source: Source, client: Client, extent: Extent, news: mpsc::Sender<News>) -> Self {
        Self(tokio::spawn(async move {
            let mut back_off = BackOff::new();
            loop {
                let mut updates = source.updates(&client);
                let error = loop {
                    match updates.next().await? {
                        Ok(found) => news.send((number, Ok(found))).await.ok()?,
                        Err(error) => break error,
                    }
                    if extent == Extent::ListOnce {
                        return None;
                    }
                };
                drop(updates);
                let at_least = least_pause(&source, &error);
                news.send((number, Err(error))).await.ok()?;
                back_off.wait(at_least).await;
            }
        }))
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.0.abort();
    }
}

fn least_pause(source: &Source, error: &SourceError) -> Duration {
    match error {
        // There may be a thousand of these.
        SourceError::Forbidden if matches!(source, Source::Namespace(_)) => 10 * LAST_RETRY,
        // Permissions and API groups seldom change.
        SourceError::Forbidden | SourceError::NotServed => LAST_RETRY,
        SourceError::Throttled(asked) => (*asked).min(2 * LAST_RETRY),
        SourceError::Expired | SourceError::Unavailable(_) => Duration::ZERO,
    }
}
