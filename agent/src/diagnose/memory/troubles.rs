//! Flows that have stalled or failed lately, in which a failed call finds its cause.

use std::{collections::VecDeque, net::SocketAddr, sync::Arc};

use crate::model::{Finding, Moment, Pid, Symptom};

const MOST_TROUBLES: usize = 512;

#[derive(Clone, Debug)]
pub struct FlowTrouble {
    pub pid: Pid,
    pub asked: SocketAddr,
    /// The flow's number.
    pub flow: u64,
    pub source: Option<SocketAddr>,
    pub symptom: Symptom,
    /// Nothing had been received on the connection.
    pub in_handshake: bool,
    pub since: Moment,
    /// `None` while it lasts.
    pub until: Option<Moment>,
    /// In a storm, that of an identical failure.
    pub finding: Arc<Finding>,
}

/// Those that have ended. Stalls that last are with their flows.
#[derive(Debug, Default)]
pub struct EndedTroubles(VecDeque<FlowTrouble>);

impl EndedTroubles {
    pub fn add(&mut self, trouble: FlowTrouble) {
        self.0.drain(..(self.0.len() + 1).saturating_sub(MOST_TROUBLES));
        self.0.push_back(trouble);
    }

    pub fn iter(&self) -> impl Iterator<Item = &FlowTrouble> {
        self.0.iter()
    }
}
