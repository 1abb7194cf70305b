//! The packages, and an OCI image that takes no container engine to build.

mod deb;
mod krew;
mod rpm;

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use serde_json::json;

pub use self::deb::deb;
use self::{krew::krew, rpm::rpm};
use crate::{
    archive::{ARCH, Image, put, tar},
    download::sha256,
    paths,
    shell::{Run, fresh, step},
    tools,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn build(agent: &Path, out: PathBuf) -> Result<()> {
    step("Packaging");
    tools::install_packages(&[("dpkg-deb", "dpkg"), ("rpmbuild", "rpm")])?;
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
        format!("hookwatch-{VERSION}-1.{}.rpm", std::env::consts::ARCH),
        format!("kubectl-hookwatch-{VERSION}-linux-{ARCH}.tgz"),
    ];
    tar(&files, &["usr", "etc"], &out.join(&names[0]))?;
    agent_image(&files, VERSION, &out.join(&names[1]))?;
    deb(&files, VERSION, &out.join(&names[2]))?;
    rpm(&files, &out.join(&names[3]))?;
    krew(&files, &out, &names[4])?;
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

/// It holds the static binary and its licences.
pub fn agent_image(files: &Path, tag: &str, to: &Path) -> Result<()> {
    let members = ["usr/bin/hookwatch", "usr/share/doc/hookwatch/LICENSE-MIT", "usr/share/doc/hookwatch/LICENSE-GPL"];
    let process = json!({"Entrypoint": ["/usr/bin/hookwatch"], "Cmd": ["run"], "Env": ["PATH=/usr/bin"]});
    Image { name: "hookwatch", tag, files, members: &members, process }.write(to)
}
