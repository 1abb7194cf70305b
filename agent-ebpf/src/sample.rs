//! The program that the agent runs for each key of the flow table.
//!
//! `tcp_info` would not do: its times are in jiffies, and so cannot say who spoke last on a fast network. The program is
//! run with `BPF_PROG_TEST_RUN`, because some kernels refuse BPF iterators.

use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use hookwatch_common::{Field, kind, state};

use crate::{
    flows::{FlowEntry, Stage},
    kernel::{Pointer, argument, milliseconds, now},
    lifecycle, report,
};

/// No `connect()` takes this long from its route look-up to SYN-SENT.
const CONNECT_NS: u64 = 100_000_000;

#[raw_tracepoint]
pub fn sample(ctx: RawTracePointContext) -> i32 {
    let Some(flow) = FlowEntry::find_any(Pointer(argument(&ctx, 0))) else { return 0 };
    // Marked before it is read: whatever happens after the read is then reported.
    flow.sampled = 1;
    let socket = flow.socket;
    let (current, port) = (socket.read(Field::State), socket.read(Field::LocalPort));
    if flow.stage == Stage::CLOSING {
        // The socket may have been freed by now, which it is only once the peer has answered.
        let is_pending = matches!(current, state::ESTABLISHED | state::FIN_WAIT1)
            && port == flow.local_port
            && socket.read::<u32>(Field::SendUnacked) == flow.unacknowledged;
        report::sample(flow, if is_pending { kind::CLOSE_PENDING } else { kind::CLOSE_ACKNOWLEDGED }, state::FIN_WAIT1);
        if !is_pending || milliseconds(now()).wrapping_sub(flow.closed_ms) > 1000 {
            flow.leave();
        }
        return 0;
    }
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
            report::sample(flow, kind::SAMPLE, current);
        }
        state::CLOSE if flow.stage == Stage::DIALLING && !has_failed() => report::sample(flow, kind::SAMPLE, current),
        _ => lifecycle::found_in(flow, current),
    }
    0
}
