//! Reading the counters of every apiserver behind one address.
//!
//! A load balancer keeps a connection with one apiserver. So one connection is held to each that has been
//! found, and new ones are tried while any is missing.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use kube::{Client, api::ListParams};

use super::{
    Connector,
    metrics::{self, Unreadable},
};
use crate::model::{Counters, Readings};

const MOST_HELD: usize = 5;
/// New connections for one reading, just after the apiservers have changed. Otherwise it is one.
const MOST_TRIES: usize = 12;
/// Each apiserver renews its Lease every 10 s.
const RENEWED_WITHIN: Duration = Duration::from_secs(25);

#[derive(Default)]
pub struct Apiservers {
    held: Vec<Client>,
    /// How many were expected, and how many were found, the last time.
    before: Option<(Option<usize>, usize)>,
}

impl Apiservers {
    pub async fn read(&mut self, connector: &Connector) -> Result<Readings, String> {
        let mut readings = Readings::default();
        for client in std::mem::take(&mut self.held) {
            match self.read_from(client, &mut readings.apiservers).await {
                Ok(()) | Err(Unreadable::NoAnswer) => {}
                Err(why) => return Err(why.to_string()),
            }
        }
        let mut next = connector.client();
        readings.expected = count(self.held.first().unwrap_or(&next)).await;

        let has_changed = self.before != Some((readings.expected, readings.apiservers.len()));
        // Where their number is not known, a few tries show whether there is more than one.
        let tries = if !has_changed {
            1
        } else if readings.expected.is_some() {
            MOST_TRIES
        } else {
            MOST_TRIES / 3
        };
        for _ in 0..tries {
            if readings.expected.is_some_and(|expected| readings.apiservers.len() >= expected) {
                break;
            }
            let client = std::mem::replace(&mut next, connector.client());
            match self.read_from(client, &mut readings.apiservers).await {
                Err(why) if readings.apiservers.is_empty() => return Err(why.to_string()),
                Err(_) => break,
                Ok(()) => {}
            }
        }
        self.before = Some((readings.expected, readings.apiservers.len()));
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
