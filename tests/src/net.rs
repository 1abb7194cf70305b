//! Three namespaces in a row, dual-stack, with no Kubernetes yet.

use std::{
    io::{Read, Write},
    net::{IpAddr, SocketAddr, TcpListener},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use crate::{
    cgroup::Cgroup,
    counts::ApiserverCounts,
    netns::{Netns, has_ipv6},
};

pub const SERVICE_RANGES: &str = "10.96.0.0/16,fd00:96::/112";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn pick<T>(self, v4: T, v6: T) -> T {
        if self == Self::V4 { v4 } else { v6 }
    }

    /// The `ip` command.
    pub fn ip(self) -> &'static str {
        self.pick("ip -4", "ip -6")
    }

    /// nftables' word for it.
    pub fn nft(self) -> &'static str {
        self.pick("ip", "ip6")
    }

    pub fn host(self) -> &'static str {
        self.pick("192.0.2.1", "2001:db8:1::1")
    }

    pub fn host_with_prefix(self) -> &'static str {
        self.pick("192.0.2.1/24", "2001:db8:1::1/64")
    }

    pub fn gateway(self) -> &'static str {
        self.pick("192.0.2.254", "2001:db8:1::fe")
    }

    pub fn service_range(self) -> &'static str {
        self.pick("10.96.0.0/16", "fd00:96::/112")
    }

    pub fn pod_range(self) -> &'static str {
        self.pick("10.244.0.0/16", "fd00:244::/32")
    }

    pub fn cluster_ip(self, number: u16) -> SocketAddr {
        let ip =
            self.pick(format!("10.96.{}.{}", 7 + number / 256, number % 256), format!("fd00:96::{:x}", 0x700 + number));
        SocketAddr::new(ip.parse().unwrap(), 443)
    }

    /// The pod namespace holds numbers 10 and 11.
    pub fn pod(self, number: u8) -> IpAddr {
        self.pick(format!("10.244.1.{number}"), format!("fd00:244:1::{number}")).parse().unwrap()
    }
}

pub struct Net {
    pub host: Netns,
    pub router: Netns,
    pub pod: Netns,
    pub cgroup: Cgroup,
    /// What follows the names of its Kubernetes programs: nothing, or `-oldest`.
    pub release: &'static str,
    /// The name that its apiserver's process gets.
    pub apiserver_name: &'static str,
    pub counts: ApiserverCounts,
    folder: tempfile::TempDir,
}

impl Net {
    pub fn create() -> Self {
        crate::turns::await_turn();
        let folder = tempfile::Builder::new().prefix("hookwatch-lab-").tempdir().unwrap();
        // Some scenarios run a program as another user.
        std::fs::set_permissions(folder.path(), std::fs::Permissions::from_mode(0o755)).unwrap();
        let net = Self {
            host: Netns::create(),
            router: Netns::create(),
            pod: Netns::create(),
            cgroup: Cgroup::create(),
            release: "",
            apiserver_name: "kube-apiserver",
            counts: ApiserverCounts::default(),
            folder,
        };
        // One segment to a packet, as on a real wire.
        let wire = "gso_max_segs 1";
        let (host, pod) = (net.host.path(), net.pod.path());
        net.router.sh(&format!(
            "ip link add host {wire} type veth peer name eth0 {wire} netns {host}
             ip link add pod {wire} type veth peer name eth0 {wire} netns {pod}
             ip link set host up; ip link set pod up"
        ));
        net.pod.sh("ip link set eth0 up");
        net.router.sysctl("ipv4/ip_forward", "1");
        net.router.sysctl("ipv4/icmp_ratelimit", "0");
        if has_ipv6() {
            net.router.sysctl("ipv6/conf/all/forwarding", "1");
            net.router.sysctl("ipv6/icmp/ratelimit", "0");
        }
        for family in families() {
            let (ip, length, services) = (family.ip(), family.pick(24, 64), family.service_range());
            let (gateway, inner) = (family.gateway(), family.pod(1));
            net.router.sh(&format!("{ip} addr add {gateway}/{length} dev host; {ip} addr add {inner}/{length} dev pod; {ip} route add blackhole {services}"));
            let (first, second) = (family.pod(10), family.pod(11));
            net.pod.sh(&format!("{ip} addr add {first}/{length} dev eth0; {ip} addr add {second}/{length} dev eth0; {ip} route add default via {inner}"));
        }
        net.restore_host();
        net
    }

    /// Gives the control plane its link, addresses and default routes, and waits until they work.
    pub fn restore_host(&self) {
        self.router.sh("ip link set host up");
        self.host.sh("ip link set eth0 up");
        for family in families() {
            let (ip, address, gateway) = (family.ip(), family.host_with_prefix(), family.gateway());
            self.router.sh(&format!("{ip} addr replace {gateway}/{} dev host", family.pick(24, 64)));
            self.host.sh(&format!("{ip} addr replace {address} dev eth0; {ip} route replace default via {gateway}"));
            for pod in [10, 11] {
                let closed = SocketAddr::new(family.pod(pod), 1);
                let dial = || std::net::TcpStream::connect_timeout(&closed, std::time::Duration::from_millis(100));
                crate::until("the pod to answer", || {
                    self.host.enter(dial).is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
                });
            }
        }
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.folder().join(name);
        std::fs::write(&path, content).unwrap();
        path
    }

    /// A path in the lab's folder that nothing uses yet.
    pub fn fresh(&self, name: &str) -> PathBuf {
        self.folder().join(format!("{name}-{:x}", fastrand::u32(..)))
    }

    /// Translates a ClusterIP on the control plane, as kube-proxy would.
    pub fn translate(&self, family: Family, from: SocketAddr, to: SocketAddr) {
        let (nft, ip) = (family.nft(), from.ip());
        self.host.sh(&format!("nft 'add table {nft} services; add chain {nft} services out {{ type nat hook output priority -100; }}; insert rule {nft} services out {nft} daddr {ip} tcp dport 443 dnat to {to}'"));
    }

    /// A ClusterIP with a plain TCP server behind it. Returns both addresses.
    pub fn service(&self, family: Family, number: u16) -> (SocketAddr, SocketAddr) {
        let (cluster_ip, backend) = (family.cluster_ip(number), SocketAddr::new(family.pod(10), 8000 + number));
        self.translate(family, cluster_ip, backend);
        serve(&self.pod, backend);
        (cluster_ip, backend)
    }
}

fn families() -> impl Iterator<Item = Family> {
    Family::BOTH.into_iter().filter(|family| *family == Family::V4 || has_ipv6())
}

/// Answers whatever ends in a line feed with 200 bytes, and the rest with silence.
pub fn serve(netns: &Netns, address: SocketAddr) {
    let listener = netns.enter(|| TcpListener::bind(address).unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            std::thread::spawn(move || {
                let mut buffer = [0; 8192];
                while let Ok(length @ 1..) = stream.read(&mut buffer) {
                    if buffer[length - 1] == b'\n' && stream.write_all(&[b'x'; 200]).is_err() {
                        break;
                    }
                }
            });
        }
    });
}

/// Adds a filter rule at a netfilter hook.
pub fn filter(netns: &Netns, hook: &str, rule: &str) {
    netns.sh(&format!("nft 'add table inet fault; add chain inet fault {hook} {{ type filter hook {hook} priority 10; }}; add rule inet fault {hook} {rule}'"));
}

pub fn unfilter(netns: &Netns) {
    netns.sh("nft 'add table inet fault; delete table inet fault'");
}
