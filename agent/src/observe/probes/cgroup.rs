//! Finding the root of the cgroup v2 hierarchy, where a hook sees every process.

use std::{
    fs::File,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
};

use nix::{
    fcntl::AtFlags,
    sys::{
        stat::fstatat,
        statfs::{CGROUP2_SUPER_MAGIC, fstatfs},
    },
};

pub struct Cgroup {
    pub directory: OwnedFd,
    /// A container sees only its own part of the hierarchy.
    pub is_root: bool,
}

/// The root if it can be had, or else the widest cgroup in sight.
pub fn find() -> Option<Cgroup> {
    let roots = ["", "/host", "/proc/1/root"];
    let paths =
        roots.iter().flat_map(|root| [format!("{root}/sys/fs/cgroup"), format!("{root}/sys/fs/cgroup/unified")]);
    let mounted = paths.filter_map(|path| File::open(path).ok().map(OwnedFd::from));
    let mut partial = None;
    for directory in mounted.chain(std::iter::once_with(mount_privately).flatten()) {
        if fstatfs(&directory).is_ok_and(|filesystem| filesystem.filesystem_type() == CGROUP2_SUPER_MAGIC) {
            // Every cgroup but the root has this file.
            if fstatat(&directory, "cgroup.events", AtFlags::empty()).is_err() {
                return Some(Cgroup { directory, is_root: true });
            }
            partial.get_or_insert(Cgroup { directory, is_root: false });
        }
    }
    partial
}

/// Mounts the hierarchy nowhere, for hosts with cgroup v1 alone and for `ip netns exec`.
fn mount_privately() -> Option<OwnedFd> {
    const FSOPEN_CLOEXEC: libc::c_uint = 1;
    const FSCONFIG_CMD_CREATE: libc::c_uint = 6;
    // A mount resets the hierarchy's options, such as nsdelegate, so it must repeat them.
    const FSCONFIG_SET_FLAG: libc::c_uint = 0;
    let options = options_in_use()?;
    let owned = |fd: libc::c_long| {
        // SAFETY: a successful call has just returned this descriptor, so nothing else owns it.
        (fd >= 0).then(|| unsafe { OwnedFd::from_raw_fd(fd as i32) })
    };
    // SAFETY: the name is a C string, and the rest are numbers.
    let context = owned(unsafe { libc::syscall(libc::SYS_fsopen, c"cgroup2".as_ptr(), FSOPEN_CLOEXEC) })?;
    let configure = |command: libc::c_uint, key: *const libc::c_char| {
        // SAFETY: the key is null or a C string that outlives the call, and there is no value.
        (unsafe { libc::syscall(libc::SYS_fsconfig, context.as_raw_fd(), command, key, 0usize, 0) } == 0).then_some(())
    };
    for option in &options {
        configure(FSCONFIG_SET_FLAG, option.as_ptr())?;
    }
    configure(FSCONFIG_CMD_CREATE, std::ptr::null())?;
    // SAFETY: all the arguments are numbers.
    let mount = owned(unsafe { libc::syscall(libc::SYS_fsmount, context.as_raw_fd(), FSOPEN_CLOEXEC, 0) })?;
    File::open(format!("/proc/self/fd/{}", mount.as_raw_fd())).ok().map(OwnedFd::from)
}

/// The options with which init has the hierarchy mounted. `None` if that cannot be known.
fn options_in_use() -> Option<Vec<std::ffi::CString>> {
    let mounts = std::fs::read_to_string("/proc/1/mountinfo").ok()?;
    let options = mounts.lines().find_map(|line| line.split_once(" - cgroup2 ")?.1.rsplit(' ').next());
    let own = options.unwrap_or_default().split(',').filter(|option| !["", "rw", "ro", "seclabel"].contains(option));
    own.map(|option| std::ffi::CString::new(option).ok()).collect()
}
