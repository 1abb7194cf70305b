//! The tunnel of `tests/go/tunnel`, between the apiserver and the pods.

use std::path::{Path, PathBuf};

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
        let (mut tunnel, flag) = Self::in_folder(net.folder(), protocol);
        let mut cluster =
            Cluster::start_with(net, ProxyMode::Nftables, |it| _ = it.args([&flag, "--enable-aggregator-routing"]));
        cluster.proxy = None;
        cluster.net.host.sh("nft flush ruleset; ip route del default; ip -6 route del default");
        tunnel.start(&cluster.net);
        (cluster, tunnel)
    }

    /// One that does not run yet, and the flag that has an apiserver use it.
    pub fn in_folder(folder: &Path, protocol: &str) -> (Self, String) {
        let tunnel = Self { server: None, socket: folder.join("tunnel"), mode: folder.join("tunnel-mode") };
        let connection = json!({"proxyProtocol": protocol, "transport": {"uds": {"udsName": tunnel.socket}}});
        (tunnel, egress_flag(folder, &connection))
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

pub fn egress_flag(folder: &Path, connection: &Value) -> String {
    let selections = json!([{"name": "cluster", "connection": connection}]);
    let config = json!({"apiVersion": "apiserver.k8s.io/v1beta1", "kind": "EgressSelectorConfiguration", "egressSelections": selections});
    let file = folder.join("egress.yaml");
    std::fs::write(&file, config.to_string()).unwrap();
    format!("--egress-selector-config-file={}", file.display())
}
