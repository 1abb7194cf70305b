//! One SYN from an ordinary socket, and what answers it.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::AsRawFd,
    time::Duration,
};

use nix::sys::socket::{ControlMessageOwned, MsgFlags, SockaddrIn, SockaddrIn6, recvmsg, setsockopt, sockopt};
use socket2::{Domain, Socket, Type};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Pending,
    /// Accepted or reset.
    Answered,
    Icmp(IpAddr),
    Failed,
}

pub struct Syn {
    socket: Socket,
    to: SocketAddr,
    pub port: u16,
    fate: Fate,
}

impl Syn {
    pub fn prepare(to: SocketAddr, source: Option<IpAddr>, mark: u32, ttl: Option<u32>) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(to), Type::STREAM.nonblocking(), None)?;
        let any = if to.is_ipv4() {
            setsockopt(&socket, sockopt::Ipv4RecvErr, &true)?;
            ttl.map(|ttl| socket.set_ttl_v4(ttl)).transpose()?;
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            setsockopt(&socket, sockopt::Ipv6RecvErr, &true)?;
            ttl.map(|ttl| socket.set_unicast_hops_v6(ttl)).transpose()?;
            Ipv6Addr::UNSPECIFIED.into()
        };
        (mark != 0).then(|| socket.set_mark(mark)).transpose()?;
        // A connection that comes about ends in a reset, and leaves nothing waiting.
        socket.set_linger(Some(Duration::ZERO))?;
        socket.bind(&SocketAddr::new(source.unwrap_or(any), 0).into())?;
        let port = socket.local_addr()?.as_socket().map_or(0, |own| own.port());
        Ok(Self { socket, to, port, fate: Fate::Pending })
    }

    pub fn send(&mut self) {
        if self.socket.connect(&self.to.into()).is_err_and(|error| error.raw_os_error() != Some(libc::EINPROGRESS)) {
            self.fate = Fate::Failed;
        }
    }

    /// Looks for an answer.
    pub fn is_pending(&mut self) -> bool {
        if self.fate == Fate::Pending {
            // An ICMP error is queued before it is set, so this order tells it from a reset.
            let error = self.socket.take_error().ok().flatten();
            self.fate = match (self.icmp_sender(), error) {
                (Some(sender), _) if sender == self.to.ip() => Fate::Answered,
                (Some(sender), _) => Fate::Icmp(sender),
                (None, Some(error)) if error.kind() == io::ErrorKind::ConnectionRefused => Fate::Answered,
                (None, Some(_)) => Fate::Failed,
                (None, None) if self.socket.peer_addr().is_ok() => Fate::Answered,
                (None, None) => Fate::Pending,
            };
        }
        self.fate == Fate::Pending
    }

    pub fn is_answered(&self) -> bool {
        self.fate == Fate::Answered
    }

    pub fn router(&self) -> Option<IpAddr> {
        if let Fate::Icmp(sender) = self.fate { Some(sender) } else { None }
    }

    fn icmp_sender(&self) -> Option<IpAddr> {
        let mut control = nix::cmsg_space!(libc::sock_extended_err, libc::sockaddr_in6);
        let message =
            recvmsg::<()>(self.socket.as_raw_fd(), &mut [], Some(&mut control), MsgFlags::MSG_ERRQUEUE).ok()?;
        message.cmsgs().ok()?.find_map(|control| match control {
            ControlMessageOwned::Ipv4RecvErr(_, sender) => Some(SockaddrIn::from(sender?).ip().into()),
            ControlMessageOwned::Ipv6RecvErr(_, sender) => Some(SockaddrIn6::from(sender?).ip().into()),
            _ => None,
        })
    }
}
