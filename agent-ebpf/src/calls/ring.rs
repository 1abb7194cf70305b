//! The call probe's ring buffer.

use aya_ebpf::{
    bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP},
    helpers::generated,
    macros::map,
    maps::RingBuf,
};
use hookwatch_common::{CALL_RING_BYTES, CallHeader, LONG_TEXT, RawSocket, SHORT_TEXT};

use crate::{
    flows::total,
    go::GoBytes,
    kernel::{add, volatile},
};

#[map]
static CALLS: RingBuf = RingBuf::with_byte_size(CALL_RING_BYTES, 0);

pub type Texts = [GoBytes; 3];

#[repr(C)]
struct Record<T> {
    header: CallHeader,
    rest: T,
}

#[inline(always)]
pub fn is_filling() -> bool {
    CALLS.query(BPF_RB_AVAIL_DATA.into()) > u64::from(CALL_RING_BYTES / 4)
}

#[inline(always)]
fn wakeup(is_urgent: bool) -> u64 {
    if is_urgent || is_filling() { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP }.into()
}

/// The last eighth is kept for the entries of calls that have begun to end in the buffer.
#[inline(always)]
pub fn is_crowded() -> bool {
    CALLS.query(BPF_RB_AVAIL_DATA.into()) > u64::from(CALL_RING_BYTES / 8 * 7)
}

#[inline(always)]
pub fn count_a_loss() {
    add(total!(calls_lost), 1);
}

#[inline(always)]
pub fn send_socket(header: &CallHeader, socket: &RawSocket) {
    if is_crowded() {
        return count_a_loss();
    }
    let flags = wakeup(false);
    let Some(mut entry) = CALLS.reserve::<Record<RawSocket>>(0) else { return count_a_loss() };
    let record = entry.as_mut_ptr();
    // SAFETY: the record is reserved for us.
    unsafe { ((*record).header, (*record).rest) = (*header, *socket) };
    entry.submit(flags);
}

#[inline(always)]
pub fn send_texts(header: &CallHeader, texts: &Texts, is_urgent: bool) {
    let flags = wakeup(is_urgent);
    if texts.iter().all(|text| text.length <= SHORT_TEXT as u64) {
        send::<SHORT_TEXT>(header, texts, flags);
    } else {
        send::<LONG_TEXT>(header, texts, flags);
    }
}

#[inline(always)]
fn send<const SIZE: usize>(header: &CallHeader, texts: &Texts, flags: u64) {
    let Some(mut entry) = CALLS.reserve::<Record<[[u8; SIZE]; 3]>>(0) else { return count_a_loss() };
    let record = entry.as_mut_ptr();
    // SAFETY: the record is reserved for us. Each read is no longer than its text's array, and the
    // agent looks at no more of an array than its length says.
    unsafe {
        (*record).header = *header;
        for (index, text) in texts.iter().enumerate() {
            // The volatile read keeps the bound in the register that the verifier checks.
            let length = volatile(&text.length).min(SIZE as u64);
            let to = (&raw mut (*record).rest[index]).cast();
            if length != 0 && generated::bpf_probe_read_user(to, length as u32, text.address as *const _) == 0 {
                (*record).header.lengths[index] = length as u16;
            }
        }
    }
    entry.submit(flags);
}
