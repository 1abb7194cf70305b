//! A cluster as its files describe it: a rendered chart, an installer's configuration, or a dump of a running one.

use std::{collections::BTreeMap, sync::Arc};

use ipnet::IpNet;
use serde::Serialize;

use super::*;

/// In all of these, the namespace is empty where a file leaves it to the install.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub networks: Vec<PlannedNetworks>,
    pub apiservers: Vec<Profile>,
    pub webhooks: Vec<Webhook>,
    pub services: BTreeMap<ServiceName, Service>,
    /// Those of the Services that have an EndpointSlice.
    pub endpoints: BTreeMap<ServiceName, Vec<Endpoint>>,
    pub namespaces: BTreeMap<String, Labels>,
    /// By their namespace.
    pub pods: BTreeMap<String, Vec<Pod>>,
    pub objects: PlannedObjects,
    /// Names of the API that the hosts will have to resolve.
    pub api_names: Vec<String>,
    pub places: Places,
    /// What was not read or cannot be checked, each with why.
    pub left_out: Vec<(String, String)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PlannedNetworks {
    pub machine: Vec<IpNet>,
    pub service: Vec<IpNet>,
    pub pod: Vec<IpNet>,
}

/// What a dossier is made of.
#[derive(Clone, Debug, Default)]
pub struct PlannedObjects {
    pub workloads: Vec<Workload>,
    pub revisions: Vec<Revision>,
    pub pods: Vec<PodObject>,
    pub budgets: Vec<Budget>,
    /// The names of the workloads whose replicas a HorizontalPodAutoscaler sets.
    pub autoscaled: Vec<String>,
    pub nodes: Vec<NodeObject>,
    /// Each with its namespace.
    pub events: Vec<(String, ClusterEvent)>,
}

impl PlannedObjects {
    pub fn has(&self, workload: &Workload) -> bool {
        self.workloads.iter().any(|own| own.metadata.name == workload.metadata.name && own.kind == workload.kind)
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Place {
    pub file: Arc<str>,
    pub line: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Places {
    pub webhooks: BTreeMap<WebhookName, Place>,
    pub ranges: BTreeMap<IpNet, Place>,
    /// The first document that configures the cluster itself.
    pub cluster: Option<Place>,
    /// The document that is being read.
    pub reading: Place,
}

impl Places {
    pub fn of(&self, subject: &Subject) -> Option<&Place> {
        let webhooks = &subject.names.webhooks;
        let is_about_the_cluster = webhooks.iter().all(|webhook| webhook.kind.is_in_a_file());
        (webhooks.iter().find_map(|webhook| self.webhooks.get(webhook)))
            .or_else(|| self.ranges.get(&subject.ends.range?))
            .or(self.cluster.as_ref().filter(|_| is_about_the_cluster))
    }
}
