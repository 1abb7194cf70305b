//! Checking a webhook's certificate as the apiserver would.

use std::sync::{Arc, OnceLock};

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

use crate::model::{CertificateFault, Trust};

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
    pub outcome: OnceLock<Option<CertificateFault>>,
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
            Err(_) if is_self_issued(leaf) => Some(CertificateFault::WrongAuthority),
            // rustls is stricter than Go in other ways, and those are no fault.
            _ => None,
        }
    }
}

/// A self-issued certificate holds its subject's name twice, since that is also the issuer.
fn is_self_issued(certificate: &CertificateDer) -> bool {
    let mut store = RootCertStore::empty();
    let subject =
        store.add(certificate.clone()).ok().map(|()| &store.roots[0].subject).filter(|subject| !subject.is_empty());
    subject
        .is_some_and(|subject| certificate.windows(subject.len()).filter(|window| *window == &subject[..]).count() >= 2)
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
        self.outcome.get_or_init(|| self.fault(leaf, chain, name, now));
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
