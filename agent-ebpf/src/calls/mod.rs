//! The call probe: one uprobe program for all the apiserver's functions that are watched. It only
//! copies their arguments, and the agent's `observe/calls` makes calls of the records.
//!
//! Old kernels allow 512 bytes of stack for the program and any chain of functions that it calls. So a function with
//! large locals is never inlined, and only the program itself calls it.

mod connection;
mod errors;
mod ring;
mod tally;

use aya_ebpf::{
    macros::{map, uprobe},
    maps::{HashMap, LruHashMap},
    programs::ProbeContext,
};
use hookwatch_common::{
    CallHeader, CodeAddress, DRY_RUNS_OF_A_TEST, LONG_TEXT, MAX_PROBED, SHORT_TEXT, function::*, go_type,
};

use self::ring::{Fill, Texts};
use crate::{
    go::{GoBytes, GoFrame, word, words},
    kernel::{now, zeroed},
    process::current_pid,
};

#[map]
static FUNCTIONS: HashMap<CodeAddress, u8> = HashMap::with_max_entries(MAX_PROBED, 0);
/// The converter or audit backend that each goroutine last entered. Its call begins in another function.
#[map]
static RECEIVERS: LruHashMap<[u64; 2], u64> = LruHashMap::with_max_entries(1024, 0);

const SERVICE_UNAVAILABLE: u64 = 503;

#[uprobe]
pub fn call(ctx: ProbeContext) -> u32 {
    let (frame, Some(pid)) = (GoFrame::of(&ctx), current_pid()) else { return 0 };
    let Some(function) = known_at(pid, frame.instruction()) else { return 0 };
    let (mut place, mut texts) = (core::mem::MaybeUninit::<CallHeader>::uninit(), [GoBytes::NONE; 3]);
    let header = zeroed(&mut place);
    (header.now, header.goroutine, header.pid, header.function) = (now(), frame.goroutine(), pid, function);
    let goroutine = [pid.into(), header.goroutine];
    // The agent is woken for failures, and otherwise reads the buffer with its next sample.
    let mut is_urgent =
        matches!(function, CALL_ERROR | OBSERVE_FAIL_OPEN | CONVERSION_FAILED | PROXY_FAILED | PROXY_REFUSED);

    // Each method's first word is its receiver, and a context takes the next two.
    match function {
        CALL_VALIDATING | CALL_MUTATING => {
            admission_call(frame.word::<3>(), header, &mut texts);
            header.is_a_test = is_a_test(frame.word::<5>());
        }
        OBSERVE_END => {
            texts[0] = GoBytes { address: frame.word::<3>(), length: frame.word::<4>() };
            header.numbers = [frame.word::<5>(), frame.word::<11>(), frame.word::<6>() & 0xff];
            header.step_length = frame.word::<10>() as u8;
        }
        OBSERVE_REJECTION => header.numbers[0] = frame.word::<10>(),
        OBSERVE_FAIL_OPEN => {
            (texts[0], header.step_length) =
                (GoBytes { address: frame.word::<3>(), length: frame.word::<4>() }, frame.word::<6>() as u8)
        }
        // ErrCallingWebhook{WebhookName string; Reason error}, where the error begins with its message.
        CALL_ERROR => message(GoBytes::at(word(frame.word::<0>() + 24)), header, &mut texts),
        CONVERT | AUDIT_EVENTS => {
            let _ = RECEIVERS.insert(goroutine, frame.word::<0>(), 0);
            return 0;
        }
        // The second argument is the slice of objects that need converting. Most conversions have none.
        CALL_CONVERSION => {
            let Some(converter) = receiver(goroutine).filter(|_| frame.word::<4>() != 0) else { return 0 };
            // webhookConverter{clientManager [7]word; restClient *RESTClient; name string}
            let [client, address, length] = words(converter + 56);
            (texts[0], texts[1]) = (GoBytes { address, length }, host_of(client));
        }
        CONVERSION_FAILED => header.numbers[0] = frame.word::<3>(),
        STATUS_ERROR => header.numbers[0] = frame.word::<0>(),
        URL_ERROR | ATTEMPT_ENDED => {
            let first = frame.word::<0>();
            let (kind, error) = match function {
                URL_ERROR => (go_type::URL_ERROR, first),
                _ => (type_of(pid, first), frame.word::<1>()),
            };
            is_urgent = kind != go_type::NIL;
            errors::describe(kind, error, header, &mut texts);
        }

        CALL_AGGREGATED => request(frame.word::<1>(), &mut texts),
        // proxyError(w ResponseWriter, req *Request, error string, code int)
        PROXY_REFUSED => {
            request(frame.word::<2>(), &mut texts);
            header.numbers[0] = frame.word::<5>();
        }
        // modifyResponse(w ResponseWriter, res *Response) and Response{Status string; StatusCode int}
        PROXY_ANSWERED => {
            header.numbers[0] = word(frame.word::<3>() + 16);
            is_urgent = header.numbers[0] >= 500;
        }
        // http.Error(w ResponseWriter, error string, code int)
        PROXY_FAILED if frame.word::<4>() == SERVICE_UNAVAILABLE => {
            message(GoBytes { address: frame.word::<2>(), length: frame.word::<3>() }, header, &mut texts)
        }
        PROXY_FAILED => return 0,

        // The receiver holds a `*RESTClient` in an interface.
        CALL_AUTHENTICATION | CALL_AUTHORIZATION => texts[1] = host_of(word(frame.word::<0>() + 8)),
        // backend{w *GenericWebhook} and GenericWebhook{RestClient *RESTClient}
        CALL_AUDIT => texts[1] = host_of(word(word(receiver(goroutine).unwrap_or(0)))),

        DIAL_QUEUED | DIAL_BEGAN => header.numbers[0] = frame.word::<1>(),
        TUNNEL_ASKED => texts[1] = GoBytes { address: frame.word::<3>(), length: frame.word::<4>() },

        CONNECT => {
            connection::connecting(frame, header);
            return 0;
        }
        HANDSHAKE | SEND_HTTP1 | SEND_HTTP2 => {
            // Certificate{Raw []byte}
            let certificate = match connection::report(frame.word::<0>(), header) {
                0 => return 0,
                address => GoBytes::at(address),
            };
            header.function = CERTIFICATE;
            texts = [0, 1, 2].map(|part| certificate.part(part, LONG_TEXT));
        }
        _ => {}
    }
    let (ends_a_call, fill) = (matches!(function, OBSERVE_REJECTION | OBSERVE_END | OBSERVE_FAIL_OPEN), Fill::now());
    let is_left_out = if ends_a_call { tally::takes(header, &texts[0], fill) } else { fill.is_crowded() };
    if is_left_out {
        if matches!(function, CALL_VALIDATING | CALL_MUTATING) {
            tally::call_started(header);
        }
        ring::count_a_loss();
    } else {
        ring::send_texts(header, &texts, is_urgent || fill.is_high());
    }
    0
}

#[inline(always)]
fn known_at(pid: u32, address: u64) -> Option<u8> {
    // SAFETY: the value is one byte, and is copied at once.
    unsafe { FUNCTIONS.get(CodeAddress { pid: pid.into(), address }) }.copied()
}

/// The type of an interface's value, from the interface's first word. That leads to a table whose
/// methods follow three other words.
#[inline(always)]
fn type_of(pid: u32, method_table: u64) -> u8 {
    if method_table == 0 { go_type::NIL } else { known_at(pid, word(method_table + 24)).unwrap_or(go_type::UNKNOWN) }
}

#[inline(always)]
fn receiver(goroutine: [u64; 2]) -> Option<u64> {
    // SAFETY: the value is one number, and is copied at once.
    unsafe { RECEIVERS.get(goroutine) }.copied()
}

/// RESTClient{base *URL} and URL{Scheme, Opaque string; User *Userinfo; Host string}
#[inline(always)]
fn host_of(rest_client: u64) -> GoBytes {
    GoBytes::at(word(rest_client) + 40)
}

/// Request{Method string; URL *URL}, where the URL's path follows its host. Only the path's start names the API.
#[inline(always)]
fn request(request: u64, texts: &mut Texts) {
    let [host, host_length, address, length] = words(word(request + 16) + 40);
    let path = GoBytes { address, length };
    *texts = [path.part(0, SHORT_TEXT), GoBytes { address: host, length: host_length }, path.part(1, SHORT_TEXT)];
}

/// ValidatingWebhook and MutatingWebhook begin alike.
#[inline(never)]
fn admission_call(webhook: u64, header: &mut CallHeader, texts: &mut Texts) {
    let [name, length, url, service, _, _, _, _, _, _, policy, _, _, _, _, timeout] = words(webhook);
    texts[0] = GoBytes { address: name, length };
    (header.numbers[0], header.numbers[2]) = (word(timeout) & 0xffff_ffff, word(policy + 8));
    if service == 0 {
        texts[1] = GoBytes::at(url);
    } else {
        let [namespace, namespace_length, name, length, _, port] = words(service);
        texts[1] = GoBytes { address: namespace, length: namespace_length };
        texts[2] = GoBytes { address: name, length };
        header.numbers[1] = word(port) & 0xffff_ffff;
    }
}

/// VersionedAttributes begins with an interface that holds attributesRecord{…[20]word; options Object; dryRun bool}.
///
/// The length of the list `DryRun` is the sixth word of the options of a create or an update, and the tenth of a delete's.
/// In the other kind, each of those words is a pointer.
#[inline(always)]
fn is_a_test(attributes: u64) -> u32 {
    let [options, is_a_dry_run] = words(word(attributes + 8) + 168);
    let has_the_mark = |offset: u64| word(options + offset) == DRY_RUNS_OF_A_TEST;
    u32::from(is_a_dry_run & 0xff == 1 && (has_the_mark(40) || has_the_mark(72)))
}

/// Keeps a long message's start and its end.
#[inline(always)]
fn message(text: GoBytes, header: &mut CallHeader, texts: &mut Texts) {
    let size = LONG_TEXT as u64;
    let rest = text.length.saturating_sub(size).min(size);
    (header.numbers[0], texts[1]) = (text.length, text);
    texts[2] = GoBytes { address: text.address.wrapping_add(text.length - rest), length: rest };
}
