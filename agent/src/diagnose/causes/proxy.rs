//! Whether the apiserver's `HTTPS_PROXY` catches webhook calls, by Go's rules for `NO_PROXY`.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Definition, Rule, Verdict};
use crate::{
    diagnose::targets::{Directory, Target},
    model::{Cause, Diagnosis, Evidence, Hop, Profile, Proxy, Subject, WebhookAddress, WebhookKind},
};

pub const PROXY_INTERCEPTS: Definition = Definition {
    hop: Some(Hop::Apiserver),
    rule: Rule::Risk,
    meaning: "The apiserver has `HTTPS_PROXY` set, and `NO_PROXY` does not exempt the webhook, so the call goes to the proxy, which \
              seldom reaches Services. kubeadm copies the proxy variables of whoever ran it. Up to Kubernetes 1.36 the name \
              `NAME.NAMESPACE.svc` decides: `.svc` exempts it, and neither a CIDR nor `.svc.cluster.local` does. From 1.37 the \
              address that is dialled decides, as it always has for aggregated APIs.",
    confirm: "Look for the variables in the apiserver's manifest or unit.",
    fix: "Add `.svc`, the service range and the pod range to the apiserver's `NO_PROXY`, and restart it.",
};

pub fn risks(profile: &Profile, minor_version: Option<u32>, directory: &Directory) -> Vec<Diagnosis> {
    let Some(proxy) = &profile.proxy else { return Vec::new() };
    if directory.targets.is_empty() {
        // With no webhook known, ask about a name and an address that any might have.
        let name = !exempt(&proxy.no_proxy, "name.namespace.svc", 443);
        let address = profile
            .service_ranges
            .first()
            .is_some_and(|range| !exempt(&proxy.no_proxy, &range.addr().to_string(), 443));
        let caught = if goes_by_address(profile, minor_version) { address } else { name };
        return caught
            .then(|| risk(proxy, "webhooks behind Services", &exemptions(profile)).about(Subject::default()))
            .into_iter()
            .collect();
    }
    let caught = directory.targets.iter().filter_map(|target| {
        // Only the proxy can reach a host that has no address here.
        let (host, _) = asked_for(profile, minor_version, target)
            .filter(|_| target.server.service().is_some() || !target.resolved.is_empty())?;
        let exemptions = if target.server.service().is_some() { exemptions(profile) } else { host.clone() };
        Some(risk(proxy, &host, &exemptions).about(target.subject()))
    });
    caught.collect()
}

/// Whether a Service's address is in the request's URL, in place of its name.
fn goes_by_address(profile: &Profile, minor_version: Option<u32>) -> bool {
    profile.resolves_per_request.or(minor_version.map(|minor| minor >= 37)) == Some(true)
}

/// The host and port that the proxy is asked for, if a target's calls go to it.
pub fn asked_for(profile: &Profile, minor_version: Option<u32>, target: &Target) -> Option<(String, u16)> {
    let proxy = profile.proxy.as_ref()?;
    // The aggregator has always put the address in its URLs.
    let is_aggregated = target.webhooks.iter().all(|webhook| webhook.kind == WebhookKind::Aggregated);
    let (host, port) = match (&target.server, target.dialled(profile).first()) {
        (WebhookAddress::Service { .. }, Some(address)) if goes_by_address(profile, minor_version) || is_aggregated => {
            (address.ip().to_string(), address.port())
        }
        _ if is_aggregated => return None,
        (server, _) => (server.host(), server.port()),
    };
    (!exempt(&proxy.no_proxy, &host, port)).then_some((host, port))
}

/// Whether a `url` webhook's calls go to the proxy.
pub fn carries_url(profile: &Profile, server: &WebhookAddress) -> bool {
    server.service().is_none()
        && profile.proxy.as_ref().is_some_and(|proxy| !exempt(&proxy.no_proxy, &server.host(), server.port()))
}

pub fn exemptions(profile: &Profile) -> String {
    let ranges = profile.service_ranges.iter().map(ToString::to_string);
    let list = [".svc".to_owned()].into_iter().chain(ranges).collect::<Vec<_>>().join(",");
    if profile.dials_pods { list + " and the pod range" } else { list }
}

fn risk(proxy: &Proxy, what: &str, exemptions: &str) -> Verdict {
    let summary = format!(
        "The apiserver sends calls for {what} to its HTTPS_PROXY, {}, where they cannot be followed",
        proxy.address
    );
    Verdict::new(Cause::ProxyIntercepts, summary, format!("Add {exemptions} to the apiserver's NO_PROXY"))
}

/// For a call that did not get past the proxy. `status` is that of its answer to the CONNECT.
pub fn call_failed(profile: &Profile, server: Option<&WebhookAddress>, who: &str, status: Option<u16>) -> Verdict {
    let address = profile.proxy.as_ref().map_or("whose address cannot be read", |proxy| &proxy.address);
    let url_host = server.filter(|server| server.service().is_none()).map(WebhookAddress::host);
    let what = status
        .map_or("does not connect to it".into(), |status| format!("refuses the CONNECT with HTTP status {status}"));
    let summary = format!("The apiserver sends calls for {who} to its HTTPS_PROXY, {address}, which {what}");
    let fix = format!("Add {} to the apiserver's NO_PROXY", url_host.unwrap_or_else(|| exemptions(profile)));
    Verdict::new(Cause::ProxyIntercepts, summary, fix).with(status.map(|status| Evidence::HttpStatus { status }))
}

/// For a request that has been sent through the proxy, on a connection that `is_new` or pooled.
pub fn unanswered(who: &str, is_new: bool) -> Verdict {
    if is_new {
        let summary = format!(
            "{who} has just completed a TLS handshake through the HTTPS_PROXY, and has not answered the request"
        );
        return Verdict::new(Cause::SlowResponse, summary, super::webhook::LOOK_AT_THE_WEBHOOK);
    }
    let summary =
        format!("The call to {who} has no answer behind the HTTPS_PROXY: either the webhook is slow, or the proxy is");
    Verdict::new(Cause::Unknown, summary, "Run `hookwatch check` on this host, which connects through the proxy afresh")
}

/// Whether Go would go straight to `host`.
pub fn exempt(no_proxy: &str, host: &str, port: u16) -> bool {
    let host = host.to_lowercase();
    let ip = host.parse::<IpAddr>().ok().map(|ip| ip.to_canonical());
    if host == "localhost" || ip.is_some_and(|ip| ip.is_loopback()) {
        return true;
    }
    no_proxy.to_lowercase().split(',').map(str::trim).any(|entry| {
        if entry == "*" {
            return true;
        }
        if let Ok(range) = entry.parse::<IpNet>() {
            return ip.is_some_and(|ip| range.contains(&ip));
        }
        let (pattern, only_port) = split_port(entry);
        let same_host = match (pattern.parse::<IpAddr>(), pattern.strip_prefix("*.").or(pattern.strip_prefix('.'))) {
            (Ok(listed), _) => ip == Some(listed.to_canonical()),
            _ if ip.is_some() || pattern.is_empty() => false,
            (_, Some(domain)) => host.ends_with(&format!(".{domain}")),
            (_, None) => host == pattern || host.ends_with(&format!(".{pattern}")),
        };
        same_host && (only_port.is_empty() || only_port == port.to_string())
    })
}

/// A bare IPv6 address has no port, and brackets count only before one.
fn split_port(entry: &str) -> (&str, &str) {
    if let Some(parts) = entry.strip_prefix('[').and_then(|rest| rest.split_once("]:")) {
        return parts;
    }
    entry.split_once(':').filter(|(_, port)| !port.contains(':')).unwrap_or((entry, ""))
}

#[cfg(test)]
mod tests {
    use super::exempt;

    #[test]
    fn no_proxy_follows_go() {
        let name = "guard.default.svc";
        for (no_proxy, host, expected) in [
            ("", name, false),
            (".svc", name, true),
            ("svc", name, true),
            ("*.svc", name, true),
            ("a, .SVC ,b", name, true),
            ("*", name, true),
            (".svc:443", name, true),
            (".svc:8443", name, false),
            (".svc.cluster.local", name, false),
            ("10.96.0.0/16", name, false),
            ("ault.svc", name, false),
            (".guard.default.svc", name, false),
            ("10.96.0.0/16", "10.96.7.20", true),
            ("10.96.7.20:443", "10.96.7.20", true),
            ("fd00:96::20", "fd00:96::20", true),
            ("[fd00:96::20]:443", "fd00:96::20", true),
            ("[fd00:96::20]:80", "fd00:96::20", false),
            (".svc", "10.96.7.20", false),
            ("", "localhost", true),
            ("", "::1", true),
        ] {
            assert_eq!(exempt(no_proxy, host, 443), expected, "{no_proxy:?} for {host}");
        }
    }
}
