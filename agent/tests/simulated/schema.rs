//! Generates `docs/event.schema.json` from the event's types, and holds the committed file to that.

use hookwatch::model::Record;
use schemars::{Schema, generate::SchemaSettings, transform::RecursiveTransform};
use serde_json::{Map, Value, json};

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/event.schema.json");

/// One flat list of fields, as events have, and then the fields that each kind of event must have.
pub fn generate() -> Value {
    let settings = SchemaSettings::draft2020_12().for_serialize().with(|settings| settings.inline_subschemas = true);
    let generator = settings.with_transform(RecursiveTransform(simplify)).into_generator();
    let record = generator.into_root_schema_for::<Record>().to_value();
    let mut fields = record["properties"].as_object().unwrap().clone();
    let (mut kinds, mut conditions) = (Vec::new(), Vec::new());
    for event in record["anyOf"].as_array().unwrap() {
        for (name, field) in event["properties"].as_object().unwrap() {
            let is_described = fields.get(name).is_some_and(|known| known.get("description").is_some());
            if !is_described {
                fields.insert(name.clone(), field.clone());
            }
        }
        let kind = &event["properties"]["event"]["const"];
        let required =
            Vec::from_iter(["required", "alwaysHas"].iter().filter_map(|key| event[key].as_array()).flatten());
        conditions.push(json!({"if": {"properties": {"event": {"const": kind}}}, "then": {"required": required}}));
        kinds.push(kind);
    }
    fields.insert("event".into(), json!({"enum": kinds}));
    let is_a_readers_notice = json!({"required": ["buffer"], "properties": {"buffer": {"const": "reader"}}});
    conditions.push(json!({"if": is_a_readers_notice, "else": {"required": ["seq"]}}));
    json!({
        "$schema": record["$schema"],
        "$comment": "Made by `cargo xtask generate` from agent/src/model. Edit the source.",
        "title": "A hookwatch event",
        "description": "A field that is unknown is left out. Later releases may add fields, events, causes and kinds of evidence.",
        "type": "object",
        "required": ["schema", "time", "node", "event", "summary"],
        "properties": fields,
        "allOf": conditions,
    })
}

/// No field is ever null, and an enum's values are one list whether or not some have comments.
fn simplify(schema: &mut Schema) {
    let Some(schema) = schema.as_object_mut() else { return };
    for key in ["format", "default"] {
        schema.remove(key);
    }
    if let Some(Value::Array(types)) = schema.get("type") {
        schema.insert("type".into(), types[0].clone());
    }
    if let Some(Value::Array(values)) = schema.get_mut("enum") {
        values.retain(|value| !value.is_null());
    }
    if let Some(Value::Array(choices)) = schema.get("anyOf")
        && let [Value::Object(value), null] = &choices[..]
        && null["type"] == "null"
    {
        let outer = std::mem::replace(schema, value.clone());
        schema.extend(outer.into_iter().filter(|(key, _)| key != "anyOf"));
    }
    if let Some(values) = values_of_choices(schema) {
        schema.remove("oneOf");
        schema.insert("enum".into(), values.into());
    }
}

fn values_of_choices(schema: &Map<String, Value>) -> Option<Vec<Value>> {
    let values =
        |choice: &Value| choice["enum"].as_array().cloned().or(choice.get("const").map(|only| vec![only.clone()]));
    let all: Option<Vec<_>> = schema.get("oneOf")?.as_array()?.iter().map(values).collect();
    Some(all?.concat())
}

#[test]
fn the_committed_schema_is_current() {
    let generated = format!("{:#}\n", generate());
    if std::env::var_os("HOOKWATCH_GENERATE").is_some() {
        std::fs::write(FILE, &generated).unwrap();
    }
    assert!(std::fs::read_to_string(FILE).unwrap() == generated, "{FILE} is stale: run `cargo xtask generate`");
}
