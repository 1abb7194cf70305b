//! The apiserver's calls to webhooks, as the uprobes show them.

use std::{net::SocketAddr, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

use super::{CallWay, CertificateFault, Finding, Moment, Pid, WebhookAddress, WebhookKind, WebhookName};
use crate::model::{CertificateDates, Tally, TlsFault};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Hash)]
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
    /// Its request is one of hookwatch's own dry runs.
    IsATest(CallId),
    /// It may have started before the uprobes were attached.
    Ended { id: CallId, webhook: WebhookName, took: Duration, result: CallResult },
    /// The process's calls of these kinds are seen from now on, and no others.
    Watching(Vec<WebhookKind>),
    /// It has got further on its way to the server.
    Progressed { id: CallId, way: CallWay },
    /// The connection that it is sent on was made with this certificate.
    Certificate { id: CallId, certificate: CertificateDates },
    /// Its end has not been seen, and will not be.
    Lost(CallId),
    /// These have ended while the agent could not keep up, and were only counted.
    Tallied { webhook: WebhookName, tally: Tally },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CallResult {
    Answered,
    /// An admission webhook has answered that the request is not allowed.
    Denied(DenialCode),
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

/// The class of the HTTP status that a denial gives to its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display, VariantArray)]
pub enum DenialCode {
    #[serde(rename = "4xx")]
    #[strum(serialize = "4xx")]
    ClientError,
    /// Often the webhook's own fault, dressed as a decision.
    #[serde(rename = "5xx")]
    #[strum(serialize = "5xx")]
    ServerError,
}

impl CallResult {
    pub fn outcome(&self) -> Outcome {
        match self {
            Self::Answered | Self::Denied(_) => Outcome::Answered,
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
    /// The time of the call or of its request was up. Only the flows can say what it waited for.
    Deadline,
    /// The same for the time of a connection.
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
    Tls(TlsFault),
    /// With the HTTP status, if that was what was wrong.
    BadResponse(Option<u16>),
    UnusableAnswer(AnswerFault),
    Dns,
    ServiceMissing,
    NoEndpoints,
    ServiceUnusable,
    /// The `HTTPS_PROXY` could not be reached.
    Proxy,
    /// The `HTTPS_PROXY` was reached, and refused the CONNECT with this status.
    ProxyRefused(u16),
    /// The egress proxy or tunnel gave an error.
    Tunnel(TunnelError),
    /// The aggregator holds the API to be unavailable, and has not dialled.
    ApiUnavailable,
    Other,
}

/// What is wrong with an answer that could be read as a review.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum AnswerFault {
    /// Or it makes an object that cannot be read. No failure policy applies to this.
    PatchDoesNotApply,
    PatchUndecodable,
    PatchWithoutItsType,
    PatchFromValidating,
    WrongUid,
    WrongVersion,
    NoResponse,
    Conversion,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, PartialOrd, Ord)]
pub enum TunnelError {
    /// The tunnel itself does not work.
    Broken,
    /// Its far end could not connect to the pod, and does not say why.
    PodUnreachable,
    /// Its far end's dial to the pod timed out.
    PodSilent,
    /// The control plane may not dial this address, as on EKS with an overlay network.
    AddressNotAllowed,
}

impl ErrorKind {
    pub fn is_timeout(&self) -> bool {
        matches!(self, Self::Deadline | Self::Timeout | Self::DialTimeout | Self::HandshakeTimeout)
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
