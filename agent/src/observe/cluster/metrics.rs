//! The apiserver's own counts of webhook calls, from its `/metrics`.

use std::time::{Duration, Instant};

use http_body_util::BodyExt;
use kube::Client;

use crate::model::{Counters, DenialCode, Figure, Outcome, Tallies, TunnelKind, WallTime, WebhookKind};

const TIMEOUT: Duration = Duration::from_secs(10);
/// Behind a load balancer that works on HTTP, each request may reach another apiserver. So many tries find a given
/// one of three in all but 1 case in 300.
const MOST_TRIES: usize = 14;
const LONGEST_LINE: usize = 64 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Unreadable {
    #[strum(to_string = "these credentials may not get /metrics")]
    Forbidden,
    #[strum(to_string = "the API is overloaded")]
    Throttled,
    #[strum(to_string = "the API did not give its /metrics")]
    NoAnswer,
}

pub async fn counters(client: &Client) -> Result<Counters, Unreadable> {
    let (mut webhooks, mut process_start) = (Tallies::new(), None);
    let (mut failed_tests, mut rounds_of_tests) = (0, 0);
    // The apiserver takes its counts before it sends the first of them.
    let read_at = Instant::now();
    let read = for_each_line(client, |line| match line.strip_prefix("process_start_time_seconds ") {
        Some(seconds) => process_start = seconds.parse().ok().and_then(|it| Duration::try_from_secs_f64(it).ok()),
        None => {
            failed_tests += Mark::FailedTest.count_in(line).unwrap_or(0);
            rounds_of_tests += Mark::RoundOfTests.count_in(line).unwrap_or(0);
            add_sample(line, &mut webhooks);
        }
    });
    let headers = read.await?;
    let fixed_start = headers.get("process-start-time-unix").and_then(|value| value.to_str().ok()?.parse().ok());
    let process_start = start_of_process(process_start, fixed_start);
    Ok(Counters { read_at, process_start, webhooks, failed_tests, rounds_of_tests })
}

/// How a command that makes test calls tells a monitor of them. It asks for a health check as a dry run, which nobody
/// else does, and the monitor reads the apiserver's count of those.
#[derive(Clone, Copy)]
pub enum Mark {
    /// Before the first test.
    RoundOfTests,
    /// After each test that may have failed.
    FailedTest,
}

impl Mark {
    fn path(self) -> &'static str {
        match self {
            Self::RoundOfTests => "/readyz",
            Self::FailedTest => "/livez",
        }
    }

    pub fn request(self) -> http::Request<Vec<u8>> {
        http::Request::get(format!("{}?dryRun=All", self.path())).body(Vec::new()).expect("the path is fixed")
    }

    fn count_in(self, line: &str) -> Option<u64> {
        let (labels, value) = line.strip_prefix("apiserver_request_total{")?.rsplit_once("} ")?;
        let is_it = label(labels, "dry_run") == Some("All") && label(labels, "subresource") == Some(self.path());
        value.parse::<f64>().ok().filter(|_| is_it).map(|count| count as u64)
    }
}

/// The metric moves by whole seconds when the host's clock is stepped, and the header does not. The metric's fraction
/// still tells apart the apiservers that started in one second.
fn start_of_process(by_metric: Option<Duration>, by_header: Option<u64>) -> Option<WallTime> {
    let nearest_millisecond = by_metric.map(|start| start + Duration::from_micros(500));
    let fraction = Duration::from_millis(nearest_millisecond.map_or(0, |start| start.subsec_millis().into()));
    let seconds = by_header.or(nearest_millisecond.map(|start| start.as_secs()))?;
    Some(WallTime::from_epoch(Duration::from_secs(seconds) + fraction))
}

/// A second reading of the apiserver that gave the `first`, at least `pause` after that.
pub async fn counters_again(client: &Client, first: &Counters, pause: Duration) -> Result<Counters, String> {
    tokio::time::sleep_until((first.read_at + pause).into()).await;
    for _ in 0..MOST_TRIES {
        let second = counters(client).await.map_err(|why| why.to_string())?;
        if second.process_start == first.process_start {
            return Ok(second);
        }
    }
    Err("the apiserver that gave the first reading did not answer again".into())
}

/// The tunnel that the apiserver dials through. It shows only once a dial has been tried.
pub async fn tunnel(client: &Client) -> Option<TunnelKind> {
    let mut kind = None;
    let read = for_each_line(client, |line| {
        let labels =
            line.strip_prefix("apiserver_egress_dialer_dial_start_total{").and_then(|rest| rest.split('}').next());
        match labels.and_then(|labels| label(labels, "protocol")) {
            Some("grpc") => kind = Some(TunnelKind::Grpc),
            Some("http_connect") => kind = kind.or(Some(TunnelKind::HttpConnect)),
            _ => {}
        }
    });
    read.await.ok()?;
    kind
}

/// The page has megabytes, and is never held whole.
async fn for_each_line(client: &Client, mut take: impl FnMut(&str)) -> Result<http::HeaderMap, Unreadable> {
    let read = async {
        let request = http::Request::get("/metrics").body(Vec::new().into()).expect("the path is fixed");
        let response = client.send(request).await.map_err(|_| Unreadable::NoAnswer)?;
        match response.status().as_u16() {
            200 => {}
            403 => return Err(Unreadable::Forbidden),
            429 => return Err(Unreadable::Throttled),
            _ => return Err(Unreadable::NoAnswer),
        }
        let ((head, mut body), mut unread) = (response.into_parts(), Vec::new());
        while let Some(frame) = body.frame().await {
            unread.extend_from_slice(frame.map_err(|_| Unreadable::NoAnswer)?.data_ref().map_or(&[], |data| data));
            let whole_lines = unread.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
            str::from_utf8(&unread[..whole_lines]).map_err(|_| Unreadable::NoAnswer)?.lines().for_each(&mut take);
            unread.drain(..whole_lines);
            if unread.len() > LONGEST_LINE {
                return Err(Unreadable::NoAnswer);
            }
        }
        Ok(head.headers)
    };
    tokio::time::timeout(TIMEOUT, read).await.unwrap_or(Err(Unreadable::NoAnswer))
}

fn label<'a>(labels: &'a str, name: &str) -> Option<&'a str> {
    labels.split(',').find_map(|it| it.strip_prefix(name)?.strip_prefix("=\"")?.strip_suffix('"'))
}

/// `None` for a line that is about no webhook.
fn add_sample(line: &str, tallies: &mut Tallies) -> Option<()> {
    // The last is the conversions' name up to Kubernetes 1.27.
    let prefixes =
        ["apiserver_admission_webhook_", "apiserver_crd_conversion_webhook_", "apiserver_crd_webhook_conversion_"];
    let rest = prefixes.into_iter().find_map(|prefix| line.strip_prefix(prefix))?;
    let (metric, rest) = rest.split_once('{')?;
    let (labels, value) = rest.rsplit_once("} ")?;
    let (label, value) = (|name| label(labels, name), value.parse::<f64>().ok()?);
    let (kind, name) = match (label("crd_name"), label("type")) {
        (Some(crd), _) => (WebhookKind::Conversion, crd),
        (_, Some("admit")) => (WebhookKind::Mutating, label("name")?),
        (_, Some("validating" | "validate")) => (WebhookKind::Validating, label("name")?),
        _ => return None,
    };
    let code = label("code").or(label("rejection_code")).and_then(|code| code.parse::<u16>().ok()).unwrap_or(0);
    // The apiserver fills in 503, and its older releases 400, for a failure that has no status of its own.
    let error_status = (code > 400 && code != 503).then_some(Figure::ErrorStatus(code));
    let ended = |outcome| Some(Figure::Ended(outcome));

    let figures = match metric.trim_start_matches("admission_") {
        "duration_seconds_bucket" => {
            let bound = label("le")?.parse::<f64>().ok().filter(|seconds| seconds.is_finite())?;
            [Some(Figure::Within((bound * 1000.0).round() as u64)), None]
        }
        "duration_seconds_sum" => [Some(Figure::Microseconds), None],
        "duration_seconds_count" => match label("succeeded") {
            Some("true") => [Some(Figure::Timed), ended(Outcome::Answered)],
            Some(_) => [Some(Figure::Timed), ended(Outcome::Rejected)],
            None => [Some(Figure::Timed), None],
        },
        "request_total" if label("rejected") == Some("true") => return None,
        "request_total" => [ended(Outcome::Answered).filter(|_| code == 200), error_status],
        "fail_open_count" => [ended(Outcome::AdmittedUnchecked), None],
        // A denial is a rejection with no error.
        "rejection_count" if label("error_type") == Some("no_error") => {
            let class = if code >= 500 { DenialCode::ServerError } else { DenialCode::ClientError };
            [ended(Outcome::Answered), Some(Figure::Denied(class))]
        }
        // A dry run is refused, with no call, for a webhook that may have side effects.
        "rejection_count" if label("error_type") == Some("apiserver_internal_error") => {
            if code == 400 {
                return None;
            }
            [ended(Outcome::Rejected), Some(Figure::Unusable)]
        }
        "rejection_count" => [ended(Outcome::Rejected), error_status],
        _ => return None,
    };
    let tally = tallies.entry((kind, name.to_owned())).or_default();
    for figure in figures.into_iter().flatten() {
        tally.add(figure, if figure == Figure::Microseconds { value * 1e6 } else { value } as u64);
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_calls_that_failed_count_as_failures_in_any_release() {
        let rejection = |kind: &str, code: u16| {
            format!(
                r#"apiserver_admission_webhook_rejection_count{{error_type="{kind}",name="w",rejection_code="{code}",type="admit"}} 3"#
            )
        };
        let conversion =
            |name| format!(r#"apiserver_crd_{name}_duration_seconds_count{{crd_name="w",succeeded="false"}} 3"#);
        let table = [
            (rejection("calling_webhook_error", 400), 3),
            (rejection("apiserver_internal_error", 500), 3),
            (rejection("apiserver_internal_error", 400), 0),
            (rejection("no_error", 400), 0),
            (conversion("conversion_webhook"), 3),
            (conversion("webhook_conversion"), 3),
        ];
        for (line, failed) in table {
            let mut tallies = Tallies::new();
            add_sample(&line, &mut tallies);
            assert_eq!(tallies.values().map(|tally| tally.failed()).sum::<u64>(), failed, "{line}");
        }
    }

    #[test]
    fn a_step_of_the_clock_makes_no_new_apiserver() {
        let start = |seconds: f64| start_of_process(Some(Duration::from_secs_f64(seconds)), Some(1_800_000_000));
        assert_eq!(start(1_800_000_000.37), start(1_800_003_601.37));
        assert_ne!(start(1_800_000_000.37), start(1_800_000_000.38));
    }
}
