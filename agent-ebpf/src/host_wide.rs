//! Stand-ins for the cgroup hooks. They run for every process, so the agent attaches them only
//! while the hooks cannot do the job. Both sets may be attached at once.
//!
//! The first three programs see the start of `connect()`, and the agent uses the cheapest that
//! the kernel allows.

use aya_ebpf::{
    EbpfContext,
    macros::{btf_tracepoint, fentry, kprobe, raw_tracepoint},
    programs::{BtfTracePointContext, FEntryContext, ProbeContext, RawTracePointContext},
};
use hookwatch_common::{
    Field,
    state::{CLOSE, ESTABLISHED, SYN_SENT},
};

use crate::{
    flows::{FlowEntry, Origin, Stage},
    kernel::{Pointer, SETTINGS, argument, volatile},
    lifecycle,
    process::Watched,
    sockaddr::{self, AddressSpace},
};

#[fentry(function = "security_socket_connect")]
pub fn connect_fentry(ctx: FEntryContext) -> i32 {
    if let Some(process) = Watched::current() {
        let (socket, address) = (Pointer(ctx.arg(0)).untyped(), Pointer(ctx.arg(1)).untyped());
        attempt(&ctx, process, socket.follow(Field::SocketSock), address.0, AddressSpace::Kernel);
    }
    0
}

/// On `security_socket_connect` too.
#[kprobe]
pub fn connect_kprobe(ctx: ProbeContext) -> u32 {
    if let Some(process) = Watched::current() {
        let registers = Pointer(ctx.as_ptr() as u64).untyped();
        let socket = Pointer(registers.argument(0).read_at(0));
        attempt(
            &ctx,
            process,
            socket.follow(Field::SocketSock),
            registers.argument(1).read_at(0),
            AddressSpace::Kernel,
        );
    }
    0
}

/// `sys_enter`, which runs for every system call.
#[raw_tracepoint]
pub fn connect_syscall(ctx: RawTracePointContext) -> i32 {
    if argument(&ctx, 1) == volatile(&SETTINGS.connect_syscall).into()
        && let Some(process) = Watched::current()
    {
        let (registers, table) = (Pointer(argument(&ctx, 0)), Pointer::current_task().descriptors());
        let descriptor: u32 = registers.argument(0).read_at(0);
        if descriptor < table.read(Field::TableSize)
            && let Some(socket) = table.file(descriptor.into()).socket()
        {
            attempt(&ctx, process, socket, registers.argument(1).read_at(0), AddressSpace::User);
        }
    }
    0
}

#[inline(always)]
fn attempt(ctx: &impl EbpfContext, process: Watched, socket: Pointer, address: u64, memory: AddressSpace) {
    // Some programs call `connect()` again to learn how the first call went.
    if socket.is_tcp()
        && socket.read::<u8>(Field::State) == CLOSE
        && socket.read::<u32>(Field::SegmentsOut) == 0
        && let Some(asked) = sockaddr::read(address, memory)
    {
        lifecycle::begin(ctx, socket, process, &asked, &asked, Origin::HOST_WIDE);
    }
}

#[btf_tracepoint(function = "inet_sock_set_state")]
pub fn state_changed(ctx: BtfTracePointContext) -> i32 {
    let (socket, old, new) = (Pointer(ctx.arg(0)), ctx.arg::<u64>(1) as u8, ctx.arg::<u64>(2) as u8);
    if (new == SYN_SENT || old == SYN_SENT || old == ESTABLISHED)
        // Accepted sockets inherit their listener's backlog, which spares them the look-up.
        && socket.load::<u32>(Field::Backlog) == 0
        && let Some(flow) = FlowEntry::find(socket)
    {
        match new {
            SYN_SENT => flow.stage = Stage::SYN_SENT,
            ESTABLISHED => lifecycle::connected(flow),
            _ => lifecycle::ended(flow, old, new),
        }
    }
    0
}

/// `tcp_destroy_sock`. A `connect()` that fails before SYN-SENT changes no state, and shows here.
#[raw_tracepoint]
pub fn destroyed(ctx: RawTracePointContext) -> i32 {
    if let Some(flow) = FlowEntry::find(Pointer(argument(&ctx, 0))) {
        if flow.stage == Stage::DIALLING {
            lifecycle::found_in(flow, CLOSE);
        } else {
            // The kernel skips a tracepoint's program while it is running on the same CPU.
            flow.leave();
        }
    }
    0
}
