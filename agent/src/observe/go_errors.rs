//! What the errors of Go's HTTP transport mean, whether a webhook call or a `pods/proxy` request met them.

use crate::model::{CallError, CertificateFault, ErrorKind, TLS_ALERTS, TlsFault, TunnelError};

const LONGEST_TEXT: usize = 300;

/// The kind of error that an HTTP request ended with, and a text for it that is safe to print.
pub fn classify(error: &str) -> CallError {
    let text = without_quotations(error);
    let has = |signs: &[&str]| signs.iter().any(|sign| text.contains(sign));
    let kind = if text.starts_with("proxyconnect") {
        ErrorKind::Proxy
    } else if let Some(status) = refusal_of_a_proxy(&text) {
        ErrorKind::ProxyRefused(status)
    } else if let Some(error) = tunnel_error(&text) {
        ErrorKind::Tunnel(error)
    } else if has(&["x509: ", "failed to verify certificate"]) {
        ErrorKind::Certificate(certificate_fault(&text))
    } else if has(&["HTTP response to HTTPS client", "does not look like a TLS handshake"]) {
        ErrorKind::NotTls
    } else if text.starts_with("dial tcp: lookup ") {
        ErrorKind::Dns
    } else if has(&["no endpoints available"]) || (text.starts_with("endpoints ") && has(&["not found"])) {
        ErrorKind::NoEndpoints
    } else if has(&["no service port"]) || (text.starts_with("service ") && has(&["not found"])) {
        ErrorKind::ServiceMissing
    } else if has(&["cannot route to service with ClusterIP", "unsupported service type"]) {
        ErrorKind::ServiceUnusable
    } else if has(&["TLS handshake timeout"]) {
        ErrorKind::HandshakeTimeout
    } else if text.starts_with("dial tcp ") && is_timeout(&text) {
        ErrorKind::DialTimeout
    } else if has(&["context deadline exceeded"]) {
        ErrorKind::Deadline
    } else if is_timeout(&text) {
        ErrorKind::Timeout
    } else if let Some((address, why)) = text.strip_prefix("dial tcp ").and_then(|rest| rest.split_once(": ")) {
        ErrorKind::Dial { address: address.parse().ok(), errno: errno(why) }
    } else if has(&["tls: "]) {
        ErrorKind::Tls(tls_fault(&text))
    } else if has(&["malformed HTTP", "malformed MIME", "stopped after 10 redirects"]) {
        return CallError { kind: ErrorKind::BadResponse(None), text: "the response is not valid HTTP".into() };
    } else if has(&[
        "EOF",
        "connection reset",
        "broken pipe",
        "server closed",
        "stream error",
        "GOAWAY",
        "closed network connection",
        "client conn could not be established",
    ]) {
        ErrorKind::Closed
    } else if has(&["no route to host", "network is unreachable"]) {
        // The kernel gave up on an open connection.
        ErrorKind::Timeout
    } else {
        ErrorKind::Other
    };
    CallError { kind, text }
}

/// Go gives only the text of the status with which a proxy has answered a CONNECT.
fn refusal_of_a_proxy(text: &str) -> Option<u16> {
    let reason = |code| http::StatusCode::from_u16(code).ok()?.canonical_reason();
    (400..600).find(|code| reason(*code).is_some_and(|reason| reason.eq_ignore_ascii_case(text)))
}

/// What the errors of tunnels mean. The first row that fits decides. A gRPC tunnel passes on its far
/// end's own `dial tcp` errors, which read like any other.
const TUNNEL_ERRORS: [(&str, TunnelError); 14] = [
    // EKS.
    ("Address is not allowed", TunnelError::AddressNotAllowed),
    // The answers to an HTTP CONNECT. Konnectivity, k3s and RKE2 give 502 for a failed dial, and Envoy 503.
    (", code 502", TunnelError::PodUnreachable),
    (", code 503", TunnelError::PodUnreachable),
    (", code 504", TunnelError::PodSilent),
    // Up to 0.33.0, Konnectivity says 200 before it dials, and its error follows.
    ("buffered data from CONNECT proxy", TunnelError::PodUnreachable),
    ("proxy error from ", TunnelError::Broken),
    ("response from CONNECT", TunnelError::Broken),
    ("dialing proxy", TunnelError::Broken),
    ("dial unix ", TunnelError::Broken),
    // Konnectivity's gRPC client.
    ("No agent available", TunnelError::Broken),
    ("rpc error: ", TunnelError::Broken),
    ("dial timeout, backstop", TunnelError::Broken),
    ("tunnel closed", TunnelError::Broken),
    ("dial closed", TunnelError::Broken),
];

fn tunnel_error(text: &str) -> Option<TunnelError> {
    TUNNEL_ERRORS.into_iter().find(|(sign, _)| text.contains(sign)).map(|(_, error)| error)
}

fn tls_fault(text: &str) -> TlsFault {
    match TLS_ALERTS.into_iter().find(|(_, words, _)| text.ends_with(&format!("tls: {words}"))) {
        Some((.., fault)) => fault,
        None if text.contains("unsupported protocol version") => TlsFault::NoCommonVersion,
        None => TlsFault::Other(text.to_owned()),
    }
}

fn certificate_fault(text: &str) -> CertificateFault {
    let has = |sign| text.contains(sign);
    match () {
        () if has("has expired") => CertificateFault::ChainOutOfDate { is_early: has(" is before ") },
        () if has("unknown authority") => CertificateFault::WrongAuthority,
        () if has("is valid for")
            || has("not valid for any names")
            || has("cannot validate certificate for")
            || has("legacy Common Name") =>
        {
            CertificateFault::WrongName
        }
        () => CertificateFault::Other(text.rsplit("x509: ").next().unwrap_or(text).to_owned()),
    }
}

fn errno(text: &str) -> Option<i32> {
    let known = [
        ("connection refused", libc::ECONNREFUSED),
        ("no route to host", libc::EHOSTUNREACH),
        ("network is unreachable", libc::ENETUNREACH),
        ("permission denied", libc::EACCES),
        ("operation not permitted", libc::EPERM),
        ("cannot assign requested address", libc::EADDRNOTAVAIL),
        ("invalid argument", libc::EINVAL),
        ("address family not supported by protocol", libc::EAFNOSUPPORT),
    ];
    known.into_iter().find(|(words, _)| text.ends_with(words)).map(|(_, errno)| errno)
}

/// Go quotes all that comes from the peer. Everything after the first quotation mark goes, so
/// that no escape or cut can turn the inside out.
fn without_quotations(text: &str) -> String {
    let text = match text.split_once('"') {
        Some((before, rest)) => {
            let known_end = if rest.ends_with(" not found") { " not found" } else { "" };
            format!("{before}\"...\"{known_end}")
        }
        None => text.to_owned(),
    };
    let words = text.split(' ').map(|word| if word.contains("://") { "..." } else { word });
    words.collect::<Vec<_>>().join(" ").chars().take(LONGEST_TEXT).collect()
}

pub fn is_timeout(text: &str) -> bool {
    let signs = [
        "deadline exceeded",
        "Client.Timeout",
        "i/o timeout",
        "handshake timeout",
        "connection timed out",
        "client connection lost",
        "request canceled",
    ];
    signs.iter().any(|sign| text.contains(sign))
}
