//! A socket load balancer for one IPv4 Service, which treats its cgroup as Cilium treats the root.

use std::{
    fs::File,
    io,
    net::{IpAddr, SocketAddr},
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
};

use crate::bpf::{self, Instruction};

/// `connect4`, `connect6`, `sock_ops` and `sock_release`, then the other kinds that Cilium uses.
const HOOKS: [u64; 14] = [10, 11, 3, 34, 8, 9, 12, 13, 14, 15, 19, 20, 29, 30];
const CONNECT4: u64 = HOOKS[0];

/// How a program goes on a cgroup.
#[derive(Clone, Copy, Debug)]
pub enum Manner {
    /// As Cilium 1.14 and later do on a fresh node.
    Link,
    /// As older releases do, and any on a node that was upgraded in place.
    NoFlags,
}

pub struct Balancer {
    cgroup: File,
    program: OwnedFd,
    link: Option<OwnedFd>,
}

impl Balancer {
    /// Rewrites `service` to `backend`, and refuses `refused`.
    pub fn attach(
        cgroup: &Path,
        manner: Manner,
        service: SocketAddr,
        backend: SocketAddr,
        refused: SocketAddr,
    ) -> io::Result<Self> {
        let word = |address: SocketAddr| {
            if let IpAddr::V4(ip) = address.ip() { u32::from_ne_bytes(ip.octets()) } else { unreachable!() }
        };
        let (load, store, set, skip_if, skip_unless, exit, address, port) = (0x61, 0x63, 0xb4, 0x16, 0x56, 0x95, 4, 24);
        let code = [
            Instruction::new(load, 2, 1, address, 0),
            Instruction::new(set, 0, 0, 0, 0),
            Instruction::new(skip_if, 2, 0, 6, word(refused)),
            Instruction::new(set, 0, 0, 0, 1),
            Instruction::new(skip_unless, 2, 0, 4, word(service)),
            Instruction::new(set, 2, 0, 0, word(backend)),
            Instruction::new(store, 1, 2, address, 0),
            Instruction::new(set, 2, 0, 0, backend.port().to_be().into()),
            Instruction::new(store, 1, 2, port, 0),
            Instruction::new(exit, 0, 0, 0, 0),
        ];
        let (cgroup, program) = (File::open(cgroup)?, bpf::load(bpf::CGROUP_SOCK_ADDR, CONNECT4, 0, &code));
        let link = match manner {
            Manner::Link => Some(bpf::open(bpf::LINK_CREATE, &mut [pair(&program, &cgroup), CONNECT4])?),
            Manner::NoFlags => bpf::call(bpf::PROG_ATTACH, &mut [pair(&cgroup, &program), CONNECT4]).map(|_| None)?,
        };
        Ok(Self { cgroup, program, link })
    }
}

impl Drop for Balancer {
    fn drop(&mut self) {
        if self.link.is_none() {
            let _ = bpf::call(bpf::PROG_DETACH, &mut [pair(&self.cgroup, &self.program), CONNECT4]);
        }
    }
}

/// The IDs of the programs on a cgroup, each with its kind of hook.
pub fn programs_on(cgroup: &Path) -> Vec<(u64, u32)> {
    let cgroup = File::open(cgroup).unwrap();
    let of_kind = |hook: u64| {
        let mut ids = [0u32; 64];
        let mut query = [cgroup.as_raw_fd() as u64 | hook << 32, 0, ids.as_mut_ptr() as u64, 64, 0, 0, 0, 0];
        bpf::call(bpf::PROG_QUERY, &mut query).unwrap();
        ids.into_iter().take(query[3] as u32 as usize).map(move |id| (hook, id))
    };
    HOOKS.into_iter().flat_map(of_kind).collect()
}

/// What Cilium 1.18 does at its start with its socket load balancer off. It fails on a link.
pub fn detach_all(cgroup: &Path) -> io::Result<()> {
    let directory = File::open(cgroup)?;
    programs_on(cgroup).into_iter().try_for_each(|(hook, id)| {
        let program = bpf::open(bpf::PROG_GET_FD_BY_ID, &mut [id.into()])?;
        bpf::call(bpf::PROG_DETACH, &mut [pair(&directory, &program), hook]).map(drop)
    })
}

fn pair(first: &impl AsRawFd, second: &impl AsRawFd) -> u64 {
    first.as_raw_fd() as u64 | (second.as_raw_fd() as u64) << 32
}
