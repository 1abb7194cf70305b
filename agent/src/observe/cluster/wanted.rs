//! All that is to be read from the API, given what is known of the cluster so far.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use strum::VariantArray;

use super::{
    groups::{Collection, Member},
    sources::Source,
};
use crate::model::{Cluster, DefinedIn, Labels, LockResource, Rule, Service, ServiceName, WebhookAddress, WebhookKind};

#[derive(Default)]
pub struct Wanted {
    /// All but those of the collections.
    pub sources: BTreeSet<Source>,
    pub members: BTreeMap<Collection, BTreeSet<Member>>,
}

impl Wanted {
    pub fn of(cluster: &Cluster, also: Option<&ServiceName>) -> Self {
        let kinds =
            WebhookKind::VARIANTS.iter().filter(|kind| matches!(kind.traits().defined_in, DefinedIn::Objects { .. }));
        let sources = kinds.copied().map(Source::Webhooks).chain([Source::Version, Source::Ranges]).collect();
        let mut wanted = Self { sources, ..Self::default() };

        let services =
            BTreeSet::from_iter(cluster.webhooks.iter().filter_map(|webhook| webhook.server.service()).chain(also));
        for name in services {
            wanted.add_service(name, cluster.services.get(name).and_then(Option::as_ref));
        }
        for webhook in &cluster.webhooks {
            if let WebhookAddress::Url { host, .. } = &webhook.server {
                wanted.add_host(host);
            }
            let rules = &webhook.scope.rules;
            if rules.iter().any(Rule::covers_new_pods) {
                let own = webhook.server.service().map(|service| service.parts().0);
                wanted
                    .sources
                    .extend(own.into_iter().chain(["kube-system"]).map(|name| Source::Namespace(name.into())));
            }
            let locks = LockResource::VARIANTS
                .iter()
                .filter(|resource| rules.iter().any(|rule| rule.covers_updates(**resource)));
            wanted.sources.extend(locks.copied().map(Source::Locks));
        }
        wanted
    }

    fn add(&mut self, collection: Collection, member: Member) {
        self.members.entry(collection).or_default().insert(member);
    }

    fn add_service(&mut self, name: &ServiceName, service: Option<&Service>) {
        self.add(Collection::Services, Member::of_service(name, Labels::default()));
        self.add(Collection::Endpoints, Member::for_endpoints(name));
        self.add(Collection::Policies, Member::of_namespace(name.parts().0));
        let Some(service) = service else { return };
        service.external_name.iter().for_each(|host| self.add_host(host));
        if !service.selector.is_empty() {
            self.add(Collection::Pods, Member::of_service(name, service.selector.clone()));
        }
    }

    fn add_host(&mut self, host: &str) {
        if host.parse::<IpAddr>().is_err() {
            self.sources.insert(Source::Host(host.into()));
        }
    }

    fn has(&self, collection: Collection, member: &Member) -> bool {
        self.members.get(&collection).is_some_and(|members| members.contains(member))
    }

    pub fn has_service(&self, name: &ServiceName) -> bool {
        self.has(Collection::Services, &Member::of_service(name, Labels::default()))
    }

    pub fn forget_the_rest(&self, cluster: &mut Cluster) {
        let Cluster { services, pods, policies, namespaces, hosts, locks, .. } = cluster;
        services.retain(|name, _| self.has_service(name));
        pods.retain(|name, _| {
            services.get(name).is_some_and(|it| it.iter().any(|service| !service.selector.is_empty()))
        });
        policies.retain(|namespace, _| self.has(Collection::Policies, &Member::of_namespace(namespace)));
        namespaces.retain(|name, _| self.sources.contains(&Source::Namespace(name.clone())));
        hosts.retain(|host, _| self.sources.contains(&Source::Host(host.clone())));
        locks.retain(|lock| self.sources.contains(&Source::Locks(lock.resource)));
    }
}
