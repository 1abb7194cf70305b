//! The apiserver's own counts of webhook calls, from its `/metrics`.

use std::time::{Duration, Instant};

use http_body_util::BodyExt;
use kube::Client;

use crate::model::{Counters, DenialCode, Figure, Outcome, Tallies, TunnelKind, WallTime, WebhookKind};

const TIMEOUT: Duration = Duration::from_secs(10);
/// Behind a load balancer that works on HTTP, each request may reach another apiserver.
const MOST_TRIES: usize = 6;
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
    let read = for_each_line(client, |line| match line.strip_prefix("process_start_time_seconds ") {
        Some(seconds) => process_start = seconds.parse().ok().and_then(|it| Duration::try_from_secs_f64(it).ok()),
        None => add_sample(line, &mut webhooks).unwrap_or_default(),
    });
    read.await?;
    Ok(Counters { read_at: Instant::now(), process_start: process_start.map(WallTime::from_epoch), webhooks })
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
async fn for_each_line(client: &Client, mut take: impl FnMut(&str)) -> Result<(), Unreadable> {
    let read = async {
        let request = http::Request::get("/metrics").body(Vec::new().into()).expect("the path is fixed");
        let response = client.send(request).await.map_err(|_| Unreadable::NoAnswer)?;
        match response.status().as_u16() {
            200 => {}
            403 => return Err(Unreadable::Forbidden),
            429 => return Err(Unreadable::Throttled),
            _ => return Err(Unreadable::NoAnswer),
        }
        let (mut body, mut unread) = (response.into_body(), Vec::new());
        while let Some(frame) = body.frame().await {
            unread.extend_from_slice(frame.map_err(|_| Unreadable::NoAnswer)?.data_ref().map_or(&[], |data| data));
            let whole_lines = unread.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
            str::from_utf8(&unread[..whole_lines]).map_err(|_| Unreadable::NoAnswer)?.lines().for_each(&mut take);
            unread.drain(..whole_lines);
            if unread.len() > LONGEST_LINE {
                return Err(Unreadable::NoAnswer);
            }
        }
        Ok(())
    };
    tokio::time::timeout(TIMEOUT, read).await.unwrap_or(Err(Unreadable::NoAnswer))
}

fn label<'a>(labels: &'a str, name: &str) -> Option<&'a str> {
    labels.split(',').find_map(|it| it.strip_prefix(name)?.strip_prefix("=\"")?.strip_suffix('"'))
}

/// `None` for a line that is about no webhook.
fn add_sample(line: &str, tallies: &mut Tallies) -> Option<()> {
    let rest =
        line.strip_prefix("apiserver_admission_webhook_").or(line.strip_prefix("apiserver_crd_conversion_webhook_"))?;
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
        "rejection_count" => [ended(Outcome::Rejected), error_status],
        _ => return None,
    };
    let tally = tallies.entry((kind, name.to_owned())).or_default();
    for figure in figures.into_iter().flatten() {
        tally.add(figure, if figure == Figure::Microseconds { value * 1e6 } else { value } as u64);
    }
    Some(())
}
