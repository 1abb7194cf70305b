//! Requests and notifications over one netlink socket.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
};

use netlink_packet_core::{
    NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkHeader, NetlinkMessage, NetlinkPayload,
    NetlinkSerializable,
};
use netlink_sys::Socket;

const HEADER: usize = 16;

/// A message, still undecoded, so that one which this build cannot decode spoils no other.
pub struct Message<'a> {
    pub header: NetlinkHeader,
    pub payload: &'a [u8],
}

pub struct Channel {
    socket: Socket,
    sequence: u32,
    buffer: Vec<u8>,
}

impl Channel {
    pub fn open(protocol: isize, groups: &[u32]) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        // The kernel answers before the request's own call returns, so no read need wait.
        socket.set_non_blocking(true)?;
        groups.iter().try_for_each(|group| socket.add_membership(*group))?;
        Ok(Self { socket, sequence: 0, buffer: Vec::with_capacity(32 * 1024) })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// Asks for one object.
    pub fn get<T>(
        &mut self,
        request: impl NetlinkSerializable,
        mut decode: impl FnMut(Message) -> Option<T>,
    ) -> io::Result<T> {
        self.send(request, 0)?;
        loop {
            let (sequence, mut answer) = (self.sequence, None);
            self.receive(|message| {
                if message.header.sequence_number == sequence {
                    answer = Some(
                        error_in(&message)
                            .map_or_else(|| decode(message).ok_or(io::ErrorKind::InvalidData.into()), Err),
                    );
                }
            })?;
            if let Some(answer) = answer {
                return answer;
            }
        }
    }

    /// Asks for all objects of a kind.
    pub fn dump<T>(
        &mut self,
        request: impl NetlinkSerializable,
        mut decode: impl FnMut(Message) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        self.send(request, NLM_F_DUMP)?;
        let (sequence, mut all, mut end) = (self.sequence, Vec::new(), None);
        while end.is_none() {
            self.receive(|message| match message.header.message_type {
                _ if message.header.sequence_number != sequence => {}
                NLMSG_DONE | NLMSG_ERROR => end = Some(error_in(&message)),
                _ => all.extend(decode(message)),
            })?;
        }
        end.flatten().map_or(Ok(all), Err)
    }

    fn send(&mut self, request: impl NetlinkSerializable, flags: u16) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut message = NetlinkMessage::new(NetlinkHeader::default(), NetlinkPayload::InnerMessage(request));
        (message.header.flags, message.header.sequence_number) = (NLM_F_REQUEST | flags, self.sequence);
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        self.socket.send(&bytes, 0).map(drop)
    }

    /// Reads one datagram, which may hold several messages.
    pub fn receive(&mut self, each: impl FnMut(Message)) -> io::Result<()> {
        self.buffer.clear();
        self.socket.recv(&mut self.buffer, 0)?;
        split(&self.buffer).for_each(each);
        Ok(())
    }
}

pub fn split(mut bytes: &[u8]) -> impl Iterator<Item = Message<'_>> {
    std::iter::from_fn(move || {
        let [length, kind, sequence, _]: [u32; 4] = bytemuck::pod_read_unaligned(bytes.get(..HEADER)?);
        let payload = bytes.get(HEADER..length as usize)?;
        bytes = bytes.get((length as usize).next_multiple_of(4)..).unwrap_or_default();
        let mut header = NetlinkHeader::default();
        (header.length, header.message_type, header.sequence_number) = (length, kind as u16, sequence);
        Some(Message { header, payload })
    })
}

fn error_in(message: &Message) -> Option<io::Error> {
    let code =
        i32::from_ne_bytes(*message.payload.first_chunk().filter(|_| message.header.message_type == NLMSG_ERROR)?);
    Some(io::Error::from_raw_os_error(code.saturating_neg()))
}
