//! Running other programs.

use std::{
    ffi::OsStr,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::paths;

pub fn step(what: &str) {
    eprintln!("==> {what}");
}

pub trait Run {
    fn run(&mut self) -> Result<()>;
    /// Runs it, and returns its standard output.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot run {}", self.get_program().display()))?;
        ensure!(status.success(), "{} failed: {status}", self.get_program().display());
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self
            .stderr(Stdio::inherit())
            .output()
            .with_context(|| format!("cannot run {}", self.get_program().display()))?;
        ensure!(output.status.success(), "{} failed: {}", self.get_program().display(), output.status);
        Ok(String::from_utf8(output.stdout)?)
    }
}

/// `PATH`, and the folders that ordinary users often lack in it.
pub fn search_path() -> Vec<PathBuf> {
    let own = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&own).chain(["/usr/sbin".into(), "/sbin".into()]).collect()
}

/// A command that runs as root, with the `first` folders ahead on its `PATH`.
pub fn as_root(program: impl AsRef<OsStr>, first: &[&Path]) -> Result<Command> {
    let is_root = std::fs::metadata("/proc/self")?.uid() == 0;
    if !is_root {
        step(&format!("Asking for root, to run {}", program.as_ref().display()));
    }
    let folders = first.iter().map(PathBuf::from).chain(search_path());
    let mut command = Command::new(if is_root { "env" } else { "sudo" });
    command.args((!is_root).then_some("env")).arg(format!("PATH={}", std::env::join_paths(folders)?.display()));
    command.arg("DEBIAN_FRONTEND=noninteractive").arg(format!("HOOKWATCH_DIST={}", paths::test_packages().display()));
    command.arg(format!("HOOKWATCH_FIXTURES={}", paths::fixtures().display())).arg(program);
    Ok(command)
}

/// Empties a folder, or makes it.
pub fn fresh(folder: PathBuf) -> Result<PathBuf> {
    if folder.exists() {
        std::fs::remove_dir_all(&folder)?;
    }
    std::fs::create_dir_all(&folder)?;
    Ok(folder)
}
