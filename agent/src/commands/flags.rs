//! Flags that several commands share.

use std::{path::PathBuf, time::Duration};

use ipnet::IpNet;

use crate::{
    model::{Cluster, Pid},
    observe::cluster::{Caller, Credentials},
    state,
};

#[derive(Clone, clap::Args)]
pub struct Selection {
    /// Watch every process with this name, whoever started it [default: the apiservers that root has started]
    #[arg(long, hide_short_help = true, env = "HOOKWATCH_PROCESS", value_name = "NAME", value_delimiter = ',', value_parser = clap::builder::NonEmptyStringValueParser::new())]
    process: Vec<String>,
    /// Watch this process
    #[arg(long, hide_short_help = true, env = "HOOKWATCH_PID", value_delimiter = ',')]
    pid: Vec<u32>,
    /// Watch only processes in this part of the cgroup v2 tree, such as /kubepods.slice
    #[arg(long, hide_short_help = true, env = "HOOKWATCH_CGROUP", value_name = "PATH")]
    cgroup: Option<PathBuf>,
    /// Watch these ranges [default: the apiserver's service ranges]
    #[arg(long, hide_short_help = true, env = "HOOKWATCH_CIDR", value_delimiter = ',', value_parser = cidr)]
    pub cidr: Vec<IpNet>,
    #[command(flatten)]
    pub api: ApiAccess,
}

#[derive(Clone, clap::Args)]
pub struct ApiAccess {
    /// Use this kubeconfig
    ///
    /// Without it, hookwatch tries $KUBECONFIG, ~/.kube/config, the pod's service account and /etc/hookwatch/kubeconfig, in that order.
    /// `run` does not try ~/.kube/config.
    #[arg(long, env = "HOOKWATCH_KUBECONFIG", value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// Reach the API at this URL. In a pod, the default is its ClusterIP
    #[arg(long, hide_short_help = true, env = "HOOKWATCH_API_SERVER", value_name = "URL", value_parser = url)]
    api_server: Option<http::Uri>,
}

impl Selection {
    #[cfg(target_os = "linux")]
    pub fn selector(&self) -> anyhow::Result<crate::observe::processes::ProcessSelector> {
        use crate::observe::processes::{Names, ProcessSelector};
        let by_default = self.process.is_empty() && self.pid.is_empty();
        let names = if by_default { Names::OfApiservers } else { Names::Given(self.process.clone()) };
        ProcessSelector::new(names, self.cgroup.as_deref())
    }

    pub fn pids(&self) -> impl Iterator<Item = Pid> + use<> {
        self.pid.iter().copied().map(Pid).collect::<std::collections::BTreeSet<_>>().into_iter()
    }
}

impl ApiAccess {
    pub fn credentials(&self, caller: Caller) -> Option<Credentials> {
        Credentials::find(self.kubeconfig.as_deref(), self.api_server.clone(), caller)
    }
}

/// For the commands that make connections of their own.
#[derive(Clone, clap::Args)]
pub struct DialFlags {
    /// Wait this long for each TCP and each TLS handshake
    #[arg(long, hide_short_help = true, env = "HOOKWATCH_TIMEOUT", value_name = "DURATION", default_value = "1500ms", value_parser = threshold)]
    pub timeout: Duration,
    #[command(flatten)]
    pub selection: Selection,
    #[command(flatten)]
    pub context: KubeContext,
    #[command(flatten)]
    pub state: StateDir,
    #[command(flatten)]
    pub node: NodeName,
}

impl DialFlags {
    pub fn credentials(&self) -> Option<Credentials> {
        self.selection.api.credentials(self.context.caller())
    }
}

#[derive(Clone, clap::Args)]
pub struct KubeContext {
    /// Use this context of the kubeconfig
    #[arg(long, env = "HOOKWATCH_CONTEXT", value_name = "NAME")]
    pub context: Option<String>,
}

impl KubeContext {
    pub fn caller(&self) -> Caller {
        Caller::Person { context: self.context.clone() }
    }
}

/// For the commands that read the agents of a whole cluster.
#[derive(Clone, clap::Args)]
pub struct ClusterAccess {
    #[command(flatten)]
    api: ApiAccess,
    #[command(flatten)]
    context: KubeContext,
    /// With --cluster, hookwatch's namespace
    ///
    /// Without it, pods are taken from kube-system, and from where the chart's ClusterRoleBindings point.
    #[arg(long, short, hide_short_help = true, env = "HOOKWATCH_NAMESPACE", value_name = "NAME", value_parser = namespace)]
    pub namespace: Option<String>,
}

impl ClusterAccess {
    pub fn credentials(&self) -> Option<Credentials> {
        self.api.credentials(self.context.caller())
    }
}

fn namespace(text: &str) -> Result<String, &'static str> {
    let is_a_name = !text.is_empty() && text.chars().all(|it| matches!(it, 'a'..='z' | '0'..='9' | '-'));
    is_a_name.then(|| text.into()).ok_or("a namespace's name has only lower-case letters, digits and dashes")
}

pub const DEFAULT_SOCKET: &str = "/run/hookwatch/hookwatch.sock";

#[derive(Clone, clap::Args)]
pub struct SocketPath {
    /// The control socket of `run` or `monitor`
    #[arg(long, hide_short_help = true, env = "HOOKWATCH_SOCKET", value_name = "PATH", default_value = DEFAULT_SOCKET)]
    pub socket: PathBuf,
}

#[derive(Clone, clap::Args)]
pub struct StateDir {
    /// The folder of the event journal and the cluster cache
    #[arg(
        long,
        hide_short_help = true,
        env = "HOOKWATCH_STATE_DIR",
        value_name = "DIR",
        default_value = "/var/lib/hookwatch"
    )]
    pub state_dir: PathBuf,
}

impl StateDir {
    /// The agent's last view of the cluster, if it has left one that can be read.
    pub fn cached_cluster(&self) -> Option<Cluster> {
        state::cluster_cache(&self.state_dir).read().ok()?
    }
}

#[derive(Clone, clap::Args)]
pub struct NodeName {
    /// This host's name in events and in the cluster [default: the host name]
    #[arg(long, hide_short_help = true, env = "HOOKWATCH_NODE", value_name = "NAME")]
    node: Option<String>,
}

impl NodeName {
    pub fn or_host_name(&self) -> String {
        self.node
            .clone()
            .unwrap_or_else(|| nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned())
    }
}

fn cidr(text: &str) -> Result<IpNet, &'static str> {
    let range: IpNet = text.trim().parse().map_err(|_| "not a CIDR; write it like 10.96.0.0/16 or fd00:96::/112")?;
    // Flows to IPv4-mapped addresses count as IPv4.
    let unmapped = IpNet::new(range.addr().to_canonical(), range.prefix_len().wrapping_sub(96))
        .ok()
        .filter(|unmapped| unmapped.addr() != range.addr());
    Ok(unmapped.unwrap_or(range).trunc())
}

fn url(text: &str) -> Result<http::Uri, &'static str> {
    text.parse()
        .ok()
        .filter(|url: &http::Uri| url.scheme().is_some() && url.host().is_some())
        .ok_or("not a URL; write it like https://127.0.0.1:6443")
}

pub fn duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text).map_err(|error| format!("{error}; write it like 250ms, 10s or 5m"))
}

pub fn threshold(text: &str) -> Result<Duration, String> {
    let within = |time: &Duration| (Duration::from_millis(10)..=Duration::from_secs(3600)).contains(time);
    Some(duration(text)?).filter(within).ok_or("must be from 10ms to 1h".into())
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
}
