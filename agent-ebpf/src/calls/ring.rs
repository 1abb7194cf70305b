//! The call probe's ring buffer.

use aya_ebpf::{
    bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP},
    helpers::generated,
    macros::map,
    maps::RingBuf,
};
use hookwatch_common::{CALL_RING_BYTES, CallHeader, LONG_TEXT, MIDDLE_TEXT, RawSocket, SHORT_TEXT};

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

/// How many bytes wait in the buffer.
#[derive(Clone, Copy)]
pub struct Fill(u64);

impl Fill {
    #[inline(always)]
    pub fn now() -> Self {
        Self(CALLS.query(BPF_RB_AVAIL_DATA.into()))
    }

    /// From here on, each record wakes the agent.
    #[inline(always)]
    pub fn is_high(self) -> bool {
        self.0 > u64::from(CALL_RING_BYTES / 4)
    }

    /// The last eighth is kept for the entries of calls that have begun to end in the buffer.
    #[inline(always)]
    pub fn is_crowded(self) -> bool {
        self.0 > u64::from(CALL_RING_BYTES / 8 * 7)
    }
}

#[inline(always)]
fn wakeup(wakes_the_agent: bool) -> u64 {
    if wakes_the_agent { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP }.into()
}

#[inline(always)]
pub fn count_a_loss() {
    add(total!(calls_lost), 1);
}

#[inline(always)]
pub fn send_socket(header: &CallHeader, socket: &RawSocket) {
    let fill = Fill::now();
    if fill.is_crowded() {
        return count_a_loss();
    }
    let flags = wakeup(fill.is_high());
    let Some(mut entry) = CALLS.reserve::<Record<RawSocket>>(0) else { return count_a_loss() };
    let record = entry.as_mut_ptr();
    // SAFETY: the record is reserved for us.
    unsafe { ((*record).header, (*record).rest) = (*header, *socket) };
    entry.submit(flags);
}

#[inline(always)]
pub fn send_texts(header: &CallHeader, texts: &Texts, wakes_the_agent: bool) {
    let flags = wakeup(wakes_the_agent);
    // The smaller the records, the more calls can fail at once before the buffer is full.
    match texts[0].length.max(texts[1].length).max(texts[2].length) as usize {
        0 => send::<0>(header, texts, flags),
        1..=SHORT_TEXT => send::<SHORT_TEXT>(header, texts, flags),
        length if length <= MIDDLE_TEXT => send::<MIDDLE_TEXT>(header, texts, flags),
        _ => send::<LONG_TEXT>(header, texts, flags),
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
