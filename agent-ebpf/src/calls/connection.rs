//! From one of Go's HTTP connections to its socket and its server's certificate.
//!
//! The offsets are those of Go 1.21 to 1.27. Each connection's type is checked before it is read, so
//! another layout gives no socket, and never a wrong one.

use core::mem::MaybeUninit;

use aya_ebpf::{macros::map, maps::LruHashMap};
use bytemuck::{Pod, Zeroable};
use hookwatch_common::{
    CallHeader, Field, FlowHead, RawEndpoint, RawSocket,
    function::{HANDSHAKE, SEND_HTTP1, SEND_HTTP2},
    go_type::*,
};

use super::{ring, type_of};
use crate::{
    flows::FlowEntry,
    go::{GoFrame, word, words},
    kernel::{AF_INET, Pointer, zeroed},
};

/// Where the `net.Conn` lies in `persistConn` and in HTTP/2's `ClientConn`. The TLS state follows it in both.
const HTTP1_CONNECTION: u64 = 80;
const HTTP2_CONNECTION: u64 = 8;
/// TLS to the server, a wrapper for rotating certificates, and TLS to a proxy.
const MOST_WRAPPERS: usize = 3;
/// Go may give a closed connection's memory to another, so what was read is trusted for only so long.
const READ_AGAIN_AFTER_NS: u64 = 60_000_000_000;

/// What was read of an HTTP connection when its certificate was last sent.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct KnownConnection {
    read_at: u64,
    /// The addresses of its `net.Conn` and its TLS state.
    parts: [u64; 2],
    beneath_tls: u64,
    socket: RawSocket,
}

/// By the process and the address of the HTTP connection.
#[map]
static CONNECTIONS: LruHashMap<[u64; 2], KnownConnection> = LruHashMap::with_max_entries(1024, 0);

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
#[inline(never)]
pub fn connecting(frame: GoFrame, header: &CallHeader) {
    let Some(socket) = tcp_socket(frame.word::<0>()) else { return };
    // SockaddrInet4{Port int; Addr [4]byte} and SockaddrInet6{Port int; ZoneId uint32; Addr [16]byte}
    let [port, first, second, third] = words(frame.word::<6>());
    let port = (port as u16).to_be();
    let mut place = MaybeUninit::<RawSocket>::uninit();
    let record = zeroed(&mut place);
    record.flow = FlowHead { socket: socket.0, entered: 0 }.id();
    record.asked = if socket.read::<u16>(Field::Family) == AF_INET {
        RawEndpoint::v4(first as u32, port)
    } else {
        RawEndpoint::v6([(first >> 32) as u32, second as u32, (second >> 32) as u32, third as u32], port)
    };
    ring::send_socket(header, record);
}

/// Reports the connection on which a handshake or a request is about to be sent. Returns the address of its server's
/// certificate if that is due, and otherwise 0.
#[inline(never)]
pub fn report(http_connection: u64, header: &mut CallHeader) -> u64 {
    let offset = if header.function == SEND_HTTP2 { HTTP2_CONNECTION } else { HTTP1_CONNECTION };
    let [method_table, connection, tls_state] = words(http_connection + offset);
    let (key, parts) = ([header.pid.into(), http_connection], [connection, tls_state]);
    let is_before_tls = header.function == HANDSHAKE;
    if is_before_tls {
        let _ = CONNECTIONS.remove(key);
    }

    // SAFETY: the map never frees its memory, and any bytes are a `Pod`.
    let known = unsafe { CONNECTIONS.get(key) }.filter(|known| {
        let is_the_same = known.parts[0] == connection && known.parts[1] == tls_state;
        is_the_same && header.now.wrapping_sub(known.read_at) < READ_AGAIN_AFTER_NS
    });
    // Finding the socket takes thirty reads. Only on HTTP/1.1 does the handshake show that an address has been reused.
    if let Some(known) = known.filter(|known| header.function == SEND_HTTP1 && known.socket.flow != 0) {
        header.numbers[0] = known.beneath_tls;
        ring::send_socket(header, &known.socket);
        return 0;
    }

    let is_known = known.is_some();
    let mut place = MaybeUninit::<KnownConnection>::uninit();
    let found = zeroed(&mut place);
    find_socket(method_table, connection, header, &mut found.socket);
    ring::send_socket(header, &found.socket);
    if is_known || is_before_tls || tls_state == 0 || header.numbers[0] == 0 {
        return 0;
    }
    (found.read_at, found.parts, found.beneath_tls) = (header.now, parts, header.numbers[0]);
    // A copy would not fit the stack.
    let found: &_ = found;
    let _ = CONNECTIONS.insert(key, found, 0);
    // ConnectionState{… PeerCertificates []*Certificate}
    word(word(tls_state + 48))
}

/// Follows a `net.Conn` through its wrappers. The header gets the address of the connection beneath TLS.
#[inline(always)]
fn find_socket(method_table: u64, mut connection: u64, header: &mut CallHeader, record: &mut RawSocket) {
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
}
