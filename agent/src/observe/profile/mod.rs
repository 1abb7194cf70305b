//! From an apiserver's arguments, environment and configuration files to its [`Profile`].

pub mod k3s;
mod own_webhooks;

use std::net::SocketAddr;

use ipnet::IpNet;

use crate::model::{Egress, Family, KUBELET_PORT, Profile, Proxy, TunnelKind};
use crate::observe::{
    cluster::objects,
    files::yaml::{self, Node},
};

/// Konnectivity's agent, and the port on which it dials its server by default.
const TUNNEL_AGENT: &str = "proxy-agent";
const TUNNEL_SERVER_PORT: u16 = 8091;
const ETCD_PORT: u16 = 2379;

/// Reads a file that the apiserver names.
pub type Files<'a> = &'a dyn Fn(&str) -> Option<Vec<u8>>;

/// What a process finds around it.
pub struct Surroundings<'a> {
    pub files: Files<'a>,
    /// The names in a folder.
    pub folders: &'a dyn Fn(&str) -> Vec<String>,
    /// That of the host's default route.
    pub family: Family,
}

impl<'a> Surroundings<'a> {
    pub fn of_files(files: Files<'a>) -> Self {
        Self { files, folders: &|_| Vec::new(), family: Family::IPv4 }
    }
}

/// Command-line flags, in order, without their dashes.
#[derive(Debug, Default)]
pub struct Flags(Vec<(String, Option<String>)>);

impl Flags {
    pub fn parse<S: AsRef<str>>(words: &[S]) -> Self {
        let mut words = words.iter().map(AsRef::as_ref).peekable();
        let mut flags = Vec::new();
        while let Some(word) = words.next() {
            let Some(flag) = word.strip_prefix("--") else { continue };
            let (name, value) = match flag.split_once('=') {
                Some((name, value)) => (name, Some(value)),
                None => (flag, words.next_if(|next| !next.starts_with('-'))),
            };
            // Kubernetes takes underscores for dashes.
            flags.push((name.replace('_', "-"), value.map(|value| value.trim_matches(['"', '\'']).to_owned())));
        }
        Self(flags)
    }

    pub fn push(&mut self, name: &str, value: &str) {
        self.0.push((name.to_owned(), Some(value.to_owned())));
    }

    pub fn remove(&mut self, name: &str) {
        self.0.retain(|(own, _)| own != name);
    }

    pub fn append(&mut self, later: &Self) {
        self.0.extend_from_slice(&later.0);
    }

    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |(own, _)| own == name).filter_map(|(_, value)| value.as_deref())
    }

    /// The last one wins.
    pub fn get<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        self.all(name).last()
    }

    fn is_on(&self, name: &str) -> bool {
        let last = self.0.iter().rfind(|(own, _)| own == name);
        last.is_some_and(|(_, value)| !value.as_deref().is_some_and(is_false))
    }
}

fn is_false(value: &str) -> bool {
    ["false", "f", "0"].contains(&value.trim().to_lowercase().as_str())
}

pub fn of_process(name: &str, arguments: &[String], environment: &[String], host: &Surroundings) -> Profile {
    let (mut flags, files) = (Flags::parse(arguments), host.files);
    let document = |path: &str| yaml::parse(&files(path)?).ok()?.into_iter().next();
    // MicroK8s.
    if let Some(text) = flags.get("apiserver-args-file").and_then(files) {
        let text = String::from_utf8_lossy(&text);
        let words: Vec<_> =
            text.lines().filter(|line| !line.trim_start().starts_with('#')).flat_map(str::split_whitespace).collect();
        flags = Flags::parse(&words);
    }
    if let Some(config) = flags.get("openshift-config").and_then(document) {
        add_openshift(&config, &mut flags);
    }
    let variable = |name: &str| {
        environment.iter().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('=')).map(str::to_owned)
    };
    if name == TUNNEL_AGENT {
        let server_port =
            flags.get("proxy-server-port").and_then(|port| port.parse().ok()).unwrap_or(TUNNEL_SERVER_PORT);
        return Profile { is_tunnel_agent: true, other_ports: vec![KUBELET_PORT, server_port], ..Profile::default() };
    }
    if name.starts_with("k3s") {
        return k3s::profile(&flags, &variable, host);
    }
    // MicroK8s writes paths with the snap's variables.
    let expanded = |path: &str| {
        let expand =
            |path: String, name: &str| path.replace(&format!("${{{name}}}"), &variable(name).unwrap_or_default());
        files(&["SNAP_DATA", "SNAP_COMMON", "SNAP"].into_iter().fold(path.to_owned(), expand))
    };
    let mut profile = Profile {
        has_kubelet: name == "kubelite",
        ..of_flags(&flags, &variable, &Surroundings { files: &expanded, ..*host })
    };
    if profile.service_ranges.is_empty() && name == "kube-apiserver" {
        (profile.service_ranges, profile.ranges_assumed) = ("10.0.0.0/24".parse().into_iter().collect(), true);
    }
    if matches!(profile.egress, Egress::Proxy(_)) {
        profile.other_ports.extend(k3s::SERVER_PORTS);
    }
    profile
}

pub fn add_openshift(config: &Node, flags: &mut Flags) {
    for (name, values) in config.find(&["apiServerArguments"]).iter().flat_map(|arguments| arguments.entries()) {
        flags.push(name, &values.texts().join(","));
    }
    if let Some(subnet) = config.find(&["servicesSubnet"]).and_then(Node::text) {
        flags.push("service-cluster-ip-range", subnet);
    }
}

pub fn of_flags(flags: &Flags, variable: &dyn Fn(&str) -> Option<String>, host: &Surroundings) -> Profile {
    let files = host.files;
    let list = |name| flags.all(name).flat_map(|value| value.split(',')).map(str::trim);
    let ranges = flags
        .get("service-cluster-ip-range")
        .unwrap_or_default()
        .split(',')
        .filter_map(|range| range.trim().parse::<IpNet>().ok());
    let etcd = list("etcd-servers").filter_map(|url| url.trim_end_matches('/').rsplit_once(':')?.1.parse().ok());
    let mut gates = list("feature-gates").filter_map(|gate| gate.split_once('='));
    // Go takes the upper-case variable unless it is empty.
    let either = |name: &str| {
        variable(name).filter(|value| !value.is_empty()).or_else(|| variable(&name.to_lowercase())).unwrap_or_default()
    };
    let proxy_url = either("HTTPS_PROXY");
    Profile {
        service_ranges: ranges.map(|range| range.trunc()).collect(),
        ranges_assumed: false,
        pod_ranges: Vec::new(),
        is_tunnel_agent: false,
        has_kubelet: false,
        dials_pods: flags.is_on("enable-aggregator-routing"),
        other_ports: [KUBELET_PORT, ETCD_PORT].into_iter().chain(etcd).collect(),
        proxy: proxy_address(&proxy_url).map(|address| Proxy {
            address,
            no_proxy: either("NO_PROXY").chars().take(32 * 1024).collect(),
            has_credentials: proxy_url.contains('@'),
            has_other_scheme: proxy_url
                .split_once("://")
                .is_some_and(|(scheme, _)| !scheme.eq_ignore_ascii_case("http")),
        }),
        own_webhooks: own_webhooks::read(flags, host),
        // A file that cannot be read, or that names further files, may have them.
        has_admission_credentials: flags.get("admission-control-config-file").is_some_and(|path| {
            files(path).is_none_or(|text| String::from_utf8_lossy(&text).contains("AdmissionWebhook"))
        }),
        egress: flags
            .get("egress-selector-config-file")
            .filter(|path| !path.is_empty())
            .map_or(Egress::Direct, |path| egress(files(path)).unwrap_or(Egress::Unreadable)),
        resolves_per_request: gates
            .find(|(gate, _)| gate.ends_with("WebhookRoundTripLoadBalancing"))
            .map(|(_, value)| !is_false(value)),
    }
}

/// The host and port of a proxy's URL. A password may hold any character, so everything up to
/// the last `@` goes first.
fn proxy_address(url: &str) -> Option<String> {
    let rest = url.rsplit_once('@').or(url.split_once("://")).map_or(url, |(_, rest)| rest);
    let address = rest.split(['/', '?', '#']).next()?.trim();
    (!address.is_empty()).then(|| address.chars().take(255).collect())
}

fn egress(file: Option<Vec<u8>>) -> Option<Egress> {
    let documents = yaml::parse(&file?).ok()?;
    let selections = documents.first()?.find(&["egressSelections"])?.items();
    fn text<'a>(selection: &'a Node, path: &[&str]) -> &'a str {
        selection.find(path).and_then(Node::text).unwrap_or_default()
    }
    let Some(cluster) = selections.iter().find(|it| text(it, &["name"]).eq_ignore_ascii_case("cluster")) else {
        return Some(Egress::Direct);
    };
    let proxy =
        objects::host_and_port(&text(cluster, &["connection", "transport", "tcp", "url"]).replace("http:", "https:"));
    let proxy = proxy
        .ok()
        .and_then(|(host, port)| Some(SocketAddr::new(host.replace("localhost", "127.0.0.1").parse().ok()?, port)));
    Some(match (text(cluster, &["connection", "proxyProtocol"]), proxy) {
        ("Direct", _) => Egress::Direct,
        ("HTTPConnect", Some(address)) => Egress::Proxy(address),
        ("HTTPConnect", None) => Egress::Tunnel(TunnelKind::HttpConnect),
        ("GRPC", _) => Egress::Tunnel(TunnelKind::Grpc),
        _ => Egress::Tunnel(TunnelKind::Unknown),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn profile(name: &str, arguments: &str, environment: &[&str], file: &str) -> Profile {
        let arguments: Vec<_> = arguments.split(' ').map(String::from).collect();
        let environment: Vec<_> = environment.iter().map(ToString::to_string).collect();
        of_process(name, &arguments, &environment, &Surroundings::of_files(&|_| Some(file.into())))
    }

    #[test]
    fn each_distribution_gives_its_ranges() {
        for (name, arguments, file) in [
            ("kube-apiserver", "--service-cluster-ip-range=fd00:96::/112,10.96.0.0/16", ""),
            (
                "kube-apiserver",
                "--service-cluster-ip-range=1.0.0.0/8 --service_cluster_ip_range FD00:96::/112,10.96.0.1/16",
                "",
            ),
            ("kube-apiserver", "--openshift-config=/c.yaml", r#"{"servicesSubnet": "fd00:96::/112,10.96.0.0/16"}"#),
            (
                "kubelite",
                "--apiserver-args-file=/args",
                "# --x\n--service-cluster-ip-range=fd00:96::/112,10.96.0.0/16\n",
            ),
            ("k3s-server", "server", "service-cidr:\n- fd00:96::/112\n- 10.96.0.0/16\n"),
            ("k3s-server", "server --service-cidr fd00:96::/112,10.96.0.0/16", "service-cidr: 1.0.0.0/8"),
        ] {
            let found = profile(name, arguments, &[], file);
            assert_eq!(format!("{:?}", found.service_ranges), "[fd00:96::/112, 10.96.0.0/16]", "{arguments}");
            assert!(!found.ranges_assumed);
        }
        assert_eq!(format!("{:?}", profile("k3s-server", "server", &[], "").service_ranges), "[10.43.0.0/16]");
    }

    #[test]
    fn aggregator_routing_is_a_boolean_flag() {
        assert!(profile("a", "--enable-aggregator-routing --v=2", &[], "").dials_pods);
        assert!(!profile("a", "--enable-aggregator-routing=false", &[], "").dials_pods);
        assert!(
            profile(
                "a",
                "--openshift-config=c",
                &[],
                r#"{"apiServerArguments": {"enable-aggregator-routing": ["true"]}}"#
            )
            .dials_pods
        );
    }

    #[test]
    fn a_proxy_loses_its_credentials() {
        for url in
            ["http://me:SECRET@proxy:3128/", "me:SE/C@RET@proxy:3128", "proxy:3128", "http://proxy:3128/?key=SECRET"]
        {
            let found = profile("a", "", &["HTTPS_PROXY=", &format!("https_proxy={url}")], "");
            assert_eq!(found.proxy.unwrap().address, "proxy:3128");
        }
    }

    #[test]
    fn only_a_cluster_selection_is_a_tunnel() {
        let egress = |name, protocol| {
            let file = format!("egressSelections:\n- name: {name}\n  connection: {{proxyProtocol: {protocol}}}");
            profile("a", "--egress-selector-config-file=/e", &[], &file).egress
        };
        assert_eq!(
            [egress("cluster", "GRPC"), egress("cluster", "Direct"), egress("etcd", "GRPC")],
            [Egress::Tunnel(TunnelKind::Grpc), Egress::Direct, Egress::Direct]
        );
    }
}
