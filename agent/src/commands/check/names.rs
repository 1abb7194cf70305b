//! Checking names: the API's own on each name server, and those of `url` webhooks.

use std::{
    collections::BTreeSet,
    net::{IpAddr, ToSocketAddrs},
    time::Duration,
};

use super::dialling::side_by_side;
use crate::{
    diagnose::causes::configuration::{name_server_failed, name_unresolved},
    model::{Client, Cluster},
    observe::dns::{self, Answer, Resolver},
    report::checklist::{Checklist, Outcome, Severity, Step},
};

/// A fifth of what a leader has for a whole lease renewal.
const SLOW: Duration = Duration::from_secs(1);

/// `api_names` come from files, and their records may be the installer's to create.
pub fn check(api_names: &[String], cluster: &mut Cluster, no_dial: bool, list: &mut Checklist) {
    let urls = cluster
        .webhooks
        .iter()
        .filter(|webhook| matches!(webhook.client, Client::Url { .. }))
        .map(|webhook| webhook.client.host());
    let hosts = Vec::from_iter(
        urls.filter(|host| host.parse::<IpAddr>().is_err() && !cluster.hosts.contains_key(host))
            .collect::<BTreeSet<_>>(),
    );
    if no_dial {
        return api_names
            .iter()
            .chain(&hosts)
            .for_each(|name| list.note(name, Step::Dns, Outcome::Skipped, "--no-dial"));
    }
    api_names.iter().for_each(|name| check_api(name, Severity::Warning, list));
    let resolved = side_by_side(&hosts, |host| {
        (host.as_str(), 0).to_socket_addrs().into_iter().flatten().map(|address| address.ip()).collect()
    });
    cluster.hosts.extend(hosts.into_iter().zip(resolved));
}

/// `if_absent` is the severity of a name that no server knows.
pub fn check_api(name: &str, if_absent: Severity, list: &mut Checklist) {
    if dns::is_local(name) {
        return;
    }
    let resolver = Resolver::of_host();
    let answers = side_by_side(&resolver.servers, |server| resolver.ask(*server, name));
    if answers.iter().all(|answer| *answer == Answer::NoSuchName) {
        return list.find(name, Step::Dns, if_absent, name_unresolved(name));
    }
    for (server, answer) in resolver.servers.iter().zip(answers) {
        let (severity, outcome) = match answer {
            Answer::Found(took) if took < SLOW => {
                list.note(name, Step::Dns, Outcome::Passed, format!("{} in {} ms", server.ip(), took.as_millis()));
                continue;
            }
            Answer::Found(took) => (Severity::Error, format!("took {} ms", took.as_millis())),
            Answer::NoSuchName => (Severity::Warning, "does not know it".into()),
            Answer::Failed(how) => (Severity::Error, how),
        };
        list.find(name, Step::Dns, severity, name_server_failed(name, *server, &outcome));
    }
}
