//! k3s, which runs the apiserver, the kubelet and an egress proxy in one process. It overwrites its
//! arguments as it starts, so its files are mostly all there is to go by.

use ipnet::IpNet;

use super::{Flags, Surroundings};
use crate::model::{Egress, Family, Profile, TunnelKind};
use crate::observe::files::yaml::{self, Node};

/// What a k3s or RKE2 server dials besides pods: its peers, datastores, name servers and the web.
pub const SERVER_PORTS: [u16; 9] = [53, 80, 443, 2380, 3306, 4222, 5432, 6443, 9345];
const MOST_DROP_INS: usize = 64;

/// Whether these are the arguments of a server, and not of an agent, a command, or the parent that
/// only collects a server's log.
pub fn is_server(arguments: &[String]) -> bool {
    arguments.iter().flat_map(|argument| argument.split(' ')).any(|word| word == "server")
}

/// With `--log`, or as PID 1, k3s runs itself again as /proc/self/exe.
pub fn is_renamed_server(arguments: &[String]) -> bool {
    let program = arguments.first().and_then(|first| first.split(' ').next()?.rsplit('/').next());
    program.is_some_and(|program| program.starts_with("k3s")) && is_server(arguments)
}

/// A later file replaces a key, and with `key+` adds to it.
pub fn settings<'a>(documents: impl IntoIterator<Item = &'a Node>) -> Flags {
    let mut settings = Flags::default();
    for (key, values) in documents.into_iter().flat_map(Node::entries) {
        if !key.ends_with('+') {
            settings.remove(key);
        }
        values.texts().into_iter().for_each(|value| settings.push(key.trim_end_matches('+'), value));
    }
    settings
}

/// The flags that k3s and RKE2 pass to their apiserver.
pub fn apiserver_flags(settings: &Flags) -> Flags {
    let mut flags = Flags::default();
    if settings.get("egress-selector-mode") != Some("disabled") {
        flags.push("enable-aggregator-routing", "true");
    }
    flags.push("service-cluster-ip-range", &Vec::from_iter(settings.all("service-cidr")).join(","));
    let passed = settings.all("kube-apiserver-arg").map(|argument| format!("--{}", argument.trim_start_matches('-')));
    flags.append(&Flags::parse(&Vec::from_iter(passed)));
    flags
}

pub fn profile(own: &Flags, variable: &dyn Fn(&str) -> Option<String>, host: &Surroundings) -> Profile {
    let path = variable("K3S_CONFIG_FILE").filter(|path| !path.is_empty());
    let path = path.as_deref().or(own.get("config")).unwrap_or("/etc/rancher/k3s/config.yaml");
    let mut drop_ins = (host.folders)(&format!("{path}.d"));
    drop_ins.retain(|name| [".yaml", ".yml"].iter().any(|ending| name.to_lowercase().ends_with(ending)));
    drop_ins.sort();
    let paths =
        [path.to_owned()].into_iter().chain(drop_ins.iter().take(MOST_DROP_INS).map(|name| format!("{path}.d/{name}")));
    let documents =
        Vec::from_iter(paths.filter_map(|path| yaml::parse(&(host.files)(&path)?).ok()?.into_iter().next()));
    let mut settings = settings(&documents);
    ["service-cidr", "cluster-cidr"]
        .into_iter()
        .filter(|key| own.get(key).is_some())
        .for_each(|key| settings.remove(key));
    settings.append(own);

    let mut profile = super::of_flags(&apiserver_flags(&settings), variable, host);
    let first_address = settings.all("node-ip").next().and_then(|list| list.split(',').next()?.trim().parse().ok());
    let [services, pods] = match first_address.map_or(host.family, Family::of) {
        Family::IPv4 => ["10.43.0.0/16", "10.42.0.0/16"],
        Family::IPv6 => ["fd00:43::/112", "fd00:42::/56"],
    };
    if profile.service_ranges.is_empty() {
        (profile.service_ranges, profile.ranges_assumed) = (services.parse().into_iter().collect(), true);
    }
    let configured = Vec::from_iter(settings.all("cluster-cidr").flat_map(|list| list.split(',')));
    let ranges = if configured.is_empty() { vec![pods] } else { configured };
    profile.pod_ranges = ranges.iter().filter_map(|range| range.trim().parse::<IpNet>().ok()).collect();
    profile.other_ports.extend(SERVER_PORTS);
    profile.has_kubelet = true;
    if profile.egress == Egress::Direct {
        profile.egress = match settings.get("egress-selector-mode") {
            Some("disabled") => Egress::Direct,
            // Pods on other nodes are then reached through those nodes' agents.
            Some("pod" | "cluster") => Egress::Tunnel(TunnelKind::K3sAgents),
            _ => Egress::OwnProxy,
        };
    }
    profile
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_files(variable: Option<&str>, family: Family, files: &[(&str, &str)]) -> Profile {
        let file = |path: &str| files.iter().find(|(own, _)| *own == path).map(|(_, text)| text.as_bytes().to_vec());
        let folders =
            |path: &str| files.iter().filter_map(|(own, _)| Some(own.strip_prefix(path)?[1..].into())).collect();
        let variable = |name: &str| variable.filter(|_| name == "K3S_CONFIG_FILE").map(String::from);
        profile(&Flags::default(), &variable, &Surroundings { files: &file, folders: &folders, family })
    }

    #[test]
    fn defaults_follow_the_nodes_family() {
        let ranges = |profile: Profile| format!("{:?} {:?}", profile.service_ranges, profile.pod_ranges);
        assert_eq!(ranges(of_files(None, Family::IPv4, &[])), "[10.43.0.0/16] [10.42.0.0/16]");
        assert_eq!(ranges(of_files(None, Family::IPv6, &[])), "[fd00:43::/112] [fd00:42::/56]");
        let by_address = of_files(Some("/c"), Family::IPv4, &[("/c", "node-ip: 2001:db8::1")]);
        assert_eq!(ranges(by_address), "[fd00:43::/112] [fd00:42::/56]");
    }

    #[test]
    fn drop_ins_replace_and_append_in_the_order_of_their_names() {
        let files = [
            ("/c.d/20.yml", "service-cidr+: fd00:96::/112"),
            ("/c.d/10.yaml", "service-cidr: 10.96.0.0/16"),
            ("/c.d/30.bak", "service-cidr: 1.0.0.0/8"),
            ("/c", "service-cidr: 2.0.0.0/8"),
        ];
        let found = of_files(Some("/c"), Family::IPv4, &files).service_ranges;
        assert_eq!(format!("{found:?}"), "[10.96.0.0/16, fd00:96::/112]");
    }

    #[test]
    fn the_egress_mode_decides_what_is_dialled() {
        for (text, expected) in [
            ("{}", (true, Egress::OwnProxy)),
            ("egress-selector-mode: disabled", (false, Egress::Direct)),
            ("egress-selector-mode: cluster", (true, Egress::Tunnel(TunnelKind::K3sAgents))),
            ("kube-apiserver-arg: [enable-aggregator-routing=false]", (false, Egress::OwnProxy)),
        ] {
            let found = of_files(None, Family::IPv4, &[("/etc/rancher/k3s/config.yaml", text)]);
            assert_eq!((found.dials_pods, found.egress), expected, "{text}");
        }
    }
}
