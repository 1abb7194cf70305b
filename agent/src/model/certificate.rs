//! When certificates expire, as far as that is known without a handshake of hookwatch's own.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::WallTime;

/// A CA of a `caBundle`, or the certificate that a server has shown to the apiserver.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CertificateDates {
    /// The name of the CA: the subject of a CA's certificate, or the issuer of a server's.
    pub authority: String,
    pub not_before: WallTime,
    pub not_after: WallTime,
}

impl CertificateDates {
    pub fn left(&self, now: WallTime) -> Duration {
        self.not_after.since(now)
    }

    pub fn whole(&self) -> Duration {
        self.not_after.since(self.not_before)
    }
}

/// Which certificate of a target is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum CertificateRole {
    Ca,
    Serving,
}

/// A server's certificate, as far as it tells a responder which one it is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct CertificateDetails {
    /// Its subject alternative names.
    pub names: Vec<String>,
    pub issuer: String,
    pub serial: String,
    pub not_before: WallTime,
    pub not_after: WallTime,
}

/// What is wrong with a certificate, as far as that decides where to look for the reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum CertificateProblem {
    Expired,
    WrongName,
    WrongAuthority,
    NoBundle,
    #[serde(other)]
    Other,
}
