//! Reading the counters of every apiserver behind one address.
//!
//! Most load balancers keep a connection with one apiserver. So one connection is held to each that has been
//! found, and new ones are tried while any is missing. Some balance each request, and there the tries do the work.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use kube::{Client, api::ListParams};

use super::metrics::{self, Unreadable};
use crate::model::{Counters, Readings};

const MOST_HELD: usize = 5;
/// New connections for one reading. They find all of three apiservers in all but 1 case in 5,000.
const MOST_TRIES: usize = 24;
/// Where their number is not known, so many tries show whether there is more than one.
const TRIES_TO_EXPLORE: usize = 4;
/// Each apiserver renews its Lease every 10 s.
const RENEWED_WITHIN: Duration = Duration::from_secs(25);

#[derive(Default)]
pub struct Apiservers {
    held: Vec<Client>,
    /// How many were expected the last time, and how many were found the last two times.
    before: Option<(Option<usize>, [usize; 2])>,
}

impl Apiservers {
    pub async fn read(&mut self, connect: impl Fn() -> Client) -> Result<Readings, String> {
        let mut readings = Readings::default();
        for client in std::mem::take(&mut self.held) {
            match self.read_from(client, &mut readings.apiservers).await {
                Ok(()) | Err(Unreadable::NoAnswer) => {}
                Err(why) => return Err(why.to_string()),
            }
        }
        let mut next = connect();
        readings.expected = count(self.held.first().unwrap_or(&next)).await;

        // It tries hard for as many as it has found before, or for all after a change. One try looks for more.
        let known = self.before.filter(|(expected, _)| *expected == readings.expected).map(|(_, found)| found);
        let (goal, least_tries) = match (known, readings.expected) {
            (Some([earlier, last]), _) => (earlier.max(last), 1),
            (None, Some(expected)) => (expected, 0),
            (None, None) => (1, TRIES_TO_EXPLORE),
        };
        for tries in 0..MOST_TRIES {
            let found = readings.apiservers.len();
            if readings.expected.is_some_and(|expected| found >= expected) || (found >= goal && tries >= least_tries) {
                break;
            }
            let client = std::mem::replace(&mut next, connect());
            match self.read_from(client, &mut readings.apiservers).await {
                Err(why) if readings.apiservers.is_empty() => return Err(why.to_string()),
                Err(_) => break,
                Ok(()) => {}
            }
        }
        self.before = Some((readings.expected, [known.map_or(0, |[_, last]| last), readings.apiservers.len()]));
        Ok(readings)
    }

    /// Holds on to the connection, if it leads to an apiserver that has not been read yet.
    async fn read_from(&mut self, client: Client, found: &mut Vec<Counters>) -> Result<(), Unreadable> {
        let counters = metrics::counters(&client).await?;
        if found.iter().all(|other| other.process_start != counters.process_start) {
            found.push(counters);
            self.held.extend((self.held.len() < MOST_HELD).then_some(client));
        }
        Ok(())
    }
}

/// How many apiservers run, by their Leases. Those exist from Kubernetes 1.26 on.
async fn count(client: &Client) -> Option<usize> {
    let leases = kube::Api::<Lease>::namespaced(client.clone(), "kube-system");
    let of_apiservers = ListParams::default().labels("apiserver.kubernetes.io/identity=kube-apiserver");
    let listed = tokio::time::timeout(Duration::from_secs(5), leases.list(&of_apiservers)).await.ok()?.ok()?;
    let renewals =
        Vec::from_iter(listed.items.into_iter().filter_map(|lease| Some(lease.spec?.renew_time?.0.as_second())));
    let latest = renewals.iter().max()?;
    Some(renewals.iter().filter(|renewed| latest.abs_diff(**renewed) < RENEWED_WITHIN.as_secs()).count())
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use serde_json::json;

    use super::*;

    #[tokio::test]
    async fn all_are_read_though_each_request_reaches_another() {
        let random = Arc::new(Mutex::new(fastrand::Rng::with_seed(1)));
        let answer = move |request: http::Request<kube::client::Body>| {
            let lease = json!({"metadata": {}, "spec": {"renewTime": "2027-01-01T00:00:00.000000Z"}});
            let body = match request.uri().path() {
                "/metrics" => format!("process_start_time_seconds {}\n", random.lock().unwrap().u8(1..=3)),
                _ => json!({"metadata": {}, "items": [lease, lease, lease]}).to_string(),
            };
            std::future::ready(std::io::Result::Ok(http::Response::new(kube::client::Body::from(body.into_bytes()))))
        };
        let mut apiservers = Apiservers::default();
        for _ in 0..50 {
            let readings = apiservers.read(|| Client::new(tower::service_fn(answer.clone()), "default")).await.unwrap();
            assert_eq!((readings.apiservers.len(), readings.expected), (3, Some(3)));
        }
    }
}
