//! The HTTP port. It is read-only, and bounded in size, time and connections.

use std::{
    collections::VecDeque,
    convert::Infallible,
    io,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use http::{Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::{
    body::{Bytes, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::task::JoinHandle;

use super::{control::ControlServer, metrics, terminal};
use crate::model::{Overview, PROOF_HEADER, Proof, ReaderKey, UsedProofs};

const ROUTES: [&str; 4] = ["/metrics", "/status", "/healthz", "/readyz"];
/// These take a proof of the reader's key, and their answers are sealed with it.
const GUARDED_ROUTES: [&str; 2] = ["/verdicts", "/events"];
const MOST_CONNECTIONS: usize = 64;
const MOST_REQUEST_BYTES: usize = 16 * 1024;
const LONGEST_CONNECTION: Duration = Duration::from_secs(5);

const TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";
const JSON: &str = "application/json";
const SEALED: &str = "application/octet-stream";

type Refusal = (StatusCode, &'static str);

#[derive(Clone)]
pub struct Routes {
    pub agent: ControlServer,
    /// It is read for each request, since a Secret's file may come or change at any time.
    pub reader_key: Option<PathBuf>,
    pub used_proofs: Arc<Mutex<UsedProofs>>,
}

pub async fn serve(listener: std::net::TcpListener, routes: Routes) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let (listener, mut open) = (tokio::net::TcpListener::from_std(listener)?, VecDeque::<JoinHandle<()>>::new());
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        // The oldest gives way, so that idle connections cannot lock the kubelet's probe out.
        open.retain(|task| !task.is_finished());
        open.drain(..(open.len() + 1).saturating_sub(MOST_CONNECTIONS)).for_each(|oldest| oldest.abort());
        let routes = routes.clone();
        open.push_back(tokio::spawn(async move {
            let service = service_fn(|request| routes.answer(request));
            let connection = http1::Builder::new()
                .keep_alive(false)
                .half_close(true)
                .max_buf_size(MOST_REQUEST_BYTES)
                .serve_connection(TokioIo::new(stream), service);
            let _ = tokio::time::timeout(LONGEST_CONNECTION, connection).await;
        }));
    }
}

impl Routes {
    async fn answer(&self, request: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
        let (code, kind, body) = match self.page(&request).await {
            Ok((kind, body)) => (StatusCode::OK, kind, body),
            Err((code, why)) => (code, TEXT, format!("{why}\n").into()),
        };
        let mut response = Response::new(Full::from(body));
        *response.status_mut() = code;
        response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(kind));
        Ok(response)
    }

    async fn page(&self, request: &Request<Incoming>) -> Result<(&'static str, Vec<u8>), Refusal> {
        let path = request.uri().path();
        let is_guarded = GUARDED_ROUTES.contains(&path) && self.reader_key.is_some();
        if !ROUTES.contains(&path) && !is_guarded {
            return Err((StatusCode::NOT_FOUND, "try /metrics, /status, /healthz or /readyz"));
        }
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            return Err((StatusCode::METHOD_NOT_ALLOWED, "only GET and HEAD"));
        }
        if !is_guarded {
            return self.plain_page(request).await.map(|(kind, body)| (kind, body.into()));
        }
        let (key, proof) = self.reader_of(request).ok_or((StatusCode::FORBIDDEN, "this takes the reader's key"))?;
        let (_, body) = self.plain_page(request).await?;
        let salt = ring::rand::generate(&ring::rand::SystemRandom::new()).ok();
        let sealed = salt.and_then(|salt| key.seal(&proof, body.into(), salt.expose()));
        Ok((SEALED, sealed.ok_or((StatusCode::INTERNAL_SERVER_ERROR, "the answer cannot be sealed"))?))
    }

    async fn plain_page(&self, request: &Request<Incoming>) -> Result<(&'static str, String), Refusal> {
        let path = request.uri().path();
        if path == "/events" {
            let after = request.uri().query().and_then(|query| query.strip_prefix("after=")?.parse::<u64>().ok());
            let after =
                after.filter(|seq| *seq < u64::MAX).ok_or((StatusCode::BAD_REQUEST, "ask for /events?after=0"))?;
            return Ok((
                TEXT,
                self.agent.events_after(after).await.iter().flat_map(|line| [&line.json, "\n"]).collect(),
            ));
        }
        // The loop runs once the BPF programs are attached, so its answer means both alive and ready.
        let status =
            (self.agent.status)().await.ok_or((StatusCode::SERVICE_UNAVAILABLE, "the agent's loop does not answer"))?;
        Ok(match path {
            "/metrics" => (TEXT, metrics::render(&status)),
            "/status" => (JSON, terminal::json(&Overview::from(&status)) + "\n"),
            "/verdicts" => (JSON, terminal::json(&status) + "\n"),
            _ => (TEXT, "ok\n".into()),
        })
    }

    /// `None` unless the request has a true proof that no earlier request had.
    fn reader_of(&self, request: &Request<Incoming>) -> Option<(ReaderKey, Proof)> {
        let proof = Proof::from_header(request.headers().get(PROOF_HEADER)?.to_str().ok()?)?;
        let key = ReaderKey::new(&std::fs::read(self.reader_key.as_ref()?).ok()?)?;
        let now = SystemTime::now().into();
        let is_true = key.accepts(&proof, request.uri().path_and_query()?.as_str(), now);
        (is_true && self.used_proofs.lock().ok()?.insert(&proof, now)).then_some((key, proof))
    }
}
