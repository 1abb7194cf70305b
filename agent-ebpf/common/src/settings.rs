//! What the agent tells the probes.

use bytemuck::{Pod, Zeroable};

use crate::Field;

pub const MAX_FLOWS: u32 = 16_384;
pub const MAX_NAMES: usize = 8;
pub const MAX_PROCESSES: u32 = 1024;
pub const MAX_RANGES: u32 = 16_384;
pub const MAX_TARGETS: u32 = 2048;
pub const RING_BYTES: u32 = 1 << 20;

/// Fixed before the programs load, so that the verifier sees constants and prunes the branches
/// that this kernel could not run.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Settings {
    /// Process names as the kernel keeps them: 16 bytes, padded with zeros.
    pub names: [[u64; 2]; MAX_NAMES],
    pub name_count: u32,
    /// Inode of the agent's PID namespace, or 0 for the host's.
    pub pid_namespace: u32,
    /// Offsets in `pt_regs` of a call's first two arguments.
    pub argument_registers: [u16; 2],
    /// The number of the `connect` system call.
    pub connect_syscall: u32,
    /// Whether the kernel has `bpf_get_current_task_btf` and `bpf_task_pt_regs`.
    pub typed_task: u32,
    /// Whether `kfree_skb` has its third argument.
    pub drop_reasons: u32,
    /// Otherwise the processor is x86-64.
    pub is_arm64: u32,
    /// Inode of the agent's network namespace.
    pub home_netns: u32,
    /// Indexed by [`Field`].
    pub offsets: [u16; Field::ALL.len().next_multiple_of(4)],
    /// Indexed by drop reason: not 0 for those that are part of normal operation.
    pub harmless_drops: [u8; 256],
}

/// The value of the `PROCESSES` map.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Watch {
    /// A process that started after this has only inherited the PID.
    pub since: u64,
    /// One of [`follow`].
    pub follow: u32,
    /// Not 0 if a kubelet runs in it, whose probes of pods are left out.
    pub has_kubelet: u32,
}

/// The value of the `TUNNELS` map.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct TunnelPorts {
    /// Not 0 if the host has any tunnel, with a port or without.
    pub any: u16,
    /// Their UDP ports in network byte order, then zeros.
    pub ports: [u16; 7],
}

/// Which of a process's connections are followed.
pub mod follow {
    /// Those that match the `RANGES` map.
    pub const RANGES: u32 = 0;
    pub const EVERYTHING: u32 = 1;
    /// It has a watched name, and the agent has turned it down.
    pub const NOTHING: u32 = 2;
}
