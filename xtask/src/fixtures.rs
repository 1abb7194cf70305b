//! What only the tests install.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use serde_json::json;

use crate::{
    arch::Arch,
    archive::{Image, put},
    paths,
    shell::{Run, fresh},
    tools,
};

/// The agent for the tests' packages. Its symbols would make those slow to build and to install.
pub fn stripped(agent: &Path) -> Result<PathBuf> {
    let copy = fresh(paths::fixtures().join("stripped"))?.join("hookwatch");
    Command::new("strip").arg("-o").arg(&copy).arg(agent).run()?;
    Ok(copy)
}

/// The image of the webhook and of the other pods that the real cluster runs.
pub fn lab_image(webhook: &Path) -> Result<()> {
    let files = fresh(paths::fixtures().join("lab-files"))?;
    put(&files.join("go-webhook"), std::fs::read(webhook)?, 0o755)?;
    put(&files.join("busybox"), std::fs::read(tools::static_busybox()?)?, 0o755)?;
    let process = json!({"Entrypoint": ["/busybox", "sleep", "1000000"]});
    Image {
        name: "lab",
        tag: "latest",
        platforms: &[(Arch::HOST, &files)],
        members: &["busybox", "go-webhook"],
        process,
    }
    .write(&paths::fixtures().join("lab.oci.tar"))
}
