//! The bill of materials, in CycloneDX. syft makes it.

use std::{path::Path, process::Command};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{VERSION, linked::Linked};
use crate::{archive::put, shell::Run, tools};

/// The workspace's own lock file also lists what only the tests and other systems need, so syft gets a shorter one.
pub fn json(linked: &Linked, work: &Path) -> Result<String> {
    let entries = String::from_iter(linked.crates.values().map(|found| found.lock_entry.as_str()));
    put(&work.join("Cargo.lock"), format!("version = 4\n\n{entries}"), 0o644)?;
    let mut syft = Command::new(tools::program("syft")?);
    syft.current_dir(work).env("SYFT_CHECK_FOR_APP_UPDATE", "false").env("SYFT_FILE_METADATA_SELECTION", "none");
    syft.args([
        "scan",
        "dir:.",
        "--quiet",
        "--output=cyclonedx-json",
        "--source-name=hookwatch",
        "--source-version",
        VERSION,
    ]);
    let mut sbom: Value = serde_json::from_str(&syft.read()?)?;

    // These two are in no lock file.
    let libraries = [("glibc", &linked.glibc_version), ("rust-std", &linked.rust_version)];
    sbom["components"].as_array_mut().context("syft has found no crate")?.extend(libraries.map(|(name, version)| {
        json!({"type": "library", "name": name, "version": version, "purl": format!("pkg:generic/{name}@{version}")})
    }));
    // Without these, the packages come out the same each time.
    sbom.as_object_mut().and_then(|all| all.remove("serialNumber"));
    sbom["metadata"].as_object_mut().and_then(|metadata| metadata.remove("timestamp"));
    Ok(format!("{sbom:#}\n"))
}
