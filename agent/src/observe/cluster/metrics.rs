//! The apiserver's own counts of webhook calls, from its `/metrics`.

use std::{collections::BTreeMap, time::Duration};

use crate::model::ApiserverCounts;

const TIMEOUT: Duration = Duration::from_secs(10);

pub async fn counts(client: &kube::Client) -> Result<BTreeMap<String, ApiserverCounts>, String> {
    fetch(client).await.map(|text| parse(&text))
}

/// This shows only once the apiserver has tried to dial through it.
pub async fn has_grpc_tunnel(client: &kube::Client) -> bool {
    let is_its_dial = |line: &str| {
        line.starts_with("apiserver_egress_dialer_dial_start_total{") && line.contains("protocol=\"grpc\"")
    };
    fetch(client).await.is_ok_and(|text| text.lines().any(is_its_dial))
}

async fn fetch(client: &kube::Client) -> Result<String, String> {
    let request = http::Request::get("/metrics").body(Vec::new()).expect("the path is fixed");
    match tokio::time::timeout(TIMEOUT, client.request_text(request)).await {
        Ok(Ok(text)) => Ok(text),
        Ok(Err(kube::Error::Api(status))) if status.code == 403 => Err("these credentials may not get /metrics".into()),
        _ => Err("the API did not give its /metrics".into()),
    }
}

fn parse(text: &str) -> BTreeMap<String, ApiserverCounts> {
    let mut all = BTreeMap::<_, ApiserverCounts>::new();
    for (metric, labels, value) in text.lines().filter_map(sample) {
        let Some(name) = labels.split(',').find_map(|label| label.strip_prefix("name=\"")?.strip_suffix('"')) else {
            continue;
        };
        let counts = all.entry(name.to_owned()).or_default();
        let count = match metric {
            "admission_duration_seconds_count" => &mut counts.calls,
            "fail_open_count" => &mut counts.admitted_unchecked,
            // A denial is a rejection with no error.
            "rejection_count" if !labels.contains("error_type=\"no_error\"") => &mut counts.rejected,
            _ => continue,
        };
        *count = count.saturating_add(value as u64);
    }
    all
}

fn sample(line: &str) -> Option<(&str, &str, f64)> {
    let (metric, rest) = line.strip_prefix("apiserver_admission_webhook_")?.split_once('{')?;
    let (labels, value) = rest.rsplit_once("} ")?;
    Some((metric, labels, value.parse().ok()?))
}
