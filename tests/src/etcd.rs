//! A lab's etcd, read and changed behind the apiserver's back, so that no webhook or finalizer has a say.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::{Netns, api::post};

pub const PORT: u16 = 2379;

/// The key of each Kubernetes object, such as `/registry/pods/default/one`, with the revision of its last change.
pub type Revisions = BTreeMap<String, String>;

pub fn revisions(netns: &Netns) -> Revisions {
    // `0` is the character after `/`, so this range is all that begins with `/registry/`.
    let [first, end] = ["/registry/", "/registry0"].map(|key| BASE64_STANDARD.encode(key));
    let listed = ask(netns, "range", &json!({"key": first, "range_end": end, "keys_only": true}));
    let entry = |entry: &Value| {
        let key = BASE64_STANDARD.decode(entry["key"].as_str().unwrap()).unwrap();
        (String::from_utf8(key).unwrap(), entry["mod_revision"].as_str().unwrap().to_owned())
    };
    listed["kvs"].as_array().unwrap().iter().map(entry).collect()
}

pub fn delete(netns: &Netns, key: &str) {
    ask(netns, "deleterange", &json!({"key": BASE64_STANDARD.encode(key)}));
}

fn ask(netns: &Netns, operation: &str, request: &Value) -> Value {
    post(netns, PORT, &format!("/v3/kv/{operation}"), request).unwrap().ok().json()
}
