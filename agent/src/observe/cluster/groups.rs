//! Which Services share a watch.
//!
//! While there are few, each has watches of its own, and the API sends nothing about the cluster's other objects.
//! Beyond that they are merged, so that the number of watches stays below what one connection carries.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::model::{Labels, ServiceName, label_selector, one_label};

/// How many groups of one collection may stand before they are merged.
const MOST_GROUPS: usize = 12;
/// A merged selector lists about this many names, or more where the groups would be too many.
const NAMES_IN_A_SELECTOR: usize = 200;
const MOST_MERGED_GROUPS: usize = 8;
const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";
/// The labels that best tell one workload from others.
const NAMING_LABELS: [&str; 3] = ["app.kubernetes.io/name", "app", "k8s-app"];

/// Objects that are read for each webhook's Service, or for its namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::VariantArray)]
pub enum Collection {
    Services,
    Endpoints,
    Pods,
    Policies,
}

/// A Service or a namespace for which a collection is read.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Member {
    pub namespace: Arc<str>,
    /// Empty for a whole namespace.
    pub name: Arc<str>,
    /// The labels that its objects have.
    pub labels: Labels,
}

impl Member {
    pub fn of_namespace(namespace: &str) -> Self {
        Self { namespace: namespace.into(), name: Arc::default(), labels: Labels::default() }
    }

    pub fn of_service(service: &ServiceName, labels: Labels) -> Self {
        let (namespace, name) = service.parts();
        Self { namespace: namespace.into(), name: name.into(), labels }
    }

    pub fn for_endpoints(service: &ServiceName) -> Self {
        Self::of_service(service, one_label(SERVICE_NAME_LABEL, service.parts().1))
    }

    pub fn service(&self) -> ServiceName {
        ServiceName::new(&self.namespace, &self.name)
    }

    fn naming_label(&self) -> Option<&str> {
        let usual = NAMING_LABELS.into_iter().find(|key| self.labels.contains_key(key));
        usual.or(self.labels.keys().next().map(String::as_str))
    }
}

/// The members of one watch. It is never empty.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Group(Arc<BTreeSet<Member>>);

impl Group {
    fn new<'a>(members: impl IntoIterator<Item = &'a Member>) -> Self {
        Self(Arc::new(members.into_iter().cloned().collect()))
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.0.iter()
    }

    pub fn only_member(&self) -> Option<&Member> {
        self.0.first().filter(|_| self.0.len() == 1)
    }

    /// Those of a namespace, and of one name if that is given.
    pub fn members_in<'a>(&'a self, namespace: &'a str, name: Option<&'a str>) -> impl Iterator<Item = &'a Member> {
        let first = Member { name: name.unwrap_or_default().into(), ..Member::of_namespace(namespace) };
        self.0
            .range(first..)
            .take_while(move |it| *it.namespace == *namespace && name.is_none_or(|name| *it.name == *name))
    }

    /// The one that all its members are in, if there is one.
    pub fn namespace(&self) -> Option<&str> {
        let (first, last) = self.0.first().zip(self.0.last())?;
        (first.namespace == last.namespace).then_some(&first.namespace)
    }

    /// It selects all the members' objects, and perhaps others too.
    pub fn selector(&self) -> Option<String> {
        let key = self.0.first()?.naming_label()?;
        if let Some(only) = self.only_member() {
            return Some(label_selector(&only.labels));
        }
        let values = BTreeSet::from_iter(self.members().filter_map(|member| Some(member.labels.get(key)?.as_str())));
        Some(format!("{key} in ({})", Vec::from_iter(values).join(",")))
    }
}

/// The groups of one collection.
#[derive(Debug, Default)]
pub struct Grouping {
    pub wanted: BTreeSet<Member>,
    pub groups: Vec<Group>,
}

impl Grouping {
    /// Says whether all groups must be read afresh. Otherwise those that stay keep their watches.
    pub fn regroup(&mut self, wanted: BTreeSet<Member>) -> bool {
        self.groups.retain(|group| group.members().any(|member| wanted.contains(member)));
        let newcomers = Vec::from_iter(wanted.difference(&self.wanted));
        // A watch does not repeat what it has said of a member that has left and come back.
        let has_been_read = |new: &&Member| {
            self.groups.iter().any(|group| group.members_in(&new.namespace, Some(&new.name)).next().is_some())
        };
        let is_too_many = !newcomers.is_empty() && self.groups.len() + newcomers.len() > MOST_GROUPS;
        let must_merge = is_too_many || newcomers.iter().any(has_been_read);
        if must_merge {
            self.groups = merged(&wanted);
        } else {
            self.groups.extend(newcomers.into_iter().map(|member| Group::new([member])));
        }
        self.wanted = wanted;
        must_merge
    }
}

/// One selector can list many values of only one label. Where pods are selected by too many different labels,
/// those of the rarest go unread.
fn merged(members: &BTreeSet<Member>) -> Vec<Group> {
    let mut by_label = BTreeMap::<_, Vec<_>>::new();
    for member in members {
        by_label.entry(member.naming_label()).or_default().push(member);
    }
    let mut groups = Vec::new();
    for (label, alike) in by_label {
        let size = if label.is_some() {
            NAMES_IN_A_SELECTOR.max(members.len().div_ceil(MOST_MERGED_GROUPS))
        } else {
            alike.len()
        };
        groups.extend(alike.chunks(size).map(|chunk| Group::new(chunk.iter().copied())));
    }
    groups.sort_by_key(|group| std::cmp::Reverse(group.0.len()));
    groups.truncate(2 * MOST_GROUPS);
    groups
}

#[cfg(test)]
mod tests {
    use super::*;

    fn services(numbers: std::ops::Range<usize>) -> BTreeSet<Member> {
        numbers
            .map(|number| Member::for_endpoints(&ServiceName::new(&format!("n{number}"), &format!("s{number}"))))
            .collect()
    }

    #[test]
    fn any_number_of_services_is_covered_by_a_few_watches_that_seldom_start_again() {
        let (mut grouping, mut merges) = (Grouping::default(), 0);
        for count in (1..=300).chain([10_000]) {
            merges += usize::from(grouping.regroup(services(0..count)));
            let covered = BTreeSet::from_iter(grouping.groups.iter().flat_map(Group::members).cloned());
            assert!(grouping.groups.len() <= MOST_GROUPS && covered == services(0..count), "{count}");
        }
        assert!(merges < 30, "{merges}");
    }

    #[test]
    fn a_service_that_comes_back_to_a_merged_group_is_read_again() {
        let mut grouping = Grouping::default();
        let afresh = [0..20, 1..20, 1..20, 0..20].map(|numbers| grouping.regroup(services(numbers)));
        assert_eq!(afresh, [true, false, false, true]);
    }

    #[test]
    fn a_selector_lists_its_members() {
        let selector = |numbers| Group::new(&services(numbers)).selector().unwrap();
        assert_eq!(
            [selector(0..1), selector(0..2)],
            ["kubernetes.io/service-name=s0", "kubernetes.io/service-name in (s0,s1)"]
        );
    }
}
