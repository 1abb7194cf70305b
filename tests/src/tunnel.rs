//! The tunnel of `tests/go/tunnel`, between the apiserver and the pods.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::{Cluster, Daemon, Net, cluster::ProxyMode, program};

#[derive(Clone, Copy, Debug, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum TunnelMode {
    Working,
    NoAgent,
    /// It takes each request for a connection, and says nothing.
    Cut,
    /// It answers 503 whatever is wrong with its dial.
    Envoy,
    /// As Konnectivity does up to 0.33.0.
    ConnectedBeforeTheDial,
    /// As EKS refuses a pod on an overlay network.
    AddressNotAllowed,
}

pub struct Tunnel {
    pub server: Option<Daemon>,
    socket: PathBuf,
    mode: PathBuf,
}

impl Tunnel {
    /// A control plane with no way of its own to the pods, as k0s's is. `protocol` is `GRPC` or `HTTPConnect`.
    pub fn with_a_cluster(protocol: &str) -> (Cluster, Self) {
        let net = Net::create();
        let mut tunnel = Self { server: None, socket: net.fresh("tunnel"), mode: net.fresh("mode") };
        let flag =
            egress_flag(&net, &json!({"proxyProtocol": protocol, "transport": {"uds": {"udsName": tunnel.socket}}}));
        let mut cluster =
            Cluster::start_with(net, ProxyMode::Nftables, |it| _ = it.args([&flag, "--enable-aggregator-routing"]));
        cluster.proxy = None;
        cluster.net.host.sh("nft flush ruleset; ip route del default; ip -6 route del default");
        tunnel.start(&cluster.net);
        (cluster, tunnel)
    }

    /// It runs on the router, which stands for a worker, under the name of Konnectivity's agent.
    pub fn start(&mut self, net: &Net) {
        let link = net.folder().join("proxy-agent");
        let _ = std::os::unix::fs::symlink(program("go-tunnel"), &link);
        let mut command = net.router.command(link);
        let mut server = Daemon::start(net.cgroup.contain(command.args([&self.socket, &self.mode])), net.folder());
        server.await_ready("the tunnel", |server| server.log().contains("listening"));
        self.server = Some(server);
    }

    pub fn set(&self, mode: TunnelMode) {
        std::fs::write(&self.mode, mode.to_string()).unwrap();
    }
}

pub fn egress_flag(net: &Net, connection: &Value) -> String {
    let selections = json!([{"name": "cluster", "connection": connection}]);
    let config = json!({"apiVersion": "apiserver.k8s.io/v1beta1", "kind": "EgressSelectorConfiguration", "egressSelections": selections});
    format!("--egress-selector-config-file={}", net.write("egress.yaml", config.to_string()).display())
}
