//! The key that shows verdicts and events over HTTP.
//!
//! It lies in a Secret, so the cluster's RBAC decides who has it. Reading a Secret passes through no admission webhook,
//! as a review of a token would, and so works during the very outages that it is needed for.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use ring::hmac;

use super::WallTime;

/// It holds a time, and a signature of that time and the request's path. The key itself is never sent.
pub const PROOF_HEADER: &str = "hookwatch-proof";
const CLOCKS_MAY_DIFFER: Duration = Duration::from_mins(5);
const SHORTEST_KEY: usize = 16;

#[derive(Clone, Debug)]
pub struct ReaderKey(hmac::Key);

impl ReaderKey {
    /// `None` for one that could be guessed.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        let bytes = bytes.trim_ascii();
        (bytes.len() >= SHORTEST_KEY).then(|| Self(hmac::Key::new(hmac::HMAC_SHA256, bytes)))
    }

    pub fn proof(&self, path: &str, now: WallTime) -> String {
        let signature = hmac::sign(&self.0, format!("{now} {path}").as_bytes());
        format!("{now} {}", BASE64_STANDARD.encode(signature))
    }

    pub fn accepts(&self, proof: &str, path: &str, now: WallTime) -> bool {
        let Some((time, signature)) = proof.split_once(' ') else { return false };
        let is_recent = WallTime::try_from(time.to_owned())
            .is_ok_and(|time| time.since(now).max(now.since(time)) < CLOCKS_MAY_DIFFER);
        let signature = BASE64_STANDARD.decode(signature).unwrap_or_default();
        is_recent && hmac::verify(&self.0, format!("{time} {path}").as_bytes(), &signature).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_holds_for_one_key_one_path_and_a_few_minutes() {
        let (key, other) =
            (ReaderKey::new(b"0123456789abcdef\r\n").unwrap(), ReaderKey::new(b"fedcba9876543210").unwrap());
        let now = WallTime::from_epoch(Duration::from_secs(1_800_000_000));
        let proof = key.proof("/verdicts", now);
        assert!(ReaderKey::new(b"0123456789abcdef").unwrap().accepts(
            &proof,
            "/verdicts",
            now + Duration::from_mins(4)
        ));
        assert!(!key.accepts(&proof, "/verdicts", now + Duration::from_mins(6)));
        assert!(!key.accepts(&proof, "/events", now) && !other.accepts(&proof, "/verdicts", now));
        assert!(!key.accepts("", "/verdicts", now) && ReaderKey::new(b"short").is_none());
    }
}
