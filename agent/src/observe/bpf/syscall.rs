//! The `bpf()` commands that aya does not offer.

use std::{
    ffi::CStr,
    io,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

use hookwatch_common::FLOW_BYTES;

use crate::model::DeviceHook;

const BPF_PROG_LOAD: libc::c_int = 5;
const BPF_LINK_CREATE: libc::c_int = 28;
const BPF_TRACE_UPROBE_MULTI: u64 = 48;
const BPF_PROG_QUERY: libc::c_int = 16;
const BPF_MAP_LOOKUP_BATCH: libc::c_int = 24;

/// The kinds of hook that the agent uses, with the kernel's numbers for them.
const HOOKS: [(&str, u32); 4] = [("connect4", 10), ("connect6", 11), ("sock_ops", 3), ("sock_release", 34)];

#[repr(C)]
#[derive(Default)]
struct QueryAttributes {
    /// A cgroup's descriptor, or a device's index.
    target: u32,
    kind: u32,
    query_flags: u32,
    attach_flags: u32,
    ids: u64,
    count: u32,
    /// Later kernels write their own results here, whatever size they are given.
    rest: [u32; 9],
}

/// A kind of hook that a program holds on this cgroup without `BPF_F_ALLOW_MULTI`. A program of
/// the same kind on a cgroup below runs instead of it, and not beside it.
pub fn exclusive_hook(cgroup: BorrowedFd) -> Option<&'static str> {
    const BPF_F_ALLOW_MULTI: u32 = 2;
    let is_exclusive = |kind| {
        let mut query = QueryAttributes { target: cgroup.as_raw_fd() as u32, kind, ..QueryAttributes::default() };
        // SAFETY: with no array given, the kernel writes only to `query` itself.
        unsafe { bpf(BPF_PROG_QUERY, &mut query) }.is_ok()
            && query.count > 0
            && query.attach_flags & BPF_F_ALLOW_MULTI == 0
    };
    HOOKS.into_iter().find(|(_, kind)| is_exclusive(*kind)).map(|(name, _)| name)
}

/// The IDs of the programs on a device's tcx hook, which netlink does not list.
pub fn tcx_programs(device: u32, hook: DeviceHook) -> Vec<u32> {
    const BPF_TCX_INGRESS: u32 = 46;
    const BPF_TCX_EGRESS: u32 = 47;
    let (kind, mut ids) = (if hook == DeviceHook::TcIngress { BPF_TCX_INGRESS } else { BPF_TCX_EGRESS }, [0u32; 64]);
    let mut query = QueryAttributes {
        target: device,
        kind,
        ids: ids.as_mut_ptr() as u64,
        count: ids.len() as u32,
        ..QueryAttributes::default()
    };
    // SAFETY: the kernel writes to `query`, and at most `count` IDs to the array.
    let count = unsafe { bpf(BPF_PROG_QUERY, &mut query) }.map_or(0, |_| query.count as usize);
    ids.into_iter().take(count).collect()
}

/// The keys of the flow table. Unlike a walk from key to key, this does not start over when
/// an entry goes, and misses none that stays.
pub fn flow_keys(map: BorrowedFd) -> io::Result<Vec<u64>> {
    const BATCH: usize = 128;
    #[repr(C)]
    #[derive(Default)]
    struct BatchAttributes {
        from: u64,
        to: u64,
        keys: u64,
        values: u64,
        count: u32,
        map: u32,
    }
    let (mut some, mut values, mut place) = ([0u64; BATCH], [0u8; BATCH * FLOW_BYTES], 0u64);
    let place = &raw mut place as u64;
    let mut batch = BatchAttributes {
        to: place,
        keys: some.as_mut_ptr() as u64,
        values: values.as_mut_ptr() as u64,
        map: map.as_raw_fd() as u32,
        ..BatchAttributes::default()
    };
    let mut keys = Vec::new();
    loop {
        batch.count = BATCH as u32;
        // SAFETY: the arrays have room for `count` entries: the keys are addresses, and the
        // probes assert at build time that a value is `FLOW_BYTES` long.
        let result = unsafe { bpf(BPF_MAP_LOOKUP_BATCH, &mut batch) };
        let last = matches!(&result, Err(error) if error.kind() == io::ErrorKind::NotFound);
        result.map(drop).or_else(|error| if last { Ok(()) } else { Err(error) })?;
        keys.extend_from_slice(&some[..batch.count as usize]);
        if last {
            return Ok(keys);
        }
        batch.from = place;
    }
}

/// How a uprobe program will be attached, which the kernel must know when it is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UprobeKind {
    Link,
    PerfEvent,
}

pub fn load_uprobe(code: &[aya_obj::generated::bpf_insn], license: &CStr, kind: UprobeKind) -> io::Result<OwnedFd> {
    const BPF_PROG_TYPE_KPROBE: u64 = 2;
    let attach_type = if kind == UprobeKind::Link { BPF_TRACE_UPROBE_MULTI } else { 0 };
    let (head, name) = (BPF_PROG_TYPE_KPROBE | (code.len() as u64) << 32, u64::from_ne_bytes(*b"call\0\0\0\0"));
    let mut attributes = [head, code.as_ptr() as u64, license.as_ptr() as u64, 0, 0, 0, name, 0, attach_type << 32];
    // SAFETY: the kernel only reads the code, whose length is given, and the licence. The
    // descriptor is new, so nothing else owns it.
    unsafe { bpf(BPF_PROG_LOAD, &mut attributes).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

pub fn link_uprobes(program: BorrowedFd, path: &CStr, offsets: &[u64], pid: u32) -> io::Result<OwnedFd> {
    let (path, count) = (path.as_ptr() as u64, offsets.len() as u64);
    let mut attributes =
        [program.as_raw_fd() as u64, BPF_TRACE_UPROBE_MULTI, path, offsets.as_ptr() as u64, 0, 0, count, pid.into()];
    // SAFETY: the kernel only reads the path and the offsets, whose number is given. The
    // descriptor is new, so nothing else owns it.
    unsafe { bpf(BPF_LINK_CREATE, &mut attributes).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

/// # Safety
///
/// The addresses in `attributes` must be valid for whatever `command` does with them.
unsafe fn bpf<T>(command: libc::c_int, attributes: &mut T) -> io::Result<i32> {
    // SAFETY: `attributes` is writable and its size is given; the caller vouches for the rest.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, std::ptr::from_mut(attributes), size_of::<T>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}
