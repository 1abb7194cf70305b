//! What Linux says of one of this process's own sockets.

use std::{os::fd::AsRawFd, time::Duration};

use socket2::Socket;

use super::SocketState;
use crate::model::Tcp;

pub fn state(socket: &Socket) -> SocketState {
    let info = tcp_info(socket);
    SocketState { has_sent: info.tcpi_segs_out > 0, has_heard: info.tcpi_segs_in > 0, tcp: counters(&info) }
}

fn tcp_info(socket: &Socket) -> libc::tcp_info {
    // SAFETY: the structure holds only numbers, so zeros are a value of it.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let mut length = size_of_val(&info) as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes, and on failure none.
    unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &raw mut length)
    };
    info
}

/// As much of the BPF programs' view as `TCP_INFO` gives.
fn counters(info: &libc::tcp_info) -> Tcp {
    let (acked, mss) = (info.tcpi_bytes_acked.saturating_sub(1), info.tcpi_snd_mss.max(1));
    let in_flight = if info.tcpi_unacked == 0 {
        0
    } else {
        info.tcpi_bytes_sent.saturating_sub(info.tcpi_bytes_retrans + acked) as u32
    };
    let ack_age = Duration::from_millis(info.tcpi_last_ack_recv.into());
    Tcp {
        acked,
        received: info.tcpi_bytes_received,
        in_flight,
        unsent: info.tcpi_notsent_bytes,
        ack_age,
        // The hello is the first thing written, straight after the handshake.
        busy_age: ack_age,
        window: info.tcpi_snd_wnd,
        mss,
        path_mtu: info.tcpi_pmtu,
        sacked: if info.tcpi_sacked > 0 { (in_flight % mss).max(1) } else { 0 },
        missing: if info.tcpi_rcv_ooopack > 0 { mss } else { 0 },
        retransmits: info.tcpi_retransmits,
        ..Tcp::default()
    }
}
