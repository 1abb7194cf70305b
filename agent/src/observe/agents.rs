//! Asking other masters' agents for their `/status`.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::{FutureExt, future::select_ok};
use http::{Request, StatusCode, Uri, header};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::{Body, Bytes};
use hyper_util::rt::TokioIo;

use crate::model::{Master, Overview};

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
        Ok(Self { host: host.trim_matches(['[', ']']).into(), port, node: None, relay: None })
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

    async fn directly(&self) -> Result<Overview> {
        let stream = tokio::net::TcpStream::connect((self.host.as_str(), self.port)).await?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        let request = Request::get("/status").header(header::HOST, self.authority()).body(Empty::<Bytes>::new())?;
        let answer = async { overview(sender.send_request(request).await.context("it does not speak HTTP")?).await };
        tokio::select! {
            answer = answer => answer,
            never = connection.then(|_| std::future::pending()) => never,
        }
    }
}

impl PodProxy {
    async fn ask(&self) -> Result<Overview> {
        let request = Request::get(format!("{}/status", self.path)).body(kube::client::Body::empty())?;
        overview(self.client.send(request).await.map_err(|_| anyhow!("the API does not answer"))?).await
    }
}

async fn overview<B: Body<Error: std::error::Error + Send + Sync + 'static>>(
    response: http::Response<B>,
) -> Result<Overview> {
    match response.status() {
        StatusCode::OK => {}
        StatusCode::NOT_FOUND => bail!("it has no /status; release 0.1.0 has none"),
        other => bail!("it answers {other}"),
    }
    let body = Limited::new(response.into_body(), MOST_BYTES)
        .collect()
        .await
        .map_err(|_| anyhow!("its answer is cut short or too long"))?;
    serde_json::from_slice(&body.to_bytes()).map_err(|_| anyhow!("its answer is not an agent's"))
}

pub async fn ask(address: &mut AgentAddress) -> Master {
    let mut direct_error = None;
    let directly = async { address.directly().await.inspect_err(|error| direct_error = Some(error.to_string())) };
    let ways = [directly.boxed_local()].into_iter().chain(address.relay.iter().map(|relay| relay.ask().boxed_local()));
    let answer = tokio::time::timeout(TIMEOUT, select_ok(ways)).await.ok().and_then(|answer| Some(answer.ok()?.0));
    let overview = answer.ok_or(direct_error.unwrap_or(format!("no answer in {} s", TIMEOUT.as_secs())));
    if let Ok(overview) = &overview {
        address.node = Some(overview.node.clone());
    }
    Master { name: address.node.clone().unwrap_or(address.host.clone()), url: address.url(), overview }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_address_is_read_and_no_password_is_repeated() {
        for (text, url) in [
            ("cp-1", "http://cp-1:9447"),
            ("10.0.0.1:1", "http://10.0.0.1:1"),
            ("fd00::1", "http://[fd00::1]:9447"),
            ("http://[fd00::1]:2/metrics", "http://[fd00::1]:2"),
        ] {
            assert_eq!(AgentAddress::parse(text).unwrap().url(), url);
        }
        for wrong in ["", "https://a", "a:99999", "a:b", "http://user:TOP-SECRET@a", "a b"] {
            assert!(AgentAddress::parse(wrong).is_err_and(|error| !error.to_string().contains("SECRET")), "{wrong}");
        }
    }
}
