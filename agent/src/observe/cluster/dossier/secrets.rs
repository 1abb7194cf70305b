//! Reading the certificates in the Secrets that a target's pods mount. Only `check` does, and it keeps no key.

use std::{collections::BTreeMap, time::SystemTime};

use base64::prelude::*;
use rustls::pki_types::CertificateDer;
use serde::Deserialize;

use super::requests::{PacedClient, Refusal};
use crate::{
    model::{CertificateVerdict, DossierRequest, Metadata, MountedSecret, Part, Trust},
    observe::{certificate_dates, dial::go_x509},
};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Secret {
    metadata: Metadata,
    /// In base64.
    data: BTreeMap<String, String>,
}

pub async fn read(client: &PacedClient, name: &str, request: &DossierRequest) -> Part<MountedSecret> {
    let path = format!("/api/v1/namespaces/{}/secrets/{name}", request.service.parts().0);
    let body = client.get(&path, "application/json").await;
    let secret = body.and_then(|body| serde_json::from_slice(&body).map_err(|_| Refusal::Late));
    secret.map_or_else(Refusal::part, |secret| Part::Read(vec![without_keys(secret, request)]))
}

fn without_keys(Secret { mut metadata, data }: Secret, request: &DossierRequest) -> MountedSecret {
    metadata.annotations.clear();
    let files = Vec::from_iter(data.values().map(|file| certificate_dates::bundle(file)));
    // A CA's certificate has no names.
    let has_names = |file: &&Vec<CertificateDer>| {
        file.first().and_then(|first| certificate_dates::details(first)).is_some_and(|it| !it.names.is_empty())
    };
    let chain = files.iter().find(has_names).map_or(&[][..], Vec::as_slice);
    let accepts = |roots: &[CertificateDer]| {
        matches!(
            go_x509::verify(chain, roots, &request.service.host(), SystemTime::now()),
            CertificateVerdict::Valid(_)
        )
    };
    let bundles = request.webhooks.iter().map(|webhook| &webhook.trust);
    let is_accepting =
        |trust: &&Trust| matches!(trust, Trust::Bundle(bundle) if accepts(&certificate_dates::bundle(bundle)));
    // With no other file, the certificate may have signed itself.
    let authority = files.iter().filter(|file| accepts(file)).min_by_key(|file| file[..] == *chain);
    MountedSecret {
        certificate: chain.first().and_then(|first| certificate_dates::details(first)),
        accepted_by: bundles.filter(is_accepting).cloned().collect(),
        authority: authority.map(|file| bundle_of(file)),
        entries: data.into_keys().collect(),
        metadata,
    }
}

/// It is written afresh, since the file that holds the certificates may hold a key too.
fn bundle_of(certificates: &[CertificateDer]) -> Trust {
    Trust::Bundle(BASE64_STANDARD.encode(certificate_dates::pem(certificates)).into())
}
