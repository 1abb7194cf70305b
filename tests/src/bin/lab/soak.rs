//! Long runs, outside CI.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use hookwatch_lab::{
    Agent, Cluster, Event, Family, Fault, Hook,
    agent::sum_of_series,
    callers::Callers,
    healthy,
    hook::{Ask, Behaviour, Tls},
    netns::output,
    real_cluster::RealCluster,
    sleep_ms, source,
};
use serde_json::json;

/// Mixed healthy traffic before an agent with names and one without. Neither may raise anything.
pub fn healthy(minutes: u64) {
    let cluster = Cluster::start();
    let agents = [
        Agent::start(&cluster.net, &[&cluster.pid_flag()]),
        Agent::start(&cluster.net, &[&cluster.pid_flag(), &cluster.kubeconfig_flag()]),
    ];
    let deploy = |(tls, family)| Hook::deploy_with(&cluster, family, tls, &json!({"timeoutSeconds": 10}));
    let mut hooks: Vec<_> = Tls::all().into_iter().zip(Family::BOTH.into_iter().cycle()).map(deploy).collect();
    let aggregated = healthy::Aggregated::start(&cluster);
    let (mut _watch, end, mut rounds) =
        (aggregated.watch(&cluster), Instant::now() + Duration::from_secs(minutes * 60), 0);
    while Instant::now() < end {
        let hook = fastrand::choice(&mut hooks).unwrap();
        match fastrand::u8(..20) {
            0..4 => healthy::back_to_back(hook, fastrand::usize(1..50)),
            4..8 => healthy::burst(hook, fastrand::usize(2..40)),
            8..10 => healthy::answer_in_300_ms(hook),
            10..12 => healthy::large_review(hook),
            12..15 => healthy::webhook_closes_when_idle(hook),
            15 => healthy::rolling_restart(&cluster, hook),
            16 => aggregated.chatter(&cluster),
            17 => _watch = aggregated.watch(&cluster),
            _ => sleep_ms(fastrand::u64(..2000)),
        }
        rounds += 1;
        if rounds % 200 == 0 {
            println!("{rounds} rounds, {} s left", end.saturating_duration_since(Instant::now()).as_secs());
        }
    }
    sleep_ms(1500);
    for (agent, name) in agents.iter().zip(["without names", "with names"]) {
        println!(
            "{name}: {rounds} rounds, {} connections, {} alarms",
            agent.metric("connects_total", &[]),
            agent.alarms().len()
        );
        agent.alarms().iter().for_each(|alarm| println!("{alarm}"));
    }
    assert!(agents.iter().all(|agent| agent.alarms().is_empty()));
}

/// Healthy traffic on the real cluster, while the webhook's pods come and go.
pub fn churn(minutes: u64) {
    let cluster = RealCluster::start();
    cluster.await_webhook();
    cluster.install(&source("deploy/chart"), &["--set=extraArgs={--probe}"]);
    let (events, callers, began, mut pods) = (cluster.tail(), cluster.callers(20), Instant::now(), BTreeSet::new());
    while began.elapsed().as_secs() < minutes * 60 {
        let names = Vec::from_iter(
            cluster.webhook_pods().iter().map(|pod| pod["metadata"]["name"].as_str().unwrap().to_owned()),
        );
        if fastrand::bool() {
            cluster.replace_webhook_pods();
        } else {
            output(&mut cluster.kubectl(&["delete", "pod", &names[0]]));
            cluster.await_webhook();
        }
        pods.extend(names);
    }
    let (failed, status) = (callers.stop(), cluster.status());
    println!(
        "{} pods, {} calls answered, {failed} failed, {} alarms",
        pods.len(),
        status["targets"][0]["calls"][0]["outcomes"]["answered"],
        events.alarms().len()
    );
    assert_eq!((failed, events.alarms(), events.matching(Event::is_about_replicas).len()), (0, Vec::new(), 0));
}

#[derive(Clone, Copy, Debug)]
enum Trouble {
    Staged(Fault),
    Webhook(Behaviour),
}

impl Trouble {
    fn random() -> Self {
        use Behaviour::*;
        let staged = Fault::ALL.iter().filter(|fault| **fault != Fault::CrashInCall).map(|fault| Self::Staged(*fault));
        let own = [Panic, PanicRarely, Error500, Garbage, Hang, HangAfterHeaders].map(Self::Webhook);
        fastrand::choice(Vec::from_iter(staged.chain(own))).unwrap()
    }

    /// The others leave pooled connections working.
    fn breaks_open_connections(self) -> bool {
        !matches!(self, Self::Staged(Fault::NoKubeProxy | Fault::NoEndpoints | Fault::StaleBackend))
    }

    /// A call on a pooled connection may meet a fault at another step than one that has to dial.
    fn right_causes(self, has_names: bool) -> Vec<&'static str> {
        match self {
            Self::Staged(Fault::PodPortFiltered | Fault::CniRestart) => vec!["syn_unanswered", "peer_silent"],
            Self::Staged(Fault::PortClosed) => vec!["refused", "reset"],
            Self::Staged(Fault::FrozenWebhook) => vec!["tls_stalled", "slow_response"],
            // The webhook restarts to take up the certificate.
            Self::Staged(Fault::ExpiredCertificate) => vec!["certificate_invalid", "refused", "reset"],
            Self::Staged(fault) => vec![if has_names { fault.story().1 } else { fault.cause_without_names() }],
            Self::Webhook(Behaviour::Panic | Behaviour::PanicRarely) => vec!["reset"],
            Self::Webhook(Behaviour::Error500 | Behaviour::Garbage) => vec!["bad_response"],
            Self::Webhook(_) => vec!["slow_response"],
        }
    }

    /// Lets 20 callers run into it for three seconds.
    fn inflict(self, cluster: &mut Cluster, hook: &mut Hook) {
        let ask = match self {
            Self::Staged(Fault::SlowWebhook) => Ask::sleep(5000),
            Self::Staged(Fault::MtuInbound) => Ask { answer_bytes: 2000, ..Ask::default() },
            _ => Ask { request_bytes: 1000, ..Ask::default() },
        };
        let early = (self.breaks_open_connections() && fastrand::bool()).then(|| Callers::start(hook, 20, ask));
        sleep_ms(if early.is_some() { 700 } else { 0 });
        match self {
            Self::Staged(fault) => fault.stage(cluster, hook),
            Self::Webhook(behaviour) => hook.behave(behaviour),
        }
        let callers = early.unwrap_or_else(|| Callers::start(hook, 20, ask));
        sleep_ms(3000);
        callers.stop();
    }
}

#[derive(Default)]
struct Score {
    failed: u64,
    right: u64,
    /// The share of right causes, for each fault that failed a call.
    shares: Vec<f64>,
}

impl Score {
    fn add(&mut self, agent: &Agent, hook: &Hook, causes: &[&str]) -> bool {
        let (metrics, webhook) = (agent.place.metrics(), format!("\"{}\"", hook.webhook()));
        let count = |cause| sum_of_series(&metrics, "hookwatch_call_failures_total", &[&webhook, cause]).unwrap_or(0);
        let (failed, right) = (count(""), causes.iter().copied().map(count).sum::<u64>());
        (self.failed, self.right) = (self.failed + failed, self.right + right);
        self.shares.extend((failed > 0).then(|| right as f64 / failed as f64));
        let series =
            metrics.lines().filter(|line| line.starts_with("hookwatch_call_failures") && line.contains(&webhook));
        series.filter(|_| right < failed).for_each(|line| println!("  {line}"));
        right == failed
    }

    /// By call, and by fault, since a fault that fails calls at once fails ten times as many.
    fn percent_right(&self) -> [f64; 2] {
        [self.right as f64 / self.failed as f64, self.shares.iter().sum::<f64>() / self.shares.len() as f64]
            .map(|share| share * 100.0)
    }
}

/// Random faults under load, and apiserver restarts, before an agent with names and one without.
/// After each fault their counts must equal the apiserver's.
pub fn faults(minutes: u64) {
    let mut cluster = Cluster::start();
    let agents = [Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]), Agent::start(&cluster.net, &[])];
    let (began, mut rounds, mut reported, mut scores) = (Instant::now(), 0, 0, [Score::default(), Score::default()]);
    while began.elapsed().as_secs() < minutes * 60 {
        if fastrand::u8(..30) == 0 {
            cluster.plane.restart(&cluster.net);
        }
        let (trouble, policy) = (Trouble::random(), if fastrand::bool() { "Fail" } else { "Ignore" });
        let needs_ipv6 = matches!(trouble, Trouble::Staged(Fault::LinkLocalOnly));
        let family = if needs_ipv6 || fastrand::bool() { Family::V6 } else { Family::V4 };
        let mut hook =
            Hook::deploy_with(&cluster, family, Tls::GO, &json!({"timeoutSeconds": 2, "failurePolicy": policy}));
        agents[0].await_names(&hook.target());
        trouble.inflict(&mut cluster, &mut hook);
        for (index, (agent, score)) in agents.iter().zip(&mut scores).enumerate() {
            agent.assert_counts_equal();
            let causes = trouble.right_causes(index == 0);
            if !score.add(agent, &hook, &causes) {
                let is_wrong = |it: &Event| {
                    it.is("call_failed")
                        && it["webhooks"][0]["name"] == hook.webhook()
                        && !causes.contains(&it.text("cause"))
                };
                println!(
                    "{trouble:?}, agent {index}: {}",
                    agent.matching(is_wrong).first().map_or(String::new(), ToString::to_string)
                );
            }
        }
        hook.remove();
        Fault::CniRestart.mend(&mut cluster);
        rounds += 1;
        if began.elapsed().as_secs() / 60 > reported {
            reported += 1;
            let ([named, plain], daemon) = (scores.each_ref().map(Score::percent_right), &agents[0].daemon);
            println!(
                "minute {reported}: {rounds} faults, {} failed calls; % right by call and by fault {named:.2?}, without names {plain:.2?}; {} KiB, {} descriptors",
                scores[0].failed,
                daemon.status("VmRSS"),
                daemon.descriptors()
            );
        }
    }
    drop(cluster.plane);
    agents.iter().for_each(Agent::await_no_stalls);
    assert!(scores.iter().flat_map(Score::percent_right).all(|percent| percent >= 99.0));
}
