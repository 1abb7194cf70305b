//! `/metrics`, `/status`, `/healthz` and `/readyz`. Read-only, and bounded in size, time and connections.

use std::{collections::VecDeque, convert::Infallible, io, time::Duration};

use http::{Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::{
    body::{Bytes, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::task::JoinHandle;

use super::{AskStatus, metrics, terminal};
use crate::model::Overview;

pub const ROUTES: [&str; 4] = ["/metrics", "/status", "/healthz", "/readyz"];
const MOST_CONNECTIONS: usize = 64;
const MOST_REQUEST_BYTES: usize = 16 * 1024;
const LONGEST_CONNECTION: Duration = Duration::from_secs(5);

pub async fn serve(listener: std::net::TcpListener, status: AskStatus) -> io::Result<()> {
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
        let status = status.clone();
        open.push_back(tokio::spawn(async move {
            let service = service_fn(|request| answer(request, status.clone()));
            let connection = http1::Builder::new()
                .keep_alive(false)
                .half_close(true)
                .max_buf_size(MOST_REQUEST_BYTES)
                .serve_connection(TokioIo::new(stream), service);
            let _ = tokio::time::timeout(LONGEST_CONNECTION, connection).await;
        }));
    }
}

async fn answer(request: Request<Incoming>, status: AskStatus) -> Result<Response<Full<Bytes>>, Infallible> {
    let path = request.uri().path();
    let (code, body) = if !ROUTES.contains(&path) {
        (StatusCode::NOT_FOUND, "try /metrics, /status, /healthz or /readyz\n".into())
    } else if ![Method::GET, Method::HEAD].contains(request.method()) {
        (StatusCode::METHOD_NOT_ALLOWED, "only GET and HEAD\n".into())
    } else {
        // The loop runs once the BPF programs are attached, so its answer means both alive and ready.
        match status().await {
            None => (StatusCode::SERVICE_UNAVAILABLE, "the agent's loop does not answer\n".into()),
            Some(status) if path == "/metrics" => (StatusCode::OK, metrics::render(&status)),
            Some(status) if path == "/status" => (StatusCode::OK, terminal::json(&Overview::from(&status)) + "\n"),
            Some(_) => (StatusCode::OK, "ok\n".into()),
        }
    };
    let kind = if path == "/status" && code == StatusCode::OK {
        "application/json"
    } else {
        "text/plain; version=0.0.4; charset=utf-8"
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = code;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(kind));
    Ok(response)
}
