//! Decoding the uprobes' records. They are copies of another process's memory, so each is
//! checked for sense.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use hookwatch_common::{CallHeader, RawSocket, function::*};

use super::typed_errors::TypedError;
use crate::{
    model::{
        CallSocket, CertificateDates, FailurePolicy, FlowKey, Moment, Pid, Protocol, ServiceName, WebhookAddress,
        WebhookKind, WebhookName,
    },
    observe::{bpf::decode::address, cluster::objects::host_and_port},
};

/// No call takes this long, so a larger number was not a duration.
const LONGEST_CALL: Duration = Duration::from_secs(3600);

#[derive(Debug)]
pub struct FunctionEntry {
    pub pid: Pid,
    pub goroutine: u64,
    pub at: Moment,
    /// `None` where they make no sense: the function's signature may have changed.
    pub arguments: Option<Arguments>,
}

#[derive(Debug)]
pub enum Arguments {
    Call {
        webhook: WebhookName,
        server: Option<WebhookAddress>,
        is_a_test: bool,
    },
    End {
        webhook: WebhookName,
        took: Duration,
        status: u64,
        rejected: bool,
    },
    Rejection(RejectionType),
    FailOpen(WebhookName),
    /// It may lack its middle, and it must not be printed.
    CallError(String),
    ConversionAnswered,
    ConversionFailed {
        took: Duration,
    },
    UrlError(TypedError),
    StatusError(u64),
    /// An attempt at an authentication, authorization or audit call is over.
    AttemptEnded(TypedError),
    ProxyAnswered(u64),
    /// Its message must not be printed.
    ProxyFailed(String),
    /// The aggregator has answered in the place of this API.
    ProxyRefused(WebhookName, u64),
    Transport(TransportStep),
    Certificate(CertificateDates),
    /// It is about no call that is counted.
    Unrelated,
}

/// What Go's HTTP transport does for a request. The numbers are addresses in the apiserver.
#[derive(Clone, Copy, Debug)]
pub enum TransportStep {
    /// The request's goroutine asks for a new connection.
    DialQueued {
        request: u64,
    },
    /// Another goroutine takes that up, and the next three steps are that one's.
    DialBegan {
        request: u64,
    },
    Connect(CallSocket),
    TunnelAsked(Option<SocketAddr>),
    Handshake {
        connection: u64,
        socket: Option<CallSocket>,
    },
    /// `connection` is 0 if it could not be read.
    Send {
        connection: u64,
        socket: Option<CallSocket>,
        protocol: Protocol,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RejectionType {
    Denied,
    CallFailed,
    /// The apiserver could not use the answer, a patch for example.
    Internal,
}

pub fn decode(bytes: &[u8]) -> Option<FunctionEntry> {
    let (header, rest) = bytes.split_at_checked(size_of::<CallHeader>())?;
    let (header, size): (CallHeader, _) = (bytemuck::pod_read_unaligned(header), rest.len() / 3);
    let text = |index: usize| &rest[index * size..][..size.min(header.lengths[index].into())];
    let (pid, at) = (Pid(header.pid), Moment(Duration::from_nanos(header.now)));
    let arguments = match header.function {
        CONNECT | HANDSHAKE | SEND_HTTP1 | SEND_HTTP2 => socket_step(&header, rest, at).map(Arguments::Transport),
        _ => arguments(&header, [text(0), text(1), text(2)]),
    };
    Some(FunctionEntry { pid, goroutine: header.goroutine, at, arguments })
}

fn socket_step(header: &CallHeader, rest: &[u8], at: Moment) -> Option<TransportStep> {
    let raw: RawSocket = bytemuck::pod_read_unaligned(rest.get(..size_of::<RawSocket>())?);
    let (asked, key) = (address(raw.asked), FlowKey(raw.flow));
    if header.function == CONNECT {
        return Some(TransportStep::Connect(CallSocket::Connecting { asked, partial_key: key, at }));
    }
    let flow = (raw.flow != 0).then_some(key);
    let socket = CallSocket::Open { asked, flow, local: address(raw.local), peer: address(raw.peer) };
    let (connection, socket) = (header.numbers[0], (asked.port() != 0).then_some(socket));
    if header.function == HANDSHAKE {
        return Some(TransportStep::Handshake { connection, socket });
    }
    Some(TransportStep::Send {
        connection,
        socket,
        protocol: if header.function == SEND_HTTP1 { Protocol::Http1 } else { Protocol::Http2 },
    })
}

/// Constant strings lie in pages that may not be in memory, so they are told by their lengths.
fn arguments(header: &CallHeader, texts: [&[u8]; 3]) -> Option<Arguments> {
    let [first, second, third] = header.numbers;
    let webhook = |kind| Some(WebhookName::new(name(texts[0])?, kind));
    let observed = || admission_webhook(texts[0], header.step_length.into());
    let took = || Some(Duration::from_nanos(first)).filter(|took| *took < LONGEST_CALL);
    let message = || {
        let gap = if first > (texts[1].len() + texts[2].len()) as u64 { " ... " } else { "" };
        String::from_utf8_lossy(&[texts[1], gap.as_bytes(), texts[2]].concat()).into_owned()
    };
    let call = |webhook, server| Arguments::Call { webhook, server, is_a_test: header.is_a_test == 1 };
    let of_a_file = |kind: WebhookKind| call(WebhookName::new(kind.to_string(), kind), host(texts[1]));
    Some(match header.function {
        CALL_VALIDATING | CALL_MUTATING => {
            let kind = if header.function == CALL_MUTATING { WebhookKind::Mutating } else { WebhookKind::Validating };
            let policies = [(FailurePolicy::Fail, "Fail".len()), (FailurePolicy::Ignore, "Ignore".len())];
            let failure_policy =
                policies.into_iter().find(|(_, length)| *length as u64 == third).map(|(policy, _)| policy);
            let timeout_seconds = (1..=30).contains(&first).then_some(first as u32);
            let server = if texts[2].is_empty() { url(texts[1]) } else { service(texts[1], texts[2], second) };
            call(WebhookName { failure_policy, timeout_seconds, ..webhook(kind)? }, server)
        }
        // A denial may give any code.
        OBSERVE_END if second <= i32::MAX as u64 && third <= 1 => {
            Arguments::End { webhook: observed()?, took: took()?, status: second, rejected: third == 1 }
        }
        OBSERVE_REJECTION => {
            use RejectionType::*;
            let types =
                [(Denied, "no_error"), (CallFailed, "calling_webhook_error"), (Internal, "apiserver_internal_error")];
            Arguments::Rejection(types.into_iter().find(|(_, label)| label.len() as u64 == first)?.0)
        }
        OBSERVE_FAIL_OPEN => Arguments::FailOpen(observed()?),
        CALL_ERROR => Arguments::CallError(message()),
        CALL_CONVERSION => call(webhook(WebhookKind::Conversion)?, authority(texts[1])),
        CONVERSION_ANSWERED => Arguments::ConversionAnswered,
        CONVERSION_FAILED => Arguments::ConversionFailed { took: took()? },
        URL_ERROR => Arguments::UrlError(typed_error(header, texts)),
        STATUS_ERROR => Arguments::StatusError(first),

        CALL_AGGREGATED | PROXY_REFUSED => match aggregated_api(&[texts[0], texts[2]].concat()) {
            Some(webhook) if header.function == PROXY_REFUSED => Arguments::ProxyRefused(webhook, first),
            Some(webhook) => call(webhook, host(texts[1])),
            None => Arguments::Unrelated,
        },
        PROXY_ANSWERED => Arguments::ProxyAnswered(first),
        PROXY_FAILED => Arguments::ProxyFailed(message()),

        CALL_AUTHENTICATION => of_a_file(WebhookKind::Authentication),
        CALL_AUTHORIZATION => of_a_file(WebhookKind::Authorization),
        CALL_AUDIT => of_a_file(WebhookKind::Audit),
        ATTEMPT_ENDED => Arguments::AttemptEnded(typed_error(header, texts)),

        DIAL_QUEUED => Arguments::Transport(TransportStep::DialQueued { request: first }),
        DIAL_BEGAN => Arguments::Transport(TransportStep::DialBegan { request: first }),
        TUNNEL_ASKED => {
            Arguments::Transport(TransportStep::TunnelAsked(String::from_utf8_lossy(texts[1]).parse().ok()))
        }

        CERTIFICATE => crate::observe::certificate_dates::of_served(&texts.concat())
            .map_or(Arguments::Unrelated, Arguments::Certificate),
        _ => return None,
    })
}

/// A webhook as the apiserver's metrics name it: with a step that is `admit` or `validate`.
pub fn admission_webhook(own: &[u8], step_length: usize) -> Option<WebhookName> {
    let kind = if step_length == "admit".len() { WebhookKind::Mutating } else { WebhookKind::Validating };
    Some(WebhookName::new(name(own)?, kind))
}

fn typed_error(header: &CallHeader, texts: [&[u8]; 3]) -> TypedError {
    let [type_and_context, number, port] = header.numbers;
    let ip =
        <[u8; 4]>::try_from(texts[0]).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(texts[0]).map(IpAddr::from));
    let dialled = ip.ok().zip(port.try_into().ok()).map(|(ip, port)| SocketAddr::new(ip.to_canonical(), port));
    TypedError { type_and_context, number, dialled, message: String::from_utf8_lossy(texts[1]).into() }
}

/// The APIService of a path such as `/apis/metrics.k8s.io/v1beta1/pods`. The rest of the path is not kept.
fn aggregated_api(path: &[u8]) -> Option<WebhookName> {
    let mut parts = path.strip_prefix(b"/apis/")?.split(|byte| *byte == b'/');
    let (group, version) = (name(parts.next()?)?, name(parts.next()?)?);
    Some(WebhookName::new(format!("{version}.{group}"), WebhookKind::Aggregated))
}

/// The names of webhooks, CRDs, Services and namespaces are all DNS names.
fn name(bytes: &[u8]) -> Option<&str> {
    let is_name = (1..=253).contains(&bytes.len())
        && bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || b".-".contains(byte));
    str::from_utf8(bytes).ok().filter(|_| is_name)
}

fn service(namespace: &[u8], own: &[u8], port: u64) -> Option<WebhookAddress> {
    let port = u16::try_from(port).ok().map(|port| if port == 0 { 443 } else { port })?;
    Some(WebhookAddress::Service { name: ServiceName::new(name(namespace)?, name(own)?), port })
}

/// Keeps only the host and the port.
fn url(bytes: &[u8]) -> Option<WebhookAddress> {
    host(bytes.strip_prefix(b"https://")?.split(|byte| *byte == b'/').next()?)
}

fn host(authority: &[u8]) -> Option<WebhookAddress> {
    let (host, port) = host_and_port(&format!("https://{}", str::from_utf8(authority).ok()?)).ok()?;
    Some(WebhookAddress::Url { host, port })
}

/// The apiserver calls a Service as `NAME.NAMESPACE.svc`.
fn authority(bytes: &[u8]) -> Option<WebhookAddress> {
    let server = host(bytes)?;
    Some(match server.host().strip_suffix(".svc").and_then(|rest| rest.split_once('.')) {
        Some((own, namespace)) => {
            WebhookAddress::Service { name: ServiceName::new(namespace, own), port: server.port() }
        }
        None => server,
    })
}
