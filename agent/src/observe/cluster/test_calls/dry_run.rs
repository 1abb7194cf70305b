//! The only writes that a test may send. A [`DryRun`] cannot be made without `dryRun=All`.

use hookwatch_common::DRY_RUNS_OF_A_TEST;
use serde_json::Value;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DryRun {
    method: &'static str,
    path: String,
    body: String,
}

impl DryRun {
    pub fn create(collection: &str, object: &Value) -> Self {
        Self { method: "POST", path: collection.into(), body: object.to_string() }
    }

    pub fn patch(object: &str, merge_patch: &Value) -> Self {
        Self { method: "PATCH", path: object.into(), body: merge_patch.to_string() }
    }

    /// It has no body, since the apiserver would then take the options from there and not from the query.
    pub fn delete(object: &str) -> Self {
        Self { method: "DELETE", path: object.into(), body: String::new() }
    }

    /// The object that it would create. It is null for any other request.
    pub fn new_object(&self) -> Value {
        serde_json::from_str(&self.body).ok().filter(|_| self.method == "POST").unwrap_or_default()
    }

    /// `None` if the path could hide or add to the query.
    pub fn request(&self) -> Option<http::Request<Vec<u8>>> {
        if self.path.contains(['?', '#']) {
            return None;
        }
        let content_type = if self.method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let query = ["dryRun=All"; DRY_RUNS_OF_A_TEST as usize].join("&");
        let request = http::Request::builder().method(self.method).uri(format!("{}?{query}", self.path));
        request.header(http::header::CONTENT_TYPE, content_type).body(self.body.clone().into()).ok()
    }
}
