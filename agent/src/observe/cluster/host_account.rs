//! The ServiceAccount of the agents that run outside the cluster, and the kubeconfig that holds its token.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use base64::{Engine, prelude::BASE64_STANDARD};
use kube::config::Kubeconfig;
use serde_json::{Value, json};

use crate::model::{ClusterFlags, WallTime};

/// Where `hookwatch credentials` writes, and where the agent looks.
pub const AGENTS_KUBECONFIG: &str = "/etc/hookwatch/kubeconfig";
pub const ACCOUNT: &str = "hookwatch-host";
const ACCOUNTS: &str = "/api/v1/namespaces/kube-system/serviceaccounts";
const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";
/// A token that ran out would leave the agent without names. The apiserver may grant less.
const TOKEN_SECONDS: u64 = 10 * 365 * 24 * 3600;
/// The kubeconfig's extension that marks it as made here.
const EXTENSION: &str = "hookwatch";

pub struct Token {
    secret: String,
    pub expires: WallTime,
}

/// The administrator's credentials on a control-plane host.
pub fn administrators_kubeconfig() -> Option<&'static Path> {
    let usual = [
        "/etc/kubernetes/admin.conf",
        "/etc/rancher/k3s/k3s.yaml",
        "/etc/rancher/rke2/rke2.yaml",
        "/var/lib/k0s/pki/admin.conf",
        "/var/snap/microk8s/current/credentials/client.config",
    ];
    usual.into_iter().map(Path::new).find(|path| path.is_file())
}

/// An agent on a host may read what the chart's agent may.
fn rules() -> Result<Value> {
    let manifest: Vec<Value> = serde_saphyr::from_multiple(include_str!("../../../../deploy/hookwatch.yaml"))?;
    let role = manifest.into_iter().find(|object| object["kind"] == "ClusterRole");
    Ok(role.context("the manifest has no ClusterRole")?["rules"].take())
}

/// Makes the account and its role, or brings them up to date, and asks for a new token.
pub async fn create(client: &kube::Client) -> Result<Token> {
    let (rbac, metadata) = ("rbac.authorization.k8s.io/v1", json!({"name": ACCOUNT}));
    let binding = json!({
        "apiVersion": rbac, "kind": "ClusterRoleBinding", "metadata": metadata,
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": ACCOUNT},
        "subjects": [{"kind": "ServiceAccount", "name": ACCOUNT, "namespace": "kube-system"}],
    });
    let objects = [
        (ACCOUNTS.into(), json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})),
        (
            format!("{RBAC}/clusterroles"),
            json!({"apiVersion": rbac, "kind": "ClusterRole", "metadata": metadata, "rules": rules()?}),
        ),
        (format!("{RBAC}/clusterrolebindings"), binding),
    ];
    for (collection, object) in objects {
        let request = http::Request::patch(format!("{collection}/{ACCOUNT}?fieldManager=hookwatch&force=true"));
        let applied = send(client, request.header("content-type", "application/apply-patch+yaml"), &object).await;
        applied
            .with_context(|| format!("cannot make the {} {ACCOUNT}", object["kind"].as_str().unwrap_or_default()))?;
    }
    let request = http::Request::post(format!("{ACCOUNTS}/{ACCOUNT}/token")).header("content-type", "application/json");
    let granted = send(client, request, &json!({"spec": {"expirationSeconds": TOKEN_SECONDS}})).await;
    let status = granted.with_context(|| format!("cannot get a token for {ACCOUNT}"))?["status"].take();
    let text = |member: &str| status[member].as_str().map(String::from).context("the API gave no token");
    Ok(Token { secret: text("token")?, expires: text("expirationTimestamp")?.try_into()? })
}

async fn send(client: &kube::Client, request: http::request::Builder, body: &Value) -> Result<Value> {
    client.request(request.body(body.to_string().into())?).await.map_err(|error| match error {
        kube::Error::Api(status) => anyhow!("{}", status.message),
        _ => anyhow!("the API does not answer"),
    })
}

/// `administrators_flags` are kept for the commands that the agent prints, since its own token may change nothing.
pub fn kubeconfig(api: &kube::Config, token: &Token, administrators_flags: &ClusterFlags) -> String {
    let authorities =
        api.root_cert.as_ref().map(|all| BASE64_STANDARD.encode(crate::observe::certificate_dates::pem(all)));
    let cluster = json!({
        "server": api.cluster_url.to_string(), "certificate-authority-data": authorities,
        "tls-server-name": api.tls_server_name, "insecure-skip-tls-verify": api.accept_invalid_certs,
    });
    let kubeconfig = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": ACCOUNT,
        "clusters": [{"name": ACCOUNT, "cluster": cluster}],
        "users": [{"name": ACCOUNT, "user": {"token": token.secret}}],
        "contexts": [{"name": ACCOUNT, "context": {"cluster": ACCOUNT, "user": ACCOUNT}}],
        "extensions": [{"name": EXTENSION, "extension": {"clusterFlags": administrators_flags}}],
    });
    format!("{kubeconfig:#}\n")
}

/// `None` unless the kubeconfig was made by [`kubeconfig`].
pub fn administrators_flags(kubeconfig: &Kubeconfig) -> Option<ClusterFlags> {
    let own = kubeconfig.extensions.iter().flatten().find(|extension| extension.name == EXTENSION)?;
    serde_json::from_value(own.extension["clusterFlags"].clone()).ok()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_role_only_reads_and_reads_no_secret() {
        let rules = super::rules().unwrap();
        let verbs = Vec::from_iter(rules.as_array().unwrap().iter().flat_map(|rule| rule["verbs"].as_array().unwrap()));
        assert!(
            !verbs.is_empty() && verbs.iter().all(|verb| ["get", "list", "watch"].contains(&verb.as_str().unwrap()))
        );
        assert!(["secrets", "configmaps", "proxy", "*"].iter().all(|word| !rules.to_string().contains(word)));
    }
}
