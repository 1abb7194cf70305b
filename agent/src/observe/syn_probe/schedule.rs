//! Probing for `run`: in the background, seldom, and never for long.

use std::{
    collections::BTreeMap,
    fs::File,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use nix::sched::{CloneFlags, setns};
use tokio::sync::oneshot;

use crate::model::{Answer, Moment, Netns, ProbeReport, ProbeRequest, Query};

const WAIT_FOR_ANSWERS: Duration = Duration::from_millis(120);
/// The kernel makes one change to its rules at a time, and kube-proxy's may take seconds.
const WAIT_FOR_REPORT: Duration = Duration::from_millis(170);
const ONE_MORE_EVERY: Duration = Duration::from_secs(2);
const BURST: u32 = 10;
/// Repeats leave so many of those for the first failure of another backend.
const RESERVED: u32 = 5;
const REPEAT_AFTER: Duration = Duration::from_millis(250);
const KEEP_FOR: Duration = Duration::from_secs(30);

type ProbeKey = (Netns, ProbeRequest);

#[derive(Default)]
pub struct Prober {
    /// When the whole burst will be allowed again.
    refilled: Moment,
    latest: BTreeMap<ProbeKey, (Moment, Answer)>,
    running: FuturesUnordered<BoxFuture<'static, (ProbeKey, Option<ProbeReport>)>>,
    /// Each thread holds a clone. One that hangs outlasts its report.
    threads: Arc<()>,
}

impl Prober {
    /// With `None`, [`Self::poll_answer`] will give the answer. Beyond the limit, the latest stands in.
    pub fn ask(&mut self, key: ProbeKey, entrance: Option<Arc<File>>, now: Moment) -> Option<Answer> {
        self.latest.retain(|_, (at, _)| now.since(*at) < KEEP_FOR);
        let used = self.refilled.since(now).div_duration_f32(ONE_MORE_EVERY).ceil() as u32;
        match self.latest.get(&key) {
            Some((at, answer)) if now.since(*at) < REPEAT_AFTER || used >= BURST - RESERVED => {
                return Some(answer.clone());
            }
            _ if used >= BURST || Arc::strong_count(&self.threads) > BURST as usize => {
                return Some(Answer::Unavailable);
            }
            _ => self.refilled = self.refilled.max(now) + ONE_MORE_EVERY,
        }
        self.latest.insert(key.clone(), (now, Answer::Unavailable));
        let ((sender, report), request, thread) = (oneshot::channel(), key.1.clone(), self.threads.clone());
        let _ = std::thread::Builder::new().name("probe".into()).spawn(move || {
            if entrance.is_none_or(|namespace| setns(&*namespace, CloneFlags::CLONE_NEWNET).is_ok()) {
                super::probe(&request, WAIT_FOR_ANSWERS, |report| drop(sender.send(report)));
            }
            drop(thread);
        });
        self.running.push(
            tokio::time::timeout(WAIT_FOR_REPORT, report).map(|report| (key, report.ok().and_then(Result::ok))).boxed(),
        );
        None
    }

    pub fn poll_answer(&mut self, context: &mut Context) -> Poll<(Query, Answer)> {
        let Poll::Ready(Some((key, report))) = self.running.poll_next_unpin(context) else { return Poll::Pending };
        let answer = report.map_or(Answer::Unavailable, |report| Answer::Probed(report.into()));
        self.latest.entry(key.clone()).and_modify(|(_, latest)| *latest = answer.clone());
        Poll::Ready((Query::Probe(key.0, key.1), answer))
    }
}
