//! The package for Debian and Ubuntu.

use std::{os::unix::fs::PermissionsExt, path::Path, process::Command};

use anyhow::Result;

use crate::{arch::Arch, archive::put, shell::Run};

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

/// dpkg stops an upgrade to ask about a conffile that both sides have changed, so ours never changes.
pub fn deb(files: &Path, version: &str, arch: Arch, to: &Path) -> Result<()> {
    let arch = arch.name();
    let control = format!(
        "Package: hookwatch\nVersion: {version}\nArchitecture: {arch}\nMaintainer: The hookwatch developers\nSection: admin\nPriority: optional\n\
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
    Command::new("dpkg-deb").args(["--root-owner-group", "-Zgzip", "-z6", "--build"]).args([files, to]).read().map(drop)
}
