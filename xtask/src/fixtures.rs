//! What the real cluster installs besides this tree's own packages: the lab's image, and an old release.

use std::{path::Path, process::Command};

use anyhow::{Context, Result};
use serde_json::json;

use crate::{
    archive::{Image, put},
    binaries, dist, paths,
    shell::{Run, fresh, step},
    tools,
};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Release {
    #[value(name = "0.1.0")]
    First,
    #[value(name = "0.2.0")]
    Second,
}

pub fn lab_image(webhook: &Path) -> Result<()> {
    let files = fresh(paths::fixtures().join("lab-files"))?;
    put(&files.join("go-webhook"), std::fs::read(webhook)?, 0o755)?;
    put(&files.join("busybox"), std::fs::read(tools::static_busybox()?)?, 0o755)?;
    let process = json!({"Entrypoint": ["/busybox", "sleep", "1000000"]});
    Image { name: "lab", tag: "latest", files: &files, members: &["busybox", "go-webhook"], process }
        .write(&paths::fixtures().join("lab.oci.tar"))
}

/// Builds it from this repository's history, unless it was the last to be built.
pub fn release(release: Release) -> Result<()> {
    let (version, commit) = match release {
        Release::First => ("0.1.0", "722ddab"),
        Release::Second => ("0.2.0", "1b0063b"),
    };
    let (package, built) = (paths::fixtures().join("released.deb"), paths::fixtures().join("released.version"));
    if std::fs::read_to_string(&built).is_ok_and(|built| built == version) {
        return Ok(());
    }
    put(&built, "", 0o644)?;
    step(&format!("Building release {commit}"));
    let (source, files) =
        (fresh(paths::fixtures().join("released"))?, fresh(paths::fixtures().join("released-files"))?);
    let archive = source.with_extension("tar");
    let export = Command::new("git").current_dir(paths::root()).args(["archive", commit, "-o"]).arg(&archive).run();
    export.with_context(|| format!("the upgrade tests need commit {commit}: run `git fetch --unshallow`"))?;
    Command::new("tar").current_dir(&source).arg("-xf").arg(archive).run()?;
    dist::lay_out(&binaries::agent_of(&source)?, &source, &files)?;
    dist::agent_image(&files, "released", &paths::fixtures().join("released.oci.tar"))?;
    dist::deb(&files, version, &package)?;
    put(&built, version, 0o644)
}
