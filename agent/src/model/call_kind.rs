//! The kinds of call that the apiserver makes, and all that differs between them.

use super::FailurePolicy;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, Display, VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum WebhookKind {
    Validating,
    Mutating,
    Conversion,
    Aggregated,
    Authentication,
    Authorization,
    Audit,
}

pub struct KindTraits {
    pub defined_in: DefinedIn,
    /// Whether the apiserver's `/metrics` count its calls by name.
    pub has_counters: bool,
    /// For a server on another host.
    protocol: Protocol,
}

pub enum DefinedIn {
    /// Objects of the API. Deleting one that `holds_data`, a CRD, would delete more than the webhook.
    Objects { group: &'static str, resource: &'static str, holds_data: bool },
    /// A kubeconfig file that this flag of the apiserver names. Those are never in the cluster cache.
    File { flag: &'static str },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Protocol {
    /// One call at a time on each connection.
    Http1,
    /// Calls share a connection, and a watch may be quiet for as long as it likes.
    Http2,
    /// The server chooses.
    Either,
}

impl WebhookKind {
    pub fn traits(self) -> KindTraits {
        let admission = |resource| KindTraits {
            defined_in: DefinedIn::Objects { group: "admissionregistration.k8s.io", resource, holds_data: false },
            has_counters: true,
            protocol: Protocol::Http1,
        };
        let in_a_file =
            |flag| KindTraits { defined_in: DefinedIn::File { flag }, has_counters: false, protocol: Protocol::Either };
        match self {
            Self::Validating => admission("validatingwebhookconfigurations"),
            Self::Mutating => admission("mutatingwebhookconfigurations"),
            Self::Conversion => KindTraits {
                defined_in: DefinedIn::Objects {
                    group: "apiextensions.k8s.io",
                    resource: "customresourcedefinitions",
                    holds_data: true,
                },
                has_counters: true,
                protocol: Protocol::Http1,
            },
            Self::Aggregated => KindTraits {
                defined_in: DefinedIn::Objects {
                    group: "apiregistration.k8s.io",
                    resource: "apiservices",
                    holds_data: false,
                },
                has_counters: false,
                protocol: Protocol::Http2,
            },
            Self::Authentication => in_a_file("authentication-token-webhook-config-file"),
            Self::Authorization => in_a_file("authorization-webhook-config-file"),
            Self::Audit => in_a_file("audit-webhook-config-file"),
        }
    }

    pub fn is_admission(self) -> bool {
        matches!(self, Self::Validating | Self::Mutating)
    }

    /// Whether the apiserver's own files configure it. Each failed attempt at such a call is retried.
    pub fn is_in_a_file(self) -> bool {
        matches!(self.traits().defined_in, DefinedIn::File { .. })
    }

    /// What becomes of requests while calls fail. For an authorizer, `Fail` stands for its policy `Deny`. For
    /// an audit webhook it stands for the mode `blocking-strict`.
    pub fn effect_of_failure(self, policy: Option<FailurePolicy>) -> &'static str {
        use FailurePolicy::{Fail, Ignore};
        match (self, policy) {
            (Self::Validating | Self::Mutating, Some(Ignore)) => "matching requests are admitted unchecked",
            (Self::Validating | Self::Mutating, _) => "matching requests are rejected",
            (Self::Conversion, _) => "requests that need conversion are rejected",
            (Self::Aggregated, _) => {
                "the aggregated API is unavailable: its requests fail, discovery is incomplete, and deleted \
                 namespaces stay Terminating"
            }
            (Self::Authentication, _) => "the tokens that it checks are refused",
            (Self::Authorization, Some(Fail)) => "the requests that it is asked about are denied",
            (Self::Authorization, _) => "the requests that no other authorizer allows are denied",
            (Self::Audit, Some(Fail)) => "all audited requests fail, since the audit mode is blocking-strict",
            (Self::Audit, _) => "requests go on, and audit events are delayed or lost",
        }
    }

    /// The apiserver forces HTTP/1.1 so that calls spread over the replicas, but not on its own host.
    pub fn protocol(self, is_on_loopback: bool) -> Protocol {
        match self.traits().protocol {
            Protocol::Http1 if is_on_loopback => Protocol::Either,
            protocol => protocol,
        }
    }
}
