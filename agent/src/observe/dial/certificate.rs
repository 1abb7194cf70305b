//! Takes the certificates out of a handshake, and notes whether the server asked for the client's.

use std::{
    sync::{Arc, OnceLock},
    time::SystemTime,
};

use rustls::{
    DigitallySignedStruct, Error, SignatureScheme,
    client::{
        ResolvesClientCert,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, ServerName, UnixTime},
    sign::CertifiedKey,
};

use super::go_x509;
use crate::model::{CertificateDates, CertificateDetails, CertificateFault, CertificateVerdict, Dial, Trust};

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, and these handshakes carry no data")]
pub fn provider() -> CryptoProvider {
    ring::default_provider()
}

/// Lets every handshake go on, whatever the certificate. That is safe because nothing is ever sent
/// over the connection.
#[derive(Debug, Default)]
pub struct HandshakeWitness {
    chain: OnceLock<Vec<CertificateDer<'static>>>,
    asked_for_ours: OnceLock<()>,
}

impl HandshakeWitness {
    pub fn was_asked_for_a_certificate(&self) -> bool {
        self.asked_for_ours.get().is_some()
    }

    pub fn served(&self) -> Option<CertificateDates> {
        crate::observe::certificate_dates::of_served(self.chain.get()?.first()?)
    }

    pub fn details(&self) -> Option<CertificateDetails> {
        crate::observe::certificate_dates::details(self.chain.get()?.first()?)
    }

    /// `None` if the server showed no certificate.
    pub fn verdict(&self, dial: &Dial) -> Option<CertificateVerdict> {
        static SYSTEM: OnceLock<Vec<CertificateDer<'static>>> = OnceLock::new();
        let verify = |roots| Some(go_x509::verify(self.chain.get()?, roots, &dial.server_name, SystemTime::now()));
        match &dial.trust {
            Trust::Anyone | Trust::NoTls => self.chain.get().map(|_| CertificateVerdict::NotNeeded),
            Trust::System => match verify(SYSTEM.get_or_init(|| rustls_native_certs::load_native_certs().certs))? {
                CertificateVerdict::Invalid(CertificateFault::WrongAuthority | CertificateFault::BadBundle) => {
                    Some(CertificateVerdict::Invalid(CertificateFault::NoBundle))
                }
                other => Some(other),
            },
            Trust::Bundle(bundle) => verify(&crate::observe::certificate_dates::bundle(bundle)),
        }
    }
}

impl ServerCertVerifier for HandshakeWitness {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        others: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.chain.get_or_init(|| [leaf].into_iter().chain(others).map(|it| it.clone().into_owned()).collect());
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    /// Go also takes P-521, and a server with such a key ends the handshake unless it is offered.
    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        let mut schemes = provider().signature_verification_algorithms.supported_schemes();
        schemes.push(SignatureScheme::ECDSA_NISTP521_SHA512);
        schemes
    }
}

impl ResolvesClientCert for HandshakeWitness {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.asked_for_ours.get_or_init(|| ());
        None
    }

    fn has_certs(&self) -> bool {
        false
    }
}
