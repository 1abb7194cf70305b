//! What the errors of Go's HTTP transport mean, whether a webhook call or a `pods/proxy` request met them.

use crate::model::{CallError, CertificateFault, ErrorKind};

const LONGEST_TEXT: usize = 300;

/// The kind of error that an HTTP request ended with, and a text for it that is safe to print.
pub fn classify(error: &str) -> CallError {
    let text = without_quotations(error);
    let has = |signs: &[&str]| signs.iter().any(|sign| text.contains(sign));
    let kind = if text.starts_with("proxyconnect") {
        ErrorKind::Proxy
    } else if let Some((_, rest)) =
        text.strip_prefix("proxy error from ").and_then(|it| it.split_once(" while dialing "))
    {
        ErrorKind::Egress(rest.split_once(", code").and_then(|(address, _)| address.parse().ok()))
    } else if has(&[
        "response from CONNECT",
        "dial unix ",
        "No agent available",
        "rpc error: ",
        "dial timeout, backstop",
        "tunnel closed",
        "dialing proxy",
    ]) {
        ErrorKind::Egress(None)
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
    } else if is_timeout(&text) {
        ErrorKind::Timeout
    } else if let Some((address, why)) = text.strip_prefix("dial tcp ").and_then(|rest| rest.split_once(": ")) {
        ErrorKind::Dial { address: address.parse().ok(), errno: errno(why) }
    } else if has(&["tls: "]) {
        ErrorKind::Tls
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
