//! Queries that hang are set aside, so that they hold up nothing else.

use std::{
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};

use super::waiting::while_running;

/// An answer usually takes some microseconds.
const WAIT: Duration = Duration::from_millis(30);
/// Where one query hangs, a thousand like it may follow.
const WAIT_WHILE_ONE_HANGS: Duration = Duration::from_millis(4);

pub struct LateAnswers<Q, A>(FuturesUnordered<LocalBoxFuture<'static, (Q, A)>>);

impl<Q, A> Default for LateAnswers<Q, A> {
    fn default() -> Self {
        Self(FuturesUnordered::new())
    }
}

impl<Q: 'static, A: 'static> LateAnswers<Q, A> {
    /// `None` if the answer is late. [`Self::poll`] then gives it.
    pub async fn await_briefly(&mut self, query: Q, mut asking: LocalBoxFuture<'static, A>) -> Option<A> {
        let limit = if self.0.is_empty() { WAIT } else { WAIT_WHILE_ONE_HANGS };
        if let Some(answer) = while_running(limit, &mut asking).await {
            return Some(answer);
        }
        self.0.push(asking.map(|answer| (query, answer)).boxed_local());
        None
    }

    pub fn poll(&mut self, context: &mut Context) -> Poll<(Q, A)> {
        match self.0.poll_next_unpin(context) {
            Poll::Ready(Some(late)) => Poll::Ready(late),
            _ => Poll::Pending,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, poll_fn, ready};

    use super::*;

    #[test]
    fn a_query_that_hangs_holds_up_neither_a_prompt_nor_a_slow_one() {
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
            let mut late = LateAnswers::default();
            assert_eq!(late.await_briefly("hangs", pending().boxed_local()).await, None);
            assert_eq!(late.await_briefly("prompt", ready(1).boxed_local()).await, Some(1));
            let (kernel, answer) = tokio::sync::oneshot::channel();
            assert_eq!(late.await_briefly("slow", answer.map(Result::unwrap).boxed_local()).await, None);
            kernel.send(2).unwrap();
            assert_eq!(poll_fn(|context| late.poll(context)).await, ("slow", 2));
        });
    }
}
