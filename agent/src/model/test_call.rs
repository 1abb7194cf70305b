//! The dry-run requests with which hookwatch has the apiserver call a webhook.

use std::time::Duration;

use super::*;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::IntoStaticStr, strum::VariantArray,
)]
#[strum(serialize_all = "UPPERCASE")]
pub enum Operation {
    Create,
    Update,
    Delete,
}

/// All of a request that a webhook's rules and selectors look at.
#[derive(Clone, Debug, PartialEq)]
pub struct RequestOutline {
    pub operation: Operation,
    pub group: String,
    pub version: String,
    pub resource: String,
    /// Its name and labels. `None` for an object of the whole cluster.
    pub namespace: Option<(String, Labels)>,
    pub labels: Labels,
}

impl RequestOutline {
    /// "CREATE of configmaps in default".
    pub fn in_words(&self) -> String {
        let within = self.namespace.as_ref().map_or(String::new(), |(name, _)| format!(" in {name}"));
        format!("{} of {}{within}", self.operation, self.resource)
    }
}

impl RequestScope {
    /// Its `matchConditions` may still leave the request out.
    pub fn matches(&self, request: &RequestOutline) -> bool {
        let of_its_namespace = request.namespace.as_ref().map(|(_, labels)| labels);
        let namespace = of_its_namespace.or((request.resource == "namespaces").then_some(&request.labels));
        self.rules.iter().any(|rule| rule.matches(request))
            && namespace.is_none_or(|labels| self.namespaces.selects(labels))
            && self.objects.selects(&request.labels)
    }
}

impl Selector {
    /// The fewest labels that it selects, if there are any such.
    pub fn least_labels(&self) -> Option<Labels> {
        let mut labels = self.match_labels.to_map();
        for Requirement { key, operator, values } in &self.match_expressions {
            match operator {
                Operator::In => drop(labels.entry(key.clone()).or_insert(values.first()?.clone())),
                Operator::Exists => drop(labels.entry(key.clone()).or_insert("true".into())),
                Operator::NotIn | Operator::DoesNotExist => {}
            }
        }
        Some(Labels::from(labels)).filter(|labels| self.selects(labels))
    }
}

#[derive(Clone, Debug)]
pub enum TestCall {
    /// Why no request can be made for the webhook.
    NotMade(String),
    Made {
        /// In words.
        request: String,
        reply: TestReply,
        took: Duration,
    },
}

/// What the apiserver says of a test request.
#[derive(Clone, Debug, PartialEq)]
pub enum TestReply {
    /// It got past all admission.
    Admitted,
    DeniedBy(String),
    /// The call to this webhook failed. For a conversion, the name is its CRD's.
    CallFailed(String, CallError),
    /// The patch of some mutating webhook, which the apiserver does not name.
    PatchDoesNotApply,
    /// The request's own time ran out.
    TimedOut,
    /// It was turned down after the mutating webhooks and before the validating ones, as an invalid object is.
    Invalid,
    /// Why it reached no webhook, or why nothing is known of it.
    Refused(String),
}

impl TestReply {
    /// Whether webhooks have kept the request from an answer of theirs.
    pub fn is_a_failure(&self) -> bool {
        matches!(self, Self::CallFailed(..) | Self::PatchDoesNotApply | Self::TimedOut)
    }
}

/// What one pod has done with a review that was sent straight to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodReview {
    Answered,
    /// Not within its webhook's timeout.
    Unanswered,
    /// The review could not be sent, or the pod has turned it down.
    Untold,
}
