//! The apiserver's own counts of webhook calls, from its `/metrics`.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use crate::model::{ApiserverCounts, Counters, TunnelKind, WebhookKind};

const TIMEOUT: Duration = Duration::from_secs(10);
/// Behind a load balancer, each request may reach another apiserver.
const MOST_TRIES: usize = 6;

pub async fn counters(client: &kube::Client) -> Result<Counters, String> {
    fetch(client).await.map(|text| parse(&text))
}

/// A second reading of the apiserver that gave the `first`, at least `pause` after that.
pub async fn counters_again(client: &kube::Client, first: &Counters, pause: Duration) -> Result<Counters, String> {
    tokio::time::sleep_until((first.read_at + pause).into()).await;
    for _ in 0..MOST_TRIES {
        let second = counters(client).await?;
        if second.process_start == first.process_start {
            return Ok(second);
        }
    }
    Err("the apiserver that gave the first reading did not answer again".into())
}

/// The tunnel that the apiserver dials through. It shows only once a dial has been tried.
pub async fn tunnel(client: &kube::Client) -> Option<TunnelKind> {
    let text = fetch(client).await.ok()?;
    let mut dials = text.lines().filter(|line| line.starts_with("apiserver_egress_dialer_dial_start_total{"));
    dials.find_map(|line| match line.split_once("protocol=\"")?.1.split('"').next()? {
        "grpc" => Some(TunnelKind::Grpc),
        "http_connect" => Some(TunnelKind::HttpConnect),
        _ => None,
    })
}

async fn fetch(client: &kube::Client) -> Result<String, String> {
    let request = http::Request::get("/metrics").body(Vec::new()).expect("the path is fixed");
    match tokio::time::timeout(TIMEOUT, client.request_text(request)).await {
        Ok(Ok(text)) => Ok(text),
        Ok(Err(kube::Error::Api(status))) if status.code == 403 => Err("these credentials may not get /metrics".into()),
        _ => Err("the API did not give its /metrics".into()),
    }
}

fn parse(text: &str) -> Counters {
    let mut webhooks = BTreeMap::<_, ApiserverCounts>::new();
    for (metric, labels, value) in text.lines().filter_map(sample) {
        let label =
            |name: &str| labels.split(',').find_map(|it| it.strip_prefix(name)?.strip_prefix("=\"")?.strip_suffix('"'));
        let (kind, name) = match (label("crd_name"), label("name"), label("type")) {
            (Some(crd), _, _) => (WebhookKind::Conversion, crd),
            (_, Some(name), Some("admit")) => (WebhookKind::Mutating, name),
            (_, Some(name), Some("validating" | "validate")) => (WebhookKind::Validating, name),
            _ => continue,
        };
        let mut more = ApiserverCounts::default();
        match metric {
            "admission_webhook_admission_duration_seconds_count" => more.calls = value,
            "admission_webhook_fail_open_count" => more.admitted_unchecked = value,
            // A denial is a rejection with no error.
            "admission_webhook_rejection_count" if label("error_type") != Some("no_error") => more.rejected = value,
            "crd_conversion_webhook_duration_seconds_count" => {
                more.calls = value;
                more.rejected = if label("succeeded") == Some("false") { value } else { 0 };
            }
            _ => continue,
        }
        let counts = webhooks.entry((kind, name.to_owned())).or_default();
        counts.calls = counts.calls.saturating_add(more.calls);
        counts.rejected = counts.rejected.saturating_add(more.rejected);
        counts.admitted_unchecked = counts.admitted_unchecked.saturating_add(more.admitted_unchecked);
    }
    let process_start =
        text.lines().find_map(|line| line.strip_prefix("process_start_time_seconds ")).map(String::from);
    Counters { read_at: Instant::now(), process_start, webhooks }
}

fn sample(line: &str) -> Option<(&str, &str, u64)> {
    let (metric, rest) = line.strip_prefix("apiserver_")?.split_once('{')?;
    let (labels, value) = rest.rsplit_once("} ")?;
    Some((metric, labels, value.parse::<f64>().ok()? as u64))
}
