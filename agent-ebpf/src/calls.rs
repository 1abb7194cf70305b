//! The call probe: one uprobe program for all the apiserver's functions that are watched. It only
//! copies their arguments, and the agent's `observe/calls` makes calls of the records.

use aya_ebpf::{
    EbpfContext,
    bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP},
    helpers::generated,
    macros::{map, uprobe},
    maps::{HashMap, LruHashMap, RingBuf},
    programs::ProbeContext,
};
use hookwatch_common::{CALL_RING_BYTES, CallHeader, CodeAddress, LONG_TEXT, MAX_PROBED, SHORT_TEXT, function::*};

use crate::{
    flows::total,
    go::{GoBytes, GoFrame, word, words},
    kernel::{Pointer, add, now, volatile, zeroed},
    process::current_pid,
};

#[map]
static FUNCTIONS: HashMap<CodeAddress, u8> =
    HashMap::with_max_entries(MAX_PROBED, aya_ebpf::bindings::BPF_F_NO_PREALLOC);

/// The converter that each goroutine last entered. Most conversions need no call.
#[map]
static CONVERTERS: LruHashMap<[u64; 2], u64> = LruHashMap::with_max_entries(1024, 0);

#[map]
static CALLS: RingBuf = RingBuf::with_byte_size(CALL_RING_BYTES, 0);

#[repr(C)]
struct CallRecord<const SIZE: usize> {
    header: CallHeader,
    texts: [[u8; SIZE]; 3],
}

#[uprobe]
pub fn call(ctx: ProbeContext) -> u32 {
    let (frame, Some(pid)) = (GoFrame(Pointer(ctx.as_ptr() as u64).untyped()), current_pid()) else { return 0 };
    // SAFETY: the value is one byte, and is copied at once.
    let Some(&function) = (unsafe { FUNCTIONS.get(CodeAddress { pid: pid.into(), address: frame.instruction() }) })
    else {
        return 0;
    };
    let (mut place, mut texts) = (core::mem::MaybeUninit::<CallHeader>::uninit(), [GoBytes::NONE; 3]);
    let header = zeroed(&mut place);
    (header.now, header.goroutine, header.pid, header.function) = (now(), frame.goroutine(), pid, function);
    let goroutine = [pid.into(), header.goroutine];
    // Each method's first word is its receiver, and a context takes the next two.
    match function {
        CALL_VALIDATING | CALL_MUTATING => admission_call(frame.word(3), header, &mut texts),
        OBSERVE_END => {
            texts[0] = frame.string(3);
            (header.numbers, header.step_length) =
                ([frame.word(5), frame.word(11), frame.word(6) & 0xff], frame.word(10) as u8);
        }
        OBSERVE_REJECTION => header.numbers[0] = frame.word(10),
        OBSERVE_FAIL_OPEN => (texts[0], header.step_length) = (frame.string(3), frame.word(6) as u8),
        // ErrCallingWebhook{WebhookName string; Reason error}
        CALL_ERROR => message(word(frame.word(0) + 24), header, &mut texts),
        // url.Error{Op, URL string; Err error}
        URL_ERROR => message(word(frame.word(0) + 40), header, &mut texts),
        DIAL_HOST => texts[1] = frame.string(5),
        // net.TCPAddr{IP []byte; Port int}
        DIAL_ADDRESS => {
            let [address, length, _, port] = words(frame.word(4));
            (texts[1], header.numbers[0]) = (GoBytes { address, length }, port);
        }
        CONVERT => {
            let _ = CONVERTERS.insert(goroutine, frame.word(0), 0);
            return 0;
        }
        // The second argument is the slice of objects that need converting.
        CALL_CONVERSION => {
            // SAFETY: the value is one number, and is copied at once.
            let Some(&converter) = (unsafe { CONVERTERS.get(goroutine) }).filter(|_| frame.word(4) != 0) else {
                return 0;
            };
            // webhookConverter{clientManager [7]word; restClient *RESTClient; name string}
            let [client, address, length] = words(converter + 56);
            // RESTClient{base *URL} and URL{Scheme, Opaque string; User *Userinfo; Host string}
            (texts[0], texts[1]) = (GoBytes { address, length }, GoBytes::at(word(client) + 40));
        }
        CONVERSION_FAILED => header.numbers[0] = frame.word(3),
        STATUS_ERROR => header.numbers[0] = frame.word(0),
        _ => {}
    }
    // The agent is woken for failures, and otherwise reads the buffer with its next sample.
    let is_urgent =
        matches!(function, CALL_ERROR | OBSERVE_FAIL_OPEN | CONVERSION_FAILED | URL_ERROR | CERTIFICATE_ERROR)
            || CALLS.query(BPF_RB_AVAIL_DATA.into()) > u64::from(CALL_RING_BYTES / 4);
    let flags = if is_urgent { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };
    if texts.iter().all(|text| text.length <= SHORT_TEXT as u64) {
        send::<SHORT_TEXT>(header, &texts, flags.into());
    } else {
        send::<LONG_TEXT>(header, &texts, flags.into());
    }
    0
}

/// ValidatingWebhook and MutatingWebhook begin alike.
#[inline(always)]
fn admission_call(webhook: u64, header: &mut CallHeader, texts: &mut [GoBytes; 3]) {
    let [name, length, url, service, _, _, _, _, _, _, policy, _, _, _, _, timeout] = words(webhook);
    texts[0] = GoBytes { address: name, length };
    (header.numbers[0], header.numbers[2]) = (word(timeout) & 0xffff_ffff, word(policy + 8));
    if service == 0 {
        texts[1] = GoBytes::at(url);
    } else {
        let [namespace, namespace_length, name, length, _, port] = words(service);
        (texts[1], texts[2]) =
            (GoBytes { address: namespace, length: namespace_length }, GoBytes { address: name, length });
        header.numbers[1] = word(port) & 0xffff_ffff;
    }
}

/// The errors of `fmt.Errorf` and `errors.New` begin with their whole message.
#[inline(always)]
fn message(error: u64, header: &mut CallHeader, texts: &mut [GoBytes; 3]) {
    let (text, size) = (GoBytes::at(error), LONG_TEXT as u64);
    let rest = text.length.saturating_sub(size).min(size);
    (header.numbers[0], texts[1]) = (text.length, text);
    texts[2] = GoBytes { address: text.address.wrapping_add(text.length - rest), length: rest };
}

#[inline(always)]
fn send<const SIZE: usize>(header: &CallHeader, texts: &[GoBytes; 3], flags: u64) {
    let Some(mut entry) = CALLS.reserve::<CallRecord<SIZE>>(0) else { return add(total!(calls_lost), 1) };
    let record = entry.as_mut_ptr();
    // SAFETY: the record is reserved for us. Each read is no longer than its text's array, and the
    // agent looks at no more of an array than its length says.
    unsafe {
        (*record).header = *header;
        for (index, text) in texts.iter().enumerate() {
            // The volatile read keeps the bound in the register that the verifier checks.
            let length = volatile(&text.length).min(SIZE as u64);
            let to = (&raw mut (*record).texts[index]).cast();
            if length != 0 && generated::bpf_probe_read_user(to, length as u32, text.address as *const _) == 0 {
                (*record).header.lengths[index] = length as u16;
            }
        }
    }
    entry.submit(flags);
}
