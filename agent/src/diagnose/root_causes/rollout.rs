//! What a workload's latest rollout has changed, and whether that may be blamed.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{
    case::Case,
    explanation::{Explanation, by, change},
};
use crate::model::*;

const MOST_NAMED: usize = 3;

/// The parts of a pod's template, by the faults that a change to them can cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TemplatePart {
    Arguments,
    Image,
    Variables,
    Resources,
    Placement,
    Volumes,
    Other,
}

impl TemplatePart {
    /// As `managedFields` names them.
    fn fields(self) -> &'static [&'static str] {
        match self {
            Self::Arguments => &["args", "command"],
            Self::Image => &["image"],
            Self::Variables => &["env", "envFrom"],
            Self::Resources => &["limits", "requests"],
            Self::Placement => &["nodeSelector", "affinity", "tolerations"],
            Self::Volumes => &["volumes"],
            Self::Other => &["template"],
        }
    }
}

pub struct Rollout<'a> {
    workload: &'a Workload,
    time: Option<WallTime>,
    /// When the revision before it was made.
    time_before: Option<WallTime>,
    /// Each to follow "The rollout".
    differences: Vec<(TemplatePart, String)>,
    /// The revision to go back to, if that is not simply the one before.
    to_revision: Option<u64>,
    pub before: &'a PodSpec,
    /// How sure it is that the rollout has caused what is wrong with its pods.
    certainty: Certainty,
}

impl<'a> Rollout<'a> {
    /// The one that has changed a part that `matters`. It is blamed only if its pods have never all been ready, or if it
    /// came just before the outage.
    pub fn to_blame(case: &Case<'a>, workload: &'a Workload, matters: impl Fn(TemplatePart) -> bool) -> Option<Self> {
        let revisions = revisions_of(case, workload);
        let (latest, earlier) = revisions.split_last()?;
        let mut newer = *latest;
        for (skipped, older) in earlier.iter().rev().enumerate() {
            let time = start_of(case, newer, &revisions);
            let mut differences = differences(&older.template().spec, &latest.template().spec);
            differences.retain(|(part, _)| matters(*part));
            if !differences.is_empty() {
                let is_unfinished =
                    workload.status.condition("Progressing").is_some_and(|it| it.reason != "NewReplicaSetAvailable");
                let certainty = (is_unfinished && skipped == 0).then_some(Certainty::Stated).or(case.timing(time))?;
                let to_revision = older.number().filter(|_| skipped > 0);
                return Some(Self {
                    workload,
                    time,
                    time_before: older.metadata.creation_timestamp,
                    differences,
                    to_revision,
                    before: &older.template().spec,
                    certainty,
                });
            }
            // Someone may have tried a restart since.
            newer = older;
        }
        None
    }

    /// The same for the rollout that has made a pod.
    pub fn of_pod(case: &Case<'a>, pod: &PodObject, matters: impl Fn(TemplatePart) -> bool) -> Option<Self> {
        Self::to_blame(case, case.workload_of(pod)?, matters).filter(|_| !is_outdated(case, pod))
    }

    /// The one client that owns a field of the kind that has changed, and that has written since the revision before.
    ///
    /// The rollout's own time would not do, since with the strategy `Recreate` it begins only once the old pods are gone.
    fn author(&self) -> Option<&FieldOwner> {
        let fields = self.differences.iter().flat_map(|(part, _)| part.fields());
        let mut owners = Vec::from_iter(fields.flat_map(|field| self.workload.metadata.owners_of(field)));
        // The times are in whole seconds, so one that equals the revision's counts only if none is later.
        let has_a_later_one = owners.iter().any(|owner| owner.time > self.time_before);
        owners.retain(
            |owner| if has_a_later_one { owner.time > self.time_before } else { owner.time == self.time_before },
        );
        owners.first().copied().filter(|first| owners.iter().all(|other| other.manager == first.manager))
    }

    fn changes(&self) -> String {
        let named = Vec::from_iter(self.differences.iter().take(MOST_NAMED - 1).map(|(_, words)| words.as_str()));
        let more = if self.differences.len() > named.len() { ", among other changes" } else { "" };
        named.join(", and ") + more
    }

    /// "The rollout of Deployment guard by helm at 17:18:33 changed its image from … to …".
    pub fn told(&self, case: &Case) -> String {
        format!(
            "The rollout of {}{}{} {}",
            self.workload.title(),
            by(self.author()),
            case.at(self.time),
            self.changes()
        )
    }

    pub fn fact(&self) -> Fact {
        let metadata = &self.workload.metadata;
        let chart = metadata.mark("helm.sh/chart").filter(|_| by(self.author()) == " by helm");
        let release = chart.map_or(String::new(), |chart| format!(" to the chart {chart}"));
        let all = Vec::from_iter(self.differences.iter().map(|(_, words)| words.as_str())).join(", and ");
        change(self.workload.title(), format!("a rollout{}{release} {all}", by(self.author())), self.time)
    }

    /// `what` has come of it, such as "its new pods exit". `said` is what shows that.
    pub fn blamed_for(
        &self,
        case: &Case,
        rule: RootRule,
        what: &str,
        said: impl IntoIterator<Item = Option<Fact>>,
    ) -> Explanation {
        Explanation::new(rule, self.certainty, format!("{}, and {what}", self.told(case)))
            .citing(said.into_iter().flatten())
            .citing([self.fact()])
            .fixed_by(fix!["Correct that, or go back to the last revision: ", self.undo(case)])
    }

    pub fn undo(&self, case: &Case) -> Command {
        let undo = case.kubectl("rollout undo").arg(self.workload.reference());
        self.to_revision.into_iter().fold(undo, |undo, number| undo.arg(format!("--to-revision={number}")))
    }
}

/// Oldest first.
fn revisions_of<'a>(case: &Case<'a>, workload: &Workload) -> Vec<&'a Revision> {
    let own =
        case.dossier.revisions.items().iter().filter(|revision| revision.metadata.is_owned_by(&workload.metadata));
    let mut revisions = Vec::from_iter(own.filter(|revision| revision.number().is_some()));
    revisions.sort_by_key(|revision| (revision.number(), &revision.metadata.name));
    revisions
}

/// Whether a later rollout is replacing the pod.
pub fn is_outdated(case: &Case, pod: &PodObject) -> bool {
    let revisions = case.workload_of(pod).map(|workload| revisions_of(case, workload)).unwrap_or_default();
    revisions.split_last().is_some_and(|(_, earlier)| earlier.iter().any(|revision| revision.has_made(pod)))
}

/// A rollback gives an old revision a new number, so only its pods show when that was.
fn start_of(case: &Case, revision: &Revision, all: &[&Revision]) -> Option<WallTime> {
    let created = revision.metadata.creation_timestamp;
    let is_used_again = revision.metadata.mark("deployment.kubernetes.io/revision-history").is_some()
        || all.iter().any(|other| other.number() < revision.number() && other.metadata.creation_timestamp > created);
    if !is_used_again {
        return created;
    }
    let pods = case.dossier.pods.items().iter().filter(|pod| revision.has_made(pod));
    pods.filter_map(|pod| pod.metadata.creation_timestamp).min()
}

/// Labels and annotations are left out, since `rollout restart` changes those.
fn differences(old: &PodSpec, new: &PodSpec) -> Vec<(TemplatePart, String)> {
    let mut all = Vec::new();
    for container in new.all_containers() {
        match old.all_containers().find(|earlier| earlier.name == container.name) {
            Some(earlier) => all.extend(of_container(earlier, container)),
            None => all.push((
                TemplatePart::Image,
                format!("added the container {} with {}", container.name, container.image),
            )),
        }
    }
    let gone = old.all_containers().filter(|earlier| new.all_containers().all(|own| own.name != earlier.name));
    all.extend(gone.map(|container| (TemplatePart::Other, format!("removed the container {}", container.name))));
    let named = [
        (TemplatePart::Volumes, "volumes", old.volumes != new.volumes),
        (TemplatePart::Placement, "nodeSelector", old.node_selector != new.node_selector),
        (TemplatePart::Placement, "affinity", old.affinity != new.affinity),
        (TemplatePart::Placement, "tolerations", old.tolerations != new.tolerations),
    ];
    all.extend(
        named.into_iter().filter(|(.., differs)| *differs).map(|(part, name, _)| (part, format!("changed its {name}"))),
    );
    all.extend(changed_members(&old.others, &new.others).map(|name| {
        let part = match name.as_str() {
            "imagePullSecrets" => TemplatePart::Image,
            "topologySpreadConstraints" | "priorityClassName" | "hostNetwork" | "schedulerName" => {
                TemplatePart::Placement
            }
            _ => TemplatePart::Other,
        };
        (part, format!("changed its {name}"))
    }));
    all.sort();
    all
}

fn changed_members<'a>(
    old: &'a std::collections::BTreeMap<String, Value>,
    new: &'a std::collections::BTreeMap<String, Value>,
) -> impl Iterator<Item = &'a String> {
    // `serviceAccount` repeats `serviceAccountName`.
    let names = BTreeSet::from_iter(old.keys().chain(new.keys()).filter(|name| *name != "serviceAccount"));
    names.into_iter().filter(|name| old.get(*name) != new.get(*name))
}

fn of_container(old: &ContainerSpec, new: &ContainerSpec) -> Vec<(TemplatePart, String)> {
    let mut all = Vec::new();
    if old.image != new.image {
        all.push((TemplatePart::Image, format!("changed its image from {} to {}", old.image, new.image)));
    }
    match (arguments_only_in(new, old), arguments_only_in(old, new)) {
        (Some(added), Some(removed)) => {
            all.push((TemplatePart::Arguments, format!("changed the argument {removed} to {added}")))
        }
        (Some(added), None) => all.push((TemplatePart::Arguments, format!("added the argument {added}"))),
        (None, Some(removed)) => all.push((TemplatePart::Arguments, format!("removed the argument {removed}"))),
        (None, None) => {}
    }
    let variables = old.env.iter().chain(&new.env).filter(|it| !(old.env.contains(it) && new.env.contains(it)));
    let variables = Vec::from_iter(BTreeSet::from_iter(variables.map(|it| &it.name)).into_iter().take(MOST_NAMED));
    if !variables.is_empty() {
        all.push((TemplatePart::Variables, format!("changed the variable {}", listed(&variables))));
    }
    if old.memory_limit() != new.memory_limit() {
        let [from, to] = [old, new].map(|container| container.memory_limit().unwrap_or("none"));
        all.push((TemplatePart::Resources, format!("changed its memory limit from {from} to {to}")));
    } else if old.resources != new.resources {
        all.push((TemplatePart::Resources, "changed its resources".into()));
    }
    all.extend((old.env_from != new.env_from).then(|| (TemplatePart::Variables, "changed its envFrom".into())));
    all.extend((old.ports != new.ports).then(|| (TemplatePart::Other, "changed its ports".into())));
    all.extend(changed_members(&old.others, &new.others).map(|name| {
        (
            if name == "imagePullPolicy" { TemplatePart::Image } else { TemplatePart::Other },
            format!("changed its {name}"),
        )
    }));
    all
}

/// A value comes with the flag before it, which shows whether it is a secret.
fn arguments_only_in(own: &ContainerSpec, other: &ContainerSpec) -> Option<String> {
    let words = Vec::from_iter(own.command_line());
    let is_new = |word: &OutsideText| other.command_line().all(|known| known != word);
    let is_a_flag = |word: &OutsideText| word.unmasked().starts_with('-');
    let is_shown = |index: &usize| {
        let has_a_new_value = words.get(index + 1).is_some_and(|next| is_new(next) && !is_a_flag(next));
        is_new(words[*index]) || (is_a_flag(words[*index]) && has_a_new_value)
    };
    let shown = Vec::from_iter((0..words.len()).filter(is_shown).map(|index| words[index].unmasked()));
    (!shown.is_empty()).then(|| shortened(&OutsideText::from(shown.join(" ")).quoted(), 90))
}

/// For pods that are ready, and answer badly.
pub fn began_with_the_outage(case: &Case) -> Option<Explanation> {
    let pods = case.suspect_pods();
    let are_all_new = pods.iter().all(|pod| !is_outdated(case, pod) && pod.status.holds("Ready").is_some());
    let rollout = Rollout::of_pod(case, pods.first().filter(|_| are_all_new)?, |_| true)?;
    // One that was asked for after the first failure is a response to it.
    let asked_for = rollout.author().and_then(|author| author.time).or(rollout.time);
    let is_a_response = asked_for.zip(case.background.began).is_some_and(|(time, began)| time > began);
    let certainty = case.timing(rollout.time).filter(|_| !is_a_response)?;
    // With no cause known, the fault may as well be the network's.
    let certainty = if case.cause() == Cause::Unknown { Certainty::Possible } else { certainty };
    let explanation = Explanation::new(RootRule::BadRollout, certainty, rollout.told(case));
    let fix = fix!["Go back to the revision before it: ", rollout.undo(case)];
    Some(explanation.citing(super::logs::telling_line(case, pods[0])).citing([rollout.fact()]).fixed_by(fix))
}
