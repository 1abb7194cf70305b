//! Puts the pod namespace on a node of its own, behind a tunnel. IPv4 only.

use std::net::SocketAddr;

use serde_json::{Value, json};

use crate::{
    Agent, Dialer, Event, Family, Net, Netns,
    net::{filter, unfilter},
    netns::output,
};

pub const MASTER: &str = "192.0.2.1";
pub const WORKER: &str = "198.51.100.2";
const WORKERS_GATEWAY: &str = "198.51.100.1";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overlay {
    /// As Flannel wires it.
    Vxlan,
    Geneve,
    /// As Calico wires it.
    Ipip,
    /// As wg-quick wires it.
    WireGuard,
}

/// One end of a tunnel. The node's pods are in 10.244.NUMBER.0/24.
struct End<'a> {
    netns: &'a Netns,
    address: &'static str,
    number: u8,
}

/// The master's, and the worker's.
fn ends(net: &Net) -> (End<'_>, End<'_>) {
    (End { netns: &net.host, address: MASTER, number: 0 }, End { netns: &net.pod, address: WORKER, number: 1 })
}

impl Overlay {
    pub fn device(self) -> &'static str {
        match self {
            Self::Vxlan => "flannel.1",
            Self::Geneve => "geneve0",
            Self::Ipip => "tunl0",
            Self::WireGuard => "wg0",
        }
    }

    pub fn port(self) -> Option<u16> {
        match self {
            Self::Vxlan => Some(8472),
            Self::Geneve => Some(6081),
            Self::Ipip => None,
            Self::WireGuard => Some(51820),
        }
    }

    /// Its outer packets, in nftables' words.
    pub fn packets(self) -> String {
        self.port().map_or("ip protocol 4".into(), |port| format!("udp dport {port}"))
    }

    /// The router then knows only the two nodes. The pod addresses stay in the worker's namespace.
    pub fn lay(self, net: &Net) {
        net.router.sh(&format!("ip -4 addr flush dev pod; ip addr add {WORKERS_GATEWAY}/24 dev pod"));
        net.pod.sh(&format!(
            "ip -4 addr flush dev eth0; ip addr add {WORKER}/24 dev eth0; ip route add default via {WORKERS_GATEWAY}"
        ));
        let (master, worker) = ends(net);
        self.join(net, &master, &worker);
        self.join(net, &worker, &master);
        net.pod.sh("ip addr add 10.244.1.10/32 dev lo; ip addr add 10.244.1.11/32 dev lo");
        net.host.sh(&format!(
            "nft 'add table ip overlay; add chain ip overlay out {{ type nat hook postrouting priority 100; }}; add rule ip overlay out oifname {} masquerade'",
            self.device()
        ));
        net.restore_host();
    }

    /// Makes the master's device and routes again, as the CNI's agent does when it starts.
    pub fn join_the_master(self, net: &Net) {
        let (master, worker) = ends(net);
        self.join(net, &master, &worker);
    }

    fn join(self, net: &Net, own: &End, far: &End) {
        let (dev, port) = (self.device(), self.port().unwrap_or_default());
        let (near, there, pods) = (own.address, far.address, format!("10.244.{}.0/24", far.number));
        let mac = |end: &End| format!("02:00:00:00:00:0{}", end.number + 1);
        let (own_mac, far_mac, next_hop) = (mac(own), mac(far), format!("10.244.{}.0", far.number));
        let up = format!("ip addr add 10.244.{}.0/32 dev {dev}; ip link set {dev} up", own.number);
        let by_neighbour = format!(
            "ip neigh add {next_hop} lladdr {far_mac} dev {dev}; ip route add {pods} via {next_hop} dev {dev} onlink"
        );
        own.netns.sh(&match self {
            Self::Vxlan => format!(
                "ip link add {dev} address {own_mac} mtu 1450 type vxlan id 1 local {near} dstport {port} nolearning; {up}
                bridge fdb add {far_mac} dev {dev} dst {there}; {by_neighbour}"
            ),
            Self::Geneve => format!("ip link add {dev} address {own_mac} type geneve id 1 remote {there}; {up}; {by_neighbour}"),
            Self::Ipip => format!("modprobe ipip; {up}; ip route add {pods} via {there} dev {dev} onlink"),
            Self::WireGuard => {
                let key = |end: &End| net.write(&format!("key-{}", end.number), format!("{:A<43}=", format!("AA{}", end.number)));
                let public = output(std::process::Command::new("wg").arg("pubkey").stdin(std::fs::File::open(key(far)).unwrap()));
                format!(
                    "ip link add {dev} type wireguard
                    wg set {dev} listen-port {port} private-key {} peer {} endpoint {there}:{port} allowed-ips {pods}
                    {up}; ip route add {pods} dev {dev}",
                    key(own).display(),
                    public.trim()
                )
            }
        });
    }

    #[track_caller]
    pub fn assert_named_in(self, verdict: &Event) {
        let (tunnel, protocol) = (verdict.evidence("tunnel"), format!("{self:?}").to_lowercase());
        let found = Value::from_iter(["dev", "protocol", "remote", "port"].map(|field| tunnel[field].clone()));
        assert_eq!(found, json!([self.device(), protocol, WORKER, self.port()]), "{verdict}");
    }

    #[track_caller]
    pub fn assert_named_in_fix(self, verdict: &Event) {
        self.assert_named_in(verdict);
        let outer = self.port().map_or("IP protocol 4".into(), |port| format!("UDP {port}"));
        assert!(verdict.text("fix").contains(&outer) && verdict.text("fix").contains(WORKER), "{verdict}");
    }

    /// Drops the outer packets on the way, and then on the master in each direction.
    pub fn is_seen_through(self) {
        let net = Net::create();
        let (mut dialer, agent) = (Dialer::apiserver(&net), Agent::start(&net, &[]));
        self.lay(&net);
        let places = [
            (&net.router, "forward", None),
            (&net.host, "output", Some("outbound")),
            (&net.host, "input", Some("inbound")),
        ];
        for (number, (netns, hook, direction)) in (1..).zip(places) {
            println!("{self:?}, {hook}");
            let ((pooled, _), (fresh, backend)): (_, (_, SocketAddr)) =
                (net.service(Family::V4, number), net.service(Family::V4, 10 + number));
            dialer.open(pooled);
            agent.await_metric("open_flows", &[&pooled.to_string()], 1);
            filter(netns, hook, &format!("{} drop", self.packets()));
            dialer.ask("write 1000");
            dialer.dial(fresh);
            for (to, beyond) in [(fresh, "syn_unanswered"), (pooled, "peer_silent")] {
                let verdict = agent.verdict(to).expect(direction.map_or(beyond, |_| "dropped_locally"));
                self.assert_named_in_fix(&verdict);
                direction.inspect(|direction| assert_eq!(verdict.evidence("drop")["direction"], *direction));
            }
            assert_eq!(agent.verdict(fresh)["backend"], backend.to_string());
            unfilter(netns);
            dialer.ask("close");
            agent.await_metric("stalled_flows", &[], 0);
        }
    }
}
