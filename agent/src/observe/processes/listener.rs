//! The process that listens at an egress proxy's address.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    net::{IpAddr, SocketAddr},
};

use super::procfs;
use crate::model::Pid;

const LISTEN: &str = "0A";

/// `None` unless it is in the apiserver's network namespace, and dials the pods itself. Konnectivity's
/// server passes connections on to its agents.
pub fn proxy_at(address: SocketAddr, apiserver: Pid) -> Option<Pid> {
    listener_at(address, apiserver).filter(|pid| !is_konnectivity(*pid))
}

/// Whether calls go on through a tunnel from there. A proxy on loopback may only be restarting.
pub fn is_remote(address: SocketAddr, apiserver: Pid) -> bool {
    listener_at(address, apiserver).map_or(!address.ip().is_loopback(), is_konnectivity)
}

fn is_konnectivity(pid: Pid) -> bool {
    procfs::name_of(pid).is_ok_and(|name| name.starts_with(b"proxy-server") || name.starts_with(b"konnectivity"))
}

fn listener_at(address: SocketAddr, apiserver: Pid) -> Option<Pid> {
    let is_own = || {
        let table = if address.is_ipv4() { "fib_trie" } else { "if_inet6" };
        let text = std::fs::read_to_string(format!("/proc/{apiserver}/net/{table}")).unwrap_or_default();
        match address.ip() {
            IpAddr::V4(ip) => {
                text.split(&format!("|-- {ip}\n")).skip(1).any(|rest| rest.trim_start().starts_with("/32 host LOCAL"))
            }
            IpAddr::V6(ip) => text.contains(&format!("{:032x}", ip.to_bits())),
        }
    };
    // The kernel lists the listening sockets first.
    let listening = ["tcp", "tcp6"]
        .into_iter()
        .filter_map(|table| File::open(format!("/proc/{apiserver}/net/{table}")).ok())
        .flat_map(|file| {
            let lines = BufReader::new(file).lines().map_while(Result::ok).skip(1);
            lines
                .map(|line| Vec::from_iter(line.split_whitespace().map(String::from)))
                .take_while(|row| row.len() > 9 && row[3] == LISTEN)
        });
    let port = format!(":{:04X}", address.port());
    let sockets =
        Vec::from_iter(listening.filter(|row| row[1].ends_with(&port)).map(|row| format!("socket:[{}]", row[9])));
    if sockets.is_empty() || !(address.ip().is_loopback() || is_own()) {
        return None;
    }
    procfs::pids().find(|pid| {
        let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        descriptors
            .filter_map(|entry| entry.path().read_link().ok())
            .any(|link| sockets.iter().any(|own| link.as_os_str() == &**own))
    })
}
