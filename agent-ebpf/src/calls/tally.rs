//! Counting admission calls here, while the agent is stopped or starved and its ring buffer is full.
//!
//! A call ends in up to three entries: a rejection, the end and a fail-open. They must all go to the
//! agent or all be counted here, so the first decides and the others follow it.

use core::mem::MaybeUninit;

use aya_ebpf::{
    bindings::BPF_NOEXIST,
    helpers::generated,
    macros::map,
    maps::{HashMap, LruHashMap},
};
use hookwatch_common::{
    CallHeader,
    function::{OBSERVE_END, OBSERVE_FAIL_OPEN, OBSERVE_REJECTION},
    tally::{Counts, Key, LONGEST_NAME, MOST_WEBHOOKS},
};

use super::ring::Fill;
use crate::{
    go::GoBytes,
    kernel::{add, volatile, zeroed},
};

#[map]
static TALLIES: HashMap<Key, Counts> = HashMap::with_max_entries(MOST_WEBHOOKS, 0);
/// The latest of those three entries on each goroutine.
#[map]
static ENDINGS: LruHashMap<[u64; 2], Ending> = LruHashMap::with_max_entries(2048, 0);

#[repr(C)]
#[derive(Clone, Copy)]
struct Ending {
    /// The entry's first number: the length of a rejection's type, or the time that the call took.
    number: u64,
    function: u32,
    is_tallied: u32,
}

/// A static, so that it takes no stack.
static NO_CALLS: Counts =
    Counts { allowed: 0, denied_4xx: 0, denied_5xx: 0, rejected: 0, unanswered: 0, admitted_unchecked: 0 };

const NONE: Ending = Ending { number: 0, function: u32::MAX, is_tallied: 0 };

/// Says whether one of those entries is counted here. If not, it is to be sent.
#[inline(always)]
pub fn takes(header: &CallHeader, name: &GoBytes, fill: Fill) -> bool {
    // Most calls are allowed, and end in that one entry. They are spared the map while the agent keeps up.
    if header.function == OBSERVE_END && matches!(header.numbers, [_, 200, 0]) && !fill.is_high() {
        return false;
    }
    let goroutine = [header.pid.into(), header.goroutine];
    // SAFETY: the value is three numbers, and is copied at once.
    let last = unsafe { ENDINGS.get(goroutine) }.copied().unwrap_or(NONE);
    let (function, number) = (header.function, header.numbers[0]);
    // A function is entered again after its stack has grown.
    if last.function == function.into() && last.number == number {
        return last.is_tallied != 0;
    }
    let follows_a_rejection = function == OBSERVE_END && last.function == OBSERVE_REJECTION.into();
    let follows_the_end = function == OBSERVE_FAIL_OPEN && last.function == OBSERVE_END.into();
    let is_tallied = if follows_a_rejection || follows_the_end { last.is_tallied != 0 } else { fill.is_crowded() };
    let _ = ENDINGS.insert(goroutine, Ending { number, function: function.into(), is_tallied: is_tallied.into() }, 0);
    if is_tallied && function != OBSERVE_REJECTION {
        count(header, name, if follows_a_rejection { last.number } else { 0 });
    }
    is_tallied
}

/// For a call whose start does not fit the buffer. It may take just as long as the one before, and is no repeat of it.
#[inline(always)]
pub fn call_started(header: &CallHeader) {
    let _ = ENDINGS.remove([header.pid.into(), header.goroutine]);
}

/// `rejection` is the length of the rejection's type, or 0 if there was none.
#[inline(never)]
fn count(header: &CallHeader, name: &GoBytes, rejection: u64) {
    let mut key = MaybeUninit::<Key>::uninit();
    let key = zeroed(&mut key);
    (key.pid, key.step_length) = (header.pid.into(), header.step_length.into());
    let length = volatile(&name.length);
    if length > LONGEST_NAME as u64 {
        return;
    }
    // SAFETY: the helper survives faults, and the name fits its array.
    unsafe { generated::bpf_probe_read_user((&raw mut key.name).cast(), length as u32, name.address as *const _) };
    // Copies of these would not fit the stack.
    let (key, no_calls): (&Key, _) = (key, &NO_CALLS);
    let _ = TALLIES.insert(key, no_calls, BPF_NOEXIST.into());
    let Some(counts) = TALLIES.get_ptr_mut(key) else { return };
    let [_, status, is_rejected] = header.numbers;
    let is_denied = rejection == "no_error".len() as u64;
    // SAFETY: the pointer is to a value of the map, and only a field's address is taken.
    let counter = unsafe {
        match () {
            _ if header.function == OBSERVE_FAIL_OPEN => &raw mut (*counts).admitted_unchecked,
            _ if is_denied && status >= 500 => &raw mut (*counts).denied_5xx,
            _ if is_denied => &raw mut (*counts).denied_4xx,
            _ if rejection != 0 => &raw mut (*counts).rejected,
            _ if status == 200 && is_rejected == 0 => &raw mut (*counts).allowed,
            _ => &raw mut (*counts).unanswered,
        }
    };
    add(counter, 1);
}
