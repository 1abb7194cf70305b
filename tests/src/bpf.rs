//! Just enough of `bpf()` for the lab's own small programs.

use std::{
    io,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
};

const PROG_LOAD: libc::c_int = 5;
pub const PROG_ATTACH: libc::c_int = 8;
pub const PROG_DETACH: libc::c_int = 9;
pub const PROG_GET_FD_BY_ID: libc::c_int = 13;
pub const PROG_QUERY: libc::c_int = 16;
const RAW_TRACEPOINT_OPEN: libc::c_int = 17;
pub const LINK_CREATE: libc::c_int = 28;
pub const ENABLE_STATS: libc::c_int = 32;

const RAW_TRACEPOINT: u64 = 17;
pub const CGROUP_SOCK_ADDR: u64 = 18;

#[repr(transparent)]
pub struct Instruction(u64);

impl Instruction {
    pub fn new(code: u64, to: u64, from: u64, offset: u64, value: u32) -> Self {
        Self(code | to << 8 | from << 12 | offset << 16 | u64::from(value) << 32)
    }
}

/// `attributes` are the words of the command's `bpf_attr`.
pub fn call(command: libc::c_int, attributes: &mut [u64]) -> io::Result<i32> {
    // SAFETY: the size is given, and each caller's pointers are to memory that outlives the call.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_mut_ptr(), size_of_val(attributes)) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

/// For the commands that return a descriptor.
pub fn open(command: libc::c_int, attributes: &mut [u64]) -> io::Result<OwnedFd> {
    // SAFETY: the descriptor is new, so nothing else owns it.
    call(command, attributes).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
}

/// `function` is the BTF ID of what it will be attached to, or 0.
pub fn load(kind: u64, hook: u64, function: u32, code: &[Instruction]) -> OwnedFd {
    // Linux 5.10 counts all of root's maps, hookwatch's too, against this limit.
    let _ = nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_MEMLOCK, u64::MAX, u64::MAX);
    let head = kind | (code.len() as u64) << 32;
    let mut attributes = [0; 14];
    attributes[..3].copy_from_slice(&[head, code.as_ptr() as u64, c"GPL".as_ptr() as u64]);
    attributes[6] = u64::from_ne_bytes(*b"lab\0\0\0\0\0");
    (attributes[8], attributes[13]) = (hook << 32, u64::from(function) << 32);
    open(PROG_LOAD, &mut attributes).unwrap()
}

/// Attaches a program that only returns.
pub fn empty_program(tracepoint: &std::ffi::CStr) -> OwnedFd {
    let program = load(RAW_TRACEPOINT, 0, 0, &[Instruction::new(0xb7, 0, 0, 0, 0), Instruction::new(0x95, 0, 0, 0, 0)]);
    attach_to_tracepoint(Some(tracepoint), &program)
}

#[derive(Clone, Copy, Debug)]
pub enum DeviceHook {
    TcIngress,
    TcEgress,
    GenericXdp,
    DriverXdp,
}

/// Attaches a program named `lab`, which drops every packet, to a namespace's eth0.
pub fn drop_all(netns: &crate::Netns, hook: DeviceHook) -> OwnedFd {
    let (kind, attach_type, flags, verdict) = match hook {
        DeviceHook::TcIngress => (3, 46, 0, 2),
        DeviceHook::TcEgress => (3, 47, 0, 2),
        DeviceHook::GenericXdp => (6, 37, 2, 1),
        DeviceHook::DriverXdp => (6, 37, 4, 1),
    };
    let program =
        load(kind, attach_type, 0, &[Instruction::new(0xb7, 0, 0, 0, verdict), Instruction::new(0x95, 0, 0, 0, 0)]);
    netns.enter(|| {
        let device = u64::from(nix::net::if_::if_nametoindex("eth0").unwrap());
        open(LINK_CREATE, &mut [program.as_raw_fd() as u64 | device << 32, attach_type | flags << 32])
            .expect("this needs Linux 6.6")
    })
}

/// With no name, to the function that it was loaded for.
pub fn attach_to_tracepoint(name: Option<&std::ffi::CStr>, program: &OwnedFd) -> OwnedFd {
    open(RAW_TRACEPOINT_OPEN, &mut [name.map_or(0, |name| name.as_ptr() as u64), program.as_raw_fd() as u64]).unwrap()
}

/// While this lives, the kernel counts and times each run of each BPF program.
pub struct Statistics(#[expect(dead_code, reason = "held for its effect")] OwnedFd);

impl Statistics {
    pub fn enable() -> Self {
        Self(open(ENABLE_STATS, &mut [0]).unwrap())
    }

    /// The runs of a process's programs so far, and their nanoseconds.
    pub fn of(&self, daemon: &crate::Daemon) -> (f64, f64) {
        self.by_name(daemon).values().fold((0.0, 0.0), |sum, own| (sum.0 + own.0 as f64, sum.1 + own.1 as f64))
    }

    /// The same for each program, under the first 15 bytes of its name and its ID.
    pub fn by_name(&self, daemon: &crate::Daemon) -> std::collections::BTreeMap<String, (u64, u64)> {
        const OBJ_GET_INFO_BY_FD: libc::c_int = 15;
        let ids = std::collections::BTreeSet::from_iter(daemon.fdinfo("prog_id"));
        let read = |id: u64| {
            let (program, mut info) = (open(PROG_GET_FD_BY_ID, &mut [id]).unwrap(), [0u64; 26]);
            let head = program.as_raw_fd() as u64 | (size_of_val(&info) as u64) << 32;
            call(OBJ_GET_INFO_BY_FD, &mut [head, info.as_mut_ptr() as u64]).unwrap();
            let name = [info[8].to_ne_bytes(), info[9].to_ne_bytes()].concat();
            (format!("{} {id}", String::from_utf8_lossy(&name).trim_end_matches('\0')), (info[25], info[24]))
        };
        ids.into_iter().map(read).collect()
    }
}
