//! The webhooks that an apiserver's own files configure: for authentication, authorization and audit, and
//! in static admission manifests. Of a kubeconfig, only the server and its authority are kept.

use std::path::Path;

use base64::{Engine, prelude::BASE64_STANDARD};
use strum::VariantArray;

use super::{Flags, Surroundings};
use crate::{
    model::{DefinedIn, FailurePolicy, OwnWebhook, Plan, Trust, Webhook, WebhookAddress, WebhookKind, WebhookName},
    observe::files::yaml::{self, Node},
};

const MOST_WEBHOOKS: usize = 64;

pub fn read(flags: &Flags, host: &Surroundings) -> Vec<OwnWebhook> {
    let flagged = WebhookKind::VARIANTS.iter().filter_map(|&kind| {
        let DefinedIn::File { flag } = kind.traits().defined_in else { return None };
        let mut id = WebhookName::new(kind.to_string(), kind);
        if kind == WebhookKind::Audit {
            let is_strict = flags.get("audit-webhook-mode") == Some("blocking-strict");
            id.failure_policy = Some(if is_strict { FailurePolicy::Fail } else { FailurePolicy::Ignore });
        }
        of_kubeconfig(id, flags.get(flag)?, host)
    });
    flagged.chain(authorizers(flags, host)).chain(static_manifests(flags, host)).take(MOST_WEBHOOKS).collect()
}

fn document(path: &str, host: &Surroundings) -> Option<Node> {
    yaml::parse(&(host.files)(path)?).ok()?.into_iter().next()
}

fn text<'a>(node: &'a Node, path: &[&str]) -> Option<&'a str> {
    node.find(path)?.text().filter(|text| !text.is_empty())
}

fn items<'a>(node: &'a Node, key: &str) -> &'a [Node] {
    node.find(&[key]).map(Node::items).unwrap_or_default()
}

/// A path in a file is relative to that file's folder.
fn beside(file: &str, path: &str) -> String {
    Path::new(file).with_file_name("").join(path).to_string_lossy().into()
}

/// Those of `--authorization-config`.
fn authorizers(flags: &Flags, host: &Surroundings) -> Vec<OwnWebhook> {
    let config = flags.get("authorization-config").and_then(|path| document(path, host));
    let of_authorizer = |authorizer: &Node| {
        let timeout = text(authorizer, &["webhook", "timeout"]).and_then(|text| humantime::parse_duration(text).ok());
        let id = WebhookName {
            configuration: text(authorizer, &["name"]).map(|name| name.chars().take(253).collect()),
            failure_policy: (text(authorizer, &["webhook", "failurePolicy"]) == Some("Deny"))
                .then_some(FailurePolicy::Fail),
            timeout_seconds: timeout
                .filter(|timeout| timeout.subsec_nanos() == 0)
                .map(|it| it.as_secs().clamp(1, 30) as u32),
            ..WebhookName::new(WebhookKind::Authorization.to_string(), WebhookKind::Authorization)
        };
        of_kubeconfig(id, text(authorizer, &["webhook", "connectionInfo", "kubeConfigFile"])?, host)
    };
    config
        .iter()
        .flat_map(|config| items(config, "authorizers"))
        .take(MOST_WEBHOOKS)
        .filter_map(of_authorizer)
        .collect()
}

fn of_kubeconfig(id: WebhookName, path: &str, host: &Surroundings) -> Option<OwnWebhook> {
    let kubeconfig = document(path, host)?;
    // Each list holds entries such as `{name: a, cluster: {…}}`. With no name to go by, the first counts.
    let entry = |list, key, name: Option<&str>| {
        let entries = items(&kubeconfig, list);
        entries.iter().find(|entry| text(entry, &["name"]) == name).or(entries.first())?.find(&[key])
    };
    let context = entry("contexts", "context", text(&kubeconfig, &["current-context"]));
    let cluster = entry("clusters", "cluster", context.and_then(|context| text(context, &["cluster"])))?;
    let user = entry("users", "user", context.and_then(|context| text(context, &["user"])));

    let url: http::Uri = text(cluster, &["server"])?.parse().ok()?;
    let is_plain = url.scheme_str() == Some("http");
    let port = url.port_u16().unwrap_or(if is_plain { 80 } else { 443 });
    let server = WebhookAddress::Url { host: url.host()?.trim_matches(['[', ']']).to_lowercase(), port };
    let trust = if is_plain { Trust::NoTls } else { trust(cluster, path, host) };
    let has_client_certificate = user.is_some_and(|user| {
        ["client-certificate", "client-certificate-data", "exec"].iter().any(|key| user.find(&[key]).is_some())
    });
    let authorities = crate::observe::certificate_dates::of_authorities(&trust);
    Some(OwnWebhook {
        webhook: Webhook { authorities, ..Webhook::new(id, server, trust) },
        has_client_certificate,
        addresses: None,
    })
}

fn trust(cluster: &Node, kubeconfig: &str, host: &Surroundings) -> Trust {
    // A certificate that is checked against another name cannot be judged by the host's.
    if text(cluster, &["insecure-skip-tls-verify"]) == Some("true") || text(cluster, &["tls-server-name"]).is_some() {
        return Trust::Anyone;
    }
    match (text(cluster, &["certificate-authority-data"]), text(cluster, &["certificate-authority"])) {
        (Some(bundle), _) => Trust::Bundle(bundle.into()),
        (None, Some(path)) => (host.files)(&beside(kubeconfig, path))
            .map_or(Trust::Anyone, |pem| Trust::Bundle(BASE64_STANDARD.encode(pem).into())),
        (None, None) => Trust::System,
    }
}

/// From Kubernetes 1.36, each admission plugin may load a folder of webhook configurations.
fn static_manifests(flags: &Flags, host: &Surroundings) -> Vec<OwnWebhook> {
    let Some(path) = flags.get("admission-control-config-file") else { return Vec::new() };
    let (config, mut plan) = (document(path, host), Plan::default());
    for plugin in config.iter().flat_map(|config| items(config, "plugins")).take(MOST_WEBHOOKS) {
        let own_file = text(plugin, &["path"]).and_then(|own| document(&beside(path, own), host));
        let settings = plugin.find(&["configuration"]).or(own_file.as_ref());
        let Some(folder) = settings.and_then(|settings| text(settings, &["staticManifestsDir"])) else { continue };
        let mut names = (host.folders)(folder);
        names.retain(|name| [".yaml", ".yml", ".json"].iter().any(|ending| name.ends_with(ending)));
        names.sort();
        for bytes in names.iter().take(MOST_WEBHOOKS).filter_map(|name| (host.files)(&format!("{folder}/{name}"))) {
            // The apiserver does not load a file that is damaged either.
            let _ = yaml::parse(&bytes).and_then(|documents| plan.add_webhooks(&documents));
        }
    }
    plan.webhooks
        .into_iter()
        .map(|webhook| OwnWebhook { webhook, has_client_certificate: false, addresses: None })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const KUBECONFIG: &str = "
current-context: b
contexts: [{name: a, context: {cluster: a}}, {name: b, context: {cluster: b, user: b}}]
clusters:
- {name: a, cluster: {server: 'https://unused'}}
- {name: b, cluster: {server: 'https://Authz.example:8443/TOP-SECRET', certificate-authority: ca.pem}}
users: [{name: b, user: {token: TOP-SECRET, client-certificate: c.pem}}]";

    fn webhooks(arguments: &str) -> Vec<OwnWebhook> {
        let files = |path: &str| {
            Some(Vec::from(match path {
                "/etc/k/config" => KUBECONFIG,
                "/etc/k/ca.pem" => "ca",
                "/plain" => "clusters: [{cluster: {server: 'http://[::1]/audit'}}]",
                "/authorizers" => {
                    "authorizers: [{type: RBAC}, {name: opa, webhook: {timeout: 3s, failurePolicy: Deny, connectionInfo: {kubeConfigFile: /etc/k/config}}}]"
                }
                "/admission" => {
                    "plugins: [{name: ValidatingAdmissionWebhook, configuration: {staticManifestsDir: /static}}]"
                }
                "/static/a.yaml" => {
                    "{kind: ValidatingWebhookConfiguration, metadata: {name: a.static.k8s.io}, webhooks: [{name: a.b.c, clientConfig: {url: 'https://a:9/TOP-SECRET'}}]}"
                }
                _ => return None,
            }))
        };
        let folders = |_: &str| vec!["a.yaml".into(), "a.yaml.bak".into()];
        let host = Surroundings { folders: &folders, ..Surroundings::of_files(&files) };
        let found = read(&Flags::parse(&Vec::from_iter(arguments.split(' '))), &host);
        assert!(!format!("{found:?}").contains("SECRET"));
        found
    }

    #[test]
    fn a_kubeconfig_gives_the_server_of_its_current_context() {
        let [own] = &webhooks("--authorization-config=/authorizers")[..] else { panic!() };
        let Webhook { id, server, trust, .. } = &own.webhook;
        assert_eq!((server.name(), trust), ("authz.example:8443".into(), &Trust::Bundle("Y2E=".into())));
        assert_eq!(
            (id.configuration.as_deref(), id.failure_policy, id.timeout_seconds),
            (Some("opa"), Some(FailurePolicy::Fail), Some(3))
        );
        assert!(own.has_client_certificate);
    }

    #[test]
    fn only_a_strict_audit_webhook_fails_requests() {
        for (mode, words) in [("batch", "lost"), ("blocking", "lost"), ("blocking-strict", "requests fail")] {
            let webhook =
                webhooks(&format!("--audit-webhook-config-file=/plain --audit-webhook-mode={mode}")).remove(0).webhook;
            assert_eq!((webhook.server.name(), &webhook.trust), ("[::1]:80".into(), &Trust::NoTls));
            assert!(webhook.id.effect_of_failure().contains(words), "{mode}");
        }
    }

    #[test]
    fn static_manifests_are_read_from_their_folder() {
        let [own] = &webhooks("--admission-control-config-file=/admission")[..] else { panic!() };
        assert_eq!((own.webhook.id.name.as_str(), own.webhook.server.name()), ("a.b.c", "a:9".into()));
    }
}
