//! The apiserver's own counts of failed calls, which the agent's must equal.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use serde_json::Value;

use crate::{
    agent::sum_of_series,
    api::Api,
    hook::{MUTATING, VALIDATING},
};

/// By webhook, and then by the agent's word for the outcome.
pub type FailureCounts = BTreeMap<(String, &'static str), u64>;

/// The apiserver of a lab, if it has one, with the counts of those that ran before it.
#[derive(Clone, Default)]
pub struct ApiserverCounts(Arc<Mutex<(Option<Api>, FailureCounts)>>);

impl ApiserverCounts {
    pub fn read_from(&self, api: &Api) {
        self.0.lock().unwrap().0 = Some(api.clone());
    }

    fn get(&self, path: &str) -> Option<String> {
        let api = self.0.lock().unwrap().0.clone()?;
        api.try_request("GET", path, &Value::Null).ok().filter(|reply| reply.is_ok()).map(|reply| reply.body)
    }

    /// `None` while no apiserver answers.
    pub fn read(&self) -> Option<FailureCounts> {
        let (metrics, mut counts) = (self.get("/metrics")?, self.0.lock().unwrap().1.clone());
        let outcome = |line: &str| match line.split_once('{')?.0 {
            "apiserver_admission_webhook_rejection_count" if !line.contains("\"no_error\"") => Some("rejected"),
            "apiserver_admission_webhook_fail_open_count" => Some("admitted_unchecked"),
            _ => None,
        };
        add_up(&metrics, "name", outcome, &mut counts);
        Some(counts)
    }

    pub fn slower_than_a_second(&self) -> u64 {
        let metrics = self.get("/metrics").unwrap_or_default();
        let within = |bound| {
            sum_of_series(&metrics, "apiserver_admission_webhook_admission_duration_seconds_bucket", &[bound])
                .unwrap_or(0)
        };
        within("le=\"+Inf\"") - within("le=\"1\"")
    }

    /// For just before a restart.
    pub fn carry_over(&self) {
        if let Some(counts) = self.read() {
            self.0.lock().unwrap().1 = counts;
        }
    }

    pub fn is_registered(&self, webhook: &str) -> bool {
        let has_it = |path: &&str| self.get(path).is_some_and(|list| list.contains(&format!("\"{webhook}\"")));
        [VALIDATING, MUTATING].iter().any(has_it)
    }
}

pub fn of_agent(metrics: &str) -> FailureCounts {
    let mut counts = FailureCounts::new();
    let outcome = |line: &str| {
        let has =
            |outcome: &&str| line.starts_with("hookwatch_calls_total{") && label(line, "outcome") == Some(outcome);
        ["rejected", "admitted_unchecked"].into_iter().find(has)
    };
    add_up(metrics, "webhook", outcome, &mut counts);
    counts
}

fn add_up(metrics: &str, name: &str, outcome: impl Fn(&str) -> Option<&'static str>, counts: &mut FailureCounts) {
    for (line, outcome) in metrics.lines().filter_map(|line| Some((line, outcome(line)?))) {
        let count = line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() as u64;
        *counts.entry((label(line, name).unwrap().into(), outcome)).or_default() += count;
    }
}

fn label<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    line.split_once(&format!("{name}=\""))?.1.split('"').next()
}
