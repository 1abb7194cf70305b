//! The flow table: every watched socket from its `connect()` until it leaves ESTABLISHED.

use aya_ebpf::{
    bindings::BPF_NOEXIST,
    macros::map,
    maps::{Array, HashMap},
};
use bytemuck::Zeroable;
use hookwatch_common::{Dropped, Endpoint, Field, MAX_FLOWS, Totals};

use crate::kernel::{Address, SETTINGS, add, now, setting};

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Flow {
    /// The kernel reuses a socket's address at once, so the time is mixed in.
    pub id: u64,
    pub socket: Address,
    pub started: u64,
    pub dropped: Dropped,
    pub asked: Endpoint,
    /// The destination as the hooks before ours left it.
    pub rewritten: Endpoint,
    pub pid: u32,
    pub netns: u32,
    pub owner: u32,
    /// `connect()` got as far as SYN-SENT.
    pub sent: u16,
    /// The agent has sampled it, and so wants to hear how it goes on.
    pub sampled: u16,
}

const _: () = assert!(size_of::<Flow>() == hookwatch_common::FLOW_BYTES);

#[map]
static FLOWS: HashMap<Address, Flow> = HashMap::with_max_entries(MAX_FLOWS, 0);

const OWNERS: u32 = 251;

/// Flows in the table, by a hash of their user and network namespace.
#[map]
static SHARES: Array<i64> = Array::with_max_entries(OWNERS, 0);

#[unsafe(no_mangle)]
pub static mut TOTALS: Totals = Totals { entered: 0, left: 0, successes: 0, reports_lost: 0, flows_lost: 0 };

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

impl Flow {
    #[inline(always)]
    pub fn new(socket: Address, pid: u32, uid: u32, asked: Endpoint, rewritten: Endpoint) -> Self {
        let (started, netns) = (now(), socket.netns(Field::Net));
        Self {
            id: socket.0.rotate_left(32) ^ started,
            socket,
            started,
            dropped: Dropped::zeroed(),
            asked,
            rewritten,
            pid,
            netns,
            owner: uid.wrapping_add(netns) % OWNERS,
            sent: 0,
            sampled: 0,
        }
    }

    #[inline(always)]
    pub fn find(socket: Address) -> Option<&'static mut Self> {
        // SAFETY: the map is preallocated, so the memory stays valid. Other CPUs may write to
        // it meanwhile, and every member is a number for which any value will do.
        FLOWS.get_ptr_mut(socket).map(|flow| unsafe { &mut *flow })
    }

    #[inline(always)]
    pub fn enter(&self) {
        let Some(share) = SHARES.get_ptr_mut(self.owner) else { return };
        let capacity = u64::from(setting(&SETTINGS.flow_capacity));
        // Anyone can name a process kube-apiserver. The last quarter of the table is kept for
        // owners that hold little of it, so that an impostor cannot crowd out the real one.
        // SAFETY: the pointer is into an array map, and a stale value does no harm.
        let held = unsafe { share.read_volatile() };
        let crowding = count() >= (capacity / 4 * 3) as i64 && held >= (capacity / 64) as i64;
        if crowding || FLOWS.insert(self.socket, self, BPF_NOEXIST.into()).is_err() {
            return add(total!(flows_lost), 1);
        }
        add(share, 1);
        add(total!(entered), 1);
    }

    /// Takes the flow out of the table. Its memory may be reused at once.
    #[inline(always)]
    pub fn leave(&self) {
        let (socket, owner) = (self.socket, self.owner);
        if FLOWS.remove(socket).is_ok() {
            add(total!(left), 1);
            if let Some(share) = SHARES.get_ptr_mut(owner) {
                add(share, -1);
            }
        }
    }
}
