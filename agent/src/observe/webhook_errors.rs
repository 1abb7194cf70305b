//! From the apiserver's error message to its kind, and to a text that is safe to print.
//!
//! A message can quote the webhook's URL, whose path may be a token, and its answer, which may
//! hold a Secret. An answer can also pose as an error of Go's HTTP transport. So of such an error
//! only the transport's own words and addresses are repeated. For any other, the text is a fixed phrase.

use std::net::{IpAddr, SocketAddr};

use crate::{
    model::{AnswerFault, CallError, CertificateFault, ErrorKind, TlsFault, WebhookAddress},
    observe::{
        cluster::objects::host_and_port,
        go_errors::{self, is_timeout},
    },
};

/// The statuses that the apiserver gives to an error that is not an HTTP answer. Older ones use 400.
const NO_ANSWER: [u64; 2] = [400, 503];

/// The words of which Go's network, TLS and HTTP errors are made.
const TRANSPORT_WORDS: &str = "a access address after agent allow already an and any are argument assign at authority \
    available awaiting backstop bad be because before broken by canceled cannot certificate cipher client client.timeout \
    closed clusterip code common connect connection contain context could current deadline denied desc dial dialing does \
    doesn't endpoints eof error exceeded expired failed failure family field file first for forbidden found from gateway \
    gave goaway handshake has headers host http http2 https i/o idle in instead internal internal_error invalid ip is it \
    legacy like local look lookup lost match misbehaving name names net/http network no not of on operation or out peer \
    permission permitted pipe port possibly protocol proxy proxyconnect read reading received record refused relies remote \
    request requested required reset response route rpc sans sent server service signed stream such supported tcp the time \
    timed timeout tls to transport tunnel type udp unavailable unexpected unix unknown unreachable unsupported usage use \
    algorithm incompatible insecure key specifies authorized this sign other certificates too many intermediates path length constraint unhandled critical extension \
    allowed application insufficient security level selected unrecognized buffered bytes data 500 502 503 504 \
    valid validate verify version waiting wanted while with write x509 yet";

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
pub fn of_admission(message: &str, status: Option<u64>, server: Option<&WebhookAddress>) -> CallError {
    if let Some(reason) = message.strip_prefix("failed to call webhook: ") {
        return match status {
            Some(status) if !NO_ANSWER.contains(&status) => http_status(status),
            _ => of_request(reason, status, server),
        };
    }
    if let Some(reason) = message.strip_prefix("received invalid webhook response: ") {
        return invalid_review(reason);
    }
    if message.starts_with("could not get REST client: ") && message.contains("unable to load root certificates") {
        return fixed(ErrorKind::Certificate(CertificateFault::BadBundle), "unable to load root certificates");
    }
    let known = ["could not get REST client", "could not create admission objects", "Webhook SideEffects is nil"];
    match known.into_iter().find(|start| message.starts_with(start)) {
        Some(start) => fixed(ErrorKind::Other, start),
        // A mutating webhook's patch is decoded last.
        None if message.starts_with("received undecodable patch") || message.starts_with("unsupported patch type") => {
            fixed(
                ErrorKind::UnusableAnswer(AnswerFault::PatchUndecodable),
                "received undecodable patch in webhook response",
            )
        }
        None => unread(),
    }
}

fn invalid_review(reason: &str) -> CallError {
    let known = [
        ("expected response.uid", AnswerFault::WrongUid),
        ("expected webhook response of", AnswerFault::WrongVersion),
        ("webhook response was absent", AnswerFault::NoResponse),
        ("webhook returned response.patch", AnswerFault::PatchWithoutItsType),
        ("webhook returned invalid response.patchType", AnswerFault::PatchWithoutItsType),
        ("validating webhook may not return response.patch", AnswerFault::PatchFromValidating),
    ];
    match known.into_iter().find(|(start, _)| reason.starts_with(start)) {
        Some((start, fault)) => {
            fixed(ErrorKind::UnusableAnswer(fault), format!("received invalid webhook response: {start} ..."))
        }
        None => fixed(ErrorKind::BadResponse(None), "received invalid webhook response"),
    }
}

/// For an error whose status may be the webhook's, or the one that the apiserver fills in.
fn of_request(reason: &str, status: Option<u64>, server: Option<&WebhookAddress>) -> CallError {
    let begins = |starts: &[&str]| starts.iter().any(|start| reason.starts_with(start));
    let bad_response = |what| fixed(ErrorKind::BadResponse(None), what);
    let is_an_answer = if let Some(request) = reason.strip_prefix("Post \"") {
        match request.split_once("\": ").filter(|(url, _)| is_the_apiservers_url(url, server)) {
            Some((_, transport)) => return of_transport(transport, server),
            None => true,
        }
    } else {
        // These are client-go's own words for the two statuses.
        begins(&["the server is currently unable to handle", "the server rejected our request"])
    };
    // The headers have come, and the body has not.
    if begins(&["unexpected error when reading response body", "stream error when reading response body"]) {
        return if is_timeout(reason) {
            fixed(ErrorKind::Deadline, "error when reading response body: context deadline exceeded")
        } else {
            fixed(ErrorKind::Closed, "error when reading response body: unexpected EOF")
        };
    }
    match status {
        _ if reason == "context deadline exceeded" || begins(&["client rate limiter Wait returned an error"]) => {
            fixed(ErrorKind::Deadline, "context deadline exceeded")
        }
        _ if begins(&["illegal base64 data"]) => bad_response("the response's patch is not base64"),
        _ if begins(&["serializer for"]) => bad_response("the response's content type is not JSON"),
        _ if begins(&["0-length response"]) => bad_response("the response is empty"),
        _ if begins(&["invalid character", "unexpected end of JSON", "couldn't get version/kind"]) => {
            bad_response("the response is not a JSON object")
        }
        _ if begins(&["converting ("]) && reason.contains("AdmissionReview) to (") => {
            fixed(ErrorKind::UnusableAnswer(AnswerFault::WrongVersion), "the response is a review of another version")
        }
        _ if begins(&["Object '", "json: cannot unmarshal", "no kind", "converting ("]) => {
            bad_response("the response could not be decoded as a review")
        }
        Some(status) if is_an_answer => http_status(status),
        _ => bad_response("the response is an error, or could not be decoded as a review"),
    }
}

/// The apiserver ends each webhook's URL with its timeout. An answer may quote some request of the webhook's own.
fn is_the_apiservers_url(url: &str, server: Option<&WebhookAddress>) -> bool {
    // The path may have lost its middle, so it is left out.
    let authority = url.strip_prefix("https://").and_then(|rest| rest.split(['/', '?']).next()).unwrap_or_default();
    let host = host_and_port(&format!("https://{authority}")).map(|(host, _)| host);
    url.rsplit_once("?timeout=").is_some_and(|(_, timeout)| timeout.len() <= 12)
        && server.is_none_or(|server| host.is_ok_and(|host| host == server.host()))
}

fn in_the_transports_words(error: CallError, server: Option<&WebhookAddress>) -> CallError {
    let host = server.map(WebhookAddress::host);
    let lists_names = error.kind == ErrorKind::Certificate(CertificateFault::WrongName);
    let is_a_host_name = |word: &str| {
        word.len() <= 100 && word.bytes().all(|it| matches!(it, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'-' | b'*'))
    };
    let is_safe = |word: &str| {
        let word = word.trim_matches(['(', ')', ',', ':', ';', '"', '=', '.']);
        let is_an_address = |part: &str| part.parse::<SocketAddr>().is_ok() || part.parse::<IpAddr>().is_ok();
        word.is_empty()
            || TRANSPORT_WORDS.split(' ').any(|own| own.eq_ignore_ascii_case(word))
            || word.split("->").all(is_an_address)
            || host.as_deref() == Some(word)
            || (lists_names && is_a_host_name(word))
            || humantime::parse_rfc3339(word).is_ok()
    };
    let filtered = |text: &str| {
        let mut words = Vec::from_iter(text.split(' ').map(|word| if is_safe(word) { word } else { "..." }));
        words.dedup_by(|one, other| *one == "..." && *other == "...");
        words.join(" ")
    };
    let kind = match error.kind {
        ErrorKind::Certificate(CertificateFault::Other(why)) => {
            ErrorKind::Certificate(CertificateFault::Other(filtered(&why)))
        }
        ErrorKind::Tls(TlsFault::Other(why)) => ErrorKind::Tls(TlsFault::Other(filtered(&why))),
        // Its text is a fixed phrase.
        ErrorKind::BadResponse(_) | ErrorKind::ProxyRefused(_) => return error,
        kind => kind,
    };
    CallError { kind, text: filtered(&error.text) }
}

/// For the error of a call that is not an admission's. `reason` is its whole message.
pub fn of_attempt(reason: &str) -> CallError {
    of_request(reason, None, None)
}

/// For an error that is known to be the HTTP transport's.
pub fn of_transport(message: &str, server: Option<&WebhookAddress>) -> CallError {
    in_the_transports_words(go_errors::classify(message), server)
}

/// For the message of an APIService that is not available. It may quote the server's answer.
pub fn of_condition(reason: &str, message: &str, server: &WebhookAddress) -> CallError {
    let status = || message.split_once("bad status from ")?.1.rsplit(' ').next()?.parse().ok();
    match (reason, message.split_once(": Get \"").and_then(|(_, request)| request.split_once("\": "))) {
        ("ServiceNotFound", _) => fixed(ErrorKind::ServiceMissing, "its Service is not present"),
        ("ServicePortError", _) => fixed(ErrorKind::ServiceMissing, "its Service is not listening on that port"),
        ("EndpointsNotFound" | "MissingEndpoints", _) => fixed(ErrorKind::NoEndpoints, "it has no ready endpoint"),
        (_, Some((_, transport))) => of_transport(transport, Some(server)),
        _ if is_timeout(message) || message.contains("timed out") => fixed(ErrorKind::Timeout, "its check timed out"),
        _ => status().map_or_else(unread, http_status),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::TunnelError;

    #[test]
    fn each_message_gets_its_kind_and_keeps_its_secrets() {
        use ErrorKind::*;
        let post = |error: &str| {
            format!(r#"failed to call webhook: Post "https://a.b.svc:443/TOP-SECRET?timeout=3s": {error}"#)
        };
        let connect =
            |status: &str| post(&format!("proxy error from /run/tunnel while dialing 10.0.0.1:8443, code {status}"));
        let answer = |body: &str| format!("failed to call webhook: {body}");
        let dial = |address: &str, errno| Dial { address: address.parse().ok(), errno: Some(errno) };
        let x509 = |what: &str| post(&format!("tls: failed to verify certificate: x509: certificate {what}"));
        let table = [
            (post("context deadline exceeded"), 503, Deadline),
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
            (post("Forbidden"), 503, ProxyRefused(403)),
            (post("Service Unavailable"), 503, ProxyRefused(503)),
            (post("Proxy Authentication Required"), 503, ProxyRefused(407)),
            (post("No agent available"), 503, Tunnel(TunnelError::Broken)),
            (connect("500: 500 Internal Server Error"), 503, Tunnel(TunnelError::Broken)),
            (connect("502: 502 TOP-SECRET"), 503, Tunnel(TunnelError::PodUnreachable)),
            (connect("503: 503 Service Unavailable"), 503, Tunnel(TunnelError::PodUnreachable)),
            (connect("504: 504 Gateway Timeout"), 503, Tunnel(TunnelError::PodSilent)),
            (
                post("unexpected 130 bytes of buffered data from CONNECT proxy"),
                503,
                Tunnel(TunnelError::PodUnreachable),
            ),
            (
                post(r#"dialing proxy "10.0.0.1:9443" failed: dial tcp 10.0.0.1:9443: connect: connection refused"#),
                503,
                Tunnel(TunnelError::Broken),
            ),
            (post("Address is not allowed"), 503, Tunnel(TunnelError::AddressNotAllowed)),
            (post("EOF"), 503, Closed),
            (post("EOF"), 400, Closed),
            (answer("the server rejected our request for an unknown reason"), 400, BadResponse(Some(400))),
            (answer(r#"Post "https://x?timeout=5s": TOP-SECRET"#), 400, BadResponse(Some(400))),
            (post("TOP-SECRET"), 503, Other),
            (post("tls: TOP-SECRET"), 400, Tls(TlsFault::Other("tls: ...".into()))),
            (x509("TOP-SECRET"), 503, Certificate(CertificateFault::Other("certificate ...".into()))),
            (answer("illegal base64 data at input byte 0"), 503, BadResponse(None)),
            (answer("invalid character '<' looking for beginning of value"), 503, BadResponse(None)),
            (post(r#"http2: server sent GOAWAY and closed the connection; debug="TOP-SECRET""#), 503, Closed),
            (
                x509(
                    "has expired or is not yet valid: current time 2026-01-01T00:00:00Z is after 2020-01-01T00:00:00Z",
                ),
                503,
                Certificate(CertificateFault::ChainOutOfDate { is_early: false }),
            ),
            (
                x509(
                    "has expired or is not yet valid: current time 2026-01-01T00:00:00Z is before 2030-01-01T00:00:00Z",
                ),
                503,
                Certificate(CertificateFault::ChainOutOfDate { is_early: true }),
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
            (post("remote error: tls: certificate required"), 503, Tls(TlsFault::WantsClientCertificate)),
            (post("remote error: tls: unknown certificate authority"), 503, Tls(TlsFault::RefusesClientCertificate)),
            (post("tls: server selected unsupported protocol version 301"), 503, Tls(TlsFault::NoCommonVersion)),
            (
                "received invalid webhook response: validating webhook may not return response.patch".into(),
                503,
                UnusableAnswer(AnswerFault::PatchFromValidating),
            ),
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
            (answer("TOP-SECRET"), 503, BadResponse(None)),
            (answer("the server is currently unable to handle the request"), 503, BadResponse(Some(503))),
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
                Deadline,
            ),
            (
                r#"received invalid webhook response: expected response.uid="1", got "TOP-SECRET""#.into(),
                503,
                UnusableAnswer(AnswerFault::WrongUid),
            ),
            (
                "could not get REST client: unable to load root certificates: unable to parse bytes as PEM block"
                    .into(),
                500,
                Certificate(CertificateFault::BadBundle),
            ),
            ("TOP-SECRET".into(), 503, Other),
        ];
        let server = WebhookAddress::Service { name: crate::model::ServiceName::new("b", "a"), port: 443 };
        for (message, status, kind) in table {
            let error = of_admission(&message, Some(status), Some(&server));
            assert_eq!(error.kind, kind, "{message}");
            assert!(!format!("{error:?}").contains("SECRET"), "{error:?}");
        }
    }
}
