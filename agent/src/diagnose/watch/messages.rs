//! What the engine is given, and what it gives back.

use std::{sync::Arc, time::Duration};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::model::{
    Answer, CacheFreshness, CallReport, Change, Cluster, ClusterFlags, Connected, Dossier, DossierRequest, Event,
    Filter, Flow, Incident, Netns, OwnWebhook, Pid, Process, Query, WallTime,
};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Thresholds {
    pub connect: Duration,
    pub response: Duration,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self { connect: Duration::from_millis(250), response: Duration::from_secs(1) }
    }
}

/// When the agent may send SYNs of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Probing {
    #[default]
    Never,
    /// Where they can add to the verdict.
    OnFailure,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Setup {
    pub thresholds: Thresholds,
    /// From `--cidr`.
    pub ranges: Vec<IpNet>,
    /// The agent's own network namespace.
    pub home: Netns,
    /// This host's name.
    pub node: String,
    pub probing: Probing,
    #[serde(default)]
    pub cluster_flags: ClusterFlags,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(strum::EnumDiscriminants), strum_discriminants(derive(strum::VariantArray)))]
pub enum Input {
    /// A process's configuration is being read. `ProcessFound` or `ProcessLost` follows.
    ProcessSeen(Pid),
    ProcessFound(Process),
    /// A process's files have been read again, and the names in them resolved.
    OwnWebhooks(Pid, Vec<OwnWebhook>),
    /// The process on this host that dials the pods for an apiserver. `ProcessLost` ends that too.
    ProxyFound {
        proxy: Pid,
        apiserver: Pid,
    },
    ProcessLost(Pid),
    /// What the wall clock shows: at the start, and after it has jumped.
    Clock(WallTime),
    /// The last `Output::SaveIncidents` of an earlier run.
    Resume(Vec<Incident>),
    Flow(Flow),
    /// Every flow in the kernel's table that the engine wants a sample of has been reported since the last `Sampled`.
    Sampled,
    Connected(Connected),
    Call(CallReport),
    /// Some call reports were lost, so no outstanding call can be expected to end.
    CallsLost,
    Changed(Netns, Change),
    Cluster(Arc<Cluster>, CacheFreshness),
    Answer(Query, Answer),
    /// That of the target with this name.
    Dossier(Arc<str>, Box<Dossier>),
    Deadline,
    /// The agent is stopping, and wants the counts of all that is still folded.
    Stopping,
}

#[derive(Debug)]
pub enum Output {
    Event(Box<Event>),
    /// To be answered with `Input::Answer`. Other inputs may come first.
    Query(Query),
    /// To be answered with `Input::Dossier`, however little could be read.
    ReadDossier(Box<DossierRequest>),
    /// What the BPF programs are to follow from now on.
    Watch(Filter),
    /// Asks for an `Input::Flow` for each flow in the kernel's table that the engine wants a sample of, then `Input::Sampled`.
    Sample(Sampling),
    /// To be saved, and given to the next run in `Input::Resume`.
    SaveIncidents(Vec<Incident>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sampling {
    /// All known flows are idle, so it can be left out unless a new one has been dialled.
    IfDialled,
    Always,
}
