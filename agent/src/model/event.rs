//! Events and findings as users see them. `docs/event.schema.json` describes the JSON form.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use strum::Display;

use super::{Cause, FailurePolicy, Pid, ServiceName, WebhookKind};

pub const SCHEMA: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum EventKind {
    Started,
    ProcessFound,
    ProcessLost,
    FlowStalled,
    FlowFailed,
    FlowRecovered,
    PathBroken,
    PathRestored,
    Risk,
    Suppressed,
    Lost,
    /// An event from a later release.
    #[serde(other)]
    Other,
}

/// An event once it has its number and its time.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub schema: u32,
    /// Absent only from the notice that `tail` gives a reader who has missed events.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seq: Option<u64>,
    pub time: String,
    pub node: String,
    #[serde(flatten)]
    pub event: Event,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    #[serde(rename = "event")]
    pub kind: EventKind,
    #[serde(flatten)]
    pub details: Details,
}

/// Declares a structure whose JSON form leaves out whatever is unknown or empty.
macro_rules! sparse {
    ($(#[$outer:meta])* pub struct $name:ident { $($(#[$inner:meta])* pub $field:ident: $type:ty,)* }) => {
        $(#[$outer])*
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default)]
        pub struct $name {
            $($(#[$inner])* #[serde(skip_serializing_if = "is_default")] pub $field: $type,)*
        }
    };
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

sparse! {
    /// An event's fields from `cause` on, which are also those of a finding.
    pub struct Details {
        pub cause: Option<Cause>,
        pub flow: Option<u64>,
        pub elapsed_ms: Option<u64>,
        pub pid: Option<Pid>,
        pub process: Option<String>,
        pub src: Option<SocketAddr>,
        pub dst: Option<SocketAddr>,
        pub backend: Option<SocketAddr>,
        pub range: Option<IpNet>,
        /// The `target` label of the metrics, unless they count it under `other`.
        pub target: Option<String>,
        pub service: Option<ServiceName>,
        pub pod: Option<String>,
        pub backend_node: Option<String>,
        pub webhooks: Vec<WebhookName>,
        /// The names come from a view of the cluster that the API has not confirmed lately.
        pub stale: bool,
        pub summary: String,
        pub impact: Option<String>,
        pub evidence: Vec<Evidence>,
        pub fix: Option<String>,
        pub count: Option<u64>,
        pub folded: Option<EventKind>,
        pub buffer: Option<Buffer>,
        pub version: Option<String>,
        pub processes: Option<Vec<ProcessName>>,
        pub ranges: Option<Vec<IpNet>>,
        pub limits: Option<Vec<String>>,
    }
}

impl Details {
    pub fn verdict(cause: Cause, summary: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { cause: Some(cause), summary: summary.into(), fix: Some(fix.into()), ..Self::default() }
    }

    pub fn note(summary: impl Into<String>) -> Self {
        Self { summary: summary.into(), ..Self::default() }
    }

    pub fn with(mut self, evidence: Evidence) -> Self {
        self.evidence.push(evidence);
        self
    }

    pub fn cause(&self) -> Cause {
        self.cause.unwrap_or(Cause::Unknown)
    }

    pub fn into_event(self, kind: EventKind) -> Event {
        Event { kind, details: self }
    }
}

impl Event {
    pub fn lost(buffer: Buffer, count: u64) -> Self {
        let summary = match buffer {
            Buffer::Ring => format!("{count} reports from the probes did not fit the ring buffer"),
            Buffer::Flows => format!(
                "{count} connections did not fit the flow table; those still open are adopted once there is room"
            ),
            Buffer::Netlink => {
                "Changes to routes and addresses came too fast to read; every path was checked again".to_owned()
            }
            Buffer::Stdout => format!(
                "{count} events were not printed because standard output was blocked; `hookwatch tail` has them"
            ),
            Buffer::Journal => format!("{count} events could not be written to the journal"),
            Buffer::Reader => format!("{count} events were gone before this reader got to them"),
        };
        Details { count: Some(count), buffer: Some(buffer), ..Details::note(summary) }.into_event(EventKind::Lost)
    }
}

/// Where records were lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Buffer {
    Ring,
    Flows,
    Netlink,
    Stdout,
    Journal,
    Reader,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessName {
    pub pid: Pid,
    pub process: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WebhookName {
    pub name: String,
    pub kind: WebhookKind,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure_policy: Option<FailurePolicy>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout_seconds: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Direction {
    Outbound,
    Inbound,
}

/// One fact that a verdict rests on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
    /// Evidence from a later release.
    #[serde(other)]
    Other,
}
