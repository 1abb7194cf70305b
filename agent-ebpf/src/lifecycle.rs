//! What happens to a flow, whichever program sees it. A step that two programs see counts once.
//!
//! - A `connect()` that fails at the route look-up changes no TCP state. It shows as a socket that is released with no
//!   SYN-SENT, and netlink then says why.
//! - `connect()` sets the default MSS after its route look-up, and then picks a port. A socket that is released with that
//!   MSS and no port has found none free.
//! - `sock_ops` reports state changes only for sockets that asked when they connected. The end of an adopted connection
//!   shows at its release, or in a sample.
//! - A reset removes the SYN's conntrack entry, so the backend is read from the socket's own copy of the SYN.

use aya_ebpf::{EbpfContext, bindings::BPF_NOEXIST, macros::map, maps::LruHashMap};
use aya_log_ebpf::debug;
use hookwatch_common::{
    BUCKETS, FIRST_BUCKET_NS, Field, MAX_TARGETS, RawEndpoint, Successes, TargetKey, kind,
    state::{CLOSE, CLOSE_WAIT, ESTABLISHED, FIN_WAIT1, SYN_SENT},
};

use crate::{
    flows::{FlowEntry, Origin, Stage, total},
    kernel::{Pointer, add, now, zeroed},
    process::{Watched, current_name},
    report,
};

/// The agent reads the counts once a second, and needs only one recent connection with them.
const NOTE_EVERY_NS: u64 = 10_000_000;

#[map]
static TARGETS: LruHashMap<TargetKey, Successes> = LruHashMap::with_max_entries(MAX_TARGETS, 0);

/// Enters the current process's attempt, and says whether its destination is watched.
#[inline(always)]
pub fn begin(
    ctx: &impl EbpfContext,
    socket: Pointer,
    process: Watched,
    asked: &RawEndpoint,
    rewritten: &RawEndpoint,
    origin: Origin,
) -> bool {
    if process.is_new {
        report::about_process(kind::NEW_PROCESS, process.pid, socket.untyped().netns(Field::Net), current_name());
    }
    if !process.covers(socket, asked) {
        return false;
    }
    let mut place = core::mem::MaybeUninit::uninit();
    let flow = FlowEntry::new(&mut place, socket, process, asked, origin);
    flow.rewritten = *rewritten;
    flow.enter();
    debug!(ctx, "process {} dials port {}, and is followed", process.pid, u16::from_be(asked.port));
    true
}

#[inline(always)]
pub fn connected(flow: &mut FlowEntry) {
    if core::mem::replace(&mut flow.stage, Stage::OPEN) == Stage::OPEN {
        return;
    }
    // The first to each target is reported at once, so that the agent learns how it is reached.
    if count_success(flow) {
        flow.sampled = 1;
    }
    if flow.sampled != 0 {
        report::connection(flow, kind::SAMPLE, ESTABLISHED);
    }
}

/// The socket is leaving SYN-SENT or ESTABLISHED.
#[inline(always)]
pub fn ended(flow: &mut FlowEntry, old: u8, new: u8) {
    if old == SYN_SENT { report::failure(flow, kind::NOT_CONNECTED, SYN_SENT) } else { closed(flow, kind::CLOSED, new) }
}

/// Ends a flow by the state that its socket is in: it is being released, or it has closed with
/// no program told. Connections that were adopted report no state changes to a cgroup hook.
#[inline(always)]
pub fn found_in(flow: &mut FlowEntry, state: u8) {
    match state {
        SYN_SENT => report::failure(flow, kind::NOT_CONNECTED, SYN_SENT),
        // The SYN counts as a byte once it is acknowledged.
        CLOSE if flow.stage != Stage::OPEN && flow.socket.read::<u64>(Field::BytesAcked) == 0 => {
            let routed = flow.stage == Stage::SYN_SENT || was_routed(flow.socket);
            report::failure(flow, if routed { kind::NOT_CONNECTED } else { kind::NEVER_SENT }, CLOSE);
        }
        CLOSE | CLOSE_WAIT => closed(flow, kind::FOUND_CLOSED, state),
        _ => closed(flow, kind::CLOSED, FIN_WAIT1),
    }
}

/// `connect()` sets the default MSS between finding a route and picking a port.
#[inline(always)]
pub fn was_routed(socket: Pointer) -> bool {
    socket.read::<u16>(Field::MssClamp) != 0
}

#[inline(always)]
fn closed(flow: &mut FlowEntry, kind: u8, new: u8) {
    // A short connection that ended well is not worth waking the agent for.
    if flow.sampled == 0 && (new == FIN_WAIT1 || !report::may_be_waiting(flow.socket)) {
        flow.leave();
    } else {
        report::connection(flow, kind, new);
    }
}

/// Says whether it is the first to its target.
#[inline(always)]
fn count_success(flow: &FlowEntry) -> bool {
    let (key, now) = (TargetKey { pid: flow.pid, asked: flow.asked }, now());
    let successes = TARGETS.get_ptr_mut(key).or_else(|| {
        // If another CPU got there first, its entry is the one that the look-up finds.
        add_target(&key, now);
        TARGETS.get_ptr_mut(key)
    });
    // SAFETY: the map is preallocated, and every member is a number for which any value will do.
    let Some(successes) = successes.map(|entry| unsafe { &mut *entry }) else { return false };
    // An adopted attempt has no start, and its time goes in the last bucket.
    let took = now - flow.started();
    for bucket in 0..BUCKETS {
        if took <= FIRST_BUCKET_NS << bucket || bucket == BUCKETS - 1 {
            add((&raw mut successes.buckets[bucket]).cast(), 1);
            break;
        }
    }
    if flow.started() != 0 {
        add((&raw mut successes.total_ns).cast(), took as i64);
    }
    if now - successes.noted > NOTE_EVERY_NS {
        (successes.noted, successes.local, successes.peer) = (now, flow.socket.local(), flow.socket.peer());
    }
    add(total!(successes), 1);
    successes.since == now
}

/// Not inlined, so that its frame is not under the reports'.
#[inline(never)]
fn add_target(key: &TargetKey, now: u64) {
    let mut place = core::mem::MaybeUninit::<Successes>::uninit();
    let first = zeroed(&mut place);
    first.since = now;
    let _ = TARGETS.insert(key, first, BPF_NOEXIST.into());
}
