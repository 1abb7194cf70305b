//! Writing that may block, moved to a thread of its own behind a bounded queue.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

const QUEUE: usize = 2048;
const RETRY_EVERY: Duration = Duration::from_millis(200);

#[derive(Default)]
struct Shared {
    lost: AtomicU64,
    /// An item has failed or been lost, and none has been written since.
    failing: AtomicBool,
    closed: AtomicBool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum OnError {
    Lose,
    Retry,
}

pub struct BackgroundWriter<T> {
    queue: mpsc::SyncSender<T>,
    shared: Arc<Shared>,
    thread: JoinHandle<()>,
    announced: u64,
}

impl<T: Send + 'static> BackgroundWriter<T> {
    pub fn spawn(name: &str, write: impl FnMut(&T) -> io::Result<()> + Send + 'static) -> io::Result<Self> {
        Self::start(name, QUEUE, OnError::Lose, write)
    }

    /// An item that fails is tried again until it is written, and the later ones wait in the queue.
    pub fn retrying(name: &str, write: impl FnMut(&T) -> io::Result<()> + Send + 'static) -> io::Result<Self> {
        Self::start(name, QUEUE, OnError::Retry, write)
    }

    pub fn with_queue(
        length: usize,
        name: &str,
        write: impl FnMut(&T) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Self> {
        Self::start(name, length, OnError::Lose, write)
    }

    fn start(
        name: &str,
        length: usize,
        on_error: OnError,
        mut write: impl FnMut(&T) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Self> {
        let ((queue, items), shared) = (mpsc::sync_channel(length), Arc::<Shared>::default());
        let own = shared.clone();
        let thread = std::thread::Builder::new().name(name.into()).spawn(move || {
            for item in items {
                let mut result = write(&item);
                while result.is_err() && on_error == OnError::Retry {
                    own.failing.store(true, Relaxed);
                    std::thread::sleep(RETRY_EVERY);
                    result = write(&item);
                }
                own.failing.store(result.is_err(), Relaxed);
                if let Err(error) = result {
                    own.lost.fetch_add(1, Relaxed);
                    own.closed.store(error.kind() == io::ErrorKind::BrokenPipe, Relaxed);
                }
            }
        })?;
        Ok(Self { queue, shared, thread, announced: 0 })
    }

    /// Never waits. What does not fit is counted as lost.
    pub fn send(&self, item: T) {
        if self.queue.try_send(item).is_err() {
            self.shared.lost.fetch_add(1, Relaxed);
            self.shared.failing.store(true, Relaxed);
        }
    }

    /// All that has been lost so far.
    pub fn lost(&self) -> u64 {
        self.shared.lost.load(Relaxed)
    }

    /// What has been lost since the last call. Nothing while it is still failing.
    pub fn take_unannounced(&mut self) -> u64 {
        let count = if self.is_failing() { 0 } else { self.lost() - self.announced };
        self.announced += count;
        count
    }

    pub fn is_failing(&self) -> bool {
        self.shared.failing.load(Relaxed)
    }

    /// The reader has gone away.
    pub fn is_closed(&self) -> bool {
        self.shared.closed.load(Relaxed)
    }

    /// Waits for the queue to be written, though not for a reader that never reads.
    pub fn finish(self) {
        drop(self.queue);
        let deadline = Instant::now() + Duration::from_millis(500);
        while !self.thread.is_finished() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
