//! Having the apiserver dial a pod, which tests the control plane's own way to it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug)]
pub struct PodPort {
    pub namespace: String,
    pub pod: String,
    pub port: u16,
}

#[derive(Clone, Debug)]
pub struct Relay {
    pub to: PodPort,
    /// With no answer by then, the pod is also tried in other ways.
    pub patience: Duration,
}

use super::{CallError, TunnelError, TunnelKind};

/// What the apiserver says of one request that it was to pass on.
#[derive(Clone, Debug, PartialEq)]
pub enum RelayReply {
    /// The pod's own HTTP status.
    Answered(u16),
    /// The pod ended the connection, or refused the apiserver's TLS.
    HungUp,
    Refused,
    NotTls,
    HandshakeTimedOut,
    /// An ICMP error, or no route on the apiserver's host.
    Unreachable,
    DialTimedOut,
    /// The apiserver itself said nothing in time.
    Silence,
    /// With the apiserver's error, if it gave one.
    Tunnel(TunnelError, Option<String>),
    /// The apiserver's dial failed with this error, which hookwatch does not know.
    Failed(String),
    /// The request is itself subject to this webhook, and the call to that failed.
    WebhookFailed {
        name: String,
        error: CallError,
    },
    /// Why this way of testing cannot work here, as for want of a permission.
    NotPossible(String),
    /// Why a test that should have worked says nothing about the pod.
    Inconclusive(String),
}

impl RelayReply {
    /// The apiserver's own words, where they add to the verdict.
    pub fn error(&self) -> Option<&str> {
        match self {
            Self::Tunnel(_, error) => error.as_deref(),
            Self::Failed(error) => Some(error),
            _ => None,
        }
    }

    pub fn is_from_the_pod(&self) -> bool {
        matches!(self, Self::Answered(_) | Self::HungUp | Self::Refused | Self::NotTls)
    }
}

#[derive(Clone, Debug)]
pub struct Relayed {
    pub https: RelayReply,
    /// Plain HTTP to the same port, if HTTPS was slow.
    pub plain: Option<RelayReply>,
    /// Another port of the pod that was reached, if HTTPS was slow.
    pub other_port: Option<u16>,
    /// The tunnel that the apiserver dials through. That is asked only if the pod gave no answer.
    pub tunnel: Option<TunnelKind>,
}

impl From<RelayReply> for Relayed {
    fn from(https: RelayReply) -> Self {
        Self { https, plain: None, other_port: None, tunnel: None }
    }
}

/// Who runs the control plane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Provider {
    Gke,
    Eks,
    Aks,
}

impl Provider {
    /// `version` is the API's `gitVersion`, and `host` its name.
    pub fn recognise(version: &str, host: &str) -> Option<Self> {
        // The version of AKS is upstream's.
        let marks = [
            (Self::Gke, Some("-gke."), ".gke.goog"),
            (Self::Eks, Some("-eks-"), ".eks.amazonaws.com"),
            (Self::Aks, None, ".azmk8s.io"),
        ];
        marks
            .into_iter()
            .find(|(_, build, domain)| build.is_some_and(|build| version.contains(build)) || host.ends_with(domain))
            .map(|(provider, ..)| provider)
    }
}
