//! A tarball, a .deb and an OCI image, with no container engine.

use std::{
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use serde_json::json;

use crate::{
    archive::{ARCH, Image, put, tar},
    download::sha256,
    paths,
    shell::{Run, fresh, step},
    tools,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");

const POSTINST: &str = r#"#!/bin/sh
set -e
[ "$1" = configure ] && [ -z "$DPKG_ROOT" ] && [ -d /run/systemd/system ] || exit 0
systemctl daemon-reload
if [ -z "$2" ]; then
    systemctl enable --now hookwatch || echo "hookwatch did not start: see journalctl -u hookwatch" >&2
else
    systemctl try-restart hookwatch || true
fi
"#;

const PRERM: &str = r#"#!/bin/sh
set -e
[ "$1" = remove ] && [ -z "$DPKG_ROOT" ] && [ -d /run/systemd/system ] || exit 0
systemctl disable --now hookwatch || true
"#;

pub fn build(agent: &Path, out: PathBuf) -> Result<()> {
    step("Packaging");
    tools::install_packages(&[("dpkg-deb", "dpkg")])?;
    let (out, tree) = (fresh(out)?, fresh(paths::target().join("dist-tree"))?);
    let files = tree.join("files");
    lay_out(agent, paths::root(), &files)?;
    put(
        &files.join("usr/share/doc/hookwatch/check-role.yaml"),
        std::fs::read(paths::root().join("deploy/check-role.yaml"))?,
        0o644,
    )?;
    let names = [
        format!("hookwatch-{VERSION}-linux-{ARCH}.tar.gz"),
        format!("hookwatch-{VERSION}-{ARCH}.oci.tar"),
        format!("hookwatch_{VERSION}_{ARCH}.deb"),
    ];
    tar(&files, &["usr", "etc"], &out.join(&names[0]))?;
    agent_image(&files, VERSION, &out.join(&names[1]))?;
    deb(&files, VERSION, &out.join(&names[2]))?;
    krew_manifest(&out, &names[0])?;
    let sums = names.iter().map(|name| Ok(format!("{}  {name}\n", sha256(&std::fs::read(out.join(name))?))));
    std::fs::write(out.join("SHA256SUMS"), sums.collect::<Result<String>>()?)?;
    names.iter().for_each(|name| eprintln!("{}", out.join(name).display()));
    Ok(())
}

/// The files as they lie on a host.
pub fn lay_out(agent: &Path, source: &Path, files: &Path) -> Result<()> {
    put(&files.join("usr/bin/hookwatch"), std::fs::read(agent)?, 0o755)?;
    std::os::unix::fs::symlink("hookwatch", files.join("usr/bin/kubectl-hookwatch"))?;
    let printed: [(&[&str], &str); 4] = [
        (&["man"], "man/man1/hookwatch.1"),
        (&["completions", "bash"], "bash-completion/completions/hookwatch"),
        (&["completions", "zsh"], "zsh/vendor-completions/_hookwatch"),
        (&["completions", "fish"], "fish/vendor_completions.d/hookwatch.fish"),
    ];
    for (arguments, path) in printed {
        put(&files.join("usr/share").join(path), Command::new(agent).env_clear().args(arguments).read()?, 0o644)?;
    }
    let copy = |from: &Path, to: &str| put(&files.join(to), std::fs::read(source.join(from))?, 0o644);
    copy("deploy/systemd/hookwatch.service".as_ref(), "usr/lib/systemd/system/hookwatch.service")?;
    // Release 722ddab has none.
    if let Ok(generator) = std::fs::read(source.join("deploy/systemd/hookwatch-generator")) {
        put(&files.join("usr/lib/systemd/system-generators/hookwatch"), generator, 0o755)?;
    }
    copy("deploy/systemd/hookwatch.default".as_ref(), "etc/default/hookwatch")?;
    let docs = std::fs::read_dir(source.join("docs"))?.flatten().map(|entry| entry.path());
    for path in docs.chain(
        ["README.md", "LICENSE-MIT", "LICENSE-GPL", "deploy/alerts.yaml", "deploy/dashboard.json"].map(PathBuf::from),
    ) {
        copy(&path, &format!("usr/share/doc/hookwatch/{}", path.file_name().unwrap_or_default().display()))?;
    }
    Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(files).run()
}

/// The tarball serves as the plugin's archive. `HOOKWATCH_RELEASE_URL` is the folder that it will be published in.
fn krew_manifest(out: &Path, tarball: &str) -> Result<()> {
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

/// dpkg stops an upgrade to ask about a conffile that both sides have changed, so ours never changes.
pub fn deb(files: &Path, version: &str, to: &Path) -> Result<()> {
    let control = format!(
        "Package: hookwatch\nVersion: {version}\nArchitecture: {ARCH}\nMaintainer: The hookwatch developers\nSection: admin\nPriority: optional\n\
         Description: says why kube-apiserver cannot reach a webhook\n An eBPF agent for Kubernetes control-plane hosts.\n"
    );
    for (name, content, mode) in [
        ("control", &*control, 0o644),
        ("conffiles", "/etc/default/hookwatch\n", 0o644),
        ("postinst", POSTINST, 0o755),
        ("prerm", PRERM, 0o755),
    ] {
        put(&files.join("DEBIAN").join(name), content, mode)?;
    }
    std::fs::set_permissions(files.join("DEBIAN"), std::fs::Permissions::from_mode(0o755))?;
    Command::new("dpkg-deb").args(["--root-owner-group", "-Zgzip", "--build"]).args([files, to]).read().map(drop)
}

/// It holds the static binary and its licences.
pub fn agent_image(files: &Path, tag: &str, to: &Path) -> Result<()> {
    let members = ["usr/bin/hookwatch", "usr/share/doc/hookwatch/LICENSE-MIT", "usr/share/doc/hookwatch/LICENSE-GPL"];
    let process = json!({"Entrypoint": ["/usr/bin/hookwatch"], "Cmd": ["run"], "Env": ["PATH=/usr/bin"]});
    Image { name: "hookwatch", tag, files, members: &members, process }.write(to)
}
