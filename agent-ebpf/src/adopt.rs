//! Entering the connections that a watched process opened before the agent knew of it, or
//! while the flow table was full.

use aya_ebpf::programs::RawTracePointContext;
use hookwatch_common::{Field, state};

use crate::{
    flows::{FlowEntry, Origin, Stage},
    kernel::{Pointer, argument},
    process::Watched,
};

const DESCRIPTORS_PER_RUN: u64 = 32;

/// Takes the agent's descriptor of /proc/PID, and the first of that process's descriptors to
/// look at. Returns where to go on, or 0 at the end.
// aya's attribute for this kind of program would discard the result.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
pub extern "C" fn adopt(ctx: *mut core::ffi::c_void) -> i32 {
    let ctx = RawTracePointContext::new(ctx);
    let directory = Pointer::current_task().descriptors().file(argument(&ctx, 0));
    let pid = directory.follow(Field::FileInode).container(Field::ProcInode).follow(Field::ProcPid);
    let task = pid.follow(Field::PidTasks).container(Field::TaskPidLinks);
    let Some(process) = Watched::task(task) else { return 0 };
    let (first, table) = (argument(&ctx, 1), task.descriptors());
    if first >= table.read::<u32>(Field::TableSize).into() {
        return 0;
    }
    // The table's size is a multiple of the step, and a run never crosses one.
    let start = first - first % DESCRIPTORS_PER_RUN;
    for step in 0..DESCRIPTORS_PER_RUN {
        if start + step >= first
            && let Some(socket) = table.file(start + step).socket()
            // Accepted sockets inherit their listener's backlog; dialled ones have none.
            && socket.read::<u32>(Field::Backlog) == 0
        {
            enter(process, socket);
            return (start + step + 1) as i32;
        }
    }
    (start + DESCRIPTORS_PER_RUN) as i32
}

/// If the socket closes just before it is entered, the next sample removes it.
#[inline(always)]
fn enter(process: Watched, socket: Pointer) {
    let stage = match socket.read(Field::State) {
        state::ESTABLISHED => Stage::OPEN,
        state::SYN_SENT => Stage::SYN_SENT,
        _ => return,
    };
    let peer = socket.peer();
    if socket.is_tcp() && FlowEntry::find(socket).is_none() && process.covers(socket, &peer) {
        let mut place = core::mem::MaybeUninit::uninit();
        let flow = FlowEntry::new(&mut place, socket, process, &peer, Origin::ADOPTED);
        flow.stage = stage;
        flow.enter();
    }
}
