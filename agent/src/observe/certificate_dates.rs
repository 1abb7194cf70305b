//! Reading when certificates expire: those of a `caBundle`, and the one on a connection of the apiserver's.

use std::{net::IpAddr, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use x509_parser::{
    asn1_rs::{Any, Class, FromDer, Header},
    certificate::Validity,
    extensions::GeneralName,
    x509::X509Name,
};

use crate::model::{CertificateDates, CertificateDetails, Trust, WallTime};

/// A larger bundle is a list of public CAs, of which it cannot be told which one matters.
const MOST_AUTHORITIES: usize = 16;
const MOST_NAMES: usize = 16;

/// The certificates of a `caBundle`.
pub fn bundle(base64: &str) -> Vec<CertificateDer<'static>> {
    let pem = BASE64_STANDARD.decode(base64.replace(char::is_whitespace, "")).unwrap_or_default();
    CertificateDer::pem_slice_iter(&pem).flatten().collect()
}

pub fn pem(certificates: &[impl AsRef<[u8]>]) -> String {
    let block =
        |der| format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", BASE64_STANDARD.encode(der));
    certificates.iter().map(block).collect()
}

pub fn of_authorities(trust: &Trust) -> Vec<CertificateDates> {
    let Trust::Bundle(base64) = trust else { return Vec::new() };
    let certificates = bundle(base64);
    if certificates.len() > MOST_AUTHORITIES {
        return Vec::new();
    }
    let parsed = certificates.iter().filter_map(|der| x509_parser::parse_x509_certificate(der).ok());
    parsed.map(|(_, certificate)| dates(certificate.subject(), certificate.validity())).collect()
}

/// The probe copies only the start of a certificate, so the fields are read one by one up to the dates.
pub fn of_served(start: &[u8]) -> Option<CertificateDates> {
    let (signed_part, _) = Header::from_der(start).ok()?;
    let (fields, _) = Header::from_der(signed_part).ok()?;
    let (mut rest, first) = Any::from_der(fields).ok()?;
    if first.class() == Class::ContextSpecific {
        // That was the version, which may be left out. The serial number follows it.
        rest = Any::from_der(rest).ok()?.0;
    }
    let (rest, _signature_algorithm) = Any::from_der(rest).ok()?;
    let (rest, issuer) = X509Name::from_der(rest).ok()?;
    Some(dates(&issuer, &Validity::from_der(rest).ok()?.1))
}

fn dates(authority: &X509Name, validity: &Validity) -> CertificateDates {
    let time = |seconds: i64| WallTime::from_epoch(Duration::from_secs(seconds.try_into().unwrap_or(0)));
    CertificateDates {
        authority: authority.to_string(),
        not_before: time(validity.not_before.timestamp()),
        not_after: time(validity.not_after.timestamp()),
    }
}

/// `None` for a certificate that cannot be read.
pub fn details(der: &[u8]) -> Option<CertificateDetails> {
    let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
    let alternatives = certificate.subject_alternative_name().ok().flatten();
    let name = |name: &GeneralName| match name {
        GeneralName::DNSName(name) => Some((*name).to_owned()),
        GeneralName::IPAddress(bytes) => {
            let v4 = <[u8; 4]>::try_from(*bytes).map(IpAddr::from);
            v4.or_else(|_| <[u8; 16]>::try_from(*bytes).map(IpAddr::from)).ok().map(|ip| ip.to_string())
        }
        _ => None,
    };
    let names =
        alternatives.iter().flat_map(|all| &all.value.general_names).filter_map(name).take(MOST_NAMES).collect();
    let CertificateDates { authority, not_before, not_after } = dates(certificate.issuer(), certificate.validity());
    Some(CertificateDetails {
        names,
        issuer: authority,
        serial: certificate.raw_serial_as_string(),
        not_before,
        not_after,
    })
}
