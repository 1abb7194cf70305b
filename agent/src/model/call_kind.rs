//! The kinds of call that the apiserver makes, and all that differs between them.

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
    /// Whether the uprobes see each call.
    pub has_uprobes: bool,
    /// For a server on another host.
    protocol: Protocol,
    pub impact: Impact,
}

pub enum DefinedIn {
    /// Objects of the API. Deleting one that `holds_data`, a CRD, would delete more than the webhook.
    Objects { group: &'static str, resource: &'static str, holds_data: bool },
    /// A kubeconfig file that this flag of the apiserver names. Those are never in the cluster cache.
    File { flag: &'static str },
}

/// What a failed call does to requests.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Impact {
    /// The webhook's `failurePolicy` decides.
    ByPolicy,
    Rejects(&'static str),
    Other(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
            has_uprobes: true,
            protocol: Protocol::Http1,
            impact: Impact::ByPolicy,
        };
        let in_a_file = |flag, impact| KindTraits {
            defined_in: DefinedIn::File { flag },
            has_uprobes: false,
            protocol: Protocol::Either,
            impact: Impact::Other(impact),
        };
        match self {
            Self::Validating => admission("validatingwebhookconfigurations"),
            Self::Mutating => admission("mutatingwebhookconfigurations"),
            Self::Conversion => KindTraits {
                defined_in: DefinedIn::Objects {
                    group: "apiextensions.k8s.io",
                    resource: "customresourcedefinitions",
                    holds_data: true,
                },
                has_uprobes: true,
                protocol: Protocol::Http1,
                impact: Impact::Rejects("requests that need conversion are rejected"),
            },
            Self::Aggregated => KindTraits {
                defined_in: DefinedIn::Objects {
                    group: "apiregistration.k8s.io",
                    resource: "apiservices",
                    holds_data: false,
                },
                has_uprobes: false,
                protocol: Protocol::Http2,
                impact: Impact::Other("the aggregated API is unavailable"),
            },
            Self::Authentication => {
                in_a_file("authentication-token-webhook-config-file", "the tokens that it checks are refused")
            }
            Self::Authorization => {
                in_a_file("authorization-webhook-config-file", "the requests that it decides may be denied")
            }
            Self::Audit => in_a_file("audit-webhook-config-file", "audit events are delayed or lost"),
        }
    }

    pub fn is_admission(self) -> bool {
        self.traits().impact == Impact::ByPolicy
    }

    /// The apiserver forces HTTP/1.1 so that calls spread over the replicas, but not on its own host.
    pub fn protocol(self, is_on_loopback: bool) -> Protocol {
        match self.traits().protocol {
            Protocol::Http1 if is_on_loopback => Protocol::Either,
            protocol => protocol,
        }
    }
}
