//! The package for RHEL, SUSE and their kin.

use std::{path::Path, process::Command};

use anyhow::Result;

use super::VERSION;
use crate::{
    arch::Arch,
    archive::put,
    shell::{Run, fresh},
};

/// The binary is static and stripped already, so rpmbuild is kept from looking into it.
const SPEC: &str = r#"
%define debug_package %{nil}
%define __os_install_post %{nil}
%define _build_id_links none
%define _binary_payload w6.gzdio

Name: hookwatch
Version: %{hookwatch_version}
Release: 1
Summary: Says why kube-apiserver cannot reach a webhook
License: MIT OR GPL-2.0-only
AutoReqProv: no

%description
An eBPF agent for Kubernetes control-plane hosts.

%install
cp -a '%{hookwatch_files}/usr' '%{hookwatch_files}/etc' '%{buildroot}'
mv '%{buildroot}/usr/share/zsh/vendor-completions' '%{buildroot}/usr/share/zsh/site-functions'

%post
[ -d /run/systemd/system ] || exit 0
systemctl daemon-reload
if [ "$1" = 1 ]; then
    systemctl enable --now hookwatch || echo "hookwatch did not start: see journalctl -u hookwatch" >&2
else
    systemctl try-restart hookwatch || true
fi

%preun
[ "$1" = 0 ] && [ -d /run/systemd/system ] || exit 0
systemctl disable --now hookwatch || true

%files
%defattr(-,root,root,-)
%config(noreplace) /etc/default/hookwatch
/usr/bin/*
/usr/lib/systemd/system/*
/usr/lib/systemd/system-generators/*
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
/usr/share/man/man1/*
/usr/share/doc/hookwatch
"#;

pub fn rpm(files: &Path, arch: Arch, to: &Path) -> Result<()> {
    let work = fresh(files.with_extension("rpm"))?;
    put(&work.join("hookwatch.spec"), SPEC, 0o644)?;
    let macros = [
        format!("_topdir {}", work.display()),
        format!("_dbpath {}", work.join("database").display()),
        "_build_name_fmt built.rpm".into(),
        "_buildhost localhost".into(),
        format!("hookwatch_files {}", files.display()),
        format!("hookwatch_version {VERSION}"),
    ];
    let mut command = Command::new("rpmbuild");
    command.args(macros.iter().flat_map(|definition| ["--define", definition]));
    command.args(["--quiet", "--target", arch.machine(), "-bb"]).arg(work.join("hookwatch.spec")).read()?;
    Ok(std::fs::rename(work.join("RPMS/built.rpm"), to)?)
}
