//! All that is read about one target once it fails, to say why.

use std::{collections::BTreeSet, sync::Arc};

use serde::{Deserialize, Serialize};

use super::*;

/// What is to be read, and for which target.
#[derive(Clone, Debug, PartialEq)]
pub struct DossierRequest {
    pub target: Arc<str>,
    pub service: ServiceName,
    pub selector: Labels,
    pub webhooks: Vec<Webhook>,
    pub concern: Concern,
    /// The pod that has failed, if that is known.
    pub pod: Option<String>,
    /// The master that cannot reach it. `None` stands for any of them.
    pub master: Option<String>,
}

/// What a cause makes worth reading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Concern {
    /// The Service is not there.
    Service,
    /// Its pods are missing, are not ready, or give no good answer.
    Pods,
    Certificate,
    /// The packets do not get there.
    Network,
    /// It works. Could a new pod of it start, and could its nodes be drained?
    Restart,
    /// It may be any of the faults above.
    Anything,
}

impl Concern {
    pub fn covers(self, other: Self) -> bool {
        self == other || self == Self::Anything
    }
}

/// One part of a dossier. A rule must not take what it could not read for what is not there.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part<T> {
    /// An empty list means that there are none.
    Read(Vec<T>),
    /// There were more than hookwatch reads.
    CutShort(Vec<T>),
    Forbidden,
    /// The API did not give it in time.
    Late,
    /// hookwatch was not told to read it.
    NotAllowed,
    #[default]
    NotNeeded,
}

impl<T> Part<T> {
    pub fn items(&self) -> &[T] {
        if let Self::Read(items) | Self::CutShort(items) = self { items } else { &[] }
    }

    pub fn is_whole(&self) -> bool {
        matches!(self, Self::Read(_))
    }

    /// Whether some of it was needed, and is missing.
    pub fn is_unread(&self) -> bool {
        !matches!(self, Self::Read(_) | Self::NotNeeded)
    }

    pub fn map<U>(&self, convert: impl FnMut(&T) -> Option<U>) -> Part<U> {
        match self {
            Self::Read(items) => Part::Read(items.iter().filter_map(convert).collect()),
            Self::CutShort(items) => Part::CutShort(items.iter().filter_map(convert).collect()),
            Self::Forbidden => Part::Forbidden,
            Self::Late => Part::Late,
            Self::NotAllowed => Part::NotAllowed,
            Self::NotNeeded => Part::NotNeeded,
        }
    }

    pub fn only(&self, is_kept: impl Fn(&T) -> bool) -> Self
    where
        T: Clone,
    {
        self.map(|item| is_kept(item).then(|| item.clone()))
    }

    /// The items of both. It is whole only if both are.
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::NotNeeded, part) | (part, Self::NotNeeded) => part,
            (Self::Read(mut items), Self::Read(more)) => {
                items.extend(more);
                Self::Read(items)
            }
            (Self::Read(mut items) | Self::CutShort(mut items), Self::Read(more) | Self::CutShort(more)) => {
                items.extend(more);
                Self::CutShort(items)
            }
            (Self::Read(items) | Self::CutShort(items), unread)
            | (unread, Self::Read(items) | Self::CutShort(items)) => {
                if items.is_empty() {
                    unread
                } else {
                    Self::CutShort(items)
                }
            }
            (unread, _) => unread,
        }
    }

    /// What was read before stands while the API gives nothing newer.
    fn or_earlier(self, earlier: &Self) -> Self
    where
        T: Clone,
    {
        if matches!(self, Self::Late) && !earlier.items().is_empty() {
            Self::CutShort(earlier.items().into())
        } else {
            self
        }
    }
}

impl<T> FromIterator<Self> for Part<T> {
    fn from_iter<I: IntoIterator<Item = Self>>(parts: I) -> Self {
        parts.into_iter().fold(Self::NotNeeded, Self::and)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Dossier {
    /// Those that the Service selects.
    pub pods: Part<PodObject>,
    /// Those that make such pods, and those that come close to it by their labels or their name.
    pub workloads: Part<Workload>,
    pub revisions: Part<Revision>,
    pub events: Part<ClusterEvent>,
    pub logs: Part<Log>,
    pub nodes: Part<NodeObject>,
    /// The CNI's and kube-proxy's, on the masters and on the nodes of the target's pods.
    pub network_pods: Part<PodObject>,
    /// The DaemonSets of those pods, in all namespaces.
    pub network_workloads: Part<Workload>,
    pub budgets: Part<Budget>,
    pub policies: Part<PlainObject>,
    /// The target's own, or those of like names if it has none.
    pub services: Part<ServiceObject>,
    /// The objects that define its webhooks.
    pub configurations: Part<PlainObject>,
    pub certificates: Part<CertificateObject>,
    /// cert-manager's own Deployments.
    pub issuers: Part<Workload>,
    /// A Job may be what makes a Secret that the pods wait for.
    pub job_pods: Part<PodObject>,
    /// Those that its pods mount.
    pub secrets: Part<MountedSecret>,
    pub config_maps: Part<PlainObject>,
    /// The settings of the apiservers, from their mirror pods.
    pub apiservers: Part<Profile>,
}

impl Dossier {
    /// The Certificates in a namespace whose CA cert-manager is to copy into the webhooks' configurations.
    pub fn injected_from<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a str> {
        let marks =
            self.configurations.items().iter().filter_map(|it| it.metadata.mark("cert-manager.io/inject-ca-from"));
        marks.filter_map(move |mark| mark.strip_prefix(namespace)?.strip_prefix('/'))
    }

    pub fn completed_by(self, earlier: &Self) -> Self {
        Self {
            pods: self.pods.or_earlier(&earlier.pods),
            workloads: self.workloads.or_earlier(&earlier.workloads),
            revisions: self.revisions.or_earlier(&earlier.revisions),
            events: self.events.or_earlier(&earlier.events),
            logs: self.logs.or_earlier(&earlier.logs),
            nodes: self.nodes.or_earlier(&earlier.nodes),
            ..self
        }
    }
}

/// The end of one container's log. For a container that has exited, it has the start too.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Log {
    pub pod: String,
    pub container: String,
    pub lines: Vec<LogLine>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogLine {
    pub time: Option<WallTime>,
    pub text: OutsideText,
}

/// What is kept of a Secret. It holds no key.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MountedSecret {
    /// It has no annotations, since those can repeat the data.
    pub metadata: Metadata,
    /// The names of its entries.
    pub entries: BTreeSet<String>,
    pub certificate: Option<CertificateDetails>,
    /// Those of the target's bundles with which the apiserver would accept that certificate.
    pub accepted_by: BTreeSet<Trust>,
    /// Its own CA, if the apiserver would accept the certificate with that.
    pub authority: Option<Trust>,
}

/// Whether two names may stand for the same thing, as `metrics-server` and `prod-metrics-server` do.
pub fn are_alike(one: &str, other: &str) -> bool {
    const SHORTEST_PART: usize = 4;
    let is_part_of = |short: &str, long: &str| short.len() >= SHORTEST_PART && long.contains(short);
    is_part_of(one, other) || is_part_of(other, one) || strsim::sorensen_dice(one, other) >= 0.6
}
