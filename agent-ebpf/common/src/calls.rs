//! What the call probe and the agent share.

use bytemuck::{Pod, Zeroable};

use crate::RawEndpoint;

/// The functions of the apiserver that are probed, as [`CallHeader::function`] gives them.
pub mod function {
    pub const CALL_VALIDATING: u8 = 0;
    pub const CALL_MUTATING: u8 = 1;
    pub const OBSERVE_END: u8 = 2;
    pub const OBSERVE_REJECTION: u8 = 3;
    pub const OBSERVE_FAIL_OPEN: u8 = 4;
    pub const CALL_ERROR: u8 = 5;
    /// Gives no record of its own.
    pub const CONVERT: u8 = 6;
    pub const CALL_CONVERSION: u8 = 7;
    pub const CONVERSION_ANSWERED: u8 = 8;
    pub const CONVERSION_FAILED: u8 = 9;
    pub const URL_ERROR: u8 = 10;
    pub const STATUS_ERROR: u8 = 11;

    pub const CALL_AGGREGATED: u8 = 12;
    pub const PROXY_ANSWERED: u8 = 13;
    pub const PROXY_FAILED: u8 = 14;
    pub const PROXY_REFUSED: u8 = 15;

    pub const CALL_AUTHENTICATION: u8 = 16;
    pub const CALL_AUTHORIZATION: u8 = 17;
    /// Gives no record of its own.
    pub const AUDIT_EVENTS: u8 = 18;
    pub const CALL_AUDIT: u8 = 19;
    pub const ATTEMPT_ENDED: u8 = 20;

    pub const DIAL_QUEUED: u8 = 21;
    pub const DIAL_BEGAN: u8 = 22;
    pub const CONNECT: u8 = 23;
    pub const TUNNEL_ASKED: u8 = 24;
    pub const HANDSHAKE: u8 = 25;
    pub const SEND_HTTP1: u8 = 26;
    pub const SEND_HTTP2: u8 = 27;
    /// No function: a record that follows one of the two above, about once a minute for each connection.
    pub const CERTIFICATE: u8 = 28;
}

/// The Go types that the probe tells apart. Each is known by the address of its first method.
pub mod go_type {
    pub const NIL: u8 = 64;
    pub const UNKNOWN: u8 = 65;

    pub const TCP_CONNECTION: u8 = 66;
    /// Its first field is another connection.
    pub const CONNECTION_WRAPPER: u8 = 67;

    /// Its first field is another error.
    pub const ERROR_WRAPPER: u8 = 68;
    pub const URL_ERROR: u8 = 69;
    pub const OPERATION_ERROR: u8 = 70;
    pub const SYSCALL_ERROR: u8 = 71;
    pub const VERIFICATION_ERROR: u8 = 72;
    /// Its first field is its whole message.
    pub const MESSAGE: u8 = 73;
    pub const ERRNO: u8 = 74;
    pub const DNS_ERROR: u8 = 75;
    pub const TIMEOUT: u8 = 76;
    pub const HANDSHAKE_TIMEOUT: u8 = 77;
    pub const CANCELLED: u8 = 78;
    pub const CERTIFICATE_INVALID: u8 = 79;
    pub const WRONG_NAME: u8 = 80;
    pub const UNKNOWN_AUTHORITY: u8 = 81;
    pub const TLS_ALERT: u8 = 82;
    pub const NOT_TLS: u8 = 83;
    pub const STREAM_ENDED: u8 = 84;
    pub const API_STATUS: u8 = 85;

    /// client-go's wrapper for closing connections when a client certificate changes. It has a function first, and
    /// then another connection.
    pub const ROTATED_CONNECTION: u8 = 86;
}

/// What the errors around the innermost one have shown, as bits above its [`go_type`].
pub mod error_context {
    pub const IN_REQUEST: u64 = 1 << 8;
    pub const IN_TCP_DIAL: u64 = 1 << 9;
    pub const IN_UNIX_DIAL: u64 = 1 << 10;
    /// Or in a TLS alert, which the innermost type then shows.
    pub const IN_PROXY_DIAL: u64 = 1 << 11;
    pub const IN_VERIFICATION: u64 = 1 << 12;
}

pub const CALL_RING_BYTES: u32 = 1 << 20;
/// Each apiserver takes about 65.
pub const MAX_PROBED: u32 = 4096;
/// The sizes that a record's texts come in.
pub const SHORT_TEXT: usize = 64;
pub const MIDDLE_TEXT: usize = 160;
pub const LONG_TEXT: usize = 320;

/// The admission calls of one webhook that were counted in the kernel, because the ring buffer was full.
pub mod tally {
    use super::*;

    pub const MOST_WEBHOOKS: u32 = 1024;
    pub const LONGEST_NAME: usize = 128;

    #[repr(C)]
    #[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
    pub struct Key {
        pub pid: u64,
        /// As in [`CallHeader`].
        pub step_length: u64,
        /// Filled up with zeros.
        pub name: [[u8; 32]; LONGEST_NAME / 32],
    }

    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    pub struct Counts {
        pub allowed: i64,
        pub denied_4xx: i64,
        pub denied_5xx: i64,
        pub rejected: i64,
        /// Each of these was cancelled, unless it is then counted as admitted unchecked too.
        pub unanswered: i64,
        pub admitted_unchecked: i64,
    }
}

/// The key of the `FUNCTIONS` map, whose values are from [`function`] and [`go_type`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct CodeAddress {
    pub pid: u64,
    pub address: u64,
}

/// A test request says `dryRun=All` so many times. The apiserver takes that as one, and passes the list on to admission.
pub const DRY_RUNS_OF_A_TEST: u64 = 3;

/// One entry into a probed function. Three texts of one size follow it.
///
/// | function | numbers | texts |
/// |---|---|---|
/// | `CALL_VALIDATING`, `CALL_MUTATING` | timeout, port, length of the failure policy | webhook, namespace or URL, Service |
/// | `OBSERVE_END` | nanoseconds, HTTP status, rejected | webhook |
/// | `OBSERVE_REJECTION` | length of the error's type | |
/// | `OBSERVE_FAIL_OPEN` | | webhook |
/// | `CALL_ERROR`, `PROXY_FAILED` | the message's length | -, its start, its end |
/// | `CALL_CONVERSION` | | CRD, host and port |
/// | `CONVERSION_FAILED` | nanoseconds | |
/// | `STATUS_ERROR`, `PROXY_ANSWERED` | HTTP status | |
/// | `URL_ERROR`, `ATTEMPT_ENDED` | innermost type and context, its number or its message's length, port | dialled IP, message |
/// | `CALL_AGGREGATED`, `PROXY_REFUSED` | HTTP status of the refusal | start of the path, host and port, more of the path |
/// | `CALL_AUTHENTICATION`, `CALL_AUTHORIZATION`, `CALL_AUDIT` | | -, host and port |
/// | `DIAL_QUEUED`, `DIAL_BEGAN` | address of the request for a connection | |
/// | `TUNNEL_ASKED` | | -, address and port |
/// | `CERTIFICATE` | | the start of the server's certificate, in three parts |
///
/// A [`RawSocket`] follows these in place of the texts:
///
/// | function | numbers |
/// |---|---|
/// | `CONNECT` | |
/// | `HANDSHAKE`, `SEND_HTTP1`, `SEND_HTTP2` | address of the connection beneath TLS, or 0 if none could be read |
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
    /// For an admission call, 1 if its request is a test of hookwatch's own.
    pub is_a_test: u32,
}

/// The socket of a call. All zeros where it has no TCP socket, as in a tunnel over a Unix socket.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RawSocket {
    /// For `CONNECT`, the part of the flow's ID that is known before `connect()`. Otherwise the ID, or 0
    /// if the flow is not followed.
    pub flow: u64,
    pub asked: RawEndpoint,
    pub peer: RawEndpoint,
    pub local: RawEndpoint,
    pub zero: u32,
}
