//! What `trace` is given, and what it finds.

use std::{net::SocketAddr, time::Duration};

use serde::Serialize;
use strum::Display;

use super::{CacheFreshness, Cluster, ClusterFlags, Finding, Netns, Process, StepResult, Trust, WebhookAddress};
use crate::model::WallTime;

#[derive(Clone, Debug)]
pub struct TraceRequest {
    pub netns: Netns,
    /// This host's name.
    pub node: String,
    pub time: WallTime,
    pub apiserver: Option<Process>,
    pub cluster: Cluster,
    pub cluster_flags: ClusterFlags,
    pub names: CacheFreshness,
    pub target: TraceTarget,
    pub timeout: Duration,
}

#[derive(Clone, Debug)]
pub enum TraceTarget {
    /// A webhook's `clientConfig`, or any Service.
    Named(WebhookAddress, Trust),
    Address(SocketAddr),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Display, strum::VariantArray)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum TraceStage {
    Address,
    Route,
    Translation,
    Rules,
    Tunnel,
    Hops,
    #[strum(serialize = "TLS")]
    Tls,
}

#[derive(Debug, Serialize)]
pub struct TraceStep {
    pub step: TraceStage,
    pub result: StepResult,
    pub details: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Trace {
    pub schema: u32,
    pub target: String,
    pub steps: Vec<TraceStep>,
    /// Empty if the connection works. There is never more than one.
    pub findings: Vec<Finding>,
}
