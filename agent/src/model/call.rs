//! The apiserver's calls to webhooks, as the uprobes show them.

use std::{net::SocketAddr, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

use super::{CertificateFault, Finding, Moment, Pid, WebhookAddress, WebhookKind, WebhookName};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CallId(pub u64);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CallReport {
    pub pid: Pid,
    pub at: Moment,
    pub step: CallStep,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CallStep {
    Started {
        id: CallId,
        webhook: WebhookName,
        #[serde(rename = "client")]
        server: Option<WebhookAddress>,
    },
    /// It may have started before the uprobes were attached.
    Ended { id: CallId, webhook: WebhookName, took: Duration, result: CallResult },
    /// The process's calls of these kinds are seen from now on, and no others.
    Watching(Vec<WebhookKind>),
    /// The process dialled `address` for an HTTP request to `host`, a name and a port.
    Dialled { host: String, address: SocketAddr },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CallResult {
    /// Allowed or denied.
    Answered,
    /// Whoever made the request hung up.
    Cancelled,
    Rejected(CallError),
    AdmittedUnchecked(CallError),
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, Display, VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    Answered,
    Rejected,
    AdmittedUnchecked,
    Cancelled,
}

impl CallResult {
    pub fn outcome(&self) -> Outcome {
        match self {
            Self::Answered => Outcome::Answered,
            Self::Cancelled => Outcome::Cancelled,
            Self::Rejected(_) => Outcome::Rejected,
            Self::AdmittedUnchecked(_) => Outcome::AdmittedUnchecked,
        }
    }
}

/// The apiserver's own reason for a failed call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CallError {
    pub kind: ErrorKind,
    /// Safe to print: it holds no URL, and nothing of the webhook's answer.
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ErrorKind {
    /// Only the flows can say what it waited for.
    Timeout,
    DialTimeout,
    HandshakeTimeout,
    /// Either may be unknown.
    Dial {
        address: Option<SocketAddr>,
        errno: Option<i32>,
    },
    /// The peer closed or reset the connection, or the stream.
    Closed,
    Certificate(CertificateFault),
    NotTls,
    Tls,
    /// With the HTTP status, if that was what was wrong.
    BadResponse(Option<u16>),
    Dns,
    ServiceMissing,
    NoEndpoints,
    ServiceUnusable,
    Proxy,
    /// The egress proxy or tunnel gave an error, for this backend if it says so.
    Egress(Option<SocketAddr>),
    Other,
}

impl ErrorKind {
    pub fn is_timeout(&self) -> bool {
        matches!(self, Self::Timeout | Self::DialTimeout | Self::HandshakeTimeout)
    }
}

/// A `call_failed` event.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct FailedCall {
    #[serde(flatten)]
    pub finding: Finding,
    pub outcome: Outcome,
    /// The apiserver's reason, with no URL and nothing of the response.
    pub error: String,
}
