//! The names of the causes. Their rules and wording are in `diagnose::causes`.

use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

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
    Display,
    VariantArray,
    clap::ValueEnum,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Cause {
    NoSourceAddress,
    NoRoute,
    LinkDown,
    PortsExhausted,
    DeniedLocally,
    NoServiceRule,
    NoEndpoints,
    StaleBackend,
    DroppedLocally,
    ConntrackFull,
    ConntrackLost,
    NeighbourUnreachable,
    SynUnanswered,
    IcmpUnreachable,
    MtuBlackhole,
    PeerSilent,
    Refused,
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
    TimeoutExceedsLease,
    ProxyIntercepts,
    Tunnelled,
    FamilyMismatch,
    CertificateExpiring,
    BlocksOwnPods,
    SingleReplica,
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
    Network,
    Backend,
    #[strum(serialize = "TLS")]
    Tls,
    Answer,
}
