//! The metrics, made afresh from the agent's [`Status`] for each scrape.

use std::collections::BTreeMap;

use prometheus::{
    TextEncoder,
    proto::{Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType},
};

use super::terminal::harmless;
use crate::model::{Handshakes, Names, Status, TargetStatus};

/// For the metrics whose labels come from the cluster's objects.
const MOST_SERIES: usize = 2048;

struct Family {
    name: &'static str,
    help: &'static str,
    kind: MetricType,
    series: BTreeMap<Vec<(&'static str, String)>, Metric>,
}

impl Family {
    fn new(kind: MetricType, name: &'static str, help: &'static str) -> Self {
        Self { name, help, kind, series: BTreeMap::new() }
    }

    /// An empty label is the same as none.
    fn series(&mut self, labels: &[(&'static str, &dyn ToString)]) -> &mut Metric {
        let labels = labels.iter().map(|(name, value)| (*name, harmless(&value.to_string())));
        self.series.entry(labels.filter(|(_, value)| !value.is_empty()).collect()).or_default()
    }

    fn set(&mut self, labels: &[(&'static str, &dyn ToString)], value: u64) {
        let (mut counter, mut gauge) = (Counter::default(), Gauge::default());
        counter.set_value(value as f64);
        gauge.set_value(value as f64);
        if self.kind == MetricType::COUNTER {
            self.series(labels).set_counter(counter)
        } else {
            self.series(labels).set_gauge(gauge)
        }
    }

    fn finish(self) -> Option<MetricFamily> {
        let label = |(name, value): (&str, String)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(value);
            pair
        };
        let labelled = |(labels, mut metric): (Vec<_>, Metric)| {
            metric.set_label(labels.into_iter().map(label).collect());
            metric
        };
        let mut family = MetricFamily::default();
        family.set_name(format!("hookwatch_{}", self.name));
        family.set_help(self.help.into());
        family.set_field_type(self.kind);
        family.set_metric(self.series.into_iter().map(labelled).collect());
        (!family.get_metric().is_empty()).then_some(family)
    }
}

pub fn render(status: &Status) -> String {
    let counter = |name, help| Family::new(MetricType::COUNTER, name, help);
    let gauge = |name, help| Family::new(MetricType::GAUGE, name, help);
    let mut connects = counter("connects_total", "Connection attempts that have ended, by result.");
    let mut failures = counter("flow_failures_total", "Flows that ended in an error or were given up.");
    let mut ages = gauge("last_failure_age_seconds", "Time since a flow last failed.");
    let mut stalls = counter("flow_stalls_total", "Flows that waited past their threshold.");
    let mut stalled = gauge("stalled_flows", "Flows that are stalled now.");
    let mut open = gauge("open_flows", "Connections that are open now.");
    let mut durations = Family::new(
        MetricType::HISTOGRAM,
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
        durations.series(&[target]).set_histogram(histogram(&row.handshakes));
        row.path_up.into_iter().for_each(|up| paths.set(&[target], up.into()));
        for webhook in row.webhooks.iter().take(MOST_SERIES - webhooks.series.len()) {
            let policy = webhook.failure_policy.map(|policy| policy.to_string()).unwrap_or_default();
            webhooks
                .set(&[target, ("webhook", &webhook.name), ("kind", &webhook.kind), ("failure_policy", &policy)], 1);
        }
    }
    status.ranges.iter().for_each(|range| paths.set(&[("range", &range.range)], range.up.into()));
    for risk in &status.risks {
        let names = risk.webhooks.iter().map(|webhook| webhook.name.as_str());
        for name in names.chain(risk.webhooks.is_empty().then_some("")) {
            risks.set(
                &[
                    ("cause", &risk.cause()),
                    ("webhook", &if risks.series.len() < MOST_SERIES { name } else { "other" }),
                ],
                1,
            );
        }
    }
    let single = |mut family: Family, labels: &[(&'static str, &dyn ToString)], value| {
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
    let families: Vec<_> = families.filter_map(Family::finish).collect();
    TextEncoder::new().encode_to_string(&families).expect("every family has a name and a series")
}

fn histogram(handshakes: &Handshakes) -> Histogram {
    let buckets = Handshakes::bounds().enumerate().map(|(index, bound)| {
        let mut bucket = Bucket::default();
        bucket.set_upper_bound(bound.as_secs_f64());
        bucket.set_cumulative_count(handshakes.buckets[..=index].iter().sum());
        bucket
    });
    let mut histogram = Histogram::default();
    histogram.set_bucket(buckets.collect());
    histogram.set_sample_count(handshakes.count());
    histogram.set_sample_sum(handshakes.total_ns as f64 / 1e9);
    histogram
}
