//! Attaching the uprobes to one process.
//!
//! From Linux 6.10, and in 6.6 from 6.6.35, that is one link, which needs no more privilege than loading did. aya can
//! make such links only with a later Rust than ours, so the program is loaded here. On older kernels it takes
//! a perf event for each function. Either way all goes when the descriptors close.
//!
//! Uprobes that are defined in tracefs would need less privilege there, but they outlast a killed agent. Only entries
//! are probed, because a return probe corrupts a Go stack.

use std::{
    collections::HashSet,
    ffi::{CStr, CString},
    fs::File,
    io,
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
};

use anyhow::{Context, Result, anyhow};
use aya::{Ebpf, maps::Map};
use aya_obj::generated::{bpf_insn, perf_event_attr};

use super::syscall::{self, UprobeKind};
use crate::model::Pid;

pub struct CallProgram {
    fd: OwnedFd,
    kind: UprobeKind,
}

impl CallProgram {
    /// Loads it from the same object, and with the same maps, as the other programs.
    pub fn load(bytes: &[u8], ebpf: &Ebpf, kind: UprobeKind) -> Result<Self> {
        let mut object = aya_obj::Object::parse(bytes)?;
        let maps = std::mem::take(&mut object.maps);
        let descriptor = |name: &str| match ebpf.map(name)? {
            Map::Array(map) | Map::HashMap(map) | Map::LruHashMap(map) | Map::LpmTrie(map) | Map::RingBuf(map) => {
                Some(map.fd().as_fd().as_raw_fd())
            }
            _ => None,
        };
        let code: HashSet<_> = object.functions.keys().map(|(section, _)| *section).collect();
        object.relocate_maps(
            maps.iter().filter_map(|(name, map)| Some((name.as_str(), descriptor(name)?, map))),
            &code,
        )?;
        object.relocate_calls(&code)?;
        let function =
            &object.functions[&object.programs.get("call").context("the object has no call probe")?.function_key()];
        let load =
            |kind| anyhow::Ok(Self { fd: load_or_explain(&function.instructions, &object.license, kind)?, kind });
        let program = load(kind)?;
        if kind == UprobeKind::Link && !program.link_sees_all_threads() {
            load(UprobeKind::PerfEvent)
        } else {
            Ok(program)
        }
    }

    /// Until Linux 6.10, and 6.6.35, a link for one process ran only for its first thread. The
    /// change that mended this also began to refuse a negative PID.
    fn link_sees_all_threads(&self) -> bool {
        syscall::link_uprobes(self.fd.as_fd(), c"/", &[0], u32::MAX)
            .is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL))
    }

    pub fn needs_perf_events(&self) -> bool {
        self.kind == UprobeKind::PerfEvent
    }

    /// The uprobes stay for as long as the descriptors do. This reads the file, and so may block.
    pub fn attach(&self, executable: &File, offsets: &[u64], pid: Pid) -> io::Result<Vec<OwnedFd>> {
        let path = CString::new(format!("/proc/self/fd/{}", executable.as_raw_fd()))?;
        match self.kind {
            UprobeKind::Link => Ok(vec![syscall::link_uprobes(self.fd.as_fd(), &path, offsets, pid.0)?]),
            UprobeKind::PerfEvent => offsets.iter().map(|offset| self.perf_event(&path, *offset, pid)).collect(),
        }
    }

    fn perf_event(&self, path: &CString, offset: u64, pid: Pid) -> io::Result<OwnedFd> {
        const FD_CLOEXEC: libc::c_ulong = 8;
        const SET_BPF: libc::c_ulong = 0x4004_2408;
        let source = std::fs::read_to_string("/sys/bus/event_source/devices/uprobe/type")?;
        // SAFETY: the structure holds only numbers, so zeros are a value of it.
        let mut attributes: perf_event_attr = unsafe { std::mem::zeroed() };
        attributes.type_ = source.trim().parse().map_err(io::Error::other)?;
        attributes.size = size_of::<perf_event_attr>() as u32;
        attributes.__bindgen_anon_3.uprobe_path = path.as_ptr() as u64;
        attributes.__bindgen_anon_4.probe_offset = offset;
        // SAFETY: the kernel only reads the attributes, which hold their size, and the path.
        let fd = unsafe { libc::syscall(libc::SYS_perf_event_open, &raw const attributes, pid.0, -1, -1, FD_CLOEXEC) };
        // SAFETY: the call has just returned this descriptor, so nothing else owns it.
        let event = unsafe { OwnedFd::from_raw_fd(nix::errno::Errno::result(fd)? as i32) };
        // SAFETY: the request takes a descriptor, and touches no memory.
        nix::errno::Errno::result(unsafe { libc::ioctl(event.as_raw_fd(), SET_BPF as _, self.fd.as_raw_fd()) })?;
        Ok(event)
    }
}

/// An error's number does not say what the verifier objects to, so a refused program is loaded again with the log on.
fn load_or_explain(code: &[bpf_insn], license: &CStr, kind: UprobeKind) -> Result<OwnedFd> {
    syscall::load_uprobe(code, license, kind, &mut []).map_err(|error| {
        let mut log = vec![0; 1 << 20];
        let _ = syscall::load_uprobe(code, license, kind, &mut log);
        let text = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        // Only a line of statistics follows the objection.
        match text.lines().rfind(|line| !line.starts_with("processed ")) {
            Some(objection) => anyhow!("{error}: {objection}"),
            None => error.into(),
        }
    })
}
