//! Just enough of an HTTP client for the lab.

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpStream},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, pem::PemObject},
};
use serde_json::Value;

use crate::Netns;

pub const TOKEN: &str = "lab-admin-token";

#[expect(deprecated, reason = "the lab needs no post-quantum key exchange")]
pub fn tls_provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

#[derive(Debug)]
pub struct Reply {
    pub code: u16,
    pub body: String,
    /// When the request was written, after the TLS handshake.
    pub sent: SystemTime,
    pub took: Duration,
}

impl Reply {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    pub fn is_ok(&self) -> bool {
        (200..300).contains(&self.code)
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert!(self.is_ok(), "{self:?}");
        self
    }
}

fn exchange(stream: &mut (impl Read + Write), head: &str, body: &str) -> io::Result<Reply> {
    let (sent, began, mut bytes) = (SystemTime::now(), Instant::now(), Vec::new());
    stream.write_all(format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes())?;
    let ended = stream.read_to_end(&mut bytes);
    let text = String::from_utf8_lossy(&bytes);
    let Some((head, body)) = text.split_once("\r\n\r\n") else {
        return Err(ended.err().unwrap_or(io::ErrorKind::UnexpectedEof.into()));
    };
    Ok(Reply { code: head[9..12].parse().unwrap(), body: body.into(), sent, took: began.elapsed() })
}

fn connect(netns: &Netns, address: SocketAddr) -> io::Result<TcpStream> {
    let stream = netns.enter(|| TcpStream::connect(address))?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(crate::PATIENCE))?;
    Ok(stream)
}

/// Plain HTTP to a port on a namespace's loopback.
pub fn http(netns: &Netns, port: u16, method: &str, path: &str) -> io::Result<Reply> {
    exchange(&mut connect(netns, ([127, 0, 0, 1], port).into())?, &format!("{method} {path} HTTP/1.0"), "")
}

pub fn post(netns: &Netns, port: u16, path: &str, body: &Value) -> io::Result<Reply> {
    exchange(&mut connect(netns, ([127, 0, 0, 1], port).into())?, &format!("POST {path} HTTP/1.0"), &body.to_string())
}

#[derive(Clone)]
pub struct Api {
    netns: Netns,
    tls: Arc<ClientConfig>,
    port: u16,
}

impl Api {
    pub fn new(netns: &Netns, authority: &str) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(authority.as_bytes()).unwrap()).unwrap();
        let builder =
            ClientConfig::builder_with_provider(tls_provider()).with_safe_default_protocol_versions().unwrap();
        Self {
            netns: netns.clone(),
            port: 6443,
            tls: builder.with_root_certificates(roots).with_no_client_auth().into(),
        }
    }

    /// Another apiserver of the same cluster.
    pub fn at_port(&self, port: u16) -> Self {
        Self { port, ..self.clone() }
    }

    /// How many clones of it there are. Each thread that makes requests holds one.
    pub fn handles(&self) -> usize {
        Arc::strong_count(&self.tls)
    }

    pub fn try_request(&self, method: &str, path: &str, body: &Value) -> io::Result<Reply> {
        let tls = ClientConnection::new(self.tls.clone(), "localhost".try_into().unwrap()).unwrap();
        let mut stream = StreamOwned::new(tls, connect(&self.netns, ([127, 0, 0, 1], self.port).into())?);
        stream.conn.complete_io(&mut stream.sock)?;
        let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
        let head =
            format!("{method} {path} HTTP/1.0\r\nAuthorization: Bearer {TOKEN}\r\nContent-Type: application/{kind}");
        exchange(&mut stream, &head, &if body.is_null() { String::new() } else { body.to_string() })
    }

    pub fn request(&self, method: &str, path: &str, body: &Value) -> Reply {
        self.try_request(method, path, body).unwrap()
    }

    pub fn get(&self, path: &str) -> Reply {
        self.request("GET", path, &Value::Null)
    }

    #[track_caller]
    pub fn create(&self, path: &str, object: &Value) -> Value {
        self.request("POST", path, object).ok().json()
    }

    #[track_caller]
    pub fn patch(&self, path: &str, change: &Value) {
        self.request("PATCH", path, change).ok();
    }

    #[track_caller]
    pub fn delete(&self, path: &str) {
        self.request("DELETE", path, &Value::Null).ok();
    }
}
