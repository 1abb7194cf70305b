//! Others' code that is linked into the agent.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{arch::Arch, paths, shell::Run, toolchain::cargo};

/// A crate's name and version.
pub type CrateId = (String, String);

pub struct Crate {
    /// An SPDX expression.
    pub licence: String,
    pub authors: Vec<String>,
    pub source: PathBuf,
    /// Its entry in `Cargo.lock`, which has its checksum.
    pub lock_entry: String,
}

pub struct Linked {
    pub crates: BTreeMap<CrateId, Crate>,
    pub rust_version: String,
    pub glibc_version: String,
}

impl Linked {
    pub fn into_the_agent(arch: Arch) -> Result<Self> {
        let mut crates = crates_of(&paths::root().join("agent-ebpf"), "hookwatch-ebpf", "bpfel-unknown-none")?;
        crates.extend(crates_of(paths::root(), "hookwatch", &arch.triple())?);
        let rustc = Command::new("rustc").arg("-V").read()?;
        let rust_version = rustc.split(' ').nth(1).context("rustc gives no version")?.into();
        Ok(Self { crates, rust_version, glibc_version: glibc_version(arch)? })
    }
}

/// What runs only during the build is left out, and so are the project's own crates.
fn crates_of(workspace: &Path, package: &str, target: &str) -> Result<BTreeMap<CrateId, Crate>> {
    let ask = |arguments: &[&str]| cargo().current_dir(workspace).args(arguments).arg("--locked").read();
    let tree =
        ask(&["tree", "--package", package, "--target", target, "--edges=normal,no-proc-macro", "--prefix=none"])?;
    let linked = BTreeSet::from_iter(tree.lines().filter_map(|line| {
        let (name, rest) = line.split_once(" v")?;
        Some((name, rest.split(' ').next()?))
    }));

    let metadata: Value =
        serde_json::from_str(&ask(&["metadata", "--format-version=1", "--filter-platform", target])?)?;
    let lock = std::fs::read_to_string(workspace.join("Cargo.lock"))?;
    let mut crates = BTreeMap::new();
    for package in metadata["packages"].as_array().into_iter().flatten().filter(|package| !package["source"].is_null())
    {
        let text = |field: &str| package[field].as_str().with_context(|| format!("{} has no {field}", package["id"]));
        let (name, version) = (text("name")?, text("version")?);
        if !linked.contains(&(name, version)) {
            continue;
        }
        let start = format!("name = \"{name}\"\nversion = \"{version}\"\n");
        let lock_entry = lock.split("[[package]]\n").find(|entry| entry.starts_with(&start));
        let found = Crate {
            licence: text("license")?.into(),
            authors: serde_json::from_value(package["authors"].clone())?,
            source: Path::new(text("manifest_path")?).with_file_name(""),
            lock_entry: format!("[[package]]\n{}", lock_entry.with_context(|| format!("Cargo.lock lacks {name}"))?),
        };
        crates.insert((name.into(), version.into()), found);
    }
    Ok(crates)
}

fn glibc_version(arch: Arch) -> Result<String> {
    let macros =
        Command::new(arch.c_compiler()?).args(["-dM", "-E", "-include", "features.h", "-xc", "/dev/null"]).read()?;
    let value = |name: &str| {
        let found = macros.lines().find_map(|line| line.strip_prefix(&format!("#define {name} ")));
        found.context("the C compiler does not build for glibc")
    };
    Ok(format!("{}.{}", value("__GLIBC__")?, value("__GLIBC_MINOR__")?))
}
