//! Building the lab's Go programs, which need only Go's own library.

use std::{path::PathBuf, process::Command};

use anyhow::{Context, Result};

use crate::{
    arch::Arch,
    paths,
    shell::{Run, step},
    tools,
};

pub struct GoPrograms {
    pub webhook: PathBuf,
    pub stand_in: PathBuf,
}

pub fn build(arch: Arch) -> Result<GoPrograms> {
    step("Building the Go programs");
    let go = match tools::find("go") {
        Some(go) => go,
        None => tools::conda("go-nocgo", &[]).context("install Go 1.24 or later, or micromamba")??.join("bin/go"),
    };
    let folder = paths::target().join("go").join(if arch.is_foreign() { arch.name() } else { "host" });
    let build = |package: &str| {
        let (mut command, program) = (Command::new(&go), folder.join(format!("go-{package}")));
        command.current_dir(paths::root().join("tests/go")).env("CGO_ENABLED", "0");
        command.env("GOCACHE", paths::cache().join("go-build")).env("GOARCH", arch.name());
        command.args(["build", "-buildvcs=false", "-ldflags=-s -w", "-o"]).arg(&program).arg(format!("./{package}"));
        command.run().map(|()| program)
    };
    build("connect")?;
    build("chains")?;
    build("tunnel")?;
    Ok(GoPrograms { webhook: build("webhook")?, stand_in: build("standin")? })
}
