//! The key that shows verdicts and events over HTTP. It proves each request and seals each answer, so nobody
//! without it can forge, read or replay one. The key itself is never sent.
//!
//! It lies in a Secret, so the cluster's RBAC decides who has it. Reading a Secret passes through no admission webhook,
//! as a review of a token would, and so works during the very outages that it is needed for.

use std::{collections::BTreeSet, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use ring::{
    aead::{self, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    hmac,
};

use super::WallTime;

pub const PROOF_HEADER: &str = "hookwatch-proof";
const CLOCKS_MAY_DIFFER: Duration = Duration::from_mins(5);
const SHORTEST_KEY: usize = 16;

/// Random bytes that are used once.
pub type Salt = [u8; NONCE_LEN];

#[derive(Clone, Debug)]
pub struct ReaderKey(hmac::Key);

/// Shows that one request comes from someone who has the key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Proof {
    time: WallTime,
    salt: Vec<u8>,
    signature: Vec<u8>,
}

impl Proof {
    pub fn to_header(&self) -> String {
        format!("{} {} {}", self.time, BASE64_STANDARD.encode(&self.salt), BASE64_STANDARD.encode(&self.signature))
    }

    pub fn from_header(header: &str) -> Option<Self> {
        let mut words = header.split(' ');
        Some(Self {
            time: words.next()?.to_owned().try_into().ok()?,
            salt: BASE64_STANDARD.decode(words.next()?).ok()?,
            signature: BASE64_STANDARD.decode(words.next()?).ok()?,
        })
    }
}

fn signed_text(time: WallTime, salt: &[u8], path_and_query: &str) -> String {
    format!("request {time} {} {path_and_query}", BASE64_STANDARD.encode(salt))
}

impl ReaderKey {
    /// `None` for one that could be guessed.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        let bytes = bytes.trim_ascii();
        (bytes.len() >= SHORTEST_KEY).then(|| Self(hmac::Key::new(hmac::HMAC_SHA256, bytes)))
    }

    pub fn prove(&self, path_and_query: &str, time: WallTime, salt: Salt) -> Proof {
        let signature = hmac::sign(&self.0, signed_text(time, &salt, path_and_query).as_bytes());
        Proof { time, salt: salt.into(), signature: signature.as_ref().into() }
    }

    pub fn accepts(&self, Proof { time, salt, signature }: &Proof, path_and_query: &str, now: WallTime) -> bool {
        let is_recent = time.since(now).max(now.since(*time)) < CLOCKS_MAY_DIFFER;
        is_recent && hmac::verify(&self.0, signed_text(*time, salt, path_and_query).as_bytes(), signature).is_ok()
    }

    /// Encrypts the answer to one request.
    pub fn seal(&self, request: &Proof, mut answer: Vec<u8>, salt: Salt) -> Option<Vec<u8>> {
        let nonce = Nonce::assume_unique_for_key(salt);
        self.cipher(request)?.seal_in_place_append_tag(nonce, Aad::empty(), &mut answer).ok()?;
        Some([&salt[..], &answer].concat())
    }

    /// `None` unless it was sealed with this key, for this very request.
    pub fn open(&self, request: &Proof, sealed: &[u8]) -> Option<Vec<u8>> {
        let (salt, encrypted) = sealed.split_first_chunk()?;
        let (nonce, mut answer) = (Nonce::assume_unique_for_key(*salt), encrypted.to_vec());
        let length = self.cipher(request)?.open_in_place(nonce, Aad::empty(), &mut answer).ok()?.len();
        answer.truncate(length);
        Some(answer)
    }

    /// Each request has a key of its own for its answer.
    fn cipher(&self, request: &Proof) -> Option<LessSafeKey> {
        let derived = hmac::sign(&self.0, format!("answer {}", request.to_header()).as_bytes());
        UnboundKey::new(&aead::CHACHA20_POLY1305, derived.as_ref()).ok().map(LessSafeKey::new)
    }
}

/// The proofs that have been accepted, and are not yet too old to be accepted again.
#[derive(Default)]
pub struct UsedProofs(BTreeSet<Proof>);

impl UsedProofs {
    /// Says whether this is its first use.
    pub fn insert(&mut self, proof: &Proof, now: WallTime) -> bool {
        while self.0.first().is_some_and(|oldest| now.since(oldest.time) >= CLOCKS_MAY_DIFFER) {
            self.0.pop_first();
        }
        self.0.insert(proof.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys_and_time() -> (ReaderKey, ReaderKey, WallTime) {
        let [key, other] = [&b"0123456789abcdef\r\n"[..], b"fedcba9876543210"].map(|it| ReaderKey::new(it).unwrap());
        (key, other, WallTime::from_epoch(Duration::from_secs(1_800_000_000)))
    }

    #[test]
    fn a_proof_holds_for_one_key_one_page_and_a_few_minutes() {
        let (key, other, now) = keys_and_time();
        let proof = Proof::from_header(&key.prove("/events?after=1", now, [1; 12]).to_header()).unwrap();
        let saved_without_a_line_end = ReaderKey::new(b"0123456789abcdef").unwrap();
        assert!(saved_without_a_line_end.accepts(&proof, "/events?after=1", now + Duration::from_mins(4)));
        assert!(!key.accepts(&proof, "/events?after=1", now + Duration::from_mins(6)));
        assert!(!key.accepts(&proof, "/events?after=0", now) && !other.accepts(&proof, "/events?after=1", now));
        assert!(Proof::from_header("").is_none() && ReaderKey::new(b"short").is_none());
    }

    #[test]
    fn a_proof_is_used_once_and_forgotten_only_when_it_is_too_old() {
        let (key, _, now) = keys_and_time();
        let (mut used, [first, second]) = (UsedProofs::default(), [1, 2].map(|n| key.prove("/verdicts", now, [n; 12])));
        assert!(used.insert(&first, now) && used.insert(&second, now));
        assert!(!used.insert(&first, now + Duration::from_secs(299)));
        used.insert(&key.prove("/verdicts", now + CLOCKS_MAY_DIFFER, [3; 12]), now + CLOCKS_MAY_DIFFER);
        assert!(used.0.len() == 1 && !key.accepts(&first, "/verdicts", now + CLOCKS_MAY_DIFFER));
    }

    #[test]
    fn an_answer_opens_only_with_the_key_unchanged_and_for_its_own_request() {
        let (key, other, now) = keys_and_time();
        let [request, next] = [1, 2].map(|n| key.prove("/verdicts", now, [n; 12]));
        let sealed = key.seal(&request, b"the way out".into(), [9; 12]).unwrap();
        assert_eq!(key.open(&request, &sealed).unwrap(), b"the way out");
        assert!(!String::from_utf8_lossy(&sealed).contains("way out"));
        assert!(other.open(&request, &sealed).is_none() && key.open(&next, &sealed).is_none());
        for index in 0..sealed.len() {
            let mut changed = sealed.clone();
            changed[index] ^= 1;
            assert!(key.open(&request, &changed).is_none() && key.open(&request, &sealed[..index]).is_none());
        }
    }
}
