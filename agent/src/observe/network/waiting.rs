//! Waiting for the kernel's answer on a machine that may leave this process no CPU for a while.

use std::{pin::pin, time::Duration};

const SHORTEST_WAIT: Duration = Duration::from_millis(2);
const MOST_WAITS: u32 = 15;

/// Like a timeout, but made of many short waits, so that a long time with no CPU uses up only one of them.
pub async fn while_running<T>(limit: Duration, answer: impl Future<Output = T>) -> Option<T> {
    let (mut answer, wait) = (pin!(answer), SHORTEST_WAIT.max(limit / MOST_WAITS));
    for _ in 0..limit.as_nanos() / wait.as_nanos() {
        if let Ok(answer) = tokio::time::timeout(wait, &mut answer).await {
            return Some(answer);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_with_no_cpu_does_not_use_up_the_limit() {
        let limit = Duration::from_millis(20);
        let starved = async {
            for _ in 0..2 {
                std::thread::sleep(2 * limit);
                tokio::task::yield_now().await;
            }
        };
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
            assert_eq!(while_running(limit, starved).await, Some(()));
            assert_eq!(while_running(limit, std::future::pending::<()>()).await, None);
        });
    }
}
