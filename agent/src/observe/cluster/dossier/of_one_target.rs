//! What goes into one target's dossier.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use serde::de::DeserializeOwned;

use super::{
    Access, logs,
    requests::{ListRequest, Lists},
    secrets,
};
use crate::{model::*, observe::profile};

const MOST_WORKLOADS: usize = 4;
const MOST_NODES: usize = 6;
const MOST_MOUNTS: usize = 6;
const MASTER_LABEL: &str = "node-role.kubernetes.io/control-plane";

pub struct Gathering<'a> {
    pub request: &'a DossierRequest,
    pub access: Access,
    /// The lists that are shared by all the targets of a batch, and by those in this namespace.
    pub cluster: &'a Lists<'a>,
    pub namespace: &'a Lists<'a>,
    /// Whether many targets fail in this namespace, and in all.
    pub is_shared: bool,
    pub is_a_disaster: bool,
}

impl Gathering<'_> {
    pub async fn dossier(&self) -> Dossier {
        if self.request.concern == Concern::Restart {
            return self.for_a_restart().await;
        }
        let mut dossier = Dossier::default();
        (dossier.pods, dossier.workloads, dossier.services) =
            tokio::join!(self.pods(), self.workloads(), self.services());
        if self.is_about(Concern::Network) {
            (dossier.nodes, dossier.network_pods) = self.network(&dossier).await;
            dossier.policies = self.list("networking.k8s.io", "networkpolicies").await;
        }
        if self.is_about(Concern::Pods) || self.is_about(Concern::Certificate) {
            (dossier.revisions, dossier.logs, dossier.configurations) =
                tokio::join!(self.revisions(&dossier), self.logs(&dossier), self.configurations());
            dossier.certificates = self.certificates(&dossier).await;
            (dossier.events, dossier.job_pods, dossier.secrets, dossier.config_maps, dossier.apiservers) = tokio::join!(
                self.events(&dossier),
                self.job_pods(&dossier),
                self.secrets(&dossier),
                self.config_maps(&dossier),
                self.apiservers(&dossier)
            );
            dossier.issuers = self.issuers(&dossier).await;
            if let Some(nodes) = self.nodes_for_pods_that_are_not_ready(&dossier).await {
                dossier.nodes = nodes;
            }
        }
        dossier
    }

    /// For a target that works. The parts that say why are read only once something is seen to be wrong.
    async fn for_a_restart(&self) -> Dossier {
        let mut dossier = Dossier::default();
        (dossier.workloads, dossier.network_workloads) = tokio::join!(self.workloads(), self.network_workloads());
        if !dossier.workloads.items().iter().any(|workload| self.makes_its_pods(workload)) {
            return dossier;
        }
        let nodes = async { Part::clone(&*self.cluster.get(ListRequest::new("", "nodes", None)).await) };
        (dossier.pods, dossier.budgets, dossier.nodes, dossier.secrets, dossier.config_maps) = tokio::join!(
            self.pods(),
            self.list("policy", "poddisruptionbudgets"),
            nodes,
            self.secrets(&dossier),
            self.config_maps(&dossier)
        );
        let lacks_a_secret = self.mounted(&dossier, MountKind::Secret).len() > dossier.secrets.items().len()
            && dossier.secrets.is_whole();
        if lacks_a_secret || dossier.pods.items().iter().any(|pod| pod.status.holds("Ready").is_none()) {
            (dossier.revisions, dossier.logs, dossier.certificates, dossier.services) = tokio::join!(
                self.revisions(&dossier),
                self.logs(&dossier),
                self.certificates(&dossier),
                self.services()
            );
            (dossier.events, dossier.issuers) = tokio::join!(self.events(&dossier), self.issuers(&dossier));
        }
        dossier
    }

    async fn network_workloads(&self) -> Part<Workload> {
        if !self.request.webhooks.iter().any(Webhook::fails_closed_on_new_pods) {
            return Part::NotNeeded;
        }
        self.cluster.get(ListRequest::new("apps", "daemonsets", None)).await.map(|workload: &Workload| {
            is_part_of_the_network(&workload.metadata.name)
                .then(|| Workload { kind: WorkloadKind::DaemonSet, ..workload.clone() })
        })
    }

    fn is_about(&self, concern: Concern) -> bool {
        self.request.concern.covers(concern)
    }

    fn in_namespace(&self, group: &str, resource: &str) -> ListRequest {
        ListRequest::new(group, resource, Some(self.request.service.parts().0))
    }

    async fn list<T: Clone + DeserializeOwned + 'static>(&self, group: &str, resource: &str) -> Part<T> {
        Part::clone(&*self.namespace.get(self.in_namespace(group, resource)).await)
    }

    /// A list that other targets share is narrowed here, and not by the API.
    fn selecting(&self, labels: &Labels) -> Option<String> {
        (!self.is_shared && !labels.is_empty()).then(|| label_selector(labels))
    }

    async fn pods(&self) -> Part<PodObject> {
        let selector = &self.request.selector;
        if selector.is_empty() {
            return Part::NotNeeded;
        }
        let listed = self.namespace.get(self.in_namespace("", "pods").with_labels(self.selecting(selector))).await;
        listed.only(|pod: &PodObject| is_selected(selector, &pod.metadata.labels))
    }

    /// Nearly all webhooks are Deployments, so the other kinds are read only if none of those is the target's.
    async fn workloads(&self) -> Part<Workload> {
        if self.request.concern == Concern::Network {
            return Part::NotNeeded;
        }
        let deployments = self.workloads_of(WorkloadKind::Deployment).await;
        if deployments.items().iter().any(|workload| self.makes_its_pods(workload)) {
            return deployments;
        }
        let others = join_all([WorkloadKind::StatefulSet, WorkloadKind::DaemonSet].map(|kind| self.workloads_of(kind)));
        [deployments].into_iter().chain(others.await).collect()
    }

    fn makes_its_pods(&self, workload: &Workload) -> bool {
        workload.makes_pods_for(&self.request.selector)
    }

    async fn workloads_of(&self, kind: WorkloadKind) -> Part<Workload> {
        let listed = self.namespace.get(self.in_namespace("apps", &format!("{kind}s").to_lowercase())).await;
        let has_its_own = listed.items().iter().any(|workload| self.makes_its_pods(workload));
        let comes_close = |workload: &Workload| {
            let labels = &workload.spec.template.metadata.labels;
            self.request.selector.iter().any(|(key, value)| labels.get(key) == Some(value))
                || are_alike(&workload.metadata.name, self.request.service.parts().1)
        };
        listed.map(|workload: &Workload| {
            let is_kept = if has_its_own { self.makes_its_pods(workload) } else { comes_close(workload) };
            is_kept.then(|| Workload { kind, ..workload.clone() })
        })
    }

    async fn revisions(&self, dossier: &Dossier) -> Part<Revision> {
        let of_workload = async |workload: &Workload| {
            let resource =
                if workload.kind == WorkloadKind::Deployment { "replicasets" } else { "controllerrevisions" };
            let request =
                self.in_namespace("apps", resource).with_labels(self.selecting(&workload.spec.selector.match_labels));
            self.namespace
                .get(request)
                .await
                .only(|revision: &Revision| revision.metadata.is_owned_by(&workload.metadata))
        };
        let own = dossier.workloads.items().iter().filter(|workload| self.makes_its_pods(workload));
        join_all(own.take(MOST_WORKLOADS).map(of_workload)).await.into_iter().collect()
    }

    async fn events(&self, dossier: &Dossier) -> Part<ClusterEvent> {
        let mut names = BTreeSet::from([self.request.service.parts().1]);
        names.extend(dossier.pods.items().iter().map(ApiObject::name));
        names.extend(dossier.certificates.items().iter().map(ApiObject::name));
        names.extend(dossier.workloads.items().iter().map(|workload| workload.metadata.name.as_str()));
        names.extend(dossier.revisions.items().iter().map(|revision| revision.metadata.name.as_str()));
        let listed = self.namespace.get(self.in_namespace("", "events").in_large_pages()).await;
        listed.only(|event: &ClusterEvent| names.contains(event.involved_object.name.as_str()))
    }

    async fn logs(&self, dossier: &Dossier) -> Part<Log> {
        match self.access {
            _ if dossier.pods.items().is_empty() || self.request.concern == Concern::Certificate => Part::NotNeeded,
            Access::ObjectsOnly => Part::NotAllowed,
            _ => logs::read(self.namespace.client, dossier.pods.items(), self.request.pod.as_deref()).await,
        }
    }

    async fn services(&self) -> Part<ServiceObject> {
        let (namespace, name) = self.request.service.parts();
        if self.request.concern == Concern::Service {
            let everywhere = self.cluster.get(ListRequest::new("", "services", None).in_large_pages()).await;
            return everywhere.only(|other: &ServiceObject| are_alike(other.name(), name));
        }
        let mut request = ListRequest::new("", "services", Some(namespace));
        if !self.is_shared {
            request = request.with_field("metadata.name", name);
        }
        self.namespace.get(request).await.only(|service: &ServiceObject| service.name() == name)
    }

    async fn configurations(&self) -> Part<PlainObject> {
        let named = self.request.webhooks.iter().filter_map(|it| Some((it.id.kind, it.id.configuration.as_deref()?)));
        let read = async |(kind, name): (WebhookKind, &str)| {
            let DefinedIn::Objects { group, resource, .. } = kind.traits().defined_in else { return Part::NotNeeded };
            let mut request = ListRequest::new(group, resource, None).of_metadata_alone();
            if !self.is_a_disaster {
                request = request.with_field("metadata.name", name);
            }
            self.cluster.get(request).await.only(|object: &PlainObject| object.name() == name)
        };
        join_all(BTreeSet::from_iter(named).into_iter().take(MOST_WORKLOADS).map(read)).await.into_iter().collect()
    }

    /// The names of the Secrets or ConfigMaps of its pods, and of those that its workloads would make.
    fn mounted<'d>(&self, dossier: &'d Dossier, kind: MountKind) -> BTreeSet<&'d str> {
        let own = dossier.workloads.items().iter().filter(|workload| self.makes_its_pods(workload));
        let pods = dossier.pods.items().iter().chain(own.map(|workload| &workload.spec.template));
        pods.flat_map(|pod| pod.spec.mounted(kind).into_keys()).collect()
    }

    async fn certificates(&self, dossier: &Dossier) -> Part<CertificateObject> {
        let (secrets, host) = (self.mounted(dossier, MountKind::Secret), self.request.service.host());
        if secrets.is_empty() && !self.is_about(Concern::Certificate) {
            return Part::NotNeeded;
        }
        let listed = self.namespace.get(self.in_namespace("cert-manager.io", "certificates")).await;
        listed.only(|it: &CertificateObject| {
            secrets.contains(it.spec.secret_name.as_str())
                || it.spec.dns_names.contains(&host)
                || dossier.injected_from(self.request.service.parts().0).any(|name| name == it.name())
        })
    }

    async fn job_pods(&self, dossier: &Dossier) -> Part<PodObject> {
        let may_wait_for_a_secret =
            |pod: &PodObject| pod.status.phase == "Pending" && !pod.spec.mounted(MountKind::Secret).is_empty();
        if !dossier.pods.items().iter().any(may_wait_for_a_secret) {
            return Part::NotNeeded;
        }
        Part::clone(&*self.namespace.get(self.in_namespace("", "pods").with_labels(Some("job-name".into()))).await)
    }

    async fn issuers(&self, dossier: &Dossier) -> Part<Workload> {
        let mut annotations = dossier.configurations.items().iter().flat_map(|it| it.metadata.annotations.keys());
        if dossier.certificates.items().is_empty() && !annotations.any(|key| key.starts_with("cert-manager.io/")) {
            return Part::NotNeeded;
        }
        let selector = "app.kubernetes.io/name in (cert-manager,cainjector)".into();
        Part::clone(&*self.cluster.get(ListRequest::new("apps", "deployments", None).with_labels(Some(selector))).await)
    }

    async fn secrets(&self, dossier: &Dossier) -> Part<MountedSecret> {
        if self.access != Access::Everything {
            return Part::NotNeeded;
        }
        let names = self.mounted(dossier, MountKind::Secret);
        let unread = if names.len() > MOST_MOUNTS { Part::CutShort(Vec::new()) } else { Part::NotNeeded };
        let reads =
            names.into_iter().take(MOST_MOUNTS).map(|name| secrets::read(self.namespace.client, name, self.request));
        join_all(reads).await.into_iter().chain([unread]).collect()
    }

    async fn config_maps(&self, dossier: &Dossier) -> Part<PlainObject> {
        let mut names = self.mounted(dossier, MountKind::ConfigMap);
        names.remove(ROOT_CA);
        if self.access != Access::Everything || names.is_empty() {
            return Part::NotNeeded;
        }
        let listed = self.namespace.get(self.in_namespace("", "configmaps").of_metadata_alone()).await;
        listed.only(|object: &PlainObject| names.contains(object.name()))
    }

    /// From a laptop, only its mirror pod shows an apiserver's proxy. That matters only if the target's pods are well.
    async fn apiservers(&self, dossier: &Dossier) -> Part<Profile> {
        let are_unready =
            dossier.pods.is_whole() && dossier.pods.items().iter().all(|pod| pod.status.holds("Ready").is_none());
        if self.request.master.is_some() || are_unready {
            return Part::NotNeeded;
        }
        let request =
            ListRequest::new("", "pods", Some("kube-system")).with_labels(Some("component=kube-apiserver".into()));
        self.cluster.get(request).await.map(|pod: &PodObject| {
            let container = pod.spec.containers.first()?;
            let arguments = Vec::from_iter(container.command_line().map(|word| word.unmasked().to_owned()));
            let variables =
                Vec::from_iter(container.env.iter().map(|it| format!("{}={}", it.name, it.value.unmasked())));
            Some(profile::of_process(
                "kube-apiserver",
                &arguments,
                &variables,
                &profile::Surroundings::of_files(&|_| None),
            ))
        })
    }

    async fn nodes_named(&self, names: impl IntoIterator<Item = &str>) -> Part<NodeObject> {
        let read = async |name| {
            Part::clone(&*self.cluster.get(ListRequest::new("", "nodes", None).with_field("metadata.name", name)).await)
        };
        join_all(names.into_iter().take(MOST_NODES).map(read)).await.into_iter().collect()
    }

    /// All the nodes if a pod has none, and otherwise those that the pods are on.
    async fn nodes_for_pods_that_are_not_ready(&self, dossier: &Dossier) -> Option<Part<NodeObject>> {
        let unready = dossier.pods.items().iter().filter(|pod| pod.status.holds("Ready").is_none());
        let names = BTreeSet::from_iter(unready.map(|pod| pod.spec.node_name.as_str()));
        Some(match names.first()? {
            &"" => Part::clone(&*self.cluster.get(ListRequest::new("", "nodes", None)).await),
            _ => self.nodes_named(names).await,
        })
    }

    /// The nodes at both ends of the way, and their network's pods.
    async fn network(&self, dossier: &Dossier) -> (Part<NodeObject>, Part<PodObject>) {
        let masters = match &self.request.master {
            Some(name) => self.nodes_named([name.as_str()]).await,
            None => Part::clone(
                &*self.cluster.get(ListRequest::new("", "nodes", None).with_labels(Some(MASTER_LABEL.into()))).await,
            ),
        };
        let mut near = BTreeSet::from_iter(masters.items().iter().map(ApiObject::name));
        near.extend(self.request.master.as_deref());
        let mut far = BTreeSet::from_iter(dossier.pods.items().iter().map(|pod| pod.spec.node_name.as_str()));
        far.retain(|name| !name.is_empty() && !near.contains(name));
        let on_node = async |name: &&str| {
            let listed = self.cluster.get(ListRequest::new("", "pods", None).with_field("spec.nodeName", name)).await;
            listed.only(|pod: &PodObject| {
                let mut owners = pod.metadata.owner_references.iter().filter(|owner| owner.kind == "DaemonSet");
                owners.any(|owner| is_part_of_the_network(&owner.name))
            })
        };
        let pods = join_all(near.iter().chain(&far).take(MOST_NODES).map(on_node)).await.into_iter().collect();
        let workers = self.nodes_named(far).await;
        (masters.and(workers), pods)
    }
}
