//! The cluster files of kind, k0s, Talos and Cluster API.

use super::{
    FileError,
    plan::{add_arguments, embedded, extra_arguments, items, or_default, ranges, text},
    yaml::Node,
};
use crate::{
    model::{Plan, PlannedNetworks},
    observe::{cluster::objects, profile::Flags},
};

impl Plan {
    /// Several projects have a kind named `Cluster`.
    pub(super) fn cluster(&mut self, document: &Node) -> Result<(), FileError> {
        match text(document, &["apiVersion"])?.and_then(|version| version.split('/').next()) {
            Some("kind.x-k8s.io") => self.kind(document),
            Some("cluster.x-k8s.io") => self.cluster_api(document),
            Some("k0sctl.k0sproject.io") => self.k0s(document.get(&["spec", "k0s", "config"])?.unwrap_or(document)),
            Some("k0s.k0sproject.io") => self.k0s(document),
            _ => Ok(()),
        }
    }

    fn kind(&mut self, document: &Node) -> Result<(), FileError> {
        let family = document.get(&["networking", "ipFamily"])?;
        let [service, pod] = match family.and_then(Node::text).unwrap_or("ipv4") {
            "ipv4" => ["10.96.0.0/16", "10.244.0.0/16"],
            "ipv6" => ["fd00:10:96::/112", "fd00:10:244::/56"],
            "dual" => ["10.96.0.0/16,fd00:10:96::/112", "10.244.0.0/16,fd00:10:244::/56"],
            _ => return Err(family.unwrap_or(document).fault("ipFamily should be ipv4, ipv6 or dual")),
        };
        let service = or_default(ranges(document, &["networking", "serviceSubnet"])?, service);
        let pod = or_default(ranges(document, &["networking", "podSubnet"])?, pod);
        let masters = items(document, &["nodes"])?
            .iter()
            .filter(|node| node.find(&["role"]).and_then(Node::text) != Some("worker"));
        let (mut flags, mut mounts) = (Flags::default(), Vec::new());
        for part in [document].into_iter().chain(masters) {
            for mount in items(part, &["extraMounts"])? {
                mounts.extend(text(mount, &["containerPath"])?.zip(text(mount, &["hostPath"])?));
            }
            for patch in items(part, &["kubeadmConfigPatches"])? {
                for inner in embedded(patch)? {
                    add_arguments(&mut flags, inner.find(&["apiServer", "extraArgs"]));
                }
            }
        }
        self.apiserver_with_mounts(PlannedNetworks { machine: Vec::new(), service, pod }, &flags, None, &mounts);
        Ok(())
    }

    fn cluster_api(&mut self, document: &Node) -> Result<(), FileError> {
        let blocks = |key| ranges(document, &["spec", "clusterNetwork", key, "cidrBlocks"]);
        self.api_names.extend(
            text(document, &["spec", "controlPlaneEndpoint", "host"])?
                .filter(|host| !host.is_empty())
                .map(String::from),
        );
        let networks = PlannedNetworks {
            machine: Vec::new(),
            service: or_default(blocks("services")?, "10.96.0.0/12"),
            pod: blocks("pods")?,
        };
        self.apiserver(networks, &Flags::default(), None);
        Ok(())
    }

    pub(super) fn k0s(&mut self, document: &Node) -> Result<(), FileError> {
        if text(document, &["apiVersion"])?.is_some_and(|version| !version.contains("k0sproject.io")) {
            return Ok(());
        }
        let is_dual = text(document, &["spec", "network", "dualStack", "enabled"])? == Some("true");
        let both = |key, default, second| {
            let second =
                if is_dual { ranges(document, &["spec", "network", "dualStack", second])? } else { Vec::new() };
            Ok([or_default(ranges(document, &["spec", "network", key])?, default), second].concat())
        };
        let (service, pod) =
            (both("serviceCIDR", "10.96.0.0/12", "IPv6serviceCIDR")?, both("podCIDR", "10.244.0.0/16", "IPv6podCIDR")?);
        let (flags, chosen) = extra_arguments(document.get(&["spec", "api", "extraArgs"])?)?;
        self.api_names.extend(text(document, &["spec", "api", "externalAddress"])?.map(String::from));
        self.apiserver(PlannedNetworks { machine: Vec::new(), service: chosen.unwrap_or(service), pod }, &flags, None);
        Ok(())
    }

    /// From Talos 1.14 on, the networks and the apiserver each have a document of their own, beside the machine's.
    pub(super) fn talos(&mut self, documents: &[Node]) -> Result<(), FileError> {
        let of_kind = |kind| {
            let is_it = |it: &&Node| {
                ["apiVersion", "kind"].map(|key| it.find(&[key]).and_then(Node::text)) == [Some("v1alpha1"), Some(kind)]
            };
            documents.iter().find(is_it)
        };
        let (network, apiserver) = (of_kind("KubeNetworkConfig"), of_kind("KubeAPIServerConfig"));
        let machines = documents.iter().filter(|document| document.find(&["kind"]).is_none());
        let mut clusters = Vec::from_iter(
            machines.filter_map(|machine| machine.find(&["cluster"])).filter(|it| it.is_map()).map(Some),
        );
        if clusters.is_empty() && network.is_some() {
            clusters.push(None);
        }
        for cluster in clusters {
            let part = |key| cluster.map_or(Ok(None), |cluster| cluster.get(&[key]));
            let (network, apiserver) = (network.or(part("network")?), apiserver.or(part("apiServer")?));
            let setting = |key| apiserver.map_or(Ok(None), |apiserver| apiserver.get(&[key]));
            let subnets =
                |key, default| Ok(or_default(network.map_or(Ok(Vec::new()), |it| ranges(it, &[key]))?, default));
            let (service, pod) = (subnets("serviceSubnets", "10.96.0.0/12")?, subnets("podSubnets", "10.244.0.0/16")?);
            let (flags, chosen) = extra_arguments(setting("extraArgs")?)?;
            let endpoint = part("controlPlane")?.map_or(Ok(None), |it| text(it, &["endpoint"]))?;
            self.api_names.extend(endpoint.and_then(|url| objects::host_and_port(url).ok()).map(|(host, _)| host));
            let networks = PlannedNetworks { machine: Vec::new(), service: chosen.unwrap_or(service), pod };
            self.apiserver(networks, &flags, setting("env")?);
        }
        Ok(())
    }
}
