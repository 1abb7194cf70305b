//! What `trace` is asked to follow.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, bail, ensure};

use crate::model::{CacheFreshness, Cluster, ServiceName, TraceTarget, Trust, Webhook, WebhookAddress, listed};

const HTTPS: u16 = 443;

#[derive(Clone, Debug, PartialEq)]
pub enum NamedTarget {
    Address(SocketAddr),
    Service(ServiceName, Option<u16>),
    Webhook(String),
}

impl NamedTarget {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let bare = text.trim_matches(['[', ']']).parse::<IpAddr>().map(|ip| SocketAddr::new(ip, HTTPS));
        if let Ok(address) = text.parse().or(bare) {
            return Ok(Self::Address(SocketAddr::new(address.ip().to_canonical(), address.port())));
        }
        let is_name =
            |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
        let (name, port) = text.split_once(':').map_or((text, None), |(name, port)| (name, Some(port.parse())));
        match (name.split_once('/'), port.transpose()) {
            (Some((namespace, name)), Ok(port)) if is_name(namespace) && is_name(name) => {
                Ok(Self::Service(ServiceName::new(namespace, name), port))
            }
            (None, Ok(None)) if is_name(name) => Ok(Self::Webhook(name.into())),
            _ => Err("write it like guard.example.com, default/guard:443 or 10.96.7.20:443"),
        }
    }

    pub fn service(&self) -> Option<&ServiceName> {
        if let Self::Service(name, _) = self { Some(name) } else { None }
    }

    pub fn find_in(&self, cluster: &Cluster, names: CacheFreshness) -> Result<TraceTarget> {
        let is_meant = |webhook: &&Webhook| match self {
            Self::Address(_) => false,
            Self::Service(name, port) => {
                webhook.server.service() == Some(name) && port.is_none_or(|port| port == webhook.server.port())
            }
            Self::Webhook(name) => webhook.id.name == *name,
        };
        if let Some(webhook) = cluster.webhooks.iter().find(is_meant) {
            return Ok(TraceTarget::Named(webhook.server.clone(), webhook.trust.clone()));
        }
        match self {
            Self::Address(address) => Ok(TraceTarget::Address(*address)),
            _ if names == CacheFreshness::None => {
                bail!("no webhooks or Services are known here: give --kubeconfig, or an address")
            }
            Self::Service(name, port) => {
                ensure!(
                    cluster.services.contains_key(name),
                    "the Service {name} is not known: give a --kubeconfig that may read it"
                );
                let ports = cluster.services[name].iter().flat_map(|service| service.ports.keys().copied());
                let port = port.or(ports.min_by_key(|port| *port != HTTPS)).unwrap_or(HTTPS);
                Ok(TraceTarget::Named(WebhookAddress::Service { name: name.clone(), port }, Trust::Anyone))
            }
            Self::Webhook(name) => {
                let all = || cluster.webhooks.iter().map(|webhook| &webhook.id.name);
                let alike = Vec::from_iter(all().filter(|own| own.contains(name)).take(8));
                let (which, shown) =
                    if alike.is_empty() { ("the first", all().take(8).collect()) } else { ("those like it", alike) };
                bail!("no webhook is named {name}; {which} are: {}", listed(&shown))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_target_is_read() {
        let address = |text: &str| Ok(NamedTarget::Address(text.parse().unwrap()));
        assert_eq!(NamedTarget::parse("10.0.0.1"), address("10.0.0.1:443"));
        assert_eq!(NamedTarget::parse("fd00::1"), address("[fd00::1]:443"));
        assert_eq!(NamedTarget::parse("[::ffff:10.0.0.1]:8"), address("10.0.0.1:8"));
        assert_eq!(NamedTarget::parse("a/b:9"), Ok(NamedTarget::Service(ServiceName::new("a", "b"), Some(9))));
        assert_eq!(NamedTarget::parse("v1.example.com"), Ok(NamedTarget::Webhook("v1.example.com".into())));
        for wrong in ["", "a/", "a/b/c", "a/b:x", "a:1", "https://a/b", "10.0.0.1:99999"] {
            assert!(NamedTarget::parse(wrong).is_err(), "{wrong}");
        }
    }
}
