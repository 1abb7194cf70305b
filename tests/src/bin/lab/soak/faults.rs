//! Random faults and healthy spells under load, before two agents, `check` from both places and a Prometheus.
//! The truth is what the apiserver counts of the real calls.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use hookwatch_lab::{
    Agent, Cluster, Event, Family, Fault, Hook,
    agent::{Place, check, sum_of_series},
    callers::Callers,
    hook::{Ask, Behaviour, Tls},
    laptop::Laptop,
    prometheus::Prometheus,
    sleep_ms,
};
use nix::sys::signal::Signal;
use serde_json::json;

use super::trouble::Trouble;

/// Of so many steps, one fault and one healthy spell last long enough to page.
const LONG_STEPS_EVERY: u64 = 36;
const LONG_HEALTHY_SPELL: Duration = Duration::from_secs(150);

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

struct Soak {
    cluster: Cluster,
    /// With names, and without.
    agents: [Agent; 2],
    scores: [Score; 2],
    laptop: Laptop,
    prometheus: Prometheus,
    /// Runs of `check` while calls worked, and while they failed.
    checks: [u64; 2],
    pages: u64,
    mistakes: Vec<String>,
}

impl Soak {
    fn mistake(&mut self, what: String) {
        println!("MISTAKE: {what}");
        self.mistakes.push(what);
    }

    fn deploy(&self, family: Family) -> Hook {
        let policy = if fastrand::bool() { "Fail" } else { "Ignore" };
        let hook =
            Hook::deploy_with(&self.cluster, family, Tls::GO, &json!({"timeoutSeconds": 2, "failurePolicy": policy}));
        [10, 11].into_iter().for_each(|pod| hook.add_ready_pod(pod));
        self.agents[0].await_names(&hook.target());
        hook
    }

    fn failed_calls(&self, webhook: &str) -> u64 {
        self.cluster
            .net
            .counts
            .read()
            .unwrap()
            .iter()
            .filter(|((name, _), _)| name == webhook)
            .map(|(_, count)| count)
            .sum()
    }

    /// Runs `check` on the master and on the laptop, and holds both to the calls that were made meanwhile.
    fn check(&mut self, webhook: &str, step: &str, meanwhile: impl FnOnce(&Cluster)) {
        let before = self.failed_calls(webhook);
        let mut on_the_master = Place::new(&self.cluster.net).command(&["check", &self.cluster.kubeconfig_flag()]);
        let reports = std::thread::scope(|scope| {
            let runs = [scope.spawn(|| check(&mut on_the_master)), scope.spawn(|| self.laptop.check(&[]))];
            meanwhile(&self.cluster);
            runs.map(|run| run.join().unwrap())
        });
        let failed = self.failed_calls(webhook) - before;
        for (place, (status, findings)) in ["master", "laptop"].into_iter().zip(reports) {
            self.checks[usize::from(failed > 0)] += 1;
            if status != i32::from(failed > 0) {
                self.mistake(format!(
                    "{step}: {failed} calls failed, and check on the {place} gave {status}: {findings:?}"
                ));
            }
        }
    }

    fn fault(&mut self, is_long: bool) {
        // One failure in 50 is meant not to page.
        let may_be_long = |trouble: &Trouble| !is_long || !matches!(trouble, Trouble::Webhook(Behaviour::PanicRarely));
        let trouble = std::iter::repeat_with(Trouble::random).find(may_be_long).unwrap();
        let needs_ipv6 = matches!(trouble, Trouble::Staged(Fault::LinkLocalOnly));
        let mut hook = self.deploy(if needs_ipv6 || fastrand::bool() { Family::V6 } else { Family::V4 });
        let callers = trouble.inflict(&mut self.cluster, &mut hook);
        self.check(&hook.webhook(), &format!("{trouble:?}"), |_| {});
        if is_long {
            self.pages += 1;
            if !self.prometheus.await_page(&hook.webhook()) {
                self.mistake(format!("{trouble:?} did not page"));
            }
        }
        callers.stop();
        for (index, (agent, score)) in self.agents.iter().zip(&mut self.scores).enumerate() {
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
        Fault::CniRestart.mend(&mut self.cluster);
    }

    fn healthy_spell(&mut self, length: Duration) {
        let (mut hook, began) = (self.deploy(if fastrand::bool() { Family::V6 } else { Family::V4 }), Instant::now());
        let (callers, webhook) = (Callers::start(&hook, 20, Ask::default()), hook.webhook());
        callers.await_passed(20);
        loop {
            self.check(&webhook, "a rollout", |cluster| roll_out(cluster, &mut hook));
            if self.prometheus.paged_webhooks().contains(&webhook) {
                self.mistake(format!("a healthy spell paged, with {} failed calls", self.failed_calls(&webhook)));
            }
            if began.elapsed() >= length {
                break;
            }
        }
        callers.stop();
        self.agents.iter().for_each(Agent::assert_counts_equal);
        hook.remove();
    }

    fn report(&self, minute: u64, steps: u64) {
        let ([named, plain], daemon) = (self.scores.each_ref().map(Score::percent_right), &self.agents[0].daemon);
        println!(
            "minute {minute}: {steps} steps, {} failed calls; % right by call and by fault {named:.2?}, without names {plain:.2?}; \
             checks while calls worked and failed {:?}; {} long outages; {} mistakes; {} KiB, {} descriptors",
            self.scores[0].failed,
            self.checks,
            self.pages,
            self.mistakes.len(),
            daemon.status("VmRSS"),
            daemon.descriptors()
        );
    }
}

/// Replaces the pod as a Deployment does: the old one drains after it has left the Service.
fn roll_out(cluster: &Cluster, hook: &mut Hook) {
    sleep_ms(fastrand::u64(..1000));
    let (old, new) = if hook.backend.ip() == hook.family.pod(10) { (10, 11) } else { (11, 10) };
    hook.backend = SocketAddr::new(hook.family.pod(new), hook.backend.port());
    let mut leaving = hook.server.replace(hook.serve(cluster, hook.backend)).unwrap();
    hook.set_endpoints(cluster, &[old, new]);
    hook.set_endpoints(cluster, &[new]);
    leaving.signal(Signal::SIGTERM);
    leaving.wait();
}

pub fn faults(minutes: u64) {
    let cluster = Cluster::start();
    let mut soak = Soak {
        agents: [
            Place::as_in_the_readme(&cluster.net).start(&[&cluster.kubeconfig_flag()]),
            Agent::start(&cluster.net, &[]),
        ],
        scores: Default::default(),
        laptop: Laptop::join(&cluster.net, &cluster.authority),
        prometheus: Prometheus::as_in_the_readme(&cluster.net),
        cluster,
        checks: [0; 2],
        pages: 0,
        mistakes: Vec::new(),
    };
    let (began, mut steps, mut reported) = (Instant::now(), 0, 0);
    while began.elapsed().as_secs() < minutes * 60 {
        if fastrand::u8(..30) == 0 {
            soak.cluster.plane.restart(&soak.cluster.net);
        }
        steps += 1;
        match steps % LONG_STEPS_EVERY {
            0 => soak.healthy_spell(LONG_HEALTHY_SPELL),
            step if step == LONG_STEPS_EVERY / 2 => soak.fault(true),
            _ if fastrand::u8(..4) == 0 => soak.healthy_spell(Duration::ZERO),
            _ => soak.fault(false),
        }
        if began.elapsed().as_secs() / 60 > reported {
            reported = began.elapsed().as_secs() / 60;
            soak.report(reported, steps);
        }
    }
    soak.report(minutes, steps);
    drop(soak.cluster.plane);
    soak.agents.iter().for_each(Agent::await_no_stalls);
    assert_eq!(soak.mistakes, [""; 0]);
    assert!(soak.scores.iter().flat_map(Score::percent_right).all(|percent| percent >= 99.0));
}
