//! From one of Go's HTTP connections to its socket and its server's certificate.
//!
//! The offsets are those of Go 1.21 to 1.27. Each connection's type is checked before it is read, so
//! another layout gives no socket, and never a wrong one.

use core::mem::MaybeUninit;

use aya_ebpf::{macros::map, maps::LruHashMap};
use hookwatch_common::{
    CallHeader, Field, RawEndpoint, RawSocket,
    function::{HANDSHAKE, SEND_HTTP2},
    go_type::*,
};

use super::{ring, type_of};
use crate::{
    flows::FlowEntry,
    go::{GoBytes, GoFrame, word, words},
    kernel::{AF_INET, Pointer, zeroed},
};

/// Where the `net.Conn` lies in `persistConn` and in HTTP/2's `ClientConn`. The TLS state follows it in both.
const HTTP1_CONNECTION: u64 = 80;
const HTTP2_CONNECTION: u64 = 8;
/// TLS to the server, a wrapper for rotating certificates, and TLS to a proxy.
const MOST_WRAPPERS: usize = 3;
/// Go may give a closed connection's memory to another, so what was read is trusted for only so long.
const CERTIFICATE_EVERY_NS: u64 = 60_000_000_000;

/// When each TLS state's certificate was last sent.
#[map]
static CERTIFIED: LruHashMap<[u64; 2], u64> = LruHashMap::with_max_entries(1024, 0);

/// netFD{pfd poll.FD{fdmu [2]word; Sysfd int}}
#[inline(always)]
fn tcp_socket(net_fd: u64) -> Option<Pointer> {
    let (descriptor, table) = (word(net_fd + 16), Pointer::current_task().descriptors());
    if descriptor >= table.read::<u32>(Field::TableSize).into() {
        return None;
    }
    table.file(descriptor).socket().filter(|socket| socket.is_tcp())
}

/// For `(*netFD).connect(ctx Context, local, remote Sockaddr)`.
#[inline(always)]
pub fn connecting(frame: GoFrame, header: &CallHeader) {
    let Some(socket) = tcp_socket(frame.word(0)) else { return };
    // SockaddrInet4{Port int; Addr [4]byte} and SockaddrInet6{Port int; ZoneId uint32; Addr [16]byte}
    let [port, first, second, third] = words(frame.word(6));
    let port = (port as u16).to_be();
    let mut place = MaybeUninit::<RawSocket>::uninit();
    let record = zeroed(&mut place);
    record.flow = FlowEntry::id_of(socket, 0);
    record.asked = if socket.read::<u16>(Field::Family) == AF_INET {
        RawEndpoint::v4(first as u32, port)
    } else {
        RawEndpoint::v6([(first >> 32) as u32, second as u32, (second >> 32) as u32, third as u32], port)
    };
    ring::send_socket(header, record);
}

/// Reports the connection on which a handshake or a request is about to be sent. Returns its server's
/// certificate, if that is due.
///
/// It has a frame of its own, because the caller's must leave room on the stack for counting a call.
#[inline(never)]
pub fn report(http_connection: u64, header: &mut CallHeader) -> Option<GoBytes> {
    let offset = if header.function == SEND_HTTP2 { HTTP2_CONNECTION } else { HTTP1_CONNECTION };
    let [method_table, mut connection, tls_state] = words(http_connection + offset);
    let mut kind = type_of(header.pid, method_table);
    let is_before_tls = header.function == HANDSHAKE;
    if is_before_tls {
        header.numbers[0] = connection;
    }
    for depth in 0..MOST_WRAPPERS {
        let inner_at = match kind {
            CONNECTION_WRAPPER => 0,
            ROTATED_CONNECTION => 8,
            _ => break,
        };
        let [method_table, inner] = words(connection + inner_at);
        (kind, connection) = (type_of(header.pid, method_table), inner);
        if depth == 0 && !is_before_tls {
            header.numbers[0] = inner;
        }
    }
    let mut place = MaybeUninit::<RawSocket>::uninit();
    let record = zeroed(&mut place);
    // TCPConn{fd *netFD}
    if kind == TCP_CONNECTION
        && let Some(socket) = tcp_socket(word(connection))
    {
        (record.peer, record.local) = (socket.peer(), socket.local());
        record.asked = record.peer;
        if let Some(flow) = FlowEntry::find(socket) {
            (record.flow, record.asked) = (flow.id(), flow.asked);
        }
        if header.numbers[0] == 0 {
            header.numbers[0] = connection;
        }
    }
    ring::send_socket(header, record);
    if is_before_tls || tls_state == 0 || header.numbers[0] == 0 { None } else { due_certificate(tls_state, header) }
}

#[inline(always)]
fn due_certificate(tls_state: u64, header: &CallHeader) -> Option<GoBytes> {
    let key = [header.pid.into(), tls_state];
    // SAFETY: the value is one number, and is copied at once.
    if unsafe { CERTIFIED.get(key) }.is_some_and(|sent| header.now.wrapping_sub(*sent) < CERTIFICATE_EVERY_NS) {
        return None;
    }
    let _ = CERTIFIED.insert(key, header.now, 0);
    // ConnectionState{… PeerCertificates []*Certificate} and Certificate{Raw []byte}
    Some(GoBytes::at(word(word(tls_state + 48))))
}
