//! The round that `check` makes: what was read, then the paths, then a handshake on each open one.

mod api;
mod counters;
mod names;
mod ranges;
mod relays;
mod targets;

use std::collections::BTreeSet;

use ipnet::IpNet;

use super::{
    causes::{
        Case, breaks_calls,
        lease::{self, LockUse},
    },
    context::{Context, Output},
    look_ups::Purpose,
    memory::Directory,
    risks,
};
use crate::model::{
    CacheFreshness, Cause, CheckRequest, Checklist, Cluster, Egress, Finding, Lock, LockResource, Plan, Profile,
    Severity, Step, StepResult, Via,
};

/// What the cases that are being looked up are for.
#[derive(Clone, Copy, Debug)]
enum Round {
    Ranges,
    Paths,
    Handshakes,
    /// With `--via apiserver`, in place of those two.
    Relays,
}

#[derive(Debug)]
pub struct Check {
    request: CheckRequest,
    round: Round,
    apiservers: Vec<Profile>,
    ranges: Vec<ranges::RangeTest>,
    names: CacheFreshness,
    directory: Directory,
    list: Checklist,
}

impl Check {
    pub fn start(mut request: CheckRequest, context: &mut Context) -> Self {
        let mut list = Checklist::new(request.via);
        if let Some(process) = &request.apiserver {
            list.note(
                "apiserver",
                Step::Configuration,
                StepResult::Passed,
                format!("{} ({})", process.name, process.pid),
            );
        }
        let names = api::check(&request.api, &request.cluster, &mut list);
        request.names.iter().for_each(|test| names::check(test, &mut list));
        add_planned_webhooks(&request.plan, &mut request.cluster, &mut list);

        let running = request.apiserver.iter().map(|process| &process.profile);
        let apiservers: Vec<_> = running.chain(&request.plan.apiservers).cloned().collect();
        let ranges = ranges::tests(&request.plan, &service_ranges(&request, &apiservers));
        context.look_up(Purpose::Check, ranges.iter().map(|test| test.case(request.netns)).collect());
        let directory = Directory::new(&request.cluster, names);
        Self { request, round: Round::Ranges, apiservers, ranges, names, directory, list }
    }

    /// Returns itself while there is more to do.
    pub fn looked_up(mut self, cases: Vec<Case>, context: &mut Context) -> Option<Self> {
        let (round, next) = match self.round {
            Round::Ranges if self.request.via == Via::Apiserver => {
                self.judge_ranges_and_configuration(&cases);
                (Round::Relays, relays::cases(&self.directory, &self.request, &mut self.list))
            }
            Round::Ranges => {
                self.judge_ranges_and_configuration(&cases);
                let dials_pods = self.apiservers.iter().any(|profile| profile.dials_pods);
                let egress = self.request.apiserver.as_ref().map_or(Egress::Direct, |process| process.profile.egress);
                let apiserver = Profile { dials_pods, egress, ..Profile::default() };
                (Round::Paths, targets::paths(&self.directory, &apiserver, self.request.netns, &mut self.list))
            }
            Round::Paths => {
                let open = targets::judge_paths(cases, &mut self.list);
                (Round::Handshakes, targets::handshakes(open, &self.request))
            }
            Round::Handshakes => {
                targets::judge_handshakes(cases, &mut self.list);
                return self.finish(context);
            }
            Round::Relays => {
                relays::judge(&cases, self.request.cluster.provider, &mut self.list);
                return self.finish(context);
            }
        };
        context.look_up(Purpose::Check, next);
        Some(Self { round, ..self })
    }

    fn finish(mut self, context: &mut Context) -> Option<Self> {
        self.request.counts.iter().for_each(|counts| counters::check(counts, &self.request.cluster, &mut self.list));
        self.list.findings.sort_by_cached_key(|rated| rated.severity);
        context.outputs.push_back(Output::Checked(self.list));
        None
    }

    fn judge_ranges_and_configuration(&mut self, cases: &[Case]) {
        ranges::judge(&self.request.plan, &self.ranges, cases, &mut self.list);
        if self.apiservers.is_empty() {
            counters::check_headless(
                self.request.counts.iter().flatten().next(),
                &self.request.cluster,
                &mut self.list,
            );
        }
        let (cluster, mut seen) = (&self.request.cluster, BTreeSet::new());
        let own = self.apiservers.iter().flat_map(|profile| risks::in_apiserver(profile, cluster, &self.directory));
        for risk in risks::in_cluster(cluster, &self.directory, self.names).into_iter().chain(own) {
            let is_fatal = breaks_calls(risk.cause)
                || (risk.cause == Cause::FamilyMismatch && risk.subject.names.target.is_some());
            if seen.insert(risk.key()) {
                self.list.find(
                    subject(&risk),
                    Step::Configuration,
                    if is_fatal { Severity::Error } else { Severity::Warning },
                    risk,
                );
            }
        }
    }
}

fn service_ranges(request: &CheckRequest, apiservers: &[Profile]) -> Vec<IpNet> {
    if !request.chosen_ranges.is_empty() {
        return request.chosen_ranges.clone();
    }
    if request.via == Via::Apiserver
        || request.apiserver.as_ref().is_some_and(|process| process.profile.egress == Egress::Tunnel)
    {
        return Vec::new();
    }
    let trusted = apiservers.iter().filter(|profile| !profile.ranges_assumed || request.cluster.ranges.is_empty());
    trusted.flat_map(|profile| &profile.service_ranges).chain(&request.cluster.ranges).copied().collect()
}

/// What the table lists a risk under.
fn subject(risk: &Finding) -> String {
    let names = &risk.subject.names;
    names.target.clone().or(names.webhooks.first().map(|webhook| webhook.name.clone())).unwrap_or("apiserver".into())
}

fn add_planned_webhooks(plan: &Plan, cluster: &mut Cluster, list: &mut Checklist) {
    if plan.webhooks.is_empty() {
        return;
    }
    // A file's webhook will replace the cluster's of that name.
    let planned: BTreeSet<_> = plan.webhooks.iter().map(|webhook| (&webhook.id.name, webhook.id.kind)).collect();
    cluster.webhooks.retain(|own| !planned.contains(&(&own.id.name, own.id.kind)));
    cluster.webhooks.extend(plan.webhooks.iter().cloned());
    if !cluster.locks.iter().any(|lock| lock.resource == LockResource::Leases) {
        cluster.locks.push(Lock::controller_manager(LockResource::Leases));
    }
    // No file says whether anything still locks on the older kinds.
    let certain: BTreeSet<_> =
        lease::risks(&cluster.webhooks, &cluster.locks, LockUse::Known).iter().map(Finding::key).collect();
    let older = [LockResource::ConfigMaps, LockResource::Endpoints].map(Lock::controller_manager);
    for risk in lease::risks(&plan.webhooks, &older, LockUse::Possible) {
        if !certain.contains(&risk.key()) {
            list.find(subject(&risk), Step::Configuration, Severity::Warning, risk);
        }
    }
}
