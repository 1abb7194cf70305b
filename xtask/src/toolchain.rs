//! Running cargo, also for targets whose standard library must be built.

use std::{path::PathBuf, process::Command};

use anyhow::Result;

use crate::{paths, shell::Run, tools};

/// Another compiler makes other instructions, and the linker must match its LLVM.
pub const RUST: &str = "1.95.0";

pub fn sysroot() -> Result<PathBuf> {
    Ok(Command::new("rustc").args(["--print", "sysroot"]).read()?.trim().into())
}

/// Lets a command build the standard library, whose source comes from rustup or conda-forge.
pub fn with_library_source(command: &mut Command) -> Result<&mut Command> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let mut folder = sysroot()?;
    if !folder.join(LIBRARY).exists() {
        match tools::conda(&format!("rust-src={RUST}"), &["--no-deps"]) {
            Some(installed) => folder = installed?,
            None => Command::new("rustup").args(["component", "add", "rust-src"]).run()?,
        }
    }
    Ok(command.env("RUSTC_BOOTSTRAP", "1").env("__CARGO_TESTS_ONLY_SRC_ROOT", folder.join(LIBRARY)))
}

/// Builds for another target in a folder of its own. In the usual one, its variables would make build scripts look
/// changed, and the next build for this host would start from nothing.
pub fn for_another_target<'a>(command: &'a mut Command, triple: &str) -> Result<&'a mut Command> {
    Ok(with_library_source(command)?.args(["--target", triple, "--target-dir"]).arg(paths::target().join("cross")))
}

pub fn cargo() -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    command.current_dir(paths::root());
    // What `cargo run` set for this program would make build scripts look changed.
    let ours = |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    std::env::vars_os()
        .filter(|(name, _)| name.to_str().is_some_and(ours))
        .for_each(|(name, _)| _ = command.env_remove(name));
    command
}
