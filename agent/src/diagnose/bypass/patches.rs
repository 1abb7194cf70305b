//! The patches that make a bypass and that undo it. Each names its webhooks, and so needs no index.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use crate::model::*;

/// An undo that changes no field would leave no entry in `managedFields` for its second command to remove.
const UNDOING_ANNOTATION: &str = "hookwatch/undoing";

/// The change and its record, in one write to each configuration.
pub fn applying(changes: &[BypassChange], time: WallTime) -> Vec<ConfigurationPatch> {
    patches(changes, |BypassChange { webhook, edit }| {
        let record = BypassRecord { webhook: webhook.id.name.clone(), edit: edit.clone(), time };
        let value = match edit {
            Edit::FailurePolicy { new, .. } => json!(new),
            Edit::TimeoutSeconds { new, .. } => json!(new),
            Edit::ObjectSelector { old, added } => {
                json!({"matchExpressions": Vec::from_iter(old.match_expressions.iter().chain([added]))})
            }
        };
        (value, json!(json!(record).to_string()))
    })
}

/// Gives each field its old value, whatever it has now, and removes its record.
pub fn undoing(changes: &[BypassChange]) -> Vec<ConfigurationPatch> {
    patches(changes, |BypassChange { webhook, edit }| {
        let value = match edit {
            Edit::FailurePolicy { old, .. } => json!(old),
            Edit::TimeoutSeconds { old, .. } => json!(old),
            Edit::ObjectSelector { added, .. } => {
                let others = Vec::from_iter(webhook.scope.objects.match_expressions.iter().filter(|own| *own != added));
                json!({"matchExpressions": Some(others).filter(|others| !others.is_empty())})
            }
        };
        (value, Value::Null)
    })
}

/// `values` gives the value of a change's field, and that of its annotation.
fn patches(changes: &[BypassChange], values: impl Fn(&BypassChange) -> (Value, Value)) -> Vec<ConfigurationPatch> {
    let mut configurations = BTreeMap::<_, Vec<&BypassChange>>::new();
    for change in changes {
        let WebhookName { kind, configuration, .. } = &change.webhook.id;
        configurations.entry((*kind, configuration.clone().unwrap_or_default())).or_default().push(change);
    }
    let patch = |((kind, name), own): ((WebhookKind, String), Vec<&BypassChange>)| {
        // By position, since a patch that lists webhooks in another order would reorder them.
        let (mut entries, mut annotations) = (BTreeMap::new(), Map::new());
        for change in &own {
            let (BypassChange { webhook, edit }, (value, record)) = (change, values(change));
            entries.entry(webhook.position).or_insert_with(|| json!({"name": webhook.id.name}))[edit.to_string()] =
                value;
            annotations.insert(edit.annotation(&webhook.id.name), record);
        }
        let mut body =
            json!({"metadata": {"annotations": annotations}, "webhooks": Vec::from_iter(entries.into_values())});
        // With the object's uid, the patch is refused in any other cluster.
        if let Some(uid) = &own[0].webhook.uid {
            body["metadata"]["uid"] = json!(uid);
        }
        ConfigurationPatch { kind, name, body }
    };
    configurations.into_iter().map(patch).collect()
}

/// The same bypass for someone who has only kubectl. `name` is what `hookwatch bypass` would be given.
pub fn workaround(changes: &[BypassChange], name: &str, time: WallTime) -> Workaround {
    let mut undoing = undoing(changes);
    undoing.iter_mut().for_each(|patch| patch.body["metadata"]["annotations"][UNDOING_ANNOTATION] = json!(""));
    let unmark =
        json!({"op": "remove", "path": format!("/metadata/annotations/{}", UNDOING_ANNOTATION.replace('/', "~1"))});
    Workaround {
        bypass: Some(Command::hookwatch("bypass", name)),
        commands: commands(&applying(changes, time), None),
        undo: commands(&undoing, Some(unmark)),
        unenforced: super::unenforced(changes),
    }
}

/// A patch takes its fields from their owner, whose next server-side apply would then conflict. So each is followed by
/// one that removes our entry from `managedFields`, where it is the last.
fn commands(patches: &[ConfigurationPatch], also: Option<Value>) -> Vec<Command> {
    let on_its_object = |patch: &ConfigurationPatch| {
        Command::kubectl(&format!("patch {}webhookconfiguration", patch.kind)).arg(&patch.name)
    };
    let giving_up_the_fields = [
        json!({"op": "test", "path": "/metadata/managedFields/-1/manager", "value": FIELD_MANAGER}),
        json!({"op": "remove", "path": "/metadata/managedFields/-1"}),
    ];
    let giving_up_the_fields = Value::from_iter(giving_up_the_fields.into_iter().chain(also));
    let changes = patches
        .iter()
        .map(|patch| on_its_object(patch).arg(format!("--field-manager={FIELD_MANAGER}")).arg("-p").arg(&patch.body));
    changes
        .chain(patches.iter().map(|patch| on_its_object(patch).args("--type=json -p").arg(&giving_up_the_fields)))
        .collect()
}
