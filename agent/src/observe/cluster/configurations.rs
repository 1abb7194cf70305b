//! Reading and changing webhook configurations, for `bypass` and `restore`. No other command changes one.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use kube::api::ObjectList;
use serde_json::{Value, json};

use super::{object_metadata, objects::Object};
use crate::model::*;

const TIMEOUT: Duration = Duration::from_secs(15);
/// Another controller may write to the object between our reading and our write.
const MOST_TRIES: usize = 8;

/// One configuration, as the API has just given it.
pub struct Configuration {
    pub kind: WebhookKind,
    pub name: String,
    pub resource_version: String,
    pub webhooks: Vec<Webhook>,
    /// By their annotations. `None` for one that cannot be read.
    pub records: Vec<(String, Option<BypassRecord>)>,
    /// The client that wrote to it last, besides us.
    pub last_writer: Option<String>,
}

/// The object is no longer what it was when it was read.
#[derive(Debug)]
pub struct Conflict;

impl std::fmt::Display for Conflict {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("someone else keeps changing it")
    }
}

fn collection(kind: WebhookKind) -> String {
    format!("/apis/admissionregistration.k8s.io/v1/{kind}webhookconfigurations")
}

pub async fn list(client: &kube::Client) -> Result<Vec<Configuration>> {
    let mut all = Vec::new();
    for kind in [WebhookKind::Validating, WebhookKind::Mutating] {
        let listed: ObjectList<Object> = send(client, http::Request::get(collection(kind)), &Value::Null).await?;
        all.extend(listed.items.into_iter().map(|object| configuration(kind, object)));
    }
    Ok(all)
}

fn configuration(kind: WebhookKind, object: Object) -> Configuration {
    let metadata = &object.metadata;
    let others =
        metadata.managed_fields.iter().flatten().filter(|entry| entry.manager.as_deref() != Some(FIELD_MANAGER));
    let last_writer = others.max_by_key(|entry| &entry.time).and_then(|entry| entry.manager.as_deref());
    Configuration {
        kind,
        name: object.name().into(),
        resource_version: metadata.resource_version.clone().unwrap_or_default(),
        records: object_metadata::bypass_records(metadata).map(|(key, record)| (key.clone(), record)).collect(),
        last_writer: last_writer.map(|name| OutsideText::from(name).quoted()),
        webhooks: object.into_webhooks(kind),
    }
}

/// The error is a [`Conflict`] if the object is no longer at that version. Afterwards its fields are nobody's, so that
/// their owner's next server-side apply takes them back.
pub async fn patch(
    client: &kube::Client,
    ConfigurationPatch { kind, name, mut body }: ConfigurationPatch,
    version: &str,
) -> Result<()> {
    let path = format!("{}/{name}", collection(kind));
    let write = async |content_type: &str, body: &Value| {
        let request = http::Request::patch(format!("{path}?fieldManager={FIELD_MANAGER}"));
        send::<Value>(
            client,
            request.header(http::header::CONTENT_TYPE, format!("application/{content_type}+json")),
            body,
        )
        .await
    };
    let about = || format!("cannot change the {kind} configuration {name}");
    body["metadata"]["resourceVersion"] = json!(version);
    let mut object = write("strategic-merge-patch", &body).await.with_context(about)?;
    for _ in 0..MOST_TRIES {
        let metadata = &object["metadata"];
        let all = metadata["managedFields"].as_array().map_or(&[][..], Vec::as_slice);
        let others = Vec::from_iter(all.iter().filter(|entry| entry["manager"] != FIELD_MANAGER));
        if others.len() == all.len() {
            return Ok(());
        }
        let change = json!({"metadata": {"resourceVersion": metadata["resourceVersion"], "managedFields": others}});
        match write("merge-patch", &change).await {
            Err(error) if error.is::<Conflict>() => {
                object = send(client, http::Request::get(&path), &Value::Null).await?
            }
            other => return other.map(drop).with_context(about),
        }
    }
    bail!("{}: {Conflict}", about())
}

/// Repeats work that reads a configuration and then patches it, for as long as others get in between.
pub async fn retrying<T>(mut work: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    for _ in 1..MOST_TRIES {
        match work().await {
            Err(error) if error.is::<Conflict>() => {}
            other => return other,
        }
    }
    work().await
}

async fn send<T: serde::de::DeserializeOwned>(
    client: &kube::Client,
    request: http::request::Builder,
    body: &Value,
) -> Result<T> {
    let body = if body.is_null() { Vec::new() } else { body.to_string().into() };
    match tokio::time::timeout(TIMEOUT, client.request(request.body(body)?)).await {
        Ok(Ok(object)) => Ok(object),
        Ok(Err(kube::Error::Api(status))) if status.code == 409 => Err(anyhow::Error::msg(Conflict)),
        Ok(Err(kube::Error::Api(status))) => Err(anyhow!(OutsideText::from(status.message.as_str()).quoted())),
        _ => Err(anyhow!("the API does not answer")),
    }
}
