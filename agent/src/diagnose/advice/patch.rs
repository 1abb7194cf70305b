//! The `kubectl patch` commands that change some members of webhooks, and change them back.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::model::{Command, Webhook};

/// One member of one webhook's entry.
pub struct Edit<'a> {
    pub webhook: &'a Webhook,
    pub member: &'static str,
    pub old: Value,
    pub new: Value,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PatchDirection {
    Apply,
    Undo,
}

/// One command for each configuration. `None` unless each webhook's place is known.
///
/// Each patch tests the object's uid, the entry's name and the member's value first. So it fails, and changes nothing,
/// in another cluster, or if the configuration is no longer what hookwatch has read.
pub fn commands(edits: &[Edit], direction: PatchDirection) -> Option<Vec<Command>> {
    let mut patches = BTreeMap::<_, Vec<Value>>::new();
    for Edit { webhook, member, old, new } in edits {
        let (from, to) = if direction == PatchDirection::Apply { (old, new) } else { (new, old) };
        let entry = format!("/webhooks/{}", webhook.position?);
        let is_the_object =
            webhook.uid.as_ref().map(|uid| json!({"op": "test", "path": "/metadata/uid", "value": uid}));
        let configuration = (webhook.id.kind, webhook.id.configuration.as_ref()?);
        let operations = patches.entry(configuration).or_insert_with(|| Vec::from_iter(is_the_object));
        let is_the_entry = json!({"op": "test", "path": format!("{entry}/name"), "value": webhook.id.name});
        if !operations.contains(&is_the_entry) {
            operations.push(is_the_entry);
        }
        operations.push(json!({"op": "test", "path": format!("{entry}/{member}"), "value": from}));
        operations.push(json!({"op": "replace", "path": format!("{entry}/{member}"), "value": to}));
    }
    let commands = patches.into_iter().map(|((kind, configuration), operations)| {
        let object = Command::kubectl(&format!("patch {kind}webhookconfiguration")).arg(configuration);
        object.args("--type=json -p").arg(Value::from(operations))
    });
    Some(commands.collect())
}
