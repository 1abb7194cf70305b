//! From the type of a Go error that nobody has formatted to its kind. Only an error that has nothing but a message is
//! read as text.

use std::net::SocketAddr;

use hookwatch_common::{error_context::*, go_type::*};

use crate::{
    model::{CallError, CertificateFault, ErrorKind, TLS_ALERTS, TlsFault, TunnelError, WebhookAddress},
    observe::webhook_errors::{self, fixed},
};

/// What the probe has read of an error and of those that it wraps.
#[derive(Debug, Default)]
pub struct TypedError {
    /// The innermost error's type, and what those around it have shown.
    pub type_and_context: u64,
    /// Its number, or its message's length.
    pub number: u64,
    pub dialled: Option<SocketAddr>,
    /// Empty if it could not be read. It must not be printed.
    pub message: String,
}

/// Constant messages lie in pages that may not be in memory, so they are told by their lengths.
const CONSTANT_MESSAGES: [&str; 6] = [
    "EOF",
    "unexpected EOF",
    CANCELLED_MESSAGE,
    "http2: client connection lost",
    "http: server closed idle connection",
    "http: server gave HTTP response to HTTPS client",
];
const CANCELLED_MESSAGE: &str = "context canceled";
/// x509's number for a certificate that is out of date.
const EXPIRED: u64 = 1;

impl TypedError {
    fn kind(&self) -> u8 {
        self.type_and_context as u8
    }

    fn is(&self, context: u64) -> bool {
        self.type_and_context & context != 0
    }

    pub fn is_nil(&self) -> bool {
        self.type_and_context == u64::from(NIL)
    }

    pub fn is_cancellation(&self) -> bool {
        self.kind() == CANCELLED || (self.kind() == MESSAGE && self.own_message().ends_with(CANCELLED_MESSAGE))
    }

    /// `None` for an HTTP status, which another function has shown.
    pub fn interpret(&self, server: Option<&WebhookAddress>) -> Option<CallError> {
        if self.kind() == API_STATUS {
            // Inside a request's error, it is the apiserver's own, which has found no Service or no endpoint to dial.
            return self.is(IN_REQUEST).then(|| fixed(ErrorKind::Other, "its Service could not be resolved"));
        }
        if !self.is(IN_REQUEST) && self.kind() != TIMEOUT {
            return Some(webhook_errors::of_attempt(self.own_message()));
        }
        let CallError { kind, text } = self.innermost(server);
        Some(match (kind, self.dialled) {
            _ if self.is(IN_PROXY_DIAL) && self.kind() != TLS_ALERT => {
                fixed(ErrorKind::Proxy, format!("proxyconnect tcp: {text}"))
            }
            _ if self.is(IN_UNIX_DIAL) => {
                fixed(ErrorKind::Tunnel(TunnelError::Broken), format!("dial unix ...: {text}"))
            }
            (kind, _) if self.is(IN_VERIFICATION) => {
                let fault = if let ErrorKind::Certificate(fault) = kind {
                    fault
                } else {
                    CertificateFault::Other(text.clone())
                };
                fixed(ErrorKind::Certificate(fault), format!("tls: failed to verify certificate: {text}"))
            }
            (kind @ (ErrorKind::Dns | ErrorKind::Tls(_)), _) | (kind, None) => fixed(kind, text),
            (kind, Some(address)) => fixed(self.of_a_dial(&kind), format!("dial tcp {address}: {text}")),
        })
    }

    fn of_a_dial(&self, innermost: &ErrorKind) -> ErrorKind {
        match (self.kind() == ERRNO).then_some(self.number as i32) {
            Some(libc::ETIMEDOUT) => ErrorKind::DialTimeout,
            None if innermost.is_timeout() => ErrorKind::DialTimeout,
            errno => ErrorKind::Dial { address: self.dialled, errno },
        }
    }

    /// Empty for a type that has more to tell it by.
    fn own_message(&self) -> &str {
        let constant = || CONSTANT_MESSAGES.into_iter().find(|message| message.len() as u64 == self.number);
        match self.kind() {
            MESSAGE if self.message.is_empty() => constant().unwrap_or_default(),
            MESSAGE => &self.message,
            _ => "",
        }
    }

    /// What it would mean with no error around it.
    fn innermost(&self, server: Option<&WebhookAddress>) -> CallError {
        let certificate = |fault, text| fixed(ErrorKind::Certificate(fault), format!("x509: {text}"));
        match self.kind() {
            MESSAGE if !self.own_message().is_empty() => webhook_errors::of_transport(self.own_message(), server),
            ERRNO => of_errno(self.number as i32),
            // Only its message says which of the dates is wrong.
            CERTIFICATE_INVALID if self.number == EXPIRED => webhook_errors::of_transport(
                &format!("x509: certificate has expired or is not yet valid: {}", self.message),
                server,
            ),
            CERTIFICATE_INVALID => {
                certificate(CertificateFault::Other("certificate is invalid".into()), "certificate is invalid")
            }
            WRONG_NAME => certificate(CertificateFault::WrongName, "cannot validate certificate for this name"),
            UNKNOWN_AUTHORITY => {
                certificate(CertificateFault::WrongAuthority, "certificate signed by unknown authority")
            }
            DNS_ERROR => fixed(ErrorKind::Dns, "dial tcp: lookup failed"),
            TIMEOUT if self.dialled.is_some() => fixed(ErrorKind::Timeout, "i/o timeout"),
            TIMEOUT => fixed(ErrorKind::Deadline, "context deadline exceeded"),
            HANDSHAKE_TIMEOUT => fixed(ErrorKind::HandshakeTimeout, "net/http: TLS handshake timeout"),
            TLS_ALERT => of_tls_alert(self.number as u8),
            NOT_TLS => fixed(ErrorKind::NotTls, "tls: first record does not look like a TLS handshake"),
            STREAM_ENDED => fixed(ErrorKind::Closed, "stream error"),
            _ => webhook_errors::unread(),
        }
    }
}

fn of_errno(errno: i32) -> CallError {
    let kind = match errno {
        libc::ECONNRESET | libc::EPIPE => ErrorKind::Closed,
        // The kernel gave up on an open connection.
        libc::ETIMEDOUT | libc::EHOSTUNREACH | libc::ENETUNREACH => ErrorKind::Timeout,
        _ => ErrorKind::Other,
    };
    // The C libraries differ in their words, and this table is the same everywhere.
    fixed(kind, nix::errno::Errno::from_raw(errno).desc().to_lowercase())
}

fn of_tls_alert(alert: u8) -> CallError {
    let unknown = "remote error: tls: handshake failed";
    match TLS_ALERTS.into_iter().find(|(number, ..)| *number == alert) {
        Some((_, words, fault)) => fixed(ErrorKind::Tls(fault), format!("remote error: tls: {words}")),
        None => fixed(ErrorKind::Tls(TlsFault::Other(unknown.into())), unknown),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_type_has_its_kind_in_each_context() {
        let pod: SocketAddr = "10.0.0.1:443".parse().unwrap();
        let refused = libc::ECONNREFUSED as u64;
        let table = [
            (ERRNO, IN_TCP_DIAL, refused, "", ErrorKind::Dial { address: Some(pod), errno: Some(libc::ECONNREFUSED) }),
            (ERRNO, IN_TCP_DIAL | IN_PROXY_DIAL, refused, "", ErrorKind::Proxy),
            (ERRNO, 0, libc::ECONNRESET as u64, "", ErrorKind::Closed),
            (ERRNO, IN_TCP_DIAL, libc::ETIMEDOUT as u64, "", ErrorKind::DialTimeout),
            (ERRNO, 0, libc::EHOSTUNREACH as u64, "", ErrorKind::Timeout),
            (ERRNO, IN_UNIX_DIAL, refused, "", ErrorKind::Tunnel(TunnelError::Broken)),
            (TIMEOUT, IN_TCP_DIAL, 0, "", ErrorKind::DialTimeout),
            (TIMEOUT, 0, 0, "", ErrorKind::Deadline),
            (MESSAGE, 0, 3, "", ErrorKind::Closed),
            (MESSAGE, 0, 47, "", ErrorKind::NotTls),
            (MESSAGE, 0, 10, "TOP-SECRET", ErrorKind::Other),
            (TLS_ALERT, IN_PROXY_DIAL, 42, "", ErrorKind::Tls(TlsFault::WantsClientCertificate)),
            (DNS_ERROR, IN_TCP_DIAL, 0, "", ErrorKind::Dns),
            (WRONG_NAME, IN_VERIFICATION, 0, "", ErrorKind::Certificate(CertificateFault::WrongName)),
            (UNKNOWN_AUTHORITY, 0, 0, "", ErrorKind::Certificate(CertificateFault::WrongAuthority)),
            (
                CERTIFICATE_INVALID,
                0,
                EXPIRED,
                "a is before b",
                ErrorKind::Certificate(CertificateFault::ChainOutOfDate { is_early: true }),
            ),
            (UNKNOWN, 0, 0, "", ErrorKind::Other),
        ];
        for (innermost, context, number, message, kind) in table {
            let error = TypedError {
                type_and_context: u64::from(innermost) | context | IN_REQUEST,
                number,
                dialled: (context & IN_TCP_DIAL != 0).then_some(pod),
                message: message.into(),
            };
            let interpreted = error.interpret(None).unwrap();
            assert_eq!(interpreted.kind, kind, "{error:?}");
            assert!(!interpreted.text.contains("SECRET"));
        }
    }
}
