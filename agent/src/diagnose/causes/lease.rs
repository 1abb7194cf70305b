//! Webhooks that can hold up a leader's lease renewal for longer than the leader waits.

use std::collections::HashSet;

use super::{Definition, Rule, Verdict};
use crate::model::{Cause, Diagnosis, Evidence, Lock, Subject, Webhook, WebhookKind};

/// client-go gives each renewal half of the renew deadline, which is 10 s by default.
const RENEWAL_SECONDS: u32 = 5;

pub const TIMEOUT_EXCEEDS_LEASE: Definition = Definition {
    hop: None,
    rule: Rule::Risk,
    meaning: "A webhook is called when a leader renews its lock, and can hang for as long as the renewal may take, 5 s by default. \
              When its network fails, the controller manager, the scheduler or an operator loses its lease and exits, again and \
              again. Failing open does not help: the wait comes first. Mutating webhooks run in turn, so their timeouts add up.",
    confirm: "The webhook's rules cover UPDATE of `leases` (or of ConfigMaps or Endpoints that serve as locks), and its selectors \
              do not exclude the lock. In an incident the leader logs `leaderelection lost`.",
    fix: "Leave `leases` out of the rules, or exclude the leaders' namespaces with a `namespaceSelector`. Otherwise lower \
          `timeoutSeconds` until the total is 3 or less.",
};

fn holds_up(webhook: &Webhook, lock: &Lock) -> bool {
    let scope = &webhook.scope;
    !scope.conditional
        && scope.rules.iter().any(|rule| rule.covers_updates(lock.resource))
        && scope.namespaces.selects(&lock.namespace_labels)
        && scope.objects.selects(&lock.labels)
}

/// Whether anything is known to use the locks in question.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LockUse {
    Known,
    Possible,
}

/// One risk for each webhook that is to blame, with the first lock that it endangers.
pub fn risks(webhooks: &[Webhook], locks: &[Lock], lock_use: LockUse) -> Vec<Diagnosis> {
    let timeout = |webhook: &Webhook| webhook.id.timeout_seconds.unwrap_or(0);
    let (mut blamed, mut risks) = (HashSet::new(), Vec::new());
    for lock in locks {
        let of_kind = |kind| webhooks.iter().filter(move |webhook| webhook.id.kind == kind && holds_up(webhook, lock));
        let in_turn = of_kind(WebhookKind::Mutating).map(timeout).fold(0, u32::saturating_add);
        // Validating webhooks run side by side, after the mutating ones.
        let longest = of_kind(WebhookKind::Validating).map(timeout).max().unwrap_or(0);
        for webhook in of_kind(WebhookKind::Mutating).chain(of_kind(WebhookKind::Validating)) {
            let total = in_turn.saturating_add(if webhook.id.kind == WebhookKind::Mutating {
                longest
            } else {
                timeout(webhook)
            });
            if total >= RENEWAL_SECONDS && blamed.insert(std::ptr::from_ref(webhook)) {
                risks.push(risk(webhook, lock, timeout(webhook), total, lock_use));
            }
        }
    }
    risks
}

fn risk(webhook: &Webhook, lock: &Lock, own: u32, total: u32, lock_use: LockUse) -> Diagnosis {
    let (name, resource, lock_name) = (&webhook.id.name, lock.resource, format!("{}/{}", lock.namespace, lock.name));
    let together = if total > own { format!(", {total} s with the other webhooks on it") } else { String::new() };
    let condition = if lock_use == LockUse::Possible {
        "Where leaders still lock this way, as older releases and operators do: "
    } else {
        ""
    };
    let summary = format!(
        "{condition}{name} can hold up the renewal of the lock {lock_name} ({resource}) for {own} s{together}; a leader waits {RENEWAL_SECONDS} s, whatever the failure policy"
    );
    let fix = format!(
        "Leave {resource} out of the rules of {name}, exclude {} with a namespaceSelector, or lower timeoutSeconds to a total of 3",
        lock.namespace
    );
    let risk = Verdict::new(Cause::TimeoutExceedsLease, summary, fix)
        .with(Evidence::Lock { resource: resource.to_string(), name: lock_name });
    risk.about(Subject::of_webhook(webhook))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::model::LockResource;

    fn webhook(name: &str, kind: &str, timeout: u32, resources: &[&str], extra: Value) -> Webhook {
        let mut scope = json!({"rules": [{"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": resources}]});
        scope.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
        let server = json!({"url": {"host": "example.com", "port": 443}});
        serde_json::from_value(json!({"name": name, "kind": kind, "timeout_seconds": timeout, "failure_policy": "Ignore", "client": server, "trust": "system", "scope": scope})).unwrap()
    }

    fn blamed(webhooks: &[Webhook]) -> Vec<String> {
        risks(webhooks, &[Lock::controller_manager(LockResource::Leases)], LockUse::Known)
            .iter()
            .map(|risk| risk.subject.names.webhooks[0].name.clone())
            .collect()
    }

    #[test]
    fn the_limit_is_five_seconds_and_failing_open_does_not_help() {
        assert_eq!(blamed(&[webhook("a", "validating", 5, &["leases"], json!({}))]), ["a"]);
        assert!(blamed(&[webhook("a", "validating", 4, &["*"], json!({}))]).is_empty());
    }

    #[test]
    fn only_mutating_timeouts_add_up() {
        let three = |name, kind| webhook(name, kind, 3, &["*/*"], json!({}));
        assert!(blamed(&[three("a", "validating"), three("b", "validating")]).is_empty());
        assert_eq!(blamed(&[three("a", "mutating"), three("b", "mutating")]), ["a", "b"]);
        assert_eq!(blamed(&[three("a", "validating"), three("b", "mutating")]), ["b", "a"]);
    }

    #[test]
    fn rules_and_selectors_exempt_the_lock() {
        let not_system = json!({"matchExpressions": [{"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": ["kube-system"]}]});
        for (resources, extra) in [
            (&["pods", "configmaps", "leases/status"][..], json!({})),
            (&["*"], json!({"namespaces": not_system})),
            (&["*"], json!({"objects": {"matchLabels": {"scan": "yes"}}})),
            (&["*"], json!({"conditional": true})),
        ] {
            assert!(
                blamed(&[webhook("a", "validating", 30, resources, extra.clone())]).is_empty(),
                "{resources:?} {extra}"
            );
        }
    }
}
