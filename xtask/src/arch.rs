//! The processors that hookwatch is built for.

use std::{path::Path, process::Command};

use anyhow::Result;

use crate::tools;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Arch {
    Amd64,
    Arm64,
}

impl Arch {
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };

    /// As Debian, Go and images call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// As the kernel, compilers and rpm call it.
    pub fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    pub fn triple(self) -> String {
        format!("{}-unknown-linux-gnu", self.machine())
    }

    pub fn is_foreign(self) -> bool {
        self != Self::HOST
    }

    /// One for another processor is installed first, if need be.
    pub fn c_compiler(self) -> Result<String> {
        if !self.is_foreign() {
            return Ok("cc".into());
        }
        let compiler = format!("{}-linux-gnu-gcc", self.machine());
        tools::install_packages(&[(&compiler, &format!("crossbuild-essential-{}", self.name()))])?;
        Ok(compiler)
    }

    /// Runs a static program of this architecture, under emulation if need be.
    pub fn command(self, program: &Path) -> Result<Command> {
        if !self.is_foreign() {
            return Ok(Command::new(program));
        }
        let emulator = format!("qemu-{}", self.machine());
        tools::install_packages(&[(&emulator, "qemu-user")])?;
        let mut command = Command::new(tools::find(&emulator).unwrap_or(emulator.into()));
        command.arg(program);
        Ok(command)
    }
}
