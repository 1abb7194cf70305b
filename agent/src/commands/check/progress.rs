//! Says on standard error how many tests are still under way, once `check` has taken a while.

use std::{
    cell::Cell,
    io::{IsTerminal, Write},
    time::Duration,
};

use crate::{
    diagnose::{
        check::{Apiserver, Caller},
        lookup::{Dialler, Kernel},
    },
    model::{
        Answer, Counters, Dial, DialOutcome, Dialled, DossierRequest, OutsideText, PodPort, PodReview, Query, Relay,
        Relayed, TestCall, Webhook, Workload,
    },
    observe::cluster::dossier::Gathered,
};

const REDRAW_EVERY: Duration = Duration::from_millis(250);
/// In a log, each report is a line of its own.
const LOG_EVERY: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct ProgressLine {
    started: Cell<usize>,
    done: Cell<usize>,
}

/// Something whose slow tests are counted.
pub struct Counted<'a, T>(&'a ProgressLine, T);

impl ProgressLine {
    pub fn counting<T>(&self, tester: T) -> Counted<'_, T> {
        Counted(self, tester)
    }

    async fn count<T>(&self, test: impl Future<Output = T>) -> T {
        self.started.update(|count| count + 1);
        let result = test.await;
        self.done.update(|count| count + 1);
        result
    }

    pub async fn show_during<T>(&self, work: impl Future<Output = T>) -> T {
        let (mut stderr, mut work) = (std::io::stderr(), std::pin::pin!(work));
        let (pause, start, end) =
            if stderr.is_terminal() { (REDRAW_EVERY, "\r\x1b[K", "") } else { (LOG_EVERY, "", "\n") };
        loop {
            if let Ok(result) = tokio::time::timeout(pause, &mut work).await {
                let _ = write!(stderr, "{start}");
                return result;
            }
            let (done, started) = (self.done.get(), self.started.get());
            let _ = write!(stderr, "{start}hookwatch: {done} of {started} tests done; waiting for the rest{end}");
        }
    }
}

impl<T: Kernel> Kernel for Counted<'_, T> {
    async fn ask(&self, query: Query) -> Answer {
        self.1.ask(query).await
    }
}

impl<T: Dialler> Dialler for Counted<'_, T> {
    async fn dial(&self, dial: &Dial) -> Dialled {
        self.0.count(self.1.dial(dial)).await
    }
}

impl<T: Apiserver> Apiserver for Counted<'_, T> {
    async fn relay(&self, relay: &Relay) -> Relayed {
        self.0.count(self.1.relay(relay)).await
    }

    async fn dossiers(&self, requests: Vec<DossierRequest>) -> Vec<Gathered> {
        self.0.count(self.1.dossiers(requests)).await
    }

    async fn counters_again(&self, first: &Counters, pause: Duration) -> Result<Counters, String> {
        self.0.count(self.1.counters_again(first, pause)).await
    }

    async fn handshake(&self, dial: &Dial, pod: Option<&PodPort>) -> DialOutcome {
        self.0.count(self.1.handshake(dial, pod)).await
    }
}

impl<T: Caller> Caller for Counted<'_, T> {
    async fn call(&self, webhook: &Webhook) -> TestCall {
        self.0.count(self.1.call(webhook)).await
    }

    async fn review_at(&self, webhook: &Webhook, pod: &PodPort) -> PodReview {
        self.0.count(self.1.review_at(webhook, pod)).await
    }

    async fn refusal_of_a_pod(&self, workload: &Workload) -> Option<OutsideText> {
        self.0.count(self.1.refusal_of_a_pod(workload)).await
    }
}
