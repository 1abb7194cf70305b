//! Runs look-ups for the engine, which cannot wait. Their queries go out as its outputs, and the
//! answers come back as its inputs.

use std::{
    cell::RefCell,
    collections::{BTreeMap, VecDeque},
    rc::Rc,
};

use futures_channel::oneshot;
use futures_executor::LocalPool;
use futures_util::task::LocalSpawnExt;

use super::Kernel;
use crate::model::{Answer, Query};

#[derive(Default)]
struct Queries {
    unasked: VecDeque<Query>,
    /// Look-ups that want the same thing at the same time share one query.
    waiting: BTreeMap<Query, Vec<oneshot::Sender<Answer>>>,
}

#[derive(Clone, Default)]
pub struct QueuedKernel(Rc<RefCell<Queries>>);

impl Kernel for QueuedKernel {
    async fn ask(&self, query: Query) -> Answer {
        let (sender, answer) = oneshot::channel();
        {
            let Queries { unasked, waiting } = &mut *self.0.borrow_mut();
            if !waiting.contains_key(&query) {
                unasked.push_back(query.clone());
            }
            waiting.entry(query).or_default().push(sender);
        }
        answer.await.unwrap_or(Answer::Unavailable)
    }
}

/// Each look-up ends in a `T`.
pub struct LookupQueue<T> {
    pool: LocalPool,
    kernel: QueuedKernel,
    finished: Rc<RefCell<VecDeque<T>>>,
}

impl<T: 'static> LookupQueue<T> {
    pub fn new() -> Self {
        Self { pool: LocalPool::new(), kernel: QueuedKernel::default(), finished: Rc::default() }
    }

    pub fn start(&mut self, look_up: impl AsyncFnOnce(&QueuedKernel) -> T + 'static) {
        let (kernel, finished) = (self.kernel.clone(), self.finished.clone());
        let task = async move {
            let result = look_up(&kernel).await;
            finished.borrow_mut().push_back(result);
        };
        self.pool.spawner().spawn_local(task).expect("the pool lives as long as its queue");
        self.pool.run_until_stalled();
    }

    pub fn answer(&mut self, query: &Query, answer: &Answer) {
        let waiting = self.kernel.0.borrow_mut().waiting.remove(query);
        for sender in waiting.into_iter().flatten() {
            let _ = sender.send(answer.clone());
        }
        self.pool.run_until_stalled();
    }

    pub fn next_query(&mut self) -> Option<Query> {
        self.kernel.0.borrow_mut().unasked.pop_front()
    }

    pub fn next_finished(&mut self) -> Option<T> {
        self.finished.borrow_mut().pop_front()
    }
}
