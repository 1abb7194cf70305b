//! The requests that a webhook is called for, in words.

use std::collections::BTreeSet;

use crate::model::{NAMESPACE_NAME_LABEL, Operator, Requirement, Rule, Selector, Webhook};
const MOST_LISTED: usize = 6;

/// "CREATE and UPDATE of pods, in all namespaces but kube-system".
pub fn requests(webhook: &Webhook) -> String {
    let scope = &webhook.scope;
    let mut parts = vec![some_of(&Vec::from_iter(scope.rules.iter().map(rule)), "; ")];
    if scope.rules.iter().any(|rule| rule.scope.as_deref() != Some("Cluster")) {
        parts.push(namespaces(&scope.namespaces));
    }
    if !scope.objects.is_empty() {
        parts.push(format!("for objects with {}", labels(&scope.objects)));
    }
    if scope.conditional {
        parts.push("where its matchConditions hold".into());
    }
    parts.join(", ")
}

/// The same for several webhooks, each phrase once.
pub fn requests_of_all(webhooks: &[&Webhook]) -> String {
    let mut seen = BTreeSet::new();
    let phrases = webhooks.iter().map(|webhook| requests(webhook)).filter(|phrase| seen.insert(phrase.clone()));
    some_of(&Vec::from_iter(phrases), ". Also ")
}

pub fn some_of(items: &[String], separator: &str) -> String {
    let shown = items[..items.len().min(MOST_LISTED)].join(separator);
    match items.len().saturating_sub(MOST_LISTED) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

fn rule(rule: &Rule) -> String {
    let has_all = |list: &[String]| list.iter().any(|item| item == "*" || item == "*/*");
    let operations = if has_all(&rule.operations) { "every write".into() } else { rule.operations.join(", ") };
    let resources = if has_all(&rule.resources) { "all resources".into() } else { some_of(&rule.resources, ", ") };
    let group = |group: &String| if group.is_empty() { "core".into() } else { group.clone() };
    let is_plain = has_all(&rule.api_groups) || (rule.api_groups == [""] && !has_all(&rule.resources));
    let groups = if is_plain {
        String::new()
    } else {
        format!(" ({})", some_of(&Vec::from_iter(rule.api_groups.iter().map(group)), ", "))
    };
    format!("{operations} of {resources}{groups}")
}

fn namespaces(selector: &Selector) -> String {
    let by_name = |requirement: &Requirement| requirement.key == NAMESPACE_NAME_LABEL;
    match (selector.match_labels.len(), &selector.match_expressions[..]) {
        (0, []) => "in all namespaces".into(),
        (0, [only]) if by_name(only) && only.operator == Operator::In => {
            format!("in the namespaces {}", some_of(&only.values, ", "))
        }
        (0, all) if all.iter().all(|it| by_name(it) && it.operator == Operator::NotIn) => {
            format!(
                "in all namespaces but {}",
                some_of(&Vec::from_iter(all.iter().flat_map(|it| it.values.clone())), ", ")
            )
        }
        (1, []) if let Some(name) = selector.match_labels.get(NAMESPACE_NAME_LABEL) => {
            format!("in the namespace {name}")
        }
        _ => format!("in namespaces with {}", labels(selector)),
    }
}

fn labels(selector: &Selector) -> String {
    let requirement = |Requirement { key, operator, values }: &Requirement| match operator {
        Operator::In => format!("{key} in ({})", some_of(values, ", ")),
        Operator::NotIn => format!("{key} not in ({})", some_of(values, ", ")),
        Operator::Exists => format!("the label {key}"),
        Operator::DoesNotExist => format!("no label {key}"),
    };
    let exact = selector.match_labels.iter().map(|(key, value)| format!("{key}={value}"));
    some_of(&Vec::from_iter(exact.chain(selector.match_expressions.iter().map(requirement))), " and ")
}
