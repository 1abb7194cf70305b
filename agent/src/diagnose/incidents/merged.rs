//! One report for each outage, however many masters it hit.

use std::collections::BTreeSet;

use super::recorded::{self, RecordedIncident};
use crate::model::{CONTINUED_WITHIN, Cause, Incident, IncidentReport, NodeRecords, OnNode, WallTime};

/// Oldest first.
pub fn reports(nodes: Vec<NodeRecords>, now: WallTime) -> Vec<IncidentReport> {
    let nodes = join_copies(nodes);
    let of_node = |node: &NodeRecords| {
        Vec::from_iter(recorded::incidents(node, now).into_iter().map(|what| OnNode { node: node.node.clone(), what }))
    };
    let mut all = Vec::from_iter(nodes.iter().flat_map(of_node));
    all.sort_by_key(|share| share.what.incident.start);
    let mut outages = Vec::<Vec<OnNode<RecordedIncident>>>::new();
    for share in all {
        match outages.iter_mut().rfind(|outage| outage.iter().any(|earlier| continues(&earlier.what, &share.what))) {
            Some(outage) => outage.push(share),
            None => outages.push(vec![share]),
        }
    }
    outages.into_iter().map(|outage| report(outage, &nodes)).collect()
}

/// A master's journal and its `tail` output hold the same events, which must count once. Agents that
/// merely have the same name stay apart.
fn join_copies(nodes: Vec<NodeRecords>) -> Vec<NodeRecords> {
    let mut joined = Vec::<NodeRecords>::new();
    for mut node in nodes {
        let mut is_growing = true;
        while is_growing {
            let events = BTreeSet::from_iter(node.records.iter().map(|record| (record.seq, record.time)));
            let incidents = BTreeSet::from_iter(announcements(&node));
            let is_copy = |other: &mut NodeRecords| {
                other.node == node.node
                    && (other.records.iter().any(|record| events.contains(&(record.seq, record.time)))
                        || announcements(other).any(|own| incidents.contains(&own)))
            };
            let copies = Vec::from_iter(joined.extract_if(.., is_copy));
            is_growing = !copies.is_empty();
            for copy in copies {
                node.records.extend(copy.records);
                node.is_live |= copy.is_live;
                node.open_incidents.extend(copy.open_incidents);
            }
        }
        node.records.sort_by_key(|record| (record.time, record.seq));
        node.records.dedup_by_key(|record| (record.time, record.seq));
        joined.push(node);
    }
    joined
}

fn announcements(node: &NodeRecords) -> impl Iterator<Item = (String, WallTime)> {
    let all = node.records.iter().filter_map(|record| record.event.incident()).chain(&node.open_incidents);
    all.map(|incident| (incident.target.clone(), incident.start))
}

fn continues(earlier: &RecordedIncident, later: &RecordedIncident) -> bool {
    earlier.incident.end.is_none_or(|end| later.incident.start < end + CONTINUED_WITHIN)
        && earlier.incident.netns == later.incident.netns
        && earlier.outage.shares_a_name_with(&later.outage)
}

fn report(shares: Vec<OnNode<RecordedIncident>>, all: &[NodeRecords]) -> IncidentReport {
    let incidents = || shares.iter().map(|share| &share.what.incident);
    // A master with no kubeconfig may know only the address.
    let named = incidents().find(|own| !own.webhooks.is_empty()).unwrap_or(&shares[0].what.incident);
    let mut incident = Incident { cost: Default::default(), ..named.clone() };
    for own in incidents() {
        incident.widen_to(own);
        incident.cost.add(own.cost);
    }
    let last = incidents().max_by_key(|own| (own.end.is_none(), own.end)).unwrap_or(named);
    (incident.end, incident.ended_by) = (last.end, last.ended_by);

    let nodes = BTreeSet::from_iter(shares.iter().map(|share| share.node.clone()));
    let others = || all.iter().filter(|other| !nodes.contains(&other.node));
    let was_there =
        |other: &&NodeRecords| other.records.first().is_none_or(|first| first.time <= incident.last_failure);
    let spared_nodes = BTreeSet::from_iter(others().filter(was_there).map(|other| other.node.clone()));
    let unknown_nodes = others().map(|other| other.node.clone()).filter(|node| !spared_nodes.contains(node)).collect();

    let (mut changes, mut timeline) = (each(&shares, |own| &own.changes), each(&shares, |own| &own.timeline));
    changes.sort_by_key(|entry| entry.what.time);
    timeline.sort_by_key(|entry| entry.what.time);
    let (mut verdicts, mut causes) = (each(&shares, |own| &own.verdicts), BTreeSet::new());
    verdicts.retain(|verdict| causes.insert(verdict.what.cause));
    let by_node = each(&shares, |own| std::slice::from_ref(&own.incident));
    let failures = |cause: &&Cause| shares.iter().filter_map(|share| share.what.failures.get(*cause)).sum::<u64>();
    let commonest_cause = incident.causes.iter().max_by_key(failures).copied();
    IncidentReport {
        commonest_cause,
        incident,
        nodes,
        spared_nodes,
        unknown_nodes,
        by_node,
        changes,
        timeline,
        verdicts,
    }
}

fn each<T: Clone>(shares: &[OnNode<RecordedIncident>], part: impl Fn(&RecordedIncident) -> &[T]) -> Vec<OnNode<T>> {
    shares
        .iter()
        .flat_map(|share| part(&share.what).iter().map(|what| OnNode { node: share.node.clone(), what: what.clone() }))
        .collect()
}
