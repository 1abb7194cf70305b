//! How fast the apiserver is asked to test pods.

use std::{cell::Cell, time::Duration};

use tokio::{
    sync::{Mutex, Semaphore},
    time::Instant,
};

/// How many tests are started before any has been answered.
const AT_ONCE: usize = 8;
/// A test that takes longer than this is waiting for a timeout, and lets the next one start.
const QUICK: Duration = Duration::from_millis(100);
/// After so many answers of 429, the remaining tests are left out.
const MOST_REFUSALS: u32 = 8;
const LONGEST_HOLD: Duration = Duration::from_secs(30);

pub struct Pace {
    /// The least time between the starts of two tests.
    gap: Duration,
    next_start: Cell<Instant>,
    refusals: Cell<u32>,
    queue: Mutex<()>,
    places: Semaphore,
}

impl Pace {
    pub fn new(gap: Duration) -> Self {
        Self {
            gap,
            next_start: Instant::now().into(),
            refusals: Cell::new(0),
            queue: Mutex::new(()),
            places: Semaphore::new(AT_ONCE),
        }
    }

    /// Runs a test when its turn comes. `None` if the API is too overloaded for it.
    pub async fn run<T>(&self, test: impl Future<Output = T>) -> Option<T> {
        let place = self.places.acquire().await.ok()?;
        let head_of_the_queue = self.queue.lock().await;
        while Instant::now() < self.next_start.get() && self.refusals.get() < MOST_REFUSALS {
            tokio::time::sleep_until(self.next_start.get()).await;
        }
        if self.refusals.get() >= MOST_REFUSALS {
            return None;
        }
        self.next_start.set(Instant::now() + self.gap);
        drop(head_of_the_queue);

        // Boxed, since thousands of these may be waiting for their turn.
        let mut test = Box::pin(test);
        if let Ok(result) = tokio::time::timeout(QUICK, &mut test).await {
            return Some(result);
        }
        drop(place);
        Some(test.await)
    }

    pub fn next_start(&self) -> Instant {
        self.next_start.get()
    }

    /// For an answer of 429, with its `Retry-After`.
    pub fn hold(&self, asked: Duration) {
        self.refusals.update(|count| count + 1);
        self.next_start.update(|next| next.max(Instant::now() + asked.min(LONGEST_HOLD)));
    }
}
