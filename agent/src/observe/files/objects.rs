//! The Kubernetes objects in files: webhooks, and all that shows whether they work and could come back.

use serde::de::DeserializeOwned;

use super::{
    FileError,
    plan::{items, text},
    yaml::Node,
};
use crate::{
    model::*,
    observe::{
        certificate_dates,
        cluster::objects::{self, Admission, Conversion, Object, Spec},
    },
};

/// The findings on many more would not fit in 1 GiB.
const MOST_WEBHOOKS: usize = 50_000;

impl Plan {
    /// Takes only admission webhooks, so that no file can have further ones read.
    pub fn add_webhooks(&mut self, documents: &[Node]) -> Result<(), FileError> {
        for document in documents {
            match text(document, &["kind"])? {
                Some(kind) if kind.ends_with("WebhookConfiguration") => self.object(kind, document)?,
                _ => self.add_webhooks(items(document, &["items"])?)?,
            }
        }
        Ok(())
    }

    /// An object of any other kind says nothing about webhooks.
    pub(super) fn object(&mut self, kind: &str, document: &Node) -> Result<(), FileError> {
        let name = text(document, &["metadata", "name"])?.unwrap_or_default();
        match kind {
            "ValidatingWebhookConfiguration" => self.admission(document, name, WebhookKind::Validating),
            "MutatingWebhookConfiguration" => self.admission(document, name, WebhookKind::Mutating),
            "CustomResourceDefinition" => self.conversion(document, name),
            "APIService" => self.aggregated(document, name),
            "Service" => self.service(document, name),
            _ => {
                if let Err(fault) = self.workload_or_state(kind, document, name) {
                    self.leave_out(fault.line, format!("this {kind} cannot be read: {}", fault.cause));
                }
                Ok(())
            }
        }
    }

    fn add_webhook(&mut self, webhook: Webhook, node: &Node) -> Result<(), FileError> {
        if self.webhooks.len() >= MOST_WEBHOOKS {
            return Err(node.fault(format!("more than {MOST_WEBHOOKS} webhooks; check them in parts")));
        }
        self.places.webhooks.insert(webhook.id.clone(), self.place(node.line()));
        self.webhooks.push(Webhook { authorities: certificate_dates::of_authorities(&webhook.trust), ..webhook });
        Ok(())
    }

    fn admission(&mut self, document: &Node, name: &str, kind: WebhookKind) -> Result<(), FileError> {
        refuse_a_removed_version(document)?;
        for node in items(document, &["webhooks"])? {
            let webhook = objects::admission(name, kind, node.to::<Admission>()?).map_err(|cause| node.fault(cause))?;
            self.add_webhook(webhook, node)?;
        }
        Ok(())
    }

    fn conversion(&mut self, document: &Node, name: &str) -> Result<(), FileError> {
        let Some(node) = document.get(&["spec", "conversion"])? else { return Ok(()) };
        refuse_a_removed_version(document)?;
        let webhook = objects::conversion(name, node.to::<Conversion>()?).map_err(|cause| node.fault(cause))?;
        webhook.map_or(Ok(()), |webhook| self.add_webhook(webhook, node))
    }

    fn aggregated(&mut self, document: &Node, name: &str) -> Result<(), FileError> {
        let spec = document.get(&["spec"])?.map(Node::to::<Spec>).transpose()?;
        let Some(api) = spec.and_then(|spec| objects::aggregated(name, spec)) else { return Ok(()) };
        refuse_a_removed_version(document)?;
        let status = document.get(&["status"])?.map(Node::to::<ObjectStatus>).transpose()?;
        let availability = status.and_then(|status| status.availability(&api.server));
        self.add_webhook(Webhook { availability, ..api }, document)
    }

    /// Any other kind of that name is left alone.
    fn service(&mut self, document: &Node, name: &str) -> Result<(), FileError> {
        if text(document, &["apiVersion"])?.is_some_and(|version| version != "v1") {
            return Ok(());
        }
        let mut service = Service {
            external_name: text(document, &["spec", "externalName"])?.map(String::from),
            selector: labels(document, &["spec", "selector"])?,
            ..Service::default()
        };
        for port in items(document, &["spec", "ports"])? {
            if text(port, &["protocol"])?.is_none_or(|protocol| protocol == "TCP") {
                let name = text(port, &["name"])?.unwrap_or_default();
                service
                    .ports
                    .extend(text(port, &["port"])?.and_then(|number| Some((number.parse().ok()?, name.into()))));
            }
        }
        self.services.insert(ServiceName::new(namespace(document)?, name), service);
        Ok(())
    }

    fn workload_or_state(&mut self, kind: &str, document: &Node, name: &str) -> Result<(), FileError> {
        let group =
            text(document, &["apiVersion"])?.and_then(|version| version.split_once('/')).map(|(group, _)| group);
        let workload = |kind| document.to().map(|workload| Workload { kind, ..workload });
        // The items of a list that the API has printed have no apiVersion.
        match (kind, group) {
            ("Deployment", None | Some("apps")) => self.objects.workloads.push(workload(WorkloadKind::Deployment)?),
            ("StatefulSet", None | Some("apps")) => self.objects.workloads.push(workload(WorkloadKind::StatefulSet)?),
            ("DaemonSet", None | Some("apps")) => self.objects.workloads.push(workload(WorkloadKind::DaemonSet)?),
            ("ReplicaSet" | "ControllerRevision", None | Some("apps")) => add(&mut self.objects.revisions, document)?,
            ("PodDisruptionBudget", None | Some("policy")) => add(&mut self.objects.budgets, document)?,
            ("HorizontalPodAutoscaler", None | Some("autoscaling")) => {
                self.objects.autoscaled.extend(text(document, &["spec", "scaleTargetRef", "name"])?.map(String::from));
            }
            ("Node", None) => add(&mut self.objects.nodes, document)?,
            ("Event", None) => self.objects.events.push((namespace(document)?.into(), document.to()?)),
            // One with no phase is a manifest, and has never run.
            ("Pod", None) if document.get(&["status", "phase"])?.is_some() => {
                add(&mut self.objects.pods, document)?;
                self.pods.entry(namespace(document)?.into()).or_default().push(document.to::<Object>()?.pod());
            }
            ("Namespace", None) => {
                let own = labels(document, &["metadata", "labels"])?;
                let all = own
                    .iter()
                    .chain(name_label(name).iter())
                    .map(|(key, value)| (key.clone(), value.clone()))
                    .collect();
                self.namespaces.insert(name.into(), all);
            }
            ("EndpointSlice", None | Some("discovery.k8s.io")) => {
                let Some(service) = text(document, &["metadata", "labels", "kubernetes.io/service-name"])? else {
                    return Ok(());
                };
                let endpoints = document.to::<Object>()?.endpoints();
                self.endpoints.entry(ServiceName::new(namespace(document)?, service)).or_default().extend(endpoints);
            }
            ("Config", None) => {
                let why = "a kubeconfig does not say what its server is for. Pass the apiserver's pod, which names it";
                self.leave_out(document.line(), why.into());
            }
            _ => {}
        }
        Ok(())
    }
}

fn add<T: DeserializeOwned>(all: &mut Vec<T>, document: &Node) -> Result<(), FileError> {
    all.push(document.to()?);
    Ok(())
}

fn namespace(document: &Node) -> Result<&str, FileError> {
    Ok(text(document, &["metadata", "namespace"])?.unwrap_or_default())
}

fn labels(document: &Node, path: &[&str]) -> Result<Labels, FileError> {
    let entries = document.get(path)?.into_iter().flat_map(Node::entries);
    Ok(entries.filter_map(|(key, value)| Some((key.to_owned(), value.text()?.to_owned()))).collect())
}

/// Its fields had other defaults, so it must not be read as version 1.
fn refuse_a_removed_version(document: &Node) -> Result<(), FileError> {
    match document.get(&["apiVersion"])? {
        Some(node) if node.text().is_some_and(|version| version.ends_with(".k8s.io/v1beta1")) => {
            Err(node.fault("v1beta1 was removed in 1.22, so no cluster takes this object; convert it to v1"))
        }
        _ => Ok(()),
    }
}
