//! The engine of `monitor`. It decides when `check` runs, and gives its results to the engine of `run`.
//!
//! Its driver does as that of [`Engine`], and also runs each [`Round`] that [`Monitor::start_round`] gives.

mod baselines;
mod schedule;

mod status;
mod target_history;
mod test_result;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use self::{
    baselines::Baselines,
    schedule::{RoundExtent, Schedule},
    target_history::{Conclusion, Judgement, TargetHistory},
};
use super::{Engine, Input, Output, Setup, accounting::TalliedCalls, slow_answers::Answers};
use crate::{
    diagnose::{
        causes::availability,
        check::{self, Apiserver, Fault, Results},
        targets::Target,
    },
    model::{
        ApiState, CacheFreshness, Cluster, ClusterFlags, ClusterView, Diagnosis, LockResource, Moment, Readings,
        ServiceName, Tallies, WallTime, WebhookAddress, name_label, one_label,
    },
};

/// A load balancer may need this long to pass over an apiserver that has stopped.
const API_GRACE: Duration = Duration::from_secs(5);

pub struct Round {
    /// With only the webhooks that are to be tested.
    pub cluster: Cluster,
    /// Whether that is all of them.
    pub is_whole: bool,
    time: WallTime,
    timeout: Duration,
}

impl Round {
    pub async fn test(&self, apiserver: &impl Apiserver) -> Results {
        check::through_the_api(&self.cluster, self.time, self.timeout, apiserver).await
    }

    /// Whether the apiservers' counters are to be read after the tests. Calls may outrank a test that has failed.
    pub fn wants_counters(&self, results: &Results) -> bool {
        self.is_whole || results.faults.iter().any(Fault::may_fail_calls)
    }
}

/// How the counts stand.
#[derive(Default)]
struct Counting {
    baselines: Baselines,
    /// How many apiservers were last read and how many there are, or why none was read.
    latest: Option<Result<(usize, Option<usize>), String>>,
    /// When calls were last missed for good, and why.
    gap: Option<(WallTime, &'static str)>,
}

pub struct Monitor {
    engine: Engine,
    timeout: Duration,
    api: ApiState,
    /// When the API is to be reported as down, if it stays so.
    api_down_at: Option<Moment>,
    schedule: Schedule,
    /// The targets of the round that is under way.
    under_way: Option<Vec<Arc<str>>>,
    rounds: u64,
    histories: BTreeMap<Arc<str>, TargetHistory>,
    counting: Counting,
}

impl Monitor {
    /// `timeout` is for each handshake.
    pub fn new(node: String, cluster_flags: ClusterFlags, interval: Duration, timeout: Duration) -> Self {
        Self {
            engine: Engine { unavailable: None, ..Engine::new(Setup { node, cluster_flags, ..Setup::default() }) },
            timeout,
            api: ApiState::BeingRead,
            api_down_at: None,
            schedule: Schedule::new(interval),
            under_way: None,
            rounds: 0,
            histories: BTreeMap::new(),
            counting: Counting::default(),
        }
    }

    pub fn handle(&mut self, input: Input, now: Moment) {
        self.engine.handle(input, now);
        if let (Some(_), ApiState::Unavailable(why)) = (self.api_down_at.take_if(|due| *due <= now), &self.api) {
            let (target, Engine { accounting, known, .. }) = (the_api(), &mut self.engine);
            let diagnosis =
                availability::apiserver_unreachable("The API", "no webhook is tested", why).about(target.subject());
            accounting.forget_passed_tests();
            let events = accounting.target_down(&target, diagnosis, known);
            self.engine.emit(events);
        }
    }

    /// Whether an update of a ConfigMap with the chart's labels may call a webhook that has an open incident.
    pub fn fails_updates_of_configmaps_in(&self, namespace: &str) -> bool {
        let (cluster, incidents) = (&self.engine.known.scope.cluster, self.engine.accounting.incidents());
        let is_failing =
            |server: &WebhookAddress| incidents.iter().any(|it| it.end.is_none() && it.target == server.name());
        let labels = one_label("app.kubernetes.io/name", "hookwatch");
        cluster.webhooks.iter().any(|webhook| {
            webhook.scope.rules.iter().any(|rule| rule.covers_updates(LockResource::ConfigMaps))
                && webhook.scope.namespaces.selects_by_some(&name_label(namespace)) != Some(false)
                && webhook.scope.objects.selects(&labels)
                && is_failing(cluster.server_of(webhook))
        })
    }

    pub fn poll(&mut self) -> Option<Output> {
        self.engine.poll()
    }

    pub fn deadline(&self) -> Moment {
        let round = self.may_start_a_round().then(|| self.schedule.deadline());
        round.into_iter().chain(self.api_down_at).fold(self.engine.deadline(), Moment::min)
    }

    pub fn see(&mut self, ClusterView { mut cluster, names, api }: ClusterView, now: Moment) {
        // What this machine's name servers lack, the control plane's may have.
        if cluster.hosts.values().any(Vec::is_empty) {
            Arc::make_mut(&mut cluster).hosts.retain(|_, addresses| !addresses.is_empty());
        }
        let (earlier, targets) =
            (self.engine.known.scope.cluster.clone(), self.engine.known.scope.directory.targets.clone());
        let was_down = matches!(std::mem::replace(&mut self.api, api), ApiState::Unavailable(_));
        match (was_down, matches!(self.api, ApiState::Unavailable(_))) {
            (false, true) => {
                (self.api_down_at, self.under_way) = (Some(now + API_GRACE), self.under_way.take().map(|_| Vec::new()))
            }
            (true, false) => self.api_is_back(now),
            _ => {}
        }
        self.engine.handle(Input::Cluster(cluster, names), now);

        let scope = &self.engine.known.scope;
        for target in &scope.directory.targets {
            let before =
                targets.binary_search_by(|other| other.server.cmp(&target.server)).map(|index| &targets[index]);
            if !before.is_ok_and(|before| before.is_in_the_same_state_as(target)) {
                self.schedule.test_soon(target.name.clone(), now);
            }
        }
        let trusts = std::collections::BTreeSet::from_iter(earlier.webhooks.iter().map(|it| (&it.server, &it.trust)));
        for webhook in scope.cluster.webhooks.iter().filter(|it| !trusts.contains(&(&it.server, &it.trust))) {
            self.schedule.test_soon(scope.cluster.server_of(webhook).name().into(), now);
        }
    }

    fn api_is_back(&mut self, now: Moment) {
        self.schedule.test_all_now();
        if self.api_down_at.take().is_none() {
            self.engine.handle(Input::Deadline, now);
            let recovery = self.engine.accounting.target_up(&the_api(), &self.engine.known);
            self.engine.emit(recovery);
        }
    }

    fn may_start_a_round(&self) -> bool {
        self.under_way.is_none() && matches!(self.api, ApiState::Read { .. })
    }

    /// The round that is due, if one is. No other starts until [`Self::end_round`] has been called.
    pub fn start_round(&mut self, now: Moment) -> Option<Round> {
        let extent = self.may_start_a_round().then(|| self.schedule.take_due(now))??;
        let known = &self.engine.known;
        let is_tested = |name: &str| if let RoundExtent::Only(names) = &extent { names.contains(name) } else { true };
        let mut cluster = Cluster::clone(&known.scope.cluster);
        cluster.webhooks.retain(|webhook| is_tested(&known.scope.cluster.server_of(webhook).name()));
        self.under_way =
            Some(by_name(&known.scope.directory.targets).into_keys().filter(|name| is_tested(name)).collect());
        let (time, timeout) = (self.engine.accounting.wall_time(now), self.timeout);
        Some(Round { cluster, is_whole: matches!(extent, RoundExtent::Everything), time, timeout })
    }

    pub fn end_round(&mut self, results: &Results, readings: Option<Result<Readings, String>>, now: Moment) {
        self.engine.handle(Input::Deadline, now);
        self.rounds += 1;
        // A round during which the API was lost says nothing about the webhooks.
        let tested = self.under_way.take().unwrap_or_default();
        let all = self.engine.known.scope.directory.targets.clone();
        let targets = by_name(&all);
        self.histories.retain(|name, _| targets.contains_key(name));
        if tested.is_empty() && !targets.is_empty() {
            return;
        }
        for (server, address, dates) in &results.served {
            self.engine.certificates.note(server, Some(*address), dates.clone(), Some(self.engine.known.time));
        }
        let mut new_calls = readings.and_then(|readings| self.count(readings)).map(|tallies| self.by_target(tallies));
        for (name, ports) in tested.iter().filter_map(|name| targets.get_key_value(name)) {
            let calls = new_calls.as_mut().map(|all| all.remove(name).unwrap_or_default());
            let judgement = self.histories.entry(name.clone()).or_default().judge(
                ports[0],
                test_result::of(ports, results),
                calls,
                now,
            );
            self.carry_out(ports[0], judgement);
            if self.histories[name].may_have_failed_before {
                self.engine.accounting.doubt_start_of_incident(ports[0], &self.engine.known);
            }
        }
        // These were not tested in this round.
        for (name, calls) in new_calls.into_iter().flatten() {
            self.histories.entry(name).or_default().hold(calls);
        }
    }

    /// Returns the calls that have ended since the last reading.
    fn count(&mut self, readings: Result<Readings, String>) -> Option<Tallies> {
        let (counting, known) = (&mut self.counting, &self.engine.known);
        counting.latest = Some(readings.as_ref().map(|it| (it.apiservers.len(), it.expected)).map_err(String::clone));
        let new = readings.ok().map(|readings| counting.baselines.take(&readings, known.time));
        let gap = new.as_ref().and_then(|new| new.gap);
        counting.gap = gap.map(|why| (known.time, why)).or(counting.gap);
        if gap.is_some() || !counting.is_complete() {
            self.engine.accounting.calls_were_missed(known.now);
        }
        let new = new?;
        for name in self.by_target(new.failed_before).into_keys() {
            self.histories.entry(name).or_default().may_have_failed_before = true;
        }
        Some(new.tallies)
    }

    /// Of webhooks that share a name, the counts go to one that is known to fail, or else to the first.
    fn by_target(&self, tallies: Tallies) -> BTreeMap<Arc<str>, Vec<TalliedCalls>> {
        let scope = &self.engine.known.scope;
        let mut all = BTreeMap::<Arc<str>, Vec<_>>::new();
        for ((kind, name), tally) in tallies.into_iter().filter(|(_, tally)| tally.figures().next().is_some()) {
            let namesakes = scope.webhooks_named(&name).filter(|webhook| webhook.id.kind == kind);
            let with_servers = namesakes.map(|webhook| (webhook, scope.cluster.server_of(webhook)));
            let fails = |server: &WebhookAddress| {
                self.histories.get(server.name().as_str()).is_some_and(TargetHistory::has_a_fault)
            };
            if let Some((webhook, server)) =
                with_servers.min_by_key(|(_, server)| fails(server) != (tally.failed() > 0))
            {
                let calls = TalliedCalls {
                    netns: scope.home,
                    webhook: webhook.id.clone(),
                    server: Some(server.clone()),
                    tally,
                };
                all.entry(server.name().into()).or_default().push(calls);
            }
        }
        all
    }

    fn carry_out(
        &mut self,
        target: &Target,
        Judgement { calls, conclusion, is_mended, needs_another_test }: Judgement,
    ) {
        let Engine { accounting, known, .. } = &mut self.engine;
        let mut events = Vec::new();
        if let Conclusion::Down(diagnosis) = &conclusion {
            events.extend(accounting.target_down(target, Diagnosis::clone(diagnosis), known));
        }
        for (own, diagnosis) in calls {
            events.extend(accounting.calls_tallied(&own, diagnosis, known));
            if let Some(took) = own.tally.mean_time().filter(|_| own.tally.failed() == 0 && own.tally.answered() > 0) {
                let answers = Answers {
                    webhook: &own.webhook,
                    count: own.tally.answered(),
                    took,
                    started: known.now,
                    ended: known.now,
                };
                known.slow_answers.add_answers(&target.server, &answers);
            }
        }
        match conclusion {
            Conclusion::Up => events.extend(accounting.target_up(target, known)),
            Conclusion::Untested => events.extend(accounting.target_untested(target, known)),
            Conclusion::Down(_) | Conclusion::Unchanged => {}
        }
        if is_mended {
            accounting.fault_has_passed(target, known);
        }
        if needs_another_test {
            self.schedule.test_soon(target.name.clone(), known.now);
        }
        self.engine.emit(events);
    }
}

impl Counting {
    /// Whether every apiserver was read in the latest round.
    fn is_complete(&self) -> bool {
        matches!(self.latest, Some(Ok((read, Some(expected)))) if read >= expected)
    }
}

/// The target under which an API that is down is reported.
fn the_api() -> Target {
    let server = WebhookAddress::Service { name: ServiceName::new("default", "kubernetes"), port: 443 };
    Target::new(&server, &[], &Cluster::default(), CacheFreshness::Current)
}

/// A Service has a target for each of its ports that is called, and they share one name.
fn by_name(targets: &[Arc<Target>]) -> BTreeMap<Arc<str>, Vec<&Target>> {
    let mut all = BTreeMap::<_, Vec<&Target>>::new();
    targets.iter().for_each(|target| all.entry(target.name.clone()).or_default().push(target));
    all
}
