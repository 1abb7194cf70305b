//! Configuration files as people save them. No error from here quotes a file: they hold secrets.

mod cluster_files;
mod json;
mod libyaml;
mod node;
pub mod plan;
pub mod text;
mod tree;
pub mod yaml;

use std::{fmt, io::Read, path::Path};

use anyhow::{Context, Result, anyhow, ensure};

pub const MOST_BYTES: u64 = 64 << 20;

/// What is wrong in a file, and where.
#[derive(Debug, PartialEq, Eq)]
pub struct FileError {
    pub line: usize,
    pub cause: String,
}

impl FileError {
    pub fn at(line: usize, cause: impl Into<String>) -> Self {
        Self { line, cause: cause.into() }
    }
}

impl fmt::Display for FileError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "line {}: {}", self.line, self.cause)
    }
}

/// How messages call a file.
pub fn name(path: &Path) -> String {
    if path == Path::new("-") { "standard input".into() } else { path.display().to_string() }
}

/// Reads a YAML or JSON file, or standard input for `-`, and interprets its documents.
pub fn read<T>(path: &Path, interpret: impl FnOnce(Vec<yaml::Node>) -> Result<T, FileError>) -> Result<T> {
    let (name, mut bytes) = (name(path), Vec::new());
    let source: Box<dyn Read> = if path == Path::new("-") {
        Box::new(std::io::stdin())
    } else {
        Box::new(std::fs::File::open(path).with_context(|| format!("cannot open {name}"))?)
    };
    source.take(MOST_BYTES + 1).read_to_end(&mut bytes).with_context(|| format!("cannot read {name}"))?;
    ensure!(bytes.len() as u64 <= MOST_BYTES, "{name}: larger than 64 MiB; pass only the objects that matter");
    let documents = yaml::parse(&bytes);
    drop(bytes);
    documents.and_then(interpret).map_err(|fault| anyhow!("{name}: {fault}"))
}
