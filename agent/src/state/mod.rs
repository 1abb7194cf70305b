//! The state folder: the event journal, the cluster cache and the open incidents. Every later
//! release must open what is stored here.

mod file;
pub mod journal;
pub mod snapshot;

use std::path::Path;

pub use self::file::StateFile;
use crate::model::{Cluster, Incident};

/// The last view of the cluster, kept for a start with the API down.
pub type ClusterCache = StateFile<Cluster>;

/// The figures of the incidents that last, or that a failure would continue. The next run of the
/// agent goes on from them, and `hookwatch incidents` reads them while the agent is down.
pub type IncidentsFile = StateFile<Vec<Incident>>;

pub fn cluster_cache(folder: &Path) -> ClusterCache {
    StateFile::new(folder, "cluster")
}

pub fn open_incidents(folder: &Path) -> IncidentsFile {
    StateFile::new(folder, "incidents")
}
