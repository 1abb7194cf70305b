//! The faults that the demo and the scenarios stage against a real kube-apiserver.

use std::thread::JoinHandle;

use nix::sys::signal::Signal;

use crate::{
    Cluster, Hook,
    api::Reply,
    hook::Ask,
    net::{filter, unfilter},
    sleep_ms,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::VariantArray)]
pub enum Fault {
    LinkLocalOnly,
    NoDefaultRoute,
    NoKubeProxy,
    PodPortFiltered,
    PortClosed,
    HostFirewall,
    CniRestart,
    Mtu,
    MtuInbound,
    FrozenWebhook,
    SlowWebhook,
    CrashInCall,
    NoEndpoints,
    StaleBackend,
    ExpiredCertificate,
}

use Fault::*;

impl Fault {
    pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

    /// What is done, and the cause that hookwatch must name.
    pub fn story(self) -> (&'static str, &'static str) {
        match self {
            LinkLocalOnly => ("The master has only a link-local IPv6 address", "no_source_address"),
            NoDefaultRoute => ("The master's default route is removed", "no_route"),
            NoKubeProxy => ("The master runs no kube-proxy", "no_service_rule"),
            PodPortFiltered => ("A firewall drops the pod's port", "syn_unanswered"),
            PortClosed => ("The webhook is not running", "refused"),
            HostFirewall => ("The master's own firewall drops the call", "dropped_locally"),
            CniRestart => ("The CNI restarts under a pooled connection", "peer_silent"),
            Mtu => ("Packets over 1,300 bytes vanish on the way out", "mtu_blackhole"),
            MtuInbound => ("Packets over 1,300 bytes vanish on the way back", "mtu_blackhole"),
            FrozenWebhook => ("The webhook is frozen", "tls_stalled"),
            SlowWebhook => ("The webhook is slow", "slow_response"),
            CrashInCall => ("The webhook crashes in a call", "reset"),
            NoEndpoints => ("The Service has no endpoints", "no_endpoints"),
            StaleBackend => ("kube-proxy is down, and the pod has moved", "stale_backend"),
            ExpiredCertificate => ("The webhook's certificate has expired", "certificate_invalid"),
        }
    }

    /// Whether the wire shows it. Otherwise only the call does.
    pub fn has_flow_event(self) -> bool {
        self != ExpiredCertificate
    }

    /// The cause for an agent with no kubeconfig.
    pub fn cause_without_names(self) -> &'static str {
        match self {
            NoEndpoints => "dropped_locally",
            StaleBackend => "syn_unanswered",
            other => other.story().1,
        }
    }

    pub fn stage(self, cluster: &mut Cluster, hook: &mut Hook) {
        let (ip, port) = (hook.family.ip(), hook.backend.port());
        if matches!(self, NoKubeProxy | StaleBackend) {
            cluster.proxy = None;
        }
        let net = &cluster.net;
        match self {
            LinkLocalOnly => drop(net.host.sh("ip -6 addr del 2001:db8:1::1/64 dev eth0; ip -6 route replace default via 2001:db8:1::fe dev eth0 onlink")),
            NoDefaultRoute => drop(net.host.sh(&format!("{ip} route del default"))),
            NoKubeProxy => drop(net.host.sh("nft flush ruleset; iptables -t nat -F; ip6tables -t nat -F; iptables -F; ip6tables -F")),
            PodPortFiltered => filter(&net.router, "forward", &format!("tcp dport {port} drop")),
            PortClosed => hook.server = None,
            HostFirewall => filter(&net.host, "output", &format!("tcp dport {port} drop")),
            CniRestart => {
                hook.call();
                filter(&net.router, "forward", "drop");
            }
            Mtu => filter(&net.router, "forward", &format!("tcp dport {port} meta length gt 1300 drop")),
            MtuInbound => filter(&net.router, "forward", &format!("tcp sport {port} meta length gt 1300 drop")),
            FrozenWebhook => hook.server.as_ref().unwrap().signal(Signal::SIGSTOP),
            SlowWebhook | CrashInCall => {}
            ExpiredCertificate => {
                hook.reissue(cluster, |params| params.not_after = rcgen::date_time_ymd(2020, 1, 1));
                hook.restart(cluster);
            }
            NoEndpoints => hook.set_endpoints(cluster, &[]),
            StaleBackend => {
                hook.set_endpoints(cluster, &[11]);
                filter(&net.router, "forward", &format!("{} daddr {} drop", hook.family.nft(), hook.backend.ip()));
            }
        }
    }

    /// Starts the request that runs into the fault.
    pub fn call(self, hook: &Hook) -> JoinHandle<Reply> {
        hook.start_call(match self {
            SlowWebhook | CrashInCall => Ask::sleep(10_000),
            MtuInbound => Ask { answer_bytes: 2000, ..Ask::default() },
            _ => Ask::default(),
        })
    }

    /// What happens while the request is under way.
    pub fn strike(self, hook: &mut Hook) {
        if self == CrashInCall {
            crate::until("the call to arrive", || hook.server.as_ref().unwrap().log().contains("sleeping"));
            sleep_ms(100);
            hook.server = None;
        }
    }

    pub fn mend(self, cluster: &mut Cluster) {
        unfilter(&cluster.net.host);
        unfilter(&cluster.net.router);
        cluster.net.restore_host();
        if cluster.proxy.is_none() {
            cluster.start_proxy();
        }
    }
}
