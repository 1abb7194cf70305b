//! The metrics, made afresh from the agent's [`Status`] for each scrape.

use std::collections::BTreeMap;

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, text::encode_registry},
    metrics::MetricType,
    registry::Registry,
};

use super::terminal::harmless;
use crate::model::{Handshakes, Names, Status, TargetStatus};

/// For the metrics whose labels come from the cluster's objects.
const MOST_SERIES: usize = 2048;

#[derive(Debug)]
enum SeriesValue {
    Number(u64),
    /// Each bucket's upper bound, with its own count.
    Histogram {
        sum: f64,
        buckets: Vec<(f64, u64)>,
    },
}

#[derive(Debug)]
struct MetricFamily {
    name: &'static str,
    help: &'static str,
    kind: MetricType,
    series: BTreeMap<Vec<(&'static str, String)>, SeriesValue>,
}

impl MetricFamily {
    fn new(kind: MetricType, name: &'static str, help: &'static str) -> Self {
        Self { name, help, kind, series: BTreeMap::new() }
    }

    /// An empty label is the same as none.
    fn insert(&mut self, labels: &[(&'static str, &dyn ToString)], value: SeriesValue) {
        let labels = labels.iter().map(|(name, value)| (*name, harmless(&value.to_string())));
        self.series.insert(labels.filter(|(_, value)| !value.is_empty()).collect(), value);
    }

    fn set(&mut self, labels: &[(&'static str, &dyn ToString)], value: u64) {
        self.insert(labels, SeriesValue::Number(value));
    }
}

impl Collector for MetricFamily {
    /// The library writes OpenMetrics. Scrapers are promised Prometheus's text format, which
    /// differs in keeping `_total` in a counter's declared name. So counters go out as plain numbers.
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let write = |encoder: &mut MetricEncoder, value: &SeriesValue| match value {
            SeriesValue::Number(number) => encoder.encode_gauge(number),
            SeriesValue::Histogram { sum, buckets } => encoder.encode_histogram::<NoLabelSet>(
                *sum,
                buckets.iter().map(|(_, count)| count).sum(),
                buckets,
                None,
            ),
        };
        let mut family = encoder.encode_descriptor(self.name, self.help, None, self.kind)?;
        self.series.iter().try_for_each(|(labels, value)| {
            if labels.is_empty() { write(&mut family, value) } else { write(&mut family.encode_family(labels)?, value) }
        })
    }
}

pub fn render(status: &Status) -> String {
    let counter = |name, help| MetricFamily::new(MetricType::Counter, name, help);
    let gauge = |name, help| MetricFamily::new(MetricType::Gauge, name, help);
    let mut connects = counter("connects_total", "Connection attempts that have ended, by result.");
    let mut failures = counter("flow_failures_total", "Flows that ended in an error or were given up.");
    let mut ages = gauge("last_failure_age_seconds", "Time since a flow last failed.");
    let mut stalls = counter("flow_stalls_total", "Flows that waited past their threshold.");
    let mut stalled = gauge("stalled_flows", "Flows that are stalled now.");
    let mut open = gauge("open_flows", "Connections that are open now.");
    let mut durations = MetricFamily::new(
        MetricType::Histogram,
        "connect_duration_seconds",
        "Time from connect() to the end of the TCP handshake.",
    );
    let mut paths = gauge("path_up", "Whether this host's addresses, routes and links lead to a range or target.");
    let mut webhooks = gauge("webhook_info", "The webhooks behind each target.");
    let mut risks = gauge("risk", "Configuration that will hurt, or that hides flows from the agent.");
    for TargetStatus { target, causes, .. } in &status.targets {
        for (cause, counts) in causes {
            let labels: [(_, &dyn ToString); 2] = [("target", target), ("cause", cause)];
            failures.set(&labels, counts.failures);
            counts.last_failure_age_seconds.into_iter().for_each(|age| ages.set(&labels, age));
            stalls.set(&labels, counts.stalls);
            stalled.set(&labels, counts.stalled);
        }
    }
    for row in &status.targets {
        let target: (_, &dyn ToString) = ("target", &row.target);
        connects.set(&[target, ("result", &"ok")], row.connects_ok);
        connects.set(&[target, ("result", &"failed")], row.connects_failed);
        open.set(&[target], row.open_flows);
        durations.insert(&[target], histogram(&row.handshakes));
        row.path_up.into_iter().for_each(|up| paths.set(&[target], up.into()));
        for webhook in row.webhooks.iter().take(MOST_SERIES - webhooks.series.len()) {
            let policy = webhook.failure_policy.map(|policy| policy.to_string()).unwrap_or_default();
            webhooks
                .set(&[target, ("webhook", &webhook.name), ("kind", &webhook.kind), ("failure_policy", &policy)], 1);
        }
    }
    status.ranges.iter().for_each(|range| paths.set(&[("range", &range.range)], range.up.into()));
    for risk in &status.risks {
        let names = risk.subject.names.webhooks.iter().map(|webhook| webhook.name.as_str());
        for name in names.chain(risk.subject.names.webhooks.is_empty().then_some("")) {
            risks.set(
                &[("cause", &risk.cause), ("webhook", &if risks.series.len() < MOST_SERIES { name } else { "other" })],
                1,
            );
        }
    }
    let single = |mut family: MetricFamily, labels: &[(&'static str, &dyn ToString)], value| {
        family.set(labels, value);
        family
    };
    let singles = [
        single(
            gauge("watched_processes", "Processes whose connections are followed."),
            &[],
            status.processes.len() as u64,
        ),
        single(
            gauge("names_stale", "Whether the API has failed to confirm the cluster's names lately."),
            &[],
            (status.names == Names::Stale).into(),
        ),
        single(counter("events_lost_total", "Records that did not fit a buffer."), &[], status.lost),
        single(gauge("build_info", "The agent's version."), &[("version", &status.version)], 1),
    ];
    let families =
        [connects, failures, ages, stalls, stalled, open, durations, paths, webhooks, risks].into_iter().chain(singles);
    let (mut registry, mut text) = (Registry::with_prefix("hookwatch"), String::new());
    families
        .filter(|family| !family.series.is_empty())
        .for_each(|family| registry.register_collector(Box::new(family)));
    encode_registry(&mut text, &registry).expect("a string takes any text");
    text
}

fn histogram(handshakes: &Handshakes) -> SeriesValue {
    let bounds = Handshakes::bounds().map(|bound| bound.as_secs_f64()).chain([f64::INFINITY]);
    SeriesValue::Histogram { sum: handshakes.total_ns as f64 / 1e9, buckets: bounds.zip(handshakes.buckets).collect() }
}
