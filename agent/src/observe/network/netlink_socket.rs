//! A netlink socket for requests that the kernel answers before `send` returns.

use std::io;

use rtnetlink::{
    packet_core::{
        NLM_F_REQUEST, NetlinkBuffer, NetlinkDeserializable, NetlinkHeader, NetlinkMessage, NetlinkPayload,
        NetlinkSerializable,
    },
    sys::{Socket, SocketAddr},
};

pub struct NetlinkSocket(pub Socket);

impl NetlinkSocket {
    pub fn open(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.connect(&SocketAddr::new(0, 0))?;
        socket.set_non_blocking(true)?;
        Ok(Self(socket))
    }

    /// Sends messages, each with its flags, in one datagram.
    pub fn send<M: NetlinkSerializable>(&self, messages: impl IntoIterator<Item = (M, u16)>) -> io::Result<()> {
        let mut bytes = Vec::new();
        for (message, flags) in messages {
            let mut message = NetlinkMessage::new(NetlinkHeader::default(), NetlinkPayload::InnerMessage(message));
            message.header.flags = NLM_F_REQUEST | flags;
            message.finalize();
            let start = bytes.len();
            bytes.resize(start + message.buffer_len().next_multiple_of(4), 0);
            message.serialize(&mut bytes[start..]);
        }
        self.0.send(&bytes, 0).map(drop)
    }

    /// All that is waiting, or the first error among it. What the library cannot decode is left out.
    pub fn receive<M: NetlinkDeserializable>(&self) -> io::Result<Vec<M>> {
        let (mut messages, mut error) = (Vec::new(), None);
        loop {
            let bytes = match self.0.recv_from_full() {
                Ok((bytes, _)) => bytes,
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => continue,
                Err(_) => return error.map_or(Ok(messages), Err),
            };
            let mut rest = &bytes[..];
            while let Ok(length) = NetlinkBuffer::new_checked(rest).map(|buffer| buffer.length() as usize) {
                match NetlinkMessage::<M>::deserialize(&rest[..length]).map(|message| message.payload) {
                    Ok(NetlinkPayload::InnerMessage(message)) => messages.push(message),
                    Ok(NetlinkPayload::Error(refusal)) if refusal.code.is_some() => {
                        error = error.or(Some(refusal.to_io()))
                    }
                    _ => {}
                }
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }

    pub fn ask<M: NetlinkSerializable + NetlinkDeserializable>(&self, request: M, flags: u16) -> io::Result<Vec<M>> {
        self.send([(request, flags)])?;
        self.receive()
    }
}
