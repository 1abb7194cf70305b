//! Webhooks that work now, and that an upgrade, a drain or the calendar will break.

use std::time::Duration;

use super::{Definition, Rule, Verdict};
use crate::{
    diagnose::targets::Target,
    model::{Cause, CertificateVerdict, Cluster, Evidence, Hop, Labels, Validity, Webhook, WebhookName},
};

pub const CERTIFICATE_EXPIRING: Definition = Definition {
    hop: Some(Hop::Tls),
    rule: Rule::Risk,
    meaning: "The webhook's certificate or its CA has under 14 days left, and under a tenth of its life. OLM renews on the last \
              day, so its certificates are reported only then. Calls on open connections go on after it has expired, so the outage may wait for the pod's next restart.",
    confirm: "`openssl s_client -connect BACKEND | openssl x509 -noout -dates`.",
    fix: "Renew it, and restart the webhook unless it reloads its certificate. With cert-manager, see why the Certificate \
          was not renewed.",
};

const TWO_WEEKS: Duration = Duration::from_secs(14 * 24 * 3600);
const ONE_DAY: Duration = Duration::from_hours(24);

pub fn certificate_expiring(who: &str, target: Option<&Target>, certificate: &CertificateVerdict) -> Option<Verdict> {
    let CertificateVerdict::Valid(Validity { left, whole, is_an_authoritys }) = *certificate else { return None };
    let due = if target.is_some_and(|target| target.is_renewed_late) { ONE_DAY } else { TWO_WEEKS };
    (left < due && left < whole / 10).then(|| {
        let time = match left.as_secs() / 60 {
            minutes @ ..120 => format!("{minutes} min"),
            minutes @ ..2880 => format!("{} hours", minutes / 60),
            minutes => format!("{} days", minutes / 1440),
        };
        let (what, fix) = if is_an_authoritys {
            (
                "CA that signed the certificate",
                "Renew the CA now, and put the new one in the caBundle or the served chain",
            )
        } else {
            ("certificate", "Renew it now, and restart the webhook unless it reloads its certificate")
        };
        let when = if left.is_zero() {
            "has expired, so each new connection to it fails".into()
        } else {
            format!("expires in {time}")
        };
        Verdict::new(Cause::CertificateExpiring, format!("The {what} of {who} {when}"), fix)
            .with(Evidence::Expiry { seconds_left: left.as_secs() })
    })
}

pub const LATENCY_NEAR_TIMEOUT: Definition = Definition {
    hop: Some(Hop::Answer),
    rule: Rule::Risk,
    meaning: "A lasting share of the webhook's answers take more than 70% of its timeout: a tenth or more, for at least 15 s. \
              A little more load, and its calls fail.",
    confirm: "Compare `hookwatch_call_duration_seconds` with `hookwatch_webhook_timeout_seconds`.",
    fix: "Find what the webhook waits for, and give it more CPU or replicas. Narrow its rules, or raise `timeoutSeconds`.",
};

pub fn latency_near_timeout(webhook: &WebhookName, slow: u64, all: u64, longest: Duration) -> Verdict {
    let summary = format!(
        "The answers of {} are near its timeout of {} s: {slow} of {all} took over 70% of it, and the slowest {:.1} s",
        webhook.name,
        webhook.timeout_seconds.unwrap_or(0),
        longest.as_secs_f64()
    );
    let fix = format!(
        "{}, before its calls fail. More replicas or narrower rules take load off it",
        super::webhook::LOOK_AT_THE_WEBHOOK
    );
    Verdict::new(Cause::LatencyNearTimeout, summary, fix).with(Evidence::SlowAnswers {
        slow,
        all,
        longest_ms: longest.as_millis() as u64,
    })
}

pub const BLOCKS_OWN_PODS: Definition = Definition {
    hop: None,
    rule: Rule::Risk,
    meaning: "The webhook fails closed, and is called when its own pods are created, or those of kube-system. Once it is \
              down, the pods that would bring it or the network back are rejected.",
    confirm: "Its rules cover CREATE of `pods`, and neither selector leaves out its own namespace or kube-system.",
    fix: "Leave those namespaces out with a `namespaceSelector` on `kubernetes.io/metadata.name`.",
};

pub fn blocks_own_pods(webhook: &Webhook, target: &Target, cluster: &Cluster) -> Option<Verdict> {
    let name = &webhook.id.name;
    let own = target
        .server
        .service()
        .map(|service| service.parts().0)
        .filter(|_| target.blocking_own_pods.contains(&webhook.id));
    let system = Some("kube-system")
        .filter(|it| cluster.blocks_new_pod(webhook, it, &Labels::default(), true) && own != Some(it));
    let whose = match (own, system) {
        (Some(own), Some(_)) => format!("its own pods in {own}, and on those of kube-system"),
        (Some(own), None) => format!("its own pods in {own}"),
        (None, Some(_)) => "the pods of kube-system".into(),
        (None, None) => return None,
    };
    let namespaces = Vec::from_iter(own.into_iter().chain(system)).join(", ");
    let fix = format!("Give {name} a namespaceSelector with `kubernetes.io/metadata.name` NotIn [{namespaces}]");
    Some(Verdict::new(
        Cause::BlocksOwnPods,
        format!("{name} fails closed on {whose}, so once it is down it cannot come back by itself"),
        fix,
    ))
}

pub const SINGLE_REPLICA: Definition = Definition {
    hop: None,
    rule: Rule::Risk,
    meaning: "The webhook fails closed and has one ready endpoint. Requests are rejected whenever that pod restarts or \
              its node is drained.",
    confirm: "`kubectl -n NAMESPACE get endpointslices -l kubernetes.io/service-name=NAME` shows one ready address.",
    fix: "Run two replicas or more on different nodes, with a PodDisruptionBudget.",
};

pub fn single_replica(target: &Target) -> Option<Verdict> {
    let ready = Vec::from_iter(target.ready());
    (ready.len() == 1 && target.fails_closed()).then(|| {
        let summary = format!(
            "{} has one ready endpoint and fails closed, so requests are rejected whenever that pod is down",
            target.name
        );
        Verdict::new(Cause::SingleReplica, summary, "Run a second replica on another node, with a PodDisruptionBudget")
            .with(Evidence::Endpoints { ready })
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::model::CacheFreshness;

    #[test]
    fn a_short_lived_certificate_that_is_renewed_in_time_raises_nothing() {
        for (hours_left, hours, expected) in
            [(8, 24, false), (2, 24, true), (13 * 24, 8760, true), (15 * 24, 8760, false)]
        {
            let validity = Validity {
                left: Duration::from_hours(hours_left),
                whole: Duration::from_hours(hours),
                is_an_authoritys: false,
            };
            assert_eq!(
                certificate_expiring("it", None, &CertificateVerdict::Valid(validity)).is_some(),
                expected,
                "{hours_left} of {hours}"
            );
        }
    }

    #[test]
    fn selectors_the_policy_and_the_rules_decide_whose_pods_are_blocked() {
        let not_in = |values: &[&str]| json!({"matchExpressions": [{"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": values}]});
        let unlabelled = json!({"matchExpressions": [{"key": "exempt", "operator": "DoesNotExist"}]});
        let table: [(&str, Value, Option<&str>); 8] = [
            ("Fail", json!({}), Some("[own, kube-system]")),
            ("Ignore", json!({}), None),
            ("Fail", json!({"namespaces": not_in(&["own"])}), Some("[kube-system]")),
            ("Fail", json!({"namespaces": not_in(&["own", "kube-system"])}), None),
            // Only the labels of `own` are known.
            ("Fail", json!({"namespaces": unlabelled}), Some("[own]")),
            ("Fail", json!({"objects": {"matchLabels": {"inject": "yes"}}}), None),
            ("Fail", json!({"conditional": true}), None),
            ("Fail", json!({"rules": []}), None),
        ];
        let cluster =
            Cluster { namespaces: [("own".into(), crate::model::name_label("own"))].into(), ..Cluster::default() };
        for (policy, change, expected) in table {
            let mut scope = json!({"rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["*"], "resources": ["pods"]}]});
            scope.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
            let server = json!({"service": {"name": "own/it", "port": 443}});
            let webhook = json!({"name": "w", "kind": "mutating", "failure_policy": policy, "client": server, "trust": "system", "scope": scope});
            let webhook: Webhook = serde_json::from_value(webhook).unwrap();
            let verdict = blocks_own_pods(
                &webhook,
                &Target::new(&webhook.server, &[&webhook], &cluster, CacheFreshness::Current),
                &cluster,
            );
            let fix = verdict
                .map(|verdict| verdict.about(Default::default()).fix)
                .map(|fix| crate::report::commands::fix(&fix, &Default::default()));
            assert_eq!(fix.as_ref().and_then(|fix| fix.split("NotIn ").nth(1)), expected, "{policy} {change}");
        }
    }
}
