//! Whether the API would take a new pod of a workload.

use serde_json::{Value, json};

use super::{TestCaller, dry_run::DryRun, samples::NAME};
use crate::model::*;

impl TestCaller<'_> {
    /// The API's message, if it forbids a dry run of that pod.
    pub async fn refusal_of_a_pod(&self, workload: &Workload) -> Option<OutsideText> {
        let Metadata { namespace, name, .. } = &workload.metadata;
        let resource = format!("{}s", workload.kind).to_lowercase();
        let object = self.read_named(&format!("/apis/apps/v1/namespaces/{namespace}/{resource}"), name).await?;
        let mut pod = Some(object["spec"]["template"].clone()).filter(Value::is_object)?;
        pod["metadata"]["name"] = json!(NAME);
        let outline = RequestOutline {
            operation: Operation::Create,
            group: String::new(),
            version: "v1".into(),
            resource: "pods".into(),
            namespace: Some((namespace.clone(), self.labels_of_namespace(namespace).await)),
            labels: workload.spec.template.metadata.labels.clone(),
        };
        if self.meets_side_effects(&outline) {
            return None;
        }
        let dry_run = DryRun::create(&format!("/api/v1/namespaces/{namespace}/pods"), &pod);
        let (_, body, _) = self.write(&dry_run, &outline).await.filter(|(code, ..)| *code == 403)?;
        Some(serde_json::from_slice::<Value>(&body).ok()?["message"].as_str()?.into())
    }

    async fn labels_of_namespace(&self, name: &str) -> Labels {
        let labels = self.read(&format!("/api/v1/namespaces/{name}")).await["metadata"]["labels"].take();
        serde_json::from_value(labels).unwrap_or_else(|_| name_label(name))
    }
}
