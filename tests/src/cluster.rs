//! etcd, kube-apiserver and kube-proxy on a [`Net`].

use std::{
    cell::Cell,
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use serde_json::{Value, json};

use crate::{
    Daemon, Net, Netns,
    api::{Api, TOKEN},
    net::SERVICE_RANGES,
    pki::Authority,
    program,
    responder::Responder,
};

/// These are three quarters of an apiserver's `/metrics`, and say nothing of webhooks. Scenarios read that page often,
/// so most of their apiservers leave them out. Those of the managed cluster do not.
const LARGEST_METRICS: [&str; 9] = [
    "etcd_request_duration_seconds",
    "apiserver_request_duration_seconds",
    "apiserver_request_sli_duration_seconds",
    "apiserver_watch_cache_read_wait_seconds",
    "apiserver_request_body_size_bytes",
    "apiserver_response_sizes",
    "apiserver_admission_controller_admission_duration_seconds",
    "workqueue_work_duration_seconds",
    "workqueue_queue_duration_seconds",
];
static ALL_METRICS: AtomicBool = AtomicBool::new(false);

/// For measurements, which need that page at its real size.
pub fn keep_all_metrics() {
    ALL_METRICS.store(true, Relaxed);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProxyMode {
    Nftables,
    Iptables,
}

impl ProxyMode {
    /// Starts kube-proxy on the control plane.
    pub fn start(self, net: &Net, kubeconfig: &Path) -> Daemon {
        let mut command = net.host.command(program(&format!("kube-proxy{}", net.release)));
        command
            .arg(format!("--kubeconfig={}", kubeconfig.display()))
            .arg(format!("--proxy-mode={self:?}").to_lowercase());
        // With these it leaves the settings that all namespaces share alone.
        command.args([
            "--hostname-override=cp",
            "--oom-score-adj=0",
            "--conntrack-max-per-core=0",
            "--conntrack-tcp-timeout-established=0",
            "--conntrack-tcp-timeout-close-wait=0",
        ]);
        command.args(["--iptables-min-sync-period=10ms", "--cluster-cidr=10.244.0.0/16,fd00:244::/32"]);
        let mut proxy = Daemon::start(&mut command, net.folder());
        proxy.await_ready("kube-proxy's rules", |_| self.rules(net).contains("10.96.0.1"));
        proxy
    }

    /// kube-proxy's rules, as text.
    pub fn rules(self, net: &Net) -> String {
        net.host.sh(if self == Self::Nftables { "nft list ruleset" } else { "iptables-save; ip6tables-save" })
    }
}

/// A running etcd, and all that an apiserver needs to start beside it.
pub struct PlaneSetup {
    /// The flags name files relative to this.
    pub folder: PathBuf,
    pub flags: Vec<String>,
    pub api: Api,
    _etcd: Daemon,
}

impl PlaneSetup {
    /// `names` go on the apiserver's certificate, besides the usual ones.
    pub fn create(netns: &Netns, net: &Net, authority: &Authority, names: &[&str]) -> Self {
        let folder = net.fresh("plane");
        std::fs::create_dir(&folder).unwrap();
        let mut etcd = netns.command(program("etcd"));
        etcd.current_dir(&folder).env("ETCD_UNSUPPORTED_ARCH", "arm64").env("GOGC", "400").args([
            "--listen-client-urls=http://127.0.0.1:2379",
            "--advertise-client-urls=http://127.0.0.1:2379",
            "--heartbeat-interval=100",
            "--election-timeout=500",
            "--unsafe-no-fsync",
        ]);
        let mut etcd = Daemon::start(&mut etcd, net.folder());

        let usual = ["localhost", "127.0.0.1", "192.0.2.1", "kubernetes.default.svc", "api.lab.test"];
        let names = Vec::from_iter(usual.iter().chain(names).map(ToString::to_string));
        let (serving, client) =
            (authority.issue(&folder, &names, |_| {}), authority.issue(&folder, &["front-proxy".into()], |_| {}));
        std::fs::write(folder.join("ca.pem"), authority.pem()).unwrap();
        std::fs::write(folder.join("tokens.csv"), format!("{TOKEN},admin,admin,system:masters\n")).unwrap();
        let mut flags = Vec::from(
            [
                "--etcd-servers=http://127.0.0.1:2379",
                "--advertise-address=192.0.2.1",
                "--token-auth-file=tokens.csv",
                "--authorization-mode=RBAC",
                "--allow-privileged",
                "--service-account-issuer=https://lab.invalid",
                "--requestheader-client-ca-file=ca.pem",
                "--requestheader-username-headers=X-Remote-User",
                "--requestheader-group-headers=X-Remote-Group",
                &format!("--service-cluster-ip-range={SERVICE_RANGES}"),
            ]
            .map(String::from),
        );
        let files =
            ["tls-cert-file", "tls-private-key-file", "service-account-key-file", "service-account-signing-key-file"]
                .map(|flag| (flag, &serving));
        let files = files.into_iter().chain([("proxy-client-cert-file", &client), ("proxy-client-key-file", &client)]);
        flags.extend(files.map(|(flag, file)| format!("--{flag}={}", file.display())));
        etcd.await_ready("etcd", |_| crate::api::http(netns, crate::etcd::PORT, "GET", "/version").is_ok());
        Self { folder, flags, api: Api::new(netns, &authority.pem()), _etcd: etcd }
    }

    pub fn is_served(&self) -> bool {
        let answers = |path| self.api.try_request("GET", path, &Value::Null).is_ok_and(|reply| reply.is_ok());
        answers("/readyz") && answers("/api/v1/namespaces/default")
    }
}

/// etcd and an apiserver in one namespace.
pub struct ControlPlane {
    pub api: Api,
    pub apiserver: Daemon,
    command: Command,
    setup: PlaneSetup,
}

impl ControlPlane {
    pub fn start(
        netns: &Netns,
        net: &Net,
        authority: &Authority,
        names: &[&str],
        change: impl FnOnce(&mut Command),
    ) -> Self {
        let setup = PlaneSetup::create(netns, net, authority, names);
        let link = setup.folder.join(net.apiserver_name);
        std::os::unix::fs::symlink(program(&format!("kube-apiserver{}", net.release)), &link).unwrap();
        let mut command = netns.command(link);
        // Collecting garbage is a third of its start.
        command.env("GOGC", "400");
        if !ALL_METRICS.load(Relaxed) {
            command.arg(format!("--disabled-metrics={}", LARGEST_METRICS.join(",")));
        }
        change(net.cgroup.contain(&mut command).current_dir(&setup.folder).args(&setup.flags));
        let mut plane =
            Self { api: setup.api.clone(), apiserver: Daemon::start(&mut command, net.folder()), command, setup };
        plane.await_ready();
        plane
    }

    fn await_ready(&mut self) {
        self.apiserver.await_ready("kube-apiserver", |_| self.setup.is_served());
    }

    /// In a new cgroup, as the kubelet would.
    pub fn restart(&mut self, net: &Net) {
        net.counts.carry_over();
        let _ = (self.apiserver.child.kill(), self.apiserver.wait());
        crate::until("its cgroup to go", || std::fs::remove_dir(net.cgroup.container(self.apiserver.pid())).is_ok());
        self.apiserver = Daemon::start(&mut self.command, net.folder());
        self.await_ready();
    }
}

pub struct Cluster {
    pub api: Api,
    pub plane: ControlPlane,
    pub proxy: Option<Daemon>,
    pub mode: ProxyMode,
    pub authority: Authority,
    pub kubeconfig: PathBuf,
    numbered: Cell<u16>,
    /// Last, so that its folder outlasts the programs.
    pub net: Net,
}

impl Cluster {
    pub fn start() -> Self {
        Self::start_with(Net::create(), ProxyMode::Nftables, |_| {})
    }

    /// `change` adds to the apiserver's flags or environment.
    pub fn start_with(net: Net, mode: ProxyMode, change: impl FnOnce(&mut Command)) -> Self {
        let authority = Authority::create("lab");
        let plane = ControlPlane::start(&net.host, &net, &authority, &[], change);
        net.counts.read_from(&plane.api);
        let kubeconfig = net.write("kubeconfig", kubeconfig("https://127.0.0.1:6443", &authority, TOKEN));
        let addresses = ["192.0.2.1", "2001:db8:1::1"].map(|address| json!({"type": "InternalIP", "address": address}));
        plane.api.create("/api/v1/nodes", &json!({"metadata": {"name": "cp"}, "status": {"addresses": addresses}}));
        let mut cluster = Self {
            api: plane.api.clone(),
            plane,
            proxy: None,
            mode,
            authority,
            kubeconfig,
            numbered: Cell::new(0),
            net,
        };
        cluster.start_proxy();
        cluster
    }

    pub fn start_proxy(&mut self) {
        self.proxy = Some(self.mode.start(&self.net, &self.kubeconfig));
    }

    pub fn rules(&self) -> String {
        self.mode.rules(&self.net)
    }

    pub fn next_number(&self) -> u16 {
        self.numbered.replace(self.numbered.get() + 1) + 1
    }

    pub(crate) fn number_from_one(&self) {
        self.numbered.set(0);
    }

    pub fn kubeconfig_flag(&self) -> String {
        format!("--kubeconfig={}", self.kubeconfig.display())
    }

    pub fn pid_flag(&self) -> String {
        format!("--pid={}", self.plane.apiserver.pid())
    }

    /// The controllers that make a Deployment's pods.
    pub fn start_controllers(&self) -> Daemon {
        controllers(&self.net, &self.kubeconfig, &self.authority, "deployment,replicaset,serviceaccount")
    }

    pub fn responder(&self) -> Responder<'_> {
        Responder { net: &self.net, kubeconfig: &self.kubeconfig, api: &self.api }
    }

    pub fn kubectl(&self) -> Command {
        kubectl(&self.net, &self.kubeconfig)
    }
}

pub fn kubectl(net: &Net, kubeconfig: &Path) -> Command {
    let mut command = net.host.command(program("kubectl"));
    command.arg("--kubeconfig").arg(kubeconfig).arg("--cache-dir").arg(net.folder().join("kubectl"));
    command
}

/// Runs kube-controller-manager with these controllers.
pub fn controllers(net: &Net, kubeconfig: &Path, authority: &Authority, names: &str) -> Daemon {
    let mut command = net.host.command(program("kube-controller-manager"));
    command.arg("--kubeconfig").arg(kubeconfig).arg("--root-ca-file").arg(net.write("root-ca.pem", authority.pem()));
    Daemon::start(
        command.args([&format!("--controllers={names}"), "--secure-port=0", "--leader-elect=false"]),
        net.folder(),
    )
}

/// Installs or upgrades the release `hookwatch`.
pub fn install_chart(net: &Net, kubeconfig: &Path, chart: &Path, flags: &[&str]) {
    let mut helm = net.host.command(program("helm"));
    helm.env("HOME", net.folder()).args([
        "upgrade",
        "--install",
        "hookwatch",
        "--namespace=kube-system",
        "--kubeconfig",
    ]);
    crate::netns::output(helm.args([kubeconfig, chart]).args(flags));
}

pub fn kubeconfig(server: &str, authority: &Authority, token: &str) -> String {
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "lab",
        "clusters": [{"name": "lab", "cluster": {"server": server, "certificate-authority-data": authority.bundle()}}],
        "users": [{"name": "lab", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
    });
    config.to_string()
}
