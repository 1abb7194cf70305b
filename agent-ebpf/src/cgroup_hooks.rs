//! The hooks on the watched process's cgroup. They run for no process outside it, and always allow.

use aya_ebpf::{
    bindings::{
        BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB, BPF_SOCK_OPS_HDR_OPT_LEN_CB, BPF_SOCK_OPS_STATE_CB,
        BPF_SOCK_OPS_STATE_CB_FLAG, BPF_SOCK_OPS_TCP_CONNECT_CB, BPF_SOCK_OPS_WRITE_HDR_OPT_CB_FLAG,
    },
    helpers::generated,
    macros::{cgroup_sock, cgroup_sock_addr, sock_ops},
    programs::{SockAddrContext, SockContext, SockOpsContext},
};
use hookwatch_common::{Field, RawEndpoint, kind, state};

use crate::{
    flows::{FlowEntry, Origin, Stage},
    kernel::{IPPROTO_TCP, Pointer, SETTINGS, volatile},
    lifecycle,
    process::Watched,
    report,
    sockaddr::{self, AddressSpace},
};

const ALLOW: i32 = 1;
/// In `syn_headers`: the flag that asks for the SYN is ours, and ours to clear.
const ASKED: Pointer = Pointer(1);

macro_rules! context {
    ($pointer:expr, $($member:tt)+) => {
        // SAFETY: the kernel passes a valid context. The read is volatile because the verifier
        // only accepts loads of one whole member at a constant offset.
        unsafe { (&raw const (*$pointer).$($member)+).read_volatile() }
    };
}

#[cgroup_sock_addr(connect4)]
pub fn connect4(ctx: SockAddrContext) -> i32 {
    if let Some(process) = caller(&ctx) {
        let (address, port) = (context!(ctx.sock_addr, user_ip4), context!(ctx.sock_addr, user_port));
        attempt(&ctx, process, &RawEndpoint::v4(address, port as u16));
    }
    ALLOW
}

#[cgroup_sock_addr(connect6)]
pub fn connect6(ctx: SockAddrContext) -> i32 {
    if let Some(process) = caller(&ctx) {
        let address = [
            context!(ctx.sock_addr, user_ip6[0]),
            context!(ctx.sock_addr, user_ip6[1]),
            context!(ctx.sock_addr, user_ip6[2]),
            context!(ctx.sock_addr, user_ip6[3]),
        ];
        let port = context!(ctx.sock_addr, user_port);
        attempt(&ctx, process, &RawEndpoint::v6(address, port as u16));
    }
    ALLOW
}

#[inline(always)]
fn caller(ctx: &SockAddrContext) -> Option<Watched> {
    let protocol = context!(ctx.sock_addr, protocol);
    if protocol == u32::from(IPPROTO_TCP) { Watched::current() } else { None }
}

#[inline(always)]
fn attempt(ctx: &SockAddrContext, process: Watched, rewritten: &RawEndpoint) {
    let socket = Pointer(context!(ctx.sock_addr, __bindgen_anon_1.sk) as u64);
    let asked = asked_for().unwrap_or(*rewritten);
    if !lifecycle::begin(ctx, socket, process, &asked, rewritten, Origin::CGROUP_HOOK) {
        // Asking for the cookie sets it, by which `release` knows that the socket came this far.
        // SAFETY: the helper takes this kind of context.
        unsafe { generated::bpf_get_socket_cookie(ctx.sock_addr.cast()) };
    }
}

/// The address that the process passed to `connect()`. A socket load balancer whose hook runs
/// before ours has already rewritten the kernel's copy, but not the process's own.
#[inline(always)]
fn asked_for() -> Option<RawEndpoint> {
    if volatile(&SETTINGS.typed_task) == 0 {
        return None;
    }
    // SAFETY: the helper exists where the task is typed, and the task is the current one.
    let registers = Pointer(unsafe { generated::bpf_task_pt_regs(Pointer::current_typed_task().0 as *mut _) } as u64);
    sockaddr::read(registers.argument(1).load_at(0), AddressSpace::User)
}

#[sock_ops]
pub fn tcp_event(ctx: SockOpsContext) -> u32 {
    let find = || FlowEntry::find(Pointer(context!(ctx.ops, __bindgen_anon_2.sk) as u64));
    // The kernel reports state changes only for sockets that ask. Other programs' requests stay.
    let flags = context!(ctx.ops, bpf_sock_ops_cb_flags);
    let set_flags = |new: u32| {
        if new != flags {
            let _ = ctx.set_cb_flags(new as i32);
        }
    };
    match context!(ctx.ops, op) {
        BPF_SOCK_OPS_TCP_CONNECT_CB => {
            if let Some(flow) = find() {
                flow.stage = Stage::SYN_SENT;
                // The second flag brings one call as the SYN is built. No option is ever written.
                flow.syn_headers = if flags & BPF_SOCK_OPS_WRITE_HDR_OPT_CB_FLAG == 0 { ASKED } else { Pointer(0) };
                set_flags(flags | BPF_SOCK_OPS_STATE_CB_FLAG | BPF_SOCK_OPS_WRITE_HDR_OPT_CB_FLAG);
            }
        }
        BPF_SOCK_OPS_HDR_OPT_LEN_CB => {
            if let Some(flow) = find().filter(|flow| flow.stage == Stage::SYN_SENT && flow.syn_headers.0 <= ASKED.0) {
                if flow.syn_headers.0 == ASKED.0 {
                    set_flags(flags & !BPF_SOCK_OPS_WRITE_HDR_OPT_CB_FLAG);
                }
                flow.syn_headers = Pointer(context!(ctx.ops, __bindgen_anon_3.skb_data) as u64);
            }
        }
        BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB => {
            if let Some(flow) = find() {
                set_flags(flags | BPF_SOCK_OPS_STATE_CB_FLAG);
                lifecycle::connected(flow);
            }
        }
        BPF_SOCK_OPS_STATE_CB => {
            let old = context!(ctx.ops, __bindgen_anon_1.args[0]) as u8;
            let new = context!(ctx.ops, __bindgen_anon_1.args[1]) as u8;
            // The process's own close is left to `release`.
            if matches!((old, new), (state::SYN_SENT | state::ESTABLISHED, state::CLOSE | state::CLOSE_WAIT))
                && let Some(flow) = find()
            {
                lifecycle::ended(flow, old, new);
            }
        }
        _ => {}
    }
    ALLOW as u32
}

/// Runs before the socket is closed.
#[cgroup_sock(sock_release)]
pub fn release(ctx: SockContext) -> i32 {
    let protocol = context!(ctx.sock, protocol);
    if protocol != u32::from(IPPROTO_TCP) {
        return ALLOW;
    }
    let (socket, current) = (Pointer(ctx.sock as u64), context!(ctx.sock, state) as u8);
    // A security module refuses a `connect()` before any cgroup hook runs. That shows only as a
    // socket that was never used, and the agent then turns the host-wide probes on for a while.
    let unseen = match FlowEntry::find(socket) {
        Some(flow) => {
            let unseen = flow.origin == Origin::HOST_WIDE && flow.stage == Stage::DIALLING;
            lifecycle::found_in(flow, current);
            unseen
        }
        None => current == state::CLOSE && is_unused(socket.untyped()),
    };
    if unseen {
        report_unused();
    }
    ALLOW
}

#[inline(always)]
fn is_unused(socket: Pointer) -> bool {
    socket.read::<u16>(Field::LocalPort) == 0
        && socket.read::<u64>(Field::Cookie) == 0
        && !lifecycle::was_routed(socket)
}

/// Not inlined, so that its frame is not under the reports'.
#[inline(never)]
fn report_unused() {
    if let Some(process) = Watched::task(Pointer::current_task()) {
        report::about_process(kind::UNUSED_SOCKET, process.pid, 0, [0; 2]);
    }
}
