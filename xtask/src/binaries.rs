//! Building the agent and the lab.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{
    go::{self, GoPrograms},
    shell::{Run, step},
    toolchain::{cargo, with_library_source},
};

const STATIC_AGENT: [&str; 5] =
    ["--release", "--package=hookwatch", "--bin=hookwatch", "--", "-Ctarget-feature=+crt-static"];

/// Builds, and returns a look-up from a target's name to its executable.
fn build(arguments: &[&str], cross: Option<&str>) -> Result<impl Fn(&str) -> Result<PathBuf> + use<>> {
    let mut command = cargo();
    command.args(&arguments[..1]).args(["--locked", "--message-format=json-render-diagnostics"]);
    if let Some(triple) = cross {
        // rustup may be unable to fetch that target's standard library, so it is built too.
        with_library_source(&mut command)?.args(["--target", triple, "-Zbuild-std=std,panic_abort"]);
        command.env(
            format!("CARGO_TARGET_{}_LINKER", triple.to_uppercase().replace('-', "_")),
            triple.replace("-unknown", "") + "-gcc",
        );
    }
    let messages: Vec<Value> =
        command.args(&arguments[1..]).read()?.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    Ok(move |name: &str| {
        let mut built = messages.iter().filter(|message| message["target"]["name"] == name);
        built
            .find_map(|message| message["executable"].as_str())
            .map(PathBuf::from)
            .with_context(|| format!("cargo built no {name}"))
    })
}

/// The agent as it is shipped: optimised and static.
pub fn agent(cross: Option<&str>) -> Result<PathBuf> {
    step("Building hookwatch");
    build(&[&["rustc"], &STATIC_AGENT[..]].concat(), cross)?("hookwatch")
}

/// The agent of another source tree. It shares the built dependencies, and is not optimised itself.
pub fn agent_of(source: &Path) -> Result<PathBuf> {
    let (manifest, target) = (source.join("Cargo.toml"), crate::paths::target());
    let places = [format!("--manifest-path={}", manifest.display()), format!("--target-dir={}", target.display())];
    // The first three are this tree's. With settings of their own, its crates do not take the place of this tree's.
    let profiles = [
        r#"opt-level="s""#,
        "package.aya-obj.opt-level=3",
        "package.btf-rs.opt-level=3",
        "package.hookwatch.opt-level=0",
        "package.hookwatch-common.opt-level=0",
    ]
    .map(|setting| format!("--config=profile.release.{setting}"));
    let own = Vec::from_iter(places.iter().chain(&profiles).map(String::as_str));
    build(&[&["rustc"], &own[..], &STATIC_AGENT].concat(), None)?("hookwatch")
}

pub fn recording_agent() -> Result<PathBuf> {
    step("Building hookwatch with the recorder");
    build(
        &["build", "--workspace", "--exclude=hookwatch-fuzz", "--bin=hookwatch", "--features=hookwatch/record"],
        None,
    )?("hookwatch")
}

pub struct Lab {
    pub program: PathBuf,
    pub scenarios: PathBuf,
    pub guest: PathBuf,
    pub go: GoPrograms,
}

pub fn lab(cross: Option<&str>) -> Result<Lab> {
    step("Building the lab");
    // With `--workspace`, the dependencies get the same features as for the unit tests, and are built once.
    let built = build(
        &["build", "--workspace", "--exclude=hookwatch-fuzz", "--bin=lab", "--test=scenarios", "--test=guest"],
        cross,
    )?;
    Ok(Lab { program: built("lab")?, scenarios: built("scenarios")?, guest: built("guest")?, go: go::build(cross)? })
}
