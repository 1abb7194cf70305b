//! What `check --from` takes from each kind of configuration file.

use std::path::Path;

use ipnet::IpNet;

use super::{FileError, yaml::Node};
use crate::{
    model::{Place, Places, Plan, PlannedNetworks, Profile},
    observe::{
        cluster::objects,
        profile::{self, Flags, k3s},
    },
};

/// The apiserver's flags whose files configure webhooks.
const FILES_OF_WEBHOOKS: [&str; 4] = [
    "authorization-config",
    "authorization-webhook-config-file",
    "authentication-token-webhook-config-file",
    "audit-webhook-config-file",
];

impl Plan {
    /// `file` is how findings name it.
    pub fn add_file(&mut self, file: &str, bytes: &[u8]) -> Result<(), FileError> {
        super::yaml::parse_in_parts(bytes, |documents| self.add(file, documents))
    }

    fn add(&mut self, file: &str, documents: Vec<Node>) -> Result<(), FileError> {
        self.places.reading = Place { file: file.into(), line: documents.first().map_or(1, Node::line) };
        self.talos(&documents)?;
        documents
            .into_iter()
            .try_for_each(|document| document.items().iter().try_for_each(|item| self.document(item, None)))
    }

    /// A line of the file that is being read.
    pub(super) fn place(&self, line: usize) -> Place {
        Place { line, ..self.places.reading.clone() }
    }

    pub(super) fn leave_out(&mut self, line: usize, why: String) {
        self.left_out.push((format!("{}:{line}", self.places.reading.file), why));
    }

    fn add_networks(&mut self, networks: PlannedNetworks) {
        let Places { ranges, cluster, reading, .. } = &mut self.places;
        cluster.get_or_insert_with(|| reading.clone());
        for range in [&networks.machine, &networks.service, &networks.pod].into_iter().flatten() {
            ranges.entry(*range).or_insert_with(|| reading.clone());
        }
        self.networks.push(networks);
    }

    /// The API leaves the kind out of a list's items, so it is `implied` by the list's.
    fn document(&mut self, document: &Node, implied: Option<&str>) -> Result<(), FileError> {
        self.places.reading.line = document.line();
        self.any_kind(document, implied)
    }

    fn any_kind(&mut self, document: &Node, implied: Option<&str>) -> Result<(), FileError> {
        let name = text(document, &["metadata", "name"])?.unwrap_or_default();
        match text(document, &["kind"])?.or(implied) {
            Some(kind) if kind.ends_with("List") => {
                let implied = kind.strip_suffix("List").filter(|kind| !kind.is_empty());
                items(document, &["items"])?.iter().try_for_each(|item| self.document(item, implied))?;
            }
            Some("ClusterConfiguration") => self.kubeadm(document)?,
            Some("Cluster" | "cluster") => self.cluster(document)?,
            Some("ClusterConfig") => self.k0s(document)?,
            Some("Pod") => {
                self.static_pod(document)?;
                self.object("Pod", document)?;
            }
            // kubeadm and OpenShift keep their configuration in the cluster like this.
            Some("ConfigMap") => {
                for key in ["ClusterConfiguration", "install-config"] {
                    let Some(node) = document.get(&["data", key])? else { continue };
                    embedded(node)?
                        .iter()
                        .try_for_each(|inner| self.any_kind(inner, None))
                        .map_err(|fault| within(node, fault))?;
                }
            }
            None | Some("InstallConfig")
                if document.get(&["baseDomain"])?.is_some() || document.get(&["networking"])?.is_some() =>
            {
                self.openshift(document, name)?
            }
            // `talos` has read it.
            None if document.get(&["cluster"])?.is_some_and(Node::is_map) => {}
            None if document
                .find(&["webhooks"])
                .is_some_and(|list| list.items().iter().any(|it| it.find(&["clientConfig"]).is_some()))
                || document.find(&["metadata", "name"]).is_some() =>
            {
                return Err(document.fault(
                    "this object has no kind, so what it is cannot be told; `kubectl get -o yaml` keeps the kind",
                ));
            }
            None if document.find(&["items"]).is_some() => {
                items(document, &["items"])?.iter().try_for_each(|item| self.document(item, None))?;
            }
            None if document.is_map() => self.k3s(document)?,
            Some(kind) => self.object(kind, document)?,
            None => {}
        }
        Ok(())
    }

    fn openshift(&mut self, document: &Node, name: &str) -> Result<(), FileError> {
        let list = |key, old_key| {
            Ok([ranges(document, &["networking", key])?, ranges(document, &["networking", old_key])?].concat())
        };
        let service = list("serviceNetwork", "serviceCIDR")?;
        let networks = PlannedNetworks {
            machine: list("machineNetwork", "machineCIDR")?,
            service: or_default(service, "172.30.0.0/16"),
            pod: list("clusterNetwork", "clusterNetworks")?,
        };
        self.add_networks(networks);
        self.api_names.extend(
            text(document, &["baseDomain"])?
                .filter(|_| !name.is_empty())
                .map(|domain| format!("api-int.{name}.{domain}")),
        );
        Ok(())
    }

    fn kubeadm(&mut self, document: &Node) -> Result<(), FileError> {
        let (flags, chosen) = extra_arguments(document.get(&["apiServer", "extraArgs"])?)?;
        let service = chosen.map_or_else(|| ranges(document, &["networking", "serviceSubnet"]), Ok)?;
        let endpoint = text(document, &["controlPlaneEndpoint"])?
            .and_then(|endpoint| objects::host_and_port(&format!("https://{endpoint}")).ok());
        self.api_names.extend(endpoint.map(|(host, _)| host));
        let networks = PlannedNetworks {
            machine: Vec::new(),
            service: or_default(service, "10.96.0.0/12"),
            pod: ranges(document, &["networking", "podSubnet"])?,
        };
        self.apiserver(networks, &flags, document.get(&["apiServer", "extraEnvs"])?);
        Ok(())
    }

    fn static_pod(&mut self, document: &Node) -> Result<(), FileError> {
        for container in items(document, &["spec", "containers"])? {
            let nodes: Vec<_> = items(container, &["command"])?.iter().chain(items(container, &["args"])?).collect();
            // The command may be one line of shell.
            let words = || {
                nodes.iter().flat_map(|node| {
                    split_shell(node.text().unwrap_or_default()).into_iter().map(move |word| (*node, word))
                })
            };
            if text(container, &["name"])? != Some("kube-apiserver")
                && !words().any(|(_, word)| word.rsplit('/').next() == Some("kube-apiserver"))
            {
                continue;
            }
            let flags = Flags::parse(&words().map(|(_, word)| word).collect::<Vec<_>>());
            if flags.get("openshift-config").is_some() {
                return Err(container
                    .fault("this apiserver's ranges are in OpenShift's own configuration: pass the install-config"));
            }
            let place = words()
                .rfind(|(_, word)| word.contains("service-cluster-ip-range"))
                .map_or(container, |(node, _)| node);
            let service = parse_ranges(flags.get("service-cluster-ip-range").unwrap_or("10.0.0.0/24"), place)?;
            self.apiserver(PlannedNetworks { service, ..PlannedNetworks::default() }, &flags, container.get(&["env"])?);
        }
        Ok(())
    }

    fn k3s(&mut self, document: &Node) -> Result<(), FileError> {
        let telling = [
            "service-cidr",
            "cluster-cidr",
            "kube-apiserver-arg",
            "tls-san",
            "cluster-init",
            "write-kubeconfig-mode",
            "cni",
        ];
        if !document.entries().any(|(key, _)| telling.contains(&key.trim_end_matches('+'))) {
            return Ok(());
        }
        // In a drop-in file, `key+` appends.
        let list = |key: &str| Ok([ranges(document, &[key])?, ranges(document, &[&format!("{key}+")])?].concat());
        let addresses = document.get(&["node-ip"])?.map(Node::texts).unwrap_or_default();
        let machine = addresses
            .iter()
            .flat_map(|list| list.split(','))
            .filter_map(|ip| ip.trim().parse::<std::net::IpAddr>().ok())
            .map(IpNet::from)
            .collect();
        let networks = PlannedNetworks {
            machine,
            service: or_default(list("service-cidr")?, "10.43.0.0/16"),
            pod: list("cluster-cidr")?,
        };
        self.apiserver(networks, &k3s::apiserver_flags(&k3s::settings([document])), None);
        Ok(())
    }

    pub(super) fn apiserver(&mut self, networks: PlannedNetworks, flags: &Flags, environment: Option<&Node>) {
        self.apiserver_with_mounts(networks, flags, environment, &[]);
    }

    /// `mounts` has paths as the apiserver sees them, each with that on this machine.
    pub(super) fn apiserver_with_mounts(
        &mut self,
        networks: PlannedNetworks,
        flags: &Flags,
        environment: Option<&Node>,
        mounts: &[(&str, &str)],
    ) {
        let variables = || environment.into_iter().flat_map(Node::entries).chain(named_values(environment));
        let variable =
            |wanted: &str| variables().filter(|(name, _)| *name == wanted).last()?.1.text().map(str::to_owned);
        let file = |path: &str| {
            let on_this_machine = |(inside, outside): &(&str, &str)| {
                let rest = Path::new(path).strip_prefix(inside).ok()?;
                Some(Path::new(outside).components().chain(rest.components()).collect())
            };
            let path: std::path::PathBuf = mounts.iter().find_map(on_this_machine).unwrap_or(path.into());
            std::fs::metadata(&path)
                .is_ok_and(|about| about.is_file() && about.len() < 1 << 20)
                .then(|| std::fs::read(path).ok())?
        };
        for flag in
            FILES_OF_WEBHOOKS.into_iter().filter(|flag| flags.get(flag).is_some_and(|path| file(path).is_none()))
        {
            let why = format!("the file of --{flag} is not on this machine, so its webhook is untested");
            self.leave_out(self.places.reading.line, why);
        }
        self.apiservers.push(Profile {
            service_ranges: networks.service.clone(),
            ..profile::of_flags(flags, &variable, &profile::Surroundings::of_files(&file))
        });
        self.add_networks(networks);
    }
}

pub(super) fn text<'a>(node: &'a Node, path: &[&str]) -> Result<Option<&'a str>, FileError> {
    Ok(node.get(path)?.and_then(Node::text))
}

pub(super) fn items<'a>(node: &'a Node, path: &[&str]) -> Result<&'a [Node], FileError> {
    Ok(node.get(path)?.map(Node::items).unwrap_or_default())
}

/// An apiserver's flags, as a map or as a list of names and values, and the service ranges if they are among them.
pub(super) fn extra_arguments(arguments: Option<&Node>) -> Result<(Flags, Option<Vec<IpNet>>), FileError> {
    let mut flags = Flags::default();
    add_arguments(&mut flags, arguments);
    let given = arguments_in(arguments).filter(|(name, _)| *name == "service-cluster-ip-range").last();
    Ok((flags, given.map(|(_, value)| ranges(value, &[])).transpose()?))
}

pub(super) fn add_arguments(flags: &mut Flags, arguments: Option<&Node>) {
    arguments_in(arguments).for_each(|(name, value)| flags.push(name, value.text().unwrap_or_default()));
}

fn arguments_in(arguments: Option<&Node>) -> impl Iterator<Item = (&str, &Node)> {
    arguments.into_iter().flat_map(Node::entries).chain(named_values(arguments))
}

/// The documents in a string. An error has its line in the outer file.
pub(super) fn embedded(node: &Node) -> Result<Vec<Node>, FileError> {
    super::yaml::parse(node.exact_text().unwrap_or_default().as_bytes()).map_err(|fault| within(node, fault))
}

fn within(outer: &Node, fault: FileError) -> FileError {
    FileError { line: outer.line() + fault.line - 1, ..fault }
}

fn named_values(list: Option<&Node>) -> impl Iterator<Item = (&str, &Node)> {
    list.into_iter()
        .flat_map(Node::items)
        .filter_map(|item| Some((item.find(&["name"])?.text()?, item.find(&["value"])?)))
}

/// A flag stays whole, since its value may have spaces after its commas.
fn split_shell(word: &str) -> Vec<&str> {
    if word.starts_with("--") || word.contains(", ") && !word.contains(" --") {
        vec![word]
    } else {
        word.split_whitespace().collect()
    }
}

pub(super) fn or_default(ranges: Vec<IpNet>, default: &str) -> Vec<IpNet> {
    if ranges.is_empty() { default.split(',').filter_map(|range| range.parse().ok()).collect() } else { ranges }
}

/// Every range in a string, a list of strings, or a list of maps with a `cidr`.
pub(super) fn ranges(node: &Node, path: &[&str]) -> Result<Vec<IpNet>, FileError> {
    let mut all = Vec::new();
    for item in items(node, path)? {
        let value = if item.is_map() {
            item.get(&["cidr"])?.ok_or_else(|| item.fault("this entry has no cidr"))?
        } else {
            item
        };
        all.extend(parse_ranges(
            value.text().ok_or_else(|| value.fault("expected a CIDR, such as 10.96.0.0/16"))?,
            value,
        )?);
    }
    Ok(all)
}

fn parse_ranges(list: &str, place: &Node) -> Result<Vec<IpNet>, FileError> {
    let entries = list.split(|c: char| c == ',' || c.is_whitespace()).filter(|entry| !entry.is_empty());
    let parse = |entry: &str| {
        // Only what is plainly an address is safe to repeat.
        let plain = entry.len() <= 44
            && entry.matches(['.', ':']).count() >= 2
            && entry.chars().all(|c| c.is_ascii_hexdigit() || ".:/".contains(c));
        let what = if plain { entry } else { "this value" };
        entry
            .parse::<IpNet>()
            .map(|range| range.trunc())
            .map_err(|_| place.fault(format!("{what} is not a CIDR, such as 10.96.0.0/16 or fd00:96::/112")))
    };
    entries.map(parse).collect()
}
