//! Sending a dry run's review to one pod, past its Service. That tells a webhook that hangs from a ClusterIP that is dead.

use serde_json::{Value, json};

use super::{TestCaller, choice::Choice, samples::NAME};
use crate::model::*;

const REVIEW_ID: &str = "00000000-0000-4000-8000-686f6f6b7761";

impl TestCaller<'_> {
    pub async fn review_at(&self, webhook: &Webhook, pod: &PodPort) -> PodReview {
        let (Some(request), Some(timeout)) = (self.review_request(webhook, pod).await, webhook.id.timeout()) else {
            return PodReview::Untold;
        };
        let has_our_id =
            |body| serde_json::from_slice::<Value>(body).is_ok_and(|it| it["response"]["uid"] == REVIEW_ID);
        let began = std::time::Instant::now();
        match self.send(request, timeout).await {
            Some((200, body, _)) if has_our_id(&body) => PodReview::Answered,
            None if began.elapsed() >= timeout => PodReview::Unanswered,
            _ => PodReview::Untold,
        }
    }

    /// `None` for a webhook that takes no dry run, since it has no choice of request.
    async fn review_request(&self, webhook: &Webhook, to: &PodPort) -> Option<http::Request<Vec<u8>>> {
        let creates = |choice: &Choice| choice.outline.operation == Operation::Create;
        let choice = self.choices(webhook).await.ok()?.into_iter().find(creates)?;
        let (PodPort { namespace, pod, port }, path) = (to, self.path_of(webhook).await?);
        let request =
            http::Request::post(format!("/api/v1/namespaces/{namespace}/pods/https:{pod}:{port}/proxy{path}"));
        request.header(http::header::CONTENT_TYPE, "application/json").body(review(&choice).to_string().into()).ok()
    }

    /// A path may hold a token, so it is read only for this, and is not kept.
    async fn path_of(&self, webhook: &Webhook) -> Option<String> {
        let DefinedIn::Objects { group, resource, .. } = webhook.id.kind.traits().defined_in else { return None };
        let name = webhook.id.configuration.as_ref()?;
        let configuration = self.read_named(&format!("/apis/{group}/v1/{resource}"), name).await?;
        let entry = configuration["webhooks"].as_array()?.iter().find(|entry| entry["name"] == webhook.id.name)?;
        let path = entry["clientConfig"]["service"]["path"].as_str().unwrap_or("/");
        // The apiserver accepts no segment of dots, and such a path could lead out of the proxy.
        (path.starts_with('/') && !path.contains("..")).then(|| path.into())
    }
}

fn review(Choice { outline, dry_run }: &Choice) -> Value {
    let RequestOutline { group, version, resource, namespace, .. } = outline;
    let object = dry_run.new_object();
    let kind = json!({"group": group, "version": version, "kind": object["kind"]});
    let resource = json!({"group": group, "version": version, "resource": resource});
    let request = json!({
        "uid": REVIEW_ID, "operation": "CREATE", "dryRun": true, "userInfo": {"username": NAME},
        "kind": kind, "requestKind": kind, "resource": resource, "requestResource": resource,
        "name": NAME, "namespace": namespace.as_ref().map_or("", |(name, _)| name), "object": object,
    });
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request})
}
