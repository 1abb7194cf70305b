//! The packages, and an OCI image that takes no container engine to build.

mod deb;
mod krew;
mod linked;
mod notices;
mod rpm;
mod sbom;

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};
use serde_json::json;

use self::{deb::deb, krew::krew, linked::Linked, rpm::rpm};
use crate::{
    arch::Arch,
    archive::{Image, put, tar},
    binaries,
    download::sha256,
    paths,
    shell::{Run, fresh, step},
    tools,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const NOTICES: &str = "usr/share/doc/hookwatch/NOTICES";
const SBOM: &str = "usr/share/doc/hookwatch/sbom.cdx.json";
/// All that the image and the kubectl plugin hold.
const PROGRAM_WITH_NOTICES: [&str; 5] =
    ["usr/bin/hookwatch", "usr/share/doc/hookwatch/LICENSE-MIT", "usr/share/doc/hookwatch/LICENSE-GPL", NOTICES, SBOM];

pub fn release(architectures: &[Arch]) -> Result<()> {
    require_a_section(&std::fs::read_to_string(paths::root().join("CHANGELOG.md"))?, VERSION)?;
    let agents = BTreeSet::from_iter(architectures).into_iter().map(|arch| Ok((*arch, binaries::agent(*arch)?)));
    package(&agents.collect::<Result<Vec<_>>>()?, paths::packages())
}

fn require_a_section(changelog: &str, version: &str) -> Result<()> {
    let heading = format!("## {version}");
    let mut section = changelog.lines().skip_while(|line| line.trim_end() != heading).skip(1);
    ensure!(
        section.find(|line| !line.trim().is_empty()).is_some_and(|first| !first.starts_with("## ")),
        "CHANGELOG.md says nothing under `{heading}`: write this version's upgrade steps there first"
    );
    Ok(())
}

pub fn package(agents: &[(Arch, PathBuf)], out: PathBuf) -> Result<()> {
    step("Packaging");
    tools::install_packages(&[("dpkg-deb", "dpkg"), ("rpmbuild", "rpm")])?;
    let (out, work) = (fresh(out)?, fresh(paths::target().join("dist-tree"))?);
    let folders = Vec::from_iter(agents.iter().map(|(arch, _)| work.join(arch.name())));
    let mut trees = Vec::new();
    for (&(arch, ref agent), files) in agents.iter().zip(&folders) {
        let name = arch.name();
        lay_out(arch, agent, files)?;
        tar(files, &["usr", "etc"], &out.join(format!("hookwatch-{VERSION}-linux-{name}.tar.gz")))?;
        image(&[(arch, files)], &out.join(format!("hookwatch-{VERSION}-{name}.oci.tar")))?;
        deb(files, VERSION, arch, &out.join(format!("hookwatch_{VERSION}_{name}.deb")))?;
        rpm(files, arch, &out.join(format!("hookwatch-{VERSION}-1.{}.rpm", arch.machine())))?;
        trees.push((arch, files.as_path()));
    }
    if trees.len() > 1 {
        image(&trees, &out.join(format!("hookwatch-{VERSION}.oci.tar")))?;
    }
    krew(&trees, &out)?;

    let mut sums = String::new();
    for file in std::fs::read_dir(&out)?.map(|entry| Ok(entry?.path())).collect::<Result<BTreeSet<_>>>()? {
        sums += &format!("{}  {}\n", sha256(&std::fs::read(&file)?), file.strip_prefix(&out)?.display());
        eprintln!("{}", file.display());
    }
    Ok(std::fs::write(out.join("SHA256SUMS"), sums)?)
}

/// The files as they lie on a host.
fn lay_out(arch: Arch, agent: &Path, files: &Path) -> Result<()> {
    put(&files.join("usr/bin/hookwatch"), std::fs::read(agent)?, 0o755)?;
    std::os::unix::fs::symlink("hookwatch", files.join("usr/bin/kubectl-hookwatch"))?;
    let printed: [(&[&str], &str); 4] = [
        (&["man"], "man/man1/hookwatch.1"),
        (&["completions", "bash"], "bash-completion/completions/hookwatch"),
        (&["completions", "zsh"], "zsh/vendor-completions/_hookwatch"),
        (&["completions", "fish"], "fish/vendor_completions.d/hookwatch.fish"),
    ];
    for (arguments, path) in printed {
        put(&files.join("usr/share").join(path), arch.command(agent)?.env_clear().args(arguments).read()?, 0o644)?;
    }

    let copy = |from: &Path, to: &str, mode| put(&files.join(to), std::fs::read(paths::root().join(from))?, mode);
    copy("deploy/systemd/hookwatch.service".as_ref(), "usr/lib/systemd/system/hookwatch.service", 0o644)?;
    copy("deploy/systemd/hookwatch-generator".as_ref(), "usr/lib/systemd/system-generators/hookwatch", 0o755)?;
    copy("deploy/systemd/hookwatch.default".as_ref(), "etc/default/hookwatch", 0o644)?;
    let manual = std::fs::read_dir(paths::root().join("docs"))?.flatten().map(|entry| entry.path());
    let at_the_root = ["README.md", "CHANGELOG.md", "SECURITY.md", "LICENSE-MIT", "LICENSE-GPL"];
    let deployed = ["deploy/alerts.yaml", "deploy/dashboard.json", "deploy/check-role.yaml"];
    for path in manual.chain(at_the_root.into_iter().chain(deployed).map(PathBuf::from)) {
        copy(&path, &format!("usr/share/doc/hookwatch/{}", path.file_name().unwrap_or_default().display()), 0o644)?;
    }

    let linked = Linked::into_the_agent(arch)?;
    put(&files.join(NOTICES), notices::text(&linked)?, 0o644)?;
    put(&files.join(SBOM), sbom::json(&linked, &files.with_extension("sbom"))?, 0o644)?;
    Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(files).run()
}

fn image(platforms: &[(Arch, &Path)], to: &Path) -> Result<()> {
    let process = json!({"Entrypoint": ["/usr/bin/hookwatch"], "Cmd": ["run"], "Env": ["PATH=/usr/bin"]});
    Image { name: "hookwatch", tag: VERSION, platforms, members: &PROGRAM_WITH_NOTICES, process }.write(to)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_needs_a_section_of_its_own_with_something_in_it() {
        let changelog =
            "# Changelog\r\n\r\n## 0.5.0\r\n\r\n## 0.4.10\r\n\r\n### Steps\r\n\r\n## After 0.3.0\r\n\r\n- 0.6.0\r\n";
        let is_accepted = |version| require_a_section(changelog, version).is_ok();
        assert_eq!(["0.4.10", "0.4.1", "0.5.0", "0.3.0", "0.6.0"].map(is_accepted), [true, false, false, false, false]);
    }

    #[test]
    fn the_changelog_has_this_version() {
        require_a_section(include_str!("../../../CHANGELOG.md"), VERSION).unwrap();
    }
}
