//! Whether the API could be read.

use super::Results;
use crate::{
    diagnose::causes::availability::apiserver_unreachable,
    model::{ApiContact, CacheFreshness, Cluster, Fallback, Severity, Step, Subject},
};

/// How far the cluster's names can be trusted.
pub fn freshness(contact: &ApiContact) -> CacheFreshness {
    match contact {
        ApiContact::NotWanted | ApiContact::NoCredentials | ApiContact::Read { .. } => CacheFreshness::Current,
        ApiContact::NotDialled { .. } | ApiContact::Unavailable { .. } => CacheFreshness::Stale,
    }
}

pub fn check(contact: &ApiContact, cluster: &Cluster) -> Results {
    match contact {
        ApiContact::NotWanted => Results::default(),
        ApiContact::NoCredentials => Results::skipped(
            "webhooks",
            Step::Api,
            "no kubeconfig was found, so no webhook was checked: give --kubeconfig",
        ),
        ApiContact::Read { address, forbidden } => {
            let read = Results::passed(address, Step::Api, format!("{} webhooks", cluster.webhooks.len()));
            let lacking =
                |permission| Results::skipped(address, Step::Api, format!("these credentials may not {permission}"));
            [read].into_iter().chain(forbidden.iter().map(lacking)).sum()
        }
        ApiContact::NotDialled { address, fallback } => {
            let detail = match fallback {
                Fallback::Cache => "--no-dial: using the agent's last view",
                Fallback::Nothing => {
                    "no webhook is checked, because --no-dial is given and no agent has left a cache here"
                }
            };
            Results::skipped(address, Step::Api, detail)
        }
        ApiContact::Unavailable { address, why, fallback } => {
            let (severity, then) = match fallback {
                Fallback::Cache => (Severity::Warning, "the agent's last view is used"),
                Fallback::Nothing => (Severity::Error, "no webhook was checked"),
            };
            let verdict = apiserver_unreachable(&format!("The API at {address}"), then, why);
            Results::fault(address, Step::Api, severity, verdict.about(Subject::default()))
        }
    }
}
