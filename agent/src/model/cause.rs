//! The names of the causes. Each has its `Definition` in `diagnose::causes`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

/// In the order of a packet's way, which is also the order in which their rules are tried.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
    Display,
    VariantArray,
    clap::ValueEnum,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Cause {
    LinkDown,
    NoSourceAddress,
    NoRoute,
    PortsExhausted,
    NoEndpoints,
    DeniedLocally,
    StaleBackend,
    ConntrackFull,
    NeighbourUnreachable,
    DroppedLocally,
    NoServiceRule,
    ConntrackLost,
    Refused,
    IcmpUnreachable,
    SynUnanswered,
    MtuBlackhole,
    PeerSilent,
    TlsStalled,
    SlowResponse,
    Reset,
    ServiceMissing,
    DnsFailed,
    CertificateInvalid,
    NotTls,
    TlsFailed,
    BadResponse,
    ServiceUnusable,
    TunnelFailed,
    BackendUnreachable,
    ApiUnavailable,
    ApiserverUnreachable,
    TimeoutExceedsLease,
    ProxyIntercepts,
    Tunnelled,
    FamilyMismatch,
    CertificateExpiring,
    LatencyNearTimeout,
    BlocksOwnPods,
    BlocksRecovery,
    SingleReplica,
    CannotRestart,
    BlocksDrain,
    DrainCausesOutage,
    Bypassed,
    /// Also what a cause from a later release reads as.
    #[serde(other)]
    Unknown,
}

/// The steps of a call, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Hop {
    Apiserver,
    Address,
    Route,
    Translation,
    /// This host's own.
    Firewall,
    Network,
    Backend,
    #[strum(serialize = "TLS")]
    Tls,
    Answer,
}

impl Cause {
    /// Whether the network has done its part, and the server has not.
    pub fn is_the_servers_fault(self) -> bool {
        use Cause::*;
        matches!(
            self,
            Refused
                | BackendUnreachable
                | TlsStalled
                | NotTls
                | TlsFailed
                | CertificateInvalid
                | BadResponse
                | Reset
                | SlowResponse
        )
    }
}
