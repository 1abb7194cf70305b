//! Decoding the uprobes' records. They are copies of another process's memory, so each is
//! checked for sense.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use hookwatch_common::{CallHeader, function::*};

use crate::{
    model::{FailurePolicy, Moment, Pid, ServiceName, WebhookAddress, WebhookKind, WebhookName},
    observe::cluster::objects::host_and_port,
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
    DialHost(String),
    DialAddress(Option<SocketAddr>),
    ConversionAnswered,
    ConversionFailed {
        took: Duration,
    },
    /// The first field of the error inside a `url.Error`. For several types that is a message.
    UrlError(String),
    CertificateError,
    StatusError(u64),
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
    Some(FunctionEntry {
        pid,
        goroutine: header.goroutine,
        at,
        arguments: arguments(&header, [text(0), text(1), text(2)]),
    })
}

/// Constant strings lie in pages that may not be in memory, so they are told by their lengths.
fn arguments(header: &CallHeader, texts: [&[u8]; 3]) -> Option<Arguments> {
    let [first, second, third] = header.numbers;
    let webhook = |kind| Some(WebhookName::new(name(texts[0])?, kind));
    let step =
        if usize::from(header.step_length) == "admit".len() { WebhookKind::Mutating } else { WebhookKind::Validating };
    let took = || Some(Duration::from_nanos(first)).filter(|took| *took < LONGEST_CALL);
    let message = || {
        let gap = if first > (texts[1].len() + texts[2].len()) as u64 { " ... " } else { "" };
        String::from_utf8_lossy(&[texts[1], gap.as_bytes(), texts[2]].concat()).into_owned()
    };
    Some(match header.function {
        CALL_VALIDATING | CALL_MUTATING => {
            let kind = if header.function == CALL_MUTATING { WebhookKind::Mutating } else { WebhookKind::Validating };
            let policies = [(FailurePolicy::Fail, "Fail".len()), (FailurePolicy::Ignore, "Ignore".len())];
            let failure_policy =
                policies.into_iter().find(|(_, length)| *length as u64 == third).map(|(policy, _)| policy);
            let timeout_seconds = (1..=30).contains(&first).then_some(first as u32);
            let server = if texts[2].is_empty() { url(texts[1]) } else { service(texts[1], texts[2], second) };
            Arguments::Call { webhook: WebhookName { failure_policy, timeout_seconds, ..webhook(kind)? }, server }
        }
        OBSERVE_END if second < 1000 && third <= 1 => {
            Arguments::End { webhook: webhook(step)?, took: took()?, status: second, rejected: third == 1 }
        }
        OBSERVE_REJECTION => {
            use RejectionType::*;
            let types =
                [(Denied, "no_error"), (CallFailed, "calling_webhook_error"), (Internal, "apiserver_internal_error")];
            Arguments::Rejection(types.into_iter().find(|(_, label)| label.len() as u64 == first)?.0)
        }
        OBSERVE_FAIL_OPEN => Arguments::FailOpen(webhook(step)?),
        CALL_ERROR => Arguments::CallError(message()),
        DIAL_HOST => Arguments::DialHost(String::from_utf8_lossy(texts[1]).to_lowercase()),
        DIAL_ADDRESS => {
            let ip = <[u8; 4]>::try_from(texts[1])
                .map(IpAddr::from)
                .or_else(|_| <[u8; 16]>::try_from(texts[1]).map(IpAddr::from));
            Arguments::DialAddress(
                ip.ok().zip(first.try_into().ok()).map(|(ip, port)| SocketAddr::new(ip.to_canonical(), port)),
            )
        }
        CALL_CONVERSION => Arguments::Call { webhook: webhook(WebhookKind::Conversion)?, server: authority(texts[1]) },
        CONVERSION_ANSWERED => Arguments::ConversionAnswered,
        CONVERSION_FAILED => Arguments::ConversionFailed { took: took()? },
        URL_ERROR => Arguments::UrlError(message()),
        CERTIFICATE_ERROR => Arguments::CertificateError,
        STATUS_ERROR => Arguments::StatusError(first),
        _ => return None,
    })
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
    let authority = bytes.strip_prefix(b"https://")?.split(|byte| *byte == b'/').next()?;
    host_and_port(&format!("https://{}", str::from_utf8(authority).ok()?))
        .ok()
        .map(|(host, port)| WebhookAddress::Url { host, port })
}

/// The apiserver calls a Service as `NAME.NAMESPACE.svc`.
fn authority(bytes: &[u8]) -> Option<WebhookAddress> {
    let (host, port) = host_and_port(&format!("https://{}", str::from_utf8(bytes).ok()?)).ok()?;
    Some(match host.strip_suffix(".svc").and_then(|rest| rest.split_once('.')) {
        Some((own, namespace)) => WebhookAddress::Service { name: ServiceName::new(namespace, own), port },
        None => WebhookAddress::Url { host, port },
    })
}
