//! Checking a webhook's certificate as the apiserver would.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use rustls::{
    CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{CryptoProvider, WebPkiSupportedAlgorithms, ring, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};

use x509_parser::certificate::X509Certificate;

use crate::model::{CertificateFault, Trust, Validity};

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, and these handshakes carry no data")]
pub fn provider() -> CryptoProvider {
    ring::default_provider()
}

/// Lets every handshake go on, and remembers what was wrong with the certificate. Nothing is
/// ever sent over the connection.
#[derive(Debug)]
pub struct CertificateChecker {
    /// `None` to accept anyone.
    authorities: Option<Vec<CertificateDer<'static>>>,
    algorithms: WebPkiSupportedAlgorithms,
    /// Set once a certificate has been seen.
    pub outcome: OnceLock<Result<Option<Validity>, CertificateFault>>,
}

impl CertificateChecker {
    pub fn new(trust: &Trust) -> Arc<Self> {
        static SYSTEM: OnceLock<Vec<CertificateDer<'static>>> = OnceLock::new();
        let authorities = match trust {
            Trust::Anyone => None,
            Trust::System => Some(SYSTEM.get_or_init(|| rustls_native_certs::load_native_certs().certs).clone()),
            Trust::Bundle(bundle) => {
                let pem = BASE64_STANDARD.decode(bundle.replace(char::is_whitespace, "")).unwrap_or_default();
                Some(CertificateDer::pem_slice_iter(&pem).flatten().collect())
            }
        };
        Arc::new(Self {
            authorities,
            algorithms: provider().signature_verification_algorithms,
            outcome: OnceLock::new(),
        })
    }

    fn fault(
        &self,
        leaf: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        now: UnixTime,
    ) -> Option<CertificateFault> {
        let authorities = self.authorities.as_ref()?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(authorities.iter().cloned());
        if roots.is_empty() {
            return Some(CertificateFault::BadBundle);
        }
        let Ok(parsed) = ParsedCertificate::try_from(leaf) else {
            return Some(CertificateFault::Other("it is not an X.509 version 3 certificate".into()));
        };
        match verify_server_cert_signed_by_trust_anchor(&parsed, &roots, chain, now, self.algorithms.all) {
            Err(Error::InvalidCertificate(CertificateError::Expired | CertificateError::ExpiredContext { .. })) => {
                Some(CertificateFault::Expired)
            }
            Err(Error::InvalidCertificate(
                CertificateError::NotValidYet | CertificateError::NotValidYetContext { .. },
            )) => Some(CertificateFault::NotYetValid),
            _ if verify_server_name(&parsed, name).is_err() => Some(CertificateFault::WrongName),
            // Go accepts a certificate that is itself in the bundle, even one marked as an
            // authority, which is what `openssl req -x509` makes.
            _ if authorities.contains(leaf) => None,
            Err(Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature)) => {
                Some(CertificateFault::WrongAuthority)
            }
            Err(Error::InvalidCertificate(
                CertificateError::InvalidPurpose | CertificateError::InvalidPurposeContext { .. },
            )) => Some(CertificateFault::Other("it is not for server authentication".into())),
            // rustls stops at a leaf that is marked as an authority, and Go goes on to its issuer.
            Err(_) if has_unknown_issuer(leaf, chain, authorities) => Some(CertificateFault::WrongAuthority),
            // rustls is stricter than Go in other ways, and those are no fault.
            _ => None,
        }
    }
}

fn parse<'a>(certificate: &'a CertificateDer) -> Option<X509Certificate<'a>> {
    x509_parser::parse_x509_certificate(certificate).ok().map(|(_, parsed)| parsed)
}

fn validity(leaf: &CertificateDer, now: UnixTime) -> Option<Validity> {
    let leaf = parse(leaf)?;
    let (from, until) = (leaf.validity().not_before.timestamp(), leaf.validity().not_after.timestamp());
    let since = |start: i64| Some(Duration::from_secs(until.checked_sub(start)?.try_into().ok()?));
    Some(Validity { left: since(now.as_secs().try_into().ok()?)?, whole: since(from)? })
}

/// Whether no chain of signatures leads from the leaf to an authority.
fn has_unknown_issuer(leaf: &CertificateDer, chain: &[CertificateDer], authorities: &[CertificateDer]) -> bool {
    let signs = |issuer: &X509Certificate, it: &X509Certificate| {
        // A kind of signature that cannot be checked here may be one that Go accepts.
        issuer.subject() == it.issuer()
            && it.verify_signature(Some(issuer.public_key()))
                != Err(x509_parser::error::X509Error::SignatureVerificationError)
    };
    let Some(mut current) = parse(leaf) else { return false };
    let mut intermediates = Vec::from_iter(chain.iter().filter_map(parse));
    while !authorities.iter().filter_map(parse).any(|authority| signs(&authority, &current)) {
        let Some(at) = intermediates.iter().position(|issuer| signs(issuer, &current)) else { return true };
        current = intermediates.swap_remove(at);
    }
    false
}

impl ServerCertVerifier for CertificateChecker {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.outcome.get_or_init(|| {
            self.fault(leaf, chain, name, now)
                .map_or_else(|| Ok(self.authorities.as_ref().and(validity(leaf, now))), Err)
        });
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, leaf, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, leaf, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
