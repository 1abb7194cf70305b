//! The handshakes that `check` and `trace` make of their own.

use std::{net::SocketAddr, time::Duration};

use super::{CertificateFault, Flow, Symptom, Tcp, Trust};

/// One TCP and TLS handshake, as the apiserver would make it.
#[derive(Clone, Debug)]
pub struct Dial {
    pub address: SocketAddr,
    /// If `address` is that of an HTTP proxy: the host and port that it is asked to connect to.
    pub through_proxy_to: Option<String>,
    pub server_name: String,
    pub trust: Trust,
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
    },
    BadCertificate(CertificateFault),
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
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TlsFault {
    WantsClientCertificate,
    HungUp,
    Other(String),
}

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
