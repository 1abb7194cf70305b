//! The requests for dossiers: paced, bounded, and each sent only once for all the targets that need it.

use std::{
    any::Any,
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    time::Duration,
};

use http_body_util::{BodyExt, Limited};
use hyper::body::Bytes;
use serde::{Deserialize, de::DeserializeOwned};
use tokio::{
    sync::{OnceCell, Semaphore},
    time::{Instant, sleep_until, timeout},
};

use crate::model::Part;

const TIMEOUT: Duration = Duration::from_secs(3);
const MOST_AT_ONCE: usize = 4;
/// So many requests may follow one another with no pause. That is enough for three targets.
const BURST: u32 = 30;
const MOST_BYTES: usize = 8 << 20;
const MOST_PAGES: usize = 5;
const LONGEST_HOLD: Duration = Duration::from_secs(30);
const ONLY_METADATA: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";

pub enum Refusal {
    NotFound,
    Forbidden,
    Late,
}

impl Refusal {
    pub fn part<T>(self) -> Part<T> {
        match self {
            // The cluster has no such kind, or no such object.
            Self::NotFound => Part::Read(Vec::new()),
            Self::Forbidden => Part::Forbidden,
            Self::Late => Part::Late,
        }
    }
}

pub struct PacedClient {
    client: kube::Client,
    /// The time between requests, once a burst is used up.
    gap: Duration,
    next_turn: Cell<Instant>,
    places: Semaphore,
    /// No request is sent after this.
    deadline: Option<Instant>,
}

impl PacedClient {
    pub fn new(client: kube::Client, gap: Duration, deadline: Option<Instant>) -> Self {
        Self { client, gap, next_turn: Instant::now().into(), places: Semaphore::new(MOST_AT_ONCE), deadline }
    }

    pub async fn get(&self, path: &str, accept: &str) -> Result<Bytes, Refusal> {
        let _place = self.places.acquire().await;
        let turn = self.next_turn.get().max(Instant::now());
        let start = turn.checked_sub(self.gap * BURST).unwrap_or(turn);
        if self.deadline.is_some_and(|deadline| start.max(Instant::now()) > deadline) {
            return Err(Refusal::Late);
        }
        self.next_turn.set(turn + self.gap);
        sleep_until(start).await;
        timeout(TIMEOUT, self.send(path, accept)).await.unwrap_or(Err(Refusal::Late))
    }

    async fn send(&self, path: &str, accept: &str) -> Result<Bytes, Refusal> {
        let request = http::Request::get(path).header(http::header::ACCEPT, accept).body(Vec::new().into());
        let response = self.client.send(request.map_err(|_| Refusal::NotFound)?).await.map_err(|_| Refusal::Late)?;
        let (head, body) = response.into_parts();
        if let Some(pause) = crate::observe::cluster::retry_after(head.status, &head.headers) {
            self.next_turn.set(Instant::now() + pause.min(LONGEST_HOLD) + self.gap * BURST);
        }
        match head.status.as_u16() {
            200 => Ok(Limited::new(body, MOST_BYTES).collect().await.map_err(|_| Refusal::Late)?.to_bytes()),
            403 => Err(Refusal::Forbidden),
            // A container that has not run has no log.
            400 | 404 => Err(Refusal::NotFound),
            _ => Err(Refusal::Late),
        }
    }
}

/// One list of objects.
pub struct ListRequest {
    path: String,
    query: Vec<(&'static str, String)>,
    page_size: u32,
    accept: &'static str,
}

impl ListRequest {
    /// `group` is empty for the core API. With no namespace, it lists those of the whole cluster.
    pub fn new(group: &str, resource: &str, namespace: Option<&str>) -> Self {
        let api = if group.is_empty() { "/api/v1".into() } else { format!("/apis/{group}/v1") };
        let within = namespace.map_or(String::new(), |namespace| format!("/namespaces/{namespace}"));
        Self {
            path: format!("{api}{within}/{resource}"),
            query: Vec::new(),
            page_size: 100,
            accept: "application/json",
        }
    }

    pub fn with_labels(mut self, selector: Option<String>) -> Self {
        self.query.extend(selector.map(|selector| ("labelSelector", selector)));
        self
    }

    pub fn with_field(mut self, field: &str, value: &str) -> Self {
        self.query.push(("fieldSelector", format!("{field}={value}")));
        self
    }

    /// For a kind whose objects are small and many.
    pub fn in_large_pages(self) -> Self {
        Self { page_size: 500, ..self }
    }

    pub fn of_metadata_alone(self) -> Self {
        Self { accept: ONLY_METADATA, ..self }
    }

    fn url(&self, after: &str) -> String {
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(&self.query).append_pair("limit", &self.page_size.to_string());
        query.extend_pairs((!after.is_empty()).then_some(("continue", after)));
        format!("{}?{}", self.path, query.finish())
    }
}

#[derive(Deserialize)]
struct Page<T> {
    items: Option<Vec<T>>,
    metadata: PageMetadata,
}

#[derive(Deserialize)]
struct PageMetadata {
    #[serde(default)]
    r#continue: String,
}

/// Holds each list for as long as it lives itself.
pub struct Lists<'a> {
    pub client: &'a PacedClient,
    /// Each is the `OnceCell` of an `Rc<Part<T>>`.
    by_url: RefCell<BTreeMap<String, Rc<dyn Any>>>,
}

impl<'a> Lists<'a> {
    pub fn new(client: &'a PacedClient) -> Self {
        Self { client, by_url: RefCell::default() }
    }

    pub async fn get<T: DeserializeOwned + 'static>(&self, request: ListRequest) -> Rc<Part<T>> {
        let new = || Rc::new(OnceCell::<Rc<Part<T>>>::new());
        let known = self.by_url.borrow_mut().entry(request.url("")).or_insert_with(|| new()).clone();
        let cell = known.downcast().unwrap_or_else(|_| new());
        cell.get_or_init(async || Rc::new(self.read(&request).await)).await.clone()
    }

    async fn read<T: DeserializeOwned>(&self, request: &ListRequest) -> Part<T> {
        let (mut items, mut after) = (Vec::new(), String::new());
        for _ in 0..MOST_PAGES {
            let body = self.client.get(&request.url(&after), request.accept).await;
            match body.and_then(|body| serde_json::from_slice::<Page<T>>(&body).map_err(|_| Refusal::Late)) {
                Ok(page) => {
                    items.extend(page.items.unwrap_or_default());
                    after = page.metadata.r#continue;
                }
                Err(refusal) if items.is_empty() => return refusal.part(),
                Err(_) => break,
            }
            if after.is_empty() {
                return Part::Read(items);
            }
        }
        Part::CutShort(items)
    }
}
