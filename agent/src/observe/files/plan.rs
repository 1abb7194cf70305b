//! What `check --from` takes from each kind of configuration file.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use ipnet::IpNet;

use super::{FileError, yaml::Node};
use crate::{
    model::{Plan, PlannedNetworks, Profile, Service, ServiceName, WebhookKind},
    observe::{
        cluster::objects::{self, Admission, Conversion, Spec},
        profile::{self, Flags, k3s},
    },
};

/// The findings on many more would not fit in 1 GiB.
const MOST_WEBHOOKS: usize = 50_000;

impl Plan {
    /// Adds a file, or as kubectl does each manifest in a folder.
    pub fn read(&mut self, path: &Path) -> anyhow::Result<()> {
        let size = |plan: &Self| plan.networks.len() + plan.webhooks.len();
        let (before, is_manifest) = (size(self), |path: &PathBuf| {
            path.extension().is_some_and(|it| ["yaml", "yml", "json"].iter().any(|own| it == *own))
        });
        let files = match std::fs::read_dir(path) {
            Ok(entries) => entries.flatten().map(|entry| entry.path()).filter(is_manifest).collect(),
            Err(_) => BTreeSet::from([path.to_owned()]),
        };
        files.iter().try_for_each(|file| super::read(file, |documents| self.add(documents)))?;
        anyhow::ensure!(
            size(self) > before,
            "{}: line 1: nothing to check: expected objects that configure webhooks, the kube-apiserver pod, or the cluster's \
 configuration for kubeadm, OpenShift, k3s, RKE2, k0s, kind, Talos or Cluster API",
            super::name(path)
        );
        Ok(())
    }

    pub fn add(&mut self, documents: Vec<Node>) -> Result<(), FileError> {
        self.talos(&documents)?;
        documents
            .into_iter()
            .try_for_each(|document| document.items().iter().try_for_each(|item| self.document(item, None)))
    }

    /// Takes only admission webhooks, so that no file can have further ones read.
    pub fn add_webhooks(&mut self, documents: &[Node]) -> Result<(), FileError> {
        for document in documents {
            let name = text(document, &["metadata", "name"])?.unwrap_or_default();
            match text(document, &["kind"])? {
                Some("ValidatingWebhookConfiguration") => self.admission(document, name, WebhookKind::Validating)?,
                Some("MutatingWebhookConfiguration") => self.admission(document, name, WebhookKind::Mutating)?,
                _ => self.add_webhooks(items(document, &["items"])?)?,
            }
        }
        Ok(())
    }

    /// The API leaves the kind out of a list's items, so it is `implied` by the list's.
    fn document(&mut self, document: &Node, implied: Option<&str>) -> Result<(), FileError> {
        let name = text(document, &["metadata", "name"])?.unwrap_or_default();
        match text(document, &["kind"])?.or(implied) {
            Some(kind) if kind.ends_with("List") => {
                let implied = kind.strip_suffix("List").filter(|kind| !kind.is_empty());
                items(document, &["items"])?.iter().try_for_each(|item| self.document(item, implied))?;
            }
            Some("ValidatingWebhookConfiguration") => self.admission(document, name, WebhookKind::Validating)?,
            Some("MutatingWebhookConfiguration") => self.admission(document, name, WebhookKind::Mutating)?,
            Some("CustomResourceDefinition") => {
                if let Some(node) = document.get(&["spec", "conversion"])? {
                    self.webhooks.extend(
                        objects::conversion(name, node.to::<Conversion>()?).map_err(|cause| node.fault(cause))?,
                    );
                }
            }
            Some("APIService") => self.webhooks.extend(
                document
                    .get(&["spec"])?
                    .map(Node::to::<Spec>)
                    .transpose()?
                    .and_then(|spec| objects::aggregated(name, spec)),
            ),
            Some("ClusterConfiguration") => self.kubeadm(document)?,
            Some("Cluster") => self.cluster(document)?,
            Some("ClusterConfig") => self.k0s(document)?,
            Some("Service") => self.service(document, name)?,
            Some("Pod") => self.static_pod(document)?,
            // kubeadm and OpenShift keep their configuration in the cluster like this.
            Some("ConfigMap") => {
                for key in ["ClusterConfiguration", "install-config"] {
                    let Some((node, inner)) = document.get(&["data", key])?.and_then(|node| Some((node, node.text()?)))
                    else {
                        continue;
                    };
                    let shift = |fault: FileError| FileError { line: node.line() + fault.line - 1, ..fault };
                    super::yaml::parse(inner.as_bytes())
                        .and_then(|inner| inner.iter().try_for_each(|inner| self.document(inner, None)))
                        .map_err(shift)?;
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
            _ => {}
        }
        Ok(())
    }

    fn admission(&mut self, document: &Node, name: &str, kind: WebhookKind) -> Result<(), FileError> {
        for node in items(document, &["webhooks"])? {
            if self.webhooks.len() >= MOST_WEBHOOKS {
                return Err(node.fault(format!("more than {MOST_WEBHOOKS} webhooks; check them in parts")));
            }
            self.webhooks
                .push(objects::admission(name, kind, node.to::<Admission>()?).map_err(|cause| node.fault(cause))?);
        }
        Ok(())
    }

    /// Of a Service only the ports matter, and any other kind of that name is left alone.
    fn service(&mut self, document: &Node, name: &str) -> Result<(), FileError> {
        if text(document, &["apiVersion"])?.is_some_and(|version| version != "v1") {
            return Ok(());
        }
        let mut service = Service {
            external_name: text(document, &["spec", "externalName"])?.map(String::from),
            ..Service::default()
        };
        for port in items(document, &["spec", "ports"])? {
            if text(port, &["protocol"])?.is_none_or(|protocol| protocol == "TCP") {
                service
                    .ports
                    .extend(text(port, &["port"])?.and_then(|number| Some((number.parse().ok()?, String::new()))));
            }
        }
        let namespace = text(document, &["metadata", "namespace"])?.unwrap_or_default();
        self.services.insert(ServiceName::new(namespace, name), service);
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
        self.networks.push(networks);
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
        let variables = || environment.into_iter().flat_map(Node::entries).chain(named_values(environment));
        let variable =
            |wanted: &str| variables().filter(|(name, _)| *name == wanted).last()?.1.text().map(str::to_owned);
        let file = |path: &str| {
            std::fs::metadata(path)
                .is_ok_and(|about| about.is_file() && about.len() < 1 << 20)
                .then(|| std::fs::read(path).ok())?
        };
        self.apiservers.push(Profile {
            service_ranges: networks.service.clone(),
            ..profile::of_flags(flags, &variable, &profile::Surroundings::of_files(&file))
        });
        self.networks.push(networks);
    }
}

pub(super) fn text<'a>(node: &'a Node, path: &[&str]) -> Result<Option<&'a str>, FileError> {
    Ok(node.get(path)?.and_then(Node::text))
}

fn items<'a>(node: &'a Node, path: &[&str]) -> Result<&'a [Node], FileError> {
    Ok(node.get(path)?.map(Node::items).unwrap_or_default())
}

/// An apiserver's flags, as a map or as a list of names and values, and the service ranges if they are among them.
pub(super) fn extra_arguments(arguments: Option<&Node>) -> Result<(Flags, Option<Vec<IpNet>>), FileError> {
    let (mut flags, mut service) = (Flags::default(), None);
    for (name, value) in arguments.iter().flat_map(|node| node.entries()).chain(named_values(arguments)) {
        flags.push(name, value.text().unwrap_or_default());
        if name == "service-cluster-ip-range" {
            service = Some(ranges(value, &[])?);
        }
    }
    Ok((flags, service))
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
