//! A socket load balancer in the manner of Cilium's, for one process and one IPv4 Service.

use std::{
    fs::File,
    net::{IpAddr, SocketAddr},
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    path::PathBuf,
};

const BPF_PROG_LOAD: libc::c_int = 5;
const BPF_LINK_CREATE: libc::c_int = 28;
const CGROUP_SOCK_ADDR: u64 = 18;
const INET4_CONNECT: u64 = 10;

/// Its hook is on a cgroup of its own, below the root, so it runs before hookwatch's.
pub struct Balancer {
    _link: OwnedFd,
    cgroup: PathBuf,
}

impl Balancer {
    /// Rewrites `service` to `backend`, and refuses `refused`.
    pub fn attach(pid: u32, service: SocketAddr, backend: SocketAddr, refused: SocketAddr) -> Self {
        let roots = ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"].map(PathBuf::from);
        let root =
            roots.iter().find(|root| root.join("cgroup.controllers").exists()).expect("this needs cgroup v2 mounted");
        let cgroup = root.join(format!("hookwatch-lab-{pid}"));
        std::fs::create_dir(&cgroup).unwrap();
        std::fs::write(cgroup.join("cgroup.procs"), pid.to_string()).unwrap();

        // Linux 5.10 counts all of root's maps, hookwatch's too, against this limit.
        let _ = nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_MEMLOCK, u64::MAX, u64::MAX);
        let word = |address: SocketAddr| {
            if let IpAddr::V4(ip) = address.ip() { u32::from_ne_bytes(ip.octets()) } else { unreachable!() }
        };
        let instruction = |code: u64, to: u64, from: u64, offset: u64, value: u32| {
            code | to << 8 | from << 12 | offset << 16 | u64::from(value) << 32
        };
        let (load, store, set, skip_if, skip_unless, exit, address, port) = (0x61, 0x63, 0xb4, 0x16, 0x56, 0x95, 4, 24);
        let code = [
            instruction(load, 2, 1, address, 0),
            instruction(set, 0, 0, 0, 0),
            instruction(skip_if, 2, 0, 6, word(refused)),
            instruction(set, 0, 0, 0, 1),
            instruction(skip_unless, 2, 0, 4, word(service)),
            instruction(set, 2, 0, 0, word(backend)),
            instruction(store, 1, 2, address, 0),
            instruction(set, 2, 0, 0, backend.port().to_be().into()),
            instruction(store, 1, 2, port, 0),
            instruction(exit, 0, 0, 0, 0),
        ];
        let head = CGROUP_SOCK_ADDR | (code.len() as u64) << 32;
        let program = bpf(
            BPF_PROG_LOAD,
            &[head, code.as_ptr() as u64, c"GPL".as_ptr() as u64, 0, 0, 0, 0, 0, INET4_CONNECT << 32],
        );
        let target = File::open(&cgroup).unwrap();
        Self {
            _link: bpf(
                BPF_LINK_CREATE,
                &[program.as_raw_fd() as u64 | (target.as_raw_fd() as u64) << 32, INET4_CONNECT],
            ),
            cgroup,
        }
    }
}

/// For the commands that only read their attributes, and return a descriptor.
pub fn bpf(command: libc::c_int, attributes: &[u64]) -> OwnedFd {
    // SAFETY: these commands only read the attributes, whose size is given, and what they point to.
    let fd = unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes)) };
    assert!(fd >= 0, "bpf({command}): {}", std::io::Error::last_os_error());
    // SAFETY: they return a new descriptor, which nothing else owns.
    unsafe { OwnedFd::from_raw_fd(fd as i32) }
}

impl Drop for Balancer {
    fn drop(&mut self) {
        for pid in std::fs::read_to_string(self.cgroup.join("cgroup.procs")).unwrap_or_default().lines() {
            let _ = std::fs::write(self.cgroup.with_file_name("cgroup.procs"), pid);
        }
        let _ = std::fs::remove_dir(&self.cgroup);
    }
}
