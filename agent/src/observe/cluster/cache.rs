//! The last view of the cluster, kept for a start with the API down.

use std::{
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::model::Cluster;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored<C> {
    hookwatch_cluster: u32,
    cluster: C,
}

#[derive(Clone)]
pub struct Cache(PathBuf);

impl Cache {
    pub fn in_folder(folder: &Path) -> Self {
        Self(folder.join("cluster.json"))
    }

    pub fn read(&self) -> io::Result<Cluster> {
        let why = match serde_json::from_slice::<Stored<Cluster>>(&std::fs::read(&self.0)?) {
            Ok(stored) if stored.hookwatch_cluster == VERSION => return Ok(stored.cluster),
            Ok(stored) => format!("has format {}, from a later release", stored.hookwatch_cluster),
            Err(error) => format!("is damaged at byte {} of line {}", error.column(), error.line()),
        };
        Err(io::Error::new(io::ErrorKind::InvalidData, why))
    }

    /// Sets a file that cannot be used aside, so that it is not overwritten.
    pub fn load(&self) -> Option<Cluster> {
        let why = match self.read() {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => error,
            other => return other.ok(),
        };
        let aside = self.0.with_extension("json.unreadable");
        tracing::warn!("{} {why}; starting without names, and keeping it as {}", self.0.display(), aside.display());
        let _ = std::fs::rename(&self.0, aside);
        None
    }

    pub fn save(&self, cluster: &Cluster) -> io::Result<()> {
        let new = self.0.with_extension("json.new");
        let mut file = File::create(&new)?;
        let written = file
            .write_all(&serde_json::to_vec(&Stored { hookwatch_cluster: VERSION, cluster })?)
            .and_then(|()| file.sync_all());
        written.and_then(|()| std::fs::rename(&new, &self.0)).inspect_err(|_| drop(std::fs::remove_file(&new)))
    }
}
