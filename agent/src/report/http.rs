//! The HTTP port. It is read-only, and bounded in size, time and connections.

use std::{
    collections::VecDeque,
    convert::Infallible,
    io,
    path::PathBuf,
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
use crate::model::{Overview, PROOF_HEADER, ReaderKey};

pub const ROUTES: [&str; 4] = ["/metrics", "/status", "/healthz", "/readyz"];
/// These take a proof of the reader's key.
const GUARDED_ROUTES: [&str; 2] = ["/verdicts", "/events"];
const MOST_CONNECTIONS: usize = 64;
const MOST_REQUEST_BYTES: usize = 16 * 1024;
const LONGEST_CONNECTION: Duration = Duration::from_secs(5);

const TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";
const JSON: &str = "application/json";

#[derive(Clone)]
pub struct Routes {
    pub agent: ControlServer,
    /// It is read for each request, since a Secret's file may come or change at any time.
    pub reader_key: Option<PathBuf>,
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
            Err((code, why)) => (code, TEXT, format!("{why}\n")),
        };
        let mut response = Response::new(Full::from(body));
        *response.status_mut() = code;
        response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(kind));
        Ok(response)
    }

    async fn page(&self, request: &Request<Incoming>) -> Result<(&'static str, String), (StatusCode, &'static str)> {
        let path = request.uri().path();
        let is_guarded = GUARDED_ROUTES.contains(&path) && self.reader_key.is_some();
        if !ROUTES.contains(&path) && !is_guarded {
            return Err((StatusCode::NOT_FOUND, "try /metrics, /status, /healthz or /readyz"));
        }
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            return Err((StatusCode::METHOD_NOT_ALLOWED, "only GET and HEAD"));
        }
        if is_guarded && !self.is_from_a_reader(request) {
            return Err((StatusCode::FORBIDDEN, "this takes the reader's key"));
        }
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

    fn is_from_a_reader(&self, request: &Request<Incoming>) -> bool {
        let proof = request.headers().get(PROOF_HEADER).and_then(|value| value.to_str().ok());
        let key = || ReaderKey::new(&std::fs::read(self.reader_key.as_ref()?).ok()?);
        proof.is_some_and(|proof| {
            key().is_some_and(|key| key.accepts(proof, request.uri().path(), SystemTime::now().into()))
        })
    }
}
