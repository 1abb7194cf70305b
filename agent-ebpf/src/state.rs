//! TCP state changes: the handshake's outcome and the connection's end.

use aya_ebpf::{
    bindings::BPF_NOEXIST,
    macros::{btf_tracepoint, map},
    maps::LruHashMap,
    programs::BtfTracePointContext,
};
use hookwatch_common::{
    BUCKETS, FIRST_BUCKET_NS, Field, MAX_TARGETS, Successes, TargetKey, kind,
    state::{CLOSE, ESTABLISHED, FIN_WAIT1, SYN_SENT},
};

use crate::{
    connect,
    flows::{Flow, total},
    kernel::{Address, IPPROTO_TCP, SETTINGS, add, now, setting, zeroed},
    process::Watched,
    report,
};

/// The agent reads the counts once a second, and needs only one recent connection with them.
const NOTE_EVERY_NS: u64 = 10_000_000;

#[map]
static TARGETS: LruHashMap<TargetKey, Successes> = LruHashMap::with_max_entries(MAX_TARGETS, 0);

#[btf_tracepoint(function = "inet_sock_set_state")]
pub fn state(ctx: BtfTracePointContext) -> i32 {
    let (old, new) = (ctx.arg::<u64>(1) as u8, ctx.arg::<u64>(2) as u8);
    let socket = Address(ctx.arg(0));
    if new == SYN_SENT {
        sending(socket);
    } else if (old == SYN_SENT || old == ESTABLISHED)
        // Accepted sockets inherit their listener's backlog, which spares them the look-up.
        && socket.load::<u32>(Field::Backlog) == 0
        && let Some(flow) = Flow::find(socket)
    {
        match (old, new) {
            (SYN_SENT, ESTABLISHED) => connected(flow),
            (SYN_SENT, CLOSE) => report::failure(flow, kind::NOT_CONNECTED),
            // A short connection that ended well is not worth waking the agent for.
            _ if flow.sampled == 0 && (new == FIN_WAIT1 || !report::may_be_waiting(flow.socket)) => flow.leave(),
            _ => report::connection(flow, kind::CLOSED, new),
        }
    }
    0
}

/// Runs inside `connect()`, in the calling process.
#[inline(always)]
fn sending(socket: Address) {
    match Flow::find(socket) {
        Some(flow) if flow.sent == 0 => return flow.sent = 1,
        // The end of an earlier socket at this address was missed.
        Some(flow) => flow.leave(),
        None => {}
    }
    if setting(&SETTINGS.hooks_see_all) == 0 && socket.load::<u16>(Field::Protocol) == IPPROTO_TCP {
        begin_unhooked(socket);
    }
}

/// Stands in for the `connect` hooks. Not inlined, so that its frame is not under the reports'.
#[inline(never)]
fn begin_unhooked(socket: Address) {
    if let Some(process) = Watched::current() {
        let peer = socket.untyped().peer();
        connect::begin(socket, process, peer, peer, true);
    }
}

#[inline(always)]
fn connected(flow: &mut Flow) {
    // The first to each target is reported at once, so that the agent learns how it is reached.
    if count_success(flow) {
        flow.sampled = 1;
    }
    if flow.sampled != 0 {
        report::connection(flow, kind::SAMPLE, ESTABLISHED);
    }
}

/// Says whether it is the first to its target.
#[inline(never)]
fn count_success(flow: &Flow) -> bool {
    let (key, now) = (TargetKey { pid: flow.pid, asked: flow.asked }, now());
    let successes = TARGETS.get_ptr_mut(key).or_else(|| {
        // If another CPU got there first, its entry is the one that the look-up finds.
        let mut place = core::mem::MaybeUninit::<Successes>::uninit();
        let first = zeroed(&mut place);
        first.since = now;
        let _ = TARGETS.insert(key, first, BPF_NOEXIST.into());
        TARGETS.get_ptr_mut(key)
    });
    // SAFETY: the map is preallocated, and every member is a number for which any value will do.
    let Some(successes) = successes.map(|entry| unsafe { &mut *entry }) else { return false };
    // An adopted attempt has no start, and its time goes in the last bucket.
    let took = now - flow.started;
    for bucket in 0..BUCKETS {
        if took <= FIRST_BUCKET_NS << bucket || bucket == BUCKETS - 1 {
            add((&raw mut successes.buckets[bucket]).cast(), 1);
            break;
        }
    }
    if flow.started != 0 {
        add((&raw mut successes.total_ns).cast(), took as i64);
    }
    if now - successes.noted > NOTE_EVERY_NS {
        (successes.noted, successes.local, successes.peer) = (now, flow.socket.local(), flow.socket.peer());
    }
    add(total!(successes), 1);
    successes.since == now
}
