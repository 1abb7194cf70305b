//! `--webhook`: a part of the name of a webhook, of its configuration or of its target.

use std::collections::BTreeSet;

use super::flags::{SocketPath, StateDir};
use crate::{
    model::{Event, Incident, Registration, ServiceName, WebhookName, listed},
    report::{control_client, terminal},
};

const MOST_SUGGESTED: usize = 8;

pub struct WebhookFilter<'a> {
    wanted: &'a [String],
    registrations: Vec<Registration>,
    /// Every name that has come by.
    known: BTreeSet<String>,
}

impl<'a> WebhookFilter<'a> {
    pub fn new(wanted: &'a [String], socket: &SocketPath, state: &StateDir) -> Self {
        let mut filter = Self { wanted, registrations: Vec::new(), known: BTreeSet::new() };
        filter.refresh(socket, state);
        filter
    }

    /// Learns the configurations from the agent, or from its last view of the cluster.
    pub fn refresh(&mut self, socket: &SocketPath, state: &StateDir) {
        if self.wanted.is_empty() {
            return;
        }
        let (status, _) = control_client::status(&socket.socket).unwrap_or_default();
        let cached = || state.cached_cluster().unwrap_or_default().registrations();
        self.registrations = if status.registrations.is_empty() { cached() } else { status.registrations };
        let names =
            self.registrations.iter().flat_map(|own| [&own.webhook, &own.target].into_iter().chain(&own.configuration));
        let called =
            status.targets.iter().flat_map(|row| row.webhooks.iter().map(|webhook| &webhook.name).chain([&row.target]));
        self.known.extend(names.chain(called).cloned());
    }

    pub fn admits_event(&mut self, event: &Event) -> bool {
        match (event.incident(), event.topic()) {
            (Some(incident), _) => self.admits_incident(incident),
            (_, Some((_, names))) => {
                self.admits(names.target.as_ref(), names.service.as_ref(), &names.webhooks, &BTreeSet::new())
            }
            _ => self.wanted.is_empty(),
        }
    }

    pub fn admits_incident(&mut self, incident: &Incident) -> bool {
        self.admits(Some(&incident.target), incident.service.as_ref(), &incident.webhooks, &incident.configurations)
    }

    fn admits(
        &mut self,
        target: Option<&String>,
        service: Option<&ServiceName>,
        webhooks: &[WebhookName],
        configurations: &BTreeSet<String>,
    ) -> bool {
        if self.wanted.is_empty() {
            return true;
        }
        let is_its = |own: &&Registration| {
            webhooks.iter().any(|webhook| webhook.name == own.webhook)
                && service.is_none_or(|service| service.as_str() == own.target)
        };
        let registered = self.registrations.iter().filter(is_its).filter_map(|own| own.configuration.as_ref());
        let names = webhooks.iter().map(|webhook| &webhook.name).chain(target).chain(configurations).chain(registered);
        let names = Vec::from_iter(names.map(String::as_str).chain(service.map(ServiceName::as_str)));
        self.known.extend(names.iter().map(|name| (*name).to_owned()));
        names.iter().any(|name| self.wanted.iter().any(|wanted| name.contains(wanted)))
    }

    pub fn warn_of_unknown(&self) {
        for wanted in self.wanted.iter().filter(|wanted| self.known.iter().all(|name| !name.contains(*wanted))) {
            let mut known = Vec::from_iter(&self.known);
            known.sort_by_key(|name| {
                std::cmp::Reverse(name.bytes().zip(wanted.bytes()).take_while(|(own, other)| own == other).count())
            });
            let more = if known.len() > MOST_SUGGESTED {
                format!(" and {} more", known.len() - MOST_SUGGESTED)
            } else {
                String::new()
            };
            known.truncate(MOST_SUGGESTED);
            terminal::warn(&format!(
                "--webhook {wanted} matches no webhook, configuration or target. Known here: {}{more}",
                listed(&known)
            ));
        }
    }
}
