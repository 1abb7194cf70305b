//! Finding every master's agent. A master with none must show too, so three lists are joined: the
//! agents' pods, the control-plane nodes, and the apiservers' own addresses.

use std::{net::IpAddr, time::Duration};

use anyhow::{Result, anyhow, bail, ensure};
use serde::Deserialize;

use crate::observe::agents::{AgentAddress, DEFAULT_PORT, PodProxy};

const TIMEOUT: Duration = Duration::from_secs(5);
const PODS: &str = "/api/v1/pods?labelSelector=app.kubernetes.io/name%3Dhookwatch";
const NODES: &str = "/api/v1/nodes?labelSelector=node-role.kubernetes.io/control-plane";
const APISERVERS: &str =
    "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices?labelSelector=kubernetes.io/service-name%3Dkubernetes";

/// The few fields of a pod, a node or an EndpointSlice that say where a master is.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Listed {
    metadata: kube::api::ObjectMeta,
    spec: ListedSpec,
    status: ListedStatus,
    endpoints: Option<Vec<ApiserverEndpoint>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ListedSpec {
    node_name: Option<String>,
    containers: Vec<AgentContainer>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AgentContainer {
    ports: Vec<AgentPort>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct AgentPort {
    container_port: u16,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ListedStatus {
    #[serde(rename = "hostIP")]
    host_ip: Option<IpAddr>,
    #[serde(rename = "podIP")]
    pod_ip: Option<IpAddr>,
    addresses: Vec<NodeAddress>,
}

#[derive(Deserialize)]
struct NodeAddress {
    #[serde(rename = "type")]
    kind: String,
    address: String,
}

#[derive(Deserialize)]
struct ApiserverEndpoint {
    addresses: Vec<IpAddr>,
}

pub async fn agents(client: kube::Client) -> Result<Vec<AgentAddress>> {
    let (pods, nodes, apiservers) = tokio::join!(list(&client, PODS), list(&client, NODES), list(&client, APISERVERS));
    if let (Err(why), Err(_), Err(_)) = (&pods, &nodes, &apiservers) {
        bail!("{why}");
    }
    let [pods, nodes, apiservers] = [pods, nodes, apiservers].map(Result::unwrap_or_default);
    let mut found = Vec::from_iter(pods.iter().filter_map(|pod| of_pod(pod, &client)));
    let port = found.first().map_or(DEFAULT_PORT, |agent| agent.port);
    let mut taken = Vec::from_iter(found.iter().map(|agent| agent.host.clone()));
    for Listed { metadata, status, .. } in nodes {
        let has_a_pod = found.iter().any(|agent| agent.node == metadata.name);
        let internal = status
            .addresses
            .iter()
            .find(|own| own.kind == "InternalIP")
            .filter(|own| !has_a_pod && !taken.contains(&own.address));
        found.extend(internal.map(|own| AgentAddress {
            host: own.address.clone(),
            port,
            node: metadata.name,
            relay: None,
        }));
        taken.extend(status.addresses.into_iter().map(|own| own.address));
    }
    let addresses = apiservers
        .into_iter()
        .flat_map(|slice| slice.endpoints.unwrap_or_default())
        .flat_map(|endpoint| endpoint.addresses);
    let unlisted = addresses.map(|ip| ip.to_string()).filter(|host| !taken.contains(host));
    found.extend(unlisted.map(|host| AgentAddress { host, port, node: None, relay: None }));
    ensure!(!found.is_empty(), "the API lists none");
    found.sort_by_key(|agent| (agent.node.is_none(), agent.node.clone(), agent.host.clone()));
    Ok(found)
}

fn of_pod(Listed { metadata, spec, status, .. }: &Listed, client: &kube::Client) -> Option<AgentAddress> {
    let port = spec
        .containers
        .iter()
        .flat_map(|container| &container.ports)
        .next()
        .map_or(DEFAULT_PORT, |port| port.container_port);
    let path =
        format!("/api/v1/namespaces/{}/pods/{}:{port}/proxy", metadata.namespace.as_ref()?, metadata.name.as_ref()?);
    Some(AgentAddress {
        host: status.pod_ip.or(status.host_ip)?.to_string(),
        port,
        node: spec.node_name.clone(),
        relay: Some(PodProxy { client: client.clone(), path }),
    })
}

async fn list(client: &kube::Client, path: &str) -> Result<Vec<Listed>> {
    #[derive(Deserialize)]
    struct Items {
        items: Option<Vec<Listed>>,
    }

    match tokio::time::timeout(TIMEOUT, client.request::<Items>(http::Request::get(path).body(Vec::new())?)).await {
        Ok(Ok(list)) => Ok(list.items.unwrap_or_default()),
        Ok(Err(kube::Error::Api(status))) if [401, 403].contains(&status.code) => {
            Err(anyhow!("these credentials may list neither pods, nodes nor EndpointSlices"))
        }
        _ => Err(anyhow!("the API does not answer")),
    }
}
