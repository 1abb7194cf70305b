//! Reading the cluster for `check`: from the API or the agent's cache, and from the name servers.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::{Result, ensure};

use super::CheckArgs;
use crate::{
    model::{ApiContact, Cluster, Counters, Fallback, NameTest, Plan, Process, Provider, Severity, WebhookAddress},
    observe::{
        cluster::{self, Connector, Credentials, metrics},
        dns::{self, Resolver},
    },
};

pub struct ClusterReading {
    pub cluster: Cluster,
    pub api: ApiContact,
    pub names: Vec<NameTest>,
    pub counters: Option<Result<Counters, String>>,
    /// Set if the API has answered. The client's connection leads to the apiserver that gave the counters.
    pub client: Option<(Connector, kube::Client)>,
}

impl ClusterReading {
    fn without_api(cluster: Cluster, api: ApiContact, names: Vec<NameTest>) -> Self {
        Self { cluster, api, names, counters: None, client: None }
    }

    /// What this machine's name servers lack, the control plane's may have.
    pub fn forget_name_servers(&mut self) {
        self.cluster.hosts.retain(|_, addresses| !addresses.is_empty());
        self.names.retain(|_| self.client.is_none());
    }
}

pub async fn read(args: &CheckArgs, plan: &Plan, apiserver: Option<&Process>) -> Result<ClusterReading> {
    // Files describe a cluster to be, so ambient credentials are for some other one.
    let is_wanted = args.from.is_empty()
        || args.dialling.selection.api.kubeconfig.is_some()
        || args.dialling.context.context.is_some();
    let mut reading = match args.dialling.credentials().filter(|_| is_wanted) {
        Some(credentials) => from_api(args, &credentials).await?,
        None => {
            let api = if is_wanted { ApiContact::NoCredentials } else { ApiContact::NotWanted };
            ensure!(args.dialling.context.context.is_none(), "--context needs a kubeconfig, and none was found");
            ClusterReading::without_api(Cluster::default(), api, Vec::new())
        }
    };
    let profiles = apiserver.map(|process| &process.profile).into_iter().chain(&plan.apiservers);
    let own = profiles.flat_map(|profile| &profile.own_webhooks).map(|own| &own.webhook);
    let proxy = apiserver.and_then(|process| process.profile.proxy.as_ref()?.host_and_port()).map(|(host, _)| host);
    let urls = reading
        .cluster
        .webhooks
        .iter()
        .chain(&plan.webhooks)
        .chain(own)
        .filter(|webhook| matches!(webhook.server, WebhookAddress::Url { .. }));
    let is_unresolved = |host: &String| host.parse::<IpAddr>().is_err() && !reading.cluster.hosts.contains_key(host);
    let hosts: BTreeSet<_> = urls.map(|webhook| webhook.server.host()).chain(proxy).filter(is_unresolved).collect();
    let planned: BTreeSet<_> =
        plan.api_names.iter().filter(|name| reading.names.iter().all(|test| test.name != **name)).collect();
    if args.no_dial {
        let untested = |name: &String| NameTest { name: name.clone(), if_absent: Severity::Warning, answers: None };
        reading.names.extend(planned.into_iter().chain(&hosts).map(untested));
    } else {
        // Their records may be the installer's to create.
        reading.names.extend(planned.into_iter().filter_map(|name| test_name(name, Severity::Warning)));
        let resolved = futures_util::future::join_all(hosts.iter().map(|host| dns::resolve(host))).await;
        reading.cluster.hosts.extend(hosts.into_iter().zip(resolved.into_iter().map(Option::unwrap_or_default)));
    }
    Ok(reading)
}

fn test_name(name: &str, if_absent: Severity) -> Option<NameTest> {
    Some(NameTest { name: name.into(), if_absent, answers: Some(Resolver::of_host().ask_each(name)?) })
}

async fn from_api(args: &CheckArgs, credentials: &Credentials) -> Result<ClusterReading> {
    let server = credentials.config().await?.cluster_url;
    let address =
        server.authority().and_then(|authority| authority.as_str().rsplit('@').next()).unwrap_or_default().to_owned();
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    let remembered = || match args.dialling.state.cached_cluster().filter(|_| !args.all_contexts) {
        Some(cluster) => (cluster, Fallback::Cache),
        None => (Cluster::default(), Fallback::Nothing),
    };
    if args.no_dial {
        let (cluster, fallback) = remembered();
        return Ok(ClusterReading::without_api(cluster, ApiContact::NotDialled { address, fallback }, Vec::new()));
    }
    let (connector, name) = (credentials.connector().await?, host.to_owned());
    let client = connector.client();
    let tested = tokio::task::spawn_blocking(move || test_name(&name, Severity::Error));
    let (snapshot, counters, tested) =
        tokio::join!(cluster::snapshot(connector.client(), None), metrics::counters(&client), tested);
    let mut names = Vec::from_iter(tested?);
    let (mut cluster, forbidden) = match snapshot {
        Ok(snapshot) => snapshot,
        Err(error) => {
            let (cluster, fallback) = remembered();
            return Ok(ClusterReading::without_api(
                cluster,
                ApiContact::Unavailable { address, why: error.to_string(), fallback },
                names,
            ));
        }
    };
    ensure!(
        forbidden.iter().filter(|permission| permission.ends_with("webhookconfigurations")).count() < 2,
        "no webhook can be checked: these credentials may not {}. deploy/check-role.yaml has the ClusterRole",
        forbidden.join(", nor ")
    );
    cluster.provider = cluster.provider.or(Provider::recognise("", host));
    if cluster.webhooks.iter().any(|webhook| webhook.id.name.ends_with(".openshift.io")) {
        names.extend(
            host.strip_prefix("api.").and_then(|domain| test_name(&format!("api-int.{domain}"), Severity::Warning)),
        );
    }
    Ok(ClusterReading {
        cluster,
        api: ApiContact::Read { address, forbidden },
        names,
        counters: Some(counters.map_err(|why| why.to_string())),
        client: Some((connector, client)),
    })
}

/// A misspelt node holds no pod, and so would seem safe to drain.
pub async fn refuse_unknown_nodes(client: &kube::Client, nodes: &[String]) -> Result<()> {
    for node in nodes {
        let query = form_urlencoded::Serializer::new(String::new())
            .append_pair("fieldSelector", &format!("metadata.name={node}"))
            .finish();
        let listed = client
            .request::<serde_json::Value>(http::Request::get(format!("/api/v1/nodes?{query}")).body(Vec::new())?)
            .await;
        let is_absent = listed.is_ok_and(|list| list["items"].as_array().is_some_and(Vec::is_empty));
        ensure!(!is_absent, "--drain {node}: this cluster has no node of that name");
    }
    Ok(())
}
