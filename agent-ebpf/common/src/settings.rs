//! What the agent tells the probes.

use bytemuck::{Pod, Zeroable};

use crate::Field;

pub const MAX_FLOWS: u32 = 16_384;
/// The size of a value in the flow table, which only the probes look into.
pub const FLOW_BYTES: usize = 112;
pub const MAX_NAMES: usize = 8;
pub const MAX_PROCESSES: u32 = 1024;
pub const MAX_RANGES: u32 = 16_384;
pub const MAX_TARGETS: u32 = 2048;
pub const RING_BYTES: u32 = 1 << 21;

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
    /// Offset in `pt_regs` of a system call's second argument, or 0 where it cannot be read.
    pub second_argument: u32,
    /// Whether `kfree_skb` has its third argument.
    pub drop_reasons: u32,
    /// Whether the cgroup hooks see every process of the host.
    pub hooks_see_all: u32,
    /// Size of the flow table.
    pub flow_capacity: u32,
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
    /// Not 0 to follow all its connections, and not only those that match the `RANGES` map.
    pub everything: u64,
}
