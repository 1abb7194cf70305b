//! From a Go error that nobody has formatted to the message that Go would give it. One table of
//! messages then serves every kind of call.

use std::net::SocketAddr;

use hookwatch_common::{error_context::*, go_type::*};

use crate::{
    model::{CallError, ErrorKind, TLS_ALERTS, WebhookAddress},
    observe::{go_errors, webhook_errors},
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
        self.kind() == CANCELLED || (self.kind() == MESSAGE && self.innermost().ends_with(CANCELLED_MESSAGE))
    }

    /// `None` for an HTTP status, which another function has shown.
    pub fn interpret(&self, server: Option<&WebhookAddress>) -> Option<CallError> {
        let innermost = self.innermost();
        let message = match self.dialled {
            _ if self.kind() == API_STATUS => return None,
            _ if !self.is(IN_REQUEST) && self.kind() != TIMEOUT => return Some(webhook_errors::of_attempt(&innermost)),
            _ if self.is(IN_PROXY_DIAL) && self.kind() != TLS_ALERT => format!("proxyconnect tcp: {innermost}"),
            _ if self.is(IN_UNIX_DIAL) => format!("dial unix ...: {innermost}"),
            _ if self.kind() == DNS_ERROR => innermost,
            _ if self.is(IN_VERIFICATION) => format!("tls: failed to verify certificate: {innermost}"),
            Some(address) => format!("dial tcp {address}: {innermost}"),
            None => innermost,
        };
        let error = webhook_errors::of_transport(&message, server);
        Some(if error.kind == ErrorKind::Other && message.is_empty() { webhook_errors::unread() } else { error })
    }

    fn innermost(&self) -> String {
        let constant = || CONSTANT_MESSAGES.into_iter().find(|message| message.len() as u64 == self.number);
        let message = match self.kind() {
            MESSAGE if self.message.is_empty() => constant().unwrap_or_default(),
            MESSAGE => &self.message,
            ERRNO => return go_errors::errno_text(self.number as i32),
            CERTIFICATE_INVALID if self.number == EXPIRED => {
                return format!("x509: certificate has expired or is not yet valid: {}", self.message);
            }
            CERTIFICATE_INVALID => "x509: certificate is invalid",
            WRONG_NAME => "x509: cannot validate certificate for this name",
            UNKNOWN_AUTHORITY => "x509: certificate signed by unknown authority",
            DNS_ERROR => "dial tcp: lookup failed",
            TIMEOUT if self.dialled.is_some() => "i/o timeout",
            TIMEOUT => "context deadline exceeded",
            HANDSHAKE_TIMEOUT => "net/http: TLS handshake timeout",
            TLS_ALERT => {
                let known = TLS_ALERTS.into_iter().find(|(number, ..)| *number == self.number as u8);
                return format!("remote error: tls: {}", known.map_or("handshake failed", |(_, words, _)| words));
            }
            NOT_TLS => "tls: first record does not look like a TLS handshake",
            STREAM_ENDED => "stream error",
            _ => "",
        };
        message.to_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::CertificateFault;

    #[test]
    fn each_type_gets_the_kind_of_its_message() {
        let pod: SocketAddr = "10.0.0.1:443".parse().unwrap();
        let refused = libc::ECONNREFUSED as u64;
        let table = [
            (ERRNO, IN_TCP_DIAL, refused, "", ErrorKind::Dial { address: Some(pod), errno: Some(libc::ECONNREFUSED) }),
            (ERRNO, IN_TCP_DIAL | IN_PROXY_DIAL, refused, "", ErrorKind::Proxy),
            (ERRNO, 0, libc::ECONNRESET as u64, "", ErrorKind::Closed),
            (TIMEOUT, IN_TCP_DIAL, 0, "", ErrorKind::DialTimeout),
            (TIMEOUT, 0, 0, "", ErrorKind::Timeout),
            (MESSAGE, 0, 3, "", ErrorKind::Closed),
            (MESSAGE, 0, 47, "", ErrorKind::NotTls),
            (MESSAGE, 0, 10, "TOP-SECRET", ErrorKind::Other),
            (TLS_ALERT, IN_PROXY_DIAL, 42, "", ErrorKind::Tls(crate::model::TlsFault::WantsClientCertificate)),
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
