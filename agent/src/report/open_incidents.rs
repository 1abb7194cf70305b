//! `incidents.json`: the figures of the incidents that last, or that a failure would continue. The next
//! run of the agent goes on from them, and `hookwatch incidents` reads them while the agent is down.

use std::{
    io::{self, Read},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::model::Incident;

const VERSION: u32 = 1;
const MOST_BYTES: u64 = 32 << 20;

#[derive(Serialize, Deserialize)]
struct StoredIncidents {
    hookwatch_incidents: u32,
    incidents: Vec<Incident>,
}

#[derive(Clone)]
pub struct StandingFile(pub PathBuf);

impl StandingFile {
    pub fn in_folder(state: &Path) -> Self {
        Self(state.join("incidents.json"))
    }

    /// There is none before the first incident.
    pub fn read(&self) -> io::Result<Vec<Incident>> {
        let file = match std::fs::File::open(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            opened => opened?,
        };
        let why = match serde_json::from_reader::<_, StoredIncidents>(io::BufReader::new(file.take(MOST_BYTES))) {
            Ok(stored) if stored.hookwatch_incidents == VERSION => return Ok(stored.incidents),
            Ok(stored) => format!("it has format {}, from a later release", stored.hookwatch_incidents),
            Err(error) => format!("it is damaged at byte {} of line {}", error.column(), error.line()),
        };
        Err(io::Error::new(io::ErrorKind::InvalidData, why))
    }

    /// Sets a file that cannot be used aside, so that it is not overwritten.
    pub fn load(&self) -> Vec<Incident> {
        self.read().unwrap_or_else(|why| {
            let aside = self.0.with_added_extension("unreadable");
            tracing::warn!("cannot read {} ({why}); keeping it as {}", self.0.display(), aside.display());
            let _ = std::fs::rename(&self.0, aside);
            Vec::new()
        })
    }

    /// It is not synced, since the disk may be etcd's.
    pub fn save(&self, incidents: Vec<Incident>) -> io::Result<()> {
        let new = self.0.with_added_extension("new");
        let written =
            std::fs::write(&new, serde_json::to_vec(&StoredIncidents { hookwatch_incidents: VERSION, incidents })?);
        written.and_then(|()| std::fs::rename(&new, &self.0)).inspect_err(|_| drop(std::fs::remove_file(&new)))
    }
}
