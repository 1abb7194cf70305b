//! The commands that correct where webhooks are served, or whom they trust.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::model::*;

const MOST_COMMANDS: usize = 4;

/// `change` has the members of a `clientConfig` to set. There is one command for each object. `None` if none can be made.
pub fn patches(webhooks: &[&Webhook], change: &Value) -> Option<Fix> {
    let mut objects = BTreeMap::<_, Vec<&Webhook>>::new();
    for webhook in webhooks {
        objects.entry((webhook.id.kind, webhook.id.configuration.as_ref()?)).or_default().push(webhook);
    }
    let command = |((kind, name), mut own): ((WebhookKind, &String), Vec<&Webhook>)| {
        let DefinedIn::Objects { resource, .. } = kind.traits().defined_in else { return None };
        let patch = Command::kubectl("patch").arg(resource.trim_end_matches('s')).arg(name);
        // A patch that lists webhooks in another order would reorder them.
        own.sort_by_key(|webhook| webhook.position);
        let entries =
            Vec::from_iter(own.iter().map(|webhook| json!({"name": webhook.id.name, "clientConfig": change})));
        Some(match kind {
            WebhookKind::Aggregated => patch.args("--type=merge -p").arg(json!({"spec": change})),
            WebhookKind::Conversion => patch
                .args("--type=merge -p")
                .arg(json!({"spec": {"conversion": {"webhook": {"clientConfig": change}}}})),
            _ => patch.arg("-p").arg(json!({"webhooks": entries})),
        })
    };
    let more = objects.len().saturating_sub(MOST_COMMANDS);
    let commands = Vec::from_iter(objects.into_iter().take(MOST_COMMANDS).filter_map(command));
    let rest = if more > 0 { format!(", and likewise for {more} more") } else { String::new() };
    (!commands.is_empty()).then(|| fix![Fix::joined(commands, " and "), rest])
}
