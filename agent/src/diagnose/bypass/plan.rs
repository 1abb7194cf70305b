//! What `bypass` is to do about some webhooks, from the errors that `check` has found.

use super::{
    Remedy,
    in_the_way::{in_the_way, may_meet},
};
use crate::{
    diagnose::{advice::Adviser, targets::Directory},
    model::*,
};

pub struct BypassPlan<'a> {
    pub remedies: Vec<(&'a Webhook, Remedy)>,
    /// The errors that it answers.
    pub findings: Vec<&'a Finding>,
    /// Why some of the requests stay blocked.
    pub beyond_help: Option<String>,
}

pub fn plan<'a>(named: &[&'a Webhook], errors: &[&'a Finding], cluster: &'a Cluster) -> BypassPlan<'a> {
    let (directory, cluster_flags) = (&Directory::new(cluster, CacheFreshness::Current), &ClusterFlags::default());
    let adviser = Adviser { cluster, directory, time: WallTime::default(), cluster_flags };
    let is_about =
        |finding: &Finding, webhook: &Webhook| finding.subject.names.webhooks.iter().any(|name| name.is(&webhook.id));
    let own =
        Vec::from_iter(errors.iter().copied().filter(|finding| named.iter().any(|webhook| is_about(finding, webhook))));
    // One finding may be about many servers, as behind one firewall.
    let is_in_their_way =
        |other: &Webhook| named.iter().any(|webhook| webhook.server == other.server || may_meet(webhook, other));

    let (mut remedies, mut findings) = (Vec::<(&Webhook, Remedy)>::new(), own.clone());
    for finding in errors.iter().filter(|_| !own.is_empty()) {
        let found = in_the_way(finding, &adviser).into_iter().filter(|(webhook, _)| is_in_their_way(webhook));
        for (webhook, remedy) in found {
            let Some(listed) = cluster.webhooks.iter().find(|listed| listed.id == webhook.id) else { continue };
            match remedies.iter_mut().find(|(known, _)| known.id == webhook.id) {
                Some((_, known)) => *known = remedy.max(*known),
                None => remedies.push((listed, remedy)),
            }
            if findings.iter().all(|known| !std::ptr::eq(*known, *finding)) {
                findings.push(finding);
            }
        }
    }
    let of_another_kind =
        |finding: &&&Finding| finding.subject.names.webhooks.iter().any(|name| !name.kind.is_admission());
    let beyond_help = own.iter().filter(of_another_kind).find_map(|finding| finding.way_out().workaround_note.clone());
    if named.iter().all(|webhook| !webhook.id.kind.is_admission()) {
        remedies.clear();
    }
    let is_in_a_file = |(webhook, _): &&(&Webhook, Remedy)| {
        webhook.position.is_none() && webhook.id.failure_policy == Some(FailurePolicy::Fail)
    };
    let in_a_file = remedies.iter().find(is_in_a_file).map(|(webhook, _)| {
        format!("{} comes from a static manifest, which only its file can change", webhook.id.name)
    });
    BypassPlan { remedies, findings, beyond_help: beyond_help.or(in_a_file) }
}
