//! Entering the connections that a watched process opened before the agent knew of it, or
//! while the flow table was full.

use aya_ebpf::programs::RawTracePointContext;
use hookwatch_common::{Field, state};

use crate::{
    flows::Flow,
    kernel::{Address, IPPROTO_TCP, SOCK_STREAM, argument},
    process::Watched,
};

const S_IFMT: u16 = 0o170000;
const S_IFSOCK: u16 = 0o140000;
const DESCRIPTORS_PER_RUN: u64 = 32;

/// Takes the agent's descriptor of /proc/PID, and the first of that process's descriptors to
/// look at. Returns where to go on, or 0 at the end.
// aya's attribute for this kind of program would discard the result.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
pub extern "C" fn adopt(ctx: *mut core::ffi::c_void) -> i32 {
    let ctx = RawTracePointContext::new(ctx);
    let directory = file(descriptors(Address::current_task()), argument(&ctx, 0));
    let pid = directory.follow(Field::FileInode).container(Field::ProcInode).follow(Field::ProcPid);
    let task = pid.follow(Field::PidTasks).container(Field::TaskPidLinks);
    let Some(process) = Watched::task(task) else { return 0 };
    let (first, table) = (argument(&ctx, 1), descriptors(task));
    if first >= table.read::<u32>(Field::TableSize).into() {
        return 0;
    }
    // The table's size is a multiple of the step, and a run never crosses one.
    let start = first - first % DESCRIPTORS_PER_RUN;
    for step in 0..DESCRIPTORS_PER_RUN {
        let open = file(table, start + step);
        if start + step >= first && is_dialled(open) {
            enter(process, open);
            return (start + step + 1) as i32;
        }
    }
    (start + DESCRIPTORS_PER_RUN) as i32
}

#[inline(always)]
fn descriptors(task: Address) -> Address {
    task.follow(Field::TaskFiles).follow(Field::FilesTable)
}

#[inline(always)]
fn file(table: Address, descriptor: u64) -> Address {
    Address(table.follow(Field::TableFiles).read_at(descriptor * 8))
}

#[inline(always)]
fn socket_of(file: Address) -> Address {
    file.follow(Field::FileData).follow(Field::SocketSock)
}

#[inline(always)]
fn is_dialled(file: Address) -> bool {
    file.0 != 0 && file.follow(Field::FileInode).read::<u16>(Field::InodeMode) & S_IFMT == S_IFSOCK
        // Accepted sockets inherit their listener's backlog; dialled ones have none.
        && socket_of(file).read::<u32>(Field::Backlog) == 0
}

#[inline(always)]
fn enter(process: Watched, file: Address) {
    let socket = socket_of(file);
    let is_open = || matches!(socket.read(Field::State), state::ESTABLISHED | state::SYN_SENT);
    let is_tcp =
        socket.read::<u16>(Field::Protocol) == IPPROTO_TCP && socket.read::<u16>(Field::SocketType) == SOCK_STREAM;
    if !is_tcp || !is_open() || Flow::find(socket).is_some() {
        return;
    }
    let peer = socket.peer();
    if !process.covers(&peer) {
        return;
    }
    let mut flow = Flow::new(socket, process.pid, file.follow(Field::FileInode).read(Field::InodeOwner), peer, peer);
    (flow.started, flow.sent) = (0, 1);
    flow.enter();
    // It may have closed just before it was entered, and then nothing else would remove it.
    if !is_open()
        && let Some(flow) = Flow::find(socket)
    {
        flow.leave();
    }
}
