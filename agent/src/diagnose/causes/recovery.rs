//! Webhooks that, once they are down, block what the cluster needs in order to bring them back.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::{Definition, Rule as CauseRule, Verdict};
use crate::{
    diagnose::targets::{Directory, Target},
    model::{Operation::*, *},
};

pub const BLOCKS_RECOVERY: Definition = Definition {
    hop: None,
    rule: CauseRule::Risk,
    meaning: "While the webhook is down, it blocks requests that a cold start, a node's join or an upgrade needs. Or it \
              blocks the pods of the CNI, or those of another webhook that blocks its own.",
    confirm: "Its rules and selectors cover the requests that the finding names.",
    fix: "Leave the system's namespaces out with a `namespaceSelector`. No selector leaves out an object of the whole \
          cluster, such as a node, so free those with a `matchCondition` on who asks.",
};

const SYSTEM: &str = "kube-system";
const RBAC: &str = "rbac.authorization.k8s.io";
/// The kubelet gives up a heartbeat after this many seconds.
const HEARTBEAT_TIMEOUT: u32 = 10;
/// With more such webhooks than this, no deadlock between them is looked for.
const MOST_ON_PODS: usize = 200;
const MOST_NAMED: usize = 3;

/// True of all but the cluster's own components. A controller is left out only for objects of the whole cluster, since
/// it makes every namespace's pods.
const NOT_BY_THE_SYSTEM: &str = "!(request.userInfo.username in ['system:apiserver', 'system:kube-controller-manager'] \
    || request.userInfo.groups.exists(g, g in ['system:nodes', 'system:bootstrappers'] \
    || (g == 'system:serviceaccounts:kube-system' && !has(request.namespace))))";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
enum Need {
    #[strum(to_string = "no node can report that it is alive")]
    Heartbeat,
    #[strum(to_string = "no node can join")]
    Join,
    #[strum(to_string = "no new apiserver becomes ready")]
    Apiserver,
    #[strum(to_string = "no pod of the system can start")]
    SystemPods,
    #[strum(to_string = "kubelets and aggregated APIs turn all callers away")]
    Reviews,
    #[strum(to_string = "the system's add-ons cannot be installed or upgraded")]
    AddOns,
}

/// What goes wrong, and the operation, group, resource and namespace of the request. New pods are `blocks_own_pods`, and
/// the leaders' leases are `timeout_exceeds_lease`.
const VITAL: [(Need, Operation, &str, &str, Option<&str>); 29] = [
    (Need::Heartbeat, Update, "coordination.k8s.io", "leases", Some("kube-node-lease")),
    (Need::Heartbeat, Update, "", "nodes/status", None),
    (Need::Join, Create, "", "nodes", None),
    (Need::Join, Update, "", "nodes", None),
    (Need::Join, Create, "certificates.k8s.io", "certificatesigningrequests", None),
    (Need::Join, Create, "coordination.k8s.io", "leases", Some("kube-node-lease")),
    (Need::Apiserver, Create, RBAC, "clusterroles", None),
    (Need::Apiserver, Update, RBAC, "clusterroles", None),
    (Need::Apiserver, Create, RBAC, "clusterrolebindings", None),
    (Need::Apiserver, Update, RBAC, "clusterrolebindings", None),
    (Need::Apiserver, Create, "scheduling.k8s.io", "priorityclasses", None),
    (Need::SystemPods, Create, "", "pods/binding", Some(SYSTEM)),
    (Need::SystemPods, Update, "", "pods/status", Some(SYSTEM)),
    (Need::SystemPods, Create, "", "serviceaccounts/token", Some(SYSTEM)),
    (Need::SystemPods, Update, "", "endpoints", Some("default")),
    (Need::SystemPods, Update, "discovery.k8s.io", "endpointslices", Some("default")),
    (Need::SystemPods, Update, "discovery.k8s.io", "endpointslices", Some(SYSTEM)),
    (Need::Reviews, Create, "authentication.k8s.io", "tokenreviews", None),
    (Need::Reviews, Create, "authorization.k8s.io", "subjectaccessreviews", None),
    (Need::AddOns, Create, "", "serviceaccounts", Some(SYSTEM)),
    (Need::AddOns, Create, "", "secrets", Some(SYSTEM)),
    (Need::AddOns, Create, "", "services", Some(SYSTEM)),
    (Need::AddOns, Create, "", "configmaps", Some(SYSTEM)),
    (Need::AddOns, Update, "", "configmaps", Some(SYSTEM)),
    (Need::AddOns, Update, "apps", "deployments", Some(SYSTEM)),
    (Need::AddOns, Update, "apps", "daemonsets", Some(SYSTEM)),
    (Need::AddOns, Create, "apiextensions.k8s.io", "customresourcedefinitions", None),
    (Need::AddOns, Update, "apiextensions.k8s.io", "customresourcedefinitions", None),
    (Need::AddOns, Create, "apiregistration.k8s.io", "apiservices", None),
];

/// One request that a webhook would block.
struct Blocked {
    /// In words, with what comes of it.
    told: String,
    /// The namespace to leave out. `None` where only a condition frees it.
    namespace: Option<String>,
}

/// One for each webhook at most. `network` has the DaemonSets of the CNI, as far as they are known.
pub fn risks(cluster: &Cluster, directory: &Directory, network: &[Workload]) -> Vec<Diagnosis> {
    let vital = VITAL.map(|(need, operation, group, resource, namespace)| {
        let namespace = namespace.map(|name| (name.to_owned(), cluster.labels_of_namespace(name)));
        let (group, version, resource) = (group.into(), "v1".into(), resource.into());
        (need, RequestOutline { operation, group, version, resource, namespace, labels: Labels::default() })
    });
    let deadlocks = Deadlocks::new(cluster, directory);
    let of_webhook = |webhook: &Webhook| {
        let target = directory.of_server(&webhook.server)?;
        let mut blocked = Vec::from_iter(deadlocks.through(webhook));
        blocked.extend(network.iter().filter_map(|workload| of_the_network(webhook, workload, cluster)));
        let (vital_namespaces, vital_blocked) = of_the_system(webhook, &vital, cluster);
        blocked.extend(vital_blocked);
        let namespaces = blocked.iter().map(|it| it.namespace.clone()).chain(vital_namespaces).collect();
        (!blocked.is_empty())
            .then(|| verdict(webhook, target, &blocked, namespaces, cluster).about(Subject::of_webhook(webhook)))
    };
    let is_judged = |webhook: &&Webhook| webhook.id.kind.is_admission() && !webhook.scope.conditional;
    cluster.webhooks.iter().filter(is_judged).filter_map(of_webhook).collect()
}

/// What frees each request that it blocks, and the first such request for each need.
fn of_the_system(
    webhook: &Webhook,
    vital: &[(Need, RequestOutline)],
    cluster: &Cluster,
) -> (Vec<Option<String>>, Vec<Blocked>) {
    let fails_closed = webhook.id.failure_policy == Some(FailurePolicy::Fail);
    let outlasts_a_heartbeat = webhook.id.timeout_seconds >= Some(HEARTBEAT_TIMEOUT);
    let is_blocked = |(need, request): &&(Need, RequestOutline)| {
        (fails_closed || (*need == Need::Heartbeat && outlasts_a_heartbeat))
            && webhook.scope.matches(request)
            && request.namespace.as_ref().is_none_or(|(name, _)| cluster.is_in_its_namespaces(webhook, name))
    };
    // People's own objects are in `default`, so that is never left out whole.
    let freed_by =
        |request: &RequestOutline| request.namespace.clone().map(|(name, _)| name).filter(|name| name != "default");
    let (mut namespaces, mut by_need) = (Vec::new(), BTreeMap::new());
    for (need, request) in vital.iter().filter(is_blocked) {
        namespaces.push(freed_by(request));
        by_need.entry(*need).or_insert_with(|| Blocked {
            told: format!("{}, so {need}", request.in_words()),
            namespace: freed_by(request),
        });
    }
    (namespaces, by_need.into_values().collect())
}

fn of_the_network(webhook: &Webhook, workload: &Workload, cluster: &Cluster) -> Option<Blocked> {
    let namespace = &workload.metadata.namespace;
    let blocks = namespace != SYSTEM
        && cluster.blocks_new_pod(webhook, namespace, &workload.spec.template.metadata.labels, true);
    blocks.then(|| Blocked {
        told: format!("the pods of {} in {namespace}, so a new node gets no network", workload.title()),
        namespace: Some(namespace.clone()),
    })
}

/// The webhooks that fail closed on new pods, each with the others whose pods it blocks.
struct Deadlocks<'a> {
    on_pods: Vec<&'a Webhook>,
    blocks: Vec<Vec<usize>>,
}

impl<'a> Deadlocks<'a> {
    fn new(cluster: &'a Cluster, directory: &Directory) -> Self {
        let mut on_pods = Vec::from_iter(cluster.webhooks.iter().filter(|webhook| webhook.fails_closed_on_new_pods()));
        if on_pods.len() > MOST_ON_PODS {
            on_pods.clear();
        }
        let is_blocked = |webhook: &Webhook, other: &Webhook| {
            other.server != webhook.server
                && directory
                    .of_server(&other.server)
                    .is_some_and(|target| target.has_its_pods_blocked_by(webhook, cluster))
        };
        let blocked_by =
            |webhook: &&Webhook| (0..on_pods.len()).filter(|other| is_blocked(webhook, on_pods[*other])).collect();
        Self { blocks: on_pods.iter().map(blocked_by).collect(), on_pods }
    }

    /// The webhook whose pods this one blocks, and that blocks this one's, by itself or through others.
    fn through(&self, webhook: &Webhook) -> Option<Blocked> {
        let own = self.on_pods.iter().position(|it| it.id == webhook.id)?;
        let other = self.on_pods[*self.blocks[own].iter().find(|other| self.leads_to(**other, own))?];
        let namespace = other.server.service()?.parts().0;
        let told = format!(
            "the pods of {} in {namespace}, on which its own pods depend in turn, so neither can come back",
            other.id.name
        );
        Some(Blocked { told, namespace: Some(namespace.into()) })
    }

    fn leads_to(&self, start: usize, end: usize) -> bool {
        let (mut seen, mut open) = (BTreeSet::new(), vec![start]);
        while let Some(next) = open.pop() {
            open.extend(self.blocks[next].iter().filter(|other| seen.insert(**other)));
        }
        seen.contains(&end)
    }
}

/// `namespaces` has `None` among them if a condition is needed too.
fn verdict(
    webhook: &Webhook,
    target: &Target,
    blocked: &[Blocked],
    mut namespaces: BTreeSet<Option<String>>,
    cluster: &Cluster,
) -> Verdict {
    let name = &webhook.id.name;
    let named = Vec::from_iter(blocked.iter().take(MOST_NAMED).map(|it| it.told.as_str())).join("; ");
    let more = if blocked.len() > MOST_NAMED { "; and more" } else { "" };
    let state = if webhook.id.failure_policy == Some(FailurePolicy::Fail) { "is down" } else { "hangs" };

    // A webhook that has a condition is no longer judged, so this must also free the pods of `blocks_own_pods`.
    let needs_a_condition = namespaces.remove(&None);
    let own = target.server.service().filter(|_| target.blocking_own_pods.contains(&webhook.id));
    namespaces.extend(own.map(|service| Some(service.parts().0.to_owned())));
    namespaces.extend(cluster.blocks_new_pod(webhook, SYSTEM, &Labels::default(), true).then(|| Some(SYSTEM.into())));
    let namespaces = Vec::from_iter(namespaces.into_iter().flatten());

    let mut entry = json!({"name": name});
    if !namespaces.is_empty() {
        let left_out =
            Requirement { key: NAMESPACE_NAME_LABEL.into(), operator: Operator::NotIn, values: namespaces.clone() };
        let all = Vec::from_iter(webhook.scope.namespaces.match_expressions.iter().chain([&left_out]));
        entry["namespaceSelector"] = json!({"matchExpressions": all});
    }
    if needs_a_condition {
        entry["matchConditions"] = json!([{"name": "not-by-the-system", "expression": NOT_BY_THE_SYSTEM}]);
    }
    let steps = [
        (!namespaces.is_empty()).then(|| format!("{} with a namespaceSelector", listed(&namespaces))),
        needs_a_condition.then(|| "the system's own requests with a matchCondition".into()),
    ];
    let step = format!("Leave out {}", Vec::from_iter(steps.into_iter().flatten()).join(", and "));
    let fix = match webhook.id.configuration.as_ref().filter(|_| webhook.uid.is_some()) {
        Some(configuration) => {
            let patch = Command::kubectl(&format!("patch {}webhookconfiguration", webhook.id.kind)).arg(configuration);
            fix![step, ", in its chart too: ", patch.arg("-p").arg(json!({"webhooks": [entry]}))]
        }
        None if needs_a_condition => format!("{step}, whose expression is: {NOT_BY_THE_SYSTEM}").into(),
        None => step.into(),
    };
    Verdict::new(Cause::BlocksRecovery, format!("While {name} {state}, it blocks {named}{more}"), fix)
}
