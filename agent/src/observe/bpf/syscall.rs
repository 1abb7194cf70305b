//! The `bpf()` commands that aya does not offer.
//!
//! aya walks a map from key to key, with one call for each, and starts over whenever its last key has gone. Its query for
//! attached programs is private, and drops the attach flags.

use std::{
    ffi::CStr,
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

use aya::maps::MapData;
use aya_obj::generated::{bpf_attach_type::*, bpf_attr, bpf_cmd, bpf_cmd::*, bpf_insn, bpf_prog_type};
use hookwatch_common::FlowHead;

use crate::model::DeviceHook;

/// The kinds of cgroup hook that the agent uses.
const HOOKS: [(&str, u32); 4] = [
    ("connect4", BPF_CGROUP_INET4_CONNECT as u32),
    ("connect6", BPF_CGROUP_INET6_CONNECT as u32),
    ("sock_ops", BPF_CGROUP_SOCK_OPS as u32),
    ("sock_release", BPF_CGROUP_INET_SOCK_RELEASE as u32),
];

fn no_attributes() -> bpf_attr {
    // SAFETY: every member of the union holds only numbers, so zeros are a value of it.
    unsafe { std::mem::zeroed() }
}

/// Whether something turns `bpf()` down before the kernel has looked at its arguments.
pub fn is_forbidden() -> bool {
    let refusal = attached_programs(u32::MAX, u32::MAX, &mut []).err().and_then(|error| error.raw_os_error());
    matches!(refusal, Some(libc::EPERM | libc::EACCES | libc::ENOSYS))
}

/// Fills `ids` with the programs on a hook of a cgroup's descriptor, or of a device's index. Returns
/// how many there are, and the flags that they were attached with.
fn attached_programs(target: u32, attach_type: u32, ids: &mut [u32]) -> io::Result<(usize, u32)> {
    let mut attributes = no_attributes();
    attributes.query.__bindgen_anon_1.target_fd = target;
    attributes.query.attach_type = attach_type;
    attributes.query.prog_ids = ids.as_mut_ptr() as u64;
    attributes.query.__bindgen_anon_2.prog_cnt = ids.len() as u32;
    // SAFETY: the kernel writes at most `prog_cnt` IDs to the array, and its results to `query`.
    unsafe {
        bpf(BPF_PROG_QUERY, &mut attributes)?;
        Ok((attributes.query.__bindgen_anon_2.prog_cnt as usize, attributes.query.attach_flags))
    }
}

/// A kind of hook that a program holds on this cgroup without `BPF_F_ALLOW_MULTI`. A program of
/// the same kind on a cgroup below runs instead of it, and not beside it.
pub fn exclusive_hook(cgroup: BorrowedFd) -> Option<&'static str> {
    const BPF_F_ALLOW_MULTI: u32 = 2;
    let is_exclusive = |kind| {
        let attached = attached_programs(cgroup.as_raw_fd() as u32, kind, &mut []);
        attached.is_ok_and(|(count, flags)| count > 0 && flags & BPF_F_ALLOW_MULTI == 0)
    };
    HOOKS.into_iter().find(|(_, kind)| is_exclusive(*kind)).map(|(name, _)| name)
}

/// The IDs of the programs on a device's tcx hook, which netlink does not list.
pub fn tcx_programs(device: u32, hook: DeviceHook) -> Vec<u32> {
    let kind = if hook == DeviceHook::TcIngress { BPF_TCX_INGRESS } else { BPF_TCX_EGRESS };
    let mut ids = [0; 64];
    let count = attached_programs(device, kind as u32, &mut ids).map_or(0, |(count, _)| count);
    ids.into_iter().take(count).collect()
}

/// The kernel's table of flows, whose keys are the addresses of sockets.
pub struct FlowTable {
    map: MapData,
    /// As the kernel gives it, since that is how much it writes for each entry.
    value_size: usize,
}

impl FlowTable {
    pub fn new(map: MapData) -> anyhow::Result<Self> {
        let info = map.info()?;
        anyhow::ensure!(
            info.map_type()? == aya::maps::MapType::Hash && info.key_size() as usize == size_of::<u64>(),
            "the flow table is not a hash map with 8-byte keys"
        );
        Ok(Self { map, value_size: info.value_size() as usize })
    }

    /// Unlike a walk from key to key, this does not start over when an entry goes, and misses none that stays.
    pub fn heads(&self) -> io::Result<Vec<FlowHead>> {
        const BATCH: usize = 128;
        let mut batch_keys = [0u64; BATCH];
        let mut batch_values = vec![0u8; BATCH * self.value_size];
        let mut cursor = 0u64;
        let cursor = &raw mut cursor as u64;
        let mut attributes = no_attributes();
        attributes.batch.map_fd = self.map.fd().as_fd().as_raw_fd() as u32;
        attributes.batch.keys = batch_keys.as_mut_ptr() as u64;
        attributes.batch.values = batch_values.as_mut_ptr() as u64;
        attributes.batch.out_batch = cursor;
        let mut heads = Vec::new();
        loop {
            attributes.batch.count = BATCH as u32;
            // SAFETY: `new` has checked the map's type and sizes, so both arrays have room for `count`
            // entries, and the cursor for a hash map's 4-byte position.
            let (result, count) = unsafe { (bpf(BPF_MAP_LOOKUP_BATCH, &mut attributes), attributes.batch.count) };
            let is_last = match result {
                Ok(_) => false,
                Err(error) if error.kind() == io::ErrorKind::NotFound => true,
                Err(error) => return Err(error),
            };
            let values = batch_values.chunks_exact(self.value_size).take(count as usize);
            heads.extend(values.map(|value| bytemuck::pod_read_unaligned::<FlowHead>(&value[..size_of::<FlowHead>()])));
            if is_last {
                return Ok(heads);
            }
            attributes.batch.in_batch = cursor;
        }
    }
}

/// How a uprobe program will be attached, which the kernel must know when it is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UprobeKind {
    Link,
    PerfEvent,
}

/// The verifier writes its steps to `log`, unless that is empty.
pub fn load_uprobe(code: &[bpf_insn], license: &CStr, kind: UprobeKind, log: &mut [u8]) -> io::Result<OwnedFd> {
    let mut attributes = no_attributes();
    // SAFETY: the attributes are zeros, which are a value of each member.
    let program = unsafe { &mut attributes.__bindgen_anon_3 };
    program.prog_type = bpf_prog_type::BPF_PROG_TYPE_KPROBE as u32;
    program.insn_cnt = code.len() as u32;
    program.insns = code.as_ptr() as u64;
    program.license = license.as_ptr() as u64;
    program.prog_name[..4].copy_from_slice(bytemuck::cast_slice(b"call"));
    if kind == UprobeKind::Link {
        program.expected_attach_type = BPF_TRACE_UPROBE_MULTI as u32;
    }
    if !log.is_empty() {
        program.log_level = 1;
        program.log_buf = log.as_mut_ptr() as u64;
        program.log_size = log.len() as u32;
    }
    // SAFETY: the kernel reads the code and the licence, and writes only to the log. The lengths
    // of the code and the log are given. The descriptor is new, so nothing else owns it.
    unsafe { bpf(BPF_PROG_LOAD, &mut attributes).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

pub fn link_uprobes(program: BorrowedFd, path: &CStr, offsets: &[u64], pid: u32) -> io::Result<OwnedFd> {
    let mut attributes = no_attributes();
    attributes.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
    attributes.link_create.attach_type = BPF_TRACE_UPROBE_MULTI as u32;
    // SAFETY: that part of the attributes is zeros, which are a value of each member.
    let uprobes = unsafe { &mut attributes.link_create.__bindgen_anon_3.uprobe_multi };
    uprobes.path = path.as_ptr() as u64;
    uprobes.offsets = offsets.as_ptr() as u64;
    uprobes.cnt = offsets.len() as u32;
    uprobes.pid = pid;
    // SAFETY: the kernel only reads the path and the offsets, whose number is given. The
    // descriptor is new, so nothing else owns it.
    unsafe { bpf(BPF_LINK_CREATE, &mut attributes).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

/// # Safety
///
/// The addresses in `attributes` must be valid for whatever `command` does with them.
unsafe fn bpf(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<i32> {
    let size = size_of::<bpf_attr>();
    // SAFETY: `attributes` is writable and its size is given; the caller vouches for the rest.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command as u32, std::ptr::from_mut(attributes), size) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}
