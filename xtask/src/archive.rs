//! Tarballs and OCI images that come out the same each time.

use std::{os::unix::fs::PermissionsExt, path::Path, process::Command};

use anyhow::Result;
use serde_json::{Value, json};

use crate::{
    arch::Arch,
    download::sha256,
    shell::{Run, fresh},
};

pub fn put(path: &Path, content: impl AsRef<[u8]>, mode: u32) -> Result<()> {
    std::fs::create_dir_all(path.parent().unwrap_or(path))?;
    std::fs::write(path, content)?;
    Ok(std::fs::set_permissions(path, std::fs::Permissions::from_mode(mode))?)
}

pub fn tar(folder: &Path, members: &[&str], to: &Path) -> Result<()> {
    let same_each_time = ["--sort=name", "--owner=0", "--group=0", "--numeric-owner", "--mtime=@1"];
    Command::new("tar").current_dir(folder).args(same_each_time).arg("-caf").arg(to).args(members).run()
}

/// An image with one layer for each architecture, named `localhost/NAME:TAG`.
pub struct Image<'a> {
    pub name: &'a str,
    pub tag: &'a str,
    /// The folder that has the members, for each architecture.
    pub platforms: &'a [(Arch, &'a Path)],
    pub members: &'a [&'a str],
    pub process: Value,
}

impl Image<'_> {
    pub fn write(self, to: &Path) -> Result<()> {
        const INDEX: &str = "application/vnd.oci.image.index.v1+json";
        let Self { name, tag, platforms, members, process } = self;
        let layout = fresh(platforms[0].1.with_extension("image"))?;
        let blob = |kind: &str, bytes: &[u8]| {
            put(&layout.join("blobs/sha256").join(sha256(bytes)), bytes, 0o644)?;
            anyhow::Ok(
                json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": format!("sha256:{}", sha256(bytes)), "size": bytes.len()}),
            )
        };
        let json_blob = |kind: &str, value: Value| blob(kind, value.to_string().as_bytes());
        let manifest = |(arch, files): &(Arch, &Path)| {
            let archive = layout.join("layer.tar");
            tar(files, members, &archive)?;
            let layer = blob("layer.v1.tar", &std::fs::read(archive)?)?;
            let root = json!({"type": "layers", "diff_ids": [layer["digest"]]});
            let config = json_blob(
                "config.v1+json",
                json!({"architecture": arch.name(), "os": "linux", "config": process, "rootfs": root}),
            )?;
            let kind = "application/vnd.oci.image.manifest.v1+json";
            let mut manifest = json_blob(
                "manifest.v1+json",
                json!({"schemaVersion": 2, "mediaType": kind, "config": config, "layers": [layer]}),
            )?;
            manifest["platform"] = json!({"architecture": arch.name(), "os": "linux"});
            anyhow::Ok(manifest)
        };
        let mut named = match &platforms.iter().map(manifest).collect::<Result<Vec<_>>>()?[..] {
            [only] => only.clone(),
            all => json_blob("index.v1+json", json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": all}))?,
        };
        named["annotations"] = json!({"org.opencontainers.image.ref.name": tag, "io.containerd.image.name": format!("localhost/{name}:{tag}")});
        put(&layout.join("index.json"), json!({"schemaVersion": 2, "manifests": [named]}).to_string(), 0o644)?;
        put(&layout.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#, 0o644)?;
        tar(&layout, &["oci-layout", "index.json", "blobs"], to)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_name_leads_to_each_architectures_files() {
        let folder = tempfile::tempdir().unwrap();
        let [amd64, arm64] = ["amd64", "arm64"].map(|name| folder.path().join(name));
        put(&amd64.join("program"), "for amd64", 0o755).unwrap();
        put(&arm64.join("program"), "for arm64", 0o755).unwrap();
        let (platforms, archive) = ([(Arch::Amd64, &*amd64), (Arch::Arm64, &*arm64)], folder.path().join("image.tar"));
        Image { name: "a", tag: "1", platforms: &platforms, members: &["program"], process: json!({}) }
            .write(&archive)
            .unwrap();

        let member = |path: &str| Command::new("tar").arg("-xOf").arg(&archive).arg(path).read().unwrap();
        let blob =
            |descriptor: &Value| member(&format!("blobs/{}", descriptor["digest"].as_str().unwrap().replace(':', "/")));
        let parsed = |text: String| serde_json::from_str::<Value>(&text).unwrap();
        let named = &parsed(member("index.json"))["manifests"];
        assert_eq!(named.as_array().unwrap().len(), 1);
        let index = parsed(blob(&named[0]));
        for (position, name) in ["amd64", "arm64"].into_iter().enumerate() {
            let descriptor = &index["manifests"][position];
            assert_eq!(descriptor["platform"]["architecture"], name);
            assert!(blob(&parsed(blob(descriptor))["layers"][0]).contains(&format!("for {name}")));
        }
    }
}
