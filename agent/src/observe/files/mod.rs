//! Configuration files as people save them. No error from here quotes a file: they hold secrets.

mod cluster_files;
mod folders;
mod json;
mod node;
mod objects;
pub mod plan;
pub mod text;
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

/// Standard input for `-`.
pub fn open(path: &Path) -> std::io::Result<Box<dyn Read>> {
    Ok(if path == Path::new("-") { Box::new(std::io::stdin()) } else { Box::new(std::fs::File::open(path)?) })
}

pub fn read_bounded(source: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(MOST_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MOST_BYTES, "larger than 64 MiB; pass only the part that matters");
    Ok(bytes)
}

/// Reads a file, or standard input for `-`. Each error gets its name.
pub fn read<T>(path: &Path, interpret: impl FnOnce(&[u8]) -> Result<T, FileError>) -> Result<T> {
    let name = name(path);
    let source = open(path).with_context(|| format!("cannot open {name}"))?;
    let bytes = read_bounded(source).map_err(|error| anyhow!("{name}: {error}"))?;
    interpret(&bytes).map_err(|fault| anyhow!("{name}: {fault}"))
}
