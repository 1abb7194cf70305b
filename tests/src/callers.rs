//! Busy traffic: several clients that each make one request after another.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::JoinHandle,
};

use crate::{Hook, api::Reply, hook::Ask, sleep_ms, until};

#[derive(Default)]
struct Tally {
    stop: AtomicBool,
    passed: AtomicU64,
    failed: AtomicU64,
}

pub struct Callers {
    tally: Arc<Tally>,
    threads: Vec<JoinHandle<()>>,
}

impl Callers {
    /// Each caller pauses between its requests, so that one scenario leaves CPU for the others.
    pub fn start(hook: &Hook, count: usize, ask: Ask) -> Self {
        Self::start_with(hook.caller(), count, ask)
    }

    pub fn start_with(caller: impl Fn(Ask) -> Reply + Send + Sync + 'static, count: usize, ask: Ask) -> Self {
        let caller = Arc::new(caller);
        let tally = Arc::<Tally>::default();
        let start = |_| {
            let (tally, caller) = (tally.clone(), caller.clone());
            std::thread::spawn(move || {
                while !tally.stop.load(Relaxed) {
                    sleep_ms(fastrand::u64(..300u64.saturating_sub(ask.sleep_ms).max(10)));
                    if caller(ask).is_ok() { &tally.passed } else { &tally.failed }.fetch_add(1, Relaxed);
                }
            })
        };
        Self { threads: (0..count).map(start).collect(), tally }
    }

    /// Waits until so many more requests have gone through.
    pub fn await_passed(&self, more: u64) {
        let goal = self.tally.passed.load(Relaxed) + more;
        until("requests to go through", || self.tally.passed.load(Relaxed) >= goal);
    }

    pub fn await_failed(&self, more: u64) {
        let goal = self.tally.failed.load(Relaxed) + more;
        until("requests to fail", || self.tally.failed.load(Relaxed) >= goal);
    }

    /// Waits for the requests under way, and returns how many failed in all.
    pub fn stop(mut self) -> u64 {
        self.tally.stop.store(true, Relaxed);
        self.threads.drain(..).for_each(|thread| thread.join().unwrap());
        self.tally.failed.load(Relaxed)
    }
}

impl Drop for Callers {
    fn drop(&mut self) {
        self.tally.stop.store(true, Relaxed);
    }
}
