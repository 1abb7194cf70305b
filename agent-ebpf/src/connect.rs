//! The two ends of an attempt: `connect()`, and the release of its socket.
//!
//! A `connect()` that fails at the route look-up, or that a hook refuses, changes no TCP state.
//! It shows only as an attempt whose socket is released without having reached SYN-SENT.

use aya_ebpf::{
    helpers::{bpf_get_current_uid_gid, generated},
    macros::{cgroup_sock, cgroup_sock_addr},
    programs::{SockAddrContext, SockContext},
};
use hookwatch_common::{Endpoint, Field, kind, state};

use crate::{
    flows::Flow,
    kernel::{AF_INET, AF_INET6, Address, IPPROTO_TCP, SETTINGS, setting},
    process::Watched,
    report,
};

const ALLOW: i32 = 1;

macro_rules! context {
    ($ctx:ident . $($member:tt)+) => {
        // SAFETY: the kernel passes a valid context. The read is volatile because the verifier
        // only accepts loads of one whole member at a constant offset.
        unsafe { (&raw const (*$ctx.sock_addr).$($member)+).read_volatile() }
    };
}

#[cgroup_sock_addr(connect4)]
pub fn connect4(ctx: SockAddrContext) -> i32 {
    if let Some(process) = caller(&ctx) {
        let (address, port) = (context!(ctx.user_ip4), context!(ctx.user_port));
        attempt(&ctx, process, Endpoint::v4(address, port as u16));
    }
    ALLOW
}

#[cgroup_sock_addr(connect6)]
pub fn connect6(ctx: SockAddrContext) -> i32 {
    if let Some(process) = caller(&ctx) {
        let address = [
            context!(ctx.user_ip6[0]),
            context!(ctx.user_ip6[1]),
            context!(ctx.user_ip6[2]),
            context!(ctx.user_ip6[3]),
        ];
        let port = context!(ctx.user_port);
        attempt(&ctx, process, Endpoint::v6(address, port as u16));
    }
    ALLOW
}

#[cgroup_sock(sock_release)]
pub fn release(ctx: SockContext) -> i32 {
    // SAFETY: the kernel passes a valid context.
    let current = unsafe { (&raw const (*ctx.sock).state).read_volatile() } as u8;
    // This hook runs before the close, which `state` then reports.
    if current != state::SYN_SENT
        && current != state::ESTABLISHED
        && let Some(flow) = Flow::find(Address(ctx.sock as u64))
    {
        // The kernel skips a tracepoint's program while it is running on the same CPU, so the
        // socket has the last word on what has happened.
        if flow.sent == 0 && flow.socket.read::<u32>(Field::SegmentsOut) == 0 {
            report::failure(flow, kind::NEVER_SENT);
        } else {
            flow.leave();
        }
    }
    ALLOW
}

#[inline(always)]
fn caller(ctx: &SockAddrContext) -> Option<Watched> {
    let protocol = context!(ctx.protocol);
    if protocol == u32::from(IPPROTO_TCP) { Watched::current() } else { None }
}

#[inline(always)]
fn attempt(ctx: &SockAddrContext, process: Watched, rewritten: Endpoint) {
    let socket = context!(ctx.__bindgen_anon_1.sk);
    begin(Address(socket as u64), process, asked_for().unwrap_or(rewritten), rewritten, false);
}

/// Enters the current process's attempt, if its destination is watched.
#[inline(always)]
pub fn begin(socket: Address, process: Watched, asked: Endpoint, rewritten: Endpoint, sent: bool) {
    if process.stranger {
        report::stranger(process.pid, socket.untyped().netns(Field::Net));
    }
    if process.covers(&asked) && Flow::find(socket).is_none() {
        let mut flow = Flow::new(socket.untyped(), process.pid, bpf_get_current_uid_gid() as u32, asked, rewritten);
        flow.sent = sent.into();
        flow.enter();
    }
}

/// The address that the process passed to `connect()`. A socket load balancer whose hook runs
/// before ours has already rewritten the kernel's copy, but not the process's own.
#[inline(always)]
fn asked_for() -> Option<Endpoint> {
    let offset = setting(&SETTINGS.second_argument);
    if offset == 0 {
        return None;
    }
    // SAFETY: both helpers exist when the offset is set, and the task is the current one.
    let registers = unsafe { generated::bpf_task_pt_regs(generated::bpf_get_current_task_btf()) };
    let argument: u64 = Address(registers as u64).untyped().read_at(offset.into());
    // `sockaddr_in` and `sockaddr_in6` both begin with the family and the port.
    let [start, v4] = read_user::<2>(argument);
    let port = (start >> 16) as u16;
    match start as u16 {
        AF_INET => Some(Endpoint::v4(v4, port)),
        AF_INET6 => Some(Endpoint::v6(read_user(argument + 8), port)),
        _ => None,
    }
}

#[inline(always)]
fn read_user<const N: usize>(address: u64) -> [u32; N] {
    let mut words = [0; N];
    // SAFETY: the helper survives faults and writes no more than the size given.
    unsafe { generated::bpf_probe_read_user(words.as_mut_ptr().cast(), 4 * N as u32, address as *const _) };
    words
}
