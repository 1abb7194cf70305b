//! The kubectl plugin. krew refuses an archive that has a symbolic link in it, so it gets one of its own.

use std::path::Path;

use anyhow::Result;
use serde_json::json;

use super::VERSION;
use crate::{
    archive::{ARCH, put, tar},
    download::sha256,
};

/// Writes the archive, and the manifest beside it. `HOOKWATCH_RELEASE_URL` is the folder that they will be published in.
pub fn krew(files: &Path, out: &Path, tarball: &str) -> Result<()> {
    let members = ["usr/bin/hookwatch", "usr/share/doc/hookwatch/LICENSE-MIT", "usr/share/doc/hookwatch/LICENSE-GPL"];
    tar(files, &members, &out.join(tarball))?;
    let folder = std::env::var("HOOKWATCH_RELEASE_URL").unwrap_or(format!("file://{}", out.display()));
    let platform = json!({
    "selector": {"matchLabels": {"os": "linux", "arch": ARCH}},
    "uri": format!("{}/{tarball}", folder.trim_end_matches('/')),
    "sha256": sha256(&std::fs::read(out.join(tarball))?),
    "files": [{"from": "usr/bin/hookwatch", "to": "."}, {"from": "usr/share/doc/hookwatch/LICENSE-*", "to": "."}],
    "bin": "hookwatch",
    });
    let spec = json!({
    "version": format!("v{VERSION}"),
    "shortDescription": "Find why the apiserver cannot reach a webhook",
    "description": "`kubectl hookwatch check` has the apiserver dial each webhook, and says what is wrong and how to fix it.",
    "platforms": [platform],
    });
    let plugin = json!({"apiVersion": "krew.googlecontainertools.github.com/v1alpha2", "kind": "Plugin", "metadata": {"name": "hookwatch"}, "spec": spec});
    put(&out.join("hookwatch.yaml"), format!("{plugin:#}\n"), 0o644)
}
