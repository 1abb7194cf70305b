//! Where things lie.

use std::path::{Path, PathBuf};

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is in the workspace")
}

pub fn target() -> PathBuf {
    root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// The packages that `dist` builds.
pub fn packages() -> PathBuf {
    target().join("dist")
}

/// The packages that the tests install, whose agent may not be the optimised one.
pub fn test_packages() -> PathBuf {
    fixtures().join("dist")
}

/// What only the tests install.
pub fn fixtures() -> PathBuf {
    target().join("fixtures")
}

/// The programs and guests that have been fetched.
pub fn cache() -> PathBuf {
    let home = || PathBuf::from(std::env::var_os("HOME").unwrap_or_default()).join(".cache");
    std::env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from).join("hookwatch")
}

/// Links to the programs in the cache.
pub fn fetched_programs() -> PathBuf {
    cache().join("bin")
}
