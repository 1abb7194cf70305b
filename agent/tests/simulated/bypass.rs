//! A bypass and its undoing, on a configuration that others edit meanwhile.

use hookwatch::{
    diagnose::bypass::{self, Remedy},
    model::*,
    observe::cluster::objects::Object,
};
use proptest::prelude::*;
use serde_json::{Value, json};

fn configuration() -> Value {
    let entry = |name: &str| {
        let selector = json!({"matchExpressions": [{"key": "team", "operator": "Exists"}]});
        json!({"name": name, "clientConfig": {"url": "https://guard"}, "failurePolicy": "Fail", "timeoutSeconds": 10, "objectSelector": selector})
    };
    json!({"metadata": {"name": "guard", "annotations": {}}, "webhooks": [entry("a"), entry("b")]})
}

fn webhooks(object: &Value) -> Vec<Webhook> {
    serde_json::from_value::<Object>(object.clone()).unwrap().into_webhooks(WebhookKind::Validating)
}

/// As much of a strategic merge patch as a bypass uses.
fn merge(object: &mut Value, patch: &Value) {
    for (key, value) in patch.as_object().unwrap() {
        match value {
            Value::Null => drop(object.as_object_mut().unwrap().remove(key)),
            Value::Object(_) => merge(&mut object[key], value),
            Value::Array(entries) if key == "webhooks" => entries.iter().for_each(|entry| {
                merge(
                    object[key].as_array_mut().unwrap().iter_mut().find(|own| own["name"] == entry["name"]).unwrap(),
                    entry,
                )
            }),
            other => object[key] = other.clone(),
        }
    }
}

#[derive(Clone, Debug)]
enum Step {
    Bypass(&'static str, Remedy),
    Reorder,
    SetTimeout(&'static str, u32),
    Narrow(&'static str),
}

fn step() -> impl Strategy<Value = Step> {
    let name = || proptest::sample::select(&["a", "b"][..]);
    let remedy = proptest::sample::select(&[Remedy::FailOpen, Remedy::FailOpenSooner, Remedy::StopCalling][..]);
    prop_oneof![
        3 => (name(), remedy).prop_map(|(name, remedy)| Step::Bypass(name, remedy)),
        1 => Just(Step::Reorder),
        1 => (name(), 2..30u32).prop_map(|(name, seconds)| Step::SetTimeout(name, seconds)),
        1 => name().prop_map(Step::Narrow),
    ]
}

/// What someone else does.
fn edit(object: &mut Value, step: &Step) {
    let entries = object["webhooks"].as_array_mut().unwrap();
    let named = |entries: &[Value], name: &str| entries.iter().position(|entry| entry["name"] == name).unwrap();
    match step {
        Step::Bypass(..) => {}
        Step::Reorder => entries.reverse(),
        Step::SetTimeout(name, seconds) => {
            let index = named(entries, name);
            entries[index]["timeoutSeconds"] = json!(seconds);
        }
        Step::Narrow(name) => {
            let index = named(entries, name);
            entries[index]["objectSelector"]["matchExpressions"]
                .as_array_mut()
                .unwrap()
                .push(json!({"key": "tier", "operator": "Exists"}));
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(31), ..ProptestConfig::default() })]

    #[test]
    fn undoing_gives_the_object_that_the_others_edits_alone_would_have_made(steps in proptest::collection::vec(step(), 1..8)) {
        let (mut object, mut unbypassed) = (configuration(), configuration());
        for step in &steps {
            edit(&mut object, step);
            edit(&mut unbypassed, step);
            if let Step::Bypass(name, remedy) = step {
                let all = webhooks(&object);
                let changes = bypass::changes(all.iter().filter(|it| it.id.name == *name).map(|it| (it, *remedy)));
                bypass::applying(&changes, WallTime::default()).iter().for_each(|patch| merge(&mut object, &patch.body));
            }
        }
        let all = webhooks(&object);
        let in_force = all.iter().flat_map(|webhook| webhook.bypasses_in_force().map(move |record| BypassChange { webhook, edit: record.edit.clone() }));
        bypass::undoing(&Vec::from_iter(in_force)).iter().for_each(|patch| merge(&mut object, &patch.body));
        prop_assert_eq!(&object["webhooks"], &unbypassed["webhooks"]);
    }
}

/// Records stay in clusters, so each later release must read this one.
#[test]
fn the_first_format_of_a_record_is_read() {
    let mut object = configuration();
    let record = r#"{"field":"timeoutSeconds","new":1,"old":10,"time":"2026-12-31T06:00:00.000000Z","webhook":"a"}"#;
    merge(
        &mut object,
        &json!({"metadata": {"annotations": {"hookwatch/bypass-ca978112-timeoutSeconds": record}}, "webhooks": [{"name": "a", "timeoutSeconds": 1}]}),
    );
    let bypassed = webhooks(&object).remove(0);
    let edits = Vec::from_iter(bypassed.bypasses_in_force().map(|record| &record.edit));
    assert_eq!(edits, [&Edit::TimeoutSeconds { old: 10, new: 1 }]);
    assert!(object["metadata"]["annotations"][edits[0].annotation("a")].is_string());
}
