//! From the BPF programs' records to the model.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use hookwatch_common::{RawDropped, RawEndpoint, RawReport, RawTcp, kind, state};

use crate::model::{Closer, Direction, Dropped, Flow, FlowKey, Layer, Moment, Netns, Phase, Pid, Tcp};

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "nearly every report is a flow, and none is stored")]
pub enum Report {
    Flow(Flow),
    /// A process with a watched name that the BPF programs have not been told of.
    NewProcess {
        pid: Pid,
        name: String,
        netns: Netns,
        /// Whether they follow it for its name alone.
        is_followed: bool,
    },
    /// A watched process is in another cgroup now.
    Moved(Pid),
    /// A watched process closed a socket whose `connect()`, if there was one, no cgroup hook saw.
    UnusedSocket(Pid),
}

pub struct Decoder {
    pub jiffy: Duration,
    pub drop_reasons: HashMap<u16, Arc<str>>,
}

pub fn address(endpoint: RawEndpoint) -> SocketAddr {
    let ip = Ipv6Addr::from(bytemuck::cast::<_, [u8; 16]>(endpoint.address));
    SocketAddr::new(ip.to_canonical(), u16::from_be(endpoint.port))
}

pub fn endpoint(ip: IpAddr, port: u16) -> RawEndpoint {
    let ip = match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    RawEndpoint::v6(bytemuck::cast(ip.octets()), port.to_be())
}

fn known(endpoint: RawEndpoint) -> Option<SocketAddr> {
    Some(address(endpoint)).filter(|address| address.port() != 0)
}

fn moment(nanoseconds: u64) -> Option<Moment> {
    (nanoseconds != 0).then(|| Moment(Duration::from_nanos(nanoseconds)))
}

fn errno(number: u16) -> Option<i32> {
    (number != 0).then_some(number.into())
}

impl Decoder {
    pub fn decode(&self, bytes: &[u8]) -> Option<Report> {
        let (head, rest) = bytes.split_at_checked(size_of::<RawReport>())?;
        let report: RawReport = bytemuck::pod_read_unaligned(head);
        let (pid, netns) = (Pid(report.pid), Netns(report.netns));
        let tcp = || Some(self.tcp(bytemuck::try_pod_read_unaligned(rest).ok()?, report.retransmits));
        let local = known(report.local);
        let phase = match (report.kind, report.state) {
            (kind::MOVED, _) => return Some(Report::Moved(pid)),
            (kind::UNUSED_SOCKET, _) => return Some(Report::UnusedSocket(pid)),
            (kind::NEW_PROCESS | kind::CANDIDATE, _) => {
                let name = bytemuck::bytes_of(&report.asked.address).split(|byte| *byte == 0).next()?;
                let (name, is_followed) = (String::from_utf8_lossy(name).into(), report.kind == kind::NEW_PROCESS);
                return Some(Report::NewProcess { pid, name, netns, is_followed });
            }
            (kind::CLOSE_PENDING, _) => Phase::ClosePending,
            (kind::CLOSE_ACKNOWLEDGED, _) => Phase::CloseAcknowledged,
            (kind::SAMPLE, state::ESTABLISHED) => Phase::Open(tcp()?),
            (kind::SAMPLE, state::SYN_SENT) => {
                Phase::SynSent { icmp: errno(report.soft_error), retransmits: report.retransmits }
            }
            (kind::SAMPLE, _) => Phase::Dialling,
            // The kernel enters SYN-SENT before it picks a port.
            (kind::NOT_CONNECTED, _) if local.is_none() => Phase::NoPort,
            // An ICMP error that comes while `connect()` holds the socket is only noted.
            (kind::NOT_CONNECTED, _) if report.transmitted != 0 => {
                match errno(report.error).or(errno(report.soft_error)) {
                    Some(libc::ECONNREFUSED) if report.heard != 0 => Phase::Refused,
                    None if report.state == state::CLOSE && report.heard != 0 => Phase::Refused,
                    None if report.state == state::CLOSE => Phase::ErrorRead,
                    error => Phase::NotConnected { error },
                }
            }
            (kind::NEVER_SENT | kind::NOT_CONNECTED, _) => Phase::NeverSent,
            (kind::CLOSED | kind::FOUND_CLOSED, new_state) => {
                let tcp = tcp()?;
                let by = match errno(report.error) {
                    _ if new_state == state::CLOSE_WAIT => Closer::PeerFin,
                    Some(libc::ECONNRESET | libc::EPIPE) => Closer::PeerReset,
                    Some(_) => Closer::Timeout,
                    // The process has read the error, and so cleared it.
                    None if report.kind == kind::FOUND_CLOSED => {
                        if tcp.retransmits >= 8 || tcp.probes >= 3 {
                            Closer::Timeout
                        } else {
                            Closer::PeerReset
                        }
                    }
                    None if report.exiting != 0 => Closer::Exit,
                    None => Closer::Process,
                };
                Phase::Closed { tcp, by }
            }
            _ => return None,
        };
        let asked = address(report.asked);
        // A failed `connect()` clears the socket's destination port.
        let peer = known(report.peer).unwrap_or(asked);
        Some(Report::Flow(Flow {
            key: FlowKey(report.id),
            at: moment(report.now)?,
            started: moment(report.started),
            pid,
            netns,
            asked,
            peer,
            local,
            sent_to: known(report.backend),
            mark: report.mark,
            dropped: self.dropped(report.dropped),
            phase,
        }))
    }

    pub fn dropped(&self, raw: RawDropped) -> Option<Dropped> {
        Some(Dropped {
            at: moment(raw.at)?,
            direction: if raw.inbound == 0 { Direction::Outbound } else { Direction::Inbound },
            reason: self.drop_reasons.get(&raw.reason).filter(|name| &***name != "NOT_DROPPED_YET").cloned(),
            remote: known(raw.remote),
            mark: raw.mark,
            layer: if raw.outer == 0 { Layer::Inner } else { Layer::Outer },
        })
    }

    fn tcp(&self, tcp: RawTcp, retransmits: u8) -> Tcp {
        Tcp {
            acked: tcp.bytes_acked,
            received: tcp.bytes_received,
            in_flight: tcp.in_flight,
            unsent: tcp.unsent,
            segments_out: tcp.segments_out,
            segments_in: tcp.segments_in,
            send_age: self.jiffy * tcp.send_age,
            receive_age: self.jiffy * tcp.receive_age,
            ack_age: self.jiffy * tcp.ack_age,
            busy_age: self.jiffy * tcp.busy_age,
            window: tcp.window,
            mss: tcp.mss,
            path_mtu: tcp.path_mtu,
            rtt: Duration::from_micros(tcp.rtt_us.into()),
            sacked: tcp.sacked,
            missing: tcp.missing,
            beyond: tcp.beyond,
            repairs: tcp.repairs,
            retransmits,
            probes: tcp.probes,
            spoke_last: tcp.spoke_last != 0,
        }
    }
}
