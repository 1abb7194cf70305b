//! One report for each outage, however many masters it hit.

use std::collections::BTreeSet;

use super::{account::RecordedIncident, by_name::ByName, recorded};
use crate::model::{
    CONTINUED_WITHIN, Cause, Incident, IncidentReport, NodeRecords, OnNode, SavedEvent, TimelineEntry, WallTime,
};

/// Those that had not ended by `since`, oldest first. Each is put together only when it is asked for.
pub fn reports(
    nodes: Vec<NodeRecords>,
    since: Option<WallTime>,
    now: WallTime,
) -> impl Iterator<Item = IncidentReport> {
    let (mut masters, mut all) = (Vec::new(), Vec::new());
    for node in join_copies(nodes) {
        let name = node.node.clone();
        masters.push(OnNode { node: name.clone(), what: node.records.first().map(|first| first.time) });
        all.extend(recorded::incidents(node, since, now).into_iter().map(|what| OnNode { node: name.clone(), what }));
    }
    all.sort_by_cached_key(|share| share.what.incident.start);
    let (mut outages, mut by_name) = (Vec::<Vec<OnNode<RecordedIncident>>>::new(), ByName::default());
    for share in all {
        let (keys, start) = (&share.what.keys, share.what.incident.start);
        let goes_on = |place: usize| outages[place].iter().rev().any(|earlier| continues(&earlier.what, &share.what));
        let place = by_name.latest(keys, start, goes_on).unwrap_or(outages.len());
        if place == outages.len() {
            outages.push(Vec::with_capacity(1));
        }
        by_name.add(keys, outages[place].first().map_or(start, |first| first.what.incident.start), place);
        outages[place].push(share);
    }
    let is_wanted = move |shares: &Vec<OnNode<RecordedIncident>>| {
        shares.iter().any(|share| share.what.incident.end.is_none_or(|end| Some(end) >= since))
    };
    outages.into_iter().filter(is_wanted).map(move |shares| report(shares, &masters))
}

/// The time that the records of every master go back to.
pub fn known_since(nodes: &[NodeRecords]) -> Option<WallTime> {
    let first_of = |name: &String| {
        let own = nodes.iter().filter(|node| node.node == *name);
        own.filter_map(|node| Some(node.records.first()?.time)).min()
    };
    nodes.iter().filter_map(|node| first_of(&node.node)).max()
}

/// A master's journal and its `tail` output hold the same events, which must count once. Agents that
/// merely have the same name stay apart.
fn join_copies(nodes: Vec<NodeRecords>) -> Vec<NodeRecords> {
    let mut joined = Vec::<NodeRecords>::new();
    for mut node in nodes {
        let mut is_growing = joined.iter().any(|other| other.node == node.node);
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
    let records = node.records.iter().filter(|saved| saved.is_about_an_incident()).filter_map(SavedEvent::record);
    let all = records.filter_map(|record| record.event.incident().cloned()).chain(node.open_incidents.clone());
    all.map(|incident| (incident.target, incident.start))
}

fn continues(earlier: &RecordedIncident, later: &RecordedIncident) -> bool {
    earlier.incident.end.is_none_or(|end| later.incident.start < end + CONTINUED_WITHIN)
        && earlier.incident.netns == later.incident.netns
        && earlier.keys.iter().any(|key| later.keys.contains(key))
}

/// `all` has each master that was read, with the time of its first record.
fn report(shares: Vec<OnNode<RecordedIncident>>, all: &[OnNode<Option<WallTime>>]) -> IncidentReport {
    let incidents = || shares.iter().map(|share| &share.what.incident);
    // A master with no kubeconfig may know only the address.
    let named = incidents().find(|own| !own.webhooks.is_empty()).unwrap_or(&shares[0].what.incident);
    let mut incident = Incident { cost: Default::default(), timed_out_later: 0, ..named.clone() };
    for own in incidents() {
        incident.widen_to(own);
        incident.cost.add(own.cost);
        incident.timed_out_later = incident.timed_out_later.saturating_add(own.timed_out_later);
    }
    let explained = incidents().filter(|own| own.root_cause.is_some());
    incident.root_cause = explained.max_by_key(|own| own.length()).and_then(|own| own.root_cause.clone());
    // Each master has seen the same deeds, at slightly different times.
    let mut response = Vec::<TimelineEntry>::new();
    for entry in shares.iter().flat_map(|share| &share.what.story.response) {
        let is_known = |known: &TimelineEntry| {
            known.summary == entry.summary && known.time.unix_seconds().abs_diff(entry.time.unix_seconds()) < 5
        };
        response.extend((!response.iter().any(is_known)).then(|| entry.clone()));
    }
    response.sort_by_key(|entry| entry.time);
    let last = incidents().max_by_key(|own| (own.end.is_none(), own.end)).unwrap_or(named);
    (incident.end, incident.ended_by) = (last.end, last.ended_by);

    let nodes = BTreeSet::from_iter(shares.iter().map(|share| share.node.clone()));
    let others = || all.iter().filter(|other| !nodes.contains(&other.node));
    let was_there = |other: &&OnNode<Option<WallTime>>| other.what <= Some(incident.last_failure);
    let spared_nodes = BTreeSet::from_iter(others().filter(was_there).map(|other| other.node.clone()));
    let unknown_nodes = others().map(|other| other.node.clone()).filter(|node| !spared_nodes.contains(node)).collect();

    let (mut changes, mut timeline) =
        (each(&shares, |own| &own.story.changes), each(&shares, |own| &own.story.timeline));
    changes.sort_by_key(|entry| entry.what.time);
    timeline.sort_by_key(|entry| entry.what.time);
    let (mut verdicts, mut causes) = (each(&shares, |own| &own.story.verdicts), BTreeSet::new());
    let lasting = incident.root_cause.as_ref().map(|root_cause| root_cause.rule);
    verdicts
        .sort_by_key(|verdict| lasting.is_none() || verdict.what.root_cause.as_ref().map(|own| own.rule) != lasting);
    verdicts.retain(|verdict| causes.insert(verdict.what.cause));
    if incident.end.is_some() {
        verdicts =
            verdicts.into_iter().map(|OnNode { node, what }| OnNode { node, what: what.in_hindsight() }).collect();
    }
    let by_node = each(&shares, |own| std::slice::from_ref(&own.incident));
    let failures = |cause: &&Cause| {
        let all = shares.iter().flat_map(|share| &share.what.story.failures);
        all.filter(|(own, _)| own == *cause).fold(0, |sum: u64, (_, count)| sum.saturating_add(*count))
    };
    let commonest_cause = incident.causes.iter().max_by_key(failures).copied();
    IncidentReport {
        commonest_cause,
        incident,
        nodes,
        spared_nodes,
        unknown_nodes,
        by_node,
        changes,
        response,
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
