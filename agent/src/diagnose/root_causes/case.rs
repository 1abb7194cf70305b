//! All that a rule may go by.

use std::time::Duration;

use super::explanation::Explanation;
use crate::{diagnose::targets::Target, model::*};

/// A change this long before the first failure may have brought it about. A rollout takes a while to replace the pods.
const JUST_BEFORE: Duration = Duration::from_mins(5);
/// Where the outage's start is not known, nothing older than this is offered as its reason.
const LATELY: Duration = Duration::from_mins(15);
/// The cluster repeats an Event only once in five minutes.
const EVENTS_LAG: Duration = Duration::from_mins(6);

/// What is known of a failing target besides the present state of its Service.
pub struct Background<'a> {
    pub dossier: &'a Dossier,
    pub now: WallTime,
    /// When it began to fail. A command that has just started cannot know.
    pub began: Option<WallTime>,
    /// Those that a running agent or monitor has seen.
    pub changes: Vec<SeenChange>,
    /// That on this host.
    pub apiserver: Option<&'a Profile>,
    pub master: Option<&'a str>,
}

#[derive(Clone, Debug)]
pub struct SeenChange {
    pub kind: ChangeKind,
    pub time: WallTime,
    pub what: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, strum::EnumDiscriminants)]
#[strum_discriminants(derive(PartialOrd, Ord))]
pub enum ChangeKind {
    Settings,
    /// A webhook was made to fail open. That answers an outage, and causes none.
    Loosened,
    Bundle {
        before: Trust,
    },
    Service,
    ServiceDeleted,
    Rollout,
    Endpoints,
}

pub struct Case<'a> {
    pub diagnosis: &'a Diagnosis,
    pub target: &'a Target,
    pub cluster: &'a Cluster,
    pub dossier: &'a Dossier,
    pub background: &'a Background<'a>,
}

impl<'a> Case<'a> {
    pub fn new(diagnosis: &'a Diagnosis, target: &'a Target, cluster: &'a Cluster, background: &'a Background) -> Self {
        Self { diagnosis, target, cluster, dossier: background.dossier, background }
    }

    pub fn cause(&self) -> Cause {
        self.diagnosis.cause
    }

    pub fn namespace(&self) -> &'a str {
        self.target.server.service().map_or("default", |service| service.parts().0)
    }

    pub fn service_name(&self) -> &'a str {
        self.target.server.service().map_or("", |service| service.parts().1)
    }

    pub fn kubectl(&self, start: &str) -> Command {
        self.target.kubectl(start)
    }

    /// All that are served by the target.
    pub fn webhooks(&self) -> impl Iterator<Item = &'a Webhook> + use<'a> {
        let server = &self.target.server;
        self.cluster.webhooks.iter().filter(move |webhook| webhook.server == *server)
    }

    /// Those of them that the diagnosis names.
    pub fn failing_webhooks(&self) -> Vec<&'a Webhook> {
        let named = &self.diagnosis.subject.names.webhooks;
        self.webhooks().filter(|webhook| named.iter().any(|name| name.is(&webhook.id))).collect()
    }

    /// Those that are not on their way out, by name.
    pub fn pods(&self) -> Vec<&'a PodObject> {
        let is_alive = |pod: &&PodObject| {
            pod.metadata.deletion_timestamp.is_none() && !["Succeeded", "Failed"].contains(&pod.status.phase.as_str())
        };
        let mut pods = Vec::from_iter(self.dossier.pods.items().iter().filter(is_alive));
        pods.sort_by_key(|pod| pod.name());
        pods
    }

    /// Those whose state may explain the failure. While others take the calls, a pod that gets none explains nothing.
    pub fn suspect_pods(&self) -> Vec<&'a PodObject> {
        let mut pods = self.pods();
        if !self.target.has_no_endpoints() {
            let has_had_calls = |name: &str| {
                let endpoints = self.target.endpoints.iter().flatten().filter(|endpoint| endpoint.ready);
                endpoints.chain(&self.target.retired).any(|endpoint| endpoint.pod.as_deref() == Some(name))
            };
            let named = self.diagnosis.subject.names.pod.as_deref();
            pods.retain(|pod| named.map_or_else(|| has_had_calls(pod.name()), |name| name == pod.name()));
        }
        pods
    }

    /// Those whose pods the Service selects, by name.
    pub fn workloads(&self) -> Vec<&'a Workload> {
        let is_its_own = |workload: &&Workload| workload.makes_pods_for(&self.target.selector);
        let mut workloads = Vec::from_iter(self.dossier.workloads.items().iter().filter(is_its_own));
        workloads.sort_by_key(|workload| &workload.metadata.name);
        workloads
    }

    pub fn workload_of(&self, pod: &PodObject) -> Option<&'a Workload> {
        self.workloads().into_iter().find(|workload| workload.spec.selector.selects(&pod.metadata.labels))
    }

    pub fn service(&self) -> Option<&'a ServiceObject> {
        let is_it = |it: &&ServiceObject| {
            (it.metadata.namespace.as_str(), it.name()) == (self.namespace(), self.service_name())
        };
        self.dossier.services.items().iter().find(is_it)
    }

    /// The latest that is wanted.
    pub fn latest_event(&self, is_wanted: impl Fn(&ClusterEvent) -> bool) -> Option<&'a ClusterEvent> {
        let events = self.dossier.events.items().iter().filter(|event| is_wanted(event));
        events.max_by_key(|event| (event.last_time(), &event.message, &event.involved_object.name))
    }

    pub fn event_on_pod(&self, pod: &PodObject, is_wanted: impl Fn(&ClusterEvent) -> bool) -> Option<&'a ClusterEvent> {
        self.latest_event(|event| event.is_about("Pod", &pod.metadata) && is_wanted(event))
    }

    /// Whether an Event may still be repeating.
    pub fn is_current(&self, event: &ClusterEvent) -> bool {
        event.last_time().is_some_and(|time| time + EVENTS_LAG >= self.background.began.unwrap_or(self.background.now))
    }

    /// How well something that happened at a time fits the outage. `None` if it is too old to explain it.
    pub fn timing(&self, time: Option<WallTime>) -> Option<Certainty> {
        match (time?, self.background.began) {
            (time, Some(began)) => (time + JUST_BEFORE >= began).then_some(Certainty::Correlated),
            (time, None) => (time + LATELY >= self.background.now).then_some(Certainty::Possible),
        }
    }

    /// Between the outage's start and the change that an explanation blames.
    pub fn distance(&self, explanation: &Explanation) -> Duration {
        let began = self.background.began.unwrap_or(self.background.now);
        explanation.root_cause.changed_at().map_or(Duration::ZERO, |time| time.since(began).max(began.since(time)))
    }

    pub fn seen(&self, is_wanted: impl Fn(&ChangeKind) -> bool) -> Option<&'a SeenChange> {
        self.background.changes.iter().filter(|change| is_wanted(&change.kind)).max_by_key(|change| change.time)
    }

    /// " at 17:18:33", with the date if that is another day's. It is empty if the time is not known.
    pub fn at(&self, time: Option<WallTime>) -> String {
        let is_of_today = |time: WallTime| self.background.now.since(time) < Duration::from_hours(12);
        time.map_or(String::new(), |time| {
            format!(" at {}", if is_of_today(time) { time.time_of_day() } else { time.short() })
        })
    }

    /// For the pods of the one workload that is known, or else of all that the Service selects.
    pub fn restart(&self) -> Command {
        let of_pods = self.target.pods.iter().flatten().find_map(|pod| pod.owner.clone());
        match self.workloads().first().map(|workload| workload.reference()).or(of_pods) {
            Some(workload) => self.kubectl("rollout restart").arg(workload),
            None => self.kubectl("delete pods -l").arg(label_selector(&self.target.selector)),
        }
    }
}
