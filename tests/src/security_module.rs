//! A security module that refuses one process's `connect()`: Landlock where it can (Linux 6.7), and
//! otherwise the BPF module, which Debian's kernels turn on.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use crate::{
    Dialer,
    bpf::{self, Instruction},
};

/// The refusal lasts while the result does.
pub fn forbid_connect(dialer: &mut Dialer) -> Option<OwnedFd> {
    (dialer.ask("landlock") != 0).then(|| bpf_policy(dialer.daemon.pid()))
}

/// Forbids this thread every TCP `connect()`.
pub fn landlock() -> std::io::Result<()> {
    const CONNECT_TCP: u64 = 2;
    let handled = [0, CONNECT_TCP];
    // SAFETY: the kernel only reads the array, whose size is given.
    let fd = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, handled.as_ptr(), size_of_val(&handled), 0) };
    // SAFETY: the descriptor is new, so nothing else owns it.
    let rules = unsafe { OwnedFd::from_raw_fd(nix::errno::Errno::result(fd)? as i32) };
    // SAFETY: both arguments are numbers.
    nix::errno::Errno::result(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, rules.as_raw_fd(), 0) })?;
    Ok(())
}

fn bpf_policy(pid: u32) -> OwnedFd {
    const LSM: u64 = 29;
    const LSM_MAC: u64 = 27;
    let (call, shift, set, skip_unless, exit, get_current_pid_tgid) = (0x85, 0x77, 0xb7, 0x55, 0x95, 14);
    let code = [
        Instruction::new(call, 0, 0, 0, get_current_pid_tgid),
        Instruction::new(shift, 0, 0, 0, 32),
        Instruction::new(skip_unless, 0, 0, 2, pid),
        Instruction::new(set, 0, 0, 0, -libc::EACCES as u32),
        Instruction::new(exit, 0, 0, 0, 0),
        Instruction::new(set, 0, 0, 0, 0),
        Instruction::new(exit, 0, 0, 0, 0),
    ];
    let btf = btf_rs::Btf::from_file("/sys/kernel/btf/vmlinux").unwrap();
    let function =
        *btf.resolve_ids_by_name("bpf_lsm_socket_connect").unwrap().first().expect("this needs Landlock 4 or BPF LSM");
    bpf::attach_to_tracepoint(None, &bpf::load(LSM, LSM_MAC, function, &code))
}
