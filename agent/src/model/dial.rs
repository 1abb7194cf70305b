//! The handshakes that `check` and `trace` make of their own.

use std::{net::SocketAddr, time::Duration};

use serde::{Deserialize, Serialize};

use super::{CertificateDates, CertificateDetails, CertificateFault, Flow, Symptom, Tcp, Trust};
use crate::model::WebhookKind;

/// One TCP and TLS handshake, as the apiserver would make it.
#[derive(Clone, Debug)]
pub struct Dial {
    pub address: SocketAddr,
    /// If `address` is that of an HTTP proxy: the host and port that it is asked to connect to.
    pub through_proxy_to: Option<String>,
    pub server_name: String,
    pub trust: Trust,
    /// That of the calls which it stands for.
    pub kind: WebhookKind,
    /// For each of the two handshakes.
    pub timeout: Duration,
}

#[derive(Clone, Debug)]
pub struct Dialled {
    pub outcome: DialOutcome,
    pub source: Option<SocketAddr>,
    /// The connection as the BPF programs saw it, if they watched.
    pub flow: Option<Box<Flow>>,
}

#[derive(Clone, Debug)]
pub enum DialOutcome {
    Passed {
        took: Duration,
        certificate: CertificateVerdict,
        served: Option<CertificateDates>,
    },
    BadCertificate(CertificateFault, Option<CertificateDetails>),
    NotTls,
    /// With the status of its answer to the CONNECT, if it gave one.
    ProxyRefused(Option<u16>),
    TlsFailed(TlsFault),
    Failed {
        symptom: Symptom,
        tcp: Option<Tcp>,
    },
    /// This process could not try, for want of descriptors or the like.
    NotTried(String),
    /// A port-forward could not be had, and what a direct dial met says nothing about the pod.
    NotForwarded(String),
}

/// Why a handshake failed, where that was not the server's certificate.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TlsFault {
    WantsClientCertificate,
    /// It does not trust the one that the apiserver has shown.
    RefusesClientCertificate,
    NoCommonVersion,
    /// Servers other than Go's also give this alert to a client with no certificate, in TLS 1.2.
    NoCommonCipher,
    /// As when it has no certificate to show.
    InternalError,
    UnknownName,
    NoCommonProtocol,
    HungUp,
    Other(String),
}

impl TlsFault {
    /// Whether the server has said what is wrong.
    pub fn is_exact(&self) -> bool {
        !matches!(self, Self::HungUp | Self::Other(_))
    }
}

/// The alerts with which a server ends a handshake: the number, Go's words, and what it means.
pub const TLS_ALERTS: [(u8, &str, TlsFault); 12] = [
    (40, "handshake failure", TlsFault::NoCommonCipher),
    (42, "bad certificate", TlsFault::WantsClientCertificate),
    (43, "unsupported certificate", TlsFault::RefusesClientCertificate),
    (45, "expired certificate", TlsFault::RefusesClientCertificate),
    (46, "unknown certificate", TlsFault::RefusesClientCertificate),
    (48, "unknown certificate authority", TlsFault::RefusesClientCertificate),
    (70, "protocol version not supported", TlsFault::NoCommonVersion),
    (71, "insufficient security level", TlsFault::NoCommonCipher),
    (80, "internal error", TlsFault::InternalError),
    (112, "unrecognized name", TlsFault::UnknownName),
    (116, "certificate required", TlsFault::WantsClientCertificate),
    (120, "no application protocol", TlsFault::NoCommonProtocol),
];

#[derive(Clone, Debug)]
pub enum CertificateVerdict {
    Valid(Validity),
    Invalid(CertificateFault),
    /// Why hookwatch cannot tell what the apiserver would say.
    Untested(String),
    /// The apiserver is told to accept any.
    NotNeeded,
}

/// Of the certificate that expires first, in a chain that is valid now.
#[derive(Clone, Copy, Debug)]
pub struct Validity {
    pub left: Duration,
    pub whole: Duration,
    pub is_an_authoritys: bool,
}
