//! Having the apiserver call a webhook, with a request that stores nothing.

mod choice;
mod dry_run;
mod new_pod;
pub mod reply;
mod review;
mod samples;

use std::{
    cell::RefCell,
    collections::BTreeMap,
    rc::Rc,
    time::{Duration, Instant},
};

use http_body_util::{BodyExt, Limited};
use hyper::body::Bytes;
use serde_json::Value;
use tokio::{
    sync::{OnceCell, Semaphore},
    time::timeout,
};

use self::dry_run::DryRun;
use super::metrics::Mark;
use crate::model::{FailurePolicy, RequestOutline, TestCall, TestReply, Webhook, WebhookKind};

/// Another request is tried if one does not get as far as the webhook.
const MOST_TRIES: usize = 3;
const MOST_AT_ONCE: usize = 32;
const MOST_BYTES: usize = 8 << 20;
const WAIT_FOR_A_READ: Duration = Duration::from_secs(5);
/// The apiserver gives a write 34 s.
const WAIT_FOR_A_CALL: Duration = Duration::from_secs(40);

/// The status, the body and the time that it took. `None` if the API did not answer.
type Answer = Option<(u16, Bytes, Duration)>;

fn has_failed(answer: &Answer) -> bool {
    answer.as_ref().is_some_and(|(code, ..)| *code >= 500)
}

/// Requests that are alike are sent once, so one caller serves for one round of tests.
pub struct TestCaller<'a> {
    client: &'a kube::Client,
    /// All of the cluster's.
    webhooks: &'a [Webhook],
    places: Semaphore,
    announced: OnceCell<()>,
    reads: RefCell<BTreeMap<String, Rc<OnceCell<Value>>>>,
    writes: RefCell<BTreeMap<DryRun, Rc<OnceCell<Answer>>>>,
}

impl<'a> TestCaller<'a> {
    pub fn new(client: &'a kube::Client, webhooks: &'a [Webhook]) -> Self {
        Self {
            client,
            webhooks,
            places: Semaphore::new(MOST_AT_ONCE),
            announced: OnceCell::new(),
            reads: RefCell::default(),
            writes: RefCell::default(),
        }
    }

    pub async fn call(&self, webhook: &Webhook) -> TestCall {
        let made = match webhook.id.kind {
            WebhookKind::Validating | WebhookKind::Mutating => self.admit(webhook).await,
            WebhookKind::Conversion => self.convert(webhook).await,
            _ => Err("no request has the apiserver call this kind"),
        };
        made.unwrap_or_else(|why| TestCall::NotMade(why.into()))
    }

    async fn admit(&self, webhook: &Webhook) -> Result<TestCall, &'static str> {
        let mut first = None;
        for choice in self.choices(webhook).await? {
            let answer = self.write(&choice.dry_run, &choice.outline).await;
            let call = self.outcome(format!("a dry-run {}", choice.outline.in_words()), &answer, webhook);
            let has_fallen_short = |reply: &TestReply| match reply {
                TestReply::Refused(_) => true,
                TestReply::Invalid => webhook.id.kind == WebhookKind::Validating,
                _ => false,
            };
            if !matches!(&call, TestCall::Made { reply, .. } if has_fallen_short(reply)) {
                return Ok(call);
            }
            first.get_or_insert(call);
        }
        first.ok_or("no request can be made")
    }

    async fn convert(&self, webhook: &Webhook) -> Result<TestCall, &'static str> {
        let path = self.object_to_convert(&webhook.id.name).await?;
        let request = http::Request::get(path).body(Vec::new()).map_err(|_| "its object's name is not valid")?;
        let answer = self.send_a_test(request, false).await;
        Ok(self.outcome("reading one object at another version".into(), &answer, webhook))
    }

    async fn write(&self, dry_run: &DryRun, outline: &RequestOutline) -> Answer {
        let fails_unseen = |webhook: &Webhook| {
            webhook.id.failure_policy == Some(FailurePolicy::Ignore) && webhook.scope.matches(outline)
        };
        let write = async || self.send_a_test(dry_run.request()?, self.webhooks.iter().any(fails_unseen)).await;
        let cell = self.writes.borrow_mut().entry(dry_run.clone()).or_default().clone();
        cell.get_or_init(write).await.clone()
    }

    /// A monitor sees only counters, and the marks are how it knows which failed calls were tests.
    async fn send_a_test(&self, request: http::Request<Vec<u8>>, may_fail_unseen: bool) -> Answer {
        self.announced.get_or_init(async || drop(self.send(Mark::RoundOfTests.request(), WAIT_FOR_A_READ).await)).await;
        let answer = self.send(request, WAIT_FOR_A_CALL).await;
        if has_failed(&answer) || may_fail_unseen {
            self.send(Mark::FailedTest.request(), WAIT_FOR_A_READ).await;
        }
        answer
    }

    fn outcome(&self, request: String, answer: &Answer, webhook: &Webhook) -> TestCall {
        match answer {
            Some((code, body, took)) => {
                TestCall::Made { request, reply: reply::interpret(*code, body, webhook, self.webhooks), took: *took }
            }
            None => TestCall::NotMade("the API did not answer the request".into()),
        }
    }

    /// Null for what cannot be read.
    async fn read(&self, path: &str) -> Value {
        let cell = self.reads.borrow_mut().entry(path.into()).or_default().clone();
        let read = async || {
            let answer = self.send(http::Request::get(path).body(Vec::new()).ok()?, WAIT_FOR_A_READ).await;
            serde_json::from_slice(&answer.filter(|(code, ..)| *code == 200)?.1).ok()
        };
        cell.get_or_init(async || read().await.unwrap_or_default()).await.clone()
    }

    /// It is listed by its name, since the right to list is the only one that `check` asks for.
    async fn read_named(&self, collection: &str, name: &str) -> Option<Value> {
        let mut listed = self.read(&format!("{collection}?fieldSelector=metadata.name%3D{name}")).await;
        listed.pointer_mut("/items/0").map(Value::take)
    }

    async fn send(&self, request: http::Request<Vec<u8>>, patience: Duration) -> Answer {
        let _place = self.places.acquire().await;
        let began = Instant::now();
        let exchange = async {
            let (head, body) = self.client.send(request.map(Into::into)).await.ok()?.into_parts();
            Some((
                head.status.as_u16(),
                Limited::new(body, MOST_BYTES).collect().await.ok()?.to_bytes(),
                began.elapsed(),
            ))
        };
        timeout(patience, exchange).await.ok()?
    }
}
