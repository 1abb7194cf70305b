//! What the call probe and the agent share.

use bytemuck::{Pod, Zeroable};

/// The functions of the apiserver that are probed, as [`CallHeader::function`] gives them.
pub mod function {
    pub const CALL_VALIDATING: u8 = 0;
    pub const CALL_MUTATING: u8 = 1;
    pub const OBSERVE_END: u8 = 2;
    pub const OBSERVE_REJECTION: u8 = 3;
    pub const OBSERVE_FAIL_OPEN: u8 = 4;
    pub const CALL_ERROR: u8 = 5;
    pub const DIAL_HOST: u8 = 6;
    pub const DIAL_ADDRESS: u8 = 7;
    /// Gives no record of its own.
    pub const CONVERT: u8 = 8;
    pub const CALL_CONVERSION: u8 = 9;
    pub const CONVERSION_ANSWERED: u8 = 10;
    pub const CONVERSION_FAILED: u8 = 11;
    pub const URL_ERROR: u8 = 12;
    pub const CERTIFICATE_ERROR: u8 = 13;
    pub const STATUS_ERROR: u8 = 14;
}

pub const CALL_RING_BYTES: u32 = 1 << 20;
pub const MAX_PROBED: u32 = 4096;
/// The sizes that a record's texts come in.
pub const SHORT_TEXT: usize = 64;
pub const LONG_TEXT: usize = 320;

/// The key of the `FUNCTIONS` map, whose values are from [`function`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct CodeAddress {
    pub pid: u64,
    pub address: u64,
}

/// Offsets in `pt_regs` of what Go's calling convention uses.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct GoRegisters {
    /// For the first words of a function's arguments.
    pub arguments: [u16; 12],
    /// How many of those there are. The rest are on the stack, after the return address.
    pub count: u16,
    pub goroutine: u16,
    pub stack: u16,
    pub instruction: u16,
}

/// One entry into a probed function. Three texts of one size follow it.
///
/// | function | numbers | texts |
/// |---|---|---|
/// | `CALL_VALIDATING`, `CALL_MUTATING` | timeout, port, length of the failure policy | webhook, namespace or URL, Service |
/// | `OBSERVE_END` | nanoseconds, HTTP status, rejected | webhook |
/// | `OBSERVE_REJECTION` | length of the error's type | |
/// | `OBSERVE_FAIL_OPEN` | | webhook |
/// | `CALL_ERROR`, `URL_ERROR` | the message's length | -, its start, its end |
/// | `DIAL_HOST` | | -, host and port |
/// | `DIAL_ADDRESS` | port | -, the address's bytes |
/// | `CALL_CONVERSION` | | CRD, host and port |
/// | `CONVERSION_FAILED` | nanoseconds | |
/// | `STATUS_ERROR` | HTTP status | |
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct CallHeader {
    pub now: u64,
    pub goroutine: u64,
    pub numbers: [u64; 3],
    pub pid: u32,
    /// How much of each text was read.
    pub lengths: [u16; 3],
    pub function: u8,
    /// For `OBSERVE_END` and `OBSERVE_FAIL_OPEN`, the length of the step's type.
    pub step_length: u8,
    pub zero: u32,
}
