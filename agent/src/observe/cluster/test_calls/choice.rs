//! Finding a harmless request that a webhook's rules and selectors match.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use strum::VariantArray;

use super::{
    TestCaller,
    dry_run::DryRun,
    samples::{NAME, Resource},
};
use crate::model::*;

/// So many kinds are looked at for one webhook, and so many objects of each.
const MOST_KINDS: usize = 6;
const MOST_OBJECTS: usize = 20;
/// No object of these is ever read, or sent to a webhook.
const PRIVATE: [&str; 1] = ["secrets"];
/// Deleting one of these deletes much else, so that is not tried even as a dry run.
const NEVER_DELETED: [&str; 4] = ["namespaces", "customresourcedefinitions", "nodes", "persistentvolumes"];

pub struct Choice {
    pub outline: RequestOutline,
    pub dry_run: DryRun,
}

impl TestCaller<'_> {
    /// The best comes first. The error says why there is none.
    pub(super) async fn choices(&self, webhook: &Webhook) -> Result<Vec<Choice>, &'static str> {
        if webhook.scope.has_side_effects {
            return Err("it does not declare that a dry run has no side effects");
        }
        let labels = webhook.scope.objects.least_labels().ok_or("its objectSelector matches no object")?;
        let namespaces = self.namespaces_for(webhook).await;
        let resources = self.resources_for(webhook).await;
        let (mut choices, mut why_none) =
            (Vec::new(), "its rules name no kind and operation that can be tried as a dry run");
        for (operation, resource) in
            Operation::VARIANTS.iter().flat_map(|operation| resources.iter().map(move |it| (*operation, it)))
        {
            let outline = |namespace: Option<&(String, Labels)>, labels: &Labels| RequestOutline {
                operation,
                group: resource.group.clone(),
                version: resource.version.clone(),
                resource: resource.plural.clone(),
                namespace: namespace.cloned(),
                labels: labels.clone(),
            };
            let anywhere = (String::new(), Labels::default());
            if !webhook
                .scope
                .rules
                .iter()
                .any(|rule| rule.matches(&outline(resource.is_namespaced.then_some(&anywhere), &labels)))
            {
                continue;
            }
            if resource.is_namespaced && namespaces.is_empty() {
                why_none = "no namespace is known that its namespaceSelector matches";
                continue;
            }
            let labels = match resource.plural.as_str() {
                "namespaces" => joined(&webhook.scope.namespaces.least_labels().unwrap_or_default(), &labels),
                _ => labels.clone(),
            };
            let existing = self.existing(resource, operation, &namespaces).await;
            let on_existing = existing.iter().filter_map(|(object, namespace)| {
                let own: Labels = serde_json::from_value(object["metadata"]["labels"].clone()).unwrap_or_default();
                let (namespace_name, name) =
                    (namespace.map(|(name, _)| name.as_str()), object["metadata"]["name"].as_str()?);
                let (collection, both) = (resource.collection(namespace_name), joined(&own, &labels));
                Some(match operation {
                    Operation::Create => Choice {
                        dry_run: DryRun::create(&collection, &copy(object, resource, &labels)),
                        outline: outline(*namespace, &labels),
                    },
                    Operation::Update => {
                        let patch = if both == own { json!({}) } else { json!({"metadata": {"labels": labels}}) };
                        Choice {
                            dry_run: DryRun::patch(&format!("{collection}/{name}"), &patch),
                            outline: outline(*namespace, &both),
                        }
                    }
                    Operation::Delete => Choice {
                        dry_run: DryRun::delete(&format!("{collection}/{name}")),
                        outline: outline(*namespace, &own),
                    },
                })
            });
            let namespace = namespaces.first().filter(|_| resource.is_namespaced);
            let of_a_sample = (operation == Operation::Create).then(|| Choice {
                dry_run: DryRun::create(
                    &resource.collection(namespace.map(|(name, _)| name.as_str())),
                    &resource.sample(&labels),
                ),
                outline: outline(namespace, &labels),
            });
            why_none = "no object exists that it would be called for";
            let matching = on_existing.chain(of_a_sample).find(|choice| webhook.scope.matches(&choice.outline));
            match matching {
                Some(choice) if self.meets_side_effects(&choice.outline) => {
                    why_none = "a webhook that may have side effects is called for the same requests"
                }
                other => choices.extend(other),
            }
            if choices.len() == super::MOST_TRIES {
                break;
            }
        }
        if choices.is_empty() { Err(why_none) } else { Ok(choices) }
    }

    /// The apiserver would refuse such a dry run, and count that against the other webhook.
    pub(super) fn meets_side_effects(&self, outline: &RequestOutline) -> bool {
        self.webhooks.iter().any(|other| other.scope.has_side_effects && other.scope.matches(outline))
    }

    /// `default` comes first, and the system's own come last.
    async fn namespaces_for(&self, webhook: &Webhook) -> Vec<(String, Labels)> {
        let listed = self.read("/api/v1/namespaces?limit=500").await;
        let mut all = Vec::from_iter(items(&listed).filter(|it| it["status"]["phase"] != "Terminating").filter_map(
            |namespace| {
                let metadata = &namespace["metadata"];
                Some((
                    metadata["name"].as_str()?.to_owned(),
                    serde_json::from_value::<Labels>(metadata["labels"].clone()).ok()?,
                ))
            },
        ));
        let selector = &webhook.scope.namespaces;
        if all.is_empty() {
            // With no right to list them, a namespace is known only by its name.
            let named = selector.least_labels().and_then(|labels| labels.get(NAMESPACE_NAME_LABEL).cloned());
            let name = named.unwrap_or_else(|| self.client.default_namespace().into());
            all.extend(selector.selects_by_some(&name_label(&name)).map(|_| (name.clone(), name_label(&name))));
        }
        all.retain(|(_, labels)| selector.selects(labels));
        all.sort_by_key(|(name, _)| (name != self.client.default_namespace(), name.starts_with("kube-")));
        all
    }

    /// The kinds that its rules name. An aggregated API is left out, since it need not honour a dry run.
    async fn resources_for(&self, webhook: &Webhook) -> Vec<Resource> {
        let names = |rule: &Rule, resource: &Resource| {
            let has =
                |list: &[String], wanted: &str| list.iter().any(|item| ["*", "*/*", wanted].contains(&item.as_str()));
            has(&rule.api_groups, &resource.group)
                && has(&rule.api_versions, &resource.version)
                && has(&rule.resources, &resource.plural)
        };
        let rules = &webhook.scope.rules;
        let mut all =
            Vec::from_iter(Resource::built_in().filter(|resource| rules.iter().any(|rule| names(rule, resource))));
        let groups = rules.iter().flat_map(|rule| rule.api_groups.iter().map(move |group| (rule, group)));
        for (rule, group) in groups.filter(|(_, group)| *group != "*") {
            let is_aggregated = |api: &Webhook| {
                api.id.kind == WebhookKind::Aggregated
                    && api.id.name.split_once('.').is_some_and(|(_, own)| own == group)
            };
            if all.len() < super::MOST_TRIES && !self.webhooks.iter().any(is_aggregated) {
                let found = self.discover(group, &rule.api_versions).await;
                let new = Vec::from_iter(
                    found.into_iter().filter(|resource| names(rule, resource) && !all.contains(resource)),
                );
                all.extend(new);
            }
        }
        all.truncate(MOST_KINDS);
        all
    }

    /// At the first of these versions that is served.
    async fn discover(&self, group: &str, versions: &[String]) -> Vec<Resource> {
        let listed = if group.is_empty() {
            json!({"versions": [{"version": "v1"}]})
        } else {
            self.read(&format!("/apis/{group}")).await
        };
        let mut served = listed["versions"].as_array().into_iter().flatten().filter_map(|it| it["version"].as_str());
        let Some(version) = served.find(|own| versions.iter().any(|wanted| wanted == "*" || wanted == own)) else {
            return Vec::new();
        };
        let listed =
            self.read(&if group.is_empty() { "/api/v1".into() } else { format!("/apis/{group}/{version}") }).await;
        // A review or a binding cannot be listed, and making one is more than a write.
        let stored = listed["resources"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|it| it["verbs"].as_array().is_some_and(|verbs| verbs.contains(&json!("list"))));
        let resource = |it: &Value| {
            let (plural, kind) = (it["name"].as_str()?.into(), it["kind"].as_str()?.into());
            Some(Resource {
                group: group.into(),
                version: version.into(),
                plural,
                kind,
                is_namespaced: it["namespaced"] == true,
            })
        };
        stored.filter_map(resource).collect()
    }

    /// Some objects of a kind in these namespaces, if the operation needs one.
    async fn existing<'n>(
        &self,
        resource: &Resource,
        operation: Operation,
        namespaces: &'n [(String, Labels)],
    ) -> Vec<(Value, Option<&'n (String, Labels)>)> {
        let plural = resource.plural.as_str();
        let needs_none = operation == Operation::Create && resource.has_a_sample();
        if needs_none
            || PRIVATE.contains(&plural)
            || (operation == Operation::Delete && NEVER_DELETED.contains(&plural))
        {
            return Vec::new();
        }
        let first = namespaces.first().filter(|_| resource.is_namespaced).map(|(name, _)| name.as_str());
        let mut listed = self.read(&format!("{}?limit={MOST_OBJECTS}", resource.collection(first))).await;
        if first.is_some() && items(&listed).next().is_none() {
            listed = self.read(&format!("{}?limit={MOST_OBJECTS}", resource.collection(None))).await;
        }
        let placed = |object: &Value| {
            let namespace = namespaces.iter().find(|(name, _)| object["metadata"]["namespace"] == *name);
            (namespace.is_some() == resource.is_namespaced).then(|| (object.clone(), namespace))
        };
        items(&listed).filter(|object| object["metadata"]["deletionTimestamp"].is_null()).filter_map(placed).collect()
    }

    /// The path of one object of a CRD, at a version that it is not stored in.
    pub(super) async fn object_to_convert(&self, crd: &str) -> Result<String, &'static str> {
        let definition = self.read_named("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", crd).await;
        let spec = &definition.ok_or("its CRD cannot be read")?["spec"];
        let at_version = |is_stored: bool| {
            let version =
                spec["versions"].as_array()?.iter().find(|it| it["served"] == true && it["storage"] == is_stored)?;
            let [group, version, plural] = [&spec["group"], &version["name"], &spec["names"]["plural"]]
                .map(|it| it.as_str().unwrap_or_default().into());
            Some(Resource { group, version, plural, kind: String::new(), is_namespaced: spec["scope"] == "Namespaced" })
        };
        let (stored, other) = at_version(true).zip(at_version(false)).ok_or("it serves only one version")?;
        let listed = self.read(&format!("{}?limit=1", stored.collection(None))).await;
        let metadata = &items(&listed).next().ok_or("no object of its kind can be listed")?["metadata"];
        Ok(format!(
            "{}/{}",
            other.collection(metadata["namespace"].as_str()),
            metadata["name"].as_str().unwrap_or_default()
        ))
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list["items"].as_array().into_iter().flatten()
}

fn joined(labels: &Labels, more: &Labels) -> Labels {
    BTreeMap::from_iter(labels.iter().chain(more.iter()).map(|(key, value)| (key.clone(), value.clone()))).into()
}

/// A new object that is valid because an existing one is.
fn copy(object: &Value, resource: &Resource, labels: &Labels) -> Value {
    let mut copy = object.clone();
    copy["metadata"] = json!({"name": NAME, "labels": labels});
    (copy["apiVersion"], copy["kind"]) = (json!(resource.api_version()), json!(resource.kind));
    copy.as_object_mut().map(|members| members.remove("status"));
    copy
}
