//! Finding every master's agent. A master with none must show too, so three lists are joined: the
//! agents' pods, the control-plane nodes, and the apiservers' own addresses. Monitors' pods are listed too.
//!
//! Any tenant can give a pod the chart's label. So pods are taken only from where an administrator has put them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Result, anyhow, bail, ensure};
use k8s_openapi::api::{
    core::v1::{Node, Pod, Secret},
    discovery::v1::EndpointSlice,
    rbac::v1::ClusterRoleBinding,
};
use kube::core::ObjectList;

use crate::{
    model::ReaderKey,
    observe::agents::{AgentAddress, DEFAULT_PORT, PodProxy},
};

const TIMEOUT: Duration = Duration::from_secs(5);
const PODS: &str = "pods?labelSelector=app.kubernetes.io/name+in+(hookwatch,hookwatch-monitor)";
const BINDINGS: &str =
    "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings?labelSelector=app.kubernetes.io/name%3Dhookwatch";
const NODES: &str = "/api/v1/nodes?labelSelector=node-role.kubernetes.io/control-plane";
const APISERVERS: &str =
    "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices?fieldSelector=metadata.name%3Dkubernetes";

/// Where the reader's key is looked for, if no pod mounts one.
const USUAL_SECRET: (&str, &str) = ("kube-system", "hookwatch-reader");

/// The pods that run as a ServiceAccount of the chart's ClusterRoleBindings, which only an administrator can make,
/// and those in `kube-system`. If the reader names a namespace, those in it alone.
async fn installed_pods(client: &kube::Client, named: Option<&str>) -> Result<Vec<Pod>> {
    let bindings: Vec<ClusterRoleBinding> =
        if named.is_none() { list(client, BINDINGS).await.unwrap_or_default() } else { Vec::new() };
    let subjects = bindings.into_iter().flat_map(|binding| binding.subjects.unwrap_or_default());
    let accounts = BTreeSet::from_iter(subjects.filter_map(|subject| Some((subject.namespace?, subject.name))));
    let trusted = named.unwrap_or(USUAL_SECRET.0);
    let namespaces = BTreeSet::from_iter(accounts.iter().map(|(namespace, _)| namespace.as_str()).chain([trusted]));
    let in_namespace = async |namespace: &str| {
        let mut pods = list::<Pod>(client, &format!("/api/v1/namespaces/{namespace}/{PODS}")).await?;
        let is_bound = |account: String| accounts.contains(&(namespace.to_owned(), account));
        pods.retain(|pod| {
            namespace == trusted
                || pod.spec.as_ref().and_then(|spec| spec.service_account_name.clone()).is_some_and(is_bound)
        });
        anyhow::Ok(pods)
    };
    let mut lists = futures_util::future::join_all(namespaces.into_iter().map(in_namespace)).await;
    if lists.iter().all(Result::is_err) {
        return lists.remove(0);
    }
    Ok(lists.into_iter().flatten().flatten().collect())
}

pub async fn agents(client: kube::Client, namespace: Option<&str>) -> Result<Vec<AgentAddress>> {
    let (pods, nodes, apiservers) = tokio::join!(
        installed_pods(&client, namespace),
        list::<Node>(&client, NODES),
        list::<EndpointSlice>(&client, APISERVERS)
    );
    if let (Err(why), Err(_), Err(_)) = (&pods, &nodes, &apiservers) {
        bail!("{why}");
    }
    let (mut found, mut monitors, mut keys) = (Vec::new(), Vec::new(), BTreeMap::new());
    let mut key_in = async |secret: (String, String)| {
        if !keys.contains_key(&secret) {
            keys.insert(secret.clone(), reader_key(&client, &secret.0, &secret.1).await);
        }
        keys[&secret].clone()
    };
    let usual_secret = || (namespace.unwrap_or(USUAL_SECRET.0).to_owned(), USUAL_SECRET.1.to_owned());
    for pod in pods.iter().flatten() {
        let Some(address) = of_pod(pod, &client) else { continue };
        let address = AgentAddress { key: key_in(secret_of(pod).unwrap_or_else(usual_secret)).await, ..address };
        let is_a_monitor = pod.metadata.labels.iter().flatten().any(|(_, value)| value == "hookwatch-monitor");
        if is_a_monitor {
            monitors.push(AgentAddress { node: Some("monitor".into()), ..address })
        } else {
            found.push(address)
        }
    }
    let (with_pods, is_a_guess) = (found.len(), found.is_empty() && !monitors.is_empty());
    let port = found.first().map_or(DEFAULT_PORT, |agent| agent.port);
    let mut taken = Vec::from_iter(found.iter().map(|agent| agent.host.clone()));
    for Node { metadata, status, .. } in nodes.unwrap_or_default() {
        let has_a_pod = found.iter().any(|agent| agent.node == metadata.name);
        let addresses = status.and_then(|status| status.addresses).unwrap_or_default();
        let internal = addresses
            .iter()
            .find(|own| own.type_ == "InternalIP")
            .filter(|own| !has_a_pod && !taken.contains(&own.address));
        found.extend(
            internal.map(|own| AgentAddress { node: metadata.name, ..AgentAddress::new(own.address.clone(), port) }),
        );
        taken.extend(addresses.into_iter().map(|own| own.address));
    }
    let endpoints = apiservers.into_iter().flatten().flat_map(|slice| slice.endpoints.unwrap_or_default());
    let unlisted = endpoints.flat_map(|endpoint| endpoint.addresses).filter(|host| !taken.contains(host));
    found.extend(unlisted.map(|host| AgentAddress::new(host, port)));
    for address in &mut found[with_pods..] {
        // An agent on a host may have been given the key of the chart's monitor.
        let of_a_monitor = |why| monitors.iter().find_map(|monitor| monitor.key.clone().ok()).ok_or(why);
        (address.key, address.is_a_guess) = (key_in(usual_secret()).await.or_else(of_a_monitor), is_a_guess);
    }
    found.sort_by_key(|agent| (agent.node.is_none(), agent.node.clone(), agent.host.clone()));
    found.extend(monitors);
    ensure!(!found.is_empty(), "the API lists none. If hookwatch is not in kube-system, give --namespace");
    Ok(found)
}

fn of_pod(Pod { metadata, spec, status }: &Pod, client: &kube::Client) -> Option<AgentAddress> {
    let (spec, status) = spec.as_ref().zip(status.as_ref())?;
    let mut ports = spec.containers.iter().flat_map(|container| container.ports.iter().flatten());
    let port = ports.find_map(|port| port.container_port.try_into().ok()).unwrap_or(DEFAULT_PORT);
    let path =
        format!("/api/v1/namespaces/{}/pods/{}:{port}/proxy", metadata.namespace.as_ref()?, metadata.name.as_ref()?);
    Some(AgentAddress {
        node: spec.node_name.clone(),
        relay: Some(PodProxy { client: client.clone(), path }),
        ..AgentAddress::new(status.pod_ip.clone().or(status.host_ip.clone())?, port)
    })
}

/// The namespace and the name of the Secret that the chart has mounted in a pod.
fn secret_of(pod: &Pod) -> Option<(String, String)> {
    let volume = pod.spec.as_ref()?.volumes.iter().flatten().find(|volume| volume.name == "reader")?;
    pod.metadata.namespace.clone().zip(volume.secret.as_ref()?.secret_name.clone())
}

async fn reader_key(client: &kube::Client, namespace: &str, name: &str) -> Result<ReaderKey, String> {
    let secrets = kube::Api::<Secret>::namespaced(client.clone(), namespace);
    let which = format!("the Secret {namespace}/{name}");
    match tokio::time::timeout(TIMEOUT, secrets.get(name)).await {
        Ok(Ok(secret)) => {
            let key = secret.data.and_then(|data| ReaderKey::new(&data.get("key")?.0));
            key.ok_or(format!("{which} has no `key` of 16 bytes or more"))
        }
        Ok(Err(kube::Error::Api(status))) if status.code == 404 => Err(format!("{which} does not exist")),
        Ok(Err(kube::Error::Api(status))) if status.code == 403 => {
            Err(format!("these credentials may not get {which}"))
        }
        _ => Err(format!("the API did not give {which}")),
    }
}

async fn list<T: Clone + serde::de::DeserializeOwned>(client: &kube::Client, path: &str) -> Result<Vec<T>> {
    let request = client.request::<ObjectList<T>>(http::Request::get(path).body(Vec::new())?);
    match tokio::time::timeout(TIMEOUT, request).await {
        Ok(Ok(list)) => Ok(list.items),
        Ok(Err(kube::Error::Api(status))) if [401, 403].contains(&status.code) => {
            Err(anyhow!("these credentials may list neither pods, nodes nor EndpointSlices"))
        }
        _ => Err(anyhow!("the API does not answer")),
    }
}
