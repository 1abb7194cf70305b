//! Whether the API could be read.

use crate::{
    diagnose::causes::availability::apiserver_unreachable,
    model::{ApiContact, CacheFreshness, Checklist, Cluster, Fallback, Severity, Step, StepResult, Subject},
};

/// Returns how far the cluster's names can be trusted.
pub fn check(contact: &ApiContact, cluster: &Cluster, list: &mut Checklist) -> CacheFreshness {
    match contact {
        ApiContact::NotWanted => CacheFreshness::Current,
        ApiContact::NoCredentials => {
            list.note(
                "webhooks",
                Step::Api,
                StepResult::Skipped,
                "no kubeconfig was found, so no webhook was checked: give --kubeconfig",
            );
            CacheFreshness::Current
        }
        ApiContact::Read { address, forbidden } => {
            list.note(address, Step::Api, StepResult::Passed, format!("{} webhooks", cluster.webhooks.len()));
            for permission in forbidden {
                list.note(address, Step::Api, StepResult::Skipped, format!("these credentials may not {permission}"));
            }
            CacheFreshness::Current
        }
        ApiContact::NotDialled { address, fallback } => {
            let detail = match fallback {
                Fallback::Cache => "--no-dial: using the agent's last view",
                Fallback::Nothing => {
                    "no webhook is checked, because --no-dial is given and no agent has left a cache here"
                }
            };
            list.note(address, Step::Api, StepResult::Skipped, detail);
            CacheFreshness::Stale
        }
        ApiContact::Unavailable { address, why, fallback } => {
            let (severity, then) = match fallback {
                Fallback::Cache => (Severity::Warning, "the agent's last view is used"),
                Fallback::Nothing => (Severity::Error, "no webhook was checked"),
            };
            let verdict = apiserver_unreachable(&format!("The API at {address}"), then, why);
            list.find(address, Step::Api, severity, verdict.about(Subject::default()));
            CacheFreshness::Stale
        }
    }
}
