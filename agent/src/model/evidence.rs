//! The facts that a finding rests on.

use std::net::{IpAddr, SocketAddr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::Display;

use super::{
    ApiserverCounts, CertificateDetails, CertificateProblem, DeviceProgram, FirewallRule, PodState, Reach, Tunnel,
    WallTime, WebhookName,
};
use crate::model::AnswerFault;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Direction {
    Outbound,
    Inbound,
}

/// One fact that a verdict rests on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Evidence {
    Nat {
        from: SocketAddr,
        to: SocketAddr,
    },
    SocketLb {
        from: SocketAddr,
        to: SocketAddr,
    },
    Untranslated {
        dst: SocketAddr,
    },
    Route {
        dev: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        via: Option<IpAddr>,
    },
    NoRoute {
        to: IpAddr,
        reason: String,
    },
    Addresses {
        held: Vec<String>,
    },
    Link {
        dev: String,
        up: bool,
        carrier: bool,
    },
    Neighbour {
        address: IpAddr,
        dev: String,
    },
    Drop {
        direction: Direction,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        reason: Option<String>,
    },
    Conntrack {
        entries: u32,
        max: u32,
    },
    Error {
        errno: i32,
        text: String,
    },
    Tcp {
        unacknowledged: u32,
        unsent: u32,
        retransmits: u8,
        window: u32,
    },
    Mtu {
        direction: Direction,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        passes: Option<u32>,
        vanishes: u32,
        route_mtu: u32,
    },
    Change {
        what: String,
        ago_ms: u64,
    },
    Endpoints {
        ready: Vec<SocketAddr>,
    },
    /// The backend had left its Service under 10 s before, which no service proxy need know yet.
    JustLeft,
    /// The request's own time ran out during the call. It had already waited for these webhooks, which failed open.
    RequestTimedOut {
        after: Vec<WebhookName>,
    },
    OthersAnswer {
        backends: Vec<SocketAddr>,
    },
    Lock {
        resource: String,
        name: String,
    },
    NameServer {
        server: SocketAddr,
        outcome: String,
    },
    Loss {
        lost: u32,
        segments: u32,
    },
    /// When the backend last acknowledged anything, on any connection.
    Heard {
        ago_ms: u64,
    },
    HttpStatus {
        status: u16,
    },
    Tunnel {
        dev: String,
        #[serde(flatten)]
        tunnel: Tunnel,
    },
    /// The firewall mark that the route was looked up with.
    Mark {
        mark: u32,
    },
    /// A device's own subnet covers the pod's address.
    Overlap {
        dev: String,
    },
    /// One that selects the pod, where none admits the call.
    NetworkPolicy {
        name: String,
    },
    Rule(FirewallRule),
    Program(DeviceProgram),
    Probe {
        reach: Reach,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        last_hop: Option<IpAddr>,
    },
    /// A pod that the Service selects, and why it takes no traffic.
    Pod {
        name: String,
        #[serde(flatten)]
        state: PodState,
    },
    /// What `kubectl describe` shows of the pod that failed.
    FailingPod {
        name: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        age_seconds: Option<u64>,
        restarts: u32,
        terminating: bool,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        sidecar: Option<String>,
    },
    /// The webhook is called when its own pods are created, and none of them is left.
    Deadlock {
        namespace: String,
    },
    /// The server's certificate is for another name, or from another CA.
    ForeignCertificate,
    /// Why the apiserver does not accept the server's certificate.
    CertificateProblem {
        problem: CertificateProblem,
    },
    /// The one that the server has shown.
    Certificate(CertificateDetails),
    /// The tunnel to the pod's node leads to an address of this host, on this device.
    TunnelToItself {
        dev: String,
        address: IpAddr,
    },
    /// The webhook's answer is a review, and the apiserver cannot use it.
    Answer {
        fault: AnswerFault,
    },
    /// Something about the webhook, its Service or its pods that changed before the verdict.
    ClusterChange {
        what: String,
        ago_ms: u64,
    },
    /// A bypass is in force.
    Bypass {
        since: WallTime,
        works_again: bool,
    },
    /// Of the answers since the first slow one.
    SlowAnswers {
        slow: u64,
        all: u64,
        longest_ms: u64,
    },
    Expiry {
        seconds_left: u64,
    },
    /// An APIService whose `Available` condition is false.
    Condition {
        name: String,
        reason: String,
    },
    /// The apiserver's own, since it started.
    Counters(ApiserverCounts),
    /// Evidence from a later release.
    #[serde(other)]
    #[schemars(skip)]
    Other,
}
