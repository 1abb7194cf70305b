//! Reaching the cgroup v2 hierarchy where it is not mounted.

use std::{
    fs::File,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
};

/// Mounts the hierarchy nowhere, for example under `ip netns exec`. Needs `CAP_SYS_ADMIN`.
pub fn privately() -> Option<OwnedFd> {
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
