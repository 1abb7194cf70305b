//! Asking other masters' agents, and monitors, over HTTP.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::{FutureExt, future::select_ok};
use http::{Request, StatusCode, Uri, header};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::{Body, Bytes};
use hyper_util::rt::TokioIo;

use crate::model::{Master, Overview, PROOF_HEADER, Proof, ReaderKey, Status};

pub const DEFAULT_PORT: u16 = 9447;
/// An agent gives its own loop 3 s.
const TIMEOUT: Duration = Duration::from_secs(4);
const MOST_BYTES: usize = 16 << 20;

pub struct AgentAddress {
    pub host: String,
    pub port: u16,
    /// Once it is known.
    pub node: Option<String>,
    /// A laptop seldom reaches a master's ports, and the apiserver can pass the request to a pod.
    pub relay: Option<PodProxy>,
    /// Or why there is none.
    pub key: Result<ReaderKey, String>,
    /// Whether it is left out if it does not answer. A managed control plane has addresses, and no agents.
    pub is_a_guess: bool,
}

pub struct PodProxy {
    pub client: kube::Client,
    /// The pod's `proxy` subresource.
    pub path: String,
}

impl AgentAddress {
    /// No error repeats the text, which may hold a password.
    pub fn parse(text: &str) -> Result<Self> {
        const FORM: &str = "--agent takes a host, HOST:PORT or http://HOST:PORT, with no user or password";
        let text = text.trim();
        let bare = text.parse::<std::net::Ipv6Addr>().map_or(text.to_owned(), |ip| format!("[{ip}]"));
        let url: Uri = if bare.contains("://") { bare } else { format!("http://{bare}") }.parse().ok().context(FORM)?;
        ensure!(url.scheme_str() == Some("http") && !text.contains('@'), FORM);
        let (host, authority) = url.host().filter(|host| !host.is_empty()).zip(url.authority()).context(FORM)?;
        let port = url.port_u16().or((authority.as_str() == host).then_some(DEFAULT_PORT)).context(FORM)?;
        Ok(Self::new(host.trim_matches(['[', ']']).into(), port))
    }

    pub fn new(host: String, port: u16) -> Self {
        Self { host, port, node: None, relay: None, key: Err("no --cluster is given".into()), is_a_guess: false }
    }

    fn authority(&self) -> String {
        if self.host.contains(':') {
            format!("[{}]:{}", self.host, self.port)
        } else {
            format!("{}:{}", self.host, self.port)
        }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.authority())
    }

    async fn directly(&self, path: &str, key: Option<&ReaderKey>) -> Result<Page> {
        let stream = tokio::net::TcpStream::connect((self.host.as_str(), self.port)).await?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        let exchange = Exchange::new(path, key)?;
        let request = exchange.request("").header(header::HOST, self.authority()).body(Empty::<Bytes>::new())?;
        let answer =
            async { exchange.page(sender.send_request(request).await.context("it does not speak HTTP")?).await };
        tokio::select! {
            answer = answer => answer,
            never = connection.then(|_| std::future::pending()) => never,
        }
    }

    async fn through_the_api(
        PodProxy { client, path: pod }: &PodProxy,
        path: &str,
        key: Option<&ReaderKey>,
    ) -> Result<Page> {
        let exchange = Exchange::new(path, key)?;
        let request = exchange.request(pod).body(kube::client::Body::empty())?;
        let response = client.send(request).await.map_err(|_| anyhow!("the API does not answer"))?;
        // The apiserver's own errors are JSON, and an agent's are text.
        let is_json = response.headers().get(header::CONTENT_TYPE).is_some_and(|kind| kind == "application/json");
        ensure!(response.status().is_success() || !is_json, "the API does not pass the request on");
        exchange.page(response).await
    }

    /// By whichever way answers first.
    async fn get(&self, path: &str, key: Option<&ReaderKey>) -> Result<Page, String> {
        let mut direct_error = None;
        let directly =
            async { self.directly(path, key).await.inspect_err(|error| direct_error = Some(error.to_string())) };
        let relayed = self.relay.iter().map(|relay| Self::through_the_api(relay, path, key).boxed_local());
        let answer =
            tokio::time::timeout(TIMEOUT, select_ok([directly.boxed_local()].into_iter().chain(relayed))).await;
        let page = answer.ok().and_then(|answer| Some(answer.ok()?.0));
        page.ok_or(direct_error.unwrap_or(format!("no answer in {} s", TIMEOUT.as_secs())))
    }

    async fn get_sealed(&self, path: &str) -> Result<Bytes, NoPage> {
        let key = self.key.as_ref().map_err(|why| NoPage::Withheld(why.clone()))?;
        match self.get(path, Some(key)).await.map_err(NoPage::Silent)? {
            Page::Found(body) => Ok(body),
            Page::NotFound => Err(NoPage::Withheld("it runs with no --reader-key".into())),
            Page::Forbidden => Err(NoPage::Withheld(
                "it has another key than the cluster's Secret, is of release 0.3.0, or its clock differs by over 5 minutes"
                    .into(),
            )),
        }
    }

    /// What it tells anyone. Nothing proves that this comes from an agent.
    async fn public_overview(&self) -> Result<Overview, String> {
        match self.get("/status", None).await? {
            Page::Found(body) => parse(&body),
            Page::NotFound => Err("it has no /status".into()),
            Page::Forbidden => Err("it answers 403 Forbidden".into()),
        }
    }

    pub async fn ask(&mut self) -> Master {
        let (overview, status) = match self.get_sealed("/verdicts").await {
            Ok(body) => {
                let status = parse::<Box<Status>>(&body);
                (status.as_deref().map(Overview::from).map_err(String::clone), status)
            }
            Err(NoPage::Withheld(why)) => (self.public_overview().await, Err(why)),
            Err(NoPage::Silent(why)) => (Err(why.clone()), Err(why)),
        };
        // The name that the API gives outranks one that nothing proves.
        if let Some(overview) = overview.as_ref().ok().filter(|_| status.is_ok() || self.node.is_none()) {
            self.node = Some(overview.node.clone());
        }
        Master { name: self.node.clone().unwrap_or(self.host.clone()), url: self.url(), overview, status }
    }

    /// The next lines of its journal. Empty when there are no more.
    pub async fn events_after(&self, seq: u64) -> Result<Bytes, String> {
        self.get_sealed(&format!("/events?after={seq}"))
            .await
            .map_err(|(NoPage::Silent(why) | NoPage::Withheld(why))| why)
    }
}

/// Why a sealed page was not read.
enum NoPage {
    /// The agent did not answer.
    Silent(String),
    /// It may still answer what anyone can ask.
    Withheld(String),
}

enum Page {
    Found(Bytes),
    NotFound,
    Forbidden,
}

/// One request and its answer. An agent accepts a proof only once, so each way to it has its own.
struct Exchange<'a> {
    path: &'a str,
    reader: Option<(&'a ReaderKey, Proof)>,
}

impl<'a> Exchange<'a> {
    fn new(path: &'a str, key: Option<&'a ReaderKey>) -> Result<Self> {
        let salt =
            ring::rand::generate(&ring::rand::SystemRandom::new()).ok().context("there are no random numbers")?;
        Ok(Self { path, reader: key.map(|key| (key, key.prove(path, SystemTime::now().into(), salt.expose()))) })
    }

    fn request(&self, prefix: &str) -> http::request::Builder {
        let request = Request::get(format!("{prefix}{}", self.path));
        match &self.reader {
            Some((_, proof)) => request.header(PROOF_HEADER, proof.to_header()),
            None => request,
        }
    }

    async fn page<B>(&self, response: http::Response<B>) -> Result<Page>
    where
        B: Body<Error: std::error::Error + Send + Sync + 'static>,
    {
        match response.status() {
            StatusCode::OK => {}
            StatusCode::NOT_FOUND => return Ok(Page::NotFound),
            StatusCode::FORBIDDEN => return Ok(Page::Forbidden),
            other => bail!("it answers {other}"),
        }
        let body = Limited::new(response.into_body(), MOST_BYTES).collect().await;
        let body = body.map_err(|_| anyhow!("its answer is cut short or too long"))?.to_bytes();
        let Some((key, proof)) = &self.reader else { return Ok(Page::Found(body)) };
        let opened = key.open(proof, &body).context("its answer is not sealed with the reader's key")?;
        Ok(Page::Found(opened.into()))
    }
}

fn parse<T: serde::de::DeserializeOwned>(body: &[u8]) -> Result<T, String> {
    serde_json::from_slice(body).map_err(|_| "its answer is not an agent's".into())
}
