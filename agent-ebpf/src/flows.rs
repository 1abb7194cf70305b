//! The flow table: every watched socket from its `connect()` until it leaves ESTABLISHED.

use core::mem::MaybeUninit;

use aya_ebpf::{bindings::BPF_NOEXIST, macros::map, maps::HashMap};
use bytemuck::{Pod, Zeroable};
use hookwatch_common::{FlowHead, MAX_FLOWS, RawDropped, RawEndpoint, Totals};

use crate::{
    kernel::{Pointer, add, now, volatile, zeroed},
    process::Watched,
};

/// How far a flow has come. Not an enum, since other CPUs write the table while it is read.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
pub struct Stage(u8);

impl Stage {
    pub const DIALLING: Self = Self(0);
    pub const SYN_SENT: Self = Self(1);
    pub const OPEN: Self = Self(2);
    /// The process has closed it. It stays until its last bytes are acknowledged, or for a second.
    pub const CLOSING: Self = Self(3);
}

/// Which program entered a flow.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
pub struct Origin(u8);

impl Origin {
    pub const CGROUP_HOOK: Self = Self(0);
    pub const HOST_WIDE: Self = Self(1);
    pub const ADOPTED: Self = Self(2);
}

/// The agent reads its first two members as a [`FlowHead`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct FlowEntry {
    pub socket: Pointer,
    pub entered: u64,
    /// The end of the first SYN's headers, while its sending has been seen and nothing since.
    pub syn_headers: Pointer,
    pub dropped: RawDropped,
    pub asked: RawEndpoint,
    /// The destination as the hooks before ours left it.
    pub rewritten: RawEndpoint,
    pub pid: u32,
    /// As the first sample found it. Another port means another socket at the same address.
    pub local_port: u16,
    pub stage: Stage,
    pub origin: Origin,
    /// The agent has sampled it, and so wants to hear how it goes on.
    pub sampled: u32,
    /// For a closing flow: the first byte that was unacknowledged, and the time in milliseconds.
    pub unacknowledged: u32,
    pub closed_ms: u32,
    padding: u32,
}

#[map]
static FLOWS: HashMap<Pointer, FlowEntry> = HashMap::with_max_entries(MAX_FLOWS, 0);

#[unsafe(no_mangle)]
pub static mut TOTALS: Totals =
    Totals { entered: 0, left: 0, successes: 0, reports_lost: 0, calls_lost: 0, flows_lost: 0 };

macro_rules! total {
    ($name:ident) => {
        // SAFETY: this only takes the address; it is used for atomic adds and volatile reads.
        unsafe { &raw mut $crate::flows::TOTALS.$name }
    };
}
pub(crate) use total;

#[inline(always)]
pub fn count() -> i64 {
    let (entered, left) = (total!(entered), total!(left));
    // SAFETY: the pointers are to aligned globals, and a stale value does no harm.
    unsafe { entered.read_volatile() - left.read_volatile() }
}

impl FlowEntry {
    #[inline(always)]
    pub fn new<'a>(
        place: &'a mut MaybeUninit<Self>,
        socket: Pointer,
        process: Watched,
        asked: &RawEndpoint,
        origin: Origin,
    ) -> &'a mut Self {
        let flow = zeroed(place);
        (flow.socket, flow.entered, flow.origin) = (socket, now(), origin);
        (flow.asked, flow.rewritten) = (*asked, *asked);
        flow.pid = process.pid;
        flow
    }

    #[inline(always)]
    pub fn id(&self) -> u64 {
        FlowHead { socket: volatile(&self.socket).0, entered: volatile(&self.entered) }.id()
    }

    /// When `connect()` was called, or 0 if that was not seen.
    #[inline(always)]
    pub fn started(&self) -> u64 {
        if self.origin == Origin::ADOPTED { 0 } else { self.entered }
    }

    /// Leaves out a closing flow, whose socket's address may already be another's.
    #[inline(always)]
    pub fn find(socket: Pointer) -> Option<&'static mut Self> {
        Self::find_any(socket).filter(|flow| flow.stage != Stage::CLOSING)
    }

    #[inline(always)]
    pub fn find_any(socket: Pointer) -> Option<&'static mut Self> {
        // SAFETY: the map is preallocated, so the memory stays valid. Other CPUs may write to
        // it meanwhile, and any bytes are a `Pod`.
        FLOWS.get_ptr_mut(socket).map(|flow| unsafe { &mut *flow })
    }

    /// Replaces any entry for the same socket: one whose end was missed, or this same attempt
    /// as a host-wide probe entered it a moment ago.
    #[inline(always)]
    pub fn enter(&self) {
        let insert = || FLOWS.insert(self.socket, self, BPF_NOEXIST.into()).is_ok();
        if insert() || (Self::find_any(self.socket).is_some_and(|old| old.leave()) && insert()) {
            add(total!(entered), 1);
        } else if Self::find(self.socket).is_none() {
            add(total!(flows_lost), 1);
        }
    }

    /// Takes the flow out of the table, unless another program just has. Its memory may be
    /// reused at once.
    #[inline(always)]
    pub fn leave(&self) -> bool {
        let socket = self.socket;
        if FLOWS.remove(socket).is_err() {
            return false;
        }
        add(total!(left), 1);
        true
    }
}
