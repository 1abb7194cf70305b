//! A file that holds one value and is replaced whole: `NAME.json` is `{"hookwatch_NAME":1,"NAME":VALUE}`.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufReader, Read},
    marker::PhantomData,
    path::{Path, PathBuf},
};

use serde::{Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;

const FORMAT: &str = "1";
const MOST_BYTES: u64 = 256 << 20;

#[derive(Clone)]
pub struct StateFile<T> {
    pub path: PathBuf,
    name: &'static str,
    value: PhantomData<T>,
}

impl<T: Serialize + DeserializeOwned> StateFile<T> {
    pub(super) fn new(folder: &Path, name: &'static str) -> Self {
        Self { path: folder.join(name).with_extension("json"), name, value: PhantomData }
    }

    /// `None` if nothing has been saved yet.
    pub fn read(&self) -> io::Result<Option<T>> {
        let file = match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => BufReader::new(opened?.take(MOST_BYTES)),
        };
        let members: BTreeMap<String, Box<RawValue>> =
            serde_json::from_reader(file).map_err(|_| invalid("it is damaged"))?;
        let member = |name: &str| members.get(name).map_or("", |value| value.get());
        match member(&format!("hookwatch_{}", self.name)) {
            FORMAT => serde_json::from_str(member(self.name)).map(Some).map_err(|_| invalid("it is damaged")),
            other if other.parse::<u32>().is_ok() => {
                Err(invalid(format!("it has format {other}, from a later release")))
            }
            _ => Err(invalid("it is damaged")),
        }
    }

    /// Like [`Self::read`], but a file that cannot be used is set aside, so that it is not overwritten.
    pub fn load(&self) -> io::Result<Option<T>> {
        self.read().inspect_err(|why| {
            let aside = self.path.with_added_extension("unreadable");
            tracing::warn!("cannot read {} ({why}); keeping it as {}", self.path.display(), aside.display());
            let _ = std::fs::rename(&self.path, aside);
        })
    }

    /// The file is not synced, since the disk may be etcd's.
    pub fn save(&self, value: &T) -> io::Result<()> {
        let text = format!(r#"{{"hookwatch_{0}":{FORMAT},"{0}":{1}}}"#, self.name, serde_json::to_string(value)?);
        let new = self.path.with_added_extension("new");
        let saved = std::fs::write(&new, text).and_then(|()| std::fs::rename(&new, &self.path));
        saved.inspect_err(|_| drop(std::fs::remove_file(&new)))
    }
}

fn invalid(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.into())
}
