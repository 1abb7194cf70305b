//! From the apiserver's error message to its kind, and to a text that is safe to print.
//!
//! A message can quote the webhook's URL, whose path may be a token, and its answer, which may
//! hold a Secret. Only an error of Go's HTTP transport is repeated, without whatever it quotes.
//! For any other, the text is a fixed phrase.

use crate::{
    model::{CallError, CertificateFault, ErrorKind},
    observe::go_errors::{self, is_timeout},
};

/// The statuses that the apiserver gives to an error that is not an HTTP answer. Older ones use 400.
const NO_ANSWER: [u64; 2] = [400, 503];

pub fn fixed(kind: ErrorKind, text: impl Into<String>) -> CallError {
    CallError { kind, text: text.into() }
}

pub fn unread() -> CallError {
    fixed(ErrorKind::Other, "the reason could not be read")
}

pub fn http_status(status: u64) -> CallError {
    let status = status.min(999) as u16;
    fixed(ErrorKind::BadResponse(Some(status)), format!("the server responded with the status code {status}"))
}

/// `message` may lack its middle. `status` is the one that the apiserver recorded for the call.
pub fn of_admission(message: &str, status: u64) -> CallError {
    if let Some(reason) = message.strip_prefix("failed to call webhook: ") {
        return NO_ANSWER
            .contains(&status)
            .then(|| of_request(reason))
            .flatten()
            .unwrap_or_else(|| http_status(status));
    }
    if let Some(reason) = message.strip_prefix("received invalid webhook response: ") {
        let known = ["expected response.uid", "expected webhook response of", "webhook response was absent"];
        let what = known.into_iter().find(|start| reason.starts_with(start));
        return fixed(
            ErrorKind::BadResponse(None),
            format!("received invalid webhook response{}", what.map_or(String::new(), |what| format!(": {what} ..."))),
        );
    }
    if message.starts_with("could not get REST client: ") && message.contains("unable to load root certificates") {
        return fixed(ErrorKind::Certificate(CertificateFault::BadBundle), "unable to load root certificates");
    }
    let known = ["could not get REST client", "could not create admission objects", "Webhook SideEffects is nil"];
    match known.into_iter().find(|start| message.starts_with(start)) {
        Some(start) => fixed(ErrorKind::Other, start),
        // A mutating webhook's patch is decoded last.
        None if message.starts_with("received undecodable patch") => {
            fixed(ErrorKind::BadResponse(None), "received undecodable patch in webhook response")
        }
        None => unread(),
    }
}

/// `None` if the text is not the client's own, and so is the webhook's answer.
fn of_request(reason: &str) -> Option<CallError> {
    if let Some(transport) = reason.strip_prefix("Post \"").and_then(after_url) {
        return Some(go_errors::classify(transport));
    }
    // The headers have come, and the body has not.
    if ["unexpected error when reading response body", "stream error when reading response body"]
        .iter()
        .any(|start| reason.starts_with(start))
    {
        let (kind, what) = if is_timeout(reason) {
            (ErrorKind::Timeout, "context deadline exceeded")
        } else {
            (ErrorKind::Closed, "unexpected EOF")
        };
        return Some(fixed(kind, format!("error when reading response body: {what}")));
    }
    if reason == "context deadline exceeded" || reason.starts_with("client rate limiter Wait returned an error") {
        return Some(fixed(ErrorKind::Timeout, "context deadline exceeded"));
    }
    let undecodable = [
        "couldn't get version/kind",
        "Object 'Kind' is missing",
        "Object 'apiVersion' is missing",
        "0-length response",
        "json: cannot unmarshal",
        "serializer for",
        "no kind",
        "converting (",
    ];
    let is_undecodable = undecodable.iter().any(|start| reason.starts_with(start));
    is_undecodable.then(|| fixed(ErrorKind::BadResponse(None), "the response could not be decoded as a review"))
}

/// The apiserver ends each webhook's URL with its timeout, which an answer that merely quotes
/// some request of the webhook's own does not.
fn after_url(text: &str) -> Option<&str> {
    let (url, rest) = text.split_once("\": ")?;
    url.rsplit_once("?timeout=").is_some_and(|(_, timeout)| timeout.len() <= 12).then_some(rest)
}

/// For a conversion, of whose error only the first field is known. That may be any bytes, so it is
/// never repeated.
pub fn of_url_error(first_field: &str) -> CallError {
    let (kind, text) = match (first_field, go_errors::classify(first_field).kind) {
        // These begin a `net.OpError`.
        ("dial", _) => (ErrorKind::Dial { address: None, errno: None }, "the dial failed"),
        ("remote error" | "local error", _) | (_, ErrorKind::Tls) => (ErrorKind::Tls, "the TLS handshake failed"),
        ("read" | "write", _) | (_, ErrorKind::Closed) => (ErrorKind::Closed, "the connection was closed"),
        ("proxyconnect", _) => (ErrorKind::Proxy, "the proxy could not be used"),
        (_, kind) if kind.is_timeout() => (kind, "the request timed out"),
        (_, ErrorKind::NotTls) => (ErrorKind::NotTls, "the server does not speak TLS"),
        (_, ErrorKind::ServiceUnusable) => (ErrorKind::ServiceUnusable, "cannot route to the Service"),
        _ => return unread(),
    };
    fixed(kind, text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_message_gets_its_kind_and_keeps_its_secrets() {
        use ErrorKind::*;
        let post = |error: &str| {
            format!(r#"failed to call webhook: Post "https://a.b.svc:443/TOP-SECRET?timeout=3s": {error}"#)
        };
        let answer = |body: &str| format!("failed to call webhook: {body}");
        let dial = |address: &str, errno| Dial { address: address.parse().ok(), errno: Some(errno) };
        let x509 = |what: &str| post(&format!("tls: failed to verify certificate: x509: certificate {what}"));
        let table = [
            (post("context deadline exceeded"), 503, Timeout),
            (
                post(
                    "net/http: request canceled while waiting for connection (Client.Timeout exceeded while awaiting headers)",
                ),
                503,
                Timeout,
            ),
            (post("dial tcp 10.96.0.9:443: i/o timeout"), 503, DialTimeout),
            (post("net/http: TLS handshake timeout"), 503, HandshakeTimeout),
            (
                post("dial tcp 10.96.0.9:443: connect: connection refused"),
                503,
                dial("10.96.0.9:443", libc::ECONNREFUSED),
            ),
            (
                post("dial tcp [fd00::9]:443: connect: network is unreachable"),
                503,
                dial("[fd00::9]:443", libc::ENETUNREACH),
            ),
            (
                post("dial tcp: lookup a.example on 10.0.0.2:53: read udp 10.0.0.1:4->10.0.0.2:53: i/o timeout"),
                503,
                Dns,
            ),
            (post("proxyconnect tcp: dial tcp 127.0.0.1:3128: connect: connection refused"), 503, Proxy),
            (post("EOF"), 503, Closed),
            (post("EOF"), 400, Closed),
            (answer("TOP-SECRET"), 400, BadResponse(Some(400))),
            (post(r#"http2: server sent GOAWAY and closed the connection; debug="TOP-SECRET""#), 503, Closed),
            (
                x509(
                    "has expired or is not yet valid: current time 2026-01-01T00:00:00Z is after 2020-01-01T00:00:00Z",
                ),
                503,
                Certificate(CertificateFault::Expired),
            ),
            (
                x509(
                    "has expired or is not yet valid: current time 2026-01-01T00:00:00Z is before 2030-01-01T00:00:00Z",
                ),
                503,
                Certificate(CertificateFault::NotYetValid),
            ),
            (x509("is valid for other.b.svc, not a.b.svc"), 503, Certificate(CertificateFault::WrongName)),
            (
                x509(
                    r#"signed by unknown authority (possibly because of "crypto/rsa: verification error" while trying)"#,
                ),
                503,
                Certificate(CertificateFault::WrongAuthority),
            ),
            (post("http: server gave HTTP response to HTTPS client"), 503, NotTls),
            (post("remote error: tls: certificate required"), 503, Tls),
            (post(r#"service "a" not found"#), 503, ServiceMissing),
            (post(r#"no endpoints available for service "a""#), 503, NoEndpoints),
            (post(r#"cannot route to service with ClusterIP "None""#), 503, ServiceUnusable),
            (
                post(
                    r#"net/http: HTTP/1.x transport connection broken: malformed HTTP response "a\" TOP-SECRET x509: ""#,
                ),
                503,
                BadResponse(None),
            ),
            (
                post("net/http: HTTP/1.x transport connection broken: malformed MIME header line: TOP-SECRET"),
                503,
                BadResponse(None),
            ),
            (
                answer(r#"an error on the server ("TOP-SECRET") has prevented the request from succeeding"#),
                500,
                BadResponse(Some(500)),
            ),
            (answer("TOP-SECRET"), 503, BadResponse(Some(503))),
            (
                answer(r#"Post "https://vault/v1": dial tcp 10.0.0.1:443: connect: TOP-SECRET"#),
                503,
                BadResponse(Some(503)),
            ),
            (
                answer("couldn't get version/kind; json parse error: invalid character 'T' in TOP-SECRET"),
                503,
                BadResponse(None),
            ),
            (
                answer(
                    "unexpected error when reading response body. Please retry. Original error: context deadline exceeded",
                ),
                503,
                Timeout,
            ),
            (
                r#"received invalid webhook response: expected response.uid="1", got "TOP-SECRET""#.into(),
                503,
                BadResponse(None),
            ),
            (
                "could not get REST client: unable to load root certificates: unable to parse bytes as PEM block"
                    .into(),
                500,
                Certificate(CertificateFault::BadBundle),
            ),
            ("TOP-SECRET".into(), 503, Other),
        ];
        for (message, status, kind) in table {
            let error = of_admission(&message, status);
            assert_eq!(error.kind, kind, "{message}");
            assert!(!format!("{error:?}").contains("SECRET"), "{error:?}");
        }
    }
}
