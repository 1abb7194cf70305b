//! Says on standard error what `check` has found first, and how many tests are still under way, once it has taken a while.

use std::{
    cell::{Cell, OnceCell},
    io::{IsTerminal, Write},
    time::{Duration, Instant},
};

use crate::{
    diagnose::{
        check::{Apiserver, Caller},
        lookup::{Dialler, Kernel},
    },
    model::{
        Answer, Counters, Diagnosis, Dial, DialOutcome, Dialled, DossierRequest, OutsideText, PodPort, PodReview,
        Query, Relay, Relayed, TestCall, Webhook, Workload,
    },
    observe::cluster::dossier::Gathered,
    report::{checklist, terminal},
};

const REDRAW_EVERY: Duration = Duration::from_millis(250);
/// In a log, each report is a line of its own.
const LOG_EVERY: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct ProgressLine {
    started: Cell<usize>,
    done: Cell<usize>,
    first_error: OnceCell<String>,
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

    pub fn note_error(&self, diagnosis: Diagnosis) {
        self.first_error.get_or_init(|| checklist::found_so_far(&diagnosis));
    }

    pub async fn show_during<T>(&self, work: impl Future<Output = T>) -> T {
        let (mut stderr, mut work) = (std::io::stderr(), std::pin::pin!(work));
        let (pause, start, end) =
            if stderr.is_terminal() { (Duration::ZERO, "\r\x1b[K", "") } else { (LOG_EVERY, "", "\n") };
        let (mut last_report, mut has_shown_an_error) = (Instant::now(), false);
        loop {
            let result = tokio::time::timeout(REDRAW_EVERY, &mut work).await;
            let _ = write!(stderr, "{start}");
            if let Ok(result) = result {
                return result;
            }
            if let Some(error) = self.first_error.get().filter(|_| !has_shown_an_error) {
                terminal::warn(error);
                has_shown_an_error = true;
            }
            if last_report.elapsed() >= pause {
                let (done, started) = (self.done.get(), self.started.get());
                let _ = write!(stderr, "hookwatch: {done} of {started} tests done; waiting for the rest{end}");
                last_report = Instant::now();
            }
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
