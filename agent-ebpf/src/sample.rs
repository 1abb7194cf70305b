//! The program that the agent runs for each key of the flow table.

use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use hookwatch_common::{Field, state};

use crate::{
    flows::{FlowEntry, Stage},
    kernel::{Pointer, argument, now},
    lifecycle, report,
};

/// No `connect()` takes this long from its route look-up to SYN-SENT.
const CONNECT_NS: u64 = 100_000_000;

#[raw_tracepoint]
pub fn sample(ctx: RawTracePointContext) -> i32 {
    let Some(flow) = FlowEntry::find(Pointer(argument(&ctx, 0))) else { return 0 };
    // Marked before it is read: whatever happens after the read is then reported.
    flow.sampled = 1;
    let socket = flow.socket;
    let (current, port) = (socket.read(Field::State), socket.read(Field::LocalPort));
    // A socket stays in the cgroup where it was made, so no hook may have seen its release.
    if socket.follow(Field::Owner).0 == 0 || (flow.local_port != 0 && flow.local_port != port) {
        if flow.stage != Stage::DIALLING || now() - flow.entered > CONNECT_NS {
            flow.leave();
        }
        return 0;
    }
    let has_failed = || lifecycle::was_routed(socket) && now() - flow.entered > CONNECT_NS;
    match current {
        state::ESTABLISHED | state::SYN_SENT => {
            flow.local_port = port;
            report::sample(flow, current);
        }
        state::CLOSE if flow.stage == Stage::DIALLING && !has_failed() => report::sample(flow, current),
        _ => lifecycle::found_in(flow, current),
    }
    0
}
