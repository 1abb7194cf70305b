//! What was seen of a connection that failed or stalled. Where its packets went is in its [`super::Path`].

use std::{net::SocketAddr, time::Duration};

use crate::model::{Evidence, Moment, Symptom, Tcp};

#[derive(Clone, Debug)]
pub struct Failure {
    pub symptom: Symptom,
    pub observer: Observer,
    /// When the trouble began.
    pub since: Moment,
    pub tcp: Option<Tcp>,
    /// Routes or addresses have changed between the failure and the look-ups.
    pub overtaken: bool,
    /// The Service has only just got a ready endpoint, which the service proxy may not know yet.
    pub just_became_ready: bool,
    /// The same for an endpoint that has only just left.
    pub just_left: Vec<SocketAddr>,
    /// What the backend's other connections show.
    pub contact: Contact,
    pub loss: Option<Loss>,
}

/// Who saw the failure, which decides whether a drop on this host would be known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Observer {
    /// The BPF programs were watching when the packets in question were sent.
    Bpf,
    /// The BPF programs came later, or no packet was sent.
    Nobody,
    /// `check` dialled, and sees no drops. Where it dialled a ClusterIP, it knows whether all the
    /// Service's endpoints answered their own dials.
    OwnDial { endpoints_answer: bool },
}

/// Whether a backend's host is still reachable, by any connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contact {
    Unknown,
    /// It acknowledged something this long ago.
    Heard(Duration),
    /// Something that was sent to it has not been acknowledged, and it has not been heard since.
    Silent,
}

/// Segments that were lost and soon retransmitted, among all.
#[derive(Clone, Copy, Debug, Default)]
pub struct Loss {
    pub lost: u32,
    pub segments: u32,
}

impl Failure {
    pub fn new(symptom: Symptom, observer: Observer) -> Self {
        Self {
            symptom,
            observer,
            since: Moment::default(),
            tcp: None,
            overtaken: false,
            just_became_ready: false,
            just_left: Vec::new(),
            contact: Contact::Unknown,
            loss: None,
        }
    }

    /// Whether a drop on this host that nobody saw can be ruled out. A firewall that lets
    /// `check` through to each endpoint has not dropped its packet to their Service either.
    pub fn not_dropped_unseen(&self) -> bool {
        matches!(self.observer, Observer::Bpf | Observer::OwnDial { endpoints_answer: true })
    }

    /// The facts that every verdict on it cites.
    pub fn evidence(&self) -> Vec<Evidence> {
        let mut evidence = Vec::new();
        if let Symptom::SynError(errno) = self.symptom {
            evidence.push(Evidence::Error { errno, text: nix::errno::Errno::from_raw(errno).desc().to_owned() });
        }
        if let Some(Tcp { in_flight, unsent, retransmits, window, .. }) = self.tcp {
            evidence.push(Evidence::Tcp { unacknowledged: in_flight, unsent, retransmits, window });
        }
        evidence
    }
}
