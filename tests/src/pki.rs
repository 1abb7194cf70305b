//! A certificate authority for one lab.

use std::path::{Path, PathBuf};

use base64::{Engine, prelude::BASE64_STANDARD};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn create(name: &str) -> Self {
        Self::create_with(name, |_| {})
    }

    pub fn create_with(name: &str, change: impl FnOnce(&mut CertificateParams)) -> Self {
        let mut params = CertificateParams::default();
        change(&mut params);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        Self(CertifiedIssuer::self_signed(params, new_key()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// As a `caBundle`.
    pub fn bundle(&self) -> String {
        BASE64_STANDARD.encode(self.pem())
    }

    /// Writes a certificate and its key to one file.
    pub fn issue(&self, folder: &Path, names: &[String], change: impl FnOnce(&mut CertificateParams)) -> PathBuf {
        let (mut params, key) = (CertificateParams::new(names).unwrap(), new_key());
        params.distinguished_name.push(DnType::CommonName, &names[0]);
        change(&mut params);
        let path = folder.join(format!("{:x}.pem", fastrand::u64(..)));
        std::fs::write(&path, params.signed_by(&key, &self.0).unwrap().pem() + &key.serialize_pem()).unwrap();
        path
    }
}

/// The lab makes a handshake for each request, and those with this curve take the least CPU.
fn new_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}

pub fn expire_in_ten_minutes(params: &mut CertificateParams) {
    params.not_after = (std::time::SystemTime::now() + std::time::Duration::from_mins(10)).into();
}
