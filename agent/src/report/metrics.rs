//! The metrics, made afresh from the agent's [`Status`] for each scrape.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, text::encode_registry},
    metrics::MetricType,
    registry::Registry,
};
use strum::{EnumMessage, VariantArray};

use super::terminal::escape_controls;
use crate::{
    diagnose::causes::definition,
    model::{
        CacheFreshness, CallCounts, CallDurations, Cause, DenialCode, Evidence, Handshakes, Outcome, Status,
        TargetStatus,
    },
};

/// For the metrics whose labels come from the cluster's objects.
const MOST_SERIES: usize = 2048;
/// So many targets have their series of flows before they are first dialled.
const MOST_UNDIALLED: usize = 256;

type LabelValues<'a> = [(&'static str, &'a dyn ToString)];
type LabelSet = Vec<(&'static str, String)>;

#[derive(Debug)]
enum SeriesValue {
    Number(u64),
    Real(f64),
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
    series: BTreeMap<LabelSet, SeriesValue>,
}

impl MetricFamily {
    fn new(kind: MetricType, name: &'static str, help: &'static str) -> Self {
        Self { name, help, kind, series: BTreeMap::new() }
    }

    fn set(&mut self, labels: &LabelSet, value: u64) {
        self.series.insert(labels.clone(), SeriesValue::Number(value));
    }

    /// A mutating and a validating webhook may have one name, and then share their series.
    fn add_for(&mut self, row: &TargetStatus, own: &LabelValues, value: impl Into<SeriesValue>) {
        let (labels, mut value) = (of_row(row, own), value.into());
        match (&mut value, self.series.get(&labels)) {
            (SeriesValue::Number(number), Some(SeriesValue::Number(more))) => *number += more,
            (SeriesValue::Real(seconds), Some(SeriesValue::Real(more))) => *seconds += more,
            (SeriesValue::Histogram { sum, buckets }, Some(SeriesValue::Histogram { sum: more, buckets: others })) => {
                *sum += more;
                buckets.iter_mut().zip(others).for_each(|((_, count), (_, more))| *count += more);
            }
            _ => {}
        }
        self.series.insert(labels, value);
    }
}

impl From<u64> for SeriesValue {
    fn from(number: u64) -> Self {
        Self::Number(number)
    }
}

/// An empty label is the same as none.
fn labels(labels: &LabelValues) -> LabelSet {
    let labels = labels.iter().map(|(name, value)| (*name, escape_controls(&value.to_string())));
    labels.filter(|(_, value)| !value.is_empty()).collect()
}

fn of_row(row: &TargetStatus, own: &LabelValues) -> LabelSet {
    let netns = row.netns.map_or(String::new(), |netns| netns.0.to_string());
    [labels(&[("target", &row.target), ("netns", &netns)]), labels(own)].concat()
}

impl Collector for MetricFamily {
    /// The library writes OpenMetrics. Scrapers are promised Prometheus's text format, which
    /// differs in keeping `_total` in a counter's declared name. So counters go out as plain numbers.
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let write = |encoder: &mut MetricEncoder, value: &SeriesValue| match value {
            SeriesValue::Number(number) => encoder.encode_gauge(number),
            SeriesValue::Real(seconds) => encoder.encode_gauge(seconds),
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
    let families = [
        flows(status),
        calls(status),
        backends(status),
        configuration(status),
        agent(status),
        root_causes(status),
        vec![first_steps()],
    ]
    .into_iter()
    .flatten();
    let (mut registry, mut text) = (Registry::with_prefix("hookwatch"), String::new());
    families
        .filter(|family| !family.series.is_empty())
        .for_each(|family| registry.register_collector(Box::new(family)));
    encode_registry(&mut text, &registry).expect("a string takes any text");
    text
}

fn counter(name: &'static str, help: &'static str) -> MetricFamily {
    MetricFamily::new(MetricType::Counter, name, help)
}

fn gauge(name: &'static str, help: &'static str) -> MetricFamily {
    MetricFamily::new(MetricType::Gauge, name, help)
}

fn histogram(total_ns: u64, bounds: impl Iterator<Item = Duration>, counts: &[u64]) -> SeriesValue {
    let bounds = bounds.map(|bound| bound.as_secs_f64()).chain([f64::INFINITY]);
    SeriesValue::Histogram { sum: total_ns as f64 / 1e9, buckets: bounds.zip(counts.iter().copied()).collect() }
}

fn flows(status: &Status) -> Vec<MetricFamily> {
    let mut connects = counter("connects_total", "Connection attempts that have ended, by result.");
    let mut failures = counter("flow_failures_total", "Flows that ended in an error or were given up.");
    let mut stalls = counter("flow_stalls_total", "Flows that waited past their threshold.");
    let mut stalled = gauge("stalled_flows", "Flows that are stalled now.");
    let mut open = gauge("open_flows", "Connections that are open now.");
    let help = "Time from connect() to the end of the TCP handshake.";
    let mut durations = MetricFamily::new(MetricType::Histogram, "connect_duration_seconds", help);
    let rows = status.targets.iter().filter(|_| status.monitor.is_none());
    let (dialled, others): (Vec<_>, Vec<_>) =
        rows.partition(|row| row.connects_ok + row.connects_abandoned + row.open_flows > 0 || !row.causes.is_empty());
    for row in dialled.into_iter().chain(others.into_iter().take(MOST_UNDIALLED)) {
        for (cause, counts) in &row.causes {
            let labels: &LabelValues = &[("cause", cause)];
            failures.add_for(row, labels, counts.failures);
            stalls.add_for(row, labels, counts.stalls);
            stalled.add_for(row, labels, counts.stalled);
        }
        for (result, count) in
            [("ok", row.connects_ok), ("failed", row.connects_failed), ("abandoned", row.connects_abandoned)]
        {
            connects.add_for(row, &[("result", &result)], count);
        }
        open.add_for(row, &[], row.open_flows);
        durations.add_for(row, &[], histogram(row.handshakes.total_ns, Handshakes::bounds(), &row.handshakes.buckets));
    }
    vec![connects, failures, stalls, stalled, open, durations]
}

fn calls(status: &Status) -> Vec<MetricFamily> {
    let mut calls = counter("calls_total", "Calls to webhooks and aggregated APIs that have ended, by outcome.");
    let mut denials = counter("denials_total", "Answers that denied their request, by the class of their code.");
    let mut failures = counter("call_failures_total", "Calls that failed, by cause.");
    let mut durations = MetricFamily::new(MetricType::Histogram, "call_duration_seconds", "The time that calls took.");
    let bounds_ms: &[u64] =
        if status.monitor.is_some() { &CallDurations::APISERVERS_MS } else { &CallDurations::FINE_MS };
    for row in &status.targets {
        // A series that starts at 0 lets Prometheus see its first step.
        let expected = row.webhooks.iter().filter(|webhook| status.watched_kinds.contains(&webhook.kind));
        let uncalled: Vec<_> = expected
            .take(MOST_SERIES.saturating_sub(calls.series.len()) / Outcome::VARIANTS.len())
            .map(|webhook| CallCounts { webhook: webhook.name.clone(), ..CallCounts::default() })
            .collect();
        for counts in uncalled.iter().chain(&row.calls) {
            let webhook: (_, &dyn ToString) = ("webhook", &counts.webhook);
            for outcome in Outcome::VARIANTS {
                calls.add_for(
                    row,
                    &[webhook, ("outcome", outcome)],
                    counts.outcomes.get(outcome).copied().unwrap_or(0),
                );
            }
            counts
                .failures
                .iter()
                .for_each(|(cause, count)| failures.add_for(row, &[webhook, ("cause", cause)], *count));
            if row.webhooks.iter().any(|own| own.name == counts.webhook && own.kind.is_admission()) {
                for code in DenialCode::VARIANTS {
                    denials.add_for(row, &[webhook, ("code", code)], counts.denials.get(code).copied().unwrap_or(0));
                }
            }
            let bounds = bounds_ms.iter().copied().map(Duration::from_millis);
            durations.add_for(
                row,
                &[webhook],
                histogram(counts.durations.total_ns, bounds, &counts.durations.buckets_for(bounds_ms)),
            );
        }
    }
    vec![calls, denials, failures, durations, failing(status)]
}

fn failing(status: &Status) -> MetricFamily {
    let mut family = gauge("failing_share", "The share of a webhook's calls that fail now, with the cause.");
    for (row, own) in status.targets.iter().flat_map(|row| row.failing.iter().map(move |own| (row, own))) {
        let webhook = own.webhook.as_deref().unwrap_or_default();
        // The label only tells apart the alerts of webhooks that have one name and different targets.
        let here = configurations([row], webhook);
        let has_namesakes = here.len() == 1 && configurations(&status.targets, webhook).len() > 1;
        let configuration = here.into_iter().find(|_| has_namesakes).unwrap_or_default();
        let labels: &LabelValues = &[
            ("webhook", &webhook),
            ("configuration", &configuration),
            ("outcome", &own.outcome),
            ("cause", &own.cause),
        ];
        if let SeriesValue::Real(share) = family.series.entry(of_row(row, labels)).or_insert(SeriesValue::Real(0.0)) {
            *share = share.max(own.share);
        }
    }
    family
}

/// Those that hold a webhook of this name.
fn configurations<'a>(rows: impl IntoIterator<Item = &'a TargetStatus>, webhook: &str) -> BTreeSet<&'a str> {
    let namesakes = rows.into_iter().flat_map(|row| &row.webhooks).filter(|other| other.name == webhook);
    namesakes.filter_map(|other| other.configuration.as_deref()).collect()
}

fn backends(status: &Status) -> Vec<MetricFamily> {
    let mut calls = counter("backend_calls_total", "Calls that have ended, by the pod or address that they reached.");
    let mut seconds = counter("backend_call_seconds_total", "The time that those calls took.");
    let all = status.targets.iter().flat_map(|row| row.backends.iter().map(move |backend| (row, backend)));
    for (row, backend) in all.take(MOST_SERIES) {
        let pod: (_, &dyn ToString) = ("backend_pod", &backend.name);
        for outcome in Outcome::VARIANTS {
            calls.add_for(row, &[pod, ("outcome", outcome)], backend.outcomes.get(outcome).copied().unwrap_or(0));
        }
        seconds.add_for(row, &[pod], SeriesValue::Real(backend.total_ns as f64 / 1e9));
    }
    vec![calls, seconds]
}

fn configuration(status: &Status) -> Vec<MetricFamily> {
    let mut paths = gauge("path_up", "Whether this host's addresses, routes and links lead to a range or target.");
    let mut up = gauge("target_up", "Whether a target worked when it was last tested.");
    let mut down = gauge("target_down_info", "The webhooks of each target that is down, with the cause.");
    let mut webhooks = gauge("webhook_info", "The webhooks behind each target.");
    let mut timeouts = gauge("webhook_timeout_seconds", "How long the apiserver waits for a webhook.");
    let mut expiries = gauge(
        "certificate_expiry_timestamp_seconds",
        "When the first of a target's CAs, or of its served certificates, expires.",
    );
    let mut risks =
        gauge("risk", "A setting that is likely to cause an outage, or that hides connections from the agent.");
    for row in &status.targets {
        for (role, time) in &row.certificates_expire {
            expiries.set(&of_row(row, &[("certificate", role)]), time.unix_seconds());
        }
        row.path_up.into_iter().for_each(|up| paths.add_for(row, &[], u64::from(up)));
        row.up.into_iter().for_each(|is_up| up.add_for(row, &[], u64::from(is_up)));
        for verdict in row.verdict.iter().filter(|_| row.up == Some(false)) {
            let only_one_fails = verdict.evidence.iter().any(|it| matches!(it, Evidence::OthersAnswer { .. }));
            let pod = verdict.subject.names.pod.clone().filter(|_| only_one_fails).unwrap_or_default();
            for webhook in &verdict.subject.names.webhooks {
                down.set(
                    &of_row(row, &[("webhook", &webhook.name), ("cause", &verdict.cause), ("backend_pod", &pod)]),
                    1,
                );
            }
        }
        for webhook in row.webhooks.iter().take(MOST_SERIES - webhooks.series.len()) {
            if let Some(seconds) = webhook.timeout_seconds {
                timeouts.set(&of_row(row, &[("webhook", &webhook.name)]), seconds.into());
            }
            let policy = webhook.failure_policy.map(|policy| policy.to_string()).unwrap_or_default();
            let configuration = webhook.configuration.clone().unwrap_or_default();
            webhooks.set(
                &of_row(
                    row,
                    &[
                        ("webhook", &webhook.name),
                        ("kind", &webhook.kind),
                        ("failure_policy", &policy),
                        ("configuration", &configuration),
                    ],
                ),
                1,
            );
        }
    }
    status.ranges.iter().for_each(|range| paths.set(&labels(&[("range", &range.range)]), range.up.into()));
    for risk in &status.risks {
        let names = &risk.subject.names.webhooks;
        for name in names.iter().map(|webhook| webhook.name.as_str()).chain(names.is_empty().then_some("")) {
            let name = if risks.series.len() < MOST_SERIES { name } else { "other" };
            risks.set(&labels(&[("cause", &risk.cause), ("webhook", &name)]), 1);
        }
    }
    vec![paths, up, down, webhooks, timeouts, expiries, risks]
}

fn agent(status: &Status) -> Vec<MetricFamily> {
    let single = |mut family: MetricFamily, own: &LabelValues, value| {
        family.set(&labels(own), value);
        family
    };
    let stale = u64::from(status.names == CacheFreshness::Stale);
    let of_its_kind = match &status.monitor {
        None => single(
            gauge("watched_processes", "Processes whose connections are followed."),
            &[],
            status.processes.len() as u64,
        ),
        Some(monitor) => {
            single(gauge("monitor_api_up", "Whether the API answers this monitor."), &[], monitor.api_up.into())
        }
    };
    vec![
        of_its_kind,
        single(gauge("calls_watched", "Whether calls are seen exactly."), &[], status.calls_watched.into()),
        single(
            gauge("names_stale", "Whether what is known of webhooks, Services and pods may be out of date."),
            &[],
            stale,
        ),
        single(counter("events_lost_total", "Records that did not fit a buffer."), &[], status.lost),
        single(gauge("build_info", "The agent's version."), &[("version", &status.version)], 1),
    ]
}

fn root_causes(status: &Status) -> Vec<MetricFamily> {
    let mut found = gauge("root_cause_info", "Why a target fails, while its incident is open.");
    let mut rules = gauge("root_cause_rule_info", "What a page says of each kind of root cause that is found now.");
    for incident in status.incidents.iter().filter(|incident| incident.end.is_none()) {
        let Some(row) = status.targets.iter().find(|row| row.target == incident.target) else { continue };
        // Between two verdicts, the incident's own reason stands.
        let Some(root_cause) = row.verdict.as_ref().map_or(&incident.root_cause, |verdict| &verdict.root_cause) else {
            continue;
        };
        found.set(&of_row(row, &[("rule", &root_cause.rule), ("certainty", &root_cause.certainty)]), 1);
        rules.set(
            &labels(&[("rule", &root_cause.rule), ("reason", &root_cause.rule.get_message().unwrap_or_default())]),
            1,
        );
    }
    vec![found, rules]
}

/// The alert rules put these in their pages.
fn first_steps() -> MetricFamily {
    let mut steps = gauge("cause_info", "The first thing to do for each cause.");
    for cause in Cause::VARIANTS {
        let step = definition(*cause).fix.split_inclusive(". ").next().unwrap_or_default().trim();
        steps.set(&labels(&[("cause", cause), ("first_step", &step)]), 1);
    }
    steps
}
