//! Giving up what only the start needed. `docs/security.md` says what each capability is for.

use std::{os::unix::fs::MetadataExt, path::Path};

use caps::{CapSet, Capability::*};

use crate::observe::bpf::Bpf;

/// Capabilities belong to threads, so this must come before any other thread starts.
pub fn drop_unneeded(own_folders: &[&Path], bpf: &Bpf, keeps_sys_admin: bool) -> anyhow::Result<()> {
    let foreign = |folder: &&Path| folder.metadata().is_ok_and(|about| about.uid() != nix::unistd::geteuid().as_raw());
    let mut kept = caps::CapsHashSet::from([CAP_BPF, CAP_NET_ADMIN, CAP_SYS_PTRACE, CAP_DAC_READ_SEARCH]);
    kept.extend(keeps_sys_admin.then_some(CAP_SYS_ADMIN));
    kept.extend(own_folders.iter().any(foreign).then_some(CAP_DAC_OVERRIDE));
    kept.extend(bpf.needs_perf_events.then_some(CAP_PERFMON));
    let kept = &kept & &caps::read(None, CapSet::Effective)?;
    // This keeps an exec from regaining anything, with or without the bounding set.
    nix::sys::prctl::set_no_new_privs()?;
    caps::clear(None, CapSet::Inheritable)?;
    caps::set(None, CapSet::Effective, &kept)?;
    Ok(caps::set(None, CapSet::Permitted, &kept)?)
}
