//! Building the probes on stable Rust. The object is committed, so `cargo install` needs none of this.

use std::{path::PathBuf, process::Command};

use anyhow::{Context, Result, bail, ensure};
use object::{Object, ObjectSection, ObjectSymbol, RelocationTarget, SectionKind};

use crate::{
    paths,
    shell::{Run, fresh, step},
    toolchain::{RUST, cargo, sysroot, with_library_source},
};

pub const OBJECT: &str = "agent/src/observe/bpf/probes.bpf.o";

/// Built against the compiler's own LLVM, so that no other need be installed.
fn linker() -> Result<PathBuf> {
    let folder = paths::cache().join(format!("bpf-linker-for-{RUST}"));
    let linker = folder.join("bin/bpf-linker");
    if !linker.exists() {
        step("Building bpf-linker");
        let libraries = fresh(folder.join("llvm/lib"))?;
        let mut files = std::fs::read_dir(sysroot()?.join("lib"))?.flatten();
        let llvm = files
            .find(|file| file.file_name().to_string_lossy().starts_with("libLLVM.so."))
            .context("this Rust toolchain has no libLLVM")?;
        std::os::unix::fs::symlink(llvm.path(), libraries.join("libLLVM.so"))?;
        std::os::unix::fs::symlink(llvm.path(), libraries.join(llvm.file_name()))?;
        let mut install = cargo();
        install.args([
            "install",
            "bpf-linker",
            "--version=0.13.0",
            "--locked",
            "--debug",
            "--no-default-features",
            "--features=llvm-22",
            "--root",
        ]);
        install.arg(&folder).env("LLVM_PREFIX", folder.join("llvm")).run()?;
    }
    Ok(linker)
}

fn for_bpf(action: &str) -> Result<Command> {
    let version = Command::new("rustc").arg("-V").read()?;
    ensure!(version.contains(RUST), "the probes are built with Rust {RUST}: run `cargo +{RUST} xtask …`");
    let mut command = cargo();
    with_library_source(&mut command)?.current_dir(paths::root().join("agent-ebpf"));
    // aya wants an architecture named, but the probes use nothing that depends on it.
    command
        .env("RUSTFLAGS", r#"--cfg bpf_target_arch="x86_64""#)
        .env("CARGO_TARGET_BPFEL_UNKNOWN_NONE_LINKER", linker()?);
    command
        .args([action, "--locked", "--release", "--target=bpfel-unknown-none", "-Zbuild-std=core", "--target-dir"])
        .arg(paths::target().join("ebpf"));
    Ok(command)
}

pub fn clippy() -> Result<()> {
    for_bpf("clippy")?.args(["--", "-Dwarnings"]).run()
}

pub fn build(check: bool) -> Result<()> {
    step("Building the probes");
    for_bpf("build")?.run()?;
    let built = std::fs::read(paths::target().join("ebpf/bpfel-unknown-none/release/probes"))?;
    let parts = loaded_parts(&built)?;
    let current = std::fs::read(paths::root().join(OBJECT))
        .is_ok_and(|committed| loaded_parts(&committed).is_ok_and(|committed| committed == parts));
    ensure!(current || !check, "{OBJECT} is stale: run `cargo xtask build-ebpf`, and commit it");
    if !current {
        std::fs::write(paths::root().join(OBJECT), built)?;
    }
    Ok(())
}

/// Symbol names depend on where the sources lie, so a relocation's target is told by its place.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct LoadedSection<'a> {
    name: &'a str,
    size: u64,
    data: &'a [u8],
    /// The offset of each, then the section and the offset that it refers to.
    relocations: Vec<(u64, &'a str, u64)>,
}

fn loaded_parts(object: &[u8]) -> Result<Vec<LoadedSection<'_>>> {
    let file = object::read::elf::ElfFile64::<object::Endianness>::parse(object)?;
    let loaded = file.sections().filter(|section| {
        !matches!(section.kind(), SectionKind::Metadata | SectionKind::Other | SectionKind::OtherString)
    });
    let mut parts = Vec::new();
    for section in loaded {
        let mut relocations = Vec::new();
        for (offset, relocation) in section.relocations() {
            let RelocationTarget::Symbol(index) = relocation.target() else { bail!("a relocation has no symbol") };
            let symbol = file.symbol_by_index(index)?;
            let home = file.section_by_index(symbol.section_index().context("a symbol is not defined")?)?;
            relocations.push((offset, home.name()?, symbol.address()));
        }
        parts.push(LoadedSection { name: section.name()?, size: section.size(), data: section.data()?, relocations });
    }
    parts.sort();
    Ok(parts)
}
