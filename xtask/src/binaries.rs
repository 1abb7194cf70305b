//! Building the agent and the lab.

use std::{path::PathBuf, process::Command};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{
    arch::Arch,
    go::{self, GoPrograms},
    shell::{Run, step},
    toolchain::{cargo, for_another_target},
};

/// With the whole workspace, the dependencies get the same features for the agent, the lab and the
/// unit tests, and are built once.
const WORKSPACE: [&str; 2] = ["--workspace", "--exclude=hookwatch-fuzz"];

/// Which build of the agent the lab runs. Both are static.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Build {
    /// Not optimised, with overflow checks, and quick to build.
    Lab,
    /// As it is shipped.
    Release,
}

/// The flags for all that is built with the `lab` profile. Naming the target keeps the static
/// linking away from procedural macros.
pub fn lab_flags() -> Result<Vec<String>> {
    let host = Command::new("rustc").arg("--print=host-tuple").read()?.trim().to_owned();
    let mut flags = Vec::from(WORKSPACE.map(String::from));
    flags.push("--profile=lab".into());
    flags.push(format!("--target={host}"));
    flags.push(format!(r#"--config=target.{host}.rustflags=["-Ctarget-feature=+crt-static"]"#));
    Ok(flags)
}

/// What cargo has said of the targets that it built.
struct Built(Vec<Value>);

impl Built {
    fn find(&self, name: &str) -> Result<PathBuf> {
        let mut messages = self.0.iter().filter(|message| message["target"]["name"] == name);
        let executable = messages.find_map(|message| message["executable"].as_str());
        executable.map(PathBuf::from).with_context(|| format!("cargo built no {name}"))
    }
}

fn build(arguments: &[&str], arch: Arch) -> Result<Built> {
    let mut command = cargo();
    command.args(&arguments[..1]).args(["--locked", "--message-format=json-render-diagnostics"]);
    if arch.is_foreign() {
        // rustup may be unable to fetch that target's standard library, so it is built too.
        for_another_target(&mut command, &arch.triple())?.arg("-Zbuild-std=std,panic_abort");
        command
            .env(format!("CARGO_TARGET_{}_LINKER", arch.triple().to_uppercase().replace('-', "_")), arch.c_compiler()?);
    }
    let output = command.args(&arguments[1..]).read()?;
    Ok(Built(output.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()))
}

fn build_for_the_lab(arguments: &[&str]) -> Result<Built> {
    let flags = lab_flags()?;
    let all = ["build"].into_iter().chain(flags.iter().map(String::as_str)).chain(arguments.iter().copied());
    build(&Vec::from_iter(all), Arch::HOST)
}

fn static_agent(flags: &[&str], arch: Arch) -> Result<PathBuf> {
    let agent = ["--package=hookwatch", "--bin=hookwatch", "--", "-Ctarget-feature=+crt-static"];
    build(&[&["rustc"], flags, &agent].concat(), arch)?.find("hookwatch")
}

/// The agent as it is shipped.
pub fn agent(arch: Arch) -> Result<PathBuf> {
    step(&format!("Building hookwatch for {}", arch.name()));
    static_agent(&["--release"], arch)
}

pub fn recording_agent() -> Result<PathBuf> {
    step("Building hookwatch with the recorder");
    build_for_the_lab(&["--bin=hookwatch", "--features=hookwatch/record", "--test=guest"])?.find("hookwatch")
}

pub struct Lab {
    pub agent: PathBuf,
    pub program: PathBuf,
    pub scenarios: PathBuf,
    pub guest: PathBuf,
    pub go: GoPrograms,
}

pub fn lab(agent_build: Build, arch: Arch) -> Result<Lab> {
    step("Building the lab");
    let targets = ["--bins", "--test=scenarios", "--test=guest"];
    let built = if arch.is_foreign() {
        build(&[&["build"], &WORKSPACE[..], &targets].concat(), arch)?
    } else {
        build_for_the_lab(&targets)?
    };
    Ok(Lab {
        agent: if agent_build == Build::Release { agent(arch)? } else { built.find("hookwatch")? },
        program: built.find("lab")?,
        scenarios: built.find("scenarios")?,
        guest: built.find("guest")?,
        go: go::build(arch)?,
    })
}
