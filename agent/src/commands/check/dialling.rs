//! Checking each webhook's path, then dialling its Service and each of its endpoints.

use std::{
    collections::BTreeSet,
    net::SocketAddr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use crate::{
    diagnose::{
        case::{Case, Habit, Symptom},
        causes::{self, configuration},
        directory::{Directory, Target},
        paths::try_path,
    },
    model::{Cause, Cluster, Details, Network, Tracking, Trust},
    observe::{
        dial::{Dial, Failure, Outcome as Dialled},
        network::Networks,
    },
    report::checklist::{Checklist, Outcome, Severity, Step},
};

const MOST_AT_ONCE: usize = 1024;

/// Does the work for all items at once, so that a hundred timeouts take as long as one.
pub fn side_by_side<T: Sync, R: Send + Sync>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let (next, results) = (AtomicUsize::new(0), Vec::from_iter(items.iter().map(|_| OnceLock::new())));
    let worker = || {
        while let Some((item, result)) = items.iter().zip(&results).nth(next.fetch_add(1, Ordering::Relaxed)) {
            result.get_or_init(|| work(item));
        }
    };
    std::thread::scope(|scope| {
        // If the host grants fewer threads, those that there are do it all.
        let helpers = (1..items.len().min(MOST_AT_ONCE))
            .map_while(|_| std::thread::Builder::new().spawn_scoped(scope, worker).ok());
        helpers.for_each(drop);
        worker();
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}

pub struct Round {
    /// `None` to send nothing.
    pub timeout: Option<Duration>,
    pub dials_pods: bool,
    pub stale: bool,
}

impl Round {
    pub fn check(&self, cluster: &Cluster, directory: &Directory, host: &mut Networks, list: &mut Checklist) {
        let mut dials = Vec::new();
        for target in &directory.targets {
            let trusts: BTreeSet<&Trust> = cluster
                .webhooks
                .iter()
                .filter(|webhook| webhook.client == target.client)
                .map(|webhook| &webhook.trust)
                .collect();
            for address in self.open_paths(target, host, list) {
                dials.extend(trusts.iter().map(|trust| {
                    (target, Dial { address, server_name: target.client.host(), trust: (*trust).clone() })
                }));
            }
        }
        let Some(timeout) = self.timeout else { return };
        let outcomes = side_by_side(&dials, |(_, dial)| dial.run(timeout));
        let answered: Vec<_> = dials
            .iter()
            .zip(&outcomes)
            .filter(|(_, outcome)| matches!(outcome, Dialled::Passed(_)))
            .map(|((_, dial), _)| dial.address)
            .collect();
        for ((target, dial), outcome) in dials.iter().zip(outcomes) {
            let verdict = match outcome {
                Dialled::Passed(took) => {
                    list.note(
                        &target.name,
                        Step::Handshake,
                        Outcome::Passed,
                        format!("{}: TCP and TLS in {} ms", dial.address, took.as_millis()),
                    );
                    continue;
                }
                Dialled::NotTried(error) => Details::verdict(
                    Cause::Unknown,
                    format!("{} could not be dialled: {error}", dial.address),
                    "Raise this process's limits (ulimit -n)",
                ),
                Dialled::Certificate(fault) => {
                    configuration::certificate_invalid(dial.address, &dial.server_name, &fault)
                }
                Dialled::Failed(failure) => self.judge(target, dial.address, &failure, &answered, host),
            };
            // Go tries each address of a name in turn.
            let spare = target.resolved.iter().any(|other| answered.contains(other) && *other != dial.address);
            self.report(target, dial.address, Step::Handshake, spare, verdict, list);
        }
    }

    /// The target's addresses that this host has a way to.
    fn open_paths(&self, target: &Target, host: &mut Networks, list: &mut Checklist) -> Vec<SocketAddr> {
        let addresses = target.dialled(self.dials_pods);
        if addresses.is_empty() && target.absence.is_none() && !target.has_no_endpoints() {
            list.note(&target.name, Step::Handshake, Outcome::Skipped, "its address is not known yet");
        }
        let tried: Vec<_> =
            addresses.into_iter().map(|address| (address, try_path(address, None, host.home, host).0)).collect();
        let open: Vec<_> = tried.iter().filter(|(_, verdict)| verdict.is_none()).map(|(address, _)| *address).collect();
        for (address, verdict) in tried {
            match (verdict, host.route(host.home, address).hop()) {
                (Some(verdict), _) => self.report(
                    target,
                    address,
                    Step::Route,
                    !target.resolved.is_empty() && !open.is_empty(),
                    verdict,
                    list,
                ),
                (None, Some(hop)) => list.note(&target.name, Step::Route, Outcome::Passed, format!("{address}: {hop}")),
                (None, None) => {}
            }
        }
        // The risk has been reported, and a dial would only repeat it.
        if target.absence.is_some() || target.has_no_endpoints() { Vec::new() } else { open }
    }

    fn judge(
        &self,
        target: &Arc<Target>,
        address: SocketAddr,
        failure: &Failure,
        answered: &[SocketAddr],
        host: &mut Networks,
    ) -> Details {
        let habit = target.cluster_ips.contains(&address).then_some(Habit::Unknown);
        let mut case = Case {
            source: failure.source,
            tcp: failure.tcp,
            habit,
            target: Some(target.clone()),
            names_stale: self.stale,
            ..Case::new(failure.symptom, address)
        };
        case.look_up(host.home, host);
        // A firewall here that lets the endpoints through has not dropped this either.
        let endpoints_answer = habit.is_some() && target.ready().all(|endpoint| answered.contains(&endpoint));
        case.drops_visible = endpoints_answer;
        let mut verdict = causes::judge(&case).unwrap_or_default();
        if verdict.cause() == Cause::Unknown && failure.symptom == Symptom::SynSilent {
            verdict.summary += if endpoints_answer {
                ". Its endpoints answer, so look at kube-proxy and the firewall on this host"
            } else {
                ""
            };
            verdict.fix = Some(if case.facts.tracking == Tracking::Unknown { "Run this as root, so that it can read conntrack" } else { "conntrack has no entry for it, so look for a drop in this host's firewall; `hookwatch run` sees those" }.into());
        }
        verdict
    }

    fn report(
        &self,
        target: &Target,
        address: SocketAddr,
        step: Step,
        spare: bool,
        verdict: Details,
        list: &mut Checklist,
    ) {
        let mut verdict = Details { dst: Some(address), stale: self.stale, ..verdict };
        target.name_in(&mut verdict);
        list.find(&target.name, step, if spare { Severity::Warning } else { Severity::Error }, verdict);
    }
}
