//! Tarballs and OCI images that come out the same each time.

use std::{os::unix::fs::PermissionsExt, path::Path, process::Command};

use anyhow::Result;
use serde_json::{Value, json};

use crate::{
    download::sha256,
    shell::{Run, fresh},
};

pub const ARCH: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

pub fn put(path: &Path, content: impl AsRef<[u8]>, mode: u32) -> Result<()> {
    std::fs::create_dir_all(path.parent().unwrap_or(path))?;
    std::fs::write(path, content)?;
    Ok(std::fs::set_permissions(path, std::fs::Permissions::from_mode(mode))?)
}

pub fn tar(folder: &Path, members: &[&str], to: &Path) -> Result<()> {
    let same_each_time = ["--sort=name", "--owner=0", "--group=0", "--numeric-owner", "--mtime=@1"];
    Command::new("tar").current_dir(folder).args(same_each_time).arg("-caf").arg(to).args(members).run()
}

/// An image with one layer, named `localhost/NAME:TAG`.
pub struct Image<'a> {
    pub name: &'a str,
    pub tag: &'a str,
    pub files: &'a Path,
    pub members: &'a [&'a str],
    pub process: Value,
}

impl Image<'_> {
    pub fn write(self, to: &Path) -> Result<()> {
        let Self { name, tag, files, members, process } = self;
        let layout = fresh(files.with_extension("image"))?;
        let blob = |kind: &str, bytes: &[u8]| {
            put(&layout.join("blobs/sha256").join(sha256(bytes)), bytes, 0o644)?;
            anyhow::Ok(
                json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": format!("sha256:{}", sha256(bytes)), "size": bytes.len()}),
            )
        };
        let json_blob = |kind: &str, value: Value| blob(kind, value.to_string().as_bytes());
        let archive = layout.join("layer.tar");
        tar(files, members, &archive)?;
        let layer = blob("layer.v1.tar", &std::fs::read(archive)?)?;
        let root = json!({"type": "layers", "diff_ids": [layer["digest"]]});
        let config = json_blob(
            "config.v1+json",
            json!({"architecture": ARCH, "os": "linux", "config": process, "rootfs": root}),
        )?;
        let kind = "application/vnd.oci.image.manifest.v1+json";
        let mut manifest = json_blob(
            "manifest.v1+json",
            json!({"schemaVersion": 2, "mediaType": kind, "config": config, "layers": [layer]}),
        )?;
        manifest["annotations"] = json!({"org.opencontainers.image.ref.name": tag, "io.containerd.image.name": format!("localhost/{name}:{tag}")});
        put(&layout.join("index.json"), json!({"schemaVersion": 2, "manifests": [manifest]}).to_string(), 0o644)?;
        put(&layout.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#, 0o644)?;
        tar(&layout, &["oci-layout", "index.json", "blobs"], to)
    }
}
