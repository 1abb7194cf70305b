//! The kubectl plugin. krew refuses an archive that has a symbolic link in it, so it gets one of its own.

use std::path::Path;

use anyhow::Result;
use serde_json::json;

use super::{PROGRAM_WITH_NOTICES, VERSION};
use crate::{
    arch::Arch,
    archive::{put, tar},
    download::sha256,
};

/// Writes an archive for each architecture, and the manifest beside them. `HOOKWATCH_RELEASE_URL` is the folder that they
/// will be published in.
pub fn krew(trees: &[(Arch, &Path)], out: &Path) -> Result<()> {
    let folder = std::env::var("HOOKWATCH_RELEASE_URL").unwrap_or(format!("file://{}", out.display()));
    let platform = |(arch, files): &(Arch, &Path)| {
        let tarball = format!("kubectl-hookwatch-{VERSION}-linux-{}.tgz", arch.name());
        tar(files, &PROGRAM_WITH_NOTICES, &out.join(&tarball))?;
        anyhow::Ok(json!({
            "selector": {"matchLabels": {"os": "linux", "arch": arch.name()}},
            "uri": format!("{}/{tarball}", folder.trim_end_matches('/')),
            "sha256": sha256(&std::fs::read(out.join(&tarball))?),
            "files": [{"from": "usr/bin/hookwatch", "to": "."}, {"from": "usr/share/doc/hookwatch/*", "to": "."}],
            "bin": "hookwatch",
        }))
    };
    let spec = json!({
    "version": format!("v{VERSION}"),
    "shortDescription": "Find why the apiserver cannot reach a webhook",
    "description": "`kubectl hookwatch check` has the apiserver dial each webhook, and says what is wrong and how to fix it.",
    "platforms": trees.iter().map(platform).collect::<Result<Vec<_>>>()?,
    });
    let plugin = json!({"apiVersion": "krew.googlecontainertools.github.com/v1alpha2", "kind": "Plugin", "metadata": {"name": "hookwatch"}, "spec": spec});
    put(&out.join("hookwatch.yaml"), format!("{plugin:#}\n"), 0o644)
}
